//! Whether a kernel succeeded. It must print its last line, and then exit in the agreed way.

use anyhow::{Result, bail};

use super::guest::Platform;
use crate::emulator::{End, Transcript};

const LAST_LINE: &str = "kernel: finished";
const LOG_LINES: usize = 200;

/// What went wrong, if anything did.
pub fn failure(platform: Platform, transcript: &Transcript) -> Option<&'static str> {
    let log = String::from_utf8_lossy(&transcript.output);
    let finished = log.lines().last() == Some(LAST_LINE);
    // `isa-debug-exit` gives only odd statuses, so on x86 a status of 0 comes from `-no-reboot`.
    let success = if platform.is_x86() { 33 } else { 0 };
    Some(match transcript.end {
        _ if log.contains(" panicked at ") => "the kernel panicked",
        End::Exited(status) if status == success && finished => return None,
        End::Exited(status) if status == success => "the kernel exited silently before it finished",
        End::Exited(0) => "the machine reset, as it does on a triple fault",
        End::Exited(35) => "the kernel reported failure",
        End::Exited(_) => "QEMU failed",
        End::Killed => "QEMU was killed",
        End::TimedOut => "the kernel hangs: it was still running at the time limit",
    })
}

/// The serial log of a kernel that succeeded, or an error that ends with the log.
pub fn judge(platform: Platform, transcript: &Transcript) -> Result<String> {
    let log = String::from_utf8_lossy(&transcript.output);
    let Some(failure) = failure(platform, transcript) else { return Ok(log.into_owned()) };
    let skipped = log.lines().count().saturating_sub(LOG_LINES);
    // UEFI's escape sequences would clear the reader's screen.
    let lines =
        log.lines().skip(skipped).map(|line| format!("  | {}\n", line.replace('\x1b', "^[")));
    bail!("{failure}. Serial log:\n{}{}", lines.collect::<String>(), transcript.errors)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn passes(platform: Platform, end: End, log: &str) -> bool {
        failure(platform, &Transcript { end, output: log.into(), errors: String::new() }).is_none()
    }

    #[test]
    fn success_takes_both_the_last_line_and_the_exit_status() {
        assert!(passes(Platform::X86_64, End::Exited(33), "work\r\nkernel: finished\r\n"));
        assert!(passes(Platform::RiscV64, End::Exited(0), "kernel: finished\n"));
        for end in [End::Exited(0), End::Exited(1), End::Exited(35), End::Killed, End::TimedOut] {
            assert!(!passes(Platform::X86_64, end, "kernel: finished\n"), "{end:?}");
        }
        for log in ["", "kernel: finished\nmore", "CPU 1 panicked at a.rs\nkernel: finished\n"] {
            assert!(!passes(Platform::AArch64, End::Exited(0), log), "{log:?}");
        }
    }
}
