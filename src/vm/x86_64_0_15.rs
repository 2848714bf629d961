//! [`PageMapper`] for the page tables of the `x86_64` crate, version 0.15.

use x86_64::structures::paging::mapper::{MapToError, TranslateResult};
use x86_64::structures::paging::{
    self as x86, FrameAllocator, Mapper, PageSize, PageTableFlags as Flags, PhysFrame, Size1GiB,
    Size2MiB, Size4KiB, Translate,
};

use super::{Access, MapFailure, PageMapper, SpareTables};
use crate::paging::x86_64_0_15::{PageTables, page_sizes, unlink_table};
use crate::paging::{Page, PageSizes, VirtAddr};
use crate::{Bytes, PhysAddr, PhysRange};

struct Spare<'a>(&'a mut SpareTables);

// SAFETY: a spare table is a frame that nothing else uses.
unsafe impl FrameAllocator<Size4KiB> for Spare<'_> {
    fn allocate_frame(&mut self) -> Option<PhysFrame> {
        let table = x86_64::PhysAddr::try_new(self.0.take()?.get()).ok()?;
        Some(PhysFrame::containing_address(table))
    }
}

/// # Safety
///
/// As for [`PageMapper::map`], and the page has the size `S`.
unsafe fn map<S: PageSize>(
    tables: &mut impl Mapper<S>,
    page: Page,
    flags: Flags,
    spare: &mut SpareTables,
) -> Result<(), MapFailure> {
    let virt = x86_64::VirtAddr::try_new(page.virt.get()).ok();
    let virt = virt.filter(|it| it.as_u64() == page.virt.get()).ok_or(MapFailure::BadAddress)?;
    let phys = x86_64::PhysAddr::try_new(page.phys.get()).map_err(|_| MapFailure::BadAddress)?;
    let (page, frame) = (x86::Page::containing_address(virt), PhysFrame::containing_address(phys));
    // Tables are writable from the start, so no live entry gains a right that would need a flush.
    let above = Flags::PRESENT | Flags::WRITABLE;
    // SAFETY: the caller's promise.
    match unsafe { tables.map_to_with_table_flags(page, frame, flags, above, &mut Spare(spare)) } {
        // An entry that was not present is in no TLB.
        Ok(flush) => flush.ignore(),
        Err(MapToError::FrameAllocationFailed) => return Err(MapFailure::NeedsTable),
        Err(_) => return Err(MapFailure::Occupied),
    }
    Ok(())
}

/// # Safety
///
/// As for [`PageMapper::unmap`].
unsafe fn unmap<S: PageSize>(tables: &mut impl Mapper<S>, page: Page) {
    let page = x86::Page::containing_address(x86_64::VirtAddr::new_truncate(page.virt.get()));
    // The space flushes.
    let _ = tables.unmap(page).map(|(_, flush)| flush.ignore());
}

/// Pages are global and not executable, so `EFER.NXE` must be set. Devices use entry 3 of the PAT,
/// which is uncached after a reset.
// SAFETY: each method makes the change that it is named for, through the crate's own mapper.
unsafe impl<T: PageTables + Translate + Send + 'static> PageMapper for T {
    fn levels(&self) -> PageSizes {
        PageSizes::RISCV_SV48
    }

    fn largest_page(&self) -> Bytes {
        page_sizes().iter().next().unwrap_or_default()
    }

    unsafe fn map(
        &mut self,
        page: Page,
        access: Access,
        spare: &mut SpareTables,
    ) -> Result<(), MapFailure> {
        let mut flags = Flags::PRESENT | Flags::GLOBAL | Flags::NO_EXECUTE;
        flags.set(Flags::WRITABLE, access.is_writable());
        flags.set(Flags::NO_CACHE | Flags::WRITE_THROUGH, access.is_device());
        // SAFETY: the caller's promise.
        unsafe {
            match page.size.get() {
                Size1GiB::SIZE => map::<Size1GiB>(self, page, flags, spare),
                Size2MiB::SIZE => map::<Size2MiB>(self, page, flags, spare),
                _ => map::<Size4KiB>(self, page, flags, spare),
            }
        }
    }

    fn translate(&mut self, address: VirtAddr) -> Option<PhysRange> {
        match Translate::translate(self, x86_64::VirtAddr::new_truncate(address.get())) {
            TranslateResult::Mapped { frame, .. } => {
                Some(PhysRange::at(frame.start_address().as_u64(), frame.size()))
            }
            _ => None,
        }
    }

    unsafe fn unmap(&mut self, page: Page) {
        // SAFETY: the caller's promise.
        unsafe {
            match page.size.get() {
                Size1GiB::SIZE => unmap::<Size1GiB>(self, page),
                Size2MiB::SIZE => unmap::<Size2MiB>(self, page),
                _ => unmap::<Size4KiB>(self, page),
            }
        }
    }

    unsafe fn unlink_table(&mut self, start: VirtAddr, size: Bytes) -> Option<PhysAddr> {
        // SAFETY: the caller says that the table is empty.
        unsafe { unlink_table(self, start, size) }
    }
}
