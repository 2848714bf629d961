//! The allocation calls of C, which free without a size.

use core::alloc::Layout;
use core::ffi::c_void;
use core::ptr;

use super::Memory;
use super::global_alloc::or_null;
use crate::Misuse;
use crate::platform::Platform;

/// The alignment of C's `max_align_t`.
const MAX_ALIGN: usize = if cfg!(target_arch = "arm") { 8 } else { 16 };

/// An empty request gets a block of its own, since much C code takes null for failure.
fn layout(size: usize, align: usize) -> Option<Layout> {
    Layout::from_size_align(size.max(1), align).ok()?.align_to(MAX_ALIGN).ok()
}

/// Calls for C code that is linked into the kernel. The crate exports no symbols, so wrap each call
/// under the name that the code expects:
///
/// ```
/// # use core::ffi::c_void;
/// # use framewright::{Memory, platform::Hosted};
/// # static MEMORY: Memory<Hosted> = Memory::new();
/// #[unsafe(no_mangle)]
/// extern "C" fn kmalloc(size: usize) -> *mut c_void {
///     MEMORY.c_malloc(size)
/// }
///
/// #[unsafe(no_mangle)]
/// unsafe extern "C" fn kfree(block: *mut c_void) {
///     unsafe { MEMORY.c_free(block) }
/// }
/// # unsafe { kfree(kmalloc(10)) };
/// ```
///
/// Every block is aligned for any C type, and a size of 0 counts as 1. `errno` is not set. Time and
/// context are as for any [other request](Memory#time-and-context).
impl<P: Platform, const BOOT: usize> Memory<P, BOOT> {
    /// C's `malloc`. Null if memory has run out.
    #[must_use]
    pub fn c_malloc(&self, size: usize) -> *mut c_void {
        self.c_aligned_alloc(MAX_ALIGN, size)
    }

    /// C's `calloc`. Null if memory has run out or the product overflows.
    #[must_use]
    pub fn c_calloc(&self, count: usize, size: usize) -> *mut c_void {
        let layout = count.checked_mul(size).and_then(|size| layout(size, MAX_ALIGN));
        or_null(layout.and_then(|layout| self.alloc_for_safe_code(layout, true))).cast()
    }

    /// C's `aligned_alloc`, for any size. Null if memory has run out or `align` is not a power of two.
    #[must_use]
    pub fn c_aligned_alloc(&self, align: usize, size: usize) -> *mut c_void {
        or_null(layout(size, align).and_then(|layout| self.alloc_for_safe_code(layout, false)))
            .cast()
    }

    /// C's `realloc`; a null `block` makes it `malloc`. As in C, a block that moves keeps only the
    /// ordinary alignment. Null if memory has run out or this is no live block, which is then unchanged.
    ///
    /// # Safety
    ///
    /// `block` is null or from this allocator, and after a success is used only through the result.
    #[must_use]
    pub unsafe fn c_realloc(&self, block: *mut c_void, size: usize) -> *mut c_void {
        if block.is_null() {
            return self.c_malloc(size);
        }
        let Some(new) = layout(size, MAX_ALIGN) else { return ptr::null_mut() };
        // SAFETY: the caller's promise.
        or_null(unsafe { self.realloc_any(block.cast(), None, new) }).cast()
    }

    /// C's `free`; a null `block` is ignored. A bad free is [refused and reported](Memory#misuse).
    ///
    /// # Safety
    ///
    /// `block` is null or from this allocator, and is not used again.
    pub unsafe fn c_free(&self, block: *mut c_void) {
        // SAFETY: the caller's promise.
        let _ = unsafe { self.c_try_free(block) };
    }

    /// As [`c_free`](Self::c_free), and says whether the free was accepted.
    ///
    /// # Errors
    ///
    /// If no live block starts there. The misuse is also counted and passed to the hook.
    ///
    /// # Safety
    ///
    /// As for `c_free`.
    pub unsafe fn c_try_free(&self, block: *mut c_void) -> Result<(), Misuse> {
        // SAFETY: the caller's promise.
        if block.is_null() { Ok(()) } else { unsafe { self.free_uncached(block.addr(), None) } }
    }
}
