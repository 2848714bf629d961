//! Frames for slabs and heaps. Addresses here are virtual, and every run is mapped and unmovable.
//!
//! A *tagged* run has no record of its own: its user keeps a tag in each frame's descriptor, and knows
//! its length. A *plain* run is recorded like a kernel's, but for the heap as its holder.

use core::ptr::{self, NonNull};

use super::Frames;
use super::descriptor::{BLOCK, Client, Holding, Kind, Lifetime, State, Tag, TagPattern};
use super::pressure::Means;
use super::search::{Found, Want};
use super::shape::Shape;
use super::site::SiteSearch;
use crate::extent::{Extent, Frame};
use crate::platform::{Cpus, Platform};
use crate::sync::{AtomicU8, AtomicU32, Ordering};
use crate::{MisuseKind, NodeId};

/// How hard to try.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Effort {
    /// Only what the pools have now; a failure is nobody's business.
    Quick,
    AtHand,
    Search,
    Permanent,
    /// As `Quick`, for memory that is never freed: it goes where metadata would, not into the middle of
    /// a free range.
    ForGood,
    /// All that a kernel's own request would try, and the hook hears of a failure.
    Full,
}

/// A copy of what finding a tag needs from one stretch, in virtual addresses. It holds for as long as its
/// allocator is not rebased.
#[derive(Clone, Copy)]
pub(crate) struct TagWindow {
    /// Address 0, with the right to reach every mapped frame. Adding to it is the quickest way there.
    zero: *mut u8,
    /// The virtual address of the first frame, in frames.
    first: usize,
    frames: usize,
    /// The frames of the first block that lie before `first`.
    lead: usize,
    kinds: *const AtomicU8,
    words: *const AtomicU32,
}

// SAFETY: it only reads atomics in the metadata, which belongs to no thread.
unsafe impl Send for TagWindow {}

impl TagWindow {
    pub(crate) const CLOSED: Self = Self {
        zero: ptr::null_mut(),
        first: 0,
        frames: 0,
        lead: 0,
        kinds: ptr::null(),
        words: ptr::null(),
    };

    #[inline(always)]
    pub(crate) fn contains<P: Platform>(&self, address: usize) -> bool {
        (address / P::FRAME_SIZE).wrapping_sub(self.first) < self.frames
    }

    /// A pointer to `address` and the rest of its frame's tag, if it is inside and the tag's bits under
    /// `mask` are those of `pattern`.
    ///
    /// # Safety
    ///
    /// The window is from a live `Frames<P>`.
    #[inline(always)]
    pub(crate) unsafe fn tag_at<P: Platform>(
        &self,
        address: usize,
        mask: u32,
        pattern: &TagPattern,
    ) -> Option<(*mut u8, Tag)> {
        if !self.contains::<P>(address) {
            return None;
        }
        let index = (address / P::FRAME_SIZE).wrapping_sub(self.first);
        // SAFETY: the frame is in the stretch, so its block has a kind and it has a word. The loads pair
        // with the releases that set `READY`, and in `retag`.
        let word = unsafe {
            let kind = &*self.kinds.add((self.lead + index) / BLOCK as usize);
            if !Kind(kind.load(Ordering::Acquire)).has(Kind::READY) {
                return None;
            }
            (*self.words.add(index)).load(Ordering::Acquire)
        };
        Some((self.zero.wrapping_add(address), pattern.strip(mask, word)?))
    }
}

impl<P: Platform> Frames<P> {
    /// A pointer that may reach any mapped frame.
    #[inline(always)]
    pub(crate) fn pointer(&self, address: usize) -> *mut u8 {
        self.origin().with_addr(address)
    }

    #[inline(always)]
    fn frame_at(&self, address: usize) -> Frame {
        Self::GRAIN.floor(self.to_physical(address))
    }

    pub(crate) fn node_of(&self, address: usize) -> NodeId {
        self.stretch_at(self.frame_at(address)).map(|it| it.zone().key.node).unwrap_or_default()
    }

    /// The tag of the frame around any address at all.
    #[inline(always)]
    pub(crate) fn tag_at(&self, address: usize) -> Option<Tag> {
        let frame = self.frame_at(address);
        self.stretch_at(frame)?.tag(frame)
    }

