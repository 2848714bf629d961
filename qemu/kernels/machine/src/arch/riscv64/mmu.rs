//! Sv48 page-table entries, the TLB, and accesses that may fault.

use core::arch::{asm, naked_asm};

use crate::paging::Entry;

const VALID: u64 = 1;
const READ_WRITE_EXECUTE: u64 = 0b1110;
const ACCESSED_AND_DIRTY: u64 = 0b11 << 6;

pub(crate) fn encode(entry: Entry, _level: u32) -> u64 {
    match entry {
        Entry::Absent => 0,
        Entry::Table(address) => address >> 2 | VALID,
        Entry::Ram(address) | Entry::Device(address) => {
            address >> 2 | VALID | READ_WRITE_EXECUTE | ACCESSED_AND_DIRTY
        }
    }
}

pub(crate) fn decode(bits: u64, _level: u32) -> Entry {
    let address = bits >> 10 << 12;
    if bits & VALID == 0 {
        Entry::Absent
    } else if bits & READ_WRITE_EXECUTE != 0 {
        Entry::Ram(address)
    } else {
        Entry::Table(address)
    }
}

/// Turns this hart's MMU on.
///
/// # Safety
///
/// The tables map everything that is in use.
pub(crate) unsafe fn activate(root: u64) {
    const SV48: u64 = 9 << 60;
    // SAFETY: the new tables map the running kernel where it is.
    unsafe { asm!("sfence.vma", "csrw satp, {}", "sfence.vma", in(reg) SV48 | root >> 12) };
}

/// Forgets this hart's translations.
pub fn flush_tlb() {
    // SAFETY: only drops cached translations.
    unsafe { asm!("sfence.vma", options(nostack)) };
}

#[unsafe(naked)]
pub(crate) unsafe extern "C" fn load(address: u64, value: &mut u64) -> bool {
    naked_asm!("ld a0, (a0)", "sd a0, (a1)", "li a0, 1", "ret")
}

#[unsafe(naked)]
pub(crate) unsafe extern "C" fn store(address: u64, value: u64) -> bool {
    naked_asm!("sd a1, (a0)", "li a0, 1", "ret")
}

#[unsafe(naked)]
pub(crate) extern "C" fn refused() -> bool {
    naked_asm!("li a0, 0", "ret")
}
