//! The banks of a board's heap in a dump of its RAM. No word of it is trusted.
//!
//! The layouts are those of `src/arena/control.rs`, `marks.rs` and `lists.rs`, and of `src/debug/header.rs` and `sites.rs`,
//! on a little-endian core of 32 bits.

use std::collections::HashSet;
use std::ops::Range;
use std::{fmt, iter};

use anyhow::{Result, bail, ensure};

const CONTROL: u64 = 64;
/// The bytes that one word of marks describes.
const SPAN: u64 = 256;
const HEADER: u64 = 16;
const SITE_WORDS: u64 = 9;
const RED: u8 = 0xfd;
const POISON: u8 = 0xdf;
const SCRAMBLE: u64 = 0xb5c3_9e6a;

#[derive(Clone, Copy)]
struct Ram<'a>(&'a [u8]);

impl<'a> Ram<'a> {
    fn bytes(self, range: Range<u64>) -> Option<&'a [u8]> {
        self.0.get(usize::try_from(range.start).ok()?..usize::try_from(range.end).ok()?)
    }

    fn word(self, offset: u64) -> Option<u64> {
        Some(
            u32::from_le_bytes(self.bytes(offset..offset.checked_add(4)?)?.try_into().ok()?).into(),
        )
    }

    fn first_other(self, range: Range<u64>, byte: u8) -> Option<u64> {
        self.bytes(range.clone())?
            .iter()
            .position(|&it| it != byte)
            .map(|index| range.start + index as u64)
    }
}

/// As the library prints one.
#[derive(Clone, Default)]
pub struct Origin {
    task: Option<u64>,
    calls: Vec<u64>,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.task {
            Some(number @ ..0x10_0000) => write!(f, "by task {number} ")?,
            Some(pointer) => write!(f, "by task {pointer:#x} ")?,
            None => {}
        }
        let calls: Vec<_> = self.calls.iter().map(|call| format!("{call:#x}")).collect();
        if calls.is_empty() {
            f.write_str("at an unknown site")
        } else {
            write!(f, "at [{}]", calls.join(", "))
        }
    }
}

/// What the `debug` feature has written around a block.
pub struct Checked {
    /// The user's bytes.
    pub block: Range<u64>,
    pub allocated: Origin,
    pub freed: Option<Origin>,
}

pub struct Chunk {
    pub range: Range<u64>,
    pub is_free: bool,
    pub checked: Option<Checked>,
}

pub struct Damage {
    pub what: &'static str,
    pub at: u64,
    /// The block that is damaged, or that may have done it.
    pub chunk: Option<usize>,
}

/// Positions are offsets in the dump.
pub struct Bank {
    pub control: u64,
    /// The address of the dump's first byte, if the bank says it.
    pub base: Option<u64>,
    pub chunks: Vec<Chunk>,
    pub damage: Vec<Damage>,
    pub peak: u64,
    pub failures: u64,
    pub misuses: u64,
}

/// A bank's geometry. Its own positions are *places*: `origin` is the place of the control block.
struct Geometry {
    control: u64,
    origin: u64,
    granules: Range<u64>,
    marks: u64,
    heads: Range<u64>,
}

impl Geometry {
    /// The geometry at `control`, if its fields agree as only a planned one's do.
    fn at(ram: Ram, control: u64) -> Option<Self> {
        let [first, capacity, heads, marks, _, sizes, grades] =
            [0, 4, 8, 12, 16, 20, 24].map(|it| ram.word(control + it));
        let (precision, exact) = (grades? & 0xff, grades? >> 8 & 0xff);
        ([0, 2, 3, 5].contains(&precision) && exact == ((16 << precision) - 1) & 0xff)
            .then_some(())?;
        let (first, capacity, heads, step, bins) =
            (first?, capacity?, heads?, (sizes? & 0xffff) + 1, sizes? >> 16);
        let (marks, tables) = ((marks? + first / SPAN * 8) % (1 << 32), heads + 4 * (bins + 1));
        let origin = marks.checked_sub(CONTROL + (bins / 32 + 1) * 4)?;
        let is_planned = step.is_power_of_two()
            && (tables..tables + step).contains(&first)
            && [origin, first, capacity, step].iter().all(|it| it % 8 == 0)
            && capacity > 0
            && heads.checked_sub(marks)? >= ((first + capacity) / SPAN - first / SPAN + 1) * 8
            && heads - marks <= (capacity + first - origin + step) / 32 + 32;
        is_planned.then_some(Self {
            control,
            origin,
            granules: first..first + capacity,
            marks,
            heads: heads..tables,
        })
    }

