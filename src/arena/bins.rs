//! Which free list a length belongs to, and which lists hold anything.
//!
//! With a precision of `p`, lengths below `2 << p` granules have a bin each, and every doubling
//! after that is cut into `1 << p` bins.

use core::ptr::NonNull;

/// The bin of a chunk of `len` granules. Never smaller for a longer chunk.
#[cfg_attr(target_pointer_width = "64", inline(always))]
#[cfg_attr(not(target_pointer_width = "64"), inline(never))]
pub(super) const fn bin_of(len: usize, precision: usize) -> usize {
    let coarseness = highest_bit(len as u32 | 1 << precision) - precision;
    (coarseness << precision) + (len >> coarseness)
}

/// The cores without compare-and-swap cannot count zeros either, and the compiler's stand-ins for
/// that take a lot of flash.
const COUNTS_ZEROS: bool = !cfg!(all(target_pointer_width = "32", not(target_has_atomic = "8")));

/// The place of the highest set bit. Means nothing for 0.
#[inline(always)]
pub(super) const fn highest_bit(word: u32) -> usize {
    if COUNTS_ZEROS { (word.leading_zeros() ^ 31) as usize } else { search_highest_bit(word) }
}

/// The place of the lowest set bit. Means nothing for 0.
#[inline(always)]
pub(super) const fn lowest_bit(word: u32) -> usize {
    if COUNTS_ZEROS {
        word.trailing_zeros() as usize
    } else {
        highest_bit(word & word.wrapping_neg())
    }
}

#[inline(never)]
const fn search_highest_bit(mut word: u32) -> usize {
    let mut place = 0;
    if word >> 16 != 0 {
        (word, place) = (word >> 16, 16);
    }
    if word >> 8 != 0 {
        (word, place) = (word >> 8, place + 8);
    }
    if word >> 4 != 0 {
        (word, place) = (word >> 4, place + 4);
    }
    // The answers for 0 to 15, in two bits each.
    place + (0xffff_aa50_u32 >> (word * 2) & 3) as usize
}

/// A view of a two-level bitmap of the bins that are not empty: a summary word, then one word for
/// every 32 bins.
///
/// Every method needs exclusive use of the words and a bin that they cover.
#[derive(Clone, Copy)]
pub(super) struct Occupancy(NonNull<u32>);

impl Occupancy {
    /// Words for fewer than 1,024 `bins`. They also cover the bin after the last.
    pub(super) const fn words_for(bins: usize) -> usize {
        bins / 32 + 2
    }

    #[inline(always)]
    pub(super) const fn at(words: NonNull<u32>) -> Self {
        Self(words)
    }

    #[inline(always)]
    unsafe fn word(self, index: usize) -> *mut u32 {
        // SAFETY: the type's contract.
        unsafe { self.0.as_ptr().add(1 + index) }
    }

    #[inline(always)]
    pub(super) unsafe fn insert(self, bin: usize) {
        // SAFETY: the type's contract.
        unsafe {
            *self.word(bin / 32) |= 1 << (bin % 32);
            *self.0.as_ptr() |= 1 << (bin / 32);
        }
    }

    /// Marks an occupied `bin` as empty if `emptied`, without a branch to mispredict.
    #[inline(always)]
    pub(super) unsafe fn remove_if(self, bin: usize, emptied: bool) {
        // SAFETY: the type's contract.
        unsafe {
            let word = *self.word(bin / 32) ^ u32::from(emptied) << (bin % 32);
            *self.word(bin / 32) = word;
            *self.0.as_ptr() ^= u32::from(word == 0) << (bin / 32);
        }
    }

    /// The first occupied bin that is not below `bin`.
    #[inline(always)]
    pub(super) unsafe fn first_from(self, bin: usize) -> Option<usize> {
        // SAFETY: the type's contract; the summary names only words that exist.
        unsafe {
            let mut index = bin / 32;
            let mut word = *self.word(index) & !0 << (bin % 32);
            if word == 0 {
                let later = self.0.read() & !1 << index;
                if later == 0 {
                    return None;
                }
                index = lowest_bit(later);
                word = *self.word(index);
            }
            Some(index * 32 + lowest_bit(word))
        }
    }

    /// The highest occupied bin.
    pub(super) unsafe fn last(self) -> Option<usize> {
        // SAFETY: the summary names only words that exist.
        unsafe {
            let index = self.0.read().checked_ilog2()? as usize;
            Some(index * 32 + self.word(index).read().checked_ilog2()? as usize)
        }
    }

    /// Whether both levels say of each of `bins` what `occupied` does, and nothing more.
    pub(super) unsafe fn agrees(self, bins: usize, occupied: impl Fn(usize) -> bool) -> bool {
        let mut summary = 0;
        for index in 0..=bins / 32 {
            let members = (index * 32..bins.min(index * 32 + 32)).filter(|&bin| occupied(bin));
            let word = members.fold(0, |word, bin| word | 1 << (bin % 32));
            // SAFETY: the type's contract.
            if unsafe { *self.word(index) } != word {
                return false;
            }
            summary |= u32::from(word != 0) << index;
        }
        // SAFETY: the type's contract.
        unsafe { self.0.read() == summary }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_search_for_the_highest_bit_agrees_with_the_instruction() {
        for word in (0..32).flat_map(|shift| (1..64u32).map(move |top| top << shift | 1)) {
            assert_eq!(super::search_highest_bit(word), word.ilog2() as usize);
        }
    }
}
