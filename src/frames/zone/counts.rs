//! A zone's frames, by where they are.

use crate::base::extent::{Extent, Frame};
use crate::sync::{Atomic, AtomicUsize, Ordering, Smp};

/// A number of frames that changes under its zone's lock, and may be read without it.
pub(crate) struct Count(AtomicUsize);

impl Count {
    pub(crate) const fn zero() -> Self {
        Self(AtomicUsize::new(0))
    }

    #[inline]
    pub(crate) fn get(&self) -> usize {
        self.0.load(Ordering::Relaxed)
    }

    #[inline]
    pub(crate) fn set(&self, frames: usize) {
        self.0.store(frames, Ordering::Relaxed);
    }

    pub(crate) fn add(&self, frames: usize) {
        self.set(self.get() + frames);
    }

    pub(crate) fn sub(&self, frames: usize) {
        self.set(self.get() - frames);
    }
}

pub(crate) struct Counts {
    /// Frames that can be handed out at all.
    pub(crate) total: Count,
    /// With `pooled`, never more than are free, and exact once every block is back in the pool. Any of the zone's
    /// homes may change it. Each of the two wraps.
    free: AtomicUsize,
    /// The part that changes only under the pool's lock, and so needs no atomic step.
    pooled: Count,
    /// The zone's share of the emergency reserve: only critical requests take `free` below it.
    pub(crate) floor: Count,
    pub(crate) purged: Count,
    /// Frames in huge-page reserves.
    pub(crate) reserved: Count,
    /// How many whole blocks have been split, which wraps. It is the clock by which a block is found to rest.
    pub(crate) splits: Count,
}

impl Counts {
    pub(crate) const fn new() -> Self {
        let [total, pooled, floor, purged, reserved, splits] = [const { Count::zero() }; 6];
        Self { total, free: AtomicUsize::new(0), pooled, floor, purged, reserved, splits }
    }

    #[inline]
    pub(crate) fn free(&self) -> usize {
        self.with_pooled(self.free.load(Ordering::Relaxed))
    }

    /// A reader without the pool's lock may see the two parts at different times, and so a sum below zero.
    #[inline]
    fn with_pooled(&self, free: usize) -> usize {
        usize::try_from(free.wrapping_add(self.pooled.get()).cast_signed()).unwrap_or(0)
    }

    /// Free frames that a request may take.
    #[inline]
    pub(crate) fn spare(&self, critical: bool) -> usize {
        self.free().saturating_sub(if critical { 0 } else { self.floor.get() })
    }

    #[inline]
    pub(crate) fn credit(&self, frames: usize, smp: Smp) {
        if frames > 0 {
            self.free.add(frames, Ordering::Relaxed, smp);
        }
    }

    /// As `credit`, for whole blocks, under the pool's lock.
    #[inline]
    pub(super) fn credit_whole(&self, frames: usize) {
        self.pooled.set(self.pooled.get().wrapping_add(frames));
    }

    /// As `debit`, for frames of whole blocks, under the pool's lock. The count always covers those, so only
    /// the emergency reserve can refuse them.
    #[inline]
    pub(super) fn debit_whole(&self, frames: usize, critical: bool, smp: Smp) -> bool {
        if self.floor.get() > 0 {
            return self.debit(frames, critical, smp);
        }
        self.pooled.set(self.pooled.get().wrapping_sub(frames));
        true
    }

    /// Takes `frames` off the free ones, if there are that many to spare.
    #[inline]
    pub(super) fn debit(&self, frames: usize, critical: bool, smp: Smp) -> bool {
        let least = frames + if critical { 0 } else { self.floor.get() };
        let mut free = self.free.load(Ordering::Relaxed);
        while self.with_pooled(free) >= least {
            match self.free.swap_if(free, free.wrapping_sub(frames), Ordering::Relaxed, smp) {
                Ok(()) => return true,
                Err(found) => free = found,
            }
        }
        false
    }
}

/// The least extent that covers some RAM. It only grows, and may be read while it does.
pub(crate) struct Hull([Count; 2]);

impl Hull {
    pub(crate) const fn empty() -> Self {
        Self([Count::zero(), Count::zero()])
    }

    #[inline]
    pub(crate) fn get(&self) -> Extent {
        Extent::new(Frame(self.0[0].get()), Frame(self.0[1].get()))
    }

    pub(crate) fn cover(&self, frames: Extent) {
        let all = self.get().hull(frames);
        self.0[0].set(all.start.0);
        self.0[1].set(all.end.0);
    }
}
