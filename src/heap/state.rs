//! The heap's own state, and the work on all of it: drains, ticks, figures and checks. It lies in frames taken
//! at start-up, so its size follows the machine's and its address stays the same when a `Memory` is moved.

use core::alloc::Layout;
use core::ptr::NonNull;

use super::class::{Class, RUN, SPAN};
use super::cpu_cache::{BINS, CpuCache, DEPTH};
use super::medium::Medium;
use super::medium_lists::MediumLists;
use super::span::LONGEST_SPAN;
use super::{HeapStats, TierStats};
use crate::base::carver::{Blank, Carver};
use crate::frames::{Effort, PageSource, ShrinkRequest, Shrinker, ShrinkerKind};
use crate::platform::{Cpus, Platform};
use crate::slab::{Budget, Depot, Depots, Groups, Owner, PeakCounter, Ring, SlabDepot, SlabLists};
use crate::slab::{Slab, SlabStats, Slabs, Slot, Spec, State, Supply};
use crate::sync::Ordering::Relaxed;
use crate::sync::{AtomicU8, CpuSlot, Lock, Magazine, Padded};
use crate::{Bytes, Corruption};

/// CPUs share their caches if each would have less RAM than this.
const RAM_PER_CPU: usize = 2 << 20;
const RAM_PER_DEPOT: usize = 64 << 20;
const MOST_DEPOTS: usize = 64;
/// Bins of larger blocks are seldom full.
const LARGEST_SHELVED: usize = 4096;

#[repr(C)]
pub(super) struct HeapState<P: Platform> {
    /// First, so that a pointer to it is a pointer to the state.
    shrinker: Shrinker<P>,
    /// One for each of the budget's CPUs, and then a shelf for each depot if the machine has room for those.
    cpus: NonNull<[CpuSlot<CpuCache, P>]>,
    /// One less than the budget's CPUs.
    mask: usize,
    /// For each of those, whether it may hold anything. It changes under that lock, and lets a drain pass by.
    in_use: NonNull<[AtomicU8]>,
    /// A row for each small class, and then one for the records of runs if a row has several depots.
    small: NonNull<[SlabDepot<P>]>,
    medium: NonNull<[Depot<MediumLists, P>]>,
    pub(super) budget: Budget,
    pub(super) groups: Groups,
    /// The most bytes in the bins of one CPU, in the empty spans and freed runs of one depot, and in a span.
    pub(super) binned: usize,
    pub(super) keep: usize,
    pub(super) span: usize,
    size: usize,
    /// Counts the bytes that the depots have handed out.
    counter: Padded<PeakCounter>,
    /// The same for the records of runs, which are no part of the peak.
    record_counter: Padded<PeakCounter>,
    failures: Lock<u64, P>,
    #[cfg(feature = "debug")]
    pub(super) ledger: Lock<crate::debug::Ledger, P>,
}

/// A heap, with the frames that it was built on.
pub(crate) struct KernelHeap<'a, P: Platform> {
    pub(super) state: &'a HeapState<P>,
    pub(super) pages: PageSource<'a, P>,
}

impl<P: Platform> Clone for KernelHeap<'_, P> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<P: Platform> Copy for KernelHeap<'_, P> {}

/// Frames set aside for a heap's state.
pub(crate) struct HeapPlacement {
    start: NonNull<u8>,
    frames: usize,
    budget: Budget,
}

impl HeapPlacement {
    /// Takes frames for a heap on platform `P`: about a two-hundredth of RAM at most, unless the smallest state
    /// is more than that. On failure, gives that smallest size.
    pub(crate) fn alloc<P: Platform, Q: Platform>(pages: PageSource<'_, Q>) -> Result<Self, Bytes> {
        let mut budget = Budget::of(pages);
        loop {
            budget.cpus = budget.cpus.min(1 << (budget.ram / RAM_PER_CPU).max(1).ilog2());
            let carver = &mut Carver::measuring();
            // SAFETY: nothing is written.
            unsafe { Self::carve::<P>(budget, carver, None) };
            let frames = (carver.used() as usize).div_ceil(P::FRAME_SIZE);
            match pages.alloc_run(frames, Carver::ALIGN, false, Effort::Permanent) {
                Some(start) => return Ok(Self { start, frames, budget }),
                None if budget.ram < RAM_PER_CPU / 4 => {
                    return Err(Bytes::from_usize(frames * P::FRAME_SIZE));
                }
                // No run is that long, so plan for a smaller machine.
                None => budget.ram /= 4,
            }
        }
    }

