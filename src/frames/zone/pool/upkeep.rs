//! What compaction, huge-page reserves and idle zeroing do to a pool.

use super::{FreeRuns, Pool};
use crate::base::extent::{Extent, Frame};
use crate::frames::meta::{BlockRef, FreeMap, Holder, Lifetime, Owned, Owner, Role};

impl Pool<'_> {
    /// Moves a split block of the pool to the bins of another lifetime.
    pub(crate) fn set_lifetime(&mut self, block: BlockRef, lifetime: Lifetime) {
        self.split.unlink(block);
        block.set_lifetime(lifetime);
        self.split.file(block);
    }

    /// Hides the free frames of the block around `frame` from all but a walk. `false` if the pool does not have the
    /// block, or it is hidden already.
    pub(crate) fn isolate(&mut self, frame: Frame) -> bool {
        if self.blocks.kind(frame).is_free() {
            let first = FreeRuns::first_of_run(&mut self.blocks, frame);
            self.runs.remove(&mut self.blocks, first, frame.block());
            self.split_block(frame, Lifetime::Movable, true);
        }
        let Some(block) = self.own_block(frame).filter(|it| it.role() == Role::Filed) else {
            return false;
        };
        self.split.unlink(block);
        block.set_role(Role::Isolated);
        true
    }

    /// Ends a move out of an isolated block, whose sweeps may have left that frame out.
    pub(crate) fn show_leaving(&mut self, block: BlockRef) {
        block.leaving.set(0);
        self.split.set_bound(block, block.counted());
        self.note_freed(block.start.block());
    }

    /// Undoes `isolate`.
    pub(crate) fn readmit(&mut self, frame: Frame) {
        if let Some(block) = self.own_block(frame) {
            block.set_role(Role::Filed);
            self.file(block);
        }
    }

    /// Lists the page of wholly held blocks at `start` in one of the three reserves.
    pub(crate) fn add_to_reserve(&mut self, reserve: usize, start: Frame, frames: usize) {
        self.lists.reserves.put(self.blocks.at(start), reserve as u32 + 1, true);
        self.split.counts.reserved.add(frames);
    }

    /// Takes the page at `start` off a reserve's list. `false` if it is not on it.
    pub(crate) fn take_from_reserve(
        &mut self,
        reserve: usize,
        start: Frame,
        frames: usize,
    ) -> bool {
        let is_held = self.blocks.kind(start).held_as().is_some();
        let is_listed = |it: &BlockRef| is_held && it.bin.get() == reserve as u32 + 1;
        let Some(page) = self.blocks.record(start).filter(is_listed) else { return false };
        self.lists.reserves.remove(page);
        self.split.counts.reserved.sub(frames);
        true
    }

    pub(crate) fn first_reserved(&self, reserve: usize) -> Option<Frame> {
        Some(self.lists.reserves.first(reserve as u32 + 1)?.start)
    }

    /// Tells idle zeroing to look at these frames again.
    #[inline]
    pub(crate) fn note_dirty(&mut self, frames: Extent) {
        self.lists.dirtied = self.lists.dirtied.hull(frames);
    }

    /// Allocates each extent of a sweep of a filed block as one run, unless that would touch the emergency reserve.
    /// The block is isolated until `return_zeroed`.
    pub(crate) fn borrow_all(&mut self, block: BlockRef, map: &FreeMap) -> bool {
        let is_spare = map.count() as i32 <= block.counted()
            && self.split.counts.debit(map.count() as usize, false, self.split.smp);
        if is_spare {
            self.isolate(block.start);
            map.extents(block.start)
                .for_each(|it| _ = block.take(it, Holder::of(Owner::Kept), false).hand_out());
        }
        is_spare
    }

    /// Frees what `borrow_all` took. The block is clean if nothing else has been freed in it.
    pub(crate) fn return_zeroed(&mut self, block: BlockRef, runs: impl Iterator<Item = Owned>) {
        self.split.file(block);
        let is_clean = block.counted() == 0 && block.sweep() == FreeMap::EMPTY;
        self.split.put_back(block, runs.map(|run| block.erase(run)).sum());
        block.clean.set(is_clean.into());
        match is_clean {
            true => self.without_dirtying(|pool| pool.readmit(block.start)),
            false => self.readmit(block.start),
        }
    }

    /// Runs `work`, which puts zeroed frames back, and does not take that for a reason to look again.
    pub(crate) fn without_dirtying(&mut self, work: impl FnOnce(&mut Self)) {
        let dirtied = self.lists.dirtied;
        work(self);
        self.lists.dirtied = dirtied;
    }

    /// What is left of idle zeroing's pass over the split blocks and over the whole ones. When a pass is
    /// over, the next covers what has been dirtied meanwhile, or has come below the mapped `ceiling`.
    pub(crate) fn left_to_zero(&mut self, ceiling: Frame) -> &mut [Extent; 2] {
        if let Some(earlier) =
            self.lists.zeroing_ceiling.replace(ceiling).filter(|&it| it < ceiling)
        {
            self.note_dirty(Extent::new(earlier.block().start, ceiling));
        }
        if self.lists.to_zero.iter().all(|left| left.is_empty()) {
            self.lists.to_zero = [core::mem::take(&mut self.lists.dirtied); 2];
        }
        &mut self.lists.to_zero
    }
}
