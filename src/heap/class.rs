//! The heap's size classes: 8 to 128 bytes in steps of 8, then eight to each doubling up to 128 KiB, but
//! sixteen from 2 to 16 KiB.
//!
//! Every step is a power of two, so the class of a request's last byte is a multiple of its alignment.

use core::alloc::Layout;
use core::hint::assert_unchecked;

use crate::platform::Platform;
use crate::slab::{Owner, State};

/// The unit of a span's chunks, which is also their alignment.
pub(super) const GRANULE: usize = 128;

/// The owners of spans and runs. That of a small class's slabs is its number.
pub(super) const SPAN: Owner = Owner(Class::END);
pub(super) const RUN: Owner = Owner(Class::END + 1);

/// The state of a live run that is in no class.
pub(super) const UNCLASSED: State = State(Class::END as u8);

/// A size class. They are numbered from 1, and the number is the state of a live block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Class(u8);

static SIZES: [u32; Class::END] = {
    let (mut sizes, mut index) = ([0u32; Class::END], 1);
    while index < Class::END {
        let below = sizes[index - 1];
        let halvings = if matches!(below, 2048..16_384) { 4 } else { 3 };
        sizes[index] = below + if below < 128 { 8 } else { 1 << (below.ilog2() - halvings) };
        index += 1;
    }
    assert!(sizes[Class::SMALL_END - 1] == 1024 && sizes[Class::END - 1] == 128 << 10);
    sizes
};

/// For each whole number of `unit`s from one on, the smallest class that holds it.
const fn by_size<const N: usize>(unit: usize) -> [Class; N] {
    let (mut table, mut index, mut class) = ([Class(0); N], 0, 1);
    while index < N {
        while (SIZES[class] as usize) < (index + 1) * unit {
            class += 1;
        }
        table[index] = Class(class as u8);
        index += 1;
    }
    table
}

static BY_WORDS: [Class; Class::LARGEST_SMALL / 8] = by_size(8);
static BY_GRANULES: [Class; (128 << 10) / GRANULE] = by_size(GRANULE);

/// The offset of the last byte of a layout that is padded to its alignment.
#[inline]
fn last_byte(layout: Layout) -> usize {
    layout.size().wrapping_sub(1) | (layout.align() - 1)
}

impl Class {
    pub(super) const SMALL_END: usize = 41;
    pub(super) const END: usize = 121;
    pub(super) const LARGEST_SMALL: usize = 1024;

    /// The class of a layout that a slot serves.
    #[inline]
    pub(super) fn small(layout: Layout) -> Option<Self> {
        let class = *BY_WORDS.get(last_byte(layout) / 8)?;
        // SAFETY: the table ends with the last small class.
        unsafe { assert_unchecked(class.index() < Self::SMALL_END) };
        Some(class)
    }

    /// The class that a layout has as a chunk or a run, which is whole granules even if it is small.
    #[inline]
    pub(super) fn coarse<P: Platform>(layout: Layout) -> Option<Self> {
        (layout.align() <= P::FRAME_SIZE.max(Self::LARGEST_SMALL)).then_some(())?;
        BY_GRANULES.get(last_byte(layout) / GRANULE).copied()
    }

    pub(super) fn of<P: Platform>(layout: Layout) -> Option<Self> {
        Self::small(layout).or_else(|| Self::coarse::<P>(layout))
    }

    /// The class of a new block. A run that is aligned to more than a frame has one if it is just as long.
    pub(super) fn for_new<P: Platform>(layout: Layout) -> Option<Self> {
        Self::of::<P>(layout).or_else(|| {
            let class = *BY_GRANULES.get(layout.size().wrapping_sub(1) / GRANULE)?;
            let bytes = frames_for::<P>(layout.size()) * P::FRAME_SIZE;
            (class.is_run::<P>() && class.bytes::<P>() == bytes).then_some(class)
        })
    }

    /// The smallest class of at least so many granules, which are not 0 and fit in a span.
    pub(super) fn at_least(granules: usize) -> Self {
        BY_GRANULES[granules - 1]
    }

    /// The class of a live block, if it has one.
    #[inline]
    pub(super) fn held(state: State) -> Option<Self> {
        (1..Self::END).contains(&state.0.into()).then_some(Self(state.0))
    }

    pub(super) fn all_small() -> impl Iterator<Item = Self> {
        (1..Self::SMALL_END as u8).map(Self)
    }

    pub(super) fn all() -> impl DoubleEndedIterator<Item = Self> {
        (1..Self::END as u8).map(Self)
    }

    #[inline]
    pub(super) fn index(self) -> usize {
        // SAFETY: every way to make a class keeps it below the end.
        unsafe { assert_unchecked(usize::from(self.0) < Self::END) };
        self.0.into()
    }

    #[inline]
    pub(super) fn state(self) -> State {
        State(self.0)
    }

    #[inline]
    pub(super) fn is_small(self) -> bool {
        self.index() < Self::SMALL_END
    }

    #[inline]
    pub(super) fn size(self) -> usize {
        SIZES[self.index()] as usize
    }

    /// The strictest alignment that a request in this class can have.
    pub(super) fn align(self) -> usize {
        1 << self.size().trailing_zeros()
    }

    /// Whether a new block of this class is a run: it is whole pages, or too long for a span.
    #[inline]
    pub(super) fn is_run<P: Platform>(self) -> bool {
        self.size().is_multiple_of(P::FRAME_SIZE.max(4096))
            || (P::FRAME_SIZE > 4096 && self.size() > 60 << 10)
    }

    /// The bytes of a new block of this class.
    #[inline]
    pub(super) fn bytes<P: Platform>(self) -> usize {
        let is_rounded = P::FRAME_SIZE > 4096 && self.is_run::<P>();
        if is_rounded { self.size().next_multiple_of(P::FRAME_SIZE) } else { self.size() }
    }

    /// Whether every block in this class's bin has that alignment.
    #[inline]
    pub(super) fn bin_aligns<P: Platform>(self, align: usize) -> bool {
        align <= GRANULE.min(P::FRAME_SIZE)
            || align <= if self.is_run::<P>() { P::FRAME_SIZE } else { GRANULE }
    }
}

/// The frames in a run of `size` bytes.
#[inline]
pub(super) fn frames_for<P: Platform>(size: usize) -> usize {
    size.div_ceil(P::FRAME_SIZE).max(1)
}

/// The fewest usable bytes that a successful request for `layout` gets.
#[inline]
pub(crate) fn usable_size_for<P: Platform>(layout: Layout) -> usize {
    match Class::of::<P>(layout) {
        _ if layout.size() == 0 => 0,
        Some(class) => class.bytes::<P>(),
        None => frames_for::<P>(layout.size()) * P::FRAME_SIZE,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::platform::Hosted;

    #[test]
    fn every_layout_gets_the_smallest_class_that_fits_and_aligns() {
        for align in (0..=12).map(|shift| 1 << shift) {
            for size in (1..3000).chain((3000..140_000).step_by(if cfg!(miri) { 9973 } else { 61 }))
            {
                let best = Class::all().find(|it| it.size() >= size && it.align() >= align);
                assert_eq!(
                    Class::of::<Hosted>(Layout::from_size_align(size, align).unwrap()),
                    best
                );
            }
        }
    }
}
