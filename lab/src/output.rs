//! How results and progress look.
#![forbid(unsafe_code)]

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use comfy_table::{CellAlignment, Table, presets};
use indicatif::{ProgressBar, ProgressStyle};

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
        if Instant::now() < self.due {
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