    fn offset(&self, place: u64) -> u64 {
        self.control + place - self.origin
    }

    /// The starts and the ends of the word that has `place`.
    fn word(&self, ram: Ram, place: u64) -> (u64, u64) {
        let word = self.offset(self.marks) + (place / SPAN - self.granules.start / SPAN) * 8;
        (ram.word(word).unwrap_or(0), ram.word(word + 4).unwrap_or(0))
    }

    fn is_start(&self, ram: Ram, place: u64) -> bool {
        self.word(ram, place).0 >> (place / 8 % 32) & 1 != 0
    }

    /// A word inside a long block holds its size in place of ends.
    fn is_end(&self, ram: Ram, place: u64) -> bool {
        let (starts, ends) = self.word(ram, place);
        (starts != 0 || ends & 3 != 3) && ends >> (place / 8 % 32) & 1 != 0
    }

    /// With `poison`, every link and tag is scrambled. The last head is always empty, so it shows how.
    fn scramble(&self, ram: Ram) -> u64 {
        ram.word(self.offset(self.heads.end - 4)).unwrap_or(0)
    }

    /// Start-up leaves copies of the geometry on the stack, with no tables after them.
    fn has_tables(&self, ram: Ram) -> bool {
        let is_link = |head: &u64| {
            let link = ram.word(self.offset(*head)).map(|it| it ^ self.scramble(ram));
            link.is_some_and(|link| link == 0 || self.granules.contains(&link))
        };
        let heads = || self.heads.clone().step_by(4);
        [0, SCRAMBLE].contains(&self.scramble(ram))
            && 4 * heads().filter(is_link).count() >= 3 * heads().count()
            && (self.is_end(ram, self.granules.start) || self.is_start(ram, self.granules.end))
    }
}

/// The `debug` feature's table of sites, if the dump has it.
fn sites(ram: Ram) -> Vec<Origin> {
    let table = |at: u64| {
        (ram.bytes(at..at + 4)? == b"fwS1"
            && ram.first_other(at + 8..at + 8 + 4 * SITE_WORDS, 0).is_none())
        .then_some(())?;
        let site = |id: u64| {
            let words =
                (0..SITE_WORDS).map(|index| ram.word(at + 8 + 4 * (id * SITE_WORDS + index)));
            let mut words = words.collect::<Option<Vec<_>>>()?;
            let task = words.pop()?.checked_sub(1);
            Some(Origin { task, calls: words.into_iter().take_while(|&call| call != 0).collect() })
        };
        (0..=ram.word(at + 4).filter(|&len| len <= 255)?).map(site).collect()
    };
    (0..ram.0.len() as u64).step_by(4).find_map(table).unwrap_or_default()
}

