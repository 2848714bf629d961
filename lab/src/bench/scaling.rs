//! The `scaling` group: how often CPUs take a lock that they share.
//!
//! One thread plays all the CPUs in turn, so the counts are exact and need no more cores. An
//! operation is one allocation or one free.

use std::alloc::Layout;
use std::collections::VecDeque;
use std::ptr::NonNull;

use anyhow::{Context, Result};
use fastrand::Rng;
use framewright::{Bytes, GIB, Lifetime, PhysAddr, PhysRange, map::Region};

use super::contest::{Contest, OURS, Workload};
use super::report::{Target, Unit};
use crate::cpu;
use crate::replay::kernel::Kernel;
use crate::replay::player::{FRAME_SIZE, Machine};

const CPUS: [u32; 7] = [1, 2, 4, 8, 16, 32, 64];
/// About how many blocks each CPU holds, or each producer has under way.
const HELD: usize = 1000;
const OPERATIONS_EACH: u32 = 20_000;

#[derive(Clone, Copy)]
enum Layer {
    Frames,
    Heap,
}

enum Block {
    Frame(PhysAddr),
    Object(NonNull<u8>, Layout),
}

struct Simulation {
    kernel: Kernel,
    layer: Layer,
    rng: Rng,
    operations: u64,
}

fn kernel(cpus: u32) -> Result<Kernel> {
    Kernel::new(&[Region::usable(PhysRange::at(0, 4 * GIB))], (0..cpus).collect(), true)
}

impl Simulation {
    fn alloc(&mut self, cpu: u32) -> Result<Block> {
        self.operations += 1;
        self.kernel.run_on(cpu);
        let block = match self.layer {
            Layer::Frames => self
                .kernel
                .take_frames(1, Bytes::new(FRAME_SIZE), Lifetime::Unmovable)
                .map(Block::Frame),
            Layer::Heap => {
                let layout = Layout::from_size_align(self.rng.usize(8..=512), 8)?;
                self.kernel.alloc(layout).map(|block| Block::Object(block, layout))
            }
        };
        block.context("out of memory")
    }

    fn free(&mut self, cpu: u32, block: Block) {
        self.operations += 1;
        self.kernel.run_on(cpu);
        // SAFETY: only `alloc` makes a `Block`, and this consumes it.
        unsafe {
            match block {
                Block::Frame(start) => self.kernel.give_frames(start, 1),
                Block::Object(block, layout) => self.kernel.free(block, layout),
            }
        }
    }

    /// Each CPU tosses a coin: it allocates, or frees a random block of its own.
    fn local(&mut self, held: &mut [VecDeque<Block>]) -> Result<()> {
        for (cpu, held) in (0..).zip(held) {
            if held.len() < HELD / 2 || self.rng.bool() {
                held.push_back(self.alloc(cpu)?);
            } else if let Some(block) = held.swap_remove_back(self.rng.usize(..held.len())) {
                self.free(cpu, block);
            }
        }
        Ok(())
    }

    /// Each even CPU only allocates, and the next one only frees. A lone CPU does both.
    fn handoff(&mut self, held: &mut [VecDeque<Block>]) -> Result<()> {
        let cpus = held.len() as u32;
        for (producer, queue) in (0..).zip(held).step_by(2) {
            queue.push_back(self.alloc(producer)?);
            let oldest = queue.pop_front().expect("just pushed");
            self.free((producer + 1) % cpus, oldest);
        }
        Ok(())
    }
}

type Step = fn(&mut Simulation, &mut [VecDeque<Block>]) -> Result<()>;

fn locks_per_thousand(layer: Layer, cpus: u32, step: Step) -> Result<f64> {
    let rng = Rng::with_seed(cpus.into());
    let mut simulation = Simulation { kernel: kernel(cpus)?, layer, rng, operations: 0 };
    let fill = |cpu| (0..HELD).map(|_| simulation.alloc(cpu)).collect();
    let mut held: Vec<_> = (0..cpus).map(fill).collect::<Result<_>>()?;
    let (locks, operations) = (cpu::shared_locks(), simulation.operations);
    (0..OPERATIONS_EACH).try_for_each(|_| step(&mut simulation, &mut held))?;
    let (locks, operations) = (cpu::shared_locks() - locks, simulation.operations - operations);
    simulation.kernel.check()?;
    Ok(1000.0 * locks as f64 / operations as f64)
}

pub fn run(contest: &mut Contest<'_>) -> Result<()> {
    let patterns: [(_, Step, _); 2] =
        [("local", Simulation::local, 10.0), ("handoff", Simulation::handoff, 50.0)];
    for (name, layer) in [("frames", Layer::Frames), ("heap", Layer::Heap)] {
        for (pattern, step, limit) in patterns {
            for cpus in CPUS {
                let name = format!("{name}-{pattern}-{cpus}");
                contest.count(Workload::new(name, Unit::Locks, Target::AtMost(limit)), || {
                    Ok(vec![(OURS, locks_per_thousand(layer, cpus, step)?)])
                })?;
            }
        }
    }
    let (frames, heap) = kernel(64)?.cache_capacity();
    for (name, capacity) in [("frames-caches-64", frames), ("heap-caches-64", heap)] {
        let workload = Workload::new(name, Unit::Bytes, Target::None);
        contest.count(workload, || Ok(vec![(OURS, capacity.get() as f64)]))?;
    }
    Ok(())
}
