//! One stretch of memory in the kernel heap's medium tier.
//!
//! ```text
//! | header | edge bitmap | granules of 64 bytes ...
//! ```
//!
//! Granule numbers count from the header, so that an address becomes one with a single subtraction.
//! The header and the bitmap are granule 0, the guard, and a used chunk after it that is nobody's.

use core::alloc::Layout;
use core::cell::Cell;
use core::ptr::NonNull;

use super::edges::{Edges, Extent};
use super::poison;

pub(super) const GRANULE: usize = 64;
pub(super) const MAX_SIZE: usize = 16 << 20;

#[repr(C)]
struct Header {
    next: Cell<Option<Span>>,
    previous: Cell<Option<Span>>,
    /// The granules that can be allocated.
    first: u32,
    end: u32,
}

/// A handle on a formatted span, which its holder keeps alive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Span(NonNull<Header>);

/// The granules that the header and the bitmap take in a span of `granules`.
const fn overhead(granules: usize) -> usize {
    (size_of::<Header>() + Edges::size_for(granules)).div_ceil(GRANULE)
}

impl Span {
    /// A size in bytes from which on any span serves `layout`, unless no span is that large.
    pub(crate) const fn size_for(layout: Layout) -> Option<usize> {
        if layout.size() > MAX_SIZE || layout.align() > MAX_SIZE {
            return None;
        }
        let body = layout.size() / GRANULE + 1 + (layout.align() - 1) / GRANULE;
        // The bitmap also covers itself, and the division rounds up at some sizes beyond this one.
        let size = (body + overhead(body + body / 128 + 8) + 1) * GRANULE;
        if size <= MAX_SIZE { Some(size) } else { None }
    }

    /// Writes the header and the bitmap of an empty span.
    ///
    /// # Safety
    ///
    /// `start` and `size` are multiples of 64, `size` is from 128 bytes to 16 MiB, and the memory is
    /// the caller's to give.
    pub(crate) unsafe fn format(start: NonNull<u8>, size: usize) -> Self {
        let (span, end) = (Self(start.cast()), size / GRANULE);
        let (next, previous) = (Cell::new(None), Cell::new(None));
        // SAFETY: the caller's promise; the overhead leaves at least one granule.
        unsafe {
            span.0.write(Header { next, previous, first: overhead(end) as u32, end: end as u32 });
            let body = span.body();
            span.edges().reset(end - 1);
            if body.start > 1 {
                span.edges().define(Extent::new(1, body.start), false);
            }
            span.edges().define(body, true);
            poison::fill(span.pointer(body.start), body.len() * GRANULE);
        }
        span
    }

    /// # Safety
    ///
    /// A formatted span begins at `start`, which may be used to reach all of it.
    #[inline(always)]
    pub(crate) const unsafe fn at(start: NonNull<u8>) -> Self {
        Self(start.cast())
    }

    #[inline(always)]
    pub(crate) const fn start(self) -> NonNull<u8> {
        self.0.cast()
    }

    /// In bytes, overhead included.
    #[inline(always)]
    pub(crate) fn size(self) -> usize {
        self.body().end * GRANULE
    }

    #[inline(always)]
    fn header(&self) -> &Header {
        // SAFETY: the span is formatted and alive, and what changes in its header is in cells.
        unsafe { self.0.as_ref() }
    }

    /// The granules that can be allocated.
    #[inline(always)]
    pub(super) fn body(self) -> Extent {
        Extent::new(self.header().first as usize, self.header().end as usize)
    }

    #[inline(always)]
    pub(super) fn edges(self) -> Edges {
        // SAFETY: the bitmap follows the header.
        unsafe { Edges::at(self.0.add(1).cast()) }
    }

    /// # Safety
    ///
    /// `granule` is in the span.
    #[inline(always)]
    pub(super) unsafe fn pointer(self, granule: usize) -> NonNull<u8> {
        // SAFETY: the caller's promise.
        unsafe { self.start().add(granule * GRANULE) }
    }
}

/// Spans, linked through their headers. A span is on one list at most.
pub(super) struct SpanList(Option<Span>);

impl SpanList {
    pub(super) const fn new() -> Self {
        Self(None)
    }

    pub(super) fn push(&mut self, span: Span) {
        span.header().previous.set(None);
        span.header().next.set(self.0);
        if let Some(next) = self.0.replace(span) {
            next.header().previous.set(Some(span));
        }
    }

    /// Takes out `span`, which is on this list.
    pub(super) fn remove(&mut self, span: Span) {
        let (previous, next) = (span.header().previous.get(), span.header().next.get());
        match previous {
            Some(previous) => previous.header().next.set(next),
            None => self.0 = next,
        }
        if let Some(next) = next {
            next.header().previous.set(previous);
        }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = Span> + use<> {
        core::iter::successors(self.0, |span| span.header().next.get())
    }
}
