//! Splitting and merging: the steps that change a range. Each takes constant time.
//!
//! Keeps one invariant: no two free chunks touch.
//!
//! The `unsafe fn`s here need exclusive use of the range, sizes that have been rounded, and places
//! among its granules. With the `poison` feature, a step vets the chunks that it is about to use.

use core::hint::assert_unchecked;
use core::ops::ControlFlow::{self, Break, Continue};

use super::bins::Bin;
use super::control::Range;
use super::lists::{WORD, end_of};
use super::marks::{Marks, SPAN};
use super::place::{ABSOLUTE, BRANCHLESS, Extent, GRANULE, Place};
use crate::base::poison;

/// Where a block that cannot grow in place may go.
#[derive(Clone, Copy)]
pub(super) enum Growth {
    InPlace,
    /// Also down into the free chunk before it, keeping this alignment, which it has now.
    Downward {
        align: usize,
    },
}

impl Range {
    /// Cuts `size` bytes off the first chunk of their own bin if that is long enough, and else off the
    /// first chunk of the next bin that has any. Knows nothing of poison. Fails with `Place::NONE`, which a
    /// Cortex-M0 returns faster than an `Option`; a size of 0 fails too.
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    #[cfg_attr(not(target_pointer_width = "64"), inline(never))]
    pub(super) unsafe fn take(self, size: usize) -> Place {
        // SAFETY: a head leads to a node or to nothing, and a chunk that has been cut off is on no list.
        // No chunk lies at `Place::NONE`; saying so spares the callers a second test.
        unsafe {
            let start = if let Some(own) = self.geometry().exact_bin(size)
                && let node @ Place(1..) = self.load(self.geometry().head(own))
            {
                self.pop(node, own);
                end_of(node) - size
            } else {
                match self.cut(size) {
                    Place::NONE => return Place::NONE,
                    start => start,
                }
            };
            assert_unchecked(start != Place::NONE);
            self.charge(size);
            if ABSOLUTE && Marks::in_one_word(Extent::at(start, size)) {
                self.marks().toggle_short(start, size);
            } else {
                self.toggle_marks(Extent::at(start, size));
            }
            start
        }
    }

    /// The part of [`take`](Self::take) that searches and splits. Fails with `Place::NONE`.
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    #[cfg_attr(not(target_pointer_width = "64"), inline(never))]
    unsafe fn cut(self, size: usize) -> Place {
        let geometry = self.geometry();
        // SAFETY: the bins cover every size that fits, and a head leads to a chunk's node or to nothing.
        unsafe {
            let from = match geometry.exact_bin(size) {
                Some(Bin(0)) => return Place::NONE,
                Some(empty) => empty,
                None if size.wrapping_sub(1) >= geometry.extent().size() => return Place::NONE,
                None => {
                    let bin = geometry.bin(size);
                    let node = self.load(geometry.head(bin));
                    // An empty bin reads a word of the control block, and is passed over either way.
                    let short = (BRANCHLESS || node != Place::NONE)
                        && self.chunk_of(node).extent.size() < size;
                    Bin(bin.0 + usize::from(short))
                }
            };
            let bin = self.occupancy().first_from(from);
            let node = self.load(geometry.head(bin));
            if node == Place::NONE {
                return Place::NONE;
            }
            let chunk = self.chunk_of(node).extent;
            assert_unchecked(chunk.start != Place::NONE);
            let rest = Extent::new(chunk.start + size, chunk.end);
            if !BRANCHLESS && geometry.stays_in_bin(chunk.size(), rest.size()) {
                self.tag(rest);
            } else {
                self.pop(node, bin);
                if rest.size() != 0 {
                    self.link(rest);
                }
            }
            chunk.start
        }
    }

    /// Tries the first chunk of the first bin at or after `from` that has any. Goes on with the bin to
    /// try next. From the size's own bin, and without extra alignment, it places as [`take`](Self::take) does.
    #[inline(always)]
    pub(super) unsafe fn try_bin(
        self,
        from: Bin,
        size: usize,
        align: usize,
    ) -> ControlFlow<Option<Place>, Bin> {
        // SAFETY: a head leads to a node, or to nothing for the bin after the last.
        unsafe {
            let bin = self.occupancy().first_from(from);
            let node = self.load(self.geometry().head(bin));
            if node == Place::NONE {
                return Break(None);
            }
            if poison::ENABLED && self.repair_if_damaged(node) {
                return Continue(from);
            }
            let chunk = self.chunk_of(node).extent;
            let padding = self.padding(chunk.start, align);
            if padding.saturating_add(size) > chunk.size() {
                return Continue(bin.next());
            }
            self.unlink_node(node);
            self.carve(chunk, chunk.start + padding, size);
            Break(Some(chunk.start + padding))
        }
    }

