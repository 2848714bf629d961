//! Page-table entries, and accesses that may fault.

use core::arch::naked_asm;

use x86_64::registers::control::{Cr0, Cr0Flags, Cr3, Cr3Flags, Cr4, Cr4Flags, Efer, EferFlags};
use x86_64::structures::paging::{OffsetPageTable, PageTableFlags as Flags, PhysFrame};
use x86_64::{PhysAddr, VirtAddr};

use crate::paging::{self, Entry};

pub(crate) fn encode(entry: Entry, level: u32) -> u64 {
    let present = Flags::PRESENT | Flags::WRITABLE;
    let page = if level == 0 { present } else { present | Flags::HUGE_PAGE };
    match entry {
        Entry::Absent => 0,
        Entry::Table(address) => address | present.bits(),
        Entry::Ram(address) => address | page.bits(),
        Entry::Device(address) => address | (page | Flags::NO_CACHE).bits(),
    }
}

pub(crate) fn decode(bits: u64, level: u32) -> Entry {
    let (flags, address) = (Flags::from_bits_truncate(bits), bits & 0x000f_ffff_ffff_f000);
    if !flags.contains(Flags::PRESENT) {
        Entry::Absent
    } else if level == 0 || flags.contains(Flags::HUGE_PAGE) {
        Entry::Ram(address)
    } else {
        Entry::Table(address)
    }
}

/// Runs this CPU on `root`, with write protection, no-execute and global pages.
///
/// # Safety
///
/// The tables map everything that is in use.
pub(crate) unsafe fn activate(root: u64) {
    // SAFETY: the new tables map the running kernel where it is; the three features change no existing mapping.
    unsafe {
        Cr3::write(PhysFrame::containing_address(PhysAddr::new(root)), Cr3Flags::empty());
        Cr0::update(|flags| flags.insert(Cr0Flags::WRITE_PROTECT));
        Cr4::update(|flags| flags.insert(Cr4Flags::PAGE_GLOBAL));
        Efer::update(|flags| flags.insert(EferFlags::NO_EXECUTE_ENABLE));
    }
}

/// The live page tables, as the `x86_64` crate sees them. The tables under `paging::SCRATCH` are the
/// caller's to make and free; the others lie in the kernel image.
///
/// # Safety
///
/// Paging is enabled, and nothing else changes the tables while the result is in use.
pub unsafe fn page_table() -> OffsetPageTable<'static> {
    let root = paging::to_virt(Cr3::read().0.start_address().as_u64().into());
    // SAFETY: the direct map covers every table, and the caller has them to itself.
    unsafe { OffsetPageTable::new(&mut *root, VirtAddr::new(paging::DIRECT_MAP)) }
}

#[unsafe(naked)]
pub(crate) unsafe extern "sysv64" fn load(address: u64, value: &mut u64) -> bool {
    naked_asm!("mov rax, [rdi]", "mov [rsi], rax", "mov eax, 1", "ret")
}

#[unsafe(naked)]
pub(crate) unsafe extern "sysv64" fn store(address: u64, value: u64) -> bool {
    naked_asm!("mov [rdi], rsi", "mov eax, 1", "ret")
}

#[unsafe(naked)]
pub(crate) extern "sysv64" fn refused() -> bool {
    naked_asm!("xor eax, eax", "ret")
}
