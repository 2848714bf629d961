//! From a file to numbered lines, without what editors and loggers add to them.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use framewright::Bytes;
use liblzma::read::XzDecoder;

/// In bytes: a date, a time and the longest host name.
const LONGEST_STAMP: usize = 320;

/// The text of a plain or `.xz` file, which may be at most `limit` long once unpacked.
pub fn read(path: &Path, limit: Bytes) -> Result<String> {
    let too_long = || format!("longer than the limit of {limit}");
    let file = File::open(path)?;
    ensure!(file.metadata()?.len() <= limit.get(), too_long());
    let packed = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("xz"));
    let source: Box<dyn Read> =
        if packed { Box::new(XzDecoder::new_multi_decoder(file)) } else { Box::new(file) };
    let decoder = DecodeReaderBytesBuilder::new().strip_bom(true).build(source);
    let mut bytes = Vec::new();
    decoder.take(limit.get() + 1).read_to_end(&mut bytes).context("cannot read it")?;
    ensure!(bytes.len() as u64 <= limit.get(), too_long());
    // Serial logs hold noise and colours, and comments may be in any encoding.
    Ok(console::strip_ansi_codes(&String::from_utf8_lossy(&bytes)).into_owned())
}

/// Each line with its number, as an editor counts them. Among line feeds a lone carriage return
/// ends a line too, but does not count.
pub fn lines(text: &str) -> impl Iterator<Item = (u32, &str)> {
    let numbered = (1..).zip(text.split(if text.contains('\n') { '\n' } else { '\r' }));
    numbered.flat_map(|(number, line)| line.split_terminator('\r').map(move |part| (number, part)))
}

/// A line before and after the `#` that starts its comment. People hide a system log's host name
/// with that sign, so there it starts none.
pub fn split_comment(line: &str) -> (&str, &str) {
    let Some(first) = line.find('#') else { return (line, "") };
    let (stamp, after_hash) = line.split_at(first);
    let mut words = after_hash.split_whitespace();
    let in_host = words.nth(1).is_some_and(|word| word.eq_ignore_ascii_case("kernel:"))
        && stamp.split_whitespace().any(is_clock);
    let host = if in_host { after_hash.find(char::is_whitespace).unwrap_or(0) } else { 0 };
    let rest = &after_hash[host..];
    line.split_at(first + host + rest.find('#').unwrap_or(rest.len()))
}

/// What a line says: no timestamp before it, no `#` comment after it.
pub fn content(line: &str) -> &str {
    // Files that were joined have a byte-order mark in the middle.
    let mut rest = split_comment(line).0.trim_start_matches('\u{feff}').trim();
    while let Some(after) = after_timestamp(rest) {
        rest = after.trim_start();
    }
    rest
}

fn is_clock(word: &str) -> bool {
    word.starts_with(|c: char| c.is_ascii_digit())
        && word.contains([':', '.', '-', '/'])
        && word.chars().all(|c| c.is_ascii_digit() || ":.,-+/TZtz>".contains(c))
}

/// Knows `[  1.5]`, `12:00:01.5 ->`, `2024-01-02T12:00:01Z` and `Jan  2 12:00:01 host kernel:`.
fn after_timestamp(line: &str) -> Option<&str> {
    if let Some(inside) = line.strip_prefix('[') {
        let (stamp, rest) = inside.split_once(']')?;
        return stamp.contains(|c: char| c.is_ascii_digit()).then_some(rest);
    }
    let (first, rest) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
    // Looking no further keeps a line of nothing but timestamps from taking quadratic time.
    let head = (0..=LONGEST_STAMP.min(line.len())).rev().find_map(|end| line.get(..end))?;
    if first.len() > 2
        && let Some(length) = head.find(" kernel:")
    {
        let (stamp, rest) = line.split_at(length);
        return stamp.split_whitespace().any(is_clock).then(|| &rest[" kernel:".len()..]);
    }
    is_clock(first).then(|| rest.trim_start().trim_start_matches("->"))
}

/// A whole number, in decimal or after `0x`.
pub fn number(word: &str, what: &str) -> Result<u64> {
    let parsed = match word.strip_prefix("0x").or_else(|| word.strip_prefix("0X")) {
        Some(digits) => u64::from_str_radix(digits, 16),
        None => word.parse(),
    };
    parsed
        .ok()
        .with_context(|| format!("{what} must be a whole number below 2^64, not {}", quoted(word)))
}

/// The user's text, fit for a message: short, and with no control characters.
pub fn quoted(text: &str) -> String {
    let shown: String = text.chars().take(60).collect();
    format!("{shown:?}{}", if shown.len() < text.len() { "..." } else { "" })
}
