//! The *open hole*: the free chunk that was made last, kept off the lists until another one is made.
//!
//! Real programs cut one chunk again and again, and free what they have just taken. Each such call would unlink a chunk,
//! check it, and link the result. Here it moves one of two words, which lie outside free memory and so need no check.
//!
//! The hole counts as the first chunk of its bin, as it would be if it were linked. So every block lies where the steps of
//! `blocks` would have put it, and `cargo lab fit` stays exact.
//!
//! The `unsafe fn`s here need exclusive use of a range that rounds to granules, and of its hole, without poison.

use core::cell::Cell;

use super::bins::Bin;
use super::control::Range;
use super::lists::{WORD, end_of, refused};
use super::place::{Extent, GRANULE, Place};

/// It has no tags and no links. It may be empty, and then no free chunk touches it, unless it is at `Place::NONE`.
pub(super) struct Hole(Cell<Extent>);

const NONE: Extent = Extent::new(Place::NONE, Place::NONE);

impl Hole {
    pub(super) const fn new() -> Self {
        Self(Cell::new(NONE))
    }

    #[inline(always)]
    pub(super) fn is_open(&self) -> bool {
        self.0.get().start != Place::NONE
    }

    /// Links the hole, so that the other steps see it.
    #[inline(always)]
    pub(super) unsafe fn close(&self, range: Range) {
        // SAFETY: it is a free chunk that touches no other, or empty.
        unsafe { range.link_spare(self.0.replace(NONE)) }
    }

    /// Links the hole, and makes a free `chunk` that is on no list the new one.
    #[inline(always)]
    unsafe fn replace(&self, range: Range, chunk: Extent) {
        let old = self.0.replace(chunk);
        if old.size() != 0 {
            // SAFETY: it is a free chunk that touches no other.
            unsafe { range.link(old) }
        }
    }

    /// As [`Range::take`], for a `size` that is a multiple of a granule.
    #[inline(always)]
    pub(super) unsafe fn take(&self, range: Range, size: usize) -> Place {
        let (geometry, hole) = (range.geometry(), self.0.get());
        // SAFETY: a head leads to a node, or to nothing for the bin after the last. What is cut off is on no list.
        unsafe {
            if size == 0 || geometry.exact_bin(size).is_none() {
                return self.take_long(range, size);
            }
            let (own, mut start) = (Bin(size / GRANULE), hole.start);
            let bin = range.occupancy().first_from(own);
            if hole.size() >= size && geometry.bin(hole.size()) <= bin {
                self.0.set(Extent::new(start + size, hole.end));
            } else {
                let node = range.load(geometry.head(bin));
                if node == Place::NONE {
                    return refused(Place::NONE);
                }
                let end = end_of(node);
                start = end - size;
                if bin != own {
                    let Some(chunk) = range.long_chunk_of(node, size) else {
                        return refused(Place::NONE);
                    };
                    start = chunk.start;
                }
                if !range.pop(node, bin) {
                    return refused(Place::NONE);
                }
                range.wipe(start);
                if bin != own {
                    self.replace(range, Extent::new(start + size, end));
                }
            }
            range.charge(size);
            range.marks().toggle(Extent::at(start, size));
            start
        }
    }

    #[inline(never)]
    unsafe fn take_long(&self, range: Range, size: usize) -> Place {
        // SAFETY: nothing else uses the range, and once the hole is closed every free chunk is on a list.
        unsafe {
            self.close(range);
            range.take(size)
        }
    }

    /// As [`Range::give`]. Without a `size`, it frees whatever block begins there.
    #[inline(always)]
    pub(super) unsafe fn give(&self, range: Range, start: Place, size: Option<usize>) -> bool {
        // SAFETY: the start is among the granules, and the marks vouch for the rest.
        unsafe {
            let Some((block, sides)) = range.unmark(start, size) else { return refused(false) };
            let (mut merged, hole) = (block, self.0.get());
            let mut is_joined = false;
            'merge: {
                if sides.is_free_after() {
                    if hole.start == block.end {
                        (merged.end, is_joined) = (hole.end, true);
                    } else {
                        let Some(after) = range.chunk_from(block.end) else { break 'merge };
                        if !range.unlink_here(after.node) {
                            break 'merge;
                        }
                        range.wipe(block.end);
                        merged.end = after.extent.end;
                    }
                }
                if sides.is_free_before() {
                    if hole.end == block.start {
                        (merged.start, is_joined) = (hole.start, true);
                    } else {
                        let Some(before) = range.chunk_to(block.start) else { break 'merge };
                        if !range.unlink_here(before.node) {
                            break 'merge;
                        }
                        range.wipe(block.start - WORD);
                        merged.start = before.extent.start;
                    }
                }
                if is_joined {
                    self.0.set(merged)
                } else {
                    self.replace(range, merged)
                }
                return true;
            }
            // A neighbour is damaged, so the block is made live again.
            crate::base::hint::cold_path();
            if is_joined {
                self.0.set(NONE)
            } else {
                self.close(range)
            }
            range.carve(merged, start, block.size());
            false
        }
    }

    /// Resizes the block at `start` to `new`, if it has that `size`, is followed by the hole, and fits with it.
    #[inline(always)]
    pub(super) unsafe fn stretch(
        &self,
        range: Range,
        start: Place,
        size: usize,
        new: usize,
    ) -> bool {
        let hole = self.0.get();
        // SAFETY: the marks vouch for the block, and the hole is free.
        unsafe {
            let fits = hole.size() != 0
                && start + size == hole.start
                && new.wrapping_sub(1) < hole.end - start;
            if !fits || range.unmark(start, Some(size)).is_none() {
                return false;
            }
            self.0.set(Extent::new(start + new, hole.end));
            range.charge(new);
            range.toggle_marks(Extent::at(start, new));
            true
        }
    }
}
