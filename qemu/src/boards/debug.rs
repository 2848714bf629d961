//! The `debug` feature on the micro:bit: planted bugs, their cost, and a dump of its RAM.

use anyhow::{Context, Result, ensure};

use super::{Board, log};
use crate::cross::Build;
use crate::process::capture;
use crate::sites;

const TASK: &str = "by task 7";

pub(super) fn build() -> Build {
    let lines = ["measure", "framewright"]
        .map(|it| format!("--config=profile.release.package.{it}.debug=1"));
    let mut build = super::measure("debug", &["--no-default-features", "--features=debug"]);
    build.arguments.extend(lines);
    build
}

pub(super) fn check() -> Result<()> {
    let (image, scratch) = (build().image()?, tempfile::tempdir()?);
    let dump = scratch.path().join("ram.bin");
    let log = log::boot(
        Board::Microbit,
        &image,
        &dump.to_string_lossy(),
        &["-icount", "shift=10,sleep=off"],
    )?
    .of_success()?;
    sites::check(&log.text, TASK)?;
    let (masked, cost) = (log.numbers("masked ")?[0], log.numbers(", cost ")?[0]);
    eprintln!(
        "With `debug` a block takes {cost} bytes more, and at most {masked} instructions are masked"
    );
    ensure!((1..=1000).contains(&masked) && (1..=24).contains(&cost), "that is too dear");

    let listing = capture(sites::lab()?.arg("dump").arg(&dump).arg("--elf").arg(&image))?;
    let reports: Vec<_> = listing.split("\ndamage: ").skip(1).collect();
    let planted: Vec<_> =
        log.text.lines().filter_map(|line| line.strip_prefix("dumped ")).collect();
    ensure!(reports.len() == planted.len(), "the dump's damage is not {planted:?}:\n{listing}");
    planted.iter().try_for_each(|planted| {
        let report =
            reports.iter().find(|it| planted.starts_with(&it[..5])).context("a kind is missing")?;
        sites::check(&format!("{report}\nplanted {planted}"), TASK)
    })
}
