//! Boots firmware with semihosting, and decodes what it logs.

use std::fmt;
use std::io::{self, Seek, Write};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};

use super::Board;
use crate::emulator::{self, End};
use crate::process::{cargo, checkout, program};

const TIME_LIMIT: Duration = Duration::from_secs(300);

/// The decoder, which is built on first use.
pub(super) fn decoder() -> Result<&'static Path> {
    static DECODER: OnceLock<Result<PathBuf, String>> = OnceLock::new();
    const NAME: &str = "framewright-decoder";
    let build = || {
        program(cargo(checkout()).args(["build", "--package", NAME]), NAME)
            .map_err(|error| format!("{error:#}"))
    };
    DECODER.get_or_init(build).as_deref().map_err(|error| anyhow!("{error}"))
}

/// The text of the defmt `frames` that the program in `elf` wrote.
pub(super) fn decode(elf: &Path, frames: &[u8]) -> Result<String> {
    let mut input = tempfile::tempfile()?;
    input.write_all(frames)?;
    input.rewind()?;
    let output = Command::new(decoder()?).arg(elf).stdin(input).output()?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "cannot decode the log: {complaint}");
    Ok(String::from_utf8(output.stdout)?)
}

pub(super) struct Log {
    pub text: String,
    end: End,
    errors: String,
}

/// Runs `elf` to its end, with one `argument` on its command line and more `options` for QEMU.
pub(super) fn boot(board: Board, elf: &Path, argument: &str, options: &[&str]) -> Result<Log> {
    run(board, elf, argument, options, |frames| decode(elf, frames))
}

/// As [`boot`], for a program that prints text.
pub(super) fn boot_plain(board: Board, elf: &Path, options: &[&str]) -> Result<Log> {
    run(board, elf, "none", options, |text| Ok(String::from_utf8_lossy(text).into()))
}

fn run(
    board: Board,
    elf: &Path,
    argument: &str,
    options: &[&str],
    read: impl FnOnce(&[u8]) -> Result<String>,
) -> Result<Log> {
    let mut qemu = board.qemu();
    qemu.args(["-semihosting-config", &format!("enable=on,target=native,arg={argument}")]);
    let run = emulator::run(qemu.args(options).arg("-kernel").arg(elf), TIME_LIMIT, io::sink())?;
    Ok(Log {
        text: crate::sites::named(elf, &read(&run.output)?)?,
        end: run.end,
        errors: run.errors,
    })
}

impl Log {
    pub fn succeeded(&self) -> bool {
        self.end == End::Exited(0)
    }

    pub fn ending(&self) -> String {
        let how = match self.end {
            End::Exited(status) => format!("exited with status {status}"),
            End::Killed => "was killed".into(),
            End::TimedOut => format!("was still running after {} s", TIME_LIMIT.as_secs()),
        };
        format!("the emulator {how}\n{}", self.errors).trim_end().into()
    }

    /// The log, if the firmware succeeded.
    pub fn of_success(self) -> Result<Self> {
        ensure!(self.succeeded(), "{self}");
        Ok(self)
    }

    /// The number, decimal or hexadecimal, after each `label`. There is at least one.
    pub fn numbers(&self, label: &str) -> Result<Vec<u64>> {
        let number = |rest: &str| {
            let word = rest.split(|letter: char| !letter.is_ascii_alphanumeric()).next()?;
            word.strip_prefix("0x").map_or(word.parse(), |hex| u64::from_str_radix(hex, 16)).ok()
        };
        let numbers: Option<Vec<_>> = self.text.split(label).skip(1).map(number).collect();
        let numbers = numbers.filter(|numbers| !numbers.is_empty());
        numbers.with_context(|| format!("no number follows {label:?} in:\n{}", self.text))
    }
}

impl fmt::Display for Log {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.text, self.ending())
    }
}

/// Checks that `text` has each of `phrases`, in this order.
pub(super) fn expect(text: &str, phrases: &[impl AsRef<str>]) -> Result<()> {
    let mut rest = text;
    for phrase in phrases.iter().map(AsRef::as_ref) {
        let found = rest.split_once(phrase);
        rest = found.with_context(|| format!("{phrase:?} is not where expected in:\n{text}"))?.1;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn phrases_must_come_in_order_and_as_often_as_expected() {
        assert!(expect("one\ntwo\n", &["one", "two"]).is_ok());
        assert!(expect("one\ntwo\n", &["two", "one"]).is_err());
        assert!(expect("one\ntwo\n", &["two", "two"]).is_err());
    }
}
