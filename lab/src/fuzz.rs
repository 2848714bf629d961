//! `cargo lab fuzz`: damages the samples at random and hands them to the readers.
//!
//! A reader may refuse an input, but not panic, and Windows line ends must not change its answer.
//! What it accepts is run on the allocators, which must then pass their own checks.
#![forbid(unsafe_code)]

use std::io::{self, Write};
use std::panic;

use anyhow::{Context, Result, anyhow, ensure};
use fastrand::Rng;
use framewright::{KIB, MIB, PhysRange, map::Region};

use crate::input::events::Trace;
use crate::input::{capture, dump, map};
use crate::output::Progress;
use crate::replay::firmware::{self, Firmware};
use crate::replay::kernel::Kernel;
use crate::replay::player::{Machine, Player};

#[derive(clap::Args)]
pub struct Args {
    /// The first input's seed; each later input has the next
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// How many inputs to try
    #[arg(long, default_value_t = 200_000)]
    runs: u64,
}

const SAMPLES: [&str; 12] = [
    include_str!("../samples/pc.map"),
    include_str!("../samples/boot.log"),
    include_str!("../samples/efi.log"),
    include_str!("../samples/nodes.log"),
    include_str!("../samples/grub.lsmmap"),
    include_str!("../samples/proc.iomem"),
    include_str!("../samples/shell.memmap"),
    include_str!("../samples/coreboot.log"),
    include_str!("../samples/uboot.memmap"),
    include_str!("../samples/reserved.log"),
    include_str!("../samples/kernel.trace"),
    include_str!("../samples/board.capture"),
];
const MARKS: [&str; 16] = [
    "#",
    "[",
    "]",
    "-",
    "*",
    "0x",
    "\t",
    "\n",
    "\0",
    "é",
    "İ",
    "\u{feff}",
    "@fw1 ",
    "@fw2",
    " kernel:",
    "BIOS-e820:",
];

/// A number at or next to a power of two.
fn edge(rng: &mut Rng) -> u64 {
    1_u64.checked_shl(rng.u32(..=64)).unwrap_or(0).wrapping_add_signed(rng.i64(-1..=1))
}

/// `line` with a word changed to a number at an edge, or with some letters cut out or put in.
fn damage(line: &str, rng: &mut Rng) -> String {
    if rng.bool() {
        let mut words: Vec<_> = line.split_whitespace().map(String::from).collect();
        if let Some(word) = rng.choice(&mut words) {
            let value = edge(rng);
            *word = if word.starts_with("0x") { format!("{value:#x}") } else { value.to_string() };
        }
        let line = words.join(" ");
        // With its old checksum a record would never get past the first test.
        return capture::resealed(&line).unwrap_or(line);
    }
    let mut letters: Vec<_> = line.chars().collect();
    let start = rng.usize(..=letters.len());
    let end = (start + rng.usize(..3) * rng.usize(..20)).min(letters.len());
    letters.splice(start..end, rng.choice(MARKS).filter(|_| rng.bool()).unwrap_or("").chars());
    String::from_iter(letters)
}

fn input(seed: u64) -> String {
    let mut rng = Rng::with_seed(seed);
    let mut lines: Vec<_> = SAMPLES[rng.usize(..SAMPLES.len())].lines().map(String::from).collect();
    for _ in 0..rng.u8(1..=4) {
        let (one, other) = (rng.usize(..lines.len()), rng.usize(..lines.len()));
        match rng.u8(..8) {
            0 => lines.swap(one, other),
            1 => lines[one] = lines[other].clone(),
            _ => lines[one] = damage(&lines[one], &mut rng),
        }
    }
    lines.join("\n")
}

fn play(machine: Box<dyn Machine>, trace: &Trace) -> Result<()> {
    let mut player = Player::new(machine, trace);
    trace.events.iter().try_for_each(|event| player.play(event).map(drop))?;
    player.machine.check()
}

/// Whether a reader accepted `text`.
fn exercise(text: &str) -> Result<bool> {
    let read = |text: &str| (map::parse(text).ok(), Trace::parse(text).ok());
    let (regions, trace) = read(text);
    let (windows_regions, windows_trace) = read(&text.replace('\n', "\r\n"));
    ensure!(regions == windows_regions && trace == windows_trace, "line ends change the result");
    if let Some(map::Map { regions, .. }) = &regions {
        // A map may well be refused, such as one with no room for its metadata.
        let _ = crate::map::trial::<4096>(regions, &[], None);
    }
    if let Some(trace) = &trace {
        let map = [Region::usable(PhysRange::at(0, 8 * MIB))];
        play(Box::new(Kernel::for_trace(&map, trace)?), trace)?;
        if firmware::admit(trace).is_ok() {
            play(Box::new(Firmware::new(16 * KIB, 0)?), trace)?;
        }
    }
    Ok(regions.is_some() || trace.is_some())
}

/// Whether the reader accepted a dump with stray bytes, most of them in the bank's tables, or a cut one.
fn exercise_dump(seed: u64) -> Result<bool> {
    const DUMP: &[u8] = include_bytes!("../samples/board.dump");
    let (mut rng, mut bytes) = (Rng::with_seed(seed), DUMP.to_vec());
    let control = dump::parse(DUMP)?[0].control as usize;
    for _ in 0..rng.u8(1..=6) {
        let reach = rng.choice([28, 512, 8192]).unwrap_or(1);
        let at = control + rng.usize(..reach);
        match rng.bool() {
            true => bytes[at] ^= 1 << rng.u8(..8),
            false => bytes[at & !3..][..4].copy_from_slice(&(edge(&mut rng) as u32).to_le_bytes()),
        }
    }
    bytes.truncate(if rng.u8(..8) == 0 { rng.usize(..DUMP.len()) } else { DUMP.len() });
    dump::parse(&bytes).map_or(Ok(false), |banks| crate::dump::listing(&banks, 0).map(|_| true))
}

pub fn run(args: &Args) -> Result<()> {
    let (mut progress, mut accepted) = (Progress::new("fuzzing", args.runs), 0);
    for done in 0..args.runs {
        progress.show(done);
        let seed = args.seed.wrapping_add(done);
        let text = if seed.is_multiple_of(13) { String::new() } else { input(seed) };
        let outcome = panic::catch_unwind(|| {
            if text.is_empty() { exercise_dump(seed) } else { exercise(&text) }
        })
        .unwrap_or(Err(anyhow!("a panic")));
        accepted += u64::from(outcome.with_context(|| format!("seed {seed}, input {text:?}"))?);
    }
    Ok(writeln!(io::stdout(), "{} inputs, {accepted} accepted, no faults", args.runs)?)
}
