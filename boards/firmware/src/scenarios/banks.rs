//! Several banks in one heap.

use allocator_api2::vec::Vec;
use defmt::{info, unwrap};
use framewright::Capabilities;
use framewright::arena::{Bank, BankId};

use super::block::{Block, Hoard};
use super::carve;
use crate::HEAP;
use crate::ram::Ram;

fn used() -> [u64; 4] {
    let mut banks = HEAP.banks();
    core::array::from_fn(|_| banks.next().map_or(0, |bank| bank.stats.used.get()))
}

pub fn touching(mut ram: Ram<'_>) {
    let size = (ram.leftover.len() / 4 / 512 * 512).min(4096);
    let mut bank = || Bank::from(carve(&mut ram.leftover, size, 8));
    unwrap!(HEAP.init(bank()));
    unwrap!(HEAP.add(bank()));
    let all = HEAP.stats().largest_free.get() as usize;
    defmt::assert!(Block::new(&HEAP, all + 8, 8, 0).is_none(), "a block spans two banks");

    let first = unwrap!(Block::new(&HEAP, all, 8, 1));
    let second = unwrap!(Block::new(&HEAP, 40, 8, 2));
    drop(first);
    info!("the second bank's first block: {}", used());
    drop(second);
    info!("after its free: {}", used());

    unwrap!(HEAP.add(bank().with_capabilities(Capabilities::EXTERNAL).with_rank(255)));
    unwrap!(HEAP.add(bank().with_capabilities(Capabilities::FAST).with_rank(0)));
    let external = HEAP.demanding(Capabilities::EXTERNAL);
    let blocks = (Block::new(&HEAP, 16, 8, 3), Block::new(&external, 24, 8, 4));
    info!("by rank and by demand: {}", used());
    drop(blocks);
    let hoard = Hoard::new(&HEAP, 8);
    defmt::assert_eq!(used(), [all as u64; 4]);
    drop(hoard);
    unwrap!(HEAP.validate());
    info!("four banks filled and emptied: {}", used());
}

pub fn joined_closed_and_padded(mut ram: Ram<'_>) {
    const LINES: BankId = BankId::new(1);
    let (low, high) = carve(&mut ram.leftover, 4096, 8).split_at_mut(2048);
    // SAFETY: both are parts of the RAM that the linker left over.
    unwrap!(HEAP.init(unwrap!(unsafe { Bank::from(low).join(high.into()) }.ok())));
    let spanning = unwrap!(Block::new(&HEAP, 3000, 8, 1));

    let padded = Bank::from(&mut carve(&mut ram.leftover, 2048, 8)[3..]).with_cache_line(32);
    unwrap!(HEAP.add(padded.with_id(LINES).on_demand_only()));
    defmt::assert!(Block::new(&HEAP, 1000, 8, 0).is_none(), "a plain request used the closed bank");
    let lines = HEAP.demanding_bank(LINES);
    let blocks = [1, 33, 1000].map(|size| unwrap!(Block::new(&lines, size, 1, 2)));
    defmt::assert!(blocks.iter().all(|block| block.address() % 32 == 0));
    info!("one block over two ranges, and three in whole lines: {}", used());
    drop((spanning, blocks));
    unwrap!(HEAP.validate());
    info!("{}", HEAP.stats());
}

/// For a board whose preferred bank is out of DMA's reach.
pub fn dma(ram: Ram<'_>) {
    ram.start_heap();
    let dma = HEAP.demanding(Capabilities::DMA);
    let plain = unwrap!(Block::new(&HEAP, 64, 8, 1));
    info!("a plain block is at {=usize:#x}", plain.address());
    drop(plain);

    let hoard = Hoard::new(&dma, 64);
    info!("DMA blocks start at {=usize:#x}", hoard.lowest);
    info!("DMA blocks end at {=usize:#x}", hoard.highest);
    info!("the other bank has {} in use", unwrap!(HEAP.banks().next()).stats.used);
    drop(hoard);

    // Each wall makes the next growth move the buffer.
    let (mut buffer, mut walls) = (Vec::<u8, _>::new_in(dma), Vec::new());
    while buffer.try_reserve_exact(buffer.capacity() + 4096).is_ok() {
        info!("a growing DMA buffer is at {=usize:#x}", buffer.as_ptr().addr());
        walls.push(Block::new(&dma, buffer.capacity(), 8, 2));
    }
}
