//! The `aged` group: each kind of call on a fresh, a fragmented and a much-extended machine.
//!
//! The longest stretch with interrupts masked is a maximum, so one page fault or one interrupt of
//! the host would spoil it. But the library is deterministic. Each round therefore builds the same
//! machine again in the same host memory and makes the same calls, and every stretch counts with the
//! shortest time that it took in any round. Page faults hit only the first round, and noise rarely
//! hits one stretch in all of them. A cost that the library pays only once is in every round, and stays.

mod calls;
mod machine;
mod masking;
mod table;

use std::hint::black_box;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use framewright::{Bytes, GIB, TIB};

use self::calls::{CALLS, Call};
use self::machine::{Age, HostMemory, Machine};
use self::masking::Stretches;
pub use self::table::Table;
use self::table::{Cell, Figures};
use super::contest::{Contest, OURS, Workload};
use super::report::{Target, Unit};
use crate::output::Progress;

const SIZES: [(&str, Bytes); 3] = [("1G", GIB), ("64G", Bytes::new(64 * GIB.get())), ("1T", TIB)];
const ROUNDS: u32 = 3;
/// When a kind of call has taken this long in the first round, no more of it are made.
const PATIENCE: Duration = Duration::from_millis(250);
/// Several times the caches of one core.
const EVICTION_BYTES: usize = 16 << 20;

/// The best that the rounds so far have shown of a series of calls.
#[derive(Default)]
struct Series {
    stretches: Stretches,
    time: Option<Duration>,
    calls: usize,
}

impl Series {
    /// `work` makes the calls, and says how many.
    fn watch(&mut self, eviction: &[u8], work: impl FnOnce() -> usize) -> Result<()> {
        // The metadata of 1 GiB would stay in the CPU's caches, and that of 1 TiB cannot. Starting
        // both cold compares the work, not the sizes of the caches.
        black_box(black_box(eviction).iter().step_by(64).fold(0, |sum, byte| sum ^ byte));
        self.stretches.keep_shorter(masking::record(|| _ = work()))
    }

    fn time(&mut self, work: impl FnOnce() -> usize) {
        let start = Instant::now();
        self.calls = work();
        self.time = self.time.into_iter().chain([start.elapsed()]).min();
    }

    fn figures(&self, refused: bool, cut_short: bool) -> Option<Figures> {
        let time = self.time.filter(|_| self.calls > 0)?.as_secs_f64() * 1e9 / self.calls as f64;
        Some(Figures { time, masked: self.stretches.longest(), refused, cut_short })
    }
}

/// One kind of call on one machine, and the frees of what it gave.
struct Trial {
    call: &'static Call,
    /// Fixed by the first round, so that the others repeat it.
    times: Option<usize>,
    refused: bool,
    making: Series,
    freeing: Series,
}

impl Trial {
    /// Makes the calls twice: once to watch the masked stretches, and once to time them without the
    /// two readings of the clock that each stretch costs.
    fn round(&mut self, machine: &mut Machine<'_>, eviction: &[u8]) -> Result<()> {
        let Self { call, times, refused, making, freeing } = self;
        (call.prepare)(machine);
        making.watch(eviction, || {
            let (start, first) = (Instant::now(), times.is_none());
            let in_time = |&done: &usize| done == 0 || !first || start.elapsed() < PATIENCE;
            let all = (0..times.unwrap_or(call.times)).take_while(in_time);
            *times.insert(all.map(|i| *refused |= (call.make)(machine, i).is_none()).count())
        })?;
        freeing.watch(eviction, || machine.free_results())?;
        machine.tidy();

        (call.prepare)(machine);
        making.time(|| (0..times.unwrap_or(0)).map(|i| black_box((call.make)(machine, i))).count());
        freeing.time(|| machine.free_results());
        machine.tidy();
        Ok(())
    }
}

/// The names of a call's rows: its own, and that of its frees if it has any.
fn row_names(call: &Call) -> impl Iterator<Item = String> {
    [call.name.to_owned()].into_iter().chain(call.is_freed.then(|| format!("{}-free", call.name)))
}

/// The names of a cell's two figures: the time and the masked stretch.
fn workload_names(call: &str, age: Age, size: &str) -> [String; 2] {
    ["", "-masked"].map(|suffix| format!("{call}-{}-{size}{suffix}", age.name()))
}

pub fn run(contest: &mut Contest<'_>) -> Result<Table> {
    let (eviction, rounds) = (vec![1; EVICTION_BYTES], contest.rounds().unwrap_or(ROUNDS));
    let mut table = Table::default();
    for (size_index, (size_name, size)) in SIZES.into_iter().enumerate() {
        let mut host = None;
        for age in Age::ALL {
            let wanted = |call: &&Call| {
                let mut names =
                    row_names(call).flat_map(|row| workload_names(&row, age, size_name));
                names.any(|name| contest.wants(&name))
            };
            let trial = |call| {
                let (times, refused, making, freeing) = Default::default();
                Trial { call, times, refused, making, freeing }
            };
            let mut trials: Vec<_> = CALLS.iter().filter(wanted).map(trial).collect();
            if !trials.is_empty() {
                let host = match &mut host {
                    Some(host) => host,
                    None => host.insert(HostMemory::new(size)?),
                };
                let name = format!("{}-{size_name}", age.name());
                measure(host, age, &mut trials, rounds, &eviction, &name).context(name)?;
            }
            for Trial { call, times, refused, making, freeing } in trials {
                let cut_short = times != Some(call.times);
                let all = [making.figures(refused, cut_short), freeing.figures(false, cut_short)];
                for (row, figures) in row_names(call).zip(all) {
                    table.extend(figures.map(|it| (Cell { row, age, size: size_index }, it)));
                }
            }
        }
    }
    enter(contest, &table).map(|()| table)
}

fn measure(
    host: &mut HostMemory,
    age: Age,
    trials: &mut [Trial],
    rounds: u32,
    eviction: &[u8],
    name: &str,
) -> Result<()> {
    let mut progress = Progress::new(name, u64::from(rounds) * trials.len() as u64);
    let mut done = 0;
    for _ in 0..rounds {
        let mut machine = Machine::new(host, age)?;
        for trial in &mut *trials {
            progress.show(done);
            trial.round(&mut machine, eviction).context(trial.call.name)?;
            done += 1;
        }
        machine.check()?;
    }
    Ok(())
}

/// Gives every figure to the contest, which prints `--tsv` and knows a misspelt name.
fn enter(contest: &mut Contest<'_>, table: &Table) -> Result<()> {
    for row in CALLS.iter().flat_map(row_names) {
        for age in Age::ALL {
            for (size, (size_name, _)) in SIZES.into_iter().enumerate() {
                let figures = table.get(&Cell { row: row.clone(), age, size });
                let values = [figures.map(|it| it.time), figures.map(|it| it.masked)];
                for (name, value) in workload_names(&row, age, size_name).into_iter().zip(values) {
                    let workload = Workload::new(name, Unit::Nanoseconds, Target::None);
                    contest.count(workload, || Ok(Vec::from_iter(value.map(|it| (OURS, it)))))?;
                }
            }
        }
    }
    Ok(())
}
