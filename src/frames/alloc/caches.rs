//! The CPUs' caches, which serve most requests without a shared lock.
//!
//! A cache claims blocks only on its own node, and shelves only frames of the zone that it claims in. So a CPU is not
//! given remote or scarce frames, nor an unmapped one where it did not ask for that.

use core::iter;
use core::ptr::NonNull;

use super::allocator::Allocator;
use super::cache::{
    Cache, CacheSize, Claim, DEPTH, LONGEST, SHELVES, length_on, room_for, shelf_for,
};
use super::zones::Zones;
use crate::base::carver::Carver;
use crate::base::extent::{Extent, Frame};
use crate::base::hint::cold_path;
use crate::frames::meta::{
    BLOCK, BlockRef, Descriptor, FreeMap, Holder, HomeId, Label, Lifetime, Owned, ZoneKey,
};
use crate::frames::zone::{Constraints, Context, Found, LAG, Split};
use crate::platform::{Cpus, Platform};
use crate::sync::Ordering::{Acquire, Relaxed, Release};
use crate::sync::{AtomicU8, Lock, Padded};
use crate::{CpuId, NodeId, PhysAddr};

#[repr(C)]
pub(super) struct Cpu<P> {
    /// Zero for a shelf that has refused a free, until it is next used. A free then neither locks nor masks.
    has_room: [AtomicU8; SHELVES],
    /// Not zero from when the cache is opened until it has been emptied, so that a drain can pass it by.
    pub(super) is_in_use: AtomicU8,
    pub(super) cache: Lock<Cache, P>,
}

/// Allocating and freeing.
impl<P: Platform> Allocator<P> {
    /// Poisoning happens on the general paths, so it turns the fast ones off.
    pub(crate) const HAS_FAST_PATHS: bool = P::CPU_CACHES && !crate::base::poison::IN_FRAMES;

    /// A CPU's cache, and its index.
    #[inline]
    pub(super) fn cache_of(&self, cpu: CpuId) -> Option<(usize, &Cpu<P>)> {
        let (count, mut index) = (self.cache_count(), cpu.get());
        if index >= count {
            cold_path();
            index = cpu.slot(count.checked_sub(1)?);
        }
        // SAFETY: `attach_caches` was given that many, and a slot is at most its mask.
        Some((index, unsafe {
            NonNull::new_unchecked(self.first_cache.load(Relaxed).add(index)).as_ref()
        }))
    }

    pub(super) fn caches(&self) -> impl Iterator<Item = (usize, &Cpu<P>)> {
        (0..self.cache_count()).filter_map(|index| self.cache_of(CpuId::new(index)))
    }

    /// Those that may hold something.
    pub(super) fn caches_in_use(&self) -> impl Iterator<Item = &Lock<Cache, P>> {
        self.caches().filter(|it| it.1.is_in_use.load(Relaxed) != 0).map(|it| &it.1.cache)
    }

    /// Runs `take` on this CPU's cache, if that is for its node. The shelf of that number has room afterwards.
    #[inline(always)]
    fn take_cached<R>(
        &self,
        shelf: usize,
        take: impl FnOnce(&mut Cache) -> Option<R>,
    ) -> Option<R> {
        let (node, (_, cpu)) = (P::Cpus::node(), self.cache_of(P::Cpus::id())?);
        cpu.has_room[shelf].store(1, Relaxed);
        cpu.cache.with_own(
            #[inline(always)]
            |cache| if cache.node == node { take(cache) } else { None },
        )
    }

