//! `cargo lab fit`: the firmware heap to use for a trace, and the smallest that serves it.
//!
//! A larger heap has other bins and another start for its blocks, so it may fail where a smaller one
//! did not. The search therefore goes up from the peak of live bytes and does not bisect, and it
//! goes on until a margin above the last failure is clean. The top of that margin is the size to use: the
//! smallest holds only for the recorded order of calls, which interrupts change from run to run.
#![forbid(unsafe_code)]

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use framewright::{Bytes, arena};

use crate::input::events::{Action, Trace};
use crate::output::{Progress, print_fields};
use crate::picture::{self, Subject};
use crate::replay::drawing;
use crate::replay::firmware::{self, Firmware};
use crate::replay::player::{Outcome, Player, layout_of};

/// A heap's size and start count in steps of this, on every target.
const GRANULE: u64 = 8;
const SMALLEST_HEAP: u64 = 128;
const PAGE: u64 = 4096;
/// About how many events the scan plays. Past that it takes wider steps.
const BUDGET: u64 = 200_000_000;

#[derive(clap::Args)]
pub struct Args {
    /// A trace or a recorder's capture, as plain text or .xz
    trace: PathBuf,
    /// How far above the last failure every size must serve
    #[arg(long, value_name = "PER CENT", default_value_t = 10)]
    #[arg(value_parser = clap::value_parser!(u64).range(0..=100))]
    margin: u64,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    /// Draw the smallest heap at its peak and at the end
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
}

/// What a trace asks for, whatever the heap.
#[derive(Default)]
struct Demand {
    peak_bytes: u64,
    /// How many events have been played at that peak.
    peak_events: usize,
    /// The peak of the blocks' real sizes; no smaller heap can serve.
    floor: u64,
    align: u64,
    /// The live bytes after each event.
    live: Vec<u64>,
}

impl Demand {
    /// Whether a longer run would probably have needed more. Either the least and the most live bytes
    /// both rose over each of the last three quarters, or the trace ends on a late climb.
    fn is_growing(&self) -> bool {
        let part = |from: usize, to: usize| {
            let live = self.live[self.live.len() * from / 20..self.live.len() * to / 20].iter();
            live.clone().min().copied().zip(live.max().copied())
        };
        let rises = |pair: &[Option<(u64, u64)>]| matches!(*pair, [Some(before), Some(after)] if after.0 > before.0 && after.1 > before.1);
        let (last, earlier_peak) = (self.live.last().copied(), part(0, 18).map(|(_, most)| most));
        [part(5, 10), part(10, 15), part(15, 20)].windows(2).all(rises)
            || last.zip(earlier_peak).is_some_and(|(last, peak)| last > peak + peak / 20)
    }

    fn of(trace: &Trace) -> Result<Self> {
        let mut demand = Self { align: GRANULE, ..Self::default() };
        let mut slots = vec![(0, 0); trace.slots];
        let (mut asked, mut taken) = (0, 0);
        for (done, event) in (1..).zip(&trace.events) {
            let (slot, request) = match event.action {
                Action::Object { slot, bytes, align } => (slot, Some((bytes, align))),
                Action::Resize { slot, bytes } => (slot, Some((bytes, 1))),
                Action::Free { slot } => (slot, None),
                Action::Frames { .. } | Action::Compact => continue,
            };
            let mut sizes = (0, 0);
            if let Some((bytes, align)) = request {
                let fits = bytes.max(align) < firmware::MAX_SIZE.get();
                let layout = layout_of(bytes, align).filter(|_| fits).with_context(|| {
                    format!("line {}: no heap serves {bytes} bytes aligned to {align}", event.line)
                })?;
                sizes = (layout.size() as u64, arena::usable_size_for(layout) as u64);
                demand.align = demand.align.max(align);
            }
            let old = std::mem::replace(&mut slots[slot.index()], sizes);
            (asked, taken) = (asked - old.0 + sizes.0, taken - old.1 + sizes.1);
            demand.live.push(asked);
            demand.floor = demand.floor.max(taken);
            if asked > demand.peak_bytes {
                (demand.peak_bytes, demand.peak_events) = (asked, done);
            }
        }
        ensure!(demand.peak_bytes > 0, "it has no allocations: no `o` lines and no `@fw1` records");
        Ok(demand)
    }
}

struct Search<'a> {
    trace: &'a Trace,
    /// Where in a page the heap is started. A board's linker may put it at any multiple of 8, which
    /// matters only to requests with a larger alignment.
    skews: Vec<u64>,
}

