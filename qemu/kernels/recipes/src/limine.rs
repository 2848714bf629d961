//! Limine. The kernel declares a `MemoryMapRequest` and an `HhdmRequest`.

use framewright::PhysRange;
use framewright::map::{Region, RegionKind};
use limine::memory_map::EntryType;
use limine::response::{HhdmResponse, MemoryMapResponse};

/// The map. The kernel and its modules have a type of their own, which counts as reserved.
///
/// The boot stack, the page tables, the GDT and every response lie in bootloader-reclaimable memory,
/// and parked CPUs wait there. Be done with all of them, on every CPU, before
/// `reclaim(RegionKind::BootloaderReclaimable)`. Check that ACPI memory is in the direct map before
/// reclaiming it.
pub fn regions(map: &MemoryMapResponse) -> impl Iterator<Item = Region> {
    map.entries().iter().map(|entry| {
        // SAFETY: `EntryType` is a transparent wrapper of the protocol's type number.
        let kind = unsafe { core::mem::transmute::<EntryType, u64>(entry.entry_type) };
        Region::new(PhysRange::at(entry.base, entry.length), RegionKind::from_limine(kind))
    })
}

/// Where physical address 0 is mapped, for `Config::at_offset`.
pub fn direct_map(hhdm: &HhdmResponse) -> usize {
    hhdm.offset() as usize
}
