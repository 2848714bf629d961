//! The highest value that a count has had.
#![forbid(unsafe_code)]

use core::sync::atomic::Ordering::Relaxed;

use super::native::AtomicUsize;
use super::update::compare_and_swap;
use crate::platform::Platform;

/// Any CPU may raise it without a lock. It is written only when a new peak is reached.
pub(crate) struct Peak(AtomicUsize);

impl Peak {
    pub(crate) const fn new() -> Self {
        Self(AtomicUsize::new(0))
    }

    pub(crate) fn get(&self) -> usize {
        self.0.load(Relaxed)
    }

    #[inline]
    pub(crate) fn raise<P: Platform>(&self, value: usize) {
        let mut peak = self.get();
        while peak < value
            && let Err(found) = compare_and_swap::<P, _>(&self.0, peak, value, Relaxed)
        {
            peak = found;
        }
    }

    /// Starts again from the count's present value.
    pub(crate) fn reset(&self, value: usize) {
        self.0.store(value, Relaxed);
    }
}
