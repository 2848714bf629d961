//! The side bitmap that replaces headers. It marks the two edges of every live block, and is the truth
//! about a range: tags and lists, which lie in free memory, can be made again from it.
//!
//! ```text
//! edge      0 1 2 3 4 5 .. 31 | 32 ....... 63 | 64 ... 95 | 96 97 98 ..
//! starts    1 0 0 0 1 0 ..  0 |  0 .......  0 |  0 ...  0 |  0  0  0 ..
//! ends      1 0 1 0 0 0 ..  0 |   size | 3    |  0 ...  0 |  0  1  0 ..
//!           \___/\__/\________________ live ___________________/\_ free
//!           live  free
//! ```
//!
//! There is an edge between every two granules. Two ends in one word have a start between them, so
//! a word with no start and two low `ends` bits holds no marks. A block that covers a whole word keeps
//! its size in the first such word. The end of any block is therefore found in two words.
//!
//! As guards, the range's first edge is marked as an end, and its last as a start.

use core::hint::assert_unchecked;

use super::bits::{bit_length, lowest_bit};
use super::lists::in_order;
use super::place::{BRANCHLESS, Extent, GRANULE, Place};

/// The bytes that one word describes.
pub(super) const SPAN: usize = 32 * GRANULE;
const SIZE_MARK: u32 = 0b11;

#[derive(Clone, Copy)]
#[repr(C)]
struct Word {
    starts: u32,
    ends: u32,
}

impl Word {
    #[inline(always)]
    const fn holds_size(self) -> bool {
        self.starts | (!self.ends & SIZE_MARK) == 0
    }
}

/// The marks of a block's two neighbours, which are 0 for free memory. A Cortex-M0 would spend
/// instructions on making them `bool`s.
#[derive(Clone, Copy)]
pub(super) struct Sides {
    before: u32,
    after: u32,
}

impl Sides {
    #[inline(always)]
    pub(super) const fn is_free_before(self) -> bool {
        self.before == 0
    }

    #[inline(always)]
    pub(super) const fn is_free_after(self) -> bool {
        self.after == 0
    }
}

/// A view of one bitmap. It points at where the word for `Place(0)` would be.
///
/// Every `unsafe fn` here needs exclusive use of the bitmap, and places that are edges between the
/// two guards, inclusive.
#[derive(Clone, Copy)]
pub(super) struct Marks(*mut Word);

#[inline(always)]
const fn bit(edge: Place) -> u32 {
    1 << (edge.0 / GRANULE % 32)
}

/// The edge with that `number` in the word of `near`.
#[inline(always)]
const fn edge(near: Place, number: usize) -> Place {
    Place(near.0 / SPAN * SPAN + number * GRANULE)
}

/// How many words after the first one the block's end is marked.
#[inline(always)]
const fn words_crossed(block: Extent) -> usize {
    (block.end.0 / SPAN).wrapping_sub(block.start.0 / SPAN)
}

impl Marks {
    /// The bytes of one word.
    pub(super) const WORD: usize = size_of::<Word>();

    /// Bytes of bitmap for up to `granules`, wherever in a word the first one falls.
    pub(super) const fn size_for(granules: usize) -> usize {
        ((granules + 1) / 32 + 2) * Self::WORD
    }

    /// How far the word for `place` is from the word for `Place(0)`.
    #[inline(always)]
    pub(super) const fn offset_of(place: Place) -> usize {
        place.0 / SPAN * Self::WORD
    }

    #[inline(always)]
    pub(super) const fn at(origin: *mut u8) -> Self {
        Self(origin.cast())
    }

    #[inline(always)]
    fn word(self, place: Place) -> *mut Word {
        self.0.wrapping_byte_add(Self::offset_of(place))
    }

    /// Sets the guards of `range`, which may have blocks already.
    #[inline(always)]
    pub(super) unsafe fn set_guards(self, range: Extent) {
        // SAFETY: the bitmap has a word for each edge between the guards, and nothing else uses it.
        unsafe {
            (*self.word(range.start)).ends |= bit(range.start);
            (*self.word(range.end)).starts |= bit(range.end);
        }
    }

