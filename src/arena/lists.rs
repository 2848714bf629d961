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
//! All these words lie in free memory, where an overrun or a stale pointer can reach them. So a tag is used
//! only if the chunk's other end repeats it, and a link only if it is returned. A chunk that leaves its list
//! is wiped of them, so that no stale word can vouch for a damaged one.
//!
//! The `unsafe fn`s here need exclusive use of the range, and arguments that are what their names say.

use core::hint::select_unpredictable;
use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::compiler_fence;

use super::bins::Bin;
use super::control::Range;
use super::place::{BRANCHLESS, Extent, GRANULE, Place};
use crate::base::hint::cold_path;
use crate::base::poison;

/// The size of a link or a tag, and so where `back` lies in a node.
pub(super) const WORD: usize = size_of::<u32>();
/// How far the node of a tagged chunk is from its end.
pub(super) const TAIL: usize = 3 * WORD;
/// With poison, words are stored scrambled, so that a stray zero does not pass for a list's end.
const SCRAMBLE: u32 = if poison::ENABLED { 0xb5c3_9e6a } else { 0 };

/// A free chunk, as its tags give it.
#[derive(Clone, Copy)]
pub(super) struct Listed {
    pub(super) extent: Extent,
    pub(super) node: Place,
}

/// Keeps the compiler from loading or working out early what a small core has no register for.
#[inline(always)]
pub(super) fn in_order() {
    if !BRANCHLESS {
        compiler_fence(SeqCst);
    }
}

/// The result of a step that fails. A small core would otherwise load it before each test, and give it a
/// register.
#[inline(always)]
pub(super) fn refused<T>(result: T) -> T {
    cold_path();
    in_order();
    result
}

/// One of two values, which are worked out beforehand only where that is quicker than a branch.
#[inline(always)]
fn choose<T>(first: bool, one: impl FnOnce() -> T, other: impl FnOnce() -> T) -> T {
    if BRANCHLESS {
        select_unpredictable(first, one(), other())
    } else if first {
        in_order();
        one()
    } else {
        other()
    }
}

