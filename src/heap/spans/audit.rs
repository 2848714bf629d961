//! The consistency check of the medium tier.

use core::ptr;

use super::bin_of;
use super::chunks::Extent;
use super::corrupt_at;
use super::lists::Node;
use super::span::GRANULE;
use super::{PRECISION, Span, Spans};
use crate::Corruption;
use crate::arena::poison;

impl Spans {
    /// Checks the tags, the lists and the figures against each other. Takes time in proportion to
    /// the bytes held, and for each free chunk to the number of spans.
    pub(crate) fn validate(&self) -> Result<(), Corruption> {
        let (mut used, mut free, mut empty) = (0, 0, 0);
        for span in self.all() {
            let (body, mut after_free) = (span.body(), false);
            let corrupt = |granule| corrupt_at(span.start().addr().get() + granule * GRANULE);
            let mut reached = body.start;
            // SAFETY: the span is ours, and the walk yields only chunks that lie in it.
            unsafe {
                for (chunk, is_free) in span.walk() {
                    if is_free && after_free || !is_whole(span, chunk, is_free) {
                        return Err(corrupt(chunk.start));
                    }
                    used += if is_free { 0 } else { chunk.len() * GRANULE };
                    free += usize::from(is_free);
                    empty += usize::from(is_free && chunk == body);
                    (reached, after_free) = (chunk.end, is_free);
                }
                let mut guards = (0..body.start).chain([body.end]);
                if reached != body.end || guards.any(|granule| *span.tag(granule) != 0) {
                    return Err(corrupt(reached));
                }
            }
        }
        let occupied = self.heads.iter().enumerate().filter(|(_, head)| !head.get().is_null());
        let sound = self.count_listed(free)? == free
            && occupied.fold(0, |word, (bin, _)| word | 1 << bin) == self.occupancy.get()
            && (used, empty, empty) == (self.used, self.empty_spans, self.empty.iter().count());
        if sound { Ok(()) } else { Err(corrupt_at(ptr::from_ref(self).addr())) }
    }

    /// Checks every list against checked tags with `free` chunks.
    fn count_listed(&self, free: usize) -> Result<usize, Corruption> {
        let mut listed = 0;
        for (bin, head) in self.heads.iter().enumerate() {
            let (mut previous, mut node) = (ptr::null_mut::<Node>(), head.get());
            while !node.is_null() {
                listed += 1;
                let Some((span, chunk)) = self.free_chunk_at(node.addr()) else {
                    return Err(corrupt_at(previous.addr()));
                };
                // SAFETY: the tags say that a free chunk begins here.
                let found = unsafe { &*node };
                if listed > free
                    || (found.previous, found.span) != (previous, span.start().as_ptr())
                    || (found.len(), found.bin.into()) != (chunk.len(), bin)
                    || bin_of(chunk.len(), PRECISION) != bin
                {
                    return Err(corrupt_at(node.addr()));
                }
                (previous, node) = (node, found.next);
            }
        }
        Ok(listed)
    }

    fn free_chunk_at(&self, address: usize) -> Option<(Span, Extent)> {
        let offset = |span: Span| address.wrapping_sub(span.start().addr().get());
        let span = self.all().find(|&span| offset(span) < span.size())?;
        let is_it = |&(chunk, free): &(Extent, bool)| free && chunk.start * GRANULE == offset(span);
        // SAFETY: the span is ours.
        unsafe { span.walk() }.find(is_it).map(|(chunk, _)| (span, chunk))
    }
}

/// Whether the tags after a chunk's first agree with it, and a free one still holds its poison.
///
/// # Safety
///
/// The chunk lies in the span, which nothing changes meanwhile.
unsafe fn is_whole(span: Span, chunk: Extent, free: bool) -> bool {
    // SAFETY: the caller's promise.
    unsafe {
        let last = if free || chunk.len() == 1 { *span.tag(chunk.start) } else { 0 };
        let after_node = span.pointer(chunk.start).add(size_of::<Node>());
        let filled = if free { chunk.len() * GRANULE - size_of::<Node>() } else { 0 };
        *span.tag(chunk.end - 1) == last
            && (chunk.start + 1..chunk.end).all(|granule| *span.tag(granule) >= 0)
            && poison::first_damage(after_node, filled).is_none()
    }
}
