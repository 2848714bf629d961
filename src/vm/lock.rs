//! A lock that can tell whether the running CPU is the one that holds it.
//!
//! The heap, a drop or a fault handler can be reached from under one of the space's locks. Each asks
//! first, and does without the lock if waiting would be for ever.
#![forbid(unsafe_code)]

use core::hint::spin_loop;
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::platform::{Cpus, Platform};
use crate::sync::Lock;

/// How often a CPU looks whether a holder with its own id moves on.
const PATIENCE: u32 = 1 << 22;
const NOBODY: usize = usize::MAX;

pub(super) struct TrackedLock<T, P: Platform> {
    lock: Lock<T, P>,
    /// Relaxed, like `turns`: only the holder writes, and what a CPU must see is its own store.
    holder: AtomicUsize,
    /// How often the lock has been taken.
    turns: AtomicUsize,
}

/// Clears the holder, also if the work unwinds.
struct Held<'a>(&'a AtomicUsize);

impl Drop for Held<'_> {
    fn drop(&mut self) {
        self.0.store(NOBODY, Relaxed);
    }
}

impl<T, P: Platform> TrackedLock<T, P> {
    pub(super) const fn new(value: T) -> Self {
        let (holder, turns) = (AtomicUsize::new(NOBODY), AtomicUsize::new(0));
        Self { lock: Lock::new(value), holder, turns }
    }

    pub(super) fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        self.lock.with(|value| {
            self.turns.store(self.turns.load(Relaxed).wrapping_add(1), Relaxed);
            self.holder.store(Self::me(), Relaxed);
            let _held = Held(&self.holder);
            work(value)
        })
    }

    fn me() -> usize {
        P::Cpus::id().get() & (NOBODY >> 1)
    }

    /// Always true under the lock. Also true while another CPU with the same id holds it.
    pub(super) fn may_be_held_here(&self) -> bool {
        self.holder.load(Relaxed) == Self::me()
    }

    /// As [`may_be_held_here`](Self::may_be_held_here), but gives another CPU with the same id a
    /// bounded time to let go.
    pub(super) fn is_held_here(&self) -> bool {
        let turn = self.turns.load(Relaxed);
        (0..if P::SMP { PATIENCE } else { 1 }).all(|round| {
            if round > 0 {
                spin_loop();
            }
            self.may_be_held_here() && self.turns.load(Relaxed) == turn
        })
    }
}
