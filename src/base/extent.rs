//! Frame numbers and ranges of them: the units of the map cleaner and the frame allocator.
//!
//! A frame number is at most `Frame::END`, so sums of three cannot overflow. On a 32-bit target all higher
//! addresses have that number.
#![forbid(unsafe_code)]

use core::ops::{Add, Sub};

use super::addr::{PhysAddr, PhysRange};

/// The size of a frame, as the shift between addresses and frame numbers.
#[derive(Clone, Copy, Debug)]
pub(crate) struct FrameShift(u32);

impl FrameShift {
    /// `bytes` is a power of two.
    pub(crate) const fn of(bytes: u64) -> Self {
        Self(bytes.trailing_zeros())
    }

    #[inline]
    pub(crate) const fn bits(self) -> u32 {
        self.0
    }

    #[inline]
    pub(crate) const fn bytes(self) -> u64 {
        1 << self.0
    }

    /// The frame that holds `address`.
    #[inline]
    pub(crate) const fn floor(self, address: PhysAddr) -> Frame {
        Frame::at_most(address.get() >> self.0)
    }

    /// The frame that starts at `address`. If none does, the result is above every real frame, and is good
    /// only for a lookup, which will fail.
    #[inline]
    pub(crate) const fn exact(self, address: PhysAddr) -> Frame {
        let number = address.get().rotate_right(self.0);
        if usize::BITS < u64::BITS { Frame::at_most(number) } else { Frame(number as usize) }
    }

    /// The first frame that starts at or after `address`.
    pub(crate) const fn ceil(self, address: PhysAddr) -> Frame {
        Frame::at_most((address.get() >> self.0) + (address.get() & (self.bytes() - 1) != 0) as u64)
    }

    #[inline]
    pub(crate) const fn address(self, frame: Frame) -> PhysAddr {
        PhysAddr::new((frame.0 as u64) << self.0)
    }

    pub(crate) fn range(self, extent: Extent) -> PhysRange {
        PhysRange::new(self.address(extent.start), self.address(extent.end))
    }

    /// Every frame that `range` touches.
    pub(crate) const fn outward(self, range: PhysRange) -> Extent {
        Extent { start: self.floor(range.start()), end: self.ceil(range.end()) }
    }
}

/// A physical address divided by the frame size.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Frame(pub(crate) usize);

impl Frame {
    /// Above every real frame.
    pub(crate) const END: Self = Self(1 << if usize::BITS < u64::BITS { 30 } else { 60 });

    /// For a number that is at most `END` on a 64-bit target.
    #[inline]
    pub(crate) const fn at_most(number: u64) -> Self {
        if usize::BITS < u64::BITS && number > Self::END.0 as u64 {
            Self::END
        } else {
            Self(number as usize)
        }
    }
}

impl Add<usize> for Frame {
    type Output = Self;
    #[inline]
    fn add(self, frames: usize) -> Self {
        Self(self.0 + frames)
    }
}

impl Sub<usize> for Frame {
    type Output = Self;
    #[inline]
    fn sub(self, frames: usize) -> Self {
        Self(self.0 - frames)
    }
}

impl Sub for Frame {
    type Output = usize;
    #[inline]
    fn sub(self, earlier: Self) -> usize {
        self.0 - earlier.0
    }
}

/// The frames `start..end`; empty if `end` is not above `start`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Extent {
    pub(crate) start: Frame,
    pub(crate) end: Frame,
}

impl Extent {
    pub(crate) const ALL: Self = Self { start: Frame(0), end: Frame::END };
    pub(crate) const EMPTY: Self = Self { start: Frame(0), end: Frame(0) };

    #[inline]
    pub(crate) const fn new(start: Frame, end: Frame) -> Self {
        Self { start, end }
    }

    #[inline]
    pub(crate) const fn at(start: Frame, frames: usize) -> Self {
        Self { start, end: Frame(start.0 + frames) }
    }

    #[inline]
    pub(crate) const fn len(self) -> usize {
        self.end.0.saturating_sub(self.start.0)
    }

    #[inline]
    pub(crate) const fn is_empty(self) -> bool {
        self.end.0 <= self.start.0
    }

    #[inline]
    pub(crate) fn contains(self, frame: Frame) -> bool {
        self.start <= frame && frame < self.end
    }

    /// The part that lies inside `bounds`.
    #[inline]
    pub(crate) fn clip(self, bounds: Self) -> Self {
        Self { start: self.start.max(bounds.start), end: self.end.min(bounds.end) }
    }

    /// The part that lies below `ceiling`.
    #[inline]
    pub(crate) fn below(self, ceiling: Frame) -> Self {
        Self { end: self.end.min(ceiling), ..self }
    }

    /// The least extent that covers both.
    #[cfg_attr(target_pointer_width = "64", inline)]
    #[cfg_attr(not(target_pointer_width = "64"), inline(never))]
    pub(crate) fn hull(self, other: Self) -> Self {
        if self.is_empty() {
            other
        } else {
            Self::new(self.start.min(other.start), self.end.max(other.end))
        }
    }

    #[inline]
    pub(crate) fn frames(self) -> impl DoubleEndedIterator<Item = Frame> {
        (self.start.0..self.end.0).map(Frame)
    }
}
