//! Memory maps: `0xSTART 0xEND KIND` lines, or a log with a printout of the map in it.

mod log;
mod printouts;
mod template;

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use framewright::map::{Region, RegionKind};
use framewright::{Bytes, PhysRange};

use self::printouts::PRINTOUTS;
use self::template::hex;
use super::text::{self, quoted};

pub const MAX_TEXT: Bytes = Bytes::new(64 << 20);
pub const MAX_REGIONS: usize = 100_000;

#[derive(Debug, PartialEq, Eq)]
pub struct Map {
    pub regions: Vec<Region>,
    /// What the user must be told of the parts of the file that were not read.
    pub notes: Vec<String>,
}

/// Prints the notes on standard error.
pub fn read(path: &Path) -> Result<Vec<Region>> {
    let map = text::read(path, MAX_TEXT).and_then(|text| parse(&text));
    let Map { regions, notes } = map.with_context(|| path.display().to_string())?;
    notes.iter().for_each(|note| eprintln!("note: {}: {note}", path.display()));
    Ok(regions)
}

pub fn parse(text: &str) -> Result<Map> {
    let lower = text.to_ascii_lowercase();
    if let Some(printout) = log::printout_in(&lower) {
        return log::parse(text, &lower, printout);
    }
    let lines = || text::lines(text).map(|(number, line)| (number, text::content(line)));
    if !lines().any(|(_, content)| is_meant_as_plain(content)) {
        let first = lines().find(|(_, content)| !content.is_empty());
        let found = first
            .map_or("the file has only blank lines and comments".into(), |(line, it)| {
                format!("line {line}: {} is not a map", quoted(it))
            });
        let formats: String = PRINTOUTS.iter().map(|it| format!("\n  {}", it.name)).collect();
        bail!("{found}. These formats are read:\n  `0xSTART 0xEND KIND` lines{formats}");
    }
    let mut regions = Vec::new();
    for (number, content) in lines().filter(|(_, content)| !content.is_empty()) {
        regions.push(parse_plain(content).with_context(|| format!("line {number}"))?);
        ensure!(regions.len() <= MAX_REGIONS, "more than the limit of {MAX_REGIONS} regions");
    }
    Ok(Map { regions, notes: Vec::new() })
}

/// Whether a line is a `0xSTART 0xEND KIND` line or a slip of one, and not some other line of a log:
/// it has two addresses and no third number, or only numbers and then a kind.
fn is_meant_as_plain(content: &str) -> bool {
    let words: Vec<_> = content.split_whitespace().take(5).collect();
    let is_numeric = |word: &&str| {
        word.contains(|c: char| c.is_ascii_digit())
            && word.chars().all(|c| c.is_ascii_hexdigit() || "xX_-.,".contains(c))
    };
    match words[..] {
        [start, end, ref rest @ ..] if address(start).is_ok() && address(end).is_ok() => {
            !rest.first().is_some_and(is_numeric)
        }
        [ref numbers @ .., kind] => {
            !numbers.is_empty() && numbers.iter().all(is_numeric) && parse_kind(kind).is_ok()
        }
        [] => false,
    }
}

/// Bare digits could be decimal or hexadecimal, so they are refused.
fn address(word: &str) -> Result<u64> {
    let digits = word.strip_prefix("0x").or_else(|| word.strip_prefix("0X"));
    digits
        .or((word == "0").then_some(word))
        .filter(|it| !it.starts_with("0x"))
        .and_then(hex)
        .with_context(|| {
            format!("an address is 0x and up to 16 hexadecimal digits, not {}", quoted(word))
        })
}

fn range(start: u64, end: u64) -> Result<PhysRange> {
    ensure!(start <= end, "the end {end:#x} is below the start {start:#x}");
    Ok(PhysRange::new(start, end))
}

/// `0xA..0xB`, as on the command line.
pub fn parse_range(text: &str) -> Result<PhysRange> {
    let (start, end) = text.split_once("..").context("expected 0xSTART..0xEND")?;
    range(address(start.trim())?, address(end.trim())?)
}

fn parse_plain(content: &str) -> Result<Region> {
    let [start, end, kind] = content.split_whitespace().take(4).collect::<Vec<_>>()[..] else {
        bail!("expected `0xSTART 0xEND KIND`, found {}", quoted(content));
    };
    Ok(Region::new(range(address(start)?, address(end)?)?, parse_kind(kind)?))
}

pub fn parse_kind(kind: &str) -> Result<RegionKind> {
    Ok(match &*kind.to_ascii_lowercase().replace('_', "-") {
        "usable" => RegionKind::Usable,
        "reserved" => RegionKind::Reserved,
        "acpi-reclaimable" => RegionKind::AcpiReclaimable,
        "acpi-nvs" => RegionKind::AcpiNvs,
        "bootloader-reclaimable" => RegionKind::BootloaderReclaimable,
        "bad" => RegionKind::Bad,
        _ => bail!(
            "the kind must be usable, reserved, acpi-reclaimable, acpi-nvs, \
             bootloader-reclaimable or bad, not {}",
            quoted(kind)
        ),
    })
}
