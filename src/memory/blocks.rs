//! Allocating, resizing and freeing blocks, whichever interface asked and whichever heap holds them.

use core::alloc::Layout;
use core::ptr::NonNull;

use super::Memory;
use super::fallback::{Look, Scattered, in_pages, should_leave};
use crate::heap::{BootHeap, KernelHeap, LiveBlock, usable_size_for, zero_if};
use crate::platform::Platform;
use crate::slab::Slab;
use crate::{Misuse, MisuseKind, ResizeError};

/// A live block: in the boot heap or mapped by the fallback, with its usable size, or in the heap.
enum Found<'a, P: Platform> {
    Boot(usize),
    Mapped(&'static dyn Scattered, usize),
    Heap(KernelHeap<'a, P>, LiveBlock),
}

impl<P: Platform> Found<'_, P> {
    #[inline]
    fn usable_size(&self) -> usize {
        match self {
            Self::Boot(size) | Self::Mapped(_, size) => *size,
            Self::Heap(_, block) => block.usable_size::<P>(),
        }
    }
}

impl<P: Platform, const BOOT: usize> Memory<P, BOOT> {
    /// The fewest usable bytes that a successful request for `layout` gets. Asking for that many
    /// instead costs nothing more. For a block that has been resized, ask [`Memory::usable_size`].
    ///
    /// Takes constant time. An interrupt handler may call it.
    #[must_use]
    pub fn usable_size_for(&self, layout: Layout) -> usize {
        if cfg!(feature = "debug") { layout.size() } else { usable_size_for::<P>(layout) }
    }

    /// How many bytes of a live block may be used. A free or a resize accepts any size from the one
    /// requested up to this.
    ///
    /// Takes bounded time. An interrupt handler may call it.
    ///
    /// # Errors
    ///
    /// If no live block starts there. This is not counted as a misuse.
    ///
    /// # Safety
    ///
    /// The block is from this allocator, and is not freed or resized meanwhile.
    pub unsafe fn usable_size(&self, block: NonNull<u8>) -> Result<usize, Misuse> {
        let address = block.addr().get();
        #[cfg(feature = "debug")]
        if let Some(layer) = self.checked_at(address) {
            // SAFETY: the block is the caller's.
            return unsafe { layer.size_of(address) };
        }
        // SAFETY: the block stays live during the call, and so do its records.
        unsafe { self.find(address, None) }
            .map(|it| it.usable_size())
            .map_err(|kind| kind.at(address as u64))
    }

    /// Resizes a block without moving it, and returns it with its new usable length.
    ///
    /// A block of up to 1 KiB can change only within its size class, and one from the boot heap not at
    /// all. Any other can always shrink, and can grow if the memory after it is free. Takes bounded
    /// time, or for a run of frames time in its length, and at worst that of emptying the CPUs' bins
    /// of medium blocks. An interrupt handler may call it.
    ///
    /// # Errors
    ///
    /// [`ResizeError::NoRoom`] if the block would have to move, or `new_size` is 0 or too large for a
    /// `Layout`. [`ResizeError::Misuse`] if this is not a live block of that layout; that is also
    /// counted and passed to the hook. Either way the block is unchanged.
    ///
    /// # Safety
    ///
    /// As for [`GlobalAlloc::realloc`](core::alloc::GlobalAlloc::realloc).
    pub unsafe fn resize_in_place(
        &self,
        block: NonNull<u8>,
        layout: Layout,
        new_size: usize,
    ) -> Result<NonNull<[u8]>, ResizeError> {
        let address = block.addr().get();
        let new = Layout::from_size_align(new_size, layout.align()).ok();
        let new = new.filter(|new| new.size() != 0).ok_or(ResizeError::NoRoom)?;
        #[cfg(feature = "debug")]
        if let Some(layer) = self.checked_at(address) {
            // SAFETY: the block is the caller's.
            return unsafe { layer.resize_in_place(address, layout.size(), new_size) };
        }
        // SAFETY: the block is the caller's, so nothing else frees or resizes it.
        let size = unsafe {
            match self.find(address, Some(layout)).map_err(|kind| self.refuse(kind, address))? {
                Found::Boot(size) => BootHeap::<P, BOOT>::takes(size, new).then_some(size),
                Found::Mapped(space, _) => {
                    let resized =
                        in_pages::<P>(new).and_then(|new| space.resize(address, new, false));
                    return resized.ok_or(ResizeError::NoRoom);
                }
                Found::Heap(_, block) if block.is_bound_to_its_class::<P>(new) => None,
                Found::Heap(heap, block) => heap.resize(block, new, true),
            }
        };
        size.and_then(|size| self.block_at(address, size)).ok_or(ResizeError::NoRoom)
    }

    /// The fast paths. `None` means: call [`Memory::alloc_uncached`].
    #[inline(always)]
    fn alloc_cached(&self, layout: Layout) -> Option<NonNull<[u8]>> {
        let (heap, is_small) = (self.heap()?, KernelHeap::<P>::is_small(layout));
        if is_small { heap.alloc_small(layout, true) } else { heap.alloc_binned(layout) }
    }

