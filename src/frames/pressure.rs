//! What a request tries before it fails, from the cheapest to the last resort.
#![forbid(unsafe_code)]

use core::hint;

use super::hoard::Errand;
use super::search::{Found, Want};
use super::{AllocError, Frames, Move, TooManyReclaimers};
use crate::extent::{Extent, Frame};
use crate::platform::{Cpus, Platform};
use crate::{CpuId, FrameCount, PhysAddr};

/// Each round asks the reclaimers for twice as much as the last.
const ROUNDS: u32 = 32;
/// How often a request looks whether another CPU has left a reclaimer, before it goes without.
const PATIENCE: u32 = 1 << 20;

/// What a request is allowed to try.
#[derive(Clone, Copy)]
pub(super) struct Means<'c> {
    pub(super) wait: bool,
    pub(super) critical: bool,
    pub(super) huge_reserve: bool,
    pub(super) mover: Option<&'c dyn Fn(PhysAddr, PhysAddr) -> Move>,
}

type Reclaimer = fn(FrameCount) -> FrameCount;

/// The reclaimers, and the CPU that is in each.
pub(super) struct Reclaimers {
    calls: [Option<Reclaimer>; 8],
    running_on: [Option<CpuId>; 8],
}

impl Reclaimers {
    pub(super) const NONE: Self = Self { calls: [None; 8], running_on: [None; 8] };

    fn add(&mut self, reclaimer: Reclaimer) -> Result<(), TooManyReclaimers> {
        let vacant = self.calls.iter_mut().find(|call| call.is_none());
        *vacant.ok_or(TooManyReclaimers)? = Some(reclaimer);
        Ok(())
    }

    pub(super) fn inherit(&mut self, early: &Self) {
        early.calls.into_iter().flatten().for_each(|reclaimer| _ = self.add(reclaimer));
    }
}

/// Runs a function when dropped, so also when a callback unwinds.
pub(super) struct Finally<F: FnMut()>(pub(super) F);

impl<F: FnMut()> Drop for Finally<F> {
    fn drop(&mut self) {
        (self.0)();
    }
}

impl<P: Platform> Frames<P> {
    /// Registers a function that gives memory back, such as a page cache's or a collector's. It is
    /// told how many frames would help, and returns about how many it freed.
    ///
    /// A request that would fail calls the reclaimers in the order they were added, with no lock held,
    /// and tries again: at most 32 times, asking for twice as much each time, and only while they
    /// report progress. That happens only if the request may wait and [`Platform::may_block`] agrees.
    /// A reclaimer may allocate and free. It is never entered twice at once: a request from inside it
    /// skips it, and one from another CPU waits a bounded time for its turn.
    ///
    /// **Any allocation in a task can call it, `Box::new` included.** So it may wait only for locks
    /// that are never held across an allocation with interrupts unmasked; take any other with
    /// `try_lock`. It must not unwind.
    ///
    /// Takes constant time. An interrupt handler may call it.
    ///
    /// # Errors
    ///
    /// If there are eight already.
    pub fn add_reclaimer(
        &self,
        reclaimer: fn(FrameCount) -> FrameCount,
    ) -> Result<(), TooManyReclaimers> {
        self.change_control(|control| control.reclaimers.add(reclaimer))
    }

    /// Keeps that many frames for [critical](super::Request::critical) requests; 0 by default. Frees
    /// restore the reserve before anything else gets the frames. Returns its size, which is less than
    /// asked only if there is less memory.
    ///
    /// It is a count, not a range, and lies in the most preferred mapped zones that have room. Drains
    /// the caches, and takes that long. An interrupt handler may call it.
    pub fn set_emergency_reserve(&self, frames: impl Into<FrameCount>) -> FrameCount {
        let (asked, ceiling) = (frames.into().get(), self.ceiling());
        let mut left = asked;
        self.with_caches_drained(|| {
            self.growth.with::<P, _>(|_| {
                self.zone_list().for_each(|zone| zone.lock::<P, _>(|_| zone.floor.set(0)));
                for (mapped_only, free_only) in [(true, true), (false, true), (false, false)] {
                    for zone in
                        self.zone_list().filter(|it| !mapped_only || it.extent.end <= ceiling)
                    {
                        zone.lock::<P, _>(|_| {
                            let room = if free_only { zone.free.get() } else { zone.total.get() };
                            let share = room.saturating_sub(zone.floor.get()).min(left);
                            zone.floor.add(share);
                            left -= share;
                        });
                    }
                }
            });
        });
        FrameCount::new(asked - left)
    }

    /// Returns to the pools all that is cached: frames, objects, empty slabs and spans.
    ///
    /// Takes time in the number of CPUs and in what they cache, with interrupts masked for a few hundred
    /// frames at a time. An interrupt handler may call it.
    pub fn drain(&self) {
        self.send(Errand::Drain);
        self.drain_caches();
    }

    /// Empties the caches of one CPU, from any CPU: for one that goes offline.
    ///
    /// Takes time in the number of typed caches and in what that CPU caches. An interrupt handler may
    /// call it.
    pub fn drain_cpu(&self, cpu: CpuId) {
        self.send(Errand::DrainCpu(cpu));
        if let Some(slot) = self.cache_of(cpu) {
            self.drain_cache(slot);
        }
    }

