//! Multiboot2, as with GRUB.

use framewright::PhysRange;
use framewright::map::{Region, RegionKind};
use multiboot2::BootInformation;

/// The first MiB, to which a PC's firmware may write. The page at 0x8000 is left: claim it to start
/// the other CPUs there.
const LOW_MEMORY: [(u64, u64); 2] = [(0, 0x8000), (0x9000, 0x10_0000)];

/// ELF's flag for a section that is part of the running image.
const SHF_ALLOC: u64 = 2;

/// The map, less low memory, the kernel, its symbols, its modules and the boot information: GRUB calls
/// them all usable. The boot information, at physical address `address`, and the symbols that it
/// points to come back with `reclaim(RegionKind::BootloaderReclaimable)`.
pub fn regions(
    info: &BootInformation,
    address: u64,
    kernel: PhysRange,
) -> impl Iterator<Item = Region> {
    let map = info.memory_map_tag().expect("no Multiboot2 memory map").memory_areas();
    let modules = info.module_tags().map(|module| {
        PhysRange::new(u64::from(module.start_address()), u64::from(module.end_address()))
    });
    // GRUB also loads the sections outside the image, such as the symbol table, wherever it likes.
    let sections = (info.elf_sections_tag().into_iter().flat_map(|tag| tag.sections()))
        .filter(|section| section.sh_flags & SHF_ALLOC == 0 && section.sh_addr != 0)
        .map(|section| PhysRange::at(section.sh_addr, section.sh_size));
    let information = PhysRange::at(address, info.total_size() as u64);
    let loaders = [information].into_iter().chain(sections);
    map.iter()
        .map(|area| {
            let kind = RegionKind::from_multiboot2(area.typ().into());
            Region::new(PhysRange::at(area.start_address(), area.size()), kind)
        })
        .chain(modules.chain([kernel]).map(Region::reserved))
        .chain(LOW_MEMORY.map(|(start, end)| Region::reserved(PhysRange::new(start, end))))
        .chain(loaders.map(|range| Region::new(range, RegionKind::BootloaderReclaimable)))
}
