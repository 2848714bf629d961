//! UEFI, with the map that `exit_boot_services` returns.

use framewright::map::{Region, RegionKind};
use framewright::{KIB, PhysRange};
use uefi::mem::memory_map::{MemoryAttribute, MemoryMap};

/// The map, less the kernel's image (from the `LoadedImage` protocol).
///
/// The firmware's stack, page tables and descriptor tables lie in boot-services memory. Replace all
/// of them before `reclaim(RegionKind::BootloaderReclaimable)`.
pub fn regions(map: &impl MemoryMap, kernel: PhysRange) -> impl Iterator<Item = Region> {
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
}
