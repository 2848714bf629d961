//! Each kind of bad free and resize is refused and logged, and changes nothing.

use core::alloc::GlobalAlloc;

use defmt::{info, unwrap};
use framewright::arena;

use super::block::{Block, layout};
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
