//! The machine's own atomics, and `spin`'s lock.

use core::cell::UnsafeCell;
pub(crate) use core::sync::atomic::{AtomicPtr, AtomicU8, AtomicU32, AtomicUsize};

use crate::platform::Platform;

/// A value and the spin lock that guards it.
#[repr(C)]
pub(super) struct Guarded<T> {
    #[cfg(target_has_atomic = "8")]
    flag: spin::mutex::SpinMutex<()>,
    value: UnsafeCell<T>,
}

impl<T> Guarded<T> {
    pub(super) const fn new(value: T) -> Self {
        Self {
            #[cfg(target_has_atomic = "8")]
            flag: spin::mutex::SpinMutex::new(()),
            value: UnsafeCell::new(value),
        }
    }

    /// # Safety
    ///
    /// Unless `P::SMP` is set, nothing else enters until `work` returns.
    #[inline(always)]
    pub(super) unsafe fn enter<P: Platform, R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        #[cfg(target_has_atomic = "8")]
        let _guard = if P::SMP { Some(self.flag.lock()) } else { None };
        #[cfg(not(target_has_atomic = "8"))]
        const {
            assert!(!P::SMP, "this target has no compare-and-swap: set `Platform::SMP` to false");
        }
        // SAFETY: the spin lock, or else the caller, excludes every other reference.
        work(unsafe { &mut *self.value.get() })
    }

    pub(super) fn get_mut(&mut self) -> &mut T {
        self.value.get_mut()
    }
}
