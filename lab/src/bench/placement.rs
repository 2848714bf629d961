//! The `placement` group: how many 2 MiB blocks `linux-pages` touches in 1 GiB, summed over the
//! checkpoints at which Linux's own placement was recorded.
#![forbid(unsafe_code)]

use anyhow::{Context, Result, ensure};
use framewright::{GIB, PhysRange, map::Region};
use rustc_hash::FxHashSet;

use super::contest::{Contest, Workload};
use super::report::{OURS, Target, Unit};
use crate::input::events::Trace;
use crate::replay::kernel::Kernel;
use crate::replay::player::{FRAME_SIZE, Machine, Player};

const BLOCK_FRAMES: u64 = 512;

struct Checkpoint {
    events: usize,
    live_frames: u64,
    linux_blocks: u64,
}

fn checkpoints() -> Result<Vec<Checkpoint>> {
    let parse = |line: &str| {
        let mut figures = line.split('\t').map(|figure| figure.parse::<u64>().ok());
        let mut next = || figures.next().flatten();
        Some(Checkpoint { events: next()? as usize, live_frames: next()?, linux_blocks: next()? })
    };
    let lines = include_str!("../../traces/linux-pages.placement.tsv").lines().skip(1);
    lines.map(parse).collect::<Option<_>>().context("the checkpoints are damaged")
}

/// The blocks touched and the frames moved.
fn replay(trace: &Trace, checkpoints: &[Checkpoint], compact: bool) -> Result<(f64, f64)> {
    let kernel = Kernel::for_trace(&[Region::usable(PhysRange::at(0, GIB))], trace)?;
    let (mut player, mut touched) = (Player::new(Box::new(kernel), trace), 0);
    for checkpoint in checkpoints {
        for event in &trace.events[player.totals.events..checkpoint.events] {
            player.play(event)?;
        }
        let live = player.totals.live_bytes / FRAME_SIZE;
        ensure!(player.totals.refused == 0, "a request was refused");
        ensure!(live == checkpoint.live_frames, "{live} live frames are not what Linux had");
        if compact {
            player.compact()?;
        }
        let blocks = player.runs().flat_map(|(start, frames)| {
            let first = start.get() / FRAME_SIZE;
            first / BLOCK_FRAMES..(first + frames).div_ceil(BLOCK_FRAMES)
        });
        touched += blocks.collect::<FxHashSet<_>>().len();
    }
    player.machine.check()?;
    Ok((touched as f64, player.totals.moved as f64))
}

pub fn run(contest: &mut Contest<'_>) -> Result<()> {
    let (trace, checkpoints) = (Trace::bundled("linux-pages")?, checkpoints()?);
    let sum = |of: fn(&Checkpoint) -> u64| checkpoints.iter().map(of).sum::<u64>() as f64;
    let (linux, least) =
        (sum(|it| it.linux_blocks), sum(|it| it.live_frames.div_ceil(BLOCK_FRAMES)));
    let (plain, _) = replay(&trace, &checkpoints, false)?;
    let (compacted, moved) = replay(&trace, &checkpoints, true)?;
    contest.count(Workload::new("linux-pages", Unit::Blocks, Target::AtMost(3700.0)), || {
        Ok(vec![(OURS, plain), ("ref:linux", linux), ("ref:minimum", least)])
    })?;
    let target = Target::AtMost((1.05 * least).floor());
    contest.count(Workload::new("linux-pages-compacted", Unit::Blocks, target), || {
        Ok(vec![(OURS, compacted), ("ref:minimum", least)])
    })?;
    contest.count(Workload::new("linux-pages-moved", Unit::Frames, Target::None), || {
        Ok(vec![(OURS, moved)])
    })
}
