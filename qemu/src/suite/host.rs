//! The workspace's own `cargo test`, with its results counted.
//!
//! `poison` and `stress` turn the fast paths off, so the library is built with no feature and with all but `debug`.
//! The quick tier runs each of its tests in one of the two builds, and the rest runs it in the other. It also runs
//! those that a build with `debug` has.

use std::collections::BTreeSet;
use std::io::{self, BufRead, BufReader, Write};
use std::process::Stdio;

use anyhow::{Context, Result};

use super::{Tally, Tier};
use crate::process::{capture, cargo, checkout, show};

const PLAIN: &[&str] = &["--package=framewright"];
/// Unoptimised, which takes a third of the time to build.
const FEATURES: &[&str] = &[
    "--package=framewright",
    "--features=allocator-api,allocator-api2-0_2,allocator-api2-0_3,allocator-api2-0_4,defmt-1",
    "--features=page_table_multiarch-0_6,poison,stress,x86_64-0_15",
    UNOPTIMISED,
];
const DEBUG: &[&str] =
    &["--package=framewright", "--features=debug,allocator-api2-0_2", UNOPTIMISED];
const UNOPTIMISED: &str = "--config=profile.dev.package.framewright.opt-level=0";
/// The other packages that have tests. Cargo gives dependencies other features for another selection, and
/// would compile them again.
pub const TOOLS: &[&str] = &["--package=framewright-lab", "--package=framewright-qemu"];

/// The counts in a test binary's last line, `test result: ok. 3 passed; 0 failed; …`.
fn summary(line: &str) -> Option<Tally> {
    let (_, counts) = line.strip_prefix("test result: ")?.split_once(". ")?;
    let (passed, rest) = counts.split_once(" passed; ")?;
    let (failed, _) = rest.split_once(" failed")?;
    Some(Tally { passed: passed.parse().ok()?, failed: failed.parse().ok()? })
}

pub(super) fn run(tier: Tier) -> Tally {
    let outcome = match tier {
        Tier::Quick => quick(),
        Tier::Rest => rest(),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        Tally { passed: 0, failed: 1 }
    })
}

fn quick() -> Result<Tally> {
    let names = need_a_feature()?;
    let only: Vec<_> = ["--exact"].into_iter().chain(names.iter().map(String::as_str)).collect();
    let mut tally = test(PLAIN, "--tests", &[])?;
    tally += test(FEATURES, "--tests", &only)?;
    tally += test(FEATURES, "--doc", &[])?;
    Ok(tally)
}

fn rest() -> Result<Tally> {
    let names = need_a_feature()?;
    let skips = names.iter().flat_map(|name| ["--skip", name]);
    let others: Vec<_> = ["--exact"].into_iter().chain(skips).collect();
    show(cargo(checkout()).args(["build", "--examples"]).args(FEATURES))?;
    let mut tally = test(FEATURES, "--tests", &others)?;
    tally += test(PLAIN, "--doc", &[])?;
    tally += test(DEBUG, "--test=library", &[])?;
    tally += test(DEBUG, "--doc", &["debug"])?;
    tally += test(TOOLS, "--tests", &[])?;
    Ok(tally)
}

/// The library's tests that the plain build lacks.
fn need_a_feature() -> Result<Vec<String>> {
    let names = |build: &[&str]| -> Result<BTreeSet<String>> {
        let mut list = cargo(checkout());
        list.args(["test", "--tests"]).args(build).args(["--", "--list"]).stderr(io::stderr());
        let list = capture(&mut list)?;
        Ok(list.lines().filter_map(|line| Some(line.strip_suffix(": test")?.into())).collect())
    };
    let plain = names(PLAIN)?;
    Ok(names(FEATURES)?.difference(&plain).cloned().collect())
}

fn test(build: &[&str], programs: &str, filters: &[&str]) -> Result<Tally> {
    let mut child = cargo(checkout())
        .args(["test", "--no-fail-fast", programs])
        .args(build)
        .args(["--", "--color=never"])
        .args(filters)
        .stdout(Stdio::piped())
        .spawn()
        .context("cannot start `cargo test`")?;
    let mut tally = Tally::default();
    for line in BufReader::new(child.stdout.take().expect("piped above")).split(b'\n') {
        let line = line?;
        let line = String::from_utf8_lossy(&line);
        writeln!(io::stdout(), "{line}")?;
        tally += summary(&line).unwrap_or_default();
    }
    // A compile error or a crashed test binary leaves no summary line.
    if !child.wait()?.success() {
        tally.failed = tally.failed.max(1);
    }
    Ok(tally)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_summary_lines_are_counted() {
        let line = "test result: FAILED. 12 passed; 3 failed; 1 ignored; 0 measured";
        assert_eq!(summary(line), Some(Tally { passed: 12, failed: 3 }));
        assert_eq!(summary("test frames::result_is_ok ... ok"), None);
    }
}
