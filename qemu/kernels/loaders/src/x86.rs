//! The scenarios. They run with the first 4 GiB identity-mapped, as the loader left them.

use core::{iter, ptr, slice};

use bootloader::BootInfo;
use bootloader::bootinfo::{FrameRange, MemoryMap, MemoryRegion, MemoryRegionType as Type};
use framewright::map::{self, Region, RegionKind};
use framewright::{Config, Frames, KIB, MIB, PhysAddr, PhysRange};
use machine::arch::START_PAGE;
use machine::{Boot, Machine};
use multiboot2::BootInformation;

use crate::MEMORY;

fn start(regions: &mut [Region]) -> &'static Frames<Machine> {
    // SAFETY: the map is the machine's own, and its RAM is identity-mapped.
    unsafe { MEMORY.init(regions, Config::at_offset(0)) }.unwrap();
    MEMORY.frames()
}

fn take_all(frames: &Frames<Machine>) -> impl Iterator<Item = PhysAddr> {
    iter::from_fn(|| frames.request(1).alloc_raw().ok())
}

pub fn low_memory(boot: Boot) {
    let frames = start(boot.regions);
    let _start_page = frames.claim(PhysRange::at(START_PAGE, 4 * KIB)).unwrap();
    // SAFETY: nothing below writes to a frame.
    unsafe { frames.reclaim(RegionKind::BootloaderReclaimable) };
    let lowest = take_all(frames).min().expect("there is RAM");
    assert!(lowest.get() >= MIB.get(), "{lowest} was handed out");
}

pub fn symbols(boot: Boot) {
    const SYMBOLS_AND_STRINGS: [u32; 2] = [2, 3];
    let info = boot.regions.iter().find(|it| it.kind() == RegionKind::BootloaderReclaimable);
    let info = ptr::with_exposed_provenance(info.unwrap().range().start().get() as usize);
    // SAFETY: the first region of this kind is the boot information, and it is never reclaimed.
    let info = unsafe { BootInformation::load(info) }.unwrap();
    let checksum = || {
        let tables = info.elf_sections_tag().expect("GRUB passes the sections").sections();
        let tables = tables.filter(|section| SYMBOLS_AND_STRINGS.contains(&section.sh_type));
        let bytes = tables.flat_map(|table| {
            let start = ptr::with_exposed_provenance::<u8>(table.sh_addr as usize);
            // SAFETY: GRUB loaded the table there, and nothing writes to it while it is read.
            unsafe { slice::from_raw_parts(start, table.sh_size as usize) }
        });
        bytes.map(|&byte| u64::from(byte)).sum::<u64>()
    };
    let before = checksum();
    assert!(before > 100_000, "the kernel has no symbols");

    let frames = start(boot.regions);
    for frame in take_all(frames) {
        // SAFETY: the frame is held and mapped.
        unsafe { frames.to_virt(frame).unwrap().write_bytes(0xcc, 4096) };
    }
    assert_eq!(checksum(), before);
}

/// That loader builds only on nightly Rust, so its map is made here, with its own types.
pub fn bootloader_0_9() {
    let mib = |index: u64| PhysRange::at(index << 20, MIB);
    let types = [
        Type::Usable,
        Type::InUse,
        Type::Reserved,
        Type::AcpiReclaimable,
        Type::AcpiNvs,
        Type::BadMemory,
        Type::Kernel,
        Type::KernelStack,
        Type::PageTable,
        Type::Bootloader,
        Type::FrameZero,
        Type::BootInfo,
        Type::Package,
        Type::Usable,
    ];
    let mut entries = MemoryMap::new();
    for (range, region_type) in (0..).map(mib).zip(types) {
        let range = FrameRange::new(range.start().get(), range.end().get());
        entries.add_region(MemoryRegion { range, region_type });
    }
    let info = BootInfo::new(entries, None, 0, 1 << 40);
    assert_eq!(recipes::bootloader_0_9::direct_map(&info), 1 << 40);

    let mut regions = [Region::default(); 16];
    regions.iter_mut().zip(recipes::bootloader_0_9::regions(&info)).for_each(|(to, it)| *to = it);
    assert!(regions.contains(&Region::new(mib(3), RegionKind::AcpiReclaimable)));
    let usable = map::usable(&mut regions, 4 * KIB).map(Region::range);
    assert!(usable.eq([PhysRange::at(START_PAGE, 4 * KIB), mib(13)]));
}
