//! The heap's large blocks, from scattered frames where a run is not to be had.

use core::alloc::Layout;
use core::ptr::NonNull;

use super::areas::Owner;
use super::block::pointer;
use super::runs::NOT_AT_HAND;
use super::space::Space;
use super::{KernelSpace, VmError};
use crate::memory::{Look, Scattered};
use crate::paging::{Patience, Tlb};
use crate::{Frames, Memory, MisuseKind};

impl<P: Tlb, const BOOT: usize> Memory<P, BOOT> {
    /// From now on a block of more than one page comes from `space` when no run of frames is at hand,
    /// before any reclaimer is asked for one. If some RAM lies above the direct map, large blocks go
    /// there first. So a large `Vec` may be scattered, and is not fit for DMA.
    ///
    /// Such a block can be had and freed in any context, and `realloc` remaps it. It counts in
    /// [`KernelSpace::stats`], and not in [`Memory::stats`]. The heap does not fall back before the
    /// space has started, or under a page-table lock, for which it would wait for ever.
    ///
    /// Takes constant time, in any context.
    ///
    /// # Panics
    ///
    /// If the space is on other frames, or the heap already falls back to another one.
    pub fn fall_back_to(&self, space: &'static KernelSpace<P>) {
        assert!(core::ptr::eq(self.frames(), space.frames), "the space is on other frames");
        assert!(self.fallback.set(space), "the heap already falls back to another space");
    }

    /// From now on, about one block in `one_in` lies against an unmapped page of `space`, and is unmapped when it is
    /// freed; 0 ends that. A bad access then faults, and [`explain_fault`](Self::explain_fault) names it.
    ///
    /// This also [falls back](Self::fall_back_to) to `space`. A guarded block takes a page or more, and is not in the direct
    /// map. None is guarded while less than a quarter of RAM is free. Takes constant time, in any context.
    ///
    /// # Panics
    ///
    /// As for `fall_back_to`.
    #[cfg(feature = "debug")]
    pub fn guard_blocks(&self, space: &'static KernelSpace<P>, one_in: u32) {
        self.fall_back_to(space);
        self.guards.one_in.store(one_in, core::sync::atomic::Ordering::Relaxed);
    }
}

/// Whether a block of `size` bytes had better leave the direct map to small blocks and page tables, which
/// have nowhere else to go. Few pages are worth a mapping only once half of the direct map is used.
fn belongs_high<P: Tlb>(frames: &Frames<P>, size: usize) -> bool {
    const MANY_PAGES: u64 = 32;
    let [(total, free), (_, high)] = frames.pages().totals_and_free();
    let pages = (size / P::FRAME_SIZE) as u64;
    high >= pages && (pages >= MANY_PAGES || free < total / 2)
}

fn is_heap(owner: Owner) -> bool {
    owner == Owner::Heap
}

impl<P: Tlb> Space<P> {
    /// Runs an attempt to map, unless other CPUs would have to answer and have just failed to.
    fn unless_stalled(
        &self,
        size: usize,
        attempt: impl FnOnce(Patience) -> Result<usize, VmError>,
    ) -> Result<NonNull<[u8]>, VmError> {
        let patience = Self::patience();
        if self.waits_to_map() && patience == Patience::Bounded && self.is_stalled() {
            return Err(NOT_AT_HAND);
        }
        attempt(patience).map(|start| NonNull::slice_from_raw_parts(pointer(start), size))
    }
}

impl<P: Tlb> Scattered for KernelSpace<P> {
    fn can_map(&self) -> bool {
        self.started().is_ok_and(|space| !space.is_locked_here())
    }

    fn alloc(
        &self,
        layout: Layout,
        zeroed: bool,
        heap: &dyn Fn(Look) -> Option<NonNull<[u8]>>,
    ) -> Option<NonNull<[u8]>> {
        let (space, size) = (self.started().ok()?, layout.size());
        let mut map = || {
            space.unless_stalled(size, |patience| {
                let start = space.try_alloc(Owner::Heap, size, layout.align(), patience)?;
                if zeroed {
                    // SAFETY: the block is new.
                    unsafe { Space::<P>::zero_from(start, start + size) };
                }
                Ok(start)
            })
        };
        let run = if belongs_high(self.frames, size) { None } else { heap(Look::AtHand) };
        let found =
            run.or_else(|| space.with_retired(&mut map).ok()).or_else(|| heap(Look::AtHand));
        found.or_else(|| {
            let mut either = || map().ok().or_else(|| heap(Look::Everywhere)).ok_or(NOT_AT_HAND);
            space.under_pressure(size, true, &mut either, &|| heap(Look::Everywhere)).ok()
        })
    }

    fn size_of(&self, address: usize) -> Option<Result<usize, MisuseKind>> {
        let space = self.started().ok().filter(|space| space.contains(address))?;
        Some(
            space
                .areas
                .owned_at(address, is_heap)
                .map(|area| area.given.len())
                .map_err(|it| it.kind),
        )
    }

    unsafe fn resize(&self, address: usize, new: Layout, may_move: bool) -> Option<NonNull<[u8]>> {
        let (space, size) = (self.started().ok()?, new.size());
        let area = space.areas.owned_at(address, is_heap).ok()?;
        // SAFETY: the block is the caller's, a failed attempt leaves its record true, and it grows only
        // outside the page-table lock.
        let resize = |patience| unsafe {
            space.resize(&area, size, may_move.then_some(new.align()), patience)
        };
        let resized = match size.checked_sub(area.mapped.len()) {
            None | Some(0) => resize(Space::<P>::patience())
                .map(|start| NonNull::slice_from_raw_parts(pointer(start), size)),
            Some(_) if space.is_locked_here() => return None,
            Some(_) if !may_move => space.unless_stalled(size, resize),
            // The heap tries a new block next, and that request tells the hook if it fails too.
            Some(more) => space.insist(more, false, || space.unless_stalled(size, resize)),
        };
        resized.ok()
    }

    unsafe fn free(&self, address: usize) {
        // SAFETY: the block is the caller's.
        if let Ok(Err(misuse)) = self.started().map(|space| unsafe { space.free(address, is_heap) })
        {
            self.frames.pages().report(misuse);
        }
    }

    #[cfg(feature = "debug")]
    fn contains(&self, address: usize) -> bool {
        self.started().is_ok_and(|space| space.contains(address))
    }

    #[cfg(feature = "debug")]
    fn map_spare(&self, size: usize) -> Option<NonNull<u8>> {
        let (space, [low, high]) = (self.started().ok()?, self.frames.pages().totals_and_free());
        (low.1 + high.1 >= (low.0 + high.0) / 4 + (size / P::FRAME_SIZE) as u64).then_some(())?;
        space
            .unless_stalled(size, |patience| space.try_alloc(Owner::Heap, size, 1, patience))
            .ok()
            .map(NonNull::cast)
    }
}
