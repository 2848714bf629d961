//! Whole ranges of an address space: backed, mapped from a plan, protected and unmapped.

use core::fmt;

use x86_64::structures::paging::mapper::MapToError;
use x86_64::structures::paging::{
    FrameAllocator, Mapper, Page, PageSize, PageTableFlags, PhysFrame, Size1GiB, Size2MiB, Size4KiB,
};

use super::frame_traits::{frames_in, into_frame};
use super::split::cut_at;
use super::tables::{ADDRESS, Content, HUGE, PageTables, Span, Table, canonical, span};
use super::walk::{Kept, Walk, first_used, lacks_rights};
use super::{Backing, MapError, Ownership, PageCounts};
use crate::frames::{AllocError, Frames};
use crate::paging::{Batch, Flush, PageSizes, Plan, Scope, VirtAddr};
use crate::platform::Platform;
use crate::{Bytes, PhysAddr, Purpose};

/// Changes ranges of one address space, with frames from a batch's allocator.
///
/// Make one while holding the page-table lock, and flush or drop the batch before releasing that:
/// what [`unmap`](Self::unmap) and [`protect`](Self::protect) do is complete only then. Every call
/// takes time linear in the pages and tables that it touches, beside its requests and flushes, and
/// an interrupt handler may make it if it may use the batch.
///
/// An empty page table is freed unless it is not the allocator's, has several holders, or hangs
/// from the upper half of the top-level table, which kernels copy into every address space. Pin any
/// other table that two address spaces use with [`Frames::share`].
pub struct Regions<'r, 'a, T: PageTables, P: Platform, F: Flush> {
    tables: &'r mut T,
    batch: &'r mut Batch<'a, P, F>,
}

impl<'r, 'a, T: PageTables, P: Platform, F: Flush> Regions<'r, 'a, T, P, F> {
    /// Works on `tables`. The batch's flush must reach every CPU that uses them. Constant time.
    pub const fn new(tables: &'r mut T, batch: &'r mut Batch<'a, P, F>) -> Self {
        Self { tables, batch }
    }

    /// Backs `size` bytes at `start` with new memory, in the largest pages that are available. The
    /// pages are [`Ownership::Owned`]. Flushes what the batch holds first, and again at the end if a
    /// page table that was there had to be given more rights.
    ///
    /// # Errors
    ///
    /// [`MapError::Alloc`], [`MapError::AlreadyMapped`], or a bad range, flag or page size. The
    /// frames and page tables that the call took are back in the allocator when it returns.
    ///
    /// # Safety
    ///
    /// As for `Mapper::map_to`: the new mapping and its flags break no assumption of other code.
    /// The CPU has the page sizes, and the page tables are as [`unmap`](Self::unmap) needs them.
    pub unsafe fn map(
        &mut self,
        start: impl Into<VirtAddr>,
        size: impl Into<Bytes>,
        backing: Backing,
    ) -> Result<PageCounts, MapError> {
        let span = span(start.into(), size.into())?;
        if !backing.sizes.iter().all(|size| PageSizes::X86_64.contains(size)) {
            return Err(MapError::BadPageSize);
        }
        if !(span.start | span.end).is_multiple_of(backing.sizes.base().get()) {
            return Err(MapError::BadRange);
        }
        let kept = self.prepare(&span, backing.flags)?;
        // SAFETY: the span is vacant, and the caller vouches for the mapping.
        let result = unsafe { self.back(span.clone(), backing) };
        if result.is_err() {
            // SAFETY: all that the span holds is what `back` put there, and nobody knows of it.
            unsafe { self.undo(span, Ownership::Owned, &kept) };
        }
        self.batch.flush();
        result
    }

