//! Ways to start the allocator, and what it makes of the machine's map.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::{iter, ptr};

use framewright::map::{self, Region, RegionKind};
use framewright::platform::Local;
use framewright::{Frames, GIB, InitError, KIB, MIB, PhysRange};
use machine::paging::{self, BOOT_CEILING, DIRECT_MAP};
use machine::{Boot, Machine, cpu, fault, println};

use crate::harness::{self, free_frames, leaves_no_trace};
use crate::pattern::{Block, FRAME, Stamped};
use crate::scenario::{Scenario, early};
use crate::{FRAMES, MEMORY, heap, smp};

pub const SCENARIOS: &[Scenario] = early![
    frames_cover_the_ram,
    frames_above_the_mapped_ceiling_stay_untouched,
    frames_are_added_after_the_start,
    frames_keep_their_metadata_where_they_are_told,
    heap_works_before_init,
    smp_start_with_the_mmu_off_then_rebase_and_promote,
    #[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
    heap_never_takes_frame_0_for_null,
];

pub fn usable_frames(regions: &mut [Region]) -> u64 {
    map::usable(regions, 4 * KIB).map(|region| region.range().size().get() / FRAME).sum()
}

fn frames_cover_the_ram(boot: Boot) {
    let installed = harness::installed_ram(&boot);
    let usable = usable_frames(boot.regions) * FRAME;
    let loaders = boot.regions.iter().filter(|it| it.kind() == RegionKind::BootloaderReclaimable);
    let for_later: u64 = loaders.map(|region| region.range().size().get()).sum();
    harness::start(boot.regions);
    let stats = FRAMES.stats();
    println!("installed {installed}, usable {usable}, {stats:?}");
    // The image with its stacks, the firmware and the device tree account for the difference.
    let resident = if boot.loader == "UEFI" { 16 * MIB } else { 5 * MIB };
    assert!(usable <= installed && usable + for_later >= installed - resident.get());
    let unaccounted = usable.checked_sub(stats.total.get() * FRAME).expect("more frames than RAM");
    assert!(unaccounted <= stats.metadata.get().next_multiple_of(FRAME));
    if installed >= GIB.get() {
        assert!(stats.metadata.get() * 2 <= usable / FRAME * 17, "over 8.5 bytes a frame");
    }
    leaves_no_trace(|| {
        for zone in FRAMES.zones().filter(|zone| zone.free.get() > 0) {
            let frame = FRAMES.request(1).anywhere().below(zone.range.end()).alloc().unwrap();
            assert!(frame.start() >= zone.range.start(), "a lower zone was used first");
            drop(frame.as_ptr().map(|_| Stamped::new(frame, 0)));
        }
    });
}

/// Only the first 4 GiB are in the page tables, so touching anything higher is a page fault.
fn frames_above_the_mapped_ceiling_stay_untouched(boot: Boot) {
    // SAFETY: nothing outside the image is in use yet.
    unsafe { paging::enable() };
    // SAFETY: reads RAM, if it is mapped.
    assert_eq!(unsafe { fault::try_read(DIRECT_MAP + BOOT_CEILING.get()) }, None);
    let config = harness::config(DIRECT_MAP).mapped_below(BOOT_CEILING);
    // SAFETY: the map is the machine's own, and the direct map covers it up to the ceiling.
    unsafe { MEMORY.init(boot.regions, config) }.unwrap();
    harness::finish_start();
    assert!(FRAMES.stats().total.get() * FRAME > (127 * GIB).get());

    leaves_no_trace(|| {
        heap::heap_survives_churn();
        let high = FRAMES.request_page(GIB).anywhere().alloc().unwrap();
        assert!(high.start() >= BOOT_CEILING && high.as_ptr().is_none());
        assert!(FRAMES.request(1).zeroed().alloc().unwrap().start() < BOOT_CEILING);

        // With all mapped RAM taken, the heap and plain requests fail rather than go higher.
        let mut mapped = Vec::with_capacity(8192);
        for frames in [512, 1] {
            mapped.extend(iter::from_fn(|| FRAMES.request(frames).mapped().alloc().ok()));
        }
        assert!(mapped.iter().all(|run| run.range().end() <= BOOT_CEILING));
        assert!(Block::new(1 << 20, 8, 1).is_none());
        assert!(FRAMES.alloc().is_err());
        assert!(FRAMES.request(1).anywhere().alloc().unwrap().start() >= BOOT_CEILING);

        let ceiling = paging::map_all_ram(boot.regions);
        // SAFETY: all RAM is now in the direct map.
        unsafe { FRAMES.raise_ceiling(ceiling) };
        let block = Block::new(1 << 20, 8, 1).expect("the heap grows above the old ceiling");
        assert!(block.address() as u64 >= DIRECT_MAP + BOOT_CEILING.get());
        assert!(high.as_ptr().is_some());
    });
}

