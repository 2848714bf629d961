//! Interrupt masking on x86-64.

use core::arch::asm;
use core::marker::PhantomData;

use super::{BootCpu, Cpus, Platform};

/// An x86-64 kernel in ring 0, with 4 KiB frames. Masks interrupts through the interrupt flag.
#[derive(Debug)]
pub struct X86_64<C = BootCpu>(PhantomData<fn() -> C>);

#[inline(always)]
fn interrupts_enabled() -> bool {
    const INTERRUPT_FLAG: u64 = 1 << 9;
    let flags: u64;
    // SAFETY: reads RFLAGS through the stack and changes nothing.
    unsafe { asm!("pushfq", "pop {}", out(reg) flags, options(nomem, preserves_flags)) };
    flags & INTERRUPT_FLAG != 0
}

// SAFETY: `cli` keeps handlers off this CPU, and `SMP` is set for the others.
unsafe impl<C: Cpus> Platform for X86_64<C> {
    type Cpus = C;

    #[inline(always)]
    fn masked<R>(work: impl FnOnce() -> R) -> R {
        let enabled = interrupts_enabled();
        // SAFETY: only masks interrupts. Without `nomem`, no access moves across it.
        unsafe { asm!("cli", options(nostack)) };
        let result = work();
        if enabled {
            // SAFETY: restores the state that the caller had.
            unsafe { asm!("sti", options(nostack)) };
        }
        result
    }

    #[inline]
    fn may_block() -> bool {
        interrupts_enabled() && C::may_block()
    }

    #[cfg(feature = "debug")]
    fn is_mapped(address: usize, read: &dyn Fn(u64) -> Option<u64>) -> bool {
        const FIVE_LEVELS: u64 = 1 << 12;
        let (root, control): (u64, u64);
        // SAFETY: reads two control registers and changes nothing.
        unsafe {
            asm!("mov {}, cr3", "mov {}, cr4", out(reg) root, out(reg) control, options(nomem, nostack))
        };
        let levels = if control & FIVE_LEVELS == 0 { 4 } else { 5 };
        super::reaches_page(address, (root, levels), read, |entry| {
            (entry & 1 != 0, entry & 0x80 != 0, entry)
        })
    }
}
