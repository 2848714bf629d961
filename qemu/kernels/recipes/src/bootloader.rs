//! `bootloader` 0.11. Set `mappings.physical_memory` in the kernel's `BootloaderConfig`.

use bootloader_api::BootInfo;
use bootloader_api::info::MemoryRegionKind;
use framewright::PhysRange;
use framewright::map::{Region, RegionKind};

/// The first MiB, to which a PC's firmware may write. The page at 0x8000 is left: claim it to start
/// the other CPUs there.
const LOW_MEMORY: [(u64, u64); 2] = [(0, 0x8000), (0x9000, 0x10_0000)];

/// The map, less low memory. The loader has already taken the kernel out of what it calls usable, and
/// from its version 0.11.5 the ramdisk too.
pub fn regions(info: &BootInfo) -> impl Iterator<Item = Region> {
    let map = info.memory_regions.iter().map(|region| {
        let kind = match region.kind {
            MemoryRegionKind::Usable => RegionKind::Usable,
            MemoryRegionKind::UnknownBios(kind) => RegionKind::from_e820(kind),
            MemoryRegionKind::UnknownUefi(kind) => RegionKind::from_uefi(kind),
            // `Bootloader` holds the kernel, its stack and the live page tables.
            _ => RegionKind::Reserved,
        };
        Region::new(PhysRange::new(region.start, region.end), kind)
    });
    map.chain(LOW_MEMORY.map(|(start, end)| Region::reserved(PhysRange::new(start, end))))
}

/// Where physical address 0 is mapped, for `Config::at_offset`.
pub fn direct_map(info: &BootInfo) -> usize {
    info.physical_memory_offset.into_option().expect("physical memory is not mapped") as usize
}
