//! Plays a trace on a machine, and keeps the books: what is live, where, and what was refused.

use std::alloc::Layout;
use std::ptr::NonNull;

use anyhow::{Context, Result, bail};
use framewright::{Bytes, Lifetime, PhysAddr};
use rustc_hash::FxHashMap;

use crate::input::events::{Action, Event, Slot, Trace};
use crate::picture::{Sample, Stretch};

pub const FRAME_SIZE: u64 = 4096;

/// An allocator with its memory. A heap alone keeps the defaults, which refuse frames.
pub trait Machine {
    /// Makes the calls that follow come from the trace's CPU `cpu`.
    fn run_on(&mut self, _cpu: u32) {}

    fn take_frames(&mut self, _frames: u64, _align: Bytes, _: Lifetime) -> Option<PhysAddr> {
        None
    }

    /// # Safety
    ///
    /// The run is live.
    unsafe fn give_frames(&mut self, _start: PhysAddr, _frames: u64) {}

    /// Drains caches and compacts. `moved` is told of each move, and says whether it may be made.
    fn compact(&mut self, _moved: &mut dyn FnMut(PhysAddr, PhysAddr) -> bool) {}

    /// The size is never zero.
    fn alloc(&mut self, layout: Layout) -> Option<NonNull<u8>>;

    /// # Safety
    ///
    /// `block` is live with layout `old`. `new` has the same alignment, and its size is not zero.
    unsafe fn resize(
        &mut self,
        block: NonNull<u8>,
        old: Layout,
        new: Layout,
    ) -> Option<NonNull<u8>>;

    /// # Safety
    ///
    /// `block` is live with this `layout`.
    unsafe fn free(&mut self, block: NonNull<u8>, layout: Layout);

    /// The address that the user is told.
    fn address_of(&self, block: NonNull<u8>) -> u64;

    /// Fails if the allocator broke an invariant or refused a free.
    fn check(&self) -> Result<()>;

    /// What the allocator says of itself, by the name of the JSON field.
    fn figures(&self) -> Vec<(&'static str, u64)>;

    /// All of the memory, in address order. Call it first before any request: what is in use then
    /// is metadata.
    fn stretches(&self) -> Vec<Stretch>;

    fn sample(&self) -> Sample;
}

#[derive(Clone, Copy)]
enum Live {
    Frames { id: u64, start: PhysAddr, frames: u64 },
    Object { block: NonNull<u8>, layout: Layout },
}

/// What became of one event.
#[derive(Debug, PartialEq, Eq)]
pub enum Outcome {
    Placed(u64),
    Refused,
    Freed,
    /// The IDs that moved and where to, in order.
    Compacted(Vec<(u64, PhysAddr)>),
}

#[derive(Clone, Copy, Default)]
pub struct Totals {
    pub events: usize,
    pub requests: u64,
    pub refused: u64,
    pub first_refused_line: Option<u32>,
    pub live_bytes: u64,
    pub peak_bytes: u64,
    /// How many events had been played when the peak was reached.
    pub peak_events: usize,
    pub moved: u64,
}

pub struct Player<M: ?Sized> {
    slots: Vec<Option<Live>>,
    pub totals: Totals,
    pub machine: Box<M>,
}

/// `None` for a request that Rust cannot express. C programs ask for zero bytes, and get one.
pub fn layout_of(bytes: u64, align: u64) -> Option<Layout> {
    Layout::from_size_align(bytes.max(1).try_into().ok()?, align.try_into().ok()?).ok()
}

impl<M: Machine + ?Sized> Player<M> {
    pub fn new(machine: Box<M>, trace: &Trace) -> Self {
        Self { slots: vec![None; trace.slots], totals: Totals::default(), machine }
    }

