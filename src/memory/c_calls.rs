//! The allocation calls of C, which free without a size.

use core::alloc::Layout;
use core::ffi::c_void;
use core::ptr;

use super::Memory;
use super::global_alloc::or_null;
use crate::heap::KernelHeap;
use crate::platform::Platform;
use crate::{Misuse, MisuseKind};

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
    #[inline]
    #[must_use]
    pub fn c_malloc(&self, size: usize) -> *mut c_void {
        let small =
            Layout::from_size_align(size, MAX_ALIGN).ok().filter(|_| !cfg!(feature = "debug"));
        match small.and_then(|layout| self.heap()?.alloc_small(layout, false)) {
            Some(block) => block.cast().as_ptr(),
            None => self.c_aligned_alloc(MAX_ALIGN, size),
        }
    }

    /// C's `calloc`. Null if memory has run out or the product overflows.
    #[must_use]
    pub fn c_calloc(&self, count: usize, size: usize) -> *mut c_void {
        let layout = count.checked_mul(size).and_then(|size| layout(size, MAX_ALIGN));
        or_null(layout.and_then(|layout| self.alloc_for_safe_code(layout, true))).cast()
    }

    /// C's `aligned_alloc`, for any size. Null if memory has run out or `align` is not a power of two.
    #[inline(never)]
    #[must_use]
    pub fn c_aligned_alloc(&self, align: usize, size: usize) -> *mut c_void {
        or_null(layout(size, align).and_then(|layout| self.alloc_for_safe_code(layout, false)))
            .cast()
    }

    /// C's `realloc`; a null `block` makes it `malloc`, and otherwise a `size` of 0 frees the block and gives
    /// null. As in C, a block that moves keeps only the ordinary alignment.
    /// Null if memory has run out or the block is [refused](Memory#misuse), which is then unchanged.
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
        // SAFETY: the block is the caller's, to give up or to use only through the result.
        unsafe {
            match size {
                0 => (self.c_free(block), ptr::null_mut()).1,
                _ if block.addr().is_multiple_of(MAX_ALIGN) => {
                    self.realloc_aligned(block.cast(), None, new).cast()
                }
                _ => or_null(self.realloc_any(block.cast(), None, new)).cast(),
            }
        }
    }

    /// C's `free`; a null `block` is ignored. A bad free is [refused and reported](Memory#misuse).
    ///
    /// # Safety
    ///
    /// `block` is null or from this allocator, and is not used again.
    #[inline]
    pub unsafe fn c_free(&self, block: *mut c_void) {
        // SAFETY: the block is null, or the caller's and not used again.
        unsafe { self.c_free_checked(block) }.unwrap_or_else(|it| self.frames.pages().report(it));
    }

    /// As [`c_free`](Self::c_free), but a bad free is returned, and does not stop the program.
    ///
    /// # Errors
    ///
    /// If no live block starts there. The misuse is also counted and passed to the hook.
    ///
    /// # Safety
    ///
    /// As for `c_free`.
    #[inline]
    pub unsafe fn c_try_free(&self, block: *mut c_void) -> Result<(), Misuse> {
        // SAFETY: the block is null, or the caller's and not used again.
        unsafe { self.c_free_checked(block) }.inspect_err(|&it| self.frames.pages().note(it))
    }

    /// # Safety
    /// As for `c_free`.
    #[inline]
    unsafe fn c_free_checked(&self, block: *mut c_void) -> Result<(), Misuse> {
        // Nothing keeps the part of the slabs' table that null would lead to.
        if block.is_null() {
            return Ok(());
        }
        #[cfg(feature = "debug")]
        if let Some(layer) = self.checked_at(block.addr()) {
            // SAFETY: the block is the caller's to give up.
            return unsafe { layer.free(block.addr(), None) };
        }
        // SAFETY: the block is the caller's to give up.
        unsafe {
            let is_freed = KernelHeap::free_small(self.frames.pages(), block.addr(), None);
            if is_freed {
                Ok(())
            } else {
                self.c_free_other(block).map_err(|kind| kind.at(block.addr() as u64))
            }
        }
    }

    /// # Safety
    /// As for `c_free`.
    #[inline(never)]
    unsafe fn c_free_other(&self, block: *mut c_void) -> Result<(), MisuseKind> {
        // SAFETY: the block is the caller's to give up.
        unsafe { self.free_any(block.addr(), None) }
    }
}
