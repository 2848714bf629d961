//! A lock for work on page tables, which may have to wait for a flush, and may be long.
//!
//! A *brief* hold masks interrupts, like any other lock here. A *long* one leaves them as they are, since its work grows
//! with a range. Whoever waits for either serves flushes meanwhile, because the holder may be waiting for one.
#![forbid(unsafe_code)]

use core::hint::spin_loop;
use core::marker::PhantomData;
use core::ops::{Deref, DerefMut};
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use spin::mutex::{SpinMutex, SpinMutexGuard};

use super::KernelSpace;
use crate::paging::Tlb;
use crate::platform::Cpus;

pub(super) struct Gate<T> {
    value: SpinMutex<T>,
    /// Only tells a waiter whether to give up. It is set with interrupts masked, as the lock is taken.
    is_long: AtomicBool,
}

pub(super) struct LongHold<'a, T, P: Tlb> {
    value: Option<SpinMutexGuard<'a, T>>,
    is_long: &'a AtomicBool,
    platform: PhantomData<P>,
}

/// Lets a holder get on: serves its flush, and lets it run if the caller may block.
#[inline(never)]
pub(super) fn pause<P: Tlb>(space: &KernelSpace<P>) {
    space.serve();
    if P::may_block() { P::Cpus::yield_now() } else { (0..64).for_each(|_| spin_loop()) }
}

impl<T> Gate<T> {
    pub(super) const fn new(value: T) -> Self {
        Self { value: SpinMutex::new(value), is_long: AtomicBool::new(false) }
    }

    /// `None` if the gate is held in any way.
    #[inline]
    pub(super) fn try_brief<P: Tlb, R>(&self, work: impl FnOnce(&mut T) -> R) -> Option<R> {
        P::masked(|| self.value.try_lock().map(|mut value| work(&mut value)))
    }

    /// `None` if the gate has a long holder, which may be a task that the caller has interrupted.
    pub(super) fn brief<P: Tlb, R>(
        &self,
        space: &KernelSpace<P>,
        mut work: impl FnMut(&mut T) -> R,
    ) -> Option<R> {
        loop {
            match self.try_brief::<P, R>(&mut work) {
                None if !self.is_long.load(Relaxed) => pause(space),
                outcome => return outcome,
            }
        }
    }

    pub(super) fn long<P: Tlb>(&self, space: &KernelSpace<P>) -> LongHold<'_, T, P> {
        loop {
            let value =
                P::masked(|| self.value.try_lock().inspect(|_| self.is_long.store(true, Relaxed)));
            if value.is_some() {
                return LongHold { value, is_long: &self.is_long, platform: PhantomData };
            }
            pause(space);
        }
    }
}

impl<T, P: Tlb> Deref for LongHold<'_, T, P> {
    type Target = T;

    fn deref(&self) -> &T {
        self.value.as_ref().expect("it is held until it is dropped")
    }
}

impl<T, P: Tlb> DerefMut for LongHold<'_, T, P> {
    fn deref_mut(&mut self) -> &mut T {
        self.value.as_mut().expect("it is held until it is dropped")
    }
}

impl<T, P: Tlb> Drop for LongHold<'_, T, P> {
    fn drop(&mut self) {
        P::masked(|| {
            self.is_long.store(false, Relaxed);
            self.value = None;
        });
    }
}
