//! The running CPU's page sizes and TLB.

use core::arch::asm;
use core::arch::x86_64::__cpuid;

use x86_64::instructions::interrupts::without_interrupts;
use x86_64::registers::control::Cr4Flags;

use crate::MIB;
use crate::paging::{Flush, PageSizes, Stale};

/// The page sizes of the running CPU: 4 KiB, 2 MiB, and 1 GiB if CPUID reports it.
///
/// Constant time, and allowed in an interrupt handler. A hypervisor traps CPUID, so keep the answer.
#[must_use]
pub fn page_sizes() -> PageSizes {
    const EXTENDED_FEATURES: u32 = 0x8000_0001;
    const PAGES_1G: u32 = 1 << 26;
    // SAFETY: every x86-64 CPU has this leaf, since it is the one that reports long mode.
    #[allow(unused_unsafe, reason = "`__cpuid` is unsafe in the oldest supported compiler")]
    let features = unsafe { __cpuid(EXTENDED_FEATURES) }.edx;
    if features & PAGES_1G != 0 { PageSizes::X86_64 } else { PageSizes::X86_64.up_to(2 * MIB) }
}

/// Flushes the running CPU's TLB, in any context.
///
/// It uses `invlpg` for single pages, a reload of CR3 for an address space, and a toggle of
/// CR4.PGE for global pages. With PCIDs enabled it always does the last, which reaches them all.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct LocalTlb;

impl LocalTlb {
    /// Constant time.
    ///
    /// # Safety
    ///
    /// The code runs in ring 0. No CPU but the one that flushes holds the translations concerned,
    /// or this value only serves a `Machine::flush_local`.
    #[must_use]
    pub const unsafe fn new() -> Self {
        Self
    }
}

// SAFETY: each arm removes at least what it is asked to from this CPU, and the caller of `new`
// vouches for the others. No `asm!` here has `nomem`, so stores to the tables stay before it.
unsafe impl Flush for LocalTlb {
    fn flush(&mut self, stale: Stale<'_>) {
        // A handler that changed CR3 or CR4 between a read and its write would be overwritten.
        without_interrupts(|| {
            let cr4: u64;
            // SAFETY: ring 0 may read CR4.
            unsafe { asm!("mov {}, cr4", out(reg) cr4, options(nostack, preserves_flags)) };
            let tagged = cr4 & Cr4Flags::PCID.bits() != 0;
            match stale {
                Stale::Pages(pages) if !tagged => {
                    for page in pages {
                        // SAFETY: only drops a cached translation.
                        unsafe { asm!("invlpg [{}]", in(reg) page.get(), options(nostack)) };
                    }
                }
                // SAFETY: writes back the value that CR3 has.
                Stale::AddressSpace if !tagged => unsafe {
                    asm!("mov {0}, cr3", "mov cr3, {0}", out(reg) _, options(nostack));
                },
                // SAFETY: any change of PGE empties the TLB, and the second write restores CR4.
                _ => unsafe {
                    let toggled = cr4 ^ Cr4Flags::PAGE_GLOBAL.bits();
                    asm!("mov cr4, {}", "mov cr4, {}", in(reg) toggled, in(reg) cr4, options(nostack));
                },
            }
        });
    }

    fn needs_interrupts(&self) -> bool {
        false
    }
}
