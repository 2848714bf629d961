//! A block: 512 aligned frames, which is one 2 MiB page with 4 KiB frames.
#![forbid(unsafe_code)]

use core::iter;

use super::usage::Lifetime;
use crate::base::extent::{Extent, Frame};

/// Frames in a block.
pub(crate) const BLOCK: usize = 512;
/// Frames in 512 blocks: a 1 GiB page, and the most that is worked on under one hold of a lock.
pub(crate) const GIANT: usize = BLOCK * BLOCK;

impl Frame {
    /// The frame's place in its block.
    #[inline]
    pub(crate) const fn offset(self) -> u32 {
        (self.0 % BLOCK) as u32
    }

    /// The whole block around the frame.
    #[inline]
    pub(crate) const fn block(self) -> Extent {
        Extent::at(Frame(self.0 & !(BLOCK - 1)), BLOCK)
    }
}

impl Extent {
    /// The extent, cut at every block boundary.
    #[inline]
    pub(crate) fn by_block(mut self) -> impl Iterator<Item = Self> {
        iter::from_fn(move || {
            let piece = self.clip(self.start.block());
            self.start = piece.end;
            (!piece.is_empty()).then_some(piece)
        })
    }

    /// How many blocks the extent touches.
    pub(crate) const fn blocks(self) -> usize {
        self.end.0.div_ceil(BLOCK) - self.start.0 / BLOCK
    }
}

/// What a block is used as, in five bits, and a flag for a free block that holds only zeroes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Kind(pub(super) u8);

impl Kind {
    /// Wholly free. The codes up to `OLDEST` are free too, and count how long it has been so.
    pub(crate) const FREE: Self = Self(0);
    pub(crate) const OLDEST: u8 = 25;
    /// Used in parts, so its descriptors say which frames are free.
    pub(crate) const SPLIT: Self = Self(26);
    /// A hole, or memory that is not reclaimed yet.
    pub(crate) const ABSENT: Self = Self(27);
    /// Wholly held. The lifetime is added to this code.
    const HELD: u8 = 28;
    /// Given to the purge callback.
    pub(crate) const PURGED: Self = Self(31);
    const CLEAN: u8 = 1 << 5;

    #[inline]
    pub(crate) const fn held(lifetime: Lifetime) -> Self {
        Self(Self::HELD + lifetime as u8)
    }

    /// The lifetime of a block that is wholly held.
    #[inline]
    pub(crate) fn held_as(self) -> Option<Lifetime> {
        Lifetime::ALL.get(usize::from(self.0.wrapping_sub(Self::HELD))).copied()
    }

    #[inline]
    pub(crate) const fn is_free(self) -> bool {
        self.0 & !Self::CLEAN <= Self::OLDEST
    }

    /// How long a free block has been free, in the purger's periods.
    pub(crate) fn age(self) -> Option<u8> {
        self.is_free().then_some(self.0 & !Self::CLEAN)
    }

    /// A free block one period later. Any other kind stays as it is.
    pub(crate) fn older(self) -> Self {
        Self(self.0 + u8::from(self.age().is_some_and(|age| age < Self::OLDEST)))
    }

    #[inline]
    pub(crate) const fn is_clean(self) -> bool {
        self.0 & Self::CLEAN != 0
    }

    pub(crate) const fn cleaned(self) -> Self {
        debug_assert!(self.is_free());
        Self(self.0 | Self::CLEAN)
    }
}
