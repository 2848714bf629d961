//! A span: a run of frames that is cut into chunks of whole 64-byte granules.
//!
//! ```text
//! | header | a 16-bit mark for each granule | granules ...
//!
//! marks   .. GUARD | HELD 4  .  .  0 | FREE 3  .  FREE 3 | CACHED 1 | GUARD
//! ```
//!
//! Only the first mark of a held or cached chunk has its top bit set, so one load checks a pointer.
//! That mark belongs to the chunk's holder, who needs no lock for it. All other marks belong to whoever
//! holds the lock of the span's arena. A free chunk has its length at both ends, so that its neighbours
//! can coalesce with it, and keeps its list's links in the marks between. So the allocator never
//! touches the granules themselves, and a write after free cannot damage it.

use core::cell::UnsafeCell;
use core::iter;
use core::ptr::NonNull;
use core::sync::atomic::AtomicU16;
use core::sync::atomic::Ordering::Relaxed;

use crate::MisuseKind;
use crate::base::poison;
use crate::sync::{Links, Nodes};

pub(super) const GRANULE: usize = 64;
/// A mark can hold the length of any chunk in a span of this many bytes.
pub(super) const LARGEST_SPAN: usize = 1 << 20;

const LENGTH: u16 = 0x3fff;
const GUARD: u16 = 1;
pub(super) const FREE: u16 = 0x4000;
pub(super) const HELD: u16 = 0x8000;
/// Freed by the user, but not coalesced: it waits in a magazine, an outbox or an inbox.
pub(super) const CACHED: u16 = 0xc000;

/// The granules that hold `size` bytes. An empty block takes one, so that it has an address.
#[inline]
pub(super) const fn granules_for(size: usize) -> usize {
    size.saturating_sub(1) / GRANULE + 1
}

#[repr(C, align(8))]
struct SpanHeader {
    links: UnsafeCell<Links<Span>>,
    granules: usize,
}

/// A formatted span. Whoever frees its frames promises that no copy is used again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Span(NonNull<SpanHeader>);

// SAFETY: a span is plain memory from the frames, and the rules above hold on any CPU.
unsafe impl Send for Span {}

/// Lets an arena's list reach the links of its spans.
pub(super) struct SpanLinks(());

impl SpanLinks {
    /// # Safety
    /// It is used only on spans whose arena's lock the caller holds, or that are in no arena.
    pub(super) const unsafe fn new() -> Self {
        Self(())
    }
}

impl Nodes<Span> for SpanLinks {
    fn links(&mut self, span: Span) -> &mut Links<Span> {
        // SAFETY: promised to `new`.
        unsafe { &mut *span.0.as_ref().links.get() }
    }
}

/// Granules of one span, counted from its header. They always lie inside its body.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct SpanChunk {
    span: Span,
    /// The first granule in the low half, and the length in the high half. As a pair of plain values, a
    /// chunk is passed in registers.
    granules: u32,
}

/// The granules that the header and the marks take in a span of `granules`.
const fn overhead(granules: usize) -> usize {
    (Span::mark_offset(granules + 1)).div_ceil(GRANULE)
}

impl Span {
    /// The bytes of a span whose body has at least that many granules.
    pub(super) const fn size_for(body: usize) -> usize {
        // The marks also cover the granules that they lie in.
        (body + overhead(body + body / 31 + 2)) * GRANULE
    }

    /// How far a granule's mark is from the start of its span.
    pub(super) const fn mark_offset(granule: usize) -> usize {
        size_of::<SpanHeader>() + granule * size_of::<u16>()
    }

    /// Writes the header and the marks of a span. Its body is left to be marked.
    ///
    /// # Safety
    /// `start` and `size` are multiples of 64, `size` is from 128 bytes to [`LARGEST_SPAN`], and the
    /// memory is the caller's to give.
    pub(super) unsafe fn format(start: NonNull<u8>, size: usize) -> Self {
        debug_assert!((start.addr().get() | size).is_multiple_of(GRANULE) && size <= LARGEST_SPAN);
        let (span, granules) = (Self(start.cast()), size / GRANULE);
        // SAFETY: the caller's promise; the overhead leaves at least one granule.
        unsafe {
            span.0.write(SpanHeader { links: UnsafeCell::new(Links::NONE), granules });
            start.add(Self::mark_offset(0)).cast::<u16>().write_bytes(0, granules);
            span.set(overhead(granules) - 1, GUARD);
            span.set(granules, GUARD);
            poison::fill(span.body().block().cast(), span.body().bytes());
        }
        span
    }

