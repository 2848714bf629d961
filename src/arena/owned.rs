//! The arena with a single owner: `&mut` stands in for the lock.

use core::alloc::Layout;
use core::fmt;
use core::marker::PhantomData;
use core::mem::MaybeUninit;
use core::ptr::NonNull;

use super::bank::Role;
use super::blocks::Growth;
use super::control::{Geometry, Range, round_up};
#[cfg(target_has_atomic = "32")]
use super::place::Extent;
use super::place::{GRANULE, Place};
use super::range::Keeper;
use super::{Chunk, InitError, OutOfMemory, Stats};
use crate::{Bytes, Capabilities, Corruption, Misuse, MisuseKind, ResizeError};

/// A heap on one range, with no lock.
///
/// The control block lies in the range, and blocks go exactly where a [`Heap`](super::Heap) with
/// the same range as its one bank puts them. They stay valid until they are freed, the arena is
/// reset, or the range's borrow ends.
///
/// An interrupt handler may call any method of an arena that it has to itself. "Constant time"
/// below has exceptions, which `docs/arena.md` bounds: alignments above 8, a request that is about to fail,
/// and a misuse.
///
/// ```
/// use core::{alloc::Layout, mem::MaybeUninit};
/// use framewright::{MisuseKind, arena::Arena};
///
/// let mut memory = [MaybeUninit::uninit(); 1024];
/// let mut arena = Arena::new(&mut memory)?;
/// let layout = Layout::new::<[u8; 800]>();
/// let block = arena.alloc(layout)?.cast();
/// unsafe {
///     arena.free(block, layout)?;
///     assert_eq!(arena.free(block, layout).unwrap_err().kind, MisuseKind::Double);
/// }
/// # Ok::<(), Box<dyn core::error::Error>>(())
/// ```
pub struct Arena<'a> {
    range: Range,
    hook: Option<fn(Misuse)>,
    /// Whether the range is a shared pool's, whose resizes go through its journal.
    #[cfg(target_has_atomic = "32")]
    shared: bool,
    memory: PhantomData<&'a mut [MaybeUninit<u8>]>,
}

// SAFETY: an arena is an exclusive borrow of plain bytes.
unsafe impl Send for Arena<'_> {}
// SAFETY: the methods that take `&self` only read.
unsafe impl Sync for Arena<'_> {}

impl Keeper for Arena<'_> {
    #[inline]
    fn exclusive<R>(&self, step: impl FnOnce() -> R) -> R {
        step()
    }

    /// An arena has no cache line.
    #[inline]
    fn round(&self, _: Range, size: usize) -> usize {
        round_up(size, GRANULE - 1)
    }

    unsafe fn repair(&self, range: Range, suspect: Place) -> Place {
        // SAFETY: a step has exclusive use of the range.
        unsafe { range.repair(suspect) }
    }

    #[cfg(target_has_atomic = "32")]
    #[inline]
    unsafe fn move_down(&self, range: Range, from: Extent, to: Place) {
        // SAFETY: both lie in the caller's block, and a shared range has a journal.
        unsafe {
            if self.shared {
                range.move_down_noted(from, to);
            } else {
                super::words::copy(range.pointer(from.start), range.pointer(to), from.size());
            }
        }
    }

    fn report(&self, kind: MisuseKind, address: usize) {
        let misuse = kind.at(address as u64);
        self.hook.unwrap_or_else(|| misuse.stop())(misuse);
    }
}

impl<'a> Arena<'a> {
    /// Makes an empty arena of `memory`, which may have any alignment. Clears 1/32 of it.
    ///
    /// # Errors
    ///
    /// The range is under 128 bytes or over 4 GiB.
    pub fn new(memory: &'a mut [MaybeUninit<u8>]) -> Result<Self, InitError> {
        // SAFETY: the borrow gives the arena these bytes for `'a`.
        unsafe { Self::from_raw(memory.as_mut_ptr().cast(), memory.len()) }
    }

    /// As [`new`](Self::new), on `size` bytes at `start`.
    ///
    /// # Errors
    ///
    /// The range is under 128 bytes or over 4 GiB.
    ///
    /// # Safety
    ///
    /// The bytes may be read and written, and nothing else uses them during `'a`.
    pub unsafe fn from_raw(start: *mut u8, size: usize) -> Result<Self, InitError> {
        let geometry = Geometry::plan(start.addr(), size, GRANULE)?;
        // SAFETY: the geometry was just planned for these bytes, which nothing else uses.
        let range = unsafe { Range::format(start, geometry, Role::DEFAULT) };
        Ok(Self {
            range,
            hook: None,
            #[cfg(target_has_atomic = "32")]
            shared: false,
            memory: PhantomData,
        })
    }

