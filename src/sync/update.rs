//! Compare-and-swap on every platform. A single core masks interrupts around a load and a store instead,
//! so it needs no such instruction, and works with the MMU off.
#![forbid(unsafe_code)]

use super::native::{AtomicU8, AtomicU32, AtomicUsize};
use crate::platform::Platform;
use core::sync::atomic::Ordering;

/// An atomic integer.
pub(crate) trait Atomic {
    type Value: Copy;

    fn compare_and_swap<P: Platform>(
        &self,
        old: Self::Value,
        new: Self::Value,
        order: Ordering,
    ) -> Result<(), Self::Value>;
}

macro_rules! atomic {
    ($($cell:ty: $value:ty),*) => {$(
        impl Atomic for $cell {
            type Value = $value;

            #[inline(always)]
            fn compare_and_swap<P: Platform>(
                &self,
                old: $value,
                new: $value,
                order: Ordering,
            ) -> Result<(), $value> {
                #[cfg(target_has_atomic = "8")]
                if P::SMP {
                    return self.compare_exchange(old, new, order, Ordering::Acquire).map(drop);
                }
                let _ = order;
                P::masked(|| match self.load(Ordering::Relaxed) {
                    found if found != old => Err(found),
                    _ => {
                        self.store(new, Ordering::Relaxed);
                        Ok(())
                    }
                })
            }
        }
    )*};
}
atomic!(AtomicU8: u8, AtomicU32: u32, AtomicUsize: usize);

/// Replaces `old` by `new` with the given ordering, or returns the value found, which is read with
/// `Acquire`.
#[inline(always)]
pub(crate) fn compare_and_swap<P: Platform, A: Atomic>(
    cell: &A,
    old: A::Value,
    new: A::Value,
    order: Ordering,
) -> Result<(), A::Value> {
    cell.compare_and_swap::<P>(old, new, order)
}