    /// # Safety
    /// A formatted span begins at `start`, which may be used to reach all of it.
    #[inline]
    pub(super) unsafe fn at(start: *mut u8) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { NonNull::new_unchecked(start.cast()) })
    }

    #[inline]
    pub(super) fn start(self) -> NonNull<u8> {
        self.0.cast()
    }

    /// In bytes, overhead included.
    pub(super) fn size(self) -> usize {
        // SAFETY: the span is formatted.
        unsafe { self.0.as_ref() }.granules * GRANULE
    }

    /// The granules that can be allocated.
    pub(super) fn body(self) -> SpanChunk {
        let granules = self.size() / GRANULE;
        // SAFETY: these are the body's granules.
        unsafe { self.chunk(overhead(granules), granules - overhead(granules)) }
    }

    /// # Safety
    /// The granules lie in the body.
    #[inline]
    pub(super) unsafe fn chunk(self, start: usize, len: usize) -> SpanChunk {
        debug_assert!((start + len) * GRANULE <= self.size());
        SpanChunk { span: self, granules: (start | len << 16) as u32 }
    }

    /// # Safety
    /// `granule` is in the span, or the one after its last.
    #[inline]
    unsafe fn get(self, granule: usize) -> u16 {
        // SAFETY: the marks follow the header.
        unsafe { self.start().add(Self::mark_offset(granule)).cast::<AtomicU16>().as_ref() }
            .load(Relaxed)
    }

    /// # Safety
    /// As for `get`, and the mark is the caller's.
    #[inline]
    unsafe fn set(self, granule: usize, mark: u16) {
        // SAFETY: the marks follow the header.
        unsafe { self.start().add(Self::mark_offset(granule)).cast::<AtomicU16>().as_ref() }
            .store(mark, Relaxed);
    }

    /// The held chunk that starts `offset` bytes into the span, if it has `len` granules. Takes no lock.
    ///
    /// # Safety
    /// `offset` is inside the span, and `len` fits in a mark.
    #[inline(always)]
    pub(super) unsafe fn find_exactly(self, offset: usize, len: usize) -> Option<SpanChunk> {
        // SAFETY: the caller's promise, and a held chunk's first mark has its true length.
        unsafe {
            let is_held =
                offset.is_multiple_of(GRANULE) && self.get(offset / GRANULE) == HELD | len as u16;
            is_held.then(|| self.chunk(offset / GRANULE, len))
        }
    }

    /// The held chunk that starts `offset` bytes into the span. Takes no lock.
    ///
    /// # Safety
    /// `offset` is inside the span.
    #[inline]
    pub(super) unsafe fn find(self, offset: usize) -> Result<SpanChunk, MisuseKind> {
        // SAFETY: the caller's promise, and a held chunk's first mark has its true length.
        unsafe {
            let mark = self.get(offset / GRANULE);
            if mark & CACHED == HELD && offset.is_multiple_of(GRANULE) {
                return Ok(self.chunk(offset / GRANULE, (mark & LENGTH).into()));
            }
            Err(self.diagnose(offset / GRANULE))
        }
    }

    /// Why an address in `granule` cannot be freed. Looks back for the nearest chunk that is not free.
    ///
    /// # Safety
    /// `granule` is in the span.
    #[cold]
    unsafe fn diagnose(self, granule: usize) -> MisuseKind {
        // SAFETY: the caller's promise.
        let mut marks =
            (self.body().start()..=granule).rev().map(|at| (at, unsafe { self.get(at) }));
        match marks.find(|(_, mark)| mark & HELD != 0) {
            Some((start, mark)) if mark < CACHED && granule - start < (mark & LENGTH).into() => {
                MisuseKind::Interior
            }
            _ if granule < self.body().start() => MisuseKind::Foreign,
            _ => MisuseKind::Double,
        }
    }

    /// Every chunk in address order, with its state if its marks agree with each other.
    ///
    /// # Safety
    /// The caller holds the arena's lock for as long as it uses the result.
    pub(super) unsafe fn chunks(self) -> impl Iterator<Item = (SpanChunk, Option<u16>)> {
        let (mut start, end) = (self.body().start(), self.body().end());
        // SAFETY: each chunk is cut to fit the body.
        iter::from_fn(move || unsafe {
            let mark = self.get(start);
            let (state, len) = (mark & CACHED, usize::from(mark & LENGTH));
            let chunk = (start < end).then(|| self.chunk(start, len.clamp(1, end - start)))?;
            // The holder of a chunk may change its first mark meanwhile, so that is read only once.
            let ends_well =
                || len == 1 || self.get(chunk.end() - 1) == if state == FREE { mark } else { 0 };
            let is_whole = (state != 0 && len == chunk.len() && ends_well())
                && (start + 1..chunk.end()).all(|granule| self.get(granule) & HELD == 0);
            start = chunk.end();
            Some((chunk, is_whole.then_some(state)))
        })
    }
}

