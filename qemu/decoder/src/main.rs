//! `framewright-decoder ELF`: reads defmt frames from standard input and prints them as text.
//!
//! It is a program of its own so that booting a kernel does not wait for its many dependencies.

#![forbid(unsafe_code)]

use std::io::{self, Read, Write};

use anyhow::{Context, Result, bail};
use defmt_decoder::{DecodeError, Table};

fn main() -> Result<()> {
    let path = std::env::args_os().nth(1).context("usage: framewright-decoder ELF < LOG")?;
    let elf = std::fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
    let table = Table::parse(&elf)?.context("the program has no defmt table")?;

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
