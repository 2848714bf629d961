//! Page tables under their lock: mapping a page, unmapping a range, and unlinking emptied tables.
//!
//! Nothing here flushes. Each change adds to a [`StaleSet`] of the caller's.

use core::ops::Range;

use super::lock::TrackedLock;
use super::{Access, MapFailure, PageMapper, SpareTables, VmError};
use crate::paging::{Page, Scope, StaleSet, VirtAddr};
use crate::platform::Platform;
use crate::{AllocError, Bytes, FrameCount, Frames, PhysAddr, PhysRange, Purpose, Request};

/// The most pages that are unmapped in one hold of the lock.
const PAGES_A_TURN: usize = 64;

pub(super) fn virt(address: usize) -> VirtAddr {
    VirtAddr::new(address as u64)
}

pub(super) fn page(address: usize, memory: PhysRange) -> Page {
    Page { virt: virt(address), phys: memory.start(), size: memory.size() }
}

pub(super) fn frames_in<P: Platform>(size: Bytes) -> FrameCount {
    FrameCount::new(size.get() / P::FRAME_SIZE as u64)
}

/// Owns empty page tables that wait for a flush. The first entry of each holds the address of the next,
/// which a CPU that still walks the table reads as a vacant entry.
#[derive(Default)]
#[must_use]
pub(super) struct Unlinked {
    first: u64,
    count: usize,
}

impl Unlinked {
    pub(super) const fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// # Safety
    ///
    /// `table` is one of the frames, and was held only by an entry that is now cleared.
    pub(super) unsafe fn push<P: Platform>(&mut self, frames: &Frames<P>, table: PhysAddr) {
        if let Some(link) = frames.to_virt(table) {
            // SAFETY: the frame is in the direct map, and is nobody's.
            unsafe { link.cast::<u64>().write_volatile(self.first) };
            *self = Self { first: table.get(), count: self.count + 1 };
        }
    }

    /// # Safety
    ///
    /// Every CPU has flushed since the tables were unlinked.
    pub(super) unsafe fn free<P: Platform>(self, frames: &Frames<P>) {
        let mut table = PhysAddr::new(self.first);
        for _ in 0..self.count {
            let Some(link) = frames.to_virt(table) else { return };
            // SAFETY: `push` wrote the link, and no CPU walks the table any more.
            unsafe {
                let next = PhysAddr::new(link.cast::<u64>().read());
                let _ = frames.free(core::mem::replace(&mut table, next), 1);
            }
        }
    }
}

/// A request for an empty page table.
pub(super) fn table_request<P: Platform>(frames: &Frames<P>) -> Request<'_, 'static, P> {
    frames.request(1).zeroed().purpose(Purpose::PAGE_TABLES)
}

/// Spare tables, which are freed unless they have been linked.
pub(super) struct Spares<'a, P: Platform> {
    pub(super) tables: SpareTables,
    frames: &'a Frames<P>,
}

impl<'a, P: Platform> Spares<'a, P> {
    pub(super) const fn new(frames: &'a Frames<P>) -> Self {
        Self { tables: SpareTables::new(), frames }
    }

    /// Takes one more, if a frame is at hand.
    #[inline(never)]
    pub(super) fn add_at_hand(&mut self) -> Result<(), AllocError> {
        self.tables.push(table_request(self.frames).at_hand().alloc_raw()?);
        Ok(())
    }

    /// Takes frames until it has `count`, or is full.
    #[inline(never)]
    pub(super) fn fill(&mut self, count: usize) -> Result<(), AllocError> {
        while self.tables.count() < count && !self.tables.is_full() {
            self.tables.push(table_request(self.frames).alloc_raw()?);
        }
        Ok(())
    }
}

impl<P: Platform> Drop for Spares<'_, P> {
    fn drop(&mut self) {
        while let Some(table) = self.tables.take() {
            // SAFETY: the frame was never linked.
            let _ = unsafe { self.frames.free(table, 1) };
        }
    }
}

