//! `cargo lab`: runs the real library on the host, over anonymous memory that stands in for RAM.
#![cfg_attr(not(feature = "tools"), allow(dead_code))]

mod bench;
mod cpu;
mod direct_map;
#[cfg(feature = "tools")]
mod dump;
#[cfg(feature = "tools")]
mod fit;
#[cfg(feature = "tools")]
mod fuzz;
mod host_heap;
mod input;
#[cfg(feature = "tools")]
mod map;
mod output;
#[cfg(feature = "tools")]
mod picture;
mod ram;
#[cfg(feature = "tools")]
mod replay;
#[cfg(feature = "tools")]
mod symbols;

use std::io::ErrorKind;
use std::process::ExitCode;

use clap::Parser;

#[global_allocator]
static HOST_HEAP: host_heap::HostHeap = host_heap::HostHeap;

/// Runs framewright on the host. Sizes are written 4096, 16K, 768M or 1T.
#[derive(Parser)]
#[command(bin_name = "cargo lab")]
enum Command {
    /// Start the frame allocator on a memory map, and report what it costs
    #[cfg(feature = "tools")]
    Map(map::Args),
    /// Play a trace or a capture, and report or draw the result
    #[cfg(feature = "tools")]
    Replay(replay::Args),
    /// Find the smallest firmware heap that serves a trace or a capture
    #[cfg(feature = "tools")]
    Fit(fit::Args),
    /// List and draw the heap in a dump of a board's RAM, and name its damage
    #[cfg(feature = "tools")]
    Dump(dump::Args),
    /// Name the sites in a log of the `debug` feature: function, file and line
    #[cfg(feature = "tools")]
    Symbols(symbols::Args),
    /// Measure framewright beside other allocators
    Bench(bench::Args),
    /// Try the readers on damaged copies of the samples
    #[cfg(feature = "tools")]
    Fuzz(fuzz::Args),
}

fn main() -> ExitCode {
    cpu::note_stack();
    let result = match Command::parse() {
        #[cfg(feature = "tools")]
        Command::Map(args) => map::run(&args),
        #[cfg(feature = "tools")]
        Command::Replay(args) => replay::run(&args),
        #[cfg(feature = "tools")]
        Command::Fit(args) => fit::run(&args),
        #[cfg(feature = "tools")]
        Command::Symbols(args) => symbols::run(&args),
        #[cfg(feature = "tools")]
        Command::Dump(args) => dump::run(&args),
        Command::Bench(args) => bench::run(&args),
        #[cfg(feature = "tools")]
        Command::Fuzz(args) => fuzz::run(&args),
    };
    let Err(error) = result else { return ExitCode::SUCCESS };
    // A reader such as `head` has seen enough.
    if error.downcast_ref::<std::io::Error>().is_some_and(|e| e.kind() == ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}
