//! The slab engine: what a small class and a typed cache do when a cursor is empty or a slab is due.
//!
//! A lock is held for a few slabs at a time.

use core::cell::Cell;

use super::lists::{CLAIMED, EMPTY, FULL, LISTS, PARTIAL, Rules, SPARSE};
use super::{Cursor, Depot, Depots, Ring, Slab, SlabLists, SlabStats, Slot, Spec, State, Supply};
use super::{Tally, check_poison};
use crate::base::carver::Blank;
use crate::base::poison;
use crate::frames::{Effort, PageSource};
use crate::platform::Platform;
use crate::sync::decayed;
use crate::{Corruption, FrameCount};

pub(crate) type SlabDepot<P> = Depot<SlabLists, P>;

/// How many nearly empty slabs a drain counts again, over all the depots of a cache. Each failing request drains.
const DRAIN_ROUNDS: usize = 512;

/// Runs its argument on the running CPU's cursor, under that CPU's lock, or else on none.
pub(crate) type WithCursor<'a> = &'a dyn Fn(&mut dyn FnMut(Option<&mut Cursor>));

/// One cache, borrowed from the heap or the `RawCache` that stores its parts.
pub(crate) struct Slabs<'a, P: Platform> {
    pages: PageSource<'a, P>,
    spec: Spec,
    depots: Depots<'a, SlabLists, P>,
    rules: Rules,
    /// The most bytes of empty slabs in a depot.
    keep: usize,
}

impl<'a, P: Platform> Slabs<'a, P> {
    /// Once more than `tight` bytes are handed out, fuller slabs are used before new ones. Until the cache has
    /// `small` bytes, a slab must be half free to be claimed.
    ///
    /// # Safety
    /// The depots, and every cursor given to a method, are only ever used with these frames, and with this
    /// size, alignment and owner.
    #[inline]
    pub(crate) unsafe fn new(
        pages: PageSource<'a, P>,
        spec: Spec,
        depots: Depots<'a, SlabLists, P>,
        (keep, tight, small): (usize, usize, usize),
    ) -> Self {
        let rules = Rules {
            size: spec.size,
            is_tight: depots.taken() > tight,
            small: small >> depots.groups.len.ilog2(),
        };
        Self { pages, spec, depots, rules, keep }
    }

    /// Runs `work` under a depot's lock, and moves an empty slab that the depot may not keep to `spare`.
    #[inline]
    fn with<R>(
        &self,
        index: usize,
        spare: &mut Ring,
        work: impl FnOnce(&mut Tally, &mut SlabLists) -> R,
    ) -> R {
        self.depots.with(index, |tally, lists| {
            let result = work(tally, lists);
            if lists.empty_frames != 0 {
                self.trim(tally, lists, spare);
            }
            result
        })
    }

    fn trim(&self, tally: &mut Tally, lists: &mut SlabLists, spare: &mut Ring) {
        while lists.empty_frames * P::FRAME_SIZE > self.keep
            && let Some(slab) = lists.evict(tally, self.rules)
        {
            spare.push_back(slab);
        }
    }

    /// A slot in state `held`: from this CPU's depot, from one with room to spare, from a new slab, or else
    /// from any slab at all. With no `effort`, makes no new slab.
    pub(crate) fn alloc(
        &self,
        held: State,
        effort: Option<Effort>,
        with_cursor: WithCursor<'_>,
    ) -> Option<Slot> {
        let is_busy = Cell::new(false);
        let take = |index, first, new: Option<Slab>| {
            let (mut slot, mut spare) = (None, Ring::EMPTY);
            with_cursor(&mut |cursor| {
                is_busy.set(cursor.is_some());
                slot = self.take(cursor, held, (index, first, new), &mut spare);
            });
            self.release(spare);
            slot
        };
        let slot = take(self.depots.home, PARTIAL, None)
            .or_else(|| self.depots.lenders().find_map(|index| take(index, PARTIAL, None)))
            .or_else(|| self.grow(effort?, is_busy.get(), &|index, new| take(index, PARTIAL, new)))
            .or_else(|| self.depots.in_use().find_map(|index| take(index, SPARSE, None)))?;
        // SAFETY: the slot is ours now, and was filled when it was freed or its slab was made.
        unsafe { check_poison(self.pages, slot.block, self.spec.size) };
        Some(slot)
    }

