//! Splitting and merging, for any way of marking chunks and of linking the free ones.
//!
//! Keeps one invariant: no two listed chunks touch. Each operation takes constant time.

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

/// The chunks of one range, and the lists that the free ones are on.
///
/// Every method needs exclusive use of both, and arguments that are what their names say. That is
/// the whole safety contract of the `unsafe fn`s here.
pub(super) trait Chunks: Copy {
    /// Marks `chunk` as one chunk. No edge may lie inside it.
    unsafe fn define(self, chunk: Extent, free: bool);

    /// Removes the edge at `start`. The joined chunk must then be defined.
    unsafe fn join(self, start: usize);

    /// The listed chunk that begins at `edge`, if any.
    unsafe fn listed_after(self, edge: usize) -> Option<Extent>;

    /// The listed chunk that ends at `edge`, if any.
    unsafe fn listed_before(self, edge: usize) -> Option<Extent>;

    unsafe fn link(self, free: Extent);

    unsafe fn unlink(self, listed: Extent);

    /// With the `poison` feature, repairs the lists if the links of `listed` were written to. It
    /// works from the marks, so it is called before an operation changes anything.
    unsafe fn vet(self, listed: Extent);

    /// Makes a free chunk, unless it is empty, of granules that touch no listed chunk.
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    #[cfg_attr(not(target_pointer_width = "64"), inline(never))]
    unsafe fn file(self, spare: Extent) {
        if spare.start < spare.end {
            // SAFETY: the trait's contract.
            unsafe {
                self.define(spare, true);
                self.link(spare);
            }
        }
    }

    /// Makes a used chunk of `part`, and leaves the rest of the vetted chunk `listed` free.
    #[inline(always)]
    unsafe fn carve(self, listed: Extent, part: Extent) {
        // SAFETY: the trait's contract; the three pieces tile `listed`.
        unsafe {
            self.unlink(listed);
            self.define(part, false);
            self.file(Extent::new(listed.start, part.start));
            self.file(Extent::new(part.end, listed.end));
        }
    }

    /// Frees a chunk that is on no list, and returns the free chunk that it became part of.
    #[inline(always)]
    unsafe fn release(self, unlisted: Extent) -> Extent {
        let mut merged = unlisted;
        // SAFETY: the trait's contract.
        unsafe {
            let before = self.listed_before(unlisted.start);
            if let Some(before) = before {
                self.vet(before);
            }
            if let Some(after) = self.listed_after(unlisted.end) {
                self.vet(after);
                self.unlink(after);
                self.join(after.start);
                merged.end = after.end;
            }
            if let Some(before) = before {
                self.unlink(before);
                self.join(unlisted.start);
                merged.start = before.start;
            }
            self.file(merged);
        }
        merged
    }

    /// Moves the end of `used` to `end`, which is after its start. If that is past the listed chunk
    /// that follows, nothing changes, and the error is the edge that is in the way.
    #[inline(always)]
    unsafe fn move_end(self, used: Extent, end: usize) -> Result<(), usize> {
        // SAFETY: the trait's contract; `end` is used only once it is known to be in the range.
        unsafe {
            let after = self.listed_after(used.end);
            let limit = after.map_or(used.end, |after| after.end);
            if end > limit {
                return Err(limit);
            }
            if let Some(after) = after {
                self.vet(after);
                self.unlink(after);
                self.join(after.start);
            }
            self.define(Extent::new(used.start, end), false);
            self.file(Extent::new(end, limit));
        }
        Ok(())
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
