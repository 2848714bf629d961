//! Starts [`mm`] in a release build, measures the stack that this takes, and uses every frame.

#![no_std]
#![no_main]

extern crate alloc;

mod mm;

use alloc::vec::Vec;
use core::hint::black_box;
use core::{iter, ptr};

use framewright::{KIB, map};
use machine::{Boot, cpu, println};

use mm::MEMORY;

/// xv6 boots on 4,096 bytes, and needs some of them itself.
const LIMIT: usize = 3072;
const PAINT: u8 = 0xa5;

machine::entry!(main);

/// The bytes of stack that `work` takes below this function's own frame.
#[inline(never)]
fn stack_use(work: &dyn Fn()) -> usize {
    let local = black_box(0_u8);
    let bottom = cpu::stack(0).start;
    let room = black_box(&raw const local).addr() - bottom.addr();
    // SAFETY: only the stack below this frame, which is smaller than 256 bytes, is written and read.
    unsafe {
        (0..room - 256).for_each(|at| bottom.add(at).write_volatile(PAINT));
        work();
        room - (0..room).take_while(|&at| bottom.add(at).read_volatile() == PAINT).count()
    }
}

fn main(boot: Boot) {
    let ram = map::usable(boot.regions, 4 * KIB).max_by_key(|region| region.range().size());
    let ram = ram.expect("there is RAM").range();
    // SAFETY: the range is usable, and the MMU is off or has an identity map.
    let used = stack_use(&|| unsafe { mm::init(ram.start().get(), ram.end().get()) });
    println!("stack: {used} bytes in Memory::init");

    let mut frames = Vec::with_capacity(MEMORY.frames().stats().total.get() as usize);
    for _ in 0..2 {
        frames.extend(iter::from_fn(mm::frame_alloc));
        assert!(frames.len() as u64 * 4096 > ram.size().get() * 9 / 10);
        for frame in frames.drain(..) {
            let last_word = ptr::with_exposed_provenance_mut::<u64>((frame.ppn << 12) + 4088);
            // SAFETY: the frame is held, and is at its physical address.
            assert_eq!(unsafe { last_word.replace(u64::MAX) }, 0);
        }
    }
    assert!(used < LIMIT);
}
