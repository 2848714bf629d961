//! Reads and converts a range in the first layout, which stored shared pools may have.
//!
//! ```text
//! | control, 56 B | bitmap | bin occupancy | list heads | shelves, from 2 MiB | granules ...
//! ```
//!
//! Granules count from 1, between two guards that look used. Each word of the bitmap is a `starts` and
//! a `flags`: a start bit begins a chunk, and the flag under it says that the chunk is free. The first
//! and the last word that lie wholly inside a chunk hold its length in `flags`. A free chunk begins with
//! `next` and `back`, as offsets from the control block. A *parked* one has a `back` of 1, may touch
//! other free chunks, and is on the shelf for its length.
//!
//! Blocks cannot move, since the pool's users hold their offsets. They need not: the present tables are
//! never larger than these.

use core::ptr::NonNull;

use super::bank::Role;
use super::bins::Bin;
use super::control::{Control, Geometry, Range};
use super::marks::Marks;
use super::place::{Extent, GRANULE, Place};

const CONTROL: usize = 56;
/// The bitmap has a word of margin before it.
const BITMAP: usize = CONTROL + 8;
/// `used`, `peak`, `failures` and `misuses`; the first two count granules.
const FIGURES: usize = 40;
const PARKED: usize = 1;

/// What the first layout made of a size.
#[derive(Clone, Copy)]
pub(super) struct FirstLayout {
    granules: usize,
    /// The offset of granule 0, the first guard.
    origin: usize,
    occupancy: usize,
    heads: usize,
    bins: usize,
    precision: usize,
    shelves: usize,
    shelf_depth: usize,
    trail: usize,
    poisoned: bool,
}

/// A chunk, in granules.
#[derive(Clone, Copy)]
struct Chunk {
    start: usize,
    end: usize,
    free: bool,
}

impl FirstLayout {
    /// For an aligned range of `size`, from 128 bytes to 4 GiB.
    pub(super) fn of(size: usize, poisoned: bool) -> Self {
        let most = (size - CONTROL) / GRANULE;
        let precision = match most {
            ..64 => 0,
            64..1024 => 2,
            1024..16384 => 3,
            _ => 5,
        };
        let bins = Bin::of(most, precision).0 + 1;
        let shelves = if size >= 2 << 20 && !poisoned { 64 } else { 0 };
        let occupancy = CONTROL + ((most + 1) / 32 + 3) * 8;
        let heads = occupancy + (bins / 32 + 2) * 4;
        let first = (heads + bins * 4).next_multiple_of(GRANULE) + shelves * 8;
        let (granules, origin) = ((size - first) / GRANULE, first - GRANULE);
        let (shelf_depth, trail) = ((size >> 17).min(64), size % GRANULE);
        Self {
            granules,
            origin,
            occupancy,
            heads,
            bins,
            precision,
            shelves,
            shelf_depth,
            trail,
            poisoned,
        }
    }

    fn offset(&self, granule: usize) -> usize {
        self.origin + granule * GRANULE
    }

    /// The chunk at `start`, which the last guard ends. Reads no word of the bitmap before its own.
    fn chunk_at(&self, start: usize, word: impl Fn(usize) -> u32) -> Chunk {
        let starts = |granule: usize| word(BITMAP + granule / 32 * 8) >> (granule % 32);
        let mut end = start + 1;
        while starts(end) == 0 {
            end = (end | 31) + 1;
        }
        let free = word(BITMAP + start / 32 * 8 + 4) >> (start % 32) & 1 != 0;
        Chunk { start, end: end + starts(end).trailing_zeros() as usize, free }
    }

    /// Makes every check that the first layout's `validate` made. Fails with the offset of a contradiction.
    pub(super) fn check(self, range: &[u8]) -> Result<(), usize> {
        let audit = Audit { layout: self, range };
        audit.control()?;
        let free = audit.chunks()?;
        if audit.listed(free)? + audit.parked()? == free { Ok(()) } else { Err(self.heads) }
    }

