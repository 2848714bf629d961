//! The ready-made tables, and a shootdown.

use framewright::vm::PageTables;
use machine::arch;

use crate::FRAMES;

pub type Tables = PageTables;

/// The HPET's period, which is 10 ns in femtoseconds.
pub const REGISTER: (u64, u32) = (0xfed0_0004, 10_000_000);

pub fn tables() -> Tables {
    // SAFETY: the running tables are the kernel's, and stay.
    unsafe { PageTables::running(FRAMES, super::START) }.unwrap()
}

pub fn is_uncached(address: u64) -> bool {
    !is_write_back(address)
}

pub fn is_write_back(address: u64) -> bool {
    arch::running_page(address).expect("it is mapped").1
}
