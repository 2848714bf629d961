//! Page-table entries, and accesses that may fault.

use core::arch::x86::__cpuid;
use core::arch::{asm, naked_asm};

use framewright::{PhysAddr, PhysRange};

use crate::paging::{self, Entry, Slot};

const PRESENT: u64 = 1;
const WRITABLE: u64 = 1 << 1;
const UNCACHED: u64 = 1 << 4;
const HUGE: u64 = 1 << 7;
const ADDRESS: u64 = 0x000f_ffff_ffff_f000;

pub fn has_pae() -> bool {
    __cpuid(1).edx >> 6 & 1 != 0
}

pub(crate) fn encode(entry: Entry, level: u32) -> u64 {
    let page = PRESENT | WRITABLE | if level == 0 { 0 } else { HUGE };
    match entry {
        Entry::Absent => 0,
        Entry::Table(address) if level == 2 => address | PRESENT,
        Entry::Table(address) => address | PRESENT | WRITABLE,
        Entry::Ram(address) => address | page,
        Entry::Device(address) => address | page | UNCACHED,
    }
}

pub(crate) fn decode(bits: u64, level: u32) -> Entry {
    match bits & ADDRESS {
        _ if bits & PRESENT == 0 => Entry::Absent,
        address if level > 0 && bits & HUGE == 0 => Entry::Table(address),
        address if bits & UNCACHED != 0 => Entry::Device(address),
        address => Entry::Ram(address),
    }
}

/// The page over `address` in the running tables, whoever made them, and whether it is cached.
pub fn running_page(address: u64) -> Option<(PhysRange, bool)> {
    let root: usize;
    // SAFETY: only reads CR3.
    unsafe { asm!("mov {}, cr3", out(reg) root, options(nostack)) };
    let (mut table, mut level) = (root as u64, paging::levels() - 1);
    loop {
        // SAFETY: every table is in the direct map.
        let slot = unsafe { Slot::of(paging::to_virt(PhysAddr::new(table)), address, level) };
        match decode(slot.get(), level) {
            Entry::Absent => return None,
            Entry::Table(next) => (table, level) = (next, level - 1),
            Entry::Ram(page) => return Some((PhysRange::at(page, paging::page_size(level)), true)),
            Entry::Device(page) => {
                return Some((PhysRange::at(page, paging::page_size(level)), false));
            }
        }
    }
}

/// Turns paging on over `root`, with write protection, huge and global pages, and under PAE no-execute.
///
/// # Safety
///
/// The tables map everything that is in use.
pub(crate) unsafe fn activate(root: u64) {
    const EFER: u32 = 0xc000_0080;
    const HUGE_AND_GLOBAL_PAGES: usize = 0x90;
    const PAGING_AND_WRITE_PROTECTION: usize = 0x8001_0011;
    // SAFETY: the code and the stack are where they were. The runner's CPU with PAE has no-execute too.
    unsafe {
        if has_pae() {
            asm!("rdmsr", "or eax, 0x800", "wrmsr", in("ecx") EFER, out("eax") _, out("edx") _);
        }
        asm!(
            "mov cr4, {}", "mov cr3, {}", "mov cr0, {}",
            in(reg) HUGE_AND_GLOBAL_PAGES | usize::from(has_pae()) << 5,
            in(reg) root as usize,
            in(reg) PAGING_AND_WRITE_PROTECTION,
        );
    }
}

#[unsafe(naked)]
pub(crate) unsafe extern "C" fn load(address: u64, value: &mut u64) -> bool {
    naked_asm!(
        "mov ecx, [esp + 4]",
        "mov eax, [ecx]",
        "mov edx, [ecx + 4]",
        "mov ecx, [esp + 12]",
        "mov [ecx], eax",
        "mov [ecx + 4], edx",
        "mov eax, 1",
        "ret",
    )
}

#[unsafe(naked)]
pub(crate) unsafe extern "C" fn store(address: u64, value: u64) -> bool {
    naked_asm!(
        "mov ecx, [esp + 4]",
        "mov dword ptr [ecx], 0",
        "mov eax, [esp + 12]",
        "mov [ecx], eax",
        "mov eax, [esp + 16]",
        "mov [ecx + 4], eax",
        "mov eax, 1",
        "ret",
    )
}

#[unsafe(naked)]
pub(crate) extern "C" fn refused() -> bool {
    naked_asm!("xor eax, eax", "ret")
}
