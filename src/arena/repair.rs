//! Free chunks that may have been written to: vetting their tags and links against the marks, and
//! making them again.
//!
//! The `unsafe fn`s here need exclusive use of a range whose marks are whole. They trust no word of
//! free memory.

use super::control::Range;
use super::lists::{WORD, end_of, node_of};
use super::place::{Extent, GRANULE, Place};

impl Range {
    /// Whether both tags of the free `chunk` give its size.
    pub(super) unsafe fn is_tagged(self, chunk: Extent) -> bool {
        // SAFETY: the words lie in the chunk.
        unsafe {
            self.chunk_from(chunk.start).extent == chunk && self.chunk_to(chunk.end).extent == chunk
        }
    }

    /// The free chunk that any `place` is the node of. Its edges are marked and its tags agree.
    pub(super) unsafe fn chunk_if_node(self, place: Place) -> Option<Extent> {
        let (all, marks) = (self.extent(), self.marks());
        let end = end_of(place);
        // SAFETY: each place is checked to be in the range before it is used.
        unsafe {
            let inside = place.0.is_multiple_of(WORD) && all.contains(place) && end <= all.end;
            if !inside || !marks.is_start(end) || marks.is_end(end) {
                return None;
            }
            let chunk = self.chunk_of(place).extent;
            let sound = (GRANULE..=end - all.start).contains(&chunk.size())
                && chunk.size().is_multiple_of(GRANULE)
                && node_of(chunk) == place
                && marks.is_end(chunk.start)
                && !marks.is_start(chunk.start)
                && self.is_tagged(chunk);
            sound.then_some(chunk)
        }
    }

    /// The node whose chunk was written to, among `node` and its neighbours on the list.
    unsafe fn damaged_near(self, node: Place) -> Option<Place> {
        // SAFETY: a link is followed only after the marks have vouched for it.
        unsafe {
            let Some(chunk) = self.chunk_if_node(node) else { return Some(node) };
            let (next, back) = (self.load(node), self.load(node + WORD));
            let first = back == self.geometry().head(self.geometry().bin(chunk.size()));
            let is_node = |link| self.chunk_if_node(link).is_some();
            if !(next == Place::NONE || is_node(next)) || !(first || is_node(back)) {
                Some(node)
            } else if self.load(back) != node {
                Some(if first { node } else { back })
            } else {
                (next != Place::NONE && self.load(next + WORD) != node).then_some(next)
            }
        }
    }

    /// Makes it safe to unlink `node`. Returns whether that took new lists.
    pub(super) unsafe fn repair_if_damaged(self, node: Place) -> bool {
        // SAFETY: the caller's promise.
        unsafe { self.damaged_near(node).map(|suspect| self.repair(suspect)).is_some() }
    }

    /// Makes it safe to merge the live `block` with its neighbours.
    pub(super) unsafe fn vet_neighbours(self, block: Extent) {
        // SAFETY: a side without a mark is free memory.
        unsafe {
            if !self.marks().is_end(block.start) {
                self.repair_if_damaged(self.chunk_to(block.start).node);
            }
            if !self.marks().is_start(block.end) {
                let after = self.chunk_from(block.end);
                if self.chunk_if_node(after.node) == Some(after.extent) {
                    self.repair_if_damaged(after.node);
                } else {
                    self.repair(block.end);
                }
            }
        }
    }

    /// Notes the damaged chunk for a report: one whose tags are wrong, or else the one around `suspect`.
    #[cold]
    unsafe fn repair(self, suspect: Place) {
        // SAFETY: the caller's promise.
        unsafe {
            let free = || self.scan().filter(|&(_, live)| !live).map(|(chunk, _)| chunk);
            let damaged = free().find(|&chunk| !self.is_tagged(chunk));
            let damaged = damaged.or_else(|| free().find(|chunk| chunk.contains(suspect)));
            self.control().damage.set(damaged.map_or(suspect, |chunk| chunk.start).0 as u32);
            self.rebuild_lists();
        }
    }

    /// Tags and links every free chunk, from the marks alone.
    pub(super) unsafe fn rebuild_lists(self) {
        // SAFETY: the marks are whole, and a scan reads nothing else.
        unsafe {
            self.clear_lists();
            self.scan().filter(|&(_, live)| !live).for_each(|(chunk, _)| self.link_spare(chunk));
        }
    }
}
