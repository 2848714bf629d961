//! `GlobalAlloc`, which is where `Box::new` arrives.

use core::alloc::{GlobalAlloc, Layout};
use core::ptr::{self, NonNull};

use super::Memory;
use crate::base::unwind::without_unwinding;
use crate::platform::Platform;
use crate::slab::Class;

#[inline(always)]
pub(super) fn or_null(block: Option<NonNull<[u8]>>) -> *mut u8 {
    block.map_or(ptr::null_mut(), |block| block.cast().as_ptr())
}

/// A call goes through up to three functions: for a cached slot, for a cached chunk, and for all else.
/// The later ones cannot unwind, so each ends in a jump to the next and needs no stack frame.
///
/// The contract of each is that of the `GlobalAlloc` method, with `size` and `align` for the layout.
impl<P: Platform, const BOOT: usize> Memory<P, BOOT> {
    #[inline(never)]
    unsafe extern "C" fn alloc_chunk(&self, size: usize, align: usize) -> *mut u8 {
        // SAFETY: the caller's promise.
        unsafe {
            let layout = Layout::from_size_align_unchecked(size, align);
            match self.unstressed_heap().and_then(|heap| heap.alloc_cached_chunk(layout)) {
                Some(block) => block.cast().as_ptr(),
                None => self.alloc_other(size, align),
            }
        }
    }

    #[inline(never)]
    unsafe extern "C" fn alloc_other(&self, size: usize, align: usize) -> *mut u8 {
        // SAFETY: the caller's promise.
        let layout = unsafe { Layout::from_size_align_unchecked(size, align) };
        or_null(self.alloc_uncached(layout, false, None))
    }

    #[inline(never)]
    unsafe extern "C" fn free_chunk(&self, block: *mut u8, size: usize, align: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            let layout = Layout::from_size_align_unchecked(size, align);
            if !self.heap().is_some_and(|heap| heap.free_cached_chunk(block.addr(), layout)) {
                self.free_other(block, size, align);
            }
        }
    }

    #[inline(never)]
    unsafe extern "C" fn free_other(&self, block: *mut u8, size: usize, align: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            let layout = Layout::from_size_align_unchecked(size, align);
            if !self.heap().is_some_and(|heap| heap.free_run(block.addr(), layout)) {
                _ = self.free_uncached(block.addr(), Some(layout));
            }
        }
    }

    #[inline(never)]
    unsafe fn realloc_other(&self, block: *mut u8, old: Layout, new_size: usize) -> *mut u8 {
        // SAFETY: the caller's promise, and `realloc` has checked the new layout.
        or_null(unsafe {
            self.realloc_any(
                block,
                Some(old),
                Layout::from_size_align_unchecked(new_size, old.align()),
            )
        })
    }
}

// SAFETY: blocks are as large and as aligned as asked, and never overlap while live (invariant 1). No
// path panics (invariant 4), and a panic in a hook or a reclaimer aborts.
unsafe impl<P: Platform, const BOOT: usize> GlobalAlloc for Memory<P, BOOT> {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        match without_unwinding(
            #[inline(always)]
            || self.alloc_cached(layout),
        ) {
            Some(block) => block.cast().as_ptr(),
            // SAFETY: they are those of a layout.
            None if layout.size() <= Class::LARGEST => unsafe {
                self.alloc_other(layout.size(), layout.align())
            },
            // SAFETY: as above.
            None => unsafe { self.alloc_chunk(layout.size(), layout.align()) },
        }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        without_unwinding(|| or_null(self.alloc_any(layout, true)))
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the trait's contract.
        unsafe {
            if !without_unwinding(
                #[inline(always)]
                move || self.free_cached(block.addr(), layout),
            ) {
                self.free_chunk(block, layout.size(), layout.align());
            }
        }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        let Ok(new) = Layout::from_size_align(new_size, layout.align()) else {
            return ptr::null_mut();
        };
        // SAFETY: the trait's contract.
        without_unwinding(|| unsafe {
            match self
                .unstressed_heap()
                .and_then(|heap| heap.realloc_slot(block.addr(), layout, new))
            {
                Some(block) => block.as_ptr(),
                None if new_size == 0 => ptr::null_mut(),
                None => self.realloc_other(block, layout, new_size),
            }
        })
    }
}