    #[inline(always)]
    pub(super) unsafe fn is_start(self, place: Place) -> bool {
        // SAFETY: the bitmap has a word for each edge between the guards, and nothing else uses it.
        unsafe { (*self.word(place)).starts & bit(place) != 0 }
    }

    /// Means nothing for a place inside a block.
    #[inline(always)]
    pub(super) unsafe fn is_end(self, place: Place) -> bool {
        // SAFETY: the bitmap has a word for each edge between the guards, and nothing else uses it.
        unsafe { (*self.word(place)).ends & bit(place) != 0 }
    }

    /// Whether the granule before `place` is free, and the one after it is not.
    #[inline(always)]
    pub(super) unsafe fn ends_free_chunk(self, place: Place) -> bool {
        // SAFETY: the bitmap has a word for each edge between the guards, and nothing else uses it.
        let Word { starts, ends } = unsafe { *self.word(place) };
        starts & !ends & bit(place) != 0
    }

    /// Marks free memory as a block, or removes the marks of a block.
    #[inline(always)]
    pub(super) unsafe fn toggle(self, block: Extent) {
        let first = self.word(block.start);
        // SAFETY: both ends are edges between the guards. The size goes to a word that lies wholly inside the block.
        unsafe {
            (*first).starts ^= bit(block.start);
            let last = self.word(block.end);
            (*last).ends ^= bit(block.end);
            // The first test is implied by the second, and is quicker to settle.
            if (!BRANCHLESS || block.size() > SPAN) && last.addr() - first.addr() > Self::WORD {
                (*first.add(1)).ends ^= block.size() as u32 | SIZE_MARK;
            }
        }
    }

    /// Removes the marks of the live block that begins at `start`, if one does. That is not the guard.
    #[inline(always)]
    pub(super) unsafe fn remove_any(self, start: Place) -> Option<(Extent, Sides)> {
        let (word, low) = (self.word(start), bit(start));
        // SAFETY: the block starts at an edge between the guards. A live block's own end is the next one.
        unsafe {
            let Word { starts, ends } = *word;
            let ahead = ends >> (start.0 / GRANULE % 32) >> 1;
            if starts & low == 0 {
                return None;
            } else if ahead == 0 {
                let block = Extent::new(start, self.end_of(start));
                return Some((block, self.remove_long(block)?));
            }
            let granules = lowest_bit(ahead) + 1;
            let high = low << granules;
            *word = Word { starts: starts ^ low, ends: ends ^ high };
            Some((
                Extent::at(start, granules * GRANULE),
                Sides { before: ends & low, after: starts & high },
            ))
        }
    }

    #[inline(always)]
    pub(super) const fn in_one_word(block: Extent) -> bool {
        (block.start.0 ^ block.end.0) / SPAN == 0
    }

    /// Removes the marks of a block that is [in one word](Self::in_one_word), if it is exactly a live block. Its end may be
    /// past the last guard.
    #[inline(always)]
    pub(super) unsafe fn remove_short(self, start: Place, size: usize) -> Option<Sides> {
        // SAFETY: the start is an edge between the guards, only its word is touched, and the block is shorter than that.
        unsafe {
            assert_unchecked(size < SPAN);
            let (word, low, high) = (self.word(start), bit(start), bit(start) << (size / GRANULE));
            // Of the edges after the start, up to the end, only the end may be marked as one.
            let ends = (*word).ends;
            if ends & (high - low) << 1 != high {
                return None;
            }
            let starts = (*word).starts;
            if starts & low == 0 {
                return None;
            }
            let sides = Sides { before: ends & low, after: starts & high };
            (*word).starts = starts ^ low;
            in_order();
            (*word).ends ^= high;
            Some(sides)
        }
    }

