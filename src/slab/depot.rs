//! The slabs of one cache on one node, on lists by how full they are.
//!
//! A slab in a depot is on one of its lists, or full, or claimed by one CPU. `&mut Depot` stands for
//! the lock that guards those slabs' headers and free maps. Each method but `validate` takes constant
//! time for each slot that it moves. A private `unsafe fn` that takes a slab needs one of this depot's.

use super::header::{Slab, SlabLinks};
use super::shape::SlabShape;
use super::{FrameUse, SlabStats, Slot, SlotSpec, UseKind};
use crate::frames::PageSource;
use crate::platform::Platform;
use crate::sync::{List, Lock, Magazine, Padded, decayed};
use crate::{Corruption, FrameCount};

/// Lists below this hold partial slabs, by the quarters of them that are free.
const EMPTY: u8 = 4;
const FULL: u8 = 5;
const CLAIMED: u8 = 6;

pub(crate) type DepotLock<P> = Padded<Lock<Depot, P>>;

pub(crate) struct Depot {
    lists: [List<Slab>; EMPTY as usize + 1],
    links: SlabLinks,
    /// A freed run, kept for the next request. It is on no list, since it has no header.
    spare: Option<usize>,
    /// Slabs on the empty list, and the spare.
    empties: u16,
    /// The fewest of those that there were since the last tick: that many went unused.
    idle: u16,
    pub(super) slabs: usize,
    pub(super) frames: usize,
    pub(super) slots: usize,
    /// Slots out of the depot: held, or in a magazine.
    pub(super) taken: usize,
    /// Requests that no CPU has a count of.
    pub(super) requests: u64,
    pub(super) failures: u64,
}

/// Empty slabs that have left their depot. Their frames are freed once every lock is released.
pub(super) struct Evicted(List<Slab>, SlabLinks);

impl Evicted {
    // SAFETY: only `Depot::evict` adds a slab, and gives it up in doing so.
    pub(super) const NONE: Self = Self(List::EMPTY, unsafe { SlabLinks::new() });

    #[inline]
    pub(super) fn pop(&mut self) -> Option<Slab> {
        self.0.first().inspect(|&slab| self.0.remove(&mut self.1, slab))
    }
}

impl Depot {
    pub(crate) const fn locked<P>() -> DepotLock<P> {
        Padded(Lock::new(Self {
            lists: [List::EMPTY; EMPTY as usize + 1],
            // SAFETY: it is used on this depot's slabs, under its lock.
            links: unsafe { SlabLinks::new() },
            spare: None,
            empties: 0,
            idle: 0,
            slabs: 0,
            frames: 0,
            slots: 0,
            taken: 0,
            requests: 0,
            failures: 0,
        }))
    }

    /// Adds a new slab, unless the depot has come by free slots meanwhile.
    ///
    /// # Safety
    /// `slab` is newly formatted and tagged for this depot, and nothing else refers to it.
    pub(super) unsafe fn add(&mut self, slab: Slab, evicted: &mut Evicted) {
        self.slabs += 1;
        self.frames += slab.header().frames as usize;
        self.slots += usize::from(slab.header().slots);
        // SAFETY: the slab is now this depot's.
        unsafe {
            if self.fullest().is_some() {
                self.evict(slab, evicted)
            } else {
                self.link(slab, EMPTY)
            }
        }
    }

    /// Fullest first: nearly empty slabs get no new objects, so they drain and can be freed.
    #[inline]
    fn fullest(&self) -> Option<Slab> {
        self.lists.iter().find_map(List::first)
    }

    /// Moves up to `count` slots to a magazine, first from `claim`. The slab that it does not use up becomes the new
    /// claim if at most `claim_limit` bytes of it are free. No other CPU takes slots from a claimed
    /// slab, so neighbouring objects and their state bytes tend to stay with one CPU.
    ///
    /// # Safety
    /// `claim` is `None` or was set by this depot. The magazine has room for `count`, which is not 0.
    #[inline]
    pub(super) unsafe fn alloc<P: Platform>(
        &mut self,
        pages: PageSource<'_, P>,
        (claim, claim_limit): (&mut Option<Slab>, usize),
        count: usize,
        magazine: &mut Magazine<Slot>,
    ) {
        let mut left = count;
        if let Some(run) = self.take_spare(pages) {
            left -= usize::from(magazine.push(run));
        }
        while left != 0 {
            let Some(slab) = claim.take().or_else(|| self.fullest()) else { break };
            let (header, free) = (slab.header(), usize::from(slab.header().free.get()));
            let share = left.min(free);
            left -= share;
            *claim = (1..=claim_limit)
                .contains(&((free - share) * header.size as usize))
                .then_some(slab);
            // SAFETY: the slab is this depot's, and has that many free.
            unsafe {
                self.unlink(slab);
                slab.alloc(share, magazine);
                self.link(slab, if claim.is_some() { CLAIMED } else { list_for(slab) });
            }
        }
        self.taken += count - left;
    }

