//! The global allocator in long use, and when it runs out.
#![forbid(unsafe_code)]

use alloc::vec::Vec;

use defmt::{info, unwrap};
use fastrand::Rng;

use super::block::{Block, Hoard};
use crate::HEAP;
use crate::ram::Ram;

pub fn with_patterns(ram: Ram<'_>) {
    const STEPS: u32 = 30_000;
    ram.start_heap();
    // Enough is asked for that some requests fail, and those need no log line each.
    HEAP.on_out_of_memory(|_| {});
    let empty = HEAP.stats();
    let largest = empty.free.get() as usize / 6;

    let mut random = Rng::with_seed(1);
    let mut slots: [Option<Block<'_>>; 48] = [const { None }; 48];
    let (mut moved, mut in_place) = (0u32, 0u32);
    for step in 0..STEPS {
        let most = if random.u8(..8) == 0 { largest } else { 96 };
        let size = random.usize(1..=most);
        let slot = &mut slots[random.usize(..48)];
        match slot {
            None => *slot = Block::new(&HEAP, size, 1 << random.u8(..7), step as u8),
            Some(block) if random.bool() => {
                let before = block.address();
                if block.resize(size) {
                    *(if block.address() == before { &mut in_place } else { &mut moved }) += 1;
                }
            }
            Some(_) => *slot = None,
        }
        if step % 256 == 0 {
            unwrap!(HEAP.validate());
        }
    }
    slots.fill_with(|| None);

    let after = HEAP.stats();
    defmt::assert!(moved > 100 && in_place > 100 && after.peak.get() > empty.free.get() / 2);
    defmt::assert_eq!((after.free, after.largest_free), (empty.free, empty.largest_free));
    info!("{=u32} steps; {=u32} resizes moved and {=u32} did not", STEPS, moved, in_place);
    info!("{}", after);
}

pub fn exhaustion_and_recovery(ram: Ram<'_>) {
    ram.start_heap();
    let empty = HEAP.stats();
    let kept = unwrap!(Block::new(&HEAP, 2001, 1, 1));
    let hoards = [64, 8].map(|size| Hoard::new(&HEAP, size));
    let full = HEAP.stats();
    info!("full: {} free, largest {}", full.free, full.largest_free);
    defmt::assert_eq!(
        (full.used, full.peak, full.overhead),
        (empty.free, empty.free, empty.overhead)
    );
    defmt::assert!(core::hint::black_box(&mut Vec::<u8>::new()).try_reserve_exact(1).is_err());

    let address = kept.address();
    drop(kept);
    defmt::assert_eq!(unwrap!(Block::new(&HEAP, 2001, 1, 2)).address(), address);
    info!("a freed block was had again");

    drop(hoards);
    drop(unwrap!(Block::new(&HEAP, empty.largest_free.get() as usize, 8, 3)));
    unwrap!(HEAP.validate());
    info!("recovered: {}", HEAP.stats());
}
