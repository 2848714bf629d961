//! `cargo qemu size`: what the firmware heap and its peers cost on a Cortex-M0.

use std::fs;

use anyhow::{Context, Result, ensure};
use object::{Object, ObjectSection, ObjectSymbol, SymbolKind};

use super::image::{self, Elf};
use super::{Board, log};
use crate::setup;

/// Each heap's name in `boards/measure`, and in the tables.
const HEAPS: [(&str, &str); 4] = [
    ("framewright", "framewright"),
    ("llff", "embedded-alloc LLFF"),
    ("tlsf", "embedded-alloc TLSF"),
    ("talc", "talc"),
];
const WORKS: [&str; 3] = ["nodes", "strings", "packets"];
const BLOCKS: [&str; 3] = ["10", "100", "1000"];
/// The heaps on which critical sections are measured.
const HEAP_KIB: [u64; 4] = [16, 128, 1024, 8192];
/// Each kind of call's name in `masked.rs`, and in the table.
const CALLS: [(&str, &str); 7] = [
    ("start", "init, add"),
    ("alloc", "allocate"),
    ("aligned", "allocate, aligned to 16 to 4,096"),
    ("free", "free"),
    ("realloc", "realloc"),
    ("refused", "a refused free or realloc"),
    ("figures", "stats, banks, used, free"),
];

const FLASH_LIMIT: u64 = 4608;
/// For a whole program that starts the frames, takes one, and uses a typed cache.
const FRAMES_FLASH_LIMIT: u64 = 40 * 1024;
const MASKED_LIMIT: u64 = 1000;
const POOL_FLASH_LIMIT: u64 = 512;
const POOL_INSTRUCTIONS_LIMIT: u64 = 80;

/// Makes the clock count instructions, and gives the micro:bit room for large heaps.
const COUNTING: [&str; 4] =
    ["-icount", "shift=10,sleep=off", "-global", "nrf51-soc.sram-size=16777216"];

/// In bytes.
struct Footprint {
    flash: u64,
    /// The part of `flash` that is the compiler's routines, which other code may need anyway.
    routines: u64,
    ram: u64,
    /// The symbols that panic or format, but for those of the stop for a bad free.
    unwanted: Vec<String>,
    /// Whether the panic handler can be reached.
    panics: bool,
}

impl Footprint {
    fn of_program(heap: &str) -> Result<Self> {
        let linked = fs::read(super::measure(&format!("footprint-{heap}"), &[]).image()?)?;
        let program = Elf::parse(&linked)?;
        let (mut routines, mut unwanted) = (std::collections::BTreeMap::new(), Vec::new());
        let mut panics = false;
        for symbol in program.symbols().filter(|symbol| symbol.kind() == SymbolKind::Text) {
            let name = symbol.name()?;
            if ["rust_begin_unwind", "9panicking9panic_fmt"].iter().any(|it| name.contains(it)) {
                panics = true;
            } else if ["panic", "unwind", "3fmt"].iter().any(|part| name.contains(part)) {
                unwanted.push(name.into());
            } else if name.contains("compiler_builtins")
                || name.starts_with("__")
                || name.starts_with("mem")
            {
                // By address, since a routine may have several names.
                routines.insert(symbol.address(), symbol.size());
            }
        }
        let statics = [".data", ".bss", ".uninit"].map(|name| program.section_by_name(name));
        Ok(Self {
            flash: image::loads(&program)?.iter().map(|(_, bytes)| bytes.len() as u64).sum(),
            routines: routines.values().sum(),
            ram: statics.iter().flatten().map(ObjectSection::size).sum(),
            unwanted,
            panics,
        })
    }

    /// What `heap` adds to a program whose heap does nothing, or the pool to an idle one.
    fn of(heap: &str) -> Result<Self> {
        let baseline = if heap == "pool" { "idle" } else { "nothing" };
        let (with, without) = (Self::of_program(heap)?, Self::of_program(baseline)?);
        Ok(Self {
            flash: with.flash - without.flash,
            routines: with.routines - without.routines,
            ram: with.ram - without.ram,
            ..with
        })
    }
}

