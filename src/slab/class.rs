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
    fn every_small_layout_gets_the_smallest_class_that_fits_and_aligns() {
        for align in (0..=10).map(|shift| 1 << shift) {
            for size in 1..=Class::LARGEST {
                let best = Class::all().find(|c| c.size() >= size && c.align() >= align);
                assert_eq!(Class::of(Layout::from_size_align(size, align).unwrap()), best);
            }
        }
    }
}
