//! The `bootloader` crate. Set `mappings.physical_memory` in the kernel's `BootloaderConfig`.

use bootloader_api::BootInfo;
use bootloader_api::info::MemoryRegionKind;
use framewright::PhysRange;
use framewright::map::{Region, RegionKind};

/// The map. The loader has already taken the kernel out of what it calls usable, and from its version
/// 0.11.5 the ramdisk too.
pub fn regions(info: &BootInfo) -> impl Iterator<Item = Region> {
    info.memory_regions.iter().map(|region| {
        let kind = match region.kind {
            MemoryRegionKind::Usable => RegionKind::Usable,
            MemoryRegionKind::UnknownBios(kind) => RegionKind::from_e820(kind),
            MemoryRegionKind::UnknownUefi(kind) => RegionKind::from_uefi(kind),
            // `Bootloader` holds the kernel, its stack and the live page tables.
            _ => RegionKind::Reserved,
        };
        Region::new(PhysRange::new(region.start, region.end), kind)
    })
}

/// Where physical address 0 is mapped, for `Config::at_offset`.
pub fn direct_map(info: &BootInfo) -> usize {
    info.physical_memory_offset.into_option().expect("physical memory is not mapped") as usize
}
