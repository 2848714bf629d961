//! Each CPU's magazines of free frames and short runs, which serve most requests without a shared lock.
//!
//! A cached frame is out of its pool and its state is `None`, so a second free of it is seen. A cache keeps
//! frames for reuse only from the zone that it would refill from, so a CPU is not given remote or scarce ones.

use super::cache_tables::{CacheTables, CpuCache, Entry, LENGTHS, NO_ZONE, OUTGOING, list_for};
use super::zones::{Zone, Zones};
use crate::base::extent::{Extent, Frame};
use crate::frames::meta::{BLOCK, Lifetime, Record, Section, State};
use crate::frames::zone::{Allocated, Constraints, Pool, Singles};
use crate::platform::{Cpus, Platform};
use crate::sync::{AtomicUsize, Lock, Magazine, Ordering};
use crate::{CpuId, NodeId, PhysAddr};

/// The caches and the zones of one allocator.
pub(crate) struct CpuCaches<'a, P> {
    zones: &'a Zones<P>,
    tables: &'a CacheTables<P>,
    /// How many requests have drained the caches and are searching. Meanwhile the caches stay empty, so that
    /// no CPU hides a frame from them (invariant 3).
    searchers: &'a AtomicUsize,
}

impl<'a, P: Platform> CpuCaches<'a, P> {
    /// # Safety
    ///
    /// The tables are only ever used with these zones, so that their entries' descriptors are live.
    #[inline(always)]
    pub(super) unsafe fn new(
        zones: &'a Zones<P>,
        tables: &'a CacheTables<P>,
        searchers: &'a AtomicUsize,
    ) -> Self {
        Self { zones, tables, searchers }
    }

