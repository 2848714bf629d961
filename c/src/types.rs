//! Write-combining, uncached and executable memory.

use core::ffi::c_void;
use core::ptr::NonNull;

use framewright::{PhysAddr, PhysRange};

use crate::MEMORY;
use crate::failure::allocate;
use crate::frames::fw_request;
use crate::status::*;
use crate::vm::{SPACE, refusal, require_mappable};

/// On x86, makes entry 1 of this CPU's page attribute table write-combining; elsewhere it does nothing. Call it
/// on each CPU as that starts, and on the first before fw_vm_init. No page may be mapped as write-through.
///
/// Handler: yes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_enable_write_combining() {
    // SAFETY: each CPU calls it as it starts, so before it uses a framebuffer, and no page is write-through.
    #[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
    unsafe {
        crate::Machine::enable_write_combining();
    }
}

/// As fw_map_device, but write-combining; with the kernel's own `map`, FW_DEVICE. If the direct map covers the
/// framebuffer, its pages there become write-combining too, and stay so. It fails as fw_uncached_alloc does.
///
/// Handler: no.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_map_framebuffer(
    address: u64,
    size: u64,
    pixels: *mut *mut c_void,
) -> fw_status {
    let map = || {
        require_mappable(address, size)?;
        // SAFETY: the caller has the framebuffer to itself.
        let mapping = unsafe { SPACE.map_framebuffer(PhysRange::at(address, size)) }?;
        Ok(mapping.into_raw().as_ptr().cast())
    };
    // SAFETY: the header's rule on pointers.
    unsafe { allocate(pixels, map) }
}

/// As fw_run_alloc, of zeroed RAM for a device that does not look in the caches. The run becomes uncached in the
/// direct map, where fw_to_virt finds it. FW_NOT_SUPPORTED on RISC-V, and if the direct map has it in a page that
/// cannot be split: a top-level entry such as i686's of 4 MiB, or on most AArch64 cores any huge page. For
/// the latter, ask for a whole one.
///
/// Handler: no.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_uncached_alloc(
    request: *const fw_request,
    address: *mut u64,
) -> fw_status {
    // SAFETY: the header's rule on pointers. Only `fw_uncached_free` takes the run back.
    unsafe {
        allocate(address, || {
            let buffer =
                SPACE.uncached(argument(request)?.whole()?.alloc_dma()?).map_err(refusal)?;
            Ok(buffer.into_run().into_raw().get())
        })
    }
}

/// Makes such a run ordinary memory again, and frees it. No other call may free it.
///
/// Handler: no.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_uncached_free(address: u64, frames: u64) -> fw_status {
    // SAFETY: the caller holds that run, and has finished with it.
    status(|| unsafe {
        let run = MEMORY.frames().run_from_raw(PhysAddr::new(address), frames)?;
        drop(SPACE.uncached_from_run(run));
        Ok(())
    })
}

/// As fw_vmalloc, for a module or a JIT. The block is writable until fw_code_seal.
///
/// Handler: yes.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_code_alloc(size: usize, block: *mut *mut c_void) -> fw_status {
    // SAFETY: the header's rule on pointers.
    unsafe { allocate(block, || Ok(SPACE.code(size as u64)?.into_raw().as_ptr().cast())) }
}

/// Makes the block's first `size` bytes, rounded up to pages, executable and read-only, and the rest writable.
/// Every CPU then fetches what was written. The sealed frames become read-only in the direct map too, where that
/// can be split.
///
/// Handler: no.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_code_seal(block: *mut c_void, size: usize) -> fw_status {
    status(|| {
        // SAFETY: the caller holds the block, and keeps it.
        let mut code = unsafe { SPACE.code_from_raw(non_null(block)?) }?;
        let outcome = code.seal(size as u64).map_err(refusal);
        let _ = code.into_raw();
        outcome
    })
}

/// Frees such a block, sealed or not. NULL is no error.
///
/// Handler: no.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_code_free(block: *mut c_void) -> fw_status {
    let Some(start) = NonNull::new(block.cast()) else { return FW_OK };
    // SAFETY: the caller has finished with it.
    status(|| Ok(unsafe { SPACE.code_from_raw(start) }.map(drop)?))
}
