//! The heap workloads: requests generated beforehand, and the loops that play them.

use std::alloc::Layout;
use std::ptr::NonNull;

use anyhow::{Result, bail};
use fastrand::Rng;

use super::Heap;
use crate::bench::timing::{Deadline, Lane, Outcome, Stop, time};
use crate::input::events::{Action, Trace};

const SEED: u64 = 0x6865_6170;

/// A layout in six bytes, so that the requests take little of the CPU's caches.
#[derive(Clone, Copy)]
#[repr(C, packed(2))]
pub struct Packed {
    size: u32,
    align: u16,
}

impl Packed {
    fn new(size: u64, align: u64) -> Result<Self> {
        let packed = Self { size: size.max(1).try_into()?, align: align.try_into()? };
        Layout::from_size_align(packed.size as usize, packed.align.into())?;
        Ok(packed)
    }

    pub fn words(size: u16) -> Self {
        Self { size: size.max(1).into(), align: 8 }
    }

    #[inline(always)]
    pub fn layout(self) -> Layout {
        // SAFETY: every alignment is a power of two, and no size is near the limit.
        unsafe { Layout::from_size_align_unchecked(self.size as usize, self.align.into()) }
    }
}

/// Uniform below a bound that is itself uniform under `limit`, so small sizes are the commonest.
pub fn skewed_size(rng: &mut Rng, limit: u16) -> u16 {
    let bound = rng.u16(16..limit);
    rng.u16(1..bound)
}

pub fn pair(heap: &mut dyn Heap, &layout: &Layout, lane: Lane<'_>) -> Outcome {
    const PAIRS: usize = 2_000_000;
    time(PAIRS, || {
        lane.deadline.each(0..PAIRS, |_| {
            // SAFETY: just allocated.
            heap.alloc(layout).map(|block| unsafe { heap.free(block, layout) })
        })
    })
}

pub struct Churn {
    first: Vec<u16>,
    /// For each thread: which block to free, and the size of the one that takes its place.
    steps: Vec<Vec<(u32, u16)>>,
    /// A power of two.
    align: u16,
}

impl Churn {
    /// Each thread keeps `live` blocks of its own.
    pub fn new(live: u32, threads: u32) -> Self {
        Self::of(|rng| rng.u16(8..=512), live, threads, 1_000_000 / threads)
    }

    /// The same with blocks of any `size`, and so many steps on each thread.
    pub fn of(size: fn(&mut Rng) -> u16, live: u32, threads: u32, steps: u32) -> Self {
        let mut rng = Rng::with_seed(SEED);
        let first = (0..live).map(|_| size(&mut rng)).collect();
        let steps = |_| (0..steps).map(|_| (rng.u32(..live), size(&mut rng))).collect();
        Self { first, steps: (0..threads).map(steps).collect(), align: 8 }
    }

    pub fn align(self, align: u16) -> Self {
        assert!(align.is_power_of_two());
        Self { align, ..self }
    }

    pub fn play(heap: &mut dyn Heap, this: &Self, lane: Lane<'_>) -> Outcome {
        let align = this.align;
        let layout = |size| Packed { align, ..Packed::words(size) }.layout();
        let mut live = Vec::with_capacity(this.first.len());
        lane.ready(lane.deadline.each(&this.first[..], |&size| {
            heap.alloc(layout(size)).map(|block| live.push((block, size)))
        }))?;
        let steps = &this.steps[lane.index][..];
        let figure = time(steps.len(), || {
            lane.deadline.each(steps, |&(pick, size)| {
                let slot = &mut live[pick as usize];
                // SAFETY: the entry is live; it is replaced at once, or the run ends.
                unsafe { heap.free(slot.0, layout(slot.1)) };
                *slot = (heap.alloc(layout(size))?, size);
                // SAFETY: the block has at least a byte.
                unsafe { slot.0.write_volatile(1) };
                Some(())
            })
        })?;
        if heap.needs_emptying() {
            // SAFETY: each entry is live, and visited once.
            live.into_iter().for_each(|(block, size)| unsafe { heap.free(block, layout(size)) });
        }
        Ok(figure)
    }
}

