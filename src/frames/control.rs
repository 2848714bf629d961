//! The kernel's hooks and settings, which no hot path needs to lock.
#![forbid(unsafe_code)]

use super::config::Distances;
use super::pressure::Reclaimers;
use super::purge::Purge;
use super::reserve::Reserves;
use super::{AllocError, Frames};
use crate::platform::Platform;
use crate::sync::Ordering;
use crate::{FrameCount, Misuse};

bitflags::bitflags! {
    /// Why a path that is otherwise quick must look at the control state.
    #[derive(Clone, Copy)]
    pub(super) struct Alerts: u8 {
        /// A request has drained the caches, and is searching.
        const STARVING = 1;
        /// A huge-page reserve has fewer pages than it should.
        const RESERVE_SHORT = 1 << 1;
        const STRESS = 1 << 2;
    }
}

pub(super) struct Control {
    pub(super) distances: Option<Distances>,
    misuse_hook: Option<fn(Misuse)>,
    pub(super) misuses: u64,
    pub(super) out_of_memory_hook: Option<fn(AllocError)>,
    watermark: usize,
    watermark_hook: Option<fn(FrameCount)>,
    /// The last look found free memory above the watermark.
    above_watermark: bool,
    pub(super) starving: usize,
    pub(super) reclaimers: Reclaimers,
    pub(super) reserves: Reserves,
    pub(super) purge: Option<Purge>,
    pub(super) ticks: u32,
    #[cfg(feature = "stress")]
    pub(super) stress: super::Stress,
}

impl Control {
    pub(super) const fn new() -> Self {
        Self {
            distances: None,
            misuse_hook: None,
            misuses: 0,
            out_of_memory_hook: None,
            watermark: 0,
            watermark_hook: None,
            above_watermark: false,
            starving: 0,
            reclaimers: Reclaimers::NONE,
            reserves: Reserves::NONE,
            purge: None,
            ticks: 0,
            #[cfg(feature = "stress")]
            stress: super::Stress::Off,
        }
    }

    /// Takes the settings of `early`, and keeps those that it does not have.
    pub(super) fn inherit(&mut self, early: &Self) {
        if early.watermark_hook.is_some() {
            (self.watermark, self.watermark_hook) = (early.watermark, early.watermark_hook);
            self.above_watermark = early.above_watermark;
        }
        self.distances = early.distances;
        self.misuse_hook = early.misuse_hook.or(self.misuse_hook);
        self.misuses += early.misuses;
        self.out_of_memory_hook = early.out_of_memory_hook.or(self.out_of_memory_hook);
        self.reclaimers.inherit(&early.reclaimers);
        self.reserves = early.reserves;
        self.purge = early.purge.or(self.purge);
    }

    fn alerts(&self) -> Alerts {
        let mut alerts = Alerts::empty();
        alerts.set(Alerts::STARVING, self.starving > 0);
        alerts.set(Alerts::RESERVE_SHORT, self.reserves.is_short());
        #[cfg(feature = "stress")]
        alerts.set(Alerts::STRESS, self.stress != super::Stress::Off);
        alerts
    }
}

impl<P: Platform> Frames<P> {
    /// Sets the hook that hears of each bad free, in the frames and in every heap and cache above
    /// them. Without one a bad free is still refused and counted in [`stats`](Self::stats); there is
    /// no default panic, since `GlobalAlloc` may not unwind.
    ///
    /// The hook runs with no lock held but in any context, so it must not block. If a heap calls it,
    /// it must not unwind either. Takes constant time, before or after the start, in any context.
    pub fn on_misuse(&self, hook: fn(Misuse)) {
        self.change_control(|control| control.misuse_hook = Some(hook));
    }

    /// Sets the hook that gets the figures of each request that fails for want of memory, after all
    /// attempts to find some. It must not allocate, since a failure would call it again. Context and
    /// time are as for [`on_misuse`](Self::on_misuse).
    pub fn on_out_of_memory(&self, hook: fn(AllocError)) {
        self.change_control(|control| control.out_of_memory_hook = Some(hook));
    }

    /// Calls `hook` with the free frames each time they fall below `mark`; 0 turns it off. Frames in
    /// per-CPU caches count as taken, so the notice can come early by that much.
    ///
    /// Context and time are as for [`on_misuse`](Self::on_misuse). A hook typically wakes a task.
    pub fn set_watermark(&self, mark: impl Into<FrameCount>, hook: fn(FrameCount)) {
        let mark = usize::try_from(mark.into().get()).unwrap_or(usize::MAX);
        self.change_control(|control| {
            (control.watermark, control.watermark_hook) = (mark, Some(hook));
            control.above_watermark = true;
        });
    }

    #[cold]
    pub(crate) fn report(&self, misuse: Misuse) {
        let hook = self.control.with::<P, _>(|control| {
            control.misuses += 1;
            control.misuse_hook
        });
        if let Some(hook) = hook {
            hook(misuse);
        }
    }

    /// Changes the control state, and the copies that hot paths read.
    pub(super) fn change_control<R>(&self, change: impl FnOnce(&mut Control) -> R) -> R {
        self.control.with::<P, _>(|control| {
            let result = change(control);
            self.alerts.store(control.alerts().bits(), Ordering::Relaxed);
            self.watermark.store(control.watermark, Ordering::Relaxed);
            result
        })
    }

    #[inline(always)]
    pub(super) fn alerts(&self) -> Alerts {
        Alerts::from_bits_retain(self.alerts.load(Ordering::Relaxed))
    }

    /// Follows every request that took frames from a pool.
    #[inline(always)]
    pub(super) fn note_taken(&self, frames: u64) {
        if self.watermark.load(Ordering::Relaxed) != 0 {
            self.check_watermark(frames);
        }
    }

    #[inline(never)]
    fn check_watermark(&self, taken: u64) {
        let free: u64 = self.zone_list().map(|zone| zone.free.get() + zone.purged.get()).sum();
        let hook = self.control.with::<P, _>(|control| {
            let mark = control.watermark as u64;
            // Frees do not look, so the level may have risen unseen since the last request.
            let was_above = control.above_watermark || free + taken >= mark;
            control.above_watermark = free >= mark;
            control.watermark_hook.filter(|_| was_above && free < mark)
        });
        if let Some(hook) = hook {
            hook(FrameCount::new(free));
        }
    }
}
