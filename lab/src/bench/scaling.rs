//! The `scaling` group: how often CPUs take a lock that they share.
//!
//! One thread plays all the CPUs in turn, so the counts are exact and need no more cores. An
//! operation is one allocation or one free; for reference counts, one share or one drop.

use std::alloc::{GlobalAlloc, Layout};
use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::ptr::NonNull;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use framewright::{Bytes, Cache, GIB, Memory, Object, PhysAddr, PhysRange, map::Region};

use super::contest::{Contest, Workload};
use super::report::{OURS, Target, Unit};
use crate::cpu::{self, Counted};
use crate::direct_map::DirectMap;
use crate::replay::player::FRAME_SIZE;

const CPUS: [u32; 7] = [1, 2, 4, 8, 16, 32, 64];
const OPERATIONS_EACH: u32 = 20_000;
/// The pages of each CPU's process, to which it makes references.
const PAGES_EACH: usize = 256;
/// In frames: 64 MiB, which no load comes near, so the hook has no reason to run.
const WATERMARK: u64 = 16_384;

type KernelObject = [u64; 24];

/// What the CPUs allocate.
#[derive(Clone)]
enum Load {
    Frames,
    Heap(RangeInclusive<usize>),
    Typed,
    References,
}

impl Load {
    /// About how many blocks each CPU holds, or each producer has under way.
    fn held(&self) -> usize {
        match self {
            Self::Heap(sizes) if *sizes.end() > 4096 => 200,
            _ => 1000,
        }
    }
}

enum Block {
    /// A frame, or one reference to it.
    Frame(PhysAddr),
    Heap(NonNull<u8>, Layout),
    Typed(Object<KernelObject, Counted>),
}

/// Its blocks must be dropped before it is, since their memory goes with it.
struct Simulation {
    memory: &'static Memory<Counted, 0>,
    cache: &'static Cache<KernelObject, Counted>,
    _direct_map: DirectMap,
    load: Load,
    /// `PAGES_EACH` for each CPU, if the load is references.
    pages: Vec<PhysAddr>,
    rng: Rng,
    operations: u64,
}

impl Simulation {
    fn new(load: Load, cpus: u32) -> Result<Self> {
        let regions = &mut [Region::usable(PhysRange::at(0, 4 * GIB))];
        let direct_map = DirectMap::new(regions, Bytes::new(FRAME_SIZE))?;
        // A cache and its frames must never move, so each simulation leaks its own two records.
        let memory: &'static Memory<Counted, 0> = Box::leak(Box::default());
        cpu::run_on(0);
        // SAFETY: the direct map covers the regions, and the allocator is not used once it is gone.
        unsafe { memory.init(regions, direct_map.config().cpus(cpus as usize)) }?;
        let cache = Box::leak(Box::new(Cache::new("object", memory.frames())));
        let mut pages = Vec::new();
        if matches!(load, Load::References) {
            pages.resize(cpus as usize * PAGES_EACH, PhysAddr::new(0));
            memory.frames().request(1).alloc_batch(&mut pages)?;
        }
        let rng = Rng::with_seed(cpus.into());
        Ok(Self { memory, cache, _direct_map: direct_map, load, pages, rng, operations: 0 })
    }

    fn alloc(&mut self, cpu: u32) -> Result<Block> {
        self.operations += 1;
        cpu::run_on(cpu);
        Ok(match &self.load {
            Load::Frames => Block::Frame(self.memory.frames().request(1).alloc_raw()?),
            Load::Heap(sizes) => {
                let layout = Layout::from_size_align(self.rng.usize(sizes.clone()), 8)?;
                // SAFETY: no load has blocks of zero bytes.
                let block = NonNull::new(unsafe { self.memory.alloc(layout) });
                Block::Heap(block.context("out of memory")?, layout)
            }
            Load::Typed => Block::Typed(self.cache.alloc([0; 24])?),
            Load::References => {
                let page = self.pages[cpu as usize * PAGES_EACH + self.rng.usize(..PAGES_EACH)];
                // SAFETY: `pages` keeps its own reference for good.
                unsafe { self.memory.frames().share(page) }?;
                Block::Frame(page)
            }
        })
    }

