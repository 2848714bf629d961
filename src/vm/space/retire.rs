//! Taking areas down, in an order that lets no TLB reach a frame or an address that is reused.
//!
//! The CPU that frees an area unmaps it, begins a flush, and lists it. It does not wait. Whichever CPU
//! next sees that the flush is done frees the frames, the page tables and the addresses.

use core::sync::atomic::Ordering::Relaxed;

use super::Space;
use crate::Misuse;
use crate::frames::ShrinkRequest;
use crate::paging::{Generation, Patience, Stale, StaleSet, Tlb};
use crate::vm::areas::{Area, Owner, Retired, table_reaches};
use crate::vm::tables::Unlinked;

impl<P: Tlb> Space<P> {
    /// Frees the area whose owner was given `pointer`, if `suits` accepts that owner.
    ///
    /// # Safety
    ///
    /// If there is such an area, the caller is its owner and has finished with it.
    pub(in crate::vm) unsafe fn free(
        &self,
        pointer: usize,
        suits: fn(Owner) -> bool,
    ) -> Result<(), Misuse> {
        // SAFETY: the caller gives the area up, and each arm passes it on.
        unsafe {
            let area = self.areas.disown(pointer, suits)?;
            let (key, is_stack) = (area.key(), matches!(area.owner, Owner::Stack { .. }));
            if is_stack && self.stacks.push(key, area.mapped.len()) {
                return Ok(());
            } else if area.owner != Owner::Mapping && self.tables.may_be_locked_here() {
                self.areas.put_off(key);
            } else {
                self.discard(&area);
            }
        }
        self.settle();
        Ok(())
    }

    /// Unmaps an area and begins its flush. Only for borrowed memory does it wait for that: its holder may
    /// reuse it at once, and a CPU may read ahead through a stale translation of a device.
    ///
    /// # Safety
    ///
    /// The caller has the area and gives it up. Its record is true, and nothing uses its pages.
    #[inline(never)]
    pub(super) unsafe fn discard(&self, area: &Area) {
        // SAFETY: the area has been given up, so nothing uses its pages, and it is unmapped at once.
        let flush = self.take_down(unsafe { self.areas.retire(area.key()) });
        if area.owner == Owner::Mapping {
            self.tlbs.wait(flush, Patience::Spinning);
        }
    }

    #[inline(never)]
    fn take_down(&self, retired: Retired) -> Generation {
        let (Retired { area, reserved }, mut stale) = (&retired, StaleSet::EMPTY);
        let mut unlinked = Unlinked::default();
        // SAFETY: nothing uses a retired area.
        unsafe { self.tables.unmap(area.mapped.clone(), &mut stale) };
        for reach in table_reaches(self.levels) {
            let starts = (area.used.start & !(reach - 1)..area.used.end).step_by(reach);
            for start in starts.filter(|&it| reserved.start <= it && reach <= reserved.end - it) {
                // SAFETY: the table's whole reach is reserved and unmapped, and the levels below it
                // have been unlinked.
                unsafe { self.tables.unlink(start, reach, &mut stale, &mut unlinked) };
            }
        }
        let flush = stale.get().map(|stale| self.tlbs.begin(stale));
        // SAFETY: the flush was begun after both changes, for all that they made stale.
        unsafe { self.areas.await_flush(retired, unlinked, flush) };
        flush.unwrap_or(Generation::PAST)
    }

    /// Releases the areas that every CPU has flushed, and unmaps the backlog. It never waits.
    ///
    /// Every call that may end a flush, or that holds the page-table lock, ends with this. So whichever of
    /// two CPUs comes second finds the work that the other left.
    #[inline(never)]
    pub(in crate::vm) fn settle(&self) {
        loop {
            if let Some((key, runs, tables)) = self.areas.pop_flushed(self.tlbs.done()) {
                // SAFETY: the area was unmapped before a flush that every CPU has made.
                unsafe {
                    self.supply.free(runs);
                    tables.free(self.frames());
                    self.areas.release(key, self.levels);
                }
            } else if !self.tables.may_be_locked_here()
                && let Some(retired) = self.areas.pop_backlog()
            {
                self.take_down(retired);
            } else {
                return;
            }
        }
    }

    /// Flushes `stale` on every CPU, and returns whether they have all done so.
    pub(super) fn flush_now(&self, stale: Stale<'_>, patience: Patience) -> bool {
        self.tlbs.wait(self.tlbs.begin(stale), patience)
    }

    /// Waits until every area that was retired before this call is released.
    #[inline(never)]
    pub(in crate::vm) fn wait_for_retired(&self, patience: Patience) {
        let epoch = self.areas.epoch();
        let is_over = |remind| {
            self.tlbs.advance(remind);
            self.settle();
            self.areas.has_released(epoch)
        };
        let is_futile =
            || self.is_locked_here() || (patience == Patience::Bounded && self.is_stalled());
        if !is_over(true) && !is_futile() && !patience.wait::<P>(is_over) {
            self.stalled_at.store(self.areas.releases().wrapping_add(1), Relaxed);
        }
    }

    /// Whether a bounded wait has run out, and nothing has come back since. Another would run out too.
    pub(in crate::vm) fn is_stalled(&self) -> bool {
        self.stalled_at.load(Relaxed) == self.areas.releases().wrapping_add(1)
    }

    /// Waits for the flush of all that has been unmapped, however long that takes.
    pub(in crate::vm) fn flush(&self) {
        self.settle();
        self.tlbs.wait(self.areas.latest_flush(), Patience::Spinning);
        self.wait_for_retired(Self::patience());
    }

    /// Puts the cached stacks that `request` asks for on the backlog.
    #[inline(never)]
    pub(super) fn evict_stacks(&self, request: ShrinkRequest) {
        // SAFETY: each key is of an unused stack, which the cache has given up.
        self.stacks.shrink(request, |key| unsafe { self.areas.put_off(key) });
    }

    /// For the frames, which ask in any context.
    pub(in crate::vm) fn shrink(&self, request: ShrinkRequest) {
        self.evict_stacks(request);
        if let ShrinkRequest::Drain = request {
            return self.wait_for_retired(Patience::Bounded);
        }
        self.tlbs.advance(true);
        self.settle();
    }
}
