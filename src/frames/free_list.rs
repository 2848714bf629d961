//! The coalescing free list of wholly free blocks.
//!
//! ```text
//! kinds    | held | FREE | FREE | FREE | FREE | held |
//! blocks          | head |      |      | tail |          both ends hold the length
//! ```
//!
//! Neighbouring free blocks of a stretch are always one run, whose head is filed by the logarithm of
//! its length. Nothing here touches a frame's descriptor.
#![forbid(unsafe_code)]

use super::descriptor::{BLOCK, BlockIndex, Kind, Lifetime};
use super::free_map::Hole;
use super::pool::{Pool, Taken, within_block};
use super::shape::Shape;
use super::table::Stretch;
use crate::extent::Extent;

/// Frames in a giant page: 1 GiB with 4 KiB frames.
pub(super) const GIANT: u64 = BLOCK * BLOCK;

/// `blocks` is not zero.
#[inline(always)]
pub(super) fn bin_of_run(blocks: u32) -> u8 {
    (blocks | 1).ilog2() as u8
}

impl<'a> Pool<'a, '_> {
    #[inline(always)]
    pub(super) fn run_at(&self, stretch: &Stretch, head: BlockIndex) -> Extent {
        Extent::at(stretch.start_of(head), self.blocks[head.get()].length * BLOCK)
    }

    /// The head of the run around a free block. Either an end of it is near, or it is one of the few
    /// long runs.
    pub(super) fn head_of_run(&self, stretch: &Stretch, block: BlockIndex) -> BlockIndex {
        const NEAR: u32 = 64;
        for step in 0..NEAR {
            if !self.is_free_in(stretch, block.minus(step + 1)) {
                return block.minus(step);
            } else if !self.is_free_in(stretch, block.plus(step + 1)) {
                return block
                    .plus(step + 1)
                    .minus(self.blocks[block.plus(step).get()].length as u32);
            }
        }
        for bin in self.lists.whole.from(bin_of_run(2 * NEAR)) {
            let mut head = self.lists.whole.head(bin);
            while head != BlockIndex::NONE {
                if head <= block && u64::from(block.0 - head.0) < self.blocks[head.get()].length {
                    return head;
                }
                head = self.blocks[head.get()].next;
            }
        }
        unreachable!("every free block is in a filed run")
    }

    #[inline(always)]
    pub(super) fn is_free_in(&self, stretch: &Stretch, block: BlockIndex) -> bool {
        stretch.has_block(block) && self.kind(block).is_free()
    }

    #[inline(always)]
    fn tag_run(&mut self, head: BlockIndex, blocks: u32) {
        self.blocks[head.plus(blocks - 1).get()].length = blocks.into();
        self.blocks[head.get()].length = blocks.into();
    }

    #[inline(always)]
    fn file_run(&mut self, stretch: &Stretch, head: BlockIndex, blocks: u32) {
        self.tag_run(head, blocks);
        self.blocks[head.get()].stretch = stretch.index;
        self.lists.whole.link(self.blocks, head, bin_of_run(blocks));
    }

    /// Changes the length of a filed run, to zero if need be.
    #[inline(always)]
    fn resize_run(&mut self, stretch: &Stretch, head: BlockIndex, blocks: u32) {
        if blocks >> (self.blocks[head.get()].bin % 32) == 1 {
            return self.tag_run(head, blocks);
        }
        self.lists.whole.unlink(self.blocks, head);
        if blocks > 0 {
            self.file_run(stretch, head, blocks);
        }
    }

    /// Makes blocks wholly free and merges them with their neighbours. The caller counts the frames.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn give_blocks(&mut self, stretch: &Stretch, first: BlockIndex, blocks: u32) {
        for i in 0..blocks {
            self.set_kind(first.plus(i), Kind::FREE);
        }
        self.lists.whole_blocks += blocks;
        let (mut length, after) = (blocks, first.plus(blocks));
        if self.is_free_in(stretch, after) {
            length += self.blocks[after.get()].length as u32;
            self.lists.whole.unlink(self.blocks, after);
        }
        if self.is_free_in(stretch, first.minus(1)) {
            let before = self.blocks[first.minus(1).get()].length as u32;
            self.resize_run(stretch, first.minus(before), before + length);
        } else {
            self.file_run(stretch, first, length);
        }
    }

    /// Serves a shape from the smallest run that fits. Only a shape with a ceiling, or aligned to
    /// more than a block, makes it look at more runs than those of one bin.
    pub(super) fn take_in_whole(&mut self, shape: &Shape, lifetime: Lifetime) -> Option<Taken<'a>> {
        let blocks = u32::try_from(shape.frames.div_ceil(BLOCK)).ok()?;
        for bin in self.lists.whole.from(bin_of_run(blocks)) {
            let mut head = self.lists.whole.head(bin);
            while head != BlockIndex::NONE {
                let stretch = self.stretch_of(head);
                let run = self.run_at(stretch, head);
                // The end is cheaper, since the head stays filed. But a giant page that ends there
                // is spared while the start has blocks that belong to none.
                let spare_end =
                    run.end.0.is_multiple_of(GIANT) && !run.start.0.is_multiple_of(GIANT);
                let tail = Extent::new(run.end - run.len().min(u64::from(blocks) * BLOCK), run.end);
                let at_end = if spare_end { None } else { shape.first_in(tail) };
                if let Some(start) = at_end.or_else(|| shape.first_in(run)) {
                    let extent = Extent::at(start, shape.frames);
                    let clean = self.take_from_run(stretch, head, extent, lifetime);
                    return Some(Taken { stretch, start, clean });
                }
                head = self.blocks[head.get()].next;
            }
        }
        None
    }

    /// Takes `extent` out of the run at `head`, and breaks the blocks that it covers in part.
    /// Returns whether it is clean.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn take_from_run(
        &mut self,
        stretch: &Stretch,
        head: BlockIndex,
        extent: Extent,
        lifetime: Lifetime,
    ) -> bool {
        let (first, end) =
            (stretch.block_of(extent.start), stretch.block_of(extent.end - 1).plus(1));
        let run_end = head.plus(self.blocks[head.get()].length as u32);
        self.resize_run(stretch, head, first.0 - head.0);
        if end < run_end {
            self.file_run(stretch, end, run_end.0 - end.0);
        }
        self.lists.whole_blocks -= end.0 - first.0;
        let mut clean = true;
        for (piece, block) in extent.by_block().zip(first.0..) {
            let block = BlockIndex(block);
            let was_clean = self.kind(block).has(Kind::CLEAN);
            clean &= was_clean;
            if piece.len() == BLOCK {
                self.zone.free.sub(BLOCK);
                self.set_kind(block, Kind::body(lifetime));
            } else {
                self.break_and_take(stretch, piece, lifetime, was_clean);
            }
        }
        clean
    }

    #[inline(never)]
    fn break_and_take(
        &mut self,
        stretch: &Stretch,
        piece: Extent,
        lifetime: Lifetime,
        clean: bool,
    ) {
        self.break_block(stretch, piece.start, lifetime, Hole::at(0, BLOCK as u32), clean);
        self.take_hole(stretch.block_of(piece.start), within_block(piece));
    }
}
