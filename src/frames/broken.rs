//! Broken blocks: filed by lifetime and by how long a run they can serve, the fullest used first.
//!
//! A block's bin follows an upper bound on its longest hole. Single frames keep that bound near the
//! free count, which costs no search and makes the lowest bin the fullest blocks. A search for a run
//! tightens it. Nearly empty blocks thus get no new frames, drain, and become huge pages again.
#![forbid(unsafe_code)]

use core::hint::select_unpredictable as select;

use super::Frames;
use super::descriptor::{BLOCK, Block, BlockIndex, Kind, Lifetime, State};
use super::free_map::{FreeMap, Hole};
use super::pool::{Pool, Taken};
use super::shape::Shape;
use super::stack::Stack;
use super::table::Stretch;
use crate::extent::{Extent, Frame};
use crate::platform::Platform;
use crate::sync::Ordering;

/// The least bound of each bin. Bin 0 stands for no free frame, and such a block is on no list.
const LEAST: [u16; 32] = [
    0, 1, 2, 3, 4, 6, 8, 10, 12, 14, 16, 20, 24, 28, 32, 36, 40, 44, 48, 56, 64, 80, 96, 112, 128,
    160, 192, 224, 256, 320, 384, 448,
];

static BIN: [u8; 513] = {
    let (mut table, mut bound, mut bin) = ([0; 513], 0, 0);
    while bound <= 512 {
        if bin < 31 && LEAST[bin + 1] as usize == bound {
            bin += 1;
        }
        table[bound] = bin as u8;
        bound += 1;
    }
    table
};

/// Blocks to try in one bin that are long enough but miss the alignment, boundary or ceiling.
const TRIES: u32 = 4;

#[inline(always)]
pub(super) fn bin_of_bound(bound: u16) -> u8 {
    BIN[usize::from(bound).min(512)]
}

/// A bound for `free` scattered frames, coarse enough that most single frees refile nothing.
#[inline(always)]
const fn loose_bound(free: u16) -> u16 {
    if free == 0 { 0 } else { free | 15 }
}

