//! One CPU's spans on one node, with their free lists and a magazine for each chunk class.
//!
//! `&mut SpanArena` stands for the lock that guards those spans' marks.

use super::chunk_class::{CHUNK_CLASSES, class_of, length_of};
use super::free_lists::{ChunkLists, SHORTEST};
use super::span::{CACHED, FREE, GRANULE, HELD, Span, SpanChunk, SpanLinks};
use crate::Corruption;
use crate::base::poison;
use crate::sync::{List, Magazine};

pub(super) struct SpanArena {
    pub(super) lists: ChunkLists,
    /// Empty, or one for each chunk class.
    magazines: &'static mut [Magazine<SpanChunk>],
    /// The bytes in all magazines, and the most that there may be.
    pub(super) cached: usize,
    cache_limit: usize,
    /// The class that gives up a chunk the next time that the limit is reached.
    victim: usize,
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
        lists: ChunkLists,
        magazines: &'static mut [Magazine<SpanChunk>],
        cache_limit: usize,
        spare_limit: usize,
    ) -> Self {
        Self {
            lists,
            magazines,
            cached: 0,
            cache_limit,
            victim: 0,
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

    /// A held chunk from the magazine of that class.
    #[inline(always)]
    pub(super) fn alloc_cached(&mut self, class: usize) -> Option<SpanChunk> {
        let chunk = self.magazines.get_mut(class)?.pop()?;
        self.cached -= chunk.bytes();
        // SAFETY: the chunk has left the magazine.
        unsafe { chunk.set_state(HELD) };
        Some(chunk)
    }

    /// Puts a chunk in the magazine of its class. `false` if there is no such magazine, or no room.
    ///
    /// # Safety
    /// It is a held or cached chunk of this arena, which nothing uses any more. It has the class's length.
    #[inline(always)]
    pub(super) unsafe fn free_cached(&mut self, chunk: SpanChunk, class: usize) -> bool {
        let cached = self.cached + chunk.bytes();
        let is_kept = cached <= self.cache_limit
            && self.magazines.get_mut(class).is_some_and(|it| it.push(chunk));
        if is_kept {
            self.cached = cached;
            // SAFETY: the caller's promise.
            unsafe { chunk.set_state(CACHED) };
        }
        is_kept
    }

    /// Caches a chunk, or else coalesces it. Once the magazines are at their limit, the classes take turns
    /// to give up a chunk too, so that those no longer in use make room for the others.
    ///
    /// # Safety
    /// It is a held or cached chunk of this arena, which nothing uses any more.
    #[inline]
    pub(super) unsafe fn free(&mut self, chunk: SpanChunk) {
        // SAFETY: the caller's promise, and the victim has left its magazine.
        unsafe {
            let class = class_of(chunk.len());
            if length_of(class) == chunk.len() && self.free_cached(chunk, class) {
                return;
            }
            if self.cached + chunk.bytes() > self.cache_limit && self.cached != 0 {
                self.victim = (self.victim + 1) % CHUNK_CLASSES;
                self.alloc_cached(self.victim).inspect(|&victim| self.coalesce(victim));
            }
            self.coalesce(chunk);
        }
    }

    /// Coalesces a chunk. If that empties its span, the span becomes the spare or is evicted.
    ///
    /// # Safety
    /// As for [`free`](Self::free).
    unsafe fn coalesce(&mut self, chunk: SpanChunk) {
        // SAFETY: the caller's promise.
        if unsafe { self.lists.free(chunk).is_whole_span() } {
            let span = chunk.span();
            let unkept =
                if span.size() <= self.spare_limit { self.spare.replace(span) } else { Some(span) };
            self.spare_is_idle = false;
            // SAFETY: the spare and the chunk's span are this arena's.
            unsafe { self.evict_if_empty(unkept.filter(|&it| Some(it) != self.spare)) };
        }
    }

    /// # Safety
    /// `span` is one of this arena's, and is not the spare.
    #[cold]
    pub(super) unsafe fn evict_if_empty(&mut self, span: Option<Span>) {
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

    /// Coalesces the chunks in a class's magazine: all of them, or those that decay in a tick.
    pub(super) fn flush(&mut self, class: usize, is_tick: bool) {
        let Some(magazine) = self.magazines.get_mut(class) else { return };
        let count = if is_tick { magazine.tick() } else { magazine.len() };
        for index in 0..count {
            let chunk = self.magazines[class].entries()[index];
            self.cached -= chunk.bytes();
            // SAFETY: the chunk is this arena's, and the magazine forgets it.
            unsafe { self.coalesce(chunk) };
        }
        self.magazines[class].remove_oldest(count);
    }

    /// Evicts the spare span. A tick does so only if it was there at the last one.
    pub(super) fn drop_spare(&mut self, is_tick: bool) {
        let is_idle = core::mem::replace(&mut self.spare_is_idle, true);
        let spare = self.spare.take_if(|_| is_idle || !is_tick);
        // SAFETY: the spare is this arena's.
        unsafe { self.evict_if_empty(spare) };
    }

    /// Checks the marks, the lists and the figures against each other.
    ///
    /// # Safety
    /// `span_at` gives the span around each address in this arena's spans, and nothing for any other.
    pub(super) unsafe fn validate(
        &mut self,
        span_at: impl Fn(usize) -> Option<Span>,
    ) -> Result<(), Corruption> {
        let (mut held, mut free, mut listed, mut at) = (0, 0, 0, 0);
        // SAFETY: the span is ours, and `&mut self` is the lock. Free chunks hold the pattern.
        let spans = self.spans.count_checked(&mut self.evicted.1, |_, span| unsafe {
            let mut after_free = false;
            at = span.start().addr().get();
            held += span_at(at).map_or(0, Span::size);
            span_at(at) == Some(span)
                && span.chunks().all(|(chunk, state)| {
                    let (is_free, block) = (state == Some(FREE), chunk.block());
                    free += if is_free { chunk.len() } else { 0 };
                    listed += usize::from(is_free && chunk.len() >= SHORTEST);
                    at = block.addr().get();
                    let is_damaged = || poison::first_damage(block.cast(), block.len()).is_some();
                    let touches = core::mem::replace(&mut after_free, is_free);
                    state.is_some() && !(is_free && (touches || is_damaged()))
                })
        });
        let cached = self.magazines.iter().flat_map(Magazine::entries).map(|it| it.bytes()).sum();
        let figures = (self.held, self.lists.free, self.cached);
        // SAFETY: the caller's promise, and the marks have been checked.
        let is_sound = (spans.is_some() && (held, free, cached) == figures)
            && unsafe { self.lists.count_checked(span_at) } == Some(listed);
        is_sound
            .then_some(())
            .ok_or(Corruption::new("a span's chunks and lists disagree", at as u64))
    }
}