    fn free(&mut self, cpu: u32, block: Block) -> Result<()> {
        self.operations += 1;
        cpu::run_on(cpu);
        match block {
            // SAFETY: only `alloc` makes a `Block`, and this consumes it.
            Block::Frame(start) => unsafe { self.memory.frames().free(start, 1) }?,
            // SAFETY: likewise.
            Block::Heap(block, layout) => unsafe { self.memory.dealloc(block.as_ptr(), layout) },
            Block::Typed(object) => drop(object),
        }
        Ok(())
    }

    /// Each CPU tosses a coin: it allocates, or frees a random block of its own.
    fn local(&mut self, held: &mut [VecDeque<Block>]) -> Result<()> {
        for (cpu, held) in (0..).zip(held) {
            if held.len() < self.load.held() / 2 || self.rng.bool() {
                held.push_back(self.alloc(cpu)?);
            } else if let Some(block) = held.swap_remove_back(self.rng.usize(..held.len())) {
                self.free(cpu, block)?;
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
            self.free((producer + 1) % cpus, oldest)?;
        }
        Ok(())
    }
}

type Step = fn(&mut Simulation, &mut [VecDeque<Block>]) -> Result<()>;

fn locks_per_thousand(load: Load, watermark: bool, cpus: u32, step: Step) -> Result<f64> {
    let each = load.held();
    let mut simulation = Simulation::new(load, cpus)?;
    let memory = simulation.memory;
    if watermark {
        memory.frames().set_watermark(WATERMARK, |_| {});
    }
    let fill = |cpu| (0..each).map(|_| simulation.alloc(cpu)).collect();
    let mut held: Vec<_> = (0..cpus).map(fill).collect::<Result<_>>()?;
    let (locks, operations) = (cpu::shared_locks(), simulation.operations);
    (0..OPERATIONS_EACH).try_for_each(|_| step(&mut simulation, &mut held))?;
    let (locks, operations) = (cpu::shared_locks() - locks, simulation.operations - operations);
    ensure!(memory.frames().stats().misuses == 0, "a valid free was refused");
    memory.validate()?;
    Ok(1000.0 * locks as f64 / operations as f64)
}

pub fn run(contest: &mut Contest<'_>) -> Result<()> {
    let at_most = Target::AtMost;
    // With the targets of `local` and `handoff`.
    let loads = [
        ("frames", Load::Frames, [at_most(10.0), at_most(50.0)]),
        ("heap", Load::Heap(8..=512), [at_most(10.0), at_most(50.0)]),
        ("typed", Load::Typed, [at_most(50.0), Target::None]),
        ("references", Load::References, [at_most(50.0), Target::None]),
        ("packets", Load::Heap(1024..=4096), [at_most(50.0), Target::None]),
        ("buffers", Load::Heap(1024..=65_536), [at_most(50.0), Target::None]),
    ];
    let patterns: [(_, Step); 2] = [("local", Simulation::local), ("handoff", Simulation::handoff)];
    for (watermark, suffix) in [(false, ""), (true, "-watermark")] {
        for (name, load, targets) in &loads {
            for ((pattern, step), &target) in patterns.into_iter().zip(targets) {
                for cpus in CPUS {
                    let name = format!("{name}{suffix}-{pattern}-{cpus}");
                    contest.count(Workload::new(name, Unit::Locks, target), || {
                        Ok(vec![(OURS, locks_per_thousand(load.clone(), watermark, cpus, step)?)])
                    })?;
                }
            }
        }
    }
    let simulation = Simulation::new(Load::Frames, 64)?;
    let frames = simulation.memory.frames().stats().cache_capacity.get() * Bytes::new(FRAME_SIZE);
    let heap = simulation.memory.stats().cache_capacity;
    for (name, capacity) in [("frames-caches-64", frames), ("heap-caches-64", heap)] {
        let workload = Workload::new(name, Unit::Bytes, Target::None);
        contest.count(workload, || Ok(vec![(OURS, capacity.get() as f64)]))?;
    }
    Ok(())
}
