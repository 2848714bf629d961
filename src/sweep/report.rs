//! What a pool tells its user: its figures, and a refusal.
#![forbid(unsafe_code)]

use core::fmt;

use crate::Bytes;

/// The figures of a [`Pool`](super::Pool).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "defmt-1", derive(defmt::Format))]
#[non_exhaustive]
pub struct PoolStats {
    /// Objects, with those that a lazy sweep has yet to finalize.
    pub objects: usize,
    /// Slots, used or not.
    pub slots: usize,
    /// Slabs.
    pub slabs: usize,
    /// Slabs that a lazy sweep has yet to visit.
    pub unswept: usize,
    /// All that the pool has taken from the frames: its slabs, and the table that finds them.
    pub held: Bytes,
    /// The size of the objects allocated since the last sweep started.
    pub allocated: Bytes,
}

impl fmt::Display for PoolStats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { objects, slots, slabs, unswept, held, allocated } = self;
        write!(f, "{objects} of {slots} slots used in {slabs} slabs ({unswept} unswept), ")?;
        write!(f, "{held} held, {allocated} allocated since the last sweep")
    }
}

/// Every slot is taken and there are no frames for another slab. Collect, and try again.
#[non_exhaustive]
pub struct NoRoom<T> {
    /// The object that was to be stored.
    pub value: T,
    /// The size of a slab, which is also its alignment.
    pub needed: Bytes,
}

impl<T> fmt::Debug for NoRoom<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("NoRoom").field("needed", &self.needed).finish_non_exhaustive()
    }
}

impl<T> fmt::Display for NoRoom<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the pool is full, and there is no memory for another slab of {}", self.needed)
    }
}

impl<T> core::error::Error for NoRoom<T> {}

#[cfg(feature = "defmt-1")]
impl<T> defmt::Format for NoRoom<T> {
    fn format(&self, f: defmt::Formatter<'_>) {
        defmt::write!(f, "the pool is full; no memory for another slab of {}", self.needed);
    }
}
