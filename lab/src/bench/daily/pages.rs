//! `fork` and `process-life`: the pages of a process, on a PC with 4 GiB.
//!
//! Framewright has 3 GiB below the PCI hole and 1 GiB above it. It takes high memory first, so
//! enough of that is held back for half of the process to land on each side. The peers have as many
//! frames and hold back as many, but in one range, which can only help them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering, fence};

use anyhow::Result;
use fastrand::Rng;
use framewright::{Config, GIB, Lifetime, PhysAddr, PhysRange, map::Region};
use spin::mutex::SpinMutex;

use super::{Row, SEED, STEPS, rows, sizes};
use crate::bench::contest::{Contest, Entrant};
use crate::bench::frames::{self, FRAME_SIZE, FRAMES, Frame, peers};
use crate::bench::report::OURS;
use crate::bench::timing::{Lane, Outcome, Stop, on_threads, time};
use crate::cpu::{self, Shared};
use crate::ram::Ram;

const ENTRIES_IN_A_TABLE: usize = 512;
const FRAMES_ABOVE_THE_HOLE: u32 = 1 << 18;

/// The calls behind which every allocator is timed.
trait Pages: Send + Sync {
    /// A page whose references are not counted, unless the allocator always counts them.
    fn alloc(&self) -> Option<PhysAddr>;

    /// # Safety
    ///
    /// `page` came from `alloc` and is freed once.
    unsafe fn free(&self, page: PhysAddr);

    /// # Safety
    ///
    /// As for `free`, for each of `pages`.
    unsafe fn free_batch(&self, pages: &[PhysAddr]);

    /// A page with one reference.
    fn alloc_counted(&self) -> Option<PhysAddr>;

    /// # Safety
    ///
    /// The caller has a reference to `page`.
    unsafe fn share(&self, page: PhysAddr) -> Option<()>;

    /// # Safety
    ///
    /// The caller has a reference to `page`, and gives it up.
    unsafe fn unshare(&self, page: PhysAddr);

    /// Looks the allocator over after a run.
    fn check(&self) -> Result<(), Stop> {
        Ok(())
    }
}

/// Starts a fresh allocator for so many CPUs.
type Start = fn(usize) -> Result<Arc<dyn Pages>, Stop>;

struct Ours<const MOVABLE: bool> {
    frames: framewright::Frames<Shared>,
    _memory: [Ram; 2],
}

impl<const MOVABLE: bool> Ours<MOVABLE> {
    /// The metadata lies outside the RAM, as the peers' does, so all have as many frames.
    fn start(cpus: usize) -> Result<Arc<dyn Pages>, Stop> {
        let ram = Ram::sparse(5 * GIB, 4096).map_err(Stop::broken)?;
        let ranges = [PhysRange::at(0, 3 * GIB), PhysRange::at(4 * GIB, GIB)];
        let regions = &mut ranges.map(Region::usable);
        let config = Config::new(ram.start().as_ptr()).cpus(cpus);
        let needed = framewright::Frames::<Shared>::metadata_needed(regions, &config);
        let metadata = Ram::touched(needed).map_err(Stop::broken)?;
        let config = config.metadata(metadata.range().as_ptr());
        let this = Arc::new(Self { frames: framewright::Frames::new(), _memory: [ram, metadata] });
        // SAFETY: both ranges are this allocator's alone, and are dropped after it.
        unsafe { this.frames.init(regions, config) }.map_err(Stop::broken)?;
        Ok(this)
    }
}

impl<const MOVABLE: bool> Pages for Ours<MOVABLE> {
    fn alloc(&self) -> Option<PhysAddr> {
        if MOVABLE {
            self.frames.request(1).lifetime(Lifetime::Movable).alloc_raw().ok()
        } else {
            self.frames.alloc().ok().map(|run| run.into_raw())
        }
    }

    unsafe fn free(&self, page: PhysAddr) {
        // SAFETY: the caller holds the frames, and gives them up. A refusal is counted, and `check` looks at the count.
        let _ = unsafe { self.frames.free(page, 1) };
    }

    unsafe fn free_batch(&self, pages: &[PhysAddr]) {
        // SAFETY: the caller holds the frames, and gives them up. A refusal is counted, and `check` looks at the count.
        let _ = unsafe { self.frames.free_batch(pages, 1) };
    }

    fn alloc_counted(&self) -> Option<PhysAddr> {
        self.alloc()
    }

    unsafe fn share(&self, page: PhysAddr) -> Option<()> {
        // SAFETY: the caller holds a reference to the page.
        unsafe { self.frames.share(page) }.ok()
    }