    /// Lays out the state. Given the `size` of real memory behind the carver, also writes it.
    ///
    /// # Safety
    /// That memory is the caller's, and lasts as long as the heap.
    unsafe fn carve<P: Platform>(
        budget: Budget,
        carver: &mut Carver,
        size: Option<usize>,
    ) -> NonNull<HeapState<P>> {
        let (groups, ram) = (budget.groups(RAM_PER_DEPOT, MOST_DEPOTS), budget.ram);
        let binned = if P::CPU_CACHES { (ram / 16 / budget.cpus).min(16 << 20) } else { 0 };
        let depth = if binned < 96 << 10 { 0 } else { (binned >> 15).min(DEPTH) };
        let has_shelves = depth != 0 && budget.cpus > 1 && ram >= RAM_PER_DEPOT / 2;
        let caches = budget.cpus + if has_shelves { groups.len } else { 0 };
        let state = carver.table::<HeapState<P>>(1).cast();
        let cpus = carver.table::<CpuSlot<CpuCache, P>>(caches as u64);
        let in_use = carver.table::<AtomicU8>(caches as u64);
        let rows = Class::SMALL_END - usize::from(groups.len == 1);
        let small = carver.table::<SlabDepot<P>>((rows * groups.len) as u64);
        let medium = carver.table::<Depot<MediumLists, P>>(groups.len as u64);
        // A shelf has room for two whole bins.
        let mut slots =
            carver.table::<Slot>(((2 * caches - budget.cpus) * BINS * depth) as u64).cast::<Slot>();
        let Some(size) = size else { return state };
        // SAFETY: each table is new and has that many places. An assignment has nothing to drop, and unlike
        // `write` takes no copy of a constant on the stack.
        unsafe {
            for cpu in 0..caches {
                let cache = cpus.cast::<CpuSlot<CpuCache, P>>().add(cpu).as_ptr();
                *cache = const { Padded(Lock::new(CpuCache::BLANK)) };
                let depth = if cpu < budget.cpus { depth } else { 2 * depth };
                for bin in &mut (*cache).0.get_mut().bins {
                    *bin = Magazine::new(NonNull::slice_from_raw_parts(slots, depth));
                    slots = slots.add(depth);
                }
                in_use.cast().add(cpu).write(AtomicU8::new(0));
            }
            for index in 0..small.len() {
                *small.cast::<SlabDepot<P>>().add(index).as_ptr() =
                    const { Depot::new(SlabLists::NONE) };
            }
            for index in 0..medium.len() {
                *medium.cast::<Depot<_, P>>().add(index).as_ptr() =
                    const { Depot::new(MediumLists::NONE) };
            }
            state.write(HeapState {
                shrinker: Shrinker::new(ShrinkerKind::Heap, KernelHeap::on_shrink),
                cpus,
                mask: budget.cpus - 1,
                in_use,
                small,
                medium,
                budget,
                groups,
                binned: if depth == 0 { 0 } else { binned },
                keep: (ram / if ram < 64 << 20 { 64 } else { 10 } / groups.len).min(64 << 20),
                span: (ram / 32).min(LONGEST_SPAN),
                size,
                counter: Padded(PeakCounter::new()),
                record_counter: Padded(PeakCounter::new()),
                failures: Lock::new(0),
                #[cfg(feature = "debug")]
                ledger: Lock::new(crate::debug::Ledger::EMPTY),
            });
        }
        state
    }

    /// Builds the heap, and returns the pointer for [`KernelHeap::at`]. A free of an address near one of
    /// `outsiders` may be looked up at any time, though it is not the heap's.
    ///
    /// # Safety
    /// This was taken for this platform from `pages`, or from the frames that they adopted.
    pub(crate) unsafe fn build<P: Platform>(
        self,
        pages: PageSource<'_, P>,
        outsiders: [usize; 2],
    ) -> NonNull<()> {
        let supply = Supply::of(pages);
        supply.pin(self.start.addr().get());
        supply.admit(outsiders);
        // SAFETY: the frames are as long as was measured, and are never freed now.
        unsafe {
            let carver = &mut Carver::new(pages.pointer(self.start.addr().get()));
            let state = Self::carve::<P>(self.budget, carver, Some(self.frames * P::FRAME_SIZE));
            pages.register(state.cast());
            state.cast()
        }
    }

