//! What a sweep makes of a block's descriptors. In a bitmap, free neighbours coalesce by themselves.
#![forbid(unsafe_code)]

use core::iter;

use super::block::BLOCK;
use crate::base::extent::{Extent, Frame};

/// A bit for each frame of a block, set if the frame is free. Each word is a *row* of 64 frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct FreeMap(pub(crate) [u64; 8]);

impl FreeMap {
    pub(crate) const EMPTY: Self = Self([0; 8]);
    pub(crate) const FULL: Self = Self([u64::MAX; 8]);

    pub(crate) fn has(&self, offset: u32) -> bool {
        self.0[offset as usize / 64 % 8] >> (offset % 64) & 1 != 0
    }

    pub(crate) fn set(&mut self, offset: u32) {
        self.0[offset as usize / 64 % 8] |= 1 << (offset % 64);
    }

    #[inline]
    pub(crate) fn count(&self) -> u32 {
        self.0.iter().map(|row| row.count_ones()).sum()
    }

    /// Clears at least one frame, and none past the end of the block.
    #[cfg_attr(target_pointer_width = "64", inline)]
    pub(crate) fn clear(&mut self, mut offset: u32, mut frames: u32) {
        loop {
            let (row, mask) = (offset as usize / 64, u64::MAX >> (64 - frames.min(64)));
            self.0[row % 8] &= !(mask << (offset % 64));
            self.0[(row + 1) % 8] &= !(mask >> 1 >> (63 - offset % 64));
            if frames <= 64 {
                return;
            }
            (offset, frames) = (offset + 64, frames - 64);
        }
    }

    /// The free extents of the block that starts at `base`, in ascending order.
    #[inline]
    pub(crate) fn extents(&self, base: Frame) -> impl Iterator<Item = Extent> {
        // An edge is a bit that differs from the one below it, so edges are starts and ends in turn.
        let (mut row, mut edges) = (0, self.0[0] ^ self.0[0] << 1);
        let mut next_edge = move || {
            while edges == 0 {
                row += 1;
                let word = *self.0.get(row)?;
                edges = word ^ (word << 1 | self.0[row - 1] >> 63);
            }
            let edge = row * 64 + edges.trailing_zeros() as usize;
            edges &= edges - 1;
            Some(edge)
        };
        iter::from_fn(
            #[cfg_attr(target_pointer_width = "64", inline(always))]
            #[cfg_attr(not(target_pointer_width = "64"), inline(never))]
            move || Some(Extent::new(base + next_edge()?, base + next_edge().unwrap_or(BLOCK))),
        )
    }

    /// The frames of its longest free extent.
    #[inline(never)]
    pub(crate) fn longest(&self) -> u32 {
        self.extents(Frame(0)).fold(0, |most, free| most.max(free.len() as u32))
    }

    /// Keeps only its first `most` frames from `offset` on.
    #[inline]
    pub(crate) fn trim(&mut self, offset: u32, mut most: u32) {
        if offset > 0 {
            self.clear(0, offset);
        }
        for row in &mut self.0 {
            if most == 0 {
                *row = 0;
                continue;
            }
            let count = row.count_ones();
            (most..count).for_each(|_| *row ^= 1 << 63 >> row.leading_zeros());
            most -= count.min(most);
        }
    }
}
