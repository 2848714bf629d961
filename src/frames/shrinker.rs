//! The list of shrinkers: heaps and caches that keep memory for later, and give it back when asked.
//!
//! A walk of the list holds no lock while it visits a member. It pins that member instead, and a member
//! leaves the list only when it has no pins. It gets no new ones once it wants to leave.

use core::cell::UnsafeCell;
use core::ptr::NonNull;

use super::PageSource;
use crate::CpuId;
use crate::platform::{Cpus, Platform};
use crate::sync::{Links, List, Lock, Nodes};

/// What a shrinker is asked to give back.
#[derive(Clone, Copy)]
pub(crate) enum ShrinkRequest {
    /// All that is not in use.
    Drain,
    /// What it keeps for one CPU.
    DrainCpu(CpuId),
    /// Some of what went unused since the last tick.
    Tick,
}

/// The type of the value that a shrinker is the first field of.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ShrinkerKind {
    Heap,
    Cache,
    #[cfg(target_has_atomic = "8")]
    Other,
}

/// Points to a shrinker that is registered, or is being registered.
type Member<P> = NonNull<Shrinker<P>>;
type Shrink<P> = unsafe fn(Member<P>, PageSource<'_, P>, ShrinkRequest);

/// Guarded by the registry's lock.
struct Membership<P: Platform> {
    links: Links<Member<P>>,
    is_listed: bool,
    /// It is being unregistered, so walks pass it by.
    is_leaving: bool,
    pins: usize,
}

/// Puts a heap or a cache on the list of those that give memory back.
pub(crate) struct Shrinker<P: Platform> {
    membership: UnsafeCell<Membership<P>>,
    kind: ShrinkerKind,
    shrink: Shrink<P>,
}

// SAFETY: the membership is reached only under the lock of the one registry that the shrinker is for.
unsafe impl<P: Platform> Sync for Shrinker<P> {}
// SAFETY: its links are followed only under that lock too.
unsafe impl<P: Platform> Send for Shrinker<P> {}

impl<P: Platform> Shrinker<P> {
    /// `shrink` is called with no lock held, in any context, with the pointer that was registered.
    pub(crate) const fn new(kind: ShrinkerKind, shrink: Shrink<P>) -> Self {
        let apart = Membership { links: Links::NONE, is_listed: false, is_leaving: false, pins: 0 };
        Self { membership: UnsafeCell::new(apart), kind, shrink }
    }
}

/// Whoever has `&mut` of this holds the registry's lock, and so may reach its members' memberships.
struct Locked;

impl Locked {
    /// # Safety
    ///
    /// The member is live, and is for this registry.
    unsafe fn membership<P: Platform>(&mut self, member: Member<P>) -> &mut Membership<P> {
        // SAFETY: a live member's membership is reached only through its registry's one `Locked`, which stays
        // borrowed for as long as the result does.
        unsafe { &mut *member.as_ref().membership.get() }
    }
}

impl<P: Platform> Nodes<Member<P>> for Locked {
    fn links(&mut self, member: Member<P>) -> &mut Links<Member<P>> {
        // SAFETY: only the registry's list calls this, for a member that is on it or that `register` is adding.
        unsafe { &mut self.membership(member).links }
    }
}

pub(super) struct Registry<P: Platform>(List<Member<P>>, Locked);

// SAFETY: its members are `Sync`, and stay where they are while they are listed.
unsafe impl<P: Platform> Send for Registry<P> {}

impl<P: Platform> Registry<P> {
    pub(super) const EMPTY: Self = Self(List::EMPTY, Locked);
}

impl<'a, P: Platform> PageSource<'a, P> {
    /// Adds a shrinker to the list, unless it is there.
    ///
    /// # Safety
    ///
    /// It is for no other frames, its function accepts this pointer, and it stays where it is until it is
    /// unregistered or the frames are gone.
    pub(crate) unsafe fn register(self, shrinker: NonNull<Shrinker<P>>) {
        self.0.shrinkers.with(|Registry(list, locked)| {
            // SAFETY: the shrinker is live and is for this registry, whose lock is held.
            let membership = unsafe { locked.membership(shrinker) };
            if !core::mem::replace(&mut membership.is_listed, true) {
                list.push(locked, shrinker);
            }
        });
    }

    /// Takes a shrinker off the list, if it is there, once no walk is visiting it.
    ///
    /// # Safety
    ///
    /// It is live, and is for no other frames.
    pub(crate) unsafe fn unregister(self, shrinker: NonNull<Shrinker<P>>) {
        while !self.0.shrinkers.with(|Registry(list, locked)| {
            // SAFETY: the shrinker is live and is for this registry, whose lock is held.
            let membership = unsafe { locked.membership(shrinker) };
            let is_idle = membership.pins == 0;
            membership.is_leaving = !is_idle;
            if is_idle && core::mem::take(&mut membership.is_listed) {
                list.remove(locked, shrinker);
            }
            is_idle
        }) {
            if P::may_block() { P::Cpus::yield_now() } else { core::hint::spin_loop() }
        }
    }

    /// The shrinkers of one kind, the newest first. Each stays registered until the next is asked for.
    pub(crate) fn shrinkers(
        self,
        kind: ShrinkerKind,
    ) -> impl Iterator<Item = NonNull<Shrinker<P>>> + use<'a, P> {
        // SAFETY: the walk keeps the member registered, and so live.
        self.members().filter(move |it| unsafe { it.as_ref() }.kind == kind)
    }

    pub(super) fn shrink_all(self, request: ShrinkRequest) {
        for member in self.members() {
            // SAFETY: the walk keeps the member registered, and its function accepts this pointer.
            unsafe { (member.as_ref().shrink)(member, self, request) };
        }
    }

    fn members(self) -> Members<'a, P> {
        Members { registry: &self.0.shrinkers, pinned: None, has_begun: false }
    }
}

/// A walk from the newest member to the oldest. Each stays registered until the walk moves on or is dropped.
struct Members<'a, P: Platform> {
    registry: &'a Lock<Registry<P>, P>,
    pinned: Option<Member<P>>,
    has_begun: bool,
}

impl<P: Platform> Members<'_, P> {
    /// Unpins the current member, and if the walk is to go on, pins the next.
    fn step(&mut self, go_on: bool) {
        let is_first = !core::mem::replace(&mut self.has_begun, true);
        // SAFETY: both members are on the list: the one is pinned, and the other is linked to.
        self.registry.with(|Registry(list, locked)| unsafe {
            let mut next = list.first().filter(|_| is_first);
            if let Some(current) = self.pinned {
                locked.membership(current).pins -= 1;
                next = locked.membership(current).links.next;
            }
            while let Some(leaving) = next.filter(|&it| locked.membership(it).is_leaving) {
                next = locked.membership(leaving).links.next;
            }
            self.pinned = next.filter(|_| go_on).inspect(|&next| locked.membership(next).pins += 1);
        });
    }
}

impl<P: Platform> Iterator for Members<'_, P> {
    type Item = Member<P>;

    fn next(&mut self) -> Option<Self::Item> {
        self.step(true);
        self.pinned
    }
}

impl<P: Platform> Drop for Members<'_, P> {
    fn drop(&mut self) {
        if self.pinned.is_some() {
            self.step(false);
        }
    }
}
