//! Entries of live page tables, for what `Mapper` cannot do: replace a huge page in one store, and
//! pass over a hole without visiting each page in it.
//!
//! The CPU sets accessed and dirty bits at any time, so entries are read and changed atomically.

use core::ops::Range;
use core::sync::atomic::{AtomicU64, Ordering};

use x86_64::structures::paging::mapper::{MapperAllSizes, PageTableFrameMapping};
use x86_64::structures::paging::{
    MappedPageTable, OffsetPageTable, PageTable, PageTableFlags, PhysFrame,
};

use super::MapError;
use crate::paging::{Scope, VirtAddr};
use crate::{Bytes, PhysAddr};

pub(super) const PRESENT: u64 = PageTableFlags::PRESENT.bits();
pub(super) const WRITABLE: u64 = PageTableFlags::WRITABLE.bits();
pub(super) const USER: u64 = PageTableFlags::USER_ACCESSIBLE.bits();
/// In the entry of a 4 KiB page, this bit is the high bit of the PAT index instead.
pub(super) const HUGE: u64 = PageTableFlags::HUGE_PAGE.bits();
pub(super) const ADDRESS: u64 = 0x000f_ffff_ffff_f000;

/// Four-level page tables that can be reached by physical address: `OffsetPageTable` and
/// `MappedPageTable`. Sealed.
pub trait PageTables: MapperAllSizes + Reach {}

#[allow(unreachable_pub, reason = "seals `PageTables`")]
pub trait Reach {
    fn root(&mut self) -> &mut PageTable;
    fn table(&self, frame: PhysFrame) -> *mut PageTable;
}

impl PageTables for OffsetPageTable<'_> {}

impl Reach for OffsetPageTable<'_> {
    fn root(&mut self) -> &mut PageTable {
        self.level_4_table_mut()
    }

    fn table(&self, frame: PhysFrame) -> *mut PageTable {
        (self.phys_offset() + frame.start_address().as_u64()).as_mut_ptr()
    }
}

impl<M: PageTableFrameMapping> PageTables for MappedPageTable<'_, M> {}

impl<M: PageTableFrameMapping> Reach for MappedPageTable<'_, M> {
    fn root(&mut self) -> &mut PageTable {
        self.level_4_table_mut()
    }

    fn table(&self, frame: PhysFrame) -> *mut PageTable {
        self.page_table_frame_mapping().frame_to_pointer(frame)
    }
}

/// Addresses without their sign extension: 0 to 2^48, so that the last page has an end.
pub(super) type Span = Range<u64>;

pub(super) fn span(start: VirtAddr, size: Bytes) -> Result<Span, MapError> {
    let first = start.get() & ((1 << 48) - 1);
    let half_end = (first | ((1 << 47) - 1)) + 1;
    let aligned = (first | size.get()).is_multiple_of(4096);
    if aligned && canonical(first) == start && size.get() <= half_end - first {
        Ok(first..first + size.get())
    } else {
        Err(MapError::BadRange)
    }
}

pub(super) fn canonical(address: u64) -> VirtAddr {
    VirtAddr::new(x86_64::VirtAddr::new_truncate(address).as_u64())
}

/// One table of a hierarchy that is borrowed for `'t`.
#[derive(Clone, Copy)]
pub(super) struct Table<'t> {
    entries: &'t [AtomicU64; 512],
    /// The bytes that one entry covers.
    step: u64,
    reach: &'t dyn Reach,
}

/// One entry, and the address at which its part of the address space starts.
#[derive(Clone, Copy)]
pub(super) struct Slot<'t> {
    pub(super) entry: &'t AtomicU64,
    pub(super) start: u64,
    table: Table<'t>,
}

pub(super) enum Content<'t> {
    Unused,
    /// A page, present or not.
    Page,
    Table(Table<'t>),
    /// Bits of the kernel's own, in an upper entry that is not present.
    Opaque,
}

impl<'t> Table<'t> {
    pub(super) fn root(tables: &'t mut impl Reach) -> Self {
        let root = core::ptr::from_mut(tables.root());
        // SAFETY: a page table is 512 aligned `u64`s, and the hierarchy is borrowed for `'t`.
        Self { entries: unsafe { &*root.cast() }, step: 1 << 39, reach: tables }
    }

    /// The entries that `span` touches. It must lie within this table's part of the address space.
    pub(super) fn slots(self, span: Span) -> impl Iterator<Item = Slot<'t>> {
        let end = if span.is_empty() { 0 } else { span.end.div_ceil(self.step) };
        (span.start / self.step..end).map(move |number| Slot {
            entry: &self.entries[(number % 512) as usize],
            start: number * self.step,
            table: self,
        })
    }

    pub(super) fn is_empty(self) -> bool {
        self.entries.iter().all(|entry| entry.load(Ordering::Relaxed) == 0)
    }

    /// The lowest entry on the way to `address` that covers at least `size` bytes.
    pub(super) fn descend(self, address: u64, size: u64) -> Slot<'t> {
        let number = address / self.step;
        let entry = &self.entries[(number % 512) as usize];
        let slot = Slot { entry, start: number * self.step, table: self };
        match slot.content() {
            Content::Table(below) if self.step > size => below.descend(address, size),
            _ => slot,
        }
    }
}

impl<'t> Slot<'t> {
    pub(super) fn get(self) -> u64 {
        self.entry.load(Ordering::Relaxed)
    }

    pub(super) fn size(self) -> Bytes {
        Bytes::new(self.table.step)
    }

    /// The part of `span` that this entry covers.
    pub(super) fn clip(self, span: &Span) -> Span {
        span.start.max(self.start)..span.end.min(self.start + self.table.step)
    }

    pub(super) fn content(self) -> Content<'t> {
        let entry = self.get();
        if entry == 0 {
            Content::Unused
        } else if self.table.step == 4096 || entry & HUGE != 0 {
            Content::Page
        } else if entry & PRESENT == 0 {
            Content::Opaque
        } else {
            // SAFETY: a present upper entry that is not huge leads to a table of this hierarchy.
            Content::Table(unsafe { self.table_at(PhysAddr::new(entry & ADDRESS)) })
        }
    }

    /// The frame at `address`, as the table below this entry.
    ///
    /// # Safety
    ///
    /// The frame is initialised, and for `'t` nothing but the MMU uses it otherwise.
    pub(super) unsafe fn table_at(self, address: PhysAddr) -> Table<'t> {
        let frame = PhysFrame::containing_address(x86_64::PhysAddr::new_truncate(address.get()));
        // SAFETY: whoever made the mapper promised that it reaches every frame.
        let entries = unsafe { &*self.table.reach.table(frame).cast() };
        Table { entries, step: self.table.step / 512, reach: self.table.reach }
    }

    /// The memory that `entry`, read from this slot as a page, maps. A huge page keeps its PAT bit
    /// among the low address bits.
    pub(super) fn memory(self, entry: u64) -> PhysAddr {
        PhysAddr::new(entry & ADDRESS & !(self.table.step - 1))
    }
}

pub(super) fn scope(entry: u64) -> Scope {
    if entry & PageTableFlags::GLOBAL.bits() == 0 { Scope::AddressSpace } else { Scope::Global }
}
