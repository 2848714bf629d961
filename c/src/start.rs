//! Start-up from a memory map, RAM that comes later, and the direct map.

use core::ffi::c_void;
use core::slice;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};

use framewright::map::{Region, RegionKind};
use framewright::{Config, InitError, NodeId, PhysAddr, PhysRange};

use crate::status::*;
use crate::{MEMORY, hooks};

/// Bytes in a frame.
pub const FW_FRAME_SIZE: usize = 4096;
/// The most regions that fw_init takes.
pub const FW_MAX_REGIONS: usize = 1024;

/// A kind of region: free RAM. Kinds 1 to 5 have the numbers of E820 and Multiboot.
pub const FW_USABLE: u32 = 1;
/// Never handed out or written, whatever other regions say. Use it for the kernel and its modules.
pub const FW_RESERVED: u32 = 2;
/// ACPI tables: usable after fw_reclaim.
pub const FW_ACPI_RECLAIMABLE: u32 = 3;
/// Kept by ACPI across sleep; never used.
pub const FW_ACPI_NVS: u32 = 4;
/// Faulty RAM; never used.
pub const FW_BAD_RAM: u32 = 5;
/// The loader's or boot services' memory: usable after fw_reclaim.
pub const FW_BOOTLOADER_RECLAIMABLE: u32 = 4096;

const KINDS: [(u32, RegionKind); 6] = [
    (FW_USABLE, RegionKind::Usable),
    (FW_RESERVED, RegionKind::Reserved),
    (FW_ACPI_RECLAIMABLE, RegionKind::AcpiReclaimable),
    (FW_ACPI_NVS, RegionKind::AcpiNvs),
    (FW_BAD_RAM, RegionKind::Bad),
    (FW_BOOTLOADER_RECLAIMABLE, RegionKind::BootloaderReclaimable),
];

static DIRECT_MAP: AtomicUsize = AtomicUsize::new(0);
/// The end of the highest region; 0 until start-up, which releases `DIRECT_MAP` with it.
static MAP_END: AtomicU64 = AtomicU64::new(0);

/// One entry of a memory map.
#[repr(C)]
pub struct fw_region {
    pub start: u64,
    /// In bytes. Neither end need be aligned.
    pub size: u64,
    /// FW_USABLE or another kind, or what an fw_kind_from function returned.
    pub kind: u32,
    /// The NUMA node.
    pub node: u16,
}

/// What fw_init needs beside the map.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct fw_config {
    /// Physical address `a` is at virtual address `direct_map + a`. A multiple of FW_FRAME_SIZE.
    pub direct_map: usize,
    /// Only RAM below this is in the direct map so far; 0 if all is. Higher frames go to FW_MOVABLE and
    /// FW_ANYWHERE, to fw_vmalloc and stacks, and on i686 to processes.
    pub mapped_below: u64,
    /// How many CPUs there are; 0 counts as 1. Each gets a cache, and is asked to flush its TLB.
    pub cpus: u32,
}

/// As fw_config gave it.
pub(crate) static CPUS: AtomicU32 = AtomicU32::new(0);

fn kind(number: u32) -> Result<RegionKind> {
    KINDS.iter().find(|known| known.0 == number).map(|known| known.1).ok_or(FW_BAD_ARGUMENT)
}

fn number(kind: RegionKind) -> u32 {
    KINDS.iter().find(|known| known.1 == kind).map_or(FW_RESERVED, |known| known.0)
}

impl fw_region {
    fn convert(&self) -> Result<Region> {
        let region = Region::new(PhysRange::at(self.start, self.size), kind(self.kind)?);
        Ok(region.on_node(NodeId::new(self.node)))
    }
}

pub(crate) fn started() -> Result<()> {
    if MAP_END.load(Acquire) == 0 { Err(FW_NOT_STARTED) } else { Ok(()) }
}

/// The kind for a type number of E820, PVH, Multiboot or Multiboot2. An unknown one is reserved.
///
/// Handler: yes.
#[unsafe(no_mangle)]
pub extern "C" fn fw_kind_from_e820(type_number: u32) -> u32 {
    number(RegionKind::from_e820(type_number))
}

