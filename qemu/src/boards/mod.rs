//! The firmware in `boards/`: its demo, its images for flashing, its measurements and its tests.

mod board;
mod fit;
mod image;
mod inspect;
mod log;
mod rtt;
mod scenarios;
mod size;

use anyhow::{Result, ensure};

pub use board::Board;
pub use image::Image;
pub use size::print as print_sizes;

use crate::cross::Build;
use crate::setup::{self, Target};
use crate::suite::GuestTest;

/// Boots the demo on `board` and prints its log.
pub fn demo(board: Board) -> Result<()> {
    setup::install(&[board.sheet().emulator])?;
    let image = board.emulated().image()?;
    log::decoder()?;
    eprintln!("Booting the demo on the emulated {}", board.sheet().title);
    let log = log::boot(board, &image, "demo", &[])?;
    print!("{}", log.text);
    ensure!(log.succeeded(), "{}", log.ending());
    Ok(())
}

pub fn tests() -> Vec<GuestTest> {
    let flashable = Board::REAL.into_iter().flat_map(|board| {
        [
            board.test("image-is-fit-to-flash", move || inspect::check(board)),
            board.test("image-boots-and-logs-over-rtt", move || rtt::check(board)),
        ]
    });
    let measured = [
        Board::Microbit.test("heap-and-pool-add-little-flash-and-no-panics", size::check_footprint),
        Board::Microbit.test("worst-case-does-not-grow", size::check_growth),
        Board::Microbit.test("fewer-instructions-than-tlsf", size::check_instructions),
        Board::Microbit.test("no-call-masks-over-1000-instructions", size::check_masking),
        Board::Microbit.test("record-fit-and-run-again", fit::check),
    ];
    scenarios::tests().chain(flashable).chain(measured).collect()
}

/// What `cargo qemu lint` checks.
pub fn builds() -> Vec<Build> {
    let mut measure = logging_measure("record");
    measure.arguments.push("--bins".into());
    let emulated = Board::ALL.map(Board::emulated);
    Board::REAL
        .map(Board::for_flashing)
        .into_iter()
        .chain(emulated)
        .chain([measure, masked_measure(), recording_measure()])
        .collect()
}

/// A build in the boards' workspace. The tests need the log level, whatever the user's is.
fn build(folder: &str, binary: &str, target: Target) -> Build {
    let environment = vec![("DEFMT_LOG".into(), "info".into())];
    Build { environment, ..Build::new(format!("boards/{folder}"), binary, target) }
}

fn measure(binary: &str) -> Build {
    build("measure", binary, Target::CortexM0)
}

fn logging_measure(binary: &str) -> Build {
    Build { arguments: vec!["--features=logs".into()], ..measure(binary) }
}

fn masked_measure() -> Build {
    let arguments = ["--no-default-features", "--features=timed-sections"];
    Build { arguments: arguments.map(String::from).into(), ..measure("masked") }
}

fn recording_measure() -> Build {
    Build { arguments: vec!["--features=rtt".into()], ..measure("recording") }
}
