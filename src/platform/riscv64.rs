//! Interrupt masking on 64-bit RISC-V.

use core::arch::asm;
use core::marker::PhantomData;

use super::{BootCpu, Cpus, Platform};

/// A 64-bit RISC-V kernel in supervisor mode, with 4 KiB frames. Masks interrupts through
/// `sstatus.SIE`.
#[derive(Debug)]
pub struct RiscV64<C = BootCpu>(PhantomData<fn() -> C>);

const SIE: usize = 1 << 1;

// SAFETY: clearing SIE keeps handlers off this hart, and `SMP` is set for the others.
unsafe impl<C: Cpus> Platform for RiscV64<C> {
    type Cpus = C;

    #[inline(always)]
    fn masked<R>(work: impl FnOnce() -> R) -> R {
        let earlier: usize;
        // SAFETY: only masks interrupts. Without `nomem`, no access moves across it.
        unsafe { asm!("csrrci {}, sstatus, {}", out(reg) earlier, const SIE, options(nostack)) };
        let result = work();
        // SAFETY: restores the state that the caller had.
        unsafe { asm!("csrs sstatus, {}", in(reg) earlier & SIE, options(nostack)) };
        result
    }

    #[inline]
    fn may_block() -> bool {
        let status: usize;
        // SAFETY: reads a system register and changes nothing.
        unsafe { asm!("csrr {}, sstatus", out(reg) status, options(nomem, nostack)) };
        status & SIE != 0 && C::may_block()
    }

    #[cfg(feature = "debug")]
    fn is_mapped(address: usize, read: &dyn Fn(u64) -> Option<u64>) -> bool {
        let satp: u64;
        // SAFETY: reads a system register and changes nothing.
        unsafe { asm!("csrr {}, satp", out(reg) satp, options(nomem, nostack)) };
        // Modes 8 to 10 have three to five levels. A page that is not marked readable and accessed may fault.
        let decode =
            |entry: u64| (entry & 0xf == 1 || entry & 0x53 == 0x43, entry & 0xe != 0, entry << 2);
        let levels = (satp >> 60) as u32;
        levels >= 8 && super::reaches_page(address, (satp << 12, levels - 5), read, decode)
    }
}
