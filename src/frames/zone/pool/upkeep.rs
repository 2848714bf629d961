//! What compaction, purging, huge-page reserves and idle zeroing do to a pool.

use super::{FreeRuns, Pool};
use crate::base::extent::{Extent, Frame};
use crate::frames::meta::{
    BLOCK, Block, BlockRef, FreeMap, Kind, LISTS, Lifetime, Record, Section,
};

/// The last three lists hold the first block of each page in a huge-page reserve.
const FIRST_RESERVE: usize = LISTS - 3;
/// The `bin` of a held block that is on a reserve's list.
const LISTED_IN_RESERVE: u8 = u8::MAX;

impl Pool<'_> {
    /// Changes the kinds of the blocks that `extent` touches. No list is changed.
    pub(crate) fn change_kinds(
        &mut self,
        section: &Section,
        extent: Extent,
        mut change: impl FnMut(Kind) -> Kind,
    ) {
        extent
            .by_block()
            .for_each(|piece| self.blocks.change_kind(section, piece.start, &mut change));
    }

    /// Moves a split block to the bins of another lifetime.
    pub(crate) fn set_lifetime(&mut self, section: &Section, frame: Frame, lifetime: Lifetime) {
        if let Some(id) = self.split_at(section, frame) {
            let isolated = self.blocks.get(id).isolated;
            self.lists.split.reclassify(&mut self.blocks, id, lifetime, isolated);
        }
    }

    /// Hides the free frames of the block around `frame` from the quick search, or shows them again.
    /// A walk finds them either way.
    pub(crate) fn isolate(&mut self, section: &Section, frame: Frame, isolated: bool) {
        if isolated && section.kind(frame).is_free() {
            let first = FreeRuns::first_of_run(&mut self.blocks, section, frame);
            self.split_free(first, frame, Lifetime::Movable);
        }
        if let Some(id) = self.split_at(section, frame) {
            let Block { lifetime, free, .. } = *self.blocks.get(id);
            self.lists.split.reclassify(&mut self.blocks, id, lifetime, isolated);
            if u64::from(free) == BLOCK {
                self.after_free(id);
            }
        }
    }

    /// Lists the page at `start`, which is recorded as reserved.
    pub(crate) fn add_to_reserve(
        &mut self,
        reserve: usize,
        section: &Section,
        start: Frame,
        frames: u64,
    ) {
        let id = self.blocks.at(section, start);
        self.blocks.push(FIRST_RESERVE + reserve, id);
        self.blocks.get(id).bin = LISTED_IN_RESERVE;
        self.counts.reserved.add(frames);
    }

    /// Takes the reserved page at `start` off its list, and erases its record. `false` if it is not listed yet.
    pub(crate) fn take_from_reserve(
        &mut self,
        reserve: usize,
        section: &Section,
        start: Frame,
        frames: u64,
    ) -> bool {
        let id = self.blocks.at(section, start);
        let is_listed = core::mem::take(&mut self.blocks.get(id).bin) == LISTED_IN_RESERVE;
        if is_listed {
            self.blocks.remove(FIRST_RESERVE + reserve, id);
            self.record(section, start, Record::NONE, frames);
            self.counts.reserved.sub(frames);
        }
        is_listed
    }

    pub(crate) fn first_reserved(&self, reserve: usize) -> Option<Frame> {
        self.blocks.first(FIRST_RESERVE + reserve).map(BlockRef::start)
    }

    /// Tells idle zeroing to look at these frames again.
    #[inline]
    pub(crate) fn note_dirty(&mut self, frames: Extent) {
        self.lists.dirtied = self.lists.dirtied.hull(frames);
    }

    /// What is left of idle zeroing's pass over the split blocks and over the whole ones. When a pass is
    /// over, the next covers what has been dirtied meanwhile, or has come below the mapped `ceiling`.
    pub(crate) fn left_to_zero(&mut self, ceiling: Frame) -> &mut [Extent; 2] {
        let earlier = core::mem::replace(&mut self.lists.zeroing_ceiling, ceiling);
        if earlier < ceiling {
            self.note_dirty(Extent::new(earlier.block().start, ceiling));
        }
        if self.lists.to_zero.iter().all(|left| left.is_empty()) {
            self.lists.to_zero = [core::mem::take(&mut self.lists.dirtied); 2];
        }
        &mut self.lists.to_zero
    }

    /// Frees the frames of `map`, which were borrowed from the block at `base` and have been zeroed. That
    /// block had the given kind.
    pub(crate) fn free_zeroed(
        &mut self,
        section: &Section,
        base: Frame,
        kind: Kind,
        map: &FreeMap,
    ) {
        let (others_were_freed, dirtied) =
            (self.free_map(section, base) != FreeMap::EMPTY, self.lists.dirtied);
        map.extents(base).for_each(|free| self.free(section, free));
        if others_were_freed {
            return self.note_dirty(base.block());
        }
        self.lists.dirtied = dirtied;
        match self.split_block(section, base) {
            Some(block) => block.clean = true,
            // A whole block keeps its age.
            None => self.change_kinds(section, base.block(), |new| {
                if kind.is_free() { kind } else { new }.cleaned()
            }),
        }
    }
}
