//! What a request tries before it fails, from the cheapest step to the last resort.
#![forbid(unsafe_code)]

use super::purge::Purger;
use super::reclaim::{ReclaimerError, Reclaimers, Retry};
use super::reserve::Reserves;
use super::shrinker::ShrinkRequest;
use super::turns::Turns;
use crate::FrameCount;
use crate::base::extent::{Extent, Frame};
use crate::frames::alloc::{Allocator, Context, Search, Walk};
use crate::frames::error::AllocError;
use crate::frames::meta::Owned;
use crate::platform::Platform;
use crate::sync::Lock;

/// The kernel's settings for when memory is short.
pub(crate) struct Pressure<P> {
    pub(crate) reclaimers: Reclaimers<P>,
    pub(crate) reserves: Reserves<P>,
    pub(crate) purger: Purger<P>,
    #[cfg(feature = "stress")]
    pub(crate) stress: super::stress::Stressor<P>,
    hook: Lock<Option<fn(AllocError)>, P>,
    turns: Turns<P>,
}

impl<P: Platform> Pressure<P> {
    pub(crate) const fn new() -> Self {
        Self {
            reclaimers: Reclaimers::new(),
            reserves: Reserves::new(),
            purger: Purger::new(),
            #[cfg(feature = "stress")]
            stress: super::stress::Stressor::new(),
            hook: Lock::new(None),
            turns: Turns::new(),
        }
    }

    pub(crate) fn on_out_of_memory(&self, hook: fn(AllocError)) {
        self.hook.with(|it| *it = Some(hook));
    }

    /// Takes the settings of `early`, and keeps those that it does not have. On failure nothing changes.
    pub(crate) fn inherit<Q: Platform>(&self, early: &Pressure<Q>) -> Result<(), ReclaimerError> {
        self.reclaimers.add(&early.reclaimers.calls())?;
        self.reserves.inherit(&early.reserves);
        self.purger.inherit(&early.purger);
        early.hook.with(|it| *it).inspect(|&hook| self.on_out_of_memory(hook));
        Ok(())
    }
}

pub(crate) struct SlowPath<'a, P> {
    pub(crate) allocator: &'a Allocator<P>,
    pub(crate) pressure: &'a Pressure<P>,
    /// Passes a request to every shrinker.
    pub(crate) shrink: &'a dyn Fn(ShrinkRequest),
}

