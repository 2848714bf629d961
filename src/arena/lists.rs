//! The free chunks of one range: their size tags, and the lists that they are on.
//!
//! ```text
//! 8 bytes        | next | back |
//! 16 or more     | size + 1 | ... | next | back | size + 1 |
//!                                 ^ the node, which links point at
//! ```
//!
//! Links are even and tags are odd, so a chunk is read from either end. `back` is the link that leads
//! here: a head or a `next`. The node lies at the end, where it can stay when a block is cut off the start.
//!
//! The `unsafe fn`s here need exclusive use of the range, and arguments that are what their names say.

use core::hint::select_unpredictable;
use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::compiler_fence;

use super::bins::Bin;
use super::control::{Range, SCRATCH};
use super::place::{BRANCHLESS, Extent, GRANULE, Place};
use crate::base::poison;

/// The size of a link or a tag, and so where `back` lies in a node.
pub(super) const WORD: usize = size_of::<u32>();
/// How far the node of a tagged chunk is from its end.
pub(super) const TAIL: usize = 3 * WORD;
/// With poison, words are stored scrambled, so that a stray zero does not pass for a list's end.
const SCRAMBLE: u32 = if poison::ENABLED { 0xb5c3_9e6a } else { 0 };

/// A free chunk that is on its list.
#[derive(Clone, Copy)]
pub(super) struct Listed {
    pub(super) extent: Extent,
    pub(super) node: Place,
}

/// One of two values, which are worked out beforehand only where that is quicker than a branch.
#[inline(always)]
fn choose<T>(first: bool, one: impl FnOnce() -> T, other: impl FnOnce() -> T) -> T {
    if BRANCHLESS {
        select_unpredictable(first, one(), other())
    } else if first {
        // Keeps the compiler from working out both.
        compiler_fence(SeqCst);
        one()
    } else {
        other()
    }
}

#[inline(always)]
pub(super) fn node_of(chunk: Extent) -> Place {
    select_unpredictable(chunk.size() == GRANULE, chunk.start, chunk.end - TAIL)
}

/// The end of the chunk that has this `node`.
#[inline(always)]
pub(super) fn end_of(node: Place) -> Place {
    Place((node + TAIL).0 / GRANULE * GRANULE)
}

impl Range {
    #[inline(always)]
    pub(super) unsafe fn load(self, word: Place) -> Place {
        // SAFETY: it is an aligned word in the range.
        Place((unsafe { self.pointer(word).cast::<u32>().read() } ^ SCRAMBLE) as usize)
    }

    #[inline(always)]
    unsafe fn store(self, word: Place, value: Place) {
        // SAFETY: it is an aligned word in the range.
        unsafe { self.pointer(word).cast::<u32>().write(value.0 as u32 ^ SCRAMBLE) }
    }

    /// Changes the `back` of `node` from `old` to `new`. At the end of a list, where there is no node,
    /// toggles the mark of the bin that has thus become empty or has ceased to be, if any.
    #[inline(always)]
    unsafe fn redirect(
        self,
        node: Place,
        old: Place,
        new: Place,
        bin: impl FnOnce() -> Option<Bin>,
    ) {
        let last = node == Place::NONE;
        // SAFETY: a node has both links. With poison, damage is carried over, not hidden.
        unsafe {
            if BRANCHLESS && !poison::ENABLED {
                self.store(select_unpredictable(last, SCRATCH, node + WORD), new);
                let bin = bin();
                self.occupancy().toggle_if(bin.unwrap_or(Bin(0)), last & bin.is_some());
            } else if !last {
                let damage = if poison::ENABLED { self.load(node + WORD).0 ^ old.0 } else { 0 };
                self.store(node + WORD, Place(new.0 ^ damage));
            } else if let Some(bin) = bin() {
                self.occupancy().toggle(bin);
            }
        }
    }

    #[inline(always)]
    pub(super) unsafe fn chunk_of(self, node: Place) -> Listed {
        let end = end_of(node);
        // SAFETY: a chunk ends with a tag or a link.
        Listed { node, ..unsafe { self.chunk_to(end) } }
    }

