//! Memory maps: `0xSTART 0xEND KIND` lines, or a Linux boot log.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use framewright::map::{Region, RegionKind};
use framewright::{Bytes, PhysRange};

use super::text::{self, quoted};

pub const MAX_TEXT: Bytes = Bytes::new(64 << 20);
pub const MAX_REGIONS: usize = 100_000;

pub fn read(path: &Path) -> Result<Vec<Region>> {
    let regions = text::read(path, MAX_TEXT).and_then(|text| parse(&text));
    regions.with_context(|| path.display().to_string())
}

/// What follows `BIOS-e820:`, on a line that is no comment.
fn e820_entry(line: &str) -> Option<&str> {
    const MARK: &str = "bios-e820:";
    let line = line.split('#').next()?;
    Some(line[line.to_ascii_lowercase().find(MARK)? + MARK.len()..].trim())
}

pub fn parse(text: &str) -> Result<Vec<Region>> {
    let is_log = text::lines(text).any(|(_, line)| e820_entry(line).is_some());
    let mut regions = Vec::new();
    for (number, line) in text::lines(text) {
        let region = match (e820_entry(line), text::content(line)) {
            (Some(entry), _) => parse_e820(entry),
            (None, "") => Ok(None),
            // A log has all kinds of lines, and may have had a region added to it.
            (None, content) if is_log => Ok(parse_plain(content).ok()),
            (None, content) => parse_plain(content).map(Some),
        };
        regions.extend(region.with_context(|| format!("line {number}"))?);
        ensure!(regions.len() <= MAX_REGIONS, "more than the limit of {MAX_REGIONS} regions");
    }
    ensure!(!regions.is_empty(), "no `0xSTART 0xEND KIND` lines, and no `BIOS-e820:` lines");
    Ok(regions)
}

fn hex(digits: &str) -> Option<u64> {
    u64::from_str_radix(&digits.replace('_', ""), 16).ok()
}

/// Bare digits could be decimal or hexadecimal, so they are refused.
fn address(word: &str) -> Result<u64> {
    let digits = word.strip_prefix("0x").or_else(|| word.strip_prefix("0X"));
    digits.or((word == "0").then_some(word)).and_then(hex).with_context(|| {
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

/// Linux prints `[mem 0xA-0xB] usable`, with B included. Old kernels print `A - B (usable)`, with B
/// left out.
fn parse_e820(entry: &str) -> Result<Option<Region>> {
    let malformed = || format!("expected `[mem 0xSTART-0xEND] KIND`, found {}", quoted(entry));
    let lower = entry.to_ascii_lowercase();
    let (start, end, kind) = if lower.starts_with("[gap") {
        return Ok(None);
    } else if let Some(rest) = lower.strip_prefix("[mem") {
        let (bounds, kind) = rest.split_once(']').with_context(malformed)?;
        let (start, last) = bounds.split_once('-').with_context(malformed)?;
        let (start, last) = (address(start.trim())?, address(last.trim())?);
        // An empty entry at 0 is printed as ending at the top of the address space.
        (start, if start == 0 { last.wrapping_add(1) } else { last.saturating_add(1) }, kind)
    } else {
        let (start, rest) = lower.split_once('-').with_context(malformed)?;
        let (end, kind) = rest.trim().split_once(char::is_whitespace).with_context(malformed)?;
        let (start, end) = hex(start.trim()).zip(hex(end)).with_context(malformed)?;
        (start, end, kind)
    };
    let words: Vec<_> =
        kind.split(|c: char| !c.is_alphanumeric()).filter(|w| !w.is_empty()).collect();
    let kind = match words[..] {
        ["usable", ..] | ["system", "ram", ..] => RegionKind::Usable,
        ["acpi", "data", ..] => RegionKind::AcpiReclaimable,
        ["acpi", "nvs", ..] => RegionKind::AcpiNvs,
        ["unusable", ..] => RegionKind::Bad,
        ["reserved" | "persistent" | "type", ..] | [_, "reserved", ..] => RegionKind::Reserved,
        // Taking a line that was cut short for reserved memory would hide RAM without a word.
        _ => bail!("the kind {} is cut short, or not one that Linux prints", quoted(kind.trim())),
    };
    Ok(Some(Region::new(range(start, end)?, kind)))
}
