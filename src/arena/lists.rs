//! The free lists and shelves of one range, linked by offsets from its control block.
//!
//! ```text
//! listed chunk   | next | back | ...     back: the link that leads here, a head or a `next`
//! parked chunk   | next |  1   | ...
//! ```
//!
//! A parked chunk is free in the bitmap, so a second free is seen, but it is not merged: it waits
//! on the shelf for its length, and the next request of that length takes it without a search.
//!
//! The `unsafe fn`s here need exclusive use of the range, and arguments that are what their names
//! say.

use core::hint::select_unpredictable;

use super::bins::{Occupancy, bin_of};
use super::chunks::{Chunks, Extent, fit};
use super::control::{Control, GRANULE, Range, Shelf};
use super::poison;

/// Where `back` lies in a chunk.
pub(super) const BACK: u32 = 4;
/// No link is odd.
const PARKED: u32 = 1;
/// With poison, links are stored scrambled, so that a stray zero does not pass for a list's end.
const SCRAMBLE: u32 = if poison::ENABLED { 0xb5c3_9e6a } else { 0 };

impl Range {
    #[inline(always)]
    pub(super) unsafe fn load(self, link: u32) -> u32 {
        // SAFETY: a link is an aligned word in the range.
        unsafe { self.part::<u32>(link as usize).read() ^ SCRAMBLE }
    }

    #[inline(always)]
    unsafe fn store(self, link: u32, value: u32) {
        // SAFETY: a link is an aligned word in the range.
        unsafe { self.part::<u32>(link as usize).write(value ^ SCRAMBLE) }
    }

    /// Changes the `back` of `chunk`, which is 0 at the end of a list, from `old` to `new`.
    #[inline(always)]
    unsafe fn redirect(self, chunk: u32, old: u32, new: u32) {
        // The flags of the bitmap's margin word take the write that is not needed.
        let link = select_unpredictable(chunk == 0, size_of::<Control>() as u32, chunk) + BACK;
        // SAFETY: either place is a word of ours. With poison, damage is carried over, not hidden.
        unsafe { self.store(link, if poison::ENABLED { self.load(link) ^ old ^ new } else { new }) }
    }

    #[inline(always)]
    pub(super) fn occupancy(self) -> Occupancy {
        // SAFETY: the geometry's offsets are in the range.
        Occupancy::at(unsafe { self.part(self.geometry().occupancy as usize) })
    }

    #[inline(always)]
    pub(super) fn bin(self, len: usize) -> usize {
        bin_of(len, self.geometry().precision.into())
    }

    /// The link that holds the first chunk of `bin`.
    #[inline(always)]
    pub(super) fn head(self, bin: usize) -> u32 {
        self.geometry().heads + bin as u32 * 4
    }

    /// The shelf for chunks of `len` granules, if they have one.
    #[inline(always)]
    pub(super) fn shelf(&self, len: usize) -> Option<&Shelf> {
        let geometry = self.geometry();
        // SAFETY: the shelves lie just below granule 1, the one for the shortest length last.
        (len.wrapping_sub(1) < geometry.shelves.into())
            .then(|| unsafe { self.part::<Shelf>(geometry.origin as usize).sub(len - 1).as_ref() })
    }

    /// Empties every list. With poison, zeroing the heads does not.
    pub(super) unsafe fn clear_lists(self) {
        let geometry = self.geometry();
        let words = (geometry.heads - geometry.occupancy) as usize;
        // SAFETY: the occupancy words reach to the heads, of which there is one for each bin.
        unsafe {
            self.part::<u8>(geometry.occupancy as usize).write_bytes(0, words);
            (0..geometry.bins.into()).for_each(|bin| self.store(self.head(bin), 0));
        }
    }

    /// Takes `len` granules from the first chunk of the lowest bin whose first chunk has room.
    /// Without extra alignment that is one of the first two bins that it looks at.
    #[cfg_attr(target_pointer_width = "64", inline(never))]
    pub(super) unsafe fn take_listed(self, len: usize, align: usize) -> Option<usize> {
        if len > self.granules() {
            return None;
        }
        let mut bin = self.bin(len);
        // SAFETY: the bins cover every length that fits, and an occupied bin has a first chunk.
        unsafe {
            loop {
                bin = self.occupancy().first_from(bin)?;
                let free = self.edges().chunk_at(self.granule(self.load(self.head(bin))));
                if let Some(part) = fit::<GRANULE>(free, self.address(free.start), len, align) {
                    self.vet(free);
                    self.carve(free, part);
                    return Some(part.start);
                }
                bin += 1;
            }
        }
    }

    /// Takes the chunk of `len` granules that was parked last, if it is aligned well enough.
    #[inline(always)]
    pub(super) unsafe fn take_parked(self, len: usize, align: usize) -> Option<usize> {
        let shelf = self.shelf(len)?;
        let top = shelf.top.get();
        if top == 0 || (self.base().addr().get() + top as usize) & (align - 1) != 0 {
            return None;
        }
        let start = self.granule(top);
        // SAFETY: a shelf holds parked chunks.
        unsafe {
            shelf.top.set(self.load(top));
            self.edges().set_free(start, false);
        }
        shelf.depth.set(shelf.depth.get() - 1);
        Some(start)
    }

    /// Frees `used`: onto its shelf if that has room, else into its neighbours.
    #[inline(always)]
    pub(super) unsafe fn give(self, used: Extent) {
        // SAFETY: the chunk is ours again, and has room for two links.
        unsafe {
            match self.shelf(used.len()) {
                Some(shelf) if shelf.depth.get() < self.geometry().shelf_depth.into() => {
                    let chunk = self.offset(used.start) as u32;
                    shelf.depth.set(shelf.depth.get() + 1);
                    self.store(chunk, shelf.top.replace(chunk));
                    self.store(chunk + BACK, PARKED);
                    self.edges().set_free(used.start, true);
                }
                _ => self.merge(used),
            }
        }
    }

