//! Reading one range without changing it: its figures, its chunks and its consistency.
//!
//! The `unsafe fn`s here need that nothing changes the range meanwhile.

use core::iter;

use super::Stats;
use super::bins::Bin;
use super::control::Range;
use super::error::corrupt_at;
use super::lists::{WORD, end_of, node_of};
use super::place::{Extent, Place};
use super::range::Keeper;
use crate::base::poison;
use crate::{Bytes, Corruption};

impl Range {
    /// The bytes in use, and their peak.
    #[inline]
    pub(super) fn figures(self) -> (usize, usize) {
        (self.control().used.get() as usize, self.control().peak.get() as usize)
    }

    pub(super) unsafe fn stats(self) -> Stats {
        let (control, (used, peak)) = (self.control(), self.figures());
        let free = self.extent().size() - used;
        Stats {
            used: Bytes::of(used),
            free: Bytes::of(free),
            overhead: Bytes::of(control.geometry.overhead()),
            peak: Bytes::of(peak),
            // SAFETY: the caller has the range to itself.
            largest_free: Bytes::of(unsafe { self.largest_free() }.min(free)),
            failures: control.failures.get(),
            misuses: control.misuses.get(),
        }
    }

    /// The size of the first chunk in the highest bin, or 0 if it is damaged.
    pub(super) unsafe fn largest_free(self) -> usize {
        // SAFETY: an occupied bin has a first chunk.
        unsafe {
            let bin = self.occupancy().last_before(self.geometry().end_bin());
            let first =
                bin.and_then(|bin| self.chunk_to(end_of(self.load(self.geometry().head(bin)))));
            first.map_or(0, |chunk| chunk.extent.size())
        }
    }

    /// Every chunk in address order, and whether it is live, from the marks alone.
    pub(super) unsafe fn scan(self) -> impl Iterator<Item = (Extent, bool)> {
        let mut next = self.extent().start;
        iter::from_fn(move || {
            let start = Some(next).filter(|&start| start < self.extent().end)?;
            // SAFETY: `start` is where a chunk begins.
            let block = unsafe { self.block_at(start) };
            next = match block {
                Some(block) => block.end,
                // SAFETY: it is a free one.
                None => unsafe { self.marks().next_start(start) },
            };
            Some((Extent::new(start, next), block.is_some()))
        })
    }

    /// Tells `found` the size of each free chunk. A step passes one block, or one word of marks.
    ///
    /// Unlike the other calls here, it needs only that `keeper` is the range's. A block that is placed over
    /// the walk's position between two steps is taken for free from there on.
    pub(super) unsafe fn each_hole(self, keeper: &impl Keeper, mut found: impl FnMut(usize)) {
        let Extent { start: mut place, end } = self.extent();
        let mut hole = place;
        while place < end {
            // SAFETY: this is inside a step, and `place` is among the granules.
            let (block, next) = keeper.exclusive(|| unsafe {
                let (Ok(next) | Err(next)) = self.marks().start_ahead(place);
                (self.block_at(place), next)
            });
            place = block.map_or(next, |block| block.end);
            if let Some(block) = block {
                if hole < block.start {
                    found(block.start - hole);
                }
                hole = block.end;
            }
        }
        if hole < end {
            found(end - hole);
        }
    }

    /// Trusts only the geometry, so it is safe on a range in any state.
    pub(super) unsafe fn validate(self) -> Result<(), Corruption> {
        let (mut used, mut free) = (0, 0);
        // SAFETY: the audit passes only chunks that lie in the range.
        unsafe {
            let audit = self.marks().audit(self.extent(), |chunk, live| {
                if live {
                    used += chunk.size();
                    return true;
                }
                free += 1;
                let body = (node_of(chunk) - chunk.start).saturating_sub(WORD);
                self.is_tagged(chunk)
                    && poison::first_damage(self.pointer(chunk.start + WORD), body).is_none()
            });
            audit.map_err(|place| corrupt_at(self.address(place)))?;
            let sound = self.count_listed(free)? == free && used == self.figures().0;
            if sound { Ok(()) } else { Err(corrupt_at(self.base().addr().get())) }
        }
    }

    /// Checks every list against audited marks with `free` chunks.
    unsafe fn count_listed(self, free: usize) -> Result<usize, Corruption> {
        let (geometry, mut listed) = (self.geometry(), 0);
        for bin in (0..=geometry.end_bin().0).map(Bin) {
            let mut link = geometry.head(bin);
            // SAFETY: a link is followed only after the marks have vouched for it.
            unsafe {
                let marked = self.load(link) != Place::NONE || bin == geometry.end_bin();
                if self.occupancy().is_marked(bin) != marked {
                    return Err(corrupt_at(self.address(link)));
                }
                while let node @ Place(1..) = self.load(link) {
                    listed += 1;
                    let Some(chunk) = self.chunk_if_node(node).filter(|_| listed <= free) else {
                        return Err(corrupt_at(self.address(link)));
                    };
                    if self.load(node + WORD) != link || geometry.bin(chunk.size()) != bin {
                        return Err(corrupt_at(self.address(node)));
                    }
                    link = node;
                }
            }
        }
        Ok(listed)
    }
}
