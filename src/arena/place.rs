//! Positions in a range, in a form that fits 32 bits on every target.
#![forbid(unsafe_code)]

use core::ops::{Add, Sub};

/// Every block starts at a multiple of this, and has a multiple of this many bytes.
pub(super) const GRANULE: usize = 8;

/// Whether a [`Place`] is a plain address. The cores without compare-and-swap have no shared pool, so
/// their ranges never move, and a register for the base would cost them dearly.
pub(super) const ABSOLUTE: bool =
    cfg!(all(target_pointer_width = "32", not(target_has_atomic = "32")));

/// Whether to work out both arms of a choice that cannot be predicted. That suits a core with a deep
/// pipeline; a microcontroller is better off with the branch, and with shortcuts that need one.
pub(super) const BRANCHLESS: bool = cfg!(target_pointer_width = "64");

/// A position in a range: bytes from its control block, or an address if [`ABSOLUTE`].
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Place(pub(super) usize);

impl Place {
    /// Ends a list. No chunk lies there.
    pub(super) const NONE: Self = Self(0);
}

// These wrap, since the size in a bad free may be anything.
impl Add<usize> for Place {
    type Output = Self;

    #[inline]
    fn add(self, bytes: usize) -> Self {
        Self(self.0.wrapping_add(bytes))
    }
}

impl Sub<usize> for Place {
    type Output = Self;

    #[inline]
    fn sub(self, bytes: usize) -> Self {
        Self(self.0.wrapping_sub(bytes))
    }
}

impl Sub for Place {
    type Output = usize;

    #[inline]
    fn sub(self, lower: Self) -> usize {
        self.0.wrapping_sub(lower.0)
    }
}

/// The bytes from `start` up to, and not including, `end`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Extent {
    pub(super) start: Place,
    pub(super) end: Place,
}

impl Extent {
    #[inline]
    pub(super) const fn new(start: Place, end: Place) -> Self {
        Self { start, end }
    }

    #[inline]
    pub(super) fn at(start: Place, size: usize) -> Self {
        Self { start, end: start + size }
    }

    #[inline]
    pub(super) fn size(self) -> usize {
        self.end - self.start
    }

    #[inline]
    pub(super) fn contains(self, place: Place) -> bool {
        place - self.start < self.size()
    }
}
