//! The arena and the firmware heap against their shadow.
#![no_main]

#[path = "../../tests/arena/ram.rs"]
#[allow(dead_code, reason = "shared with the tests")]
mod ram;
#[path = "../../tests/arena/shadow.rs"]
mod shadow;
mod steps;
#[path = "../../tests/arena/subject.rs"]
mod subject;

use framewright_fuzz::{Record, record_target};

use ram::KIB;
use shadow::{Form, check};

record_target!(run);

fn run(mut it: Record, calls: impl Iterator<Item = Record>) {
    let form = it.one_of(&[Form::Arena, Form::Heap, Form::HeapOfTwoBanks]);
    // One bound for each precision of the bins.
    let (size, skew) = (128 + it.below_one_of(&[512, 8 * KIB, 64 * KIB, 200 * KIB]), it.below(256));
    let open = it.rarely(1).map_or(usize::MAX, |_| 8 * (32 + it.below(4 * KIB)));
    check(form, size, skew, open, calls.map(steps::step).collect());
}
