//! Scenarios on x86's live page tables, and their means of changing and probing those.
//!
//! They own every address from `SCRATCH` that a process could have. No Rust reference ever points
//! there, which is why the functions here are safe, and only CPU 0 changes the mappings.

#[cfg(target_arch = "x86_64")]
pub mod compaction;
#[cfg(target_arch = "x86_64")]
mod long_mode;
#[cfg(target_arch = "x86_64")]
pub mod mapper;
#[cfg(target_arch = "x86_64")]
pub mod ranges;
pub mod shootdown;

use framewright::Bytes;
use framewright::paging::{Attributes, Flush, PageSizes, Rights, Stale};
use framewright::vm::{Backing, PageCounts, PageTables, RangeMapper, VmError};
use machine::paging::SCRATCH;
use machine::{Machine, fault};

#[cfg(target_arch = "x86_64")]
use self::long_mode::*;
use crate::FRAMES;

const DATA: Attributes = Attributes::new(Rights::READ_WRITE);

fn local_tlb() -> impl Flush {
    struct LocalTlb;
    // SAFETY: the scenarios that share pages between CPUs use a shootdown.
    unsafe impl Flush for LocalTlb {
        fn flush(&mut self, stale: Stale<'_>) {
            <Machine as framewright::paging::Tlb>::flush_here(stale);
        }
    }
    LocalTlb
}

fn page_sizes() -> PageSizes {
    <Machine as framewright::paging::Mmu>::tables(0.into()).unwrap().1.page_sizes()
}

/// Runs a check just before the first flush.
struct Watched<C, F>(Option<C>, F);

// SAFETY: it passes each flush on.
unsafe impl<C: FnOnce(), F: Flush> Flush for Watched<C, F> {
    fn flush(&mut self, stale: Stale<'_>) {
        if let Some(check) = self.0.take() {
            check();
        }
        self.1.flush(stale);
    }
}

fn mapper<F: Flush>(tlbs: F) -> RangeMapper<'static, Machine, F> {
    // SAFETY: only CPU 0 changes the tables, one call at a time, and a scenario's flush reaches the CPUs that it uses.
    unsafe { RangeMapper::new(PageTables::running(FRAMES, SCRATCH).unwrap(), FRAMES, tlbs) }
}

fn map_with(start: u64, size: Bytes, backing: Backing) -> Result<PageCounts, VmError> {
    assert!(start >= SCRATCH);
    // SAFETY: the range is the scenarios' own.
    unsafe { mapper(local_tlb()).map(start, size, backing) }
}

/// Backs a range with the largest pages that the CPU has.
pub fn map(start: u64, size: Bytes) -> Result<PageCounts, VmError> {
    map_with(start, size, Backing::new(DATA, page_sizes()))
}

fn unmap_with(tlbs: impl Flush, start: u64, size: Bytes) {
    assert!(start >= SCRATCH);
    // SAFETY: the range is the scenarios' own.
    unsafe { mapper(tlbs).unmap(start, size) }.unwrap();
}

#[cfg(target_arch = "x86_64")]
fn unmap(start: u64, size: Bytes) {
    unmap_with(local_tlb(), start, size);
}

/// A word through the MMU, or `None` if that faults.
fn read(address: u64) -> Option<u64> {
    assert!(address.is_multiple_of(8));
    // SAFETY: nothing but RAM is mapped in and around the scenarios' range.
    unsafe { fault::try_read(address) }
}

#[must_use]
fn write(address: u64, value: u64) -> bool {
    assert!(address >= SCRATCH && address.is_multiple_of(8));
    // SAFETY: the range is the scenarios' own.
    unsafe { fault::try_write(address, value) }
}

#[cfg(target_arch = "x86")]
fn page_at(address: u64) -> Option<framewright::PhysRange> {
    machine::arch::running_page(address).map(|it| it.0)
}