    /// The free chunk that begins at `start`.
    #[inline(always)]
    pub(super) unsafe fn chunk_from(self, start: Place) -> Listed {
        // SAFETY: a free chunk begins with a tag or a link.
        let tag = unsafe { self.load(start) }.0;
        let short = tag.is_multiple_of(2);
        let end = choose(short, || start + GRANULE, || start + tag - 1);
        Listed { extent: Extent::new(start, end), node: choose(short, || start, || end - TAIL) }
    }

    /// The free chunk that ends at `end`.
    #[inline(always)]
    pub(super) unsafe fn chunk_to(self, end: Place) -> Listed {
        // SAFETY: a free chunk ends with a tag or a link.
        let tag = unsafe { self.load(end - WORD) }.0;
        let short = tag.is_multiple_of(2);
        let start = choose(short, || end - GRANULE, || end - tag + 1);
        Listed { extent: Extent::new(start, end), node: choose(short, || start, || end - TAIL) }
    }

    /// Writes the size to both ends. In a chunk of one granule, the links then replace it.
    #[inline(always)]
    pub(super) unsafe fn tag(self, chunk: Extent) {
        let tag = Place(chunk.size() + 1);
        // SAFETY: a free chunk is ours.
        unsafe {
            self.store(chunk.start, tag);
            self.store(chunk.end - WORD, tag);
        }
    }

    /// Tags a free `chunk` that touches no other, and makes it the first in its bin.
    #[inline(always)]
    pub(super) unsafe fn link(self, chunk: Extent) {
        // SAFETY: a free chunk is ours, and a head leads to a node or to nothing.
        unsafe {
            self.tag(chunk);
            let (node, bin) = (node_of(chunk), self.geometry().bin(chunk.size()));
            let head = self.geometry().head(bin);
            let next = self.load(head);
            self.store(head, node);
            self.store(node, next);
            self.store(node + WORD, head);
            if BRANCHLESS && !poison::ENABLED {
                self.store(select_unpredictable(next == Place::NONE, SCRATCH, next + WORD), node);
                self.occupancy().mark(bin);
            } else {
                self.redirect(next, head, node, || Some(bin));
            }
        }
    }

    /// As [`link`](Self::link), unless `spare` is empty. For the rarer paths, which share this one copy of
    /// the code.
    #[inline(never)]
    pub(super) unsafe fn link_spare(self, spare: Extent) {
        if spare.start != spare.end {
            // SAFETY: the caller's promise.
            unsafe { self.link(spare) }
        }
    }

    /// Unlinks the first `node` of `bin`. Leaves poison to the caller.
    #[inline(always)]
    pub(super) unsafe fn pop(self, node: Place, bin: Bin) {
        let head = self.geometry().head(bin);
        // SAFETY: `next` leads to a node or to nothing.
        unsafe {
            let next = self.load(node);
            self.store(head, next);
            self.redirect(next, node, head, || Some(bin));
        }
    }

    #[inline(always)]
    pub(super) unsafe fn unlink(self, chunk: Listed) {
        let Listed { extent, node } = chunk;
        // SAFETY: the links of a listed chunk lead to a head and to other listed chunks.
        unsafe {
            let (next, back) = (self.load(node), self.load(node + WORD));
            self.store(back, next);
            self.redirect(next, node, back, || self.geometry().bin_headed_by(back));
            poison::fill(self.pointer(extent.start), WORD);
            poison::fill(self.pointer(node), extent.end - node);
        }
    }

    /// Unlinks the chunk of `node`. For the rarer paths, which share this one copy of the code.
    #[inline(never)]
    pub(super) unsafe fn unlink_node(self, node: Place) {
        // SAFETY: the caller's promise.
        unsafe { self.unlink(self.chunk_of(node)) }
    }

    /// Empties every list. With poison, zeroing the heads does not.
    pub(super) unsafe fn clear_lists(self) {
        let end = self.geometry().end_bin();
        // SAFETY: there is a head and a bit for each bin, and for the one after the last.
        unsafe {
            for bin in (0..=end.0).map(Bin) {
                self.store(self.geometry().head(bin), Place::NONE);
                if self.occupancy().is_marked(bin) != (bin == end) {
                    self.occupancy().toggle(bin);
                }
            }
        }
    }
}
