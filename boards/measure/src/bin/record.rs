//! A sensor hub's allocations on the micro:bit, recorded over defmt for `cargo lab fit`.
//!
//! The emulator's command line gives the size of the heap.

#![no_std]
#![no_main]

extern crate alloc;

use alloc::boxed::Box;
use alloc::collections::VecDeque;
use alloc::vec::Vec;

use cortex_m as _;
use defmt::unwrap;
use defmt_semihosting as _;
use fastrand::Rng;
use framewright::arena::{self, Bank, Heap};
use framewright::observe::{self, Recorder};
use framewright::platform::SingleCore;

const MOST_HEAP: usize = 12 * 1024;

#[global_allocator]
static HEAP: Recorder<Heap, SingleCore> = Recorder::new(Heap::new(), observe::log_record);

/// Batches samples by channel and queues each batch until the radio takes it.
fn relay() -> u32 {
    let mut random = Rng::with_seed(7);
    let mut channels: [Vec<u16>; 6] = Default::default();
    let mut queue = VecDeque::<Box<[u16]>>::new();
    let mut sent = 0;
    for _ in 0..6000 {
        let channel = &mut channels[random.usize(..6)];
        channel.push(random.u16(..));
        if random.u8(..40) == 0 {
            queue.push_back(core::mem::take(channel).into_boxed_slice());
        }
        if queue.len() > 30 || random.u8(..64) == 0 {
            sent += queue.pop_front().map_or(0, |batch| core::hint::black_box(batch).len() as u32);
        }
    }
    sent
}

#[cortex_m_rt::entry]
fn main() -> ! {
    let arguments = unwrap!(semihosting::experimental::env::args::<16>().ok());
    let size: usize = unwrap!((&arguments).next().and_then(|size| size.ok()?.parse().ok()));
    defmt::assert!(size <= MOST_HEAP);
    // `cargo lab fit` takes the heap to start at a multiple of 8, as a `Buffer` does.
    let start = cortex_m_rt::heap_start().map_addr(|address| address.next_multiple_of(8));
    // SAFETY: the statics and the stack together take far less than the other 4 KiB.
    unwrap!(HEAP.inner().init(unsafe { Bank::from_raw(start.cast(), size) }));
    HEAP.inner().on_out_of_memory(arena::log_out_of_memory);
    let sent = relay();
    defmt::println!("relayed {=u32} samples", sent);
    semihosting::process::exit(0)
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    semihosting::process::exit(1)
}
