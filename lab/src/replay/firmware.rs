//! The firmware heap alone, on one range that also holds its control block.

use std::alloc::Layout;
use std::ptr::NonNull;

use anyhow::{Result, bail, ensure};
use framewright::Bytes;
use framewright::arena::Arena;

use super::player::Machine;
use crate::input::events::{Action, Trace};
use crate::picture::{Sample, Stretch, Use};
use crate::ram::Ram;

pub const MAX_SIZE: Bytes = Bytes::new(4 << 30);

pub struct Firmware {
    arena: Arena<'static>,
    start: NonNull<u8>,
    size: Bytes,
    _ram: Ram,
}

/// Refuses a trace that a heap alone cannot play.
pub fn admit(trace: &Trace) -> Result<()> {
    let paged = |action| matches!(action, Action::Frames { .. } | Action::Compact);
    match trace.events.iter().find(|event| paged(event.action)) {
        Some(event) => bail!("line {}: the firmware heap takes no `p` or `c` lines", event.line),
        None => Ok(()),
    }
}

impl Firmware {
    /// A heap of `size` that starts `skew` bytes into a page.
    pub fn new(size: Bytes, skew: usize) -> Result<Self> {
        ensure!(size <= MAX_SIZE, "a heap of {size} is over the limit of {MAX_SIZE}");
        let span = size + Bytes::new(skew as u64);
        // Offsets then keep every alignment that fits in the range, and are the same in every run.
        let ram = Ram::sparse(span, span.get().next_power_of_two().max(4096) as usize)?;
        // SAFETY: the range ends where the mapping does, and is dropped after the arena.
        let (start, arena) = unsafe {
            let start = ram.start().add(skew);
            (start, Arena::from_raw(start.as_ptr(), size.get() as usize)?)
        };
        Ok(Self { arena, start, size, _ram: ram })
    }
}

impl Machine for Firmware {
    fn alloc(&mut self, layout: Layout) -> Option<NonNull<u8>> {
        self.arena.alloc(layout).ok().map(NonNull::cast)
    }

    unsafe fn resize(
        &mut self,
        block: NonNull<u8>,
        old: Layout,
        new: Layout,
    ) -> Option<NonNull<u8>> {
        // SAFETY: the block is the caller's, who uses only the result if there is one.
        unsafe { self.arena.resize(block, old, new.size()) }.ok().map(NonNull::cast)
    }

    unsafe fn free(&mut self, block: NonNull<u8>, layout: Layout) {
        // SAFETY: the block is from this heap, has that layout, and is not used again. A refusal is counted, and `check` looks at the count.
        let _ = unsafe { self.arena.free(block, layout) };
    }

    fn address_of(&self, block: NonNull<u8>) -> u64 {
        (block.addr().get() - self.start.addr().get()) as u64
    }

    fn check(&self) -> Result<()> {
        ensure!(self.arena.stats().misuses == 0, "a valid free was refused");
        Ok(self.arena.validate()?)
    }

    fn figures(&self) -> Vec<(&'static str, u64)> {
        let stats = self.arena.stats();
        vec![
            ("metadata_bytes", stats.overhead.get()),
            ("free_bytes", stats.free.get()),
            ("largest_free_bytes", stats.largest_free.get()),
        ]
    }

    fn stretches(&self) -> Vec<Stretch> {
        let chunks = self.arena.chunks().map(|chunk| {
            let (start, size) = (chunk.offset.get(), chunk.size.get());
            Stretch { start, size, used: if chunk.used { size } else { 0 }, usage: Use::Block }
        });
        let mut stretches: Vec<_> = chunks.collect();
        let size = stretches.first().map_or(self.size.get(), |first| first.start);
        stretches.insert(0, Stretch { start: 0, size, used: size, usage: Use::Metadata });
        stretches
    }

    fn sample(&self) -> Sample {
        let stats = self.arena.stats();
        Sample { usable: stats.largest_free.get(), best: stats.free.get() }
    }
}
