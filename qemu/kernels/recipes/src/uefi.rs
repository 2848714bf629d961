//! UEFI, with the map that `exit_boot_services` returns.

use framewright::map::{Region, RegionKind};
use framewright::{KIB, PhysRange};
use uefi::mem::memory_map::MemoryMap;

/// The map, less the kernel's image (from the `LoadedImage` protocol).
///
/// The firmware's stack, page tables and descriptor tables lie in boot-services memory. Replace all
/// of them before `reclaim(RegionKind::BootloaderReclaimable)`.
pub fn regions(map: &impl MemoryMap, kernel: PhysRange) -> impl Iterator<Item = Region> {
    map.entries()
        .map(|entry| {
            let range = PhysRange::at(entry.phys_start, entry.page_count * (4 * KIB));
            Region::new(range, RegionKind::from_uefi(entry.ty.0))
        })
        .chain([Region::reserved(kernel)])
}
