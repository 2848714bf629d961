//! Interrupt masking on x86, in 32-bit and in 64-bit mode.

use core::arch::asm;
use core::marker::PhantomData;

use super::{BootCpu, Cpus, Platform};

/// An x86-64 kernel in ring 0, with 4 KiB frames. Masks interrupts through the interrupt flag.
#[cfg(target_arch = "x86_64")]
#[derive(Debug)]
pub struct X86_64<C = BootCpu>(PhantomData<fn() -> C>);

/// A 32-bit x86 kernel in ring 0, on a Pentium Pro or later, with 4 KiB frames. Masks interrupts through the interrupt flag.
#[cfg(target_arch = "x86")]
#[derive(Debug)]
pub struct I686<C = BootCpu>(PhantomData<fn() -> C>);

#[cfg(target_arch = "x86")]
pub(crate) use I686 as Pc;
#[cfg(target_arch = "x86_64")]
pub(crate) use X86_64 as Pc;

/// What CR0, CR3 and CR4 say about paging.
pub(crate) mod control_registers {
    use core::arch::asm;

    use crate::PhysAddr;

    pub(crate) const PAE: usize = 1 << 5;
    #[cfg(target_arch = "x86_64")]
    pub(crate) const FIVE_LEVELS: usize = 1 << 12;
    #[cfg(target_arch = "x86")]
    pub(crate) const PAGES_4M: usize = 1 << 4;

    #[cfg(target_arch = "x86")]
    pub(crate) fn is_paging() -> bool {
        let cr0: usize;
        // SAFETY: only reads CR0.
        unsafe { asm!("mov {}, cr0", out(reg) cr0, options(nostack, preserves_flags)) };
        cr0 >> 31 != 0
    }

    #[inline]
    pub(crate) fn cr4() -> usize {
        let cr4: usize;
        // SAFETY: only reads CR4.
        unsafe { asm!("mov {}, cr4", out(reg) cr4, options(nostack, preserves_flags)) };
        cr4
    }

    /// The top-level table. PAE's has four entries, and need not start on a page.
    #[inline]
    pub(crate) fn root() -> PhysAddr {
        let cr3: usize;
        // SAFETY: only reads CR3.
        unsafe { asm!("mov {}, cr3", out(reg) cr3, options(nostack, preserves_flags)) };
        let align = if cfg!(target_arch = "x86") && cr4() & PAE != 0 { 32 } else { 4096 };
        PhysAddr::new(cr3 as u64 & ((1 << 52) - align))
    }
}

#[inline]
fn interrupts_enabled() -> bool {
    const INTERRUPT_FLAG: usize = 1 << 9;
    let flags: usize;
    // SAFETY: reads the flags through the stack and changes nothing.
    unsafe {
        #[cfg(target_arch = "x86")]
        asm!("pushfd", "pop {}", out(reg) flags, options(nomem, preserves_flags));
        #[cfg(target_arch = "x86_64")]
        asm!("pushfq", "pop {}", out(reg) flags, options(nomem, preserves_flags));
    }
    flags & INTERRUPT_FLAG != 0
}

// SAFETY: `cli` keeps handlers off this CPU, and `SMP` is set for the others.
unsafe impl<C: Cpus> Platform for Pc<C> {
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
        use control_registers::*;
        let decode = |entry: u64| (entry & 1 != 0, entry & 0x80 != 0, entry);
        #[cfg(target_arch = "x86_64")]
        let top = (root().get(), if cr4() & FIVE_LEVELS == 0 { 4 } else { 5 });
        #[cfg(target_arch = "x86")]
        let top = {
            let (root, address) = (root().get(), address as u64);
            let short = |at: u64| read(at & !7).map(|it| it >> (at % 8 * 8) & 0xffff_ffff);
            if !is_paging() {
                // Nothing faults.
                return true;
            } else if cr4() & PAE == 0 {
                return match short(root + 4 * (address >> 22)).map(decode) {
                    Some((true, true, _)) if cr4() & PAGES_4M != 0 => true,
                    Some((true, _, table)) => short((table & !0xfff) + 4 * (address >> 12 & 1023))
                        .is_some_and(|entry| decode(entry).0),
                    _ => false,
                };
            }
            match read(root + 8 * (address >> 30)).map(decode) {
                Some((true, _, directory)) => (directory, 2),
                _ => return false,
            }
        };
        super::reaches_page(address, top, read, decode)
    }
}
