//! Counts what a `Recorder` adds to an allocation and its free, when it logs through defmt and RTT.
//!
//! The figures go to the emulator as plain text, since defmt is what is being measured.

#![no_std]
#![no_main]

use core::alloc::{GlobalAlloc, Layout};
use core::hint::black_box;

use defmt_rtt as _;
use framewright::arena::{Buffer, Heap};
use framewright::observe::{self, Recorder};
use framewright::platform::SingleCore;
use measure::clock;

#[global_allocator]
static HEAP: Recorder<Heap, SingleCore> = Recorder::new(Heap::new(), observe::log_record);

#[inline(never)]
fn pair(heap: &dyn GlobalAlloc) -> u32 {
    let layout = Layout::new::<[u32; 6]>();
    // SAFETY: the block is freed with its layout.
    clock::timed(|| unsafe { heap.dealloc(heap.alloc(layout), layout) }).1
}

#[cortex_m_rt::entry]
fn main() -> ! {
    static RAM: Buffer<4096> = Buffer::new();
    assert!(clock::start() && HEAP.inner().init(&RAM).is_ok());
    let added = pair(black_box(&HEAP)) - pair(black_box(HEAP.inner()));
    semihosting::println!("recording {}", added / 2);
    semihosting::process::exit(0)
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    semihosting::process::exit(1)
}
