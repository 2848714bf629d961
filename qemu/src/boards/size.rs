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
const BLOCKS: [u64; 3] = [10, 100, 1000];
const FLASH_LIMIT: u64 = 3 * 1024;

/// In bytes.
struct Footprint {
    flash: u64,
    /// The part of `flash` that is the compiler's routines, which other code may need anyway.
    routines: u64,
    ram: u64,
    /// The symbols that panic or format.
    unwanted: Vec<String>,
}

impl Footprint {
    fn of_program(heap: &str) -> Result<Self> {
        let linked = fs::read(super::measure(&format!("footprint-{heap}")).image()?)?;
        let program = Elf::parse(&linked)?;
        let (mut routines, mut unwanted) = (std::collections::BTreeMap::new(), Vec::new());
        for symbol in program.symbols().filter(|symbol| symbol.kind() == SymbolKind::Text) {
            let name = symbol.name()?;
            if ["panic", "unwind", "3fmt"].iter().any(|part| name.contains(part)) {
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
        })
    }

    /// What `heap` adds to a program whose heap does nothing.
    fn of(heap: &str) -> Result<Self> {
        let (with, without) = (Self::of_program(heap)?, Self::of_program("nothing")?);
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

struct Instructions(String);

impl Instructions {
    fn count() -> Result<Self> {
        let program = super::logging_measure("instructions").image()?;
        let options = ["-icount", "shift=10,sleep=off", "-global", "nrf51-soc.sram-size=131072"];
        Ok(Self(log::boot(Board::Microbit, &program, "none", &options)?.of_success()?.text))
    }

    /// The cost of an allocation, and of a free.
    fn of(&self, heap: &str, blocks: u64) -> Result<[Cost; 2]> {
        let label = format!("{heap} {blocks} ");
        let row = self.0.lines().find_map(|line| line.strip_prefix(&label)).unwrap_or_default();
        let figures: Vec<u64> = row.split(' ').filter_map(|word| word.parse().ok()).collect();
        let costs = figures.as_chunks().0.iter().map(|&[mean, worst]| Cost { mean, worst });
        let costs = costs.collect::<Vec<_>>().try_into().ok();
        costs.with_context(|| format!("no figures for {label}in:\n{}", self.0))
    }
}

pub fn print() -> Result<()> {
    setup::install(&[Board::Microbit.sheet().emulator])?;
    let footprints = HEAPS.iter().map(|(heap, _)| Footprint::of(heap));
    let footprints = footprints.collect::<Result<Vec<_>>>()?;
    let instructions = Instructions::count()?;

    println!("Bytes that each heap adds to a Cortex-M0 program (opt-level \"s\", LTO)\n");
    println!("{:20}  flash  of which memcpy etc.  static RAM  panic or fmt code", "heap");
    for ((_, title), Footprint { flash, routines, ram, unwanted }) in HEAPS.iter().zip(footprints) {
        let panics = if unwanted.is_empty() { "no" } else { "yes" };
        println!("{title:20} {flash:6} {routines:21} {ram:11} {panics:>18}");
    }
    println!(
        "\nInstructions a call on the emulated micro:bit, with that many blocks live and free\n"
    );
    println!("{:20} blocks  alloc typical  alloc worst  free typical  free worst", "heap");
    for (heap, title) in HEAPS {
        for blocks in BLOCKS {
            let [alloc, free] = instructions.of(heap, blocks)?;
            print!("{title:20} {blocks:6} {:14} {:12}", alloc.mean, alloc.worst);
            println!(" {:13} {:11}", free.mean, free.worst);
        }
    }
    Ok(())
}

pub(super) fn check_footprint() -> Result<()> {
    let Footprint { flash, unwanted, .. } = Footprint::of("framewright")?;
    ensure!(flash <= FLASH_LIMIT, "the heap adds {flash} bytes of flash");
    ensure!(unwanted.is_empty(), "the heap links {unwanted:?}");
    let asserting = Footprint::of("llff")?;
    ensure!(!asserting.unwanted.is_empty(), "the search misses embedded-alloc's assertions");
    Ok(())
}

pub(super) fn check_instructions() -> Result<()> {
    let instructions = Instructions::count()?;
    // Which branches the dearest call of a run happens to take moves it by a few instructions.
    let grows = |heap, blocks| -> Result<bool> {
        let (few, many) = (instructions.of(heap, BLOCKS[0])?, instructions.of(heap, blocks)?);
        Ok(few.iter().zip(many).any(|(few, many)| many.worst > few.worst + few.worst / 20))
    };
    for blocks in &BLOCKS[1..] {
        ensure!(!grows("framewright", *blocks)?, "the worst case grows:\n{}", instructions.0);
        ensure!(grows("llff", *blocks)?, "a list walk goes unnoticed:\n{}", instructions.0);
    }
    Ok(())
}
