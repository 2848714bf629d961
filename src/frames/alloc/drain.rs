//! Opens and empties the CPUs' caches, and keeps them shut while a request searches or compaction runs.
#![forbid(unsafe_code)]

use super::allocator::Allocator;
use super::cache::{Cache, Claim, DEPTH, SHELVES, length_on, room_for};
use super::caches::Cpu;
use super::zones::Zones;
use crate::base::unwind::Finally;
use crate::frames::meta::{HomeId, ZoneKey};
use crate::platform::Platform;
use crate::sync::Ordering::{Acquire, Relaxed, Release};
use crate::{CpuId, NodeId};

impl<P: Platform> Allocator<P> {
    /// Makes a cache fit for a CPU of `node`. `None` if it cannot be used just now.
    #[cold]
    #[inline(never)]
    pub(super) fn open_cache(&self, index: usize, cpu: &Cpu<P>, node: NodeId) -> Option<()> {
        let source = self.zones.nearest_with_memory(node).filter(|_| !self.zones.are_searched())?;
        self.drain_one(index, cpu);
        cpu.cache.with_own(|cache| {
            let is_alike = (cache.node, cache.source) == (node, source);
            (is_alike || cpu.is_in_use.load(Relaxed) == 0).then_some(())?;
            // A searcher counts itself under this lock, and then either is seen here or sees the cache in use.
            let compactions = self.gate.with(|it| {
                (!self.zones.are_searched())
                    .then_some(*it)
                    .inspect(|_| cpu.is_in_use.store(1, Relaxed))
            })?;
            (cache.node, cache.source, cache.is_open, cache.may_shelve) =
                (node, source, true, compactions == 0);
            Some(())
        })
    }

    /// Closes and empties a cache, holding its lock for a few dozen runs at a time.
    fn drain_one(&self, index: usize, cpu: &Cpu<P>) {
        // Pairs with the release below: all that another drain took out of the cache is in the zones.
        let mut next = if cpu.is_in_use.load(Acquire) == 0 { SHELVES } else { 0 };
        while next < SHELVES {
            cpu.cache.with_own(|cache| {
                if next == 0 {
                    (cache.is_open, cache.zones) = (false, [ZoneKey::NONE; 3]);
                    for (block, unused) in cache.claims.iter_mut().filter_map(Claim::end) {
                        self.zones.unclaim(block, HomeId::of_cache(index), unused);
                    }
                }
                next = self.unload_some(cache, next);
                if !cache.is_open && cache.shelves.iter().all(|it| it.runs().is_empty()) {
                    cpu.is_in_use.store(0, Release);
                }
            });
        }
    }

    /// Frees what is on a few shelves from `next` on, and says how far it got.
    fn unload_some(&self, cache: &mut Cache, mut next: usize) -> usize {
        let mut freed = 0;
        while next < SHELVES && freed < DEPTH {
            while let Some(run) = cache.shelves[next].unload(length_on(next), Zones::<P>::SHIFT) {
                cache.run_room += room_for(length_on(next));
                self.zones.free_in(self.zones.record_of(run.extent().start), run);
                freed += 1;
            }
            next += 1;
        }
        next
    }

    pub(crate) fn drain_cpu(&self, cpu: CpuId) {
        self.cache_of(cpu).inspect(|&(index, cpu)| self.drain_one(index, cpu));
    }

    /// Empties every cache, but leaves the blocks in the CPUs' homes.
    pub(crate) fn empty_caches(&self) {
        self.caches().for_each(|(index, cpu)| self.drain_one(index, cpu));
    }

    /// Puts every free frame in a pool.
    pub(crate) fn drain(&self) {
        self.empty_caches();
        self.zones.settle_all();
    }

    /// Runs `work` while every free frame is in a pool.
    pub(crate) fn while_drained<R>(&self, work: impl FnOnce() -> R) -> R {
        let searchers = &self.zones.searchers;
        let sum = |change| searchers.load(Relaxed).wrapping_add_signed(change);
        let count = |change| self.gate.with(|_| searchers.store(sum(change), Relaxed));
        count(1);
        let _done = Finally(|| count(-1));
        self.drain();
        work()
    }

    /// Runs `work` while nothing is shelved, so that no frame is handed out again unless its block's guard agrees.
    pub(crate) fn without_shelves<R>(&self, work: impl FnOnce() -> R) -> R {
        // A cache finds out whether it may shelve when it is next opened.
        let count = |change| {
            self.gate.with(|it| *it = it.wrapping_add_signed(change));
            self.drain();
        };
        count(1);
        let _done = Finally(|| count(-1));
        work()
    }
}
