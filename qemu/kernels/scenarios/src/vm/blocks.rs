//! Blocks from scattered frames, frames that are held already, and the heap's fallback.

use alloc::alloc::{GlobalAlloc, Layout};
use alloc::vec::Vec;
use core::slice;

use fastrand::Rng;
use framewright::platform::Platform;
use framewright::vm::{Access, Block};
use framewright::{Bytes, GIB, KIB, MIB, PhysAddr};
use machine::{Machine, cpu, fault, println};

use super::{SPACE, fail_each_allocation, hold_every_second_frame, missing_levels, read};
use crate::harness::free_frames;
use crate::pattern::FRAME;
use crate::scenario::{Scenario, with_space};
use crate::{FRAMES, MEMORY};

pub const SCENARIOS: &[Scenario] = with_space![
    vmalloc_serves_a_third_of_ram_with_every_second_frame_held,
    vmalloc_takes_1g_2m_and_4k_pages,
    vmalloc_grows_and_shrinks_without_a_copy,
    vmalloc_gives_every_frame_back_whichever_allocation_fails,
    vmalloc_maps_frames_that_are_held,
    vmalloc_backs_the_heap_when_no_run_is_left,
    vmalloc_faults_on_another_cpu_after_the_shootdown,
    vmalloc_survives_churn_on_every_cpu,
];

fn words(block: &mut [u8]) -> impl Iterator<Item = (u64, &mut u64)> {
    // SAFETY: any bytes make a valid word.
    let words = unsafe { block.align_to_mut::<u64>() }.1;
    (1_u64..).map(|index| index.wrapping_mul(0x9e37_79b9_7f4a_7c15)).zip(words)
}

/// Gives every word a value of its own.
fn fill(block: &mut [u8], seed: u64) {
    words(block).for_each(|(value, word)| *word = value ^ seed);
}

fn is_filled(block: &mut [u8], seed: u64) -> bool {
    words(core::hint::black_box(block)).all(|(value, word)| *word == value ^ seed)
}

fn address(block: &[u8]) -> u64 {
    block.as_ptr().addr() as u64
}

fn frames_of(block: &[u8]) -> Vec<PhysAddr> {
    block.chunks(FRAME as usize).map(|page| SPACE.translate(address(page)).unwrap()).collect()
}

fn vmalloc_serves_a_third_of_ram_with_every_second_frame_held() {
    let size = FRAMES.stats().total.get() / 3 * FRAME;
    let held = hold_every_second_frame();
    let mut block = SPACE.vmalloc(size).unwrap();
    println!("{block:?}: {}", SPACE.stats());
    assert!(words(&mut block).all(|(_, word)| *word == 0));
    fill(&mut block, 1);
    assert!(is_filled(&mut block, 1));
    // The bytes are in the frames that the tables name, and none of those is a held one.
    for page in block.chunks(FRAME as usize) {
        let frame = SPACE.translate(address(page)).unwrap();
        assert!(frame.get().is_multiple_of(2 * FRAME));
        // SAFETY: the frame is the block's, and is only read.
        assert!(page[..64] == unsafe { FRAMES.to_virt(frame).unwrap().cast::<[u8; 64]>().read() });
    }
    assert_eq!([address(&block) - 8, address(&block) + size].map(read), [None, None]);
    drop((block, held));
}

fn vmalloc_takes_1g_2m_and_4k_pages() {
    // Mapping held frames touches none of them, so the host need not back a gibibyte.
    let free = free_frames().get();
    let run = [FRAMES.request_page(GIB).alloc().unwrap()];
    let mapping = SPACE.map_runs(&run, Access::ReadWrite).unwrap();
    let last = mapping.as_ptr().addr().get() as u64 + GIB.get() - 8;
    // SAFETY: the last word of the run, by both its addresses.
    unsafe {
        assert!(fault::try_write(last, 77));
        let direct = FRAMES.to_virt((run[0].range().end().get() - 8).into()).unwrap();
        assert_eq!(direct.cast::<u64>().read_volatile(), 77);
    }
    drop(mapping);
    assert_eq!(read(last), None);
    drop(run);
    assert_eq!(free_frames().get(), free);

    let mut block = SPACE.vmalloc(16 * MIB + 8 * KIB).unwrap();
    fill(&mut block, 2);
    // Small pages would need nine tables.
    let tables_and_records = free - free_frames().get() - 4098;
    assert!((1..9).contains(&tables_and_records), "{tables_and_records}");
    for huge in frames_of(&block).chunks_exact(512) {
        assert!(huge[0].get() % (2 << 20) == 0 && huge[511] == huge[0] + 511 * (4 * KIB));
    }
    assert!(is_filled(&mut block, 2));
}

fn vmalloc_grows_and_shrinks_without_a_copy() {
    let mut block = SPACE.vmalloc(12 * KIB).unwrap();
    let first = address(&block);
    block.resize(5 * MIB).unwrap();
    assert_eq!(address(&block), first);
    fill(&mut block, 3);

    let (frames, _neighbour) = (frames_of(&block), SPACE.vmalloc(1).unwrap());
    block.resize(9 * MIB).unwrap();
    SPACE.flush();
    assert!(address(&block) != first && read(first).is_none());
    assert!(frames_of(&block).starts_with(&frames) && is_filled(&mut block[..5 << 20], 3));

    // This end lies inside a huge page.
    let (size, free) = (3 << 20, free_frames().get());
    block.resize(size).unwrap();
    assert!(free_frames().get() >= free + 1535);
    assert!(frames.starts_with(&frames_of(&block)) && is_filled(&mut block, 3));
    assert_eq!(read(address(&block) + size), None);
}

