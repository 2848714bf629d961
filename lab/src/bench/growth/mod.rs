//! The `growth` group: each job at one size and at ten times that. Every figure is for one unit of
//! the job, so it stays level where the cost grows no faster than the job does.

mod mappings;

use std::alloc::Layout;

use anyhow::{Context, Result};
use fastrand::Rng;
use framewright::{Bytes, MIB, PhysRange, map::Region};

use super::contest::{Contest, Entrant, Workload};
use super::frames::{self, workloads::Random};
use super::heap::{self, workloads::Churn};
use super::report::{OURS, Target, Unit};
use super::timing::{Stop, on_threads};
use crate::map::trial;
use crate::ram::Ram;
use crate::replay::kernel::Kernel;
use crate::replay::player::{FRAME_SIZE, Machine};

const ALONE: &[Entrant<()>] = &[Entrant { name: OURS, start: () }];

fn timed(name: String) -> Workload {
    Workload::new(name, Unit::Nanoseconds, Target::None)
}

/// The time to start on `map` and the metadata's size, for each of so many `units`.
fn start_up(contest: &mut Contest<'_>, name: &str, units: u32, map: &[Region]) -> Result<()> {
    let (start, each) = (|| trial::<4096>(map, &[], None), f64::from(units));
    contest.run(
        timed(format!("{name}-init-{units}")),
        ALONE,
        || Ok(()),
        |(), (), _| Ok(start().map_err(Stop::broken)?.init.as_secs_f64() * 1e9 / each),
    )?;
    let memory = Workload::new(format!("{name}-memory-{units}"), Unit::BytesEach, Target::None);
    contest.count(memory, || Ok(vec![(OURS, start()?.stats.metadata.get() as f64 / each)]))
}

fn frames(contest: &mut Contest<'_>, total: u32) -> Result<()> {
    let requests = || Ok(Random::new(total / 2, 1));
    // The stack shows what the workload's own table costs in cache misses.
    let entrants =
        [(OURS, true), ("ref:stack", false)].map(|(name, start)| Entrant { name, start });
    contest.run(
        timed(format!("frames-random-{total}")),
        &entrants,
        requests,
        |&ours, requests, by| {
            let stack = || Box::new(frames::peers::Stack::of(total));
            let mut handles = [if ours { frames::ours::sized(total)? } else { stack() }];
            let figure =
                on_threads(&mut handles, by, &|it, lane| Random::play(it, requests, lane))?;
            handles[0].check().map(|()| figure)
        },
    )?;
    let size = u64::from(total) * Bytes::new(FRAME_SIZE);
    start_up(contest, "frames", total, &[Region::usable(PhysRange::at(0, size))])
}

fn objects(contest: &mut Contest<'_>, live: u32) -> Result<()> {
    let prepare = || Ok((Ram::touched(128 * MIB)?, Churn::new(live, 1)));
    let mut entrants = heap::entrants(false);
    entrants.retain(|entrant| [OURS, "talc"].contains(&entrant.name));
    contest.run(
        timed(format!("objects-churn-{live}")),
        &entrants,
        prepare,
        |start, (ram, churn), by| {
            // SAFETY: the last heap on this range is gone, and this one goes before the range does.
            let mut handles = unsafe { start(ram.range(), 1) }?;
            let figure = on_threads(&mut handles, by, &|it, lane| Churn::play(it, churn, lane))?;
            handles[0].check().map(|()| figure)
        },
    )?;
    let memory = Workload::new(format!("objects-memory-{live}"), Unit::BytesEach, Target::None);
    contest.count(memory, || {
        let map = [Region::usable(PhysRange::at(0, 128 * MIB))];
        let (mut kernel, mut rng) = (Kernel::new(&map, vec![0], true)?, Rng::with_seed(0));
        for _ in 0..live {
            kernel
                .alloc(Layout::from_size_align(rng.usize(8..=512), 8)?)
                .context("out of memory")?;
        }
        Ok(vec![(OURS, kernel.heap_size().get() as f64 / f64::from(live))])
    })
}

/// Shuffled entries of 4 MiB, usable and reserved by turns.
fn entries(contest: &mut Contest<'_>, count: u32) -> Result<()> {
    let entry = |i: u64| {
        let range = PhysRange::at(i * 4 * MIB, 4 * MIB);
        if i.is_multiple_of(2) { Region::usable(range) } else { Region::reserved(range) }
    };
    let mut map: Vec<_> = (0..count.into()).map(entry).collect();
    Rng::with_seed(0).shuffle(&mut map);
    start_up(contest, "entries", count, &map)
}

pub fn run(contest: &mut Contest<'_>) -> Result<()> {
    [1_000_000, 10_000_000].into_iter().try_for_each(|total| frames(contest, total))?;
    [10_000, 100_000].into_iter().try_for_each(|live| objects(contest, live))?;
    [10_000, 100_000].into_iter().try_for_each(|live| mappings::run(contest, live))?;
    [1_000, 10_000].into_iter().try_for_each(|count| entries(contest, count))
}