/// The header of the block in `chunk`: at its start, or further in if the block has a large alignment.
fn header(ram: Ram, chunk: &Range<u64>, sites: &[Origin]) -> Option<Checked> {
    (HEADER.ilog2()..32)
        .map(|bits| chunk.start + (1 << bits))
        .take_while(|&start| start < chunk.end)
        .find_map(|start| {
            let [size, older, newer] =
                [16, 12, 8].map(|before| ram.word(start - before).unwrap_or(0));
            let sum =
                ram.bytes(start - HEADER..start - 3)?.iter().fold(0xb7, |sum, byte| sum ^ byte);
            let block = start..start + (size >> 8);
            let is_sound = sum == 0
                && newer % 8 == 0
                && (older % 8 == 0 || older % 2 == 1 && older < 512)
                && block.end + 8 <= chunk.end;
            let site = |id: u64| sites.get(id as usize).cloned().unwrap_or_default();
            is_sound.then(|| Checked {
                block,
                allocated: site(size & 0xff),
                freed: (older % 2 == 1).then(|| site(older / 2)),
            })
        })
}

impl Checked {
    fn damage(&self, ram: Ram) -> Option<(&'static str, u64)> {
        let Range { start, end } = self.block;
        let after = ram
            .first_other(end..end + 8, RED)
            .map(|at| ("overflow: a write past the end of a block", at));
        let before = ram
            .first_other(start - 3..start, RED)
            .map(|at| ("underflow: a write before the start of a block", at));
        match self.freed {
            Some(_) => ram
                .first_other(start..end, POISON)
                .or(after.or(before).map(|it| it.1))
                .map(|at| ("write after free", at)),
            None => after.or(before),
        }
    }
}

impl Bank {
    fn read(ram: Ram, geometry: &Geometry, sites: &[Origin]) -> Self {
        let counter = |offset| ram.word(geometry.control + offset).unwrap_or(0);
        let mut bank = Self {
            control: geometry.control,
            base: geometry.origin.checked_sub(geometry.control).filter(|_| geometry.origin != 0),
            chunks: Vec::new(),
            damage: Vec::new(),
            peak: counter(44),
            failures: counter(48),
            misuses: counter(52),
        };
        bank.read_chunks(ram, geometry);
        let used: u64 = bank
            .chunks
            .iter()
            .filter(|it| !it.is_free)
            .map(|it| it.range.end - it.range.start)
            .sum();
        if used != counter(40) && bank.damage.is_empty() {
            let what = "the count of used bytes disagrees with the marks: one is overwritten, or the core stopped inside a call";
            bank.damage.push(Damage { what, at: geometry.control + 40, chunk: None });
        }
        bank.read_headers(ram, sites);
        bank.damage.sort_by_key(|damage| damage.at);
        bank
    }

    fn read_chunks(&mut self, ram: Ram, geometry: &Geometry) {
        let Range { start: mut place, end: last } = geometry.granules;
        let tag = |at| ram.word(at).map(|word| word ^ geometry.scramble(ram));
        // The open hole is on no list, and has no tags. So a free chunk is checked only if a head or a link leads to it.
        let mut listed: HashSet<_> = geometry
            .heads
            .clone()
            .step_by(4)
            .filter_map(|head| tag(geometry.offset(head)))
            .collect();
        let mut suspects = Vec::new();
        while place < last {
            let is_free = !geometry.is_start(ram, place);
            let is_edge = |&edge: &u64| geometry.is_start(ram, edge) || geometry.is_end(ram, edge);
            let end = (place + 8..last).step_by(8).find(is_edge).unwrap_or(last);
            let range = geometry.offset(place)..geometry.offset(end);
            let before = self.chunks.len().checked_sub(1);
            if geometry.is_end(ram, end) == is_free || is_free && !geometry.is_start(ram, end) {
                self.damage.push(Damage {
                    what: "the marks of the blocks are overwritten, for the edge",
                    at: range.end,
                    chunk: None,
                });
            } else if is_free {
                // The links of a free chunk are its first two words, or the two before its last tag.
                let tags = [range.start, range.end - 4].into_iter().filter(|_| end - place > 8);
                let links = if end - place == 8 { range.start } else { range.end - 12 };
                let is_link = |at| {
                    tag(at).is_some_and(|it| {
                        it == 0 || it % 4 == 0 && (geometry.heads.start..last).contains(&it)
                    })
                };
                let wrong = tags
                    .filter(|&at| tag(at) != Some(end - place + 1))
                    .chain([links, links + 4].into_iter().filter(|&at| !is_link(at)));
                listed.extend(tag(links));
                let node = links + geometry.origin - geometry.control;
                suspects.extend(iter::repeat(node).zip(wrong.min().map(|at| {
                    match at == range.start {
                        true => Damage {
                            what: "a free chunk is overwritten, perhaps from the block before it",
                            at,
                            chunk: before,
                        },
                        false => Damage { what: "a free chunk is overwritten", at, chunk: None },
                    }
                })));
            }
            self.chunks.push(Chunk { range, is_free, checked: None });
            place = end;
        }
        self.damage
            .extend(suspects.into_iter().filter(|(node, _)| listed.contains(node)).map(|it| it.1));
    }

