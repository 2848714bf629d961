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
use crate::frames::meta::{BLOCK, BlockRef, Blocks, GIANT, Kind, Section};

/// How many runs of each bin a search looks at.
const TRIES: u32 = 4;

/// Lengths up to 15 have a bin each. After that there is one for each doubling.
#[inline(always)]
fn bin_of(length: u32) -> u8 {
    if length < 16 { length as u8 } else { (12 + length.ilog2()).min(31) as u8 }
}

/// The frame so many blocks after `start`, or before it. Outside a section, its kind is `ABSENT`.
#[inline(always)]
fn offset(start: Frame, blocks: i64) -> Frame {
    Frame(start.0.wrapping_add_signed(blocks * BLOCK as i64))
}

#[inline(always)]
fn starts_a_run(section: &Section, frame: Frame) -> bool {
    section.kind(frame).is_free() && !section.kind(offset(frame, -1)).is_free()
}

pub(super) struct FreeRuns {
    bins: Bins,
    count: u64,
}

impl FreeRuns {
    pub(super) const EMPTY: Self = Self { bins: Bins::new(3), count: 0 };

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
    pub(super) fn long_run<'z>(&self, blocks: &Blocks<'z>) -> Option<BlockRef<'z>> {
        self.bins.first(blocks, self.bins.highest()?)
    }

    /// The frames of the run that starts with `first`.
    #[inline(always)]
    pub(super) fn extent<'z>(blocks: &mut Blocks<'z>, first: BlockRef<'z>) -> Extent {
        Extent::at(first.start(), u64::from(blocks.get(first).length) * BLOCK)
    }

    /// The first block of the run around a free frame. The anchor of that run is the frame's block, rounded
    /// down or up to some power of two, so this tries each of those.
    pub(super) fn first_of_run<'z>(
        blocks: &mut Blocks<'z>,
        section: &Section,
        frame: Frame,
    ) -> BlockRef<'z> {
        debug_assert!(section.kind(frame).is_free());
        for size in (0..50).map(|doublings| BLOCK << doublings) {
            let below = Frame(frame.0 & !(size - 1));
            for anchor in [below, below + size] {
                for first in [anchor, offset(anchor, 1 - i64::from(blocks.length(section, anchor)))]
                {
                    // A block that is no anchor holds a stale length, so check the result.
                    let reach = u64::from(blocks.length(section, first)) * BLOCK;
                    if starts_a_run(section, first) && frame.0.wrapping_sub(first.0) < reach {
                        return blocks.at(section, first);
                    }
                }
            }
        }
        unreachable!("every free block is in a run")
    }

    /// Makes whole blocks free, and coalesces them with their neighbours.
    #[cfg_attr(target_pointer_width = "64", inline)]
    #[cfg_attr(not(target_pointer_width = "64"), inline(never))]
    pub(super) fn insert(&mut self, blocks: &mut Blocks<'_>, section: &Section, freed: Extent) {
        let (mut start, mut length) = (freed.start, ((freed.end - freed.start) / BLOCK) as u32);
        (0..length).for_each(|index| {
            blocks.change_kind(section, offset(start, index.into()), |_| Kind::FREE)
        });
        self.count += u64::from(length);
        if section.kind(freed.end).is_free() {
            let after = blocks.at(section, freed.end);
            length += blocks.get(after).length;
            self.bins.relink(blocks, after, 0);
        }
        let is_new = !section.kind(offset(start, -1)).is_free();
        if !is_new {
            let last_before = blocks.at(section, offset(start, -1));
            let before = blocks.get(last_before).length;
            (start, length) = (offset(start, -i64::from(before)), length + before);
        }
        let first = blocks.at(section, start);
        debug_assert!(is_new == (blocks.get(first).bin == 0));
        self.set_length(blocks, first, length);
    }

    /// Takes the whole blocks that `taken` touches out of the run at `first`. The caller changes their kinds.
    #[cfg_attr(target_pointer_width = "64", inline)]
    #[cfg_attr(not(target_pointer_width = "64"), inline(never))]
    pub(super) fn remove<'z>(
        &mut self,
        blocks: &mut Blocks<'z>,
        first: BlockRef<'z>,
        taken: Extent,
    ) {
        let (before, count) =
            (((taken.start - first.start()) / BLOCK) as u32, taken.blocks() as u32);
        let after = blocks.get(first).length - before - count;
        self.set_length(blocks, first, before);
        if after > 0 {
            let rest = blocks.at(first.section(), offset(first.start(), (before + count).into()));
            self.set_length(blocks, rest, after);
        }
        self.count -= u64::from(count);
    }

    /// Finds a place in one of the shortest runs that have one, and gives that run too. On failure, says
    /// whether there were runs that it did not look at.
    #[inline]
    pub(super) fn find<'z>(
        &self,
        blocks: &mut Blocks<'z>,
        wanted: &Constraints,
    ) -> Result<(BlockRef<'z>, Frame), bool> {
        let length = u32::try_from(wanted.frames.div_ceil(BLOCK)).map_err(|_| false)?;
        let (mut from, mut gave_up) = (bin_of(length), false);
        while let Some(bin) = self.bins.lowest_from(from) {
            let mut next = self.bins.first(blocks, bin);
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
                next = blocks.next(first);
            }
            (from, gave_up) = (bin + 1, gave_up || next.is_some());
        }
        Err(gave_up)
    }

    /// The anchor of the run that starts at `start`, as a number of blocks from there.
    #[inline(always)]
    fn anchor(start: Frame, length: u32) -> u32 {
        let (first, last) = (start.0 / BLOCK, start.0 / BLOCK + u64::from(length - 1));
        ((last & u64::MAX << ((first.wrapping_sub(1) ^ last) | 1).ilog2()) - first) as u32
    }

    /// Makes `first` the start of a run of that length, or of none, in the right bin.
    #[inline]
    fn set_length<'z>(&mut self, blocks: &mut Blocks<'z>, first: BlockRef<'z>, length: u32) {
        let mut tag = |distance: u32| {
            let block = blocks.at(first.section(), offset(first.start(), distance.into()));
            blocks.get(block).length = distance + 1;
        };
        if length > 1 {
            tag(length - 1);
            // In a run of two, the anchor is one of the ends.
            if length > 2 {
                tag(Self::anchor(first.start(), length));
            }
        }
        blocks.get(first).length = length;
        if blocks.get(first).bin != bin_of(length) {
            self.bins.relink(blocks, first, bin_of(length));
        }
    }

    /// Checks that the bins hold exactly the runs that the kinds of the zone's `sections` show.
    pub(super) fn audit<'s>(
        &self,
        blocks: &mut Blocks<'_>,
        sections: impl Iterator<Item = &'s Section>,
        near: Frame,
    ) -> Finding {
        let (mut runs, mut count) = (0, 0);
        for section in sections {
            for start in section
                .extent()
                .by_block()
                .map(|it| it.start)
                .filter(|&it| starts_a_run(section, it))
            {
                let length = (0..)
                    .take_while(|&index| section.kind(offset(start, index)).is_free())
                    .count() as u32;
                let (first, anchor) = (blocks.at(section, start), Self::anchor(start, length));
                let [at_anchor, at_last] =
                    [anchor, length - 1].map(|it| blocks.length(section, offset(start, it.into())));
                let tags = (blocks.get(first).length, blocks.get(first).bin, at_last);
                let is_right = tags == (length, bin_of(length), length)
                    && (anchor == 0 || at_anchor == anchor + 1);
                check(is_right, "a free run's tags are wrong", start)?;
                (runs, count) = (runs + 1, count + u64::from(length));
            }
        }
        check(count == self.count, "a zone's counts are wrong", near)?;
        let linked = self
            .bins
            .count_checked(blocks, |block, _| starts_a_run(block.section(), block.start()));
        check(linked == Some(runs), "the free list is damaged", near)
    }
}