    /// Maps the pages of `plan` with `flags`, in which `PRESENT` is implied. The pages are
    /// [`Ownership::Borrowed`]. Flushes what the batch holds first, and again at the end if a
    /// page table that was there had to be given more rights.
    ///
    /// # Errors
    ///
    /// As for [`map`](Self::map), where only page tables need memory.
    ///
    /// # Safety
    ///
    /// As for `Mapper::map_to`: the new mapping and its flags break no assumption of other code,
    /// such as by aliasing memory that is in use. The CPU has the plan's page sizes, and the page
    /// tables are as [`unmap`](Self::unmap) needs them.
    pub unsafe fn map_plan(
        &mut self,
        plan: &Plan,
        flags: PageTableFlags,
    ) -> Result<PageCounts, MapError> {
        let span = span(plan.virt(), plan.phys().size())?;
        let kept = self.prepare(&span, flags)?;
        let mut counts = PageCounts::default();
        let result = plan.pages().try_for_each(|page| {
            let address = span.start + (page.virt.get() - plan.virt().get());
            counts.add(page.size);
            self.make_way(address, page.size)?;
            // SAFETY: the span is vacant, and the caller vouches for the mapping.
            unsafe { self.link(address, page.phys, page.size, flags) }
        });
        if result.is_err() {
            // SAFETY: all that the span holds is what this call put there, and nobody knows of it.
            unsafe { self.undo(span, Ownership::Borrowed, &kept) };
        }
        self.batch.flush();
        result.map(|()| counts)
    }

    /// Unmaps `size` bytes at `start`, passing over holes. Owned memory and emptied page tables go
    /// to the batch. A huge page that reaches outside the range is [split](Self::split) first.
    ///
    /// # Errors
    ///
    /// A bad range, or the failure of such a split. Nothing has then been unmapped.
    ///
    /// # Safety
    ///
    /// Nothing uses the range any more, and `ownership` is true of every page in it, present or
    /// not. Each page table on the way that the allocator knows is a frame taken for that purpose,
    /// with a holder for each entry that leads to it.
    pub unsafe fn unmap(
        &mut self,
        start: impl Into<VirtAddr>,
        size: impl Into<Bytes>,
        ownership: Ownership,
    ) -> Result<PageCounts, MapError> {
        let span = span(start.into(), size.into())?;
        // SAFETY: the caller knows the owner of each page.
        unsafe { self.cut_out(&span, ownership) }?;
        let mut walk = Walk::new(self.batch);
        // SAFETY: the caller's promise.
        unsafe { walk.unmap(Table::root(self.tables), span, ownership, Some(&Kept::UPPER_HALF)) };
        Ok(walk.counts)
    }

    /// Gives the pages in `size` bytes at `start` new flags, passing over holes. They keep their
    /// accessed, dirty and PAT bits, but `flags` must repeat `NO_CACHE` and `WRITE_THROUGH`. A huge
    /// page that reaches outside the range is [split](Self::split) first.
    ///
    /// Without `PRESENT` they keep their memory, and any access faults. The entry still holds its
    /// address, so that is no defence against speculative reads (L1TF).
    ///
    /// # Errors
    ///
    /// A bad range or flag, or the failure of such a split. No flag has then changed.
    ///
    /// # Safety
    ///
    /// As for `Mapper::update_flags`: the flags break no assumption of other code. `ownership` is
    /// true of the pages at both ends of the range.
    pub unsafe fn protect(
        &mut self,
        start: impl Into<VirtAddr>,
        size: impl Into<Bytes>,
        flags: PageTableFlags,
        ownership: Ownership,
    ) -> Result<PageCounts, MapError> {
        let span = span(start.into(), size.into())?;
        check(flags)?;
        // SAFETY: the caller knows the owner of the pages at the ends.
        unsafe { self.cut_out(&span, ownership) }?;
        let mut walk = Walk::new(self.batch);
        walk.protect(Table::root(self.tables), span, flags.bits());
        Ok(walk.counts)
    }

