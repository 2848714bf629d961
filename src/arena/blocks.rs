//! Splitting and merging: the steps that change a range. Each takes constant time.
//!
//! Keeps one invariant: no two free chunks touch.
//!
//! The `unsafe fn`s here need exclusive use of the range, sizes that have been rounded, and places
//! among its granules. A step that meets a damaged tag or link fails, and changes no block.

use core::alloc::Layout;
use core::hint::assert_unchecked;
use core::num::NonZeroUsize;

use super::bins::Bin;
use super::control::Range;
use super::lists::{Listed, WORD, end_of, in_order, refused};
use super::marks::{Marks, SPAN, Sides};
use super::place::{BRANCHLESS, Extent, GRANULE, Place};
use crate::base::poison;

/// Where a block that cannot grow in place may go.
#[derive(Clone, Copy)]
pub(super) enum Growth {
    InPlace,
    /// Also down into the free chunk before it, keeping this alignment, which it has now.
    Downward {
        align: NonZeroUsize,
    },
}

impl Growth {
    /// Down too, if the block at `address` has the alignment of `layout`.
    #[inline(always)]
    pub(super) fn keeping(layout: Layout, address: usize) -> Self {
        let align =
            NonZeroUsize::new(layout.align()).filter(|align| address & (align.get() - 1) == 0);
        align.map_or(Self::InPlace, |align| Self::Downward { align })
    }
}

/// Why [`Range::resize`] left a block as it was.
pub(super) enum Stuck {
    NoRoom,
    Damaged,
}

/// How far a search has come. The lists may change between its steps.
pub(super) struct Cursor {
    bin: Bin,
    /// The node to try next and its chunk's last word, or `Place::NONE` for the first of a bin.
    node: Place,
    last_word: Place,
}

impl Cursor {
    #[inline(always)]
    pub(super) const fn at(bin: Bin) -> Self {
        Self { bin, node: Place::NONE, last_word: Place::NONE }
    }
}