    /// # Safety
    /// This was taken from `pages`.
    pub(crate) unsafe fn free<Q: Platform>(self, pages: PageSource<'_, Q>) {
        // SAFETY: the run is ours, and no heap was built in it.
        unsafe { Supply::of(pages).free_frames(self.start, self.frames) };
    }
}

impl<'a, P: Platform> KernelHeap<'a, P> {
    /// # Safety
    /// `state` is from [`HeapPlacement::build`] on `pages`.
    #[inline]
    pub(crate) unsafe fn at(state: NonNull<()>, pages: PageSource<'a, P>) -> Self {
        // SAFETY: the state lasts as long as the frames.
        Self { state: unsafe { state.cast().as_ref() }, pages }
    }

    /// A CPU's cache or a shelf, and whether it may hold anything.
    fn cache(self, index: usize) -> (&'a Lock<CpuCache, P>, &'a AtomicU8) {
        // SAFETY: `carve` wrote both tables.
        unsafe { (&self.state.cpus.as_ref()[index], &self.state.in_use.as_ref()[index]) }
    }

    /// Runs `work` on the running CPU's cache, under its lock.
    #[inline(always)]
    pub(super) fn with_own_cpu<R>(self, work: impl FnOnce(&mut CpuCache) -> R) -> R {
        let index = P::Cpus::id().slot(self.state.mask);
        // SAFETY: `carve` wrote the table, which is longer than the mask.
        unsafe { self.state.cpus.as_ref().get_unchecked(index) }.with_own(work)
    }

    /// As `with_own_cpu`, for work that may add to the cache. It gets none while a request is about to fail.
    #[inline]
    pub(super) fn with_open_cpu<R>(self, work: impl FnOnce(Option<&mut CpuCache>) -> R) -> R {
        self.with_open(P::Cpus::id().slot(self.state.mask), self.state.binned, work)
    }

    /// The most bytes on a shelf.
    fn shelved(self) -> usize {
        self.state.binned >> u8::from(self.state.groups.len == 1)
    }

    /// Runs `work` on a depot's shelf, if it has one for that class that is in use or `is_adding`. A CPU's lock may
    /// be held.
    #[inline]
    pub(super) fn with_shelf<R>(
        self,
        (depot, class): (usize, Class),
        is_adding: bool,
        work: impl FnOnce(&mut CpuCache) -> Option<R>,
    ) -> Option<R> {
        let index = self.state.budget.cpus + depot;
        (index < self.state.cpus.len()
            && class.size() <= LARGEST_SHELVED
            && (is_adding || self.cache(index).1.load(Relaxed) != 0))
            .then_some(())?;
        P::note_shared_lock();
        self.with_open(index, self.shelved(), |shelf| work(shelf?))
    }

    #[inline]
    fn with_open<R>(
        self,
        index: usize,
        limit: usize,
        work: impl FnOnce(Option<&mut CpuCache>) -> R,
    ) -> R {
        let (lock, in_use) = self.cache(index);
        lock.with_own(|cpu| {
            let is_open = P::CPU_CACHES && !self.pages.is_short();
            if is_open && !cpu.is_open {
                (cpu.is_open, cpu.room) =
                    (true, limit.saturating_sub(cpu.binned::<P>(Class::all())));
                in_use.store(1, Relaxed);
            }
            work(is_open.then_some(cpu))
        })
    }

    /// The running CPU's depot, if there is more than one node.
    #[inline]
    pub(super) fn home_among_nodes(self) -> Option<usize> {
        (!self.state.groups.has_one_node()).then(|| self.state.groups.home::<P>())
    }

