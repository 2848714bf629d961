//! The report of a bad free, which every layer gives in the same form (invariant 5).
#![forbid(unsafe_code)]

use core::fmt;

/// A bad free or resize that was refused, or a write to freed memory that was found.
///
/// Two faults cannot be seen: a stale free of a block that has since been handed out again, and
/// two frees of one block that race on different CPUs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt-1", derive(defmt::Format))]
#[non_exhaustive]
pub struct Misuse {
    /// What was wrong.
    pub kind: MisuseKind,
    /// The address concerned: physical for frames, the pointer's for heaps and caches.
    pub address: u64,
}

/// The ways to misuse an allocator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt-1", derive(defmt::Format))]
#[non_exhaustive]
pub enum MisuseKind {
    /// The memory is already free.
    Double,
    /// The memory did not come from this allocator.
    Foreign,
    /// The address is inside an allocation, not at its start.
    Interior,
    /// The allocation has another size.
    WrongSize,
    /// Freed memory was written to. Found only with the `poison` feature.
    WriteAfterFree,
}

impl MisuseKind {
    #[inline]
    pub(crate) const fn at(self, address: u64) -> Misuse {
        Misuse { kind: self, address }
    }
}

impl fmt::Display for Misuse {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = match self.kind {
            MisuseKind::Double => "double free: the memory is already free",
            MisuseKind::Foreign => "foreign free: the memory is not from this allocator",
            MisuseKind::Interior => "interior free: the address is not the start of its allocation",
            MisuseKind::WrongSize => "wrong-size free: the allocation has another size",
            MisuseKind::WriteAfterFree => "write after free",
        };
        write!(f, "{what} (at {:#x})", self.address)
    }
}

impl core::error::Error for Misuse {}
