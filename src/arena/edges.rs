//! The side bitmap that replaces headers: where each chunk starts, how long it is and whether it
//! is free. It is the truth about a range; the free lists are only an index of it.
//!
//! ```text
//! granule   0 1 2 3 4 .. 31 | 32 ....... 63 | 64 ....... 95 | 96 97 ..
//! starts    1 1 0 0 1 ..  0 |  0 .......  0 |  0 .......  0 |  0  1 ..
//! flags     0 1 . . 0 ..  . |  length = 93  |  length = 93  |  .  1 ..
//!           |  \___/ \______________ used _______________________/ \_ free
//!         guard free
//! ```
//!
//! A flag means something only under a start bit. A word without any start bit therefore has its
//! flags to spare, and the first and last such word of a chunk hold the chunk's length there. So
//! either end of a chunk is found from the other in two words, however long the chunk is.
//!
//! Granules count from 1. Granule 0 and the one after the last are guards that look used.

use core::hint::select_unpredictable;
use core::ptr::NonNull;

use super::bins::{highest_bit, lowest_bit};
use super::chunks::Extent;
use crate::MisuseKind;

const BITS: usize = 32;

/// The state of 32 granules.
#[derive(Clone, Copy)]
#[repr(C)]
struct Word {
    starts: u32,
    flags: u32,
}

/// A view of one bitmap.
///
/// Every method needs exclusive use of the bitmap and granule numbers between the two guards,
/// inclusive. That is the whole safety contract of the `unsafe fn`s here.
#[derive(Clone, Copy)]
pub(super) struct Edges(NonNull<Word>);

impl Edges {
    /// Bytes of bitmap for up to `granules`, with a word of margin at either end so that reading a
    /// neighbouring word needs no test.
    pub(super) const fn size_for(granules: usize) -> usize {
        ((granules + 1) / BITS + 3) * size_of::<Word>()
    }

    /// # Safety
    ///
    /// `bitmap` is aligned to 4 and has room for [`size_for`](Self::size_for) the granules in use.
    #[inline(always)]
    pub(super) unsafe fn at(bitmap: NonNull<u8>) -> Self {
        // SAFETY: the margin word comes first.
        Self(unsafe { bitmap.cast::<Word>().add(1) })
    }

    #[inline(always)]
    unsafe fn word(self, granule: usize) -> *mut Word {
        // SAFETY: the granule is covered by the bitmap.
        unsafe { self.0.as_ptr().add(granule / BITS) }
    }

    /// Sets the guards in a zeroed bitmap. The caller then files `1..=granules` as one chunk.
    #[inline(always)]
    pub(super) unsafe fn set_guards(self, granules: usize) {
        // SAFETY: the guards lie in the bitmap.
        unsafe {
            (*self.word(0)).starts = 1;
            (*self.word(granules + 1)).starts |= bit(granules + 1);
        }
    }

    #[inline(always)]
    pub(super) unsafe fn is_start(self, granule: usize) -> bool {
        // SAFETY: the type's contract.
        unsafe { (*self.word(granule)).starts & bit(granule) != 0 }
    }

    /// Whether the chunk that begins at `start` is free.
    #[inline(always)]
    pub(super) unsafe fn is_free(self, start: usize) -> bool {
        // SAFETY: the type's contract.
        unsafe { (*self.word(start)).flags & bit(start) != 0 }
    }

    /// Sets the state of the chunk that begins at `start`.
    #[inline(always)]
    pub(super) unsafe fn set_free(self, start: usize, free: bool) {
        // SAFETY: the type's contract.
        let word = unsafe { &mut *self.word(start) };
        word.flags = if free { word.flags | bit(start) } else { word.flags & !bit(start) };
    }

    /// Makes `chunk` a chunk of its own. No start may lie inside it, and the chunks on both sides
    /// must be defined too before the bitmap is read again.
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    #[cfg_attr(not(target_pointer_width = "64"), inline(never))]
    pub(super) unsafe fn define(self, chunk: Extent, free: bool) {
        // SAFETY: the type's contract. The length goes to words that lie wholly inside the chunk.
        unsafe {
            (*self.word(chunk.start)).starts |= bit(chunk.start);
            self.set_free(chunk.start, free);
            let (first, last) = (self.word(chunk.start).add(1), self.word(chunk.end).sub(1));
            if first <= last {
                (*first).flags = chunk.len() as u32;
                (*last).flags = chunk.len() as u32;
            }
        }
    }

