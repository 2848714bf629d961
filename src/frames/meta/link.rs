//! A pointer from one piece of metadata to another.

use core::iter;
use core::ptr::{self, NonNull};

use crate::base::hint::step;
use crate::sync::{AtomicPtr, Ordering};

/// Gives the new address of any piece of metadata, after the direct map has moved.
pub(crate) type Moved<'a> = &'a dyn Fn(*mut u8) -> *mut u8;

/// Null or a pointer to metadata, which one CPU may set while others follow it.
pub(crate) struct Link<T>(AtomicPtr<T>);

impl<T: 'static> Link<T> {
    pub(crate) const fn none() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    #[inline]
    pub(crate) fn get(&self) -> Option<&'static T> {
        step();
        // SAFETY: it was a reference in `set`. The acquire pairs with the release there.
        unsafe { self.0.load(Ordering::Acquire).as_ref() }
    }

    #[inline]
    pub(crate) fn set(&self, target: Option<&'static T>) {
        self.0.store(target.map_or(ptr::null(), ptr::from_ref).cast_mut(), Ordering::Release);
    }

    /// Unlike a reference, the result may reach the rest of an array.
    #[inline]
    pub(crate) fn raw(&self) -> Option<NonNull<T>> {
        NonNull::new(self.0.load(Ordering::Acquire))
    }

    /// # Safety
    ///
    /// The target is written, and is metadata.
    pub(crate) unsafe fn set_raw(&self, target: NonNull<T>) {
        self.0.store(target.as_ptr(), Ordering::Release);
    }

    /// Where it leads, for a check that must not follow it.
    pub(crate) fn address(&self) -> usize {
        self.0.load(Ordering::Relaxed).addr()
    }

    /// The target, and all that follow it by their `next` links.
    #[inline]
    pub(crate) fn chain(
        &self,
        next: fn(&T) -> &Self,
    ) -> impl Iterator<Item = &'static T> + Clone + use<T> {
        iter::successors(self.get(), move |item| next(item).get())
    }

    /// Points the link to its target's new address, and follows it.
    ///
    /// # Safety
    ///
    /// `moved` is right, and the link has not been relocated yet.
    pub(crate) unsafe fn relocate(&self, moved: Moved<'_>) -> Option<&'static T> {
        relocate(&self.0, moved);
        self.get()
    }
}

/// Gives a pointer that is not null its new address.
pub(super) fn relocate<T>(pointer: &AtomicPtr<T>, moved: Moved<'_>) {
    let old = pointer.load(Ordering::Relaxed);
    if !old.is_null() {
        pointer.store(moved(old.cast()).cast(), Ordering::Relaxed);
    }
}