impl<P: Platform> SlowPath<'_, P> {
    /// For a request for frames that a search could not serve. `compact` is its last chance before reclaim.
    pub(crate) fn alloc(
        &self,
        context: &Context,
        may_reclaim: bool,
        critical: bool,
        compact: &dyn Fn() -> Option<Owned>,
    ) -> Result<Owned, AllocError> {
        let (allocator, found) = (self.allocator, &core::cell::Cell::new(None));
        let keep = |outcome: Option<Owned>| {
            let is_served = outcome.is_some();
            found.set(outcome);
            is_served
        };
        let search: &dyn Fn(bool) -> bool = &|critical| {
            let context = &Context { critical, ..*context };
            self.retry(context, 1, &mut || {
                keep(allocator.alloc_in_zones(context, Search::Everywhere))
            })
        };
        let _ = self.is_possible(context)
            && (search(false)
                || keep(self.pressure.reserves.alloc(allocator, context))
                || (may_reclaim && self.restore(context, &mut || search(false)))
                || keep(compact())
                || (may_reclaim
                    && self.reclaim(context, &mut || search(false) || keep(compact())))
                || (critical && search(true)));
        found.take().ok_or_else(|| self.give_up(context.wanted.frames))
    }

    /// For a heap's request, which needs no more frames than `context` says, and may need none. `attempt`
    /// tries that request. Unless it is to `insist`, this only drains.
    pub(crate) fn alloc_with(
        &self,
        context: &Context,
        insist: bool,
        calls_hook: bool,
        attempt: Retry<'_>,
    ) -> bool {
        // A heap's frees are counted nowhere, so one look cannot tell that it missed none.
        let retry = &mut || self.retry(context, 3, attempt);
        let is_served = self.is_possible(context)
            && (retry()
                || (insist && (self.restore(context, retry) || self.reclaim(context, retry))));
        if !is_served && calls_hook {
            self.give_up(context.wanted.frames);
        }
        is_served
    }

    /// Whether there is that much memory at all. If not, reclaiming everything would not help.
    fn is_possible(&self, context: &Context) -> bool {
        let usable = self.allocator.zones().usable(context);
        let possible =
            usable.map(|zone| zone.counts().total.get()).sum::<usize>() >= context.wanted.frames;
        if !possible {
            // So that the error's longest run counts the cached frames.
            self.allocator.drain();
        }
        possible
    }

    /// Runs `work` while all that heaps and CPUs had cached is in the pools.
    pub(crate) fn with_all_drained<R>(&self, work: impl FnOnce() -> R) -> R {
        self.allocator.while_drained(|| {
            (self.shrink)(ShrinkRequest::Drain);
            work()
        })
    }

    /// Drains everything and runs `attempt`. A search looks at one zone after the other, and so can miss a
    /// frame that is freed behind it while the last one ahead of it is taken. A failure therefore counts only
    /// if nothing was freed meanwhile. A request that not every free frame suits is tried just once more
    /// than the `least`, since on a busy machine something always is.
    #[inline(never)]
    fn retry(&self, context: &Context, least: u32, attempt: Retry<'_>) -> bool {
        let (zones, wanted) = (self.allocator.zones(), &context.wanted);
        let usable = zones.usable(context);
        let any_frame_suits = (wanted.frames, wanted.align) == (1, 1)
            && usable.clone().all(|it| it.extent().end <= wanted.ceiling);
        let count_frees = || {
            let settled = usable.clone().inspect(|zone| _ = zones.settle(zone));
            settled
                .map(|zone| zones.with_pool(zone, |pool| pool.frees()))
                .fold(0, u32::wrapping_add)
        };
        self.with_all_drained(|| {
            let mut frees = count_frees();
            for tries in 1..=if any_frame_suits { 1 << 10 } else { least + 1 } {
                if attempt() {
                    return true;
                } else if tries < least {
                    (self.shrink)(ShrinkRequest::Drain);
                }
                if core::mem::replace(&mut frees, count_frees()) == frees && tries >= least {
                    break;
                }
            }
            false
        })
    }

    fn restore(&self, context: &Context, retry: Retry<'_>) -> bool {
        self.restore_within(Extent::new(Frame(0), context.wanted.ceiling), context, retry)
    }

    /// Restores purged blocks in `within` that `context` could use, until `retry` succeeds.
    pub(crate) fn restore_within(
        &self,
        within: Extent,
        context: &Context,
        retry: Retry<'_>,
    ) -> bool {
        let pools = (self.allocator.zones(), &self.pressure.turns);
        P::may_block() && self.pressure.purger.restore(pools, (within, context), retry)
    }

    fn reclaim(&self, context: &Context, retry: Retry<'_>) -> bool {
        // Each time costs a drain, so it asks for enough to serve the next few requests as well.
        let batch = (self.allocator.zones().total() / 1024).min(256);
        self.pressure.reclaimers.reclaim(self.turns(), context.wanted.frames.max(batch), retry)
    }

    /// The turns, if the caller may wait for one.
    fn turns(&self) -> Option<&Turns<P>> {
        P::may_block().then_some(&self.pressure.turns)
    }

    /// Asks every reclaimer for all that it has.
    #[cfg(feature = "stress")]
    pub(crate) fn reclaim_all(&self) {
        self.pressure.reclaimers.round(self.turns(), usize::MAX, &mut || false);
    }

    /// Lets a tick pass for the caches, the reserves and the purger.
    pub(crate) fn tick(&self) {
        (self.shrink)(ShrinkRequest::Tick);
        self.allocator.drain();
        self.pressure.reserves.top_up(self.allocator);
        self.pressure.purger.tick((self.allocator.zones(), &self.pressure.turns));
    }

    fn give_up(&self, asked: usize) -> AllocError {
        if !self.allocator.zones().is_started() {
            return AllocError::NotStarted;
        }
        let error = self.shortage(asked);
        self.pressure.hook.with(|it| *it).inspect(|hook| hook(error));
        error
    }

    /// The error for a request of `asked` frames that is refused.
    pub(crate) fn shortage(&self, asked: usize) -> AllocError {
        let zones = self.allocator.zones();
        zones.settle_all();
        let free = zones.sum(|it| it.free() + it.purged.get()) + self.allocator.cached();
        let [asked, free, largest_run] =
            [asked, free, Walk::longest_at_hand(zones)].map(FrameCount::from_usize);
        AllocError::OutOfMemory { asked, free, largest_run }
    }
}
