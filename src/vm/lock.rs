//! A lock that can tell whether the running CPU is the one that holds it.
//!
//! The heap, a drop or a fault handler can be reached from under one of the space's locks. Each asks
//! first, and does without the lock if waiting would be for ever.
#![forbid(unsafe_code)]

use core::hint::spin_loop;
use core::marker::PhantomData;
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use spin::mutex::SpinMutex;

use crate::platform::{Cpus, Platform};

/// How often a CPU looks whether a holder that may be itself moves on.
const PATIENCE: u32 = 1 << 22;
const NOBODY: usize = usize::MAX;

pub(super) struct TrackedLock<T, P: Platform> {
    /// Taken only with interrupts masked. Unlike a `Lock`, it can be tried.
    lock: SpinMutex<T>,
    /// Relaxed, like `turns`: only the holder writes, and what a CPU must see is its own store.
    holder: AtomicUsize,
    /// How often the lock has been taken.
    turns: AtomicUsize,
    platform: PhantomData<P>,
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
        Self { lock: SpinMutex::new(value), holder, turns, platform: PhantomData }
    }

    pub(super) fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        P::note_shared_lock();
        P::masked(|| {
            assert!(
                P::SMP || !self.lock.is_locked(),
                "the allocator was entered from inside itself"
            );
            let mut value = self.lock.lock();
            let _held = self.note_holder();
            work(&mut value)
        })
    }

    /// As [`with`](Self::with), but `None` if the lock does not come free in a bounded time. This is
    /// for a fault, which can strike after the lock is taken and before its holder is noted.
    pub(super) fn try_with<R>(&self, work: impl FnOnce(&mut T) -> R) -> Option<R> {
        P::note_shared_lock();
        P::masked(|| {
            let mut value = (0..if P::SMP { PATIENCE } else { 1 }).find_map(|_| {
                spin_loop();
                self.lock.try_lock()
            })?;
            let _held = self.note_holder();
            Some(work(&mut value))
        })
    }

    fn note_holder(&self) -> Held<'_> {
        self.turns.store(self.turns.load(Relaxed).wrapping_add(1), Relaxed);
        self.holder.store(Self::me(), Relaxed);
        Held(&self.holder)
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
