//! The lab's reader of a board's RAM, on damaged copies of its sample.
#![no_main]

#[path = "../../lab/src/input/dump.rs"]
#[allow(dead_code, reason = "shared with the lab")]
mod dump;

use framewright_fuzz::{Record, record_target};

const SAMPLE: &[u8] = include_bytes!("../../lab/samples/board.dump");

record_target!(run);

fn run(mut it: Record, changes: impl Iterator<Item = Record>) {
    let mut bytes = SAMPLE.to_vec();
    for mut change in changes {
        let (from, to) = (change.below_one_of(&[512, SAMPLE.len()]), change.below(SAMPLE.len()));
        match change.below(3) {
            0 => bytes[from] = change.below(256) as u8,
            1 => bytes[from & !3..][..4]
                .copy_from_slice(&(change.below(1 << 32) as u32).to_le_bytes()),
            _ => bytes.copy_within(to & !3..(to & !3) + 4, from & !3),
        }
    }
    bytes.truncate(it.rarely(1).map_or(SAMPLE.len(), |_| it.below(SAMPLE.len())));
    for bank in dump::parse(&bytes).unwrap_or_default() {
        assert!(bank.chunks.iter().all(|it| it.range.start < it.range.end), "an empty chunk");
        assert!(bank.chunks.is_sorted_by(|a, b| a.range.end <= b.range.start), "chunks overlap");
    }
}
