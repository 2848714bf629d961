//! Zeroing and copying blocks, which are made of whole words.
//!
//! On a board these are plain loops, since the general routines would add 1 KiB of flash for the
//! sake of odd addresses. The accesses are volatile only so that the compiler leaves them loops.

use core::mem::MaybeUninit;
use core::ptr::NonNull;

const ON_BOARD: bool = cfg!(all(target_pointer_width = "32", target_os = "none"));

/// # Safety
///
/// The caller may write `len` bytes at `start`, and both are multiples of 4.
#[inline]
pub(super) unsafe fn zero(start: NonNull<u8>, len: usize) {
    // SAFETY: those bytes may be written, and are whole aligned words.
    unsafe { if ON_BOARD { zero_words(start, len) } else { start.write_bytes(0, len) } }
}

/// # Safety
///
/// As for `ptr::copy`. Both pointers and `len` are multiples of 4, and if the two overlap, `to` is lower.
#[inline]
pub(super) unsafe fn copy(from: NonNull<u8>, to: NonNull<u8>, len: usize) {
    // SAFETY: both ranges are whole aligned words, and an upward copy is right when `to` is lower.
    unsafe { if ON_BOARD { copy_words(from, to, len) } else { from.copy_to(to, len) } }
}

#[inline(never)]
unsafe fn zero_words(start: NonNull<u8>, mut len: usize) {
    while len != 0 {
        len -= 4;
        // SAFETY: the word is one of those given to `zero`.
        unsafe { start.add(len).cast::<u32>().write_volatile(0) };
    }
}

#[inline(never)]
unsafe fn copy_words(from: NonNull<u8>, to: NonNull<u8>, len: usize) {
    let (from, to) = (from.cast::<MaybeUninit<u32>>(), to.cast::<MaybeUninit<u32>>());
    for index in 0..len / 4 {
        // SAFETY: the words are among those given to `copy`.
        unsafe { to.add(index).write_volatile(from.add(index).read()) };
    }
}

#[cfg(test)]
mod tests {
    use core::ptr::NonNull;

    #[test]
    fn the_loops_touch_exactly_the_words_asked_for_also_when_they_overlap() {
        let mut words = [1u32, 2, 3, 4, 5, 6];
        let start = NonNull::from(&mut words).cast::<u8>();
        // SAFETY: the array has 24 bytes.
        unsafe {
            super::copy_words(start.add(8), start.add(4), 12);
            super::zero_words(start, 4);
        }
        assert_eq!(words, [0, 3, 4, 5, 5, 6]);
    }
}