    /// # Safety
    ///
    /// The arena has exclusive use of the shared pool's `range` for as long as it exists.
    #[cfg(target_has_atomic = "32")]
    pub(super) const unsafe fn of_pool(range: Range) -> Self {
        Self { range, hook: None, shared: true, memory: PhantomData }
    }

    #[cfg(target_has_atomic = "32")]
    pub(super) const fn range(&self) -> Range {
        self.range
    }

    /// The place of a `block` that is about to be freed or resized.
    #[inline]
    fn find(&mut self, block: NonNull<u8>) -> Result<Place, Misuse> {
        self.range.place_of(block.addr().get()).ok_or_else(|| {
            self.range.count_misuse(self);
            self.refuse(MisuseKind::Foreign, block)
        })
    }

    /// Tells the hook, if there is one, of a misuse that the call returns.
    #[cold]
    fn refuse(&self, kind: MisuseKind, block: NonNull<u8>) -> Misuse {
        let misuse = kind.at(block.addr().get() as u64);
        self.hook.inspect(|hook| hook(misuse));
        misuse
    }

    /// # Safety
    ///
    /// As for [`resize_in_place`](Self::resize_in_place).
    #[inline]
    unsafe fn resize_block(
        &mut self,
        block: NonNull<u8>,
        size: usize,
        new_size: usize,
        growth: Growth,
    ) -> Result<NonNull<[u8]>, ResizeError> {
        let start = self.find(block)?;
        // SAFETY: `&mut self` is exclusive use, `find` gave a place in the range, and a block there is the caller's.
        let resize = || unsafe { self.range.resize_block(self, start, size, new_size, growth) };
        #[cfg(target_has_atomic = "32")]
        let _noted = self.shared.then(|| {
            let [old, kept] = [size, size.min(new_size)].map(|size| self.round(self.range, size));
            // SAFETY: likewise, and the range is a pool's.
            unsafe { self.range.begin_resize(Extent::at(start, old), kept) };
            // SAFETY: the range is a pool's, and `&mut self` lasts until this has run.
            crate::base::unwind::Finally(|| unsafe { self.range.end_change() })
        });
        let resized = resize();
        resized.map_err(|unchanged| unchanged.into_error(|kind| self.refuse(kind, block)))
    }

    /// Returns a block with its usable length, in constant time.
    ///
    /// # Errors
    ///
    /// No free block was found.
    #[inline]
    pub fn alloc(&mut self, layout: Layout) -> Result<NonNull<[u8]>, OutOfMemory> {
        // SAFETY: `&mut self` is exclusive use.
        let block = unsafe { self.range.allocate(self, layout) };
        block.ok_or(OutOfMemory::new(layout, Capabilities::empty()))
    }

    /// As [`alloc`](Self::alloc), and zeroes the block's whole usable length.
    ///
    /// # Errors
    ///
    /// No free block was found.
    pub fn alloc_zeroed(&mut self, layout: Layout) -> Result<NonNull<[u8]>, OutOfMemory> {
        let block = self.alloc(layout)?;
        // SAFETY: the block was just allocated.
        unsafe { block.cast::<u8>().write_bytes(0, block.len()) };
        Ok(block)
    }

    /// Frees a block in constant time. The size in `layout` may be anything from the one asked for
    /// to the usable one.
    ///
    /// # Errors
    ///
    /// No live block of that size begins at `block`. Nothing is freed.
    ///
    /// # Safety
    ///
    /// If a live block does begin there, it is the caller's and is not used again.
    #[inline]
    pub unsafe fn free(&mut self, block: NonNull<u8>, layout: Layout) -> Result<(), Misuse> {
        let start = self.find(block)?;
        // SAFETY: `&mut self` is exclusive use, `find` gave a place in the range, and a block there is given up.
        let freed = unsafe { self.range.free(self, start, layout.size()) };
        freed.map_err(|kind| self.refuse(kind, block))
    }

