//! `cargo qemu test`: chooses the tests, runs them and counts.

mod guests;
mod host;

use std::io;
use std::ops::AddAssign;
use std::process::ExitCode;

use anyhow::Result;

pub use guests::GuestTest;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Tally {
    passed: usize,
    failed: usize,
}

impl AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.passed += other.passed;
        self.failed += other.failed;
    }
}

/// Runs or lists the guest tests whose name contains `filter`. With no filter, the host tests run
/// first.
pub fn run(mut tests: Vec<GuestTest>, filter: Option<&str>, list: bool) -> Result<ExitCode> {
    tests.retain(|test| test.name.contains(filter.unwrap_or_default()));
    if tests.is_empty() {
        let filter = filter.unwrap_or_default();
        eprintln!("error: no guest test has {filter:?} in its name; see `cargo qemu test --list`");
        if !list {
            println!("0 passed, 0 failed");
        }
        return Ok(ExitCode::FAILURE);
    }
    if list {
        let names: String = tests.iter().flat_map(|test| [&test.name, "\n"]).collect();
        print!("{names}");
        return Ok(ExitCode::SUCCESS);
    }

    // Set-up may ask for a password, so it comes before the long wait for the host tests.
    let ready = guests::set_up(&tests);
    let mut tally = if filter.is_none() { host::run()? } else { Tally::default() };
    match ready {
        Ok(()) => tally += guests::run(&tests, io::stdout())?,
        Err(error) => {
            eprintln!("error: the guest tests cannot run: {error:#}");
            tally.failed += tests.len();
        }
    }
    println!("{} passed, {} failed", tally.passed, tally.failed);
    Ok(if tally.failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
