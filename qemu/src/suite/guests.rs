//! Guest tests, run two at a time.

use std::io::{self, Write};
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Mutex, mpsc};
use std::thread;
use std::time::Instant;

use anyhow::{Result, anyhow};

use super::Tally;
use crate::setup::{self, Target, Tool};

const WORKERS: usize = 2;

/// A test that needs a bare-metal target, and usually an emulator.
pub struct GuestTest {
    pub(super) name: String,
    targets: Vec<Target>,
    tools: Vec<Tool>,
    body: Box<dyn Fn() -> Result<()> + Sync>,
}

impl GuestTest {
    /// `targets` and `tools` are installed before `body` runs. It fails by returning an error, which
    /// should carry the guest's log, or by panicking.
    pub fn new(
        name: impl Into<String>,
        targets: &[Target],
        tools: &[Tool],
        body: impl Fn() -> Result<()> + Sync + 'static,
    ) -> Self {
        Self {
            name: name.into(),
            targets: targets.into(),
            tools: tools.into(),
            body: Box::new(body),
        }
    }
}

pub(super) fn set_up(tests: &[GuestTest]) -> Result<()> {
    let tools: Vec<_> = tests.iter().flat_map(|test| test.tools.clone()).collect();
    if let Err(error) = setup::install(&tools) {
        eprintln!("warning: the tests that need a missing tool will fail: {error:#}");
    }
    setup::sysroot(&tests.iter().flat_map(|test| test.targets.clone()).collect::<Vec<_>>())?;
    Ok(())
}

pub(super) fn run(tests: &[GuestTest], mut report: impl Write) -> io::Result<Tally> {
    let queue = Mutex::new(tests.iter());
    let next = || queue.lock().expect("taking the next test does not panic").next();
    let mut failed = Vec::new();
    writeln!(report, "running {} guest tests", tests.len())?;
    thread::scope(|scope| {
        let (sender, results) = mpsc::channel();
        for sender in std::iter::repeat_n(sender, WORKERS) {
            scope.spawn(move || {
                while let Some(test) = next() {
                    let started = Instant::now();
                    let body = || setup::require(&test.tools).and_then(|()| (test.body)());
                    let outcome = panic::catch_unwind(AssertUnwindSafe(body))
                        .unwrap_or_else(|_| Err(anyhow!("the test panicked on the host")));
                    if sender.send((&test.name, outcome, started.elapsed())).is_err() {
                        break;
                    }
                }
            });
        }
        for (name, outcome, time) in results {
            match outcome {
                Ok(()) => writeln!(report, "test {name} ... ok ({:.1} s)", time.as_secs_f32())?,
                Err(error) => {
                    writeln!(report, "test {name} ... FAILED\n{error:#}\n")?;
                    failed.push(name);
                }
            }
        }
        io::Result::Ok(())
    })?;
    for name in &failed {
        writeln!(report, "failed: {name}")?;
    }
    Ok(Tally { passed: tests.len() - failed.len(), failed: failed.len() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn errors_and_panics_fail_their_own_test_only() {
        let tests = [
            GuestTest::new("errs", &[], &[], || Err(anyhow!("the serial log"))),
            GuestTest::new("panics", &[], &[], || panic!("planted")),
            GuestTest::new("passes", &[], &[], || Ok(())),
        ];
        let mut report = Vec::new();
        assert_eq!(run(&tests, &mut report).unwrap(), Tally { passed: 1, failed: 2 });
        let report = String::from_utf8(report).unwrap();
        assert!(report.contains("test errs ... FAILED\nthe serial log"), "{report}");
        assert!(report.contains("test passes ... ok"), "{report}");
    }
}
