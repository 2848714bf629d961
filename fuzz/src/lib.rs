//! Inputs that are lists of records, each of [`RECORD`] bytes.
//!
//! The first record describes a machine, and each later one is a call. What a record means does not depend
//! on the others, and mutations keep the records in step. So a small change to an input is a small change to
//! its calls, which guidance by coverage needs.

use fastrand::Rng;

pub const RECORD: usize = 16;

/// Gives its bytes out as fields, from the first on.
pub struct Record(u128);

impl Record {
    /// A field of as few whole bytes as `bound` needs.
    pub fn below(&mut self, bound: usize) -> usize {
        let bits = (usize::BITS - (bound - 1).leading_zeros()).next_multiple_of(8);
        let field = self.0 & ((1 << bits) - 1);
        self.0 >>= bits;
        field as usize % bound
    }

    pub fn below_u64(&mut self, bound: u64) -> u64 {
        self.below(bound as usize) as u64
    }

    pub fn flag(&mut self) -> bool {
        self.below(2) == 1
    }

    pub fn one_of<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// A number below one of `bounds`, none of which is over 2^24. It takes as many bytes whichever that is.
    pub fn below_one_of(&mut self, bounds: &[usize]) -> usize {
        let bound = self.one_of(bounds);
        let widest = bounds.iter().max().expect("there is a bound");
        self.below(widest.next_power_of_two()) % bound
    }

    /// For a quarter of all bytes, a number below `bound`, which is at most 64.
    pub fn rarely(&mut self, bound: u64) -> Option<u64> {
        self.below_u64(256).checked_sub(192).map(|value| value % bound)
    }
}

/// The first record of `input`, and the others.
pub fn records(input: &[u8]) -> Option<(Record, impl Iterator<Item = Record>)> {
    let mut all = input.as_chunks::<RECORD>().0.iter().map(|it| Record(u128::from_le_bytes(*it)));
    Some((all.next()?, all))
}

/// Changes the `size` bytes at the start of `buffer`, and returns their new number, at most `limit`.
pub fn mutate(buffer: &mut [u8], size: usize, limit: usize, seed: u32) -> usize {
    let mut rng = Rng::with_seed(seed.into());
    let mut list = buffer[..size].as_chunks::<RECORD>().0.to_vec();
    let count = list.len();
    let (first, place) = (rng.usize(..count.max(1)), rng.usize(count.min(1)..=count));
    let some = first..count.min(first + (1 << rng.u8(..5)));
    match rng.u8(..10) {
        kind if kind < 3 || count < 2 => {
            let fresh: Vec<_> = (0..1 << rng.u8(..4)).map(|_| rng.u128(..).to_le_bytes()).collect();
            list.splice(place..place, fresh);
        }
        3 => drop(list.drain(some.start.max(1)..some.end)),
        4 => drop(list.splice(place..place, list[some].to_vec())),
        5 => list[0][rng.usize(..RECORD)] = rng.u8(..),
        6 => list[first][rng.usize(..RECORD)] = rng.u8(..),
        _ => _ = libfuzzer_sys::fuzzer_mutate(&mut list[first], RECORD, RECORD),
    }
    store(&list, &mut buffer[..limit])
}

/// Writes a start of `one` and an end of `other` to `buffer`, and returns their length.
pub fn cross(one: &[u8], other: &[u8], buffer: &mut [u8], seed: u32) -> usize {
    let mut rng = Rng::with_seed(seed.into());
    let (one, other) = (one.as_chunks::<RECORD>().0, other.as_chunks::<RECORD>().0);
    let start = &one[..rng.usize(one.len().min(1)..=one.len())];
    store(&[start, &other[rng.usize(..=other.len())..]].concat(), buffer)
}

fn store(list: &[[u8; RECORD]], buffer: &mut [u8]) -> usize {
    let bytes = list[..list.len().min(buffer.len() / RECORD)].as_flattened();
    buffer[..bytes.len()].copy_from_slice(bytes);
    bytes.len()
}

/// Makes a fuzz target of a function that takes the first record of an input, and the others.
#[macro_export]
macro_rules! record_target {
    ($run:path) => {
        libfuzzer_sys::fuzz_target!(|input: &[u8]| {
            if let Some((machine, calls)) = $crate::records(input) {
                $run(machine, calls);
            }
        });
        libfuzzer_sys::fuzz_mutator!(|buffer: &mut [u8], size: usize, limit: usize, seed: u32| {
            $crate::mutate(buffer, size, limit, seed)
        });
        libfuzzer_sys::fuzz_crossover!(|one: &[u8], other: &[u8], buffer: &mut [u8], seed: u32| {
            $crate::cross(one, other, buffer, seed)
        });
    };
}
