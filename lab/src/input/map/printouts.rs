//! The maps that Linux, GRUB and the UEFI shell print, as one table of line formats.

use anyhow::{Context, Result, bail, ensure};
use framewright::map::{Region, RegionKind};

use super::template::{self, Fields, hex};
use crate::input::text::quoted;

pub struct Printout {
    /// What messages call it.
    pub name: &'static str,
    /// An entry starts wherever one of these matches, and ends at the next or with the line.
    marks: &'static [&'static str],
    /// An entry must have one of these formats.
    formats: &'static [&'static str],
    /// What is printed above the entries, once a boot.
    pub heading: Option<&'static str>,
    /// `None` for an entry that says nothing about RAM.
    kind: fn(&Fields<'_>) -> Result<Option<RegionKind>>,
}

/// A log can have several of these. The first one that it has is read.
pub static PRINTOUTS: [Printout; 6] = [
    Printout {
        name: "Linux's `BIOS-e820:` or `Xen:` lines",
        marks: &["bios-e820:", "xen: [mem", "xen: {16} -"],
        formats: &[
            "{label}: [mem {start} - {last} ] {kind}",
            "{label}: {start} - {end} {kind}",
            "{label}: [gap {start} - {last} ]",
        ],
        heading: Some("physical ram map"),
        kind: e820_kind,
    },
    Printout {
        name: "Linux's `efi: mem00:` lines",
        marks: &["mem{n}: [", "mem{n}: type="],
        formats: &[
            "mem{n}: [{kind}] range=[{start}-{last}]",
            "mem{n}: [{kind}] range=[{start}-{end})",
            "mem{n}: type={word}, attr={attributes}, range=[{start}-{end})",
        ],
        heading: None,
        kind: efi_kind,
    },
    Printout {
        name: "Linux's `node 0: [mem` lines",
        marks: &["node {n}: [mem"],
        formats: &["node {n}: [mem {start} - {last} ]"],
        heading: Some("early memory node ranges"),
        kind: |_| Ok(Some(RegionKind::Usable)),
    },
    Printout {
        name: "GRUB's `lsmmap`",
        marks: &["base_addr ="],
        formats: &["base_addr = {start}, length = {length}, {kind}"],
        heading: None,
        kind: grub_kind,
    },
    Printout {
        name: "/proc/iomem",
        marks: &["{8}-{8} :"],
        formats: &["{start}-{last} : {kind}"],
        heading: None,
        kind: iomem_kind,
    },
    Printout {
        name: "the UEFI shell's `memmap`",
        marks: &["{word} {16}-"],
        formats: &["{word} {start}-{last} {16} {attributes}"],
        heading: None,
        kind: shell_kind,
    },
];

impl Printout {
    /// The text of each entry on a line in lower case. There are several if line ends were lost.
    pub fn entries<'l>(&self, line: &'l str) -> impl Iterator<Item = &'l str> {
        let mut starts: Vec<_> =
            self.marks.iter().flat_map(|mark| template::find(mark, line)).collect();
        starts.sort_unstable();
        (0..starts.len()).map(move |i| &line[starts[i]..*starts.get(i + 1).unwrap_or(&line.len())])
    }

    pub fn parse(&self, entry: &str) -> Result<Option<Region>> {
        let matched = self.formats.iter().find_map(|format| template::read(format, entry));
        let (fields, _) = matched.with_context(|| {
            format!("an entry of {} is damaged or cut short: {}", self.name, quoted(entry.trim()))
        })?;
        let Some(kind) = (self.kind)(&fields)? else { return Ok(None) };
        Ok(Some(Region::new(super::range(fields.start, fields.end)?, kind)))
    }
}

/// The value of the first name that `kind` starts with, if only letters and digits are compared.
///
/// Taking a line that was cut short for reserved memory would hide RAM without a word, so there is
/// no default.
fn named<T: Copy>(kind: &str, names: &[(&str, T)]) -> Result<T> {
    let letters: String = kind.chars().filter(|c| c.is_alphanumeric()).collect();
    let found = names.iter().find(|(name, _)| letters.starts_with(name)).map(|&(_, value)| value);
    found.with_context(|| format!("the kind {} is cut short, or unknown", quoted(kind)))
}

