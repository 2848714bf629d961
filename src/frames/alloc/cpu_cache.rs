//! Each CPU's magazines of free frames and short runs, which serve most requests without a shared lock.
//!
//! A cached frame is out of its pool and its state is `None`, so a second free of it is seen. A cache keeps
//! frames for reuse only from the zone that it would refill from, so a CPU is not given remote or scarce ones.

use super::batch::Batch;
use super::cache_tables::{
    BATCH, CacheTables, CpuCache, Entry, NO_ZONE, OUTGOING, length_of, list_for,
};
use super::zones::{Zone, Zones};
use crate::base::extent::{Extent, Frame};
use crate::base::unwind::Finally;
use crate::frames::meta::{BLOCK, Lifetime, Record, Section, State};
use crate::frames::zone::{Allocated, Constraints, Singles};
use crate::platform::{Cpus, Platform};
use crate::sync::{AtomicUsize, Lock, Magazine, Ordering, Padded, compare_and_swap};
use crate::{CpuId, NodeId, PhysAddr};

/// The caches, and the zones behind them. Owning both ensures that an entry's descriptor is live.
#[repr(C)]
pub(crate) struct CpuCaches<P> {
    tables: CacheTables<P>,
    zones: Zones<P>,
    /// How many requests have drained the caches and are searching. Meanwhile the caches stay empty, so that
    /// no CPU hides a frame from them (invariant 3).
    searchers: Padded<AtomicUsize>,
}

impl<P: Platform> CpuCaches<P> {
    /// Poisoning happens on the general paths, so it turns the fast ones off.
    const HAS_FAST_PATHS: bool = P::CPU_CACHES && !crate::base::poison::ENABLED;

    pub(super) const fn new() -> Self {
        Self {
            tables: CacheTables::new(),
            zones: Zones::new(),
            searchers: Padded(AtomicUsize::new(0)),
        }
    }

    #[inline(always)]
    pub(super) fn zones(&self) -> &Zones<P> {
        &self.zones
    }

    #[inline(always)]
    pub(crate) fn tables(&self) -> &CacheTables<P> {
        &self.tables
    }

    /// Runs `work` while every free frame is in a pool.
    pub(crate) fn while_drained<R>(&self, work: impl FnOnce() -> R) -> R {
        // Whoever locks a cache after the drain has, sees the count and leaves that cache empty.
        self.count_searchers(1);
        let _done = Finally(|| self.count_searchers(-1));
        self.drain();
        work()
    }

    fn count_searchers(&self, change: isize) {
        let mut old = self.searchers.load(Ordering::Relaxed);
        while let Err(found) = compare_and_swap::<P, _>(
            &*self.searchers,
            old,
            old.wrapping_add_signed(change),
            Ordering::Relaxed,
        ) {
            old = found;
        }
    }

    /// Whether some request has drained the caches, and is searching.
    #[inline]
    pub(crate) fn are_off(&self) -> bool {
        self.searchers.load(Ordering::Relaxed) != 0
    }

    /// Starts with these zones and caches.
    ///
    /// # Safety
    ///
    /// This has not started, and nothing else is starting it. The caches are those of the zones, and
    /// neither is ever used again.
    pub(crate) unsafe fn take_over<Q: Platform>(&self, zones: &Zones<Q>, tables: &CacheTables<Q>) {
        self.zones.set_distances(zones.distances());
        // SAFETY: the caller's promise.
        unsafe {
            self.zones.take_over(zones);
            self.tables.take_over(tables, None);
        }
    }

    /// # Safety
    ///
    /// `origin` is the new direct map, and `moved` gives the new address of every piece of metadata.
    pub(super) unsafe fn relocate(&mut self, origin: *mut u8, moved: &dyn Fn(*mut u8) -> *mut u8) {
        // SAFETY: the caller's promise, and the caches are drained at once.
        unsafe {
            self.zones.metadata_mut().relocate(origin, moved);
            self.tables.take_over(&self.tables, Some(moved));
        }
        self.drain();
    }

    #[inline(always)]
    fn own(&self) -> Option<&Lock<CpuCache, P>> {
        if P::CPU_CACHES { self.tables.caches.of(P::Cpus::id()) } else { None }
    }

