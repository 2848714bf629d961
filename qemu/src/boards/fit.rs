//! Records a program's allocations on the micro:bit, fits a heap to them on the host, and runs the
//! program again on that heap.

use anyhow::{Context, Result, ensure};

use super::{Board, log};
use crate::process::capture;

const AMPLE: u64 = 12 * 1024;

pub(super) fn check() -> Result<()> {
    let program = super::logging_measure("record").image()?;
    let run = |heap: u64| log::boot(Board::Microbit, &program, &heap.to_string(), &[]);
    let recorded = run(AMPLE)?.of_success()?;
    let relayed = recorded.numbers("relayed ")?;

    let trace = tempfile::NamedTempFile::new()?;
    std::fs::write(&trace, &recorded.text)?;
    let answer = capture(crate::sites::lab()?.args(["fit", "--json"]).arg(trace.path()))?;
    let fields: serde_json::Value = serde_json::from_str(&answer)?;
    let sizes = fields["smallest_bytes"].as_u64().zip(fields["recommended_bytes"].as_u64());
    let (smallest, recommended) =
        sizes.with_context(|| format!("`cargo lab fit` answered {answer}"))?;
    ensure!(smallest < AMPLE, "the fit is no smaller than the heap it was recorded on: {answer}");

    for size in [smallest, recommended] {
        let fitted = run(size)?.of_success().with_context(|| format!("on {size} bytes"))?;
        ensure!(fitted.numbers("relayed ")? == relayed, "the program's result changed:\n{fitted}");
    }
    // One step less shows that the host's answer is exact for the board, not merely enough.
    for short in [smallest - smallest / 10, smallest - 8] {
        let starved = run(short)?;
        ensure!(!starved.succeeded(), "{short} bytes serve, though the fit is {smallest}");
        log::expect(&starved.text, &["heap out of memory"])?;
    }
    Ok(())
}
