//! The kernel heap's medium tier: one set of free lists over any number of spans.
//!
//! Every operation takes constant time, but for the bins that an over-aligned request passes and
//! the scan that names a bad free. There is no lock, and nothing points into [`Spans`], so it may
//! move. With the `poison` feature the caller fills what it is about to give up and checks what it
//! was given, outside its lock.

mod audit;
mod chunks;
mod lists;
mod span;
#[cfg(test)]
mod tests;

use core::alloc::Layout;
use core::cell::Cell;
use core::ptr::{self, NonNull};

use self::chunks::{Chunks, Extent, fit, granules_for};
use self::lists::Node;
pub(crate) use self::span::Span;
use self::span::{GRANULE, MAX_SIZE, SpanList};
use crate::arena::poison;
use crate::{Corruption, MisuseKind};

/// Four bins to a doubling are few enough for one word to say which are occupied.
const PRECISION: usize = 2;
const BINS: usize = bin_of(MAX_SIZE / GRANULE, PRECISION);
const _: () = assert!(BINS < 64);

/// The bin of a chunk of `len` granules, with `1 << precision` bins to each doubling.
#[inline(always)]
const fn bin_of(len: usize, precision: usize) -> usize {
    let coarseness = (len | 1 << precision).ilog2() as usize - precision;
    (coarseness << precision) + (len >> coarseness)
}

const fn corrupt_at(address: usize) -> Corruption {
    Corruption::new("an arena's chunks and lists disagree", address as u64)
}

/// What a free gave back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Freed {
    /// The block's usable size.
    pub(crate) size: usize,
    /// Whether the span now holds no block. It stays in use until it is removed.
    pub(crate) emptied: bool,
}

/// The usable sizes before and after a resize.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Resized {
    pub(crate) old: usize,
    /// `None` if there was no room, and the block is as it was.
    pub(crate) new: Option<usize>,
}

/// Free lists over spans. A method that takes a span needs one that was added and not removed.
pub(crate) struct Spans {
    occupancy: Cell<u64>,
    heads: [Cell<*mut Node>; BINS],
    /// Takes the write to a neighbour that does not exist, which is cheaper than a branch.
    sink: Cell<*mut Node>,
    damage: Cell<Option<usize>>,
    occupied: SpanList,
    empty: SpanList,
    empty_spans: usize,
    /// In bytes.
    held: usize,
    capacity: usize,
    used: usize,
}

// SAFETY: the pointers lead only to spans, which were given to this value.
unsafe impl Send for Spans {}

impl Spans {
    /// Sizes are rounded up to this, and blocks are aligned to it.
    pub(crate) const GRANULE: usize = GRANULE;

    pub(crate) const fn new() -> Self {
        Self {
            occupancy: Cell::new(0),
            heads: [const { Cell::new(ptr::null_mut()) }; BINS],
            sink: Cell::new(ptr::null_mut()),
            damage: Cell::new(None),
            occupied: SpanList::new(),
            empty: SpanList::new(),
            empty_spans: 0,
            held: 0,
            capacity: 0,
            used: 0,
        }
    }

    /// The usable size of a block of `size` bytes, which is at most `isize::MAX`.
    #[inline(always)]
    pub(crate) const fn usable_size_for(size: usize) -> usize {
        granules_for::<GRANULE>(size) * GRANULE
    }

    /// # Safety
    ///
    /// `span` is newly formatted, and stays alive until it is removed.
    pub(crate) unsafe fn add(&mut self, span: Span) {
        // SAFETY: the body of a new span is one free chunk on no list.
        unsafe { self.within(span).link(span.body()) };
        self.empty.push(span);
        self.empty_spans += 1;
        self.held += span.size();
        self.capacity += span.body().len() * GRANULE;
    }

    /// Gives `span` back to the caller if it holds no block.
    ///
    /// # Safety
    ///
    /// The span is one of these.
    pub(crate) unsafe fn remove(&mut self, span: Span) -> bool {
        let body = span.body();
        // SAFETY: the caller's promise; a chunk always begins where the body does.
        unsafe {
            if self.within(span).listed_after(body.start) != Some(body) {
                return false;
            }
            self.within(span).vet(body);
            self.within(span).unlink(body);
        }
        self.empty.remove(span);
        self.empty_spans -= 1;
        self.held -= span.size();
        self.capacity -= body.len() * GRANULE;
        true
    }

    /// Gives back the span that became empty last, of those that still are.
    pub(crate) fn remove_any_empty(&mut self) -> Option<Span> {
        // SAFETY: the list holds our own spans.
        self.empty.iter().next().filter(|&span| unsafe { self.remove(span) })
    }

