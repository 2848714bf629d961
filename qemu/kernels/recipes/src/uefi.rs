//! UEFI, with the map that `exit_boot_services` returns.

use framewright::map::{Region, RegionKind};
use framewright::{KIB, PhysRange};
use uefi::mem::memory_map::{MemoryAttribute, MemoryMap};

/// The first MiB, to which a PC's firmware may write. The page at 0x8000 is left: claim it to start
/// the other CPUs there.
const LOW_MEMORY: [(u64, u64); 2] = [(0, 0x8000), (0x9000, 0x10_0000)];

/// The map, less the kernel's image (from the `LoadedImage` protocol) and, on a PC, low memory.
///
/// The firmware's stack, page tables and descriptor tables lie in boot-services memory. Replace all
/// of them before `reclaim(RegionKind::BootloaderReclaimable)`. If the kernel calls
/// `SetVirtualAddressMap`, do that first too: some firmware still uses that memory during the call.
pub fn regions(map: &impl MemoryMap, kernel: PhysRange) -> impl Iterator<Item = Region> {
    let low_memory = LOW_MEMORY.into_iter().filter(|_| cfg!(target_arch = "x86_64"));
    map.entries()
        .map(|entry| {
            let range = PhysRange::at(entry.phys_start, entry.page_count * (4 * KIB));
            // Not ordinary RAM: set aside for one use, needed by runtime services, or not cacheable.
            let special = MemoryAttribute::SPECIAL_PURPOSE | MemoryAttribute::RUNTIME;
            if entry.att.intersects(special) || !entry.att.contains(MemoryAttribute::WRITE_BACK) {
                return Region::reserved(range);
            }
            Region::new(range, RegionKind::from_uefi(entry.ty.0))
        })
        .chain([Region::reserved(kernel)])
        .chain(low_memory.map(|(start, end)| Region::reserved(PhysRange::new(start, end))))
}
