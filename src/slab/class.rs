//! The heap's size classes: 8 to 128 bytes in steps of 8, then eight to each doubling up to 1,024.
//!
//! Every step is a power of two, so the class of a size that is a multiple of an alignment is
//! itself a multiple of that alignment.
#![forbid(unsafe_code)]

use core::alloc::Layout;

/// A size class. Its index is below [`Class::COUNT`], which unchecked indexing relies on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Class(u8);

const SIZES: [u16; Class::COUNT] = {
    let mut sizes = [8; Class::COUNT];
    let mut index = 1;
    while index < Class::COUNT {
        let below: u16 = sizes[index - 1];
        sizes[index] = below + if below < 128 { 8 } else { 1 << (below.ilog2() - 3) };
        index += 1;
    }
    sizes
};
const _: () = assert!(SIZES[Class::COUNT - 1] as usize == Class::LARGEST);

/// `2^42 / size`, rounded up, which divides by `size` with one multiplication.
#[derive(Clone, Copy)]
pub(super) struct Divisor(u64);

impl Divisor {
    /// The product's bits below this are the fraction. An offset in a slab has 21 bits, and a size no more.
    const POINT: u32 = 42;

    /// `size` is at least a word.
    pub(super) const fn new(size: usize) -> Self {
        Self((1u64 << Self::POINT).div_ceil(size as u64))
    }

    /// The quotient, if there is no remainder.
    #[inline(always)]
    pub(super) fn divide_exactly(self, offset: usize) -> Option<usize> {
        let product = offset as u64 * self.0;
        (product % (1 << Self::POINT) < self.0).then_some((product >> Self::POINT) as usize)
    }
}

/// Indexed by the offset of a request's last byte, in units of 8.
const BY_SIZE: [Class; Class::LARGEST / 8] = {
    let mut table = [Class(0); Class::LARGEST / 8];
    let (mut index, mut class) = (0, 0);
    while index < table.len() {
        if index * 8 >= SIZES[class] as usize {
            class += 1;
        }
        table[index] = Class(class as u8);
        index += 1;
    }
    table
};

impl Class {
    pub(crate) const COUNT: usize = 40;
    pub(crate) const LARGEST: usize = 1024;

    /// `None` for a layout that is empty, too large or too strictly aligned.
    #[inline(always)]
    pub(crate) fn of(layout: Layout) -> Option<Self> {
        let last_byte = layout.size().wrapping_sub(1) | (layout.align() - 1);
        if last_byte < Self::LARGEST { Some(BY_SIZE[last_byte / 8]) } else { None }
    }

    #[inline]
    pub(super) fn at(index: usize) -> Option<Self> {
        (index < Self::COUNT).then_some(Self(index as u8))
    }

    pub(crate) fn all() -> impl Iterator<Item = Self> {
        (0..Self::COUNT as u8).map(Self)
    }

    #[inline(always)]
    pub(crate) const fn index(self) -> usize {
        self.0 as usize
    }

    #[inline]
    pub(crate) fn size(self) -> usize {
        usize::from(SIZES[self.index()])
    }

    /// The strictest alignment that a request in this class can have.
    pub(crate) fn align(self) -> usize {
        1 << self.size().trailing_zeros()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_divisor_divides_every_offset_in_a_slab_exactly() {
        for size in Class::all().map(Class::size).chain([1600, 40_000, 458_744]) {
            for offset in (0..2 << 20).step_by(if cfg!(miri) { 40_008 } else { 8 }) {
                let quotient = (offset % size == 0).then_some(offset / size);
                assert_eq!(Divisor::new(size).divide_exactly(offset), quotient);
            }
        }
    }

    #[test]
    fn every_small_layout_gets_the_smallest_class_that_fits_and_aligns() {
        for align in (0..=10).map(|shift| 1 << shift) {
            for size in 1..=Class::LARGEST {
                let best = Class::all().find(|c| c.size() >= size && c.align() >= align);
                assert_eq!(Class::of(Layout::from_size_align(size, align).unwrap()), best);
            }
        }
    }
}
