//! The 512-bit free map of a broken block: one cache line, in which neighbours merge for nothing.
#![forbid(unsafe_code)]

use core::hint::select_unpredictable as select;

/// A range of frames within one block.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Hole {
    pub(super) start: u32,
    pub(super) end: u32,
}

impl Hole {
    #[inline(always)]
    pub(super) const fn at(start: u32, frames: u32) -> Self {
        Self { start, end: start + frames }
    }

    #[inline(always)]
    pub(super) const fn len(self) -> u32 {
        self.end - self.start
    }
}

/// A set bit is a frame in the pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C, align(64))]
pub(super) struct FreeMap(pub(super) [u64; 8]);

impl FreeMap {
    pub(super) const EMPTY: Self = Self([0; 8]);
    pub(super) const FULL: Self = Self([u64::MAX; 8]);

    #[inline(always)]
    pub(super) fn word(&mut self, index: u32) -> &mut u64 {
        &mut self.0[index as usize % 8]
    }

    #[inline]
    pub(super) fn has(&self, frame: u32) -> bool {
        self.0[frame as usize / 64 % 8] >> (frame % 64) & 1 != 0
    }

    pub(super) fn count(&self) -> u32 {
        self.0.iter().map(|word| word.count_ones()).sum()
    }

    /// Bit `i` tells whether word `i` has a free frame.
    #[inline(always)]
    pub(super) fn summary(&self) -> u32 {
        self.0.iter().rev().fold(0, |summary, &word| 2 * summary + u32::from(word != 0))
    }

    /// Inverts a range that is not empty, and is all set or all clear.
    #[inline(always)]
    pub(super) fn flip(&mut self, hole: Hole) {
        let last = hole.end - 1;
        // Each mask inverts from its edge to the end of its word; within one word they cancel there.
        *self.word(hole.start / 64) ^= u64::MAX << (hole.start % 64);
        *self.word(last / 64) ^= !1 << (last % 64);
        let crosses = last / 64 > hole.start / 64;
        *self.word(last / 64) ^= 0u64.wrapping_sub(u64::from(crosses));
        for index in hole.start / 64 + 1..last / 64 {
            *self.word(index) ^= u64::MAX;
        }
    }

    /// The first frame from `from` on that is not free, or 512.
    #[inline(always)]
    pub(super) fn next_taken(&self, from: u32) -> u32 {
        let mut mask = u64::MAX << (from % 64);
        for index in from / 64..8 {
            let taken = !self.0[index as usize] & mask;
            if taken != 0 {
                return index * 64 + taken.trailing_zeros();
            }
            mask = u64::MAX;
        }
        512
    }

    /// The hole around `inner`, whose frames are free. Most end within a word of it, and are found with
    /// no branch to mispredict.
    #[inline(always)]
    pub(super) fn hole_around(&self, inner: Hole) -> Hole {
        let word = |index: u32| u128::from(select(index < 8, self.0[index as usize % 8], 0));
        let (low, high) = (inner.start / 64, inner.end / 64);
        let below = ((word(low) << 64 | word(low.wrapping_sub(1))) >> (inner.start % 64)) as u64;
        let above = ((word(high + 1) << 64 | word(high)) >> (inner.end % 64)) as u64;
        if below == u64::MAX || above == u64::MAX {
            return Hole { start: self.hole_start(inner.start), end: self.next_taken(inner.end) };
        }
        Hole { start: inner.start - below.leading_ones(), end: inner.end + above.trailing_ones() }
    }

    /// The start of the free frames that end with `frame`, which is free.
    #[inline(always)]
    fn hole_start(&self, frame: u32) -> u32 {
        let mut mask = u64::MAX >> (63 - frame % 64);
        for index in (0..=frame / 64 % 8).rev() {
            let taken = !self.0[index as usize] & mask;
            if taken != 0 {
                return index * 64 + 64 - taken.leading_zeros();
            }
            mask = u64::MAX;
        }
        0
    }

    /// Every maximal range of free frames, in ascending order.
    #[inline(always)]
    pub(super) fn holes(&self) -> Holes {
        // An edge is a bit that differs from the one below it; edges are starts and ends in turn.
        let mut edges = Self::EMPTY;
        let mut carry = 0;
        for (edge, &word) in edges.0.iter_mut().zip(&self.0) {
            *edge = word ^ (word << 1 | carry);
            carry = word >> 63;
        }
        Holes { words: edges.summary(), edges }
    }
}

pub(super) struct Holes {
    edges: FreeMap,
    words: u32,
}

impl Holes {
    /// Removes the lowest edge, or gives 512. It has no branch, since edges lie at random.
    #[inline(always)]
    fn pop(&mut self) -> u32 {
        let index = (self.words | 1 << 8).trailing_zeros();
        let word = self.edges.word(index);
        let edge = index * 64 + word.trailing_zeros() % 64;
        *word &= word.wrapping_sub(1);
        self.words &= !(u32::from(*word == 0) << index);
        edge
    }
}

impl Iterator for Holes {
    type Item = Hole;

    #[inline(always)]
    fn next(&mut self) -> Option<Hole> {
        (self.words != 0).then(|| Hole { start: self.pop(), end: self.pop() })
    }
}
