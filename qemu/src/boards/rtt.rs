//! Boots the HEX file for a real board without semihosting, and reads its log from RAM as a debug
//! probe would.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Stdio};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::image::{self, Elf, symbol};
use super::{Board, log, scenarios};

/// Offsets in the RTT control block of the first channel's buffer and of its write position.
const BUFFER: usize = 28;
const WRITTEN: usize = 36;

/// A running QEMU, controlled through QMP on its standard streams.
struct Probe {
    qemu: Child,
    replies: BufReader<ChildStdout>,
}

impl Probe {
    fn attach(board: Board, hex: &Path) -> Result<Self> {
        let loader = json!({"driver": "loader", "file": hex}).to_string();
        let mut qemu = board.qemu();
        // A lock-up resets the chip, and would otherwise end QEMU with the log unread.
        qemu.args(["-no-shutdown", "-qmp", "stdio", "-device", &loader]);
        let mut qemu = qemu.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let replies = BufReader::new(qemu.stdout.take().expect("piped above"));
        let mut probe = Self { qemu, replies };
        probe.ask("qmp_capabilities", json!({}))?;
        Ok(probe)
    }

    fn ask(&mut self, command: &str, arguments: Value) -> Result<()> {
        let request = json!({"execute": command, "arguments": arguments}).to_string() + "\n";
        self.qemu.stdin.as_mut().expect("piped above").write_all(request.as_bytes())?;
        for line in (&mut self.replies).lines() {
            let reply: Value = serde_json::from_str(&line?)?;
            ensure!(reply.get("error").is_none(), "QEMU refused {command}: {reply}");
            if reply.get("return").is_some() {
                return Ok(());
            }
        }
        bail!("QEMU ended before it answered {command}")
    }

    fn read(&mut self, address: u64, size: u64) -> Result<Vec<u8>> {
        let file = tempfile::NamedTempFile::new()?;
        self.ask("memsave", json!({"val": address, "size": size, "filename": file.path()}))?;
        Ok(fs::read(file)?)
    }

    /// What the firmware has logged, provided that it has not yet filled its ring.
    fn frames(&mut self, control_block: u64) -> Result<Vec<u8>> {
        let block = self.read(control_block, 48)?;
        let word = |at: usize| u32::from_le_bytes(block[at..].as_chunks().0[0]).into();
        if !block.starts_with(b"SEGGER RTT") || word(WRITTEN) == 0 {
            return Ok(Vec::new());
        }
        self.read(word(BUFFER), word(WRITTEN))
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        // It fails only if QEMU has ended already.
        let _ = self.qemu.kill().and_then(|()| self.qemu.wait());
    }
}

pub(super) fn check(board: Board) -> Result<()> {
    let directory = tempfile::tempdir()?;
    let files = image::write(board, directory.path())?;
    let control_block = symbol(&Elf::parse(&fs::read(&files.elf)?)?, "_SEGGER_RTT")?;
    let greeting = format!("framewright on the {}", board.sheet().title);
    // The Netduino's image goes on to use the core-coupled RAM, which QEMU lacks.
    let rest = if board == Board::Netduinoplus2 { &[] } else { scenarios::DEMO };
    let phrases = [&[greeting.as_str()], rest].concat();

    log::decoder()?;
    let mut probe = Probe::attach(board, &files.hex)?;
    let mut outcome = Ok(());
    for _ in 0..200 {
        thread::sleep(Duration::from_millis(100));
        outcome = log::expect(&log::decode(&files.elf, &probe.frames(control_block)?)?, &phrases);
        if outcome.is_ok() {
            break;
        }
    }
    outcome.context("the log is incomplete after 20 s")
}