    fn all(&self) -> impl Iterator<Item = &Lock<CpuCache, P>> {
        let slots = if P::CPU_CACHES { self.tables.caches.slots() } else { &[] };
        slots.iter().map(|slot| &slot.0)
    }

    /// Hands out the newest entry of a list, if it `fits`.
    #[inline(always)]
    fn pop(
        list: &mut Magazine<Entry>,
        frames: u64,
        holder: Record,
        fits: impl FnOnce(Frame) -> bool,
    ) -> Option<Entry> {
        let entry = list.pop()?;
        if !fits(Zones::<P>::SHIFT.floor(entry.start())) {
            let _ = list.push(entry);
            return None;
        }
        // A cached run keeps its length in its second descriptor.
        let record = if frames == 1 { holder } else { holder.for_short_run() };
        entry.descriptor().set(record);
        Some(entry)
    }

    /// The fast path of an allocation: a run from this CPU's cache, if the newest of that length `fits`.
    #[inline(always)]
    pub(crate) fn alloc(
        &self,
        frames: u64,
        lifetime: Lifetime,
        holder: Record,
        fits: impl FnOnce(Frame) -> bool,
    ) -> Option<(PhysAddr, bool)> {
        let (list, node) =
            (list_for(frames, lifetime).filter(|_| Self::HAS_FAST_PATHS)?, P::Cpus::node());
        self.own()?.with_own(
            #[inline(always)]
            |cache| {
                let entry = if cache.node == node {
                    Self::pop(&mut cache.lists[list], frames, holder, fits)
                } else {
                    None
                };
                entry.map(|entry| (entry.start(), entry.is_clean()))
            },
        )
    }

    /// Fills the start of `starts` with single frames under one lock, and returns how many it filled.
    pub(crate) fn alloc_many(
        &self,
        lifetime: Lifetime,
        holder: Record,
        starts: &mut [PhysAddr],
    ) -> usize {
        let (node, Some(own)) = (P::Cpus::node(), self.own().filter(|_| Self::HAS_FAST_PATHS))
        else {
            return 0;
        };
        own.with_own(|cache| {
            let (is_home, list) = (cache.node == node, &mut cache.lists[lifetime as usize]);
            let fill =
                |to: &mut PhysAddr| Self::pop(list, 1, holder, |_| true).map(|it| *to = it.start());
            if is_home { starts.iter_mut().take(BATCH).map_while(fill).count() } else { 0 }
        })
    }

    /// As `alloc`, after refilling an empty list from the CPU's own node. Also says how many frames that
    /// took from a pool.
    #[inline(never)]
    pub(super) fn refill_and_alloc(
        &self,
        index: usize,
        wanted: &Constraints,
        lifetime: Lifetime,
        holder: Record,
    ) -> Option<(Option<Allocated>, u64)> {
        let (own, node) = (self.own()?, P::Cpus::node());
        let home = self.zones.home_of(node)?;
        own.with_own(|cache| {
            let mut taken = 0;
            if cache.node != node || cache.lists[index].is_empty() {
                self.open(cache, node)?;
                // Some of the outgoing frames may be from a better zone than any that has frames now.
                if !cache.lists[OUTGOING].is_empty() {
                    self.flush(cache, OUTGOING, usize::MAX);
                }
                let zone = self.zones.best_zone(home, 1)?;
                cache.zone = zone.key().rank();
                // SAFETY: it is one of these zones.
                taken = unsafe { self.refill(&mut cache.lists[index], zone, wanted, lifetime) };
            }
            let list = &mut cache.lists[index];
            let fits = |start| wanted.first_in(Extent::at(start, wanted.frames)).is_some();
            let entry = Self::pop(list, wanted.frames, holder, fits);
            Some((
                entry.map(|it| Allocated {
                    start: Zones::<P>::SHIFT.floor(it.start()),
                    clean: it.is_clean(),
                }),
                taken,
            ))
        })
    }

