//! Virtual addresses, as page tables and TLBs see them.
#![forbid(unsafe_code)]

use core::fmt;

/// A virtual address in any address space: a number, not a pointer that can be followed.
///
/// Its methods take constant time and may be used in an interrupt handler.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(transparent)]
pub struct VirtAddr(u64);

impl VirtAddr {
    /// Wraps a plain number.
    #[must_use]
    pub const fn new(address: u64) -> Self {
        Self(address)
    }

    /// The plain number.
    #[must_use]
    pub const fn get(self) -> u64 {
        self.0
    }
}

impl From<u64> for VirtAddr {
    #[inline]
    fn from(address: u64) -> Self {
        Self(address)
    }
}

impl fmt::Display for VirtAddr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

impl fmt::Debug for VirtAddr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(feature = "defmt-1")]
impl defmt::Format for VirtAddr {
    fn format(&self, f: defmt::Formatter<'_>) {
        defmt::write!(f, "{=u64:#x}", self.0);
    }
}