impl Search<'_> {
    fn serves(&self, size: u64) -> Result<bool> {
        for &skew in &self.skews {
            let heap = Firmware::new(Bytes::new(size), skew as usize)?;
            let mut player = Player::new(Box::new(heap), self.trace);
            for event in &self.trace.events {
                if player.play(event)? == Outcome::Refused {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    /// Some size that serves, and is not far above the smallest.
    fn ceiling(&self, floor: u64) -> Result<u64> {
        let limit = firmware::MAX_SIZE;
        let mut slack = floor / 16;
        loop {
            let size = (floor + slack).next_multiple_of(GRANULE).min(limit.get());
            if floor < size && self.serves(size)? {
                return Ok(size);
            }
            ensure!(size < limit.get(), "no heap up to the limit of {limit} serves it");
            slack *= 2;
        }
    }

    /// Narrows a step whose lower end fails and whose upper end serves.
    fn edge(&self, mut fails: u64, mut serves: u64) -> Result<u64> {
        while serves - fails > GRANULE {
            let middle = fails + ((serves - fails) / 2).next_multiple_of(GRANULE);
            *(if self.serves(middle)? { &mut serves } else { &mut fails }) = middle;
        }
        Ok(serves)
    }
}

struct Fit {
    smallest: u64,
    /// Every size tried from here to `checked_to` serves.
    steady: u64,
    checked_to: u64,
    /// In per cent. Less than was asked for if a heap cannot be that large.
    margin: u64,
    step: u64,
    starts_tried: u64,
    starts: u64,
}

fn fit(trace: &Trace, demand: &Demand, margin: u64) -> Result<Fit> {
    // A heap that is no larger than an alignment has starts at which it holds no such address.
    let floor = demand.floor.max(SMALLEST_HEAP - GRANULE).max(demand.align);
    // Starting a heap costs about as much as this many events.
    let cost = |size: u64| trace.events.len() as u64 + 500 + size / 256;
    let starts = demand.align / GRANULE;
    let affordable = (BUDGET / 64 / cost(floor)).clamp(1, PAGE / GRANULE);
    let starts_tried = starts.min(affordable);
    // An odd stride visits every residue of every smaller power of two.
    let stride = (starts / starts_tried) | 1;
    let skews = (0..starts_tried).map(|i| i * stride % starts * GRANULE).collect();
    let search = Search { trace, skews };

    let ceiling = search.ceiling(floor)?;
    let with_margin =
        |size: u64| (size + (size * margin).div_ceil(100)).min(firmware::MAX_SIZE.get());
    let span = with_margin(ceiling) - floor;
    let sizes = (BUDGET / (cost(ceiling) * starts_tried)).max(16);
    let step = (span / sizes).next_power_of_two().max(GRANULE);

    let mut progress = Progress::new("trying sizes", span);
    let (mut smallest, mut steady, mut size) = (None, None, floor);
    loop {
        let previous = size;
        size = (size + step).min(firmware::MAX_SIZE.get());
        if smallest.is_none() {
            size = size.min(ceiling);
        }
        progress.show((size - floor).min(span));
        if !search.serves(size)? {
            ensure!(size < firmware::MAX_SIZE.get(), "no margin fits under the limit of a heap");
            steady = None;
            continue;
        }
        let from = match steady {
            Some(from) => from,
            None => *steady.insert(search.edge(previous, size)?),
        };
        let smallest = *smallest.get_or_insert(from);
        if size >= with_margin(from) {
            return Ok(Fit {
                smallest,
                steady: from,
                checked_to: size,
                margin: margin.min((size - from) * 100 / from),
                step,
                starts_tried,
                starts,
            });
        }
    }
}

fn print(fit: &Fit, demand: &Demand) -> io::Result<()> {
    let Fit { smallest, steady, checked_to, margin, step, starts_tried, starts } = *fit;
    let mut out = io::stdout();
    writeln!(out, "use a heap of {checked_to} bytes, control block and {margin}% margin included")?;
    writeln!(out, "smallest heap: {smallest} bytes, control block included")?;
    let share = 100.0 * demand.peak_bytes as f64 / smallest as f64;
    writeln!(out, "live at the peak: {} bytes ({share:.0}%)", demand.peak_bytes)?;
    writeln!(
        out,
        "margin checked: {margin}%; every size from {steady} to {checked_to} bytes serves, \
         in steps of {step}"
    )?;
    if steady > smallest {
        writeln!(out, "some sizes between {smallest} and {steady} fail")?;
    }
    if starts > 1 {
        let (tried, align) = (
            if starts_tried < starts { starts_tried.to_string() } else { "all".into() },
            demand.align,
        );
        writeln!(
            out,
            "alignments reach {align}: {tried} of {starts} start addresses were checked"
        )?;
    }
    Ok(())
}

pub fn run(args: &Args) -> Result<()> {
    picture::spare_input(args.svg.as_deref(), &args.trace)?;
    let trace = Trace::read(&args.trace)?;
    trace.warn();
    let name = || args.trace.display().to_string();
    let demand = firmware::admit(&trace).and_then(|()| Demand::of(&trace)).with_context(name)?;
    let fit = fit(&trace, &demand, args.margin).with_context(name)?;
    if fit.margin < args.margin {
        let (margin, limit) = (fit.margin, firmware::MAX_SIZE);
        eprintln!("warning: a heap has at most {limit}, which leaves a margin of only {margin}%");
    }
    let growing = demand.is_growing();
    if growing {
        eprintln!(
            "warning: the live bytes were still growing at the end, so a longer run may need more; \
             record for longer, or look for a leak"
        );
    }
    if args.json {
        let fields = [
            ("recommended_bytes", fit.checked_to),
            ("smallest_bytes", fit.smallest),
            ("peak_live_bytes", demand.peak_bytes),
            ("margin_per_cent", fit.margin),
            ("steady_from_bytes", fit.steady),
            ("checked_to_bytes", fit.checked_to),
            ("step_bytes", fit.step),
            ("starts_checked", fit.starts_tried),
            ("starts", fit.starts),
        ];
        let mut fields = Vec::from(fields.map(|(name, value)| (name, value.into())));
        fields.push(("still_growing", growing.into()));
        print_fields(&fields, true)?;
    } else {
        print(&fit, &demand)?;
    }
    if let Some(path) = &args.svg {
        let heap = Box::new(Firmware::new(Bytes::new(fit.smallest), 0)?);
        drawing::observe(heap, &trace, demand.peak_events, Subject::Heap)?
            .save(&args.trace, path)?;
    }
    Ok(())
}
