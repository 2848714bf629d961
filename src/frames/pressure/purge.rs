//! Whole blocks that stay free are given up to the kernel, and asked for again before they are used.
//!
//! A free block's kind counts how long it has been free. A purged block is on no list.

use super::reclaim::Retry;
use super::turns::{Turns, Waited};
use crate::PhysRange;
use crate::base::extent::Extent;
use crate::frames::alloc::{Context, Zones, poison};
use crate::frames::meta::{BLOCK, GIANT, Kind, Lifetime, Owned};
use crate::frames::zone::Pool;
use crate::platform::Platform;
use crate::sync::Lock;

/// The greatest age that a block must reach. For a longer wait, blocks age only every few ticks.
const RIPE: u32 = Kind::OLDEST as u32 - 1;

/// What to do with idle memory: inflate a balloon, or power a bank down. See
/// [`Frames::set_purge`](crate::Frames::set_purge).
#[derive(Clone, Copy, Debug)]
pub struct Purge {
    ticks: u32,
    purge: fn(PhysRange),
    restore: fn(PhysRange),
}

impl Purge {
    /// Blocks of 512 frames that have stayed free for `ticks` ticks are passed to `purge`, which runs
    /// in the context of [`Frames::tick`](crate::Frames::tick). Before any is used again it is passed to
    /// `restore`, which runs where a reclaimer could. Neither runs under a lock, and neither may unwind.
    /// Making one takes constant time, in any context.
    #[must_use]
    pub const fn new(ticks: u32, purge: fn(PhysRange), restore: fn(PhysRange)) -> Self {
        Self { ticks, purge, restore }
    }
}

type Pools<'a, P> = (&'a Zones<P>, &'a Turns<P>);
/// Where to restore, and for which request.
type Need<'a> = (Extent, &'a Context);

