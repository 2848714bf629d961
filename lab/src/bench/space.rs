//! The `space` group: how much of a range is live bytes when a request first fails.
//!
//! Whatever a heap keeps outside the range is taken off the range's end first.

use std::alloc::Layout;
use std::ptr::NonNull;

use anyhow::Result;
use fastrand::Rng;
use framewright::{Bytes, KIB, MIB};

use super::contest::{Contest, Entrant, Workload};
use super::heap::workloads::{Packed, skewed_size};
use super::heap::{self, Heap, Start, firmware, kernel, peers, quickest};
use super::report::{OURS, Target, Unit};
use super::timing::{Deadline, Outcome, Stop};
use crate::cpu;
use crate::ram::Ram;

const CPUS: u32 = 16;

#[derive(Clone, Copy)]
enum Sizes {
    Small,
    Mixed,
    /// 1 to 4 KiB until the heap is full; then nine in ten are freed, and it is filled with 4 to 10 KB.
    Changing,
}

impl Sizes {
    fn draw(self, rng: &mut Rng, range: usize) -> u16 {
        match self {
            Self::Small => rng.u16(8..=128),
            Self::Mixed => skewed_size(rng, (range / 16).min(10_000) as u16),
            Self::Changing => rng.u16(1024..=4096),
        }
    }
}

/// The live bytes at the first failure. Up to then every heap sees the same requests.
fn fill(heap: &mut dyn Heap, sizes: Sizes, range: usize, seed: u64, by: Deadline) -> Outcome {
    let (mut rng, mut live) = (Rng::with_seed(seed), Vec::new());
    until_full(heap, &mut live, &mut rng, &|rng| sizes.draw(rng, range), by)?;
    if matches!(sizes, Sizes::Changing) {
        // SAFETY: each was live, and has just left the list.
        live.extract_if(.., |_| rng.u8(..10) != 0)
            .for_each(|(block, layout)| unsafe { heap.free(block, layout) });
        until_full(heap, &mut live, &mut rng, &|rng| rng.u16(4000..=10_000), by)?;
    }
    heap.check()?;
    Ok(live.iter().map(|(_, layout)| layout.size() as f64).sum())
}

/// Seven steps in ten allocate, and the others free a block at random. CPUs take turns, if the heap knows of any.
fn until_full(
    heap: &mut dyn Heap,
    live: &mut Vec<(NonNull<u8>, Layout)>,
    rng: &mut Rng,
    size: &dyn Fn(&mut Rng) -> u16,
    by: Deadline,
) -> Result<(), Stop> {
    let stop = by.each(0..usize::MAX, |step| {
        cpu::run_on(step as u32 % CPUS);
        if live.is_empty() || rng.u8(..10) < 7 {
            let layout = Packed::words(size(rng)).layout();
            live.push((heap.alloc(layout)?, layout));
        } else {
            let (block, layout) = live.swap_remove(rng.usize(..live.len()));
            // SAFETY: it was live, and has just left the list.
            unsafe { heap.free(block, layout) };
        }
        Some(())
    });
    cpu::run_on(0);
    if stop == Err(Stop::Late) { stop } else { Ok(()) }
}

/// The mean per cent over several fills, each on a fresh heap.
fn utilisation(start: Start, ram: &Ram, sizes: Sizes, fills: u32, by: Deadline) -> Outcome {
    let range = ram.range().len();
    let mut live = 0.0;
    for seed in 0..fills {
        // SAFETY: the last heap on this range is gone, and this one goes before the range does.
        let mut heap = unsafe { start(ram.range(), 1) }?;
        live += fill(&mut *heap[0], sizes, range, seed.into(), by)?;
    }
    Ok(100.0 * live / f64::from(fills) / range as f64)
}

pub fn run(contest: &mut Contest<'_>) -> Result<()> {
    // A small heap's figure varies most from one fill to the next.
    let ranges: [(&str, Bytes, u32); 4] =
        [("16K", 16 * KIB, 400), ("64K", 64 * KIB, 100), ("1M", MIB, 10), ("128M", 128 * MIB, 1)];
    let small = ("small", Sizes::Small, [86.0, 88.0, 88.0, 92.0]);
    let mixed = ("mixed", Sizes::Mixed, [85.0, 88.0, 92.0, 92.0]);
    for (name, sizes, targets) in [small, mixed] {
        for ((label, range, fills), target) in ranges.into_iter().zip(targets) {
            let ours: Start = if range <= MIB { firmware::start } else { kernel::single };
            let mut entrants = vec![Entrant { name: OURS, start: ours }];
            entrants.extend(peers::all(false));
            if range <= MIB {
                entrants.extend(peers::compact(range.get()));
            }
            contest.run(
                Workload::new(format!("{name}-{label}"), Unit::PerCent, Target::AtLeast(target)),
                &entrants,
                || Ram::touched(range),
                |&start, ram, deadline| utilisation(start, ram, sizes, fills, deadline),
            )?;
        }
    }
    // SAFETY: a `Start` is given a range that is the heap's alone.
    let many: Start = |range, _| unsafe { kernel::shared(range, CPUS as usize) };
    for (name, ours, sizes, range, target) in [
        ("small-128M-16cpus", many, Sizes::Small, 128 * MIB, 90.0),
        ("mixed-128M-16cpus", many, Sizes::Mixed, 128 * MIB, 90.0),
        ("small-8M-16cpus", many, Sizes::Small, 8 * MIB, 85.0),
        ("mixed-8M-16cpus", many, Sizes::Mixed, 8 * MIB, 85.0),
        ("changing-128M", kernel::single, Sizes::Changing, 128 * MIB, 82.0),
    ] {
        let mut entrants = quickest(heap::entrants(false));
        entrants.retain(|entrant| !entrant.name.starts_with("ref:"));
        entrants[0].start = ours;
        contest.run(
            Workload::new(name, Unit::PerCent, Target::AtLeast(target)),
            &entrants,
            || Ram::touched(range),
            |&start, ram, deadline| utilisation(start, ram, sizes, 1, deadline),
        )?;
    }
    Ok(())
}
