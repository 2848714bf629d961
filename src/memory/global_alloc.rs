//! `GlobalAlloc`, which is where `Box::new` arrives.

use core::alloc::{GlobalAlloc, Layout};
use core::ptr::{self, NonNull};

use super::Memory;
use crate::platform::Platform;
use crate::unwind::without_unwinding;

#[inline(always)]
pub(super) fn or_null(block: Option<NonNull<[u8]>>) -> *mut u8 {
    block.map_or(ptr::null_mut(), |block| block.cast().as_ptr())
}

impl<P: Platform, const BOOT: usize> Memory<P, BOOT> {
    /// Cannot unwind, so that the fast path ends in a jump and needs no stack frame.
    ///
    /// # Safety
    /// `size` and `align` are those of a layout.
    #[inline(never)]
    unsafe extern "C" fn alloc_outlined(&self, size: usize, align: usize) -> *mut u8 {
        // SAFETY: they are those of a layout.
        let layout = unsafe { Layout::from_size_align_unchecked(size, align) };
        or_null(self.alloc_uncached(layout, false))
    }

    /// As `alloc_outlined`.
    ///
    /// # Safety
    /// As for `dealloc`.
    #[inline(never)]
    unsafe extern "C" fn free_outlined(&self, block: *mut u8, size: usize, align: usize) {
        // SAFETY: the caller's promise.
        let _ = unsafe {
            self.free_uncached(block.addr(), Some(Layout::from_size_align_unchecked(size, align)))
        };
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
            None => unsafe { self.alloc_outlined(layout.size(), layout.align()) },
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
                self.free_outlined(block, layout.size(), layout.align());
            }
        }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        let new = Layout::from_size_align(new_size, layout.align()).ok().filter(|_| new_size != 0);
        // SAFETY: the trait's contract.
        let realloc = |new| unsafe { self.realloc_any(block, Some(layout), new) };
        without_unwinding(|| or_null(new.and_then(realloc)))
    }
}
