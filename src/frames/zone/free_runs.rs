//! The coalescing free list of wholly free blocks.
//!
//! ```text
//! kinds    | held | FREE | FREE | FREE | FREE | held |
//! length          |   4  |      |   3  |   4  |
//!                   first         anchor last
//! ```
//!
//! Neighbouring free blocks of a zone always form one run, whose first block is linked in the bin for
//! its length. Both ends hold that length, so a freed block coalesces in constant time. To find the run
//! around any block, the run's *anchor*, its most aligned block, says how far back the run starts.

use super::bins::Bins;
use super::constraints::Constraints;
use super::counts::Count;
use crate::base::extent::{Extent, Frame};
use crate::frames::meta::{BLOCK, BlockRef, Blocks, GIANT};

/// How many runs of each bin a search looks at.
const TRIES: u32 = 4;

/// Lengths up to 15 have a bin each. After that there is one for each doubling.
#[inline]
fn bin_of(length: u32) -> u32 {
    if length < 16 { length } else { (12 + length.ilog2()).min(31) }
}

/// The frame so many blocks after `start`, or before it. Outside the zone, its kind is `ABSENT`.
#[inline]
fn offset(start: Frame, blocks: isize) -> Frame {
    Frame(start.0.wrapping_add_signed(blocks * BLOCK as isize))
}

pub(super) fn starts_a_run(blocks: &Blocks<'_>, frame: Frame) -> bool {
    blocks.kind(frame).is_free() && !blocks.kind(offset(frame, -1)).is_free()
}

/// The `length` of the block around `frame`, or 0 if it has no record.
fn length_at(blocks: &Blocks<'_>, frame: Frame) -> u32 {
    blocks.record(frame).map_or(0, |it| it.length.get())
}

/// Its zone's lock guards it, but anybody may peek at the count.
pub(crate) struct FreeRuns {
    pub(crate) bins: Bins<31>,
    /// The frames of all the runs.
    pub(crate) frames: Count,
}

impl FreeRuns {
    pub(crate) const fn new() -> Self {
        Self { bins: Bins::new(), frames: Count::zero() }
    }

    /// No run has more frames than this.
    pub(super) fn bound(&self) -> usize {
        let length = match self.bins.highest().unwrap_or(0) {
            bin @ ..16 => bin as usize,
            31 => self.frames.get() / BLOCK,
            bin => (2 << (bin - 12)) - 1,
        };
        length * BLOCK
    }

    /// The frames of the run that starts with `first`.
    #[inline]
    pub(super) fn extent(first: BlockRef) -> Extent {
        Extent::at(first.start, first.length.get() as usize * BLOCK)
    }

    /// The first block of the run around a free frame. The anchor of that run is the frame's block, rounded
    /// down or up to some power of two, so this tries each of those.
    pub(super) fn first_of_run(blocks: &mut Blocks<'_>, frame: Frame) -> BlockRef {
        debug_assert!(blocks.kind(frame).is_free());
        for size in (0..Frame::END.0.ilog2() - 8).map(|doublings| BLOCK << doublings) {
            let below = Frame(frame.0 & !(size - 1));
            for anchor in [below, below + size] {
                for first in [anchor, offset(anchor, 1 - (length_at(blocks, anchor) as isize))] {
                    // A block that is no anchor holds a stale length, so check the result.
                    let reach = (length_at(blocks, first)) as usize * BLOCK;
                    if frame.0.wrapping_sub(first.0) < reach && starts_a_run(blocks, first) {
                        return blocks.at(first);
                    }
                }
            }
        }
        unreachable!("every free block is in a run")
    }

    /// Lists blocks whose kinds have just become free, and coalesces them with their neighbours.
    #[cfg_attr(all(target_pointer_width = "64", not(debug_assertions)), inline(always))]
    pub(super) fn insert(&self, blocks: &mut Blocks<'_>, freed: Extent) {
        let (mut start, mut length) = (freed.start, ((freed.end - freed.start) / BLOCK) as u32);
        self.frames.add(freed.end - freed.start);
        if let Some(after) = blocks.free_end(freed.end) {
            length += after.length.get();
            self.bins.remove(after);
        }
        if let Some(before) = blocks.free_end(offset(start, -1)).map(|it| it.length.get()) {
            (start, length) = (offset(start, -(before as isize)), length + before);
        }
        let first = blocks.at(start);
        self.set_length(blocks, first, length);
    }

