//! 32 of a zone's lists of blocks, with a bitmap of those that are not empty.

use crate::frames::meta::{Block, BlockRef, Blocks};

pub(super) struct Bins {
    /// Which 32 lists: 0 to 3.
    group: u8,
    occupied: u32,
}

impl Bins {
    pub(super) const fn new(group: u8) -> Self {
        Self { group, occupied: 0 }
    }

    #[inline(always)]
    fn list(&self, bin: u8) -> usize {
        usize::from(self.group % 4 * 32 + bin % 32)
    }

    #[inline(always)]
    pub(super) fn first<'z>(&self, blocks: &Blocks<'z>, bin: u8) -> Option<BlockRef<'z>> {
        blocks.first(self.list(bin))
    }

    /// The lowest bin from `bin` on that is not empty. `bin` is at most 32.
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    #[cfg_attr(not(target_pointer_width = "64"), inline(never))]
    pub(super) fn lowest_from(&self, bin: u8) -> Option<u8> {
        let left = self.occupied & u32::MAX.checked_shl(bin.into())?;
        (left != 0).then(|| left.trailing_zeros() as u8)
    }

    pub(super) fn highest(&self) -> Option<u8> {
        self.occupied.checked_ilog2().map(|bin| bin as u8)
    }

    /// Moves a block to another bin. Bin 0 stands for being in none.
    #[cfg_attr(target_pointer_width = "64", inline)]
    #[cfg_attr(not(target_pointer_width = "64"), inline(never))]
    pub(super) fn relink<'z>(&mut self, blocks: &mut Blocks<'z>, block: BlockRef<'z>, new: u8) {
        let old = core::mem::replace(&mut blocks.get(block).bin, new);
        if old != 0 {
            blocks.remove(self.list(old), block);
            self.occupied &= !(u32::from(self.first(blocks, old).is_none()) << (old % 32));
        }
        if new != 0 {
            blocks.push(self.list(new), block);
            self.occupied |= 1 << (new % 32);
        }
    }

    /// How many blocks are linked. `None` if a link or the bitmap is wrong, or a block does not `belong`.
    pub(super) fn count_checked<'z>(
        &self,
        blocks: &mut Blocks<'z>,
        belongs: impl Fn(BlockRef<'z>, Block) -> bool,
    ) -> Option<usize> {
        let count = |bin: u8| {
            ((self.occupied >> bin & 1 != 0) == self.first(blocks, bin).is_some()).then_some(())?;
            blocks.count_checked(self.list(bin), |block, it| it.bin == bin && belongs(block, it))
        };
        (0..32).map(count).sum()
    }
}
