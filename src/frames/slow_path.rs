//! What a request tries before it fails, from the cheapest step to the last resort.
#![forbid(unsafe_code)]

use super::alloc::{Context, Search, Walk};
use super::meta::Owned;
use super::pressure::{Retry, Turns};
use super::{AllocError, Frames, ShrinkRequest};
use crate::FrameCount;
use crate::base::extent::{Extent, Frame};
use crate::platform::Platform;

impl<P: Platform> Frames<P> {
    /// For a request for frames that a search could not serve. `compact` is its last chance before reclaim.
    pub(super) fn alloc_slowly(
        &self,
        context: &Context,
        may_reclaim: bool,
        critical: bool,
        compact: &dyn Fn() -> Option<Owned>,
    ) -> Result<Owned, AllocError> {
        let (allocator, found) = (&self.allocator, &core::cell::Cell::new(None));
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
                    && self.call_reclaimers(context, &mut || search(false) || keep(compact())))
                || (critical && search(true)));
        found.take().ok_or_else(|| self.fail(context.wanted.frames))
    }

    /// For a heap's request, which needs no more frames than `context` says, and may need none. `attempt`
    /// tries that request. Unless it is to `insist`, this only drains.
    pub(super) fn make_room(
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
                || (insist
                    && (self.restore(context, retry) || self.call_reclaimers(context, retry))));
        if !is_served && calls_hook {
            self.fail(context.wanted.frames);
        }
        is_served
    }

    /// Whether there is that much memory at all. If not, reclaiming everything would not help.
    fn is_possible(&self, context: &Context) -> bool {
        let usable = self.zones_ref().usable(context);
        let possible =
            usable.map(|zone| zone.counts().total.get()).sum::<usize>() >= context.wanted.frames;
        if !possible {
            // So that the error's longest run counts the cached frames.
            self.allocator.drain();
        }
        possible
    }

    /// Runs `work` while all that heaps and CPUs had cached is in the pools.
    pub(super) fn with_all_drained<R>(&self, work: impl FnOnce() -> R) -> R {
        self.allocator.while_drained(|| {
            self.pages().shrink_all(ShrinkRequest::Drain);
            work()
        })
    }

    /// Drains everything and runs `attempt`. A search looks at one zone after the other, and so can miss a
    /// frame that is freed behind it while the last one ahead of it is taken. A failure therefore counts only
    /// if nothing was freed meanwhile. A request that not every free frame suits is tried just once more
    /// than the `least`, since on a busy machine something always is.
    #[inline(never)]
    fn retry(&self, context: &Context, least: u32, attempt: Retry<'_>) -> bool {
        let (zones, wanted) = (self.zones_ref(), &context.wanted);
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
                    self.pages().shrink_all(ShrinkRequest::Drain);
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
    pub(super) fn restore_within(
        &self,
        within: Extent,
        context: &Context,
        retry: Retry<'_>,
    ) -> bool {
        let pools = (self.zones_ref(), &self.pressure.turns);
        P::may_block() && self.pressure.purger.restore(pools, (within, context), retry)
    }

    fn call_reclaimers(&self, context: &Context, retry: Retry<'_>) -> bool {
        // Each time costs a drain, so it asks for enough to serve the next few requests as well.
        let batch = (self.zones_ref().total() / 1024).min(256);
        self.pressure.reclaimers.reclaim(self.turns(), context.wanted.frames.max(batch), retry)
    }

    /// The turns, if the caller may wait for one.
    pub(super) fn turns(&self) -> Option<&Turns<P>> {
        P::may_block().then_some(&self.pressure.turns)
    }

    fn fail(&self, asked: usize) -> AllocError {
        if !self.zones_ref().is_started() {
            return AllocError::NotStarted;
        }
        let error = self.shortage(asked);
        self.pressure.hook.with(|it| *it).inspect(|hook| hook(error));
        error
    }

    /// The error for a request of `asked` frames that is refused.
    pub(super) fn shortage(&self, asked: usize) -> AllocError {
        let zones = self.zones_ref();
        zones.settle_all();
        let free = zones.sum(|it| it.free() + it.purged.get()) + self.allocator.cached();
        let [asked, free, largest_run] =
            [asked, free, Walk::longest_at_hand(zones)].map(FrameCount::from_usize);
        AllocError::OutOfMemory { asked, free, largest_run }
    }
}
