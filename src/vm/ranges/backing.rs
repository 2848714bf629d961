//! What memory stands behind a range.
#![forbid(unsafe_code)]

use core::fmt;

use crate::paging::{Attributes, PageSizes};
use crate::platform::Platform;
use crate::vm::tables::frames_in;
use crate::{AllocError, Bytes, Frames, Lifetime, NodeId, PhysAddr};

/// How [`RangeMapper::map`](super::RangeMapper::map) finds and maps a range's memory.
///
/// Its methods take constant time and may be used in an interrupt handler.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Backing {
    pub(super) attributes: Attributes,
    pub(super) sizes: PageSizes,
    pub(super) or_smaller: bool,
    zeroed: bool,
    lifetime: Lifetime,
    node: Option<NodeId>,
}

impl Backing {
    /// Zeroed, unmovable memory, in the largest of `sizes` that the addresses allow. Those normally come from
    /// [`Format::page_sizes`](crate::paging::Format::page_sizes).
    pub const fn new(attributes: Attributes, sizes: PageSizes) -> Self {
        let lifetime = Lifetime::Unmovable;
        Self { attributes, sizes, or_smaller: false, zeroed: true, lifetime, node: None }
    }

    /// Goes on with smaller pages when none of a size is at hand or in a reserve, instead of failing.
    pub const fn or_smaller(self) -> Self {
        Self { or_smaller: true, ..self }
    }

    /// Leaves in each page what its last owner did, for memory that the caller fills before anyone else
    /// can read it. It may lie above the direct map.
    pub const fn uninitialized(self) -> Self {
        Self { zeroed: false, ..self }
    }

    /// Groups the memory with other memory of this lifetime. Compaction may ask to move the 4 KiB
    /// pages of a movable range.
    pub const fn lifetime(self, lifetime: Lifetime) -> Self {
        Self { lifetime, ..self }
    }

    /// Takes the memory from `node` while it has any, rather than from the running CPU's node.
    pub const fn prefer_node(self, node: NodeId) -> Self {
        Self { node: Some(node), ..self }
    }

    /// Takes the run for one page, which an entry can hold if it lies below `end`.
    pub(super) fn take<P: Platform>(
        &self,
        frames: &Frames<P>,
        size: Bytes,
        end: PhysAddr,
    ) -> Result<PhysAddr, AllocError> {
        let mut request = frames.request_page(size).lifetime(self.lifetime);
        request = if self.zeroed { request.zeroed() } else { request.anywhere() };
        // A ceiling keeps compaction off a frame, and the direct map's is low enough.
        if !self.zeroed && frames.pages().ram_end() > end {
            request = request.below(end);
        }
        if let Some(node) = self.node {
            request = request.prefer_node(node);
        }
        if !self.or_smaller || size == self.sizes.base() {
            return request.alloc_raw();
        }
        // A search or a drain is too high a price for a huge page that the caller can do without. But
        // only a full request reaches a reserve, which is kept for pages like this.
        request.at_hand().alloc_raw().or_else(|error| {
            let is_reserved = frames.stats().huge_reserve >= frames_in::<P>(size);
            if is_reserved { request.no_wait().alloc_raw() } else { Err(error) }
        })
    }
}

/// How many pages of each size a call mapped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "defmt-1", derive(defmt::Format))]
#[non_exhaustive]
pub struct PageCounts {
    /// Pages of 1 GiB.
    pub pages_1g: u64,
    /// Pages of 4 MiB, which only 32-bit x86 has, in the place of the other huge ones.
    pub pages_4m: u64,
    /// Pages of 2 MiB.
    pub pages_2m: u64,
    /// Pages of 4 KiB.
    pub pages_4k: u64,
}

impl fmt::Display for PageCounts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.pages_4m > 0 {
            return write!(f, "{} x 4 MiB, {} x 4 KiB", self.pages_4m, self.pages_4k);
        }
        write!(f, "{} x 1 GiB, {} x 2 MiB, {} x 4 KiB", self.pages_1g, self.pages_2m, self.pages_4k)
    }
}