    /// One request, for which the heap tries what is at hand and then its slow path. `layout` is not empty.
    /// A zeroed block is zero for its whole usable length. `outgrown` is the size of a block to be replaced.
    #[inline(never)]
    pub(super) fn alloc_uncached(
        &self,
        layout: Layout,
        zeroed: bool,
        outgrown: Option<usize>,
    ) -> Option<NonNull<[u8]>> {
        let Some(heap) = self.heap() else { return self.boot.alloc(layout, zeroed) };
        let mut block = None;
        if !self.frames.pages().stress_refuses() {
            let at_hand = || match outgrown {
                Some(old) if !zeroed => heap.alloc_growing(old, layout),
                _ => heap.alloc_at_hand(layout, zeroed),
            };
            block = match self.fallback.serving::<P>(layout) {
                Some((space, pages)) => space.alloc(pages, zeroed, &|look| {
                    at_hand()
                        .or_else(|| heap.alloc_nearby(layout, zeroed, look == Look::Everywhere))
                }),
                None => at_hand().or_else(|| heap.alloc_slow(layout, zeroed)),
            };
        }
        if block.is_none() {
            heap.count_failure(layout);
        }
        block
    }

    /// Any request that is not empty.
    #[inline(always)]
    pub(super) fn alloc_any(&self, layout: Layout, zeroed: bool) -> Option<NonNull<[u8]>> {
        #[cfg(feature = "debug")]
        if let Some(layer) = self.checked() {
            return layer.alloc_block(layout, zeroed, false);
        }
        // A heap that has just been started must not hand out a block without red zones.
        if cfg!(feature = "debug") {
            return self.boot.alloc(layout, zeroed);
        }
        self.alloc_unchecked(layout, zeroed)
    }

    /// As [`Memory::alloc_uncached`], with the fast path first.
    #[inline(always)]
    pub(super) fn alloc_unchecked(&self, layout: Layout, zeroed: bool) -> Option<NonNull<[u8]>> {
        match self.alloc_cached(layout) {
            // SAFETY: the block is new.
            Some(block) => Some(unsafe { zero_if(zeroed, block) }),
            None => self.alloc_uncached(layout, zeroed, None),
        }
    }

    /// As [`Memory::alloc_any`], for safe code, which can leak the block and then move the `Memory`.
    #[inline(never)]
    pub(super) fn alloc_for_safe_code(
        &self,
        layout: Layout,
        zeroed: bool,
    ) -> Option<NonNull<[u8]>> {
        if self.heap().is_none() {
            self.boot.expect_moves();
        }
        self.alloc_any(layout, zeroed)
    }

    /// For a caller that has somewhere else to go: nothing is drained or searched, no reclaimer or hook
    /// runs, and no failure is counted. `layout` is not empty.
    pub(crate) fn alloc_at_hand(&self, layout: Layout, zeroed: bool) -> Option<NonNull<[u8]>> {
        match self.heap() {
            Some(heap) => heap.alloc_at_hand(layout, zeroed),
            None => self.boot.alloc(layout, zeroed),
        }
    }

    /// Frees any block but null, through the fast path for larger blocks or else the slow one. Without a layout,
    /// the size goes unchecked. The caller reports a misuse.
    ///
    /// # Safety
    /// The user has finished with the block.
    #[inline(always)]
    pub(super) unsafe fn free_any(
        &self,
        address: usize,
        layout: Option<Layout>,
    ) -> Result<(), MisuseKind> {
        // SAFETY: each path frees only a live block of that layout, which is the caller's to give up.
        unsafe {
            match self.heap() {
                Some(heap) if heap.free_binned(address, layout) => Ok(()),
                _ => self.free_uncached(address, layout),
            }
        }
    }

    /// # Safety
    /// As for `free_any`.
    #[inline(never)]
    pub(super) unsafe fn free_uncached(
        &self,
        address: usize,
        layout: Option<Layout>,
    ) -> Result<(), MisuseKind> {
        // SAFETY: each heap frees only a live block of that layout, which is the caller's to give up.
        unsafe {
            match self.heap() {
                _ if self.boot.holds(address) => self.boot.free(address, layout),
                Some(heap) => heap.free(address, layout).or_else(|kind| {
                    let found = self.fallback.find::<P>(address, layout).ok_or(kind)?;
                    found.map(|(space, _)| space.free(address))
                }),
                None => Err(MisuseKind::Foreign),
            }
        }
    }

