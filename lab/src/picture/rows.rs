//! Memory at one moment, in rows of equal length.
//!
//! Long stretches with nothing but metadata in use fold into a line of text. The scale then follows what is in
//! use, not the size of the machine, so a few blocks in a terabyte still show one by one.

use std::ops::Range;

use super::canvas::{Canvas, FREE, LEFT, RIGHT, Style, WIDTH};
use super::{Panel, Stretch, Subject, Use};
use crate::output::rounded;

const MAX_COLUMNS: u64 = 64;
const MAX_ROWS: u64 = 16;
const ROW_HEIGHT: f64 = 18.0;
const BLOCK: u64 = 2 << 20;
/// Past this many, chunks are too thin to see and are summed into cells.
const MAX_CHUNKS: usize = 2500;

/// The rows to draw when each is `length` bytes, as ascending ranges of row numbers.
fn rows_where(stretches: &[Stretch], length: u64, shown: fn(&Stretch) -> bool) -> Vec<Range<u64>> {
    let mut rows: Vec<Range<u64>> = Vec::new();
    for stretch in stretches.iter().filter(|stretch| shown(stretch)) {
        let (first, end) = (stretch.start / length, stretch.end().div_ceil(length));
        match rows.last_mut() {
            Some(last) if first <= last.end => last.end = end,
            _ => rows.push(first..end),
        }
    }
    rows
}

/// The shortest length of a row at which few enough are needed, and those rows.
fn layout(stretches: &[Stretch], mut length: u64) -> (u64, Vec<Range<u64>>) {
    let filters: [fn(&Stretch) -> bool; 2] =
        [|_| true, |stretch| stretch.used > 0 && stretch.usage != Use::Metadata];
    loop {
        for shown in filters {
            let rows = rows_where(stretches, length, shown);
            if rows.iter().map(|rows| rows.end - rows.start).sum::<u64>() <= MAX_ROWS {
                return (length, rows);
            }
        }
        length *= 2;
    }
}

/// The parts of the stretches that lie in `range`, with their use spread evenly.
fn within(stretches: &[Stretch], range: Range<u64>) -> impl Iterator<Item = Stretch> {
    let first = stretches.partition_point(|stretch| stretch.end() <= range.start);
    stretches[first..].iter().take_while(move |stretch| stretch.start < range.end).map(
        move |whole| {
            let start = whole.start.max(range.start);
            let size = whole.end().min(range.end) - start;
            let used = u128::from(whole.used) * u128::from(size) / u128::from(whole.size);
            Stretch { start, size, used: used as u64, ..*whole }
        },
    )
}

/// A cell fills from the bottom, by as much as is in use.
fn draw_cell(
    canvas: &mut Canvas,
    parts: impl Iterator<Item = Stretch>,
    x: f64,
    y: f64,
    width: f64,
) {
    let (mut size, mut used) = (0, [0; Use::ALL.len()]);
    for part in parts {
        size += part.size;
        used[part.usage as usize] += part.used;
    }
    let (height, mut top) = (ROW_HEIGHT - 2.0, y + ROW_HEIGHT - 2.0);
    if used.iter().sum::<u64>() < size {
        canvas.rectangle(FREE, (x, y), (width, height));
    }
    for (usage, used) in Use::ALL.into_iter().zip(used).filter(|&(_, used)| used > 0) {
        // One frame spoils a huge page, so it must be seen.
        let share = (height * used as f64 / size as f64).max(1.5);
        top = (top - share).max(y);
        canvas.rectangle(usage.colour(), (x, top), (width, share));
    }
}

fn draw_chunks(canvas: &mut Canvas, stretches: &[Stretch], row: Range<u64>, y: f64) {
    let scale = WIDTH / (row.end - row.start) as f64;
    for part in within(stretches, row.clone()) {
        let (x, width) = (LEFT + (part.start - row.start) as f64 * scale, part.size as f64 * scale);
        let colour = if part.used > 0 { part.usage.colour() } else { FREE };
        let width = if width > 3.0 { width - 1.0 } else { width.max(0.5) };
        canvas.rectangle(colour, (x, y), (width, ROW_HEIGHT - 2.0));
    }
}

/// One line for memory that has no rows. A hole gets one only between two rows.
fn draw_fold(canvas: &mut Canvas, stretches: &[Stretch], range: Range<u64>, between: bool) {
    let (size, metadata) = within(stretches, range.clone())
        .fold((0, 0), |(size, used), part| (size + part.size, used + part.used));
    if size > 0 || between {
        let y = canvas.advance(ROW_HEIGHT);
        let mut text = format!("no RAM for {}", rounded(range.end - range.start));
        if size > 0 {
            canvas.rectangle(FREE, (LEFT, y), (WIDTH - 1.0, ROW_HEIGHT - 2.0));
            let parts = [(size - metadata, "free"), (metadata, "of metadata")];
            let parts = parts.iter().filter(|(bytes, _)| *bytes > 0);
            text = parts.map(|(bytes, what)| rounded(*bytes) + " " + what + ", ").collect();
            text += "not to scale";
        }
        canvas.text(&text, (LEFT + WIDTH / 2.0, y + 12.0), Style::Note);
    }
}

pub fn draw(canvas: &mut Canvas, Panel { title, stretches }: &Panel, subject: Subject) {
    let baseline = canvas.line_of_text(title, Style::Heading);
    let (Some(first), Some(last)) = (stretches.first(), stretches.last()) else { return };
    let finest = if subject == Subject::Frames { BLOCK } else { 8 };
    let cells = last.end().div_ceil(finest) - first.start / finest;
    let columns = cells.next_power_of_two().clamp(8, MAX_COLUMNS);
    let (length, rows) = layout(stretches, finest * columns);
    let (cell, cell_width) = (length / columns, WIDTH / columns as f64);
    let by_chunk = subject == Subject::Heap && stretches.len() <= MAX_CHUNKS;
    let scale = match by_chunk {
        true => format!("a row is {}", rounded(length)),
        false => format!("a cell is {}, filled as far as it is in use", rounded(cell)),
    };
    canvas.text(&scale, (RIGHT, baseline), Style::Scale);

    let mut drawn_to = 0;
    for rows in rows {
        draw_fold(canvas, stretches, drawn_to..rows.start * length, drawn_to > 0);
        drawn_to = rows.end * length;
        for start in rows.map(|row| row * length) {
            let y = canvas.advance(ROW_HEIGHT);
            canvas.text(&format!("{start:#x}"), (LEFT - 6.0, y + 12.0), Style::Scale);
            if by_chunk {
                draw_chunks(canvas, stretches, start..start + length, y);
                continue;
            }
            for column in 0..columns {
                let parts = within(stretches, start + column * cell..start + (column + 1) * cell);
                draw_cell(canvas, parts, LEFT + column as f64 * cell_width, y, cell_width - 1.0);
            }
        }
    }
    draw_fold(canvas, stretches, drawn_to..last.end().max(drawn_to), false);
}
