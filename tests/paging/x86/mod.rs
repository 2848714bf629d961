//! x86-64 page tables in a test's RAM. No CPU walks them, so any mapping is harmless.

mod frame_traits;
mod model;
mod regions;
mod splits;

use framewright::paging::x86_64_0_15::{Backing, MapError, Ownership, PageCounts, Regions};
use framewright::paging::{Batch, Flush, PageSizes, Plan, Stale};
use framewright::platform::Hosted;
use framewright::{Bytes, PhysAddr};
use x86_64::VirtAddr;
use x86_64::structures::paging::mapper::TranslateResult;
use x86_64::structures::paging::page_table::PageTableEntry;
use x86_64::structures::paging::{OffsetPageTable, PageTableFlags as Flags, Translate};

use crate::ram::Ram;

/// Aligned to 512 GiB, in the lower half.
const BASE: u64 = 0x1000_0000_0000;
const READ_WRITE: Flags = Flags::PRESENT.union(Flags::WRITABLE);
const LARGEST: Backing = Backing::new(READ_WRITE, PageSizes::X86_64);

struct Log<'a>(&'a mut Vec<String>);

// SAFETY: no TLB holds translations of these tables.
unsafe impl Flush for Log<'_> {
    fn flush(&mut self, stale: Stale<'_>) {
        self.0.push(format!("{stale:?}"));
    }
}

type Outcome = Result<[u64; 3], MapError>;

fn counts(pages: PageCounts) -> [u64; 3] {
    [pages.pages_1g, pages.pages_2m, pages.pages_4k]
}

/// An address space. Each call has a batch of its own, and tells the truth about ownership unless
/// the test is about that.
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

    fn edit<R>(
        &mut self,
        work: impl FnOnce(Regions<'_, '_, OffsetPageTable<'a>, Hosted, Log<'_>>) -> R,
    ) -> R {
        work(Regions::new(&mut self.tables, &mut Batch::new(self.ram, Log(&mut self.flushes))))
    }

    fn map(&mut self, start: u64, size: Bytes, backing: Backing) -> Outcome {
        // SAFETY: nothing uses the tables.
        self.edit(|mut regions| unsafe { regions.map(start, size, backing) }).map(counts)
    }

    fn map_plan(&mut self, plan: &Plan, flags: Flags) -> Outcome {
        // SAFETY: nothing uses the tables.
        self.edit(|mut regions| unsafe { regions.map_plan(plan, flags) }).map(counts)
    }

    fn unmap(&mut self, start: u64, size: Bytes, owner: Ownership) -> Outcome {
        // SAFETY: nothing uses the tables or their memory.
        self.edit(|mut regions| unsafe { regions.unmap(start, size, owner) }).map(counts)
    }

    fn protect(&mut self, start: u64, size: Bytes, flags: Flags, owner: Ownership) -> Outcome {
        // SAFETY: nothing uses the tables.
        self.edit(|mut regions| unsafe { regions.protect(start, size, flags, owner) }).map(counts)
    }

    fn split(&mut self, page: u64, owner: Ownership) -> Result<(), MapError> {
        // SAFETY: nothing uses the tables.
        self.edit(|mut regions| unsafe { regions.split(page, owner) })
    }

    /// The physical address, page size and flags, by the `x86_64` crate's own walk.
    fn page(&self, address: u64) -> Option<(PhysAddr, Bytes, Flags)> {
        match self.tables.translate(VirtAddr::new(address)) {
            TranslateResult::Mapped { frame, offset, flags } => {
                let memory = PhysAddr::new(frame.start_address().as_u64() + offset);
                Some((memory, Bytes::new(frame.size()), flags))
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
        (PhysAddr::new(entry.addr().as_u64()), entry.flags())
    }

    fn is_empty(&self) -> bool {
        self.tables.level_4_table().is_empty()
    }
}