    /// Makes a cache fit for a CPU of `node`. `None` if it cannot be used just now.
    #[inline]
    fn open(&self, cache: &mut CpuCache, node: NodeId) -> Option<()> {
        if cache.node != node {
            // The old node's frames leave a few at a time. Meanwhile this CPU goes without a cache.
            Self::close(cache);
            if let Some(index) = cache.lists.iter().position(|list| !list.is_empty()) {
                self.flush(cache, index, usize::MAX);
                return None;
            }
            cache.node = node;
        }
        // A searcher closes every cache after it has counted itself, so an open one need not look.
        cache.is_open = cache.is_open || !self.are_off();
        cache.is_open.then_some(())
    }

    fn close(cache: &mut CpuCache) {
        (cache.is_open, cache.zone) = (false, NO_ZONE);
    }

    /// Moves up to a batch from a zone to an empty list. Returns the number of frames.
    ///
    /// # Safety
    ///
    /// The zone is one of these, and so outlives the caches.
    #[inline]
    unsafe fn refill(
        &self,
        list: &mut Magazine<Entry>,
        zone: &Zone<P>,
        wanted: &Constraints,
        lifetime: Lifetime,
    ) -> u64 {
        if list.capacity() == 0 {
            return 0;
        }
        zone.with_pool(|pool| {
            let spare = zone.counts().spare(false);
            if wanted.frames == 1 {
                let batch = spare.min(list.batch().min(BATCH) as u64) as u32;
                // SAFETY: the caller's promise.
                return pool
                    .alloc_singles(
                        lifetime,
                        batch,
                        #[inline(always)]
                        |singles| unsafe { Self::fill(list, singles) },
                    )
                    .into();
            }
            // The next requests for this length are likely to want the same alignment as this one.
            let wanted = Constraints {
                align: wanted.align,
                boundary: BLOCK,
                ..Constraints::anywhere(wanted.frames)
            };
            for _ in 0..(spare / wanted.frames).min(list.batch() as u64) {
                let Some(Allocated { start, clean }) =
                    pool.alloc(&wanted, lifetime, Some(Record::NONE))
                else {
                    break;
                };
                let first =
                    self.zones.section_at(start).and_then(|section| section.descriptor(start));
                // SAFETY: as above.
                let entry = first
                    .map(|it| unsafe { Entry::new(Zones::<P>::SHIFT.address(start), clean, it) });
                let is_pushed = entry.is_some_and(|entry| list.push(entry));
                debug_assert!(is_pushed);
            }
            list.len() as u64 * wanted.frames
        })
    }

    /// # Safety
    ///
    /// The frames' section outlives the list.
    #[inline(always)]
    unsafe fn fill(list: &mut Magazine<Entry>, mut singles: Singles<'_>) {
        let (base, clean) = (singles.base, singles.clean);
        let frames = base.block().clip(singles.section.extent());
        let (descriptors, skipped) = (singles.section.descriptors(frames), frames.start.offset());
        // SAFETY: the caller's promise.
        let entry = |offset: u64, it| unsafe {
            Entry::new(Zones::<P>::SHIFT.address(base + offset), clean, it)
        };
        while let Some((first, count)) = singles.take_neighbours() {
            let descriptors = &descriptors[(first - skipped) as usize..][..count as usize];
            list.fill(descriptors.len(), |index| {
                entry(u64::from(first) + index as u64, &descriptors[index])
            });
        }
        list.fill(singles.count as usize, |_| {
            let offset = singles.take_one();
            entry(offset.into(), &descriptors[(offset - skipped) as usize])
        });
    }