    #[inline(never)]
    unsafe fn merge(self, unlisted: Extent) {
        // SAFETY: the caller's promise.
        unsafe { self.release(unlisted) };
    }

    /// Merges the parked chunk at `start` with its neighbours.
    pub(super) unsafe fn unpark(self, start: usize) {
        // SAFETY: a parked chunk is on the shelf for its length, so the walk ends at it. A shelf's
        // `top` is a link like any other, since there are no shelves with poison.
        unsafe {
            let parked = self.edges().chunk_at(start);
            let chunk = self.offset(start) as u32;
            let Some(shelf) = self.shelf(parked.len()) else { return };
            let mut link = (shelf.top.as_ptr().addr() - self.base().addr().get()) as u32;
            while self.load(link) != chunk {
                link = self.load(link);
            }
            self.store(link, self.load(chunk));
            shelf.depth.set(shelf.depth.get() - 1);
            self.merge(parked);
        }
    }

    /// The start of any parked chunk.
    pub(super) unsafe fn any_parked(self) -> Option<usize> {
        let mut len = 1;
        loop {
            match self.shelf(len)?.top.get() {
                0 => len += 1,
                top => return Some(self.granule(top)),
            }
        }
    }

    /// Whether the chunk at `start` is free and not parked.
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    #[cfg_attr(not(target_pointer_width = "64"), inline(never))]
    pub(super) unsafe fn is_listed(self, start: usize) -> bool {
        // SAFETY: a free chunk holds two links. The guards look used.
        unsafe {
            self.edges().is_free(start)
                && (poison::ENABLED || self.load(self.offset(start) as u32 + BACK) != PARKED)
        }
    }

    /// Whether any `offset` is where a free chunk begins.
    pub(super) unsafe fn is_free_chunk(self, offset: u32) -> bool {
        let (edges, start) = (self.edges(), self.granule(offset));
        // SAFETY: the bitmap is read only for a granule that is in range.
        (1..=self.granules()).contains(&start)
            && self.offset(start) == offset as usize
            && unsafe { edges.is_start(start) && edges.is_free(start) }
    }

    /// The chunk whose links were written to, among `listed` and its neighbours on the list.
    unsafe fn damaged_near(self, listed: Extent) -> Option<u32> {
        let chunk = self.offset(listed.start) as u32;
        // SAFETY: a link is followed only after the bitmap has vouched for it.
        unsafe {
            let (next, back) = (self.load(chunk), self.load(chunk + BACK));
            let first = back == self.head(self.bin(listed.len()));
            if !(next == 0 || self.is_free_chunk(next)) || !(first || self.is_free_chunk(back)) {
                Some(chunk)
            } else if self.load(back) != chunk {
                Some(if first { chunk } else { back })
            } else {
                (next != 0 && self.load(next + BACK) != chunk).then_some(next)
            }
        }
    }

    #[cold]
    unsafe fn rebuild_lists(self) {
        // SAFETY: the bitmap is whole, and with poison no chunk is parked.
        unsafe {
            self.clear_lists();
            for (chunk, _) in self.walk().filter(|&(_, free)| free) {
                self.link(chunk);
            }
        }
    }
}

impl Chunks for Range {
    #[inline(always)]
    unsafe fn define(self, chunk: Extent, free: bool) {
        // SAFETY: the trait's contract.
        unsafe { self.edges().define(chunk, free) }
    }

    #[inline(always)]
    unsafe fn join(self, start: usize) {
        // SAFETY: the trait's contract.
        unsafe { self.edges().join(start) }
    }

    #[inline(always)]
    unsafe fn listed_after(self, edge: usize) -> Option<Extent> {
        // SAFETY: the trait's contract; the last guard is not listed.
        unsafe { self.is_listed(edge).then(|| self.edges().chunk_at(edge)) }
    }

    #[inline(always)]
    unsafe fn listed_before(self, edge: usize) -> Option<Extent> {
        // SAFETY: the trait's contract; the first guard is not listed.
        unsafe { Some(self.edges().chunk_before(edge)).filter(|it| self.is_listed(it.start)) }
    }

    #[inline(always)]
    unsafe fn link(self, free: Extent) {
        let bin = self.bin(free.len());
        let (head, chunk) = (self.head(bin), self.offset(free.start) as u32);
        // SAFETY: a free chunk is ours, and has room for two links.
        unsafe {
            let next = self.load(head);
            self.store(chunk, next);
            self.store(chunk + BACK, head);
            self.store(head, chunk);
            self.redirect(next, head, chunk);
            self.occupancy().insert(bin);
        }
    }

    #[cfg_attr(target_pointer_width = "64", inline(always))]
    #[cfg_attr(not(target_pointer_width = "64"), inline(never))]
    unsafe fn unlink(self, listed: Extent) {
        let (bin, chunk) = (self.bin(listed.len()), self.offset(listed.start) as u32);
        // SAFETY: the links of a listed chunk lead to a head and to other listed chunks.
        unsafe {
            let (next, back) = (self.load(chunk), self.load(chunk + BACK));
            self.store(back, next);
            self.redirect(next, chunk, back);
            self.occupancy().remove_if(bin, self.load(self.head(bin)) == 0);
            poison::fill(self.pointer(listed.start), GRANULE);
        }
    }

    #[inline(always)]
    unsafe fn vet(self, listed: Extent) {
        // SAFETY: the trait's contract.
        unsafe {
            if poison::ENABLED
                && let Some(chunk) = self.damaged_near(listed)
            {
                self.control().damage.set(chunk);
                self.rebuild_lists();
            }
        }
    }
}
