//! `malloc` and its family.

use core::ffi::c_void;
use core::ptr;

use crate::MEMORY;
use crate::failure::count_call;
use crate::status::*;

#[inline(always)]
fn counted(allocate: impl FnOnce() -> *mut c_void) -> *mut c_void {
    count_call().map_or(ptr::null_mut(), |()| allocate())
}

/// Allocates a block that is aligned to 16 bytes, and physically contiguous until fw_vm_fall_back. A size of
/// 0 counts as 1. NULL if memory has run out. Before fw_init, blocks come from 32 KiB inside the library.
///
/// Handler: yes.
#[must_use]
#[unsafe(no_mangle)]
pub extern "C" fn fw_malloc(size: usize) -> *mut c_void {
    counted(|| MEMORY.c_malloc(size))
}

/// As fw_malloc, for a zeroed array. NULL also if the product overflows.
///
/// Handler: yes.
#[must_use]
#[unsafe(no_mangle)]
pub extern "C" fn fw_calloc(count: usize, size: usize) -> *mut c_void {
    counted(|| MEMORY.c_calloc(count, size))
}

/// As fw_malloc, with an alignment. NULL also if that is not a power of two.
///
/// Handler: yes.
#[must_use]
#[unsafe(no_mangle)]
pub extern "C" fn fw_aligned_alloc(align: usize, size: usize) -> *mut c_void {
    counted(|| MEMORY.c_aligned_alloc(align, size))
}

/// Resizes a block, or with NULL allocates one. A size of 0 frees a block, and gives NULL. A block that
/// moves is aligned only to 16 bytes. NULL if memory has run out, and the block is then unchanged. If
/// this is no live block the program stops, unless there is a `bad_free` hook.
///
/// Handler: yes.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_realloc(block: *mut c_void, size: usize) -> *mut c_void {
    if (size != 0 || block.is_null()) && count_call().is_err() {
        return ptr::null_mut();
    }
    // SAFETY: a live block is the kernel's, which uses only the result afterwards; anything else is refused.
    unsafe { MEMORY.c_realloc(block, size) }
}

/// Frees a block. As in C, NULL is no error.
///
/// Handler: yes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_free(block: *mut c_void) -> fw_status {
    // SAFETY: a live block is the kernel's, which has finished with it; anything else is refused.
    status(|| Ok(unsafe { MEMORY.c_try_free(block) }?))
}

/// Gives the number of bytes of a block that may be used: at least what was asked for.
///
/// Handler: yes.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_usable_size(block: *const c_void, size: *mut usize) -> fw_status {
    // SAFETY: the header's rule on pointers, and nothing frees the block meanwhile.
    unsafe { answer(size, || Ok(MEMORY.usable_size(non_null(block.cast_mut())?)?)) }
}
