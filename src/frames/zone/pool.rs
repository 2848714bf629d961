//! One zone's pool while its lock is held: its wholly free blocks, and the split ones that no CPU's home has.

mod upkeep;

use super::bins::Bins;
use super::constraints::Constraints;
use super::context::Context;
use super::free_runs::FreeRuns;
use super::home::{Found, Split};
use crate::base::extent::{Extent, Frame};
use crate::frames::meta::{
    BLOCK, BlockRef, Blocks, FreeMap, GIANT, Holder, HomeId, Kind, Lifetime, Owned, Owner, Role,
};

/// What a zone keeps under its lock, beside its split blocks.
pub(crate) struct FreeLists {
    /// The first block of each page in the three huge-page reserves.
    pub(crate) reserves: Bins<3>,
    /// Goes up whenever frames come to the pool, so that a failed search can tell whether it may have missed some.
    frees: u32,
    /// The last few requests that a walk has found no place for since then.
    refused: [Option<Constraints>; 2],
    /// Covers every block that may need zeroing, and that idle zeroing has not been told of yet.
    dirtied: Extent,
    /// Where idle zeroing has still to look, among split blocks and among whole ones.
    to_zero: [Extent; 2],
    /// The mapped ceiling when it last looked.
    zeroing_ceiling: Option<Frame>,
}

impl FreeLists {
    pub(crate) const fn new() -> Self {
        Self {
            reserves: Bins::new(),
            frees: 0,
            refused: [None; 2],
            dirtied: Extent::EMPTY,
            to_zero: [Extent::EMPTY; 2],
            zeroing_ceiling: None,
        }
    }
}

pub(crate) struct Pool<'z> {
    pub(crate) blocks: Blocks<'z>,
    pub(crate) runs: &'z FreeRuns,
    pub(crate) lists: &'z mut FreeLists,
    pub(crate) split: Split<'z>,
}