/// Instructions for one kind of call.
#[derive(Clone, Copy)]
struct Cost {
    mean: u64,
    worst: u64,
}

/// What a measuring program printed: lines of a label and some numbers.
pub(super) struct Counts(pub(super) String);

impl Counts {
    fn of(program: crate::cross::Build) -> Result<Self> {
        let log = log::boot(Board::Microbit, &program.image()?, "none", &COUNTING)?;
        Ok(Self(log.of_success()?.text))
    }

    fn instructions() -> Result<Self> {
        Self::of(super::logging_measure("instructions"))
    }

    pub(super) fn row<const N: usize>(&self, label: &str) -> Result<[u64; N]> {
        let row = self.0.lines().find_map(|line| line.strip_prefix(label)?.strip_prefix(' '));
        let words = row.unwrap_or_default().split(|letter: char| !letter.is_ascii_digit());
        let figures: Vec<u64> = words.filter_map(|word| word.parse().ok()).collect();
        figures.try_into().ok().with_context(|| format!("no figures for {label} in:\n{}", self.0))
    }

    /// The cost of an allocation, and of a free.
    fn costs(&self, heap: &str, work: &str) -> Result<[Cost; 2]> {
        let [mean, worst, free_mean, free_worst] = self.row(&format!("{heap} {work}"))?;
        Ok([Cost { mean, worst }, Cost { mean: free_mean, worst: free_worst }])
    }

    /// The mean of an allocation and a free together.
    fn pair(&self, heap: &str, work: &str) -> Result<u64> {
        Ok(self.costs(heap, work)?.iter().map(|cost| cost.mean).sum())
    }

    fn masked(&self, call: &str, kib: u64) -> Result<u64> {
        Ok(self.row::<1>(&format!("{call} {}", kib * 1024))?[0])
    }
}

/// The instructions that a recorder with an RTT logger adds to a call.
fn recording() -> Result<u64> {
    let program = super::recording_measure().image()?;
    let text = log::boot_plain(Board::Microbit, &program, &COUNTING)?.of_success()?.text;
    Ok(Counts(text).row::<1>("recording")?[0])
}

pub fn print() -> Result<()> {
    setup::install(&[Board::Microbit.sheet().emulator])?;
    let subjects = HEAPS.iter().chain(&[("pool", "framewright FixedPool")]);
    let footprints = subjects.map(|(heap, title)| Ok((title, Footprint::of(heap)?)));
    let footprints = footprints.collect::<Result<Vec<_>>>()?;
    let (instructions, masked) = (Counts::instructions()?, Counts::of(super::masked_measure())?);
    let recording = recording()?;

    println!("Bytes that each heap adds to a Cortex-M0 program (opt-level \"s\", LTO)\n");
    println!("{:21}  flash  of which memcpy etc.  static RAM  asserts or formats", "heap");
    for (title, Footprint { flash, routines, ram, unwanted, .. }) in footprints {
        let panics = if unwanted.is_empty() { "no" } else { "yes" };
        println!("{title:21} {flash:6} {routines:21} {ram:11} {panics:>19}");
    }
    let frames = Footprint::of_program("frames")?.flash;
    println!("\nA whole program with `Frames` and one `Cache` takes {frames} bytes of flash");
    let tables = [
        ("for each kind of work", "work", WORKS),
        ("with that many blocks live and free", "blocks", BLOCKS),
    ];
    for (caption, column, rows) in tables {
        println!("\nInstructions a call on the emulated micro:bit, {caption}\n");
        print!("{:20} {column:>7}  alloc typical  alloc worst", "heap");
        println!("  free typical  free worst  both typical");
        let heaps = HEAPS.iter().chain(&[("banks", "framewright, 2 banks")]);
        for ((heap, title), row) in heaps.flat_map(|heap| rows.map(|row| (heap, row))) {
            let [alloc, free] = instructions.costs(heap, row)?;
            print!("{title:20} {row:>7} {:14} {:12}", alloc.mean, alloc.worst);
            println!(" {:13} {:11} {:13}", free.mean, free.worst, alloc.mean + free.mean);
        }
    }
    println!("\nThe most instructions in one critical section, on a heap of that many KiB\n");
    println!("{:33}{}", "call", HEAP_KIB.map(|kib| format!("{kib:6}")).concat());
    for (call, title) in CALLS {
        let cells = HEAP_KIB.iter().map(|&kib| Ok(format!("{:6}", masked.masked(call, kib)?)));
        println!("{title:33}{}", cells.collect::<Result<String>>()?);
    }
    let [alloc, free] = instructions.costs("pool", "owners")?.map(|cost| cost.worst);
    println!("\nA fixed pool takes at most {alloc} instructions to allocate, and {free} to free");
    println!("A recorder that logs through defmt and RTT adds {recording} instructions to a call");
    Ok(())
}

