//! RISC-V flushes one hart at a time. Firmware with the SBI's remote fence does so for all of them.

use core::arch::asm;

use spin::Once;

use super::{Format, Mmu, Stale, Tlb, VirtAddr};
use crate::PhysAddr;
use crate::paging::RiscVTypes;
use crate::platform::{Cpus, RiscV64};

const BASE: u64 = 0x10;
const PROBE_EXTENSION: u64 = 3;
const RFENCE: u64 = 0x5246_4e43;
const REMOTE_FENCE_I: u64 = 0;
const REMOTE_SFENCE_VMA: u64 = 1;
const PAGE_NUMBER: u64 = (1 << 44) - 1;

type FlushCache = unsafe fn(*const [u8]);

static TYPES: Once<(RiscVTypes, FlushCache)> = Once::new();

fn satp() -> u64 {
    let satp: u64;
    // SAFETY: reads a system register and changes nothing.
    unsafe { asm!("csrr {}, satp", out(reg) satp, options(nostack)) };
    satp
}

/// Returns the call's value, or its error code.
///
/// # Safety
///
/// The call changes nothing that Rust code can see.
unsafe fn sbi(extension: u64, function: u64, arguments: [u64; 4]) -> Result<u64, i64> {
    let (error, value): (i64, u64);
    // SAFETY: the fence publishes earlier stores, and the firmware keeps every other register.
    unsafe {
        asm!(
            "fence rw, rw",
            "ecall",
            inlateout("a0") arguments[0] => error,
            inlateout("a1") arguments[1] => value,
            in("a2") arguments[2],
            in("a3") arguments[3],
            in("a6") function,
            in("a7") extension,
            options(nostack),
        );
    }
    if error == 0 { Ok(value) } else { Err(error) }
}

/// The firmware's interrupts reach a hart that has masked the kernel's.
fn flush_all_harts(stale: Stale<'_>) {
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
    let has_code = matches!(stale, Stale::Code | Stale::Caches);
    for fence in [REMOTE_SFENCE_VMA, REMOTE_FENCE_I].into_iter().take(1 + usize::from(has_code)) {
        // SAFETY: only drops cached translations or instructions.
        if let Err(error) = unsafe { sbi(RFENCE, fence, [0, ALL, start, size]) } {
            panic!("the firmware refused a remote fence, with SBI error {error}");
        }
    }
}

/// A kernel that gives an [`interrupter`](Cpus::interrupter) makes no call of the firmware, and so
/// needs none.
// SAFETY: `sfence.vma` with `zero` for the ASID orders and drops entries of every address space. The
// firmware runs it on each hart, for a range that takes in all of `stale`.
unsafe impl<C: Cpus> Tlb for RiscV64<C> {
    fn flush_here(stale: Stale<'_>) {
        // SAFETY: only drops cached translations or instructions.
        unsafe {
            if matches!(stale, Stale::Code | Stale::Caches) {
                asm!("fence.i", options(nostack));
            }
            let Stale::Pages(pages) = stale else { return asm!("sfence.vma", options(nostack)) };
            for page in pages {
                asm!("sfence.vma {}, zero", in(reg) page.get(), options(nostack));
            }
        }
    }

    fn broadcast() -> Option<fn(Stale<'_>)> {
        // SAFETY: only asks whether the extension is there.
        let probe = || unsafe { sbi(BASE, PROBE_EXTENSION, [RFENCE, 0, 0, 0]) };
        let uses_firmware = C::interrupter().is_none() && probe().is_ok_and(|found| found != 0);
        uses_firmware.then_some(flush_all_harts)
    }

    fn caches_absent_pages() -> bool {
        true
    }
}

impl<C: Cpus> RiscV64<C> {
    /// Says that entries give the memory type, which supervisor mode cannot find out by itself. `flush_cache` does as
    /// [`Mmu::flush_cache`] says, for every hart's caches, with Zicbom's instructions or the vendor's.
    /// Call it once, before any page tables or
    /// processes are set up. Takes constant time.
    ///
    /// # Safety
    ///
    /// Every hart takes the type from those bits.
    pub unsafe fn use_memory_types(types: RiscVTypes, flush_cache: unsafe fn(*const [u8])) {
        TYPES.call_once(|| (types, flush_cache));
    }
}

/// Every process has ASID 0, so a load flushes that one.
// SAFETY: the fences after the write of `satp` drop what is not global, and the instructions that were fetched.
unsafe impl<C: Cpus> Mmu for RiscV64<C> {
    fn tables(_: VirtAddr) -> Option<(PhysAddr, Format)> {
        let format = match satp() >> 60 {
            8 => Format::SV39,
            9 => Format::SV48,
            10 => Format::SV57,
            _ => return None,
        };
        Some((Self::loaded(), TYPES.get().map_or(format, |&(types, _)| format.with_types(types))))
    }

    #[inline]
    fn loaded() -> PhysAddr {
        PhysAddr::new((satp() & PAGE_NUMBER) << 12)
    }

    unsafe fn load(root: PhysAddr, _: PhysAddr) {
        let satp = satp() >> 60 << 60 | root.get() >> 12;
        // SAFETY: the tables map all that is in use. The first fence orders the stores that made them.
        unsafe {
            asm!(
                "sfence.vma zero, {asid}", "csrw satp, {satp}", "sfence.vma zero, {asid}", "fence.i",
                satp = in(reg) satp, asid = in(reg) 0_u64, options(nostack),
            );
        }
    }

    unsafe fn sync_code(_: *const [u8]) -> bool {
        false
    }

    unsafe fn flush_cache(bytes: *const [u8]) -> bool {
        // SAFETY: the kernel's function needs only that the bytes are mapped, which they are.
        TYPES.get().inspect(|(_, flush)| unsafe { flush(bytes) });
        true
    }
}
