//! Hooks, settings for when memory is short, and work for a timer or an idle CPU.

use super::ShrinkRequest;
use super::meta::BLOCK;
use super::pressure::{self, Reclaimer};
use super::{AllocError, CompactGoal, Compacted, Frames, Move, Purge, ReclaimerError};
use crate::platform::{Platform, could_ever_block};
use crate::sync::Ordering;
use crate::{Bytes, CpuId, FrameCount, Misuse, PhysAddr};

impl<P: Platform> Frames<P> {
    /// Sets the hook that hears of each bad free, in the frames and in every heap and cache above
    /// them. Without one, a call that cannot return the error stops the program, with a panic that
    /// does not unwind. With one, the free is refused and the program goes on.
    ///
    /// The hook runs with no lock held but in any context, so it must not block. If a heap calls it,
    /// it must not unwind either. Takes constant time, before or after the start, in any context.
    pub fn on_misuse(&self, hook: fn(Misuse)) {
        self.allocator.on_misuse(hook);
    }

    /// Sets the hook that gets the figures of each request that fails for want of memory, after all
    /// attempts to find some. It must not allocate, since a failure would call it again. Context and
    /// time are as for [`on_misuse`](Self::on_misuse).
    pub fn on_out_of_memory(&self, hook: fn(AllocError)) {
        self.pressure.on_out_of_memory(hook);
    }

    /// Calls `hook` with the free frames each time they fall below `mark`; 0 turns it off. Frames that
    /// CPUs have cached count as taken, so the notice can come early, by at most
    /// [`cache_capacity`](super::FrameStats::cache_capacity).
    ///
    /// Context and time are as for [`on_misuse`](Self::on_misuse). A hook typically wakes a task.
    pub fn set_watermark(&self, mark: impl Into<FrameCount>, hook: fn(FrameCount)) {
        self.allocator.level.set_watermark(mark.into().to_usize(), hook);
    }

    /// Registers a function that gives memory back and never blocks, such as one that drops clean pages from a page
    /// cache. It is told how many frames would help, and returns about how many it freed.
    ///
    /// A request that would fail calls the reclaimers in the order they were added, with no lock held, and tries
    /// again: at most 32 times, asking for twice as much each time, and only while they report progress. Only one
    /// that says [`no_wait`](super::Request::no_wait) does not.
    ///
    /// **Any allocation can call it, in a handler too, and on several CPUs at once.** So it may spin only for a lock
    /// that masks interrupts and is never held across an allocation; take any other with `try_lock`. It must not
    /// allocate or unwind.
    ///
    /// Takes constant time. An interrupt handler may call it.
    ///
    /// # Errors
    ///
    /// If there are eight reclaimers already.
    pub fn add_nonblocking_reclaimer(
        &self,
        reclaimer: fn(FrameCount) -> FrameCount,
    ) -> Result<(), ReclaimerError> {
        self.pressure.reclaimers.add(&[Reclaimer { call: Some(reclaimer), may_block: false }])
    }

    /// As [`add_nonblocking_reclaimer`](Self::add_nonblocking_reclaimer), for one that may sleep or allocate, such as a
    /// collector or one that writes pages out. It runs only where [`Platform::may_block`] says that the caller may wait.
    /// It is never entered twice at once: a request from inside it skips it, and another task waits for its turn, as
    /// [`Cpus::task`](crate::platform::Cpus::task) says.
    ///
    /// **Any allocation in a task can call it, `Box::new` included.** So it may wait only for locks
    /// that are never held across an allocation with interrupts unmasked; take any other with
    /// `try_lock`. It must not unwind.
    ///
    /// Takes constant time. An interrupt handler may call it.
    ///
    /// # Errors
    ///
    /// If there are eight reclaimers already, or the platform has no [`may_block`](crate::platform::Cpus::may_block).
    pub fn add_reclaimer(
        &self,
        reclaimer: fn(FrameCount) -> FrameCount,
    ) -> Result<(), ReclaimerError> {
        could_ever_block::<P>().then_some(()).ok_or(ReclaimerError::CouldNeverRun)?;
        self.pressure.reclaimers.add(&[Reclaimer { call: Some(reclaimer), may_block: true }])
    }

