//! Sends each request, free and resize to its tier, and tries the others when memory is short.

use core::alloc::Layout;
use core::ptr::NonNull;

use super::route::{Route, chunk_size, frames_for, usable_size_for};
use super::spans::Spans;
use super::{Heap, Resized};
use crate::MisuseKind;
use crate::frames::{Effort, Frames};
use crate::hint::prefetch;
use crate::platform::Platform;
use crate::slab::{Class, Label, Slot, Use};

/// Where an address lies.
enum Place {
    /// At the start of a held slot.
    Slot(Slot, Class, Label),
    Span(Label),
    Elsewhere,
}

/// A free chunk keeps its links in its first line. Fetching those of this block and the next one
/// overlaps their misses with the checks.
#[inline(always)]
fn prefetch_edges(address: usize, size: usize) {
    prefetch(address);
    prefetch(address.wrapping_add(Spans::usable_size_for(size)));
}

impl<P: Platform> Heap<P> {
    /// The whole of the fast path. `None` means: call [`Heap::alloc`].
    #[inline(always)]
    pub(crate) fn alloc_cached(&self, frames: &Frames<P>, layout: Layout) -> Option<NonNull<u8>> {
        self.small.alloc_cached(frames, Class::of(layout)?)
    }

    /// `layout` is not empty. A zeroed block is zero for its whole usable length.
    #[inline]
    pub(crate) fn alloc(
        &self,
        frames: &Frames<P>,
        layout: Layout,
        zeroed: bool,
    ) -> Option<NonNull<[u8]>> {
        let block = match Route::of::<P>(layout) {
            Route::Run => match self.large.alloc(frames, layout, zeroed, Effort::Quick) {
                None => None,
                block => return block,
            },
            Route::Slot(class) => self.alloc_slot(frames, class, Effort::Quick),
            Route::Chunk => self.medium.alloc(frames, layout),
        };
        let block = block.or_else(|| self.alloc_scarce(frames, layout))?;
        if zeroed {
            // SAFETY: the block is fresh, and that long.
            unsafe { block.cast::<u8>().write_bytes(0, block.len()) };
        }
        Some(block)
    }

    fn alloc_slot(
        &self,
        frames: &Frames<P>,
        class: Class,
        effort: Effort,
    ) -> Option<NonNull<[u8]>> {
        let block = self.small.alloc(frames, class, effort)?;
        Some(NonNull::slice_from_raw_parts(block, class.size()))
    }

    /// For a request that the pool has no frames at hand for. The heap looks through
    /// its own memory before it lets the frames reclaim, and again afterwards, since reclaimers may
    /// free objects without freeing a whole frame.
    #[cold]
    #[inline(never)]
    fn alloc_scarce(&self, frames: &Frames<P>, layout: Layout) -> Option<NonNull<[u8]>> {
        let in_a_span = || {
            // A block must be as long in a span as it would be in its own tier.
            let size = chunk_size(layout);
            let suits = Spans::usable_size_for(size) >= usable_size_for::<P>(layout);
            let layout = Layout::from_size_align(size, layout.align()).ok().filter(|_| suits)?;
            self.medium.alloc_without_growing(frames, layout)
        };
        let own_tier = |effort| match Class::of(layout) {
            Some(class) => self.alloc_slot(frames, class, effort),
            None => self.large.alloc(frames, layout, false, effort),
        };
        in_a_span()
            .or_else(|| {
                // Draining cannot help a request for more than there is.
                (frames_for::<P>(layout.size()) as u64 <= frames.total()).then_some(())?;
                frames.drain();
                match Route::of::<P>(layout) {
                    Route::Chunk => self.medium.alloc(frames, layout),
                    _ => own_tier(Effort::Quick),
                }
            })
            .or_else(|| own_tier(Effort::Full))
            .or_else(in_a_span)
            .or_else(|| self.fail(layout))
    }

    /// Counts a failed request.
    #[cold]
    pub(crate) fn fail(&self, layout: Layout) -> Option<NonNull<[u8]>> {
        if let Some(class) = Class::of(layout) {
            self.small.note_failure(class);
        }
        self.failures.with::<P, _>(|failures| *failures += 1);
        None
    }

