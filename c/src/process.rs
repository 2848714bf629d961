//! Address spaces for processes.

use core::ffi::{c_char, c_void};
use core::mem::ManuallyDrop;

use core::slice;
use core::sync::atomic::Ordering::Relaxed;

use framewright::paging::Rights;
use framewright::vm::{Limits, Place, Process, Processes, Source};
use framewright::{Bytes, CompactGoal};

use crate::Machine;
use crate::failure::{allocate, count_call};
use crate::hooks::Current;
use crate::object::{borrow_object, fw_object};
use crate::start::CPUS;
use crate::status::*;
use crate::vm::{SPACE, refusal};

/// A right of an area, or what an access needs. These are the bits of `mmap`. Any right implies this one.
pub const FW_PROT_READ: u32 = 1;
pub const FW_PROT_WRITE: u32 = 2;
pub const FW_PROT_EXEC: u32 = 4;

/// A flag for an area: it lies at `address`, and the call fails with FW_BUSY if that range is not free.
pub const FW_MAP_AT: u32 = 1;
/// It lies at `address`, in the place of whatever is there.
pub const FW_MAP_OVER: u32 = 2;
/// Writes reach `object`, and so all that map it. Without this, the first write to a page copies it.
pub const FW_MAP_SHARED: u32 = 4;

pub(crate) static PROCESSES: Processes<Machine> = Processes::new(&SPACE);

/// The address space of one process. Its threads may call at once, and take turns. Each call refuses a
/// pointer that is no live process as a bad free. If another CPU has the process loaded, a change waits for
/// that CPU, as fw_vm_serve says. A call that fails changes nothing that the process can see.
pub struct fw_process;

/// A new area. Its size is rounded up to pages; `address` and `offset` are multiples of FW_FRAME_SIZE.
#[repr(C)]
pub struct fw_area {
    /// Read only with FW_MAP_AT or FW_MAP_OVER. Otherwise the highest free range is taken.
    pub address: usize,
    pub size: usize,
    pub rights: u32,
    pub flags: u32,
    /// NULL for private memory that starts as zeroes.
    pub object: *mut fw_object,
    pub offset: u64,
}

/// What one process may take. A child starts with its parent's.
#[repr(C)]
pub struct fw_limits {
    /// 0 for 65,536.
    pub areas: usize,
    /// Of resident pages and page tables; 0 for no limit.
    pub bytes: u64,
    /// A fault takes only a small page.
    pub no_huge_pages: bool,
}

/// The figures of one process.
#[repr(C)]
pub struct fw_process_stats {
    pub areas: u64,
    pub mapped_bytes: u64,
    /// Without those of fw_object_physical.
    pub resident_frames: u64,
    /// Those of them that are in a shared area, or have another holder.
    pub shared_frames: u64,
    pub huge_pages: u64,
    pub table_frames: u64,
}

pub(crate) fn rights(bits: u32) -> Result<Rights> {
    require(bits & !(FW_PROT_READ | FW_PROT_WRITE | FW_PROT_EXEC) == 0)?;
    Ok(Rights::from_bits_retain(bits as u8))
}

/// # Safety
///
/// If it is a process, nothing destroys it while the result is in use.
unsafe fn borrow(process: *mut fw_process) -> Result<ManuallyDrop<Process<Machine>>> {
    // SAFETY: this owner is not dropped.
    Ok(ManuallyDrop::new(unsafe { PROCESSES.process_from_raw(non_null(process)?) }?))
}

/// # Safety
///
/// The header's rule on pointers, for `size` bytes.
unsafe fn bytes<'a>(start: *mut u8, size: usize) -> Result<&'a mut [u8]> {
    require(!start.is_null() && size <= isize::MAX as usize)?;
    // SAFETY: so they are the caller's to write. They are written before they are read.
    Ok(unsafe { slice::from_raw_parts_mut(start, size) })
}

/// Gives each process `size` bytes of addresses at `start`, after fw_vm_init; with 64 bits, in the lower half. The
/// running page tables are the kernel's: each process gets their top-level entries as they are now, but for those over this
/// range. From now on only fw_process_activate loads other tables, and `cpu_id` must be exact.
///
/// FW_BUSY if the kernel or its direct map lies under those entries, of which one reaches 512 GiB on x86-64,
/// 1 GiB with Sv39 or PAE, and 4 MiB with two levels. FW_BAD_ARGUMENT also for several CPUs without `cpu_id`.
///
/// Handler: no.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_processes_init(start: usize, size: usize) -> fw_status {
    status(|| {
        require(Current::has_ids() || CPUS.load(Relaxed) <= 1)?;
        // SAFETY: the running tables are the kernel's, only `fw_process_activate` loads others, and each CPU has its own id.
        unsafe { PROCESSES.init(start as u64, size as u64) }.map_err(refusal)
    })
}

