//! AArch64's hardware broadcasts a flush to every CPU of the inner shareable domain.

use core::arch::asm;

use super::{Format, Mmu, Stale, Tlb, VirtAddr, lines};
use crate::PhysAddr;
use crate::platform::{AArch64, Cpus};

/// The operand's higher bits are hints about the level.
const PAGE_NUMBER: u64 = (1 << 44) - 1;
const TABLE: u64 = (1 << 48) - 2;
const ASID: u64 = 0xffff << 48;

macro_rules! read {
    ($register:literal) => {{
        let value: u64;
        // SAFETY: reads a system register and changes nothing.
        unsafe { asm!(concat!("mrs {}, ", $register), out(reg) value, options(nostack, preserves_flags)) };
        value
    }};
}

fn is_at_el2() -> bool {
    read!("currentel") >> 2 == 2
}

/// The id that tags the running CPU's translations, in the bits where a flush takes it.
fn asid() -> u64 {
    const IS_IN_TTBR1: u64 = 1 << 22;
    ASID & if read!("tcr_el1") & IS_IN_TTBR1 == 0 { read!("ttbr0_el1") } else { read!("ttbr1_el1") }
}

/// The shortest line of the data caches.
fn data_line() -> usize {
    4 << (read!("ctr_el0") >> 16 & 0xf)
}

/// On the Cortex-A76 and many later cores, the `dsb` after a flush may end before another CPU's store
/// through an old translation does (Arm's erratum 4193800, Linux's `ARM64_ERRATUM_4118414`). One more
/// flush, of any page, and one more `dsb` complete it.
fn flush_all_cpus(stale: Stale<'_>) {
    // SAFETY: only barriers, and the dropping of cached translations.
    unsafe {
        asm!("dsb ishst", options(nostack, preserves_flags));
        // The instructions for EL1 reach EL2's own translations only if that is a host.
        if is_at_el2() {
            asm!("tlbi alle2is", "dsb ish", "tlbi vale2is, xzr", options(nostack, preserves_flags));
        } else {
            if let Stale::Pages(pages) = stale {
                for number in pages.iter().map(|page| page.get() >> 12 & PAGE_NUMBER) {
                    asm!("tlbi vaae1is, {}", in(reg) number, options(nostack, preserves_flags));
                }
            } else {
                asm!("tlbi vmalle1is", options(nostack, preserves_flags));
            }
            asm!("dsb ish", "tlbi vale1is, xzr", options(nostack, preserves_flags));
        }
        asm!("dsb ish", "isb", options(nostack, preserves_flags));
    }
}

// SAFETY: the first `dsb` publishes the entries, each flush takes in every ASID, and the last `dsb`
// waits for all CPUs.
unsafe impl<C: Cpus, const FRAME_SIZE: usize> Tlb for AArch64<C, FRAME_SIZE> {
    fn flush_here(stale: Stale<'_>) {
        flush_all_cpus(stale);
    }

    fn broadcast() -> Option<fn(Stale<'_>)> {
        Some(flush_all_cpus)
    }
}

/// For EL1. Every process has the ASID that the kernel was running with, so a load flushes that one.
// SAFETY: each sequence is that of Arm's reference manual: D8.17 for the TLB, and B2.7.4 for the caches.
unsafe impl<C: Cpus, const FRAME_SIZE: usize> Mmu for AArch64<C, FRAME_SIZE> {
    fn tables(address: VirtAddr) -> Option<(PhysAddr, Format)> {
        const IS_OFF: u64 = 1 << 7;
        const HAS_52_BITS: u64 = 1 << 59;
        (!is_at_el2() && read!("sctlr_el1") & 1 != 0 && FRAME_SIZE == 4096).then_some(())?;
        let control = read!("tcr_el1");
        // Each half has its own code for the 4 KiB granule.
        let (half, granule, root) = match address.get() >> 55 & 1 {
            0 => (control, 0, read!("ttbr0_el1")),
            _ => (control >> 16, 2, read!("ttbr1_el1")),
        };
        (half & IS_OFF == 0 && half >> 14 & 3 == granule && control & HAS_52_BITS == 0)
            .then_some(())?;
        let mut format = Format::aarch64(64 - (half & 63) as u32, read!("mair_el1"))?;
        format.breaks_to_split = read!("id_aa64mmfr2_el1") >> 52 & 0xf < 2;
        Some((PhysAddr::new(root & TABLE), format))
    }

    #[inline]
    fn loaded() -> PhysAddr {
        PhysAddr::new(read!("ttbr0_el1") & TABLE)
    }

    unsafe fn load(root: PhysAddr, kernel: PhysAddr) {
        let (id, kept) = (asid(), read!("ttbr0_el1") & ASID);
        // SAFETY: both roots map all that is in use. The flush lies between them, so no TLB holds two processes at once.
        unsafe {
            asm!(
                "dsb ish", "msr ttbr0_el1, {}", "isb", "tlbi aside1, {}", "dsb nsh", "msr ttbr0_el1, {}", "isb",
                in(reg) kernel.get() | kept, in(reg) id, in(reg) root.get() | kept,
                options(nostack, preserves_flags),
            );
        }
    }

    fn flush_process(stale: Stale<'_>) {
        let id = asid();
        // SAFETY: only barriers, and the dropping of this CPU's cached translations.
        unsafe {
            asm!("dsb ishst", options(nostack, preserves_flags));
            if let Stale::Pages(pages) = stale {
                for number in pages.iter().map(|page| page.get() >> 12 & PAGE_NUMBER) {
                    asm!("tlbi vaae1, {}", in(reg) number, options(nostack, preserves_flags));
                }
            } else {
                asm!("tlbi aside1, {}", in(reg) id, options(nostack, preserves_flags));
            }
            asm!("dsb nsh", "isb", options(nostack, preserves_flags));
        }
    }

    /// The instruction caches are emptied whole, since some are indexed by the virtual address.
    unsafe fn sync_code(bytes: *const [u8]) -> bool {
        let lines = lines(bytes, data_line());
        // SAFETY: the bytes are mapped, and keep their values.
        unsafe {
            lines.for_each(|it| asm!("dc cvau, {}", in(reg) it, options(nostack, preserves_flags)));
            asm!("dsb ish", "ic ialluis", "dsb ish", "isb", options(nostack, preserves_flags));
        }
        true
    }

    unsafe fn flush_cache(bytes: *const [u8]) -> bool {
        let lines = lines(bytes, data_line());
        // SAFETY: the bytes are mapped, and keep their values.
        unsafe {
            asm!("dsb sy", options(nostack, preserves_flags));
            lines
                .for_each(|it| asm!("dc civac, {}", in(reg) it, options(nostack, preserves_flags)));
            asm!("dsb sy", options(nostack, preserves_flags));
        }
        true
    }
}
