//! The host's part in those guest tests that have one.

use std::fs;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use tempfile::NamedTempFile;

use super::case::Boot;
use super::guest::{GIB, Guest, Platform, option_value, ramdisk};
use super::shared_boot;

/// The runner calls this run a failure, gives `reason` and shows the serial log.
pub fn fails_with(outcome: Result<String>, reason: &str) -> Result<()> {
    let report = match outcome {
        Ok(log) => bail!("the runner passed a kernel that failed:\n{log}"),
        Err(error) => format!("{error:#}"),
    };
    let (verdict, log) = report.split_once("Serial log:").unwrap_or_default();
    ensure!(verdict.contains(reason), "the report does not say {reason:?}:\n{report}");
    ensure!(log.contains("about to fail"), "the report lacks the serial log:\n{report}");
    Ok(())
}

pub fn is_called_a_hang(guest: &Guest, boot: Boot) -> Result<()> {
    fails_with(boot(&Guest { time_limit: Duration::from_secs(5), ..guest.clone() }), "hangs")
}

const AFRESH: &str = "runner_starts_each_scenario_afresh";

pub fn runs_thrice_in_one_boot(guest: &Guest, _: Boot) -> Result<()> {
    let outcomes = shared_boot::run(guest, &[AFRESH; 3])?;
    ensure!(outcomes == vec![(AFRESH.into(), None); 3], "the outcomes are {outcomes:?}");
    Ok(())
}

/// In a shared boot, a scenario that must start from the loader is passed over, the leak fails, and
/// what follows it gets no outcome.
pub fn fails_only_the_leak(guest: &Guest, _: Boot) -> Result<()> {
    const LEAK: &str = "runner_fails_a_leak";
    let outcomes = shared_boot::run(guest, &[AFRESH, "runner_fails_a_panic", LEAK, AFRESH])?;
    let is_right = matches!(&outcomes[..], [(first, None), (second, Some(report))]
        if first == AFRESH && second == LEAK && report.contains("frames leaked"));
    ensure!(is_right, "the outcomes are {outcomes:?}");
    Ok(())
}

fn with_arguments(guest: &Guest, arguments: &[&str]) -> Guest {
    let mut guest = guest.clone();
    guest.extra.extend(arguments.iter().copied().map(String::from));
    guest
}

/// GRUB's disc always has the ramdisk; QEMU's own loader is given the same one here.
pub fn with_a_ramdisk(guest: &Guest, boot: Boot) -> Result<()> {
    if guest.platform == Platform::Multiboot2 {
        return boot(guest).map(drop);
    }
    let file = NamedTempFile::new()?;
    fs::write(&file, ramdisk())?;
    boot(&with_arguments(guest, &["-initrd", &file.path().to_string_lossy()])).map(drop)
}

/// The kernel reads the first half of a disk, and writes its complement to the second.
pub fn complements_a_disk(guest: &Guest, boot: Boot) -> Result<()> {
    const HALF: usize = 64 << 10;
    let first: Vec<_> = (0..HALF).map(|at| (at % 251) as u8).collect();
    let disk = NamedTempFile::new()?;
    fs::write(&disk, [&first[..], &[0; HALF]].concat())?;
    let drive = format!("if=none,id=disk,format=raw,file={}", option_value(disk.path()));
    boot(&with_arguments(guest, &["-drive", &drive, "-device", "virtio-blk-device,drive=disk"]))?;
    let expected = first.iter().copied().chain(first.iter().map(|byte| !byte));
    ensure!(fs::read(&disk)?.into_iter().eq(expected), "the disk does not hold what was written");
    Ok(())
}

pub fn names_the_leak_first(guest: &Guest, boot: Boot) -> Result<()> {
    let log = boot(guest)?;
    let below_the_heading = log.lines().nth(1).unwrap_or_default();
    ensure!(below_the_heading.contains("planted leak"), "the top line is another:\n{log}");
    Ok(())
}

pub fn shows_the_demo(guest: &Guest, boot: Boot) -> Result<()> {
    let log = boot(guest)?;
    let cpus = format!("with {} CPU", guest.cpus);
    for part in [&cpus, "The map from", "Usable", "Heap", "\ntask  ", "frames are back"] {
        ensure!(log.contains(part), "the demo does not say {part:?}:\n{log}");
    }
    let served = |name| log.lines().any(|line| line.contains(name) && line.contains("0x"));
    let expected = served("a 2 MiB page") && served("a 1 GiB page") == (guest.ram >= 4 * GIB);
    ensure!(expected, "the demo's huge pages do not fit its RAM:\n{log}");
    Ok(())
}
