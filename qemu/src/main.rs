//! `cargo qemu`: sets up the machine, then builds, boots and tests the kernels and firmware.

#![forbid(unsafe_code)]

mod boards;
mod c;
mod cross;
mod emulator;
mod kernels;
mod lint;
mod manual;
mod process;
mod setup;
mod sites;
mod suite;

use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};

use setup::Target;
use suite::{GuestTest, Selection};

/// Boots framewright's demo kernel in QEMU, installing whatever that needs.
#[derive(Parser)]
#[command(bin_name = "cargo qemu", args_conflicts_with_subcommands = true)]
struct Arguments {
    /// Boot the firmware demo on this board instead
    #[arg(long, exclusive = true)]
    board: Option<boards::Board>,
    #[command(subcommand)]
    task: Option<Task>,
    #[command(flatten)]
    demo: kernels::Demo,
}

#[derive(Subcommand)]
enum Task {
    /// Run the quick tier: the library's host tests, an x86-64 kernel and one board
    Test(Selection),
    /// Run rustfmt and clippy on the bare-metal code, and check the library on its targets
    Lint,
    /// Write ELF, binary and Intel HEX files for a real board, and a UF2 file for the Pico
    Image(boards::Image),
    /// Compare the firmware heap's flash, RAM and instructions with its peers' on a Cortex-M0
    Size,
    /// Count the instructions of a frame, a typed object and a small block in a kernel, beside peers
    Cost,
    /// Build the static library and the header for a kernel in C
    CLibrary(c::Library),
    /// Print how much of that library a kernel links, by what it calls
    CSize(c::Sizes),
    /// Build the heap as a static library, with its header and CMake package, for firmware in C
    BoardLibrary(boards::Library),
    /// Install bare-metal targets and print the sysroot that holds them
    Sysroot {
        #[arg(required = true)]
        targets: Vec<Target>,
    },
}

fn guest_tests(selection: &Selection) -> Vec<GuestTest> {
    let mut tests = Vec::new();
    tests.extend(kernels::tests(selection));
    tests.extend(c::tests());
    tests.extend(boards::tests());
    tests.extend(manual::tests());
    tests
}

/// Builds ahead what the quick tier boots. The tests that need a program report its failure.
fn build_quick_guests() {
    let _ = kernels::build_quick_guest();
    let _ = boards::build_quick_guest();
}

fn bare_metal_builds() -> Vec<cross::Build> {
    let mut builds = Vec::new();
    builds.extend(kernels::builds());
    builds.extend(boards::builds());
    builds
}

fn run(arguments: Arguments) -> Result<ExitCode> {
    match arguments.task {
        None => arguments.board.map_or_else(|| arguments.demo.run(), boards::demo)?,
        Some(Task::Test(selection)) => return suite::run(guest_tests(&selection), &selection),
        Some(Task::Lint) => lint::run(&bare_metal_builds()).and_then(|()| c::lint())?,
        Some(Task::CLibrary(library)) => library.run()?,
        Some(Task::CSize(sizes)) => sizes.print()?,
        Some(Task::BoardLibrary(library)) => library.run()?,
        Some(Task::Image(image)) => image.run()?,
        Some(Task::Size) => boards::print_sizes()?,
        Some(Task::Cost) => kernels::print_costs()?,
        Some(Task::Sysroot { targets }) => {
            setup::sysroot(&targets)?;
            let each = targets.iter().map(|&target| setup::sysroot(&[target]));
            let mut sysroots = each.collect::<Result<Vec<_>>>()?;
            sysroots.dedup();
            sysroots.iter().for_each(|sysroot| println!("{}", sysroot.display()));
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn main() -> ExitCode {
    run(Arguments::parse()).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}
