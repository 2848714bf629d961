//! A zone: all the sections that have one key, under one lock. RAM that is added later joins the zone
//! that has its key, so the number of zones does not grow with the number of additions.

use core::ptr::NonNull;
use core::slice;

use super::key::ZoneKey;
use super::link::{Link, Moved};
use super::section::{Blocks, Section};
use crate::base::carver::Carver;
use crate::base::extent::Extent;
use crate::platform::Platform;
use crate::sync::{AtomicUsize, Lock, Ordering, Padded};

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

/// The value that a new zone's lists start with.
pub(crate) trait Blank {
    const BLANK: Self;
}

/// The first `len` entries of the table are written, and point to this zone's sections.
#[derive(Clone, Copy)]
struct SectionTable {
    entries: NonNull<NonNull<Section>>,
    len: usize,
    capacity: usize,
}

// SAFETY: the table and the sections belong to no thread.
unsafe impl Send for SectionTable {}

/// `L` is the free lists, which the layer above defines. The layout does not depend on `P`.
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
    locked: Lock<(SectionTable, L), P>,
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
        let table = SectionTable { entries: NonNull::dangling(), len: 0, capacity: 0 };
        Padded(Changing { counts, locked: Lock::new((table, L::BLANK)) })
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
    #[inline]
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
            |(table, lists)| {
                // SAFETY: the invariant of the table. No other zone has these sections, and this is the
                // only `Blocks` while the lock is held.
                let blocks = unsafe {
                    Blocks::new(slice::from_raw_parts(table.entries.cast().as_ptr(), table.len))
                };
                work(blocks, lists, self.counts())
            },
        )
    }

    fn table(&self) -> SectionTable {
        self.changing.locked.with(|(table, _)| *table)
    }

    pub(super) fn section_count(&self) -> usize {
        self.table().len
    }

    /// Carves a larger table for `zone`, or a first one for a zone to be, if `more` sections need that.
    /// With `write`, the zone starts to use it.
    ///
    /// # Safety
    ///
    /// With `write`, the carver's memory is real and is the zone's for good, and nothing else is adding
    /// sections.
    pub(super) unsafe fn make_room(
        zone: Option<&Self>,
        carver: &mut Carver,
        more: usize,
        write: bool,
    ) {
        let old = zone.map(Self::table);
        let (len, capacity) = old.map_or((0, 0), |old| (old.len, old.capacity));
        if len + more > capacity {
            // Doubling keeps the tables that are left behind to the size of the one in use.
            let capacity = (len + more).max(2 * capacity);
            let entries = carver.packed::<NonNull<Section>>(capacity as u64).cast();
            if let Some((zone, old)) = zone.zip(old).filter(|_| write) {
                // SAFETY: the caller's promise. Entries never change, so the copy needs no lock.
                unsafe { old.entries.copy_to_nonoverlapping(entries, len) };
                zone.changing
                    .locked
                    .with(|(table, _)| *table = SectionTable { entries, len, capacity });
            }
        }
    }

    /// # Safety
    ///
    /// The section is written, is in no other zone, and lasts as long as this one.
    pub(super) unsafe fn add(&self, section: NonNull<Section>) {
        self.changing.locked.with(|(table, _)| {
            assert!(table.len < table.capacity);
            // SAFETY: there is room, and the caller vouches for the section.
            unsafe {
                table.entries.add(table.len).write(section);
                let (own, all) = (section.as_ref().extent(), self.extent());
                if table.len == 0 || own.start < all.start {
                    self.lowest.set(Some(section));
                }
                if own.end > all.end {
                    self.highest.set(Some(section));
                }
            }
            table.len += 1;
        });
    }

    /// # Safety
    ///
    /// `moved` is right, and the zone has not been relocated yet.
    pub(super) unsafe fn relocate(&mut self, moved: Moved<'_>) {
        let (table, _) = self.changing.0.locked.get_mut();
        // SAFETY: the caller's promise. Every zone has a section, so the table is real.
        unsafe {
            table.entries = NonNull::new_unchecked(moved(table.entries.cast().as_ptr()).cast());
            for entry in slice::from_raw_parts_mut(table.entries.as_ptr(), table.len) {
                *entry = NonNull::new_unchecked(moved(entry.cast().as_ptr()).cast());
            }
            self.next.relocate(moved);
            self.lowest.relocate(moved);
            self.highest.relocate(moved);
        }
    }
}
