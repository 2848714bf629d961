//! A value of the kernel's own for each frame.

use alloc::vec::Vec;
use core::iter;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use framewright::map::{self, Region};
use framewright::{FrameData, GIB, KIB, MIB, PhysRange, Stress};
use machine::{Boot, cpu, println};

use crate::FRAMES;
use crate::harness::{self, leaves_no_trace};
use crate::pattern::FRAME;
use crate::scenario::{Scenario, early, scenarios};

pub const SCENARIOS: &[Scenario] = scenarios![
    frame_data_has_an_entry_for_every_frame,
    frame_data_is_shared_by_all_cpus,
    frame_data_gives_every_frame_back_whichever_allocation_fails,
];
pub const EARLY_SCENARIOS: &[Scenario] = early![frame_data_skips_holes_and_covers_added_ram];

fn each_frame(range: PhysRange) -> impl Iterator<Item = u64> + Clone {
    (range.start().get()..range.end().get()).step_by(FRAME as usize)
}

fn frame_data_has_an_entry_for_every_frame() {
    let data = FrameData::<[AtomicU64; 3], _>::new(FRAMES);
    assert!(data.size().get() == 0 && data.get(FRAMES.alloc().unwrap().start()).is_none());
    data.cover_ram().unwrap();
    let mut all = Vec::with_capacity(FRAMES.stats().total.get() as usize);
    all.extend(iter::from_fn(|| FRAMES.alloc().ok()));
    let entries = all.iter().map(|run| (run.start().get(), data.get(run.start()).unwrap()));
    for (address, entry) in entries.clone() {
        assert!(entry.iter().all(|word| word.swap(address, Relaxed) == 0));
    }
    for (address, entry) in entries {
        assert!(entry.iter().all(|word| word.load(Relaxed) == address));
    }
}

/// The CPUs also race to make the entries.
fn frame_data_is_shared_by_all_cpus() {
    let data = FrameData::<[AtomicU64; 16], _>::new(FRAMES);
    let frames = each_frame(FRAMES.zones().max_by_key(|zone| zone.total).unwrap().range);
    cpu::on_all(|_| {
        frames.clone().for_each(|it| _ = data.get_or_insert(it).unwrap()[15].fetch_add(1, Relaxed));
    });
    let cpus = cpu::count() as u64;
    assert!(cpus > 1 && frames.clone().all(|it| data.get(it).unwrap()[15].load(Relaxed) == cpus));
}

fn frame_data_gives_every_frame_back_whichever_allocation_fails() {
    let fails = |&nth: &u64| {
        let mut has_failed = false;
        leaves_no_trace(|| {
            let data = FrameData::<AtomicU64, _>::new(FRAMES);
            FRAMES.set_stress(Stress::FailNth(nth));
            has_failed = data.cover_ram().is_err();
            assert_eq!(FRAMES.set_stress(Stress::Off) == Stress::Off, has_failed);
            assert!(!has_failed || data.size().get() == (nth - 1) * FRAME);
        });
        has_failed
    };
    assert!((1..).take_while(fails).count() > 28);
}

/// Starts on the two ends of 6 GiB, and adds a part of the middle.
fn frame_data_skips_holes_and_covers_added_ram(boot: Boot) {
    let usable: Vec<_> = map::usable(boot.regions, 4 * KIB).map(Region::range).collect();
    let (first, last) = (usable[0].start(), usable[usable.len() - 1].end());
    let hole = PhysRange::new(first + 32 * MIB, last.get() - (32 * MIB).get());
    let late = PhysRange::at(first + GIB, 16 * MIB);
    let mut ends: Vec<_> = boot.regions.iter().copied().chain([Region::reserved(hole)]).collect();
    harness::start(&mut ends);

    let data = FrameData::<AtomicU64, _>::new(FRAMES);
    data.cover_ram().unwrap();
    println!("{} of entries, around a hole of {}", data.size(), hole.size());
    assert!(hole.size() > 5 * GIB && data.size() <= 160 * KIB);
    assert!(data.get(late.start()).is_none());
    data.get(last.get() - 1).unwrap().store(7, Relaxed);

    // SAFETY: the range is RAM that nothing uses, and is mapped.
    unsafe { FRAMES.add(&mut [Region::usable(late)]) }.unwrap();
    data.cover_ram().unwrap();
    let frame = FRAMES.claim(PhysRange::at(late.start() + 8 * MIB, 4 * KIB)).unwrap();
    assert_eq!(data.get(frame.start()).unwrap().load(Relaxed), 0);
    assert_eq!(data.get(last.get() - 1).unwrap().load(Relaxed), 7);
}