    /// A window on the mapped part of the stretch around `address`.
    #[cold]
    pub(crate) fn tag_window(&self, address: usize) -> TagWindow {
        let Some(stretch) = self.stretch_at(self.frame_at(address)) else {
            return TagWindow::CLOSED;
        };
        let mapped = stretch.extent.clip(Extent::new(Frame(0), self.ceiling()));
        TagWindow {
            zero: self.pointer(0),
            first: self.in_direct_map(Self::GRAIN.address(mapped.start)).addr() / P::FRAME_SIZE,
            frames: mapped.len() as usize,
            lead: mapped.start.offset() as usize,
            kinds: stretch.kinds.start(),
            words: stretch.words.start(),
        }
    }

    /// `align` is in bytes, and applies to the virtual address.
    #[inline]
    fn lend(
        &self,
        frames: usize,
        align: usize,
        node: NodeId,
        state: State,
        effort: Effort,
    ) -> Option<Found> {
        let align = (align as u64 >> Self::GRAIN.shift()).max(1);
        let (phase, ceiling) = (self.frame_at(0).0 & (align - 1), self.ceiling());
        let shape =
            Shape { align, phase, ceiling, ..Shape::anywhere((frames as u64).min(Frame::END.0)) };
        if matches!(effort, Effort::ForGood | Effort::Permanent) && align == 1 {
            let mut search = SiteSearch::new(Self::GRAIN, shape.frames, [Extent::default(); 3]);
            return self
                .take_site(&mut search)
                .map(|site| Found { start: site.start, clean: false });
        }
        let want =
            Want { node, spanning: effort == Effort::Search, ..Want::anywhere(shape, state) };
        let found = if state == State::HEAP_SINGLE && align == 1 {
            self.take_single(&want)
        } else {
            self.search(&want)
        };
        found.or_else(|| {
            let means = Means { wait: true, critical: false, huge_reserve: false, mover: None };
            (effort == Effort::Full).then(|| self.struggle(&want, means).ok())?
        })
    }

    /// Takes at least one frame, and gives each the tag for its index in the run.
    pub(crate) fn take_tagged(
        &self,
        frames: usize,
        align: usize,
        node: Option<NodeId>,
        effort: Effort,
        tag: impl Fn(usize) -> Tag,
    ) -> Option<NonNull<u8>> {
        let start = self
            .lend(frames, align, node.unwrap_or_else(P::Cpus::node), State::NONE, effort)?
            .start;
        for (stretch, part) in self.parts(Extent::at(start, frames as u64)) {
            for piece in part.by_block() {
                if !stretch.kind(piece.start).has(Kind::READY) {
                    stretch
                        .zone()
                        .lock::<P, _>(|pool| pool.make_ready(stretch, piece.start, State::NONE));
                }
                for frame in piece.frames() {
                    // Pairs with the acquire in `Stretch::tag`.
                    stretch
                        .word(frame)
                        .store(tag((frame - start) as usize).word(), Ordering::Release);
                }
            }
            // With one node, new objects come from where the last slab or span did. Flushes and the
            // frees of medium blocks look there first.
            if !ptr::eq(self.likely.raw(), stretch) && self.nodes().nth(1).is_none() {
                // SAFETY: it is one of this allocator's stretches.
                unsafe { self.likely.set(stretch) };
            }
        }
        NonNull::new(self.in_direct_map(Self::GRAIN.address(start)))
    }

    /// # Safety
    ///
    /// The frame around `pointer` is in a tagged run of the caller's.
    #[inline]
    pub(crate) unsafe fn retag(&self, pointer: NonNull<u8>, tag: Tag) {
        let frame = self.frame_at(pointer.addr().get());
        if let Some(stretch) = self.stretch_at(frame) {
            // Pairs with the acquire in `Stretch::tag`.
            stretch.word(frame).store(tag.word(), Ordering::Release);
        }
    }

    /// # Safety
    ///
    /// This is a whole run from `take_tagged`, which nothing uses any more.
    pub(crate) unsafe fn give_tagged(&self, start: NonNull<u8>, frames: usize) {
        for (stretch, part) in
            self.parts(Extent::at(self.frame_at(start.addr().get()), frames as u64))
        {
            part.frames().for_each(|frame| stretch.word(frame).store(0, Ordering::Relaxed));
            stretch.zone().lock::<P, _>(|pool| pool.give_extent(stretch, part));
        }
    }

