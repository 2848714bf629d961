//! Allocating, resizing and freeing blocks, whichever interface asked and whichever heap holds them.

use core::alloc::Layout;
use core::ptr::NonNull;

use super::Memory;
use crate::heap::{Resized, usable_size_for};
use crate::platform::Platform;
use crate::{Misuse, MisuseKind, ResizeError};

impl<P: Platform, const BOOT: usize> Memory<P, BOOT> {
    /// The fewest usable bytes that a successful request for `layout` gets. Asking for that many
    /// instead costs nothing more. For a block that has been resized, ask [`Memory::usable_size`].
    ///
    /// Takes constant time. An interrupt handler may call it.
    #[must_use]
    pub fn usable_size_for(&self, layout: Layout) -> usize {
        usable_size_for::<P>(layout)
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
        // SAFETY: the caller's promise.
        unsafe { self.measure(address, None) }.map_err(|kind| kind.at(address as u64))
    }

    /// Resizes a block without moving it, and returns it with its new usable length.
    ///
    /// A block of up to 1 KiB can change only within its size class, and one from the boot heap not at
    /// all. Any other can always shrink, and can grow if the memory after it is free. Takes bounded
    /// time, or for a run of frames time in its length, and at worst that of draining this CPU's
    /// cache of frames. An interrupt handler may call it.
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
        // SAFETY: the caller's promise.
        let resized = unsafe { self.resize(address, Some(layout), new) }?;
        resized.new.and_then(|size| self.block_at(address, size)).ok_or(ResizeError::NoRoom)
    }

    /// The whole of the fast path. `None` means: call [`Memory::take_uncached`].
    #[inline(always)]
    pub(super) fn take_cached(&self, layout: Layout) -> Option<NonNull<u8>> {
        // Stress modes must see every request, and see it once.
        if cfg!(feature = "stress") {
            return None;
        }
        self.heap()?.alloc_cached(&self.frames, layout)
    }

    /// `layout` is not empty.
    #[inline(always)]
    pub(super) fn take_uncached(&self, layout: Layout, zeroed: bool) -> Option<NonNull<[u8]>> {
        let Some(heap) = self.heap() else { return self.boot.alloc(layout, zeroed) };
        #[cfg(feature = "stress")]
        if self.frames.stress_refuses() {
            return heap.fail(layout);
        } else if let Some(block) = heap.alloc_cached(&self.frames, layout) {
            return Some(self.cached_block(block, layout, zeroed));
        }
        heap.alloc(&self.frames, layout, zeroed)
    }

    #[inline(always)]
    fn cached_block(&self, block: NonNull<u8>, layout: Layout, zeroed: bool) -> NonNull<[u8]> {
        let size = usable_size_for::<P>(layout);
        if zeroed {
            // SAFETY: the block is fresh, and as long as its class.
            unsafe { block.write_bytes(0, size) };
        }
        NonNull::slice_from_raw_parts(block, size)
    }

    /// `layout` is not empty. A zeroed block is zero for its whole usable length.
    #[inline]
    pub(super) fn take(&self, layout: Layout, zeroed: bool) -> Option<NonNull<[u8]>> {
        match self.take_cached(layout) {
            Some(block) => Some(self.cached_block(block, layout, zeroed)),
            None => self.take_outlined(layout, zeroed),
        }
    }

    /// As [`Memory::take`], for safe code, which can leak the block and then move the `Memory`.
    #[inline]
    pub(super) fn take_safely(&self, layout: Layout, zeroed: bool) -> Option<NonNull<[u8]>> {
        if self.heap().is_none() {
            self.boot.expect_moves();
        }
        self.take(layout, zeroed)
    }

    #[inline(never)]
    fn take_outlined(&self, layout: Layout, zeroed: bool) -> Option<NonNull<[u8]>> {
        self.take_uncached(layout, zeroed)
    }

    /// # Safety
    /// The user has finished with the block.
    #[inline(always)]
    pub(super) unsafe fn give(&self, address: usize, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe {
            if !self.give_cached(address, layout) {
                self.give_any(address, Some(layout));
            }
        }
    }

    /// The whole of the fast path. `false` means: call [`Memory::give_any`].
    ///
    /// # Safety
    /// The user has finished with the block.
    #[inline(always)]
    pub(super) unsafe fn give_cached(&self, address: usize, layout: Layout) -> bool {
        let Some(heap) = self.heap() else { return false };
        // SAFETY: the caller's promise.
        unsafe { heap.free_slot(address, layout) }
    }

    /// Without a layout, the size goes unchecked.
    ///
    /// # Safety
    /// The user has finished with the block.
    #[inline]
    pub(super) unsafe fn give_any(&self, address: usize, layout: Option<Layout>) {
        // SAFETY: the caller's promise.
        let freed = unsafe {
            match self.heap() {
                _ if self.boot.holds(address) => self.boot.free(address, layout),
                Some(heap) => heap.free(&self.frames, address, layout),
                None => Err(MisuseKind::Foreign),
            }
        };
        if let Err(kind) = freed {
            self.refuse(kind, address);
        }
    }

    /// # Safety
    /// The block is the caller's.
    unsafe fn measure(&self, address: usize, layout: Option<Layout>) -> Result<usize, MisuseKind> {
        match self.heap() {
            _ if self.boot.holds(address) => self.boot.usable_size(address, layout),
            // SAFETY: the caller's promise.
            Some(heap) => unsafe { heap.usable_size(&self.frames, address, layout) },
            None => Err(MisuseKind::Foreign),
        }
    }

    /// In place only.
    ///
    /// # Safety
    /// The block is the caller's, who has finished with any bytes past the new size.
    #[inline(always)]
    unsafe fn resize(
        &self,
        address: usize,
        old: Option<Layout>,
        new: Layout,
    ) -> Result<Resized, Misuse> {
        let resized = match self.heap() {
            _ if address & (new.align() - 1) != 0 => {
                // SAFETY: the caller's promise.
                unsafe { self.measure(address, old) }.map(|old| Resized { old, new: None })
            }
            _ if self.boot.holds(address) => self.boot.resize(address, old, new),
            // SAFETY: the caller's promise.
            Some(heap) => unsafe { heap.resize(&self.frames, address, old, new) },
            None => Err(MisuseKind::Foreign),
        };
        resized.map_err(|kind| self.refuse(kind, address))
    }

    /// In place if it can, else by moving. On failure the block is unchanged. `new` is not empty.
    ///
    /// # Safety
    /// The block is the caller's, who uses it only through the result if this succeeds.
    #[inline]
    pub(super) unsafe fn retake(
        &self,
        block: *mut u8,
        old: Option<Layout>,
        new: Layout,
    ) -> Option<NonNull<[u8]>> {
        let address = block.addr();
        // SAFETY: the caller's promise.
        let resized = unsafe { self.resize(address, old, new) }.ok()?;
        if let Some(size) = resized.new {
            return self.block_at(address, size);
        }
        let moved = self.take(new, false)?;
        let kept = old.map_or(resized.old, |old| old.size()).min(new.size());
        // SAFETY: two live blocks do not overlap, and each is at least that long.
        unsafe {
            block.copy_to_nonoverlapping(moved.cast().as_ptr(), kept);
            match old {
                Some(old) => self.give(address, old),
                None => self.give_any(address, None),
            }
        }
        Some(moved)
    }

    /// The caller's own pointer may not reach the bytes that a block has gained.
    #[inline]
    fn block_at(&self, address: usize, size: usize) -> Option<NonNull<[u8]>> {
        let in_boot = self.boot.holds(address);
        let start = if in_boot { self.boot.pointer(address) } else { self.frames.pointer(address) };
        Some(NonNull::slice_from_raw_parts(NonNull::new(start)?, size))
    }

    #[cold]
    fn refuse(&self, kind: MisuseKind, address: usize) -> Misuse {
        let misuse = kind.at(address as u64);
        self.frames.report(misuse);
        misuse
    }
}