    /// Takes a slot from the cursor, or from a slab on the lists from `first` on of depot `index`, to which
    /// `new` is added. The cursor keeps that slab, unless another request is about to fail.
    fn take(
        &self,
        cursor: Option<&mut Cursor>,
        held: State,
        (index, first, new): (usize, u8, Option<Slab>),
        spare: &mut Ring,
    ) -> Option<Slot> {
        let (mut cursor, mut old) =
            (cursor.filter(|_| P::CPU_CACHES && !self.pages.is_short()), None);
        if let Some(cursor) = &mut cursor {
            if new.is_none()
                && let Some(slot) = cursor.sweep_and_take(held)
            {
                return Some(slot);
            }
            old = cursor.clear();
            self.unclaim(old.take_if(|slab| usize::from(slab.depot) != index), spare);
        }
        self.with(index, spare, |tally, lists| {
            old.inspect(|&slab| _ = lists.file(tally, self.rules, slab));
            new.inspect(|&slab| lists.add(tally, self.rules, slab));
            let slab =
                lists.claim(tally, self.rules, if cursor.is_some() { first } else { SPARSE })?;
            let (mut once, is_kept) = (Cursor::BLANK, cursor.is_some());
            let cursor = cursor.unwrap_or(&mut once);
            cursor.start(
                slab,
                self.spec.size,
                self.depots.groups.are_on_one_node(index, self.depots.home),
            );
            let slot = cursor.take(held);
            if !is_kept {
                lists.requests += 1;
                lists.file(tally, self.rules, slab);
            }
            slot
        })
    }

    fn unclaim(&self, slab: Option<Slab>, spare: &mut Ring) {
        if let Some(slab) = slab {
            self.with(slab.depot.into(), spare, |tally, lists| lists.file(tally, self.rules, slab));
        }
    }

    /// Makes a slab, and takes a slot.
    #[cold]
    fn grow(
        &self,
        effort: Effort,
        is_busy: bool,
        take: &dyn Fn(usize, Option<Slab>) -> Option<Slot>,
    ) -> Option<Slot> {
        let held = self.depots.with(self.depots.home, |_, lists| lists.frames);
        let shape = |refused: Option<usize>| {
            let wanted = self.spec.wanted::<P>(held * P::FRAME_SIZE, is_busy);
            // Where CPUs have caches there is RAM to spare, and a second search would cost more.
            let shorter = |frames| if P::CPU_CACHES { 0 } else { frames / 2 };
            self.spec.near::<P>(refused.map_or(wanted, shorter), held)
        };
        let (Spec { align, owner, .. }, least) = (self.spec, self.spec.shortest::<P>(held).frames);
        Supply::of(self.pages).grow(&self.depots, (owner, align), (least, effort), shape, take)
    }

    /// Frees a slot, under the depot's lock if its slab is due to be filed.
    ///
    /// # Safety
    /// The slot is this cache's, lies in `slab`, and is the caller's alone.
    pub(crate) unsafe fn free(&self, slab: Slab, slot: Slot) {
        // SAFETY: the slot is that long, and its holder has finished with it.
        if unsafe { (poison::fill(slot.block, self.spec.size), slab.try_free(slot)).1 } {
            return;
        }
        let mut spare = Ring::EMPTY;
        self.with(slab.depot.into(), &mut spare, |tally, lists| {
            slot.set(State::FREE);
            if slab.list.get() == CLAIMED {
                slab.postpone();
            } else {
                lists.file(tally, self.rules, slab);
            }
        });
        self.release(spare);
    }

    /// Frees empty slabs that have left their depot. Call it with no lock held.
    #[inline]
    pub(crate) fn release(&self, mut spare: Ring) {
        while let Some(slab) = spare.pop() {
            // SAFETY: no slot of the slab is held, and nothing else can find it but a bad free.
            unsafe {
                for index in (0..slab.states.into()).filter(|_| poison::ENABLED) {
                    let block = slab.start.as_ptr().wrapping_add(index * self.spec.size);
                    let slot =
                        Slot::new(core::ptr::NonNull::new_unchecked(block), slab.state(index));
                    if slot.get() == State::FREE {
                        check_poison(self.pages, slot.block, self.spec.size);
                    }
                }
                Supply::of(self.pages).release(slab, Supply::records);
            }
        }
    }

    /// Ends a cursor's claim: at once, or at a tick if it has gone unused since the last.
    pub(crate) fn shrink_cursor(&self, cursor: &mut Cursor, is_tick: bool, spare: &mut Ring) {
        if !is_tick || cursor.tick() {
            self.unclaim(cursor.clear(), spare);
        }
    }

    /// Gives back all empty slabs, or those that decay in a tick.
    pub(crate) fn shrink(&self, is_tick: bool) {
        let rounds = if is_tick { 1 } else { DRAIN_ROUNDS.div_ceil(self.depots.groups.len) };
        for index in self.depots.in_use() {
            self.recount(index, rounds);
            let surplus = self.depots.with(index, |_, lists| {
                let empty = lists.lens[usize::from(EMPTY)];
                let idle = core::mem::replace(&mut lists.idle, empty);
                if is_tick { decayed(idle as usize) } else { empty as usize }
            });
            for _ in 0..surplus {
                let slab = self.depots.with(index, |tally, lists| lists.evict(tally, self.rules));
                self.release(slab.map_or(Ring::EMPTY, Ring::of));
            }
        }
    }

