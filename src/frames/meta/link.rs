//! A pointer from one piece of metadata to another.

use core::iter;
use core::ptr::{self, NonNull};

use crate::base::hint::step;
use crate::sync::{AtomicPtr, Ordering};

/// Gives the new address of any piece of metadata, after the direct map has moved.
pub(super) type Moved<'a> = &'a dyn Fn(*mut u8) -> *mut u8;

/// Null or a pointer to metadata, which one CPU may set while others follow it.
pub(super) struct Link<T>(AtomicPtr<T>);

impl<T> Link<T> {
    pub(super) const fn none() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    /// Unlike a reference, the result may be written through, once the caller has the metadata to itself.
    #[inline(always)]
    pub(super) fn raw(&self) -> Option<NonNull<T>> {
        step();
        // Pairs with the release in `set`, before which the target was written.
        NonNull::new(self.0.load(Ordering::Acquire))
    }

    #[inline(always)]
    pub(super) fn get(&self) -> Option<&T> {
        // SAFETY: promised to `set`.
        self.raw().map(|target| unsafe { target.as_ref() })
    }

    /// The target, and all that follow it by their `next` links.
    #[inline(always)]
    pub(super) fn chain(&self, next: fn(&T) -> &Self) -> impl Iterator<Item = &T> + Clone {
        iter::successors(self.get(), move |item| next(item).get())
    }

    /// # Safety
    ///
    /// The target is fully written, and lives for as long as the link can be read.
    #[inline]
    pub(super) unsafe fn set(&self, target: Option<NonNull<T>>) {
        self.0.store(target.map_or(ptr::null_mut(), NonNull::as_ptr), Ordering::Release);
    }

    /// Points the link to its target's new address, and returns that.
    ///
    /// # Safety
    ///
    /// `moved` is right, and the link has not been relocated yet.
    pub(super) unsafe fn relocate(&self, moved: Moved<'_>) -> Option<NonNull<T>> {
        let target = self.raw().and_then(|it| NonNull::new(moved(it.as_ptr().cast()).cast()));
        // SAFETY: the caller's promise.
        unsafe { self.set(target) };
        target
    }
}
