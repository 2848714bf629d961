//! `cargo lab replay`: a trace or a capture, played on the real allocator.

pub mod drawing;
pub mod firmware;
pub mod kernel;
pub mod player;

use std::io::{self, BufWriter, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use framewright::{Bytes, PhysRange, map::Region};

use self::firmware::Firmware;
use self::kernel::Kernel;
use self::player::{Machine, Outcome, Player};
use crate::input::events::Trace;
use crate::input::{self, size};
use crate::output::{Progress, print_fields};
use crate::picture::{self, Subject};

#[derive(clap::Args)]
pub struct Args {
    /// A trace or a recorder's capture, as plain text or .xz
    trace: PathBuf,
    #[command(flatten)]
    memory: MemoryArgs,
    /// Print only where each request was placed, or `-`
    #[arg(long)]
    addresses: bool,
    /// Print the summary as JSON
    #[arg(long, conflicts_with = "addresses")]
    json: bool,
    /// Draw the memory at its peak and at the end
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
struct MemoryArgs {
    /// Frames and the kernel heap, on one range from address 0
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    ram: Option<Bytes>,
    /// Frames and the kernel heap, on a machine's memory map
    #[arg(long, value_name = "FILE")]
    map: Option<PathBuf>,
    /// The firmware heap alone
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    arena: Option<Bytes>,
}

impl MemoryArgs {
    /// Read once, since the map may come through a pipe. None for `--arena`.
    fn regions(&self) -> Result<Vec<Region>> {
        let whole = self.ram.map(|size| Region::usable(PhysRange::at(0, size)));
        self.map.as_deref().map_or(Ok(Vec::from_iter(whole)), input::map::read)
    }

    fn start(&self, regions: &[Region], trace: &Trace) -> Result<Box<dyn Machine>> {
        if let Some(size) = self.arena {
            firmware::admit(trace)?;
            return Ok(Box::new(Firmware::new(size, 0)?));
        }
        Ok(Box::new(Kernel::for_trace(regions, trace)?))
    }

    fn subject(&self) -> Subject {
        if self.arena.is_some() { Subject::Heap } else { Subject::Frames }
    }
}

fn print_outcome(out: &mut impl Write, outcome: &Outcome) -> io::Result<()> {
    match outcome {
        Outcome::Placed(address) => writeln!(out, "{address:#x}"),
        Outcome::Refused => writeln!(out, "-"),
        Outcome::Freed => Ok(()),
        Outcome::Compacted(moves) => {
            moves.iter().try_for_each(|(id, to)| writeln!(out, "moved {id} {:#x}", to.get()))?;
            writeln!(out, "compacted")
        }
    }
}

pub fn run(args: &Args) -> Result<()> {
    for input in args.memory.map.iter().chain([&args.trace]) {
        picture::spare_input(args.svg.as_deref(), input)?;
    }
    let regions = args.memory.regions()?;
    // A size that cannot work is refused before a long trace is read.
    args.memory.start(&regions, &Trace::default())?;
    let trace = Trace::read(&args.trace)?;
    trace.warn();
    let mut player = Player::new(args.memory.start(&regions, &trace)?, &trace);
    let mut out = BufWriter::new(io::stdout());
    let mut progress = Progress::new("replaying", trace.events.len() as u64);
    for (done, event) in (0..).zip(&trace.events) {
        progress.tick(done);
        let outcome = player.play(event)?;
        if args.addresses {
            print_outcome(&mut out, &outcome)?;
        }
    }
    drop(progress);
    out.flush()?;
    player.machine.check().context("a fault in framewright")?;

    let totals = player.totals;
    if !args.addresses {
        let mut fields = vec![
            ("events", totals.events.into()),
            ("requests", totals.requests.into()),
            ("refused", totals.refused.into()),
            ("first_refused_line", totals.first_refused_line.into()),
            ("peak_live_bytes", totals.peak_bytes.into()),
            ("live_bytes", totals.live_bytes.into()),
            ("moved_frames", totals.moved.into()),
        ];
        fields
            .extend(player.machine.figures().into_iter().map(|(name, value)| (name, value.into())));
        print_fields(&fields, args.json)?;
    }
    drop(player);
    if let Some(path) = &args.svg {
        let machine = args.memory.start(&regions, &trace)?;
        let picture = drawing::observe(machine, &trace, totals.peak_events, args.memory.subject())?;
        picture.save(&args.trace, path)?;
    }
    Ok(())
}
