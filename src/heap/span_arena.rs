//! One CPU's spans on one node, with their free lists and a magazine for each short length.
//!
//! `&mut SpanArena` stands for the lock that guards those spans' marks.

use core::ops::Range;

use super::free_lists::{FreeLists, SHORTEST};
use super::span::{CACHED, FREE, GRANULE, HELD, Span, SpanChunk, SpanLinks};
use crate::Corruption;
use crate::base::poison;
use crate::sync::{List, Magazine};

/// The lengths, in granules, that have a magazine: from 1 to 4 KiB. Longer ones are too many and too
/// large to keep some of each.
pub(super) const CACHED_LENGTHS: Range<usize> = 17..65;

pub(super) struct SpanArena {
    pub(super) lists: FreeLists,
    /// Empty, or one for each of [`CACHED_LENGTHS`].
    pub(super) magazines: &'static mut [Magazine<SpanChunk>],
    spans: List<Span>,
    /// Empty spans that have left the arena. Their frames are freed once its lock is released.
    pub(super) evicted: EvictedSpans,
    /// A span that may be empty, and is kept so that a load that hovers at a span's edge does not thrash.
    spare: Option<Span>,
    /// The most bytes in the spare.
    spare_limit: usize,
    /// Whether the spare has stayed since the last tick.
    spare_is_idle: bool,
    /// The bytes of all spans, and of their bodies.
    pub(super) held: usize,
    pub(super) capacity: usize,
    /// The bytes of large blocks that this CPU took, less those that it freed. Only the sum over all
    /// arenas has meaning.
    pub(super) run_bytes: usize,
    /// This arena's part of the heap's peak counter.
    pub(super) counted: usize,
    /// The arena to borrow from next, counted from this one.
    pub(super) lender: usize,
}

pub(super) struct EvictedSpans(List<Span>, SpanLinks);

impl EvictedSpans {
    // SAFETY: it is used on an arena's own spans under its lock, and on those that have left it.
    pub(super) const NONE: Self = Self(List::EMPTY, unsafe { SpanLinks::new() });

    #[inline]
    pub(super) fn pop(&mut self) -> Option<Span> {
        self.0.first().inspect(|&span| self.0.remove(&mut self.1, span))
    }
}

impl SpanArena {
    pub(super) fn new(
        lists: FreeLists,
        magazines: &'static mut [Magazine<SpanChunk>],
        spare_limit: usize,
    ) -> Self {
        Self {
            lists,
            magazines,
            spans: List::EMPTY,
            evicted: EvictedSpans::NONE,
            spare: None,
            spare_limit,
            spare_is_idle: false,
            held: 0,
            capacity: 0,
            run_bytes: 0,
            counted: 0,
            lender: 1,
        }
    }

    /// The bytes of held and cached chunks.
    #[inline]
    pub(super) fn taken(&self) -> usize {
        self.capacity - self.lists.free * GRANULE
    }

    /// # Safety
    /// `span` is newly formatted and tagged for this arena, and stays until it is evicted.
    pub(super) unsafe fn add(&mut self, span: Span) {
        // SAFETY: the body of a new span is in no chunk.
        unsafe { self.lists.link(span.body()) };
        self.spans.push(&mut self.evicted.1, span);
        self.held += span.size();
        self.capacity += span.body().bytes();
    }

    #[inline]
    fn magazine(&mut self, len: usize) -> Option<&mut Magazine<SpanChunk>> {
        self.magazines.get_mut(len.wrapping_sub(CACHED_LENGTHS.start))
    }

    /// A held chunk of `len` granules from its magazine.
    #[inline]
    pub(super) fn alloc_cached(&mut self, len: usize) -> Option<SpanChunk> {
        // SAFETY: the chunk has left the magazine.
        self.magazine(len)?.pop().inspect(|chunk| unsafe { chunk.set_state(HELD) })
    }

    /// Puts a chunk in its magazine. `false` if that has no room.
    ///
    /// # Safety
    /// It is a held or cached chunk of this arena, which nothing uses any more.
    #[inline]
    pub(super) unsafe fn free_cached(&mut self, chunk: SpanChunk) -> bool {
        // SAFETY: the caller's promise.
        unsafe { chunk.set_state(CACHED) };
        self.magazine(chunk.len()).is_some_and(|magazine| magazine.push(chunk))
    }

