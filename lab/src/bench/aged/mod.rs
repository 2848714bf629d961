//! The `aged` group: each kind of call on a fresh, a fragmented and a much-extended machine.
//!
//! The longest stretch with interrupts masked is a maximum, so one page fault or one interrupt of
//! the host would spoil it. But the library is deterministic. Each round therefore builds the same
//! machine again in the same host memory and makes the same calls, and every stretch counts with the
//! shortest time that it took in any round. Page faults hit only the first round, and noise rarely
//! hits one stretch in all of them. A cost that the library pays only once is in every round, and stays.
//!
//! The first calls on a large machine also miss the host's caches, which says nothing of the work
//! that they do. So the longest stretch is given twice: the first time, and when the calls are repeated.

mod calls;
mod machine;
mod masking;
mod table;

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use framewright::{Bytes, GIB, TIB};

use self::calls::{CALLS, Call};
use self::machine::{Age, HostMemory, Machine};
use self::masking::Stretches;
pub use self::table::Table;
use self::table::{Cell, Figures};
use super::contest::{Contest, Workload};
use super::report::{OURS, Target, Unit};
use crate::output::Progress;

const SIZES: [(&str, Bytes); 3] = [("1G", GIB), ("64G", Bytes::new(64 * GIB.get())), ("1T", TIB)];
const ROUNDS: u32 = 3;
/// When a kind of call has taken this long in the first round, no more of it are made.
const PATIENCE: Duration = Duration::from_millis(250);
/// How often a machine gets the same calls again.
const REPEATS: usize = 3;

#[derive(Clone, Copy, PartialEq)]
enum Pass {
    /// Watches the masked stretches, for the nth time on this machine.
    Watched(usize),
    /// Times the calls without the two readings of the clock that each stretch costs.
    Timed,
}

/// The best that the rounds so far have shown of a series of calls.
#[derive(Default)]
struct Series {
    /// For each watched pass.
    stretches: [Stretches; 1 + REPEATS],
    time: Option<Duration>,
    calls: usize,
}

impl Series {
    /// `work` makes the calls, and says how many.
    fn measure(&mut self, pass: Pass, work: impl FnOnce() -> usize) -> Result<()> {
        let timed = || {
            let start = Instant::now();
            self.calls = work();
            self.time = self.time.into_iter().chain([start.elapsed()]).min();
        };
        match pass {
            Pass::Watched(index) => self.stretches[index].keep_shorter(masking::record(timed))?,
            Pass::Timed => timed(),
        }
        Ok(())
    }

    fn figures(&self, refused: bool, cut_short: bool) -> Option<Figures> {
        let time = self.time.filter(|_| self.calls > 0)?.as_secs_f64() * 1e9 / self.calls as f64;
        let [first, repeats @ ..] = self.stretches.each_ref().map(Stretches::longest);
        let masked = repeats.into_iter().flatten().reduce(f64::min)?;
        Some(Figures { time, masked, first: first?, refused, cut_short })
    }
}

/// One kind of call on one machine, and the frees of what it gave.
struct Trial {
    call: &'static Call,
    /// Fixed by the very first pass, so that the others repeat it.
    times: Option<usize>,
    refused: bool,
    making: Series,
    freeing: Series,
}

impl Trial {
    fn is_cut_short(&self) -> bool {
        self.times != Some(self.call.times)
    }

    fn pass(&mut self, pass: Pass, machine: &mut Machine<'_>) -> Result<()> {
        let Self { call, times, refused, making, freeing } = self;
        (call.prepare)(machine);
        making.measure(pass, || {
            let deadline = times.is_none().then(|| Instant::now() + PATIENCE);
            let in_time =
                |&done: &usize| done == 0 || deadline.is_none_or(|it| Instant::now() < it);
            let all = (0..times.unwrap_or(call.times)).take_while(in_time);
            *times.insert(all.map(|i| *refused |= (call.make)(machine, i).is_none()).count())
        })?;
        freeing.measure(pass, || machine.free_results())?;
        machine.tidy();
        Ok(())
    }

    /// Very slow calls are repeated only once, and that also gives their time.
    fn round(&mut self, machine: &mut Machine<'_>) -> Result<()> {
        self.pass(Pass::Watched(0), machine)?;
        if self.is_cut_short() {
            return self.pass(Pass::Watched(1), machine);
        }
        let mut passes = (1..=REPEATS).flat_map(|index| [Pass::Watched(index), Pass::Timed]);
        passes.try_for_each(|pass| self.pass(pass, machine))
    }
}

/// The names of a call's rows: its own, and that of its frees if it has any.
fn row_names(call: &Call) -> impl Iterator<Item = String> {
    [call.name.to_owned()].into_iter().chain(call.is_freed.then(|| format!("{}-free", call.name)))
}

/// The names of a cell's figures: the time, and the masked stretch when repeated and at first.
fn workload_names(call: &str, age: Age, size: &str) -> [String; 3] {
    ["", "-masked", "-masked-first"].map(|suffix| format!("{call}-{}-{size}{suffix}", age.name()))
}

pub fn run(contest: &mut Contest<'_>) -> Result<Table> {
    let rounds = contest.rounds().unwrap_or(ROUNDS);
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
                measure(host, age, &mut trials, rounds, &name).context(name)?;
            }
            for trial in trials {
                let cut_short = trial.is_cut_short();
                let Trial { call, refused, making, freeing, .. } = trial;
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
    name: &str,
) -> Result<()> {
    let mut progress = Progress::new(name, u64::from(rounds) * trials.len() as u64);
    let mut done = 0;
    for _ in 0..rounds {
        let mut machine = Machine::new(host, age)?;
        for trial in &mut *trials {
            progress.show(done);
            trial.round(&mut machine).context(trial.call.name)?;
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
                let values =
                    figures.map_or([None; 3], |it| [it.time, it.masked, it.first].map(Some));
                for (name, value) in workload_names(&row, age, size_name).into_iter().zip(values) {
                    let workload = Workload::new(name, Unit::Nanoseconds, Target::None);
                    contest.count(workload, || Ok(Vec::from_iter(value.map(|it| (OURS, it)))))?;
                }
            }
        }
    }
    Ok(())
}
