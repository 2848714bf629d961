//! A cache without a type, so that a program has one copy of this code, and C can use it.

use core::alloc::Layout;
use core::fmt;
use core::ptr::{self, NonNull};

use super::typed_cursors::{BUSY, TypedCursors};
use super::{
    Budget, Depot, Depots, Groups, Owner, PeakCounter, Ring, Slab, SlabDepot, SlabLists, SlabStats,
};
use super::{Slabs, Slot, Spec, State, Supply};
use crate::base::poison;
use crate::frames::{Effort, Frames, PageSource, ShrinkRequest, Shrinker, ShrinkerKind};
use crate::platform::{Cpus, Native, Platform};
use crate::sync::{AtomicUsize, Lock, Ordering, compare_and_swap};
use crate::{Corruption, CpuId, FrameCount, Misuse, MisuseKind, Refused};

const DEPOTS: usize = if super::MAY_BE_BOARD { 1 } else { 8 };

/// A named cache of objects whose size and alignment are given at run time. It is a
/// [`Cache`](crate::Cache) without the type, and unlike that it can be destroyed.
///
/// ```
/// # use framewright::{Config, Frames, MIB, PhysRange, map::Region, platform::Hosted};
/// use core::alloc::Layout;
/// use framewright::RawCache;
///
/// # static FRAMES: Frames<Hosted> = Frames::new();
/// # let ram = unsafe { std::alloc::alloc(Layout::from_size_align(1 << 20, 4096)?) };
/// # unsafe { FRAMES.init(&mut [Region::usable(PhysRange::at(0, MIB))], Config::new(ram)) }?;
/// let layout = Layout::from_size_align(600, 16)?;
/// let storage = Box::into_raw(Box::new(RawCache::new("inode", &FRAMES, layout)));
/// // SAFETY: the cache is freed only after it has been destroyed, and the object is freed once.
/// unsafe {
///     let inode = (*storage).alloc()?;
///     (*storage).free(inode)?;
///     (*storage).destroy()?;
///     drop(Box::from_raw(storage));
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[repr(C)]
pub struct RawCache<P: Platform = Native> {
    /// First, so that a pointer to it is a pointer to the cache.
    shrinker: Shrinker<P>,
    pub(super) name: &'static str,
    pub(super) frames: &'static Frames<P>,
    size: usize,
    align: usize,
    /// Whether each slab is as short as can be, and no CPU claims one.
    is_frugal: bool,
    cursors: TypedCursors<P>,
    /// Those of its `Budget`. `nodes` is 0 until the cache is registered with the frames, and `ram` is set first.
    ram: AtomicUsize,
    nodes: AtomicUsize,
    /// Live objects, if they have no size and so need no slab.
    sizeless: Lock<usize, P>,
    counter: PeakCounter,
    depots: [SlabDepot<P>; DEPOTS],
    /// The size of an object before it is padded.
    #[cfg(feature = "debug")]
    exact: usize,
    #[cfg(feature = "debug")]
    pub(super) ledger: Lock<crate::debug::Ledger, P>,
}

// SAFETY: a cache holds no `P`, and on a `Sync` platform it may be used from any CPU.
unsafe impl<P: Platform + Sync> Send for RawCache<P> {}
impl<P: Platform> Unpin for RawCache<P> {}

impl<P: Platform> RawCache<P> {
    /// A cache that holds no memory yet. Its name appears in the statistics.
    ///
    /// Takes constant time, in any context.
    #[must_use]
    pub const fn new(name: &'static str, frames: &'static Frames<P>, layout: Layout) -> Self {
        let mut cache = Self {
            shrinker: Shrinker::new(ShrinkerKind::Cache, Self::on_shrink),
            name,
            frames,
            size: layout.size(),
            align: layout.align(),
            is_frugal: false,
            cursors: TypedCursors::new(),
            ram: AtomicUsize::new(0),
            nodes: AtomicUsize::new(0),
            sizeless: Lock::new(0),
            counter: PeakCounter::new(),
            depots: [const { Depot::new(SlabLists::NONE) }; DEPOTS],
            #[cfg(feature = "debug")]
            exact: layout.size(),
            #[cfg(feature = "debug")]
            ledger: Lock::new(crate::debug::Ledger::EMPTY),
        };
        cache.align_to(8);
        cache
    }

