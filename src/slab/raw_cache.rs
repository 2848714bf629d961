//! A typed cache without its type, so that a program has one copy of this code.
//!
//! The cache is split into shards by node and CPU. Each slab belongs to one shard, and an object
//! returns to its slab's shard whichever CPU frees it.

use core::alloc::Layout;
use core::ptr::{self, NonNull};

use super::depot::{Depot, Surplus};
use super::header::{Recipe, Slab, Want};
use super::{Label, SlabStats, Slot, Use};
use crate::Corruption;
use crate::arena::poison;
use crate::frames::{Effort, Errand, Frames, Hoard, HoardKind};
use crate::platform::{Cpus, Platform};
use crate::sync::{AtomicU8, Lock, Ordering, Padded};
use crate::{CpuId, FrameCount, MisuseKind, NodeId};

const SHARDS: usize = if cfg!(target_pointer_width = "64") { 8 } else { 1 };

struct Shard {
    depot: Depot,
    /// The address of a freed object that has a run to itself, kept for the next request.
    spare: Option<usize>,
    /// Whether the spare was already there at the last tick.
    spare_is_idle: bool,
    /// Objects outside slabs that were made here, less those freed here; only the sum has meaning.
    loose: usize,
    requests: u64,
    failures: u64,
}

/// Where a cache's objects live.
#[derive(Clone, Copy)]
enum Storage {
    Nowhere,
    Slabs,
    /// This many frames each. An object that nearly fills them gains nothing from a slab, and
    /// would lose a frame to its header.
    Runs(usize),
}

#[repr(C)]
pub(super) struct RawCache<P: Platform> {
    /// First, so that a pointer to it is a pointer to the cache.
    hoard: Hoard<P>,
    name: &'static str,
    pub(super) frames: &'static Frames<P>,
    size: usize,
    align: usize,
    storage: Storage,
    /// How many groups of shards the nodes are spread over: a power of two, or 0 before first use.
    groups: AtomicU8,
    shards: [Padded<Lock<Shard>>; SHARDS],
}

impl<P: Platform> RawCache<P> {
    pub(super) const fn new(name: &'static str, frames: &'static Frames<P>, of: Layout) -> Self {
        let mut cache = Self {
            hoard: Hoard::new(HoardKind::Cache, Self::visit),
            name,
            frames,
            size: of.size(),
            align: of.align(),
            storage: Storage::Nowhere,
            groups: AtomicU8::new(0),
            shards: [const {
                Padded(Lock::new(Shard {
                    depot: Depot::new(1),
                    spare: None,
                    spare_is_idle: false,
                    loose: 0,
                    requests: 0,
                    failures: 0,
                }))
            }; SHARDS],
        };
        cache.align_to(size_of::<usize>());
        cache
    }

    /// Only before first use.
    pub(super) const fn align_to(&mut self, align: usize) {
        if align > self.align {
            self.align = align;
        }
        self.size = self.size.next_multiple_of(self.align);
        let whole = self.size.next_multiple_of(P::FRAME_SIZE);
        self.storage = match self.size {
            0 => Storage::Nowhere,
            size if whole - size <= whole / 8 => Storage::Runs(whole / P::FRAME_SIZE),
            _ => Storage::Slabs,
        };
    }

