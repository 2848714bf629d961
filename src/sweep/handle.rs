//! The name of an object in a pool.
#![forbid(unsafe_code)]

use core::fmt;
use core::hash::{Hash, Hasher};
use core::marker::PhantomData;
use core::num::NonZeroUsize;

/// Names an object in a [`Pool`](super::Pool). It is one word, the object's address, so a
/// conservative scan finds it; `Option<Handle>` is no larger.
///
/// A handle proves nothing and keeps nothing alive: the pool checks it on every use. Once its
/// object is swept it gives `None`, until the slot is reused and it names the new object.
#[repr(transparent)]
pub struct Handle<T>(NonZeroUsize, PhantomData<fn() -> T>);

impl<T> Handle<T> {
    pub(super) const fn new(address: NonZeroUsize) -> Self {
        Self(address, PhantomData)
    }

    /// The object's address, which never changes. [`Pool::find`](super::Pool::find) turns it back
    /// into the handle. Constant time, in any context.
    #[must_use]
    pub const fn addr(self) -> usize {
        self.0.get()
    }
}

// Written out, since deriving would demand the same traits of `T`.
impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Handle<T> {}

impl<T> PartialEq for Handle<T> {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl<T> Eq for Handle<T> {}

impl<T> Hash for Handle<T> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.hash(state);
    }
}

impl<T> fmt::Debug for Handle<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Handle({:#x})", self.0)
    }
}

#[cfg(feature = "defmt-1")]
impl<T> defmt::Format for Handle<T> {
    fn format(&self, f: defmt::Formatter<'_>) {
        defmt::write!(f, "Handle({=usize:#x})", self.addr());
    }
}
