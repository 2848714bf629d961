//! Failing one call on purpose, for a kernel's tests of its own error paths.
//!
//! The `stress` feature would turn the fast paths off, and so need a library of its own. This counts the kernel's calls
//! instead, for one load in each.

use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use crate::status::*;

/// The number of the call that is to fail; 0 for none.
static NTH: AtomicUsize = AtomicUsize::new(0);

/// Makes the nth allocating call from now fail for want of memory, on whichever CPU; 0 for none. That call
/// changes nothing, and reaches no hook. Returns how many calls the last setting had left, so 0 if it struck.
///
/// These count: the malloc family but for a free, fw_vmalloc, fw_process_fork, fw_process_map, fw_process_fault,
/// a break that grows, and all that make an object or are named for `alloc`, `create` or `fw_map`.
///
/// Handler: yes.
#[unsafe(no_mangle)]
pub extern "C" fn fw_fail_nth(nth: usize) -> usize {
    NTH.swap(nth, Relaxed)
}

/// Counts an allocating call, and refuses it if it is the one.
#[inline(always)]
pub(crate) fn count_call() -> Result<()> {
    #[cold]
    fn strikes() -> bool {
        NTH.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)) == Ok(1)
    }

    if NTH.load(Relaxed) != 0 && strikes() { Err(FW_NO_MEMORY) } else { Ok(()) }
}

/// As [`answer`], for an allocating call.
///
/// # Safety
///
/// As for `answer`.
#[inline(always)]
pub(crate) unsafe fn allocate<T>(out: *mut T, work: impl FnOnce() -> Result<T>) -> fw_status {
    // SAFETY: `out` can be written unless it is null or misaligned, which `answer` checks.
    unsafe { answer(out, || count_call().and_then(|()| work())) }
}