    #[inline]
    pub(super) fn medium(self) -> Medium<'a, P> {
        // SAFETY: `carve` wrote the table.
        let depots = unsafe { self.state.medium.as_ref() };
        Medium { heap: self, depots: Depots::new(depots, self.state.groups, self.counter()) }
    }

    fn spec(self, class: Class) -> Spec {
        let roomy = Some(self.state.budget.roomy(class.size(), 1024).min(64 << 10));
        Spec { size: class.size(), align: class.align(), owner: Owner(class.index()), roomy }
    }

    /// The most bytes in the empty slabs of one small class in one depot.
    fn small_keep(self) -> usize {
        (self.state.budget.ram >> 11 >> self.state.groups.len.ilog2()).min(4 << 20)
    }

    #[inline]
    pub(super) fn class(self, class: Class) -> Slabs<'a, P> {
        let HeapState { groups, budget, .. } = *self.state;
        // SAFETY: `carve` wrote the table, and that row and the cursors of that number are this class's.
        unsafe {
            let row = &self.state.small.as_ref()[(class.index() - 1) * groups.len..][..groups.len];
            let depots = Depots::new(row, groups, self.counter());
            Slabs::new(
                self.pages,
                self.spec(class),
                depots,
                (self.small_keep(), budget.ram / 2, budget.ram >> 8),
            )
        }
    }

    /// The heap's own cache for the records of runs. With it, CPUs that make runs share no depot.
    fn own_records(self) -> Option<Slabs<'a, P>> {
        let groups = self.state.groups;
        // SAFETY: `carve` wrote the table, and that row is used only here.
        unsafe {
            let row = &self.state.small.as_ref()[(Class::SMALL_END - 1) * groups.len..];
            let depots = || Depots::new(row, groups, &self.state.record_counter);
            (!row.is_empty()).then(|| Supply::of(self.pages).records_in(depots()))
        }
    }

    pub(super) fn run_records(self) -> Slabs<'a, P> {
        self.own_records().unwrap_or_else(|| Supply::of(self.pages).records())
    }

    /// The caches that may hold anything, the shelves last.
    fn cpus_in_use(self) -> impl Iterator<Item = usize> {
        (0..self.state.cpus.len()).filter(move |&index| self.cache(index).1.load(Relaxed) != 0)
    }

    /// Empties a CPU's bins and, unless `bins_only`, its cursors, or lets them decay. It takes the lock for each
    /// class that has something.
    fn shrink_cpu(self, index: usize, is_tick: bool, bins_only: bool) {
        if !P::CPU_CACHES {
            return;
        }
        let ((lock, in_use), medium) = (self.cache(index), self.medium());
        if !is_tick && !bins_only {
            lock.with_own(|cpu| (cpu.is_open, cpu.room) = (false, 0));
        }
        let mut classes = Class::all().filter(|class| !(bins_only && class.is_small()));
        while let Some(class) = lock.with_own(|cpu| {
            let next = classes.find(|&class| match cpu.bin(class) {
                Some(bin) => !bin.is_empty(),
                None => cpu.cursors[class.index()].has_slab(),
            });
            // A CPU that has not opened its cache since this began can only have put back what it took from a bin.
            if next.is_none() && !cpu.is_open && !is_tick && !bins_only {
                cpu.room = 0;
                in_use.store((cpu.binned::<P>(Class::all()) != 0).into(), Relaxed);
            }
            next
        }) {
            let mut spare = Ring::EMPTY;
            if class.is_small() {
                let slabs = self.class(class);
                lock.with_own(|cpu| {
                    slabs.shrink_cursor(&mut cpu.cursors[class.index()], is_tick, &mut spare)
                });
                slabs.release(spare);
            } else {
                lock.with_own(|cpu| {
                    let idle = cpu.bin(class).filter(|_| is_tick).map(Magazine::tick);
                    medium.flush(cpu, class, |all| idle.unwrap_or(all), &mut spare);
                });
                medium.release(spare);
            }
        }
    }

    pub(super) fn empty_bins(self) {
        self.cpus_in_use().for_each(|cpu| self.shrink_cpu(cpu, false, true));
    }

    /// # Safety
    /// `shrinker` is the pointer that `build` registered with `pages`.
    unsafe fn on_shrink(
        shrinker: NonNull<Shrinker<P>>,
        pages: PageSource<'_, P>,
        request: ShrinkRequest,
    ) {
        // SAFETY: the shrinker is the first field of the state.
        let heap = unsafe { KernelHeap::at(shrinker.cast(), pages) };
        if let ShrinkRequest::DrainCpu(cpu) = request {
            return heap.shrink_cpu(cpu.slot(heap.state.mask), false, false);
        }
        let is_tick = matches!(request, ShrinkRequest::Tick);
        #[cfg(feature = "debug")]
        if !is_tick {
            crate::debug::Layer(heap).give_way(1);
        }
        heap.cpus_in_use().for_each(|cpu| heap.shrink_cpu(cpu, is_tick, false));
        Class::all_small().for_each(|class| heap.class(class).shrink(is_tick));
        heap.medium().shrink(is_tick);
        heap.own_records().inspect(|records| records.shrink(false));
        Supply::of(pages).shrink();
    }

    /// Counts a failed request.
    #[cold]
    pub(crate) fn count_failure(self, layout: Layout) {
        Class::small(layout).inspect(|&class| self.class(class).count(1, 1));
        self.state.failures.with(|failures| *failures += 1);
    }

    /// The sum of a figure over all CPUs' caches.
    fn sum(self, figure: impl Fn(&mut CpuCache) -> u64) -> u64 {
        (0..self.state.cpus.len()).map(|cpu| self.cache(cpu).0.with_own(&figure)).sum()
    }

    pub(crate) fn classes(self) -> impl Iterator<Item = SlabStats> {
        Class::all_small().map(move |class| {
            let stats = self.class(class).stats(None);
            let requests = stats.requests + self.sum(|cpu| cpu.cursors[class.index()].requests());
            SlabStats { requests, ..stats }
        })
    }

    pub(crate) fn stats(self) -> HeapStats {
        let HeapState { groups, budget, binned, keep, size, cpus, .. } = *self.state;
        let mut capacity = budget.cpus * binned + (cpus.len() - budget.cpus) * self.shelved();
        let mut slabs = TierStats::default();
        for class in Class::all_small() {
            let stats = self.class(class).stats(None);
            let held = stats.frames.get() * Bytes::from_usize(P::FRAME_SIZE);
            slabs.used = slabs.used + stats.used * stats.size;
            slabs.free = slabs.free + (stats.slots - stats.used) * stats.size;
            slabs.overhead = slabs.overhead + (held - stats.slots * stats.size);
            capacity +=
                budget.cpus * self.spec(class).most_bytes::<P>() + groups.len * self.small_keep();
        }
        let (medium, mut sums) = (self.medium(), [0; 5]);
        for index in 0..groups.len {
            let figures = medium.depots.with(index, |tally, lists| {
                [tally.taken, tally.room, lists.span_bytes, tally.runs, lists.kept_run_bytes]
            });
            sums.iter_mut().zip(figures).for_each(|(sum, figure)| *sum += figure);
        }
        let [chunks, room, span_bytes, runs, kept_runs] = sums.map(Bytes::from_usize);
        let tier = |is_run, taken: Bytes, all: Bytes, overhead| {
            let classes = || Class::all().filter(move |class| class.is_run::<P>() == is_run);
            let in_bins = |cpu: &mut CpuCache| cpu.binned::<P>(classes()) as u64;
            // Other CPUs may have moved blocks between the two readings.
            let used = taken - Bytes::new(self.sum(in_bins)).min(taken);
            TierStats { used, free: all - used, overhead }
        };
        let records =
            Supply::of(self.pages).frames() + self.own_records().map_or(0, |it| it.frames());
        HeapStats {
            slabs,
            spans: tier(false, chunks, room, span_bytes - room),
            runs: tier(true, runs, runs + kept_runs, Bytes::new(0)),
            boot: TierStats::default(),
            state: Bytes::from_usize(size + records * P::FRAME_SIZE),
            cache_capacity: Bytes::from_usize(capacity + groups.len * keep),
            failures: self.state.failures.with(|failures| *failures),
            #[cfg(feature = "debug")]
            asked: Bytes::from_usize(self.state.ledger.with(|ledger| ledger.used())),
        }
    }

    pub(crate) fn counter(self) -> &'a PeakCounter {
        &self.state.counter
    }

    pub(crate) fn validate(self) -> Result<(), Corruption> {
        let (supply, medium) = (Supply::of(self.pages), self.medium());
        supply.validate()?;
        self.own_records().map_or(Ok(()), |records| records.validate())?;
        Class::all_small().try_for_each(|class| self.class(class).validate())?;
        let is_sound = |cpu: &mut CpuCache| {
            let mut binned = cpu.bins.iter().flat_map(Magazine::entries);
            cpu.cursors.iter().all(|it| it.is_sound())
                && binned.all(|slot| slot.get() == State::IDLE)
        };
        if self.sum(|cpu| u64::from(!is_sound(cpu))) != 0 {
            return Err(Corruption::new("a block that a CPU keeps at hand is also held", 0));
        }
        (0..self.state.groups.len).try_for_each(|index| {
            let mut last = 0;
            let belongs = |slab: Slab| {
                last = slab.address();
                supply.knows(slab)
                    && [SPAN, RUN].contains(&slab.owner)
                    && usize::from(slab.depot) == index
            };
            let is_sound =
                medium.depots.with(index, |tally, lists| lists.is_sound::<P>(tally, belongs));
            is_sound
                .then_some(())
                .ok_or(Corruption::new("a depot disagrees with its spans", last as u64))
        })
    }
}
