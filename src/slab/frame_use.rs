//! What the heap and the typed caches write in the tag of each frame they hold, so that a free finds
//! its way from an address alone.
//!
//! ```text
//!          30            17 16      12 11      6 5      0
//! slab    | header, words  |  frame   |  node   |  kind  |
//! span    |    arena     |        frame         |  kind  |
//! run     |        the cache's serial number    |  kind  |
//! ```
//!
//! `frame` counts from the start of the slab or span, and `node` is an index in a `NodeSet`.
#![forbid(unsafe_code)]

use super::Class;
use crate::frames::{PageSource, Tag};
use crate::platform::Platform;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct FrameUse(u32);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum UseKind {
    /// A slab of one of the heap's size classes.
    Class(Class),
    Span,
    /// A slab of a typed cache.
    Typed,
    /// A frame of a typed object that has a run to itself.
    Run,
    /// The first frame of such a run while the user holds the object.
    HeldRun,
    /// The first frame of such a run after the object was freed.
    FreedRun,
    /// The allocator's own tables.
    Tables,
}

impl FrameUse {
    pub(super) const MOST_SLAB_FRAMES: usize = 32;
    pub(crate) const MOST_SPAN_FRAMES: usize = 1 << 12;
    pub(crate) const MOST_ARENAS: usize = 1 << 13;
    /// A slab's header starts below this offset.
    pub(super) const HEADER_REACH: usize = 1 << 16;

    /// `detail` is a slab's node, or the serial number of a run's cache.
    pub(crate) const fn new(kind: UseKind, detail: usize) -> Self {
        let kind = match kind {
            UseKind::Class(class) => class.index() as u32,
            UseKind::Span => 58,
            UseKind::Typed => 59,
            UseKind::Run => 60,
            UseKind::HeldRun => 61,
            UseKind::FreedRun => 62,
            UseKind::Tables => 63,
        };
        Self(kind | ((detail as u32) << 6 & i32::MAX as u32))
    }

    pub(super) fn slab(kind: UseKind, node: usize, header: usize, frame: usize) -> Self {
        debug_assert!(node < 64 && header < Self::HEADER_REACH && frame < Self::MOST_SLAB_FRAMES);
        Self::new(kind, node | frame << 6 | (header / size_of::<usize>()) << 11)
    }

    pub(crate) fn span(arena: usize, frame: usize) -> Self {
        debug_assert!(arena < Self::MOST_ARENAS && frame < Self::MOST_SPAN_FRAMES);
        Self::new(UseKind::Span, frame | arena << 12)
    }

    #[inline(always)]
    pub(crate) fn at<P: Platform>(pages: PageSource<'_, P>, address: usize) -> Option<Self> {
        pages.tag_at(address).map(|tag| Self(tag.get()))
    }

    /// As [`at`](Self::at), for a fast path: it may miss a tag that is there.
    #[inline(always)]
    pub(crate) fn likely_at<P: Platform>(pages: PageSource<'_, P>, address: usize) -> Option<Self> {
        pages.likely_tag_at(address).map(|tag| Self(tag.get()))
    }

    pub(crate) fn tag(self) -> Tag {
        Tag::new(self.0)
    }

    #[inline]
    pub(crate) fn kind(self) -> UseKind {
        match self.0 & 63 {
            58 => UseKind::Span,
            59 => UseKind::Typed,
            60 => UseKind::Run,
            61 => UseKind::HeldRun,
            62 => UseKind::FreedRun,
            _ => self.class().map_or(UseKind::Tables, UseKind::Class),
        }
    }

    /// The size class, if this is a slab of one.
    #[inline]
    pub(crate) fn class(self) -> Option<Class> {
        Class::at((self.0 & 63) as usize)
    }

    #[inline]
    pub(crate) fn is(self, kind: UseKind) -> bool {
        self.0 & 63 == Self::new(kind, 0).0
    }

    /// A slab's kind and node alone, which all slabs of one depot have in common.
    #[inline]
    pub(super) fn depot(self) -> Self {
        Self(self.0 & 0xfff)
    }

    #[inline]
    pub(crate) fn node(self) -> usize {
        (self.0 >> 6 & 63) as usize
    }

    /// How far the header is from the start of the slab.
    #[inline]
    pub(super) fn header(self) -> usize {
        (self.0 >> 17) as usize * size_of::<usize>()
    }

    /// How far `address`, in this frame, is from the start of its slab.
    #[inline]
    pub(super) fn offset_in_slab<P: Platform>(self, address: usize) -> usize {
        ((self.0 >> 12 & 31) as usize * P::FRAME_SIZE) | (address % P::FRAME_SIZE)
    }

    #[inline]
    pub(crate) fn arena(self) -> usize {
        (self.0 >> 18) as usize
    }

    /// How far `address`, in this frame, is from the start of its span.
    #[inline]
    pub(crate) fn offset_in_span<P: Platform>(self, address: usize) -> usize {
        ((self.0 >> 6 & 0xfff) as usize * P::FRAME_SIZE) | (address % P::FRAME_SIZE)
    }
}
