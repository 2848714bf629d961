//! The root of the metadata: the zones, the table, and where the direct map is.

use core::{iter, ptr};

use super::Context;
use super::cache::CacheSize;
use super::zone::Zone;
use crate::base::carver::Carver;
use crate::base::extent::{Extent, Frame, FrameShift};
use crate::frames::meta::{BLOCK, Lifetime, Link, Moved, Room, Stores, Table, ZoneKey};
use crate::frames::zone::{Counts, Hull, Pool};
use crate::map::Awaits;
use crate::platform::Platform;
use crate::sync::{AtomicPtr, AtomicU8, AtomicUsize, Lock, Ordering, compare_and_swap};
use crate::{NodeId, PhysAddr};

pub(crate) type ZoneRef<P> = &'static Zone<P>;
pub(crate) type Distances = fn(NodeId, NodeId) -> u8;

/// RAM that has room for its metadata, but is not usable until the kernel reclaims it.
struct Dormant {
    next: Link<Self>,
    extent: Extent,
    key: ZoneKey,
    /// The bits of `Awaits`.
    awaits: AtomicU8,
}

#[repr(C)]
pub(crate) struct Zones<P> {
    pub(crate) table: Table,
    /// Where physical address 0 is, or would be, in the direct map.
    origin: AtomicPtr<u8>,
    /// The first frame that is not in the direct map.
    ceiling: AtomicUsize,
    pub(super) hull: Hull,
    /// In order of preference. It is set last, so it tells whether the allocator has started.
    zones: Link<Zone<P>>,
    dormant: Link<Dormant>,
    /// How many requests have drained the caches and are searching. Meanwhile the caches stay empty and blocks stay in
    /// their pools, so that no CPU hides a frame from them (invariant 3).
    pub(super) searchers: AtomicUsize,
    distances: Lock<Option<Distances>, P>,
}

impl<P: Platform> Zones<P> {
    pub(crate) const SHIFT: FrameShift = {
        let size = P::FRAME_SIZE;
        assert!(size.is_power_of_two() && size >= 64 && size <= 65536, "unsupported FRAME_SIZE");
        FrameShift::of(size as u64)
    };

    pub(crate) const fn new() -> Self {
        Self {
            table: Table::new(),
            origin: AtomicPtr::new(ptr::null_mut()),
            ceiling: AtomicUsize::new(0),
            hull: Hull::empty(),
            zones: Link::none(),
            dormant: Link::none(),
            searchers: AtomicUsize::new(0),
            distances: Lock::new(None),
        }
    }

    pub(crate) fn is_started(&self) -> bool {
        self.zones.get().is_some()
    }

    #[inline]
    pub(crate) fn are_searched(&self) -> bool {
        self.searchers.load(Ordering::Relaxed) != 0
    }

    /// It is written before any link is set, so whoever has found a frame sees it.
    #[inline]
    pub(crate) fn origin(&self) -> *mut u8 {
        self.origin.load(Ordering::Relaxed)
    }

    #[inline]
    pub(crate) fn ceiling(&self) -> Frame {
        // Pairs with the release in `raise_ceiling`, which follows the kernel's new page-table entries.
        Frame(self.ceiling.load(Ordering::Acquire))
    }

    /// From the lowest frame of RAM to the highest.
    #[inline]
    pub(crate) fn extent(&self) -> Extent {
        self.hull.get()
    }

    /// What a request that does not say where it may lie stays below. Whoever gets a frame that stays put is likely to
    /// touch it, unless there is no direct map at all.
    #[inline]
    pub(crate) fn default_ceiling(&self, lifetime: Lifetime) -> Frame {
        let ceiling = self.ceiling();
        let is_free = lifetime == Lifetime::Movable || ceiling <= self.extent().start;
        if is_free { Frame::END } else { ceiling }
    }

    /// A pointer that is meaningful below the ceiling.
    #[inline]
    pub(crate) fn pointer_to(&self, frame: Frame) -> *mut u8 {
        self.origin().wrapping_add(Self::SHIFT.address(frame).get() as usize)
    }

    #[inline]
    pub(crate) fn to_physical(&self, address: usize) -> PhysAddr {
        PhysAddr::from_usize(address.wrapping_sub(self.origin().addr()))
    }

    /// The most preferred first.
    #[inline]
    pub(crate) fn zones(&self) -> impl Iterator<Item = ZoneRef<P>> + Clone + use<P> {
        self.zones.chain(|zone| &zone.next)
    }

