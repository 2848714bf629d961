//! A walk of x86-64's running tables, without the library's help.

use framewright::{PhysAddr, PhysRange};
use machine::paging::{SCRATCH, to_virt};
use x86_64::VirtAddr;
use x86_64::registers::control::Cr3;
use x86_64::structures::paging::page_table::PageTableEntry;
use x86_64::structures::paging::{PageTable, PageTableFlags};

pub(super) fn table_at(address: x86_64::PhysAddr) -> *mut PageTable {
    to_virt(PhysAddr::new(address.as_u64()))
}

/// Walks the running address space, and shows `visit` the entry that
/// maps `address` and the memory behind it.
pub(super) fn walk<R>(
    address: u64,
    visit: impl FnOnce(&mut PageTableEntry, PhysRange) -> R,
) -> Option<R> {
    let (mut table, mut size) = (table_at(Cr3::read().0.start_address()), 1_u64 << 39);
    loop {
        // SAFETY: a live table, which nothing else changes meanwhile.
        let entry = unsafe { &mut (&mut *table)[(address / size % 512) as usize] };
        if entry.is_unused() {
            return None;
        }
        if size == 4096 || entry.flags().contains(PageTableFlags::HUGE_PAGE) {
            let page = PhysRange::at(entry.addr().as_u64(), size);
            return Some(visit(entry, page));
        }
        (table, size) = (table_at(entry.addr()), size / 512);
    }
}

pub(super) fn page_at(address: u64) -> Option<PhysRange> {
    walk(address, |_, page| page)
}

/// No table is left under the scenarios' addresses.
#[track_caller]
pub(super) fn assert_no_tables() {
    // SAFETY: only read, and nothing changes the tables meanwhile.
    let root = unsafe { &*table_at(Cr3::read().0.start_address()) };
    let first = usize::from(VirtAddr::new(SCRATCH).p4_index());
    assert!((first..256).all(|index| root[index].is_unused()), "a page table was left behind");
}
