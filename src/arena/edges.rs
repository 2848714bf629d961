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

use crate::MisuseKind;

const BITS: usize = 32;

/// Granules from `start` up to, and not including, `end`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Extent {
    pub(super) start: usize,
    pub(super) end: usize,
}

impl Extent {
    #[inline(always)]
    pub(super) const fn new(start: usize, end: usize) -> Self {
        Self { start, end }
    }

    #[inline(always)]
    pub(super) const fn len(self) -> usize {
        self.end - self.start
    }
}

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

    /// Forgets every chunk and sets the guards. The caller then files `1..=granules` as one chunk.
    pub(super) unsafe fn reset(self, granules: usize) {
        // SAFETY: exactly the bitmap is cleared, and the guards lie in it.
        unsafe {
            self.0.sub(1).cast::<u8>().write_bytes(0, Self::size_for(granules));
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
    #[inline(always)]
    pub(super) unsafe fn define(self, chunk: Extent, free: bool) {
        // SAFETY: the type's contract. The length goes to words that lie wholly inside the chunk,
        // or else to the margin, whose flags are never used.
        unsafe {
            (*self.word(chunk.start)).starts |= bit(chunk.start);
            self.set_free(chunk.start, free);
            let (first, last) = (self.word(chunk.start).add(1), self.word(chunk.end).sub(1));
            let (long, margin) = (first <= last, self.0.as_ptr().sub(1));
            (*select_unpredictable(long, first, margin)).flags = chunk.len() as u32;
            (*select_unpredictable(long, last, margin)).flags = chunk.len() as u32;
        }
    }

    /// Removes the edge at `start`. The joined chunk must then be defined.
    #[inline(always)]
    pub(super) unsafe fn join(self, start: usize) {
        // SAFETY: the type's contract.
        unsafe { (*self.word(start)).starts &= !bit(start) }
    }

    /// The chunk that begins at `start`, which is not the last guard.
    #[inline]
    pub(super) unsafe fn chunk_at(self, start: usize) -> Extent {
        // SAFETY: the type's contract; the margin covers the next word.
        let (here, next) = unsafe { (*self.word(start), *self.word(start).add(1)) };
        let later = pair(next.starts, here.starts & (!1 << (start % BITS)));
        let near = start / BITS * BITS + later.trailing_zeros() as usize;
        let far = start.wrapping_add(next.flags as usize);
        Extent::new(start, select_unpredictable(later != 0, near, far))
    }

    /// The chunk that ends at `end`, which is not the first guard.
    #[inline]
    pub(super) unsafe fn chunk_before(self, end: usize) -> Extent {
        // SAFETY: the type's contract; the margin covers the previous word.
        let (here, previous) = unsafe { (*self.word(end), *self.word(end).sub(1)) };
        let earlier = pair(here.starts & (bit(end) - 1), previous.starts);
        let near = (end | (BITS - 1)).wrapping_sub((earlier | 1).leading_zeros() as usize);
        let far = end.wrapping_sub(previous.flags as usize);
        Extent::new(select_unpredictable(earlier != 0, near, far), end)
    }

    /// The used chunk that begins `offset` bytes after granule 0, if it is `len` granules long.
    /// Any offset is allowed.
    #[inline(always)]
    pub(super) unsafe fn used_chunk<const GRANULE: usize>(
        self,
        granules: usize,
        offset: usize,
        len: Option<usize>,
    ) -> Result<Extent, MisuseKind> {
        // Rotating turns a misaligned offset into a huge one, so one comparison rejects both.
        let start = offset.rotate_right(GRANULE.ilog2());
        // SAFETY: the bitmap is read only for granules that were found to be in range.
        unsafe {
            if start.wrapping_sub(1) >= granules || !self.is_start(start) || self.is_free(start) {
                return Err(self.diagnose(granules, offset / GRANULE));
            }
            let chunk = self.chunk_at(start);
            match len {
                Some(len) if len != chunk.len() => Err(MisuseKind::WrongSize),
                _ => Ok(chunk),
            }
        }
    }

    /// Why an address in `granule` cannot be freed. Scans back to the start of its chunk.
    #[cold]
    unsafe fn diagnose(self, granules: usize, granule: usize) -> MisuseKind {
        if granule.wrapping_sub(1) >= granules {
            return MisuseKind::Foreign;
        }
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
            let is_guard = |granule| self.is_start(granule) && !self.is_free(granule);
            if !is_guard(0) || !is_guard(granules + 1) || !self.is_start(1) {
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

#[inline(always)]
const fn pair(high: u32, low: u32) -> u64 {
    (high as u64) << BITS | low as u64
}
