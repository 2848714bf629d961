//! The figures of the `aged` group side by side, with the verdict on its two targets.
#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::io::{self, Write};

use super::calls::{CALLS, SMALL_BLOCK};
use super::machine::Age;
use super::{SIZES, row_names};
use crate::output::print_table;

/// A masked stretch on the largest machine may be this many times that on the smallest.
const MOST_GROWTH: f64 = 2.0;
/// What cache misses may add to that the first time, in nanoseconds. Only a small machine's
/// metadata is still in the host's caches after it has been built.
const CACHE_MISSES: f64 = 10_000.0;
/// A small block on fragmented memory may take this many times its time on fresh memory.
const MOST_SLOWDOWN: f64 = 10.0;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Cell {
    pub row: String,
    pub age: Age,
    /// An index into `SIZES`.
    pub size: usize,
}

#[derive(Clone, Copy)]
pub struct Figures {
    /// Nanoseconds for one call, on average.
    pub time: f64,
    /// Nanoseconds of the longest stretch with interrupts masked, when the calls are repeated.
    pub masked: f64,
    /// The same when they are first made.
    pub first: f64,
    /// Whether any of the calls was refused.
    pub refused: bool,
    /// Whether the calls were so slow that not all were made.
    pub cut_short: bool,
}

#[derive(Default)]
pub struct Table(BTreeMap<Cell, Figures>);

impl Extend<(Cell, Figures)> for Table {
    fn extend<I: IntoIterator<Item = (Cell, Figures)>>(&mut self, cells: I) {
        self.0.extend(cells);
    }
}

impl Table {
    pub fn get(&self, cell: &Cell) -> Option<Figures> {
        self.0.get(cell).copied()
    }

    fn sizes(&self, row: &str, age: Age) -> [Option<Figures>; SIZES.len()] {
        std::array::from_fn(|size| self.get(&Cell { row: row.into(), age, size }))
    }

    /// The longest stretch on the largest machine over that on the smallest.
    fn growth(&self, row: &str, age: Age) -> Option<f64> {
        let [Some(smallest), .., Some(largest)] = self.sizes(row, age) else { return None };
        Some(if largest.masked == 0.0 { 1.0 } else { largest.masked / smallest.masked })
    }

    /// A small block's time over that on fresh memory, at the size where that is worst.
    fn slowdown(&self, row: &str, age: Age) -> Option<f64> {
        let has_target = row == SMALL_BLOCK && age.run_frames().is_some();
        let pairs = self.sizes(row, age).into_iter().zip(self.sizes(row, Age::Fresh));
        let ratios = pairs.filter_map(|(aged, fresh)| Some(aged?.time / fresh?.time));
        ratios.reduce(f64::max).filter(|_| has_target)
    }

    /// `None` if nothing of the row was measured.
    fn line(&self, row: &str, age: Age) -> Option<Vec<String>> {
        let sizes = self.sizes(row, age);
        sizes.iter().flatten().next()?;
        let mark = |is: bool, mark: &'static str| if is { mark } else { "" };
        let time = |it: Figures| {
            format!("{}{}{:.0}", mark(it.refused, "*"), mark(it.cut_short, "~"), it.time)
        };
        let mut line = vec![format!("{row}-{}", age.name())];
        line.extend(sizes.map(|it| it.map(time).unwrap_or_default()));
        line.extend(sizes.map(|it| it.map(|it| it.masked.to_string()).unwrap_or_default()));
        let [smallest, .., largest] = sizes.map(|it| it.map(|it| it.first));
        line.extend([smallest, largest].map(|it| it.map(|it| it.to_string()).unwrap_or_default()));
        let at_first = smallest.zip(largest).map(|(a, b)| b <= MOST_GROWTH * a + CACHE_MISSES);
        let ratios =
            [(self.growth(row, age), MOST_GROWTH), (self.slowdown(row, age), MOST_SLOWDOWN)];
        line.extend(ratios.map(|(it, _)| it.map(|it| format!("{it:.1}x")).unwrap_or_default()));
        let verdicts = ratios.into_iter().filter_map(|(ratio, most)| Some(ratio? <= most));
        let met = verdicts.chain(at_first).reduce(|a, b| a && b);
        line.push(met.map_or("", |met| if met { "met" } else { "MISSED" }).into());
        Some(line)
    }

    pub fn print(&self) -> io::Result<()> {
        let names = ["time", "masked"].map(|what| SIZES.map(|(size, _)| format!("{what} {size}")));
        let mut header = vec!["call, in ns"];
        header.extend(names.iter().flatten().map(String::as_str));
        header.extend(["first 1G", "first 1T", "growth", "slowdown", ""]);
        let rows = CALLS.iter().flat_map(row_names);
        print_table(
            &header,
            rows.flat_map(|row| Age::ALL.map(|age| self.line(&row, age))).flatten().collect(),
        )?;
        writeln!(
            io::stdout(),
            "\nmasked: the longest stretch with interrupts masked when the calls are repeated; first: the first time\n\
             growth: masked at 1T over masked at 1G; the target is {MOST_GROWTH} at most, \
             and for first the same plus {CACHE_MISSES} ns of cache misses\n\
             slowdown: a small block's time over that on fresh memory; the target is {MOST_SLOWDOWN} at most\n\
             *: some or all calls were refused; ~: too slow for all calls to be made"
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(time: f64, masked: f64, first_at_1t: f64) -> String {
        let mut table = Table::default();
        let cells = [
            (Age::Fresh, 2, 20.0, 90.0),
            (Age::Full, 0, 30.0, 100.0),
            (Age::Full, 2, time, masked),
        ];
        table.extend(cells.map(|(age, size, time, masked)| {
            let first = if size == 0 { 500.0 } else { first_at_1t };
            let figures = Figures { time, masked, first, refused: false, cut_short: false };
            (Cell { row: SMALL_BLOCK.into(), age, size }, figures)
        }));
        assert_eq!(table.line(SMALL_BLOCK, Age::Fresh).unwrap().last().unwrap(), "");
        table.line(SMALL_BLOCK, Age::Full).unwrap().pop().unwrap()
    }

    #[test]
    fn a_row_must_meet_every_target() {
        assert_eq!(verdict(200.0, 200.0, 11_000.0), "met");
        assert_eq!(verdict(200.0, 200.0, 11_001.0), "MISSED");
        assert_eq!(verdict(201.0, 200.0, 500.0), "MISSED");
        assert_eq!(verdict(200.0, 201.0, 500.0), "MISSED");
    }
}
