//! A zone: all the sections that have one key, under one lock. RAM that is added later joins the zone
//! that has its key, so the number of zones does not grow with the number of additions.

use core::ptr::NonNull;

use super::blocks::{Blocks, LISTS, Lists};
use super::key::ZoneKey;
use super::link::{Link, Moved};
use super::section::Section;
use crate::base::carver::Blank;
use crate::base::extent::Extent;
use crate::platform::Platform;
use crate::sync::{AtomicUsize, List, Lock, Ordering, Padded};

/// A number of frames that changes under its zone's lock, and may be read without it.
pub(crate) struct Count(AtomicUsize);

impl Count {
    #[inline(always)]
    pub(crate) fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed) as u64
    }

    /// Each frame has a descriptor in memory, so a count of frames fits a `usize`.
    #[inline(always)]
    pub(crate) fn set(&self, frames: u64) {
        self.0.store(frames as usize, Ordering::Relaxed);
    }

    #[inline(always)]
    pub(crate) fn add(&self, frames: u64) {
        self.set(self.get() + frames);
    }

    #[inline(always)]
    pub(crate) fn sub(&self, frames: u64) {
        self.set(self.get() - frames);
    }
}

/// A zone's frames, by where they are.
pub(crate) struct Counts {
    /// Frames that can be handed out at all.
    pub(crate) total: Count,
    /// Frames in the zone's pool.
    pub(crate) free: Count,
    /// The zone's share of the emergency reserve: only critical requests take `free` below it.
    pub(crate) floor: Count,
    pub(crate) purged: Count,
    /// Frames in huge-page reserves.
    pub(crate) reserved: Count,
}

impl Counts {
    /// Frames in the pool that a request may take.
    #[inline(always)]
    pub(crate) fn spare(&self, critical: bool) -> u64 {
        self.free.get().saturating_sub(if critical { 0 } else { self.floor.get() })
    }
}

/// `L` is what else the lock guards, which the layer above defines. The layout does not depend on `P`.
#[repr(C)]
pub(crate) struct Zone<L, P> {
    pub(super) next: Link<Self>,
    key: ZoneKey,
    lowest: Link<Section>,
    highest: Link<Section>,
    /// Kept off the line above, which other CPUs read while this zone is busy.
    changing: Padded<Changing<L, P>>,
}

#[repr(C)]
struct Changing<L, P> {
    counts: Counts,
    locked: Lock<(Lists, L), P>,
}

impl<L: Blank, P: Platform> Zone<L, P> {
    /// A constant, so that it is written in place and takes no room on the boot stack.
    #[allow(clippy::declare_interior_mutable_const, reason = "it is only copied from")]
    const NEW: Padded<Changing<L, P>> = {
        const fn zero() -> Count {
            Count(AtomicUsize::new(0))
        }
        let counts =
            Counts { total: zero(), free: zero(), floor: zero(), purged: zero(), reserved: zero() };
        Padded(Changing { counts, locked: Lock::new((Lists([List::EMPTY; LISTS]), L::BLANK)) })
    };

    /// Writes a zone that has no sections yet.
    ///
    /// # Safety
    ///
    /// `place` is valid for a zone, and is its own for good.
    pub(super) unsafe fn write(place: NonNull<Self>, key: ZoneKey) {
        let zone = place.as_ptr();
        // SAFETY: the caller's promise.
        unsafe {
            (&raw mut (*zone).next).write(Link::none());
            (&raw mut (*zone).key).write(key);
            (&raw mut (*zone).lowest).write(Link::none());
            (&raw mut (*zone).highest).write(Link::none());
            // An assignment, since `write` would take a copy. Nothing in a zone has a destructor.
            const { assert!(!core::mem::needs_drop::<Self>()) };
            (*zone).changing = Self::NEW;
        }
    }

    #[inline(always)]
    pub(crate) fn key(&self) -> ZoneKey {
        self.key
    }

    #[inline(always)]
    pub(crate) fn counts(&self) -> &Counts {
        &self.changing.counts
    }

    /// From its lowest frame to its highest.
    #[cfg_attr(target_pointer_width = "64", inline)]
    #[cfg_attr(not(target_pointer_width = "64"), inline(never))]
    pub(crate) fn extent(&self) -> Extent {
        let ends = self.lowest.get().zip(self.highest.get());
        ends.map_or(Extent::default(), |(low, high)| {
            Extent::new(low.extent().start, high.extent().end)
        })
    }

    /// Runs `work` under the zone's lock.
    #[inline(always)]
    pub(crate) fn lock<R>(
        &self,
        work: impl for<'a> FnOnce(Blocks<'a>, &'a mut L, &'a Counts) -> R,
    ) -> R {
        self.changing.locked.with(
            #[inline(always)]
            |(lists, other)| {
                // SAFETY: the lock is held, and `work` must accept any lifetime, so it cannot take this one
                // for another's.
                work(unsafe { Blocks::new(lists) }, other, self.counts())
            },
        )
    }

    /// What this zone's sections have as their `owner`.
    pub(super) fn identity(&self) -> *mut u8 {
        self.changing.locked.with(|(lists, _)| core::ptr::from_mut(lists).cast())
    }

    /// # Safety
    ///
    /// The section is written, and lasts as long as the zone. Nothing else is adding one.
    pub(super) unsafe fn add(&self, section: NonNull<Section>) {
        // SAFETY: the caller's promise.
        unsafe {
            let (own, all) = (section.as_ref().extent(), self.extent());
            if all.is_empty() || own.start < all.start {
                self.lowest.set(Some(section));
            }
            if own.end > all.end {
                self.highest.set(Some(section));
            }
        }
    }

    /// # Safety
    ///
    /// `moved` is right, and the zone has not been relocated yet.
    pub(super) unsafe fn relocate(&mut self, moved: Moved<'_>) {
        for list in &mut self.changing.0.locked.get_mut().0.0 {
            list.relocate(|first| NonNull::new(moved(first.cast().as_ptr()).cast()));
        }
        // SAFETY: the caller's promise.
        unsafe {
            self.next.relocate(moved);
            self.lowest.relocate(moved);
            self.highest.relocate(moved);
        }
    }
}
