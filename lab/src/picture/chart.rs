//! Free memory over time.

use super::canvas::{Canvas, FAINT, FREE, LEFT, RIGHT, Style, WIDTH};
use super::{Sample, Subject};

const HEIGHT: f64 = 110.0;
const USABLE: &str = "#111111";
const BEST: &str = "#56b4e9";

/// The bottom of the scale, and a round step such that four of them reach `high`.
fn scale(low: u64, high: u64) -> (u64, u64) {
    let steps = (0..19).flat_map(|power| [1, 2, 5].map(|digit| digit * 10_u64.pow(power)));
    let mut scales = steps.map(|step| (low / step * step, step));
    scales.find(|(bottom, step)| bottom + 4 * step >= high).unwrap_or((0, high))
}

pub fn draw(canvas: &mut Canvas, history: &[(usize, Sample)], subject: Subject) {
    let (title, usable, best) = match subject {
        Subject::Frames => ("Free 2 MiB pages", "wholly free", "if nothing were fragmented"),
        Subject::Heap => ("Free bytes", "largest free chunk", "all free chunks"),
    };
    let baseline = canvas.line_of_text(title, Style::Heading);
    for (x, name, colour) in [(LEFT + 400.0, usable, USABLE), (LEFT + 560.0, best, BEST)] {
        canvas.stroke(colour, 2.0, [(x, baseline - 4.0), (x + 18.0, baseline - 4.0)]);
        canvas.text(name, (x + 24.0, baseline), Style::Label);
    }

    let floor = canvas.advance(HEIGHT + 24.0) + HEIGHT + 6.0;
    let values = || history.iter().flat_map(|(_, sample)| [sample.usable, sample.best]);
    let (bottom, step) = scale(values().min().unwrap_or(0), values().max().unwrap_or(0));
    let y = |value: u64| floor - HEIGHT * (value - bottom) as f64 / (4 * step) as f64;
    for value in (0..=4).map(|i| bottom + i * step) {
        canvas.stroke(
            if value == 0 { FAINT } else { FREE },
            1.0,
            [(LEFT, y(value)), (RIGHT, y(value))],
        );
        canvas.text(&value.to_string(), (LEFT - 6.0, y(value) + 4.0), Style::Scale);
    }
    let events = history.last().map_or(0, |last| last.0);
    canvas.text("0", (LEFT, floor + 15.0), Style::Note);
    canvas.text(&format!("{events} events"), (RIGHT, floor + 15.0), Style::Scale);

    let x = |done: usize| LEFT + WIDTH * done as f64 / events.max(1) as f64;
    canvas.stroke(BEST, 2.5, history.iter().map(|&(done, sample)| (x(done), y(sample.best))));
    canvas.stroke(USABLE, 1.2, history.iter().map(|&(done, sample)| (x(done), y(sample.usable))));
}
