//! Multiboot2, as with GRUB.

use framewright::PhysRange;
use framewright::map::{Region, RegionKind};
use multiboot2::BootInformation;

/// The map, less the kernel, its modules and the boot information: GRUB calls all three usable.
/// The boot information, at physical address `address`, comes back with
/// `reclaim(RegionKind::BootloaderReclaimable)`.
pub fn regions(
    info: &BootInformation,
    address: u64,
    kernel: PhysRange,
) -> impl Iterator<Item = Region> {
    let map = info.memory_map_tag().expect("no Multiboot2 memory map").memory_areas();
    let modules = info.module_tags().map(|module| {
        PhysRange::new(u64::from(module.start_address()), u64::from(module.end_address()))
    });
    let information = PhysRange::at(address, info.total_size() as u64);
    map.iter()
        .map(|area| {
            let kind = RegionKind::from_multiboot2(area.typ().into());
            Region::new(PhysRange::at(area.start_address(), area.size()), kind)
        })
        .chain(modules.chain([kernel]).map(Region::reserved))
        .chain([Region::new(information, RegionKind::BootloaderReclaimable)])
}