    #[inline(always)]
    fn own(&self) -> Option<&'a Lock<CpuCache, P>> {
        if P::CPU_CACHES { self.tables.caches.of(P::Cpus::id()) } else { None }
    }

    fn all(&self) -> impl Iterator<Item = &'a Lock<CpuCache, P>> + use<'a, P> {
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
        let (list, node) = (list_for(frames, lifetime)?, P::Cpus::node());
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
        let (node, Some(own)) = (P::Cpus::node(), self.own()) else { return 0 };
        own.with_own(|cache| {
            let (is_home, list) = (cache.node == node, &mut cache.lists[lifetime as usize]);
            let fill =
                |to: &mut PhysAddr| Self::pop(list, 1, holder, |_| true).map(|it| *to = it.start());
            if is_home { starts.iter_mut().map_while(fill).count() } else { 0 }
        })
    }

    /// As `alloc`, after refilling an empty list from the CPU's own node. Also says how many frames that
    /// took from a pool.
    #[inline]
    pub(super) fn refill_and_alloc(
        &self,
        wanted: &Constraints,
        lifetime: Lifetime,
        holder: Record,
    ) -> Option<(Option<Allocated>, u64)> {
        let (own, index, node) = (self.own()?, list_for(wanted.frames, lifetime)?, P::Cpus::node());
        let home = self.zones.home_of(node)?;
        own.with_own(|cache| {
            let mut taken = 0;
            if cache.node != node || cache.lists[index].is_empty() {
                self.open(cache, node)?;
                // Some of the outgoing frames may be from a better zone than any that has frames now.
                if !cache.lists[OUTGOING].is_empty() {
                    self.flush(cache, OUTGOING, usize::MAX);
                }
                let zone = self.best_zone(home)?;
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
            // The old node's frames leave one list at a time. Meanwhile this CPU goes without a cache.
            Self::close(cache);
            if let Some(index) = cache.lists.iter().position(|list| !list.is_empty()) {
                self.flush(cache, index, usize::MAX);
                return None;
            }
            cache.node = node;
        }
        // A searcher closes every cache after it has counted itself, so an open one need not look.
        cache.is_open = cache.is_open || self.searchers.load(Ordering::Relaxed) == 0;
        cache.is_open.then_some(())
    }

    fn close(cache: &mut CpuCache) {
        (cache.is_open, cache.zone) = (false, NO_ZONE);
    }

    /// The most preferred zone of a node that has a frame to spare.
    #[inline]
    fn best_zone(&self, home: NodeId) -> Option<&'a Zone<P>> {
        self.zones.zones().find(|it| it.key().node() == home && it.counts().spare(false) > 0)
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
                let batch = spare.min(list.batch() as u64) as u32;
                // SAFETY: the caller's promise.
                return pool
                    .alloc_singles(lifetime, batch, |singles| unsafe { Self::fill(list, singles) })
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
        let entry = |offset: u32, it| unsafe {
            Entry::new(Zones::<P>::SHIFT.address(base + offset.into()), clean, it)
        };
        if let Some(first) = singles.take_word() {
            let descriptors = &descriptors[(first - skipped) as usize..][..64];
            list.fill(64, |index| entry(first + index as u32, &descriptors[index]));
        } else {
            list.fill(singles.count as usize, |_| {
                let offset = singles.take_one();
                entry(offset, &descriptors[(offset - skipped) as usize])
            });
        }
    }

    /// The fast path of a free of one frame. `false` means that nothing happened, and the caller must take
    /// the general path, which checks everything again.
    #[inline(always)]
    pub(crate) fn free_single(&self, start: PhysAddr, plain: State) -> bool {
        let frame = Zones::<P>::SHIFT.exact(start);
        let Some(section) = self.zones.likely_section(frame).filter(|_| P::CPU_CACHES) else {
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

    /// As `free_single`, for any length that has a list. The run must have one holder, in the state `plain`.
    #[inline(always)]
    pub(crate) fn free_short(&self, start: PhysAddr, frames: u64, plain: State) -> bool {
        if frames == 1 {
            return self.free_single(start, plain);
        }
        let frame = Zones::<P>::SHIFT.exact(start);
        let found =
            list_for(frames, Lifetime::Unmovable).filter(|_| P::CPU_CACHES).and_then(|list| {
                let section = self.zones.likely_section(frame)?;
                let first = section
                    .descriptor(frame)
                    .filter(|it| it.get().is(Record::single(plain).for_short_run()))?;
                (section.record(frame + 1) == Record::length(frames))
                    .then_some((list, section, first))
            });
        if let Some((list, section, first)) = found {
            first.set(Record::NONE);
            // SAFETY: as in `free_single`.
            self.put(section, unsafe { Entry::new(start, false, first) }, list);
        }
        found.is_some()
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
                        LENGTHS[list] == 1 && cache.is_open && cache.lists[OUTGOING].push(entry)
                    },
                )
            },
        );
        if !is_cached {
            Self::flush_and_put(Self { ..*self }, section, entry, list);
        }
    }

    #[cold]
    #[inline(never)]
    fn flush_and_put(self, section: &Section, entry: Entry, list: usize) {
        let (node, key, frames) = (P::Cpus::node(), section.key(), u64::from(LENGTHS[list]));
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
                        if is_wave { usize::MAX } else { cache.lists[list].batch() },
                    );
                }
                cache.lists[list].push(entry).then_some(())
            })
        });
        if is_cached.is_none() {
            self.zones.free(Extent::at(Self::frame_of(&entry), frames));
        }
    }

    /// Whether a CPU of `home` has no better frames to use than those of `section`, and the emergency reserve
    /// does not need them back.
    fn should_reuse(&self, section: &Section, home: NodeId) -> bool {
        let (key, counts) = (section.key(), self.zones.zone_of(section).counts());
        key.node() == home
            && counts.free.get() >= counts.floor.get()
            && self.best_zone(home).is_none_or(|best| key <= best.key())
    }

    /// Frees the oldest `count` entries of a list to their pools, locking each zone once.
    #[inline(never)]
    fn flush(&self, cache: &mut CpuCache, index: usize, count: usize) {
        let (list, frames) = (&mut cache.lists[index], u64::from(LENGTHS[index]));
        let count = count.min(list.len());
        let mut left = &mut list.entries_mut()[..count];
        while let Some(first) =
            left.first().and_then(|it| self.zones.section_at(Self::frame_of(it)))
        {
            if index == OUTGOING {
                Self::bring_forward(left, self.zones.zone_of(first).extent());
            }
            let others =
                self.zones.with_pool(first, |pool| self.free_in_zone(pool, first, left, frames));
            left = &mut left[..others];
        }
        list.remove_oldest(count);
    }

    /// Puts the entries in `extent` before the others, without a branch on which they are.
    fn bring_forward(entries: &mut [Entry], extent: Extent) {
        let mut inside = 0;
        for index in 0..entries.len() {
            let is_inside =
                Self::frame_of(&entries[index]).0.wrapping_sub(extent.start.0) < extent.len();
            entries.swap(inside, index);
            inside += usize::from(is_inside);
        }
    }

    #[inline(always)]
    fn frame_of(entry: &Entry) -> Frame {
        Zones::<P>::SHIFT.floor(entry.start())
    }

    /// Frees the entries that are in the zone of `section`. Moves the others to the front, and counts them.
    #[inline(always)]
    fn free_in_zone(
        &self,
        pool: &mut Pool<'_>,
        mut section: &'a Section,
        entries: &mut [Entry],
        frames: u64,
    ) -> usize {
        let (key, mut next, mut others) = (section.key(), 0, 0);
        while let Some(first) = entries.get(next).map(Self::frame_of) {
            if !section.contains(first) {
                let Some(alike) = self.zones.section_at(first).filter(|it| it.key() == key) else {
                    entries[others] = entries[next];
                    (next, others) = (next + 1, others + 1);
                    continue;
                };
                section = alike;
            }
            if frames > 1 {
                pool.free(section, Extent::at(first, frames));
                next += 1;
                continue;
            }
            // Frames that share a word of a free map go back together.
            let word = Extent::at(Frame(first.0 & !63), 64).clip(section.extent());
            let places =
                entries[next..].iter().map(|it| Self::frame_of(it).0.wrapping_sub(word.start.0));
            let (bits, count) = places
                .take_while(|&place| place < word.end - word.start)
                .fold((0, 0), |(bits, count), place| (bits | 1 << (place % 64), count + 1));
            pool.free_singles(section, first, bits << (word.start.0 % 64), count as u16);
            next += count;
        }
        if frames == 1 {
            pool.count_free((entries.len() - others) as u64);
        }
        others
    }

    /// Frees some of each list of a cache, holding its lock for one list at a time.
    fn shrink(&self, cache: &Lock<CpuCache, P>, count: fn(&mut Magazine<Entry>) -> usize) {
        let mut from = 0;
        while let Some(done) = cache.with_own(|cache| {
            // Frees now take the slow path once, where they see whether the caches are to stay empty.
            Self::close(cache);
            let index = (from..LENGTHS.len()).find(|&index| !cache.lists[index].is_empty())?;
            let count = count(&mut cache.lists[index]);
            self.flush(cache, index, count);
            Some(index)
        }) {
            from = done + 1;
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
        let add = |sums: (u64, u64), (list, length): (&Magazine<Entry>, u8)| {
            (
                sums.0 + list.len() as u64 * u64::from(length),
                sums.1 + list.capacity() as u64 * u64::from(length),
            )
        };
        self.all().fold((0, 0), |sums, cache| {
            cache.with_own(|it| it.lists.iter().zip(LENGTHS).fold(sums, add))
        })
    }

    /// Shows `visit` every cached run, under its cache's lock.
    pub(super) fn for_each(&self, mut visit: impl FnMut(Extent)) {
        for cache in self.all() {
            cache.with_own(|cache| {
                for (list, length) in cache.lists.iter().zip(LENGTHS) {
                    list.entries()
                        .iter()
                        .for_each(|it| visit(Extent::at(Self::frame_of(it), length.into())));
                }
            });
        }
    }
}
