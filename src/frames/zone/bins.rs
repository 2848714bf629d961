//! 32 lists of blocks, with a bitmap of those that are not empty.

use crate::frames::meta::{BlockId, Blocks};
use crate::sync::List;

pub(super) struct Bins {
    lists: [List<BlockId>; 32],
    occupied: u32,
}

impl Bins {
    pub(super) const EMPTY: Self = Self { lists: [List::EMPTY; 32], occupied: 0 };

    #[inline(always)]
    pub(super) fn first(&self, bin: u8) -> Option<BlockId> {
        self.lists[usize::from(bin % 32)].first()
    }

    /// The lowest bin from `bin` on that is not empty.
    #[inline(always)]
    pub(super) fn lowest_from(&self, bin: u8) -> Option<u8> {
        let left = self.occupied & u32::MAX.checked_shl(bin.into())?;
        (left != 0).then(|| left.trailing_zeros() as u8)
    }

    pub(super) fn highest(&self) -> Option<u8> {
        self.occupied.checked_ilog2().map(|bin| bin as u8)
    }

    #[inline]
    pub(super) fn link(&mut self, blocks: &mut Blocks<'_>, id: BlockId, bin: u8) {
        self.lists[usize::from(bin % 32)].push(blocks, id);
        self.occupied |= 1 << (bin % 32);
        blocks.block(id).bin = bin;
    }

    #[inline]
    pub(super) fn unlink(&mut self, blocks: &mut Blocks<'_>, id: BlockId) {
        let bin = core::mem::take(&mut blocks.block(id).bin) % 32;
        let list = &mut self.lists[usize::from(bin)];
        list.remove(blocks, id);
        self.occupied &= !(u32::from(list.first().is_none()) << bin);
    }

    /// How many blocks are linked. `None` if a link or the bitmap is wrong, or a block does not `belong`.
    pub(super) fn count_checked(
        &self,
        blocks: &mut Blocks<'_>,
        belongs: impl Fn(&mut Blocks<'_>, BlockId) -> bool,
    ) -> Option<usize> {
        let count = |(bin, list): (u8, &List<BlockId>)| {
            ((self.occupied >> bin & 1 != 0) == list.first().is_some()).then_some(())?;
            list.count_checked(blocks, |blocks, id| {
                belongs(blocks, id) && blocks.block(id).bin == bin
            })
        };
        (0..).zip(&self.lists).map(count).sum()
    }
}
