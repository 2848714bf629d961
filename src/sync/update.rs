//! Read-modify-writes on every platform. A single core masks interrupts around a load and a store instead,
//! so it needs no such instruction, and works with the MMU off.
#![forbid(unsafe_code)]

use core::sync::atomic::Ordering;

use super::native::{AtomicU8, AtomicU32, AtomicUsize};
use crate::platform::Platform;

/// Whether other CPUs may run, for code that has masked interrupts and is not generic over the platform.
#[derive(Clone, Copy)]
pub(crate) struct Smp(bool);

impl Smp {
    #[inline]
    pub(crate) const fn of<P: Platform>() -> Self {
        Self(P::SMP)
    }

    /// Runs `update` with interrupts masked, unless the machine's own instructions make it atomic.
    #[inline]
    pub(crate) fn atomically<P: Platform, R>(update: impl FnOnce(Self) -> R) -> R {
        if P::SMP { update(Self(true)) } else { P::masked(|| update(Self(false))) }
    }
}

/// An atomic integer.
pub(crate) trait Atomic {
    type Value: Copy;

    /// Replaces `old` by `new`, or returns the value found, which is read with `Acquire`.
    fn swap_if(
        &self,
        old: Self::Value,
        new: Self::Value,
        order: Ordering,
        smp: Smp,
    ) -> Result<(), Self::Value>;

    /// Adds with wrapping, and returns the sum.
    fn add(&self, amount: Self::Value, order: Ordering, smp: Smp) -> Self::Value;
}

macro_rules! atomic {
    ($($cell:ty: $value:ty),*) => {$(
        impl Atomic for $cell {
            type Value = $value;

            #[inline]
            fn swap_if(&self, old: $value, new: $value, order: Ordering, smp: Smp) -> Result<(), $value> {
                #[cfg(target_has_atomic = "8")]
                if smp.0 {
                    return self.compare_exchange(old, new, order, Ordering::Acquire).map(drop);
                }
                let _ = (order, smp.0);
                match self.load(Ordering::Relaxed) {
                    found if found != old => Err(found),
                    _ => {
                        self.store(new, Ordering::Relaxed);
                        Ok(())
                    }
                }
            }

            #[inline]
            fn add(&self, amount: $value, order: Ordering, smp: Smp) -> $value {
                #[cfg(target_has_atomic = "8")]
                if smp.0 {
                    return self.fetch_add(amount, order).wrapping_add(amount);
                }
                let _ = (order, smp.0);
                let sum = self.load(Ordering::Relaxed).wrapping_add(amount);
                self.store(sum, Ordering::Relaxed);
                sum
            }
        }
    )*};
}
atomic!(AtomicU8: u8, AtomicU32: u32, AtomicUsize: usize);

/// Replaces `old` by `new` with the given ordering, or returns the value found, which is read with
/// `Acquire`.
#[inline]
pub(crate) fn compare_and_swap<P: Platform, A: Atomic>(
    cell: &A,
    old: A::Value,
    new: A::Value,
    order: Ordering,
) -> Result<(), A::Value> {
    Smp::atomically::<P, _>(|smp| cell.swap_if(old, new, order, smp))
}
