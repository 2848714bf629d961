//! Speed beside the best peer: a line for each workload, with a mark for each of its sizes, on one thread and on two.

use std::path::Path;

use anyhow::{Result, ensure};

use super::canvas::{Canvas, FAINT, FREE, LEFT, Style, WIDTH};

const LINE: f64 = 20.0;
/// The scale is logarithmic, between these powers of two.
const POWERS: (i32, i32) = (-2, 4);
const AHEAD: &str = "#0072b2";
const BEHIND: &str = "#d55e00";
const GAP: f64 = 40.0;
const PANEL: f64 = (WIDTH - GAP) / 2.0;

/// A workload, with its ratios on one thread and on two.
type Line<'a> = (&'a str, [Vec<f64>; 2]);

fn lines<'a>(ratios: impl Iterator<Item = (&'a str, f64)>) -> Vec<Line<'a>> {
    let mut lines: Vec<Line<'_>> = Vec::new();
    for (row, ratio) in ratios {
        let (name, panel) = row.strip_suffix("-2t").map_or((row, 0), |name| (name, 1));
        let name = name.trim_end_matches("-small").trim_end_matches("-large");
        let index = lines.iter().position(|line| line.0 == name).unwrap_or_else(|| {
            lines.push((name, Default::default()));
            lines.len() - 1
        });
        lines[index].1[panel].push(ratio);
    }
    lines
}

fn x(panel: u8, ratio: f64) -> f64 {
    let (low, high) = (f64::from(POWERS.0), f64::from(POWERS.1));
    LEFT + f64::from(panel) * (PANEL + GAP)
        + PANEL * (ratio.log2().clamp(low, high) - low) / (high - low)
}

/// Draws `ratios`, which are the best peer's time over ours, by the names of their rows.
pub fn save<'a>(ratios: impl Iterator<Item = (&'a str, f64)>, path: &Path) -> Result<()> {
    let (lines, mut canvas) = (lines(ratios), Canvas::new());
    ensure!(
        !lines.is_empty(),
        "--svg needs a workload that was timed for framewright and for a peer"
    );
    canvas.line_of_text(
        "The best peer's time over framewright's; a mark for each size",
        Style::Title,
    );
    let heading = canvas.advance(28.0) + 20.0;
    let top = canvas.advance(LINE * lines.len() as f64);
    let bottom = canvas.advance(16.0);
    for (panel, title) in [(0, "one thread"), (1, "two threads")] {
        canvas.text(title, (x(panel, 1.0), heading), Style::Heading);
        for ratio in (POWERS.0..=POWERS.1).map(|power| 2_f64.powi(power)) {
            let (x, colour) = (x(panel, ratio), if ratio == 1.0 { FAINT } else { FREE });
            canvas.rectangle(colour, (x - 0.5, top), (1.0, bottom - top));
            canvas.text(&ratio.to_string(), (x, bottom + 14.0), Style::Note);
        }
    }
    for (index, (name, panels)) in (0..).zip(&lines) {
        let y = top + LINE * (f64::from(index) + 0.5);
        canvas.text(name, (LEFT - 6.0, y + 4.0), Style::Scale);
        for (panel, ratios) in (0..).zip(panels) {
            for &ratio in ratios {
                let (x, even) = (x(panel, ratio), x(panel, 1.0));
                let colour = if ratio < 1.0 { BEHIND } else { AHEAD };
                canvas.rectangle(colour, (x.min(even), y - 1.0), ((x - even).abs(), 2.0));
                canvas.rectangle(colour, (x - 1.5, y - 6.0), (3.0, 12.0));
            }
        }
    }
    canvas.save(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_sizes_of_a_workload_share_a_line_and_its_threads_do_not_share_a_panel() {
        let rows = [("a", 1.0), ("b-2t", 2.0), ("a-small", 3.0), ("a-large-2t", 4.0)];
        let expected = [("a", [vec![1.0, 3.0], vec![4.0]]), ("b", [vec![], vec![2.0]])];
        assert_eq!(lines(rows.into_iter()), expected);
    }
}
