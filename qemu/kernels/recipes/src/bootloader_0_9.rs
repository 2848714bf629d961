//! `bootloader` 0.9, with its feature `map_physical_memory`.

use bootloader::BootInfo;
use bootloader::bootinfo::MemoryRegionType;
use framewright::PhysRange;
use framewright::map::{Region, RegionKind};

/// The first MiB, to which a PC's firmware may write. The page at 0x8000 is left: claim it to start
/// the other CPUs there.
const LOW_MEMORY: [(u64, u64); 2] = [(0, 0x8000), (0x9000, 0x10_0000)];

/// The map, less low memory. The kernel, its stack, the page tables and the boot information have
/// types of their own, which count as reserved.
pub fn regions(info: &BootInfo) -> impl Iterator<Item = Region> {
    let map = info.memory_map.iter().map(|region| {
        let kind = match region.region_type {
            MemoryRegionType::Usable => RegionKind::Usable,
            MemoryRegionType::AcpiReclaimable => RegionKind::AcpiReclaimable,
            MemoryRegionType::AcpiNvs => RegionKind::AcpiNvs,
            MemoryRegionType::BadMemory => RegionKind::Bad,
            // `Bootloader` holds the descriptor table that is still loaded.
            _ => RegionKind::Reserved,
        };
        Region::new(PhysRange::new(region.range.start_addr(), region.range.end_addr()), kind)
    });
    map.chain(LOW_MEMORY.map(|(start, end)| Region::reserved(PhysRange::new(start, end))))
}

/// Where physical address 0 is mapped, for `Config::at_offset`.
pub fn direct_map(info: &BootInfo) -> usize {
    info.physical_memory_offset as usize
}