/// Whether two nodes lie at the same offset in their granules, as those of one list do.
#[inline(always)]
const fn are_alike(one: Place, other: Place) -> bool {
    (one.0 ^ other.0).is_multiple_of(GRANULE)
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

    /// Whether `word`, which is aligned but may be anywhere, is among the granules and holds `value`.
    #[inline(always)]
    unsafe fn holds(self, word: Place, value: Place) -> bool {
        // SAFETY: the extent is that of the granules.
        unsafe { self.holds_in(self.extent(), word, value) }
    }

    /// As [`holds`](Self::holds), in `part` of the granules. A chunk's other end is looked for only on its own side: a
    /// stray 1 claims a size of 0, and the live block on the other side may well begin with a 1 too.
    #[inline(always)]
    unsafe fn holds_in(self, part: Extent, word: Place, value: Place) -> bool {
        // SAFETY: it is read only if it is in the range.
        part.contains(word) && unsafe { self.load(word) } == value
    }

    /// Overwrites a tag or a link that is no longer one.
    #[inline(always)]
    pub(super) unsafe fn wipe(self, word: Place) {
        // SAFETY: it is an aligned word of a free chunk.
        unsafe {
            if poison::ENABLED {
                poison::fill(self.pointer(word), WORD);
            } else {
                self.store(word, Place::NONE);
            }
        }
    }

    /// The size that the tag of a chunk of two or more granules claims, from its `node`.
    #[inline(always)]
    pub(super) unsafe fn claimed_size(self, node: Place) -> usize {
        // SAFETY: the tag follows the links.
        unsafe { self.load(node + 2 * WORD) }.0.wrapping_sub(1)
    }

    /// The chunk of two or more granules that has this `node`, unless its tags disagree or give it under `least` bytes,
    /// which its bin has promised.
    #[inline(always)]
    pub(super) unsafe fn long_chunk_of(self, node: Place, least: usize) -> Option<Extent> {
        // SAFETY: the node is real, and the other end is read only if it is aligned and among the granules.
        unsafe {
            let (end, size) = (node + TAIL, self.claimed_size(node));
            let sound = size.is_multiple_of(GRANULE)
                && (least..=end - self.extent().start).contains(&size)
                && self.load(end - size) == Place(size) + 1;
            sound.then_some(Extent::new(end - size, end))
        }
    }

    /// The free chunk that begins at `start`, unless its tags disagree. Only its links can prove it real.
    #[inline(always)]
    pub(super) unsafe fn chunk_from(self, start: Place) -> Option<Listed> {
        // SAFETY: a free chunk begins with a tag or a link, and `holds` takes any aligned place.
        unsafe {
            let tag = self.load(start);
            let (short, end) = (!(tag - 1).0.is_multiple_of(GRANULE), start + tag.0 - 1);
            let after = Extent::new(start, self.extent().end);
            if !self.is_short_or_holds(short, after, [start, end - WORD], tag) {
                return None;
            }
            let node = choose(short, || start, || end - TAIL);
            Some(Listed {
                extent: Extent::new(start, choose(short, || start + GRANULE, || end)),
                node,
            })
        }
    }

    /// As [`chunk_from`](Self::chunk_from), for the free chunk that ends at `end`.
    #[inline(always)]
    pub(super) unsafe fn chunk_to(self, end: Place) -> Option<Listed> {
        // SAFETY: a free chunk ends with a tag or a link, and `holds` takes any aligned place.
        unsafe {
            let tag = self.load(end - WORD);
            let (short, start) = (!(tag - 1).0.is_multiple_of(GRANULE), end - tag.0 + 1);
            let before = Extent::new(self.extent().start, end);
            if !self.is_short_or_holds(short, before, [end - WORD, start], tag) {
                return None;
            }
            let node = choose(short, || end - GRANULE, || end - TAIL);
            Some(Listed { extent: Extent::new(choose(short, || node, || start), end), node })
        }
    }

    /// Whether the `tag` that was read from `near` is repeated at `far` on that `side`, or need not be.
    #[inline(always)]
    unsafe fn is_short_or_holds(
        self,
        short: bool,
        side: Extent,
        [near, far]: [Place; 2],
        tag: Place,
    ) -> bool {
        // SAFETY: `far` is aligned unless the chunk is short.
        unsafe {
            if BRANCHLESS {
                self.holds_in(side, select_unpredictable(short, near, far), tag)
            } else {
                short || self.holds_in(side, far, tag)
            }
        }
    }

    /// The node after `node`, or `Place::NONE`, unless the link is not returned.
    #[inline(always)]
    pub(super) unsafe fn next_of(self, node: Place) -> Option<Place> {
        // SAFETY: a node has both links. Those of one list all lie alike in their granules, so one that
        // passes that test is aligned.
        unsafe {
            let next = self.load(node);
            let last = next == Place::NONE;
            let sound = if BRANCHLESS {
                let (word, value) = select_unpredictable(last, (node, next), (next + WORD, node));
                (last | are_alike(next, node)) && self.holds(word, value)
            } else {
                last || are_alike(next, node) && self.holds(next + WORD, node)
            };
            sound.then_some(next)
        }
    }

    /// Whether `back`, which may be any place, is a link that leads to `node`.
    #[inline(always)]
    pub(super) unsafe fn leads_to(self, back: Place, node: Place) -> bool {
        let (heads, all) = (self.geometry().head(Bin(0)), self.extent());
        let is_link = choose(
            back < all.start,
            || (back >= heads) & back.0.is_multiple_of(WORD),
            || all.contains(back) & are_alike(back, node),
        );
        // SAFETY: it is an aligned word among the heads or the granules.
        is_link && unsafe { self.load(back) } == node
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
                // With no next node, this writes the head again.
                self.store(select_unpredictable(next == Place::NONE, head, next + WORD), node);
                self.occupancy().mark(bin);
            } else if next == Place::NONE {
                self.occupancy().toggle(bin);
            } else {
                // With poison, damage to the link is carried over, not hidden.
                let damage = if poison::ENABLED { self.load(next + WORD).0 ^ head.0 } else { 0 };
                self.store(next + WORD, Place(node.0 ^ damage));
            }
        }
    }

    /// As [`link`](Self::link), unless `spare` is empty. For the rarer paths, which share this one copy of
    /// the code.
    #[inline(never)]
    pub(super) unsafe fn link_spare(self, spare: Extent) {
        if spare.start != spare.end {
            // SAFETY: the chunk is free and not empty.
            unsafe { self.link(spare) }
        }
    }

    /// Makes the link `back`, which is the head of `bin` if there is one, lead to `next`.
    #[inline(always)]
    unsafe fn bypass(self, back: Place, next: Place, bin: impl FnOnce() -> Option<Bin>) {
        let last = next == Place::NONE;
        // SAFETY: `back` is a link, and `next` a node or nothing.
        unsafe {
            self.store(back, next);
            if BRANCHLESS {
                let (word, value) = select_unpredictable(last, (back, next), (next + WORD, back));
                self.store(word, value);
                let bin = bin();
                self.occupancy().toggle_if(bin.unwrap_or(Bin(0)), last & bin.is_some());
            } else if !last {
                self.store(next + WORD, back);
            } else if let Some(bin) = bin() {
                self.occupancy().toggle(bin);
            }
        }
    }

    /// Unlinks the first `node` of `bin`, unless it is damaged. Knows nothing of poison, and leaves the
    /// chunk's first word to the caller.
    #[inline(always)]
    pub(super) unsafe fn pop(self, node: Place, bin: Bin) -> bool {
        // SAFETY: the head leads to the node, whose `next` is followed only once it has been returned.
        unsafe {
            let Some(next) = self.next_of(node) else { return refused(false) };
            self.wipe(node);
            self.bypass(self.geometry().head(bin), next, || Some(bin));
        }
        true
    }

    /// Unlinks and wipes `node`, unless a link is damaged. Leaves the chunk's first word to the caller.
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    #[cfg_attr(not(target_pointer_width = "64"), inline(never))]
    pub(super) unsafe fn unlink(self, node: Place) -> bool {
        // SAFETY: `node` is that of a chunk whose tags agree, in a range that nothing else uses.
        unsafe { self.unlink_here(node) }
    }

    /// As [`unlink`](Self::unlink), with no call.
    #[inline(always)]
    pub(super) unsafe fn unlink_here(self, node: Place) -> bool {
        // SAFETY: the chunk's tags agree, so its words are in the range; the links are checked before use.
        unsafe {
            let back = self.load(node + WORD);
            let bin = || self.geometry().bin_headed_by(back);
            if !self.leads_to(back, node) {
                return refused(false);
            }
            let Some(next) = self.next_of(node) else { return refused(false) };
            self.wipe(node);
            self.wipe(node + WORD);
            self.bypass(back, next, bin);
            if poison::ENABLED {
                self.wipe(end_of(node) - WORD);
            }
            true
        }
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
