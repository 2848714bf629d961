//! Hints to the compiler, the CPU and the tests, which change no result.

/// Such a target gets the smallest records.
pub(crate) const MAY_BE_BOARD: bool = !cfg!(any(target_pointer_width = "64", target_arch = "x86"));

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
    // SAFETY: this one never faults either, and changes only the caches.
    unsafe {
        core::arch::asm!("prfm pstl1keep, [{}]", in(reg) address, options(nomem, nostack, preserves_flags));
    }
    let _ = address;
}

/// Marks one look at a block, a section or a descriptor, for the tests that bound the work under a lock.
#[inline]
pub(crate) fn step() {
    #[cfg(all(test, not(loom)))]
    STEPS.set(STEPS.get() + 1);
}

#[cfg(all(test, not(loom)))]
std::thread_local!(pub(crate) static STEPS: core::cell::Cell<u64> = const { core::cell::Cell::new(0) });
