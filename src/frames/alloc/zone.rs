//! A zone: all the RAM that has one key. It has a pool under one lock, and a home with a lock for each CPU.
//! RAM that is added later joins the zone that has its key, so the zones do not multiply with the additions.

use core::slice;

use super::cache::CacheSize;
use crate::base::carver::Carver;
use crate::base::extent::Extent;
use crate::frames::meta::{Blocks, HomeId, Link, Moved, Stores, Table, ZoneKey};
use crate::frames::zone::{Counts, FreeLists, FreeRuns, Home, Hull, Pool, Split};
use crate::platform::{Cpus, Platform};
use crate::sync::{Lock, Padded, Smp};

/// Its layout does not depend on `P`.
#[repr(C)]
pub(crate) struct Zone<P> {
    pub(super) next: Link<Self>,
    key: ZoneKey,
    /// The most surplus that a CPU's home keeps.
    batch: u32,
    pub(super) hull: Hull,
    /// The first of as many as CPUs have caches.
    homes: Link<CpuHome<P>>,
    home_count: usize,
    /// The rest changes often. It lies here so that it is off the line above, which every CPU reads.
    lists: Lock<(FreeLists, Stores), P>,
    runs: FreeRuns,
    pool: Home,
    counts: Counts,
}

type CpuHome<P> = Padded<Guarded<P>>;

#[repr(C)]
struct Guarded<P>(Lock<(), P>, Home);

impl<P: Platform> Zone<P> {
    /// Carves a zone that has no RAM yet, and with a real carver returns it.
    ///
    /// # Safety
    ///
    /// With a real carver, the carver's memory is real, and is the zone's for good.
    pub(super) unsafe fn carve(
        carver: &mut Carver,
        key: ZoneKey,
        caches: CacheSize,
    ) -> Option<&'static Self> {
        let homes = carver.packed::<CpuHome<P>>(caches.caches as u64).cast::<CpuHome<P>>();
        let zone = carver.packed::<Self>(1).cast::<Self>().as_ptr();
        carver.is_real().then_some(())?;
        const { assert!(!core::mem::needs_drop::<Self>()) };
        // SAFETY: the carver has just set these places aside. An assignment has nothing to drop; and of a constant that is
        // all zeroes, it takes no room on the boot stack or in flash.
        unsafe {
            *zone = const {
                Self {
                    next: Link::none(),
                    key: ZoneKey::FIRST,
                    batch: 0,
                    hull: Hull::empty(),
                    homes: Link::none(),
                    home_count: 0,
                    lists: Lock::new((FreeLists::new(), Stores::new())),
                    runs: FreeRuns::new(),
                    pool: Home::new(),
                    counts: Counts::new(),
                }
            };
            ((*zone).key, (*zone).batch, (*zone).home_count) = (key, caches.batch(), caches.caches);
            if P::CPU_CACHES && caches.caches > 0 {
                (0..caches.caches).for_each(|it| {
                    *homes.add(it).as_ptr() = const { Padded(Guarded(Lock::new(()), Home::new())) }
                });
                (*zone).homes.set_raw(homes);
            }
            zone.as_ref()
        }
    }

    #[inline]
    pub(crate) fn key(&self) -> ZoneKey {
        self.key
    }

    #[inline]
    pub(crate) fn counts(&self) -> &Counts {
        &self.counts
    }

    /// Its free frames that lie in whole blocks.
    #[inline]
    pub(crate) fn free_in_whole(&self) -> usize {
        self.runs.frames.get()
    }

    /// How many lie in split blocks, at least.
    pub(crate) fn free_in_split(&self) -> usize {
        self.counts.free().saturating_sub(self.free_in_whole())
    }

    /// From its lowest frame to its highest.
    #[inline]
    pub(crate) fn extent(&self) -> Extent {
        self.hull.get()
    }

    #[inline]
    fn split<'z>(&'z self, id: HomeId, home: &'z Home, batch: u32) -> Split<'z> {
        Split { home, id, batch, counts: &self.counts, smp: Smp::of::<P>() }
    }

    /// Runs `work` on the zone's pool, under its lock.
    #[inline]
    pub(super) fn with_pool<R>(&self, table: &Table, work: impl FnOnce(&mut Pool<'_>) -> R) -> R {
        self.lists.with(
            #[inline(always)]
            |(lists, stores)| {
                let blocks = Blocks { table, key: self.key, stores };
                let split = self.split(HomeId::POOL, &self.pool, 0);
                work(&mut Pool { blocks, lists, runs: &self.runs, split })
            },
        )
    }

    #[inline]
    fn cpu_homes(&self) -> &[CpuHome<P>] {
        let Some(first) = self.homes.raw().filter(|_| P::CPU_CACHES) else { return &[] };
        // SAFETY: `carve` wrote that many.
        unsafe { slice::from_raw_parts(first.as_ptr(), self.home_count) }
    }

    /// The CPUs' homes, to peek at.
    #[inline]
    pub(super) fn homes(&self) -> impl ExactSizeIterator<Item = (HomeId, &Home)> + Clone {
        self.cpu_homes().iter().enumerate().map(|(index, it)| (HomeId::of_cache(index), &it.1))
    }

    /// A home to peek at.
    #[inline]
    pub(super) fn home(&self, id: HomeId) -> &Home {
        self.cpu_homes().get(id.cache()).map_or(&self.pool, |it| &it.1)
    }

    /// That of the running CPU; or if CPUs have none, the pool.
    #[inline]
    pub(super) fn own_home(&self) -> HomeId {
        let mask = self.cpu_homes().len().checked_sub(1);
        mask.map_or(HomeId::POOL, |mask| HomeId::of_cache(P::Cpus::id().slot(mask)))
    }

    /// Runs `work` on a CPU's home, under its lock. `None` for the pool.
    #[inline]
    pub(super) fn with_home<R>(&self, id: HomeId, work: impl FnOnce(&Split<'_>) -> R) -> Option<R> {
        let Padded(Guarded(lock, home)) = self.cpu_homes().get(id.cache())?;
        if id != self.own_home() {
            P::note_shared_lock();
        }
        Some(lock.with_own(|()| work(&self.split(id, home, self.batch))))
    }

    /// The free frames that a request on this CPU can count on.
    #[inline]
    pub(super) fn spare(&self, critical: bool) -> usize {
        self.counts.spare(critical) + self.home(self.own_home()).surplus.get() as usize
    }

    /// # Safety
    ///
    /// `moved` is right, the zone has not been relocated yet, and nothing else uses it.
    pub(super) unsafe fn relocate(&self, moved: Moved<'_>) {
        // SAFETY: each of these pointers is the zone's own, and is relocated once.
        unsafe {
            self.homes.relocate(moved);
            let homes = self.homes().map(|it| it.1).chain([&self.pool]);
            let links = homes.flat_map(Home::links).chain(self.runs.bins.heads());
            links.for_each(|it| _ = it.relocate(moved));
            self.lists.with(|(lists, stores)| {
                lists.reserves.heads().iter().for_each(|it| _ = it.relocate(moved));
                stores.relocate(moved);
            });
        }
    }
}
