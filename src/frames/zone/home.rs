//! Split blocks, binned by lifetime and by how many free frames they have. The fullest is used first, so nearly
//! empty blocks get no new frames, drain, and become huge pages again.
//!
//! In a CPU's home a block is filed again at every 32nd free, and what it gains waits in the home's surplus. So
//! CPUs seldom write to a line that they share. In the pool's home the very next free files it again, so all that is
//! known of it there is exact.

use core::iter;

use super::bins::Bins;
use super::constraints::Constraints;
use super::context::Context;
use super::counts::Counts;
use crate::base::extent::{Extent, Frame};
use crate::frames::meta::{
    BLOCK, BlockRef, Field, FreeMap, HomeId, Lifetime, Link, Owned, Record, Role,
};
use crate::sync::Smp;

/// A CPU's home is told of a block's frees in steps of this many frames.
pub(crate) const LAG: u32 = 32;
const BINS: u32 = BLOCK as u32 / LAG;

/// The bin of a block with that many free frames. One with none is in no bin.
#[inline]
pub(crate) fn bin_of(free: i32) -> u32 {
    if free <= 0 { 0 } else { (free as u32 / LAG + 1).min(BINS) }
}

pub(crate) struct Home {
    /// Free frames that the zone's count leaves out.
    pub(crate) surplus: Field,
    /// The other home that it last looked in for a block.
    pub(crate) cursor: Field,
    by_lifetime: [Bins<{ BINS as usize }>; 3],
    /// In the pool: for each power of two, the blocks whose longest free extent may be up to twice that, less one.
    bounds: [Field; 10],
}

impl Home {
    pub(crate) const fn new() -> Self {
        Self {
            surplus: Field::new(0),
            cursor: Field::new(0),
            by_lifetime: [const { Bins::new() }; 3],
            bounds: [const { Field::new(0) }; 10],
        }
    }

    #[inline]
    pub(crate) fn bins(&self, lifetime: Lifetime) -> &Bins<{ BINS as usize }> {
        &self.by_lifetime[lifetime as usize]
    }

    /// Some block with a free frame, the fullest of its lifetime.
    pub(crate) fn any_block(&self) -> Option<BlockRef> {
        self.by_lifetime.iter().find_map(|bins| bins.first(bins.lowest_from(1)?))
    }

    /// The lowest bin from `from` on whose first block has not been filed `since` that count of splits. It needs no lock.
    pub(crate) fn resting(&self, lifetime: Lifetime, from: u32, since: u32) -> Option<u32> {
        let bins = self.bins(lifetime);
        let mut occupied =
            iter::successors(bins.lowest_from(from), |bin| bins.lowest_from(bin + 1));
        occupied.find(|&bin| {
            bins.first(bin).is_some_and(|it| since.wrapping_sub(it.stamp.get()) as i32 >= 0)
        })
    }

    /// Whether it has nothing that the pool does not know of. It needs no lock.
    #[inline]
    pub(crate) fn is_idle(&self) -> bool {
        self.surplus.get() == 0 && self.by_lifetime.iter().all(|bins| bins.highest().is_none())
    }

    /// No free extent within a block of the pool is longer.
    pub(crate) fn bound(&self) -> usize {
        self.bounds.iter().rposition(|it| it.get() > 0).map_or(0, |class| (2 << class) - 1)
    }

    pub(crate) fn links(&self) -> impl Iterator<Item = &Link<Record>> {
        self.by_lifetime.iter().flat_map(Bins::heads)
    }
}

/// A place for a run.
pub(crate) struct Found {
    pub(crate) block: BlockRef,
    pub(crate) map: FreeMap,
    pub(crate) start: Frame,
}

/// Free frames of one block that are off the counts, and are one CPU's to hand out.
pub(crate) struct Claimed {
    pub(crate) block: BlockRef,
    pub(crate) map: FreeMap,
    pub(crate) clean: bool,
}

/// A home while its lock is held.
#[derive(Clone, Copy)]
pub(crate) struct Split<'z> {
    pub(crate) home: &'z Home,
    pub(crate) id: HomeId,
    /// The most surplus that it keeps.
    pub(crate) batch: u32,
    pub(crate) counts: &'z Counts,
    pub(crate) smp: Smp,
}

