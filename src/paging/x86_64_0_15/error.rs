//! Why a change to a region was refused.
#![forbid(unsafe_code)]

use core::fmt;

use crate::frames::AllocError;
use crate::paging::VirtAddr;

/// Why a call of [`Regions`](super::Regions) failed. Every address translates as it did before.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt-1", derive(defmt::Format))]
#[non_exhaustive]
pub enum MapError {
    /// There was no memory for a page or a page table.
    Alloc(AllocError),
    /// The range is not whole pages within one canonical half of the address space, or its memory
    /// lies above 2^52.
    BadRange,
    /// The flags include `HUGE_PAGE` or an address bit.
    BadFlags,
    /// The page sizes include one that x86-64 does not have.
    BadPageSize,
    /// A page in the range, at this address, is in use. Or a page table that cannot be freed is
    /// where a huge page must go.
    AlreadyMapped(VirtAddr),
    /// No page is mapped at this address.
    NotMapped(VirtAddr),
    /// The huge page at this address cannot be split, since its run has other holders.
    Shared(VirtAddr),
    /// The huge page at this address was said to be owned, but is not one run of the allocator's.
    NotOwned(VirtAddr),
}

impl From<AllocError> for MapError {
    fn from(error: AllocError) -> Self {
        Self::Alloc(error)
    }
}

impl fmt::Display for MapError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Alloc(error) => error.fmt(f),
            Self::BadRange => f.write_str(
                "the range must be whole pages at canonical addresses, with its memory below 2^52",
            ),
            Self::BadFlags => f.write_str("the flags must not include HUGE_PAGE or an address bit"),
            Self::BadPageSize => f.write_str("x86-64 pages are 4 KiB, 2 MiB or 1 GiB"),
            Self::AlreadyMapped(at) => write!(f, "{at} is already in use"),
            Self::NotMapped(at) => write!(f, "nothing is mapped at {at}"),
            Self::Shared(at) => write!(f, "the huge page at {at} is shared; copy it to split it"),
            Self::NotOwned(at) => write!(f, "the huge page at {at} is not one run of its own"),
        }
    }
}

impl core::error::Error for MapError {}