    /// The fast path of an allocation of one frame that may lie wherever its lifetime's usually do.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn alloc_frame(&self, lifetime: Lifetime, holder: Holder) -> Option<PhysAddr> {
        Self::HAS_FAST_PATHS.then_some(())?;
        self.take_cached(
            lifetime as usize,
            #[inline(always)]
            |cache| cache.take_frame(lifetime, holder, Zones::<P>::SHIFT),
        )
    }

    /// As `alloc_frame`, for up to 512 under one lock. Returns how many places of `to` it filled.
    pub(crate) fn alloc_frames(
        &self,
        lifetime: Lifetime,
        holder: Holder,
        to: &mut [PhysAddr],
    ) -> usize {
        let places = to.iter_mut().take(if Self::HAS_FAST_PATHS { BLOCK } else { 0 });
        let fill = |cache: &mut Cache| {
            let frames = iter::from_fn(|| cache.take_frame(lifetime, holder, Zones::<P>::SHIFT));
            Some(places.zip(frames).map(|(place, frame)| *place = frame).count())
        };
        self.take_cached(lifetime as usize, fill).unwrap_or(0)
    }

    /// The fast path for an unmovable run of 2 to 64 frames.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn alloc_run(&self, frames: usize, align: usize, label: Label) -> Option<Owned> {
        let wanted = Constraints { align, ..Constraints::anywhere(frames) };
        self.take_cached(
            shelf_for(frames, Lifetime::Unmovable).filter(|_| frames > 1)?,
            #[inline(always)]
            |cache| cache.take_run(wanted, Lifetime::Unmovable, label, Zones::<P>::SHIFT),
        )
    }

    /// Serves a request from this CPU's shelf or claim, or from a new claim, which it then reports.
    #[inline]
    pub(super) fn alloc_cached(&self, context: &Context, has_claimed: &mut bool) -> Option<Owned> {
        let Context { wanted, lifetime, holder, node, .. } = *context;
        let (index, cpu) = self.cache_of(P::Cpus::id())?;
        (wanted.frames <= LONGEST.max(self.cache_size().batch() as usize / 2)).then_some(())?;
        shelf_for(wanted.frames, lifetime).inspect(|&it| cpu.has_room[it].store(1, Relaxed));
        let label = Label(holder, Descriptor::of(holder, wanted.frames > 1));
        let is_choosy = context.only_that_node || !context.capabilities.is_empty();
        let mut serve = |cache: &mut Cache| {
            // The cache may hold frames of any zone of its source.
            let admits_all =
                || self.zones.near(cache.source, Frame::END).all(|it| context.admits(it.key()));
            (!is_choosy || admits_all()).then_some(())?;
            let run = cache.take_run(wanted, lifetime, label, Zones::<P>::SHIFT);
            let (source, claim) = (cache.source, cache.claim_for(wanted.frames, lifetime));
            *has_claimed = run.is_none();
            let run = run.or_else(|| self.claim_next(claim, index, source, context));
            let zone = claim.zone().filter(|_| cache.may_shelve);
            zone.inspect(|&key| cache.zones[lifetime as usize] = key);
            run
        };
        for is_first in [true, false] {
            match cpu.cache.with_own(|it| (it.is_open && it.node == node).then(|| serve(it))) {
                Some(run) => return run,
                None => is_first.then(|| self.open_cache(index, cpu, node))??,
            }
        }
        None
    }

    /// Swaps a claim for one on a block that has a place for the run, in the most preferred zone, and allocates there.
    #[inline(never)]
    fn claim_next(
        &self,
        claim: &mut Claim,
        index: usize,
        node: NodeId,
        context: &Context,
    ) -> Option<Owned> {
        let Context { ref wanted, lifetime, holder, .. } = *context;
        let (zones, by, batch, frames) =
            (&self.zones, HomeId::of_cache(index), self.cache_size().batch(), wanted.frames as u32);
        claim.end().inspect(|&(block, unused)| zones.unclaim(block, by, unused));
        // A sweep pays only if it finds some frames to spare.
        let worthwhile = match frames {
            1 if batch < 2 * LAG => 1,
            1 => LAG,
            _ => frames + 2 * LAG - 1,
        };
        let ceiling = zones.default_ceiling(lifetime);
        let mut run = None;
        for zone in zones.near(node, ceiling) {
            if zone.spare(false) < wanted.frames {
                continue;
            }
            (zone.extent().end <= ceiling && context.admits(zone.key())).then_some(())?;
            let mut is_refused = false;
            let take = &mut |home: &Split<'_>, found: &Found| {
                let claimed = home.claim(found, frames, batch, lifetime, by);
                is_refused |= claimed.is_none();
                run = claimed
                    .map(|it| claim.begin(it, Extent::at(found.start, wanted.frames), holder));
                run.is_some()
            };
            // The last frames above the emergency reserve are too few to claim, and go out one by one.
            if zones.quick(zone, wanted, take).run(lifetime, worthwhile) || is_refused {
                break;
            }
        }
        run
    }

    /// Frees a run that is marked as one within `block`: to this CPU's shelf if that takes it, and else to the block.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn free_to_cache(&self, block: BlockRef, run: Owned) {
        // A branch is predicted, where an index would have to wait for the block's record.
        match block.lifetime() {
            Lifetime::Unmovable => self.free_as(Lifetime::Unmovable, block, run),
            other => self.free_as(other, block, run),
        }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn free_as(&self, lifetime: Lifetime, block: BlockRef, run: Owned) {
        let (frames, mut run) = (run.extent().end - run.extent().start, Some(run));
        if let Some((_, cpu)) = self.cache_of(P::Cpus::id())
            && let Some(shelf) = shelf_for(frames, lifetime)
            && cpu.has_room[shelf].load(Relaxed) != 0
        {
            cpu.cache.with_own(
                #[inline(always)]
                |cache| {
                    let room = room_for(frames);
                    if cache.takes(shelf, lifetime, block)
                        && room <= cache.run_room
                        && let Some(run) = run.take()
                    {
                        cache.run_room -= room;
                        cache.shelves[shelf].push(block, run, Zones::<P>::SHIFT);
                    } else {
                        cold_path();
                        cpu.has_room[shelf].store(0, Relaxed);
                    }
                },
            );
        }
        if let Some(run) = run {
            self.zones.free_in(block, run);
        }
    }
}

