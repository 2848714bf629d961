//! `cargo lab dump`: lists and draws the heap in a dump of a board's RAM, and names its damage.
#![forbid(unsafe_code)]

use std::fmt::Write as _;
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use framewright::{Bytes, MIB};

use crate::input::dump::{self, Bank, Checked, Chunk};
use crate::input::text;
use crate::picture::{self, Panel, Picture, Stretch, Subject, Use};
use crate::symbols::Program;

const LIMIT: Bytes = Bytes::new(256 * MIB.get());

#[derive(clap::Args)]
pub struct Args {
    /// The bytes of RAM, as gdb's `dump binary memory` writes them
    dump: PathBuf,
    /// The address of its first byte, which the heap of a Cortex-M0 or an RV32IMC knows itself
    #[arg(long, default_value = "0x20000000", value_parser = |it: &str| text::number(it, "it"))]
    base: u64,
    /// The firmware, to name the sites of the `debug` feature
    #[arg(long)]
    elf: Option<PathBuf>,
    /// Draw the banks in this file
    #[arg(long)]
    svg: Option<PathBuf>,
}

fn len(chunk: &Chunk) -> u64 {
    chunk.range.end - chunk.range.start
}

fn usage(chunk: &Chunk) -> Option<Use> {
    let is_held = chunk.checked.as_ref().is_some_and(|it| it.freed.is_some());
    (!chunk.is_free).then_some(if is_held { Use::Quarantine } else { Use::Block })
}

/// The block as its user knows it.
fn describe(chunk: &Chunk, base: u64) -> String {
    let Some(Checked { block, allocated, freed }) = &chunk.checked else {
        return format!("{} bytes at {:#x}", len(chunk), base + chunk.range.start);
    };
    let freed = freed.as_ref().map_or(String::new(), |freed| format!("\n  freed {freed}"));
    format!(
        "{} bytes at {:#x}\n  allocated {allocated}{freed}",
        block.end - block.start,
        base + block.start
    )
}

/// The chunks of every bank, and then the damage, where a terminal leaves it in view.
pub fn listing(banks: &[Bank], base: u64) -> Result<String> {
    let (mut text, mut damage) = (String::new(), String::new());
    for bank @ Bank { chunks, peak, failures, misuses, .. } in banks {
        let base = bank.base.unwrap_or(base);
        let [used, held, free] = [Some(Use::Block), Some(Use::Quarantine), None]
            .map(|wanted| chunks.iter().filter(|it| usage(it) == wanted).map(len).sum::<u64>());
        write!(
            text,
            "bank at {:#x}: {used} bytes used (peak {peak}), {held} in quarantine, {free} free, ",
            base + bank.control
        )?;
        writeln!(text, "{failures} failures, {misuses} misuses")?;
        for chunk in chunks {
            let state = match usage(chunk) {
                Some(Use::Quarantine) => "held",
                Some(_) => "used",
                None => "free",
            };
            writeln!(text, "{state} {}", describe(chunk, base))?;
        }
        for it in &bank.damage {
            writeln!(damage, "\ndamage: {} (at {:#x})", it.what, base + it.at)?;
            if let Some(chunk) = it.chunk.map(|index| &chunks[index]) {
                let start =
                    chunk.checked.as_ref().map_or(chunk.range.start, |checked| checked.block.start);
                writeln!(
                    damage,
                    "  offset {} of {}",
                    it.at as i64 - start as i64,
                    describe(chunk, base)
                )?;
            }
        }
    }
    Ok(text + if damage.is_empty() { "\nno damage was found\n" } else { &damage })
}

fn panel(bank: &Bank, base: u64) -> Panel {
    let base = bank.base.unwrap_or(base);
    let mut stretches = Vec::from_iter(bank.chunks.first().map(|first| {
        let size = first.range.start - bank.control;
        Stretch { start: base + bank.control, size, used: size, usage: Use::Metadata }
    }));
    stretches.extend(bank.chunks.iter().map(|chunk| {
        let first = bank.damage.partition_point(|it| it.at < chunk.range.start);
        let is_damaged = bank.damage.get(first).is_some_and(|it| chunk.range.contains(&it.at));
        let usage = if is_damaged { Some(Use::Damage) } else { usage(chunk) };
        let (start, size) = (base + chunk.range.start, len(chunk));
        Stretch { start, size, used: usage.map_or(0, |_| size), usage: usage.unwrap_or(Use::Block) }
    }));
    Panel { title: format!("The bank at {:#x}", base + bank.control), stretches }
}

pub fn run(args: &Args) -> Result<()> {
    ensure!(args.base <= u32::MAX.into(), "--base is an address of 32 bits");
    for input in [Some(&args.dump), args.elf.as_ref()].into_iter().flatten() {
        picture::spare_input(args.svg.as_deref(), input)?;
    }
    let read = || {
        let (file, mut bytes) = (File::open(&args.dump)?, Vec::new());
        let is_short = file.metadata()?.len() <= LIMIT.get()
            && file.take(LIMIT.get() + 1).read_to_end(&mut bytes)? as u64 <= LIMIT.get();
        ensure!(is_short, "longer than the limit of {LIMIT}");
        dump::parse(&bytes)
    };
    let banks = read().with_context(|| args.dump.display().to_string())?;
    let mut text = listing(&banks, args.base)?;
    if let Some(elf) = &args.elf {
        text = Program::open(elf, 0)?.name(&text).0;
    }
    if let Some(svg) = &args.svg {
        let panels: Vec<_> = banks.iter().map(|bank| panel(bank, args.base)).collect();
        let size = panels.iter().flat_map(|it| &it.stretches).map(|it| it.size).sum();
        let refused = banks.iter().map(|bank| bank.failures).sum();
        Picture { subject: Subject::Heap, size, refused, panels, history: Vec::new() }
            .save(&args.dump, svg)?;
    }
    Ok(io::stdout().write_all(text.as_bytes())?)
}