fn vmalloc_gives_every_frame_back_whichever_allocation_fails() {
    // The first 2 MiB have their table for good, so the others start beyond them.
    let _filler = SPACE.vmalloc(2 * MIB - 40 * KIB).unwrap();
    assert!(fail_each_allocation(|| SPACE.vmalloc(80 * KIB)) > 20 + missing_levels().min(1));
    assert!(fail_each_allocation(|| SPACE.vmalloc(4 * MIB + 8 * KIB)) > 3);
    let runs = [(); 12].map(|()| FRAMES.alloc().unwrap());
    assert!(fail_each_allocation(|| SPACE.map_runs(&runs, Access::ReadWrite)) >= 1);

    for must_move in [false, true] {
        let mut block = SPACE.vmalloc(8 * KIB).unwrap();
        let _neighbour = must_move.then(|| SPACE.vmalloc(4 * KIB).unwrap());
        let first = address(&block);
        fill(&mut block, 4);
        let failures = fail_each_allocation(|| {
            let outcome = block.resize(80 * KIB);
            assert!(outcome.is_ok() || address(&block) == first && block.len() == 8192);
            assert!(is_filled(&mut block[..8192], 4));
            outcome
        });
        assert!(failures >= 18 + missing_levels() && (address(&block) != first) == must_move);
    }

    // A shrink takes a table and a record, and succeeds without them.
    for nth in 1..=3 {
        let mut block = SPACE.vmalloc(4 * MIB).unwrap();
        fill(&mut block[..1 << 20], 5);
        FRAMES.set_stress(framewright::Stress::FailNth(nth));
        block.resize(MIB).unwrap();
        FRAMES.set_stress(framewright::Stress::Off);
        assert!(is_filled(&mut block, 5));
    }
}

fn vmalloc_maps_frames_that_are_held() {
    let [low, high] = [(); 2].map(|()| FRAMES.request(1).zeroed().alloc().unwrap());
    let ring = SPACE.map_runs([&high, &low, &high], Access::ReadWrite).unwrap();
    let view = SPACE.map_runs([&high], Access::ReadOnly).unwrap();
    let [start, seen] = [&ring, &view].map(|it| it.as_ptr().addr().get() as u64);
    // SAFETY: the frames are held.
    unsafe { assert!(fault::try_write(start, 9) && !fault::try_write(seen, 10)) };
    assert_eq!([start + FRAME, start + 2 * FRAME, seen].map(read), [Some(0), Some(9), Some(9)]);
    drop(ring);
    assert_eq!([start, seen].map(read), [None, Some(9)]);
}

fn vmalloc_backs_the_heap_when_no_run_is_left() {
    let heap = &MEMORY;
    let [small, large] = [64 << 10, 4 << 20].map(|size| Layout::from_size_align(size, 8).unwrap());
    let _held = hold_every_second_frame();
    // SAFETY: each block is used within its layout, and freed with it. The tables are left alone.
    unsafe {
        assert!(heap.alloc(small).is_null());
        heap.fall_back_to(&SPACE);
        let block = heap.alloc(small);
        fill(slice::from_raw_parts_mut(block, small.size()), 6);
        let block = heap.realloc(block, small, large.size());
        assert!(is_filled(slice::from_raw_parts_mut(block, small.size()), 6));

        let masked = Machine::masked(|| heap.alloc(small));
        assert!(!masked.is_null());
        SPACE.with_tables(|_: &mut super::arch::Tables| {
            assert!(heap.alloc(small).is_null());
            heap.dealloc(masked, small);
        });
        heap.dealloc(block, large);
    }
}

fn vmalloc_faults_on_another_cpu_after_the_shootdown() {
    assert!(cpu::count() > 1);
    // Flushed page by page, as a whole, and as a huge page.
    for size in [4 * KIB, 400 * KIB, 2 * MIB] {
        let mut block = SPACE.vmalloc(size).unwrap();
        let last = address(&block) + size.get() - 8;
        block.fill(0x11);
        cpu::on_all(|_| assert_eq!(read(last), Some(0x1111_1111_1111_1111)));
        drop(block);
        SPACE.flush();
        cpu::on_all(|index| assert_eq!(read(last), None, "CPU {index} reaches a freed block"));
    }
}

fn vmalloc_survives_churn_on_every_cpu() {
    cpu::on_all(|index| {
        let mut rng = Rng::with_seed(index as u64);
        let mut slots: [Option<(Block, u64)>; 8] = Default::default();
        for _ in 0..100 {
            let size = if rng.u8(..25) == 0 { 2 * MIB } else { Bytes::new(rng.u64(8..200_000)) };
            let slot = &mut slots[rng.usize(..8)];
            let mut block = match slot.take() {
                Some((mut block, seed)) if rng.bool() => {
                    let kept = block.len().min(size.get() as usize);
                    block.resize(size).unwrap();
                    assert!(is_filled(&mut block[..kept], seed));
                    block
                }
                _ => SPACE.vmalloc(size).unwrap(),
            };
            let seed = rng.u64(..);
            fill(&mut block, seed);
            *slot = Some((block, seed));
        }
        assert!(slots.iter_mut().flatten().all(|(block, seed)| is_filled(block, *seed)));
    });
}
