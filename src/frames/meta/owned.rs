//! The proof that frames may be freed.

use crate::base::extent::{Extent, Frame};

/// Frames that are allocated, and that nobody else may use or free. Every free consumes one of these, and only
/// an allocation or `unsafe` code makes one.
#[must_use]
pub(crate) struct Owned {
    extent: Extent,
    /// The frames are known to hold only zeroes.
    pub(crate) clean: bool,
}

impl Owned {
    /// # Safety
    ///
    /// The frames are allocated, and whoever had them has given them up to the caller. Their descriptors are
    /// those of one run, or of runs that follow each other from one block to the next.
    #[inline]
    pub(crate) unsafe fn new(extent: Extent, clean: bool) -> Self {
        Self { extent, clean }
    }

    /// No frames, to `append` to.
    pub(crate) fn empty_at(start: Frame) -> Self {
        Self { extent: Extent::at(start, 0), clean: true }
    }

    #[inline]
    pub(crate) fn extent(&self) -> Extent {
        self.extent
    }

    /// Takes its frames below `end`.
    #[inline]
    pub(crate) fn split_off(&mut self, end: Frame) -> Self {
        let front = Extent::new(self.extent.start, end.min(self.extent.end));
        self.extent.start = front.end;
        Self { extent: front, clean: self.clean }
    }

    /// Joins the frames that follow it.
    #[inline]
    pub(crate) fn append(&mut self, next: Self) {
        assert!(self.extent.end == next.extent.start);
        (self.extent.end, self.clean) = (next.extent.end, self.clean && next.clean);
    }

    /// Leaves the frames allocated, to whoever their descriptor names.
    #[inline]
    pub(crate) fn hand_out(self) -> Extent {
        self.extent
    }
}
