//! Pictures of memory as SVG: a map of it at one or two moments, and a chart of what was free.
#![forbid(unsafe_code)]

mod canvas;
mod chart;
pub mod ratios;
mod rows;

use std::path::Path;

use anyhow::{Result, ensure};

use self::canvas::{Canvas, FREE, LEFT, Style};
use crate::output::rounded;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Subject {
    Frames,
    Heap,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Use {
    Metadata,
    Unmovable,
    Reclaimable,
    Movable,
    /// A block of the firmware heap.
    Block,
    /// One that the `debug` feature holds back.
    Quarantine,
    Damage,
}

impl Use {
    const ALL: [Self; 7] = [
        Self::Metadata,
        Self::Unmovable,
        Self::Reclaimable,
        Self::Movable,
        Self::Block,
        Self::Quarantine,
        Self::Damage,
    ];

    /// From the Okabe-Ito palette, which colour-blind readers can tell apart.
    fn colour(self) -> &'static str {
        match self {
            Self::Metadata => "#555555",
            Self::Unmovable | Self::Damage => "#d55e00",
            Self::Reclaimable | Self::Quarantine => "#009e73",
            Self::Movable | Self::Block => "#0072b2",
        }
    }
}

/// Adjacent bytes, of which `used` serve one purpose and the rest are free.
#[derive(Clone, Copy, Debug)]
pub struct Stretch {
    pub start: u64,
    pub size: u64,
    pub used: u64,
    pub usage: Use,
}

impl Stretch {
    fn end(&self) -> u64 {
        self.start + self.size
    }

    /// Grows by `next` if that loses nothing: both are free, or both are full of the same.
    pub fn absorb(&mut self, next: Self) -> bool {
        let (size, used) = (self.size + next.size, self.used + next.used);
        let alike =
            self.end() == next.start && (used == 0 || used == size && self.usage == next.usage);
        if alike {
            (self.size, self.used) = (size, used);
        }
        alike
    }
}

/// Free memory at one moment: huge pages for frames, bytes for a heap.
#[derive(Clone, Copy)]
pub struct Sample {
    /// What a large request could have.
    pub usable: u64,
    /// What it could have with no fragmentation at all.
    pub best: u64,
}

pub struct Panel {
    pub title: String,
    /// In address order.
    pub stretches: Vec<Stretch>,
}

pub struct Picture {
    pub subject: Subject,
    pub size: u64,
    pub refused: u64,
    pub panels: Vec<Panel>,
    /// Samples, each after so many events. A dump has none.
    pub history: Vec<(usize, Sample)>,
}

/// Refuses to draw over an `input`, by whatever name or link it is given.
pub fn spare_input(svg: Option<&Path>, input: &Path) -> Result<()> {
    // Only files are compared, since opening a pipe could use it up.
    let Some(svg) = svg.filter(|svg| svg.is_file() && input.is_file()) else { return Ok(()) };
    let is_input = same_file::is_same_file(svg, input).is_ok_and(|same| same);
    ensure!(!is_input, "--svg would overwrite the input {}; name another file", input.display());
    Ok(())
}

impl Picture {
    pub fn save(&self, trace: &Path, path: &Path) -> Result<()> {
        let name = trace.file_name().unwrap_or_default().to_string_lossy();
        let name: String = name.chars().filter(|c| !c.is_control()).take(60).collect();
        let (memory, legend): (_, &[_]) = match self.subject {
            Subject::Frames => (
                "RAM",
                &[
                    ("unmovable", Use::Unmovable),
                    ("reclaimable", Use::Reclaimable),
                    ("movable", Use::Movable),
                    ("metadata", Use::Metadata),
                ],
            ),
            Subject::Heap if self.history.is_empty() => (
                "heap",
                &[
                    ("in use", Use::Block),
                    ("in quarantine", Use::Quarantine),
                    ("damaged", Use::Damage),
                    ("control block", Use::Metadata),
                ],
            ),
            Subject::Heap => ("heap", &[("in use", Use::Block), ("control block", Use::Metadata)]),
        };
        let title =
            format!("{name} in {} of {memory}, {} refused", rounded(self.size), self.refused);

        let mut canvas = Canvas::new();
        canvas.line_of_text(&title, Style::Title);
        let top = canvas.advance(22.0) + 8.0;
        let swatches = legend.iter().map(|&(name, usage)| (name, usage.colour()));
        for (x, (name, colour)) in (0..).zip(swatches.chain([("free", FREE)])) {
            let x = LEFT + 120.0 * f64::from(x);
            canvas.rectangle(colour, (x, top), (12.0, 12.0));
            canvas.text(name, (x + 18.0, top + 10.0), Style::Label);
        }
        for panel in &self.panels {
            rows::draw(&mut canvas, panel, self.subject);
        }
        if !self.history.is_empty() {
            chart::draw(&mut canvas, &self.history, self.subject);
        }
        canvas.save(path)
    }
}
