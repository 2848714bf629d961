//! The kernel's address space, over ready-made page tables or ones that C code keeps.

use core::ffi::c_void;
use core::ptr::NonNull;
use core::slice;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU64, AtomicUsize};

use framewright::paging::{Page, PageSizes, VirtAddr};
use framewright::platform::Cpus;
use framewright::vm::{
    Access, KernelSpace, MapFailure, PageMapper, PageTables, SpareTables, VmError,
};
use framewright::{PhysAddr, PhysRange};

use crate::failure::allocate;
use crate::hooks::{self, Current};
use crate::start::{FW_FRAME_SIZE, started};
use crate::status::*;
use crate::{MEMORY, Machine};

/// An access for a page: ordinary memory.
pub const FW_READ_WRITE: u32 = 0;
/// Ordinary memory, where a write faults.
pub const FW_READ_ONLY: u32 = 1;
/// Registers: writable and uncached.
pub const FW_DEVICE: u32 = 2;

const PAGE: u64 = FW_FRAME_SIZE as u64;
/// No page-table entry of any machine can express more.
const WIDEST_END: u64 = 1 << 56;
/// The same, of the space's tables once it has started.
static PHYSICAL_END: AtomicU64 = AtomicU64::new(WIDEST_END);

pub(crate) static SPACE: KernelSpace<Machine> = KernelSpace::new(MEMORY.frames());
/// One more than the id of the CPU that is in the kernel's `map`, or 0. Only that CPU must see it.
static IN_MAP: AtomicUsize = AtomicUsize::new(0);

pub(crate) fn require_mappable(address: u64, size: u64) -> Result<()> {
    require(address.checked_add(size).is_some_and(|end| end <= PHYSICAL_END.load(Relaxed)))
}

/// A request that fails there is under the page-table lock, and is not the end of the matter.
pub(crate) fn is_in_map() -> bool {
    IN_MAP.load(Relaxed) == Current::id().get() + 1
}

/// A range of virtual addresses. Give only `start` and `size`, and the library maps it in the running page
/// tables, which lie in the direct map; nothing else then changes the tables under its top-level entries.
/// It flushes the TLBs itself, on every CPU and for every ASID.
///
/// A kernel that keeps its tables in its own way gives `levels` and all three functions, for 4 KiB pages.
/// They run under one lock with interrupts masked. They may allocate and free frames, but must not call
/// the address space.
#[repr(C)]
pub struct fw_vm_config {
    /// The first address. Nothing is mapped in the range, and only the library will map there.
    pub start: usize,
    pub size: usize,
    /// The levels of page tables: 3 to 5. On i686 3 with PAE, and else 2.
    pub levels: u32,
    /// Maps a vacant page for the kernel alone, and not for execution. False if there is no frame for
    /// a page table. Every CPU's MMU must see a new table zeroed before the entry that links it, and the
    /// entries when this returns. On AArch64 that takes `dsb ishst` before a table is linked, and
    /// `dsb ishst; isb` at the end.
    pub map: Option<extern "C" fn(page: usize, frame: u64, access: u32) -> bool>,
    /// Clears the entry of a mapped page. It does not flush, and frees neither the frame nor a table.
    pub unmap: Option<extern "C" fn(page: usize)>,
    /// Gives the frame behind a page. False if there is none.
    pub translate: Option<extern "C" fn(page: usize, frame: *mut u64) -> bool>,
}

struct Tables {
    levels: PageSizes,
    map: extern "C" fn(usize, u64, u32) -> bool,
    unmap: extern "C" fn(usize),
    translate: extern "C" fn(usize, *mut u64) -> bool,
    /// Failures of `map` in a row.
    failures: usize,
}

// SAFETY: each method calls the kernel's function for that job, which `fw_vm_config` holds to the trait's rules.
unsafe impl PageMapper for Tables {
    fn levels(&self) -> PageSizes {
        self.levels
    }

    fn physical_end(&self) -> PhysAddr {
        PhysAddr::new(if self.levels == PageSizes::I686 { 1 << 32 } else { WIDEST_END })
    }

    /// The kernel allocates its own tables, under the lock, from frames that the space has seen to
    /// be free. If another CPU takes those, the space is asked for one, and that is freed for the next try.
    unsafe fn map(
        &mut self,
        page: Page,
        access: Access,
        spare: &mut SpareTables,
    ) -> Result<(), MapFailure> {
        while let Some(frame) = spare.take() {
            // SAFETY: the frame was given to this function, and is not in use.
            let _ = unsafe { MEMORY.frames().free(frame, 1) };
        }
        let access = match access {
            Access::ReadOnly => FW_READ_ONLY,
            _ if access.is_device() => FW_DEVICE,
            _ => FW_READ_WRITE,
        };
        IN_MAP.store(Current::id().get() + 1, Relaxed);
        let is_mapped = (self.map)(page.virt.get() as usize, page.phys.get(), access);
        IN_MAP.store(0, Relaxed);
        let tries_again = !is_mapped && self.failures < self.levels.iter().count();
        self.failures = if tries_again { self.failures + 1 } else { 0 };
        match (is_mapped, tries_again) {
            (true, _) => Ok(()),
            (false, true) => Err(MapFailure::NeedsTable),
            (false, false) => Err(MapFailure::BadAddress),
        }
    }