    /// Coalesces a chunk. If that empties its span, the span becomes the spare or is evicted.
    ///
    /// # Safety
    /// As for [`free_cached`](Self::free_cached).
    #[inline]
    pub(super) unsafe fn free(&mut self, chunk: SpanChunk) {
        // SAFETY: the caller's promise.
        if unsafe { self.lists.free(chunk).is_whole_span() } {
            let span = chunk.span();
            let unkept =
                if span.size() <= self.spare_limit { self.spare.replace(span) } else { Some(span) };
            self.spare_is_idle = false;
            self.evict_if_empty(unkept.filter(|&it| Some(it) != self.spare));
        }
    }

    /// `span` is one of this arena's.
    #[cold]
    fn evict_if_empty(&mut self, span: Option<Span>) {
        // SAFETY: `&mut self` is the lock, and the chunk after none at all is the body's first.
        let is_empty =
            |span: &Span| unsafe { span.body().split(0).0.next(FREE) == Some(span.body()) };
        if let Some(span) = span.filter(is_empty) {
            // SAFETY: the body is one free chunk.
            unsafe { self.lists.unlink(span.body()) };
            self.spans.remove(&mut self.evicted.1, span);
            self.evicted.0.push(&mut self.evicted.1, span);
            self.held -= span.size();
            self.capacity -= span.body().bytes();
        }
    }

    /// Coalesces the chunks in the magazine for `len`: all of them, or those that decay in a tick.
    /// Returns whether there were any.
    pub(super) fn flush(&mut self, len: usize, is_tick: bool) -> bool {
        let Some(magazine) = self.magazine(len) else { return false };
        let count = if is_tick { magazine.tick() } else { magazine.len() };
        let mut magazine = core::mem::replace(magazine, Magazine::NONE);
        // SAFETY: the chunks are this arena's, and the magazine forgets them.
        magazine.entries()[..count].iter().for_each(|&chunk| unsafe { self.free(chunk) });
        magazine.remove_oldest(count);
        self.magazines[len - CACHED_LENGTHS.start] = magazine;
        count != 0
    }

    /// Evicts the spare span. A tick does so only if it was there at the last one.
    pub(super) fn drop_spare(&mut self, is_tick: bool) {
        let is_idle = core::mem::replace(&mut self.spare_is_idle, true);
        let spare = self.spare.take_if(|_| is_idle || !is_tick);
        self.evict_if_empty(spare);
    }

    /// Checks the marks, the lists and the figures against each other. `is_ours` accepts the addresses
    /// in this arena's spans.
    ///
    /// # Safety
    /// It accepts no other.
    pub(super) unsafe fn validate(
        &mut self,
        is_ours: impl Fn(usize) -> bool,
    ) -> Result<(), Corruption> {
        let (mut held, mut free, mut listed, mut at) = (0, 0, 0, 0);
        let spans = self.spans.count_checked(&mut self.evicted.1, |_, span| {
            let mut after_free = false;
            at = span.start().addr().get();
            // SAFETY: the span is ours, and `&mut self` is the lock. Free chunks hold the pattern.
            is_ours(at)
                && unsafe { span.chunks() }.all(|(chunk, state)| {
                    let (is_free, block) = (state == Some(FREE), chunk.block());
                    held += if chunk.end() == span.body().end() { span.size() } else { 0 };
                    free += if is_free { chunk.len() } else { 0 };
                    listed += usize::from(is_free && chunk.len() >= SHORTEST);
                    at = block.addr().get();
                    // SAFETY: as above.
                    let is_damaged =
                        || unsafe { poison::first_damage(block.cast(), block.len()) }.is_some();
                    let touches = core::mem::replace(&mut after_free, is_free);
                    state.is_some() && !(is_free && (touches || is_damaged()))
                })
        });
        // SAFETY: the caller's promise.
        let is_sound = (spans.is_some() && (held, free) == (self.held, self.lists.free))
            && unsafe { self.lists.count_checked(is_ours) } == Some(listed);
        if is_sound {
            Ok(())
        } else {
            Err(Corruption::new("a span's chunks and lists disagree", at as u64))
        }
    }
}
