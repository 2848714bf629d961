//! The `poison` feature: free memory holds a pattern, which is checked when it is handed out again.
//! Without the feature nothing here does anything.

use core::ptr::NonNull;

pub(crate) const ENABLED: bool = cfg!(feature = "poison");

/// Repeated, it is neither a small number nor an aligned or canonical address.
const PATTERN: u8 = 0xdf;

/// # Safety
///
/// The caller may write `len` bytes at `start`.
#[inline(always)]
pub(crate) unsafe fn fill(start: NonNull<u8>, len: usize) {
    if ENABLED {
        // SAFETY: the caller's promise.
        unsafe { start.write_bytes(PATTERN, len) };
    }
}

/// The address of the first byte that no longer holds the pattern.
///
/// # Safety
///
/// The caller may read `len` bytes at `start`, and they were filled.
#[inline(always)]
pub(crate) unsafe fn first_damage(start: NonNull<u8>, len: usize) -> Option<usize> {
    if !ENABLED {
        return None;
    }
    // SAFETY: the caller's promise.
    let bytes = unsafe { NonNull::slice_from_raw_parts(start, len).as_ref() };
    // Slices compare through `memcmp`, which is quick even in the debug builds that use this feature.
    const INTACT: &[u8] = &[PATTERN; 256];
    let piece = bytes.chunks(INTACT.len()).find(|&piece| piece != &INTACT[..piece.len()])?;
    piece.iter().position(|&byte| byte != PATTERN).map(|index| piece.as_ptr().addr() + index)
}