#[derive(Clone, Copy)]
enum Step {
    Alloc { slot: u32, layout: Packed },
    Free { slot: u32, layout: Packed },
    Resize { slot: u32, old: Packed, size: u32 },
}

/// Any sequence of calls. A free or a resize always names a live slot with its layout.
#[derive(Default)]
pub struct Script {
    steps: Vec<Step>,
    /// What each slot holds after the last step.
    slots: Vec<Option<Packed>>,
    /// The steps before this one are set-up, and not timed.
    timed_from: usize,
    /// What the time is divided by.
    operations: usize,
    /// Whether the first byte of each new block is written.
    writes: bool,
}

impl Script {
    fn alloc(&mut self, slot: usize, layout: Packed) {
        self.slots.resize(self.slots.len().max(slot + 1), None);
        self.slots[slot] = Some(layout);
        self.steps.push(Step::Alloc { slot: slot as u32, layout });
    }

    fn free(&mut self, slot: usize) {
        let layout = self.slots[slot].take().expect("the slot is live");
        self.steps.push(Step::Free { slot: slot as u32, layout });
    }

    fn resize(&mut self, slot: usize, size: u64) -> Result<()> {
        let old = self.slots[slot].expect("the slot is live");
        let new = Packed::new(size, old.align.into())?;
        self.slots[slot] = Some(new);
        self.steps.push(Step::Resize { slot: slot as u32, old, size: new.size });
        Ok(())
    }

    /// Random actions on blocks of up to `limit` bytes, timed by the action.
    pub fn actions(limit: u16) -> Result<Self> {
        const LEAST_LIVE: usize = 300;
        const ACTIONS: usize = 500_000;
        let mut rng = Rng::with_seed(SEED);
        let mut script = Self { timed_from: LEAST_LIVE, operations: ACTIONS, ..Self::default() };
        let (mut live, mut spare) = (Vec::new(), Vec::new());
        while script.steps.len() < LEAST_LIVE + ACTIONS {
            match if live.len() < LEAST_LIVE { 0 } else { rng.u8(..7) } {
                0..3 => {
                    // Three in four have 8; each larger alignment is a quarter as common.
                    let align = 8 << ((rng.u16(..) | 1 << 15).trailing_zeros() / 2);
                    let slot = spare.pop().unwrap_or(live.len());
                    script.alloc(slot, Packed::new(skewed_size(&mut rng, limit).into(), align)?);
                    live.push(slot);
                }
                3..6 if live.len() > LEAST_LIVE => {
                    let slot = live.swap_remove(rng.usize(..live.len()));
                    script.free(slot);
                    spare.push(slot);
                }
                3..6 => {}
                _ => script
                    .resize(live[rng.usize(..live.len())], rng.u64(1..3 * u64::from(limit)))?,
            }
        }
        Ok(script)
    }

    /// So many `blocks` of 1 to 64 KiB are taken and then all freed, again and again. Timed by the allocation.
    pub fn bursts(blocks: usize, allocations: usize) -> Self {
        let mut rng = Rng::with_seed(SEED);
        let mut script = Self::default();
        while script.operations < allocations {
            (0..blocks).for_each(|slot| script.alloc(slot, Packed::words(rng.u16(1024..))));
            (0..blocks).for_each(|slot| script.free(slot));
            script.operations += blocks;
        }
        script
    }

    /// One of so many `vectors` at random gains 8 to 256 bytes, as by `reserve_exact`, or starts anew once it
    /// has 8 KiB. Timed by the step.
    pub fn exact_growth(vectors: usize, steps: usize) -> Self {
        let mut rng = Rng::with_seed(SEED);
        let mut script = Self { timed_from: vectors, operations: steps, ..Self::default() };
        (0..vectors).for_each(|slot| script.alloc(slot, Packed::words(8)));
        for _ in 0..steps {
            let slot = rng.usize(..vectors);
            match script.slots[slot].map_or(0, |layout| u64::from(layout.size)) {
                8192.. => (script.free(slot), script.alloc(slot, Packed::words(8))).1,
                size => script.resize(slot, size + 8 * rng.u64(1..=32)).expect("it is small"),
            }
        }
        script
    }

