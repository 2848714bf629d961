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

#[inline]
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

    #[cfg(feature = "debug")]
    fn is_mapped(address: usize, _: &dyn Fn(u64) -> Option<u64>) -> bool {
        let result: u64 = Self::masked(|| {
            let result;
            // SAFETY: has the MMU translate the address for this exception level, which never faults, and puts the register
            // for the result back.
            unsafe {
                asm!(
                    "mrs {earlier}, par_el1", "mrs {result}, CurrentEL", "tbnz {result}, #3, 2f",
                    "at s1e1r, {address}", "b 3f", "2: at s1e2r, {address}",
                    "3: isb", "mrs {result}, par_el1", "msr par_el1, {earlier}",
                    address = in(reg) address, earlier = out(reg) _, result = out(reg) result, options(nomem, nostack),
                );
            }
            result
        });
        result & 1 == 0
    }
}