    unsafe fn unshare(&self, page: PhysAddr) {
        // SAFETY: the caller holds the frames, and gives them up. A refusal is counted, and `check` looks at the count.
        let _ = unsafe { self.frames.free(page, 1) };
    }

    fn check(&self) -> Result<(), Stop> {
        frames::ours::check(&self.frames)
    }
}

/// A frame allocator behind a spin lock, beside a bare array of reference counts.
struct Peer<A> {
    frames: SpinMutex<A>,
    counts: Vec<AtomicU32>,
}

impl<A: frames::Frames + Default + 'static> Peer<A> {
    fn start(_: usize) -> Result<Arc<dyn Pages>, Stop> {
        let counts = (0..FRAMES).map(|_| AtomicU32::new(0)).collect();
        Ok(Arc::new(Self { frames: A::default().into(), counts }))
    }
}

impl<A> Peer<A> {
    #[inline(always)]
    fn count(&self, page: PhysAddr) -> &AtomicU32 {
        &self.counts[(page.get() / FRAME_SIZE) as usize]
    }
}

impl<A: frames::Frames> Pages for Peer<A> {
    fn alloc(&self) -> Option<PhysAddr> {
        self.frames.lock().alloc().map(Frame::address)
    }

    unsafe fn free(&self, page: PhysAddr) {
        // SAFETY: the caller holds the frames, and gives them up.
        unsafe { self.frames.lock().free(Frame::at(page)) }
    }

    unsafe fn free_batch(&self, pages: &[PhysAddr]) {
        let mut frames = self.frames.lock();
        // SAFETY: the caller holds the frames, and gives them up.
        pages.iter().for_each(|&page| unsafe { frames.free(Frame::at(page)) });
    }

    fn alloc_counted(&self) -> Option<PhysAddr> {
        self.alloc().inspect(|&page| self.count(page).store(1, Ordering::Relaxed))
    }

    unsafe fn share(&self, page: PhysAddr) -> Option<()> {
        self.count(page).fetch_add(1, Ordering::Relaxed);
        Some(())
    }

    unsafe fn unshare(&self, page: PhysAddr) {
        // The orderings are `Arc`'s: the last holder sees what the others wrote.
        if self.count(page).fetch_sub(1, Ordering::Release) == 1 {
            fence(Ordering::Acquire);
            // SAFETY: that was the last reference.
            unsafe { self.free(page) };
        }
    }
}

/// The virtual pages of a process, in the order in which it first touches them.
struct Faults(Vec<u32>);

impl Faults {
    fn new(pages: u32) -> Self {
        let mut order: Vec<u32> = (0..pages).collect();
        Rng::with_seed(SEED).shuffle(&mut order);
        Self(order)
    }

    /// How often a run repeats its work on the whole process.
    fn repeats(&self) -> usize {
        (STEPS as usize).div_ceil(self.0.len())
    }
}

/// One thread's process.
struct Process {
    pages: Arc<dyn Pages>,
    /// The page table: the frame behind each virtual page.
    table: Vec<PhysAddr>,
}

impl Process {
    /// Faults in every page with a counted reference, as the parent of a `fork` has done.
    fn populate(&mut self, Faults(order): &Faults) -> Option<()> {
        for &page in order {
            self.table[page as usize] = self.pages.alloc_counted()?;
        }
        Some(())
    }

    fn fork(&mut self, faults: &Faults, lane: Lane<'_>) -> Outcome {
        let (pages, table) = lane.ready((&*self.pages, &self.table[..]));
        time(faults.repeats() * table.len(), || {
            (0..faults.repeats()).try_for_each(|_| {
                // SAFETY: the parent's reference lasts for the whole run.
                lane.deadline.each(table, |&page| unsafe { pages.share(page) })?;
                lane.deadline.each(table, |&page| {
                    // SAFETY: this gives up the reference that was just made.
                    unsafe { pages.unshare(page) };
                    Some(())
                })
            })
        })
    }

