//! Each kind of bad free and resize is refused and logged, and changes nothing.

use core::alloc::GlobalAlloc;

use defmt::{info, unwrap};
use framewright::arena::{self, Bank};

use super::block::{Block, layout};
use super::carve;
use super::ranges::heap_on;
use crate::HEAP;
use crate::cpu::timer;
use crate::ram::Ram;

pub fn bad_frees(ram: Ram<'_>) {
    ram.start_heap();
    timer::unmask();
    HEAP.on_misuse(|misuse| {
        defmt::assert!(timer::is_unmasked(), "the hook ran under the lock");
        arena::log_misuse(misuse);
    });
    HEAP.on_out_of_memory(|request| {
        defmt::assert!(timer::is_unmasked(), "the hook ran under the lock");
        arena::log_out_of_memory(request);
    });

    let [first, freed, last] = [1, 2, 3].map(|seed| unwrap!(Block::new(&HEAP, 64, 8, seed)));
    let stale = freed.as_ptr();
    drop(freed);
    let mut on_the_stack = [0u64; 8];
    let before = HEAP.stats();
    for (block, size) in [
        (stale, 64),
        (on_the_stack.as_mut_ptr().cast(), 64),
        (first.as_ptr().wrapping_add(8), 56),
        (first.as_ptr().wrapping_add(1), 64),
        (first.as_ptr(), 32),
        (first.as_ptr(), 128),
    ] {
        info!("freeing and resizing {=usize:#x}", block.addr());
        // SAFETY: none of these is a live block of that size, so this heap refuses them.
        unsafe {
            HEAP.dealloc(block, layout(size, 8));
            defmt::assert!(HEAP.realloc(block, layout(size, 8), 200).is_null());
        }
        unwrap!(HEAP.validate());
        defmt::assert_eq!((HEAP.stats().used, HEAP.stats().free), (before.used, before.free));
    }
    defmt::assert!(Block::new(&HEAP, 1 << 30, 8, 0).is_none());
    drop((first, last));
    info!("{}", HEAP.stats());
}

/// Frees every start with every size. The check differs by how a block lies over the bitmap's words, and
/// a 32-bit core has its own code for it.
pub fn every_start_and_size(mut ram: Ram<'_>) {
    const SIZES: [usize; 9] = [8, 248, 256, 8, 264, 16, 520, 8, 240];
    let memory = carve(&mut ram.leftover, 2560, 256).as_mut_ptr().cast();
    let mut refused = 0;
    for skew in [8, 16, 128, 248, 256] {
        // SAFETY: the last heap on this memory is gone.
        let heap = heap_on(unsafe { Bank::from_raw(memory, 2560) });
        heap.on_misuse(|_| {});
        let _skew = unwrap!(Block::new(&heap, skew, 8, 0));
        let mut blocks = SIZES.map(|size| Block::new(&heap, size, 8, 1));
        let first = unwrap!(blocks[0].as_ref()).as_ptr();
        (blocks[3], blocks[5]) = (None, None);
        for (at, size) in (0..200).flat_map(|at| (1..=70).map(move |size| (at * 8, size * 8))) {
            let start = first.wrapping_add(at);
            let mut live = blocks
                .iter()
                .zip(SIZES)
                .filter_map(|(block, size)| Some((block.as_ref()?.as_ptr(), size)));
            if !live.any(|block| block == (start, size)) {
                // SAFETY: the free is wrong, so it is refused.
                unsafe { heap.dealloc(start, layout(size, 8)) };
            }
        }
        drop(blocks);
        unwrap!(heap.validate());
        refused += heap.stats().misuses;
    }
    info!("{=u32} frees were refused", refused);
}

/// Ends in the panic handler.
pub fn with_no_hook(ram: Ram<'_>) {
    unwrap!(HEAP.init(ram.leftover));
    let stale = unwrap!(Block::new(&HEAP, 64, 8, 1)).as_ptr();
    info!("freeing {=usize:#x} again", stale.addr());
    // SAFETY: the block is free already, so this heap refuses it.
    unsafe { HEAP.dealloc(stale, layout(64, 8)) };
    info!("the program went on");
}

/// Changes the low byte of each size and link of a free chunk, in every way. A 32-bit core has its own code
/// for the checks, and a Cortex-M0 faults on a word that is not aligned.
pub fn overruns(mut ram: Ram<'_>) {
    let memory = carve(&mut ram.leftover, 1024, 256).as_mut_ptr().cast();
    let mut reports = 0;
    for (size, word) in [(8, 0), (8, 4), (40, 0), (40, 28), (40, 32), (40, 36)] {
        for change in 1..=255 {
            // SAFETY: the last heap on this memory is gone.
            let heap = heap_on(unsafe { Bank::from_raw(memory, 1024) });
            heap.on_misuse(|_| {});
            let mut blocks =
                [24, size, 24, size, 24, size, 24, 16, 24].map(|it| Block::new(&heap, it, 8, 1));
            let byte = unwrap!(blocks[3].as_ref()).as_ptr().wrapping_add(word);
            // The chunk that was made last may be on no list, so it is not one of the three.
            (blocks[1], blocks[3], blocks[5], blocks[7]) = (None, None, None, None);
            // SAFETY: the byte is in memory that this scenario owns.
            unsafe { byte.write(byte.read() ^ change) };
            (blocks[2], blocks[4]) = (None, None);
            let others = [size; 3].map(|size| unwrap!(Block::new(&heap, size, 8, 2)));
            drop((blocks, others));
            unwrap!(heap.validate());
            reports += heap.stats().misuses;
        }
    }
    info!("{=u32} of 1530 stray bytes were reported", reports);
}