/// The kind for the `Type` and `Attribute` of an entry in the map from ExitBootServices. Boot services'
/// memory is FW_BOOTLOADER_RECLAIMABLE; the loader's code and data hold the running image, and are
/// reserved. So is memory that is special-purpose, that runtime services use, or that cannot be cached.
///
/// Handler: yes.
#[unsafe(no_mangle)]
pub extern "C" fn fw_kind_from_uefi(type_number: u32, attributes: u64) -> u32 {
    const WRITE_BACK: u64 = 1 << 3;
    const SPECIAL_PURPOSE: u64 = 1 << 18;
    const RUNTIME: u64 = 1 << 63;
    let is_ordinary = attributes & (WRITE_BACK | SPECIAL_PURPOSE | RUNTIME) == WRITE_BACK;
    if is_ordinary { number(RegionKind::from_uefi(type_number)) } else { FW_RESERVED }
}

/// The kind for the type of a Limine memory map entry.
///
/// Handler: yes.
#[unsafe(no_mangle)]
pub extern "C" fn fw_kind_from_limine(type_number: u64) -> u32 {
    number(RegionKind::from_limine(type_number))
}

/// Starts the allocator, on one CPU. The regions may overlap and come in any order; the least usable
/// kind wins. What they leave usable must be RAM that nothing else uses, so add the kernel, its stack
/// and its page tables as FW_RESERVED. Both arguments are copied, and may themselves lie in usable RAM.
///
/// FW_TOO_MANY for over FW_MAX_REGIONS. FW_NO_MEMORY if there is no usable RAM, or too little is
/// mapped for the allocator's records; the print hook is told the figures.
///
/// Handler: no.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_init(
    regions: *const fw_region,
    count: usize,
    config: *const fw_config,
) -> fw_status {
    status(|| {
        // SAFETY: the header's rule on pointers.
        let config = unsafe { check(regions, count, config) }?;
        // The map is sorted in place, and must not lie in usable RAM. The boot heap is in the image.
        let copy = MEMORY.c_calloc(count, size_of::<Region>()).cast::<Region>();
        if copy.is_null() {
            return Err(FW_NO_MEMORY);
        }
        // SAFETY: nothing else uses the usable RAM, and `copy` is a new block with room for `count` regions.
        unsafe {
            let outcome = start(regions, count, copy, config, |map, it| MEMORY.init(map, it));
            MEMORY.c_free(copy.cast());
            outcome
        }
    })
}

/// As fw_init, but with no heap, whose code and tables a kernel then does without. It works on the map in
/// place, and leaves no meaning in `regions`. The malloc family and fw_cache_create keep the 32 KiB that they
/// have before fw_init; all else is as usual.
///
/// Handler: no.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_init_frames(
    regions: *mut fw_region,
    count: usize,
    config: *const fw_config,
) -> fw_status {
    const { assert!(size_of::<Region>() <= size_of::<fw_region>()) };
    const { assert!(align_of::<Region>() <= align_of::<fw_region>()) };
    // SAFETY: the header's rule on pointers, and nothing else uses the usable RAM. The frames take a map from anywhere.
    status(|| unsafe {
        let config = check(regions, count, config)?;
        start(regions, count, regions.cast(), config, |map, it| MEMORY.frames().init(map, it))
    })
}

/// # Safety
///
/// The header's rule on pointers.
unsafe fn check(
    regions: *const fw_region,
    count: usize,
    config: *const fw_config,
) -> Result<fw_config> {
    // SAFETY: each is null, misaligned, or points to its type, and neither borrow outlives this call.
    let (_, &config) = unsafe { (argument(regions)?, argument(config)?) };
    match started() {
        Ok(()) => Err(FW_ALREADY_STARTED),
        Err(_) if count > FW_MAX_REGIONS => Err(FW_TOO_MANY),
        Err(_) => Ok(config),
    }
}