    /// # Safety
    /// If a block is live at `address`, it is the caller's.
    #[inline(always)]
    unsafe fn find(
        &self,
        address: usize,
        layout: Option<Layout>,
    ) -> Result<Found<'_, P>, MisuseKind> {
        match self.heap() {
            _ if self.boot.holds(address) => {
                self.boot.usable_size(address, layout).map(Found::Boot)
            }
            // SAFETY: a live block there is the caller's, which keeps its slab.
            Some(heap) => match unsafe { heap.find(address, layout) } {
                Ok(block) => Ok(Found::Heap(heap, block)),
                Err(kind) => {
                    let (space, size) = self.fallback.find::<P>(address, layout).ok_or(kind)??;
                    Ok(Found::Mapped(space, size))
                }
            },
            None => Err(MisuseKind::Foreign),
        }
    }

    /// What follows `KernelHeap::resize_slot` if that has failed, and has given `slab`.
    ///
    /// # Safety
    /// As for that call, which had the same arguments.
    #[inline(always)]
    pub(super) unsafe fn move_or_realloc(
        &self,
        block: *mut u8,
        slab: Option<Slab>,
        old: Option<Layout>,
        new: Layout,
    ) -> Option<NonNull<[u8]>> {
        // SAFETY: the block is the caller's, and the first way changes nothing unless it succeeds.
        unsafe {
            if let (Some(heap), Some(slab)) = (self.heap(), slab)
                && let Some(moved) = heap.move_slot(slab, block.addr(), old, new)
            {
                return Some(moved);
            }
            self.realloc_any(block, old, new)
        }
    }

    /// Resizes a block in place, or moves it. On failure the block is unchanged. A block that shrinks
    /// moves if that frees memory and a smaller place is at hand, and otherwise stays, so that it fails
    /// only if `new` asks for a stricter alignment. `new` is not empty.
    ///
    /// # Safety
    /// The block is the caller's, who uses it only through the result if this succeeds.
    #[inline(never)]
    pub(super) unsafe fn realloc_any(
        &self,
        block: *mut u8,
        old: Option<Layout>,
        new: Layout,
    ) -> Option<NonNull<[u8]>> {
        let address = block.addr();
        #[cfg(feature = "debug")]
        if let Some(layer) = self.checked_at(address) {
            // SAFETY: the block is the caller's, who uses only the result if there is one.
            return unsafe { layer.realloc_block(address, old, new) };
        }
        // A block that leaves the boot heap must get its red zones.
        const IS_CHECKED: bool = cfg!(feature = "debug");
        // SAFETY: the block is the caller's, so nothing else frees it. Two live blocks do not overlap, and each has the bytes copied.
        unsafe {
            let found =
                self.find(address, old).map_err(|kind| self.report_misuse(kind, address)).ok()?;
            let (usable, is_aligned) = (found.usable_size(), address & (new.align() - 1) == 0);
            let used = old.map_or(usable, |old| old.size());
            let shrinks = is_aligned && new.size() <= usable;
            let should_move = match found {
                Found::Boot(size) => !BootHeap::<P, BOOT>::takes(size, new),
                Found::Mapped(_, size) => should_leave::<P>(size, new),
                Found::Heap(_, block) => block.should_move::<P>(new),
            };
            let mut moved = if shrinks && should_move && !IS_CHECKED {
                self.alloc_cached(new).or_else(|| self.alloc_at_hand(new, false))
            } else {
                None
            };
            if moved.is_none() {
                let size = match found {
                    _ if !is_aligned => None,
                    Found::Boot(_) => self.boot.shrink(address, Some(new)),
                    Found::Mapped(space, _) => {
                        match space.resize(address, in_pages::<P>(new)?, true) {
                            None => None,
                            resized => return resized,
                        }
                    }
                    Found::Heap(heap, block) => heap.resize(block, new, false),
                };
                if let Some(size) = size {
                    return self.block_at(address, size);
                }
                moved = if IS_CHECKED {
                    self.alloc_any(new, false)
                } else {
                    self.alloc_uncached(new, false, Some(used))
                };
            }
            let moved = moved?;
            block.copy_to_nonoverlapping(moved.cast().as_ptr(), used.min(new.size()));
            if !KernelHeap::free_small(self.frames.pages(), address, None) {
                _ = self.free_any(address, None);
            }
            Some(moved)
        }
    }

    /// The caller's own pointer may not reach the bytes that a block has gained.
    #[inline]
    fn block_at(&self, address: usize, size: usize) -> Option<NonNull<[u8]>> {
        let in_boot = self.boot.holds(address);
        let start =
            if in_boot { self.boot.pointer(address) } else { self.frames.pages().pointer(address) };
        Some(NonNull::slice_from_raw_parts(NonNull::new(start)?, size))
    }

    /// Counts a misuse that the caller returns, and tells the hook.
    #[cold]
    pub(super) fn refuse(&self, kind: MisuseKind, address: usize) -> Misuse {
        let misuse = kind.at(address as u64);
        self.frames.pages().note(misuse);
        misuse
    }

    /// For a call that cannot return the misuse. With no hook, it stops the program.
    #[cold]
    pub(super) fn report_misuse(&self, kind: MisuseKind, address: usize) {
        self.frames.pages().report(kind.at(address as u64));
    }
}