/// Allocating.
impl Pool<'_> {
    /// Splits the wholly free block that suits a run of less than a block. The caller cuts, claims or files it.
    pub(crate) fn split_for(&mut self, wanted: &Constraints, lifetime: Lifetime) -> Option<Found> {
        let (first, start) = self.runs.find(wanted).ok()?;
        (start + wanted.frames <= start.block().end).then_some(())?;
        self.runs.remove(&mut self.blocks, first, start.block());
        self.split.counts.splits.set(self.split.counts.splits.get().wrapping_add(1));
        Some(Found { block: self.split_block(start, lifetime, true), map: FreeMap::FULL, start })
    }

    /// Splits a block that is on no list. All its frames are free, or none.
    fn split_block(&mut self, frame: Frame, lifetime: Lifetime, all_free: bool) -> BlockRef {
        let (block, clean) = (self.blocks.at(frame), self.blocks.kind(frame).is_clean());
        if !clean {
            self.note_dirty(frame.block());
        }
        self.blocks.change_kinds(frame.block(), |_| Kind::SPLIT);
        block.split(if all_free { BLOCK as u32 } else { 0 }, lifetime, clean);
        block.set_role(Role::Filed);
        block.length.set(0);
        self.split.set_bound(block, block.counted());
        block
    }

    /// Allocates a run of 1 to 512 blocks' length among the wholly free ones, looking at only a few places.
    #[cfg_attr(all(target_pointer_width = "64", not(debug_assertions)), inline(always))]
    pub(crate) fn alloc_long(&mut self, context: &Context) -> Option<Owned> {
        let wanted = &context.wanted;
        let (first, start) = self.runs.find(wanted).ok()?;
        let run = self.cut_from_run(first, Extent::at(start, wanted.frames), context)?;
        self.blocks.at(start).mark(start.offset(), wanted.frames, context.holder, false);
        Some(run)
    }

    /// Allocates whole blocks or the start of them, to be purged or zeroed.
    pub(crate) fn borrow(&mut self, blocks: Extent) -> Option<Owned> {
        self.take(blocks, &Context::placed(Holder::of(Owner::Kept), Lifetime::Unmovable, false))
            .ok()
    }

    /// Where `alloc_long` would put a run, whatever its length.
    pub(crate) fn find_in_runs(&self, wanted: &Constraints) -> Option<Frame> {
        self.runs.find(wanted).ok().map(|(_, start)| start)
    }

    /// Allocates `extent`, which lies in the run at `first`. Blocks that it covers only in part are split.
    #[cfg_attr(all(target_pointer_width = "64", not(debug_assertions)), inline(always))]
    fn cut_from_run(
        &mut self,
        first: BlockRef,
        extent: Extent,
        context: &Context,
    ) -> Option<Owned> {
        let Context { lifetime, critical, .. } = *context;
        self.split.counts.debit_whole(extent.len(), critical, self.split.smp).then_some(())?;
        self.runs.remove(&mut self.blocks, first, extent);
        if (extent.start.0 | (extent.end - extent.start)).is_multiple_of(BLOCK) {
            return Some(self.blocks.take_whole(extent, Kind::held(lifetime)));
        }
        let mut run = Owned::empty_at(extent.start);
        for piece in extent.by_block() {
            run.append(if piece.end - piece.start == BLOCK {
                self.blocks.take_whole(piece, Kind::held(lifetime))
            } else {
                self.split_and_take(piece, lifetime)
            });
        }
        Some(run)
    }

    #[inline(never)]
    fn split_and_take(&mut self, piece: Extent, lifetime: Lifetime) -> Owned {
        let block = self.split_block(piece.start, lifetime, true);
        let taken = block.take(piece, Holder::of(Owner::Continued), block.clean.get() != 0);
        self.split.set_bound(block, block.counted());
        self.split.file(block);
        taken
    }

    /// Allocates the start of `left`: its part in one split block, or in up to 512 free ones. That is marked as the
    /// rest of some run. The error is the first frame that is not to be had.
    pub(crate) fn take(&mut self, left: Extent, context: &Context) -> Result<Owned, Frame> {
        if self.blocks.kind(left.start).is_free() {
            let first = FreeRuns::first_of_run(&mut self.blocks, left.start);
            let most = Extent::at(left.start.block().start, GIANT);
            let piece = left.clip(FreeRuns::extent(first)).clip(most);
            return self.cut_from_run(first, piece, context).ok_or(left.start);
        }
        let (block, piece) =
            (self.own_block(left.start).ok_or(left.start)?, left.clip(left.start.block()));
        let found = Found { block, map: block.sweep(), start: piece.start };
        piece.frames().find(|it| !found.map.has(it.offset())).map_or(Ok(()), Err)?;
        let rest = Context { holder: Holder::of(Owner::Continued), ..*context };
        self.split.cut(&found, piece.len(), &rest).ok_or(left.start)
    }

    /// Splits the block around an allocated frame if it is wholly held, so that its parts can be held and
    /// freed apart.
    pub(crate) fn split_held(&mut self, frame: Frame) {
        if let Some(lifetime) = self.blocks.kind(frame).held_as() {
            let block = self.split_block(frame, lifetime, false);
            if block.head(0).is_none() {
                block.mark(0, BLOCK, Holder::of(Owner::Continued), true);
            }
        }
    }
}

