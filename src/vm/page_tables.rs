//! Ready-made page tables, and the [`PageMapper`] of all tables that the walker knows.

use core::ptr;

use super::walker::{Reach, Walker};
use super::{Access, MapFailure, PageMapper, SpareTables, VmError};
use crate::paging::{Format, Mmu, Page, PageSizes, VirtAddr};
use crate::{Bytes, Frames, PhysAddr, PhysRange};

/// Page tables that lie in the direct map, whoever built them. They serve a [`KernelSpace`](super::KernelSpace) and a
/// [`RangeMapper`](super::RangeMapper), on any architecture and with no feature. Its methods take constant time, in any
/// context.
#[derive(Clone, Copy, Debug)]
pub struct PageTables {
    root: PhysAddr,
    pub(super) format: Format,
    direct_map: usize,
}

impl PageTables {
    /// The tables through which this CPU translates `address`. Only AArch64 has different ones for each half.
    ///
    /// # Errors
    ///
    /// [`VmError::NotSupported`] if paging is off, the MMU is set up in a way that has no [`Format`], or the top-level
    /// table is not in the direct map of `frames`.
    ///
    /// # Safety
    ///
    /// As for [`new`](Self::new). So they are the kernel's own, and not a process's.
    pub unsafe fn running<P: Mmu>(
        frames: &Frames<P>,
        address: impl Into<VirtAddr>,
    ) -> Result<Self, VmError> {
        let found = P::tables(address.into()).filter(|(root, _)| frames.to_virt(*root).is_some());
        let (root, format) = found.ok_or(VmError::NotSupported)?;
        Ok(Self { root, format, direct_map: frames.pages().direct_map().expose_provenance() })
    }

    /// The tables under `root`, in RAM that is mapped at `direct_map`.
    ///
    /// # Safety
    ///
    /// They have that format and all lie in that map, for as long as this value or a copy is used. Nothing unlinks a
    /// table while one of those walks it.
    #[must_use]
    pub const unsafe fn new(root: PhysAddr, format: Format, direct_map: usize) -> Self {
        Self { root, format, direct_map }
    }

    /// The top-level table.
    #[must_use]
    pub const fn root(&self) -> PhysAddr {
        self.root
    }

    /// The layout of the entries.
    #[must_use]
    pub const fn format(&self) -> Format {
        self.format
    }

    #[inline]
    pub(super) fn walker(&self) -> Walker<'_> {
        let origin = ptr::with_exposed_provenance_mut::<u8>(self.direct_map);
        let root = origin.wrapping_add(self.root.get() as usize);
        // SAFETY: while this value is in use, its tables have this format and lie in that map, and none is unlinked under a walk.
        unsafe { Walker::new(&self.format, root, Reach::DirectMap(origin)) }
    }
}

/// Page tables of a format that the walker knows.
pub(super) trait Walkable: Send + 'static {
    fn format(&self) -> Format;

    fn walk<R>(&mut self, work: impl FnOnce(Walker<'_>) -> R) -> R;
}

impl Walkable for PageTables {
    fn format(&self) -> Format {
        self.format
    }

    fn walk<R>(&mut self, work: impl FnOnce(Walker<'_>) -> R) -> R {
        work(self.walker())
    }
}

/// For [`PageTables`], and for the tables of other crates that the [module](super) lists. Pages are global.
// SAFETY: each method makes the change that it is named for, and `enter` publishes its entries.
unsafe impl<T: Walkable> PageMapper for T {
    fn levels(&self) -> PageSizes {
        self.format().levels()
    }

    fn largest_page(&self) -> Bytes {
        self.format().page_sizes().iter().next().unwrap_or_default()
    }

    fn physical_end(&self) -> PhysAddr {
        self.format().physical_end()
    }

    unsafe fn map(
        &mut self,
        page: Page,
        access: Access,
        spare: &mut SpareTables,
    ) -> Result<(), MapFailure> {
        self.walk(|walker| {
            let (format, address) = (walker.format(), page.virt.get());
            let fits = format.translates(address, address) && format.reaches(page.phys + page.size);
            let level =
                format.level_of(page.size).filter(|_| fits).ok_or(MapFailure::BadAddress)?;
            let entry = format.page(page.phys, level, access.attributes());
            // SAFETY: the caller has the tables to itself, and vouches for the mapping.
            unsafe { walker.enter(walker.descend(address, level), (address, level), entry, spare) }
        })
    }

    fn translate(&mut self, address: VirtAddr) -> Option<PhysRange> {
        self.walk(|walker| {
            let slot = walker.descend(address.get(), 0);
            let entry = Some(slot.get()).filter(|&it| it != 0)?;
            Some(PhysRange::at(walker.format().memory(entry, slot.level), slot.size()))
        })
    }

    unsafe fn unmap(&mut self, page: Page) {
        // SAFETY: nothing uses the page.
        self.walk(|walker| unsafe { walker.descend(page.virt.get(), 0).set(0) });
    }

    unsafe fn unlink_table(&mut self, start: VirtAddr, size: Bytes) -> Option<PhysAddr> {
        self.walk(|walker| {
            let slot = walker.descend(start.get(), walker.format().level_of(size)?);
            let table = walker.below(slot).map(|_| walker.format().memory(slot.get(), 0))?;
            // SAFETY: the table is empty.
            unsafe { slot.set(0) };
            Some(table)
        })
    }
}