    /// Plays the next event of the trace that this player was made for.
    pub fn play(&mut self, event: &Event) -> Result<Outcome> {
        self.totals.events += 1;
        self.machine.run_on(event.cpu);
        let (slot, placed) = match event.action {
            Action::Frames { slot, id, frames, align_frames, lifetime } => {
                let align = align_frames * Bytes::new(FRAME_SIZE);
                let start = self.machine.take_frames(frames, align, lifetime);
                (slot, start.map(|start| Live::Frames { id, start, frames }))
            }
            Action::Object { slot, bytes, align } => {
                let alloc =
                    |layout| Some(Live::Object { block: self.machine.alloc(layout)?, layout });
                (slot, layout_of(bytes, align).and_then(alloc))
            }
            Action::Resize { slot, bytes } => (slot, self.resize(slot, bytes)),
            Action::Free { slot } => {
                match self.replace(slot, None) {
                    // SAFETY: it was live, and has just left its slot.
                    Some(Live::Frames { start, frames, .. }) => unsafe {
                        self.machine.give_frames(start, frames);
                    },
                    // SAFETY: likewise.
                    Some(Live::Object { block, layout }) => unsafe {
                        self.machine.free(block, layout);
                    },
                    None => {}
                }
                return Ok(Outcome::Freed);
            }
            Action::Compact => {
                return self
                    .compact()
                    .map(Outcome::Compacted)
                    .context(format!("line {}", event.line));
            }
        };
        self.totals.requests += 1;
        let Some(live) = placed else {
            self.totals.refused += 1;
            self.totals.first_refused_line.get_or_insert(event.line);
            return Ok(Outcome::Refused);
        };
        self.replace(slot, Some(live));
        Ok(Outcome::Placed(match live {
            Live::Frames { start, .. } => start.get(),
            Live::Object { block, .. } => self.machine.address_of(block),
        }))
    }

    fn resize(&mut self, slot: Slot, bytes: u64) -> Option<Live> {
        let Live::Object { block, layout: old } = self.slots[slot.index()]? else { return None };
        let layout = layout_of(bytes, old.align() as u64)?;
        // SAFETY: a slot holds a live block with its layout, and gets the result at once.
        let block = unsafe { self.machine.resize(block, old, layout) }?;
        Some(Live::Object { block, layout })
    }

    fn replace(&mut self, slot: Slot, new: Option<Live>) -> Option<Live> {
        let bytes = |live| match live {
            Some(Live::Frames { frames, .. }) => frames * FRAME_SIZE,
            Some(Live::Object { layout, .. }) => layout.size() as u64,
            None => 0,
        };
        let old = std::mem::replace(&mut self.slots[slot.index()], new);
        let totals = &mut self.totals;
        totals.live_bytes = totals.live_bytes - bytes(old) + bytes(new);
        if totals.live_bytes > totals.peak_bytes {
            (totals.peak_bytes, totals.peak_events) = (totals.live_bytes, totals.events);
        }
        old
    }

    /// Compacts as a `c` line does.
    pub fn compact(&mut self) -> Result<Vec<(u64, PhysAddr)>> {
        let mut singles: FxHashMap<_, _> = (self.slots.iter_mut())
            .filter_map(|slot| match slot {
                Some(Live::Frames { id, start, frames: 1 }) => Some((*start, (*id, start))),
                _ => None,
            })
            .collect();
        let (mut moves, mut stray) = (Vec::new(), None);
        self.machine.compact(&mut |from, to| {
            let Some((id, start)) = singles.remove(&from) else {
                stray = Some(from);
                return false;
            };
            *start = to;
            singles.insert(to, (id, start));
            moves.push((id, to));
            true
        });
        if let Some(from) = stray {
            bail!(
                "a fault in framewright: it wanted to move {from}, which is no single live frame"
            );
        }
        self.totals.moved += moves.len() as u64;
        Ok(moves)
    }

    /// The start and length of each live run of frames.
    pub fn runs(&self) -> impl Iterator<Item = (PhysAddr, u64)> {
        self.slots.iter().filter_map(|slot| match *slot {
            Some(Live::Frames { start, frames, .. }) => Some((start, frames)),
            _ => None,
        })
    }
}
