//! The workspace's own `cargo test`, with its results counted.

use std::io::{self, BufRead, BufReader, Write};
use std::process::Stdio;

use anyhow::{Context, Result};

use super::Tally;
use crate::process::{cargo, checkout};

/// The counts in a test binary's last line, `test result: ok. 3 passed; 0 failed; …`.
fn summary(line: &str) -> Option<Tally> {
    let (_, counts) = line.strip_prefix("test result: ")?.split_once(". ")?;
    let (passed, rest) = counts.split_once(" passed; ")?;
    let (failed, _) = rest.split_once(" failed")?;
    Some(Tally { passed: passed.parse().ok()?, failed: failed.parse().ok()? })
}

pub(super) fn run() -> Result<Tally> {
    // `poison` and `stress` turn the fast paths off, so the library is tested without them and with them.
    let mut tally = test(&["--workspace"])?;
    tally += test(&["--package=framewright", "--all-features"])?;
    Ok(tally)
}

fn test(selection: &[&str]) -> Result<Tally> {
    let mut child = cargo(checkout())
        .args(["test", "--no-fail-fast"])
        .args(selection)
        .args(["--", "--color=never"])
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