/// Freeing.
impl Pool<'_> {
    /// Frees up to 512 wholly held blocks.
    #[inline]
    pub(crate) fn free_whole(&mut self, run: Owned) {
        let blocks = run.extent();
        debug_assert!(blocks.len() <= GIANT && blocks.len() == blocks.blocks() * BLOCK);
        self.blocks.at(blocks.start).erase(run);
        self.blocks.change_kinds(blocks, |_| Kind::FREE);
        self.list_free(blocks);
    }

    /// As `free_whole`, for the one block of that record.
    #[cfg_attr(target_pointer_width = "64", inline)]
    pub(crate) fn free_block(&mut self, block: BlockRef, run: Owned) {
        block.erase(run);
        self.blocks.change_kinds(block.start.block(), |_| Kind::FREE);
        self.list_free(block.start.block());
    }

    /// Lists and counts blocks whose kinds have just become free.
    #[cfg_attr(all(target_pointer_width = "64", not(debug_assertions)), inline(always))]
    pub(crate) fn list_free(&mut self, blocks: Extent) {
        self.runs.insert(&mut self.blocks, blocks);
        self.split.counts.credit_whole(blocks.len());
        self.note_freed(blocks);
    }

    /// Files a split block of the pool in which frames may have been freed. If all are free, it coalesces.
    pub(crate) fn file(&mut self, block: BlockRef) {
        if self.split.file(block) {
            self.split.pass(block, HomeId::POOL);
            block.set_role(Role::Whole);
            let kind = if block.clean.get() != 0 { Kind::FREE.cleaned() } else { Kind::FREE };
            self.blocks.change_kinds(block.start.block(), |_| kind);
            self.runs.insert(&mut self.blocks, block.start.block());
        }
        self.note_freed(block.start.block());
    }

    /// Takes a block over from a CPU's home, whose lock is held too.
    pub(crate) fn receive(&mut self, block: BlockRef, from: &Split<'_>) {
        // Or the zone's count might not cover the block.
        from.flush();
        from.pass(block, HomeId::POOL);
        self.split.set_bound(block, block.counted());
        self.file(block);
    }

    /// Hands a block in which a frame has been freed to a CPU's home, whose lock is held too.
    pub(crate) fn release(&mut self, block: BlockRef, to: &Split<'_>) {
        self.note_freed(block.start.block());
        self.split.pass(block, to.id);
        if to.file(block) {
            self.receive(block, to);
        }
    }

    #[inline]
    fn note_freed(&mut self, frames: Extent) {
        (self.lists.frees, self.lists.refused) = (self.lists.frees.wrapping_add(1), [None; 2]);
        self.note_dirty(frames);
    }
}

/// Looking.
impl Pool<'_> {
    /// The record of the block around `frame`, if it is split and the pool has it.
    #[inline]
    pub(crate) fn own_block(&self, frame: Frame) -> Option<BlockRef> {
        self.blocks.record(frame).filter(|it| it.home() == HomeId::POOL && it.role() != Role::Whole)
    }

    /// The pool's free frames in the block around `frame`, whatever its kind.
    pub(crate) fn free_map(&self, frame: Frame) -> FreeMap {
        match self.own_block(frame) {
            Some(block) => block.sweep(),
            None if self.blocks.kind(frame).is_free() => FreeMap::FULL,
            None => FreeMap::EMPTY,
        }
    }

    /// As `free_map`, and a split block's bound becomes exact.
    pub(crate) fn measured_map(&self, frame: Frame) -> FreeMap {
        let map = self.free_map(frame);
        self.own_block(frame).inspect(|block| self.split.set_bound(block, map.longest() as i32));
        map
    }

    /// The run of wholly free blocks around `frame`, if there is one.
    pub(crate) fn free_run_at(&mut self, frame: Frame) -> Option<Extent> {
        let is_free = self.blocks.kind(frame).is_free();
        is_free.then(|| FreeRuns::extent(FreeRuns::first_of_run(&mut self.blocks, frame)))
    }

    /// After the quick search has failed: whether a walk might still find a place in the pool.
    pub(crate) fn may_have_missed(&self, wanted: &Constraints) -> bool {
        let in_block = self.split.home.bound();
        let longest = match (wanted.is_whole_blocks(), wanted.stays_in_a_block()) {
            // Only compaction keeps a wholly free block split.
            _ if in_block >= BLOCK => usize::MAX,
            (true, _) => 0,
            (_, true) => in_block,
            _ => in_block + self.runs.bound() + in_block,
        };
        !self.lists.refused.iter().flatten().any(|it| wanted.is_as_strict_as(it))
            && (longest >= wanted.frames || !matches!(self.runs.find(wanted), Err(false)))
    }

    /// Notes that a walk found no place, unless the pool has gained frames since it had that many `frees`.
    pub(crate) fn remember_refusal(&mut self, wanted: &Constraints, frees: u32) {
        if self.lists.frees == frees {
            self.lists.refused = [Some(*wanted), self.lists.refused[0]];
        }
    }

    /// Where a few of the longest free extents are likely to start.
    pub(crate) fn roomy_places(&self) -> [Option<Frame>; 4] {
        let runs = &self.runs.bins;
        let [a, b, c] =
            Lifetime::ALL.map(|it| self.split.home.bins(it)).map(|it| it.first(it.highest()?));
        [runs.highest().and_then(|bin| runs.first(bin)), a, b, c].map(|it| Some(it?.start))
    }

    /// A number that changes whenever frames come to the pool.
    pub(crate) fn frees(&self) -> u32 {
        self.lists.frees
    }
}
