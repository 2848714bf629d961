//! The lengths that chunks are allocated in: every number of granules up to 4 KiB, and then sixteen to
//! each doubling. Each length over 1 KiB and up to 128 KiB is a *chunk class*, which has a magazine.
//!
//! A chunk that is resized in place gets exactly the granules that it needs, so it may be in no class.
#![forbid(unsafe_code)]

pub(super) const CHUNK_CLASSES: usize = 128;

/// The granules in a chunk of each class.
const LENGTHS: [u16; CHUNK_CLASSES] = {
    let (mut lengths, mut class) = ([17; CHUNK_CLASSES], 1);
    while class < CHUNK_CLASSES {
        lengths[class] = round_up(lengths[class - 1] as usize + 1) as u16;
        class += 1;
    }
    lengths
};

/// The class of each length, less one.
static BY_LENGTH: [u8; 2048] = {
    let (mut table, mut index, mut class) = ([CHUNK_CLASSES as u8; 2048], 16, 0);
    while index < table.len() {
        class += (index == LENGTHS[class] as usize) as usize;
        table[index] = class as u8;
        index += 1;
    }
    table
};

/// The granules that a request for `len` of them gets. `len` is not 0.
#[inline]
pub(super) const fn round_up(len: usize) -> usize {
    // Neighbouring classes differ by two to the power of this.
    let step = ((len - 1) | 64).ilog2() - 4;
    let step = if matches!(len, 65..=2048) { step } else { 0 };
    ((len - 1) | ((1 << step) - 1)) + 1
}

/// The class that a length rounds up to; [`CHUNK_CLASSES`] if there is none.
#[inline(always)]
pub(super) fn class_of(len: usize) -> usize {
    BY_LENGTH.get(len.wrapping_sub(1)).map_or(CHUNK_CLASSES, |&class| class.into())
}

/// The granules in a chunk of a class; 0 if there is no such class.
#[inline(always)]
pub(super) fn length_of(class: usize) -> usize {
    LENGTHS.get(class).map_or(0, |&len| len.into())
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
                assert_eq!((class_of(len), length_of(classes)), (classes, rounded));
                classes += usize::from(rounded == len);
            } else {
                assert_eq!(class_of(len), CHUNK_CLASSES);
            }
        }
        assert_eq!(classes, CHUNK_CLASSES);
    }
}
