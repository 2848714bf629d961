//! Where a run may lie: its length, alignment, boundary and ceiling, in frames.
#![forbid(unsafe_code)]

use super::descriptor::BLOCK;
use crate::extent::{Extent, Frame};

#[derive(Clone, Copy, Debug)]
pub(super) struct Shape {
    pub(super) frames: u64,
    /// A power of two. The start is `phase` more than a multiple of it.
    pub(super) align: u64,
    /// Not zero only for the heap, which aligns virtual addresses and sets no boundary.
    pub(super) phase: u64,
    /// A power of two, at least `frames`. The run crosses no multiple of it.
    pub(super) boundary: u64,
    /// The run ends at or before this frame.
    pub(super) ceiling: Frame,
}

impl Shape {
    #[inline(always)]
    pub(super) const fn anywhere(frames: u64) -> Self {
        Self { frames, align: 1, phase: 0, boundary: Frame::END.0, ceiling: Frame::END }
    }

    /// The lowest place for the run in `free`.
    #[inline(always)]
    pub(super) fn first_in(&self, free: Extent) -> Option<Frame> {
        let mut start = free.start.0 + (self.phase.wrapping_sub(free.start.0) & (self.align - 1));
        if start ^ (start + self.frames - 1) >= self.boundary {
            start = (start | (self.boundary - 1)) + 1;
        }
        (Frame(start + self.frames) <= free.end.min(self.ceiling)).then_some(Frame(start))
    }

    /// Whether the run can only be made of wholly free blocks.
    #[inline(always)]
    pub(super) const fn is_whole_blocks(&self) -> bool {
        (self.frames | self.align | self.phase).is_multiple_of(BLOCK)
    }
}
