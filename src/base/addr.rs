//! Physical addresses, ranges and amounts.
//!
//! All are 64 bits wide on every target, since a 32-bit CPU may address more RAM than it can map.
//! Their arithmetic saturates, so that an absurd figure becomes a refused request, not a panic.
//! Everything here takes constant time and may be used in an interrupt handler.
#![forbid(unsafe_code)]

use core::fmt;
use core::ops::{Add, Mul, Sub};

macro_rules! unit {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[repr(transparent)]
        pub struct $name(u64);

        impl $name {
            /// Wraps a plain number.
            #[must_use]
            pub const fn new(value: u64) -> Self {
                Self(value)
            }

            /// The plain number.
            #[must_use]
            pub const fn get(self) -> u64 {
                self.0
            }

            /// Wraps a `usize`, as many kernels keep their addresses and counts.
            #[must_use]
            pub const fn from_usize(value: usize) -> Self {
                Self(value as u64)
            }

            /// The number as a `usize`. On a 32-bit target, one that is too large becomes
            /// `usize::MAX`.
            #[must_use]
            pub const fn to_usize(self) -> usize {
                if self.0 > usize::MAX as u64 { usize::MAX } else { self.0 as usize }
            }
        }

        impl From<u64> for $name {
            #[inline]
            fn from(value: u64) -> Self {
                Self(value)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }
    };
}

macro_rules! amount {
    ($name:ident) => {
        impl Add for $name {
            type Output = Self;
            #[inline]
            fn add(self, other: Self) -> Self {
                Self(self.0.saturating_add(other.0))
            }
        }

        impl Sub for $name {
            type Output = Self;
            #[inline]
            fn sub(self, other: Self) -> Self {
                Self(self.0.saturating_sub(other.0))
            }
        }

        impl Mul<$name> for u64 {
            type Output = $name;
            #[inline]
            fn mul(self, amount: $name) -> $name {
                $name(self.saturating_mul(amount.0))
            }
        }
    };
}

unit! {
    /// A physical address.
    PhysAddr
}
unit! {
    /// A size or an alignment in bytes, usually written like `64 * KIB`. Arithmetic saturates.
    Bytes
}
unit! {
    /// A number of frames. Arithmetic saturates.
    FrameCount
}
amount!(Bytes);
amount!(FrameCount);

/// 1,024 bytes.
pub const KIB: Bytes = Bytes(1 << 10);
/// 1,024 KiB.
pub const MIB: Bytes = Bytes(1 << 20);
/// 1,024 MiB.
pub const GIB: Bytes = Bytes(1 << 30);
/// 1,024 GiB.
pub const TIB: Bytes = Bytes(1 << 40);

impl Bytes {
    #[inline]
    pub(crate) const fn of(size: usize) -> Self {
        Self(size as u64)
    }
}

/// The address that many bytes from zero, as in `below(4 * GIB)`.
impl From<Bytes> for PhysAddr {
    #[inline]
    fn from(offset: Bytes) -> Self {
        Self(offset.0)
    }
}

impl Add<Bytes> for PhysAddr {
    type Output = Self;
    #[inline]
    fn add(self, offset: Bytes) -> Self {
        Self(self.0.saturating_add(offset.0))
    }
}

impl fmt::Display for PhysAddr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

/// Uses the largest unit that is exact: `2 MiB`, `2052 KiB`, `100 B`.
impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let step = if self.0 == 0 { 0 } else { (self.0.trailing_zeros() / 10).min(4) };
        let unit = ["B", "KiB", "MiB", "GiB", "TiB"][step as usize];
        write!(f, "{} {unit}", self.0 >> (step * 10))
    }
}

impl fmt::Display for FrameCount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Physical addresses from a start up to, and not including, an end.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct PhysRange {
    start: PhysAddr,
    end: PhysAddr,
}

impl PhysRange {
    /// The range `start..end`; empty if `end` is not above `start`.
    #[must_use]
    pub fn new(start: impl Into<PhysAddr>, end: impl Into<PhysAddr>) -> Self {
        let start = start.into();
        Self { start, end: end.into().max(start) }
    }

    /// `size` bytes from `start`, cut off at the top of the address space.
    #[must_use]
    pub fn at(start: impl Into<PhysAddr>, size: impl Into<Bytes>) -> Self {
        let start = start.into();
        Self { start, end: start + size.into() }
    }

    /// The first address.
    #[must_use]
    pub const fn start(self) -> PhysAddr {
        self.start
    }

    /// The address after the last.
    #[must_use]
    pub const fn end(self) -> PhysAddr {
        self.end
    }

    /// The length in bytes.
    #[must_use]
    pub const fn size(self) -> Bytes {
        Bytes(self.end.0 - self.start.0)
    }
}

impl fmt::Display for PhysRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}..{}", self.start, self.end)
    }
}

impl fmt::Debug for PhysRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(feature = "defmt-1")]
mod logged {
    use defmt::{Format, Formatter, write};

    impl Format for super::PhysAddr {
        fn format(&self, f: Formatter<'_>) {
            write!(f, "{=u64:#x}", self.0);
        }
    }

    impl Format for super::Bytes {
        fn format(&self, f: Formatter<'_>) {
            write!(f, "{=u64} B", self.0);
        }
    }

    impl Format for super::FrameCount {
        fn format(&self, f: Formatter<'_>) {
            write!(f, "{=u64}", self.0);
        }
    }

    impl Format for super::PhysRange {
        fn format(&self, f: Formatter<'_>) {
            write!(f, "{}..{}", self.start, self.end);
        }
    }
}
