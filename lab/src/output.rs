//! How results and progress look.
#![forbid(unsafe_code)]

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use comfy_table::{CellAlignment, Table, presets};
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::Value;

/// Prints rows under a header, the first column to the left and the figures to the right.
pub fn print_table(header: &[&str], rows: Vec<Vec<String>>) -> io::Result<()> {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).add_rows(rows);
    if !header.is_empty() {
        table.set_header(header);
    }
    table.column_iter_mut().skip(1).for_each(|c| c.set_cell_alignment(CellAlignment::Right));
    writeln!(io::stdout(), "{}", table.trim_fmt())
}

/// Prints named figures as a JSON object, or as a table without those that are null.
pub fn print_fields(fields: &[(&str, Value)], json: bool) -> io::Result<()> {
    if json {
        let object = fields.iter().map(|(name, value)| (name.to_string(), value.clone()));
        return writeln!(io::stdout(), "{:#}", Value::Object(object.collect()));
    }
    let row = |(name, value): &(&str, Value)| {
        let size = value.as_u64().filter(|&bytes| name.ends_with("bytes") && bytes >= 1024);
        vec![name.replace('_', " "), value.to_string(), size.map(rounded).unwrap_or_default()]
    };
    print_table(&[], fields.iter().filter(|(_, value)| !value.is_null()).map(row).collect())
}

/// A size for reading, such as `16 KiB` or `21.7 MiB`.
pub fn rounded(bytes: u64) -> String {
    let power = (bytes.max(1).ilog2() / 10).min(4);
    let tenths = (bytes as f64 / (1_u64 << (10 * power)) as f64 * 10.0).round();
    format!("{} {}", tenths / 10.0, ["B", "KiB", "MiB", "GiB", "TiB"][power as usize])
}

/// Progress on standard error: a bar on a terminal, and in a log a line every few seconds.
/// Work that ends soon shows nothing.
pub struct Progress {
    what: String,
    total: u64,
    bar: Option<ProgressBar>,
    due: Instant,
}

impl Progress {
    pub fn new(what: impl Into<String>, total: u64) -> Self {
        let due = Instant::now() + Duration::from_secs(1);
        Self { what: what.into(), total, bar: None, due }
    }

    /// For inner loops: looks at the clock only now and then.
    #[inline]
    pub fn tick(&mut self, done: u64) {
        if done.is_multiple_of(4096) {
            self.show(done);
        }
    }

    pub fn show(&mut self, done: u64) {
        if done >= self.total || Instant::now() < self.due {
            return;
        }
        if io::stderr().is_terminal() {
            let bar = self.bar.get_or_insert_with(|| {
                let style = ProgressStyle::with_template("{msg} {wide_bar} {percent}%");
                let style = style.expect("the template is valid");
                ProgressBar::new(self.total).with_style(style).with_message(self.what.clone())
            });
            bar.set_position(done);
        } else {
            eprintln!("{}: {}%", self.what, done.saturating_mul(100) / self.total.max(1));
            self.due = Instant::now() + Duration::from_secs(3);
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if let Some(bar) = &self.bar {
            bar.finish_and_clear();
        }
    }
}
