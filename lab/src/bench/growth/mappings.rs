//! The kernel's address space with many mappings. The page tables are one flat array and a flush does
//! nothing, so the figures are those of finding and releasing ranges.

use anyhow::Result;
use fastrand::Rng;
use framewright::paging::{Page, PageSizes, Stale, Tlb, VirtAddr};
use framewright::platform::{BootCpu, Platform};
use framewright::vm::{Access, KernelSpace, MapFailure, Mapping, PageMapper, SpareTables};
use framewright::{Bytes, Config, Frames, GIB, KIB, MIB, PhysAddr, PhysRange, map::Region};

use super::{ALONE, timed};
use crate::bench::contest::{Contest, Workload};
use crate::bench::report::{OURS, Target, Unit};
use crate::bench::timing::{Deadline, Outcome, Stop, time};
use crate::ram::Ram;

const PAGE: Bytes = Bytes::new(4 * KIB.get());
const ADDRESSES: Bytes = Bytes::new(4 * GIB.get());
const STEPS: usize = 100_000;

/// The memory behind each page from address 0.
struct Flat(Vec<Option<PhysAddr>>);

impl Flat {
    fn entry(&mut self, address: VirtAddr) -> &mut Option<PhysAddr> {
        &mut self.0[(address.get() / PAGE.get()) as usize]
    }
}

// SAFETY: no CPU uses a mapping.
unsafe impl PageMapper for Flat {
    fn levels(&self) -> PageSizes {
        PageSizes::new(&[PAGE, ADDRESSES]).expect("both are powers of two")
    }

    unsafe fn map(&mut self, page: Page, _: Access, _: &mut SpareTables) -> Result<(), MapFailure> {
        self.entry(page.virt).replace(page.phys).map_or(Ok(()), |_| Err(MapFailure::Occupied))
    }

    fn translate(&mut self, address: VirtAddr) -> Option<PhysRange> {
        self.entry(address).map(|memory| PhysRange::at(memory, PAGE))
    }

    unsafe fn unmap(&mut self, page: Page) {
        *self.entry(page.virt) = None;
    }
}

struct NoTlb;

// SAFETY: `SMP` is set, and there are no handlers.
unsafe impl Platform for NoTlb {
    type Cpus = BootCpu;

    fn masked<R>(work: impl FnOnce() -> R) -> R {
        work()
    }
}

// SAFETY: no CPU uses a mapping.
unsafe impl Tlb for NoTlb {
    fn flush_here(_: Stale<'_>) {}
}

/// A space lasts as long as the process, as a kernel's does, so one serves every round of a row.
struct Space {
    frames: &'static Frames<NoTlb>,
    space: &'static KernelSpace<NoTlb>,
}

impl Space {
    fn new() -> Result<Self> {
        let ram = Box::leak(Box::new(Ram::touched(32 * MIB)?));
        let frames: &Frames<NoTlb> = Box::leak(Box::default());
        let space = Box::leak(Box::new(KernelSpace::new(frames)));
        let tables = Flat(vec![None; (ADDRESSES.get() / PAGE.get()) as usize]);
        let map = &mut [Region::usable(PhysRange::at(0, 32 * MIB))];
        // SAFETY: the RAM is the allocator's alone and is never dropped. No mapping is ever used.
        unsafe {
            frames.init(map, Config::new(ram.start().as_ptr()))?;
            space.init(0, ADDRESSES, tables)?;
        }
        Ok(Self { frames, space })
    }

    fn map(&self, pages: u64) -> Option<Mapping<'static>> {
        // SAFETY: no mapping is ever used.
        unsafe { self.space.map_device(PhysRange::at(GIB, pages * PAGE)) }.ok()
    }

    fn fill(&self, count: usize, mut pages: impl FnMut() -> u64) -> Vec<Option<Mapping<'static>>> {
        (0..count).map(|_| self.map(pages())).collect()
    }

    fn holds(&self, live: usize) -> Result<(), Stop> {
        let found = self.space.stats().mappings;
        if found == live as u64 { Ok(()) } else { Err(Stop::broken(format!("{found} mappings"))) }
    }

    /// Replaces a random mapping by one of 1 to 8 pages.
    fn churn(&self, live: usize, by: Deadline) -> Outcome {
        let mut rng = Rng::with_seed(0);
        let mut mappings = self.fill(live, || rng.u64(1..=8));
        let figure = time(STEPS, || {
            by.each(0..STEPS, |_| {
                let slot = &mut mappings[rng.usize(..live)];
                *slot = None;
                *slot = Some(self.map(rng.u64(1..=8))?);
                Some(())
            })
        })?;
        self.holds(live).map(|()| figure)
    }

    /// Makes and drops a mapping that fits in none of the gaps between the others, which is the worst
    /// case of a search through a list.
    fn search(&self, live: usize, by: Deadline) -> Outcome {
        let (mut gaps, mut mappings) = (Vec::new(), Vec::new());
        for _ in 0..live / 2 {
            gaps.push(self.map(1));
            mappings.extend(self.fill(2, || 1));
        }
        drop(gaps);
        let figure = time(STEPS, || by.each(0..STEPS, |_| self.map(2).map(drop)))?;
        self.holds(live).map(|()| figure)
    }
}

pub fn run(contest: &mut Contest<'_>, live: usize) -> Result<()> {
    type Play = fn(&Space, usize, Deadline) -> Outcome;
    for (name, play) in [("churn", Space::churn as Play), ("search", Space::search)] {
        let workload = timed(format!("mappings-{name}-{live}"));
        contest.run(workload, ALONE, Space::new, |(), space, by| play(space, live, by))?;
    }
    let memory = Workload::new(format!("mappings-memory-{live}"), Unit::BytesEach, Target::None);
    contest.count(memory, || {
        let space = Space::new()?;
        space.frames.drain();
        let free = space.frames.stats().free;
        let _mappings = space.fill(live, || 1);
        anyhow::ensure!(space.holds(live).is_ok(), "out of memory");
        let taken = (free - space.frames.stats().free).get() * PAGE;
        Ok(vec![(OURS, taken.get() as f64 / live as f64)])
    })
}
