//! Splitting and merging, for any way of linking free chunks.
//!
//! Keeps two invariants: the lists hold exactly the chunks that the bitmap calls free, and no two
//! listed chunks touch. Each operation takes constant time.

use super::edges::{Edges, Extent};

/// The bitmap of one range, and the lists that its free chunks are on.
///
/// Every method needs exclusive use of both, and an extent that is what the parameter's name says.
/// That is the whole safety contract of the `unsafe fn`s here.
pub(super) trait Chunks: Copy {
    fn edges(self) -> Edges;

    unsafe fn link(self, free: Extent);

    unsafe fn unlink(self, listed: Extent);

    /// Whether the free chunk at `start` is kept off the lists, and so must not be merged.
    #[inline(always)]
    unsafe fn is_parked(self, _start: usize) -> bool {
        false
    }

    /// With the `poison` feature, repairs the lists if the links of `listed` were written to. It
    /// works from the bitmap, so it is called before an operation changes anything.
    unsafe fn vet(self, listed: Extent);

    #[inline(always)]
    unsafe fn is_listed(self, start: usize) -> bool {
        // SAFETY: the trait's contract.
        unsafe { self.edges().is_free(start) && !self.is_parked(start) }
    }

    /// Makes a free chunk of granules that touch no listed chunk.
    #[inline]
    unsafe fn file(self, spare: Extent) {
        // SAFETY: the trait's contract.
        unsafe {
            self.edges().define(spare, true);
            self.link(spare);
        }
    }

    /// Makes a used chunk of `part`, and leaves the rest of the vetted chunk `listed` free.
    #[inline]
    unsafe fn carve(self, listed: Extent, part: Extent) {
        // SAFETY: the trait's contract; the three pieces tile `listed`.
        unsafe {
            self.unlink(listed);
            self.edges().define(part, false);
            if listed.start < part.start {
                self.file(Extent::new(listed.start, part.start));
            }
            if part.end < listed.end {
                self.file(Extent::new(part.end, listed.end));
            }
        }
    }

    /// Frees a chunk that is on no list, and returns the free chunk that it became part of.
    #[inline]
    unsafe fn release(self, unlisted: Extent) -> Extent {
        let edges = self.edges();
        let mut merged = unlisted;
        // SAFETY: the trait's contract. The guards look used, so no merge leaves the range.
        unsafe {
            let before = edges.chunk_before(unlisted.start);
            let joins_before = self.is_listed(before.start);
            if joins_before {
                self.vet(before);
            }
            if self.is_listed(unlisted.end) {
                let after = edges.chunk_at(unlisted.end);
                self.vet(after);
                self.unlink(after);
                edges.join(after.start);
                merged.end = after.end;
            }
            if joins_before {
                self.unlink(before);
                edges.join(unlisted.start);
                merged.start = before.start;
            }
            self.file(merged);
        }
        merged
    }

    /// Moves the end of `used` to `end`, which is after its start. Changes nothing and fails if it
    /// would pass the listed chunk that follows.
    #[inline]
    unsafe fn move_end(self, used: Extent, end: usize) -> bool {
        let edges = self.edges();
        let resized = Extent::new(used.start, end);
        // SAFETY: the trait's contract; `end` is used only once it is known to be in the range.
        unsafe {
            if end < used.end {
                let tail = Extent::new(end, used.end);
                edges.define(resized, false);
                edges.define(tail, false);
                self.release(tail);
            } else if end > used.end {
                if !self.is_listed(used.end) {
                    return false;
                }
                let after = edges.chunk_at(used.end);
                if end > after.end {
                    return false;
                }
                self.vet(after);
                self.carve(after, Extent::new(used.end, end));
                edges.join(used.end);
                edges.define(resized, false);
            }
        }
        true
    }
}

/// The granules that hold `size` bytes. An empty block takes one, so that it has an address.
#[inline(always)]
pub(super) const fn granules_for<const GRANULE: usize>(size: usize) -> usize {
    size.saturating_sub(1) / GRANULE + 1
}

/// The first `len` granules of `free` that are aligned to `align` bytes, if it has that many.
/// `address` is where `free` begins.
#[inline(always)]
pub(super) fn fit<const GRANULE: usize>(
    free: Extent,
    address: usize,
    len: usize,
    align: usize,
) -> Option<Extent> {
    // Each term is a number of bytes over `GRANULE`, so the sum cannot overflow.
    let start = free.start + (address.wrapping_neg() & (align - 1)) / GRANULE;
    (start + len <= free.end).then_some(Extent::new(start, start + len))
}