    /// # Safety
    /// The slots came from this depot, whose slabs have that spec, and no copy of them is used again.
    pub(super) unsafe fn free<P: Platform>(
        &mut self,
        pages: PageSource<'_, P>,
        (spec, empty_limit): (&SlotSpec, usize),
        mut slots: &[Slot],
        evicted: &mut Evicted,
    ) {
        // SAFETY: a slot keeps its slab alive, so the tag is that slab's. `&mut self` is its lock.
        unsafe {
            while let [first, rest @ ..] = slots {
                slots = rest;
                if spec.kind == UseKind::Run {
                    self.evict_empty(pages, spec, evicted);
                    (self.spare, self.empties) = (Some(first.address()), self.empties + 1);
                    self.taken -= 1;
                    continue;
                }
                let Some(tag) = FrameUse::at(pages, first.address()) else { continue };
                let slab = Slab::at::<P>(first.block().as_ptr(), tag);
                // Neighbours are often freed together, and then share one lookup.
                let mut freed = slab.free(*first);
                while let [next, rest @ ..] = slots
                    && slab.has(*next)
                {
                    (slots, freed) = (rest, freed + slab.free(*next));
                }
                let header = slab.header();
                header.free.set(header.free.get() + freed);
                self.taken -= usize::from(freed);
                if header.list.get() != CLAIMED && header.list.get() != list_for(slab) {
                    self.relink::<P>(slab, empty_limit, evicted);
                }
            }
        }
    }

    /// Puts a slab on the list where it now belongs, which also ends a claim on it.
    ///
    /// # Safety
    /// The slab is this depot's, and no claim on it is kept.
    pub(super) unsafe fn relink<P: Platform>(
        &mut self,
        slab: Slab,
        empty_limit: usize,
        evicted: &mut Evicted,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            self.unlink(slab);
            let kept =
                usize::from(self.empties + 1) * slab.header().frames as usize * P::FRAME_SIZE;
            match list_for(slab) {
                EMPTY if self.empties != 0 && kept > empty_limit => self.evict(slab, evicted),
                list => self.link(slab, list),
            }
        }
    }

    /// How many empty slabs to give up: all of them, or those that decay in a tick.
    pub(super) fn surplus(&mut self, is_tick: bool) -> usize {
        if is_tick {
            decayed(core::mem::replace(&mut self.idle, self.empties).into())
        } else {
            self.empties.into()
        }
    }

    /// Gives up one empty slab, if there is one.
    ///
    /// # Safety
    /// The depot's slabs have that spec.
    pub(super) unsafe fn evict_empty<P: Platform>(
        &mut self,
        pages: PageSource<'_, P>,
        spec: &SlotSpec,
        evicted: &mut Evicted,
    ) {
        let listed = self.lists[usize::from(EMPTY)].first();
        // SAFETY: a listed slab is this depot's, and so is the spare, which is unused.
        unsafe {
            let slab = match self.take_spare(pages) {
                Some(run) => SlabShape::find(spec, P::FRAME_SIZE, 1, 0)
                    .map(|shape| Slab::format(run.block(), spec, &shape, 0)),
                None => listed.inspect(|&slab| self.unlink(slab)),
            };
            slab.inspect(|&slab| self.evict(slab, evicted));
        }
    }

    #[inline]
    fn take_spare<P: Platform>(&mut self, pages: PageSource<'_, P>) -> Option<Slot> {
        let block = core::ptr::NonNull::new(pages.pointer(self.spare.take()?))?;
        self.lose_empty();
        // SAFETY: the slot of a run is used only for its block.
        Some(unsafe { Slot::new(block, block.cast()) })
    }

    unsafe fn evict(&mut self, slab: Slab, evicted: &mut Evicted) {
        self.slabs -= 1;
        self.frames -= slab.header().frames as usize;
        self.slots -= usize::from(slab.header().slots);
        evicted.0.push(&mut evicted.1, slab);
    }

    #[inline]
    unsafe fn link(&mut self, slab: Slab, list: u8) {
        slab.header().list.set(list);
        if let Some(slabs) = self.lists.get_mut(usize::from(list)) {
            slabs.push(&mut self.links, slab);
            self.empties += u16::from(list == EMPTY);
        }
    }

    #[inline]
    unsafe fn unlink(&mut self, slab: Slab) {
        let list = slab.header().list.get();
        if let Some(slabs) = self.lists.get_mut(usize::from(list)) {
            slabs.remove(&mut self.links, slab);
        }
        if list == EMPTY {
            self.lose_empty();
        }
    }

    #[inline]
    fn lose_empty(&mut self) {
        self.empties -= 1;
        self.idle = self.idle.min(self.empties);
    }

    /// Counts the allocation or the free of an object that has no size, and so needs no slab.
    pub(super) fn count_sizeless(&mut self, is_alloc: bool) {
        self.taken = if is_alloc { self.taken + 1 } else { self.taken.saturating_sub(1) };
        self.slots = self.taken;
        self.requests += u64::from(is_alloc);
    }

    /// Adds this depot's figures to `stats`, counting slots in magazines as used.
    pub(super) fn count(&self, stats: &mut SlabStats) {
        stats.slabs += self.slabs as u64;
        stats.slots += self.slots as u64;
        stats.used += self.taken as u64;
        stats.frames = stats.frames + FrameCount::from_usize(self.frames);
        stats.requests += self.requests;
        stats.failures += self.failures;
    }

    /// Checks every listed slab, whose tags must start with `tag`. Full and claimed slabs are on no
    /// list, so only the totals cover them.
    pub(super) fn validate<P: Platform>(
        &mut self,
        pages: PageSource<'_, P>,
        tag: Option<FrameUse>,
        has_claims: bool,
    ) -> Result<(), Corruption> {
        let spare = usize::from(self.spare.is_some());
        let (mut free, mut empties) = (spare, spare);
        for (list, slabs) in (0..).zip(&self.lists) {
            let mut last = 0;
            let count = slabs.count_checked(&mut self.links, |_, slab| {
                last = slab.address();
                let found = FrameUse::at(pages, last).map(FrameUse::depot);
                found.is_some_and(|found| tag.is_none_or(|tag| tag == found))
                    // SAFETY: `&mut self` is the lock.
                    && unsafe { list_for(slab) == list && slab.header().list.get() == list && slab.is_consistent() }
                    && { free += usize::from(slab.header().free.get()); true }
            });
            let damaged = Corruption::new("a slab's links or free map are damaged", last as u64);
            empties += count.ok_or(damaged)? * usize::from(list == EMPTY);
        }
        let counted = free + self.taken;
        let balanced = counted == self.slots || (has_claims && counted < self.slots);
        if !balanced || empties != usize::from(self.empties) {
            return Err(Corruption::new("a depot's totals disagree with its slabs", 0));
        }
        Ok(())
    }
}