    /// As [`remove_short`](Self::remove_short), for a block of up to a word's span, which may end in the
    /// next word. It does not branch on that.
    #[inline(always)]
    pub(super) unsafe fn remove_near(self, block: Extent) -> Option<Sides> {
        let (first, last) = (self.word(block.start), self.word(block.end));
        // SAFETY: the block starts at an edge between the guards. After the last word of marks come the list heads, which may be
        // read here. They decide nothing, since a live block's own end comes first.
        unsafe {
            let (here, next) = (*first, *first.add(1));
            let low = bit(block.start);
            let ends = u64::from(next.ends) << 32 | u64::from(here.ends);
            let end = u64::from(low) << (block.size() / GRANULE);
            // A size in the next word would look like an end at its first edge.
            let is_size = (end == 1 << 32) & next.holds_size();
            if (here.starts & low == 0) | (ends & (end - u64::from(low)) << 1 != end) | is_size {
                return None;
            }
            let high = (end | end >> 32) as u32;
            let after = (*last).starts & high;
            (*first).starts = here.starts ^ low;
            (*last).ends ^= high;
            Some(Sides { before: here.ends & low, after })
        }
    }

    /// As [`remove_short`](Self::remove_short), for any other block. Its end may be any place up to 3 GiB
    /// after its start.
    #[inline(always)]
    pub(super) unsafe fn remove_long(self, block: Extent) -> Option<Sides> {
        let (first, low) = (self.word(block.start), bit(block.start));
        // SAFETY: the block starts at an edge between the guards. The second word is read only for a live block that reaches it,
        // and the last only once the size is known to be right.
        unsafe {
            if (*first).starts & low == 0 || (*first).ends >> 1 >= low {
                return None;
            }
            let (second, last, high) = (first.add(1), self.word(block.end), bit(block.end));
            let Word { starts, ends } = *second;
            if last == second {
                if ends != high && (starts == 0 || ends & ends.wrapping_neg() != high) {
                    return None;
                }
            } else if starts == 0 && ends as usize == block.size() | SIZE_MARK as usize {
                (*second).ends = 0;
            } else {
                return None;
            }
            in_order();
            (*first).starts ^= low;
            (*last).ends ^= high;
            Some(Sides { before: (*first).ends & low, after: (*last).starts & high })
        }
    }

    /// The block that begins at `start`, which is marked and is not the guard.
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    #[cfg_attr(not(target_pointer_width = "64"), inline(never))]
    pub(super) unsafe fn end_of(self, start: Place) -> Place {
        let first = self.word(start);
        // SAFETY: the block starts at an edge between the guards. If damage leads past the last word, a list head is read.
        unsafe {
            let (mut near, mut ends) = (start, (*first).ends & !1 << (start.0 / GRANULE % 32));
            if ends == 0 {
                let next = *first.add(1);
                if next.holds_size() {
                    return start + (next.ends - SIZE_MARK) as usize;
                }
                (near, ends) = (start + SPAN, next.ends);
            }
            edge(near, lowest_bit(ends))
        }
    }

    /// The last start at or before `place` in its word, or else the last edge of the word before.
    #[inline(always)]
    pub(super) unsafe fn start_near(self, place: Place) -> Result<Place, Place> {
        // SAFETY: the bitmap has a word for each edge between the guards, and nothing else uses it.
        match unsafe { (*self.word(place)).starts } & !(!1 << (place.0 / GRANULE % 32)) {
            0 => Err(edge(place, 0) - GRANULE),
            starts => Ok(edge(place, bit_length(starts) - 1)),
        }
    }

    /// The first start at or after `place` in its word, or else the first edge of the next word.
    #[inline(always)]
    pub(super) unsafe fn start_ahead(self, place: Place) -> Result<Place, Place> {
        // SAFETY: the bitmap has a word for each edge between the guards, and nothing else uses it.
        match unsafe { (*self.word(place)).starts } >> (place.0 / GRANULE % 32) {
            0 => Err(edge(place, 32)),
            starts => Ok(place + lowest_bit(starts) * GRANULE),
        }
    }

