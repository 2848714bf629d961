//! The heap before `init`.

use std::alloc::GlobalAlloc;
use std::ptr::NonNull;
use std::slice;

use framewright::Memory;

use super::machine::*;

#[test]
fn blocks_from_before_the_start_can_be_freed_or_grown_after_it() {
    let memory = unstarted::<Smp>();
    let [freed, mut early, mut late] = [1, 100, 3000].map(|size| Block::new(memory, size));
    assert!(early.resize(memory, 500));
    assert_eq!(memory.stats().boot.used.get(), 16 + 512 + 3072);
    start(memory, 4 * MIB);
    freed.free(memory);
    assert!(early.resize(memory, 510) && late.resize(memory, 100_000));
    assert_eq!(memory.stats().boot.used.get(), 512);
    free_all(memory, [early, late]);
    assert_all_returned(memory);
}

#[test]
fn the_boot_heap_refuses_what_does_not_fit_and_recovers_in_full() {
    let memory = unstarted::<Smp>();
    for (size, align) in [(40_000, 8), (isize::MAX as usize, 1), (1, 1 << (usize::BITS - 2))] {
        assert!(Block::try_new(memory, size, align).is_none());
    }
    let mut rng = fastrand::Rng::with_seed(1);
    let mut blocks: Vec<_> =
        std::iter::from_fn(|| Block::try_new(memory, rng.usize(1..300), 1 << rng.u8(..8)))
            .collect();
    assert!(blocks.len() > 100);
    rng.shuffle(&mut blocks);
    blocks.iter_mut().step_by(2).for_each(|block| block.spread(memory));
    free_all(memory, blocks);
    assert_eq!(reports(), []);
    // SAFETY: the layout is not empty, and the block is used within it.
    let zeroed = unsafe { slice::from_raw_parts(memory.alloc_zeroed(layout(30_000, 8)), 30_000) };
    assert!(zeroed.iter().all(|&byte| byte == 0));
}

#[test]
fn a_boot_heap_of_any_size_stays_inside_its_buffer() {
    fn granules<const BOOT: usize>() -> usize {
        let memory = Memory::<Smp, BOOT>::new();
        let (start, blocks) = ((&raw const memory).addr(), exhaust(&memory, 16));
        let inside = start..=start + size_of_val(&memory) - 16;
        assert!(blocks.iter().all(|block| inside.contains(&block.address())));
        assert_eq!(memory.stats().boot.total().get(), BOOT as u64);
        let count = blocks.len();
        free_all(&memory, blocks);
        count
    }
    assert_eq!(
        [granules::<0>(), granules::<1>(), granules::<31>(), granules::<32>()],
        [0, 0, 0, 1]
    );
    assert_eq!([granules::<272>(), granules::<288>(), granules::<1027>()], [16, 16, 60]);
}

#[test]
fn a_boot_heap_that_was_moved_serves_from_its_new_place() {
    let memory = Memory::<Smp, 1024>::new();
    Block::new(&memory, 100).free(&memory);
    let moved = Box::new(memory);
    let block = Block::new(&*moved, 100);
    assert!(block.address() - (&raw const *moved).addr() < size_of_val(&*moved));
    block.free(&*moved);
}

#[test]
fn safe_callers_get_every_gap_between_live_blocks_and_nothing_else() {
    let memory = unstarted::<Smp>();
    let room = memory.stats().boot.free.get();
    let (mut rng, mut blocks) = (fastrand::Rng::with_seed(2), vec![Block::new(memory, 40)]);
    for _ in 0..if cfg!(miri) { 20 } else { 2000 } {
        match c_block(memory, 16 * rng.usize(1..9)) {
            Some(block) => blocks.push(block),
            None => rng.shuffle(&mut blocks),
        }
        if rng.u8(..3) == 0 && !blocks.is_empty() {
            blocks.swap_remove(rng.usize(..blocks.len())).free(memory);
        }
    }
    blocks.extend(std::iter::from_fn(|| c_block(memory, 16)));
    assert_eq!(memory.stats().boot.used.get(), room);
    free_all(memory, blocks);
    assert_eq!((memory.stats().boot.free.get(), reports()), (room, vec![]));
}

#[test]
fn a_boot_heap_that_comes_back_to_its_old_address_reads_no_old_link() {
    let mut place = Box::new(Memory::<Smp, 1024>::new());
    let [leaked, hole, last] = [(); 3].map(|()| c_block(&place, 16).unwrap());
    let (base, gap) = ((&raw const *place).addr(), hole.address());
    hole.free(&*place);
    c_block(&place, 32).unwrap().free(&*place);

    let away = std::mem::take(&mut *place);
    *place = away;
    // Only Miri could see a link's provenance, so the link is made useless.
    // SAFETY: the gap is a free granule inside the buffer.
    unsafe { (&raw mut *place).cast::<u8>().add(gap - base).write_bytes(0xff, 16) };

    let blocks: Vec<_> = std::iter::from_fn(|| c_block(&place, 16)).collect();
    assert_eq!((blocks.len(), blocks[0].address()), (58, gap));
    assert!(
        blocks.iter().all(|block| ![leaked.address(), last.address()].contains(&block.address()))
    );
}

/// A block by a call that needs no `unsafe`.
fn c_block<const BOOT: usize>(memory: &Memory<Smp, BOOT>, size: usize) -> Option<Block> {
    let start = NonNull::new(memory.c_malloc(size).cast())?;
    // SAFETY: the block is fresh.
    Some(unsafe { Block::adopt(start, layout(size, 16)) })
}

#[test]
fn the_boot_heap_has_a_peak_and_resizes_in_place_only_within_a_class() {
    let memory = unstarted::<Smp>();
    let [gone, mut kept] = [512, 100].map(|size| Block::new(memory, size));
    gone.free(memory);
    assert_eq!(memory.peak().get(), 512 + 112);
    memory.reset_peak();
    assert_eq!(memory.peak().get(), 112);
    assert_eq!(
        [110, 97, 113, 90].map(|it| kept.resize_in_place(memory, it)),
        [true, true, false, false]
    );
    kept.free(memory);
    assert_eq!((memory.stats().boot.used.get(), reports()), (0, vec![]));
}

/// A free of a boot block looks there with no lock, so that leaf must never be freed.
#[test]
fn the_leaf_over_the_boot_heap_stays_when_ram_beside_it_comes_later() {
    let start = ram(8 * MIB, 0);
    // SAFETY: the RAM is fresh. The allocator lies in its first MiB, which is never usable.
    let memory = unsafe {
        start.cast::<Memory<Smp>>().write(Memory::new());
        let memory = &*start.cast::<Memory<Smp>>();
        memory.init(&mut [usable(4 * MIB, 4 * MIB)], framewright::Config::new(start)).unwrap();
        memory.frames().add(&mut [usable(MIB, MIB)]).unwrap();
        memory
    };
    let kept = || {
        free_all(memory, exhaust(memory, 1000));
        memory.frames().drain();
        free_frames(memory)
    };
    let before = free_frames(memory);
    assert_eq!([kept(), kept()], [before - 1; 2]);
}