impl<'a> Pool<'a, '_> {
    /// Moves a block to the bin that its bound calls for.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn refile(&mut self, index: BlockIndex) {
        let block = &mut self.blocks[index.get()];
        let (old, new) = (block.bin, bin_of_bound(block.bound()));
        if new != old {
            let bins = &mut self.lists.broken[Lifetime::from_bits(block.lifetime) as usize];
            if old != 0 {
                bins.unlink(self.blocks, index);
            }
            match new {
                0 => self.blocks[index.get()].bin = 0,
                _ => bins.link(self.blocks, index, new),
            }
        }
    }

    fn unfile(&mut self, index: BlockIndex) {
        let Block { bin, lifetime, .. } = self.blocks[index.get()];
        if bin != 0 {
            self.lists.broken[Lifetime::from_bits(lifetime) as usize].unlink(self.blocks, index);
            self.blocks[index.get()].bin = 0;
        }
    }

    pub(super) fn set_lifetime(&mut self, index: BlockIndex, lifetime: Lifetime) {
        self.unfile(index);
        self.blocks[index.get()].lifetime = lifetime as u8;
        self.refile(index);
    }

    /// Gives the block around `frame`, which is on no list, a free map with just `hole` in it.
    pub(super) fn break_block(
        &mut self,
        stretch: &Stretch,
        frame: Frame,
        lifetime: Lifetime,
        hole: Hole,
        clean: bool,
    ) {
        let index = stretch.block_of(frame);
        self.make_ready(stretch, frame, State::NONE);
        self.set_kind(index, Kind::BROKEN);
        self.maps[index.get()] = FreeMap::EMPTY;
        if hole.len() > 0 {
            self.maps[index.get()].flip(hole);
        }
        let free = hole.len() as u16;
        self.blocks[index.get()] = Block {
            stretch: stretch.index,
            lifetime: lifetime as u8,
            clean: clean.into(),
            free,
            hole_start: hole.start as u16,
            hole_length: free,
            ..Block::default()
        };
        self.refile(index);
    }

    /// Takes a range of free frames out of a broken block. Returns whether it is clean.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn take_hole(&mut self, index: BlockIndex, taken: Hole) -> bool {
        self.maps[index.get()].flip(taken);
        self.zone.free.sub(taken.len().into());
        let block = &mut self.blocks[index.get()];
        block.free -= taken.len() as u16;
        let known = Hole::at(block.hole_start.into(), block.hole_length.into());
        if taken.start < known.end && known.start < taken.end {
            block.others = block.others.max(taken.start.saturating_sub(known.start) as u16);
            block.hole_start = taken.end as u16;
            block.hole_length = known.end.saturating_sub(taken.end) as u16;
        }
        block.others = block.others.min(block.free);
        let clean = block.clean != 0;
        self.refile(index);
        clean
    }

    /// Returns a range of taken frames to a broken block.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn give_hole(&mut self, stretch: &Stretch, index: BlockIndex, given: Hole) {
        let map = &mut self.maps[index.get()];
        map.flip(given);
        let merged = map.hole_around(given);
        self.zone.free.add(given.len().into());
        let block = &mut self.blocks[index.get()];
        block.free += given.len() as u16;
        block.clean = 0;
        if u64::from(block.free) == BLOCK {
            return self.mend(stretch, index);
        }
        // The longer of the merged hole and the known one stays known, unless one is now the other.
        let (start, length) = (merged.start as u16, merged.len() as u16);
        let swallowed = block.hole_start.wrapping_sub(start) < length;
        let known = select(swallowed, 0, block.hole_length);
        block.others = block.others.max(known.min(length));
        block.hole_start = select(length > known, start, block.hole_start);
        block.hole_length = known.max(length);
        self.refile(index);
    }

    /// Returns `count` single frames to the word of the free map that `first` is in.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn give_singles(&mut self, stretch: &Stretch, first: Frame, bits: u64, count: u16) {
        let index = stretch.block_of(first);
        *self.maps[index.get()].word(first.offset() / 64) |= bits;
        self.zone.free.add(count.into());
        let block = &mut self.blocks[index.get()];
        block.free += count;
        block.clean = 0;
        if block.free > block.others {
            if u64::from(block.free) == BLOCK {
                return self.mend(stretch, index);
            }
            block.others = loose_bound(block.free);
            self.refile(index);
        }
    }

    /// Turns a broken block whose frames are all free into a whole one.
    #[inline(never)]
    fn mend(&mut self, stretch: &Stretch, index: BlockIndex) {
        self.unfile(index);
        self.give_blocks(stretch, index, 1);
    }

    /// Serves a shape of less than a block from the fullest block of one lifetime that fits.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn take_in_broken(
        &mut self,
        shape: &Shape,
        lifetime: Lifetime,
    ) -> Option<Taken<'a>> {
        let length = shape.frames as u16;
        // Blocks in the bin of `length` itself may be too short, so that bin comes last.
        let (maybe, surely) = (bin_of_bound(length), bin_of_bound(length - 1) + 1);
        loop {
            let bins = &self.lists.broken[lifetime as usize];
            let first = if surely < 32 { bins.from(surely).next() } else { None };
            let Some(bin) = first else { break };
            let index = bins.head(bin);
            if let Some(taken) = self.take_in_block(index, shape) {
                return Some(taken);
            }
            if self.blocks[index.get()].bound() >= length {
                break;
            }
        }
        self.take_awkward(shape, lifetime, maybe)
    }

    /// The usual outcome of `take_in_broken` for an unmovable run with no constraint, recorded as
    /// `short`.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn take_short(&mut self, frames: u16, short: State) -> Option<Frame> {
        let bins = &self.lists.broken[Lifetime::Unmovable as usize];
        let index = bins.head(bins.from(bin_of_bound(frames - 1) + 1).next()?);
        if self.blocks[index.get()].hole_length < frames {
            self.measure_holes(index);
        }
        let block = &self.blocks[index.get()];
        if block.hole_length < frames {
            self.refile(index);
            return None;
        }
        let (stretch, hole) =
            (self.stretch_of(index), Hole::at(block.hole_start.into(), frames.into()));
        let start = stretch.start_of(index) + u64::from(hole.start);
        stretch.state(start).store(short.0, Ordering::Relaxed);
        self.take_hole(index, hole);
        Some(start)
    }

    /// Tries a few blocks of each bin from `first` upward.
    #[inline(never)]
    fn take_awkward(&mut self, shape: &Shape, lifetime: Lifetime, first: u8) -> Option<Taken<'a>> {
        for bin in self.lists.broken[lifetime as usize].from(first) {
            let mut index = self.lists.broken[lifetime as usize].head(bin);
            for _ in 0..TRIES {
                if index == BlockIndex::NONE {
                    break;
                }
                let block = &self.blocks[index.get()];
                let (next, may_fit) = (block.next, u64::from(block.bound()) >= shape.frames);
                if may_fit && let Some(taken) = self.take_in_block(index, shape) {
                    return Some(taken);
                }
                index = next;
            }
        }
        None
    }

    /// Serves a shape from one broken block, or tightens the block's bound.
    #[inline(always)]
    pub(super) fn take_in_block(&mut self, index: BlockIndex, shape: &Shape) -> Option<Taken<'a>> {
        let stretch = self.stretch_of(index);
        let base = stretch.start_of(index);
        let block = &self.blocks[index.get()];
        let known = Extent::at(base + u64::from(block.hole_start), block.hole_length.into());
        let start = match shape.first_in(known) {
            Some(start) => start,
            None => self.survey(index, base, shape)?,
        };
        let clean = self.take_hole(index, Hole::at(start.offset(), shape.frames as u32));
        Some(Taken { stretch, start, clean })
    }

    /// Makes the longest hole of a block the known one, and its bound exact. The caller refiles it.
    #[inline(never)]
    fn measure_holes(&mut self, index: BlockIndex) {
        // A hole is ranked as one number, its length above its start.
        let (mut longest, mut second) = (0, 0);
        for hole in self.maps[index.get()].holes() {
            let rank = hole.len() << 16 | hole.start;
            second = second.max(longest.min(rank));
            longest = longest.max(rank);
        }
        let block = &mut self.blocks[index.get()];
        (block.hole_start, block.hole_length) = (longest as u16, (longest >> 16) as u16);
        block.others = (second >> 16) as u16;
    }

    /// Measures every hole of a block, and finds a place for the shape in it.
    #[inline(never)]
    fn survey(&mut self, index: BlockIndex, base: Frame, shape: &Shape) -> Option<Frame> {
        self.measure_holes(index);
        let place = |hole: Hole| {
            shape.first_in(Extent::at(base + u64::from(hole.start), hole.len().into()))
        };
        let block = &self.blocks[index.get()];
        let longest = Hole::at(block.hole_start.into(), block.hole_length.into());
        let long_enough = u64::from(longest.len()) >= shape.frames;
        let start = place(longest).or_else(|| {
            if long_enough { self.maps[index.get()].holes().find_map(place) } else { None }
        });
        if start.is_none() {
            self.refile(index);
        }
        start
    }

    /// Moves up to `most` single frames from the fullest blocks of one lifetime to `stack`, and counts
    /// them.
    #[inline(never)]
    pub(super) fn take_singles<P: Platform>(
        &mut self,
        lifetime: Lifetime,
        most: u32,
        stack: &mut Stack,
    ) -> u32 {
        let (grain, mut taken) = (Frames::<P>::GRAIN, 0);
        while taken < most {
            let bins = &self.lists.broken[lifetime as usize];
            let Some(bin) = bins.from(1).next() else { break };
            let index = bins.head(bin);
            let stretch = self.stretch_of(index);
            let base = stretch.start_of(index);
            let (block, map) = (&mut self.blocks[index.get()], &mut self.maps[index.get()]);
            let (count, clean) = (u32::from(block.free).min(most - taken), block.clean != 0);
            let mut words = map.summary();
            let first = words.trailing_zeros();
            if count == 64 && *map.word(first) == u64::MAX {
                *map.word(first) = 0;
                stack.fill(grain, stretch, base + u64::from(first * 64), clean, 64, |index| index);
            } else {
                stack.fill(grain, stretch, base, clean, count, |_| {
                    let at = words.trailing_zeros() % 8;
                    let word = map.word(at);
                    let offset = at * 64 + word.trailing_zeros();
                    *word &= word.wrapping_sub(1);
                    words &= words.wrapping_sub(u32::from(*word == 0));
                    offset
                });
            }
            block.free -= count as u16;
            block.others = block.bound().min(loose_bound(block.free));
            block.hole_length = 0;
            self.refile(index);
            taken += count;
        }
        self.zone.free.sub(taken.into());
        taken
    }

    #[inline(always)]
    pub(super) fn has_singles(&self, lifetime: Lifetime) -> bool {
        self.lists.broken[lifetime as usize].from(1).next().is_some()
    }

    /// Breaks the next whole block for single frames of a lifetime.
    pub(super) fn break_next(&mut self, lifetime: Lifetime) -> bool {
        let shape = Shape { align: BLOCK, ..Shape::anywhere(BLOCK) };
        let Some(taken) = self.take_in_whole(&shape, lifetime) else { return false };
        self.zone.free.add(BLOCK);
        self.break_block(
            taken.stretch,
            taken.start,
            lifetime,
            Hole::at(0, BLOCK as u32),
            taken.clean,
        );
        true
    }
}
