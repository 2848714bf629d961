//! `cargo lab bench`: framewright beside other allocators, in one process.

#[cfg(feature = "tools")]
mod aged;
mod contest;
mod daily;
mod frames;
#[cfg(feature = "tools")]
mod growth;
mod heap;
#[cfg(feature = "tools")]
mod placement;
mod programs;
mod report;
#[cfg(feature = "tools")]
mod scaling;
mod space;
mod timing;

use anyhow::Result;
use clap::ValueEnum;

use self::contest::Contest;

#[derive(Clone, Copy, ValueEnum)]
enum Group {
    /// Time of what a kernel does all day: objects, pages, packets and vectors
    Daily,
    /// Time to allocate and free frames
    Frames,
    /// Time to allocate and free heap blocks
    Heap,
    /// Time of the heap calls of real programs
    Programs,
    /// Share of a heap that is in use at the first failure
    Space,
    /// Shared locks taken per thousand operations, on 1 to 64 simulated CPUs
    #[cfg(feature = "tools")]
    Scaling,
    /// Time and longest masked stretch of each call, on fragmented machines of 1 GiB to 1 TiB
    #[cfg(feature = "tools")]
    Aged,
    /// 2 MiB blocks that a Linux trace touches, with and without compaction
    #[cfg(feature = "tools")]
    Placement,
    /// Time and memory at ten times the frames, live objects, mappings or map entries
    #[cfg(feature = "tools")]
    Growth,
}

#[derive(clap::Args)]
pub struct Args {
    group: Group,
    /// Print `workload, allocator, value, unit`, separated by tabs
    #[arg(long)]
    tsv: bool,
    /// Run only these workloads; `*` stands for any text
    #[arg(short, long, value_name = "NAME,...", value_delimiter = ',')]
    workload: Vec<String>,
    /// Run only the allocators whose names contain one of these
    #[arg(short, long, value_name = "NAME,...", value_delimiter = ',')]
    allocator: Vec<String>,
    /// Timed runs of each allocator, of which the best counts [default: 7, or as many as fit in 1.5 s; 3 for aged]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: Option<u32>,
    /// Draw the ratios in this file
    #[cfg(feature = "tools")]
    #[arg(long)]
    svg: Option<std::path::PathBuf>,
}

pub fn run(args: &Args) -> Result<()> {
    let mut contest = Contest::new(args);
    match args.group {
        Group::Daily => daily::run(&mut contest)?,
        Group::Frames => frames::run(&mut contest)?,
        Group::Heap => heap::run(&mut contest)?,
        Group::Programs => programs::run(&mut contest)?,
        Group::Space => space::run(&mut contest)?,
        #[cfg(feature = "tools")]
        Group::Scaling => scaling::run(&mut contest)?,
        #[cfg(feature = "tools")]
        Group::Aged => {
            let table = aged::run(&mut contest)?;
            if !args.tsv {
                anyhow::ensure!(args.svg.is_none(), "--svg needs a group that has peers");
                contest.finish()?;
                return Ok(table.print()?);
            }
        }
        #[cfg(feature = "tools")]
        Group::Placement => placement::run(&mut contest)?,
        #[cfg(feature = "tools")]
        Group::Growth => growth::run(&mut contest)?,
    }
    let rows = contest.finish()?;
    if args.tsv { report::print_tsv(&rows) } else { report::print_tables(&rows) }?;
    #[cfg(feature = "tools")]
    if let Some(path) = &args.svg {
        let ratios = rows.iter().filter_map(|row| Some((row.workload.as_str(), row.ratio()?)));
        crate::picture::ratios::save(ratios, path)?;
    }
    Ok(())
}
