//! A page that is filled from the top down.

use std::fmt::Write;

use anyhow::{Context, Result};
use svg::Document;
use svg::node::element::{Element, Path, Rectangle, Text};

const PAGE_WIDTH: f64 = 900.0;
/// The drawings lie between these; addresses and scales stand to their left.
pub const LEFT: f64 = 112.0;
pub const RIGHT: f64 = 880.0;
pub const WIDTH: f64 = RIGHT - LEFT;

pub const FREE: &str = "#dde1e6";
pub const FAINT: &str = "#6b7280";

type Point = (f64, f64);

#[derive(Clone, Copy)]
pub enum Style {
    Title,
    Heading,
    Label,
    /// Small, and ending at its point.
    Scale,
    /// Small, and centred on its point.
    Note,
}

pub struct Canvas {
    height: f64,
    /// One path for all rectangles of a colour keeps the file small.
    fills: Vec<(&'static str, String)>,
    foreground: Vec<Element>,
}

fn tenths(value: f64) -> f64 {
    (value * 10.0).round() / 10.0
}

impl Canvas {
    pub fn new() -> Self {
        Self { height: 4.0, fills: vec![(FREE, String::new())], foreground: Vec::new() }
    }

    /// Claims the next `height` of the page, and gives its top.
    pub fn advance(&mut self, height: f64) -> f64 {
        self.height += height;
        self.height - height
    }

    /// Gives the baseline.
    pub fn line_of_text(&mut self, text: &str, style: Style) -> f64 {
        let baseline = self.advance(32.0) + 25.0;
        self.text(text, (LEFT, baseline), style);
        baseline
    }

    pub fn text(&mut self, text: &str, (x, y): Point, style: Style) {
        let text = Text::new(text).set("x", tenths(x)).set("y", tenths(y));
        let small = |text: Text| text.set("font-size", 11).set("fill", FAINT);
        let text = match style {
            Style::Title => text.set("font-size", 17).set("font-weight", "bold"),
            Style::Heading => text.set("font-weight", "bold"),
            Style::Label => text,
            Style::Scale => small(text).set("text-anchor", "end"),
            Style::Note => small(text).set("text-anchor", "middle"),
        };
        self.foreground.push(text.into());
    }

    pub fn rectangle(&mut self, colour: &'static str, (x, y): Point, (width, height): Point) {
        let index = self.fills.iter().position(|fill| fill.0 == colour).unwrap_or_else(|| {
            self.fills.push((colour, String::new()));
            self.fills.len() - 1
        });
        let [x, y, width, height] = [x, y, width, height].map(tenths);
        let _ = write!(self.fills[index].1, "M{x} {y}h{width}v{height}h-{width}z");
    }

    pub fn stroke(&mut self, colour: &str, width: f64, points: impl IntoIterator<Item = Point>) {
        let points: Vec<_> =
            points.into_iter().map(|(x, y)| format!("{} {}", tenths(x), tenths(y))).collect();
        let path = Path::new().set("d", format!("M{}", points.join(" "))).set("fill", "none");
        let path =
            path.set("stroke", colour).set("stroke-width", width).set("stroke-linejoin", "round");
        self.foreground.push(path.into());
    }

    pub fn save(self, path: &std::path::Path) -> Result<()> {
        let height = (self.height + 12.0).ceil();
        let paper =
            Rectangle::new().set("width", PAGE_WIDTH).set("height", height).set("fill", "#fff");
        let page = Document::new()
            .set("viewBox", (0, 0, PAGE_WIDTH, height))
            .set("width", PAGE_WIDTH)
            .set("height", height)
            .set("font-family", "Helvetica, Arial, sans-serif")
            .set("font-size", 13)
            .add(paper);
        let fills = self
            .fills
            .into_iter()
            .map(|(colour, d)| Path::new().set("fill", colour).set("d", d).into());
        svg::save(path, &fills.chain(self.foreground).fold(page, Document::add::<Element>))
            .with_context(|| format!("cannot write {}", path.display()))
    }
}