/// Looking.
impl<P: Platform> Allocator<P> {
    #[inline]
    fn cache_count(&self) -> usize {
        // Pairs with the release in `attach_caches`.
        if P::CPU_CACHES { self.cache_count.load(Acquire) } else { 0 }
    }

    #[inline]
    pub(crate) fn cache_size(&self) -> CacheSize {
        CacheSize { caches: self.cache_count(), share: self.cache_share.load(Relaxed) }
    }

    /// Shows `shelved` every run on a shelf, and `claimed` every claim, under its cache's lock.
    pub(super) fn for_each_cached(
        &self,
        shelved: &mut dyn FnMut(Extent),
        claimed: &mut dyn FnMut(BlockRef, &FreeMap),
    ) {
        for cache in self.caches_in_use() {
            cache.with_own(|cache| {
                let claims = cache.claims.iter().filter_map(Claim::unused);
                claims.for_each(|(block, map)| claimed(block, &map));
                for (shelf, frames) in cache.shelves.iter().zip((0..).map(length_on)) {
                    shelf.runs().iter().for_each(|&(it, _)| {
                        shelved(Extent::at(Zones::<P>::SHIFT.floor(it), frames))
                    });
                }
            });
        }
    }

    /// The free frames that the zones' counts still leave out once the homes are settled.
    pub(crate) fn cached(&self) -> usize {
        let (mut shelved, mut claimed) = (0, 0);
        self.for_each_cached(&mut |run| shelved += run.len(), &mut |block, map| {
            claimed +=
                map.count() as usize + (block.free_frames() - block.counted()).max(0) as usize;
        });
        shelved + claimed
    }

    /// The most free frames that the zones' counts can leave out.
    pub(crate) fn cache_capacity(&self) -> usize {
        let (size, total) = (self.cache_size(), self.zones.total());
        // Each claim and each home has up to a batch.
        let batches = 3 + size.run_claims() + self.zones.zones().count() as u32;
        let each = batches * size.batch() + 3 * DEPTH as u32 + size.run_room();
        let lag = if size.caches > 0 { total / (BLOCK / LAG as usize) } else { 0 };
        total.min(size.caches * each as usize + lag)
    }
}

/// Building.
impl<P: Platform> Allocator<P> {
    /// Carves empty caches, and locks for so many `cpus`. With a real carver it starts to use them.
    ///
    /// # Safety
    ///
    /// With a real carver: there are no caches yet, and the carver's memory is real and is theirs for good.
    pub(super) unsafe fn carve_caches(&self, carver: &mut Carver, size: CacheSize, cpus: usize) {
        if !P::CPU_CACHES || size.caches == 0 {
            return;
        }
        let (caches, locks) =
            (carver.table::<Padded<Cpu<P>>>(size.caches as u64).cast(), carver.table(cpus as u64));
        if carver.is_real() {
            // SAFETY: the carver has just set these places aside, and zeroes are an open lock and an empty cache.
            unsafe {
                self.spare_locks.install(locks);
                NonNull::<Padded<Cpu<P>>>::write_bytes(caches, 0, size.caches);
                self.attach_caches(caches.as_ptr(), size);
            }
            for (_, cpu) in self.caches() {
                cpu.cache.with_own(|it| {
                    (it.run_room, it.run_claims, it.zones) =
                        (size.run_room(), size.run_claims(), [ZoneKey::NONE; 3])
                });
            }
        }
    }

    /// # Safety
    ///
    /// That many caches are written at `first`, and are these ones' alone.
    pub(super) unsafe fn attach_caches(&self, first: *mut Padded<Cpu<P>>, size: CacheSize) {
        self.first_cache.store(first, Relaxed);
        self.cache_share.store(size.share, Relaxed);
        self.cache_count.store(size.caches, Release);
    }
}