fn frames_are_added_after_the_start(boot: Boot) {
    let largest = map::usable(boot.regions, 4 * KIB).max_by_key(|region| region.range().size());
    let end = largest.unwrap().range().end().get() & !((2 << 20) - 1);
    let late = PhysRange::at(end - (16 * MIB).get(), 16 * MIB);
    let mut first: Vec<_> = boot.regions.iter().copied().chain([Region::reserved(late)]).collect();
    harness::start(&mut first);
    let before = free_frames();
    assert!(FRAMES.claim(PhysRange::at(late.start(), 4 * KIB)).is_err());

    // SAFETY: the range is RAM that nothing uses, and is mapped.
    let added = unsafe { FRAMES.add(&mut [Region::new(late, RegionKind::Usable)]) }.unwrap();
    assert!(added.get() > 4000, "only {added} frames");
    assert!(free_frames().get() > before.get() + 4000);
    leaves_no_trace(crate::frames::frames_can_all_be_taken_and_merge_again);
}

fn frames_keep_their_metadata_where_they_are_told(boot: Boot) {
    #[repr(align(4096))]
    struct Metadata([u8; 256 << 10]);
    static mut METADATA: Metadata = Metadata([0; _]);

    let config = harness::config(DIRECT_MAP);
    let needed = Frames::<Machine>::metadata_needed(boot.regions, &config).get() as usize;
    let usable = usable_frames(boot.regions);
    assert!(needed <= size_of::<Metadata>());
    // SAFETY: nothing outside the image is in use yet. The map is the machine's own, the direct map
    // covers it, and nothing else names the metadata.
    unsafe {
        paging::enable();
        let memory = |size| ptr::slice_from_raw_parts_mut((&raw mut METADATA.0).cast(), size);
        let refusal = MEMORY.init(boot.regions, config.metadata(memory(needed / 2)));
        assert!(matches!(refusal, Err(InitError::MetadataDoesNotFit { .. })), "{refusal:?}");
        MEMORY.init(boot.regions, config.metadata(memory(needed))).unwrap();
    }
    harness::finish_start();
    assert_eq!(FRAMES.stats().total.get(), usable);
    leaves_no_trace(crate::frames::frames_can_all_be_taken_and_merge_again);
}

fn heap_works_before_init(boot: Boot) {
    let mut regions = boot.regions.to_vec();
    let boxed = Box::new(0x1234_5678_u64);
    let mut grown = Block::new(100, 64, 7).unwrap();
    assert!(Block::new(1 << 20, 8, 0).is_none(), "the boot heap is small");
    assert!(MEMORY.stats().boot.used.get() >= 108);
    assert!(FRAMES.alloc().is_err());

    harness::start(&mut regions);
    leaves_no_trace(|| {
        let after = Block::new(1 << 20, 8, 9).unwrap();
        // SAFETY: a second start is refused before it touches anything.
        let again = unsafe { MEMORY.init(&mut regions, harness::config(DIRECT_MAP)) };
        assert!(matches!(again, Err(InitError::AlreadyStarted)));
        assert!(grown.resize(200_000));
        assert_eq!(*boxed, 0x1234_5678);
        drop((regions, boxed, grown, after));
    });
    assert_eq!(MEMORY.stats().boot.used.get(), 0);
}

