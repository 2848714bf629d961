//! The sites in a guest's log: naming them through `cargo lab symbols`, and holding them against planted bugs.

use std::path::Path;
use std::process::Command;
use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow, ensure};

use crate::process::{capture, cargo, checkout, program};

/// The lab that the host tests have built, or a new one.
pub fn lab() -> Result<Command> {
    static LAB: OnceLock<Result<std::path::PathBuf, String>> = OnceLock::new();
    let build = || {
        let mut build = cargo(checkout());
        program(build.arg("build").args(crate::suite::TOOLS).arg("--test=cli"), "framewright-lab")
            .map_err(|it| format!("{it:#}"))
    };
    Ok(Command::new(LAB.get_or_init(build).as_ref().map_err(|error| anyhow!("{error}"))?))
}

/// `log`, with the function, file and line of each call under its site.
pub fn named(elf: &Path, log: &str) -> Result<String> {
    if !log.contains(" at [0x") {
        return Ok(log.into());
    }
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, log)?;
    capture(lab()?.arg("symbols").arg(elf).arg(file.path()))
}

/// The innermost call of the site that follows `label` is on that line of the file, by `task`.
fn check_site(report: &str, label: &str, task: &str, file: &str, line: &str) -> Result<()> {
    let mut lines = report.lines().skip_while(|it| !it.contains(label));
    let (site, call) =
        lines.next().zip(lines.next()).with_context(|| format!("no site follows {label:?}"))?;
    ensure!(site.contains(task), "{label:?} is not {task}");
    ensure!(call.ends_with(&format!("{file}:{line}")), "{label:?} is not at {file}:{line}");
    Ok(())
}

fn check_report(report: &str, expected: &str, task: &str) -> Result<()> {
    match expected.split('|').collect::<Vec<_>>()[..] {
        [kind, size, offset, file, allocated, freed, found] if kind.starts_with("planted ") => {
            for phrase in [&kind["planted ".len()..], &format!("offset {offset} of {size} bytes")] {
                ensure!(report.contains(phrase), "it does not say {phrase:?}");
            }
            let sites = [("  allocated ", allocated), ("  freed ", freed), ("  found ", found)];
            sites
                .iter()
                .filter(|it| it.1 != "0")
                .try_for_each(|(label, line)| check_site(report, label, task, file, line))
        }
        [file, ref groups @ ..] => {
            let mut rest = report;
            for [label, line] in groups.as_chunks().0 {
                rest =
                    &rest[rest.find(label).with_context(|| format!("{label:?} is not next"))?..];
                check_site(rest, label, task, file.trim_start_matches("leaked "), line)?;
            }
            Ok(())
        }
        [] => unreachable!("a split gives a part"),
    }
}

/// Checks each report in a [`named`] log against the line after it, which says what was planted:
/// `planted KIND|SIZE|OFFSET|FILE|ALLOCATED|FREED|FOUND` with 0 for no line, or `leaked FILE|GROUP|LINE|…`.
pub fn check(log: &str, task: &str) -> Result<()> {
    let (mut report, mut count) = (String::new(), 0);
    for line in log.lines() {
        if line.starts_with("planted ") || line.starts_with("leaked ") {
            check_report(&report, line, task)
                .with_context(|| format!("{line}, but the report is:\n{report}"))?;
            (report, count) = (String::new(), count + 1);
        } else {
            report += &format!("{line}\n");
        }
    }
    ensure!(count > 0, "nothing was planted:\n{log}");
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_report_passes_only_if_every_part_is_as_planted() {
        let report =
            "overflow\n  offset 8 of 8 bytes\n  allocated by task 7 at [0x1]\n    f at a.rs:12\n";
        let passes = |planted: &str| {
            super::check(&format!("{report}planted {planted}\n"), "by task 7").is_ok()
        };
        assert!(passes("overflow|8|8|a.rs|12|0|0"));
        for wrong in [
            "underflow|8|8|a.rs|12|0|0",
            "overflow|8|9|a.rs|12|0|0",
            "overflow|8|8|a.rs|2|0|0",
            "overflow|8|8|a.rs|12|13|0",
        ] {
            assert!(!passes(wrong), "{wrong}");
        }
    }
}