    /// Resizes a block without moving it, in constant time. Shrinking always works.
    ///
    /// # Errors
    ///
    /// Too little is free right after the block, or [`free`](Self::free) would refuse it.
    ///
    /// # Safety
    ///
    /// If a live block begins at `block`, it is the caller's, who after a success uses only the
    /// returned pointer.
    #[inline]
    pub unsafe fn resize_in_place(
        &mut self,
        block: NonNull<u8>,
        layout: Layout,
        new_size: usize,
    ) -> Result<NonNull<[u8]>, ResizeError> {
        // SAFETY: a live block there is the caller's, and it does not move.
        unsafe { self.resize_block(block, layout.size(), new_size, Growth::InPlace) }
    }

    /// Resizes a block in place if it can, else down into the free chunk before it, and else moves it
    /// elsewhere. It keeps its alignment and the contents that `layout` covers. Constant time, plus the copy.
    ///
    /// # Errors
    ///
    /// No free block was found, or [`free`](Self::free) would refuse this one.
    ///
    /// # Safety
    ///
    /// As for [`resize_in_place`](Self::resize_in_place).
    pub unsafe fn resize(
        &mut self,
        block: NonNull<u8>,
        layout: Layout,
        new_size: usize,
    ) -> Result<NonNull<[u8]>, ResizeError> {
        let growth = Growth::keeping(layout, block.addr().get());
        // SAFETY: a live block there is the caller's. `NoRoom` proves that it is live and has to grow, so the
        // new block has room for the copy.
        unsafe {
            match self.resize_block(block, layout.size(), new_size, growth) {
                Err(ResizeError::NoRoom) => {}
                outcome => return outcome,
            }
            let grown = Layout::from_size_align(new_size, layout.align()).ok();
            let moved = grown.and_then(|it| self.alloc(it).ok()).ok_or(ResizeError::NoRoom)?;
            block.copy_to_nonoverlapping(moved.cast(), layout.size());
            self.free(block, layout)?;
            Ok(moved)
        }
    }

    /// The usable length of a live block, in constant time.
    ///
    /// # Errors
    ///
    /// No live block begins at `block`. This is not counted as a misuse.
    pub fn usable_size(&self, block: NonNull<u8>) -> Result<usize, Misuse> {
        let start = self.range.place_of(block.addr().get()).ok_or(MisuseKind::Foreign);
        // SAFETY: this only reads, and `&self` keeps writers out.
        let size = start.and_then(|start| unsafe { self.range.usable_size(self, start) });
        size.map_err(|kind| kind.at(block.addr().get() as u64))
    }

    /// Sets a function that hears of each misuse that is counted. A write to free memory, which no call can
    /// return, then no longer stops the program. If the function panics, the call that found the write may
    /// have taken effect: a block may have been allocated or resized. Takes constant time.
    pub fn on_misuse(&mut self, hook: fn(Misuse)) {
        self.hook = Some(hook);
    }

    /// Frees every block and zeroes the figures, in the time that [`new`](Self::new) takes.
    pub fn reset(&mut self) {
        // SAFETY: `&mut self` is exclusive use.
        unsafe { self.range.reset() }
    }

    /// Lowers the peak to what is in use now. Takes constant time.
    pub fn reset_peak(&mut self) {
        let control = self.range.control();
        control.peak.set(control.used.get());
    }

    /// The figures, in constant time.
    #[must_use]
    pub fn stats(&self) -> Stats {
        // SAFETY: `&self` keeps writers out.
        unsafe { self.range.stats() }
    }

    /// Every chunk in address order, in the time that reading 1/32 of the range takes. What they leave out is overhead.
    pub fn chunks(&self) -> impl Iterator<Item = Chunk> {
        // SAFETY: the iterator borrows `self`, which keeps writers out.
        unsafe { self.range.scan() }.map(|(chunk, used)| Chunk {
            offset: Bytes::of(self.range.address(chunk.start) - self.range.start()),
            size: Bytes::of(chunk.size()),
            used,
        })
    }

    /// Checks the marks, the lists and the figures against each other, and with the `poison`
    /// feature all free memory too. Takes time in proportion to the range.
    ///
    /// # Errors
    ///
    /// The first contradiction found.
    pub fn validate(&self) -> Result<(), Corruption> {
        // SAFETY: `&self` keeps writers out.
        unsafe { self.range.validate() }
    }
}

impl fmt::Debug for Arena<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Arena").field(&self.stats()).finish()
    }
}
