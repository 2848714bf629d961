//! Results beside their targets, as tables or as tab-separated values.
#![forbid(unsafe_code)]

use std::io::{self, Write};

use crate::output::print_table;

pub const OURS: &str = "framewright";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Unit {
    Nanoseconds,
    Pages,
    PerCent,
    Blocks,
    Frames,
    Bytes,
    BytesEach,
    /// For each thousand operations.
    Locks,
}

impl Unit {
    pub fn is_time(self) -> bool {
        self == Self::Nanoseconds
    }

    fn label(self) -> &'static str {
        match self {
            Self::Nanoseconds => "ns",
            Self::Pages => "pages",
            Self::PerCent => "%",
            Self::Blocks => "blocks",
            Self::Frames => "frames",
            Self::Bytes => "bytes",
            Self::BytesEach => "bytes/each",
            Self::Locks => "locks/1000",
        }
    }

    fn better(self, a: f64, b: f64) -> f64 {
        if matches!(self, Self::Pages | Self::PerCent) { a.max(b) } else { a.min(b) }
    }

    fn show(self, value: Option<f64>) -> String {
        let decimals = if matches!(self, Self::Pages | Self::Blocks | Self::Frames | Self::Bytes) {
            0
        } else {
            2
        };
        value.map_or("-".into(), |value| format!("{value:.decimals$}"))
    }
}

#[derive(Clone, Copy)]
pub enum Target {
    /// The best peer's time over ours is at least this.
    Ratio(f64),
    AtLeast(f64),
    AtMost(f64),
    None,
}

pub struct Row {
    pub workload: String,
    unit: Unit,
    target: Target,
    values: Vec<(&'static str, Option<f64>)>,
}

impl Row {
    pub fn new(workload: String, unit: Unit, target: Target, entrants: &[&'static str]) -> Self {
        let values = distinct(entrants.iter().copied()).into_iter().map(|name| (name, None));
        Self { workload, unit, target, values: values.collect() }
    }

    /// Keeps `value` if it is the allocator's best so far.
    pub fn record(&mut self, allocator: &str, value: f64) {
        for (_, best) in self.values.iter_mut().filter(|(name, _)| *name == allocator) {
            *best = Some(best.map_or(value, |best| self.unit.better(best, value)));
        }
    }

    /// `None` if the allocator did not take part, `Some(None)` if it did not finish.
    fn value(&self, allocator: &str) -> Option<Option<f64>> {
        self.values.iter().find(|(name, _)| *name == allocator).map(|&(_, value)| value)
    }

    /// The best peer's time over ours.
    pub fn ratio(&self) -> Option<f64> {
        let peers =
            self.values.iter().filter(|(name, _)| *name != OURS && !name.starts_with("ref:"));
        let best = peers.filter_map(|&(_, value)| value).reduce(f64::min)?;
        self.unit.is_time().then_some(best / self.value(OURS)??)
    }

    /// The target in words, and whether it is met if that is known.
    fn verdict(&self) -> (String, Option<bool>) {
        let ours = self.value(OURS).flatten();
        let (words, met) = match self.target {
            Target::Ratio(least) => (format!("{least}x"), self.ratio().map(|ratio| ratio >= least)),
            Target::AtLeast(least) => (format!(">= {least}"), ours.map(|ours| ours >= least)),
            Target::AtMost(most) => (format!("<= {most}"), ours.map(|ours| ours <= most)),
            Target::None => (String::new(), None),
        };
        (words, if self.value(OURS) == Some(None) { Some(false) } else { met })
    }
}

fn distinct(names: impl Iterator<Item = &'static str>) -> Vec<&'static str> {
    let mut seen = Vec::new();
    for name in names {
        if !seen.contains(&name) {
            seen.push(name);
        }
    }
    seen
}

pub fn print_tsv(rows: &[Row]) -> io::Result<()> {
    let mut out = io::stdout().lock();
    for Row { workload, unit, values, .. } in rows {
        for &(allocator, value) in values {
            writeln!(out, "{workload}\t{allocator}\t{}\t{}", unit.show(value), unit.label())?;
        }
    }
    Ok(())
}

pub fn print_tables(rows: &[Row]) -> io::Result<()> {
    let allocators = distinct(rows.iter().flat_map(|row| row.values.iter().map(|value| value.0)));
    let ratios = rows.iter().any(|row| row.ratio().is_some());
    let mut header = vec!["workload", "unit"];
    header.extend(&allocators);
    header.extend(ratios.then_some("ratio"));
    header.extend(["target", ""]);
    let cells = |row: &Row| {
        let mut cells = vec![row.workload.clone(), row.unit.label().into()];
        let value = |name: &&str| row.value(name).map(|value| row.unit.show(value));
        cells.extend(allocators.iter().map(|name| value(name).unwrap_or_default()));
        if ratios {
            cells.push(row.ratio().map(|ratio| format!("{ratio:.2}x")).unwrap_or_default());
        }
        let (target, met) = row.verdict();
        cells.extend([target, met.map_or("", |met| if met { "met" } else { "MISSED" }).into()]);
        cells
    };
    print_table(&header, rows.iter().map(cells).collect())?;
    if ratios {
        writeln!(io::stdout(), "\nratio: the best peer's time over framewright's")?;
    }
    if rows.iter().any(|row| row.values.iter().any(|value| value.1.is_none())) {
        writeln!(io::stdout(), "-: too slow, or out of memory")?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn row(results: &[(&'static str, f64)]) -> Row {
        let names: Vec<_> = results.iter().map(|result| result.0).collect();
        let mut row = Row::new("pair".into(), Unit::Nanoseconds, Target::Ratio(2.0), &names);
        results.iter().for_each(|&(name, value)| row.record(name, value));
        row
    }

    #[test]
    fn the_ratio_takes_the_best_peer_at_its_best_setting_and_no_reference() {
        let row = row(&[(OURS, 4.0), ("a", 12.0), ("b", 20.0), ("b", 6.0), ("ref:c", 1.0)]);
        assert_eq!(row.ratio(), Some(1.5));
        assert_eq!(row.verdict().1, Some(false));
        assert_eq!(row.values.len(), 4);
    }

    #[test]
    fn a_ratio_has_no_verdict_without_a_peer() {
        assert_eq!(row(&[(OURS, 4.0)]).verdict().1, None);
        assert_eq!(row(&[(OURS, 4.0), ("a", 8.0)]).verdict().1, Some(true));
    }
}