    /// Removes the edge at `start`. The joined chunk must then be defined.
    #[inline(always)]
    pub(super) unsafe fn join(self, start: usize) {
        // SAFETY: the type's contract.
        unsafe { (*self.word(start)).starts &= !bit(start) }
    }

    /// The chunk that begins at `start`, which is not the last guard.
    #[inline(always)]
    pub(super) unsafe fn chunk_at(self, start: usize) -> Extent {
        // SAFETY: the type's contract.
        Extent::new(start, unsafe { self.end_of(start) })
    }

    #[cfg_attr(target_pointer_width = "64", inline(always))]
    #[cfg_attr(not(target_pointer_width = "64"), inline(never))]
    unsafe fn end_of(self, start: usize) -> usize {
        // SAFETY: the type's contract; the margin covers the next word.
        let (here, next) = unsafe { (&*self.word(start), &*self.word(start).add(1)) };
        let later = here.starts & (!1 << (start % BITS));
        let starts = select_unpredictable(later != 0, later, next.starts);
        let first = start / BITS * BITS + select_unpredictable(later != 0, 0, BITS);
        let far = start.wrapping_add(next.flags as usize);
        select_unpredictable(starts != 0, first.wrapping_add(lowest_bit(starts)), far)
    }

    /// The chunk that ends at `end`, which is not the first guard.
    #[inline(always)]
    pub(super) unsafe fn chunk_before(self, end: usize) -> Extent {
        // SAFETY: the type's contract; the margin covers the previous word.
        let (here, previous) = unsafe { (&*self.word(end), &*self.word(end).sub(1)) };
        let earlier = here.starts & (bit(end) - 1);
        let starts = select_unpredictable(earlier != 0, earlier, previous.starts);
        let first = end / BITS * BITS - select_unpredictable(earlier != 0, 0, BITS);
        let far = end.wrapping_sub(previous.flags as usize);
        Extent::new(select_unpredictable(starts != 0, first + highest_bit(starts | 1), far), end)
    }

    /// Whether a used chunk begins at `granule`.
    #[inline(always)]
    pub(super) unsafe fn is_used(self, granule: usize) -> bool {
        // SAFETY: the type's contract.
        let word = unsafe { &*self.word(granule) };
        word.starts & !word.flags & bit(granule) != 0
    }

    /// Why an address in `granule` cannot be freed. Scans back to the start of its chunk.
    #[cold]
    pub(super) unsafe fn diagnose(self, granule: usize) -> MisuseKind {
        // SAFETY: the granule is in range, and the first guard ends the scan.
        unsafe {
            let mut word = self.word(granule);
            let mut starts = (*word).starts & !(!1 << (granule % BITS));
            while starts == 0 {
                word = word.sub(1);
                starts = (*word).starts;
            }
            // The highest start decides: whichever of the two sets holds it is the larger number.
            let free = starts & (*word).flags > starts & !(*word).flags;
            if free { MisuseKind::Double } else { MisuseKind::Interior }
        }
    }

    /// Visits every chunk with its state, trusting nothing but `granules`. Fails with the granule
    /// at which the bitmap contradicts itself or `accept` objects.
    pub(super) unsafe fn audit(
        self,
        granules: usize,
        mut accept: impl FnMut(Extent, bool) -> bool,
    ) -> Result<(), usize> {
        // SAFETY: the last guard is checked first, and ends every scan.
        unsafe {
            if !self.is_used(0) || !self.is_used(granules + 1) || !self.is_start(1) {
                return Err(1);
            }
            let mut start = 1;
            while start <= granules {
                let mut end = start + 1;
                while !self.is_start(end) {
                    let bare = (*self.word(end)).starts == 0;
                    end = if bare { (end | (BITS - 1)) + 1 } else { end + 1 };
                }
                let chunk = Extent::new(start, end);
                let agreed = self.chunk_at(start) == chunk && self.chunk_before(end) == chunk;
                if !agreed || !accept(chunk, self.is_free(start)) {
                    return Err(start);
                }
                start = end;
            }
        }
        Ok(())
    }
}

#[inline(always)]
const fn bit(granule: usize) -> u32 {
    1 << (granule % BITS)
}