    /// Only before first use, which borrows the cache for good.
    pub(super) const fn align_to(&mut self, align: usize) {
        if align > self.align {
            self.align = align;
        }
        self.size = self.size.next_multiple_of(self.align);
    }

    /// Only before first use.
    #[cfg(target_has_atomic = "8")]
    pub(super) const fn be_frugal(&mut self) {
        self.is_frugal = true;
    }

    #[cfg(feature = "debug")]
    pub(super) fn is_checked(&self) -> bool {
        !self.is_frugal && self.size != 0
    }

    /// What the layer is asked for.
    #[cfg(feature = "debug")]
    fn exact(&self) -> Option<Layout> {
        Layout::from_size_align(self.exact, self.align).ok()
    }

    #[cfg(feature = "debug")]
    pub(super) fn ram(&self) -> usize {
        self.ram.load(Ordering::Relaxed)
    }

    #[inline]
    pub(super) fn slot_size(&self) -> usize {
        #[cfg(feature = "debug")]
        if let Some((whole, _)) =
            self.exact().filter(|_| self.is_checked()).and_then(crate::debug::padded)
        {
            return whole.pad_to_align().size();
        }
        self.size
    }

    fn owner(&self) -> Owner {
        Owner(ptr::from_ref(self).addr())
    }

    pub(super) fn slabs(&self) -> Slabs<'_, P> {
        // Pairs with the release in `register`.
        let nodes = self.nodes.load(Ordering::Acquire).max(1);
        let (pages, ram) = (self.frames.pages(), self.ram.load(Ordering::Relaxed));
        let budget = Budget { ram, cpus: if P::CPU_CACHES { pages.cpu_slots() } else { 1 }, nodes };
        // However small the machine, a cache that holds much can afford slabs whose records cost little.
        let least = (self.counter.now() / 16).min(16 << 10);
        let roomy = (!self.is_frugal).then(|| budget.roomy(self.slot_size(), 128).max(least));
        let spec = Spec { size: self.slot_size(), align: self.align, owner: self.owner(), roomy };
        let groups = if P::CPU_CACHES { budget.groups(16 << 20, DEPOTS) } else { Groups::ONE };
        let keep = (ram >> 10).min(1 << 20).max(spec.most_bytes::<P>());
        let depots = Depots::new(&self.depots, groups, &self.counter);
        // A cache that is little used has one slab for all CPUs.
        let depots = if self.cursors.is_warm() { depots } else { depots.gathered() };
        // SAFETY: the size and alignment stay the same from the first use, and a used cache stays where it is.
        unsafe {
            Slabs::new(
                pages,
                spec,
                depots,
                (keep, ram / 2, ram >> if P::CPU_CACHES { 7 } else { 8 }),
            )
        }
    }

    fn is_registered(&self) -> bool {
        self.nodes.load(Ordering::Acquire) != 0
    }

    /// Takes an object, whose bytes are not initialised.
    ///
    /// Takes constant time, plus a frame request when the cache has to grow. An interrupt handler may
    /// call it.
    ///
    /// # Errors
    /// If memory has run out or the frames have not been started.
    #[inline]
    pub fn alloc(&'static self) -> Result<NonNull<u8>, Refused<()>> {
        #[cfg(feature = "debug")]
        if let Some(layer) = self.checked() {
            let object =
                self.exact().and_then(|exact| layer.alloc(exact, false, |_| self.alloc_slot()));
            return object.map(NonNull::cast).ok_or(Refused(()));
        }
        self.alloc_slot().ok_or(Refused(()))
    }

    #[inline]
    fn alloc_slot(&'static self) -> Option<NonNull<u8>> {
        // Stress modes must see every request, and poison is checked with no lock held.
        let is_cached = !poison::ENABLED && !cfg!(feature = "stress");
        let cached = is_cached.then(
            #[inline(always)]
            || {
                self.cursors.with(
                    self.frames.pages(),
                    P::Cpus::id(),
                    #[inline(always)]
                    |it| it.take(State::OBJECT),
                )
            },
        );
        cached.flatten().map(|slot| slot.block).or_else(|| self.alloc_uncached())
    }

    /// Several CPUs may get here at once. The first values stay, since they say which depots there are.
    #[cold]
    fn register(&'static self) {
        let pages = self.frames.pages();
        // SAFETY: the cache is borrowed until it is destroyed, and `on_shrink` expects this pointer.
        unsafe { pages.register(NonNull::from(self).cast()) };
        let Budget { ram, nodes, .. } = Budget::of(pages);
        for (cell, value) in [(&self.ram, ram), (&self.nodes, nodes)] {
            _ = compare_and_swap::<P, AtomicUsize>(cell, 0, value, Ordering::AcqRel);
        }
    }

    #[inline(never)]
    fn alloc_uncached(&'static self) -> Option<NonNull<u8>> {
        let pages = self.frames.pages();
        if !poison::ENABLED
            && !cfg!(feature = "stress")
            && let Some(slot) =
                self.cursors.with(pages, P::Cpus::id(), |it| it.sweep_and_take(State::OBJECT))
        {
            return Some(slot.block);
        }
        let mut object = None;
        if self.size == 0 || (pages.is_started() && !pages.stress_refuses()) {
            object = self.alloc_with(Effort::AtHand);
            if object.is_none() {
                pages.slow_path(self.slot_size().div_ceil(P::FRAME_SIZE), true, &mut || {
                    object = self.alloc_with(Effort::Search);
                    object.is_some()
                });
            }
        }
        if object.is_none() {
            self.slabs().count(1, 1);
        }
        object
    }

    /// Nothing is drained or reclaimed, and no hook runs.
    #[inline(never)]
    pub(super) fn alloc_with(&'static self, effort: Effort) -> Option<NonNull<u8>> {
        let pages = self.frames.pages();
        if !self.is_registered() && pages.is_started() {
            self.register();
        }
        if self.size == 0 {
            self.slabs().count(1, 0);
            self.count_sizeless(|live| live + 1);
            return NonNull::new(ptr::without_provenance_mut(self.align));
        }
        if !self.is_frugal {
            self.cursors.warm_up(pages);
        }
        let cpu = if P::CPU_CACHES { P::Cpus::id() } else { CpuId::new(0) };
        let slot = self.slabs().alloc(State::OBJECT, Some(effort), &|work| {
            let is_done =
                self.cursors.with(pages, cpu, |it| it.warm_up(BUSY).then(|| work(Some(it))));
            is_done.unwrap_or_else(|| work(None));
        });
        slot.map(|slot| slot.block)
    }

    fn count_sizeless(&self, change: fn(usize) -> usize) {
        self.sizeless
            .with(|live| self.counter.update::<P>(core::mem::replace(live, change(*live)), *live));
    }

    /// The live object of this cache that starts at `address`, unless it has no size.
    ///
    /// # Safety
    /// If an object is live at `address`, it is the caller's.
    pub(super) unsafe fn find(&self, address: usize) -> Result<Option<(Slab, Slot)>, MisuseKind> {
        if self.size == 0 {
            return (address == self.align).then_some(None).ok_or(MisuseKind::Foreign);
        }
        // SAFETY: a live object keeps its slab.
        let slab = unsafe { Supply::of(self.frames.pages()).find(address) }?;
        (slab.owner == self.owner()).then_some(()).ok_or(MisuseKind::Foreign)?;
        Ok(Some((slab, slab.find(address)?)))
    }

    /// Checks that a live object of this cache starts at `address`, and reports a misuse if not.
    ///
    /// # Safety
    /// As for `find`.
    pub(super) unsafe fn check(&self, address: usize) -> Result<(), Misuse> {
        #[cfg(feature = "debug")]
        if let Some(layer) = self.checked() {
            // SAFETY: a live object there is the caller's, so its slab stays.
            return unsafe { layer.size_of(address) }.map(drop).map_err(|it| self.refuse(it));
        }
        // SAFETY: a live object there is the caller's, so its slab stays.
        unsafe { self.find(address) }.map(drop).map_err(|kind| self.refuse(kind.at(address as u64)))
    }

    #[cold]
    fn refuse(&self, misuse: Misuse) -> Misuse {
        self.frames.pages().note(misuse);
        misuse
    }

    /// Frees an object.
    ///
    /// Takes constant time. An interrupt handler may call it.
    ///
    /// # Errors
    /// If no live object of this cache starts there. Nothing changes, and the misuse is also counted
    /// and passed to the hook.
    ///
    /// # Safety
    /// The object is from this cache, and is not used again.
    #[inline]
    pub unsafe fn free(&self, object: NonNull<u8>) -> Result<(), Misuse> {
        // SAFETY: the object is the caller's, and is not used again.
        unsafe { self.free_object(object.addr().get()) }.map_err(|it| self.refuse(it))
    }

    /// As [`free`](Self::free), for a drop. A misuse that no hook hears of stops the program.
    ///
    /// # Safety
    /// As for `free`.
    #[inline]
    pub(super) unsafe fn free_or_stop(&self, object: NonNull<u8>) {
        // SAFETY: the object is the caller's, and is not used again.
        if let Err(misuse) = unsafe { self.free_object(object.addr().get()) } {
            self.frames.pages().report(misuse);
        }
    }

    /// # Safety
    /// As for `free`.
    #[inline]
    unsafe fn free_object(&self, address: usize) -> Result<(), Misuse> {
        #[cfg(feature = "debug")]
        if let Some(layer) = self.checked() {
            // SAFETY: the object is the caller's, and is not used again.
            return unsafe { layer.free(address, None) };
        }
        // SAFETY: the object is the caller's, and is not used again.
        unsafe { self.free_slot(address) }.map_err(|kind| kind.at(address as u64))
    }

    /// # Safety
    /// As for `free`.
    #[inline]
    pub(super) unsafe fn free_slot(&self, address: usize) -> Result<(), MisuseKind> {
        // SAFETY: the object is the caller's to give up, and if it is live it keeps its slab.
        unsafe {
            if !poison::ENABLED
                && P::CPU_CACHES
                && let Some(slab) = Supply::of(self.frames.pages()).slab_at(address)
                && slab.owner == self.owner()
                && let (slot, true) = slab.slot_around(address)
                && slot.get() == State::OBJECT
                && slab.try_free(slot)
            {
                return Ok(());
            }
            self.free_uncached(address)
        }
    }

    /// # Safety
    /// As for [`RawCache::free`].
    #[inline(never)]
    unsafe fn free_uncached(&self, address: usize) -> Result<(), MisuseKind> {
        // SAFETY: the object is the caller's to give up. It is checked and made idle with interrupts masked, so
        // a handler's free of the same object is refused, or comes first and has this one refused.
        unsafe {
            let take = || Ok(self.find(address)?.inspect(|it| _ = it.1.set(State::IDLE)));
            match P::masked(take)? {
                Some((slab, slot)) => self.slabs().free(slab, slot),
                None => self.count_sizeless(|live| live.saturating_sub(1)),
            }
        }
        Ok(())
    }

    /// Gives back all of an empty cache's memory, and takes it off the frames' list. Its storage and
    /// its name may then be freed. Using it again starts it afresh.
    ///
    /// Takes time in its slabs and the number of CPUs, and waits for any drain, tick or [`Frames::caches`] in
    /// progress. Not for an interrupt handler, a reclaimer or a hook.
    ///
    /// # Errors
    /// If objects are live. Nothing changes.
    ///
    /// # Safety
    /// Nothing else calls this cache meanwhile. If the name is freed, no [`SlabStats`] or report of this
    /// cache is used afterwards, since each holds the name.
    pub unsafe fn destroy(&self) -> Result<(), CacheInUse> {
        // A drain on another CPU could move slots between two readings, so count after leaving the list.
        let (pages, this) = (self.frames.pages(), NonNull::from(self).cast());
        if self.is_registered() {
            // SAFETY: the cache is registered.
            unsafe { pages.unregister(this) };
        }
        let objects = self.stats().used;
        if objects == 0 {
            self.shrink(ShrinkRequest::Drain);
            self.nodes.store(0, Ordering::Relaxed);
            self.ram.store(0, Ordering::Relaxed);
            return Ok(());
        }
        if self.is_registered() {
            // SAFETY: `alloc` borrowed the cache until it is destroyed, and it was not.
            unsafe { pages.register(this) };
        }
        Err(CacheInUse { objects })
    }

    /// # Safety
    /// `shrinker` is the pointer that was registered.
    unsafe fn on_shrink(
        shrinker: NonNull<Shrinker<P>>,
        _: PageSource<'_, P>,
        request: ShrinkRequest,
    ) {
        // SAFETY: the shrinker is the first field of a cache, which the walk keeps registered.
        unsafe { shrinker.cast::<Self>().as_ref() }.shrink(request);
    }

    /// Gives back what the request asks for, and the cursors' own frames once no CPU is using them.
    pub(crate) fn shrink(&self, request: ShrinkRequest) {
        // A cache is on the frames' list a moment before it knows its nodes, and holds nothing until then.
        if !self.is_registered() {
            return;
        }
        let (pages, slabs) = (self.frames.pages(), self.slabs());
        let is_tick = matches!(request, ShrinkRequest::Tick);
        #[cfg(feature = "debug")]
        if let (ShrinkRequest::Drain, Some(layer)) = (request, self.checked()) {
            layer.give_way(1);
        }
        let keeps_a_slab = |cpu| {
            let mut spare = Ring::EMPTY;
            let keeps = self.cursors.with(pages, cpu, |cursor| {
                slabs.shrink_cursor(cursor, is_tick, &mut spare);
                cursor.has_slab().then_some(())
            });
            slabs.release(spare);
            keeps.is_some()
        };
        if let ShrinkRequest::DrainCpu(cpu) = request {
            keeps_a_slab(cpu);
            return;
        }
        // The claims end before the cursors go, so another CPU's drain that finds no cursors misses no slab.
        if self.cursors.cpus(pages).filter(|&cpu| keeps_a_slab(cpu)).count() == 0 || !is_tick {
            self.cursors.withdraw(pages, &slabs);
        }
        slabs.shrink(is_tick);
        Supply::of(pages).shrink();
    }

    /// This cache's figures. They are exact while no other CPU is using it.
    ///
    /// Takes time in the number of its slabs and of CPUs, in short steps. An interrupt handler may call it.
    #[must_use]
    pub fn stats(&self) -> SlabStats {
        let (pages, mut stats) = (self.frames.pages(), self.slabs().stats(Some(self.name)));
        let requests = |cpu| self.cursors.with(pages, cpu, |cursor| Some(cursor.requests()));
        stats.requests += self.cursors.cpus(pages).filter_map(requests).sum::<u64>();
        stats.frames = stats.frames + FrameCount::from_usize(self.cursors.frames());
        #[cfg(feature = "debug")]
        {
            stats.used = stats.used.saturating_sub(self.ledger.with(|it| it.waiting()) as u64);
        }
        let sizeless = self.sizeless.with(|live| *live as u64);
        SlabStats { used: stats.used + sizeless, slots: stats.slots + sizeless, ..stats }
    }

    /// The most objects that were live at once, since the start or [`reset_peak`](Self::reset_peak).
    ///
    /// A slab's objects are counted as a CPU claims it, and its frees up to half a slab at a time. So this is
    /// never below the true peak, and is above it by at most a slab for each CPU and half of the other slots.
    /// Takes constant time. An interrupt handler may call it.
    #[must_use]
    pub fn peak(&self) -> u64 {
        (self.counter.peak.get() / self.slot_size().max(1)) as u64
    }

    /// Starts [`peak`](Self::peak) again from the present use.
    ///
    /// Takes constant time. An interrupt handler may call it.
    pub fn reset_peak(&self) {
        self.counter.reset();
    }

    /// Applies `work` to each cache that is registered with the frames.
    pub(crate) fn map_all<R>(
        pages: PageSource<'_, P>,
        mut work: impl FnMut(&Self) -> R,
    ) -> impl Iterator<Item = R> {
        // SAFETY: a shrinker of this kind heads a cache, which stays until the walk has moved on.
        pages.shrinkers(ShrinkerKind::Cache).map(move |it| work(unsafe { it.cast().as_ref() }))
    }

    pub(crate) fn validate(&self) -> Result<(), Corruption> {
        if self.is_registered() { self.slabs().validate() } else { Ok(()) }
    }
}

impl<P: Platform> fmt::Debug for RawCache<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RawCache").field(&self.stats()).finish()
    }
}

impl<P: Platform> Frames<P> {
    /// The figures of every [`Cache`](crate::Cache) and [`RawCache`] that has been used with these frames.
    ///
    /// Each step takes time in the cache's slabs and the number of CPUs, and allocates nothing. An interrupt handler may call
    /// it.
    pub fn caches(&self) -> impl Iterator<Item = SlabStats> {
        RawCache::map_all(self.pages(), RawCache::stats)
    }
}

/// A [`RawCache`] was not destroyed, because it has live objects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt-1", derive(defmt::Format))]
#[non_exhaustive]
pub struct CacheInUse {
    /// How many.
    pub objects: u64,
}

impl fmt::Display for CacheInUse {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the cache still has live objects: {}", self.objects)
    }
}

impl core::error::Error for CacheInUse {}
