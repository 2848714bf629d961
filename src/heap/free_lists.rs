//! The free chunks of one arena, in bins by length, as in TLSF. No two free chunks touch.
//!
//! Each bin is a circular list through a head of its own, so linking and unlinking take no branch. The
//! links lie in the chunks' marks, where no 16-bit word may have its top bit set, so they are encoded.
//! That is why this is not a `sync::List`. A chunk too short to hold them is on no list, and waits to
//! be coalesced.

use core::ptr::NonNull;

use super::span::{FREE, GRANULE, HELD, Span, SpanChunk};

/// The fewest granules in a listed chunk.
pub(super) const SHORTEST: usize = 16;
/// Eight to each doubling. The last also has all longer chunks.
pub(super) const BINS: usize = 64;

#[repr(C, align(8))]
pub(super) struct ListNode {
    next: u64,
    previous: u64,
    /// The chunk's granules. Unused in a head.
    start: u16,
    len: u16,
}

/// A node starts at the first multiple of 8 after its chunk's first mark, and ends before the last.
#[inline]
const fn node_offset(start: usize) -> usize {
    (Span::mark_offset(start) + 8) & !7
}

#[inline]
pub(super) fn bin_of(len: usize) -> usize {
    let shift = len.max(SHORTEST).ilog2() as usize - 3;
    ((shift << 3) + (len.max(SHORTEST) >> shift) - SHORTEST).min(BINS - 1)
}

/// The bits of a link that must stay clear, but for bit 63, which is never set.
const FORBIDDEN: u64 = 0x8000_8000_8000;
/// Multiplying by this moves those three bits to bits 60 to 62, and from bits 0 to 2 back again.
const SPREAD: u64 = 1 << 15 | 1 << 30 | 1 << 45;
/// A link is the distance from the heads to a node plus this, which makes it positive and below `2^60`.
const BIAS: usize = (1u64 << 59) as usize;

pub(super) struct ChunkLists {
    /// A bit for each bin that has a chunk.
    occupied: u64,
    /// Also gives the right to reach every node, since it is a pointer from the frames.
    heads: NonNull<ListNode>,
    /// In granules, listed or not.
    pub(super) free: usize,
}

// SAFETY: the pointers lead only to the heads and to spans, which were given to this value.
unsafe impl Send for ChunkLists {}

impl ChunkLists {
    /// # Safety
    /// `heads` has room for [`BINS`] nodes, is this value's own, and may reach every span that it gets.
    pub(super) unsafe fn new(heads: NonNull<ListNode>) -> Self {
        let lists = Self { occupied: 0, heads, free: 0 };
        for head in (0..BINS).map(|bin| lists.head(bin)) {
            let link = lists.encode(head);
            // SAFETY: the caller's promise.
            unsafe { head.write(ListNode { next: link, previous: link, start: 0, len: 0 }) };
        }
        lists
    }

    #[inline]
    fn head(&self, bin: usize) -> *mut ListNode {
        self.heads.as_ptr().wrapping_add(bin % BINS)
    }

    #[inline]
    fn encode(&self, node: *mut ListNode) -> u64 {
        let link = node.addr().wrapping_sub(self.heads.addr().get()).wrapping_add(BIAS) as u64;
        link & !FORBIDDEN | (link & FORBIDDEN).wrapping_mul(SPREAD) & 7 << 60
    }

    #[inline]
    fn decode(&self, link: u64) -> *mut ListNode {
        let link = link & !(7 << 60) | ((link >> 60) * SPREAD) & FORBIDDEN;
        self.heads.as_ptr().wrapping_byte_add((link as usize).wrapping_sub(BIAS))
    }

    #[inline]
    fn node(chunk: SpanChunk) -> *mut ListNode {
        chunk.span().start().as_ptr().wrapping_add(node_offset(chunk.start())).cast()
    }

    /// # Safety
    /// `node` is that of a listed chunk.
    #[inline]
    unsafe fn chunk(node: *mut ListNode) -> SpanChunk {
        // SAFETY: `link` wrote the node.
        unsafe {
            let (start, len) = ((*node).start.into(), (*node).len.into());
            Span::at(node.byte_sub(node_offset(start)).cast()).chunk(start, len)
        }
    }

    /// Makes a free chunk of some granules, unless there are none.
    ///
    /// # Safety
    /// They are in one of this arena's spans and in no other chunk, and touch no free chunk.
    #[inline(always)]
    pub(super) unsafe fn link(&mut self, chunk: SpanChunk) {
        self.free += chunk.len();
        // SAFETY: the caller's promise; a listed chunk's marks have room for a node.
        unsafe {
            if chunk.len() != 0 {
                chunk.define(FREE);
            }
            if chunk.len() >= SHORTEST {
                let (bin, node) = (bin_of(chunk.len()), Self::node(chunk));
                let (link, head) = (self.encode(node), self.head(bin));
                let first = self.decode((*head).next);
                ((*node).next, (*node).previous) = ((*head).next, self.encode(head));
                ((*node).start, (*node).len) = (chunk.start() as u16, chunk.len() as u16);
                ((*head).next, (*first).previous) = (link, link);
                self.occupied |= 1 << bin;
            }
        }
    }

