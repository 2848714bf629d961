//! A kernel's whole memory manager, in its shared form, on a machine's map.

use std::alloc::{GlobalAlloc, Layout};
use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::ptr::NonNull;

use anyhow::{Result, ensure};
use framewright::map::Region;
use framewright::{Bytes, CompactGoal, FrameCount, Lifetime, Memory, Move, PhysAddr};

use super::player::{FRAME_SIZE, Machine};
use crate::cpu::{self, Counted};
use crate::direct_map::DirectMap;
use crate::input::events::{Action, Trace};
use crate::picture::{Sample, Stretch, Use};

/// CPUs that get a cache of their own; any more share them.
const MAX_CPUS: usize = 256;
const HUGE_PAGE_FRAMES: u64 = 512;
/// Copying a larger block would make the host commit as much memory, for bytes that nobody reads.
const LONGEST_COPY: usize = 64 << 20;

pub struct Kernel {
    /// Without a boot heap, so that every block lies in the map.
    memory: Box<Memory<Counted, 0>>,
    direct_map: DirectMap,
    /// The trace's CPU numbers in order, which may be sparse. The library sees their positions.
    cpus: Vec<u32>,
    /// The start and the free frames of each block that was in use at the first look.
    metadata: OnceCell<BTreeSet<(PhysAddr, FrameCount)>>,
}

impl Kernel {
    /// With a cache for each of the trace's CPUs, and a heap only if it uses one.
    pub fn for_trace(regions: &[Region], trace: &Trace) -> Result<Self> {
        let cpus = trace.events.iter().filter(|event| event.action != Action::Compact);
        let cpus = Vec::from_iter(cpus.fold(BTreeSet::new(), |mut seen, event| {
            seen.insert(event.cpu);
            seen
        }));
        let uses_heap = trace.events.iter().any(|e| matches!(e.action, Action::Object { .. }));
        Self::new(regions, cpus, uses_heap)
    }

    /// `cpus` is in ascending order.
    pub fn new(regions: &[Region], cpus: Vec<u32>, uses_heap: bool) -> Result<Self> {
        let regions = &mut regions.to_vec()[..];
        let direct_map = DirectMap::new(regions, Bytes::new(FRAME_SIZE))?;
        let config = direct_map.config().cpus(cpus.len().clamp(1, MAX_CPUS));
        let memory = Box::new(Memory::new());
        cpu::run_on(0);
        // SAFETY: the direct map covers the regions, and is dropped after the allocator.
        unsafe {
            if uses_heap {
                memory.init(regions, config)
            } else {
                memory.frames().init(regions, config)
            }
        }?;
        Ok(Self { memory, direct_map, cpus, metadata: OnceCell::new() })
    }

    /// All that the heap has taken from the frames.
    pub fn heap_size(&self) -> Bytes {
        self.memory.stats().held()
    }
}

impl Machine for Kernel {
    fn run_on(&mut self, cpu: u32) {
        cpu::run_on(self.cpus.binary_search(&cpu).unwrap_or(0) as u32);
    }

    fn take_frames(&mut self, frames: u64, align: Bytes, lifetime: Lifetime) -> Option<PhysAddr> {
        self.memory.frames().request(frames).align(align).lifetime(lifetime).alloc_raw().ok()
    }

    unsafe fn give_frames(&mut self, start: PhysAddr, frames: u64) {
        // SAFETY: the caller holds the frames, and gives them up. A refusal is counted, and `check` looks at the count.
        let _ = unsafe { self.memory.frames().free(start, frames) };
    }

    fn compact(&mut self, moved: &mut dyn FnMut(PhysAddr, PhysAddr) -> bool) {
        let frames = self.memory.frames();
        frames.drain();
        let step = |from, to| if moved(from, to) { Move::Moved } else { Move::Declined };
        // SAFETY: the player moves only frames that it holds, and never reads them.
        let _ = unsafe { frames.compact(CompactGoal::all(), step) };
    }

    fn alloc(&mut self, layout: Layout) -> Option<NonNull<u8>> {
        // SAFETY: the player never asks for zero bytes.
        NonNull::new(unsafe { self.memory.alloc(layout) })
    }

    unsafe fn resize(
        &mut self,
        block: NonNull<u8>,
        old: Layout,
        new: Layout,
    ) -> Option<NonNull<u8>> {
        // SAFETY: the block is the caller's, who uses only the result if there is one.
        unsafe {
            if old.size() <= LONGEST_COPY {
                return NonNull::new(self.memory.realloc(block.as_ptr(), old, new.size()));
            }
            if self.memory.resize_in_place(block, old, new.size()).is_ok() {
                return Some(block);
            }
            self.alloc(new).inspect(|_| self.free(block, old))
        }
    }

    unsafe fn free(&mut self, block: NonNull<u8>, layout: Layout) {
        // SAFETY: the block is from this heap, has that layout, and is not used again.
        unsafe { self.memory.dealloc(block.as_ptr(), layout) }
    }

    fn address_of(&self, block: NonNull<u8>) -> u64 {
        self.direct_map.physical(block).get()
    }

    fn check(&self) -> Result<()> {
        ensure!(self.memory.frames().stats().misuses == 0, "a valid free was refused");
        Ok(self.memory.validate()?)
    }

    fn figures(&self) -> Vec<(&'static str, u64)> {
        let frames = self.memory.frames();
        let (stats, fragmentation) = (frames.stats(), frames.fragmentation());
        vec![
            ("metadata_bytes", stats.metadata.get()),
            ("free_frames", stats.free.get()),
            ("largest_run_frames", fragmentation.largest_run.get()),
            ("free_huge_pages", fragmentation.huge_free),
            ("free_huge_pages_after_compaction", fragmentation.huge_after_compaction),
        ]
    }

    fn stretches(&self) -> Vec<Stretch> {
        let metadata = self.metadata.get_or_init(|| {
            let in_use = self.memory.frames().blocks().filter(|block| block.lifetime.is_some());
            in_use.map(|block| (block.range.start(), block.free)).collect()
        });
        let mut stretches: Vec<Stretch> = Vec::new();
        for block in self.memory.frames().blocks() {
            let (start, size) = (block.range.start().get(), block.range.size().get());
            let usage = match block.lifetime {
                Some(Lifetime::Movable) => Use::Movable,
                Some(Lifetime::Reclaimable) => Use::Reclaimable,
                Some(_) if metadata.contains(&(block.range.start(), block.free)) => Use::Metadata,
                _ => Use::Unmovable,
            };
            let used = (block.frames - block.free).get() * FRAME_SIZE;
            let next = Stretch { start, size, used, usage };
            if !stretches.last_mut().is_some_and(|last| last.absorb(next)) {
                stretches.push(next);
            }
        }
        stretches
    }

    fn sample(&self) -> Sample {
        let frames = self.memory.frames();
        let best = frames.stats().free.get() / HUGE_PAGE_FRAMES;
        Sample { usable: frames.fragmentation().huge_free, best }
    }
}
