//! Captures: a log with a `Recorder`'s lines in it, turned into a trace.
//!
//! Other lines are skipped. A record that is damaged, repeated or missing is an error, because a
//! replay without it would size the heap for another program.

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustc_hash::FxHashMap;

use super::events::{Action, Builder, Event, Kind, MAX_EVENTS, Trace};
use super::text::{self, quoted};

#[derive(Clone, Copy)]
enum Call {
    Alloc { address: u64, bytes: u64, align: u64 },
    Free { address: u64 },
    Resize { old: u64, new: u64, bytes: u64, began: u64 },
}

struct Record {
    sequence: u64,
    cpu: u32,
    line: u32,
    call: Call,
}

/// What follows each `@fw` on a line, from the version number on. There are two if a line end was lost.
fn marked(line: &str) -> impl Iterator<Item = &str> {
    let rests = line.split('@').skip(1).filter_map(|it| it.split_at_checked(2));
    let rests = rests.filter_map(|(mark, rest)| mark.eq_ignore_ascii_case("fw").then_some(rest));
    rests.filter(|rest| rest.starts_with(|c: char| c.is_ascii_digit()))
}

/// Which lines of a text to take records from. A `#` at the start of a line is a comment's, or the
/// prompt of a root shell on the same console.
#[derive(Clone, Copy, PartialEq)]
pub enum Lines {
    Plain,
    AfterHash,
    All,
}

/// Each record with its line. After a `#`, a mark without a sequence number is only prose.
fn records(text: &str, lines: Lines) -> impl Iterator<Item = (u32, &str)> {
    let has_number =
        |rest: &str| rest.split_whitespace().nth(1).is_some_and(|it| it.parse::<u64>().is_ok());
    text::lines(if text.contains('@') { text } else { "" }).flat_map(move |(number, line)| {
        let after_hash = line.trim_start().starts_with('#');
        let wanted = move |rest: &&str| match after_hash {
            true => lines != Lines::Plain && has_number(rest),
            false => lines != Lines::AfterHash,
        };
        marked(line).filter(wanted).map(move |rest| (number, rest))
    })
}

pub fn has_records(text: &str, lines: Lines) -> bool {
    records(text, lines).next().is_some()
}

/// 32-bit FNV-1a over the values, each as eight little-endian bytes.
fn checksum(values: impl Iterator<Item = u64>) -> u32 {
    let bytes = values.flat_map(u64::to_le_bytes);
    bytes.fold(0x811c_9dc5, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193))
}

/// The record, and the checksum that it should have.
fn parse_fields(fields: &str, line: u32) -> Option<(Record, u32)> {
    let decimal = |word: &str| word.parse::<u64>().ok();
    let hex = |word: &str| u64::from_str_radix(word, 16).ok();
    let words: Vec<_> = fields.split_whitespace().take(9).collect();
    let [sequence, cpu, letter, rest @ ..] = &words[..] else { return None };
    let (letter, call, values): (u8, _, &[u64]) = match (*letter, rest) {
        ("a" | "A", [address, bytes, align]) => {
            let (address, bytes, align) = (hex(address)?, decimal(bytes)?, decimal(align)?);
            (b'a', Call::Alloc { address, bytes, align }, &[address, bytes, align])
        }
        ("f" | "F", [address]) => (b'f', Call::Free { address: hex(address)? }, &[hex(address)?]),
        ("r" | "R", [old, new, bytes, began]) => {
            let (old, new, bytes, began) = (hex(old)?, hex(new)?, decimal(bytes)?, decimal(began)?);
            (b'r', Call::Resize { old, new, bytes, began }, &[old, new, bytes, began])
        }
        _ => return None,
    };
    let (sequence, cpu) = (decimal(sequence)?, decimal(cpu)?);
    let sum = checksum([sequence, cpu, letter.into()].into_iter().chain(values.iter().copied()));
    Some((Record { sequence, cpu: cpu.try_into().ok()?, line, call }, sum))
}

/// `None` if the record is damaged. What follows the checksum, such as a colour code, is ignored.
fn parse_record(text: &str, line: u32) -> Option<Record> {
    let (fields, check) = text.split_once('*')?;
    let (record, sum) = parse_fields(fields, line)?;
    (u32::from_str_radix(check.get(..8)?, 16) == Ok(sum)).then_some(record)
}

/// A record's line with the checksum that fits its fields.
pub fn resealed(line: &str) -> Option<String> {
    let (fields, _) = line.split_once("@fw1 ")?.1.split_once('*')?;
    Some(format!("@fw1 {fields}*{:08x}", parse_fields(fields, 0)?.1))
}

