//! The `programs` group: the heap calls of real programs, replayed on thread-safe heaps.
//!
//! In a `-c` row ours is called as C calls it, with no size at a free. The peers are still told the size, and
//! still align to 8, so that row favours them.

use anyhow::Result;
use framewright::MIB;

use super::contest::{Contest, Workload};
use super::heap::workloads::Script;
use super::heap::{self, kernel};
use crate::input::events::Trace;

const PROGRAMS: [&str; 5] = ["python", "perl", "gcc", "sqlite", "jq"];

pub fn run(contest: &mut Contest<'_>) -> Result<()> {
    let by_layout = heap::quickest(heap::entrants(true));
    let mut for_c = by_layout.clone();
    for_c[0].start = kernel::for_c;
    for (suffix, entrants, target) in [("", by_layout, 1.3), ("-c", for_c, 1.15)] {
        for program in PROGRAMS {
            let workload = Workload::timed(&format!("{program}{suffix}"), target);
            let script = || Script::of_program(&Trace::bundled(program)?);
            heap::enter_on(256 * MIB, contest, workload, (&entrants, 1), script, Script::play)?;
        }
    }
    Ok(())
}
