//! A second replay that stops to look, now that it is known when the peak comes.
#![forbid(unsafe_code)]

use anyhow::Result;

use super::player::{Machine, Player};
use crate::input::events::{Action, Trace};
use crate::output::{Progress, rounded};
use crate::picture::{Panel, Picture, Subject};

/// How many points the chart has, unless each means a walk over terabytes.
fn samples_for(bytes: u64) -> usize {
    ((64 << 40) / bytes.max(1)).clamp(16, 240) as usize
}

pub fn observe(
    machine: Box<dyn Machine>,
    trace: &Trace,
    peak: usize,
    subject: Subject,
) -> Result<Picture> {
    let mut player = Player::new(machine, trace);
    let size = player.machine.stretches().iter().map(|stretch| stretch.size).sum();
    let (events, samples) = (trace.events.len(), samples_for(size));
    let compactions = trace.events.iter().filter(|event| event.action == Action::Compact).count();
    let stride = events.div_ceil(samples);
    let panel = |when: String, player: &Player<dyn Machine>| Panel {
        title: format!("{when}: {} live", rounded(player.totals.live_bytes)),
        stretches: player.machine.stretches(),
    };

    let (mut panels, mut history) = (Vec::new(), vec![(0, player.machine.sample())]);
    let mut progress = Progress::new("drawing", events as u64);
    for (done, event) in (1..).zip(&trace.events) {
        let compacts = event.action == Action::Compact && compactions <= samples;
        if compacts {
            history.push((done - 1, player.machine.sample()));
        }
        player.play(event)?;
        if compacts || done % stride == 0 || done == peak || done == events {
            history.push((done, player.machine.sample()));
            progress.show(done as u64);
        }
        if done == peak && done < events {
            panels.push(panel(format!("At the peak (line {})", event.line), &player));
        }
    }
    panels.push(panel("At the end".into(), &player));
    Ok(Picture { subject, size, refused: player.totals.refused, panels, history })
}
