//! The programs that have a package to themselves: C with newlib or picolibc, FreeRTOS and embassy. All run on the micro:bit.

use std::fs;

use anyhow::{Result, ensure};

use super::image::{Elf, symbol};
use super::{BUILD_TOOLS, Board, log};
use crate::cross::Build;
use crate::setup::{Target, Tool};
use crate::suite::GuestTest;

fn c_calls() -> Build {
    super::with_c("c-calls", "c-calls", Target::CortexM0)
}

fn picolibc() -> Build {
    let mut build = c_calls();
    build.arguments.push("--features=picolibc".into());
    build
}

fn freertos() -> Build {
    super::with_c("freertos", "freertos-tasks", Target::CortexM0)
}

fn embassy() -> Build {
    let build = super::build("embassy", "embassy-relay", Target::CortexM0);
    super::for_emulator(build, &["--features=emulated"])
}

pub(super) fn builds() -> [Build; 3] {
    [c_calls(), freertos(), embassy()]
}

pub(super) fn tests() -> [GuestTest; 4] {
    let tools = [&BUILD_TOOLS[..], &[Tool::QemuArm]].concat();
    [
        GuestTest::new("boards/microbit/c-calls", &[Target::CortexM0], &tools, || {
            check_c_calls(&c_calls(), "_strdup_r")
        }),
        GuestTest::new(
            "boards/microbit/c-calls-with-picolibc",
            &[Target::CortexM0],
            &[Tool::ArmGcc, Tool::Picolibc, Tool::QemuArm],
            || check_c_calls(&picolibc(), "strdup"),
        ),
        GuestTest::new("boards/microbit/freertos", &[Target::CortexM0], &tools, check_freertos),
        Board::Microbit.test("embassy", check_embassy),
    ]
}

/// `strdup` is the library's own name for that function.
fn check_c_calls(build: &Build, strdup: &str) -> Result<()> {
    let image = build.image()?;
    let log = log::boot(Board::Microbit, &image, "none", &[])?.of_success()?;
    let phrases = [
        "standard calls leave 400 bytes",
        "library calls leave 400 bytes",
        "other calls leave 400 bytes",
        "ERROR heap misuse: Double",
        "sums to 338350",
        "Stats { used: 0 B,",
        "misuses: 1 ",
    ];
    log::expect(&log.text, &phrases)?;

    let linked = fs::read(image)?;
    let program = Elf::parse(&linked)?;
    symbol(&program, strdup)?;
    for name in ["sbrk", "_sbrk", "__malloc_free_list"] {
        ensure!(symbol(&program, name).is_err(), "the library's own allocator is linked: {name}");
    }
    Ok(())
}

fn check_freertos() -> Result<()> {
    // Ticks come by instructions, whatever else the host is doing.
    let options = ["-icount", "shift=6,sleep=off"];
    let log = log::boot(Board::Microbit, &freertos().image()?, "none", &options)?.of_success()?;
    let phrases = [
        "heap_4.c heeds the settings",
        "ERROR heap misuse: Double",
        "framewright heeds the settings",
        "the tasks gave everything back",
    ];
    log::expect(&log.text, &phrases)
}

fn check_embassy() -> Result<()> {
    // The clock runs by instructions, and leaps ahead while the executor sleeps.
    let options = ["-icount", "shift=6,sleep=off"];
    let log = log::boot(Board::Microbit, &embassy().image()?, "none", &options)?.of_success()?;
    log::expect(&log.text, &["relayed 100 packets", "failures: 0, misuses: 0"])?;
    let (allocations, waits) = (log.numbers("handler allocations ")?[0], log.numbers("waits ")?[0]);
    ensure!(allocations >= 1200 && waits >= 50, "{log}");
    Ok(())
}
