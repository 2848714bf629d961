//! Work on ranges that may span blocks and zones. A lock is held for one split block, or 512 whole ones, at a time.
//!
//! A run that leaves its block is marked in each split block that it touches: with its own descriptor in the first,
//! and as `Continued` in the others. Whole blocks say by their kind that they are held.
#![forbid(unsafe_code)]

use core::iter;

use super::Context;
use super::zone::Zone;
use super::zones::Zones;
use crate::base::extent::{Extent, Frame};
use crate::frames::meta::{
    BLOCK, BlockRef, Descriptor, GIANT, Holder, Kind, Owned, Owner, ZoneKey,
};
use crate::platform::Platform;

/// Frames that lie in one zone.
type Piece<P> = (&'static Zone<P>, Extent);

impl<P: Platform> Zones<P> {
    /// The RAM in `left` in ascending order, cut where its zone changes and at each multiple of `size`, a power of two.
    #[inline]
    pub(crate) fn pieces(
        &self,
        mut left: Extent,
        size: usize,
    ) -> impl Iterator<Item = Piece<P>> + Clone {
        iter::from_fn(move || self.next_piece(&mut left, size))
    }

    /// The RAM that `zone` has `within` an extent, in ascending order and cut at each block.
    pub(crate) fn pieces_of(
        &self,
        zone: &Zone<P>,
        within: Extent,
    ) -> impl Iterator<Item = Extent> + Clone {
        self.pieces(within, BLOCK).filter(|(it, _)| it.key() == zone.key()).map(|(_, piece)| piece)
    }

    #[inline(never)]
    pub(super) fn next_piece(&self, left: &mut Extent, size: usize) -> Option<Piece<P>> {
        while !left.is_empty() {
            let (start, (key, mut end)) = (left.start, self.table.key_at(left.start));
            if key == ZoneKey::NONE {
                left.start = end;
                continue;
            }
            let limit = left.end.min(Frame((start.0 | (size - 1)) + 1));
            while end < limit
                && let (next, further) = self.table.key_at(end)
                && next == key
            {
                end = further;
            }
            left.start = end.min(limit);
            // While the allocator starts, the table is there a moment before the zones.
            return Some((self.zone(key)?, Extent::new(start, left.start)));
        }
        None
    }

    /// The first frames of `left` that are in no zone.
    pub(crate) fn first_hole(&self, mut left: Extent) -> Option<Extent> {
        let mut hole = None::<Extent>;
        while !left.is_empty() {
            let (key, end) = self.table.key_at(left.start);
            if key == ZoneKey::NONE {
                hole = Some(Extent::new(hole.map_or(left.start, |it| it.start), end.min(left.end)));
            } else if hole.is_some() {
                break;
            }
            left.start = end;
        }
        hole
    }

    /// Whether a run may go on into `frame` from the one before. A record has room for one run that leaves it, so
    /// within a block a run may cross only a band's limit, beyond which the zone below cannot come back.
    pub(crate) fn may_join(&self, frame: Frame) -> bool {
        frame.offset() == 0 || self.table.key_at(frame - 1).0.is_alike(self.table.key_at(frame).0)
    }

    /// Allocates all of `extent` for a request, or nothing. The error is the first frame that was not to be had.
    pub(crate) fn alloc_exact(&self, extent: Extent, context: &Context) -> Result<Owned, Frame> {
        let mut run = Owned::empty_at(extent.start);
        let outcome = self.pieces(extent, GIANT).try_for_each(|(zone, piece)| {
            while run.extent().end < piece.end {
                let left = Extent::new(run.extent().end, piece.end);
                let goes_on = left.start == extent.start || self.may_join(left.start);
                (left.start >= piece.start && goes_on).then_some(()).ok_or(left.start)?;
                run.append(self.with_block(zone, left.start, |pool| pool.take(left, context))?);
            }
            Ok(())
        });
        match outcome.and((run.extent() == extent).then_some(()).ok_or(run.extent().end)) {
            Ok(()) => {
                self.label(&run, context.holder, extent.start);
                Ok(run)
            }
            Err(busy) => {
                self.free(run);
                Err(busy)
            }
        }
    }

    /// Frees a run of any length.
    #[inline(never)]
    pub(crate) fn free(&self, mut run: Owned) {
        while let left = run.extent()
            && !left.is_empty()
        {
            let (key, mut end) = self.table.key_at(left.start);
            if self.table.kind(left.start) == Kind::SPLIT {
                self.free_in(self.record_of(left.start), run.split_off(end));
                continue;
            }
            // The blocks are the caller's, so their kinds stay as they are.
            end = left.start + BLOCK;
            let is_alike =
                |it| self.table.kind(it) != Kind::SPLIT && self.table.key_at(it).0 == key;
            while end < left.end.min(left.start + GIANT) && is_alike(end) {
                end = end + BLOCK;
            }
            self.with_pool(self.zone_of(key), |pool| pool.free_whole(run.split_off(end)));
        }
    }

    /// The record of a frame that is in a split block, or starts a run.
    #[inline]
    pub(crate) fn record_of(&self, frame: Frame) -> BlockRef {
        self.table.record(frame).unwrap_or_else(|| unreachable!("the block has been used"))
    }

    /// Runs `work` on the record of a frame of RAM while nobody can sweep it. Its second argument is the part of
    /// `run` in that record, and its third says whether the block is split.
    fn rewrite(&self, frame: Frame, run: Extent, work: &dyn Fn(BlockRef, Extent, bool)) {
        let mut pieces = self.pieces(run.clip(frame.block()), BLOCK);
        if let Some((zone, part)) = pieces.find(|(_, part)| part.contains(frame)) {
            let write = || self.with_pool(zone, |pool| pool.blocks.at(frame));
            let block = self.table.record(frame).unwrap_or_else(write);
            self.with_guard(zone, block, &mut |pool, _| {
                work(block, part, pool.blocks.kind(frame) == Kind::SPLIT)
            });
        }
    }

    /// Marks `run` as one run of `holder`, which has one reference. They may have been several
    /// runs, or part of one: then `seam` lies in the one other block whose marks are wrong.
    pub(crate) fn label(&self, run: &Owned, holder: Holder, seam: Frame) {
        let run = run.extent();
        let mark = |block: BlockRef, part: Extent, is_split| {
            let is_within = part == run && run.len() < BLOCK;
            match (part.start == run.start, is_split) {
                (true, true) => block.relabel(part, run.len(), holder, is_within),
                (true, false) => block.mark(0, run.len(), holder, false),
                (false, true) => {
                    block.relabel(part, part.len(), Holder::of(Owner::Continued), true)
                }
                (false, false) => block.set(0, Descriptor::FREE),
            }
        };
        if seam != run.start {
            self.rewrite(seam, run, &mark);
        }
        self.rewrite(run.start, run, &mark);
    }

    /// Marks each frame of `run` that is in the block around `frame` as an allocation of `holder`.
    pub(crate) fn scatter(&self, run: &Owned, frame: Frame, holder: Holder) {
        if self.table.kind(frame) != Kind::SPLIT {
            self.with_pool(self.zone_of(self.table.key_at(frame).0), |pool| pool.split_held(frame));
        }
        let each = Descriptor::of(holder, false);
        self.rewrite(frame, run.extent(), &|block, part, _| {
            part.frames().for_each(|it| block.set(it.offset(), each))
        });
    }

    /// Makes `run` two runs. It keeps the second, which starts at `at`, and this returns the first.
    pub(crate) fn cut(&self, run: &mut Owned, at: Frame, holder: Holder) -> Owned {
        // Once each frame covers itself, neither part shows as free while the other is marked.
        if at.offset() != 0 {
            self.scatter(run, at, Holder::of(Owner::Continued));
        }
        let first = run.split_off(at);
        self.label(&first, holder, at - 1);
        self.label(run, holder, at);
        first
    }
}
