//! Which free list a length belongs to, and which lists hold anything.
//!
//! With a precision of `p`, lengths below `2 << p` granules have a bin each, and every doubling
//! after that is cut into `1 << p` bins.

use core::ptr::NonNull;

/// The bin of a chunk of `len` granules. Never smaller for a longer chunk.
#[inline]
pub(super) const fn bin_of(len: usize, precision: u32) -> usize {
    let coarseness = 31 - (len as u32 | 1 << precision).leading_zeros() - precision;
    ((coarseness as usize) << precision) + (len >> coarseness)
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
                index = later.trailing_zeros() as usize;
                word = *self.word(index);
            }
            Some(index * 32 + word.trailing_zeros() as usize)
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