    /// A block with its usable length, from the lowest bin whose first chunk has room.
    #[inline]
    pub(crate) fn allocate(&mut self, layout: Layout) -> Option<NonNull<[u8]>> {
        let len = granules_for::<GRANULE>(layout.size());
        if len >= MAX_SIZE / GRANULE {
            return None;
        }
        let mut candidates = self.occupancy.get() & !0 << bin_of(len, PRECISION);
        // SAFETY: the bins cover `len`, and an occupied one begins with a free chunk of a span.
        unsafe {
            while candidates != 0 {
                let bin = candidates.trailing_zeros() as usize;
                self.vet(self.head(bin).get());
                let node = self.head(bin).get();
                let span = Span::at(NonNull::new_unchecked((*node).span));
                let start = (node.addr() - span.start().addr().get()) / GRANULE;
                let free = Extent::new(start, start + (*node).len());
                if let Some(part) = fit::<GRANULE>(free, node.addr(), len, layout.align()) {
                    if free.len() == span.body().len() {
                        self.empty.remove(span);
                        self.occupied.push(span);
                        self.empty_spans -= 1;
                    }
                    self.within(span).carve(free, part);
                    self.used += len * GRANULE;
                    let block = span.pointer(part.start);
                    return Some(NonNull::slice_from_raw_parts(block, len * GRANULE));
                }
                candidates &= candidates - 1;
            }
        }
        None
    }

    /// Frees the block at `address`. A `size`, if given, must round to the block's.
    ///
    /// # Safety
    ///
    /// The span is one of these. If a live block begins at `address`, it is the caller's.
    #[inline]
    pub(crate) unsafe fn free(
        &mut self,
        span: Span,
        address: usize,
        size: Option<usize>,
    ) -> Result<Freed, MisuseKind> {
        // SAFETY: the caller's promise.
        let used = unsafe { span.find(address, size) }?;
        // SAFETY: the chunk was just found to be live.
        let emptied = unsafe { self.within(span).release(used) }.len() == span.body().len();
        if emptied {
            self.occupied.remove(span);
            self.empty.push(span);
            self.empty_spans += 1;
        }
        self.used -= used.len() * GRANULE;
        Ok(Freed { size: used.len() * GRANULE, emptied })
    }

    /// Resizes the block at `address` in place. Checks it as `free` does.
    ///
    /// # Safety
    ///
    /// As for [`free`](Self::free).
    #[inline]
    pub(crate) unsafe fn resize(
        &mut self,
        span: Span,
        address: usize,
        size: Option<usize>,
        new_size: usize,
    ) -> Result<Resized, MisuseKind> {
        // SAFETY: the caller's promise.
        let used = unsafe { span.find(address, size) }?;
        let (old, len) = (used.len() * GRANULE, granules_for::<GRANULE>(new_size));
        // SAFETY: the chunk was just found to be live.
        if unsafe { self.within(span).move_end(used, used.start + len) }.is_err() {
            return Ok(Resized { old, new: None });
        }
        self.used = self.used - old + len * GRANULE;
        Ok(Resized { old, new: Some(len * GRANULE) })
    }

    /// The usable size of the block at `address`. Checks it as `free` does.
    ///
    /// # Safety
    ///
    /// The span is one of these.
    #[inline]
    pub(crate) unsafe fn usable_size(
        &self,
        span: Span,
        address: usize,
        size: Option<usize>,
    ) -> Result<usize, MisuseKind> {
        // SAFETY: the caller's promise.
        unsafe { span.find(address, size) }.map(|used| used.len() * GRANULE)
    }

    /// The usable bytes of all live blocks.
    pub(crate) const fn used(&self) -> usize {
        self.used
    }

    pub(crate) const fn free_bytes(&self) -> usize {
        self.capacity - self.used
    }

    /// The bytes of all spans, overhead included.
    pub(crate) const fn held(&self) -> usize {
        self.held
    }

    pub(crate) const fn empty_spans(&self) -> usize {
        self.empty_spans
    }

    /// With poison, the address of a free chunk whose links were found overwritten, and repaired,
    /// since the last call.
    #[inline(always)]
    pub(crate) fn take_damage(&mut self) -> Option<usize> {
        if poison::ENABLED { self.damage.take() } else { None }
    }

    fn all(&self) -> impl Iterator<Item = Span> {
        self.occupied.iter().chain(self.empty.iter())
    }
}
