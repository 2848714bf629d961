//! A tour of the heap, its banks, frames and a typed cache.

use alloc::vec::Vec;
use core::alloc::{GlobalAlloc, Layout};

use allocator_api2::boxed::Box;
use defmt::{info, unwrap};
use framewright::platform::SingleCore;
use framewright::{Cache, Capabilities, Config, Frames, PhysRange, map::Region};

use crate::HEAP;
use crate::ram::Ram;

/// Frames of 256 bytes.
pub static FRAMES: Frames<SingleCore> = Frames::new();
static READINGS: Cache<Reading, SingleCore> = Cache::new("reading", &FRAMES);

struct Reading {
    millivolts: u32,
}

pub fn run(ram: Ram<'_>) {
    ram.start_heap();
    for bank in HEAP.banks() {
        info!("bank at {=usize:#x}: {} free, {}", bank.start, bank.stats.free, bank.capabilities);
    }
    collections();
    mistakes();
    frames_and_caches();
    info!("{}", HEAP.stats());
}

fn collections() {
    let squares: Vec<u32> = (1..=100).map(|n| n * n).collect();
    let sum: u32 = squares.iter().sum();
    info!("a Vec of 100 squares at {=usize:#x} sums to {=u32}", squares.as_ptr().addr(), sum);

    let packet = Box::new_in([0u8; 64], HEAP.demanding(Capabilities::DMA));
    info!("a buffer that DMA can reach at {=usize:#x}", packet.as_ptr().addr());
}

fn mistakes() {
    info!("asking for too much, then freeing a block twice, on purpose:");
    let mut huge = Vec::<u8>::new();
    defmt::assert!(core::hint::black_box(&mut huge).try_reserve(1 << 30).is_err());

    let layout = Layout::new::<[u32; 4]>();
    // SAFETY: this heap refuses a free of memory that is free already.
    unsafe {
        let block = HEAP.alloc(layout);
        HEAP.dealloc(block, layout);
        HEAP.dealloc(block, layout);
    }
}

/// Starts [`FRAMES`] on `size` bytes of the heap, which also hold their metadata.
pub fn start_frames(size: usize) {
    // A region claims that DMA can reach it, unless it says otherwise.
    let dma = HEAP.demanding(Capabilities::DMA);
    let pool = Box::leak(Box::<[u8], _>::new_uninit_slice_in(size, dma));
    let range = PhysRange::at(pool.as_mut_ptr().expose_provenance() as u64, size as u64);
    // SAFETY: the pool is never used otherwise, and a board's addresses are physical.
    unwrap!(unsafe { FRAMES.init(&mut [Region::usable(range)], Config::at_offset(0)) });
}

fn frames_and_caches() {
    start_frames(8 * 1024);
    let ring = unwrap!(FRAMES.request(2).align(512).zeroed().alloc());
    info!("{} frames, aligned to 512, at {}", ring.frames(), ring.start());

    let readings = [3300, 3290, 3310].map(|mv| unwrap!(READINGS.alloc(Reading { millivolts: mv })));
    let mean = readings.iter().map(|reading| reading.millivolts).sum::<u32>() / 3;
    info!("a typed cache holds {=u64} readings, mean {=u32} mV", READINGS.stats().used, mean);
    let frames = FRAMES.stats();
    info!("{} of {} frames used, {} of metadata", frames.used, frames.total, frames.metadata);
}
