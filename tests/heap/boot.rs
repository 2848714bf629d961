//! The heap before `init`.

use std::alloc::GlobalAlloc;
use std::slice;

use framewright::Memory;

use crate::machine::*;

#[test]
fn blocks_from_before_the_start_can_be_freed_or_grown_after_it() {
    let memory = unstarted::<Smp>();
    let [freed, mut early, mut late] = [1, 100, 3000].map(|size| Block::new(memory, size));
    assert!(early.resize(memory, 500));
    assert_eq!(memory.stats().boot.used.get(), 16 + 512 + 3008);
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
