//! The method: the same requests for everyone, runs interleaved, the best run counts.
#![forbid(unsafe_code)]

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use wildmatch::WildMatch;

use super::Args;
use super::report::{OURS, Row, Target, Unit};
use super::timing::{Deadline, Outcome, Stop};
use crate::output::Progress;

const LEAST_ROUNDS: u32 = 7;
/// A virtual machine can be slow for a second on end, which would cover all rounds of a short run.
const LEAST_TIME: Duration = Duration::from_millis(1500);
const MOST_ROUNDS: u32 = 200;
/// Workloads that a message lists.
const MOST_NAMES: usize = 70;

/// An allocator with one choice of settings. Entrants of one name share a result: their best.
#[derive(Clone, Copy)]
pub struct Entrant<Start> {
    pub name: &'static str,
    pub start: Start,
}

pub struct Workload {
    name: String,
    unit: Unit,
    target: Target,
}

impl Workload {
    pub fn new(name: impl Into<String>, unit: Unit, target: Target) -> Self {
        Self { name: name.into(), unit, target }
    }

    /// A time that should be `ratio` times shorter than the best peer's.
    pub fn timed(name: &str, ratio: f64) -> Self {
        Self::new(name, Unit::Nanoseconds, Target::Ratio(ratio))
    }
}

/// The workloads of one group, as far as the user selected them.
pub struct Contest<'a> {
    args: &'a Args,
    workloads: Vec<String>,
    allocators: BTreeSet<&'static str>,
    rows: Vec<Row>,
}

impl<'a> Contest<'a> {
    pub fn new(args: &'a Args) -> Self {
        Self { args, workloads: Vec::new(), allocators: BTreeSet::new(), rows: Vec::new() }
    }

    /// How many rounds the user asked for.
    pub fn rounds(&self) -> Option<u32> {
        self.args.rounds
    }

    /// Whether the user selected this workload.
    pub fn wants(&self, name: &str) -> bool {
        let patterns = &self.args.workload;
        patterns.is_empty() || patterns.iter().any(|pattern| WildMatch::new(pattern).matches(name))
    }

    /// Generates the requests once, then has `play` give them to each entrant in turn.
    pub fn run<Start, Requests>(
        &mut self,
        workload: Workload,
        entrants: &[Entrant<Start>],
        generate: impl FnOnce() -> Result<Requests>,
        play: impl Fn(&Start, &Requests, Deadline) -> Outcome,
    ) -> Result<()> {
        self.workloads.push(workload.name.clone());
        self.allocators.extend(entrants.iter().map(|entrant| entrant.name));
        let parts = &self.args.allocator;
        let wanted = |name: &str| parts.is_empty() || parts.iter().any(|part| name.contains(part));
        let entrants: Vec<_> = entrants.iter().filter(|entrant| wanted(entrant.name)).collect();
        if entrants.is_empty() || !self.wants(&workload.name) {
            return Ok(());
        }
        let requests = generate()?;
        let names: Vec<_> = entrants.iter().map(|entrant| entrant.name).collect();
        self.interleave(workload, &names, &|i, limit| play(&entrants[i].start, &requests, limit))
    }

    /// A workload whose figures are counted rather than timed, and so are taken once.
    pub fn count(
        &mut self,
        workload: Workload,
        figures: impl FnOnce() -> Result<Vec<(&'static str, f64)>>,
    ) -> Result<()> {
        if !self.wants(&workload.name) {
            self.workloads.push(workload.name);
            self.allocators.insert(OURS);
            return Ok(());
        }
        let entrants: Vec<_> =
            figures()?.into_iter().map(|(name, start)| Entrant { name, start }).collect();
        self.run(workload, &entrants, || Ok(()), |&figure, (), _| Ok(figure))
    }

    fn interleave(
        &mut self,
        Workload { name, unit, target }: Workload,
        entrants: &[&'static str],
        play: &dyn Fn(usize, Deadline) -> Outcome,
    ) -> Result<()> {
        let (rounds, least_time) = match self.args.rounds {
            _ if !unit.is_time() => (1, Duration::ZERO),
            Some(rounds) => (rounds, Duration::ZERO),
            None => (LEAST_ROUNDS, LEAST_TIME),
        };
        let start = Instant::now();
        let all_rounds = (0..MOST_ROUNDS.max(rounds))
            .take_while(|&done| done < rounds || start.elapsed() < least_time);
        let mut row = Row::new(name, unit, target, entrants);
        let mut progress = Progress::new(&row.workload, u64::from(rounds) * entrants.len() as u64);
        let mut retired = vec![false; entrants.len()];
        let mut finished = vec![false; entrants.len()];
        for (step, i) in (0..).zip(all_rounds.flat_map(|_| 0..entrants.len())) {
            progress.show(step);
            if retired[i] {
                continue;
            }
            let attempt = || play(i, Deadline::start(entrants[i] != OURS));
            // A busy host must not cost a good peer its place, so one late run is forgiven.
            match attempt().or_else(|stop| if stop == Stop::Late { attempt() } else { Err(stop) }) {
                Ok(value) => {
                    row.record(entrants[i], value);
                    finished[i] = true;
                }
                Err(Stop::Late | Stop::OutOfMemory) => retired[i] = !finished[i],
                Err(Stop::Broken(why)) => bail!("{} on {}: {why}", entrants[i], row.workload),
            }
        }
        self.rows.push(row);
        Ok(())
    }

    /// The results, unless the user asked for something that the group does not have.
    pub fn finish(self) -> Result<Vec<Row>> {
        for name in &self.args.workload {
            let known = self.workloads.iter().any(|known| WildMatch::new(name).matches(known));
            let (shown, others) = self.workloads.split_at(self.workloads.len().min(MOST_NAMES));
            let more = if others.is_empty() { "" } else { " and more of that form" };
            ensure!(known, "no workload {name:?}; there are {}{more}", shown.join(", "));
        }
        for part in &self.args.allocator {
            let known = self.allocators.iter().any(|name| name.contains(part));
            ensure!(known, "no allocator {part:?}; there are {:?}", self.allocators);
        }
        Ok(self.rows)
    }
}
