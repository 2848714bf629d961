//! Free lists that run through many spans, linked by pointers.

use core::cell::Cell;
use core::hint::select_unpredictable;
use core::mem::offset_of;
use core::ptr::{self, NonNull};

use super::{PRECISION, Spans};
use crate::arena::bins::{Occupancy, bin_of};
use crate::arena::chunks::Chunks;
use crate::arena::edges::{Edges, Extent};
use crate::arena::{Span, poison};

/// The start of a free chunk.
#[repr(C)]
pub(super) struct Node {
    pub(super) next: *mut Node,
    /// Null in the first chunk of a list.
    pub(super) previous: *mut Node,
    pub(super) span: *mut u8,
    pub(super) len: usize,
    /// With poison, the checksum of the other fields.
    seal: usize,
}

impl Node {
    fn checksum(&self) -> usize {
        weigh(offset_of!(Self, next), self.next.addr())
            ^ weigh(offset_of!(Self, previous), self.previous.addr())
            ^ weigh(offset_of!(Self, span), self.span.addr())
            ^ weigh(offset_of!(Self, len), !self.len)
    }
}

/// A field's share of the checksum. It differs by place, so that two equal words do not cancel.
const fn weigh(field: usize, value: usize) -> usize {
    value.wrapping_mul(0x9e37_79b9_usize.wrapping_mul(2 * field + 1))
}

impl Spans {
    #[inline(always)]
    pub(super) fn occupancy(&self) -> Occupancy {
        Occupancy::at(NonNull::from(&self.occupancy).cast())
    }

    /// # Safety
    ///
    /// `bin` is that of a chunk that fits in a span.
    #[inline(always)]
    pub(super) unsafe fn head(&self, bin: usize) -> &Cell<*mut Node> {
        // SAFETY: the caller's promise.
        unsafe { self.heads.get_unchecked(bin) }
    }

    #[inline(always)]
    pub(super) fn within(&self, span: Span) -> Within<'_> {
        Within { spans: self, span }
    }

    /// With poison, rebuilds the lists from the bitmaps if the free chunk `node` was written to.
    #[inline(always)]
    pub(super) unsafe fn vet(&self, node: *mut Node) {
        // SAFETY: the node is that of a free chunk, and the bitmaps are whole.
        unsafe {
            if !poison::ENABLED || (*node).seal == (*node).checksum() {
                return;
            }
            self.damage.set(Some(node.addr()));
            self.occupancy.take();
            self.heads.iter().for_each(|head| head.set(ptr::null_mut()));
            for span in self.all() {
                let mut start = span.body().start;
                while start < span.body().end {
                    let chunk = span.edges().chunk_at(start);
                    if span.edges().is_free(start) {
                        self.within(span).link(chunk);
                    }
                    start = chunk.end;
                }
            }
        }
    }
}

/// The lists, seen from one span.
#[derive(Clone, Copy)]
pub(super) struct Within<'a> {
    spans: &'a Spans,
    span: Span,
}

impl Within<'_> {
    #[inline(always)]
    unsafe fn node(self, chunk: Extent) -> *mut Node {
        // SAFETY: the chunk is in the span.
        unsafe { self.span.pointer(chunk.start).cast().as_ptr() }
    }
}

/// Sets the link at `field` bytes into `node`, or `fallback` if `node` is null.
#[inline(always)]
unsafe fn relink(node: *mut Node, field: usize, fallback: &Cell<*mut Node>, new: *mut Node) {
    let link = node.wrapping_byte_add(field).cast::<*mut Node>();
    let link = select_unpredictable(node.is_null(), fallback.as_ptr(), link);
    // SAFETY: the caller passes null or a listed node. The seal is adjusted, not computed again,
    // so that earlier damage still shows.
    unsafe {
        if poison::ENABLED && !node.is_null() {
            (*node).seal ^= weigh(field, (*link).addr()) ^ weigh(field, new.addr());
        }
        *link = new;
    }
}

impl Chunks for Within<'_> {
    #[inline(always)]
    fn edges(self) -> Edges {
        self.span.edges()
    }

    #[inline(always)]
    unsafe fn link(self, free: Extent) {
        let bin = bin_of(free.len(), PRECISION);
        // SAFETY: a free chunk is ours, and has room for a node.
        unsafe {
            let node = self.node(free);
            let next = self.spans.head(bin).replace(node);
            (*node).next = next;
            (*node).previous = ptr::null_mut();
            (*node).span = self.span.start().as_ptr();
            (*node).len = free.len();
            if poison::ENABLED {
                (*node).seal = (*node).checksum();
            }
            relink(next, offset_of!(Node, previous), &self.spans.sink, node);
            self.spans.occupancy().insert(bin);
        }
    }

    #[inline(always)]
    unsafe fn unlink(self, listed: Extent) {
        let bin = bin_of(listed.len(), PRECISION);
        // SAFETY: the links of a listed chunk are null or lead to other listed chunks.
        unsafe {
            let node = self.node(listed);
            let (next, previous) = ((*node).next, (*node).previous);
            relink(previous, offset_of!(Node, next), self.spans.head(bin), next);
            relink(next, offset_of!(Node, previous), &self.spans.sink, previous);
            self.spans.occupancy().remove_if(bin, next.addr() | previous.addr() == 0);
            poison::fill(self.span.pointer(listed.start), size_of::<Node>());
        }
    }

    #[inline(always)]
    unsafe fn vet(self, listed: Extent) {
        // SAFETY: the trait's contract.
        unsafe { self.spans.vet(self.node(listed)) }
    }
}