    #[cfg_attr(target_pointer_width = "64", inline)]
    #[cfg_attr(not(target_pointer_width = "64"), inline(never))]
    pub(crate) fn zone(&self, key: ZoneKey) -> Option<ZoneRef<P>> {
        self.zones().find(|zone| zone.key() == key)
    }

    /// The zones of a node that have RAM below `ceiling`.
    #[inline]
    pub(crate) fn near(&self, node: NodeId, ceiling: Frame) -> impl Iterator<Item = ZoneRef<P>> {
        self.zones().filter(move |it| it.key().node() == node && it.extent().start < ceiling)
    }

    /// The zones that could serve a request.
    pub(crate) fn usable(&self, context: &Context) -> impl Iterator<Item = ZoneRef<P>> + Clone {
        self.zones()
            .filter(|it| context.admits(it.key()) && it.extent().start < context.wanted.ceiling)
    }

    /// As `usable`, with those of the request's own node first.
    pub(crate) fn usable_near_first(&self, context: &Context) -> impl Iterator<Item = ZoneRef<P>> {
        let (usable, is_near) =
            (self.usable(context), |it: &ZoneRef<P>| it.key().node() == context.node);
        usable.clone().filter(is_near).chain(usable.filter(move |it| !is_near(it)))
    }

    /// The zone of a frame that is allocated or free.
    #[inline]
    pub(crate) fn zone_of(&self, key: ZoneKey) -> ZoneRef<P> {
        self.zone(key).unwrap_or_else(|| unreachable!("all RAM is in a zone"))
    }

    /// Runs `work` on a zone's pool, under its lock.
    #[inline]
    pub(crate) fn with_pool<R>(&self, zone: &Zone<P>, work: impl FnOnce(&mut Pool<'_>) -> R) -> R {
        zone.with_pool(&self.table, work)
    }

    /// One of the zones' counts, added up. It takes no lock.
    #[cfg_attr(target_pointer_width = "64", inline)]
    #[cfg_attr(not(target_pointer_width = "64"), inline(never))]
    pub(crate) fn sum(&self, count: impl Fn(&Counts) -> usize) -> usize {
        self.zones().map(|zone| count(zone.counts())).sum()
    }

    pub(crate) fn total(&self) -> usize {
        self.sum(|it| it.total.get())
    }

    pub(crate) fn whole_blocks(&self) -> usize {
        self.zones().map(|zone| zone.free_in_whole() / BLOCK).sum()
    }

    /// The nodes that have memory, in ascending order.
    pub(crate) fn nodes(&self) -> impl Iterator<Item = NodeId> {
        let above =
            |last| self.zones().map(|it| it.key().node()).filter(|&it| Some(it) > last).min();
        iter::successors(above(None), move |&last| above(Some(last)))
    }

    /// Of the nodes that have memory, the next further from `home` than `node`. `home` itself comes first.
    pub(super) fn node_after(&self, home: NodeId, node: NodeId) -> Option<NodeId> {
        let others = self.zones().map(|zone| zone.key().node()).filter(|&other| other != home);
        let distances = others.clone().next().and_then(|_| self.distances.with(|it| *it));
        let rank = |to: NodeId| {
            u32::from(distances.map_or(0, |it| it(home, to))) << 16 | u32::from(to.get())
        };
        let least = if node == home { 0 } else { rank(node) + 1 };
        others.map(rank).filter(|&it| it >= least).min().map(|it| NodeId::new(it as u16))
    }

    /// `node`, or the nearest one if it has no memory.
    pub(crate) fn nearest_with_memory(&self, node: NodeId) -> Option<NodeId> {
        let has_memory = self.zones().any(|zone| zone.key().node() == node);
        if has_memory { Some(node) } else { self.node_after(node, node) }
    }

    /// The RAM that waits to be reclaimed.
    pub(crate) fn dormant(&self) -> impl Iterator<Item = Extent> + use<P> {
        let all = self.dormant.chain(|it| &it.next);
        all.filter(|it| it.awaits.load(Ordering::Relaxed) != 0).map(|it| it.extent)
    }

    /// Notes that one kind of memory has been reclaimed, and gives the ranges that wait for no other.
    pub(crate) fn wake_dormant(&self, done: Awaits) -> impl Iterator<Item = (Extent, ZoneKey)> {
        self.dormant.chain(|it| &it.next).filter_map(move |dormant| {
            let awaits = dormant.awaits.load(Ordering::Relaxed);
            dormant.awaits.store(awaits & !done.bits(), Ordering::Relaxed);
            (awaits != 0 && awaits & !done.bits() == 0).then_some((dormant.extent, dormant.key))
        })
    }
}

/// Building. A `carve_` function only measures unless its carver is real.
impl<P: Platform> Zones<P> {
    /// # Safety
    ///
    /// There are no zones yet. RAM that is added is mapped at `origin`, as far as the ceiling says.
    pub(crate) unsafe fn configure(&self, origin: *mut u8, distances: Option<Distances>) {
        self.origin.store(origin, Ordering::Relaxed);
        self.distances.with(|it| *it = distances);
    }