fn e820_kind(fields: &Fields<'_>) -> Result<Option<RegionKind>> {
    const NUMBERS: &[(&str, u32)] = &[
        ("usable", 1),
        ("systemram", 1),
        ("acpidata", 3),
        ("acpinvs", 4),
        ("unusable", 5),
        ("reserved", 2),
        ("persistent", 2),
        ("type", 2),
    ];
    let Some(kind) = fields.kind else { return Ok(None) };
    // Such as `soft reserved` and `device reserved`.
    let is_reserved = kind.split_whitespace().nth(1).is_some_and(|it| it.starts_with("reserved"));
    let number = named(kind, NUMBERS).or_else(|error| is_reserved.then_some(2).ok_or(error))?;
    Ok(Some(RegionKind::from_e820(number)))
}

fn grub_kind(fields: &Fields<'_>) -> Result<Option<RegionKind>> {
    const NUMBERS: &[(&str, u32)] = &[
        ("available", 1),
        ("reserved", 2),
        ("acpireclaimable", 3),
        ("acpinonvolatile", 4),
        ("faulty", 5),
        ("persistent", 2),
        ("ramholding", 2),
    ];
    let number = match template::read("type = {start}", fields.kind()) {
        Some((Fields { start: number, .. }, _)) => u32::try_from(number)?,
        None => named(fields.kind(), NUMBERS)?,
    };
    Ok(Some(RegionKind::from_multiboot2(number)))
}

/// Ranges inside `System RAM` are the running kernel's own, and a new kernel would have them.
fn iomem_kind(fields: &Fields<'_>) -> Result<Option<RegionKind>> {
    ensure!(fields.end > 1, "the addresses are all zero: only root can read /proc/iomem");
    let names = [("systemram", RegionKind::Usable), ("acpitables", RegionKind::AcpiReclaimable)];
    match named(fields.kind(), &names) {
        Err(cut_short) if "system ram".starts_with(fields.kind()) => Err(cut_short),
        other => Ok(other.ok()),
    }
}

/// UEFI's memory types, by the names that Linux and the shells give them.
const UEFI_TYPES: &[(&str, u32)] = &[
    ("bootcode", 3),
    ("bscode", 3),
    ("bootdata", 4),
    ("bsdata", 4),
    ("conventional", 7),
    ("available", 7),
    ("unusable", 8),
    ("acpirecl", 9),
    ("acpimem", 10),
    ("acpinvs", 10),
    // None of the rest is ever usable.
    ("reserved", 0),
    ("loader", 0),
    ("runtime", 0),
    ("rt", 0),
    ("mmio", 0),
    ("mem", 0),
    ("pal", 0),
    ("persistent", 0),
    ("unaccepted", 0),
    ("type", 0),
    ("oem", 0),
    ("os", 0),
];
const WRITE_BACK: u64 = 1 << 3;
const SPECIAL_PURPOSE: u64 = 1 << 18;
const RUNTIME: u64 = 1 << 63;

/// Decides as the UEFI recipe does: only plain, cacheable RAM is ever used.
fn uefi_kind(number: u32, attributes: u64) -> Option<RegionKind> {
    let is_plain = attributes & (WRITE_BACK | SPECIAL_PURPOSE | RUNTIME) == WRITE_BACK;
    Some(if is_plain { RegionKind::from_uefi(number) } else { RegionKind::Reserved })
}

/// The kind is `NAME|FLAG|FLAG…`, `NAME|attr=0x…`, or in the oldest kernels a number.
fn efi_kind(fields: &Fields<'_>) -> Result<Option<RegionKind>> {
    if let (Ok(number), Some(attributes)) = (fields.kind().parse(), hex(fields.attributes)) {
        return Ok(uefi_kind(number, attributes));
    }
    let flag = |flag: &str| match flag.trim() {
        "wb" => WRITE_BACK,
        "sp" => SPECIAL_PURPOSE,
        "run" => RUNTIME,
        other => other.strip_prefix("attr=").and_then(hex).unwrap_or(0),
    };
    let attributes = fields.kind().split('|').fold(0, |all, word| all | flag(word));
    Ok(uefi_kind(named(fields.kind(), UEFI_TYPES)?, attributes))
}

fn shell_kind(fields: &Fields<'_>) -> Result<Option<RegionKind>> {
    let Some(attributes) = hex(fields.attributes).filter(|_| fields.attributes.len() == 16) else {
        bail!("the attributes {} are not 16 hexadecimal digits", quoted(fields.attributes));
    };
    Ok(uefi_kind(named(fields.kind(), UEFI_TYPES)?, attributes))
}
