//! Ranges and requests at the edges of what 32 bits can hold.

use core::mem::MaybeUninit;

use defmt::{info, unwrap};
use framewright::arena::{Bank, Heap, InitError};

use super::block::{Block, Hoard};
use super::carve;
use crate::HEAP;
use crate::ram::Ram;

pub fn heap_on(memory: impl Into<Bank>) -> Heap {
    let heap = Heap::new();
    unwrap!(heap.init(memory));
    heap
}

fn total(heap: &Heap) -> u64 {
    let stats = heap.stats();
    (stats.used + stats.free + stats.overhead).get()
}

pub fn tiny_and_odd(mut ram: Ram<'_>) {
    const CANARY: u8 = 0xca;
    let memory = carve(&mut ram.leftover, 256, 16);
    let (mut refused, mut usable) = (0u32, 0u32);
    for size in 0..=160 {
        for start in 32..48 {
            memory.fill(MaybeUninit::new(CANARY));
            let heap = Heap::new();
            // SAFETY: the range is in `memory`, and the heap is not used after the match.
            match heap.init(unsafe { Bank::from_raw(memory[start..].as_mut_ptr().cast(), size) }) {
                Ok(()) => {
                    defmt::assert!(Hoard::new(&heap, 8).count > 0);
                    unwrap!(heap.validate());
                    usable += 1;
                }
                Err(InitError::TooSmall { .. }) => refused += 1,
                Err(error) => defmt::panic!("{}", error),
            }
            let mut outside = memory[..start].iter().chain(&memory[start + size..]);
            // SAFETY: the canaries were written.
            defmt::assert!(outside.all(|byte| unsafe { byte.assume_init() } == CANARY));
        }
    }
    info!("{=u32} ranges refused, {=u32} usable, no canary touched", refused, usable);

    let heap = heap_on(&mut carve(&mut ram.leftover, 1028, 8)[1..]);
    let empty = total(&heap);
    let _all = Hoard::new(&heap, 5);
    info!("an odd range adds up to {=u64} when empty and {=u64} when full", empty, total(&heap));
}

/// Makes requests whose ends wrap around the address space, if they are not refused first.
pub fn refuse_huge_requests(heap: &Heap) {
    const MOST: usize = isize::MAX as usize;
    let mut block = unwrap!(Block::new(heap, 100, 1, 7));
    let before = heap.stats();
    for size in [MOST, MOST - 7, 1 << 30, before.free.get() as usize + 200] {
        defmt::assert!(Block::new(heap, size, 1, 0).is_none() && !block.resize(size));
    }
    for (size, align) in [(1, 1 << 30), (1 << 30, 1 << 30), (MOST - 4095, 4096)] {
        defmt::assert!(Block::new(heap, size, align, 0).is_none());
    }
    let after = heap.stats();
    defmt::assert_eq!((after.used, after.largest_free), (before.used, before.largest_free));
    unwrap!(heap.validate());
    info!("{=u32} huge requests failed and changed nothing", after.failures - before.failures);
}

pub fn huge_requests(ram: Ram<'_>) {
    ram.start_heap();
    refuse_huge_requests(&HEAP);
}

pub fn alignment_and_moving_resizes(ram: Ram<'_>) {
    let heap = heap_on(&mut ram.leftover[3..]);
    let blocks = [(1068, 8), (1, 4096), (24, 16), (96, 64)]
        .map(|(size, align)| unwrap!(Block::new(&heap, size, align, 1)));
    info!("four aligned blocks use {}", heap.stats().used);
    drop(blocks);

    let [_before, mut block, _after] = [1, 2, 3].map(|n| unwrap!(Block::new(&heap, 100, 128, n)));
    let first = block.address();
    defmt::assert!(block.resize(5000));
    let second = block.address();
    defmt::assert!(block.resize(4));
    info!("growing moved: {}; shrinking moved: {}", second != first, block.address() != second);
}

/// The old place and the new overlap, and only the two together have room.
pub fn growth_into_the_chunk_before(mut ram: Ram<'_>) {
    let heap = heap_on(carve(&mut ram.leftover, 8 * 1024, 8));
    let [first, mut second] =
        [(1500, 1), (5001, 2)].map(|(size, seed)| unwrap!(Block::new(&heap, size, 4, seed)));
    let before = second.address();
    drop(first);
    defmt::assert!(second.resize(7000));
    unwrap!(heap.validate());
    info!(
        "the block moved down by {=usize}; peak {}",
        before - second.address(),
        heap.stats().peak
    );
}

pub fn sixteen_kib(mut ram: Ram<'_>) {
    let heap = heap_on(carve(&mut ram.leftover, 16 * 1024, 8));
    drop(unwrap!(Block::new(&heap, 15_400, 8, 1)));
    info!("16 KiB serves one block of 15400 bytes; largest {}", heap.stats().largest_free);
    let _blocks: [_; 32] =
        core::array::from_fn(|n| unwrap!(Block::new(&heap, 16 * (n + 1), 8, n as u8)));
    info!("one block of each size uses {}", heap.stats().used);
}