    /// Makes the 4 KiB at `page` a page of its own, and leaves the rest of the huge page around it
    /// in the largest pages possible. The range stays mapped throughout, with the same memory and
    /// flags. Flushes the batch after each level that it splits.
    ///
    /// # Errors
    ///
    /// [`MapError::Alloc`] for a new table, [`MapError::NotMapped`], [`MapError::Shared`],
    /// [`MapError::NotOwned`] or a bad range. A 1 GiB page may by then have become 2 MiB pages.
    ///
    /// # Safety
    ///
    /// `ownership` is true of the page.
    pub unsafe fn split(
        &mut self,
        page: impl Into<VirtAddr>,
        ownership: Ownership,
    ) -> Result<(), MapError> {
        let page = page.into();
        let span = span(page, Bytes::new(Size4KiB::SIZE))?;
        let slot = Table::root(self.tables).descend(span.start, Size4KiB::SIZE);
        if !matches!(slot.content(), Content::Page) {
            return Err(MapError::NotMapped(page));
        }
        // SAFETY: the caller knows the owner of the page.
        unsafe { self.cut_out(&span, ownership) }
    }

    /// # Safety
    ///
    /// `ownership` is true of the pages at both ends of `span`.
    unsafe fn cut_out(&mut self, span: &Span, ownership: Ownership) -> Result<(), MapError> {
        if span.is_empty() {
            return Ok(());
        }
        let root = Table::root(self.tables);
        // SAFETY: a page is split only if the span covers part of it.
        unsafe {
            cut_at(root, self.batch, span.start, ownership)?;
            // The top of the address space is as much a boundary as 0 is.
            cut_at(root, self.batch, span.end % (1 << 48), ownership)
        }
    }

    /// Checks that `span` is vacant, so that undoing is just unmapping it.
    fn prepare(&mut self, span: &Span, flags: PageTableFlags) -> Result<Kept, MapError> {
        check(flags)?;
        let root = Table::root(self.tables);
        if let Some(used) = first_used(root, span.clone()) {
            return Err(MapError::AlreadyMapped(canonical(used)));
        }
        // The batch may name these very addresses, whose old pages would show through the new.
        self.batch.flush();
        Ok(Kept::existing(root, span.clone()))
    }

    /// # Safety
    ///
    /// As for [`unmap`](Self::unmap).
    unsafe fn undo(&mut self, span: Span, ownership: Ownership, kept: &Kept) {
        let root = Table::root(self.tables);
        // SAFETY: the caller's promise.
        unsafe { Walk::new(self.batch).unmap(root, span, ownership, Some(kept)) };
    }

    /// # Safety
    ///
    /// As for [`map`](Self::map), and `span` is vacant.
    unsafe fn back(&mut self, mut span: Span, backing: Backing) -> Result<PageCounts, MapError> {
        let frames = self.batch.frames();
        let (mut counts, mut sizes) = (PageCounts::default(), backing.sizes);
        while !span.is_empty() {
            let size = Bytes::new(sizes.largest_at(span.start, span.end - span.start));
            let found =
                self.make_way(span.start, size).and_then(|()| Ok(backing.take(frames, size)?));
            let memory = match found {
                Ok(memory) => memory,
                // A size that failed is not asked for again.
                Err(_) if backing.or_smaller && size > sizes.base() => {
                    sizes = sizes.up_to(Bytes::new(size.get() - 1));
                    continue;
                }
                Err(error) => return Err(error),
            };
            // SAFETY: the caller vouches for the mapping, and the memory is new.
            if let Err(error) = unsafe { self.link(span.start, memory, size, backing.flags) } {
                // SAFETY: the run was never mapped.
                let _ = unsafe { frames.free(memory, frames_in::<P>(size.get())) };
                return Err(error);
            }
            counts.add(size);
            span.start += size.get();
        }
        Ok(counts)
    }

