//! One stretch of memory in the kernel heap's medium tier.
//!
//! ```text
//! | header | a tag for each granule | granules of 64 bytes ...
//!
//! tags   .. 0 | -4  .  .  0 | 3  .  3 | -1 | 0
//!       guard      used        free    used  guard
//! ```
//!
//! A used chunk's first tag is minus its length, and no other tag is negative, so a pointer is
//! checked with one load. A free chunk has its length at both ends, and a used one never has a
//! positive number there. That costs what the arena's bitmap does, 1/32, and needs no bit scans.
//!
//! Granule numbers count from the header, so that an address becomes one with a single subtraction.

use core::alloc::Layout;
use core::cell::Cell;
use core::iter;
use core::ptr::NonNull;

use super::chunks::{Extent, granules_for};
use crate::MisuseKind;
use crate::arena::poison;

pub(super) const GRANULE: usize = 64;
/// Tags can hold the length of any chunk in a span of this size.
pub(super) const MAX_SIZE: usize = 2 << 20;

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

/// The granules that the header and the tags take in a span of `granules`.
const fn overhead(granules: usize) -> usize {
    (size_of::<Header>() + (granules + 1) * size_of::<i16>()).div_ceil(GRANULE)
}

impl Span {
    /// A size in bytes from which on any span serves `layout`, unless no span is that large.
    pub(crate) const fn size_for(layout: Layout) -> Option<usize> {
        if layout.size() > MAX_SIZE || layout.align() > MAX_SIZE {
            return None;
        }
        let body = layout.size() / GRANULE + 1 + (layout.align() - 1) / GRANULE;
        // The tags also cover the granules that they lie in.
        let size = (body + overhead(body + body / 31 + 2)) * GRANULE;
        if size <= MAX_SIZE { Some(size) } else { None }
    }

    /// Writes the header and the tags of an empty span.
    ///
    /// # Safety
    ///
    /// `start` and `size` are multiples of 64, `size` is from 128 bytes to 2 MiB, and the memory is
    /// the caller's to give.
    pub(crate) unsafe fn format(start: NonNull<u8>, size: usize) -> Self {
        let (span, end) = (Self(start.cast()), size / GRANULE);
        let (next, previous) = (Cell::new(None), Cell::new(None));
        // SAFETY: the caller's promise; the overhead leaves at least one granule.
        unsafe {
            span.0.write(Header { next, previous, first: overhead(end) as u32, end: end as u32 });
            let body = span.body();
            span.tag(0).write_bytes(0, end + 1);
            span.define(body, true);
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

    /// # Safety
    ///
    /// `granule` is in the span, or the one after the last. Using the tag needs exclusive use of
    /// the span, as do the other `unsafe fn`s that work on tags.
    #[inline(always)]
    pub(super) unsafe fn tag(self, granule: usize) -> *mut i16 {
        // SAFETY: the tags follow the header.
        unsafe { self.0.add(1).cast::<i16>().add(granule).as_ptr() }
    }

    #[inline(always)]
    pub(super) unsafe fn define(self, chunk: Extent, free: bool) {
        let len = chunk.len() as i16;
        // SAFETY: the chunk is in the span. If both tags are one, the start's value stays.
        unsafe {
            *self.tag(chunk.end - 1) = if free { len } else { 0 };
            *self.tag(chunk.start) = if free { len } else { -len };
        }
    }

    /// The live block at any `address`, if it has the granules that `size` takes.
    #[inline(always)]
    pub(super) unsafe fn find(
        self,
        address: usize,
        size: Option<usize>,
    ) -> Result<Extent, MisuseKind> {
        let offset = address.wrapping_sub(self.0.addr().get());
        // Rotating turns a misaligned offset into a huge one, so one comparison rejects both.
        let start = offset.rotate_right(GRANULE.ilog2());
        // SAFETY: the tag is read only for a granule in the span. Those of the overhead are zero.
        unsafe {
            if start >= self.body().end || *self.tag(start) >= 0 {
                return Err(self.diagnose(offset / GRANULE));
            }
            let len = -isize::from(*self.tag(start)) as usize;
            match size {
                Some(size) if granules_for::<GRANULE>(size) != len => Err(MisuseKind::WrongSize),
                _ => Ok(Extent::new(start, start + len)),
            }
        }
    }

    /// Why an address in `granule` cannot be freed. Walks the chunks before it.
    #[cold]
    unsafe fn diagnose(self, granule: usize) -> MisuseKind {
        // SAFETY: the caller has exclusive use.
        match unsafe { self.walk() }.find(|(chunk, _)| (chunk.start..chunk.end).contains(&granule))
        {
            Some((_, true)) => MisuseKind::Double,
            Some((_, false)) => MisuseKind::Interior,
            None => MisuseKind::Foreign,
        }
    }

    /// Every chunk in address order, and whether it is free. Stops early at a tag that is no length.
    pub(super) unsafe fn walk(self) -> impl Iterator<Item = (Extent, bool)> {
        let mut rest = self.body();
        iter::from_fn(move || {
            // SAFETY: `rest` begins in the span, or at the last guard.
            let tag = unsafe { *self.tag(rest.start) };
            let chunk = Extent::new(rest.start, rest.start + usize::from(tag.unsigned_abs()));
            (tag != 0 && chunk.end <= rest.end).then(|| {
                rest.start = chunk.end;
                (chunk, tag > 0)
            })
        })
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
        iter::successors(self.0, |span| span.header().next.get())
    }
}
