//! Free chunks that may have been written to: vetting their tags and links against the marks, and
//! making them again.
//!
//! The `unsafe fn`s here need exclusive use of a range whose marks are whole. They trust no word of
//! free memory.

use super::control::Range;
use super::lists::{WORD, end_of, node_of};
use super::place::{Extent, Place};

impl Range {
    unsafe fn free_chunks(self) -> impl Iterator<Item = Extent> {
        // SAFETY: the marks are whole, and nothing else uses the range.
        unsafe { self.scan() }.filter(|&(_, live)| !live).map(|(chunk, _)| chunk)
    }

    /// Whether both tags of the free `chunk` give its size.
    pub(super) unsafe fn is_tagged(self, chunk: Extent) -> bool {
        // SAFETY: the words lie in the chunk.
        let readings = unsafe { [self.chunk_from(chunk.start), self.chunk_to(chunk.end)] };
        readings.iter().all(|reading| reading.is_some_and(|it| it.extent == chunk))
    }

    /// The free chunk that any `place` is the node of. Its edges are marked and its tags agree.
    pub(super) unsafe fn chunk_if_node(self, place: Place) -> Option<Extent> {
        let (all, marks) = (self.extent(), self.marks());
        let end = end_of(place);
        // SAFETY: each place is checked to be in the range before it is used.
        unsafe {
            if !(all.contains(place) && end <= all.end && marks.ends_free_chunk(end)) {
                return None;
            }
            let chunk = self.chunk_to(end)?.extent;
            let sound = chunk.start < end
                && node_of(chunk) == place
                && marks.is_end(chunk.start)
                && !marks.is_start(chunk.start)
                && self.is_tagged(chunk);
            sound.then_some(chunk)
        }
    }

    /// Whether the links of the free `chunk` lead to its head or to nodes.
    unsafe fn has_links(self, chunk: Extent) -> bool {
        // SAFETY: the node lies in the chunk, and `chunk_if_node` takes any place.
        unsafe {
            let node = node_of(chunk);
            let head = self.geometry().head(self.geometry().bin(chunk.size()));
            [(self.load(node), Place::NONE), (self.load(node + WORD), head)]
                .iter()
                .all(|&(link, end)| link == end || self.chunk_if_node(link).is_some())
        }
    }

    /// Makes the lists again, after damage was met at `suspect`. Returns the start of the chunk that was
    /// written to, or `suspect` if no chunk is wrong by itself.
    #[cold]
    pub(super) unsafe fn repair(self, suspect: Place) -> Place {
        // SAFETY: the marks are whole, and say which chunks are free.
        unsafe {
            let damaged = self.free_chunks().find(|&chunk| !self.is_tagged(chunk));
            let damaged =
                damaged.or_else(|| self.free_chunks().find(|&chunk| !self.has_links(chunk)));
            self.rebuild_lists();
            damaged.map_or(suspect, |chunk| chunk.start)
        }
    }

    /// Makes the poison, the lists and the bytes in use again, from the marks alone.
    #[cfg(target_has_atomic = "32")]
    pub(super) unsafe fn rebuild(self) {
        let (control, mut used) = (self.control(), self.extent().size() as u32);
        // SAFETY: the marks are whole, and what they call free is nobody's.
        unsafe {
            for chunk in self.free_chunks() {
                used -= chunk.size() as u32;
                crate::base::poison::fill(self.pointer(chunk.start), chunk.size());
            }
            self.rebuild_lists();
        }
        control.used.set(used);
        control.peak.set(control.peak.get().max(used));
    }

    /// Tags and links every free chunk, from the marks alone.
    unsafe fn rebuild_lists(self) {
        // SAFETY: the marks are whole, and a scan reads nothing else.
        unsafe {
            self.clear_lists();
            self.free_chunks().for_each(|chunk| self.link_spare(chunk));
        }
    }
}
