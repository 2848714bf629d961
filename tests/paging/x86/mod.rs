//! x86-64 page tables in a test's RAM. No CPU walks them, so any mapping is harmless.

mod frame_traits;
mod model;
mod ranges;
mod splits;

use framewright::paging::{Attributes, Flush, Format, PageSizes, Plan, Rights, Stale};
use framewright::platform::Hosted;
use framewright::vm::{Backing, PageCounts, PageTables, RangeMapper, VmError};
use framewright::{Bytes, PhysAddr};
use x86_64::VirtAddr;
use x86_64::structures::paging::mapper::TranslateResult;
use x86_64::structures::paging::page_table::PageTableEntry;
use x86_64::structures::paging::{OffsetPageTable, PageTableFlags as Flags, Translate};

use crate::ram::Ram;

/// Aligned to 512 GiB, in the lower half.
const BASE: u64 = 0x1000_0000_0000;
const READ_WRITE: Attributes = Attributes::new(Rights::READ_WRITE);
const READ: Attributes = Attributes::new(Rights::READ);
const HIDDEN: Attributes = Attributes::new(Rights::empty());
const LARGEST: Backing = Backing::new(READ_WRITE, PageSizes::X86_64);
/// The flags of a page of each of those.
const READABLE: Flags = Flags::PRESENT.union(Flags::ACCESSED).union(Flags::NO_EXECUTE);
const WRITABLE: Flags = READABLE.union(Flags::WRITABLE).union(Flags::DIRTY);

struct Log<'a>(&'a mut Vec<String>);

// SAFETY: no TLB holds translations of these tables.
unsafe impl Flush for Log<'_> {
    fn flush(&mut self, stale: Stale<'_>) {
        self.0.push(format!("{stale:?}"));
    }
}

type Outcome = Result<[u64; 3], VmError>;

fn counts(pages: PageCounts) -> [u64; 3] {
    [pages.pages_1g, pages.pages_2m, pages.pages_4k]
}

struct Space<'a> {
    ram: &'a Ram,
    tables: OffsetPageTable<'a>,
    flushes: Vec<String>,
}

impl<'a> Space<'a> {
    fn new(ram: &'a Ram) -> Self {
        let root = ram.request(1).zeroed().alloc_raw().unwrap();
        let table = ram.to_virt(root).unwrap();
        let offset = VirtAddr::new(table.as_ptr().expose_provenance() as u64 - root.get());
        // SAFETY: the root is an empty table, and all RAM is at that offset.
        let tables = unsafe { OffsetPageTable::new(table.cast().as_mut(), offset) };
        Self { ram, tables, flushes: Vec::new() }
    }

    fn mapper(&mut self) -> RangeMapper<'_, Hosted, Log<'_>> {
        let offset = self.tables.phys_offset().as_u64();
        let root =
            std::ptr::from_mut(self.tables.level_4_table_mut()).expose_provenance() as u64 - offset;
        // SAFETY: no CPU uses the tables, which all lie at that offset.
        unsafe {
            RangeMapper::new(
                PageTables::new(root.into(), Format::X86_64, offset as usize),
                self.ram,
                Log(&mut self.flushes),
            )
        }
    }

    fn map(&mut self, start: u64, size: Bytes, backing: Backing) -> Outcome {
        // SAFETY: nothing uses the tables.
        unsafe { self.mapper().map(start, size, backing) }.map(counts)
    }

    fn map_plan(&mut self, plan: &Plan, attributes: Attributes) -> Outcome {
        // SAFETY: nothing uses the tables.
        unsafe { self.mapper().map_plan(plan, attributes) }.map(counts)
    }

    fn unmap(&mut self, start: u64, size: Bytes) -> Result<(), VmError> {
        // SAFETY: nothing uses the tables or their memory.
        unsafe { self.mapper().unmap(start, size) }
    }

    fn protect(&mut self, start: u64, size: Bytes, attributes: Attributes) -> Result<(), VmError> {
        // SAFETY: nothing uses the tables.
        unsafe { self.mapper().protect(start, size, attributes) }
    }

    fn split(&mut self, page: u64) -> Result<(), VmError> {
        // SAFETY: nothing uses the tables.
        unsafe { self.mapper().split(page) }
    }

    /// The physical address, page size and flags, by the `x86_64` crate's own walk. The library's own bit is left out.
    fn page(&self, address: u64) -> Option<(PhysAddr, Bytes, Flags)> {
        match self.tables.translate(VirtAddr::new(address)) {
            TranslateResult::Mapped { frame, offset, flags } => {
                let memory = PhysAddr::new(frame.start_address().as_u64() + offset);
                Some((memory, Bytes::new(frame.size()), flags - Flags::BIT_57))
            }
            _ => None,
        }
    }

    /// The entry for `address` in the table of `level`, where 4 is the top.
    fn raw_entry(&mut self, address: u64, level: u32) -> &mut PageTableEntry {
        let index = |level: u32| (address >> (3 + 9 * level)) as usize % 512;
        let mut table = self.tables.level_4_table_mut();
        for above in (level + 1..=4).rev() {
            let below =
                PhysAddr::new(table[index(above)].frame().unwrap().start_address().as_u64());
            // SAFETY: the entry leads to a table, which `self` has borrowed.
            table = unsafe { self.ram.to_virt(below).unwrap().cast().as_mut() };
        }
        &mut table[index(level)]
    }

    fn entry(&mut self, address: u64, level: u32) -> (PhysAddr, Flags) {
        let entry = self.raw_entry(address, level);
        (PhysAddr::new(entry.addr().as_u64()), entry.flags() - Flags::BIT_57)
    }

    fn is_empty(&self) -> bool {
        self.tables.level_4_table().is_empty()
    }
}
