//! AArch64's flush of every CPU, which the hardware broadcasts.

use core::arch::asm;

use super::{Flush, Stale};

/// Flushes the TLBs of all CPUs in the inner shareable domain, in any context. It takes no interrupt.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct BroadcastTlb;

impl BroadcastTlb {
    /// Constant time.
    ///
    /// # Safety
    ///
    /// The code runs at EL1, or at EL2 as a host, and every CPU that uses the page tables is in its
    /// inner shareable domain.
    #[must_use]
    pub const unsafe fn new() -> Self {
        Self
    }
}

// SAFETY: each instruction reaches every CPU and every ASID, and the last `dsb` waits for them all.
unsafe impl Flush for BroadcastTlb {
    fn flush(&mut self, stale: Stale<'_>) {
        /// The operand's higher bits are hints about the level.
        const PAGE_NUMBER: u64 = (1 << 44) - 1;
        // SAFETY: only barriers, and the dropping of cached translations.
        unsafe {
            asm!("dsb ishst", options(nostack, preserves_flags));
            if let Stale::Pages(pages) = stale {
                for number in pages.iter().map(|page| page.get() >> 12 & PAGE_NUMBER) {
                    asm!("tlbi vaae1is, {}", in(reg) number, options(nostack, preserves_flags));
                }
            } else {
                asm!("tlbi vmalle1is", options(nostack, preserves_flags));
            }
            asm!("dsb ish", "isb", options(nostack, preserves_flags));
        }
    }

    fn needs_interrupts(&self) -> bool {
        false
    }
}
