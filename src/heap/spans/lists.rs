//! Free lists that run through many spans, linked by pointers.

use core::cell::Cell;
use core::hint::select_unpredictable;
use core::mem::offset_of;
use core::ptr;

use super::bin_of;
use super::chunks::{Chunks, Extent};
use super::{PRECISION, Span, Spans};
use crate::arena::poison;

/// The start of a free chunk.
#[repr(C)]
pub(super) struct Node {
    pub(super) next: *mut Node,
    /// Null in the first chunk of a list.
    pub(super) previous: *mut Node,
    pub(super) span: *mut u8,
    len: u16,
    pub(super) bin: u16,
    /// With poison, the checksum of the other fields.
    seal: usize,
}

impl Node {
    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        self.len.into()
    }

    fn checksum(&self) -> usize {
        weigh(offset_of!(Self, next), self.next.addr())
            ^ weigh(offset_of!(Self, previous), self.previous.addr())
            ^ weigh(offset_of!(Self, span), self.span.addr())
            ^ weigh(offset_of!(Self, len), !(self.len() << 16 | usize::from(self.bin)))
    }
}

/// A field's share of the checksum. It differs by place, so that two equal words do not cancel.
const fn weigh(field: usize, value: usize) -> usize {
    value.wrapping_mul(0x9e37_79b9_usize.wrapping_mul(2 * field + 1))
}

impl Spans {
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

    /// With poison, rebuilds the lists from the tags if the free chunk `node` was written to.
    #[inline(always)]
    pub(super) unsafe fn vet(&self, node: *mut Node) {
        // SAFETY: the node is that of a free chunk, and the tags are whole.
        unsafe {
            if !poison::ENABLED || (*node).seal == (*node).checksum() {
                return;
            }
            self.damage.set(Some(node.addr()));
            self.occupancy.take();
            self.heads.iter().for_each(|head| head.set(ptr::null_mut()));
            for span in self.all() {
                for (chunk, _) in span.walk().filter(|&(_, free)| free) {
                    self.within(span).link(chunk);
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
    unsafe fn define(self, chunk: Extent, free: bool) {
        // SAFETY: the trait's contract.
        unsafe { self.span.define(chunk, free) }
    }

    #[inline(always)]
    unsafe fn join(self, start: usize) {
        // SAFETY: the trait's contract.
        unsafe { *self.span.tag(start) = 0 }
    }

    #[inline(always)]
    unsafe fn listed_after(self, edge: usize) -> Option<Extent> {
        // SAFETY: the trait's contract; the last guard has a tag.
        let len = unsafe { *self.span.tag(edge) };
        (len > 0).then(|| Extent::new(edge, edge + len as usize))
    }

    #[inline(always)]
    unsafe fn listed_before(self, edge: usize) -> Option<Extent> {
        // SAFETY: the trait's contract; the overhead's last granule is the first guard.
        let len = unsafe { *self.span.tag(edge - 1) };
        (len > 0).then(|| Extent::new(edge - len as usize, edge))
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
            (*node).len = free.len() as u16;
            (*node).bin = bin as u16;
            if poison::ENABLED {
                (*node).seal = (*node).checksum();
            }
            relink(next, offset_of!(Node, previous), &self.spans.sink, node);
            self.spans.occupancy.set(self.spans.occupancy.get() | 1 << bin);
        }
    }

    #[inline(always)]
    unsafe fn unlink(self, listed: Extent) {
        // SAFETY: the links of a listed chunk are null or lead to other listed chunks.
        unsafe {
            let node = self.node(listed);
            let (next, previous, bin) = ((*node).next, (*node).previous, (*node).bin.into());
            relink(previous, offset_of!(Node, next), self.spans.head(bin), next);
            relink(next, offset_of!(Node, previous), &self.spans.sink, previous);
            let emptied = u64::from(next.addr() | previous.addr() == 0);
            self.spans.occupancy.set(self.spans.occupancy.get() ^ emptied << bin);
            poison::fill(self.span.pointer(listed.start), size_of::<Node>());
        }
    }

    #[inline(always)]
    unsafe fn vet(self, listed: Extent) {
        // SAFETY: the trait's contract.
        unsafe { self.spans.vet(self.node(listed)) }
    }
}
