//! Hints to the compiler and the CPU, which change nothing but speed.

/// Marks the branch that calls it as rare, so that the other one falls through.
#[cold]
#[inline]
pub(crate) const fn cold_path() {}

/// Starts to load the cache line at any address at all, where the architecture can.
#[inline(always)]
pub(crate) fn prefetch(address: usize) {
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    // SAFETY: the instruction never faults, and changes nothing that a program can see.
    unsafe {
        core::arch::asm!("prefetcht0 [{}]", in(reg) address, options(nomem, nostack, preserves_flags));
    }
    #[cfg(all(target_arch = "aarch64", not(miri)))]
    // SAFETY: likewise.
    unsafe {
        core::arch::asm!("prfm pstl1keep, [{}]", in(reg) address, options(nomem, nostack, preserves_flags));
    }
    let _ = address;
}
