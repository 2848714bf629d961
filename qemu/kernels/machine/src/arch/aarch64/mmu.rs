//! Page-table entries for the 4 KiB granule, the TLB, and accesses that may fault.

use core::arch::{asm, naked_asm};

use crate::paging::Entry;

const VALID: u64 = 1;
/// Set in tables and in 4 KiB pages; clear in larger ones.
const NOT_BLOCK: u64 = 1 << 1;
/// Attribute 1 in `MAIR_EL1`, and never executed.
const DEVICE: u64 = 1 << 2 | 0b11 << 53;
const INNER_SHAREABLE: u64 = 0b11 << 8;
const ACCESSED: u64 = 1 << 10;

pub(crate) fn encode(entry: Entry, level: u32) -> u64 {
    let page = VALID | ACCESSED | if level == 0 { NOT_BLOCK } else { 0 };
    match entry {
        Entry::Absent => 0,
        Entry::Table(address) => address | VALID | NOT_BLOCK,
        Entry::Ram(address) => address | page | INNER_SHAREABLE,
        Entry::Device(address) => address | page | DEVICE,
    }
}

pub(crate) fn decode(bits: u64, level: u32) -> Entry {
    let address = bits & 0xffff_ffff_f000;
    if bits & VALID == 0 {
        Entry::Absent
    } else if level == 0 || bits & NOT_BLOCK == 0 {
        Entry::Ram(address)
    } else {
        Entry::Table(address)
    }
}

/// Turns this CPU's MMU and caches on, with `root` for both halves of the address space.
///
/// # Safety
///
/// The tables map everything that is in use.
pub(crate) unsafe fn activate(root: u64) {
    const ATTRIBUTES: u64 = 0x04_ff;
    /// 48 bits, and tables that are write-back and inner shareable.
    const HALF: u64 = 16 | 0b11_01_01 << 8;
    const UPPER_GRANULE_4K: u64 = 0b10 << 30;
    const PHYSICAL_40_BITS: u64 = 0b010 << 32;
    const MMU_AND_CACHES: u64 = 1 | 1 << 2 | 1 << 12;
    // SAFETY: the caller's promise.
    unsafe {
        asm!(
            "msr mair_el1, {attributes}",
            "msr tcr_el1, {translation}",
            "msr ttbr0_el1, {root}",
            "msr ttbr1_el1, {root}",
            "dsb sy",
            "tlbi vmalle1",
            "dsb sy",
            "isb",
            "mrs {control}, sctlr_el1",
            "orr {control}, {control}, {enable}",
            "msr sctlr_el1, {control}",
            "isb",
            attributes = in(reg) ATTRIBUTES,
            translation = in(reg) HALF | HALF << 16 | UPPER_GRANULE_4K | PHYSICAL_40_BITS,
            root = in(reg) root,
            enable = in(reg) MMU_AND_CACHES,
            control = out(reg) _,
        );
    }
}

/// Forgets this CPU's translations.
pub fn flush_tlb() {
    // SAFETY: only drops cached translations.
    unsafe { asm!("dsb ishst", "tlbi vmalle1", "dsb ish", "isb", options(nostack)) };
}

#[unsafe(naked)]
pub(crate) unsafe extern "C" fn load(address: u64, value: &mut u64) -> bool {
    naked_asm!("ldr x0, [x0]", "str x0, [x1]", "mov w0, #1", "ret")
}

#[unsafe(naked)]
pub(crate) unsafe extern "C" fn store(address: u64, value: u64) -> bool {
    naked_asm!("str x1, [x0]", "mov w0, #1", "ret")
}

#[unsafe(naked)]
pub(crate) extern "C" fn refused() -> bool {
    naked_asm!("mov w0, #0", "ret")
}