/// Counting and filing.
impl Split<'_> {
    #[inline]
    fn credit(&self, frames: u32) {
        let surplus = self.home.surplus.get() + frames;
        let kept = if surplus > self.batch { self.batch / 2 } else { surplus };
        self.home.surplus.set(kept);
        self.counts.credit((surplus - kept) as usize, self.smp);
    }

    /// Hands the surplus to the zone.
    pub(crate) fn flush(&self) {
        Self { batch: 0, ..*self }.credit(0);
    }

    fn debit(&self, frames: u32, critical: bool) -> bool {
        // A surplus restores the emergency reserve first.
        if self.counts.floor.get() > 0 && self.counts.spare(false) == 0 {
            self.flush();
        }
        let own = self.home.surplus.get().min(frames);
        let is_paid =
            own == frames || self.counts.debit((frames - own) as usize, critical, self.smp);
        self.home.surplus.add(if is_paid { -(own as i32) } else { 0 });
        is_paid
    }

    /// Says that no free extent of a block is longer than that. Only the pool keeps track.
    #[cfg_attr(target_pointer_width = "64", inline)]
    #[cfg_attr(not(target_pointer_width = "64"), inline(never))]
    pub(super) fn set_bound(&self, block: BlockRef, frames: i32) {
        if self.id == HomeId::POOL {
            for (bound, change) in [(block.length.get(), -1), (frames.max(0) as u32, 1)] {
                bound
                    .checked_ilog2()
                    .inspect(|&class| self.home.bounds[class.min(9) as usize].add(change));
                block.length.set(bound);
            }
        }
    }

    #[inline]
    fn recount(&self, block: BlockRef) {
        if let gained @ 1.. = block.recount() {
            self.credit(gained);
            self.set_bound(block, block.counted());
        }
    }

    /// Counts a block of this home, and puts it last in its bin. Returns whether it is wholly free and in a bin.
    #[inline(never)]
    pub(crate) fn file(&self, block: BlockRef) -> bool {
        // Only the block's own frees can make this go round again, and it has at most 512 to come.
        loop {
            self.recount(block);
            let free = block.counted();
            let is_exact = self.id == HomeId::POOL || free <= 0;
            if block.arm(if is_exact { free + 1 } else { (free | (LAG as i32 - 1)) + 1 }, self.smp)
            {
                break;
            }
        }
        let is_filed = block.role() == Role::Filed;
        block.stamp.set(self.counts.splits.get() as u32);
        if is_filed && block.bin.get() != bin_of(block.counted()) {
            self.home.bins(block.lifetime()).put(block, bin_of(block.counted()), false);
        }
        is_filed && block.counted() == BLOCK as i32
    }

    #[inline]
    pub(crate) fn unlink(&self, block: BlockRef) {
        self.home.bins(block.lifetime()).remove(block);
    }

    /// Passes a block to another home, which files it.
    #[inline]
    pub(crate) fn pass(&self, block: BlockRef, to: HomeId) {
        self.unlink(block);
        self.set_bound(block, 0);
        block.set_home(to);
    }

    /// Counts `frames` of a block as free, which were taken off its count and were never marked or are erased.
    pub(crate) fn put_back(&self, block: BlockRef, frames: u32) {
        block.adjust(frames as i32);
        self.credit(frames);
        self.set_bound(block, block.counted());
    }
}

/// Allocating.
impl Split<'_> {
    /// Finds a place for a run in one of the fullest blocks from bin `from` on. A count says nothing of the longest
    /// extent, so it tries two blocks of each bin, for as long as `sweeps` lasts.
    #[inline]
    pub(crate) fn find(
        &self,
        wanted: &Constraints,
        lifetime: Lifetime,
        mut from: u32,
        sweeps: &mut u32,
    ) -> Option<Found> {
        let (bins, mut is_second) = (self.home.bins(lifetime), false);
        loop {
            let bin = bins.lowest_from(from)?;
            let block = bins.first(bin)?;
            *sweeps = sweeps.checked_sub(1)?;
            let is_too_short =
                self.id == HomeId::POOL && wanted.frames > block.length.get() as usize;
            if block.start < wanted.ceiling && !is_too_short {
                let map = block.sweep();
                if let Some(start) = wanted.first_among(&map, block.start) {
                    return Some(Found { block, map, start });
                } else if self.id == HomeId::POOL {
                    self.set_bound(block, map.longest() as i32);
                }
            }
            is_second = !is_second && block.next.get().is_some();
            from = bin + u32::from(!is_second);
            bins.put(block, bin, false);
        }
    }

    /// Brings a block's count up to date with a sweep of it. Returns whether its free frames hold only zeroes.
    fn catch_up(&self, Found { block, map, .. }: &Found) -> bool {
        self.recount(block);
        // The sweep may have seen a free that is not counted yet.
        if block.clean.get() != 0 && map.count() as i32 != block.counted() {
            block.clean.set(0);
        }
        block.clean.get() != 0
    }

    /// Allocates a run at the place that was found.
    pub(crate) fn cut(&self, found: &Found, frames: usize, context: &Context) -> Option<Owned> {
        let Context { holder, critical, .. } = *context;
        let (clean, run) = (self.catch_up(found), Extent::at(found.start, frames));
        // Frames whose free is not counted yet would be paid for with those of other blocks.
        let is_paid = frames as i32 <= found.block.counted() && self.debit(frames as u32, critical);
        let taken = is_paid.then(|| found.block.take(run, holder, clean));
        self.set_bound(found.block, found.block.counted().min(found.block.length.get() as i32));
        self.file(found.block);
        taken
    }

    /// Claims the block for the CPU whose home is `by`: the run of `frames` that was found, and up to `more`.
    pub(crate) fn claim(
        &self,
        found: &Found,
        frames: u32,
        more: u32,
        lifetime: Lifetime,
        by: HomeId,
    ) -> Option<Claimed> {
        let (clean, block, mut map) = (self.catch_up(found), found.block, found.map);
        let (free, mut count) = (block.counted() as u32, map.count());
        // A remainder too small to be worth a claim would stay free until all other blocks were full.
        let most = match frames + more {
            most if most >= free => free,
            most => most.min(free.saturating_sub(LAG)).max(most.min(frames + more / 4)),
        };
        if count > most {
            map.trim(found.start.offset(), most);
            count = map.count();
        }
        if count < frames || !self.debit(count, false) {
            self.file(block);
            return None;
        }
        block.adjust(-(count as i32));
        self.unlink(block);
        block.set_lifetime(lifetime);
        block.set_role(Role::Claimed);
        self.pass(block, by);
        Some(Claimed { block, map, clean })
    }
}
