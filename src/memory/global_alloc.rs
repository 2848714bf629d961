//! `GlobalAlloc`, which is where `Box::new` arrives.

use core::alloc::{GlobalAlloc, Layout};
use core::ptr::{self, NonNull};

use super::Memory;
use crate::base::unwind::without_unwinding;
use crate::heap::KernelHeap;
use crate::platform::Platform;
use crate::slab::Slab;

#[inline]
pub(super) fn or_null(block: Option<NonNull<[u8]>>) -> *mut u8 {
    block.map_or(ptr::null_mut(), |block| block.cast().as_ptr())
}

/// A call starts with the fast path for a small block, and otherwise goes on to one of these. They cannot
/// unwind, so the fast path ends in a jump to them and needs no stack frame.
///
/// The contract of each is that of the `GlobalAlloc` method, with `size` and `align` for the layout.
impl<P: Platform, const BOOT: usize> Memory<P, BOOT> {
    #[inline(never)]
    unsafe extern "C" fn alloc_other(&self, size: usize, align: usize) -> *mut u8 {
        // SAFETY: they are those of a layout.
        or_null(self.alloc_any(unsafe { Layout::from_size_align_unchecked(size, align) }, false))
    }

    #[inline(never)]
    unsafe extern "C" fn alloc_medium(&self, size: usize, align: usize) -> *mut u8 {
        // SAFETY: they are those of a layout.
        let layout = unsafe { Layout::from_size_align_unchecked(size, align) };
        let binned = self.heap().and_then(|heap| heap.alloc_binned(layout));
        or_null(binned.or_else(|| self.alloc_uncached(layout, false, None)))
    }

    #[inline(never)]
    unsafe extern "C" fn free_other(&self, block: *mut u8, size: usize, align: usize) {
        // SAFETY: they are those of a layout, and the block is the caller's to give up.
        let freed = unsafe {
            self.free_uncached(block.addr(), Some(Layout::from_size_align_unchecked(size, align)))
        };
        freed.unwrap_or_else(|kind| self.report_misuse(kind, block.addr()));
    }

    #[inline(never)]
    unsafe extern "C" fn free_medium(&self, block: *mut u8, size: usize, align: usize) {
        // SAFETY: they are those of a layout, and the block is the caller's to give up.
        unsafe {
            let layout = Some(Layout::from_size_align_unchecked(size, align));
            match self.heap() {
                Some(heap) if heap.free_binned(block.addr(), layout) => {}
                _ => self.free_other(block, size, align),
            }
        }
    }

    /// `old` is the block's size, if it `IS_SIZED`. `slab` is given if the block is a live slot of that size.
    #[inline(never)]
    unsafe extern "C" fn realloc_other<const IS_SIZED: bool>(
        &self,
        block: *mut u8,
        old: usize,
        align: usize,
        size: usize,
        slab: Option<Slab>,
    ) -> *mut u8 {
        // SAFETY: they are those of layouts, the block is the caller's, and `slab` is from `resize_slot`.
        unsafe {
            let layout = |size| Layout::from_size_align_unchecked(size, align);
            let (old, new) = (IS_SIZED.then(|| layout(old)), layout(size));
            or_null(self.move_or_realloc(block, slab, old, new))
        }
    }

    /// `realloc`, with or without the old size.
    ///
    /// # Safety
    /// As for `realloc_any`, and the block is aligned for `new`. With a size, that was its layout's alignment.
    #[inline]
    pub(super) unsafe fn realloc_aligned(
        &self,
        block: *mut u8,
        old: Option<Layout>,
        new: Layout,
    ) -> *mut u8 {
        let (size, align) = (new.size(), new.align());
        if cfg!(feature = "debug") {
            // SAFETY: the block is the caller's, who uses only the result if there is one.
            return without_unwinding(|| or_null(unsafe { self.realloc_any(block, old, new) }));
        }
        // SAFETY: the block is the caller's, and the fast path changes nothing unless it succeeds.
        unsafe {
            match (KernelHeap::resize_slot(self.frames.pages(), block.addr(), old, new), old) {
                (Ok(block), _) => block.cast().as_ptr(),
                (Err(slab), Some(old)) => {
                    self.realloc_other::<true>(block, old.size(), align, size, slab)
                }
                (Err(slab), None) => self.realloc_other::<false>(block, 0, align, size, slab),
            }
        }
    }
}

// SAFETY: blocks are as large and as aligned as asked, and never overlap while live (invariant 1). No
// path panics (invariant 4), and a panic in a hook or a reclaimer aborts.
unsafe impl<P: Platform, const BOOT: usize> GlobalAlloc for Memory<P, BOOT> {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let (size, align) = (layout.size(), layout.align());
        if cfg!(feature = "debug") {
            // SAFETY: they are those of a layout.
            return unsafe { self.alloc_other(size, align) };
        } else if !KernelHeap::<P>::is_small(layout) {
            // SAFETY: they are those of a layout.
            return unsafe { self.alloc_medium(size, align) };
        }
        match without_unwinding(
            #[inline(always)]
            || self.heap()?.alloc_small(layout, false),
        ) {
            Some(block) => block.cast().as_ptr(),
            // SAFETY: they are those of a layout.
            None => unsafe { self.alloc_other(size, align) },
        }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        without_unwinding(|| or_null(self.alloc_any(layout, true)))
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        #[cfg(feature = "debug")]
        if let Some(layer) = self.checked_at(block.addr()) {
            // SAFETY: the trait's contract makes the block the caller's to give up.
            let free = || unsafe { layer.free(block.addr(), Some(layout.size())) };
            return without_unwinding(|| {
                free().unwrap_or_else(|it| self.frames.pages().report(it))
            });
        }
        // SAFETY: the trait's contract makes the block the caller's to give up.
        unsafe {
            if !KernelHeap::<P>::is_small(layout) {
                self.free_medium(block, layout.size(), layout.align());
            } else if !KernelHeap::free_small(self.frames.pages(), block.addr(), Some(layout)) {
                self.free_other(block, layout.size(), layout.align());
            }
        }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        // The size is not 0, and does not overflow when it is padded.
        if new_size.wrapping_sub(1) >= (1 << (usize::BITS - 1)) - layout.align() {
            return ptr::null_mut();
        }
        // SAFETY: so it makes a layout. The trait's contract makes the block the caller's.
        unsafe {
            let new = Layout::from_size_align_unchecked(new_size, layout.align());
            self.realloc_aligned(block, Some(layout), new)
        }
    }
}
