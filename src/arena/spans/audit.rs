//! The consistency check of the medium tier.

use core::ptr;

use super::lists::Node;
use super::{BINS, PRECISION, Spans};
use crate::arena::bins::bin_of;
use crate::arena::edges::Extent;
use crate::arena::span::GRANULE;
use crate::arena::{Corruption, Span, poison};

impl Spans {
    /// Checks the bitmaps, the lists and the figures against each other. Takes time in proportion
    /// to the bytes held, and for each free chunk to the number of spans.
    pub(crate) fn validate(&self) -> Result<(), Corruption> {
        let (mut used, mut free, mut empty) = (0, 0, 0);
        for span in self.all() {
            let (body, mut after_free) = (span.body(), false);
            // SAFETY: the span is ours, and the audit passes only chunks that lie in it.
            let audit = unsafe {
                span.edges().audit(body.end - 1, |chunk, is_free| {
                    if core::mem::replace(&mut after_free, is_free) && is_free {
                        return false;
                    }
                    if !is_free {
                        used += if chunk.start < body.start { 0 } else { chunk.len() * GRANULE };
                        return true;
                    }
                    free += 1;
                    empty += usize::from(chunk == body);
                    let rest = span.pointer(chunk.start).add(size_of::<Node>());
                    poison::first_damage(rest, chunk.len() * GRANULE - size_of::<Node>()).is_none()
                })
            };
            audit.map_err(|at| Corruption::at(span.start().addr().get() + at * GRANULE))?;
        }
        // SAFETY: the occupancy words cover `BINS`.
        let sound = self.count_listed(free)? == free
            && unsafe { self.occupancy().agrees(BINS, |bin| !self.head(bin).get().is_null()) }
            && (used, empty, empty) == (self.used, self.empty_spans, self.empty.iter().count());
        if sound { Ok(()) } else { Err(Corruption::at(ptr::from_ref(self).addr())) }
    }

    /// Checks every list against audited bitmaps with `free` chunks.
    fn count_listed(&self, free: usize) -> Result<usize, Corruption> {
        let mut listed = 0;
        for (bin, head) in self.heads.iter().enumerate() {
            let (mut previous, mut node) = (ptr::null_mut::<Node>(), head.get());
            while !node.is_null() {
                listed += 1;
                let Some((span, chunk)) = self.free_chunk_at(node.addr()) else {
                    return Err(Corruption::at(previous.addr()));
                };
                // SAFETY: the bitmap says that a free chunk begins here.
                let found = unsafe { &*node };
                if listed > free
                    || (found.previous, found.span) != (previous, span.start().as_ptr())
                    || (found.len, bin) != (chunk.len(), bin_of(chunk.len(), PRECISION))
                {
                    return Err(Corruption::at(node.addr()));
                }
                (previous, node) = (node, found.next);
            }
        }
        Ok(listed)
    }

    fn free_chunk_at(&self, address: usize) -> Option<(Span, Extent)> {
        let offset = |span: Span| address.wrapping_sub(span.start().addr().get());
        let span = self.all().find(|&span| offset(span) < span.size())?;
        let (edges, start) = (span.edges(), offset(span) / GRANULE);
        // SAFETY: the granule is in the span.
        unsafe {
            (offset(span) % GRANULE == 0 && edges.is_start(start) && edges.is_free(start))
                .then(|| (span, edges.chunk_at(start)))
        }
    }
}
