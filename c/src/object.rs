//! Memory that processes share, and that the kernel gives them.

use core::mem::ManuallyDrop;
use core::ptr;

use framewright::paging::MemoryType;
use framewright::vm::{Fault, MemoryObject, Pager, VmError};
use framewright::{Bytes, PhysAddr, PhysRange, SharedRun};

use crate::failure::allocate;
use crate::process::{PROCESSES, rights};
use crate::status::*;
use crate::vm::{FW_DEVICE, FW_READ_WRITE, refusal};
use crate::{MEMORY, Machine};

/// A memory type for fw_object_physical: that of fw_map_framebuffer.
pub const FW_WRITE_COMBINING: u32 = 3;
/// That of fw_uncached_alloc.
pub const FW_UNCACHED: u32 = 4;

/// Memory that processes can map. It stays until it has been released and its last area has gone.
pub struct fw_object;

/// The kernel's functions for one object, such as a file. They are given this very structure, so put it in
/// the file's own. They run with no lock held, so they may sleep and allocate.
#[repr(C)]
pub struct fw_pager {
    /// Gives the frame (in the direct map, but on i686) that holds the page at `offset`, with one more reference from
    /// fw_share. A process may see all its bytes. If `writes`, one is about to write to it, and may go on doing
    /// so while fw_holders counts it. An error other than FW_NO_MEMORY becomes FW_UNAVAILABLE.
    pub page: Option<
        extern "C" fn(
            pager: *mut fw_pager,
            offset: u64,
            writes: bool,
            frame: *mut u64,
        ) -> core::ffi::c_int,
    >,
    /// The object has ended, and the structure may go. May be NULL.
    pub release: Option<extern "C" fn(pager: *mut fw_pager)>,
}

/// The key of each of its objects is the address of a `fw_pager`.
struct Callbacks;

impl Pager<Machine> for Callbacks {
    fn page(
        &self,
        key: usize,
        offset: Bytes,
        writes: bool,
    ) -> Result<SharedRun<'static, Machine>, Fault> {
        let (pager, mut frame) = (ptr::with_exposed_provenance_mut::<fw_pager>(key), 0);
        // SAFETY: the structure lasts until its release.
        let page = unsafe { (*pager).page }.ok_or(Fault::Unavailable)?;
        match page(pager, offset.get(), writes, &raw mut frame) {
            0 => {}
            status if status == FW_NO_MEMORY as _ => return Err(Fault::OutOfMemory),
            _ => return Err(Fault::Unavailable),
        }
        let (frames, frame) = (MEMORY.frames(), PhysAddr::new(frame));
        // SAFETY: the pager has given up a reference, which is kept or freed.
        unsafe {
            frames.shared_from_raw(frame, 1).map_err(|error| match error.into() {
                FW_NO_MEMORY => {
                    frames.free(frame, 1).map_or(Fault::Unavailable, |()| Fault::OutOfMemory)
                }
                _ => Fault::Unavailable,
            })
        }
    }

    fn release(&self, key: usize) {
        let pager = ptr::with_exposed_provenance_mut::<fw_pager>(key);
        // SAFETY: the structure lasts until this call.
        unsafe { (*pager).release }.inspect(|release| release(pager));
    }
}

/// # Safety
///
/// If it is an object, the caller's handle is not released while the result is in use.
pub(crate) unsafe fn borrow_object(
    object: *mut fw_object,
) -> Result<ManuallyDrop<MemoryObject<Machine>>> {
    // SAFETY: this owner is not dropped.
    Ok(ManuallyDrop::new(unsafe { PROCESSES.object_from_raw(non_null(object)?) }?))
}

fn handle(made: Result<MemoryObject<Machine>, VmError>) -> Result<*mut fw_object> {
    Ok(made.map_err(refusal)?.into_raw().as_ptr().cast())
}

/// Makes `size` bytes of zeroes, to share between processes. A page is taken when one first touches it.
///
/// Handler: yes.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_object_anonymous(size: u64, object: *mut *mut fw_object) -> fw_status {
    // SAFETY: the header's rule on pointers.
    unsafe { allocate(object, || handle(PROCESSES.anonymous(size))) }
}

/// Makes `size` bytes whose pages `pager` supplies. They may be mapped with `most_rights`; a private area may be
/// writable in any case. If this fails, `release` is not called.
///
/// Handler: yes.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_object_paged(
    pager: *mut fw_pager,
    size: u64,
    most_rights: u32,
    object: *mut *mut fw_object,
) -> fw_status {
    let make = || {
        // SAFETY: the header's rule on pointers.
        require(unsafe { argument(pager) }?.page.is_some())?;
        handle(PROCESSES.paged(&Callbacks, pager.expose_provenance(), size, rights(most_rights)?))
    };
    // SAFETY: the header's rule on pointers.
    unsafe { allocate(object, make) }
}

/// Makes an object of whole pages that the kernel holds until no process maps them, such as a run, a device
/// or a program in the boot image. `memory_type` is FW_READ_WRITE for ordinary memory, FW_DEVICE, FW_WRITE_COMBINING
/// or FW_UNCACHED; every other mapping of the pages has the same. Only ordinary memory where a process's
/// own pages may lie can be mapped privately or copied.
///
/// Handler: no.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_object_physical(
    address: u64,
    size: u64,
    memory_type: u32,
    most_rights: u32,
    object: *mut *mut fw_object,
) -> fw_status {
    let make = || {
        let memory_type = match memory_type {
            FW_READ_WRITE => MemoryType::WriteBack,
            FW_DEVICE => MemoryType::Device,
            FW_WRITE_COMBINING => MemoryType::WriteCombining,
            FW_UNCACHED => MemoryType::Uncached,
            _ => return Err(FW_BAD_ARGUMENT),
        };
        require(address.checked_add(size).is_some())?;
        let (memory, rights) = (PhysRange::at(address, size), rights(most_rights)?);
        // SAFETY: the kernel holds the pages while a process maps them, and maps them with no other type.
        handle(unsafe { PROCESSES.physical(memory, memory_type, rights) })
    };
    // SAFETY: the header's rule on pointers.
    unsafe { allocate(object, make) }
}

/// Gives up the kernel's handle, once. The areas that map the object keep it. NULL is no error.
///
/// Handler: no.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_object_release(object: *mut fw_object) -> fw_status {
    if object.is_null() {
        return FW_OK;
    }
    // SAFETY: the caller has finished with it.
    status(|| unsafe { borrow_object(object) }.map(ManuallyDrop::into_inner).map(drop))
}
