//! Reading one range without changing it: its figures, its chunks and its consistency.
//!
//! The `unsafe fn`s here need that nothing changes the range meanwhile.

use core::iter;

use super::chunks::Extent;
use super::control::{GRANULE, Range};
use super::lists::BACK;
use super::{Stats, poison};
use crate::Bytes;
use crate::Corruption;
use crate::arena::error::corrupt_at;

impl Range {
    pub(super) unsafe fn stats(self) -> Stats {
        let control = self.control();
        let bytes = |granules: usize| Bytes::of(granules * GRANULE);
        Stats {
            used: bytes(control.used.get() as usize),
            free: bytes(self.granules() - control.used.get() as usize),
            overhead: Bytes::of(control.geometry.overhead()),
            peak: bytes(control.peak.get() as usize),
            // SAFETY: the caller's promise.
            largest_free: bytes(unsafe { self.largest_listed().max(self.largest_with_parked()) }),
            failures: control.failures.get(),
            misuses: control.misuses.get(),
        }
    }

    /// The length of the first chunk in the highest bin: the search looks at no other there.
    unsafe fn largest_listed(self) -> usize {
        // SAFETY: an occupied bin has a first chunk.
        unsafe {
            let first = self.occupancy().last().map(|bin| self.granule(self.load(self.head(bin))));
            first.map_or(0, |start| self.edges().chunk_at(start).len())
        }
    }

    /// The longest chunk that merging the parked ones would make.
    unsafe fn largest_with_parked(self) -> usize {
        let edges = self.edges();
        let mut largest = 0;
        for shelf in (1..).map_while(|len| self.shelf(len)) {
            let mut chunk = shelf.top.get();
            // SAFETY: a shelf links parked chunks, and the guards end each walk over free ones.
            unsafe {
                while chunk != 0 {
                    let mut start = self.granule(chunk);
                    let before = edges.chunk_before(start).start;
                    if self.is_listed(before) {
                        start = before;
                    }
                    // Each stretch of free chunks is measured once, from its first parked one.
                    if !edges.is_free(edges.chunk_before(start).start) {
                        let mut end = start;
                        while edges.is_free(end) {
                            end = edges.chunk_at(end).end;
                        }
                        largest = largest.max(end - start);
                    }
                    chunk = self.load(chunk);
                }
            }
        }
        largest
    }

    /// Every chunk in address order, and whether it is free.
    pub(super) unsafe fn walk(self) -> impl Iterator<Item = (Extent, bool)> {
        let mut start = 1;
        iter::from_fn(move || {
            // SAFETY: `start` is where a chunk begins.
            (start <= self.granules()).then(|| unsafe {
                let chunk = self.edges().chunk_at(start);
                start = chunk.end;
                (chunk, self.edges().is_free(chunk.start))
            })
        })
    }

    /// Trusts only the geometry, so it is safe on a range in any state.
    pub(super) unsafe fn validate(self) -> Result<(), Corruption> {
        let (mut used, mut free, mut after_listed) = (0, 0, false);
        // SAFETY: the audit passes only chunks that lie in the range.
        unsafe {
            let audit = self.edges().audit(self.granules(), |chunk, is_free| {
                let listed = self.is_listed(chunk.start);
                let unmerged = core::mem::replace(&mut after_listed, listed) && listed;
                if !is_free {
                    used += chunk.len();
                    return true;
                }
                free += 1;
                let body = (self.pointer(chunk.start + 1), (chunk.len() - 1) * GRANULE);
                !unmerged && poison::first_damage(body.0, body.1).is_none()
            });
            audit.map_err(|granule| corrupt_at(self.address(granule)))?;
            let linked = self.count_listed(free)? + self.count_parked()?;
            let occupied = |bin| self.load(self.head(bin)) != 0;
            let sound = linked == free
                && used == self.control().used.get() as usize
                && self.occupancy().agrees(self.geometry().bins.into(), occupied);
            if sound { Ok(()) } else { Err(self.corrupt(0)) }
        }
    }

    /// Checks every list against an audited bitmap with `free` chunks.
    unsafe fn count_listed(self, free: usize) -> Result<usize, Corruption> {
        let mut listed = 0;
        for bin in 0..self.geometry().bins.into() {
            let mut link = self.head(bin);
            // SAFETY: a link is followed only after the bitmap has vouched for it.
            unsafe {
                while let chunk @ 1.. = self.load(link) {
                    listed += 1;
                    if listed > free || !self.is_free_chunk(chunk) {
                        return Err(self.corrupt(link));
                    }
                    let len = self.edges().chunk_at(self.granule(chunk)).len();
                    if self.load(chunk + BACK) != link || self.bin(len) != bin {
                        return Err(self.corrupt(chunk));
                    }
                    link = chunk;
                }
            }
        }
        Ok(listed)
    }

    /// Checks every shelf against an audited bitmap.
    unsafe fn count_parked(self) -> Result<usize, Corruption> {
        let mut parked = 0;
        for (len, shelf) in (1..).map_while(|len| Some((len, self.shelf(len)?))) {
            let (mut link, mut chunk) = (0, shelf.top.get());
            for _ in 0..shelf.depth.get().min(self.geometry().shelf_depth.into()) {
                // SAFETY: a link is followed only after the bitmap has vouched for it.
                unsafe {
                    let start = self.granule(chunk);
                    if !self.is_free_chunk(chunk)
                        || self.is_listed(start)
                        || self.edges().chunk_at(start).len() != len
                    {
                        return Err(self.corrupt(link));
                    }
                    (link, chunk) = (chunk, self.load(chunk));
                }
                parked += 1;
            }
            if chunk != 0 || shelf.depth.get() > self.geometry().shelf_depth.into() {
                return Err(self.corrupt(link));
            }
        }
        Ok(parked)
    }

    fn corrupt(self, offset: u32) -> Corruption {
        corrupt_at(self.base().addr().get() + offset as usize)
    }
}