    /// Mends what racing frees have lost. It files the oldest slab of each list again, `rounds` times or until all the nearly
    /// empty ones have had their turn, and then for as long as that finds one in the wrong list. So it is brief on a sound depot, comes round to
    /// every slab in time, and finds all slabs of a depot in which nothing is live (invariant 2).
    fn recount(&self, index: usize, rounds: usize) {
        let (frames, nearly_empty) =
            self.depots.with(index, |_, lists| (lists.frames, lists.lens[usize::from(EMPTY - 1)]));
        for round in 1..=frames {
            let mut spare = Ring::EMPTY;
            let has_moved = self.with(index, &mut spare, |tally, lists| {
                (FULL..EMPTY).fold(false, |has_moved, list| {
                    let oldest = lists.rings[usize::from(list)].first();
                    oldest.is_some_and(|slab| lists.file(tally, self.rules, slab)) | has_moved
                })
            });
            self.release(spare);
            if !has_moved && round >= rounds.min(nearly_empty as usize) {
                return;
            }
        }
    }

    /// Adds requests that no cursor keeps a count of, and failures among them.
    pub(crate) fn count(&self, requests: u64, failures: u64) {
        self.depots.with(0, |_, lists| {
            lists.requests += requests;
            lists.failures += failures;
        });
    }

    /// The frames of all slabs.
    pub(crate) fn frames(&self) -> usize {
        self.depots.in_use().map(|index| self.depots.with(index, |_, lists| lists.frames)).sum()
    }

    /// Counts the state bytes of every slab, a few slabs for each lock. The cursors' requests are left out.
    pub(crate) fn stats(&self, name: Option<&'static str>) -> SlabStats {
        let mut stats = SlabStats::new(name, self.spec.size);
        for index in 0..self.depots.groups.len {
            let lens = self.depots.with(index, |tally, lists| {
                stats.slots += (tally.room / self.spec.size.max(1)) as u64;
                stats.frames = stats.frames + FrameCount::from_usize(lists.frames);
                stats.requests += lists.requests;
                stats.failures += lists.failures;
                lists.lens
            });
            for (list, len) in LISTS.zip(lens) {
                stats.slabs += u64::from(len);
                for done in (0..len).step_by(8) {
                    self.depots.with(index, |_, lists| {
                        let ring = &mut lists.rings[usize::from(list)];
                        for slab in (done..len.min(done + 8)).map_while(|_| ring.turn()) {
                            let free = slab.count_free() as u64;
                            stats.used += u64::from(slab.slots) - free;
                            stats.cached += if list == CLAIMED { free } else { 0 };
                        }
                    });
                }
            }
        }
        // Other CPUs may have changed the lists between two steps.
        stats.used = stats.used.min(stats.slots);
        stats.cached = stats.cached.min(stats.slots - stats.used);
        stats
    }

    pub(crate) fn validate(&self) -> Result<(), Corruption> {
        (0..self.depots.groups.len).try_for_each(|index| {
            let mut last = 0;
            let belongs = |slab: Slab| {
                last = slab.address();
                Supply::of(self.pages).knows(slab)
                    && (slab.owner, usize::from(slab.depot)) == (self.spec.owner, index)
            };
            let is_sound =
                self.depots.with(index, |tally, lists| lists.is_sound(tally, self.rules, belongs));
            is_sound
                .then_some(())
                .ok_or(Corruption::new("a depot disagrees with its slabs", last as u64))
        })
    }
}

#[cfg(all(test, not(loom), not(feature = "debug")))]
mod tests {
    use core::alloc::Layout;
    use std::boxed::Box;
    use std::vec::Vec;

    use crate::map::Region;
    use crate::platform::Hosted;
    use crate::slab::Supply;
    use crate::{Config, Frames, PhysRange, RawCache};

    #[test]
    fn a_drain_finds_an_empty_slab_whose_last_free_was_not_counted_behind_many_nearly_empty_ones() {
        const SIZE: usize = 2 << 20;
        let frames = &*Box::leak(Box::new(Frames::<Hosted>::new()));
        let cache = Box::leak(Box::new(RawCache::new("test", frames, Layout::new::<[u8; 512]>())));
        // SAFETY: the RAM is fresh and never freed. Each object is live until its one free.
        unsafe {
            let ram = std::alloc::alloc(Layout::from_size_align(SIZE, SIZE).unwrap());
            frames
                .init(&mut [Region::usable(PhysRange::at(0, SIZE as u64))], Config::new(ram))
                .unwrap();
            let objects = Vec::from_iter((0..2000).map(|_| cache.alloc().unwrap()));
            frames.drain();
            let slab_of =
                |index: usize| Supply::of(frames.pages()).slab_at(objects[index].addr().get());
            let stays = |&index: &usize| index == 0 || slab_of(index) != slab_of(index - 1);
            let (kept, others): (Vec<_>, Vec<_>) = (0..2000).partition(stays);
            others.into_iter().for_each(|index| cache.free(objects[index]).unwrap());
            let (last, before) = (kept[kept.len() * 3 / 4], cache.stats().slabs);
            slab_of(last).unwrap().postpone();
            cache.free(objects[last]).unwrap();
            frames.drain();
            assert_eq!(cache.stats().slabs, before - 1);
        }
    }
}