    fn live(&mut self, faults: &Faults, batched: bool, lane: Lane<'_>) -> Outcome {
        let (pages, table) = lane.ready((&*self.pages, &mut self.table[..]));
        time(faults.repeats() * table.len(), || {
            (0..faults.repeats()).try_for_each(|_| {
                lane.deadline.each(&faults.0[..], |&page| {
                    pages.alloc().map(|frame| table[page as usize] = frame)
                })?;
                if batched {
                    for leaf in table.chunks(ENTRIES_IN_A_TABLE) {
                        // SAFETY: every entry was just filled, and is visited once.
                        unsafe { pages.free_batch(leaf) };
                    }
                    return Ok(());
                }
                lane.deadline.each(&*table, |&page| {
                    // SAFETY: every entry was just filled, and is visited once.
                    unsafe { pages.free(page) };
                    Some(())
                })
            })
        })
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Work {
    Fork,
    Life,
    /// The exit frees the pages of each page table in one call.
    BatchedLife,
}

/// The kind of process that a row has.
#[derive(Clone, Copy)]
struct Setting {
    ours: Start,
    /// In pages.
    size: u32,
    across_the_hole: bool,
}

fn enter(contest: &mut Contest<'_>, rows: [Row; 2], setting: Setting, work: Work) -> Result<()> {
    let Setting { ours, size, across_the_hole } = setting;
    let mut entrants: Vec<Entrant<Start>> = vec![
        Entrant { name: OURS, start: ours },
        Entrant { name: "buddy_system_allocator", start: Peer::<peers::Buddy>::start },
        Entrant { name: "bitmap-allocator", start: Peer::<peers::Bitmap>::start },
    ];
    // A `fork` never reaches the peer behind the counts, so two of them are plenty.
    if work != Work::Fork {
        entrants.push(Entrant { name: "free-list", start: Peer::<peers::FreeList>::start });
    }
    for Row { workload, threads } in rows {
        let faults = || Ok(Faults::new(size));
        contest.run(workload, &entrants, faults, |start, faults, deadline| {
            cpu::run_on(0);
            let pages = start(threads as usize)?;
            if across_the_hole {
                let held_back = (FRAMES_ABOVE_THE_HOLE - threads * size / 2) as usize;
                deadline.each(0..held_back, |_| pages.alloc().map(drop))?;
            }
            let table = vec![PhysAddr::new(u64::MAX); size as usize];
            let process = |_| Box::new(Process { pages: Arc::clone(&pages), table: table.clone() });
            let mut processes: Vec<_> = (0..threads).map(process).collect();
            if work == Work::Fork {
                // One after the other, so that two processes' counts do not share cache lines.
                for (cpu, process) in (0..).zip(&mut processes) {
                    cpu::run_on(cpu);
                    process.populate(faults).ok_or(Stop::OutOfMemory)?;
                }
            }
            let figure = on_threads(&mut processes, deadline, &|process, lane| match work {
                Work::Fork => process.fork(faults, lane),
                Work::Life => process.live(faults, false, lane),
                Work::BatchedLife => process.live(faults, true, lane),
            })?;
            pages.check().map(|()| figure)
        })?;
    }
    Ok(())
}

pub fn run(contest: &mut Contest<'_>) -> Result<()> {
    let plain = Setting { ours: Ours::<false>::start, size: 16_384, across_the_hole: true };
    for (name, work, targets) in [
        ("fork", Work::Fork, [0.7, 0.7]),
        ("process-life", Work::Life, [1.8, 5.0]),
        ("process-life-batch", Work::BatchedLife, [1.8, 5.0]),
    ] {
        for (suffix, size) in sizes([plain.size, 512, 131_072]) {
            let is_large = size > plain.size && work != Work::Fork;
            let targets = if is_large { [1.4, targets[1]] } else { targets };
            enter(contest, rows(name, suffix, Some(targets)), Setting { size, ..plain }, work)?;
        }
        let one_zone = Setting { across_the_hole: false, ..plain };
        enter(contest, rows(name, "-one-zone", Some(targets)), one_zone, work)?;
        let movable = Setting { ours: Ours::<true>::start, ..plain };
        enter(contest, rows(name, "-movable", Some(targets)), movable, work)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_lies_on_both_sides_of_the_hole() {
        let pages = Ours::<false>::start(1).unwrap();
        assert!((0..FRAMES_ABOVE_THE_HOLE - 2048).all(|_| pages.alloc().is_some()));
        let mut process = Process { pages, table: vec![PhysAddr::new(0); 4096] };
        process.populate(&Faults::new(4096)).unwrap();
        let above = process.table.iter().filter(|page| page.get() >= 4 << 30).count();
        assert!((1024..3072).contains(&above), "{above}");
    }

    #[test]
    fn a_peer_frees_a_page_with_its_last_reference() {
        let pages = Peer::<peers::Bitmap>::start(1).unwrap();
        let page = pages.alloc_counted().unwrap();
        // SAFETY: two references are made, and two given up.
        unsafe {
            pages.share(page).unwrap();
            pages.unshare(page);
            assert_ne!(pages.alloc(), Some(page));
            pages.unshare(page);
        }
        assert_eq!(pages.alloc(), Some(page));
    }
}
