//! RISC-V's flush of every hart, which the firmware carries out.

use core::arch::asm;

use super::{Flush, Stale, VirtAddr};

/// Flushes the TLBs of all harts through the SBI's remote fence, in any context. The firmware's
/// interrupts reach a hart that has masked the kernel's.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct SbiTlb;

impl SbiTlb {
    /// Constant time.
    ///
    /// # Safety
    ///
    /// The code runs in supervisor mode, over firmware whose RFENCE extension returns only when the
    /// harts have fenced, as OpenSBI's does.
    #[must_use]
    pub const unsafe fn new() -> Self {
        Self
    }
}

// SAFETY: the firmware fences every hart, for a range that takes in all of `stale`.
unsafe impl Flush for SbiTlb {
    /// # Panics
    ///
    /// If the firmware refuses.
    fn flush(&mut self, stale: Stale<'_>) {
        const RFENCE: u64 = 0x5246_4e43;
        const REMOTE_SFENCE_VMA: u64 = 1;
        /// As the first hart or as a length.
        const ALL: u64 = u64::MAX;
        /// The firmware fences a range page by page.
        const LONGEST_RANGE: u64 = 64 * 4096;

        let pages: &[VirtAddr] = if let Stale::Pages(pages) = stale { pages } else { &[] };
        let (start, size) = match (pages.iter().min(), pages.iter().max()) {
            (Some(first), Some(last)) if last.get() - first.get() < LONGEST_RANGE => {
                (first.get(), last.get() - first.get() + 4096)
            }
            _ => (0, ALL),
        };
        let error: isize;
        // SAFETY: the fence publishes the changed entries, and the call only drops cached ones.
        unsafe {
            asm!(
                "fence rw, rw",
                "ecall",
                inlateout("a0") 0_isize => error,
                inlateout("a1") ALL => _,
                in("a2") start,
                in("a3") size,
                in("a6") REMOTE_SFENCE_VMA,
                in("a7") RFENCE,
                options(nostack),
            );
        }
        assert!(error == 0, "the firmware refused a remote fence, with SBI error {error}");
    }

    fn needs_interrupts(&self) -> bool {
        false
    }
}
