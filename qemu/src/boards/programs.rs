//! The heap calls of three real programs, replayed on a Cortex-M0 and an M4 beside other heaps.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use super::size::Counts;
use crate::cross::Build;
use crate::emulator::{self, End};
use crate::kernels::guest::option_value;
use crate::process::checkout;
use crate::setup::{self, Target, Tool};
use crate::suite::GuestTest;

const PROGRAMS: [&str; 3] = ["freertos-cjson", "mbedtls", "serde-json"];
/// Each heap's name in `boards/programs`, and in the table.
const HEAPS: [(&str, &str); 7] = [
    ("framewright", "framewright"),
    ("c", "framewright, through C"),
    ("banks", "framewright, 2 banks"),
    ("heap_4", "FreeRTOS heap_4"),
    ("newlib", "newlib-nano"),
    ("tlsf", "embedded-alloc TLSF"),
    ("talc", "talc"),
];
const TOOLS: [Tool; 3] = [Tool::ArmGcc, Tool::Newlib, Tool::QemuArm];

pub(super) fn build(target: Target) -> Build {
    super::with_c("programs", "programs", target)
}

/// A trace as the guest reads it.
fn calls(program: &str) -> Result<Vec<u8>> {
    let (packed, mut text) =
        (fs::read(checkout().join(format!("lab/traces/board-{program}.trace.xz")))?, Vec::new());
    lzma_rs::xz_decompress(&mut &packed[..], &mut text)?;
    let mut calls = Vec::new();
    for line in str::from_utf8(&text)?.lines().filter(|line| !line.starts_with('#')) {
        let (id, size, align) = match line.split(' ').collect::<Vec<_>>()[..] {
            ["o", id, size, align, _] => (id, size, align),
            ["r", id, size, _] => (id, size, "0"),
            ["f", id, _] => (id, "0", "0"),
            _ => bail!("{line:?} is no call of a heap"),
        };
        calls.push(
            u64::from(id.parse::<u16>()?)
                | u64::from(align.parse::<u16>()?) << 16
                | size.parse::<u64>()? << 32,
        );
    }
    Ok([calls.len() as u64].iter().chain(&calls).flat_map(|word| word.to_le_bytes()).collect())
}

/// A row for each heap: the mean instructions of a call, and if it `fits` the smallest size.
fn replay(target: Target, program: &str, fits: bool) -> Result<Counts> {
    let (image, file) = (build(target).image()?, tempfile::NamedTempFile::new()?);
    fs::write(&file, calls(program)?)?;
    let mut qemu = emulator::qemu(Tool::QemuArm);
    match target {
        Target::CortexM0 => {
            qemu.args(["-machine", "microbit", "-global", "nrf51-soc.sram-size=4194304"])
        }
        _ => qemu.args(["-machine", "mps2-an386"]),
    };
    qemu.args(["-icount", "shift=10,sleep=off", "-semihosting-config"]);
    qemu.arg(format!("enable=on,target=native,arg={}", if fits { "fit" } else { "count" }));
    qemu.args([
        "-device",
        &format!("loader,addr=0x20100000,force-raw=on,file={}", option_value(file.path())),
    ]);
    let run =
        emulator::run(qemu.arg("-kernel").arg(image), Duration::from_secs(120), std::io::sink())?;
    let text = String::from_utf8(run.output).context("the guest prints text")?;
    ensure!(run.end == End::Exited(0), "{program} failed:\n{text}{}", run.errors);
    Ok(Counts(text))
}

pub(super) fn print() -> Result<()> {
    setup::install(&TOOLS)?;
    println!(
        "\nReal programs: mean instructions a call on a Cortex-M0 and an M4, and the smallest heap in bytes\n"
    );
    println!("{:15} {:23}    M0    M4  smallest", "program", "heap");
    for program in PROGRAMS {
        let (small, large) =
            (replay(Target::CortexM0, program, false)?, replay(Target::CortexM4F, program, true)?);
        for (heap, title) in HEAPS {
            let ([m0, _], [m4, smallest]) = (small.row(heap)?, large.row(heap)?);
            println!("{program:15} {title:23} {m0:5} {m4:5} {smallest:9}");
        }
    }
    Ok(())
}

/// The counts are exact, so the limits are today's figures with a little room for another compiler.
pub(super) fn test() -> GuestTest {
    GuestTest::new(
        "boards/mps2-an386/real-programs-take-few-instructions",
        &[Target::CortexM4F],
        &TOOLS,
        || {
            PROGRAMS.iter().zip([128, 134, 176]).try_for_each(|(program, limit)| {
                let counts = replay(Target::CortexM4F, program, false)?;
                let [[ours, _], [through_c, _]] = [counts.row("framewright")?, counts.row("c")?];
                ensure!(
                    ours <= limit && through_c <= ours + ours / 8,
                    "{program} is too dear:\n{}",
                    counts.0
                );
                Ok(())
            })
        },
    )
}