    fn translate(&mut self, address: VirtAddr) -> Option<PhysRange> {
        let (page, mut frame) = (address.get() / PAGE * PAGE, 0);
        (self.translate)(page as usize, &raw mut frame).then(|| PhysRange::at(frame, PAGE))
    }

    unsafe fn unmap(&mut self, page: Page) {
        (self.unmap)(page.virt.get() as usize);
    }
}

impl From<VmError> for fw_status {
    fn from(error: VmError) -> Self {
        match error {
            VmError::Alloc(error) => error.into(),
            VmError::BadSize | VmError::IsRam | VmError::NoInterrupter => FW_BAD_ARGUMENT,
            VmError::Occupied(_) => FW_BUSY,
            VmError::NotMapped(_) => FW_UNMAPPED,
            VmError::Forbidden => FW_FORBIDDEN,
            VmError::TooManyAreas => FW_TOO_MANY,
            VmError::InHugePage(_) | VmError::NotSupported => FW_NOT_SUPPORTED,
            VmError::NotStarted => FW_NOT_STARTED,
            VmError::AlreadyStarted => FW_ALREADY_STARTED,
            // Arguments are checked first, so `BadRange` too means that the kernel's `map` failed.
            _ => FW_NO_MEMORY,
        }
    }
}

/// For a call that does not reach the kernel's `map`.
pub(crate) fn refusal(error: VmError) -> fw_status {
    if error == VmError::BadRange { FW_BAD_ARGUMENT } else { error.into() }
}

/// Starts the kernel's address space, after fw_init and on one CPU. Every mapping in it has an
/// unmapped page on each side. Each top-level entry over the range is filled now, so an address space
/// that copies those entries afterwards sees every later mapping.
///
/// FW_BAD_ARGUMENT also if there are several CPUs, and the `interrupt_cpu` hook is needed but not set, or if
/// that is set without `cpu_id`. On RISC-V without that hook, it calls the SBI.
///
/// Handler: no.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_vm_init(config: *const fw_vm_config) -> fw_status {
    status(|| {
        // SAFETY: the header's rule on pointers.
        let config = unsafe { argument(config) }?;
        let own = match (config.map, config.unmap, config.translate) {
            (None, None, None) => None,
            (Some(map), Some(unmap), Some(translate)) => {
                // With more than two levels, a table has 512 entries on every architecture.
                let levels = match (config.levels, usize::BITS) {
                    (2, 32) => PageSizes::I686,
                    (3, _) => PageSizes::RISCV_SV39,
                    (4, 64) => PageSizes::RISCV_SV48,
                    (5, 64) => PageSizes::RISCV_SV57,
                    _ => return Err(FW_BAD_ARGUMENT),
                };
                Some(Tables { levels, map, unmap, translate, failures: 0 })
            }
            _ => return Err(FW_BAD_ARGUMENT),
        };
        require(!Current::interrupts_without_ids())?;
        started()?;
        let (start, size) = (config.start as u64, config.size as u64);
        let end = own.as_ref().map_or_else(|| running_end(start), PageMapper::physical_end);
        // SAFETY: nothing is mapped in the range, only the library will map there, and one CPU makes this call.
        let outcome = unsafe {
            match own {
                Some(tables) => SPACE.init(start, size, tables),
                None => SPACE.init_running(start, size),
            }
        };
        _ = outcome.inspect_err(|error| {
            _ = match error {
                VmError::NoInterrupter => hooks::print(format_args!(
                    "fw_vm_init: flushing the other CPUs' TLBs needs the `interrupt_cpu` hook\n"
                )),
                _ => hooks::print(format_args!("fw_vm_init: {error}\n")),
            }
        });
        require(outcome != Err(VmError::BadRange))?;
        Ok(outcome.map(|()| PHYSICAL_END.store(end.get(), Relaxed))?)
    })
}

/// Not inlined, so that the tables' format has left the stack when the space starts.
#[inline(never)]
fn running_end(start: u64) -> PhysAddr {
    // SAFETY: no table is read.
    let tables = unsafe { PageTables::running(MEMORY.frames(), start) };
    tables.map_or(PhysAddr::new(WIDEST_END), |it| it.physical_end())
}