#[inline]
unsafe fn list_for(slab: Slab) -> u8 {
    match (u32::from(slab.header().free.get()), u32::from(slab.header().slots)) {
        (0, _) => FULL,
        (free, all) if free == all => EMPTY,
        (free, all) => (1..4).map(|quarters| u8::from(4 * free >= quarters * all)).sum(),
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use core::alloc::Layout;
    use std::boxed::Box;
    use std::string::ToString;

    use super::*;
    use crate::map::Region;
    use crate::platform::Hosted;
    use crate::sync::Nodes;
    use crate::{Config, Frames, PhysRange, RawCache};

    #[test]
    fn each_kind_of_damage_to_a_slab_is_found() {
        type Damage = fn(&mut Depot, Slab);
        let damages: [(&str, Damage); 7] = [
            ("links", |depot, slab| depot.links.links(slab).next = Some(slab)),
            ("links", |depot, slab| depot.links.links(slab).previous = Some(slab)),
            ("links", |_, slab| slab.header().list.update(|list| list - 1)),
            ("free map", |_, slab| slab.header().free.update(|free| free - 1)),
            // SAFETY: the slab has slots, and the test does not use it again.
            ("free map", |_, slab| (0..4).for_each(|it| unsafe { slab.slot(it) }.set(u8::MAX))),
            ("totals", |depot, _| depot.taken += 1),
            ("totals", |depot, _| depot.empties += 1),
        ];
        for (finding, damage) in damages {
            let frames = Box::leak(Box::new(Frames::<Hosted>::new()));
            let map = &mut [Region::usable(PhysRange::at(0, 1 << 16))];
            // SAFETY: the RAM is new, and never freed.
            unsafe {
                let ram = std::alloc::alloc(Layout::from_size_align(1 << 16, 4096).unwrap());
                frames.init(map, Config::new(ram)).unwrap();
            }
            let cache =
                Box::leak(Box::new(RawCache::new("test", frames, Layout::new::<[u8; 200]>())));
            cache.alloc().unwrap();
            cache.validate().unwrap();
            cache.engine().with_depot(0, |depot| damage(depot, depot.fullest().unwrap()));
            let found = cache.validate().unwrap_err().to_string();
            assert!(found.contains(finding), "{found}");
        }
    }
}
