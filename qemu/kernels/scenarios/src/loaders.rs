//! What each loader's map must keep from the allocator, and what comes back later.

use alloc::vec::Vec;
use core::iter;

use framewright::map::{Region, RegionKind};
use framewright::{MIB, PhysRange};
use machine::{Boot, paging, println};

use crate::harness::{self, free_frames, leaves_no_trace};
use crate::scenario::{Scenario, early};
use crate::start_up::usable_frames;
use crate::{FRAMES, heap};

pub const SCENARIOS: &[Scenario] = early![
    loader_memory_is_kept_until_it_is_reclaimed,
    loader_ramdisk_survives_all_ram_being_overwritten,
];

/// Overwrites every free frame, after checking that it lies in none of `off_limits`.
fn overwrite_free_ram(off_limits: &[PhysRange]) {
    let mut taken = Vec::with_capacity(FRAMES.stats().total.get() as usize);
    taken.extend(iter::from_fn(|| FRAMES.alloc().ok()));
    for frame in &taken {
        let (start, end) = (frame.start(), frame.range().end());
        let clash = off_limits.iter().find(|range| range.start() < end && start < range.end());
        assert_eq!(clash, None, "{start} was handed out");
        // SAFETY: the frame is owned and mapped.
        unsafe { paging::to_virt::<[u64; 512]>(start).write_bytes(0xcc, 1) };
    }
}

fn ranges(regions: &[Region], wanted: impl Fn(RegionKind) -> bool) -> Vec<PhysRange> {
    regions.iter().filter(|region| wanted(region.kind())).map(|region| region.range()).collect()
}

fn loader_memory_is_kept_until_it_is_reclaimed(boot: Boot) {
    const KINDS: [RegionKind; 2] = [RegionKind::BootloaderReclaimable, RegionKind::AcpiReclaimable];
    let at_first = ranges(boot.regions, |kind| kind != RegionKind::Usable);
    let for_good =
        ranges(boot.regions, |kind| kind != RegionKind::Usable && !KINDS.contains(&kind));
    let reclaimable = ranges(boot.regions, |kind| KINDS.contains(&kind));
    let bytes: u64 = reclaimable.iter().map(|range| range.size().get()).sum();
    assert!(bytes > 0 && (boot.loader != "UEFI" || bytes > (8 * MIB).get()));
    let mut afterwards: Vec<_> = boot.regions.to_vec();
    for region in afterwards.iter_mut().filter(|region| KINDS.contains(&region.kind())) {
        *region = Region::usable(region.range());
    }
    let expected = usable_frames(&mut afterwards) - usable_frames(boot.regions);

    harness::start(boot.regions);
    leaves_no_trace(|| overwrite_free_ram(&at_first));

    let before = free_frames();
    // SAFETY: the kernel has its own stack, page tables and descriptor tables, and reads no ACPI.
    let reclaim = || KINDS.map(|kind| unsafe { FRAMES.reclaim(kind) }.get()).iter().sum::<u64>();
    let reclaimed = reclaim();
    println!("{} regions; {reclaimed} frames reclaimed", boot.regions.len());
    assert!(reclaimed == expected && expected > 0, "the map has {expected} to reclaim");
    assert_eq!((free_frames().get(), reclaim()), (before.get() + reclaimed, 0));
    leaves_no_trace(|| {
        overwrite_free_ram(&for_good);
        heap::heap_survives_churn();
    });
}

/// The runner passes 64 KiB of one word as the ramdisk. The firmware and the device tree must
/// survive too, or the machine would not switch off.
fn loader_ramdisk_survives_all_ram_being_overwritten(boot: Boot) {
    let off_limits = ranges(boot.regions, |kind| kind != RegionKind::Usable);
    harness::start(boot.regions);
    leaves_no_trace(|| overwrite_free_ram(&off_limits));

    let mut candidates = off_limits.iter().filter(|range| range.size().get() == 64 << 10);
    let intact = candidates.any(|range| {
        // SAFETY: reserved memory in the direct map, which is only read.
        let words = unsafe { &*paging::to_virt::<[[u8; 8]; 8192]>(range.start()) };
        words.iter().all(|word| word == b"ramdisk!")
    });
    assert!(intact, "no intact ramdisk in {off_limits:?}");
}
