//! How much memory is left: the watermark, and the peak of use.
//!
//! Both are checked when frames leave a zone's count, by reading the zones' counts. Nothing shared is written or
//! locked unless the watermark is crossed or a new peak is reached.
#![forbid(unsafe_code)]

use super::allocator::Allocator;
use crate::FrameCount;
use crate::platform::Platform;
use crate::sync::Ordering::Relaxed;
use crate::sync::{AtomicU8, AtomicUsize, Lock, Peak};

pub(crate) struct Level<P> {
    pub(crate) peak: Peak,
    watermark: AtomicUsize,
    /// Not zero if the last look found free memory below the watermark.
    below: AtomicU8,
    hook: Lock<Option<fn(FrameCount)>, P>,
}

impl<P: Platform> Level<P> {
    pub(super) const fn new() -> Self {
        Self {
            peak: Peak::new(),
            watermark: AtomicUsize::new(0),
            below: AtomicU8::new(0),
            hook: Lock::new(None),
        }
    }

    pub(crate) fn set_watermark(&self, mark: usize, hook: fn(FrameCount)) {
        self.hook.with(|it| {
            *it = Some(hook);
            self.below.store(0, Relaxed);
            self.watermark.store(mark, Relaxed);
        });
    }

    /// Takes the peak of `early`, and its watermark if it has one.
    pub(super) fn inherit<Q: Platform>(&self, early: &Level<Q>) {
        self.peak.reset(early.peak.get());
        if let Some(hook) = early.hook.with(|it| *it) {
            self.set_watermark(early.watermark.load(Relaxed), hook);
            self.below.store(early.below.load(Relaxed), Relaxed);
        }
    }

    #[cold]
    fn tell(&self, free: usize) {
        let hook = self.hook.with(|hook| {
            let is_news = self.below.load(Relaxed) == 0;
            self.below.store(1, Relaxed);
            hook.filter(|_| is_news)
        });
        hook.inspect(|hook| hook(FrameCount::from_usize(free)));
    }
}

impl<P: Platform> Allocator<P> {
    pub(crate) fn reset_peak(&self) {
        self.zones.settle_all();
        self.level.peak.reset(self.free_and_used().1);
    }

    /// The frames that are free or purged, and those that are held or in a CPU's cache.
    #[inline]
    fn free_and_used(&self) -> (usize, usize) {
        self.zones.zones().map(|zone| zone.counts()).fold((0, 0), |(all_free, used), counts| {
            let free = counts.free() + counts.purged.get();
            let unused = free + counts.reserved.get();
            (all_free + free, used + counts.total.get().saturating_sub(unused))
        })
    }

    /// Comes before a request that may take frames off the counts. Frees do not look at the level, so it may have
    /// risen above the mark unseen.
    #[inline]
    pub(super) fn look_at_level(&self) {
        let Level { watermark, below, .. } = &self.level;
        if below.load(Relaxed) != 0 && self.free_and_used().0 >= watermark.load(Relaxed) {
            below.store(0, Relaxed);
        }
    }

    /// Follows every such request. No lock is held.
    #[inline(never)]
    pub(crate) fn note_allocated(&self) {
        let (level, (free, used)) = (&self.level, self.free_and_used());
        level.peak.raise::<P>(used);
        if free < level.watermark.load(Relaxed) && level.below.load(Relaxed) == 0 {
            level.tell(free);
        }
    }
}
