//! The list of shrinkers: heaps and caches that keep memory for later, and give it back when asked.
//!
//! A walk of the list holds no lock while it visits a member. It pins that member instead, and a member
//! leaves the list only when it has no pins. It gets no new ones once it wants to leave.

use core::cell::UnsafeCell;
use core::ptr::NonNull;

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

/// Points to a member that is registered, or is being registered.
struct Handle<T>(NonNull<Member<T>>);

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Handle<T> {}

impl<T> PartialEq for Handle<T> {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

/// Guarded by the registry's lock.
struct Membership<T> {
    links: Links<Handle<T>>,
    is_listed: bool,
    /// It is being unregistered, so walks pass it by.
    is_leaving: bool,
    pins: usize,
}

/// A value that can be put on a [`Registry`].
pub(crate) struct Member<T> {
    membership: UnsafeCell<Membership<T>>,
    pub(crate) value: T,
}

// SAFETY: the membership is reached only under the lock of the one registry that the member is for.
unsafe impl<T: Sync> Sync for Member<T> {}
// SAFETY: its links are followed only under that lock too.
unsafe impl<T: Send> Send for Member<T> {}

impl<T> Member<T> {
    pub(crate) const fn new(value: T) -> Self {
        Self {
            membership: UnsafeCell::new(Membership {
                links: Links::NONE,
                is_listed: false,
                is_leaving: false,
                pins: 0,
            }),
            value,
        }
    }
}

/// Whoever has `&mut` of this holds the registry's lock, and so may reach its members' memberships.
struct Locked;

impl Locked {
    /// # Safety
    ///
    /// The member is live, and is for this registry.
    unsafe fn membership<T>(&mut self, member: Handle<T>) -> &mut Membership<T> {
        // SAFETY: the caller's promise, and the lock is held.
        unsafe { &mut *member.0.as_ref().membership.get() }
    }
}

/// Lets the list reach links. It is made only for a call on the registry's own list.
struct Listed<'a>(&'a mut Locked);

impl<T: 'static> Nodes<Handle<T>> for Listed<'_> {
    fn links(&mut self, member: Handle<T>) -> &mut Links<Handle<T>> {
        // SAFETY: the invariant of `Handle`.
        unsafe { &mut self.0.membership(member).links }
    }
}

struct State<T>(List<Handle<T>>, Locked);

// SAFETY: whoever registers a member promises that every user of the registry may reach it.
unsafe impl<T> Send for State<T> {}

pub(crate) struct Registry<T, P>(Lock<State<T>, P>);

impl<T: 'static, P: Platform> Registry<T, P> {
    pub(crate) const fn new() -> Self {
        Self(Lock::new(State(List::EMPTY, Locked)))
    }

    /// Adds a member, unless it is there.
    ///
    /// # Safety
    ///
    /// It is for no other registry, every user of this one may reach it, and it stays where it is until it
    /// is unregistered or the registry is gone.
    pub(crate) unsafe fn register(&self, member: NonNull<Member<T>>) {
        self.0.with(|State(list, locked)| {
            // SAFETY: the member is live and is for this registry, whose lock is held.
            let membership = unsafe { locked.membership(Handle(member)) };
            if !core::mem::replace(&mut membership.is_listed, true) {
                list.push(&mut Listed(locked), Handle(member));
            }
        });
    }

    /// Takes a member off the list, if it is there, once no walk is visiting it.
    ///
    /// # Safety
    ///
    /// It is live, and is for no other registry.
    pub(crate) unsafe fn unregister(&self, member: NonNull<Member<T>>) {
        while !self.0.with(|State(list, locked)| {
            // SAFETY: the member is live and is for this registry, whose lock is held.
            let membership = unsafe { locked.membership(Handle(member)) };
            let is_idle = membership.pins == 0;
            membership.is_leaving = !is_idle;
            if is_idle && core::mem::take(&mut membership.is_listed) {
                list.remove(&mut Listed(locked), Handle(member));
            }
            is_idle
        }) {
            if P::may_block() { P::Cpus::yield_now() } else { core::hint::spin_loop() }
        }
    }

    /// The members, the newest first. Each stays registered until the walk moves on or is dropped.
    pub(crate) fn members(&self) -> Members<'_, T, P> {
        Members { registry: self, pinned: None, has_begun: false }
    }
}

pub(crate) struct Members<'a, T: 'static, P: Platform> {
    registry: &'a Registry<T, P>,
    pinned: Option<Handle<T>>,
    has_begun: bool,
}

impl<T: 'static, P: Platform> Members<'_, T, P> {
    /// Unpins the current member, and if the walk is to go on, pins the next.
    fn step(&mut self, go_on: bool) {
        let is_first = !core::mem::replace(&mut self.has_begun, true);
        // SAFETY: both members are on the list: the one is pinned, and the other is linked to.
        self.registry.0.with(|State(list, locked)| unsafe {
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

impl<T: 'static, P: Platform> Iterator for Members<'_, T, P> {
    type Item = NonNull<Member<T>>;

    fn next(&mut self) -> Option<Self::Item> {
        self.step(true);
        self.pinned.map(|member| member.0)
    }
}

impl<T: 'static, P: Platform> Drop for Members<'_, T, P> {
    fn drop(&mut self) {
        if self.pinned.is_some() {
            self.step(false);
        }
    }
}