/// Flushes the running CPU's TLB if another has asked for that. The last CPU to do so frees the memory that
/// waited. It never waits. Call it from the handler of the `interrupt_cpu` hook's interrupt.
///
/// With that hook, these calls wait for the other CPUs: fw_vm_init, fw_vm_flush, fw_vm_free of a mapping,
/// those that change a memory type, a seal or a process, and on RISC-V each that maps. If a lock is held across one of them, a CPU that spins on that lock with
/// interrupts masked calls this in its loop.
///
/// Handler: yes.
#[unsafe(no_mangle)]
pub extern "C" fn fw_vm_serve() {
    SPACE.serve();
}

/// From now on the malloc family maps scattered frames for a block of more than one page when no run is
/// at hand, or when that spares the direct map. Such a block is not fit for DMA.
///
/// Handler: yes.
#[unsafe(no_mangle)]
pub extern "C" fn fw_vm_fall_back() {
    MEMORY.fall_back_to(&SPACE);
}

/// Allocates a zeroed block of pages, from frames that need not be contiguous.
///
/// Handler: yes.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_vmalloc(size: usize, block: *mut *mut c_void) -> fw_status {
    // SAFETY: the header's rule on pointers.
    unsafe { allocate(block, || Ok(SPACE.vmalloc(size as u64)?.into_raw().as_ptr().cast())) }
}

/// Allocates a stack of `size` bytes, rounded up to pages and not zeroed, above an unmapped guard of
/// 64 KiB. Gives its lowest address. `id` is for fw_stack_guard_at.
///
/// Handler: yes.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_stack_alloc(
    size: usize,
    id: u64,
    bottom: *mut *mut c_void,
) -> fw_status {
    // SAFETY: the header's rule on pointers.
    unsafe {
        allocate(bottom, || Ok(SPACE.stack(size as u64, "C", id)?.into_raw().as_ptr().cast()))
    }
}

/// Gives the id of the stack that has overflowed, for the address of a page fault. FW_FOREIGN if that
/// is in no stack's guard.
///
/// Handler: yes, even after a fault inside the library.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_stack_guard_at(address: usize, id: *mut u64) -> fw_status {
    // SAFETY: the header's rule on pointers.
    unsafe { answer(id, || Ok(SPACE.guard_at(address as u64).ok_or(FW_FOREIGN)?.id)) }
}

/// Maps `size` bytes of a device's registers, uncached. They may start and end anywhere.
/// FW_BAD_ARGUMENT if their pages hold RAM that the library manages, or lie beyond the page tables' reach.
///
/// Handler: yes.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_map_device(
    address: u64,
    size: u64,
    registers: *mut *mut c_void,
) -> fw_status {
    let map = || {
        require_mappable(address, size)?;
        // SAFETY: these are registers, so no mapping caches them.
        Ok(unsafe { SPACE.map_device(PhysRange::at(address, size)) }?.into_raw().as_ptr().cast())
    };
    // SAFETY: the header's rule on pointers.
    unsafe { allocate(registers, map) }
}

/// Maps `count` frames one after the other, FW_READ_WRITE or FW_READ_ONLY. They stay the caller's, who
/// holds them until the mapping is freed.
///
/// Handler: yes.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_map_frames(
    frames: *const u64,
    count: usize,
    access: u32,
    pages: *mut *mut c_void,
) -> fw_status {
    let map = || {
        let access = match access {
            FW_READ_WRITE => Access::ReadWrite,
            FW_READ_ONLY => Access::ReadOnly,
            _ => return Err(FW_BAD_ARGUMENT),
        };
        require(count <= isize::MAX as usize / FW_FRAME_SIZE)?;
        // SAFETY: the header's rule on pointers, and the kernel holds the frames until it frees the mapping.
        let mapping = unsafe {
            argument(frames)?;
            let frames = slice::from_raw_parts(frames, count);
            let is_page = |&frame: &u64| frame % PAGE == 0 && require_mappable(frame, PAGE).is_ok();
            require(frames.iter().all(is_page))?;
            SPACE.map_frames(frames.iter().map(|&frame| PhysRange::at(frame, PAGE)), access)
        };
        Ok(mapping?.into_raw().as_ptr().cast())
    };
    // SAFETY: the header's rule on pointers.
    unsafe { allocate(pages, map) }
}

/// Frees a block, a stack or a mapping, by the pointer that was given for it. NULL is no error. A
/// mapping has left every TLB when this returns. For a block or a stack it does not wait: their frames come
/// back by themselves.
///
/// Handler: yes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_vm_free(pointer: *mut c_void) -> fw_status {
    let Some(start) = NonNull::new(pointer.cast()) else { return FW_OK };
    // SAFETY: the caller has finished with it.
    status(|| Ok(unsafe { SPACE.free(start) }?))
}

/// Waits until no CPU reaches a block that has been freed. Memory comes back without it. Cached stacks
/// stay, unless fw_drain came first.
///
/// Handler: yes.
#[unsafe(no_mangle)]
pub extern "C" fn fw_vm_flush() {
    SPACE.flush();
}