    /// Runs `work` while every free frame is in a pool.
    pub(super) fn with_caches_drained<R>(&self, work: impl FnOnce() -> R) -> R {
        self.send(Errand::Drain);
        // Whoever locks a cache after the drain below has, sees this and leaves the cache empty.
        self.change_control(|control| control.starving += 1);
        let _done = Finally(|| self.change_control(|control| control.starving -= 1));
        self.drain_caches();
        work()
    }

    /// For a request that a plain search could not serve.
    #[cold]
    #[inline(never)]
    pub(super) fn struggle(&self, want: &Want, means: Means<'_>) -> Result<Found, AllocError> {
        if !self.is_started() {
            return Err(AllocError::NotStarted);
        }
        let (want, wait) = (&Want { spanning: true, ..*want }, means.wait && P::may_block());
        let retry = || self.with_caches_drained(|| self.search(want));
        let compact = || means.mover.and_then(|mover| self.compact_for(want, mover));
        // Reclaiming all there is would not help a request that no zone could ever serve.
        let zones = self.zone_list().filter(|zone| want.admits(zone));
        let possible = zones.map(|zone| zone.total.get()).sum::<u64>() >= want.shape.frames;

        if !possible {
            // Only so that the error's largest run counts what they hold.
            self.drain_caches();
        }
        let mut found = if possible { retry() } else { None };
        if found.is_none() && means.huge_reserve {
            found = self.take_reserved(want);
        }
        if found.is_none() && possible && wait {
            found = self.restore_for(want);
        }
        if found.is_none() && possible {
            found = compact();
        }
        for round in (0..ROUNDS).take_while(|_| possible && wait) {
            if found.is_some() {
                break;
            }
            let wanted = want.shape.frames.saturating_mul(1 << round);
            let Some(progress) = self.run_reclaimers(FrameCount::new(wanted)) else { break };
            found = retry().or_else(compact);
            if !progress {
                break;
            }
        }
        if found.is_none() && possible && means.critical {
            found = self.with_caches_drained(|| self.search(&Want { critical: true, ..*want }));
        }
        found.ok_or_else(|| self.give_up(want.shape.frames))
    }

    pub(super) fn slow_path_for(
        &self,
        frames: u64,
        may_reclaim: bool,
        attempt: &mut dyn FnMut() -> bool,
    ) -> bool {
        let mut served = frames <= self.total() && self.with_caches_drained(&mut *attempt);
        let wait = may_reclaim && P::may_block() && frames <= self.total();
        let mut more = frames;
        while !served && wait && self.restore(Extent::ALL, &|_| true, more) {
            (served, more) = (attempt(), more.saturating_mul(2));
        }
        for round in 0..ROUNDS {
            if served || !wait {
                break;
            }
            let Some(progress) = self.run_reclaimers(FrameCount::new(frames << round)) else {
                break;
            };
            served = self.with_caches_drained(&mut *attempt);
            if !progress {
                break;
            }
        }
        if !served && may_reclaim {
            self.give_up(frames);
        }
        served
    }

    /// Restores purged blocks, more each time, until the request is served or none is left.
    fn restore_for(&self, want: &Want) -> Option<Found> {
        let (within, mut frames) = (Extent::new(Frame(0), want.shape.ceiling), want.shape.frames);
        while self.restore(within, &|zone| want.admits(zone), frames) {
            if let Some(found) = self.search(want) {
                return Some(found);
            }
            frames = frames.saturating_mul(2);
        }
        None
    }

    /// Calls reclaimers until they have freed enough. Returns whether there was progress; `None` if
    /// none could be called.
    pub(super) fn run_reclaimers(&self, wanted: FrameCount) -> Option<bool> {
        let (mut freed, me) = (None::<FrameCount>, P::Cpus::id());
        for index in 0..Reclaimers::NONE.calls.len() {
            let left = wanted - freed.unwrap_or_default();
            let Some(reclaimer) =
                (left.get() > 0).then(|| self.enter_reclaimer(index, me)).flatten()
            else {
                continue;
            };
            let _leave =
                Finally(|| self.control.with::<P, _>(|it| it.reclaimers.running_on[index] = None));
            freed = Some(freed.unwrap_or_default() + reclaimer(left));
        }
        freed.map(|freed| freed.get() > 0)
    }

    fn enter_reclaimer(&self, index: usize, me: CpuId) -> Option<Reclaimer> {
        for _ in 0..PATIENCE {
            let entered = self.control.with::<P, _>(|control| {
                let reclaimer = control.reclaimers.calls[index]?;
                let running_on = &mut control.reclaimers.running_on[index];
                match *running_on {
                    Some(other) if other != me && P::SMP => Some(None),
                    Some(_) => None,
                    None => {
                        *running_on = Some(me);
                        Some(Some(reclaimer))
                    }
                }
            })?;
            if entered.is_some() {
                return entered;
            }
            (0..16).for_each(|_| hint::spin_loop());
        }
        None
    }

    fn give_up(&self, asked: u64) -> AllocError {
        let error = self.shortage(asked);
        if let Some(hook) = self.control.with::<P, _>(|control| control.out_of_memory_hook) {
            hook(error);
        }
        error
    }

    #[cold]
    pub(super) fn shortage(&self, asked: u64) -> AllocError {
        let (free, largest_run) = (self.stats().free, self.largest_run());
        AllocError::OutOfMemory { asked: FrameCount::new(asked), free, largest_run }
    }
}