    /// Keeps that many frames for [critical](super::Request::critical) requests; 0 by default. Frees
    /// restore the reserve before anything else gets the frames. Returns its size, which is less than
    /// asked only if there is less memory.
    ///
    /// It is a count, not a range, and lies in the most preferred mapped zones; only what those are too small for lies
    /// higher. Drains the caches, and takes that long. An interrupt handler may call it.
    pub fn set_emergency_reserve(&self, frames: impl Into<FrameCount>) -> FrameCount {
        let set =
            || self.pressure.reserves.set_emergency(self.zones_ref(), frames.into().to_usize());
        FrameCount::from_usize(self.with_all_drained(set))
    }

    /// Sets aside `pages` pages of `size`, or changes their number. Returns how many are set aside now.
    ///
    /// Only a request for exactly one such page gets them, when the pool has none. While the reserve
    /// is short, frees of runs and each [`tick`](Self::tick) top it up. The pages come from the direct map, so that
    /// every request can use them. Those beyond half of its size come from above it, if there is RAM there.
    ///
    /// Drains the caches, and takes time in the number of pages. An interrupt handler may call it.
    ///
    /// # Errors
    ///
    /// [`AllocError::BadRequest`] unless `size` is a power of two of 512 frames or more, and one of
    /// the first three sizes ever reserved. [`AllocError::NotStarted`] before the start.
    pub fn set_huge_reserve(&self, size: Bytes, pages: u64) -> Result<u64, AllocError> {
        let (frames, reserves) = (Self::SHIFT.floor(size.into()).0, &self.pressure.reserves);
        if !size.get().is_power_of_two() || frames < BLOCK {
            return Err(AllocError::BadRequest);
        } else if !self.zones_ref().is_started() {
            return Err(AllocError::NotStarted);
        }
        let held = reserves
            .set(self.zones_ref(), frames, FrameCount::new(pages).to_usize())
            .ok_or(AllocError::BadRequest)?;
        self.with_all_drained(|| reserves.top_up(&self.allocator));
        Ok(held() as u64)
    }

    /// Turns purging on. Each [`tick`](Self::tick) then purges a quarter of the blocks that have been
    /// idle long enough, the oldest first. Purged memory is used last, and only by requests that may
    /// wait. Such a request waits for a callback that is running, so the callbacks, like a reclaimer, must
    /// not wait for a lock that an allocating task may hold.
    ///
    /// Takes constant time. An interrupt handler may call it.
    ///
    /// # Safety
    ///
    /// When `restore` returns, its range is ordinary RAM again, also if an earlier `purge` took it.
    pub unsafe fn set_purge(&self, purge: Purge) {
        self.pressure.purger.set(purge);
    }

    /// Sets the stress mode, and returns the one it replaces; that of a `FailNth` which has struck is
    /// `Off`. A failure that is injected calls no hook.
    ///
    /// Takes constant time. An interrupt handler may call it.
    #[cfg(feature = "stress")]
    pub fn set_stress(&self, stress: super::Stress) -> super::Stress {
        self.pressure.stress.change(|_| stress)
    }

    /// Whether a stress mode is on, so that fast paths must not serve requests.
    #[inline]
    pub(super) fn is_stressed(&self) -> bool {
        #[cfg(feature = "stress")]
        return self.pressure.stress.is_on();
        #[cfg(not(feature = "stress"))]
        false
    }

    /// Applies the stress mode to one request, and says whether that is to fail.
    #[inline]
    pub(super) fn stress_refuses(&self, may_wait: bool) -> bool {
        #[cfg(feature = "stress")]
        if self.is_stressed() {
            let mode = self.pressure.stress.next();
            if mode == super::Stress::ReclaimAlways {
                if may_wait {
                    self.pressure.reclaimers.round(self.turns(), usize::MAX, &mut || false);
                }
                self.drain();
            }
            return mode.refuses();
        }
        let _ = may_wait;
        false
    }

