//! What the heap and the caches write in the tag of each frame they hold, so that a free finds its
//! way from an address alone.
//!
//! ```text
//!          30            17 16      12 11      6 5      0
//! slab    | header, words  |  frame   |  shelf  |  kind  |   kind: a size class, or TYPED
//! span    |          frame            |  shelf  |  SPAN  |
//! whole   |          the cache's identity       |  kind  |   kind: HEAD, TAIL or SPARE
//! ```
//!
//! `frame` counts from the start of the slab or span. `shelf` is a node's index, or a typed
//! cache's shard.

use super::Class;
use crate::frames::{Frames, Tag, TagPattern, TagWindow};
use crate::platform::Platform;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Label(u32);

/// What a frame is used for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Use {
    Class(Class),
    Span,
    /// A slab of a typed cache.
    Typed,
    /// The first frame of a typed object that has a run to itself.
    Head,
    /// Any other frame of such an object.
    Tail,
    /// The first frame of such an object after its free.
    Spare,
    /// The heap's own state.
    State,
}

impl Label {
    pub(crate) const SHELVES: usize = 64;
    pub(super) const MOST_SLAB_FRAMES: usize = 32;
    /// A slab's header starts below this offset.
    pub(super) const HEADER_REACH: usize = 1 << 16;

    pub(crate) fn new(purpose: Use, shelf: usize) -> Self {
        let kind = match purpose {
            Use::Class(class) => class.index() as u32,
            Use::Span => 58,
            Use::Typed => 59,
            Use::Head => 60,
            Use::Tail => 61,
            Use::Spare => 62,
            Use::State => 63,
        };
        Self(kind | (shelf as u32) << 6)
    }

    /// For an object with a run to itself, from the cache at `owner`.
    pub(super) fn whole(purpose: Use, owner: usize) -> Self {
        Self::new(purpose, (owner >> 3) & ((1 << 25) - 1))
    }

    #[inline(always)]
    pub(crate) fn at<P: Platform>(frames: &Frames<P>, address: usize) -> Option<Self> {
        frames.tag_at(address).map(|tag| Self(tag.get()))
    }

    /// What the tags of all slabs of `class` have in common.
    pub(super) const fn pattern(class: Class) -> TagPattern {
        Tag::new(class.index() as u32).pattern()
    }

    /// A pointer to `address` and its label, less the class, if it is in the window and in a slab whose
    /// class has that pattern.
    ///
    /// # Safety
    /// The window is from a live `Frames<P>`.
    #[inline(always)]
    pub(super) unsafe fn in_window<P: Platform>(
        window: &TagWindow,
        address: usize,
        pattern: &TagPattern,
    ) -> Option<(*mut u8, Self)> {
        // SAFETY: the caller's promise.
        let (pointer, tag) = unsafe { window.tag_at::<P>(address, 63, pattern) }?;
        Some((pointer, Self(tag.get())))
    }

    pub(super) fn with_header(self, offset: usize) -> Self {
        Self(self.0 | ((offset / size_of::<usize>()) as u32) << 17)
    }

    /// The tag for the frame at `index` of a slab or span; 0 for any other use.
    #[inline]
    pub(crate) fn tag(self, index: usize) -> Tag {
        Tag::new(self.0 | (index as u32) << 12)
    }

    #[inline]
    pub(crate) fn purpose(self) -> Use {
        match self.0 & 63 {
            58 => Use::Span,
            59 => Use::Typed,
            60 => Use::Head,
            61 => Use::Tail,
            62 => Use::Spare,
            kind => Class::at(kind as usize).map_or(Use::State, Use::Class),
        }
    }

    #[inline(always)]
    pub(super) fn is(self, class: Class) -> bool {
        (self.0 & 63) as usize == class.index()
    }

    #[inline(always)]
    pub(crate) fn shelf(self) -> usize {
        (self.0 >> 6 & 63) as usize
    }

    /// How far `address`, in this frame, is from the start of its slab.
    #[inline(always)]
    pub(super) fn offset_in_slab<P: Platform>(self, address: usize) -> usize {
        ((self.0 >> 12 & 31) as usize * P::FRAME_SIZE) | (address % P::FRAME_SIZE)
    }

    /// How far `address`, in this frame, is from the start of its span.
    #[inline(always)]
    pub(crate) fn offset_in_span<P: Platform>(self, address: usize) -> usize {
        ((self.0 >> 12) as usize * P::FRAME_SIZE) | (address % P::FRAME_SIZE)
    }

    /// How far the header is from the start of the slab.
    #[inline(always)]
    pub(super) fn header(self) -> usize {
        (self.0 >> 17) as usize * size_of::<usize>()
    }
}
