//! x86 flushes one CPU at a time, in the same way in 32-bit and in 64-bit mode (Intel's manual, volume 3, section 4.10.4).

use core::arch::asm;
#[cfg(target_arch = "x86")]
use core::arch::x86::{__cpuid, CpuidResult};
#[cfg(target_arch = "x86_64")]
use core::arch::x86_64::{__cpuid, CpuidResult};
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU32};

use super::{Format, Mmu, Stale, Tlb, VirtAddr, lines};
use crate::PhysAddr;
use crate::platform::control_registers::{self, cr4};
use crate::platform::{Cpus, Pc, Platform};

const GLOBAL_PAGES: usize = 1 << 7;
const PCIDS: usize = 1 << 17;

/// Entry 1 of the PAT is write-combining.
static COMBINES: AtomicBool = AtomicBool::new(false);

/// What a CPU may lack, by its bit in EDX: of `cpuid`'s first leaf for the first two, and else of its first extended one.
#[derive(Clone, Copy)]
enum Feature {
    AttributeTable = 16,
    LineFlush = 19,
    NoExecute = 20,
    #[cfg(target_arch = "x86_64")]
    Pages1G = 26,
}

/// The answer is kept, because a hypervisor traps `cpuid`.
fn has(feature: Feature) -> bool {
    const EXTENDED: u32 = 0x8000_0000;
    const BASIC_BITS: u32 = (1 << Feature::NoExecute as u32) - 1;
    /// Never zero once it is known.
    static FEATURES: AtomicU32 = AtomicU32::new(0);
    if FEATURES.load(Relaxed) == 0 {
        let has_leaf = (EXTENDED + 1..EXTENDED + 0x1_0000).contains(&cpuid(EXTENDED).eax);
        let extended = if has_leaf { cpuid(EXTENDED + 1).edx } else { 0 };
        FEATURES.store(1 | cpuid(1).edx & BASIC_BITS | extended & !BASIC_BITS, Relaxed);
    }
    FEATURES.load(Relaxed) >> feature as u32 & 1 != 0
}

fn read_msr(register: u32) -> u64 {
    let (low, high): (u32, u32);
    // SAFETY: only reads a register that the CPU has said it has.
    unsafe {
        asm!("rdmsr", in("ecx") register, out("eax") low, out("edx") high, options(nostack, preserves_flags))
    };
    u64::from(high) << 32 | u64::from(low)
}

fn cpuid(leaf: u32) -> CpuidResult {
    // SAFETY: every such CPU has the instruction, which answers for any leaf.
    #[allow(unused_unsafe, reason = "`__cpuid` is unsafe in the oldest supported compiler")]
    unsafe {
        __cpuid(leaf)
    }
}

/// The format of the `x86_64` crate's tables on this CPU. It needs no privilege.
#[cfg(all(feature = "x86_64-0_15", target_arch = "x86_64"))]
pub(crate) fn four_levels() -> Format {
    Format::x86_64(false, has(Feature::Pages1G)).on_x86(true, COMBINES.load(Relaxed))
}

impl<C: Cpus> Pc<C> {
    /// Makes entry 1 of this CPU's page attribute table write-combining, as Linux does. Call it on each CPU as that starts,
    /// and on the first before any page tables or processes are set up. Without it, a framebuffer is write-combining only if
    /// the firmware's range registers say so, and is otherwise uncached. On a CPU without that table it does nothing.
    ///
    /// # Safety
    ///
    /// Every CPU calls it before it uses a framebuffer's mapping, and no page is mapped as write-through.
    pub unsafe fn enable_write_combining() {
        const PAT: u32 = 0x277;
        if !has(Feature::AttributeTable) {
            return;
        }
        let table = read_msr(PAT) & !0xff00 | 0x0100;
        // SAFETY: no page has that entry yet, so no cache or TLB holds anything of its old type.
        unsafe {
            asm!("wrmsr", in("ecx") PAT, in("eax") table as u32, in("edx") (table >> 32) as u32, options(nostack, preserves_flags))
        };
        COMBINES.store(true, Relaxed);
    }
}

