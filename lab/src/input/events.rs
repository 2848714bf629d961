//! What a trace or a capture says that a program did.
//!
//! A [`Trace`] is known to make sense: every resize and free names a live allocation of the right
//! kind. IDs become slots, which are small and reused, so that a replay needs only an array.

use std::collections::hash_map::Entry;

use anyhow::{Result, bail, ensure};
use framewright::Lifetime;
use rustc_hash::FxHashMap;

pub const MAX_EVENTS: usize = 30_000_000;

/// Where a replay keeps one live allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slot(u32);

impl Slot {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Frames { slot: Slot, id: u64, frames: u64, align_frames: u64, lifetime: Lifetime },
    Object { slot: Slot, bytes: u64, align: u64 },
    Resize { slot: Slot, bytes: u64 },
    Free { slot: Slot },
    Compact,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Event {
    pub action: Action,
    pub cpu: u32,
    pub line: u32,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Trace {
    pub events: Vec<Event>,
    /// One more than the highest slot.
    pub slots: usize,
    /// Calls of a capture that are left out, since the program got nothing from them.
    pub failed_when_recorded: u64,
    /// What the user must be told of how the file was read.
    pub warnings: Vec<String>,
}

impl Trace {
    /// Tells the user, on standard error, of requests that may not be what was meant.
    pub fn warn(&self) {
        self.warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
        if self.events.is_empty() {
            eprintln!("warning: the trace has no events");
        }
        if self.failed_when_recorded > 0 {
            eprintln!(
                "warning: {} requests failed while recording and are left out; \
                 record with a larger heap to include them",
                self.failed_when_recorded
            );
        }
        let senseless = |event: &&Event| match event.action {
            Action::Frames { frames, align_frames, .. } => {
                frames == 0 || !align_frames.is_power_of_two()
            }
            Action::Object { align, .. } => !align.is_power_of_two(),
            _ => false,
        };
        if let Some(Event { line, .. }) = self.events.iter().find(senseless) {
            eprintln!(
                "warning: line {line}: no frames, or an alignment that is no power of two, is always refused"
            );
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Frames,
    Object,
}

/// Gives slots to IDs, and refuses what no program could have done.
#[derive(Default)]
pub(super) struct Builder {
    pub trace: Trace,
    live: FxHashMap<u64, (Slot, Kind)>,
    spare: Vec<Slot>,
}

impl Builder {
    pub fn push(&mut self, event: Event) -> Result<()> {
        ensure!(self.trace.events.len() < MAX_EVENTS, "more than the limit of {MAX_EVENTS} events");
        self.trace.events.push(event);
        Ok(())
    }

    pub fn open(&mut self, id: u64, kind: Kind) -> Result<Slot> {
        let Entry::Vacant(entry) = self.live.entry(id) else {
            bail!("ID {id} is allocated again before it was freed");
        };
        let slot = self.spare.pop().unwrap_or_else(|| {
            self.trace.slots += 1;
            Slot(self.trace.slots as u32 - 1)
        });
        entry.insert((slot, kind));
        Ok(slot)
    }

    pub fn object(&self, id: u64) -> Result<Slot> {
        match self.live.get(&id) {
            Some(&(slot, Kind::Object)) => Ok(slot),
            Some(_) => bail!("ID {id} holds frames, and only heap blocks can be resized"),
            None => bail!("ID {id} was never allocated, or is already freed"),
        }
    }

    pub fn close(&mut self, id: u64) -> Result<Slot> {
        let Some((slot, _)) = self.live.remove(&id) else {
            bail!("ID {id} was never allocated, or is already freed");
        };
        self.spare.push(slot);
        Ok(slot)
    }
}
