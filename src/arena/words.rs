//! Zeroing and copying blocks, which are aligned to whole words.
//!
//! On a board these are plain loops, since the general routines would add 1 KiB of flash for the
//! sake of odd addresses. The accesses are volatile only so that the compiler leaves them loops.

use core::mem::MaybeUninit;
use core::ptr::NonNull;

const ON_BOARD: bool = cfg!(all(target_pointer_width = "32", target_os = "none"));

/// # Safety
///
/// The caller may write `len` bytes at `start`, and both are multiples of 4.
#[inline(always)]
pub(super) unsafe fn zero(start: NonNull<u8>, len: usize) {
    // SAFETY: the caller's promise.
    unsafe { if ON_BOARD { zero_words(start, len) } else { start.write_bytes(0, len) } }
}

/// # Safety
///
/// As for `copy_nonoverlapping`, and both pointers are aligned to 4.
#[inline(always)]
pub(super) unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        if ON_BOARD { copy_words(from, to, len) } else { from.copy_to_nonoverlapping(to, len) }
    }
}

#[inline(never)]
unsafe fn zero_words(start: NonNull<u8>, mut len: usize) {
    while len != 0 {
        len -= 4;
        // SAFETY: the word is one of those given to `zero`.
        unsafe { start.add(len).cast::<u32>().write_volatile(0) };
    }
}

#[inline(always)]
unsafe fn copy_words(from: *const u8, to: *mut u8, mut len: usize) {
    #[inline(always)]
    unsafe fn copy_one<T>(from: *const u8, to: *mut u8) {
        // SAFETY: it is a part of what was given to `copy`.
        unsafe { to.cast::<MaybeUninit<T>>().write_volatile(from.cast::<MaybeUninit<T>>().read()) }
    }
    // SAFETY: `len` only counts down, and words are copied once it is a multiple of 4.
    unsafe {
        while !len.is_multiple_of(4) {
            len -= 1;
            copy_one::<u8>(from.add(len), to.add(len));
        }
        while len != 0 {
            len -= 4;
            copy_one::<u32>(from.add(len), to.add(len));
        }
    }
}

#[cfg(test)]
mod tests {
    use core::ptr::NonNull;

    #[test]
    fn the_loops_touch_exactly_the_bytes_asked_for() {
        let bytes = |words: [u32; 4]| words.map(u32::to_ne_bytes).concat();
        let from = [0x0403_0201, 0x0807_0605, 0x0c0b_0a09, 0x100f_0e0d];
        for len in 0..=16 {
            let mut to = [u32::MAX; 4];
            // SAFETY: both arrays have 16 bytes.
            unsafe { super::copy_words(from.as_ptr().cast(), to.as_mut_ptr().cast(), len) };
            assert_eq!(bytes(to), [&bytes(from)[..len], &[0xff; 16][len..]].concat());
        }
        let mut words = from;
        // SAFETY: the array has 16 bytes.
        unsafe { super::zero_words(NonNull::from(&mut words).cast(), 12) };
        assert_eq!(words, [0, 0, 0, from[3]]);
    }
}
