//! `cargo lab bench`: framewright beside other allocators, in one process.

mod contest;
mod frames;
mod heap;
mod report;
mod space;
mod timing;

use anyhow::Result;
use clap::ValueEnum;

use self::contest::Contest;

#[derive(Clone, Copy, ValueEnum)]
enum Group {
    /// Time to allocate and free frames
    Frames,
    /// Time to allocate and free heap blocks
    Heap,
    /// Share of a heap that is in use at the first failure
    Space,
}

#[derive(clap::Args)]
pub struct Args {
    group: Group,
    /// Print `workload, allocator, value, unit`, separated by tabs
    #[arg(long)]
    tsv: bool,
    /// Run only these workloads
    #[arg(short, long, value_name = "NAME,...", value_delimiter = ',')]
    workload: Vec<String>,
    /// Run only the allocators whose names contain one of these
    #[arg(short, long, value_name = "NAME,...", value_delimiter = ',')]
    allocator: Vec<String>,
    /// Timed runs of each allocator, of which the best counts [default: 7, or as many as fit in 1.5 s]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: Option<u32>,
}

pub fn run(args: &Args) -> Result<()> {
    let mut contest = Contest::new(args);
    match args.group {
        Group::Frames => frames::run(&mut contest)?,
        Group::Heap => heap::run(&mut contest)?,
        Group::Space => space::run(&mut contest)?,
    }
    let rows = contest.finish()?;
    Ok(if args.tsv { report::print_tsv(&rows) } else { report::print_tables(&rows) }?)
}
