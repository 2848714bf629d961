//! How each architecture flushes its TLBs and caches, and loads its page tables.

#[cfg(target_arch = "aarch64")]
mod aarch64;
#[cfg(not(any(
    target_arch = "aarch64",
    target_arch = "riscv64",
    target_arch = "x86",
    target_arch = "x86_64"
)))]
mod other;
#[cfg(target_arch = "riscv64")]
mod riscv64;
#[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
mod x86;

#[cfg(all(feature = "x86_64-0_15", target_arch = "x86_64"))]
pub(crate) use self::x86::four_levels;
use super::{Format, Stale, VirtAddr};
use crate::PhysAddr;
use crate::platform::Platform;

/// A platform with an MMU. `X86_64`, `I686`, `AArch64` and `RiscV64` implement it, so only a platform of your
/// own has to.
///
/// # Safety
///
/// Each flush removes at least what it is given, under every address-space id, and comes after the
/// caller's earlier changes to the page tables.
pub unsafe trait Tlb: Platform + Send + Sync {
    /// Flushes the running CPU's TLB, in any context.
    fn flush_here(stale: Stale<'_>);

    /// A flush of every CPU that works while they have interrupts masked, and returns when it is done.
    /// This is asked once. By default there is none, and other CPUs are
    /// [interrupted](crate::platform::Cpus::interrupter).
    #[must_use]
    fn broadcast() -> Option<fn(Stale<'_>)> {
        None
    }

    /// The hardware's own number for the running CPU, if it has one. It is asked at each flush of a kernel
    /// that has counted one CPU, which panics if it has started a second without saying so.
    #[must_use]
    fn hardware_id() -> Option<u32> {
        None
    }

    /// Whether a TLB may remember that a page was absent, so that new pages need a flush too.
    #[must_use]
    fn caches_absent_pages() -> bool {
        false
    }
}

/// What processes, memory types and executable memory need from a platform. The four kernel platforms implement it.
/// Each function may be called in any context.
///
/// # Safety
///
/// Each function does what it says.
pub unsafe trait Mmu: Tlb {
    /// The top-level table through which the running CPU translates `address`, and its format. `None` if paging is off, or
    /// is set up in a way that has no format.
    #[must_use]
    fn tables(address: VirtAddr) -> Option<(PhysAddr, Format)>;

    /// The top-level table of the running CPU's lowest addresses, where processes live.
    #[must_use]
    fn loaded() -> PhysAddr;

    /// Translates those addresses through `root`. Afterwards the CPU holds no earlier translation of them that is not
    /// global, and fetches instructions afresh. `kernel` is a root with no process's pages, to use on the way.
    ///
    /// # Safety
    ///
    /// Interrupts are masked, and both roots map all that the kernel uses.
    unsafe fn load(root: PhysAddr, kernel: PhysAddr);

    /// As [`flush_here`](Tlb::flush_here), but it need reach only the process that is loaded.
    fn flush_process(stale: Stale<'_>) {
        Self::flush_here(stale);
    }

    /// Makes what has been written to `bytes` fit to be executed, at any address. Returns whether that is all; if not, a
    /// flush of [`Stale::Code`] follows on each CPU that may execute it.
    ///
    /// # Safety
    ///
    /// The bytes are mapped.
    unsafe fn sync_code(bytes: *const [u8]) -> bool;

    /// Writes back what any cache holds of `bytes`, and drops it. Returns whether that is all; if not, a flush of
    /// [`Stale::Caches`] follows on every CPU.
    ///
    /// # Safety
    ///
    /// The bytes are mapped, and the format has memory types.
    unsafe fn flush_cache(bytes: *const [u8]) -> bool;
}

/// The first address of each cache line, of `line` bytes, that `bytes` touches.
#[cfg(any(target_arch = "aarch64", target_arch = "x86", target_arch = "x86_64"))]
fn lines(bytes: *const [u8], line: usize) -> impl Iterator<Item = usize> {
    (bytes.addr() & !(line - 1)..bytes.addr() + bytes.len()).step_by(line)
}
