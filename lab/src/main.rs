//! `cargo lab`: runs the real library on the host, over anonymous memory that stands in for RAM.

mod bench;
mod cpu;
mod input;
mod output;
mod ram;

use std::io::ErrorKind;
use std::process::ExitCode;

use clap::Parser;

// Peers that keep their state on the host's heap get the fastest one.
#[global_allocator]
static HOST_HEAP: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Runs framewright on the host. Sizes are written 4096, 16K, 768M or 1T.
#[derive(Parser)]
#[command(bin_name = "cargo lab")]
enum Command {
    /// Measure framewright beside other allocators
    Bench(bench::Args),
}

fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Bench(args) => bench::run(&args),
    };
    let Err(error) = result else { return ExitCode::SUCCESS };
    // A reader such as `head` has seen enough.
    if error.downcast_ref::<std::io::Error>().is_some_and(|e| e.kind() == ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}
