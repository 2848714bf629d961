//! Split blocks, binned by lifetime and by how long a run they can serve. The fullest is used first, so
//! nearly empty blocks get no new frames, drain, and become huge pages again.
//!
//! A block's bin follows an upper bound on its longest free extent. Freeing a single frame only raises
//! the bound to about the free count, which needs no search. A request for a run that finds the bound
//! too hopeful measures the block, and so makes it exact.

use core::hint::select_unpredictable as select;

use super::audit::{Finding, check};
use super::bins::Bins;
use super::constraints::Constraints;
use super::free_map::Offsets;
use crate::base::extent::Frame;
use crate::frames::meta::{
    BLOCK, Block, BlockRef, Blocks, FreeMap, Kind, Lifetime, Record, Section,
};

/// The least bound of each bin, and one past the greatest. A block with no free frame is in no bin.
const LEAST: [u16; 33] = [
    0, 1, 2, 3, 4, 6, 8, 10, 12, 14, 16, 20, 24, 28, 32, 36, 40, 44, 48, 56, 64, 80, 96, 112, 128,
    160, 192, 224, 256, 320, 384, 448, 513,
];

static BIN_OF_BOUND: [u8; 513] = {
    let (mut table, mut bound, mut bin) = ([0; 513], 0, 0);
    while bound <= 512 {
        if LEAST[bin + 1] as usize == bound {
            bin += 1;
        }
        table[bound] = bin as u8;
        bound += 1;
    }
    table
};

/// How many blocks of one lifetime a search looks at, and how many of those may be from one bin.
const TRIES: u32 = 12;
const TRIES_IN_A_BIN: u32 = 4;

#[cfg_attr(target_has_atomic = "8", inline(always))]
#[cfg_attr(not(target_has_atomic = "8"), inline(never))]
fn bin_of(bound: u16) -> u8 {
    // The smallest boards have more time than flash.
    if cfg!(target_has_atomic = "8") {
        BIN_OF_BOUND[usize::from(bound).min(512)]
    } else {
        LEAST[1..32].partition_point(|&least| least <= bound) as u8
    }
}

/// A bound for a block with `free` scattered frames. It is coarse, so that most frees change no bin.
#[inline(always)]
const fn loose_bound(free: u16) -> u16 {
    if free == 0 { 0 } else { free | 15 }
}

/// Free frames of one block that are leaving it one by one. The receiver takes exactly `count`.
pub(crate) struct Singles<'a> {
    pub(crate) section: &'a Section,
    /// The block's first frame.
    pub(crate) base: Frame,
    pub(crate) clean: bool,
    pub(crate) count: u32,
    map: &'a mut FreeMap,
    /// A bit for each word of the map that has a free frame.
    words: u32,
}

impl Singles<'_> {
    /// Takes the lowest frames if at least eight of them are neighbours. Gives the first one's offset in the
    /// block, and how many they are.
    #[inline(always)]
    pub(crate) fn take_neighbours(&mut self) -> Option<(u32, u32)> {
        let index = self.words.trailing_zeros() % 8;
        let word = self.map.word(index);
        let first = word.trailing_zeros() % 64;
        let count = (*word >> first).trailing_ones().min(self.count);
        (count >= 8).then(|| {
            *word ^= u64::MAX >> (64 - count) << first;
            self.words &= self.words.wrapping_sub(u32::from(*word == 0));
            self.count -= count;
            (index * 64 + first, count)
        })
    }

    /// Takes the lowest, and gives its offset in the block.
    #[inline(always)]
    pub(crate) fn take_one(&mut self) -> u32 {
        let index = self.words.trailing_zeros() % 8;
        let word = self.map.word(index);
        let offset = index * 64 + word.trailing_zeros();
        *word &= word.wrapping_sub(1);
        self.words &= self.words.wrapping_sub(u32::from(*word == 0));
        offset
    }
}

pub(super) struct SplitBlocks {
    by_lifetime: [Bins; 3],
    isolated: u32,
}

impl SplitBlocks {
    pub(super) const EMPTY: Self =
        Self { by_lifetime: [Bins::new(0), Bins::new(1), Bins::new(2)], isolated: 0 };

    /// No free extent within a split block is longer. `None` while some blocks are kept out of the bins.
    pub(super) fn bound(&self) -> Option<u64> {
        let bin = self.by_lifetime.iter().filter_map(Bins::highest).max().unwrap_or(0);
        (self.isolated == 0).then_some((LEAST[usize::from(bin) + 1] - 1).into())
    }