    /// The fast path of a free of one frame. `false` means that nothing happened, and the caller must take
    /// the general path, which checks everything again.
    #[inline(always)]
    pub(crate) fn free_single(&self, start: PhysAddr, plain: State) -> bool {
        let frame = Zones::<P>::SHIFT.exact(start);
        let Some(section) = self.zones.likely_section(frame).filter(|_| Self::HAS_FAST_PATHS)
        else {
            return false;
        };
        let Some(descriptor) = section.descriptor(frame) else { return false };
        // SAFETY: the descriptor is from these zones, which outlive their caches.
        let (record, entry) = (descriptor.get(), unsafe { Entry::new(start, false, descriptor) });
        // Each list has a branch of its own, in place of an index. The CPU then predicts the list, and the
        // next allocation need not wait for a descriptor that missed the cache.
        if record.is(Record::single(plain)) {
            descriptor.set(Record::NONE);
            self.put(section, entry, Lifetime::Unmovable as usize);
        } else if plain == State::Heap || !record.is_kernel_single() {
            return false;
        } else if record.holders() > 1 {
            return descriptor.replace::<P>(record, record.with_a_holder_less()).is_ok();
        } else if record.is(Record::single(State::Movable)) {
            // Compaction may be trying to take the frame at this very moment.
            if descriptor.replace::<P>(record, Record::NONE).is_err() {
                return false;
            }
            self.put(section, entry, Lifetime::Movable as usize);
        } else {
            descriptor.set(Record::NONE);
            let is_reclaimable = record.is(Record::single(State::Reclaimable));
            self.put(section, entry, Lifetime::Movable as usize - usize::from(is_reclaimable));
        }
        true
    }

    /// As `free_single`, for any run that lies within a block. It must have one holder, in the state `plain`.
    #[inline(always)]
    pub(crate) fn free_short(&self, start: PhysAddr, frames: u64, plain: State) -> bool {
        let frame = Zones::<P>::SHIFT.exact(start);
        if frames == 1 {
            self.free_single(start, plain)
        } else if Self::HAS_FAST_PATHS
            && frames < BLOCK
            && let Some(section) = self.zones.likely_section(frame)
            && let Some(first) = section.descriptor(frame)
            && first.get().is(Record::single(plain).for_short_run())
            && section.record(frame + 1) == Record::length(frames)
        {
            first.set(Record::NONE);
            match list_for(frames, Lifetime::Unmovable) {
                // SAFETY: as in `free_single`.
                Some(list) => self.put(section, unsafe { Entry::new(start, false, first) }, list),
                None => self.free_uncached(section, Extent::at(frame, frames)),
            }
            true
        } else {
            false
        }
    }

    #[inline(never)]
    fn free_uncached(&self, section: &Section, run: Extent) {
        self.zones.with_pool(
            section,
            #[inline(always)]
            |pool| pool.free_short(section, run),
        );
    }

    /// Frees a run that nobody holds any more: to this CPU's cache if it belongs there, else to its pool.
    #[inline]
    pub(super) fn free(&self, run: Extent, lifetime: Lifetime) {
        if P::CPU_CACHES
            && let Some(list) = list_for(run.len(), lifetime)
            && let Some(section) = self.zones.section_at(run.start)
            && run.end <= run.start.block().end.min(section.extent().end)
            && let Some(first) = section.descriptor(run.start)
        {
            // SAFETY: as in `free_single`.
            let entry = unsafe { Entry::new(Zones::<P>::SHIFT.address(run.start), false, first) };
            return self.put(section, entry, list);
        }
        self.zones.free(run);
    }

    /// Caches a run of `section` that nobody holds any more, or else frees it to its pool.
    #[inline(always)]
    fn put(&self, section: &Section, entry: Entry, list: usize) {
        let is_cached = self.own().is_some_and(
            #[inline(always)]
            |own| {
                own.with_own(
                    #[inline(always)]
                    |cache| {
                        if section.key().rank() == cache.zone {
                            return cache.lists[list].push(entry);
                        }
                        list < OUTGOING && cache.is_open && cache.lists[OUTGOING].push(entry)
                    },
                )
            },
        );
        if !is_cached {
            self.flush_and_put(section, entry, list);
        }
    }