    /// Frees the empty tables that `Mapper::unmap` may have left where a huge page is to go.
    fn make_way(&mut self, address: u64, size: Bytes) -> Result<(), MapError> {
        if !PageSizes::X86_64.contains(size) {
            return Err(MapError::BadPageSize);
        }
        let root = Table::root(self.tables);
        if size.get() == Size4KiB::SIZE || root.descend(address, size.get()).get() == 0 {
            return Ok(());
        }
        let (span, mut walk) = (address..address + size.get(), Walk::new(self.batch));
        // SAFETY: the range is vacant, so only tables are freed, on the terms of `Regions`.
        unsafe { walk.unmap(root, span, Ownership::Borrowed, Some(&Kept::ALL)) };
        self.batch.flush();
        match root.descend(address, size.get()).get() {
            0 => Ok(()),
            _ => Err(MapError::AlreadyMapped(canonical(address))),
        }
    }

    /// Maps one page, of a size that x86-64 has.
    ///
    /// # Safety
    ///
    /// As for `Mapper::map_to`.
    unsafe fn link(
        &mut self,
        address: u64,
        memory: PhysAddr,
        size: Bytes,
        flags: PageTableFlags,
    ) -> Result<(), MapError> {
        // `Mapper` widens the rights of the entries above, and a CPU may have cached the old ones.
        if lacks_rights(Table::root(self.tables), address, size, flags.bits()) {
            self.batch.invalidate_all(Scope::Global);
        }
        let (tables, frames) = (&mut *self.tables, self.batch.frames());
        // SAFETY: the caller's promise.
        unsafe {
            match size.get() {
                Size1GiB::SIZE => link::<Size1GiB, P>(tables, frames, address, memory, flags),
                Size2MiB::SIZE => link::<Size2MiB, P>(tables, frames, address, memory, flags),
                _ => link::<Size4KiB, P>(tables, frames, address, memory, flags),
            }
        }
    }
}

fn check(flags: PageTableFlags) -> Result<(), MapError> {
    if flags.bits() & (HUGE | ADDRESS) == 0 { Ok(()) } else { Err(MapError::BadFlags) }
}

/// # Safety
///
/// As for `Mapper::map_to`.
unsafe fn link<S: PageSize, P: Platform>(
    tables: &mut impl Mapper<S>,
    frames: &Frames<P>,
    address: u64,
    memory: PhysAddr,
    flags: PageTableFlags,
) -> Result<(), MapError> {
    let page = Page::containing_address(x86_64::VirtAddr::new_truncate(address));
    let memory = x86_64::PhysAddr::try_new(memory.get()).map_err(|_| MapError::BadRange)?;
    let (frame, flags) = (PhysFrame::containing_address(memory), flags | PageTableFlags::PRESENT);
    let mut source = TableSource { frames, error: None };
    // SAFETY: the caller's promise.
    match unsafe { tables.map_to(page, frame, flags, &mut source) } {
        // An entry that was not present is in no TLB.
        Ok(flush) => flush.ignore(),
        Err(MapToError::FrameAllocationFailed) => {
            return Err(source.error.map_or(MapError::BadRange, MapError::Alloc));
        }
        Err(_) => return Err(MapError::AlreadyMapped(canonical(address))),
    }
    Ok(())
}

/// Frames for page tables, and the reason if there was none.
struct TableSource<'a, P: Platform> {
    frames: &'a Frames<P>,
    error: Option<AllocError>,
}

// SAFETY: each frame is one that the allocator has just handed out.
unsafe impl<P: Platform> FrameAllocator<Size4KiB> for TableSource<'_, P> {
    fn allocate_frame(&mut self) -> Option<PhysFrame> {
        // `Mapper` links a table before it clears it, and in between another CPU could walk it.
        let taken = self.frames.request(1).zeroed().purpose(Purpose::PAGE_TABLES).alloc_raw();
        self.error = taken.err();
        // SAFETY: the frame is new.
        unsafe { into_frame(self.frames, taken.ok()?) }
    }
}

impl<T: PageTables, P: Platform, F: Flush> fmt::Debug for Regions<'_, '_, T, P, F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Regions").field("batch", &self.batch).finish_non_exhaustive()
    }
}
