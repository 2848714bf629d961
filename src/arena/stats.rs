//! The figures that an arena gives about itself.
#![forbid(unsafe_code)]

use core::fmt;

use crate::{Bytes, Capabilities};

/// A heap at one moment. `used + free + overhead` is always the size of its memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "defmt-1", derive(defmt::Format))]
#[non_exhaustive]
pub struct Stats {
    /// The usable sizes of the live blocks.
    pub used: Bytes,
    /// What is neither used nor overhead.
    pub free: Bytes,
    /// The control block, its tables, and odd bytes at the ends of the range.
    pub overhead: Bytes,
    /// The most that `used` has been, since the start or the last `reset_peak`.
    pub peak: Bytes,
    /// A request of this size, aligned to 8 or less, is served. It is the longest free stretch,
    /// or short of that by less than the width of a bin.
    pub largest_free: Bytes,
    /// Requests that were not served. Stops at `u32::MAX`.
    pub failures: u32,
    /// Bad frees and resizes that were refused, and writes to free memory that were found. Stops at
    /// `u32::MAX`.
    pub misuses: u32,
}

impl fmt::Display for Stats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { used, free, overhead, peak, largest_free, failures, misuses } = self;
        write!(f, "{used} used (peak {peak}), {free} free (largest block {largest_free}), ")?;
        write!(f, "{overhead} overhead, {failures} failures, {misuses} misuses")
    }
}

/// What a plain request, such as that of a `Box` or of `malloc`, could draw on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt-1", derive(defmt::Format))]
#[non_exhaustive]
pub struct PlainFree {
    /// The free bytes of the banks that are not [closed](super::Bank::on_demand_only).
    pub now: Bytes,
    /// What those banks had free at their peak.
    pub least: Bytes,
    /// What they have free when they hold no block.
    pub capacity: Bytes,
}

/// The pieces that free memory is in. The sizes are 0 if there is none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "defmt-1", derive(defmt::Format))]
#[non_exhaustive]
pub struct Holes {
    /// How many there are.
    pub count: usize,
    /// The size of the shortest.
    pub smallest: Bytes,
    /// The size of the longest.
    pub largest: Bytes,
}

/// One bank of a [`Heap`](super::Heap).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt-1", derive(defmt::Format))]
#[non_exhaustive]
pub struct BankStats {
    /// The address of the bank's first byte.
    pub start: usize,
    /// What the bank can do.
    pub capabilities: Capabilities,
    /// Its figures. `failures` includes requests that a later bank then served.
    pub stats: Stats,
}

impl fmt::Display for BankStats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "bank at {:#x} [", self.start)?;
        bitflags::parser::to_writer(&self.capabilities, &mut *f)?;
        write!(f, "]: {}", self.stats)
    }
}

/// A live block, or a piece of free memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt-1", derive(defmt::Format))]
#[non_exhaustive]
pub struct Chunk {
    /// How far it is from the start of the range.
    pub offset: Bytes,
    /// Its usable size.
    pub size: Bytes,
    /// Whether it is a live block.
    pub used: bool,
}

impl fmt::Display for Chunk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = if self.used { "used" } else { "free" };
        write!(f, "{} {state} at offset {:#x}", self.size, self.offset.get())
    }
}