impl SpanChunk {
    #[inline]
    pub(super) fn span(self) -> Span {
        self.span
    }

    #[inline]
    pub(super) fn start(self) -> usize {
        usize::from(self.granules as u16)
    }

    #[inline]
    pub(super) fn len(self) -> usize {
        (self.granules >> 16) as usize
    }

    #[inline]
    pub(super) fn end(self) -> usize {
        self.start() + self.len()
    }

    #[inline]
    pub(super) fn bytes(self) -> usize {
        self.len() * GRANULE
    }

    #[inline]
    pub(super) fn block(self) -> NonNull<[u8]> {
        // SAFETY: the chunk is inside its span.
        let start = unsafe { self.span.start().add(self.start() * GRANULE) };
        NonNull::slice_from_raw_parts(start, self.bytes())
    }

    /// The first `len` granules, or all if there are fewer, and the rest.
    #[inline]
    pub(super) fn split(self, len: usize) -> (Self, Self) {
        let len = len.min(self.len());
        let (span, start) = (self.span, self.start());
        // SAFETY: both are parts of this chunk.
        unsafe { (span.chunk(start, len), span.chunk(start + len, self.len() - len)) }
    }

    /// Changes the state of a chunk between held and cached.
    ///
    /// # Safety
    /// The chunk is the caller's.
    #[inline]
    pub(super) unsafe fn set_state(self, state: u16) {
        // SAFETY: the first mark is the holder's.
        unsafe { self.span.set(self.start(), state | self.len() as u16) };
    }

    /// Marks these granules as one chunk.
    ///
    /// # Safety
    /// The caller holds the arena's lock. The granules are not empty, and are in no other chunk.
    #[inline]
    pub(super) unsafe fn define(self, state: u16) {
        debug_assert!(self.len() != 0);
        // SAFETY: the caller's promise. If the two marks are one, the first's value stays.
        unsafe {
            self.span.set(self.end() - 1, if state == FREE { FREE | self.len() as u16 } else { 0 });
            self.set_state(state);
        }
    }

    /// The chunk after this one, if it has that state.
    ///
    /// # Safety
    /// The caller holds the arena's lock.
    #[inline]
    pub(super) unsafe fn next(self, state: u16) -> Option<Self> {
        // SAFETY: a chunk or the guard follows.
        unsafe {
            let mark = self.span.get(self.end());
            (mark & CACHED == state).then(|| self.span.chunk(self.end(), (mark & LENGTH).into()))
        }
    }

    /// The free chunk before this one, if there is one.
    ///
    /// # Safety
    /// The caller holds the arena's lock.
    #[inline]
    pub(super) unsafe fn previous_free(self) -> Option<Self> {
        // SAFETY: a chunk or the guard comes before.
        unsafe {
            let mark = self.span.get(self.start() - 1);
            let len = usize::from(mark & LENGTH);
            (mark & CACHED == FREE).then(|| self.span.chunk(self.start() - len, len))
        }
    }

    /// Joins this chunk to the one after it. The result must then be defined.
    ///
    /// # Safety
    /// The caller holds the arena's lock and owns both, and `next` starts where this one ends.
    #[inline]
    pub(super) unsafe fn join(self, next: Self) -> Self {
        debug_assert!(self.span == next.span && self.end() == next.start());
        // SAFETY: the caller's promise.
        unsafe {
            self.span.set(next.start(), 0);
            self.span.chunk(self.start(), self.len() + next.len())
        }
    }

    /// Whether the chunk is all of its span's body.
    ///
    /// # Safety
    /// The caller holds the arena's lock.
    #[inline]
    pub(super) unsafe fn is_whole_span(self) -> bool {
        // SAFETY: there is a mark on each side of a chunk.
        unsafe { self.span.get(self.end()) == GUARD && self.span.get(self.start() - 1) == GUARD }
    }
}