    #[cold]
    #[inline(never)]
    fn flush_and_put(&self, section: &Section, entry: Entry, list: usize) {
        let (node, key, frames) = (P::Cpus::node(), section.key(), length_of(list));
        let is_cached = self.own().zip(self.zones.home_of(node)).and_then(|(own, home)| {
            own.with_own(|cache| {
                let is_wave =
                    frames == 1 && key.rank() != cache.zone && cache.lists[OUTGOING].is_full();
                self.open(cache, node)?;
                let list = if is_wave {
                    // Many frames from several zones are being freed. Until the next refill they all go out,
                    // which saves each free a branch that the CPU cannot predict.
                    cache.zone = NO_ZONE;
                    OUTGOING
                } else if self.should_reuse(section, home) {
                    cache.zone = key.rank();
                    list
                } else {
                    (frames == 1).then_some(OUTGOING)?
                };
                if cache.lists[list].is_full() {
                    self.flush(
                        cache,
                        list,
                        if is_wave { usize::MAX } else { cache.lists[list].batch().min(BATCH) },
                    );
                }
                cache.lists[list].push(entry).then_some(())
            })
        });
        if is_cached.is_none() {
            self.free_uncached(section, Extent::at(Self::frame_of(&entry), frames));
        }
    }

    /// Whether a CPU of `home` has no better frames to use than those of `section`, and the emergency reserve
    /// does not need them back.
    fn should_reuse(&self, section: &Section, home: NodeId) -> bool {
        let (key, counts) = (section.key(), self.zones.zone_of(section).counts());
        key.node() == home
            && counts.free.get() >= counts.floor.get()
            && self.zones.best_zone(home, 1).is_none_or(|best| key <= best.key())
    }

    /// Frees up to `count` entries of a list to their pools, and at most a batch. Returns how many. They are
    /// those under the newest half batch, which is the likeliest to be in the CPU's own caches.
    #[inline(never)]
    fn flush(&self, cache: &mut CpuCache, index: usize, count: usize) -> usize {
        let (list, frames) = (&mut cache.lists[index], length_of(index));
        let count = count.min(list.len()).min(BATCH);
        let first = list.len().saturating_sub(BATCH / 2 + count);
        let runs = &mut list.entries_mut()[first..first + count];
        Batch { runs, start_of: Self::frame_of, frames }.free(&self.zones, index == OUTGOING);
        list.remove(first..first + count);
        count
    }

    #[inline(always)]
    fn frame_of(entry: &Entry) -> Frame {
        Zones::<P>::SHIFT.floor(entry.start())
    }

    /// Frees as many entries of each list as `surplus` says, holding the cache's lock for one flush at a time.
    fn shrink(&self, cache: &Lock<CpuCache, P>, surplus: fn(&mut Magazine<Entry>) -> usize) {
        let counts = cache.with_own(|cache| {
            // Frees now take the slow path once, where they see whether the caches are to stay empty.
            Self::close(cache);
            cache.lists.each_mut().map(surplus)
        });
        for (index, mut left) in counts.into_iter().enumerate() {
            while left > 0 {
                left = match cache.with_own(|cache| self.flush(cache, index, left)) {
                    0 => 0,
                    flushed => left - flushed,
                };
            }
        }
    }

    pub(crate) fn drain_cpu(&self, cpu: CpuId) {
        self.tables
            .caches
            .of(cpu)
            .filter(|_| P::CPU_CACHES)
            .inspect(|cache| self.shrink(cache, |list| list.len()));
    }

    pub(crate) fn drain(&self) {
        self.all().for_each(|cache| self.shrink(cache, |list| list.len()));
    }

    /// Lets a tick pass, and frees some of what went unused.
    pub(crate) fn decay(&self) {
        self.all().for_each(|cache| self.shrink(cache, Magazine::tick));
    }

    /// How many frames the caches hold, and the most that they can.
    pub(crate) fn usage(&self) -> (u64, u64) {
        let add = |sums: (u64, u64), (list, length): (&Magazine<Entry>, u64)| {
            (sums.0 + list.len() as u64 * length, sums.1 + list.capacity() as u64 * length)
        };
        self.all().fold((0, 0), |sums, cache| {
            cache.with_own(|it| it.lists.iter().zip((0..).map(length_of)).fold(sums, add))
        })
    }

    /// Shows `visit` every cached run, under its cache's lock.
    pub(super) fn for_each(&self, mut visit: impl FnMut(Extent)) {
        for cache in self.all() {
            cache.with_own(|cache| {
                for (list, length) in cache.lists.iter().zip((0..).map(length_of)) {
                    list.entries()
                        .iter()
                        .for_each(|it| visit(Extent::at(Self::frame_of(it), length)));
                }
            });
        }
    }
}