    /// The first start at or after `place`, by a scan that the last guard ends.
    pub(super) unsafe fn next_start(self, mut place: Place) -> Place {
        loop {
            // SAFETY: the scan has not passed the guard.
            match unsafe { self.start_ahead(place) } {
                Ok(start) => return start,
                Err(next) => place = next,
            }
        }
    }

    /// Removes what a call that was cut short left of a block's marks: any of its start, its end and its
    /// size, unless all are there. Trusts no bit. Each of its own stores leaves such a state.
    #[cfg(target_has_atomic = "32")]
    pub(super) unsafe fn mend(self, range: Extent) {
        // SAFETY: the last guard is set first, and ends every scan; each end is checked before use.
        unsafe {
            self.set_guards(range);
            for word in (0..=words_crossed(range)).map(|index| self.word(range.start).add(index)) {
                // No size is 0. This is a real end, and after it that of a block with no start.
                if (*word).starts == 0 && (*word).ends == SIZE_MARK {
                    (*word).ends = 1;
                }
            }
            let mut free = range.start;
            loop {
                let start = self.next_start(free);
                self.clear_ends(Extent::new(free, start));
                if start == range.end {
                    return;
                }
                let block = Extent::new(start, self.end_of(start));
                let is_whole = start < block.end
                    && block.end <= self.next_start(start + GRANULE)
                    && block.end.0.is_multiple_of(GRANULE)
                    && self.is_end(block.end)
                    && (words_crossed(block) == 0
                        || (words_crossed(block) > 1) == (*self.word(start).add(1)).holds_size());
                free = if is_whole {
                    block.end
                } else {
                    (*self.word(start)).starts ^= bit(start);
                    start
                };
            }
        }
    }

    /// Clears the `ends` of the edges after the start of `free`, up to and with its end.
    #[cfg(target_has_atomic = "32")]
    unsafe fn clear_ends(self, free: Extent) {
        let last = words_crossed(free);
        for index in 0..=last {
            let from = if index == 0 { (bit(free.start) << 1).wrapping_neg() } else { !0 };
            let to = if index == last { (bit(free.end) << 1).wrapping_sub(1) } else { !0 };
            // SAFETY: both ends of `free` are edges between the guards, so each word from one to the other exists.
            unsafe { (*self.word(free.start).add(index)).ends &= !(from & to) };
        }
    }

    /// Visits every chunk of `range`, and says whether it is live. Trusts no bit. Fails with the place
    /// at which the bitmap contradicts itself or `accept` objects.
    pub(super) unsafe fn audit(
        self,
        range: Extent,
        mut accept: impl FnMut(Extent, bool) -> bool,
    ) -> Result<(), Place> {
        let (mut start, mut bits) = (range.start, 2);
        // SAFETY: the last guard is checked first, and ends every scan; each end is checked before use.
        unsafe {
            if !self.is_end(range.start) || !self.is_start(range.end) {
                return Err(start);
            }
            while start < range.end {
                let live = self.is_start(start);
                let end = if live { self.end_of(start) } else { self.next_start(start) };
                let chunk = Extent::new(start, end);
                let inside = start < end && end <= range.end && end.0.is_multiple_of(GRANULE);
                if !inside || live && !self.is_end(end) || !accept(chunk, live) {
                    return Err(start);
                }
                if live {
                    let size =
                        if words_crossed(chunk) > 1 { chunk.size() as u32 | SIZE_MARK } else { 0 };
                    bits += 2 + size.count_ones();
                }
                start = end;
            }
            // Every bit that the walk relied on is set, so any further one is stray.
            let words = (0..=words_crossed(range)).map(|index| *self.word(range.start).add(index));
            let set: u32 =
                words.map(|word| word.starts.count_ones() + word.ends.count_ones()).sum();
            if set == bits { Ok(()) } else { Err(range.start) }
        }
    }
}
