//! One run of QEMU, with a time limit and everything that the guest printed.

use std::io::{self, Read, Write};
use std::process::{Command, Stdio};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::setup::Tool;

/// Output past this is dropped, so a guest that prints in a loop cannot fill the host's memory.
const OUTPUT_LIMIT: usize = 64 << 20;

/// How a run ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Exited(i32),
    /// A signal from elsewhere ended QEMU.
    Killed,
    /// The guest was still running at the time limit.
    TimedOut,
}

/// What a run left behind.
#[derive(Debug)]
pub struct Transcript {
    pub end: End,
    /// QEMU's standard output: the serial port or semihosting.
    pub output: Vec<u8>,
    /// QEMU's own complaints.
    pub errors: String,
}

/// QEMU with no display, network, monitor or default device. A reset ends it.
pub fn qemu(program: Tool) -> Command {
    let mut command = program.command();
    command.args([
        "-accel",
        "tcg",
        "-nodefaults",
        "-display",
        "none",
        "-nic",
        "none",
        "-no-reboot",
    ]);
    command
}

fn collect(mut source: impl Read, mut echo: impl Write) -> Vec<u8> {
    let (mut bytes, mut buffer) = (Vec::new(), [0; 4096]);
    while let Ok(length @ 1..) = source.read(&mut buffer) {
        // A reader that went away, such as `head`, is no reason to disturb the guest.
        let _ = echo.write_all(&buffer[..length]).and_then(|()| echo.flush());
        if bytes.len() < OUTPUT_LIMIT {
            bytes.extend_from_slice(&buffer[..length]);
        }
    }
    bytes
}

/// Runs `qemu` until it exits or `limit` has passed, copying its output to `echo` as it arrives.
pub fn run(qemu: &mut Command, limit: Duration, echo: impl Write + Send) -> Result<Transcript> {
    const TICK: Duration = Duration::from_millis(10);

    let child = qemu.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let mut child = child.with_context(|| format!("cannot start {:?}", qemu.get_program()))?;
    let stdout = child.stdout.take().expect("piped above");
    let stderr = child.stderr.take().expect("piped above");
    thread::scope(|scope| {
        let output = scope.spawn(|| collect(stdout, echo));
        let errors = scope.spawn(|| collect(stderr, io::sink()));
        // Ticks rather than the clock: time spent suspended does not count against the guest.
        let mut left = limit;
        let end = loop {
            if let Some(status) = child.try_wait()? {
                break status.code().map_or(End::Killed, End::Exited);
            }
            if left.is_zero() {
                child.kill()?;
                child.wait()?;
                break End::TimedOut;
            }
            thread::sleep(TICK);
            left = left.saturating_sub(TICK);
        };
        let output = output.join().expect("reading does not panic");
        let errors = errors.join().expect("reading does not panic");
        Ok(Transcript { end, output, errors: String::from_utf8_lossy(&errors).into_owned() })
    })
}