/// What one step of a search came to.
pub(super) enum Probe {
    Taken(Place),
    Passed,
    Exhausted,
    /// Damage was met at this place.
    Damaged(Place),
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
                assert_unchecked(own.0 < 32);
                if !self.pop(node, own) {
                    return refused(Place::NONE);
                }
                end_of(node) - size
            } else {
                match self.cut(size) {
                    Place::NONE => return refused(Place::NONE),
                    start => start,
                }
            };
            assert_unchecked(start != Place::NONE);
            self.charge(size);
            self.wipe(start);
            self.marks().toggle(Extent::at(start, size));
            start
        }
    }

    /// The part of [`take`](Self::take) that searches and splits. Fails with `Place::NONE`.
    #[inline(always)]
    unsafe fn cut(self, size: usize) -> Place {
        let geometry = self.geometry();
        // SAFETY: the bins cover every size that fits, and a head leads to a chunk's node or to nothing.
        // Only a request for one granule could find a chunk of one, and `take` has seen that there is none.
        unsafe {
            let first_from = |from| {
                let bin = self.occupancy().first_from(from);
                (bin, self.load(geometry.head(bin)))
            };
            let (bin, node) = 'found: {
                first_from(match geometry.exact_bin(size) {
                    Some(Bin(0)) => return refused(Place::NONE),
                    Some(empty) => empty,
                    None if size.wrapping_sub(1) >= geometry.extent().size() => {
                        return refused(Place::NONE);
                    }
                    None => {
                        let bin = geometry.bin(size);
                        let node = self.load(geometry.head(bin));
                        if BRANCHLESS {
                            // An empty bin reads a word of the control block, and is passed over either way.
                            Bin(bin.0 + usize::from(self.claimed_size(node) < size))
                        } else if node != Place::NONE && self.claimed_size(node) >= size {
                            break 'found (bin, node);
                        } else {
                            bin.next()
                        }
                    }
                })
            };
            in_order();
            if node == Place::NONE {
                return refused(Place::NONE);
            }
            let Some(chunk) = self.long_chunk_of(node, size) else { return refused(Place::NONE) };
            assert_unchecked(chunk.start != Place::NONE);
            let rest = Extent::new(chunk.start + size, chunk.end);
            if !BRANCHLESS && geometry.stays_in_bin(chunk.size(), rest.size()) {
                self.tag(rest);
            } else if !self.pop(node, bin) {
                return refused(Place::NONE);
            } else if !BRANCHLESS {
                self.link_spare(rest);
            } else if rest.size() != 0 {
                self.link(rest);
            }
            chunk.start
        }
    }

    /// Tries the chunk at `cursor`, and moves that on: to the next bin, or if `thorough` along the list. From
    /// the size's own bin, and without extra alignment, it first tries what [`take`](Self::take) would.
    #[inline(always)]
    pub(super) unsafe fn probe(
        self,
        cursor: &mut Cursor,
        thorough: bool,
        size: usize,
        align: usize,
    ) -> Probe {
        let mut node = cursor.node;
        // SAFETY: a head leads to a node, or to nothing for the bin after the last. The cursor's chunk
        // ended at an edge in the range, and the marks say whether a free one still does.
        unsafe {
            if node == Place::NONE
                || !self.marks().ends_free_chunk(end_of(node))
                || self.load(end_of(node) - WORD) != cursor.last_word
            {
                cursor.bin = self.occupancy().first_from(cursor.bin);
                node = self.load(self.geometry().head(cursor.bin));
                if node == Place::NONE {
                    return Probe::Exhausted;
                }
            }
            let damaged = Probe::Damaged(node);
            let Some(Listed { extent: chunk, .. }) =
                self.chunk_to(end_of(node)).filter(|it| it.node == node)
            else {
                return damaged;
            };
            let padding = self.padding(chunk.start, align);
            if chunk.size().checked_sub(padding).is_some_and(|room| size <= room) {
                if !self.unlink(node) {
                    return damaged;
                }
                self.wipe(chunk.start);
                self.carve(chunk, chunk.start + padding, size);
                return Probe::Taken(chunk.start + padding);
            }
            match if thorough { self.next_of(node) } else { Some(Place::NONE) } {
                None => return damaged,
                Some(Place::NONE) => (cursor.bin, cursor.node) = (cursor.bin.next(), Place::NONE),
                Some(next) => {
                    (cursor.node, cursor.last_word) = (next, self.load(end_of(next) - WORD))
                }
            }
            Probe::Passed
        }
    }

    #[inline(always)]
    fn padding(self, place: Place, align: usize) -> usize {
        self.address(place).wrapping_neg() & (align - 1)
    }

    /// Makes a block of a part of `unlisted`, and links the rest.
    #[inline(never)]
    pub(super) unsafe fn carve(self, unlisted: Extent, start: Place, size: usize) {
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
    pub(super) unsafe fn toggle_marks(self, block: Extent) {
        // SAFETY: the block lies among the granules, and the caller has the range to itself.
        unsafe { self.marks().toggle(block) }
    }

    #[inline(always)]
    pub(super) unsafe fn charge(&self, size: usize) {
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

    /// Takes the live block at `start` out of the marks and the figures, if it has that `size` or none is given.
    #[inline(always)]
    pub(super) unsafe fn unmark(
        self,
        start: Place,
        size: Option<usize>,
    ) -> Option<(Extent, Sides)> {
        if !start.0.is_multiple_of(GRANULE) {
            return refused(None);
        }
        // SAFETY: the start is an edge in the range.
        unsafe {
            let (block, sides) = match size.map(|size| Extent::at(start, size)) {
                None => self.marks().remove_any(start)?,
                Some(block) if BRANCHLESS && block.size() <= SPAN => {
                    (block, self.marks().remove_near(block)?)
                }
                Some(block) if !BRANCHLESS && Marks::in_one_word(block) => {
                    (block, self.marks().remove_short(start, block.size())?)
                }
                Some(block) => (block, self.marks().remove_long(block)?),
            };
            self.uncharge(block.size());
            Some((block, sides))
        }
    }

    /// Frees a block and merges it with its neighbours, if it is exactly a live block and they are not
    /// damaged. One of size 0 is not.
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    #[cfg_attr(not(target_pointer_width = "64"), inline(never))]
    pub(super) unsafe fn give(self, start: Place, size: usize) -> bool {
        // SAFETY: the start is among the granules, and the marks vouch for the rest.
        unsafe {
            let Some((block, sides)) = self.unmark(start, Some(size)) else {
                return refused(false);
            };
            let mut merged = block;
            'merge: {
                if sides.is_free_before() {
                    let Some(before) = self.chunk_to(block.start) else { break 'merge };
                    if !self.unlink(before.node) {
                        break 'merge;
                    }
                    merged.start = before.extent.start;
                }
                if sides.is_free_after() {
                    let Some(after) = self.chunk_from(block.end) else { break 'merge };
                    merged.end = after.extent.end;
                    // The node is where the merged chunk's would be. If it leads the right list, it stays.
                    if !(BRANCHLESS || poison::ENABLED)
                        && self.geometry().stays_in_bin(after.extent.size(), merged.size())
                        && let back = self.load(after.node + WORD)
                        && self.geometry().bin_headed_by(back).is_some()
                        && self.leads_to(back, after.node)
                    {
                        self.wipe(block.end);
                        self.tag(merged);
                        return true;
                    }
                    if !self.unlink(after.node) {
                        break 'merge;
                    }
                    self.wipe(block.end);
                }
                self.link(merged);
                return true;
            }
            // A neighbour is damaged, so the block is made live again.
            crate::base::hint::cold_path();
            self.carve(Extent::new(merged.start, block.end), start, size);
            false
        }
    }

    /// Gives the live `block` another `size` out of its free neighbours, and returns its start. If that
    /// moves, the new block covers all of the old, whose contents the caller moves.
    #[inline(always)]
    pub(super) unsafe fn resize(
        self,
        block: Extent,
        size: usize,
        growth: Growth,
    ) -> Result<Place, Stuck> {
        let (mut room, mut start) = (block, block.start);
        // SAFETY: the marks say which neighbours are free chunks.
        unsafe {
            let mut after = Place::NONE;
            if !self.marks().is_start(block.end) {
                let chunk = self.chunk_from(block.end).ok_or(Stuck::Damaged)?;
                (after, room.end) = (chunk.node, chunk.extent.end);
            }
            if size > room.size() {
                let Growth::Downward { align } = growth else { return Err(Stuck::NoRoom) };
                if self.marks().is_end(block.start) {
                    return Err(Stuck::NoRoom);
                }
                let before = self.chunk_to(block.start).ok_or(Stuck::Damaged)?;
                room.start = before.extent.start;
                let lowest = room.start + (block.end - room.start).saturating_sub(size);
                start = lowest + self.padding(lowest, align.get());
                if size > room.end - start {
                    return Err(Stuck::NoRoom);
                }
                if !self.unlink(before.node) {
                    return Err(Stuck::Damaged);
                }
                self.wipe(room.start);
            }
            if after != Place::NONE {
                if !self.unlink(after) {
                    self.link_spare(Extent::new(room.start, block.start));
                    return Err(Stuck::Damaged);
                }
                self.wipe(block.end);
            }
            self.uncharge(block.size());
            self.toggle_marks(block);
            self.carve(room, start, size);
        }
        Ok(start)
    }
}