    /// A program's trace, timed by the call. Each new block is written to, as the program did.
    pub fn of_program(trace: &Trace) -> Result<Self> {
        let script = Self::of(trace)?;
        Ok(Self { operations: script.steps.len(), writes: true, ..script })
    }

    /// A trace of heap calls on one CPU, timed by the allocation.
    pub fn of(trace: &Trace) -> Result<Self> {
        let mut script = Self::default();
        for event in &trace.events {
            match event.action {
                Action::Object { slot, bytes, align } => {
                    script.alloc(slot.index(), Packed::new(bytes, align)?);
                    script.operations += 1;
                }
                Action::Resize { slot, bytes } => script.resize(slot.index(), bytes)?,
                Action::Free { slot } => script.free(slot.index()),
                _ => bail!("line {}: not a heap event", event.line),
            }
        }
        Ok(script)
    }

    #[inline(never)]
    fn play_steps(
        heap: &mut dyn Heap,
        blocks: &mut [NonNull<u8>],
        (steps, writes): (&[Step], bool),
        by: Deadline,
    ) -> Result<(), Stop> {
        by.each(steps, |&step| {
            match step {
                Step::Alloc { slot, layout } => {
                    let block = heap.alloc(layout.layout())?;
                    // SAFETY: the block has at least a byte.
                    writes.then(|| unsafe { block.write_volatile(1) });
                    blocks[slot as usize] = block;
                }
                // SAFETY: the script names a live slot with its layout.
                Step::Free { slot, layout } => unsafe {
                    heap.free(blocks[slot as usize], layout.layout());
                },
                Step::Resize { slot, old, size } => {
                    let (block, new) = (&mut blocks[slot as usize], Packed { size, ..old });
                    // SAFETY: likewise.
                    *block = unsafe { heap.resize(*block, old.layout(), new.layout()) }?;
                }
            }
            Some(())
        })
    }

    pub fn play(heap: &mut dyn Heap, this: &Self, lane: Lane<'_>) -> Outcome {
        let mut blocks = vec![NonNull::dangling(); this.slots.len()];
        let (set_up, timed) = this.steps.split_at(this.timed_from);
        Self::play_steps(heap, &mut blocks, (set_up, this.writes), lane.deadline)?;
        let timed = lane.ready((timed, this.writes));
        let figure =
            time(this.operations, || Self::play_steps(heap, &mut blocks, timed, lane.deadline))?;
        if heap.needs_emptying() {
            for (block, layout) in blocks.into_iter().zip(&this.slots) {
                // SAFETY: `slots` says what the last step left live.
                layout.inspect(|layout| unsafe { heap.free(block, layout.layout()) });
            }
        }
        Ok(figure)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn random_actions_have_the_stated_mix() {
        let script = Script::actions(1000).unwrap();
        let (mut live, mut allocs, mut over_aligned, mut resizes) = (0, 0.0, 0.0, 0.0);
        for (i, step) in script.steps.iter().enumerate() {
            match *step {
                Step::Alloc { layout, .. } => {
                    assert!(layout.layout().size() < 1000);
                    (live, allocs) = (live + 1, allocs + 1.0);
                    over_aligned += f64::from(layout.layout().align() > 8);
                }
                Step::Free { .. } => live -= 1,
                Step::Resize { size, .. } => {
                    assert!(size < 3000);
                    resizes += 1.0;
                }
            }
            assert!(live >= 300 || i < script.timed_from);
        }
        let actions = script.operations as f64;
        assert!((allocs / actions - 3.0 / 7.0).abs() < 0.01);
        assert!((resizes / actions - 1.0 / 7.0).abs() < 0.01);
        assert!((over_aligned / allocs - 0.25).abs() < 0.01);
    }
}