struct Installed<P> {
    purge: Purge,
    tick: fn(Purge, Pools<'_, P>, u32),
    restore: fn(Purge, Pools<'_, P>, Need<'_>, Retry<'_>) -> bool,
    now: u32,
}

pub(crate) struct Purger<P>(Lock<Option<Installed<P>>, P>);

impl<P: Platform> Purger<P> {
    pub(super) const fn new() -> Self {
        Self(Lock::new(None))
    }

    /// Restored frames are handed out, so the public setter is `unsafe`.
    pub(crate) fn set(&self, purge: Purge) {
        self.0.with(|it| {
            *it = Some(Installed { purge, tick: purge_idle, restore: restore_for, now: 0 })
        });
    }

    pub(super) fn inherit<Q: Platform>(&self, early: &Purger<Q>) {
        early.0.with(|it| it.as_ref().map(|it| it.purge)).inspect(|&purge| self.set(purge));
    }

    pub(crate) fn tick(&self, pools: Pools<'_, P>) {
        let step = self.0.with(|installed| {
            let Installed { purge, tick, now, .. } = installed.as_mut()?;
            *now = now.wrapping_add(1);
            Some((*purge, *tick, *now))
        });
        step.inspect(|&(purge, tick, now)| tick(purge, pools, now));
    }

    /// Restores blocks, more each time, until `retry` succeeds or none is left.
    pub(crate) fn restore(&self, pools: Pools<'_, P>, need: Need<'_>, retry: Retry<'_>) -> bool {
        let step = self.0.with(|installed| installed.as_ref().map(|it| (it.purge, it.restore)));
        step.is_some_and(|(purge, restore)| restore(purge, pools, need, retry))
    }
}

/// Ages the free blocks, and purges a quarter of those that are old enough, the oldest first.
fn purge_idle<P: Platform>(purge: Purge, (zones, turns): Pools<'_, P>, now: u32) {
    let period = purge.ticks.div_ceil(RIPE).max(1);
    // Add one: a block that is freed just before a tick ages early.
    let ripe = purge.ticks.div_ceil(period) as u8 + 1;
    let (mut ages, mut candidates) = (0u32, 0usize);
    for (zone, step) in zones.pieces(Extent::ALL, GIANT) {
        // A block that two zones share is split, and its kind is not written again.
        let whole = Extent::new((step.start + (BLOCK - 1)).block().start, step.end.block().start);
        zones.with_pool(zone, |pool| {
            pool.blocks.change_kinds(whole, |kind| {
                let kind = if now.is_multiple_of(period) { kind.older() } else { kind };
                if let Some(age) = kind.age().filter(|&age| age >= ripe) {
                    (ages, candidates) = (ages | 1 << age, candidates + 1);
                }
                kind
            });
        });
    }
    // Nothing is purged while a request is restoring. A request waits for this turn, and so does not miss
    // the blocks that the callback has.
    let Some(_turn) = turns.try_take(0) else { return };
    let mut quota = candidates.div_ceil(4) * BLOCK;
    for age in (ripe..=Kind::OLDEST).rev().filter(|age| ages >> age & 1 != 0) {
        for (zone, mut step) in zones.pieces(Extent::ALL, GIANT) {
            while quota > 0
                && let Some(idle) = zones.with_pool(zone, |pool| {
                    let most = quota.min(zone.counts().spare(false) / BLOCK * BLOCK);
                    let idle = first_blocks(pool, step, most, |kind| kind.age() == Some(age))?;
                    let idle = pool.borrow(idle)?;
                    zone.counts().purged.add(idle.extent().len());
                    Some(idle)
                })
            {
                // This takes their signatures off, since the contents may now change.
                poison::check(zones, &idle);
                let idle = idle.hand_out();
                (purge.purge)(Zones::<P>::SHIFT.range(idle));
                zones.with_pool(zone, |pool| pool.blocks.change_kinds(idle, |_| Kind::PURGED));
                (step.start, quota) = (idle.end, quota - idle.len());
            }
        }
    }
}

fn restore_for<P: Platform>(
    purge: Purge,
    (zones, turns): Pools<'_, P>,
    (within, context): Need<'_>,
    retry: Retry<'_>,
) -> bool {
    // Without the turn it goes on all the same: the caller may be the callback itself.
    let turn = turns.take(0, retry);
    // Another task may have restored blocks since the caller last searched.
    if matches!(turn, Waited::Served) || retry() {
        return true;
    }
    let (mut goal, mut done) = (context.wanted.frames, 0);
    for zone in zones.usable(context) {
        let steps = zones
            .pieces(within.clip(zone.extent()), GIANT)
            .take_while(|_| zone.counts().purged.get() > 0);
        for (_, step) in steps {
            while let Some(purged) = zones.with_pool(zone, |pool| {
                let purged = first_blocks(pool, step, goal - done, |kind| kind == Kind::PURGED)?;
                pool.blocks.change_kinds(purged, |_| Kind::held(Lifetime::Unmovable));
                Some(purged)
            }) {
                (purge.restore)(Zones::<P>::SHIFT.range(purged));
                zones.with_pool(zone, |pool| {
                    zone.counts().purged.sub(purged.len());
                    // SAFETY: nobody holds purged blocks, and this call alone took them from that state.
                    pool.free_whole(unsafe { Owned::new(purged, false) });
                });
                done += purged.len();
                if done >= goal {
                    if retry() {
                        return true;
                    }
                    (goal, done) = (goal.saturating_mul(2), 0);
                }
            }
        }
    }
    done > 0 && retry()
}

/// The first neighbouring blocks that `step` touches whose kind is `wanted`: enough for `frames`, if there
/// are that many.
fn first_blocks(
    pool: &Pool<'_>,
    step: Extent,
    frames: usize,
    wanted: impl Fn(Kind) -> bool,
) -> Option<Extent> {
    let is_wanted = |block: &Extent| wanted(pool.blocks.kind(block.start));
    let blocks = step.by_block().map(|it| it.start.block()).skip_while(|it| !is_wanted(it));
    let most = frames.div_ceil(BLOCK).min(BLOCK);
    blocks.take_while(is_wanted).take(most).reduce(Extent::hull)
}
