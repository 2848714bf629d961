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
}
