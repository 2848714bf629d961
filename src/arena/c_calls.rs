//! The allocation calls of C on the firmware heap.

use core::alloc::{GlobalAlloc, Layout};
use core::ffi::c_void;
use core::ptr;

use super::Heap;
use super::c_exports::{MAX_ALIGN, layout};

/// Calls for C code that is linked into the firmware, on a [`Heap`] or on a wrapper around one, such as a
/// [`Recorder`](crate::observe::Recorder), which then sees them. [`export_c_calls!`](crate::export_c_calls)
/// gives them the names that such code expects.
///
/// They are plain requests, and their blocks have no headers either. Every block is aligned for any C
/// type, and a new one of size 0 has an address of its own. Time and context are as for the heap's other calls.
///
/// # Safety
///
/// Each `GlobalAlloc` call goes to [`heap`](Self::heap) unchanged.
pub unsafe trait CCalls: GlobalAlloc {
    /// The heap that serves the calls.
    fn heap(&self) -> &Heap;

    /// Lets the macro take a reference as well as a static.
    #[doc(hidden)]
    fn as_c_calls(&self) -> &Self {
        self
    }

    /// C's `malloc`. Null if memory has run out.
    #[must_use]
    #[inline]
    fn c_malloc(&self, size: usize) -> *mut c_void {
        self.c_aligned_alloc(MAX_ALIGN, size)
    }

    /// C's `calloc`. Null if memory has run out or the product overflows.
    #[must_use]
    #[inline]
    fn c_calloc(&self, count: usize, size: usize) -> *mut c_void {
        let layout = count.checked_mul(size).and_then(|size| layout(size, MAX_ALIGN));
        // SAFETY: the layout is not empty.
        layout.map_or(ptr::null_mut(), |layout| unsafe { self.alloc_zeroed(layout) }.cast())
    }

    /// C's `aligned_alloc`, for any size. Null if memory has run out or `align` is not a power of two.
    #[must_use]
    #[inline]
    fn c_aligned_alloc(&self, align: usize, size: usize) -> *mut c_void {
        // SAFETY: the layout is not empty.
        layout(size, align).map_or(ptr::null_mut(), |layout| unsafe { self.alloc(layout) }.cast())
    }

    /// C's `realloc`. A null `block` makes it `malloc`. Otherwise a `size` of 0 makes it `free`, and it gives
    /// null, as in newlib-nano and glibc. As in C, a block that moves keeps only the ordinary alignment.
    /// Null if memory has run out, and the block is then unchanged.
    ///
    /// # Safety
    ///
    /// If a live block begins at `block`, it is the caller's, who after a success uses only the result.
    #[must_use]
    #[inline]
    unsafe fn c_realloc(&self, block: *mut c_void, size: usize) -> *mut c_void {
        if block.is_null() {
            return self.c_malloc(size);
        }
        if size == 0 {
            // SAFETY: the block is the caller's, and C does not use it after this call.
            unsafe { self.c_free(block) };
            return ptr::null_mut();
        }
        // SAFETY: the block is the caller's.
        match (unsafe { live_layout(self.heap(), block) }, layout(size, MAX_ALIGN)) {
            // SAFETY: the block is live with that size, and the new one makes a layout.
            (Some(old), Some(_)) => unsafe { self.realloc(block.cast(), old, size) }.cast(),
            _ => ptr::null_mut(),
        }
    }

    /// C's `free`; a null `block` is ignored. A bad free stops the program, unless there is a
    /// [hook](Heap::on_misuse).
    ///
    /// # Safety
    ///
    /// If a live block begins at `block`, it is the caller's and is not used again.
    #[inline]
    unsafe fn c_free(&self, block: *mut c_void) {
        // SAFETY: C does not use a block after `free`, so a live one there is given up.
        unsafe { free_with_its_size(self, block) }
    }
}

/// # Safety
///
/// As for [`CCalls::c_free`].
#[inline(never)]
unsafe fn free_with_its_size(calls: &(impl CCalls + ?Sized), block: *mut c_void) {
    if !block.is_null()
        // SAFETY: the block is the caller's.
        && let Some(layout) = unsafe { live_layout(calls.heap(), block) }
    {
        // SAFETY: the block is live with that size, and the caller is giving it up.
        unsafe { calls.dealloc(block.cast(), layout) };
    }
}

/// A layout by which `heap` knows `block`. It is a misuse if there is none.
///
/// # Safety
///
/// A live block that begins there is the caller's.
#[inline]
unsafe fn live_layout(heap: &Heap, block: *mut c_void) -> Option<Layout> {
    // SAFETY: a live block there is the caller's, so nothing frees it while it is measured.
    Layout::from_size_align(unsafe { heap.size_or_report(block.addr()) }?, MAX_ALIGN).ok()
}

// SAFETY: it is its own heap.
unsafe impl CCalls for Heap {
    #[inline]
    fn heap(&self) -> &Heap {
        self
    }

    /// No wrapper needs to hear the size, so one step finds it and frees the block.
    #[inline]
    unsafe fn c_free(&self, block: *mut c_void) {
        // SAFETY: the block is the caller's to give up, and a fast path that fails has changed nothing.
        unsafe {
            if !self.free_quickly(block.addr(), None) {
                free_with_its_size(self, block);
            }
        }
    }
}

/// The calls of [`CCalls`], for a program that does not import it.
impl Heap {
    /// As [`CCalls::c_malloc`].
    #[must_use]
    #[inline]
    pub fn c_malloc(&self, size: usize) -> *mut c_void {
        CCalls::c_malloc(self, size)
    }

    /// As [`CCalls::c_calloc`].
    #[must_use]
    #[inline]
    pub fn c_calloc(&self, count: usize, size: usize) -> *mut c_void {
        CCalls::c_calloc(self, count, size)
    }

    /// As [`CCalls::c_aligned_alloc`].
    #[must_use]
    #[inline]
    pub fn c_aligned_alloc(&self, align: usize, size: usize) -> *mut c_void {
        CCalls::c_aligned_alloc(self, align, size)
    }

    /// As [`CCalls::c_realloc`].
    ///
    /// # Safety
    ///
    /// Likewise.
    #[must_use]
    #[inline]
    pub unsafe fn c_realloc(&self, block: *mut c_void, size: usize) -> *mut c_void {
        // SAFETY: a live block there is the caller's, who after a success uses only the result.
        unsafe { CCalls::c_realloc(self, block, size) }
    }

    /// As [`CCalls::c_free`].
    ///
    /// # Safety
    ///
    /// Likewise.
    #[inline]
    pub unsafe fn c_free(&self, block: *mut c_void) {
        // SAFETY: a live block there is the caller's, and is not used again.
        unsafe { CCalls::c_free(self, block) }
    }
}
