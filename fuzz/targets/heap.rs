//! The kernel heap against its shadow.
#![no_main]

#[path = "../../tests/support/host.rs"]
#[allow(dead_code, reason = "shared with the tests")]
mod host;
#[path = "../../tests/heap/machine.rs"]
#[allow(dead_code, reason = "shared with the tests")]
mod machine;
#[path = "../../tests/heap/shadow.rs"]
mod shadow;

use std::cell::RefCell;
use std::mem::MaybeUninit;

use framewright::platform::{Hosted, Local};
use framewright_fuzz::{Record, record_target};

use machine::{KIB, MIB, Smp, TestCpus};
use shadow::{Call, play, reusable_ram};

thread_local! {
    static RAM: RefCell<&'static mut [MaybeUninit<u8>]> = RefCell::new(reusable_ram(48 * MIB));
}

record_target!(run);

fn run(mut machine: Record, calls: impl Iterator<Item = Record>) {
    let play = machine.one_of(&[
        play::<Smp> as fn(&mut [_], &[_]),
        play::<Local<Smp>>,
        play::<Hosted<TestCpus, 64>>,
        play::<Hosted<TestCpus, 65_536>>,
    ]);
    // The smallest machine soon runs out of memory. Only the largest caches medium blocks.
    let size = machine.one_of(&[768 * KIB, 2 * MIB, 6 * MIB, 48 * MIB]);
    RAM.with_borrow_mut(|ram| play(&mut ram[..size], &Vec::from_iter(calls.map(call))));
}

fn call(mut it: Record) -> Call {
    let (kind, index, size) = (it.below(32), it.below(1 << 16), size(&mut it));
    let (align, count) = (1 << it.below_one_of(&[4, 4, 4, 18]), 1 + it.below_one_of(&[1, 8, 128]));
    match kind {
        0..10 => Call::Alloc { size, align, copies: count.min(MIB.div_ceil(size)) },
        10..18 => Call::Free { first: index, count },
        18..23 => Call::Resize(index, size),
        23..26 => Call::ResizeInPlace(index, size),
        26 => Call::UseAllOf(index),
        27..29 => Call::Migrate(index % 6),
        29..31 => Call::Tick,
        _ => Call::Drain,
    }
}

fn size(it: &mut Record) -> usize {
    match (it.below(16), it.below(1 << 24)) {
        (0..7, any) => 1 + any % 1100,
        (7..12, any) => 1000 + any % 19_000,
        (12..14, any) => (1 + any / 256 % 4) * 4096 + 64 - any % 128,
        (14, any) => 20_000 + any % 120_000,
        (_, any) => 100_000 + any % 500_000,
    }
}
