//! Searching and changing the free map of a split block. In a bitmap, free neighbours coalesce by
//! themselves.

use core::hint::select_unpredictable as select;

use crate::base::extent::{Extent, Frame};
use crate::frames::meta::FreeMap;

/// A range of frames within one block.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Offsets {
    pub(super) start: u32,
    pub(super) end: u32,
}

impl Offsets {
    #[inline(always)]
    pub(super) const fn at(start: u32, frames: u32) -> Self {
        Self { start, end: start + frames }
    }

    /// The frames of `extent`, which lies in one block.
    #[inline(always)]
    pub(super) const fn of(extent: Extent) -> Self {
        Self::at(extent.start.offset(), extent.len() as u32)
    }

    /// The same frames, in the block that starts at `base`.
    #[inline(always)]
    pub(super) fn from(self, base: Frame) -> Extent {
        Extent::at(base + self.start.into(), self.len().into())
    }

    #[inline(always)]
    pub(super) const fn len(self) -> u32 {
        self.end - self.start
    }
}

impl FreeMap {
    #[inline(always)]
    pub(super) fn word(&mut self, index: u32) -> &mut u64 {
        &mut self.0[index as usize % 8]
    }

    #[inline]
    pub(crate) fn has(&self, frame: u32) -> bool {
        self.0[frame as usize / 64 % 8] >> (frame % 64) & 1 != 0
    }

    pub(crate) fn count(&self) -> u32 {
        self.0.iter().map(|word| word.count_ones()).sum()
    }

    /// Bit `i` tells whether word `i` has a free frame.
    #[inline(always)]
    pub(super) fn summary(&self) -> u32 {
        self.0.iter().rev().fold(0, |summary, &word| 2 * summary + u32::from(word != 0))
    }

    /// Inverts a range that is not empty, and is all set or all clear.
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    #[cfg_attr(not(target_pointer_width = "64"), inline(never))]
    pub(super) fn flip(&mut self, range: Offsets) {
        let last = range.end - 1;
        // Each mask inverts from its edge to the end of its word; within one word they cancel there.
        *self.word(range.start / 64) ^= u64::MAX << (range.start % 64);
        *self.word(last / 64) ^= !1 << (last % 64);
        let crosses = last / 64 > range.start / 64;
        *self.word(last / 64) ^= 0u64.wrapping_sub(u64::from(crosses));
        for index in range.start / 64 + 1..last / 64 {
            *self.word(index) ^= u64::MAX;
        }
    }

    /// The first frame from `from` on that is not free, or 512.
    #[inline(always)]
    pub(super) fn next_used(&self, from: u32) -> u32 {
        self.next_where(from, u64::MAX)
    }

    /// The first frame from `from` on whose bit differs from those of `skipped`, or 512.
    #[cfg_attr(target_pointer_width = "64", inline)]
    #[cfg_attr(not(target_pointer_width = "64"), inline(never))]
    fn next_where(&self, from: u32, skipped: u64) -> u32 {
        let mut mask = u64::MAX << (from % 64);
        for index in from / 64..8 {
            let found = (self.0[index as usize] ^ skipped) & mask;
            if found != 0 {
                return index * 64 + found.trailing_zeros();
            }
            mask = u64::MAX;
        }
        512
    }

    /// The whole free extent around `inner`, whose frames are free. Most extents end within 64 frames of
    /// it, and those are found without a branch.
    #[inline(always)]
    pub(super) fn extent_around(&self, inner: Offsets) -> Offsets {
        let word = |index: u32| u128::from(select(index < 8, self.0[index as usize % 8], 0));
        let (low, high) = (inner.start / 64, inner.end / 64);
        let below = ((word(low) << 64 | word(low.wrapping_sub(1))) >> (inner.start % 64)) as u64;
        let above = ((word(high + 1) << 64 | word(high)) >> (inner.end % 64)) as u64;
        if below == u64::MAX || above == u64::MAX {
            return Offsets {
                start: self.extent_start(inner.start),
                end: self.next_used(inner.end),
            };
        }
        Offsets {
            start: inner.start - below.leading_ones(),
            end: inner.end + above.trailing_ones(),
        }
    }

    /// The start of the free frames that end with `frame`, which is free.
    #[inline(always)]
    fn extent_start(&self, frame: u32) -> u32 {
        let mut mask = u64::MAX >> (63 - frame % 64);
        for index in (0..=frame / 64 % 8).rev() {
            let used = !self.0[index as usize] & mask;
            if used != 0 {
                return index * 64 + 64 - used.leading_zeros();
            }
            mask = u64::MAX;
        }
        0
    }

    /// The next free extent from the offset `from` on, in the block that starts at `base`. Moves `from` past it.
    pub(crate) fn next_extent(&self, base: Frame, from: &mut u32) -> Option<Extent> {
        let start = self.next_where(*from, 0);
        *from = self.next_used(start);
        (start < 512).then(|| Offsets { start, end: *from }.from(base))
    }

    /// The free extents of the block that starts at `base`, in ascending order.
    pub(crate) fn extents(&self, base: Frame) -> impl Iterator<Item = Extent> {
        let mut from = 0;
        core::iter::from_fn(move || self.next_extent(base, &mut from))
    }

    /// The map without the free frames that have no free neighbour.
    #[inline]
    pub(super) fn without_lone_frames(&self) -> Self {
        let word = |index: usize| self.0.get(index).copied().unwrap_or(0);
        Self(core::array::from_fn(|i| {
            word(i)
                & (word(i) << 1 | word(i.wrapping_sub(1)) >> 63 | word(i) >> 1 | word(i + 1) << 63)
        }))
    }

    /// As `extents`, and quicker for a whole pass, since it finds every edge first.
    #[cfg_attr(target_pointer_width = "64", inline)]
    #[cfg_attr(not(target_pointer_width = "64"), inline(never))]
    pub(super) fn free_extents(&self) -> FreeExtents {
        // An edge is a bit that differs from the one below it; edges are starts and ends in turn.
        let mut edges = Self::EMPTY;
        let mut carry = 0;
        for (edge, &word) in edges.0.iter_mut().zip(&self.0) {
            *edge = word ^ (word << 1 | carry);
            carry = word >> 63;
        }
        FreeExtents { words: edges.summary(), edges }
    }
}

pub(super) struct FreeExtents {
    edges: FreeMap,
    words: u32,
}

impl FreeExtents {
    /// Removes the lowest edge, or gives 512. Edges lie at random, so a branch here would often be
    /// mispredicted.
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    #[cfg_attr(not(target_pointer_width = "64"), inline(never))]
    fn pop(&mut self) -> u32 {
        let index = (self.words | 1 << 8).trailing_zeros();
        let word = self.edges.word(index);
        let edge = index * 64 + word.trailing_zeros() % 64;
        *word &= word.wrapping_sub(1);
        self.words &= !(u32::from(*word == 0) << index);
        edge
    }
}

impl Iterator for FreeExtents {
    type Item = Offsets;

    #[inline(always)]
    fn next(&mut self) -> Option<Offsets> {
        (self.words != 0).then(|| Offsets { start: self.pop(), end: self.pop() })
    }
}
