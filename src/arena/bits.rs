//! Bit scans. The cores without compare-and-swap have no instruction for them either, and the
//! compiler's stand-ins are slow and long, so there they come from tables.
#![forbid(unsafe_code)]

pub(super) const COUNTS_ZEROS: bool =
    !cfg!(all(target_pointer_width = "32", not(target_has_atomic = "8")));

/// How many bits it takes to write `word`.
#[inline(always)]
pub(super) fn bit_length(word: u32) -> usize {
    if COUNTS_ZEROS { (32 - word.leading_zeros()) as usize } else { look_up_bit_length(word) }
}

/// The number of the lowest set bit. Means nothing for 0.
#[inline(always)]
pub(super) fn lowest_bit(word: u32) -> usize {
    if COUNTS_ZEROS { word.trailing_zeros() as usize } else { look_up_lowest_bit(word) }
}

#[inline(always)]
fn look_up_bit_length(word: u32) -> usize {
    static LENGTHS: [u8; 128] = {
        let (mut lengths, mut value) = ([0; 128], 1u32);
        while value < 128 {
            lengths[value as usize] = value.ilog2() as u8 + 1;
            value += 1;
        }
        lengths
    };
    if let Some(&length) = LENGTHS.get(word as usize) {
        return length.into();
    }
    let (mut word, mut skipped) = (word, 0);
    loop {
        (word, skipped) = (word >> 7, skipped + 7);
        if let Some(&length) = LENGTHS.get(word as usize) {
            return skipped + usize::from(length);
        }
    }
}

#[inline(always)]
fn look_up_lowest_bit(word: u32) -> usize {
    /// Times each of the 32 masks of low bits, this de Bruijn sequence has other top bits.
    const fn hash(mask: u32) -> usize {
        (mask.wrapping_mul(0x07c4_acdd) >> 27) as usize
    }
    static NUMBERS: [u8; 32] = {
        let (mut numbers, mut number) = ([0; 32], 0);
        while number < 32 {
            numbers[hash(u32::MAX >> (31 - number))] = number;
            number += 1;
        }
        numbers
    };
    NUMBERS[hash(word ^ word.wrapping_sub(1))].into()
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_tables_agree_with_the_instructions() {
        assert_eq!(super::look_up_bit_length(0), 0);
        for word in (0..32).flat_map(|shift| (0..256u32).map(move |top| (top | 1) << shift)) {
            assert_eq!(super::look_up_bit_length(word), word.ilog2() as usize + 1);
            assert_eq!(super::look_up_lowest_bit(word), word.trailing_zeros() as usize);
        }
    }
}