    /// A plain run of one frame, if this CPU's cache has one.
    #[inline(always)]
    pub(crate) fn take_cached_frame(&self) -> Option<NonNull<u8>> {
        let ceiling = self.ceiling();
        let mapped = |address| Self::GRAIN.floor(address) < ceiling;
        let entry = self.pop(Lifetime::Unmovable, State::HEAP_SINGLE, mapped)?;
        NonNull::new(self.in_direct_map(entry.address()))
    }

    /// Frees a plain run of one frame into this CPU's cache. `false` means that nothing happened.
    ///
    /// # Safety
    ///
    /// As for `give_plain`.
    #[inline(always)]
    pub(crate) unsafe fn give_cached_frame(&self, address: usize) -> bool {
        self.stash(self.to_physical(address), Client::Heap)
    }

    /// Takes at least one frame.
    #[inline(never)]
    pub(crate) fn take_plain(
        &self,
        frames: usize,
        align: usize,
        zeroed: bool,
        effort: Effort,
    ) -> Option<NonNull<u8>> {
        let state = if frames == 1 { State::HEAP_SINGLE } else { State::HEAP_RUN };
        let found = self.lend(frames, align, P::Cpus::node(), state, effort)?;
        if zeroed && !found.clean {
            // SAFETY: the run is mapped, and has not been handed out yet.
            unsafe { self.zero(Extent::at(found.start, frames as u64)) };
        }
        NonNull::new(self.in_direct_map(Self::GRAIN.address(found.start)))
    }

    /// The frames of the plain run at `address`, or what a free of that address would be.
    #[inline]
    pub(crate) fn plain_len(&self, address: usize) -> Result<usize, MisuseKind> {
        let frame = self.frame_at(address);
        let is_single =
            self.stretch_at(frame).is_some_and(|it| it.peek(frame) == State::HEAP_SINGLE);
        if is_single && address.is_multiple_of(P::FRAME_SIZE) {
            Ok(1)
        } else {
            self.run_len(address)
        }
    }

    #[inline(never)]
    fn run_len(&self, address: usize) -> Result<usize, MisuseKind> {
        self.with_holding(self.to_physical(address), None, Client::Heap, |_, _, _, it| {
            it.frames as usize
        })
    }

    /// # Safety
    ///
    /// If a plain run starts there, it is the caller's, and nothing uses it any more.
    #[inline(never)]
    pub(crate) unsafe fn give_plain(
        &self,
        address: usize,
        frames: usize,
    ) -> Result<(), MisuseKind> {
        let start = self.to_physical(address);
        if frames == 1 && self.stash(start, Client::Heap) {
            Ok(())
        } else {
            self.release(start, frames as u64, Client::Heap)
        }
    }

    /// Shrinks a plain run, or grows it if the frames after it are free. `new` is at least 1.
    ///
    /// # Safety
    ///
    /// The caller has a plain run of `old` frames there, and uses none past the first `new`.
    pub(crate) unsafe fn resize_plain(&self, address: usize, old: usize, new: usize) -> bool {
        let (start, resized) = (self.frame_at(address), Holding::sole(State::HEAP_RUN, new as u64));
        let (old_end, new_end) = (start + old as u64, start + (new as u64).min(Frame::END.0));
        if new <= old {
            self.shorten(start, resized);
            self.give_exact(Extent::new(new_end, old_end));
            return true;
        }
        let more = Extent::new(old_end, new_end);
        let Some(stretch) = self.stretch_at(old_end - 1) else { return false };
        if new_end > stretch.extent.end.min(self.ceiling()) {
            return false;
        }
        let take = || self.take_exact(more, Lifetime::Unmovable, false);
        let taken = take().or_else(|busy| {
            // The neighbour may be free, but in this CPU's cache.
            let unheld = stretch.peek(busy) == State::NONE && stretch.tag(busy).is_none();
            let slot = self.cache_of(P::Cpus::id()).filter(|_| unheld).ok_or(busy)?;
            self.drain_cache(slot);
            take()
        });
        if taken.is_ok() {
            self.record(start, resized);
            self.note_taken(more.len());
        }
        taken.is_ok()
    }
}