    /// The whole of the fast path. `false` means that nothing happened: call [`Heap::free`].
    ///
    /// # Safety
    /// The user has finished with the block.
    #[inline(always)]
    pub(crate) unsafe fn free_slot(&self, address: usize, layout: Layout) -> bool {
        // SAFETY: the caller's promise.
        unsafe { self.small.try_free(address, layout) }
    }

    /// # Safety
    /// No other CPU releases a slab or span at `address` meanwhile. None can if the block is live.
    #[inline(always)]
    unsafe fn place(
        frames: &Frames<P>,
        address: usize,
        layout: Option<Layout>,
    ) -> Result<Place, MisuseKind> {
        let Some(label) = Label::at(frames, address) else { return Ok(Place::Elsewhere) };
        match label.purpose() {
            Use::Span => Ok(Place::Span(label)),
            Use::Class(class) => {
                // SAFETY: the label is a slab's, and the caller promises the rest.
                let slot = unsafe { Slot::find(frames, label, address) }?;
                if layout.is_some_and(|layout| Class::of(layout) != Some(class)) {
                    return Err(MisuseKind::WrongSize);
                }
                Ok(Place::Slot(slot, class, label))
            }
            _ => Err(MisuseKind::Foreign),
        }
    }

    /// Without a layout, the size goes unchecked.
    ///
    /// # Safety
    /// The user has finished with the block.
    #[inline]
    pub(crate) unsafe fn free(
        &self,
        frames: &Frames<P>,
        address: usize,
        layout: Option<Layout>,
    ) -> Result<(), MisuseKind> {
        // SAFETY: the caller's promise, and each tier gets what `place` found for it.
        unsafe {
            let size = layout.map_or(0, |layout| layout.size());
            if size == P::FRAME_SIZE && self.large.free_cached(frames, address) {
                return Ok(());
            }
            prefetch_edges(address, size);
            match Self::place(frames, address, layout)? {
                Place::Slot(slot, class, label) => {
                    self.small.free(frames, slot, class, label.shelf());
                    Ok(())
                }
                Place::Span(label) => {
                    self.medium.free(frames, label, address, layout.map(chunk_size))
                }
                Place::Elsewhere => self.large.free(frames, address, layout.map(|l| l.size())),
            }
        }
    }

    /// # Safety
    /// The block is the caller's.
    pub(crate) unsafe fn usable_size(
        &self,
        frames: &Frames<P>,
        address: usize,
        layout: Option<Layout>,
    ) -> Result<usize, MisuseKind> {
        // SAFETY: the caller's promise, and each tier gets what `place` found for it.
        unsafe {
            match Self::place(frames, address, layout)? {
                Place::Slot(_, class, _) => Ok(class.size()),
                Place::Span(label) => {
                    self.medium.usable_size(frames, label, address, layout.map(chunk_size))
                }
                Place::Elsewhere => {
                    Ok(self.large.frames(frames, address, layout.map(|l| l.size()))?
                        * P::FRAME_SIZE)
                }
            }
        }
    }

    /// In place only. `address` already has the alignment of `new`.
    ///
    /// # Safety
    /// The block is the caller's, who has finished with any bytes past the new size.
    #[inline]
    pub(crate) unsafe fn resize(
        &self,
        frames: &Frames<P>,
        address: usize,
        old: Option<Layout>,
        new: Layout,
    ) -> Result<Resized, MisuseKind> {
        // SAFETY: the caller's promise, and each tier gets what `place` found for it.
        unsafe {
            prefetch_edges(address, old.map_or(0, |layout| layout.size()));
            match Self::place(frames, address, old)? {
                Place::Slot(_, class, _) => {
                    let stays = Class::of(new) == Some(class);
                    Ok(Resized { old: class.size(), new: stays.then_some(class.size()) })
                }
                Place::Span(label) => {
                    self.medium.resize(frames, label, address, old.map(chunk_size), chunk_size(new))
                }
                Place::Elsewhere => {
                    self.large.resize(frames, address, old.map(|l| l.size()), new.size())
                }
            }
        }
    }
}