/// Moves the private pages of processes, running or not, until that many 2 MiB pages are free or nothing
/// more can be gained. Returns how many are free.
///
/// Handler: no.
#[unsafe(no_mangle)]
pub extern "C" fn fw_processes_compact(huge_pages: u64) -> u64 {
    PROCESSES.compact(CompactGoal::huge_pages(huge_pages)).huge_free
}

/// Makes an address space with nothing in it.
///
/// Handler: no.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_process_create(process: *mut *mut fw_process) -> fw_status {
    // SAFETY: the header's rule on pointers.
    unsafe { allocate(process, || Ok(PROCESSES.create()?.into_raw().as_ptr().cast())) }
}

/// Makes a process with the same areas and contents. The two share each private page until either writes.
///
/// Handler: no.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_process_fork(
    parent: *mut fw_process,
    child: *mut *mut fw_process,
) -> fw_status {
    // SAFETY: the header's rule on pointers.
    unsafe { allocate(child, || Ok(borrow(parent)?.fork()?.into_raw().as_ptr().cast())) }
}

/// Gives all of it back, after the last other call on it. If the running CPU has it loaded, that goes to the
/// kernel's tables. If another has, one frame stays until that CPU activates another process. NULL is no error.
///
/// Handler: no.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_process_destroy(process: *mut fw_process) -> fw_status {
    if process.is_null() {
        return FW_OK;
    }
    // SAFETY: the caller has finished with it.
    status(|| unsafe { borrow(process) }.map(ManuallyDrop::into_inner).map(drop))
}

/// Loads its tables on the running CPU, or with NULL the kernel's own. It never waits.
///
/// Handler: yes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_process_activate(process: *mut fw_process) -> fw_status {
    if process.is_null() {
        PROCESSES.deactivate();
        return FW_OK;
    }
    // SAFETY: the header's rule on pointers.
    status(|| unsafe { borrow(process) }.map(|it| it.activate()))
}

/// Makes an area, and gives its address. No page is taken until it is touched. FW_FORBIDDEN if the object does
/// not allow it, and FW_TOO_MANY at the limit on areas.
///
/// Handler: no.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_process_map(
    process: *mut fw_process,
    area: *const fw_area,
    address: *mut usize,
) -> fw_status {
    let map = || {
        // SAFETY: the header's rule on pointers.
        let (process, area) = unsafe { (borrow(process)?, argument(area)?) };
        // SAFETY: the kernel keeps its handle during the call.
        let object =
            (!area.object.is_null()).then(|| unsafe { borrow_object(area.object) }).transpose()?;
        let place = match area.flags & !FW_MAP_SHARED {
            0 => Place::Anywhere,
            FW_MAP_AT => Place::At((area.address as u64).into()),
            FW_MAP_OVER => Place::Over((area.address as u64).into()),
            _ => return Err(FW_BAD_ARGUMENT),
        };
        let source = match (&object, area.flags & FW_MAP_SHARED != 0) {
            (Some(object), true) => Source::Shared(object, Bytes::new(area.offset)),
            (Some(object), false) => Source::Private(object, Bytes::new(area.offset)),
            (None, is_shared) => require(!is_shared).map(|()| Source::Anonymous)?,
        };
        let start = process.map(place, area.size as u64, rights(area.rights)?, source);
        Ok(start.map_err(refusal)?.get() as usize)
    };
    // SAFETY: the header's rule on pointers.
    unsafe { allocate(address, map) }
}

/// Unmaps a range, passing over holes. When it returns, no thread reaches that. It can lack memory only if it
/// splits an area or a huge page.
///
/// Handler: no.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_process_unmap(
    process: *mut fw_process,
    address: usize,
    size: usize,
) -> fw_status {
    // SAFETY: the header's rule on pointers.
    status(|| unsafe { borrow(process) }?.unmap(address as u64, size as u64).map_err(refusal))
}