    /// A block of that lifetime that is among the emptiest.
    pub(super) fn roomy_block<'z>(
        &self,
        blocks: &Blocks<'z>,
        lifetime: Lifetime,
    ) -> Option<BlockRef<'z>> {
        let bins = &self.by_lifetime[lifetime as usize];
        bins.first(blocks, bins.highest()?)
    }

    /// The fullest block of that lifetime whose bound is in `bin` or a higher one.
    #[inline(always)]
    pub(super) fn fullest<'z>(
        &self,
        blocks: &Blocks<'z>,
        lifetime: Lifetime,
        bin: u8,
    ) -> Option<BlockRef<'z>> {
        let bins = &self.by_lifetime[lifetime as usize];
        bins.first(blocks, bins.lowest_from(bin)?)
    }

    /// Splits a block that is on no list. All its frames are free, or none.
    #[inline(never)]
    pub(super) fn split<'z>(
        &mut self,
        blocks: &mut Blocks<'z>,
        id: BlockRef<'z>,
        lifetime: Lifetime,
        all_free: bool,
    ) {
        let (section, start, free) =
            (id.section(), id.start(), if all_free { BLOCK as u16 } else { 0 });
        let (block, map) = blocks.with_map(id);
        *block = Block {
            lifetime,
            clean: section.kind(start).is_clean(),
            free,
            known_length: free,
            ..Block::BLANK
        };
        *map = if all_free { FreeMap::FULL } else { FreeMap::EMPTY };
        blocks.write_descriptors(section, start, Record::NONE);
        blocks.change_kind(section, start, |_| Kind::SPLIT);
        self.rebin(blocks, id);
    }

    /// Moves a block to the bin that its bound calls for.
    #[cfg_attr(target_pointer_width = "64", inline)]
    #[cfg_attr(not(target_pointer_width = "64"), inline(never))]
    fn rebin<'z>(&mut self, blocks: &mut Blocks<'z>, id: BlockRef<'z>) {
        let block = blocks.get(id);
        let bin = bin_of(block.bound());
        if bin != block.bin && !block.isolated {
            self.by_lifetime[block.lifetime as usize].relink(blocks, id, bin);
        }
    }

    pub(super) fn unlink<'z>(&mut self, blocks: &mut Blocks<'z>, id: BlockRef<'z>) {
        self.by_lifetime[blocks.get(id).lifetime as usize].relink(blocks, id, 0);
    }

    /// Changes the bins that a block belongs in.
    pub(super) fn reclassify<'z>(
        &mut self,
        blocks: &mut Blocks<'z>,
        id: BlockRef<'z>,
        lifetime: Lifetime,
        isolated: bool,
    ) {
        self.unlink(blocks, id);
        let block = blocks.get(id);
        self.isolated = self.isolated + u32::from(isolated) - u32::from(block.isolated);
        (block.lifetime, block.isolated) = (lifetime, isolated);
        self.rebin(blocks, id);
    }

    /// Allocates some free frames of a block. Returns whether they hold only zeroes.
    #[cfg_attr(all(target_pointer_width = "64", not(debug_assertions)), inline(always))]
    #[cfg_attr(not(target_pointer_width = "64"), inline(never))]
    pub(super) fn alloc<'z>(
        &mut self,
        blocks: &mut Blocks<'z>,
        id: BlockRef<'z>,
        range: Offsets,
    ) -> bool {
        let (block, map) = blocks.with_map(id);
        debug_assert!(range.len() > 0 && map.next_used(range.start) >= range.end);
        map.flip(range);
        block.free -= range.len() as u16;
        let known = Offsets::at(block.known_start.into(), block.known_length.into());
        if range.start < known.end && known.start < range.end {
            // What follows the range stays the known extent, and what precedes it joins the others.
            block.others = block.others.max(range.start.saturating_sub(known.start) as u16);
            block.known_start = range.end as u16;
            block.known_length = known.end.saturating_sub(range.end) as u16;
        }
        block.others = block.others.min(block.free);
        let clean = block.clean;
        self.rebin(blocks, id);
        clean
    }

    /// Frees some allocated frames of a block. Returns whether the block needs more care: it is wholly
    /// free now, or it was clean.
    #[cfg_attr(all(target_pointer_width = "64", not(debug_assertions)), inline(always))]
    pub(super) fn free<'z>(
        &mut self,
        blocks: &mut Blocks<'z>,
        id: BlockRef<'z>,
        range: Offsets,
    ) -> bool {
        let (block, map) = blocks.with_map(id);
        debug_assert!(range.len() > 0 && !map.has(range.start) && !map.has(range.end - 1));
        map.flip(range);
        block.free += range.len() as u16;
        // The known extent becomes the longer of itself and the one that has just grown. If the latter
        // has swallowed it, it no longer counts.
        let grown = map.extent_around(range);
        let (start, length) = (grown.start as u16, grown.len() as u16);
        let known = select(block.known_start.wrapping_sub(start) < length, 0, block.known_length);
        block.others = block.others.max(known.min(length));
        block.known_start = select(length > known, start, block.known_start);
        block.known_length = known.max(length);
        let needs_care = block.clean || u64::from(block.free) == BLOCK;
        self.rebin(blocks, id);
        needs_care
    }

    /// Frees the `count` frames that `bits` marks in one word of a block's free map, and does no more.
    /// Returns whether the caller must call `after_singles`, which it may put off.
    #[inline(always)]
    pub(super) fn free_singles(
        (block, map): (&mut Block, &mut FreeMap),
        word: u32,
        bits: u64,
        count: u16,
    ) -> bool {
        debug_assert!(*map.word(word) & bits == 0 && bits.count_ones() == count.into());
        *map.word(word) |= bits;
        block.free += count;
        let has_outgrown = block.free > block.others;
        block.others = select(has_outgrown, loose_bound(block.free), block.others);
        has_outgrown | block.clean
    }

    /// Returns whether the block needs more care, as `free` does.
    #[inline(always)]
    pub(super) fn after_singles<'z>(&mut self, blocks: &mut Blocks<'z>, id: BlockRef<'z>) -> bool {
        self.rebin(blocks, id);
        blocks.get(id).clean || u64::from(blocks.get(id).free) == BLOCK
    }

    /// Passes up to `most` free frames of a block to `receive`, and returns how many.
    #[inline(always)]
    pub(super) fn alloc_singles<'z>(
        &mut self,
        blocks: &mut Blocks<'z>,
        id: BlockRef<'z>,
        most: u32,
        receive: &mut impl FnMut(Singles<'_>),
    ) -> u32 {
        let (block, map) = blocks.with_map(id);
        let count = u32::from(block.free).min(most).min(64);
        receive(Singles {
            section: id.section(),
            base: id.start(),
            clean: block.clean,
            count,
            words: map.summary(),
            map,
        });
        block.free -= count as u16;
        debug_assert!(map.count() == block.free.into());
        (block.others, block.known_length) = (block.bound().min(loose_bound(block.free)), 0);
        self.rebin(blocks, id);
        count
    }

    /// Finds a place for a run of less than a block, in the fullest block of one lifetime that has one.
    /// It gives up after a few blocks.
    #[cfg_attr(all(target_pointer_width = "64", not(debug_assertions)), inline(always))]
    pub(super) fn find<'z>(
        &mut self,
        blocks: &mut Blocks<'z>,
        wanted: &Constraints,
        lifetime: Lifetime,
    ) -> Option<(BlockRef<'z>, Frame)> {
        let (length, mut tries) = (wanted.frames as u16, TRIES);
        // Every bound in these bins is long enough. A block that turns out not to be leaves them.
        while tries > TRIES_IN_A_BIN
            && let Some(id) = self.fullest(blocks, lifetime, bin_of(length - 1) + 1)
        {
            if let Some(start) = self.find_in_block(blocks, id, wanted) {
                return Some((id, start));
            } else if blocks.get(id).bound() >= length {
                break;
            }
            tries -= 1;
        }
        self.find_further(blocks, &{ *wanted }, lifetime, tries)
    }

    /// For when the obvious block misses the alignment, boundary or ceiling, or there is none: tries a few
    /// blocks of each bin, starting with the bin in which only some are long enough.
    #[inline(never)]
    fn find_further<'z>(
        &mut self,
        blocks: &mut Blocks<'z>,
        wanted: &Constraints,
        lifetime: Lifetime,
        mut tries: u32,
    ) -> Option<(BlockRef<'z>, Frame)> {
        let mut from = bin_of(wanted.frames as u16);
        while let Some(bin) = self.by_lifetime[lifetime as usize].lowest_from(from) {
            let mut next = self.fullest(blocks, lifetime, bin);
            for _ in 0..TRIES_IN_A_BIN {
                let Some(id) = next else { break };
                next = blocks.next(id);
                if u64::from(blocks.get(id).bound()) >= wanted.frames {
                    tries = tries.checked_sub(1)?;
                    if let Some(start) = self.find_in_block(blocks, id, wanted) {
                        return Some((id, start));
                    }
                }
            }
            from = bin + 1;
        }
        None
    }

    #[inline(always)]
    fn find_in_block<'z>(
        &mut self,
        blocks: &mut Blocks<'z>,
        id: BlockRef<'z>,
        wanted: &Constraints,
    ) -> Option<Frame> {
        let block = blocks.get(id);
        let known = Offsets::at(block.known_start.into(), block.known_length.into());
        wanted
            .first_in(known.from(id.start()))
            .or_else(|| self.search_block(blocks, id, &{ *wanted }))
    }

    /// Measures a block, and tries its longest free extent and then the others.
    #[inline(never)]
    fn search_block<'z>(
        &mut self,
        blocks: &mut Blocks<'z>,
        id: BlockRef<'z>,
        wanted: &Constraints,
    ) -> Option<Frame> {
        let (block, map) = blocks.with_map(id);
        let longest = Self::measure(block, map).from(id.start());
        let others = || map.extents(id.start()).find_map(|free| wanted.first_in(free));
        let may_fit = u64::from(block.others) >= wanted.frames;
        let start = wanted.first_in(longest).or_else(|| may_fit.then(others)?);
        if start.is_none() {
            self.rebin(blocks, id);
        }
        start
    }

    /// Makes a block's bound exact, so that later searches pass it over if it is too full.
    pub(super) fn tighten<'z>(&mut self, blocks: &mut Blocks<'z>, id: BlockRef<'z>) {
        let (block, map) = blocks.with_map(id);
        Self::measure(block, map);
        self.rebin(blocks, id);
    }

    /// Makes the longest free extent the known one, and returns it. The caller moves the block to its bin.
    fn measure(block: &mut Block, map: &FreeMap) -> Offsets {
        // Lone frames are left out, since a block can have 256 of them and none is a run.
        let runs = map.without_lone_frames();
        // An extent is ranked as one number, with its length above its start.
        let (mut longest, mut second) = (0, 0);
        for extent in runs.free_extents() {
            let rank = extent.len() << 16 | extent.start;
            (longest, second) = (longest.max(rank), second.max(longest.min(rank)));
        }
        (block.known_start, block.known_length) = (longest as u16, (longest >> 16) as u16);
        block.others = ((second >> 16) as u16).max((runs != *map).into());
        Offsets::at(longest & 0xffff, longest >> 16)
    }

    /// Checks each split block against its map, and the bins against the blocks. Counts their free frames.
    pub(super) fn audit<'s>(
        &self,
        blocks: &mut Blocks<'_>,
        sections: impl Iterator<Item = &'s Section>,
        near: Frame,
    ) -> Finding<u64> {
        let (mut binned, mut free) = (0, 0);
        for section in sections {
            let starts = section.extent().by_block().map(|piece| piece.start);
            for at in starts.filter(|&at| section.kind(at) == Kind::SPLIT) {
                let id = blocks.at(section, at);
                let (block, map) = blocks.with_map(id);
                let counted =
                    map.count() == block.free.into() && (block.isolated || *map != FreeMap::FULL);
                check(counted, "a block's free count is not that of its map", at)?;
                let known = Offsets::at(block.known_start.into(), block.known_length.into());
                let is_free = known.len() == 0
                    || (known.start < 512 && map.next_used(known.start) >= known.end);
                let bounded =
                    map.free_extents().all(|it| it.len() <= block.others.into() || it == known);
                check(is_free && bounded, "a block's free extents are misjudged", at)?;
                let in_its_bin =
                    block.bin == bin_of(block.bound()) && (block.bin == 0) == (block.free == 0);
                check(in_its_bin || block.isolated, "a split block is in the wrong bin", at)?;
                (binned, free) =
                    (binned + usize::from(block.bin != 0), free + u64::from(block.free));
            }
        }
        let linked = Lifetime::ALL.into_iter().map(|lifetime| {
            self.by_lifetime[lifetime as usize].count_checked(blocks, |id, block| {
                id.section().kind(id.start()) == Kind::SPLIT && block.lifetime == lifetime
            })
        });
        check(
            linked.sum::<Option<usize>>() == Some(binned),
            "a list of split blocks is damaged",
            near,
        )?;
        Ok(free)
    }
}