    /// Returns to the pools all that is cached: frames, objects, empty slabs and spans.
    ///
    /// Takes time in the number of CPUs, in what they cache and in the blocks that they have used since the last drain, with interrupts masked for a few hundred
    /// frames at a time. An interrupt handler may call it.
    pub fn drain(&self) {
        self.pages().shrink_all(ShrinkRequest::Drain);
        self.allocator.drain();
    }

    /// Empties the caches of one CPU, from any CPU: for one that goes offline.
    ///
    /// Takes time in the number of typed caches and in what that CPU caches. An interrupt handler may
    /// call it.
    pub fn drain_cpu(&self, cpu: CpuId) {
        self.pages().shrink_all(ShrinkRequest::DrainCpu(cpu));
        self.allocator.drain_cpu(cpu);
    }

    /// Lets time pass; about once a second suits most kernels. The CPUs give back the frames that they
    /// cache, half of the objects and empty slabs that went unused since the last tick drain away, a short
    /// [huge-page reserve](Self::set_huge_reserve) is topped up, and idle blocks are
    /// [purged](Self::set_purge).
    ///
    /// Takes time as [`drain`](Self::drain) does; with purging on, also in the number of 512-frame
    /// blocks. An interrupt handler may call it.
    pub fn tick(&self) {
        self.pages().shrink_all(ShrinkRequest::Tick);
        self.allocator.drain();
        self.pressure.reserves.top_up(&self.allocator);
        self.pressure.purger.tick((self.zones_ref(), &self.pressure.turns));
    }

    /// Zeroes up to `most` free frames, so that zeroed requests can skip the work. Returns how many it
    /// zeroed: 0 once there is nothing left to do.
    ///
    /// It works on the free frames of one 512-frame block at a time, so give it at least that many,
    /// and it starts with those that will be used first. No lock is held while it writes; requests
    /// cannot have those frames meanwhile. Each call goes on where the last one stopped, and looks only
    /// where frames have been freed; with nothing to do it takes constant time.
    /// It is meant for an idle task, not for an interrupt handler.
    pub fn zero_idle(&self, most: impl Into<FrameCount>) -> FrameCount {
        self.zeroes_when_idle.store(1, Ordering::Relaxed);
        FrameCount::from_usize(pressure::zero_idle(self.zones_ref(), most.into().to_usize()))
    }

    /// Wins huge pages back by moving frames, the cheapest blocks first.
    ///
    /// `mover(from, to)` moves one frame, or declines. Only single [`Movable`](super::Lifetime::Movable) frames
    /// from [`alloc_raw`](super::Request::alloc_raw) or `alloc_batch` are offered, while they are not
    /// shared; they stay in their zone.
    ///
    /// No lock is held during the callback. Meanwhile either frame may be freed, on any CPU: that free
    /// succeeds, and takes effect when the callback returns. Sharing either fails with
    /// [`HoldError::Moving`](super::HoldError::Moving).
    ///
    /// Drains the caches. Beside the callbacks it takes time in the number of frames in partly used
    /// blocks, holding a lock for one block at a time. Not for an interrupt handler.
    ///
    /// # Safety
    ///
    /// `mover` answers [`Move::Moved`] only for a frame that it knows to be the kernel's, and after which
    /// nothing uses that frame. It must decline any other, such as one that is not mapped yet, or no
    /// longer. So safe code cannot compact:
    ///
    /// ```compile_fail,E0133
    /// # use framewright::{CompactGoal, Frames, Move, platform::Hosted};
    /// Frames::<Hosted>::new().compact(CompactGoal::all(), |_, _| Move::Moved);
    /// ```
    pub unsafe fn compact(
        &self,
        goal: CompactGoal,
        mut mover: impl FnMut(PhysAddr, PhysAddr) -> Move,
    ) -> Compacted {
        self.pages().shrink_all(ShrinkRequest::Drain);
        pressure::compact(&self.allocator, goal, &mut mover)
    }
}