    /// Takes the whole blocks that `taken` touches out of the run at `first`. The caller changes their kinds.
    #[cfg_attr(all(target_pointer_width = "64", not(debug_assertions)), inline(always))]
    pub(super) fn remove(&self, blocks: &mut Blocks<'_>, first: BlockRef, taken: Extent) {
        let (before, count) = (((taken.start - first.start) / BLOCK) as u32, taken.blocks() as u32);
        let after = first.length.get() - before - count;
        self.set_length(blocks, first, before);
        if after > 0 {
            let rest = blocks.at(offset(first.start, (before + count) as isize));
            self.set_length(blocks, rest, after);
        }
        self.frames.sub(count as usize * BLOCK);
    }

    /// Finds a place in one of the shortest runs that have one, and gives that run too. On failure, says
    /// whether there were runs that it did not look at.
    #[cfg_attr(all(target_pointer_width = "64", not(debug_assertions)), inline(always))]
    pub(super) fn find(&self, wanted: &Constraints) -> Result<(BlockRef, Frame), bool> {
        let length = u32::try_from(wanted.frames.div_ceil(BLOCK)).map_err(|_| false)?;
        let (mut from, mut gave_up) = (bin_of(length), false);
        while let Some(bin) = self.bins.lowest_from(from) {
            let mut next = self.bins.first(bin);
            for _ in 0..TRIES {
                let Some(first) = next else { break };
                let run = Self::extent(first);
                // Cutting from the end is cheaper, since the run stays linked. But if the end is part of
                // an aligned 1 GiB page and the start is not, cut from the start to spare that page.
                let spare_end =
                    run.end.0.is_multiple_of(GIANT) && !run.start.0.is_multiple_of(GIANT);
                let end = Extent::new(run.end - run.len().min(length as usize * BLOCK), run.end);
                let at_end = if spare_end { None } else { wanted.first_in(end) };
                if let Some(start) = at_end.or_else(|| wanted.first_in(run)) {
                    return Ok((first, start));
                }
                next = first.next.get();
            }
            (from, gave_up) = (bin + 1, gave_up || next.is_some());
        }
        Err(gave_up)
    }

    /// The anchor of the run that starts at `start`, as a number of blocks from there.
    #[inline]
    fn anchor(start: Frame, length: u32) -> u32 {
        let (first, last) = (start.0 / BLOCK, start.0 / BLOCK + (length - 1) as usize);
        ((last & usize::MAX << ((first.wrapping_sub(1) ^ last) | 1).ilog2()) - first) as u32
    }

    /// Makes `first` the start of a run of that length, or of none, in the right bin.
    #[cfg_attr(target_pointer_width = "64", inline)]
    #[cfg_attr(not(target_pointer_width = "64"), inline(never))]
    fn set_length(&self, blocks: &mut Blocks<'_>, first: BlockRef, length: u32) {
        let mut tag = |distance: u32| {
            blocks.at(offset(first.start, distance as isize)).length.set(distance + 1)
        };
        if length > 1 {
            tag(length - 1);
            // In a run of two, the anchor is one of the ends.
            if length > 2 {
                tag(Self::anchor(first.start, length));
            }
        }
        first.length.set(length);
        if first.bin.get() != bin_of(length) {
            self.bins.put(first, bin_of(length), true);
        }
    }

    /// The length of the run at `start`, by the kinds, if its tags and its bin agree with that.
    pub(super) fn checked_length(blocks: &Blocks<'_>, start: Frame) -> Option<u32> {
        let length =
            (0..).take_while(|&index| blocks.kind(offset(start, index)).is_free()).count() as u32;
        let (first, anchor) = (blocks.record(start)?, Self::anchor(start, length));
        let [at_anchor, at_last] =
            [anchor, length - 1].map(|it| length_at(blocks, offset(start, it as isize)));
        let is_right =
            (first.length.get(), first.bin.get(), at_last) == (length, bin_of(length), length);
        (is_right && (anchor == 0 || at_anchor == anchor + 1)).then_some(length)
    }
}