    #[inline(always)]
    fn padding(self, place: Place, align: usize) -> usize {
        self.address(place).wrapping_neg() & (align - 1)
    }

    /// Makes a block of a part of `unlisted`, and links the rest.
    #[inline(never)]
    unsafe fn carve(self, unlisted: Extent, start: Place, size: usize) {
        // SAFETY: the three pieces tile `unlisted`.
        unsafe {
            self.charge(size);
            self.toggle_marks(Extent::at(start, size));
            self.link_spare(Extent::new(unlisted.start, start));
            self.link_spare(Extent::new(start + size, unlisted.end));
        }
    }

    #[cfg_attr(target_pointer_width = "64", inline(always))]
    #[cfg_attr(not(target_pointer_width = "64"), inline(never))]
    unsafe fn toggle_marks(self, block: Extent) {
        // SAFETY: the caller's promise.
        unsafe { self.marks().toggle(block) }
    }

    #[inline(always)]
    unsafe fn charge(&self, size: usize) {
        let control = self.control();
        let used = control.used.get() + size as u32;
        control.used.set(used);
        if used > control.peak.get() {
            control.peak.set(used);
        }
    }

    #[inline(always)]
    unsafe fn uncharge(&self, size: usize) {
        self.control().used.set(self.control().used.get() - size as u32);
    }

    /// The live block that begins at `start`, if any.
    #[inline(always)]
    pub(super) unsafe fn block_at(self, start: Place) -> Option<Extent> {
        // SAFETY: the place is an edge in the range.
        unsafe {
            (start.0.is_multiple_of(GRANULE) && self.marks().is_start(start))
                .then(|| Extent::new(start, self.marks().end_of(start)))
        }
    }

    /// Frees a block and merges it with its neighbours, if it is exactly a live block. One of size 0 is not.
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    #[cfg_attr(not(target_pointer_width = "64"), inline(never))]
    pub(super) unsafe fn give(self, start: Place, size: usize) -> bool {
        let block = Extent::at(start, size);
        if !block.start.0.is_multiple_of(GRANULE) {
            return false;
        }
        // SAFETY: the start is an edge in the range, and the marks vouch for the rest.
        unsafe {
            if poison::ENABLED && self.block_at(block.start) == Some(block) {
                self.vet_neighbours(block);
            }
            let sides = if BRANCHLESS && size <= SPAN {
                self.marks().remove_near(block)
            } else if !BRANCHLESS && Marks::in_one_word(block) {
                self.marks().remove_short(start, size)
            } else {
                self.marks().remove_long(block)
            };
            let Some(sides) = sides else { return false };
            self.uncharge(size);
            let mut merged = block;
            if sides.is_free_before() {
                let before = self.chunk_to(block.start);
                self.unlink(before);
                merged.start = before.extent.start;
            }
            if sides.is_free_after() {
                let after = self.chunk_from(block.end);
                merged.end = after.extent.end;
                // The node is where the merged chunk's would be. If it leads the right list, it stays.
                if !(BRANCHLESS || poison::ENABLED)
                    && self.geometry().stays_in_bin(after.extent.size(), merged.size())
                    && self.geometry().bin_headed_by(self.load(after.node + WORD)).is_some()
                {
                    self.tag(merged);
                    return true;
                }
                self.unlink(after);
            }
            self.link(merged);
        }
        true
    }

    /// Gives the live `block` another `size` out of its free neighbours, and returns its start. If that
    /// moves, the new block covers all of the old, whose contents the caller moves.
    #[inline(always)]
    pub(super) unsafe fn resize(self, block: Extent, size: usize, growth: Growth) -> Option<Place> {
        let (mut room, mut start) = (block, block.start);
        // SAFETY: the marks say which neighbours are free chunks.
        unsafe {
            if poison::ENABLED {
                self.vet_neighbours(block);
            }
            let mut after = Place::NONE;
            if !self.marks().is_start(block.end) {
                let chunk = self.chunk_from(block.end);
                (after, room.end) = (chunk.node, chunk.extent.end);
            }
            if size > room.size() {
                let Growth::Downward { align } = growth else { return None };
                if self.marks().is_end(block.start) {
                    return None;
                }
                let before = self.chunk_to(block.start);
                room.start = before.extent.start;
                let lowest = room.start + (block.end - room.start).saturating_sub(size);
                start = lowest + self.padding(lowest, align);
                if size > room.end - start {
                    return None;
                }
                self.unlink_node(before.node);
            }
            if after != Place::NONE {
                self.unlink_node(after);
            }
            self.uncharge(block.size());
            self.toggle_marks(block);
            self.carve(room, start, size);
        }
        Some(start)
    }
}
