//! The locks that a warm call takes, and how much the heap keeps at hand.
// These features turn the fast paths off.
#![cfg(not(any(feature = "poison", feature = "stress", miri)))]

use super::machine::*;
use crate::counted::{Counted, count};

#[test]
fn a_warm_block_takes_only_its_own_cpus_lock_and_a_small_free_none() {
    let memory = machine::<Counted>(256 * MIB, 2);
    let sizes = [(1, 1), (1024, 1), (1025, 2), (4000, 2), (4097, 2), (100_000, 2), (8192, 2)];
    for (cpu, (size, stretches)) in (0..2).cycle().zip(sizes) {
        run_on(cpu, 0);
        let by_layout = || Block::new(memory, size).free(memory);
        // SAFETY: the block is freed once.
        let for_c = || unsafe { memory.c_free(memory.c_malloc(size)) };
        for pair in [&by_layout as &dyn Fn(), &for_c] {
            pair();
            let counts = count(pair);
            assert_eq!((counts.stretches, counts.shared_locks), (stretches, 0), "{size} bytes");
        }
    }
}

#[test]
fn a_warm_block_of_any_alignment_comes_from_the_cpus_bin() {
    let memory = machine::<Counted>(256 * MIB, 2);
    for (size, align) in [(1500, 256), (3000, 1024), (16 * KIB, 16 * KIB), (32 * KIB, 8 * KIB)] {
        // Blocks of the same class with no such alignment lie in the bin.
        free_all(
            memory,
            Vec::from_iter((0..5).map(|_| Block::new(memory, size.next_multiple_of(align)))),
        );
        let take = || Block::try_new(memory, size, align).unwrap();
        let first = take();
        let address = first.address();
        first.free(memory);
        let mut again = None;
        let stretches = count(|| again = Some(take())).stretches;
        assert_eq!(
            (again.as_ref().unwrap().address(), stretches),
            (address, 1),
            "{size} at {align}"
        );
        free_all(memory, again);
    }
    assert_all_returned(memory);
}

#[test]
fn a_resize_takes_a_lock_only_to_change_a_blocks_extent() {
    let memory = machine::<Counted>(256 * MIB, 1);
    // Within a slot; to another slot; within a chunk's class; a chunk that shrinks.
    for (from, to, stretches) in [(97, 104, 0), (100, 900, 1), (5000, 5100, 0), (9000, 2000, 1)] {
        let mut last = 0;
        for _ in 0..2 {
            let mut block = Block::new(memory, from);
            last = count(|| assert!(block.resize(memory, to))).stretches;
            block.free(memory);
        }
        assert_eq!(last, stretches, "{from} to {to}");
    }
}

#[test]
fn a_slab_that_is_emptied_takes_a_lock_at_its_first_free_and_at_most_at_each_quarter() {
    let memory = machine::<Counted>(256 * MIB, 1);
    let blocks: Vec<_> = (0..20_000).map(|_| Block::new(memory, 64)).collect();
    let slabs = memory.classes().map(|class| class.slabs).sum::<u64>() as usize;
    let mut locked = 0;
    for block in blocks {
        locked += usize::from(count(|| block.free(memory)).stretches != 0);
    }
    assert!(slabs < 100 && (4 * (slabs - 1)..=5 * slabs).contains(&locked), "{locked} for {slabs}");
}

#[test]
fn the_capacity_of_the_caches_is_the_share_that_the_manual_states() {
    for (ram, cpus) in [(8, 2), (32, 4), (32, 8), (64, 16), (256, 2), (256, 256)] {
        let capacity = machine::<Smp>(ram * MIB, cpus).stats().cache_capacity.to_usize();
        assert!(
            (8..=25).contains(&(100 * capacity as u64 / (ram * MIB) as u64)),
            "{ram} MiB, {cpus} CPUs: {capacity}"
        );
    }
}

#[test]
fn slabs_start_short_and_grow_to_their_limit() {
    let memory = machine::<Smp>(128 * MIB, 1);
    let mut steps = Vec::new();
    for _ in 0..2500 {
        let before = memory.stats().slabs.total();
        let _ = Block::new(memory, 64);
        steps.extend(Some((memory.stats().slabs.total() - before).to_usize()).filter(|&it| it > 0));
    }
    assert!(steps.is_sorted(), "{steps:?}");
    assert_eq!((steps[0], steps[steps.len() - 1]), (4 * KIB, 16 * KIB));
}