pub(super) struct Tables<P: Platform> {
    /// Never dropped: some page tables free themselves, and these are live.
    mapper: TrackedLock<&'static mut dyn PageMapper, P>,
    holds_own_lock: fn() -> bool,
    frames: &'static Frames<P>,
}

impl<P: Platform> Tables<P> {
    pub(super) fn new<T: PageMapper>(frames: &'static Frames<P>, mapper: &'static mut T) -> Self {
        Self { mapper: TrackedLock::new(mapper), holds_own_lock: T::is_locked_here, frames }
    }

    pub(super) fn with_mapper<R>(&self, work: impl FnOnce(&mut dyn PageMapper) -> R) -> R {
        self.mapper.with(|mapper| work(*mapper))
    }

    /// Also true while another CPU with the same id has the lock.
    pub(super) fn may_be_locked_here(&self) -> bool {
        (self.holds_own_lock)() || self.mapper.may_be_held_here()
    }

    /// Gives another CPU with the same id a bounded time to let go.
    pub(super) fn is_locked_here(&self) -> bool {
        (self.holds_own_lock)() || self.mapper.is_held_here()
    }

    pub(super) fn translate(&self, address: usize) -> Option<PhysRange> {
        self.with_mapper(|mapper| mapper.translate(virt(address)))
    }

    /// Takes missing tables from the frames that are at hand, with no lock held.
    ///
    /// # Safety
    ///
    /// The caller has reserved the page's addresses, and may use its memory in this way.
    pub(super) unsafe fn map(&self, page: Page, access: Access) -> Result<(), VmError> {
        let mut spare = Spares::new(self.frames);
        loop {
            // SAFETY: nothing else is at these addresses, and the memory may be mapped.
            match self.with_mapper(|mapper| unsafe { mapper.map(page, access, &mut spare.tables) })
            {
                Ok(()) => return Ok(()),
                Err(MapFailure::NeedsTable) if !spare.tables.is_full() => spare.add_at_hand()?,
                Err(MapFailure::NeedsTable) => return Err(VmError::NoTable),
                Err(MapFailure::Occupied) => return Err(VmError::Occupied(page.virt)),
                Err(MapFailure::BadAddress) => return Err(VmError::BadRange),
            }
        }
    }

    /// # Safety
    ///
    /// `range` is whole pages, which nothing uses any more.
    pub(super) unsafe fn unmap(&self, mut range: Range<usize>, stale: &mut StaleSet) {
        while !range.is_empty() {
            self.with_mapper(|mapper| {
                for _ in 0..PAGES_A_TURN {
                    let memory = mapper.translate(virt(range.start));
                    if let Some(memory) = memory {
                        stale.add_page(virt(range.start), Scope::Global);
                        // SAFETY: the page lies in the range.
                        unsafe { mapper.unmap(page(range.start, memory)) };
                    }
                    range.start += memory.map_or(P::FRAME_SIZE, |it| it.size().get() as usize);
                    if range.is_empty() {
                        break;
                    }
                }
            });
        }
    }

    /// Unlinks the table that reaches `size` bytes from `start`, if there is one.
    ///
    /// # Safety
    ///
    /// As for [`PageMapper::unlink_table`], and nobody maps those addresses before the flush.
    pub(super) unsafe fn unlink(
        &self,
        start: usize,
        size: usize,
        stale: &mut StaleSet,
        unlinked: &mut Unlinked,
    ) {
        // SAFETY: `size` is the reach of a table, which has no page or table left under it.
        let table = self.with_mapper(|it| unsafe { it.unlink_table(virt(start), Bytes::of(size)) });
        let Some(table) = table else { return };
        // Flushing a page need not reach the cached entries of the tables above it.
        stale.add_all(Scope::Global);
        // The mapper may have taken the table from somewhere else.
        if self.frames.holders(table).is_ok() {
            // SAFETY: its entry has just been cleared.
            unsafe { unlinked.push(self.frames, table) };
        }
    }
}
