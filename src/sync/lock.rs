//! The one lock. How much it excludes depends on its platform: on `Local` it only catches re-entry.

use core::marker::PhantomData;

use super::native::Guarded;
use crate::platform::Platform;

/// Masks interrupts, then spins if the platform has other CPUs (invariant 7).
///
/// The work done under a lock never calls out of the library, and never takes the same lock again.
/// If it did, it would deadlock, or panic on a single core.
///
/// Its layout is the same for every `P`, so metadata can pass from a single owner to a shared form.
#[repr(transparent)]
pub(crate) struct Lock<T, P>(Guarded<T>, PhantomData<P>);

// SAFETY: the value is reached only through `with` and `with_own`, and a platform that is `Sync` excludes
// every other user there (see `Platform`).
unsafe impl<T: Send, P: Sync> Sync for Lock<T, P> {}

impl<T, P> Lock<T, P> {
    pub(crate) const fn new(value: T) -> Self {
        Self(Guarded::new(value), PhantomData)
    }

    pub(crate) fn get_mut(&mut self) -> &mut T {
        self.0.get_mut()
    }
}

impl<T, P: Platform> Lock<T, P> {
    /// Runs `work` under a lock that CPUs share.
    #[inline(always)]
    pub(crate) fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        P::note_shared_lock();
        #[cfg(all(test, loom))]
        super::modelled::SHARED.set(true);
        self.with_own(work)
    }

    /// Runs `work` under a lock that is meant for one CPU, and that others take only to drain or count.
    #[inline(always)]
    pub(crate) fn with_own<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        P::masked(
            #[inline(always)]
            || {
                // SAFETY: without `SMP` the platform vouches that `masked` excludes all others.
                unsafe { self.0.enter::<P, R>(work) }
            },
        )
    }
}

/// Keeps a value off its neighbours' cache lines. Boards have no caches, and no RAM to spare.
#[repr(C)]
#[cfg_attr(target_pointer_width = "64", repr(align(128)))]
pub(crate) struct Padded<T>(pub(crate) T);

impl<T> core::ops::Deref for Padded<T> {
    type Target = T;
    #[inline]
    fn deref(&self) -> &T {
        &self.0
    }
}
