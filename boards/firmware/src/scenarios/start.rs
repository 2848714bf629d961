//! Start-up from a static buffer, which needs no `unsafe`.
#![forbid(unsafe_code)]

use alloc::vec::Vec;

use defmt::{info, unwrap};
use framewright::arena::{Buffer, Heap};

use super::block::Block;
use crate::HEAP;
use crate::ram::{self, Ram};

static BUFFER: Buffer<1024> = Buffer::new();

pub fn static_buffer_and_second_start(ram: Ram<'_>) {
    defmt::assert!(Block::new(&HEAP, 8, 8, 0).is_none());
    info!("before the start: {}", HEAP.stats());

    unwrap!(HEAP.init(&BUFFER));
    drop(unwrap!(Block::new(&HEAP, 800, 8, 1)));
    info!("1 KiB serves one block of 800 bytes; largest {}", HEAP.stats().largest_free);

    let mut numbers = Vec::new();
    (1..=50u32).for_each(|number| numbers.push(number));
    info!("second start: {}", HEAP.init(ram.leftover));
    info!("the same buffer in another heap: {}", Heap::new().init(&BUFFER));
    defmt::assert!(ram::leftover().is_none());
    info!("the Vec still sums to {=u32}", numbers.iter().sum::<u32>());
    drop(numbers);
    info!("{}", HEAP.stats());
}
