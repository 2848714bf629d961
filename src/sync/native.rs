//! The machine's own atomics, and `spin`'s lock.

use core::cell::{Cell, UnsafeCell};
pub(crate) use core::sync::atomic::{AtomicPtr, AtomicU8, AtomicU32, AtomicUsize};

use crate::platform::Platform;

/// A value and the flags that guard it.
#[repr(C)]
pub(super) struct Guarded<T> {
    #[cfg(target_has_atomic = "8")]
    spin: spin::mutex::SpinMutex<()>,
    /// Takes the spin lock's place on a single core, where only the holder itself could enter again.
    entered: Cell<bool>,
    value: UnsafeCell<T>,
}

/// Clears `entered`, also when the work unwinds.
struct Entered<'a>(&'a Cell<bool>);

impl Drop for Entered<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.set(false);
    }
}

impl<T> Guarded<T> {
    pub(super) const fn new(value: T) -> Self {
        Self {
            #[cfg(target_has_atomic = "8")]
            spin: spin::mutex::SpinMutex::new(()),
            entered: Cell::new(false),
            value: UnsafeCell::new(value),
        }
    }

    /// # Safety
    ///
    /// Unless `P::SMP` is set, no other thread or handler enters until `work` returns.
    #[inline(always)]
    pub(super) unsafe fn enter<P: Platform, R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        #[cfg(target_has_atomic = "8")]
        let _locked = if P::SMP { Some(self.lock()) } else { None };
        #[cfg(not(target_has_atomic = "8"))]
        const {
            assert!(!P::SMP, "this target has no compare-and-swap: set `Platform::SMP` to false");
        }
        let _entered = if P::SMP {
            None
        } else if self.entered.replace(true) {
            entered_twice()
        } else {
            Some(Entered(&self.entered))
        };
        // SAFETY: the spin lock, or else the caller and `entered`, exclude every other reference.
        work(unsafe { &mut *self.value.get() })
    }

    /// The lock is nearly always free. Saying so lets that case run straight through, with no jump.
    #[cfg(target_has_atomic = "8")]
    #[inline(always)]
    fn lock(&self) -> spin::mutex::SpinMutexGuard<'_, ()> {
        self.spin.try_lock_weak().unwrap_or_else(
            #[inline(always)]
            || {
                crate::base::hint::cold_path();
                self.spin.lock()
            },
        )
    }

    pub(super) fn get_mut(&mut self) -> &mut T {
        self.value.get_mut()
    }
}

#[cold]
#[inline(never)]
fn entered_twice() -> ! {
    panic!("the allocator was entered from inside itself")
}
