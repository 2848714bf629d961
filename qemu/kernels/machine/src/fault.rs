//! Accesses that may fault, to find out what the MMU really does.
//!
//! Each architecture has a load and a store function whose first instruction makes the access. A
//! fault there resumes in a function that returns `false` in their place.

use crate::arch;

/// The word at `address`, or `None` if reading it faults.
///
/// # Safety
///
/// If `address` is mapped, it is aligned and reading it disturbs nothing.
pub unsafe fn try_read(address: u64) -> Option<u64> {
    let mut value = 0;
    // SAFETY: the caller's promise.
    unsafe { arch::load(address, &mut value) }.then_some(value)
}

/// Writes a word, and returns `false` if that faults.
///
/// # Safety
///
/// If `address` is mapped and writable, it is aligned and the caller's to write.
#[must_use]
pub unsafe fn try_write(address: u64, value: u64) -> bool {
    // SAFETY: the caller's promise.
    unsafe { arch::store(address, value) }
}

/// Where to resume after a page fault at instruction `pc`.
pub(crate) fn resume_after(pc: usize, address: u64) -> usize {
    let expected = [arch::load as *const (), arch::store as *const ()].map(<*const ()>::addr);
    assert!(expected.contains(&pc), "page fault on {address:#x} at instruction {pc:#x}");
    (arch::refused as *const ()).addr()
}