    /// # Safety
    ///
    /// All the RAM below `ceiling` is in the direct map.
    pub(crate) unsafe fn raise_ceiling(&self, ceiling: Frame) {
        let (mut old, new) = (self.ceiling().0, ceiling.0);
        while old < new
            && let Err(found) = compare_and_swap::<P, _>(&self.ceiling, old, new, Ordering::Release)
        {
            old = found;
        }
    }

    /// The step by which a table that grows keeps its entries.
    pub(crate) fn copy_table(&self) {
        self.table.copy_to_successor(|key, copy| self.with_pool(self.zone_of(key), |_| copy()));
    }

    /// Gives the zone with that key room for more RAM within `frames`, and adds the zone if there is none.
    ///
    /// # Safety
    ///
    /// A real carver's memory is the metadata's for good, and nothing else is building.
    pub(crate) unsafe fn carve_zone(
        &self,
        carver: &mut Carver,
        (key, frames, room): (ZoneKey, Extent, Room),
        caches: CacheSize,
    ) {
        // SAFETY: with a real carver, the memory is real, and each table gets a part of it of its own.
        unsafe {
            if let Some(zone) =
                self.zone(key).is_none().then(|| Zone::carve(carver, key, caches)).flatten()
            {
                let better = self.zones().take_while(|other| other.key() < key).last();
                let link = better.map_or(&self.zones, |better| &better.next);
                zone.next.set(link.get());
                link.set(Some(zone));
            }
            match self.zone(key).filter(|_| carver.is_real()) {
                Some(zone) => self.with_pool(zone, |pool| {
                    zone.hull.cover(frames);
                    self.hull.cover(frames);
                    pool.blocks.stores.carve(carver, room);
                }),
                None => Stores::new().carve(carver, room),
            }
        }
    }

    /// # Safety
    ///
    /// A real carver's memory is the metadata's for good, and nothing else is building.
    pub(crate) unsafe fn carve_dormant(
        &self,
        carver: &mut Carver,
        (extent, key, awaits): (Extent, ZoneKey, Awaits),
    ) {
        let place = carver.packed::<Dormant>(1).cast::<Dormant>();
        if carver.is_real() {
            let awaits = AtomicU8::new(awaits.bits());
            // SAFETY: the carver has just set this place aside, in real memory.
            let dormant = unsafe {
                place.write(Dormant { next: Link::none(), extent, key, awaits });
                place.as_ref()
            };
            dormant.next.set(self.dormant.get());
            self.dormant.set(Some(dormant));
        }
    }

    /// Starts with the metadata of `other`.
    ///
    /// # Safety
    ///
    /// This has not started, nothing else is building, and `other` has started and is never used again.
    pub(super) unsafe fn take_over<Q: Platform>(&self, other: &Zones<Q>) {
        const { assert!(P::FRAME_SIZE == Q::FRAME_SIZE) };
        // SAFETY: the direct map is that of `other`, and a zone has the same layout on every platform.
        unsafe {
            self.configure(other.origin(), other.distances.with(|it| *it));
            self.raise_ceiling(other.ceiling());
            self.hull.cover(other.extent());
            self.dormant.set(other.dormant.get());
            self.table.take_over(&other.table);
            other.zones.raw().inspect(|first| self.zones.set_raw(first.cast()));
        }
    }

    /// Follows the direct map to `origin`, and reads nothing at the old addresses.
    ///
    /// # Safety
    ///
    /// `moved` gives the new address of every piece of metadata, and nothing else uses any.
    pub(super) unsafe fn relocate(&self, origin: *mut u8, moved: Moved<'_>) {
        self.origin.store(origin, Ordering::Relaxed);
        // SAFETY: each pointer is relocated once, before it is followed.
        unsafe {
            self.table.relocate(moved);
            iter::successors(self.zones.relocate(moved), |it| it.next.relocate(moved))
                .for_each(|it| it.relocate(moved));
            iter::successors(self.dormant.relocate(moved), |it| it.next.relocate(moved))
                .for_each(drop);
        }
    }
}