    /// The caches that have been used with `frames`.
    pub(super) fn all(frames: &Frames<P>) -> impl Iterator<Item = &'static Self> {
        frames.hoards().filter_map(|hoard| {
            // SAFETY: hoards outlive the frames, and one of this kind heads a `&'static RawCache`.
            unsafe {
                matches!(hoard.as_ref().kind(), HoardKind::Cache).then(|| hoard.cast().as_ref())
            }
        })
    }

    fn identity(&self) -> usize {
        ptr::from_ref(self).addr()
    }

    fn groups(&self) -> usize {
        if SHARDS == 1 { 1 } else { usize::from(self.groups.load(Ordering::Relaxed)).max(1) }
    }

    #[inline]
    #[allow(clippy::modulo_one, reason = "1 only on 32-bit targets")]
    fn shard_for(&self, cpu: CpuId, node: impl FnOnce() -> NodeId) -> usize {
        let groups = self.groups();
        let group = if groups == 1 { 0 } else { usize::from(node().get()) & (groups - 1) };
        if SHARDS == 1 { 0 } else { (self.frames.cpu_slot(cpu) * groups + group) % SHARDS }
    }

    #[inline]
    fn own_shard(&self) -> usize {
        self.shard_for(P::Cpus::id(), P::Cpus::node)
    }

    fn shard_at(&self, address: usize) -> usize {
        self.shard_for(P::Cpus::id(), || self.frames.node_of(address))
    }

    #[inline]
    #[allow(clippy::modulo_one, reason = "1 only on 32-bit targets")]
    fn with_shard<R>(&self, shard: usize, work: impl FnOnce(&mut Shard) -> R) -> R {
        if shard != self.own_shard() {
            P::note_shared_lock();
        }
        self.shards[shard % SHARDS].with_own::<P, R>(work)
    }

    #[cold]
    fn enlist(&'static self) {
        // SAFETY: the cache is borrowed for good, and `visit` expects this pointer.
        unsafe { self.frames.enlist(NonNull::from(self).cast()) };
        let last = self.frames.nodes().map(|node| usize::from(node.get())).max().unwrap_or(0);
        // Any value gives a valid shard, so this orders nothing.
        self.groups.store((last + 1).next_power_of_two().min(SHARDS) as u8, Ordering::Relaxed);
    }

    pub(super) fn alloc(&'static self) -> Option<NonNull<u8>> {
        let started = self.groups.load(Ordering::Relaxed) != 0 || {
            let started = self.frames.is_started();
            if started {
                self.enlist();
            }
            started
        };
        #[cfg(feature = "stress")]
        let started = started && (self.size == 0 || !self.frames.stress_refuses());
        let shard = self.own_shard();
        let block = match self.storage {
            Storage::Nowhere => {
                self.with_shard(shard, Shard::count_loose);
                NonNull::new(ptr::without_provenance_mut(self.align))
            }
            _ if !started => None,
            Storage::Slabs => self.alloc_slot(shard),
            Storage::Runs(frames) => self.alloc_run(shard, frames),
        };
        if block.is_none() {
            self.with_shard(shard, |shard| {
                shard.requests += 1;
                shard.failures += 1;
            });
        }
        block
    }

    #[inline]
    fn alloc_slot(&self, shard: usize) -> Option<NonNull<u8>> {
        let slot = match self.take(shard, None) {
            Ok(slot) => slot,
            Err(want) => {
                self.grow(want, Effort::Quick).or_else(|| self.grow(want, Effort::Full))?
            }
        };
        Some(slot.hand_out(self.frames, self.size))
    }

    #[inline]
    fn take(&self, index: usize, fresh: Option<Slab>) -> Result<Slot, Want> {
        let mut surplus = Surplus::default();
        let slot = self.with_shard(index, |shard| {
            if let Some(slab) = fresh {
                // SAFETY: the slab was made for this shard.
                unsafe { shard.depot.stock(slab, &mut surplus) };
            }
            let slot = shard.depot.take_one().ok_or_else(|| shard.depot.want(index))?;
            shard.requests += 1;
            Ok(slot)
        });
        surplus.release(self.frames);
        slot
    }

    /// A slot from a new slab, or failing that from any shard.
    #[cold]
    fn grow(&self, want: Want, effort: Effort) -> Option<Slot> {
        let (owner, size, align) = (self.identity(), self.size, self.align);
        let recipe = Recipe { purpose: Use::Typed, owner, size, align, node: self.preference() };
        match Slab::obtain(self.frames, recipe, want, effort, |address| self.shard_at(address)) {
            Some((slab, shard)) => self.take(shard, Some(slab)).ok(),
            None => (0..SHARDS).find_map(|shard| self.take(shard, None).ok()),
        }
    }

    fn preference(&self) -> Option<NodeId> {
        Some(P::Cpus::node())
    }

    fn alloc_run(&self, shard: usize, count: usize) -> Option<NonNull<u8>> {
        let label = |purpose| Label::whole(purpose, self.identity()).tag(0);
        let block = match self.with_shard(shard, |shard| shard.spare.take()) {
            Some(address) => {
                let block = self.reclaim_spare(address)?;
                // SAFETY: the run is this cache's, and now this call's alone.
                unsafe { self.frames.retag(block, label(Use::Head)) };
                block
            }
            None => {
                let tag = |index| label(if index == 0 { Use::Head } else { Use::Tail });
                self.frames.take_tagged(count, self.align, self.preference(), Effort::Full, tag)?
            }
        };
        self.with_shard(shard, Shard::count_loose);
        Some(block)
    }

    /// Checks the poison of a spare that has left its shard.
    fn reclaim_spare(&self, address: usize) -> Option<NonNull<u8>> {
        let block = NonNull::new(self.frames.pointer(address))?;
        // SAFETY: `free` filled these bytes, and nobody else has the run.
        if let Some(damage) = unsafe { poison::first_damage(block, self.size) } {
            self.frames.report(MisuseKind::WriteAfterFree.at(damage as u64));
        }
        Some(block)
    }

    fn release_spare(&self, spare: Option<usize>) {
        if let Storage::Runs(count) = self.storage
            && let Some(block) = spare.and_then(|address| self.reclaim_spare(address))
        {
            // SAFETY: this is a run that `alloc_run` took, and it has left its shard.
            unsafe { self.frames.give_tagged(block, count) };
        }
    }

    /// Checks that a live object of this cache starts at `address`; if in a slab, gives its slot and
    /// its shard.
    ///
    /// # Safety
    /// No other CPU releases a slab at `address` meanwhile. None can if the object is live.
    #[inline]
    pub(super) unsafe fn find(&self, address: usize) -> Result<Option<(Slot, usize)>, MisuseKind> {
        if let Storage::Nowhere = self.storage {
            return if address == self.align { Ok(None) } else { Err(MisuseKind::Foreign) };
        }
        let Some(label) = Label::at(self.frames, address) else {
            return Err(match self.frames.plain_len(address) {
                Err(MisuseKind::Double) => MisuseKind::Double,
                _ => MisuseKind::Foreign,
            });
        };
        match label.purpose() {
            // SAFETY: the label is a slab's, and the caller promises the rest.
            Use::Typed => unsafe {
                if Slab::holding(self.frames, label, address).header().owner != self.identity() {
                    return Err(MisuseKind::Foreign);
                }
                Ok(Some((Slot::find(self.frames, label, address)?, label.shelf())))
            },
            purpose if label != Label::whole(purpose, self.identity()) => Err(MisuseKind::Foreign),
            Use::Head if address.is_multiple_of(P::FRAME_SIZE) => Ok(None),
            Use::Head | Use::Tail => Err(MisuseKind::Interior),
            Use::Spare => Err(MisuseKind::Double),
            _ => Err(MisuseKind::Foreign),
        }
    }

    /// # Safety
    /// Nothing uses the object at `address` any more.
    pub(super) unsafe fn free(&self, address: usize) {
        // SAFETY: the caller's promise.
        match unsafe { self.find(address) } {
            Ok(Some((slot, shard))) => {
                let mut surplus = Surplus::default();
                // SAFETY: the slot is held, and from that shard's depot.
                unsafe {
                    slot.retire(self.size);
                    self.with_shard(shard, |it| it.depot.put(self.frames, slot, &mut surplus));
                }
                surplus.release(self.frames);
            }
            // SAFETY: the caller's promise, and `find` accepted the address.
            Ok(None) => unsafe { self.free_loose(address) },
            Err(kind) => self.frames.report(kind.at(address as u64)),
        }
    }

    /// # Safety
    /// `address` is that of an object outside slabs, which nothing uses any more.
    unsafe fn free_loose(&self, address: usize) {
        let (Storage::Runs(_), Some(block)) =
            (self.storage, NonNull::new(self.frames.pointer(address)))
        else {
            return self.with_shard(self.own_shard(), |it| it.loose = it.loose.wrapping_sub(1));
        };
        // SAFETY: the run is this cache's, and unused.
        unsafe {
            self.frames.retag(block, Label::whole(Use::Spare, self.identity()).tag(0));
            poison::fill(block, self.size);
        }
        self.release_spare(self.with_shard(self.shard_at(address), |shard| {
            shard.loose = shard.loose.wrapping_sub(1);
            shard.spare_is_idle = false;
            shard.spare.replace(address)
        }));
    }

    /// # Safety
    /// `hoard` is the pointer that `enlist` gave.
    unsafe fn visit(hoard: NonNull<Hoard<P>>, _: &Frames<P>, errand: Errand) {
        // SAFETY: the caller's promise.
        let cache = unsafe { hoard.cast::<Self>().as_ref() };
        // A shard serves several CPUs, so one that goes offline strands nothing: drain them all.
        let gradually = matches!(errand, Errand::Tick);
        for index in 0..SHARDS {
            let mut surplus = Surplus::default();
            let spare = cache.with_shard(index, |shard| {
                if gradually {
                    shard.depot.decay(&mut surplus);
                } else {
                    shard.depot.drain(&mut surplus);
                }
                let unwanted = !gradually || shard.spare_is_idle;
                shard.spare_is_idle = true;
                shard.spare.take_if(|_| unwanted)
            });
            surplus.release(cache.frames);
            cache.release_spare(spare);
        }
    }

    pub(super) fn stats(&self) -> SlabStats {
        let (mut stats, mut loose) = (SlabStats::new(Some(self.name), self.size), 0usize);
        for index in 0..SHARDS {
            self.with_shard(index, |shard| {
                shard.depot.count(&mut stats);
                loose = loose.wrapping_add(shard.loose);
                stats.cached += u64::from(shard.spare.is_some());
                stats.requests += shard.requests;
                stats.failures += shard.failures;
            });
        }
        // Below zero if an object was made and freed on other CPUs between two of the readings.
        let loose = (loose as isize).max(0) as u64;
        stats.used += loose;
        stats.slots += loose + stats.cached;
        if let Storage::Runs(count) = self.storage {
            stats.slabs = stats.slots;
            stats.frames = stats.slots * FrameCount::new(count as u64);
        }
        stats
    }

    pub(super) fn validate(&self) -> Result<(), Corruption> {
        (0..SHARDS).try_for_each(|index| {
            self.with_shard(index, |shard| shard.depot.validate(self.frames, index, false))
        })
    }
}

impl Shard {
    fn count_loose(&mut self) {
        self.requests += 1;
        self.loose = self.loose.wrapping_add(1);
    }
}