/// Uses `invlpg` for single pages, a reload of CR3 for an address space, and a toggle of CR4.PGE for
/// global pages. With PCIDs enabled it always does the last, which reaches them all.
// SAFETY: each arm removes at least what it is asked to. No `asm!` here has `nomem`, so stores to the
// tables stay before it, and each of these instructions serializes.
unsafe impl<C: Cpus> Tlb for Pc<C> {
    fn flush_here(stale: Stale<'_>) {
        // A handler that changed CR3 or CR4 between a read and its write would be overwritten.
        Self::masked(|| {
            let cr4 = cr4();
            let tagged = cr4 & PCIDS != 0;
            match stale {
                Stale::Pages(pages) if !tagged => {
                    for page in pages {
                        // SAFETY: only drops a cached translation.
                        unsafe {
                            asm!("invlpg [{}]", in(reg) page.get() as usize, options(nostack))
                        };
                    }
                }
                // SAFETY: writes back the value that CR3 has.
                Stale::AddressSpace if !tagged => unsafe {
                    asm!("mov {0}, cr3", "mov cr3, {0}", out(reg) _, options(nostack));
                },
                // SAFETY: any change of PGE empties the TLB and reads PAE's top level again, and the second write restores CR4.
                _ => unsafe {
                    let toggled = cr4 ^ GLOBAL_PAGES;
                    asm!("mov cr4, {}", "mov cr4, {}", in(reg) toggled, in(reg) cr4, options(nostack));
                },
            }
            if stale == Stale::Caches {
                // SAFETY: writes back all that this CPU caches, which changes no value.
                unsafe { asm!("wbinvd", options(nostack, preserves_flags)) };
            }
        });
    }

    /// The initial APIC id.
    fn hardware_id() -> Option<u32> {
        Some(cpuid(1).ebx >> 24)
    }
}

// SAFETY: a load of CR3 drops what is not global, and serializes. Instruction fetches see all stores.
unsafe impl<C: Cpus> Mmu for Pc<C> {
    fn tables(_: VirtAddr) -> Option<(PhysAddr, Format)> {
        const EFER: u32 = 0xc000_0080;
        let is_pae = cr4() & control_registers::PAE != 0;
        #[cfg(target_arch = "x86_64")]
        let format =
            Format::x86_64(cr4() & control_registers::FIVE_LEVELS != 0, has(Feature::Pages1G));
        #[cfg(target_arch = "x86")]
        let format = match control_registers::is_paging() {
            false => return None,
            // Another CPU could see half of an entry.
            true if is_pae && cfg!(not(target_has_atomic = "64")) => return None,
            true if is_pae => Format::I686_PAE,
            true if cr4() & control_registers::PAGES_4M != 0 => Format::I686,
            true => Format::I686.without_huge_pages(),
        };
        let no_execute = is_pae && has(Feature::NoExecute) && read_msr(EFER) >> 11 & 1 != 0;
        Some((Self::loaded(), format.on_x86(no_execute, COMBINES.load(Relaxed))))
    }

    #[inline]
    fn loaded() -> PhysAddr {
        control_registers::root()
    }

    #[inline]
    unsafe fn load(root: PhysAddr, _: PhysAddr) {
        // SAFETY: the tables map all that is in use.
        unsafe {
            asm!("mov cr3, {}", in(reg) root.get() as usize, options(nostack, preserves_flags))
        };
    }

    unsafe fn sync_code(_: *const [u8]) -> bool {
        true
    }

    /// `clflush` reaches every CPU's caches. Without it there is only `wbinvd`, which each CPU must run for itself.
    unsafe fn flush_cache(bytes: *const [u8]) -> bool {
        if !has(Feature::LineFlush) {
            return false;
        }
        // SAFETY: the bytes are mapped, and keep their values. No CPU with `clflush` has shorter lines.
        unsafe {
            asm!("mfence", options(nostack, preserves_flags));
            lines(bytes, 64)
                .for_each(|it| asm!("clflush [{}]", in(reg) it, options(nostack, preserves_flags)));
            asm!("mfence", options(nostack, preserves_flags));
        }
        true
    }
}