    /// A bank has headers if most of its blocks seem to: one in thousands would by chance.
    fn read_headers(&mut self, ram: Ram, sites: &[Origin]) {
        let headers: Vec<_> = self
            .chunks
            .iter()
            .map(|it| header(ram, &it.range, sites).filter(|_| !it.is_free))
            .collect();
        let whole = headers
            .iter()
            .flatten()
            .filter(|it| ram.first_other(it.block.start - 3..it.block.start, RED).is_none());
        if 2 * whole.count() < self.chunks.iter().filter(|it| !it.is_free).count() {
            return;
        }
        for (index, (chunk, checked)) in
            self.chunks.iter_mut().zip(headers).enumerate().filter(|(_, it)| !it.0.is_free)
        {
            let damage = checked
                .as_ref()
                .map_or(Some(("a header is overwritten", chunk.range.start)), |it| it.damage(ram));
            self.damage.extend(damage.map(|(what, at)| Damage { what, at, chunk: Some(index) }));
            chunk.checked = checked;
        }
    }
}

/// Every bank in `dump`, by address.
pub fn parse(dump: &[u8]) -> Result<Vec<Bank>> {
    ensure!(!dump.starts_with(b"\x7fELF"), "this is an ELF file, and not a dump of RAM");
    let (ram, len) = (Ram(dump), dump.len() as u64);
    // A dump may begin at any address, so a control block may lie at any offset.
    let found: Vec<_> =
        (0..len).filter_map(|offset| Geometry::at(ram, offset)).take(1025).collect();
    ensure!(found.len() <= 1024, "it has more than the limit of 1,024 banks");
    let (banks, others): (Vec<_>, Vec<_>) = found.into_iter().partition(|it| it.has_tables(ram));
    let ends = |geometry: &Geometry| geometry.offset(geometry.granules.end);
    if let Some(cut) =
        if banks.is_empty() { others.first() } else { banks.iter().max_by_key(|it| ends(it)) }
    {
        ensure!(
            ends(cut) <= len,
            "the dump is cut: it has {len} bytes, and the bank at offset {:#x} needs {}",
            cut.control,
            ends(cut)
        );
        ensure!(
            !banks.is_empty(),
            "the tables of the bank at offset {:#x} are overwritten",
            cut.control
        );
    } else if len > 0 && dump.iter().all(|&byte| byte != 0 && byte != 0xff && byte.is_ascii())
        || dump.starts_with(&[0xff, 0xfe])
    {
        bail!(
            "this is text, and not the bytes of RAM: use gdb's `dump binary memory`, or probe-rs's `--format binary`"
        );
    } else {
        bail!(
            "its {len} bytes hold no heap: the heap was not started, lies in other RAM, or has lost its first 28 bytes"
        );
    }
    let bytes: u64 = banks.iter().map(|it| it.granules.end - it.granules.start).sum();
    ensure!(bytes <= 4 * len, "its banks overlap too often to be real");
    let sites = sites(ram);
    Ok(banks.iter().map(|geometry| Bank::read(ram, geometry, &sites)).collect())
}
