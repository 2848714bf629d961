//! Single frames, through the per-CPU caches: the fast paths, and the batches behind them.

use core::slice;

use super::Frames;
use super::control::Alerts;
use super::cpu_cache::{CacheSlot, CpuCache};
use super::descriptor::{Client, Lifetime, State};
use super::stack::{BATCH, Entry, Stack};
use super::table::{Stretch, Zone};
use crate::extent::{Extent, Frame};
use crate::platform::{Cpus, Platform};
use crate::sync::Ordering;
use crate::{CpuId, NodeId, PhysAddr};

impl<P: Platform> Frames<P> {
    /// How many CPUs have a cache of their own; a power of two.
    #[inline(always)]
    pub(crate) fn cpu_slots(&self) -> usize {
        self.cache_mask.load(Ordering::Relaxed) + 1
    }

    #[inline(always)]
    pub(crate) fn cpu_slot(&self, cpu: CpuId) -> usize {
        // The optimiser keeps an atomic load, even where every caller is known to be CPU 0.
        if cpu.get() == 0 { 0 } else { cpu.slot(self.cache_mask.load(Ordering::Relaxed)) }
    }

    pub(super) fn cache_slots(&self) -> &[CacheSlot] {
        match self.caches.raw() {
            none if none.is_null() => &[],
            // SAFETY: there are that many, and the mask was written before the link.
            first => unsafe { slice::from_raw_parts(first, self.cpu_slots()) },
        }
    }

    #[inline(always)]
    pub(super) fn cache_of(&self, cpu: CpuId) -> Option<&CacheSlot> {
        let first = self.caches.raw();
        // SAFETY: as in `cache_slots`.
        (!first.is_null()).then(|| unsafe { &*first.add(self.cpu_slot(cpu)) })
    }

