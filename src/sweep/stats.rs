//! A pool's figures.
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
