//! The text of a trace, or else of a capture.

use std::path::Path;

use anyhow::{Context, Result, bail};
use framewright::{Bytes, GIB, Lifetime};

use super::capture::{self, Lines};
use super::events::{Action, Builder, Event, Kind, Trace};
use super::text::{self, number, quoted};
use crate::output::Progress;

const MAX_TEXT: Bytes = GIB;

impl Trace {
    pub fn read(path: &Path) -> Result<Self> {
        let trace = text::read(path, MAX_TEXT).and_then(|text| Self::parse(&text));
        trace.with_context(|| path.display().to_string())
    }

    /// One of the recordings that come with the lab.
    pub fn bundled(name: &str) -> Result<Self> {
        Self::read(&Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("traces/{name}.trace.xz")))
    }

    pub fn parse(text: &str) -> Result<Self> {
        let is_event = |line| {
            let content = text::content(line);
            content.starts_with(['p', 'P', 'o', 'O'])
                && parse_line(content, &mut Builder::default()).is_ok()
        };
        let first_event = || text::lines(text).find(|&(_, line)| is_event(line));
        // A trace may quote a record in a comment.
        let is_capture = capture::has_records(text, Lines::Plain)
            || capture::has_records(text, Lines::AfterHash) && first_event().is_none();
        if is_capture {
            let mut trace = capture::parse(text)?;
            trace.warnings.extend(first_event().map(|(line, _)| {
                format!("line {line}: this is read as a capture, so its trace lines are skipped")
            }));
            return Ok(trace);
        }
        let mut builder = Builder::default();
        let mut progress = Progress::new("reading", text::lines(text).count() as u64);
        for (line, raw) in text::lines(text) {
            progress.tick(line.into());
            let content = text::content(raw);
            if !content.is_empty() {
                let event = parse_line(content, &mut builder);
                event
                    .and_then(|(action, cpu)| builder.push(Event { action, cpu, line }))
                    .with_context(|| format!("line {line}"))?;
            }
        }
        Ok(builder.trace)
    }
}

fn parse_line(content: &str, builder: &mut Builder) -> Result<(Action, u32)> {
    let mut words = [""; 7];
    let count = words.iter_mut().zip(content.split_whitespace()).map(|(to, w)| *to = w).count();
    let (action, cpu) = match words[..count] {
        ["p" | "P", id, frames, align, lifetime, cpu] => {
            let id = number(id, "ID")?;
            let frames = number(frames, "FRAMES")?;
            let align_frames = number(align, "ALIGN_FRAMES")?;
            let lifetime = match lifetime {
                "u" | "U" => Lifetime::Unmovable,
                "r" | "R" => Lifetime::Reclaimable,
                "m" | "M" => Lifetime::Movable,
                other => bail!("the lifetime must be u, m or r, not {}", quoted(other)),
            };
            let slot = builder.open(id, Kind::Frames)?;
            (Action::Frames { slot, id, frames, align_frames, lifetime }, cpu)
        }
        ["o" | "O", id, bytes, align, cpu] => {
            let (bytes, align) = (number(bytes, "BYTES")?, number(align, "ALIGN_BYTES")?);
            let slot = builder.open(number(id, "ID")?, Kind::Object)?;
            (Action::Object { slot, bytes, align }, cpu)
        }
        ["r" | "R", id, bytes, cpu] => {
            let slot = builder.object(number(id, "ID")?)?;
            (Action::Resize { slot, bytes: number(bytes, "BYTES")? }, cpu)
        }
        ["f" | "F", id, cpu] => (Action::Free { slot: builder.close(number(id, "ID")?)? }, cpu),
        ["c" | "C"] => (Action::Compact, "0"),
        _ => {
            let form = match words[0] {
                "p" | "P" => "`p ID FRAMES ALIGN_FRAMES u|m|r CPU`",
                "o" | "O" => "`o ID BYTES ALIGN_BYTES CPU`",
                "r" | "R" => "`r ID BYTES CPU`",
                "f" | "F" => "`f ID CPU`",
                "c" | "C" => "`c` alone",
                _ => {
                    "a trace line that starts with p, o, r, f, c or #, or a capture's `@fw1` records"
                }
            };
            bail!("expected {form}, found {}", quoted(content));
        }
    };
    Ok((action, u32::try_from(number(cpu, "CPU")?).ok().context("CPU must be below 2^32")?))
}
