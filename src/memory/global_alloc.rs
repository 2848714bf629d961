//! `GlobalAlloc`, which is where `Box::new` arrives.

use core::alloc::{GlobalAlloc, Layout};
use core::ptr::{self, NonNull};

use super::Memory;
use crate::platform::Platform;

#[inline(always)]
pub(super) fn or_null(block: Option<NonNull<[u8]>>) -> *mut u8 {
    block.map_or(ptr::null_mut(), |block| block.cast().as_ptr())
}

impl<P: Platform, const BOOT: usize> Memory<P, BOOT> {
    /// Has the signature of `alloc`, so that the fast path ends in a jump and needs no stack frame.
    #[inline(never)]
    fn alloc_uncached(&self, layout: Layout) -> *mut u8 {
        or_null(self.take_uncached(layout, false))
    }
}

// SAFETY: blocks are as large and as aligned as asked, never overlap while live (invariant 1), and
// no path panics (invariant 4).
unsafe impl<P: Platform, const BOOT: usize> GlobalAlloc for Memory<P, BOOT> {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        match self.take_cached(layout) {
            Some(block) => block.as_ptr(),
            None => self.alloc_uncached(layout),
        }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        or_null(self.take(layout, true))
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the trait's contract.
        unsafe { self.give(block.addr(), layout) };
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        match Layout::from_size_align(new_size, layout.align()) {
            // SAFETY: the trait's contract.
            Ok(new) if new_size != 0 => or_null(unsafe { self.retake(block, Some(layout), new) }),
            _ => ptr::null_mut(),
        }
    }
}