    /// Rewrites the tables and the free chunks. No live block is touched.
    ///
    /// # Safety
    ///
    /// The range at `start` is the caller's alone and has passed [`check`](Self::check), and `geometry`
    /// was planned for it.
    pub(super) unsafe fn convert(self, start: NonNull<u8>, geometry: Geometry) {
        let all = geometry.extent();
        debug_assert!(all.start.0 <= self.offset(1) && all.end.0 == self.offset(self.granules + 1));
        // SAFETY: nothing else uses the range, and `check` has found that its chunks tile it.
        // The new marks are first built at the very start of the range.
        // They lag the old bitmap by 8 words there, and the old tables are at most 3 words' worth of
        // granules longer, so no word is overwritten before it has been read.
        unsafe {
            let word = |offset: usize| start.add(offset).cast::<u32>().read();
            let [used, peak, failures, misuses] = [0, 4, 8, 12].map(|at| word(FIGURES + at));
            let draft = Marks::at(start.as_ptr().wrapping_sub(Marks::offset_of(all.start)));
            let (mut granule, mut drafted) = (1, 0);
            while granule <= self.granules {
                let chunk = self.chunk_at(granule, word);
                let extent =
                    Extent::new(Place(self.offset(chunk.start)), Place(self.offset(chunk.end)));
                let reach =
                    Marks::offset_of(extent.end) - Marks::offset_of(all.start) + Marks::WORD;
                start.add(drafted).write_bytes(0, reach - drafted);
                if !chunk.free {
                    draft.toggle(extent);
                }
                (granule, drafted) = (chunk.end, reach);
            }

            let marks = geometry.marks_place().0;
            start.copy_to(start.add(marks), drafted);
            start.write_bytes(0, marks);
            start.add(marks + drafted).write_bytes(0, all.start.0 - marks - drafted);
            let range = Range::describe(start.as_ptr(), geometry, Role::DEFAULT);
            range.marks().set_guards(all);
            range.rebuild();
            let control: &Control = range.control();
            control.peak.set(peak.clamp(used, self.granules as u32) * GRANULE as u32);
            control.failures.set(failures);
            control.misuses.set(misuses);
        }
    }
}

/// A range that is only read, and of which nothing is trusted.
struct Audit<'a> {
    layout: FirstLayout,
    range: &'a [u8],
}

fn require(sound: bool, offset: usize) -> Result<(), usize> {
    if sound { Ok(()) } else { Err(offset) }
}

