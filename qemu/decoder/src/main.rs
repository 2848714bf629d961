//! `framewright-decoder ELF`: reads defmt frames from standard input and prints them as text. With
//! `--unlocated` before the file, it lists the log statements that have no file and line instead.
//!
//! It is a program of its own so that booting a kernel does not wait for its many dependencies.

#![forbid(unsafe_code)]

use std::io::{self, Read, Write};

use anyhow::{Context, Result, bail};
use defmt_decoder::{DecodeError, Table};

fn main() -> Result<()> {
    let mut arguments = std::env::args_os().skip(1).peekable();
    let unlocated = arguments.next_if_eq("--unlocated").is_some();
    let path = arguments.next().context("usage: framewright-decoder [--unlocated] ELF < LOG")?;
    let elf = std::fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
    let table = Table::parse(&elf)?.context("the program has no defmt table")?;
    if unlocated {
        let locations = table.get_locations(&elf)?;
        let missing = table.indices().filter(|&index| !locations.contains_key(&(index as u64)));
        for index in missing {
            writeln!(io::stdout(), "statement {index}")?;
        }
        return Ok(());
    }

    let mut bytes = Vec::new();
    io::stdin().read_to_end(&mut bytes)?;
    let mut frames = table.new_stream_decoder();
    frames.received(&bytes);
    let mut out = io::stdout().lock();
    loop {
        match frames.decode() {
            Ok(frame) => writeln!(out, "{}", frame.display(false))?,
            Err(DecodeError::UnexpectedEof) => return Ok(()),
            Err(DecodeError::Malformed) => bail!("the log has a malformed frame"),
        }
    }
}