/// All records, numbered from 0 without a gap. A handler may have printed its own out of turn.
fn records_in_order(text: &str, lines: Lines) -> Result<Vec<Record>> {
    let (unread, mut records) = (records(text, lines), Vec::new());
    for (line, rest) in unread {
        let (version, fields) = rest.split_once(char::is_whitespace).unwrap_or((rest, ""));
        ensure!(
            version == "1" || version.parse::<u8>().is_err(),
            "line {line}: the record has version {version}, and this lab reads version 1"
        );
        let record = parse_record(fields, line).filter(|_| version == "1");
        records.push(record.with_context(|| {
            format!("line {line}: damaged record {}", quoted(&format!("@fw{}", rest.trim_end())))
        })?);
        ensure!(records.len() <= MAX_EVENTS, "more than the limit of {MAX_EVENTS} events");
    }
    records.sort_by_key(|record| record.sequence);
    for (expected, &Record { sequence, line, .. }) in (0..).zip(&records) {
        ensure!(
            sequence >= expected,
            "line {line}: record {sequence} comes twice; keep only one run of the program"
        );
        ensure!(
            sequence == expected,
            match (expected, sequence - 1) {
                (0, _) =>
                    format!("line {line}: a gap: the capture starts at record {sequence}, not 0"),
                (first, last) if first == last =>
                    format!("line {line}: a gap: record {first} is missing"),
                (first, last) =>
                    format!("line {line}: a gap: records {first} to {last} are missing"),
            }
        );
    }
    Ok(records)
}

#[derive(Clone, Copy)]
struct Block {
    id: u64,
    /// The record that put it at its address.
    placed: u64,
    line: u32,
}

/// The live blocks by address, oldest first. An address has two only while a resize that has left
/// it is still to be recorded.
#[derive(Default)]
struct Live(FxHashMap<u64, Vec<Block>>);

impl Live {
    fn put(&mut self, address: u64, block: Block) {
        self.0.entry(address).or_default().push(block);
    }

    /// Takes the block that was at `address` just before record `when`.
    fn take(&mut self, address: u64, when: u64) -> Result<Block> {
        let unknown = || anyhow!("{address:#x} was never allocated, or is already freed");
        let blocks = self.0.get_mut(&address).ok_or_else(unknown)?;
        let block =
            blocks.remove(blocks.iter().rposition(|b| b.placed < when).ok_or_else(unknown)?);
        if blocks.is_empty() {
            self.0.remove(&address);
        }
        Ok(block)
    }
}

/// What the record did to the heap; nothing if the call failed.
fn translate(record: &Record, live: &mut Live, builder: &mut Builder) -> Result<Option<Action>> {
    let &Record { sequence, line, .. } = record;
    Ok(Some(match record.call {
        Call::Alloc { address: 0, .. } | Call::Resize { new: 0, .. } => return Ok(None),
        Call::Alloc { address, bytes, align } => {
            live.put(address, Block { id: sequence, placed: sequence, line });
            Action::Object { slot: builder.open(sequence, Kind::Object)?, bytes, align }
        }
        Call::Free { address } => {
            Action::Free { slot: builder.close(live.take(address, sequence)?.id)? }
        }
        Call::Resize { old, new, bytes, began } => {
            let id = live.take(old, began)?.id;
            live.put(new, Block { id, placed: sequence, line });
            Action::Resize { slot: builder.object(id)?, bytes }
        }
    }))
}

/// Records after a `#` are read if they make a whole capture with the rest. Otherwise they are
/// comments, such as an earlier run. A warning says which.
pub fn parse(text: &str) -> Result<Trace> {
    let mut after_hash = records(text, Lines::AfterHash);
    let Some((line, _)) = after_hash.next() else { return parse_lines(text, Lines::Plain) };
    let which = format!("records after a `#` ({}, from line {line})", 1 + after_hash.count());
    let (mut trace, warning) = match parse_lines(text, Lines::All) {
        Ok(trace) => (trace, format!("{which} are read, as if it were a prompt")),
        Err(why) if has_records(text, Lines::Plain) => {
            (parse_lines(text, Lines::Plain)?, format!("{which} are left out: {why:#}"))
        }
        Err(why) => return Err(why),
    };
    trace.warnings.push(warning);
    Ok(trace)
}

fn parse_lines(text: &str, lines: Lines) -> Result<Trace> {
    let (mut builder, mut live) = (Builder::default(), Live::default());
    for record in records_in_order(text, lines)? {
        let Record { cpu, line, .. } = record;
        match translate(&record, &mut live, &mut builder).with_context(|| format!("line {line}"))? {
            Some(action) => builder.push(Event { action, cpu, line })?,
            None => builder.trace.failed_when_recorded += 1,
        }
    }
    let twice = live.0.iter().filter_map(|(address, blocks)| Some((blocks.get(1)?.line, address)));
    if let Some((line, address)) = twice.min() {
        bail!("line {line}: {address:#x} is allocated again, and its free was not recorded");
    }
    Ok(builder.trace)
}
