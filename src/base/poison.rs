//! The `poison` feature: free memory holds a pattern, which is checked when it is handed out again.
//! The `debug` feature uses the same pattern, in its quarantine and in free frames.

use core::ptr::NonNull;

pub(crate) const ENABLED: bool = cfg!(feature = "poison");
pub(crate) const IN_FRAMES: bool = ENABLED || cfg!(feature = "debug");

/// Repeated, it is neither a small number nor an aligned or canonical address.
pub(crate) const PATTERN: u8 = 0xdf;

/// Does nothing without the feature.
///
/// # Safety
///
/// The caller may write `len` bytes at `start`.
#[inline]
pub(crate) unsafe fn fill(start: NonNull<u8>, len: usize) {
    if ENABLED {
        // SAFETY: those are the bytes that the caller may write.
        unsafe { start.write_bytes(PATTERN, len) };
    }
}

/// As [`first_other`] for the pattern, and without the feature `None`.
///
/// # Safety
///
/// As for `first_other`, if the feature is on.
#[inline]
pub(crate) unsafe fn first_damage(start: NonNull<u8>, len: usize) -> Option<usize> {
    // SAFETY: the bytes are read only with the feature on, and then they are readable and have been filled.
    ENABLED.then(|| unsafe { first_other::<PATTERN>(start, len) }).flatten()
}

/// The address of the first byte that is not `BYTE`.
///
/// # Safety
///
/// The caller may read `len` bytes at `start`, and they were filled.
#[inline]
pub(crate) unsafe fn first_other<const BYTE: u8>(start: NonNull<u8>, len: usize) -> Option<usize> {
    // SAFETY: the bytes are readable and initialised.
    let bytes = unsafe { NonNull::slice_from_raw_parts(start, len).as_ref() };
    // Slices compare through `memcmp`, which is quick even in a debug build. All bytes are alike if they equal their
    // neighbours.
    let (&first, rest) = bytes.split_first()?;
    if first == BYTE && *rest == bytes[..rest.len()] {
        return None;
    }
    bytes.iter().position(|&byte| byte != BYTE).map(|index| start.addr().get() + index)
}
