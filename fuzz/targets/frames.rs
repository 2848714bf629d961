//! The frame allocator against its shadow.
#![no_main]

#[path = "../../tests/support/host.rs"]
#[allow(dead_code, reason = "shared with the tests")]
mod host;
#[path = "../../tests/frames/machine.rs"]
#[allow(dead_code, reason = "shared with the tests")]
mod machine;
#[path = "../../tests/frames/shadow.rs"]
mod shadow;

use framewright::Lifetime;
use framewright::platform::{Hosted, Local};
use framewright_fuzz::{Record, record_target};

use host::{Smp, TestCpus};
use shadow::{Ask, Call, TOP, play};

record_target!(run);

fn run(mut machine: Record, calls: impl Iterator<Item = Record>) {
    // Frames of 256 bytes are the quickest, since the host has the fewest pages to supply.
    let play = machine.one_of(&[
        play::<Hosted<TestCpus, 256>> as fn(&[_], _, _),
        play::<Local<Hosted<TestCpus, 256>>>,
        play::<Smp>,
    ]);
    let (band, holes) = (machine.below_u64(TOP), machine.below(4));
    let hole = |_| {
        let (frame, shape) = (machine.below_u64(TOP - 700), machine.below_u64(1 << 16));
        (frame, 1 + shape / 4 % if shape & 2 == 0 { 69 } else { 699 }, shape & 1 == 1)
    };
    play(&Vec::from_iter((0..holes).map(hole)), band, calls.map(call).collect());
}

fn call(mut it: Record) -> Call {
    match it.below(32) {
        0..11 => Call::Take(ask(&mut it), 1 + it.below_one_of(&[3, 400])),
        11..16 => Call::Free(it.below_one_of(&[9, 600]), 1 + it.below_one_of(&[8, 8, 600])),
        16..19 => Call::WildFree(it.below_u64(TOP), 1 + it.below_one_of(&[2, 2, 1500]) as u64),
        19..21 => Call::Claim(it.below_u64(TOP), 1 + it.below_one_of(&[8, 1200]) as u64),
        21..23 => Call::Share(it.below(1 << 16)),
        23..25 => Call::Split(it.below(1 << 16), it.below_u64(1 << 16)),
        25..27 => Call::Compact(it.below_u64(1 << 16)),
        27..29 => Call::Cpu(it.below(6)),
        29..31 => Call::Idle,
        _ => Call::Reclaim,
    }
}

fn ask(it: &mut Record) -> Ask {
    let frames = match (it.below(16), it.below_u64(1499)) {
        (0..8, _) => 1,
        (8..13, any) => 1 + any % 69,
        (13, any) => 512 << (any % 2),
        (_, any) => 1 + any,
    };
    Ask {
        frames,
        align: 1 << it.rarely(11).unwrap_or(0),
        boundary: it.rarely(3).map(|more| frames.next_power_of_two() << more),
        below: it.rarely(1).and(Some(it.below_u64(TOP))),
        lifetime: it.one_of(&[Lifetime::Movable, Lifetime::Unmovable, Lifetime::Reclaimable]),
        zeroed: it.flag(),
    }
}