pub(super) fn check_footprint() -> Result<()> {
    for (heap, limit) in [("framewright", FLASH_LIMIT), ("pool", POOL_FLASH_LIMIT)] {
        let Footprint { flash, unwanted, panics, .. } = Footprint::of(heap)?;
        ensure!(panics == (heap != "pool"), "only the heap may stop the program, and it must");
        ensure!(flash <= limit, "{heap} adds {flash} bytes of flash");
        ensure!(unwanted.is_empty(), "{heap} links {unwanted:?}");
    }
    let frames = Footprint::of_program("frames")?.flash;
    ensure!(frames <= FRAMES_FLASH_LIMIT, "`Frames` and a `Cache` take {frames} bytes of flash");
    let asserting = Footprint::of("llff")?;
    ensure!(!asserting.unwanted.is_empty(), "the search misses embedded-alloc's assertions");
    Ok(())
}

pub(super) fn check_growth() -> Result<()> {
    let counts = Counts::instructions()?;
    // Which branches the dearest call of a run happens to take moves it by a few instructions.
    let grows = |heap, blocks| -> Result<bool> {
        let (few, many) = (counts.costs(heap, BLOCKS[0])?, counts.costs(heap, blocks)?);
        Ok(few.iter().zip(many).any(|(few, many)| many.worst > few.worst + few.worst / 10))
    };
    for blocks in &BLOCKS[1..] {
        ensure!(!grows("framewright", blocks)?, "the worst case grows:\n{}", counts.0);
        ensure!(grows("llff", blocks)?, "a list walk goes unnoticed:\n{}", counts.0);
    }
    Ok(())
}

pub(super) fn check_instructions() -> Result<()> {
    let counts = Counts::instructions()?;
    for work in WORKS {
        let [ours, tlsf, talc] =
            ["framewright", "tlsf", "talc"].map(|heap| counts.pair(heap, work));
        let ours = ours?;
        ensure!(ours < tlsf? && 2 * ours <= 3 * talc?, "{work} are too dear:\n{}", counts.0);
    }
    let pool: u64 = counts.costs("pool", "owners")?.iter().map(|cost| cost.worst).sum();
    ensure!(pool <= POOL_INSTRUCTIONS_LIMIT, "the pool takes {pool} instructions");
    Ok(())
}

pub(super) fn check_masking() -> Result<()> {
    let counts = Counts::of(super::masked_measure())?;
    for ((call, title), kib) in CALLS.iter().flat_map(|call| HEAP_KIB.map(|kib| (call, kib))) {
        let longest = counts.masked(call, kib)?;
        ensure!((1..=MASKED_LIMIT).contains(&longest), "{title} masks {longest} on {kib} KiB");
    }
    ensure!(counts.masked("validate", 16)? > MASKED_LIMIT, "a long stretch goes unnoticed");
    Ok(())
}
