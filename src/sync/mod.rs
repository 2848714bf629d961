//! Locks and atomics. Every layer takes them from here, so that `cfg(loom)` can replace them.
//!
//! A [`Lock`] excludes others only as far as its platform does: on `Local` it is no lock at all. A
//! type that holds one therefore also holds `PhantomData<P>`, which makes it `Sync` only if `P` is,
//! and always locks with that same `P`.

#[cfg(all(test, loom))]
mod modelled;
#[cfg(all(test, loom))]
mod models;
#[cfg(not(all(test, loom)))]
mod native;

pub(crate) use core::sync::atomic::Ordering;

#[cfg(all(test, loom))]
use self::modelled as native;
use self::native::Guarded;
pub(crate) use self::native::{AtomicPtr, AtomicU8, AtomicU32, AtomicUsize};
use crate::platform::Platform;

/// Masks interrupts, then spins if the platform has other CPUs (invariant 7).
///
/// Not re-entrant: the work done under a lock never calls out of the library, and never takes the
/// same lock again.
pub(crate) struct Lock<T>(Guarded<T>);

// SAFETY: the value is reached only through `with` and `with_own`. The holder of the lock is `Sync`
// only if its platform is, and such a platform excludes every other user (see `Platform`).
unsafe impl<T: Send> Sync for Lock<T> {}

impl<T> Lock<T> {
    pub(crate) const fn new(value: T) -> Self {
        Self(Guarded::new(value))
    }

    /// Runs `work` under a lock that all CPUs share.
    #[inline(always)]
    pub(crate) fn with<P: Platform, R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        P::note_shared_lock();
        #[cfg(all(test, loom))]
        modelled::SHARED.set(true);
        self.with_own::<P, R>(work)
    }

    /// Runs `work` under a lock that one CPU has nearly to itself.
    #[inline(always)]
    pub(crate) fn with_own<P: Platform, R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        P::masked(
            #[inline(always)]
            || {
                // SAFETY: without `SMP` the platform vouches that `masked` excludes all others,
                // and no work under a lock takes it again.
                unsafe { self.0.enter::<P, R>(work) }
            },
        )
    }

    pub(crate) fn get_mut(&mut self) -> &mut T {
        self.0.get_mut()
    }
}

/// Replaces `old` by `new`, or returns the value found. The caller holds some lock, so without other
/// CPUs nothing can come between a load and a store.
#[inline(always)]
#[allow(clippy::extra_unused_type_parameters, reason = "unused only without compare-and-swap")]
pub(crate) fn change<P: Platform>(cell: &AtomicU8, old: u8, new: u8) -> Result<(), u8> {
    #[cfg(target_has_atomic = "8")]
    if P::SMP {
        // Pairs with every other `change` of the cell: the winner sees what the last one published.
        return cell.compare_exchange(old, new, Ordering::AcqRel, Ordering::Acquire).map(drop);
    }
    let found = cell.load(Ordering::Relaxed);
    if found != old {
        return Err(found);
    }
    cell.store(new, Ordering::Relaxed);
    Ok(())
}

/// Keeps a value off its neighbours' cache lines. Boards have no caches, and no RAM to spare.
#[cfg_attr(target_pointer_width = "64", repr(align(128)))]
pub(crate) struct Padded<T>(pub(crate) T);

impl<T> core::ops::Deref for Padded<T> {
    type Target = T;
    #[inline(always)]
    fn deref(&self) -> &T {
        &self.0
    }
}
