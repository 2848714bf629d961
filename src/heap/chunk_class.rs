//! The lengths that chunks are allocated in: every number of granules up to 4 KiB, and then sixteen to
//! each doubling. Each length over 1 KiB and up to 128 KiB is a *chunk class*, which has a magazine.
//!
//! A chunk that is resized in place gets exactly the granules that it needs, so it may be in no class.
#![forbid(unsafe_code)]

pub(super) const CHUNK_CLASSES: usize = 128;

/// Neighbouring classes around `len` granules differ by two to the power of this.
#[inline]
fn step(len: usize) -> u32 {
    let step = ((len - 1) | 64).ilog2() - 4;
    if (65..=2048).contains(&len) { step } else { 0 }
}

/// The granules that a request for `len` of them gets. `len` is not 0.
#[inline]
pub(super) fn round_up(len: usize) -> usize {
    ((len - 1) | ((1 << step(len)) - 1)) + 1
}

/// The class that a length rounds up to; [`CHUNK_CLASSES`] or more if there is none.
#[inline]
pub(super) fn class_of(len: usize) -> usize {
    let step = step(len) as usize;
    (16 * step + ((len - 1) >> step)).wrapping_sub(if step == 0 { 16 } else { 0 })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_class_has_one_length_which_wastes_under_a_sixteenth() {
        let mut classes = 0;
        for len in 1..5000 {
            let rounded = round_up(len);
            assert!((len..=len + len / 16).contains(&rounded) && round_up(rounded) == rounded);
            if (17..=2048).contains(&len) {
                assert_eq!(class_of(len), classes);
                classes += usize::from(rounded == len);
            } else {
                assert!(class_of(len) >= CHUNK_CLASSES);
            }
        }
        assert_eq!(classes, CHUNK_CLASSES);
    }
}