/// Gives a range new rights. FW_UNMAPPED if it has a hole.
///
/// Handler: no.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_process_protect(
    process: *mut fw_process,
    address: usize,
    size: usize,
    new_rights: u32,
) -> fw_status {
    status(|| {
        // SAFETY: the header's rule on pointers.
        let process = unsafe { borrow(process) }?;
        process.protect(address as u64, size as u64, rights(new_rights)?).map_err(refusal)
    })
}

/// Grows or shrinks a heap of zeroed, writable memory, as `brk` does. Neither end need be on a page.
///
/// Handler: no.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_process_move_break(
    process: *mut fw_process,
    old_end: usize,
    new_end: usize,
) -> fw_status {
    status(|| {
        if new_end > old_end {
            count_call()?;
        }
        // SAFETY: the header's rule on pointers.
        unsafe { borrow(process) }?.move_break(old_end as u64, new_end as u64).map_err(refusal)
    })
}

/// Resolves a page fault: after FW_OK, return to the instruction. `access` is the right that it needed.
/// Otherwise FW_UNMAPPED, FW_FORBIDDEN, FW_NO_MEMORY, or from a pager FW_UNAVAILABLE.
///
/// Handler: yes, that of the fault, unless a pager is to sleep.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_process_fault(
    process: *mut fw_process,
    address: usize,
    access: u32,
) -> fw_status {
    status(|| {
        count_call()?;
        // SAFETY: the header's rule on pointers.
        Ok(unsafe { borrow(process) }?.fault(address as u64, rights(access)?)?)
    })
}

/// Reads bytes of a process, which need not be loaded. It never faults, and fails as fw_process_fault does.
///
/// Handler: no.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_process_copy_from(
    process: *mut fw_process,
    address: usize,
    buffer: *mut c_void,
    size: usize,
) -> fw_status {
    // SAFETY: the header's rule on pointers.
    status(|| unsafe {
        Ok(borrow(process)?.copy_from(address as u64, bytes(buffer.cast(), size)?)?)
    })
}

/// As fw_process_copy_from, up to and with the first zero. FW_TOO_MANY if `size` bytes have none.
///
/// Handler: no.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_process_copy_string(
    process: *mut fw_process,
    address: usize,
    buffer: *mut c_char,
    size: usize,
) -> fw_status {
    // SAFETY: the header's rule on pointers.
    status(|| unsafe {
        let string = borrow(process)?.copy_string(address as u64, bytes(buffer.cast(), size)?)?;
        string.map(drop).ok_or(FW_TOO_MANY)
    })
}

/// Writes bytes of a process, in the same way. If it fails it has written none, unless another thread changed
/// the range. To load a program, map it writable, copy, and protect it.
///
/// Handler: no.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_process_copy_to(
    process: *mut fw_process,
    address: usize,
    buffer: *const c_void,
    size: usize,
) -> fw_status {
    status(|| {
        require(!buffer.is_null() && size <= isize::MAX as usize)?;
        // SAFETY: the header's rule on pointers.
        let (process, bytes) =
            unsafe { (borrow(process)?, slice::from_raw_parts(buffer.cast(), size)) };
        Ok(process.copy_to(address as u64, bytes)?)
    })
}

/// Replaces its limits. What it has beyond them stays.
///
/// Handler: no.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_process_set_limits(
    process: *mut fw_process,
    limits: *const fw_limits,
) -> fw_status {
    status(|| {
        // SAFETY: the header's rule on pointers.
        let (process, given) = unsafe { (borrow(process)?, argument(limits)?) };
        let mut limits =
            if given.areas == 0 { Limits::new() } else { Limits::new().areas(given.areas) };
        if given.bytes != 0 {
            limits = limits.memory(given.bytes);
        }
        process.set_limits(if given.no_huge_pages { limits.without_huge_pages() } else { limits });
        Ok(())
    })
}

/// Gives its figures, in time in its pages.
///
/// Handler: no.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_process_get_stats(
    process: *mut fw_process,
    stats: *mut fw_process_stats,
) -> fw_status {
    let read = || {
        // SAFETY: the header's rule on pointers.
        let stats = unsafe { borrow(process) }?.stats();
        Ok(fw_process_stats {
            areas: stats.areas,
            mapped_bytes: stats.mapped.get(),
            resident_frames: stats.resident.get(),
            shared_frames: stats.shared.get(),
            huge_pages: stats.huge_pages,
            table_frames: stats.page_tables.get(),
        })
    };
    // SAFETY: the header's rule on pointers.
    unsafe { answer(stats, read) }
}
