//! Interrupt masking on AArch64.

use core::arch::asm;
use core::marker::PhantomData;

use super::{BootCpu, Cpus, Platform};

/// An AArch64 kernel at EL1 or EL2. Masks IRQs and FIQs through `DAIF`. `FRAME_SIZE` is the
/// translation granule: 4, 16 or 64 KiB.
///
/// Spin locks need the MMU and caches on; until then use [`Local`](super::Local).
#[derive(Debug)]
pub struct AArch64<C = BootCpu, const FRAME_SIZE: usize = 4096>(PhantomData<fn() -> C>);

#[inline(always)]
fn daif() -> u64 {
    let masks: u64;
    // SAFETY: reads a system register and changes nothing.
    unsafe { asm!("mrs {}, daif", out(reg) masks, options(nomem, nostack, preserves_flags)) };
    masks
}

// SAFETY: the I and F masks keep handlers off this CPU, and `SMP` is set for the others.
unsafe impl<C: Cpus, const FRAME_SIZE: usize> Platform for AArch64<C, FRAME_SIZE> {
    type Cpus = C;
    const FRAME_SIZE: usize = FRAME_SIZE;

    #[inline(always)]
    fn masked<R>(work: impl FnOnce() -> R) -> R {
        let earlier = daif();
        // SAFETY: only masks interrupts. Without `nomem`, no access moves across it.
        unsafe { asm!("msr daifset, #3", options(nostack, preserves_flags)) };
        let result = work();
        // SAFETY: restores the state that the caller had.
        unsafe { asm!("msr daif, {}", in(reg) earlier, options(nostack, preserves_flags)) };
        result
    }

    #[inline]
    fn may_block() -> bool {
        const IRQ_MASK: u64 = 1 << 7;
        daif() & IRQ_MASK == 0 && C::may_block()
    }
}
