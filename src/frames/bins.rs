//! Doubly linked lists of blocks, with a bitmap of the lists that are not empty.
#![forbid(unsafe_code)]

use super::descriptor::{Block, BlockIndex};

#[derive(Debug)]
pub(super) struct Bins {
    heads: [BlockIndex; 32],
    occupied: u32,
}

impl Bins {
    pub(super) const EMPTY: Self = Self { heads: [BlockIndex::NONE; 32], occupied: 0 };

    #[inline(always)]
    pub(super) fn head(&self, bin: u8) -> BlockIndex {
        self.heads[usize::from(bin % 32)]
    }

    /// The occupied bins from `first` upward, as they are now.
    #[inline(always)]
    pub(super) fn from(&self, first: u8) -> impl Iterator<Item = u8> + use<> {
        let mut left = self.occupied & u32::MAX << (first % 32);
        core::iter::from_fn(move || {
            let bin = left.trailing_zeros() as u8;
            left &= left.wrapping_sub(1);
            (bin < 32).then_some(bin)
        })
    }

    #[inline(always)]
    pub(super) fn link(&mut self, blocks: &mut [Block], index: BlockIndex, bin: u8) {
        let next = core::mem::replace(&mut self.heads[usize::from(bin % 32)], index);
        self.occupied |= 1 << (bin % 32);
        let block = &mut blocks[index.get()];
        (block.next, block.previous, block.bin) = (next, BlockIndex::NONE, bin);
        blocks[next.get()].previous = index;
    }

    /// How many blocks are filed; `None` if a link or the bitmap is wrong, or a block does not `belong`.
    pub(super) fn count(
        &self,
        blocks: &[Block],
        belongs: impl Fn(BlockIndex) -> bool,
    ) -> Option<usize> {
        let mut count = 0;
        for bin in 0..32 {
            let (mut previous, mut index) = (BlockIndex::NONE, self.head(bin));
            ((self.occupied >> bin & 1 == 0) == (index == BlockIndex::NONE)).then_some(())?;
            while index != BlockIndex::NONE {
                let block = blocks.get(index.get())?;
                ((block.previous, block.bin) == (previous, bin) && belongs(index)).then_some(())?;
                (previous, index, count) = (index, block.next, count + 1);
            }
        }
        Some(count)
    }

    /// Has no branch on the block's place in its list: a missing neighbour is the scratch block.
    #[inline(always)]
    pub(super) fn unlink(&mut self, blocks: &mut [Block], index: BlockIndex) {
        let Block { next, previous, bin, .. } = blocks[index.get()];
        blocks[next.get()].previous = previous;
        blocks[previous.get()].next = next;
        let head = &mut self.heads[usize::from(bin % 32)];
        *head = core::hint::select_unpredictable(previous == BlockIndex::NONE, next, *head);
        self.occupied &= !(u32::from(*head == BlockIndex::NONE) << (bin % 32));
    }
}
