//! The firmware in `boards/`: its demo, its images for flashing, its measurements and its tests.

mod applications;
mod board;
mod c_projects;
mod debug;
mod fit;
mod image;
mod inspect;
mod library;
mod log;
mod pico;
mod programs;
mod rtt;
mod scenarios;
mod size;

use anyhow::{Result, ensure};

pub use board::Board;
pub use image::Image;
pub use library::Library;

use crate::cross::Build;
use crate::setup::{self, Target, Tool};
use crate::suite::GuestTest;

/// Boots the demo on `board` and prints its log.
pub fn demo(board: Board) -> Result<()> {
    ensure!(
        !board.sheet().machine.is_empty(),
        "QEMU lacks the {}. `cargo qemu image {}` writes its files, and `.ci/pico` runs them in rp2040js",
        board.sheet().title,
        board.sheet().folder,
    );
    setup::install(&[board.sheet().emulator])?;
    let image = board.emulated().image()?;
    log::decoder()?;
    eprintln!("Booting the demo on the emulated {}", board.sheet().title);
    let log = log::boot(board, &image, "demo", &[])?;
    print!("{}", log.text);
    ensure!(log.succeeded(), "{}", log.ending());
    Ok(())
}

pub fn print_sizes() -> Result<()> {
    size::print().and_then(|()| programs::print())
}

pub fn tests() -> Vec<GuestTest> {
    let flashable = Board::REAL.into_iter().flat_map(|board| {
        [
            board.test("image-is-fit-to-flash", move || inspect::check(board)),
            board.test("image-locates-every-log-line", move || inspect::check_locations(board)),
            board.test("image-boots-and-logs-over-rtt", move || rtt::check(board)),
        ]
    });
    let measured = [
        Board::Microbit.test("heap-and-pool-add-little-flash-and-no-panics", size::check_footprint),
        Board::Microbit.test("worst-case-does-not-grow", size::check_growth),
        Board::Microbit.test("fewer-instructions-than-tlsf", size::check_instructions),
        Board::Microbit.test("no-call-masks-over-1000-instructions", size::check_masking),
        Board::Microbit.test("debug", debug::check),
        Board::Microbit.test("record-fit-and-run-again", fit::check),
    ];
    scenarios::tests()
        .chain(flashable)
        .chain(measured)
        .chain(applications::tests())
        .chain(c_projects::tests())
        .chain([pico::test(), programs::test()])
        .collect()
}

pub fn build_quick_guest() -> Result<()> {
    Board::QUICK.emulated().image()?;
    log::decoder().map(drop)
}

/// What `cargo qemu lint` checks.
pub fn builds() -> Vec<Build> {
    let mut measure = logging_measure("record");
    measure.arguments.push("--bins".into());
    let flashable = Board::REAL.into_iter().chain([Board::Pico]).map(Board::for_flashing);
    let others = [
        measure,
        masked_measure(),
        recording_measure(),
        debug::build(),
        programs::build(Target::CortexM4F),
    ];
    flashable
        .chain(Board::ALL.map(Board::emulated))
        .chain(others)
        .chain(applications::builds())
        .collect()
}

/// What those need beside Rust.
pub const BUILD_TOOLS: [Tool; 2] = [Tool::ArmGcc, Tool::Newlib];

/// A build in the boards' workspace. The tests need the log level, whatever the user's is.
fn build(folder: &str, binary: &str, target: Target) -> Build {
    let environment = vec![("DEFMT_LOG".into(), "info".into())];
    Build { environment, ..Build::new(format!("boards/{folder}"), binary, target) }
}

/// Adds `arguments`, and leaves out the debug information: only a probe reads it, and it slows the build.
fn for_emulator(build: Build, arguments: &[&str]) -> Build {
    let packages = ["embassy-relay", "firmware", "framewright"];
    let plain =
        packages.map(|package| format!("--config=profile.release.package.{package}.debug=0"));
    Build { arguments: arguments.iter().map(|&word| word.into()).chain(plain).collect(), ..build }
}

/// A program for the emulator that has C code in it.
fn with_c(folder: &str, binary: &str, target: Target) -> Build {
    let mut build = for_emulator(build(folder, binary, target), &[]);
    build.environment.push(("TARGET_CC".into(), Tool::ArmGcc.path().display().to_string()));
    build
}

fn measure(binary: &str, arguments: &[&str]) -> Build {
    for_emulator(build("measure", binary, Target::CortexM0), arguments)
}

fn logging_measure(binary: &str) -> Build {
    measure(binary, &["--features=logs"])
}

fn masked_measure() -> Build {
    measure("masked", &["--no-default-features", "--features=timed-sections"])
}

fn recording_measure() -> Build {
    measure("recording", &["--features=rtt"])
}
