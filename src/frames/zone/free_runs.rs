//! The coalescing free list of wholly free blocks.
//!
//! ```text
//! kinds    | held | FREE | FREE | FREE | FREE | held |
//! length          |   4  |      |   3  |   4  |
//!                   first         anchor last
//! ```
//!
//! Neighbouring free blocks of a section always form one run, whose first block is linked in the bin for
//! its length. Both ends hold that length, so a freed block coalesces in constant time. To find the run
//! around any block, the run's *anchor*, its most aligned block, says how far back the run starts.

use super::audit::{Finding, check};
use super::bins::Bins;
use super::constraints::Constraints;
use crate::base::extent::{Extent, Frame};
use crate::frames::meta::{BLOCK, BlockId, Blocks, GIANT, Kind};

/// How many runs of each bin a search looks at.
const TRIES: u32 = 4;

/// Lengths up to 15 have a bin each. After that there is one for each doubling.
#[inline(always)]
fn bin_of(length: u32) -> u8 {
    if length < 16 { length as u8 } else { (12 + length.ilog2()).min(31) as u8 }
}

pub(super) struct FreeRuns {
    bins: Bins,
    count: u64,
}

impl FreeRuns {
    pub(super) const EMPTY: Self = Self { bins: Bins::EMPTY, count: 0 };

    /// How many blocks are wholly free.
    pub(super) fn count(&self) -> u64 {
        self.count
    }

    /// No run has more frames than this.
    pub(super) fn bound(&self) -> u64 {
        let length = match self.bins.highest().unwrap_or(0) {
            bin @ ..16 => bin.into(),
            31 => self.count,
            bin => (2 << (bin - 12)) - 1,
        };
        length * BLOCK
    }

    /// A run that is among the longest.
    pub(super) fn long_run(&self) -> Option<BlockId> {
        self.bins.first(self.bins.highest()?)
    }

    /// The frames of the run that starts at `first`.
    #[inline(always)]
    pub(super) fn extent(blocks: &mut Blocks<'_>, first: BlockId) -> Extent {
        Extent::at(blocks.start(first), u64::from(blocks.block(first).length) * BLOCK)
    }

    /// The first block of the run around a free block. The anchor of that run is the block's index,
    /// rounded down or up to some power of two, so this tries each of those.
    pub(super) fn first_of_run(blocks: &mut Blocks<'_>, id: BlockId) -> BlockId {
        debug_assert!(blocks.kind(id).is_free());
        for bits in 0..usize::BITS / 2 {
            let below = id.index() & ((1 << bits) - 1);
            for anchor in [id.minus(below), id.plus((1 << bits) - below)] {
                for first in [anchor, anchor.plus(1).minus(blocks.length(anchor))] {
                    // A block that is no anchor holds a stale length, so check the result.
                    let starts_a_run =
                        blocks.kind(first).is_free() && !blocks.kind(first.minus(1)).is_free();
                    if starts_a_run && (first..first.plus(blocks.length(first))).contains(&id) {
                        return first;
                    }
                }
            }
        }
        unreachable!("every free block is in a run")
    }

    /// Makes `count` blocks free, and coalesces them with their neighbours.
    pub(super) fn insert(&mut self, blocks: &mut Blocks<'_>, first: BlockId, count: u32) {
        blocks.set_kinds(first, count, Kind::FREE);
        self.count += u64::from(count);
        let (mut length, after) = (count, first.plus(count));
        if blocks.kind(after).is_free() {
            length += blocks.block(after).length;
            self.bins.unlink(blocks, after);
        }
        if blocks.kind(first.minus(1)).is_free() {
            let before = blocks.block(first.minus(1)).length;
            self.resize(blocks, first.minus(before), before + length);
        } else {
            self.link(blocks, first, length);
        }
    }

    /// Takes `count` blocks from `taken` on out of the run at `first`. The caller changes their kinds.
    #[inline]
    pub(super) fn remove(
        &mut self,
        blocks: &mut Blocks<'_>,
        first: BlockId,
        taken: BlockId,
        count: u32,
    ) {
        let before = taken.index() - first.index();
        let after = blocks.block(first).length - before - count;
        self.resize(blocks, first, before);
        if after > 0 {
            self.link(blocks, taken.plus(count), after);
        }
        self.count -= u64::from(count);
    }