impl Audit<'_> {
    fn bytes<const N: usize>(&self, offset: usize) -> [u8; N] {
        core::array::from_fn(|index| self.range[offset + index])
    }

    fn word(&self, offset: usize) -> u32 {
        u32::from_ne_bytes(self.bytes(offset))
    }

    fn link(&self, offset: usize) -> usize {
        (self.word(offset) ^ if self.layout.poisoned { 0xb5c3_9e6a } else { 0 }) as usize
    }

    /// Whether a chunk begins at `granule`, and if so whether it is free.
    fn state(&self, granule: usize) -> Option<bool> {
        let bit =
            |half: usize| self.word(BITMAP + granule / 32 * 8 + half) >> (granule % 32) & 1 != 0;
        bit(0).then(|| bit(4))
    }

    fn is_parked(&self, granule: usize) -> bool {
        !self.layout.poisoned && self.link(self.layout.offset(granule) + 4) == PARKED
    }

    /// The free chunk at any `offset`.
    fn free_chunk(&self, offset: usize) -> Option<Chunk> {
        let granule = offset.checked_sub(self.layout.origin)? / GRANULE;
        let inside =
            (1..=self.layout.granules).contains(&granule) && offset.is_multiple_of(GRANULE);
        (inside && self.state(granule)?).then(|| self.layout.chunk_at(granule, |at| self.word(at)))
    }

    fn control(&self) -> Result<(), usize> {
        let it = &self.layout;
        let half = |offset| usize::from(u16::from_ne_bytes(self.bytes(offset)));
        let stored = (
            [0, 4, 8, 12].map(|offset| self.word(offset) as usize),
            [16, 20].map(half),
            [18, 19, 22, 23].map(|offset| usize::from(self.range[offset])),
        );
        let planned = (
            [it.granules, it.origin, it.occupancy, it.heads],
            [it.bins, it.shelf_depth],
            [it.precision, it.shelves, 0, it.trail],
        );
        require(stored == planned, 0)
    }

    /// Checks the bitmap and the count of used granules. Returns how many chunks are free.
    fn chunks(&self) -> Result<usize, usize> {
        let layout = &self.layout;
        let guarded = [0, layout.granules + 1].map(|guard| self.state(guard)) == [Some(false); 2];
        require(guarded && self.state(1).is_some(), BITMAP)?;
        let (mut granule, mut used, mut free, mut after_listed) = (1, 0, 0, false);
        while granule <= layout.granules {
            let chunk = layout.chunk_at(granule, |at| self.word(at));
            let (len, offset) = (chunk.end - chunk.start, layout.offset(chunk.start));
            let (first, end) = (chunk.start / 32 + 1, chunk.end / 32);
            let holds_len = |word: usize| self.word(BITMAP + word * 8 + 4) as usize == len;
            require(first >= end || holds_len(first) && holds_len(end - 1), offset)?;

            let listed = chunk.free && !self.is_parked(chunk.start);
            require(!(listed && after_listed), offset)?;
            if chunk.free && layout.poisoned {
                let body = &self.range[offset + GRANULE..layout.offset(chunk.end)];
                require(body.iter().all(|&byte| byte == 0xdf), offset)?;
            }
            (used, free) = if chunk.free { (used, free + 1) } else { (used + len, free) };
            (granule, after_listed) = (chunk.end, listed);
        }
        require(used == self.word(FIGURES) as usize, FIGURES).map(|()| free)
    }

    /// Checks the lists and their occupancy against a bitmap with `free` chunks, and counts theirs.
    fn listed(&self, free: usize) -> Result<usize, usize> {
        let layout = &self.layout;
        let (mut listed, mut occupied) = (0, [0u32; 32]);
        for bin in 0..layout.bins {
            let mut link = layout.heads + bin * 4;
            while let offset @ 1.. = self.link(link) {
                listed += 1;
                let chunk = self.free_chunk(offset).filter(|_| listed <= free).ok_or(link)?;
                let belongs = Bin::of(chunk.end - chunk.start, layout.precision).0 == bin;
                require(belongs && self.link(offset + 4) == link, offset)?;
                occupied[bin / 32] |= 1 << (bin % 32);
                link = offset;
            }
        }
        let mut summary = 0;
        for (index, &word) in occupied.iter().enumerate().take(layout.bins / 32 + 1) {
            require(self.word(layout.occupancy + 4 + index * 4) == word, layout.occupancy)?;
            summary |= u32::from(word != 0) << index;
        }
        require(self.word(layout.occupancy) == summary, layout.occupancy).map(|()| listed)
    }

    /// Checks the shelves, each a top and a depth, and counts their chunks.
    fn parked(&self) -> Result<usize, usize> {
        let mut parked = 0;
        for len in 1..=self.layout.shelves {
            let mut link = self.layout.origin - (len - 1) * 8;
            let depth = self.word(link + 4) as usize;
            require(depth <= self.layout.shelf_depth, link)?;
            for _ in 0..depth {
                let chunk = self.free_chunk(self.link(link)).ok_or(link)?;
                require(self.is_parked(chunk.start) && chunk.end - chunk.start == len, link)?;
                link = self.link(link);
            }
            require(self.link(link) == 0, link)?;
            parked += depth;
        }
        Ok(parked)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[cfg_attr(miri, ignore = "too many sizes")]
    fn the_present_tables_are_never_larger_and_at_most_the_shelves_smaller() {
        let doublings = (15..if usize::BITS == 64 { 32 } else { 30 })
            .flat_map(|power| (0..600).map(move |less| (2 << power) - less));
        for size in (128..300_000).chain(doublings) {
            let (first, now) =
                (FirstLayout::of(size, false), Geometry::plan(32, size, GRANULE).unwrap());
            assert_eq!(now.extent().start.0 + first.shelves * 8, first.offset(1), "{size}");
            assert_eq!(now.extent().end.0, first.offset(first.granules + 1), "{size}");
        }
    }
}
