//! The fewest pages that map a physical range at a virtual address.
//!
//! ```text
//! | 4K | 4K |  2M  |  2M  |        1G        |  2M  | 4K |
//! ```
//!
//! Aligned pages either nest or are disjoint, so the ones that fit the range and lie in no larger
//! one that fits are the only smallest cover. Taking the largest page at each step finds them.
#![forbid(unsafe_code)]

use core::fmt;

use super::{PageSizes, VirtAddr};
use crate::{Bytes, PhysAddr, PhysRange};

/// The fewest pages that cover a range exactly, each aligned both virtually and physically.
///
/// A plan is arithmetic only: it touches no page table. Its methods may be used in an interrupt
/// handler, and take time linear in the number of page sizes unless they say otherwise.
///
/// ```
/// use framewright::paging::{PageSizes, Plan};
/// use framewright::{GIB, KIB, MIB, PhysRange};
///
/// let ram = PhysRange::at(4 * GIB, GIB + 6 * MIB + 12 * KIB);
/// let plan = Plan::new(0x4000_0000, ram, PageSizes::X86_64)?;
/// assert_eq!((plan.entries(), plan.base_entries()), (7, 263_683));
/// assert_eq!(plan.count(2 * MIB), 3);
/// # Ok::<(), framewright::paging::PlanError>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt-1", derive(defmt::Format))]
#[must_use]
pub struct Plan {
    virt: VirtAddr,
    phys: PhysRange,
    /// Only the sizes at which the two addresses can be aligned together.
    sizes: PageSizes,
}

/// One page of a [`Plan`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt-1", derive(defmt::Format))]
#[non_exhaustive]
pub struct Page {
    /// Where the page appears.
    pub virt: VirtAddr,
    /// The memory behind it.
    pub phys: PhysAddr,
    /// Its size, which divides both addresses.
    pub size: Bytes,
}

/// Why no pages cover a range exactly.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt-1", derive(defmt::Format))]
#[non_exhaustive]
pub enum PlanError {
    /// An address or the length is not a multiple of the smallest page.
    #[non_exhaustive]
    Unaligned {
        /// The smallest page.
        base: Bytes,
    },
    /// The virtual range runs past the top of the address space.
    Wraps,
}

impl Plan {
    /// Plans to map `phys` at `virt`. An empty range gives an empty plan.
    ///
    /// # Errors
    ///
    /// [`PlanError`], if the range is unaligned or wraps around.
    pub fn new(
        virt: impl Into<VirtAddr>,
        phys: PhysRange,
        sizes: PageSizes,
    ) -> Result<Self, PlanError> {
        let virt = virt.into();
        let (base, length) = (sizes.base(), phys.size().get());
        if (virt.get() | phys.start().get() | length) & (base.get() - 1) != 0 {
            return Err(PlanError::Unaligned { base });
        }
        if virt.get().checked_add(length.saturating_sub(1)).is_none() {
            return Err(PlanError::Wraps);
        }
        let largest = sizes.largest_at(virt.get() ^ phys.start().get(), length);
        Ok(Self { virt, phys, sizes: sizes.up_to(Bytes::new(largest)) })
    }

    /// Where the range appears.
    #[must_use]
    pub const fn virt(&self) -> VirtAddr {
        self.virt
    }

    /// The memory that it maps.
    #[must_use]
    pub const fn phys(&self) -> PhysRange {
        self.phys
    }

    /// The pages in address order, each in constant time.
    pub fn pages(&self) -> impl Iterator<Item = Page> + Clone + use<> {
        let Self { virt, phys, sizes } = *self;
        let mut done = 0;
        core::iter::from_fn(move || {
            let left = phys.size().get() - done;
            (left > 0).then(|| {
                let virt = VirtAddr::new(virt.get() + done);
                let size = Bytes::new(sizes.largest_at(virt.get(), left));
                let page = Page { virt, phys: phys.start() + Bytes::new(done), size };
                done += size.get();
                page
            })
        })
    }

    /// The TLB entries that the range needs: one for each page.
    #[must_use]
    pub fn entries(&self) -> u64 {
        self.counts().map(|(_, count)| count).sum()
    }

    /// The TLB entries that it would need with base pages only.
    #[must_use]
    pub fn base_entries(&self) -> u64 {
        self.phys.size().get() / self.sizes.base().get()
    }

    /// How many of the pages have this size.
    #[must_use]
    pub fn count(&self, size: impl Into<Bytes>) -> u64 {
        let size = size.into();
        self.counts().find(|&(page, _)| page == size).map_or(0, |(_, count)| count)
    }

    /// Each size, largest first, takes the aligned part of the range that larger ones left.
    fn counts(&self) -> impl Iterator<Item = (Bytes, u64)> {
        let (start, end) = (self.phys.start().get(), self.phys.end().get());
        let mut covered = 0;
        self.sizes.iter().map(move |size| {
            let fitting = (end / size.get()).saturating_sub(start.div_ceil(size.get()));
            let count = fitting - covered / size.get();
            covered = fitting * size.get();
            (size, count)
        })
    }
}

/// `7 TLB entries (1 x 1 GiB, 3 x 2 MiB, 3 x 4 KiB); 263683 with 4 KiB pages only`
impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let entries = self.entries();
        write!(f, "{entries} TLB {}", if entries == 1 { "entry" } else { "entries" })?;
        if entries == 0 {
            return Ok(());
        }
        let mut separator = " (";
        for (size, count) in self.counts().filter(|&(_, count)| count > 0) {
            write!(f, "{separator}{count} x {size}")?;
            separator = ", ";
        }
        write!(f, "); {} with {} pages only", self.base_entries(), self.sizes.base())
    }
}

impl fmt::Display for PlanError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unaligned { base } => {
                write!(f, "both addresses and the length must be multiples of {base}")
            }
            Self::Wraps => f.write_str("the virtual range runs past the top of the address space"),
        }
    }
}

impl core::error::Error for PlanError {}
