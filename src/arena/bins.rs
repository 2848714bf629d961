//! Which free list a length belongs to, and which lists hold anything.
//!
//! With a precision of `p`, lengths below `2 << p` granules have a bin each, and every doubling
//! after that is cut into `1 << p` bins.

use core::ptr::NonNull;

use super::bits::{COUNTS_ZEROS, bit_length, lowest_bit};

/// The number of a free list. Never smaller for a longer chunk.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Bin(pub(super) usize);

impl Bin {
    /// The bin of a chunk of `granules`, which are fewer than 2³².
    #[inline(always)]
    pub(super) fn of(granules: usize, precision: usize) -> Self {
        let above = granules as u32 >> precision;
        let coarseness =
            if COUNTS_ZEROS { (above | 1).ilog2() as usize } else { bit_length(above >> 1) };
        // SAFETY: half of a `u32` has at most 31 bits. Saying so spares a Cortex-M0 the mask of a shift.
        unsafe { core::hint::assert_unchecked(coarseness < 32) };
        Self((coarseness << precision) + (granules >> coarseness))
    }

    /// As [`of`](Self::of), for a chunk of under 4 KiB. A table of that size suits a host, where three
    /// shifts and a bit scan take longer.
    #[inline(always)]
    pub(super) fn look_up(granules: usize, precision: usize) -> Option<Self> {
        static BINS: [[u8; 512]; 6] = {
            let (mut bins, mut index) = ([[0; 512]; 6], 0usize);
            while index < 6 * 512 {
                let (precision, granules) = (index / 512, index % 512);
                let coarseness = (granules >> precision | 1).ilog2() as usize;
                bins[precision][granules] =
                    ((coarseness << precision) + (granules >> coarseness)) as u8;
                index += 1;
            }
            bins
        };
        Some(Self((*BINS.get(precision)?.get(granules)?).into()))
    }

    #[inline(always)]
    pub(super) const fn next(self) -> Self {
        Self(self.0 + 1)
    }
}

/// A view of the bitmap of the bins that are not empty. The bin after the last is always marked, so
/// that a search needs no other end.
///
/// Every method needs exclusive use of the words, and a bin no later than that one.
#[derive(Clone, Copy)]
pub(super) struct Occupancy(NonNull<u32>);

impl Occupancy {
    /// At most 26 words.
    pub(super) const fn size_for(bins: usize) -> usize {
        (bins / 32 + 1) * size_of::<u32>()
    }

    #[inline(always)]
    pub(super) const fn at(words: NonNull<u32>) -> Self {
        Self(words)
    }

    /// Marks a bin that was empty, or clears one that was not.
    #[inline(always)]
    pub(super) unsafe fn toggle(self, bin: Bin) {
        // SAFETY: the bitmap has a bit for each bin and for the one after the last, and nothing else uses it.
        unsafe { *self.0.as_ptr().add(bin.0 / 32) ^= 1 << (bin.0 % 32) }
    }

    #[inline(always)]
    pub(super) unsafe fn toggle_if(self, bin: Bin, wanted: bool) {
        // SAFETY: the bitmap has a bit for each bin and for the one after the last, and nothing else uses it.
        unsafe { *self.0.as_ptr().add(bin.0 / 32) ^= u32::from(wanted) << (bin.0 % 32) }
    }

    #[inline(always)]
    pub(super) unsafe fn mark(self, bin: Bin) {
        // SAFETY: the bitmap has a bit for each bin and for the one after the last, and nothing else uses it.
        unsafe { *self.0.as_ptr().add(bin.0 / 32) |= 1 << (bin.0 % 32) }
    }

    pub(super) unsafe fn is_marked(self, bin: Bin) -> bool {
        // SAFETY: the bitmap has a bit for each bin and for the one after the last, and nothing else uses it.
        unsafe { self.0.add(bin.0 / 32).read() >> (bin.0 % 32) & 1 != 0 }
    }

    /// The first marked bin that is not below `bin`.
    #[inline(always)]
    pub(super) unsafe fn first_from(self, bin: Bin) -> Bin {
        // SAFETY: the word of `bin` exists, and the mark after the last bin ends the loop.
        unsafe {
            let (mut base, mut word) = (bin.0, self.0.add(bin.0 / 32));
            let mut marks = word.read() >> (base % 32);
            while marks == 0 {
                (base, word) = ((base | 31) + 1, word.add(1));
                marks = word.read();
            }
            Bin(base + lowest_bit(marks))
        }
    }

    /// The last marked bin that is below `bin`.
    pub(super) unsafe fn last_before(self, bin: Bin) -> Option<Bin> {
        let (mut index, mut wanted) = (bin.0 / 32, (1 << (bin.0 % 32)) - 1);
        loop {
            // SAFETY: `index` only falls from the word of `bin`, and nothing else uses the bitmap.
            if let marks @ 1.. = unsafe { self.0.add(index).read() } & wanted {
                return Some(Bin(index * 32 + bit_length(marks) - 1));
            }
            (index, wanted) = (index.checked_sub(1)?, !0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Bin;

    #[test]
    fn the_table_agrees_with_the_formula() {
        for (precision, granules) in (0..6).flat_map(|it| (0..512).map(move |len| (it, len))) {
            assert!(Bin::look_up(granules, precision) == Some(Bin::of(granules, precision)));
        }
    }
}
