//! Where a run may lie: its length, alignment, boundary and ceiling, in frames.

use crate::base::extent::{Extent, Frame};
use crate::frames::meta::{BLOCK, FreeMap};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Constraints {
    pub(crate) frames: usize,
    /// A power of two. The start is `phase` more than a multiple of it.
    pub(crate) align: usize,
    /// Not zero only for the heap, which aligns virtual addresses and sets no boundary.
    pub(crate) phase: usize,
    /// A power of two, at least `frames`. The run crosses no multiple of it.
    pub(crate) boundary: usize,
    /// The run ends at or before this frame.
    pub(crate) ceiling: Frame,
}

impl Constraints {
    #[inline]
    pub(crate) const fn anywhere(frames: usize) -> Self {
        Self { frames, align: 1, phase: 0, boundary: Frame::END.0, ceiling: Frame::END }
    }

    /// The lowest place for the run in `free`.
    #[cfg_attr(target_pointer_width = "64", inline)]
    #[cfg_attr(not(target_pointer_width = "64"), inline(never))]
    pub(crate) fn first_in(&self, free: Extent) -> Option<Frame> {
        let mut start = free.start.0 + (self.phase.wrapping_sub(free.start.0) & (self.align - 1));
        if start ^ (start + self.frames - 1) >= self.boundary {
            start = (start | (self.boundary - 1)) + 1;
        }
        (Frame(start + self.frames) <= free.end.min(self.ceiling)).then_some(Frame(start))
    }

    /// Whether the run may start there.
    #[inline]
    pub(crate) fn allow(&self, start: Frame) -> bool {
        let is_aligned = start.0 & (self.align - 1) == self.phase;
        is_aligned
            && start.0 ^ (start.0 + self.frames - 1) < self.boundary
            && start + self.frames <= self.ceiling
    }

    /// The lowest place for the run among the free frames of the block that starts at `base`.
    #[inline]
    pub(crate) fn first_among(&self, map: &FreeMap, base: Frame) -> Option<Frame> {
        map.extents(base)
            .filter(|free| free.end - free.start >= self.frames)
            .find_map(|free| self.first_in(free))
    }

    /// Whether there is no place for this run wherever there is none for `other`.
    pub(crate) fn is_as_strict_as(&self, other: &Self) -> bool {
        (self.frames >= other.frames && self.align >= other.align)
            && self.phase & (other.align - 1) == other.phase
            && (self.boundary <= other.boundary && self.ceiling <= other.ceiling)
    }

    /// Whether the run is sure to lie within one block.
    pub(crate) const fn stays_in_a_block(&self) -> bool {
        self.boundary <= BLOCK
            || (self.frames <= self.align && self.frames <= BLOCK && self.phase == 0)
    }

    /// Whether the run can only be made of wholly free blocks.
    #[inline]
    pub(crate) const fn is_whole_blocks(&self) -> bool {
        (self.frames | self.align | self.phase).is_multiple_of(BLOCK)
    }
}