/// While AArch64's MMU is off, drops what its caches hold of the usable RAM, where the metadata lies.
/// The other architectures' caches stay coherent.
fn invalidate_ram(regions: &mut [Region]) {
    assert!(!paging::is_enabled());
    for _region in map::usable(regions, 4 * KIB) {
        #[cfg(target_arch = "aarch64")]
        // SAFETY: the MMU is off, so nothing that is needed has been written to a cache.
        unsafe {
            machine::arch::invalidate_data_cache(_region.range());
        }
    }
}

/// x86-64 has no 64-bit mode without paging, so there the start is identity-mapped instead.
fn smp_start_with_the_mmu_off_then_rebase_and_promote(boot: Boot) {
    assert!(!paging::is_enabled() && cpu::count() > 1);
    invalidate_ram(boot.regions);
    let mut early = Frames::<Local<Machine>>::new();
    // SAFETY: the map is the machine's own, and every address is its own virtual address.
    unsafe { early.init(boot.regions, harness::config(0)) }.unwrap();
    let run = early.request(3).zeroed().alloc().unwrap();
    let identity = run.as_ptr().unwrap().cast::<u64>();
    assert_eq!(identity.addr().get() as u64, run.start().get());
    // SAFETY: the run is owned.
    unsafe { identity.write_volatile(0xb007) };
    let address = run.into_raw();
    drop(early.alloc().unwrap());
    invalidate_ram(boot.regions);

    // SAFETY: the allocator is rebased before its next use, and `identity` is not used again.
    unsafe {
        paging::enable();
        assert_eq!(fault::try_read(address.get()), None, "RAM is still identity-mapped");
        early.rebase(paging::to_virt(0.into()));
    }
    assert!(MEMORY.adopt(early).is_ok());
    harness::finish_start();

    // SAFETY: the run from before the switch, which has no other owner.
    let run = unsafe { FRAMES.run_from_raw(address, 3) }.unwrap();
    // SAFETY: the run is owned.
    assert_eq!(unsafe { run.as_ptr().unwrap().cast::<u64>().read_volatile() }, 0xb007);
    drop(run);
    leaves_no_trace(smp::smp_blocks_pass_between_cpus);
}

/// Stays on the loader's identity map, where frame 0 has the address of a null pointer.
#[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
fn heap_never_takes_frame_0_for_null(boot: Boot) {
    // The recipe keeps the first MiB back, which a kernel's own might not.
    let mut regions = boot.regions.to_vec();
    regions
        .retain(|region| region.kind() == RegionKind::Usable || region.range().end() > MIB.into());
    assert_eq!(map::usable(&mut regions, 4 * KIB).next().unwrap().range().start().get(), 0);
    // SAFETY: the map is the machine's own, and every address is its own virtual address.
    unsafe { MEMORY.init(&mut regions, harness::config(0)) }.unwrap();
    harness::finish_start();
    leaves_no_trace(|| {
        let mut blocks = Vec::with_capacity(16_384);
        for size in [4096, 3000, 512] {
            let failures = MEMORY.stats().failures;
            blocks.extend(iter::from_fn(|| Block::new(size, 8, 0xee)));
            assert_eq!(MEMORY.stats().failures, failures + 1, "null was not a failure");
            assert!(blocks.iter().any(|block| block.address() < 0x8000), "low RAM went unused");
            let start_page = 0x8000 - size + 1..0x9000;
            assert!(!blocks.iter().any(|block| start_page.contains(&block.address())));
            blocks.clear();
            blocks.reserve(65_536);
        }
    });
}