    /// Finds a place in one of the shortest runs that have one, and gives that run too. On failure, says
    /// whether there were runs that it did not look at.
    #[inline]
    pub(super) fn find(
        &self,
        blocks: &mut Blocks<'_>,
        wanted: &Constraints,
    ) -> Result<(BlockId, Frame), bool> {
        let length = u32::try_from(wanted.frames.div_ceil(BLOCK)).map_err(|_| false)?;
        let (mut from, mut gave_up) = (bin_of(length), false);
        while let Some(bin) = self.bins.lowest_from(from) {
            let mut next = self.bins.first(bin);
            for _ in 0..TRIES {
                let Some(first) = next else { break };
                let run = Self::extent(blocks, first);
                // Cutting from the end is cheaper, since the run stays linked. But if the end is part of
                // an aligned 1 GiB page and the start is not, cut from the start to spare that page.
                let spare_end =
                    run.end.0.is_multiple_of(GIANT) && !run.start.0.is_multiple_of(GIANT);
                let end = Extent::new(run.end - run.len().min(u64::from(length) * BLOCK), run.end);
                let at_end = if spare_end { None } else { wanted.first_in(end) };
                if let Some(start) = at_end.or_else(|| wanted.first_in(run)) {
                    return Ok((first, start));
                }
                next = blocks.block(first).links.next;
            }
            (from, gave_up) = (bin + 1, gave_up || next.is_some());
        }
        Err(gave_up)
    }

    /// The anchor of the run that starts at `first`, as a distance from there.
    #[inline(always)]
    fn anchor(first: BlockId, length: u32) -> u32 {
        let (before, last) = (first.index().wrapping_sub(1), first.index() + length - 1);
        (last & u32::MAX << ((before ^ last) | 1).ilog2()) - first.index()
    }

    #[inline]
    fn write_length(blocks: &mut Blocks<'_>, first: BlockId, length: u32) {
        if length > 2 {
            let anchor = Self::anchor(first, length);
            blocks.block(first.plus(anchor)).length = anchor + 1;
        }
        blocks.block(first.plus(length - 1)).length = length;
        blocks.block(first).length = length;
    }

    fn link(&mut self, blocks: &mut Blocks<'_>, first: BlockId, length: u32) {
        Self::write_length(blocks, first, length);
        self.bins.link(blocks, first, bin_of(length));
    }

    /// Changes the length of a linked run, to zero if need be.
    #[inline]
    fn resize(&mut self, blocks: &mut Blocks<'_>, first: BlockId, length: u32) {
        if blocks.block(first).bin == bin_of(length) {
            return Self::write_length(blocks, first, length);
        }
        self.bins.unlink(blocks, first);
        if length > 0 {
            self.link(blocks, first, length);
        }
    }

    /// Checks that the bins hold exactly the runs that the kinds show.
    pub(super) fn audit(&self, blocks: &mut Blocks<'_>, near: Frame) -> Finding {
        let (mut runs, mut count) = (0, 0);
        for section in blocks.sections() {
            let mut length = 0;
            for at in section.extent().by_block().map(|piece| piece.start) {
                let last = section.block_of(at);
                length = if blocks.kind(last).is_free() { length + 1 } else { 0 };
                if length > 0 && !blocks.kind(last.plus(1)).is_free() {
                    let (first, anchor) =
                        (last.minus(length - 1), Self::anchor(last.minus(length - 1), length));
                    let ends = (blocks.length(first), blocks.length(last), blocks.block(first).bin);
                    let anchored = anchor == 0 || blocks.length(first.plus(anchor)) == anchor + 1;
                    check(
                        ends == (length, length, bin_of(length)) && anchored,
                        "a free run's tags are wrong",
                        at,
                    )?;
                    (runs, count) = (runs + 1, count + u64::from(length));
                }
            }
        }
        check(count == self.count, "a zone's counts are wrong", near)?;
        let linked = self.bins.count_checked(blocks, |blocks, id| {
            blocks.kind(id).is_free() && !blocks.kind(id.minus(1)).is_free()
        });
        check(linked == Some(runs), "the free list is damaged", near)
    }
}