/// It borrows nothing of the kernel's, since start-up may write over that.
///
/// # Safety
///
/// There are `count` regions, and `copy` has room for them. It is apart from them, or starts where they do.
unsafe fn start(
    regions: *const fw_region,
    count: usize,
    copy: *mut Region,
    config: fw_config,
    init: impl FnOnce(&mut [Region], Config) -> Result<(), InitError>,
) -> Result<()> {
    let mut end = 0;
    for index in 0..count {
        // SAFETY: a copy overwrites only regions that have been read.
        let region = unsafe { regions.add(index).read() }.convert()?;
        // A PC's ROM lies just below 4 GiB, which would make every 32-bit pointer seem to be in the direct map.
        if usize::BITS > 32 || region.kind() != RegionKind::Reserved {
            end = end.max(region.range().end().get());
        }
        // SAFETY: there is room for it.
        unsafe { copy.add(index).write(region) };
    }
    let direct_map = config.direct_map;
    let ceiling = if config.mapped_below == 0 { u64::MAX } else { config.mapped_below };
    let cpus = config.cpus;
    let config = Config::at_offset(direct_map).mapped_below(ceiling).cpus(cpus as usize);
    // SAFETY: every entry has been written.
    init(unsafe { slice::from_raw_parts_mut(copy, count) }, config.distances(hooks::distance))
        .inspect_err(|error| _ = hooks::print(format_args!("fw_init: {error}\n")))?;
    CPUS.store(cpus, Relaxed);
    DIRECT_MAP.store(direct_map, Relaxed);
    MAP_END.store(end, Release);
    Ok(())
}

/// Makes FW_BOOTLOADER_RECLAIMABLE or FW_ACPI_RECLAIMABLE memory usable, once nothing uses it,
/// and gives the number of frames gained. A loader's holds the stack and page tables that it left.
///
/// Handler: no.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_reclaim(region_kind: u32, frames: *mut u64) -> fw_status {
    let reclaim = || {
        require([FW_BOOTLOADER_RECLAIMABLE, FW_ACPI_RECLAIMABLE].contains(&region_kind))?;
        started()?;
        // SAFETY: the kernel has left the loader's stack and tables, or read the ACPI tables, so nothing uses the memory.
        Ok(unsafe { MEMORY.frames().reclaim(kind(region_kind)?) }.get())
    };
    // SAFETY: the header's rule on pointers.
    unsafe { answer(frames, reclaim) }
}

/// Adds a usable region: hot-plugged RAM, or a ramdisk that was reserved and is no longer needed.
/// Gives the number of frames gained; any that the allocator already has are ignored.
///
/// Handler: no.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_add_ram(region: *const fw_region, frames: *mut u64) -> fw_status {
    let add = || {
        // SAFETY: the header's rule on pointers.
        let region = unsafe { argument(region) }?.convert()?;
        require(region.kind() == RegionKind::Usable)?;
        started()?;
        // SAFETY: the region is RAM that nothing uses, and frames that the allocator has already are passed over.
        let gained = unsafe { MEMORY.frames().add(&mut [region]) }?;
        MAP_END.fetch_max(region.range().end().get(), Release);
        Ok(gained.get())
    };
    // SAFETY: the header's rule on pointers.
    unsafe { answer(frames, add) }
}

/// Says that the direct map now covers all RAM below `mapped_below`. It never lowers that limit.
///
/// Handler: yes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_raise_ceiling(mapped_below: u64) -> fw_status {
    // SAFETY: the kernel has mapped all RAM below that address.
    started().map(|()| unsafe { MEMORY.frames().raise_ceiling(mapped_below) }).into()
}

fn to_virt(address: u64) -> Result<*mut c_void> {
    started()?;
    let mapped = (address < MAP_END.load(Relaxed)).then_some(PhysAddr::new(address));
    let pointer = mapped.and_then(|address| MEMORY.frames().to_virt(address));
    Ok(pointer.ok_or(FW_NOT_MAPPED)?.as_ptr().cast())
}

/// Where a physical address is in the direct map. FW_NOT_MAPPED if it lies above the mapped RAM or
/// above every region (on i686, every one that is not FW_RESERVED), or if the pointer would be NULL.
///
/// Handler: yes.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_to_virt(address: u64, pointer: *mut *mut c_void) -> fw_status {
    // SAFETY: the header's rule on pointers.
    unsafe { answer(pointer, || to_virt(address)) }
}

/// The physical address of a pointer into the direct map, such as a block from fw_malloc or a cache.
/// FW_NOT_MAPPED for any other, such as a block that was mapped after fw_vm_fall_back.
///
/// Handler: yes.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_to_phys(pointer: *const c_void, address: *mut u64) -> fw_status {
    let to_phys = || {
        require(!pointer.is_null())?;
        started()?;
        let address = pointer.addr().wrapping_sub(DIRECT_MAP.load(Relaxed)) as u64;
        to_virt(address).map(|_| address)
    };
    // SAFETY: the header's rule on pointers.
    unsafe { answer(address, to_phys) }
}