    /// # Safety
    /// `chunk` is a free chunk of this arena. Its granules become the caller's.
    #[inline(always)]
    pub(super) unsafe fn unlink(&mut self, chunk: SpanChunk) {
        self.free -= chunk.len();
        if chunk.len() >= SHORTEST {
            // SAFETY: a listed chunk's links lead to other nodes or to its head.
            unsafe {
                let (next, previous) = ((*Self::node(chunk)).next, (*Self::node(chunk)).previous);
                (*self.decode(previous)).next = next;
                (*self.decode(next)).previous = previous;
                self.occupied ^= u64::from(next == previous) << bin_of(chunk.len());
            }
        }
    }

    /// A held chunk of `len` granules aligned to `align` bytes. It is cut from the first chunk of the
    /// lowest bin where that fits, beginning with the bin for `room` granules.
    #[inline]
    pub(super) fn alloc(&mut self, len: usize, align: usize, room: usize) -> Option<SpanChunk> {
        let mut bins = self.occupied & !0 << bin_of(room);
        while bins != 0 {
            // SAFETY: an occupied bin begins with a free chunk, which the three parts tile.
            unsafe {
                let free =
                    Self::chunk(self.decode((*self.head(bins.trailing_zeros() as usize)).next));
                let padding = (free.block().addr().get().wrapping_neg() & (align - 1)) / GRANULE;
                let (before, rest) = free.split(padding);
                let (chunk, after) = rest.split(len);
                if chunk.len() == len.max(1) {
                    self.unlink(free);
                    chunk.define(HELD);
                    self.link(before);
                    self.link(after);
                    return Some(chunk);
                }
            }
            bins &= bins - 1;
        }
        None
    }

    /// Moves a bin's last chunk to its front, where `alloc` looks, and returns it.
    pub(super) fn rotate(&mut self, bin: usize) -> Option<SpanChunk> {
        // SAFETY: an occupied bin ends with a free chunk.
        (self.occupied >> bin & 1 == 1).then(|| unsafe {
            let last = Self::chunk(self.decode((*self.head(bin)).previous));
            self.unlink(last);
            self.link(last);
            last
        })
    }

    /// Coalesces a chunk with its free neighbours, and returns the free chunk that it became part of.
    ///
    /// # Safety
    /// It is a held or cached chunk of this arena, which nothing uses any more.
    #[inline]
    pub(super) unsafe fn free(&mut self, mut chunk: SpanChunk) -> SpanChunk {
        // SAFETY: the caller's promise.
        unsafe {
            if let Some(next) = chunk.next(FREE) {
                self.unlink(next);
                chunk = chunk.join(next);
            }
            if let Some(previous) = chunk.previous_free() {
                self.unlink(previous);
                chunk = previous.join(chunk);
            }
            self.link(chunk);
        }
        chunk
    }

    /// Makes a chunk `len` granules long, if it and the free chunk after it have that many.
    ///
    /// # Safety
    /// It is a held chunk of this arena, whose holder has finished with all past `len`, which is not 0.
    #[inline]
    pub(super) unsafe fn resize(&mut self, mut chunk: SpanChunk, len: usize) -> Option<SpanChunk> {
        // SAFETY: the caller's promise.
        unsafe {
            let next = chunk.next(FREE);
            if len > chunk.len() + next.map_or(0, SpanChunk::len) {
                return None;
            }
            if let Some(next) = next {
                self.unlink(next);
                chunk = chunk.join(next);
            }
            let (kept, rest) = chunk.split(len);
            kept.define(HELD);
            self.link(rest);
            Some(kept)
        }
    }

    /// Counts the listed chunks, for `validate`. `None` if a link, a length or a bin is wrong. A node is read
    /// only once `span_at` has given the span around its address.
    ///
    /// # Safety
    /// `span_at` gives only spans of this arena, and each for its own addresses alone.
    pub(super) unsafe fn count_checked(
        &self,
        span_at: impl Fn(usize) -> Option<Span>,
    ) -> Option<usize> {
        let mut count = 0;
        for bin in 0..BINS {
            let (head, mut node) = (self.head(bin), self.head(bin));
            // SAFETY: each node that is read is the head, or is aligned and among a span's marks.
            unsafe {
                let is_occupied = self.decode((*head).next) != head;
                (self.occupied >> bin & 1 == u64::from(is_occupied)).then_some(())?;
                while let next = self.decode((*node).next)
                    && next != head
                {
                    let span = span_at(next.addr()).filter(|_| next.is_aligned())?;
                    let offset = next.addr() - span.start().addr().get();
                    (offset < span.body().start() * GRANULE).then_some(())?;
                    let (start, len) = (usize::from((*next).start), usize::from((*next).len));
                    let is_sound = (offset == node_offset(start) && bin_of(len) == bin)
                        && (span.body().start()..span.body().end()).contains(&start)
                        && span.chunk(start, 0).next(FREE).map(SpanChunk::len) == Some(len)
                        && self.decode((*next).previous) == node;
                    (node, count) = is_sound.then_some((next, count + 1))?;
                }
            }
        }
        Some(count)
    }
}