    /// The whole of the fast path of an allocation.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn pop(
        &self,
        lifetime: Lifetime,
        state: State,
        fits: impl FnOnce(PhysAddr) -> bool,
    ) -> Option<Entry> {
        let node = P::Cpus::node();
        self.cache_of(P::Cpus::id())?.with_own::<P, _>(
            #[inline(always)]
            |cache| {
                if cache.node == node {
                    cache.stacks[lifetime as usize].pop(state, fits)
                } else {
                    None
                }
            },
        )
    }

    /// Fills the start of `addresses` under one lock, and returns how many it filled.
    pub(super) fn pop_many(
        &self,
        lifetime: Lifetime,
        state: State,
        addresses: &mut [PhysAddr],
    ) -> usize {
        let (node, Some(slot)) = (P::Cpus::node(), self.cache_of(P::Cpus::id())) else { return 0 };
        slot.with_own::<P, _>(|cache| {
            let (is_home, stack) = (cache.node == node, &mut cache.stacks[lifetime as usize]);
            let fill =
                |to: &mut PhysAddr| stack.pop(state, |_| true).map(|entry| *to = entry.address());
            if is_home { addresses.iter_mut().take(2 * BATCH).map_while(fill).count() } else { 0 }
        })
    }

    /// The whole of the fast path of a free. `false` means that nothing happened.
    #[inline(always)]
    pub(super) fn stash(&self, address: PhysAddr, client: Client) -> bool {
        self.cache_of(P::Cpus::id()).is_some_and(
            #[inline(always)]
            |slot| {
                slot.with_own::<P, _>(
                    #[inline(always)]
                    |cache| cache.stash::<P>(Self::GRAIN, address, client),
                )
            },
        )
    }

    /// As `pop`, after refilling an empty stack from the CPU's own node.
    #[inline(never)]
    pub(super) fn refill_and_pop(
        &self,
        lifetime: Lifetime,
        state: State,
        ceiling: Frame,
    ) -> Option<Entry> {
        let (slot, node) = (self.cache_of(P::Cpus::id())?, P::Cpus::node());
        let (home, mut taken) = (self.home_of(node)?, 0);
        let entry = slot.with_own::<P, _>(|cache| {
            self.settle(cache, node)?;
            let stack = &mut cache.stacks[lifetime as usize];
            if stack.entries().is_empty() {
                let mut zones =
                    self.zone_list().filter(|it| it.key.node == home && it.spare(false) > 0);
                taken = zones.find_map(|zone| self.refill(stack, zone, lifetime))?;
            }
            stack.pop(state, |address| Self::GRAIN.floor(address) < ceiling)
        });
        self.note_taken(taken.into());
        entry
    }

    /// Makes a cache fit for a CPU of `node`. `None` while a request is short of memory: it must be
    /// able to rely on caches that it has drained staying empty (invariant 3).
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn settle(&self, cache: &mut CpuCache, node: NodeId) -> Option<()> {
        if cache.node != node {
            // The old node's frames leave a few at a time; meanwhile this CPU goes without a cache.
            cache.close();
            if let Some(stack) = cache.stacks.iter_mut().find(|stack| stack.is_deep()) {
                self.flush(stack, 2 * BATCH);
                return None;
            }
            self.empty(cache);
            cache.node = node;
        }
        (!self.alerts().contains(Alerts::STARVING)).then_some(())
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn refill(&self, stack: &mut Stack, zone: &Zone, lifetime: Lifetime) -> Option<u32> {
        zone.lock::<P, _>(|pool| {
            let batch = zone.spare(false).min(stack.batch() as u64) as u32;
            let mut source = (lifetime, batch);
            if batch > 0 && !pool.has_singles(lifetime) && !pool.break_next(lifetime) {
                // Few, since each may pin a block that could otherwise be emptied.
                source = (
                    Lifetime::ALL.into_iter().find(|&it| pool.has_singles(it))?,
                    batch.div_ceil(4),
                );
            }
            let taken = pool.take_singles::<P>(source.0, source.1, stack);
            stack.note_refill(taken);
            (taken > 0).then_some(taken)
        })
    }

    /// As `stash`, after moving the window and making room, if the frame belongs in this CPU's cache.
    #[inline(never)]
    pub(super) fn flush_and_stash(
        &self,
        stretch: &Stretch,
        address: PhysAddr,
        client: Client,
    ) -> Option<()> {
        let lifetime = stretch.peek(Self::GRAIN.floor(address)).cached_as()?;
        self.with_window_on(stretch, lifetime, |cache| {
            let stack = &mut cache.stacks[lifetime as usize];
            if stack.is_full() {
                let count = stack.note_overflow();
                self.flush(stack, count);
                stack.shrink(stack.batch());
            }
            cache.stash::<P>(Self::GRAIN, address, client).then_some(())
        })
    }

    /// Moves this CPU's window to `stretch` and runs `work`, if frames from there belong in its cache.
    #[inline]
    pub(super) fn with_window_on(
        &self,
        stretch: &Stretch,
        lifetime: Lifetime,
        work: impl FnOnce(&mut CpuCache) -> Option<()>,
    ) -> Option<()> {
        let (slot, node, zone) = (self.cache_of(P::Cpus::id())?, P::Cpus::node(), stretch.zone());
        // A cache must not hand out a remote or scarce frame, or keep one from the emergency reserve.
        let mut better = self.zone_list().take_while(|other| other.key < zone.key);
        if self.home_of(node)? != zone.key.node
            || zone.free.get() < zone.floor.get()
            || better.any(|other| other.key.node == zone.key.node && other.spare(false) > 0)
        {
            return None;
        }
        slot.with_own::<P, _>(|cache| {
            self.settle(cache, node)?;
            let newest = cache.stacks[lifetime as usize].entries().last();
            let newest = newest.and_then(|it| self.stretch_at(Self::GRAIN.floor(it.address())));
            if newest.is_some_and(|other| other.zone().key < zone.key) {
                return None;
            }
            cache.open(Self::GRAIN, stretch);
            work(cache)
        })
    }

    /// Returns `count` frames of a stack to their pools.
    #[inline(never)]
    fn flush(&self, stack: &mut Stack, count: usize) {
        let frame_of = |entry: &Entry| Self::GRAIN.floor(entry.address());
        let gone = stack.surplus(count);
        let mut left = &stack.entries()[gone.clone()];
        while let Some(stretch) = left.first().and_then(|entry| self.stretch_at(frame_of(entry))) {
            stretch.zone().lock::<P, _>(|pool| {
                while let Some(first) = left.first().map(frame_of)
                    && stretch.extent.contains(first)
                {
                    // Frames that share a word of a free map go back together.
                    let word = Extent::at(Frame(first.0 & !63), 64).clip(stretch.extent);
                    let places = left.iter().map(|it| frame_of(it).0.wrapping_sub(word.start.0));
                    let (bits, count) = places
                        .take_while(|&place| place < word.end - word.start)
                        .fold((0, 0), |(bits, count), place| (bits | 1 << (place % 64), count + 1));
                    pool.give_singles(stretch, first, bits << (word.start.0 % 64), count as u16);
                    left = &left[count..];
                }
            });
        }
        stack.discard(gone);
    }

    fn empty(&self, cache: &mut CpuCache) {
        cache.close();
        self.clear_shelves(cache, |shelf| shelf.entries().len());
        for stack in &mut cache.stacks {
            let count = stack.entries().len();
            self.flush(stack, count);
            stack.shrink(usize::MAX);
        }
    }

    /// Returns up to `count` frames of one stack, masking interrupts for two batches at a time.
    fn trim(&self, slot: &CacheSlot, lifetime: usize, count: usize) {
        for done in (0..count).step_by(2 * BATCH) {
            slot.with_own::<P, _>(|cache| {
                let stack = &mut cache.stacks[lifetime];
                let step = (count - done).min(2 * BATCH).min(stack.entries().len());
                self.flush(stack, step);
                stack.shrink(step);
            });
        }
    }

    pub(super) fn drain_cache(&self, slot: &CacheSlot) {
        let deep = slot.with_own::<P, _>(|cache| {
            let counts = cache.stacks.each_mut().map(|stack| stack.entries().len());
            let is_deep = cache.stacks.iter().any(Stack::is_deep);
            if !is_deep {
                self.empty(cache);
            }
            is_deep.then_some(counts)
        });
        if let Some(counts) = deep {
            counts.into_iter().enumerate().for_each(|(index, count)| self.trim(slot, index, count));
            slot.with_own::<P, _>(|cache| self.empty(cache));
        }
    }

    pub(super) fn drain_caches(&self) {
        self.cache_slots().iter().for_each(|slot| self.drain_cache(slot));
    }

    /// Returns half as many frames as went unused since the last call.
    pub(super) fn decay_caches(&self) {
        for slot in self.cache_slots() {
            let idle = slot.with_own::<P, _>(|cache| {
                self.clear_shelves(cache, |shelf| shelf.age().div_ceil(2));
                cache.stacks.each_mut().map(Stack::age)
            });
            for (index, idle) in idle.into_iter().enumerate() {
                self.trim(slot, index, idle.div_ceil(2));
            }
        }
    }

    pub(super) fn cached(&self) -> u64 {
        let count = |cache: &mut CpuCache| {
            cache.all_stacks().map(|(frames, stack)| frames * stack.entries().len() as u64).sum()
        };
        self.cache_slots().iter().map(|slot| slot.with_own::<P, u64>(count)).sum()
    }
}
