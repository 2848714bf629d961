//! One zone's free memory, under its lock: any range in or out, and the record of who holds what.
//!
//! A frame is in the pool if its block is wholly free, or its bit in the block's free map is set.
//! Taking a range and recording its holder are separate steps, since caches and slabs record none.
#![forbid(unsafe_code)]

use super::descriptor::{BLOCK, Block, BlockIndex, Holding, Kind, Lifetime, State};
use super::free_map::{FreeMap, Hole};
use super::shape::Shape;
use super::table::{Lists, Stretch, Zone};
use crate::extent::{Extent, Frame};
use crate::sync::{AtomicU8, Ordering};

pub(super) struct Pool<'a, 'lock> {
    pub(super) zone: &'a Zone,
    pub(super) kinds: &'a [AtomicU8],
    pub(super) lists: &'lock mut Lists,
    pub(super) blocks: &'lock mut [Block],
    pub(super) maps: &'lock mut [FreeMap],
}

/// Frames that have left the pool.
#[derive(Clone, Copy)]
pub(super) struct Taken<'a> {
    pub(super) stretch: &'a Stretch,
    pub(super) start: Frame,
    /// They are known to hold only zeroes.
    pub(super) clean: bool,
}

/// The frames of `extent`, which lies in one block, as a range of that block.
#[inline(always)]
pub(super) fn within_block(extent: Extent) -> Hole {
    Hole::at(extent.start.offset(), (extent.end - extent.start) as u32)
}

impl<'a> Pool<'a, '_> {
    #[inline(always)]
    pub(super) fn kind(&self, block: BlockIndex) -> Kind {
        Kind(self.kinds[block.get()].load(Ordering::Relaxed))
    }

    /// Keeps `READY`.
    #[inline(always)]
    pub(super) fn set_kind(&mut self, block: BlockIndex, kind: Kind) {
        // A release, so that a reader who finds `READY` in this value sees the descriptors too.
        let ready = self.kind(block).0 & Kind::READY;
        self.kinds[block.get()].store(kind.0 | ready, Ordering::Release);
    }

    #[inline(always)]
    pub(super) fn stretch_of(&self, block: BlockIndex) -> &'a Stretch {
        &self.zone.stretches[self.blocks[block.get()].stretch as usize]
    }

    /// Writes the states and words of the block around `frame`, unless that has been done.
    #[inline]
    pub(super) fn make_ready(&mut self, stretch: &Stretch, frame: Frame, state: State) {
        let block = stretch.block_of(frame);
        let kind = self.kind(block);
        if !kind.has(Kind::READY) {
            stretch.write_first(frame.block().clip(stretch.extent), state);
            self.set_kind(block, Kind(kind.0 | Kind::READY));
        }
    }

    /// The quick search: a broken block of the same lifetime, a whole one, then any broken one.
    /// It finds no run that crosses the edge of a broken block, and gives up on awkward shapes.
    #[inline(always)]
    pub(super) fn take(&mut self, shape: &Shape, lifetime: Lifetime) -> Option<Taken<'a>> {
        let short = shape.frames < BLOCK;
        if short && let Some(taken) = self.take_in_broken(shape, lifetime) {
            return Some(taken);
        }
        if let Some(taken) = self.take_in_whole(shape, lifetime) {
            return Some(taken);
        }
        if short { self.borrow_from_other_lifetimes(shape, lifetime) } else { None }
    }

    #[inline(never)]
    fn borrow_from_other_lifetimes(&mut self, shape: &Shape, own: Lifetime) -> Option<Taken<'a>> {
        let others = Lifetime::ALL.into_iter().filter(|&other| other != own);
        others.into_iter().find_map(|other| self.take_in_broken(shape, other))
    }

    /// A copy of the free map of the block around `frame`, whatever its kind.
    pub(super) fn free_map(&self, stretch: &Stretch, frame: Frame) -> FreeMap {
        let block = stretch.block_of(frame);
        match self.kind(block) {
            kind if kind.is_free() => FreeMap::FULL,
            kind if kind.is(Kind::BROKEN) => self.maps[block.get()],
            _ => FreeMap::EMPTY,
        }
    }

    /// The first frame of `extent` that is not in the pool.
    pub(super) fn first_taken(&self, stretch: &Stretch, extent: Extent) -> Option<Frame> {
        extent.by_block().find_map(|piece| {
            let taken = self.free_map(stretch, piece.start).next_taken(piece.start.offset());
            Some(piece.start.block().start + u64::from(taken)).filter(|&frame| frame < piece.end)
        })
    }

    /// Takes exactly `extent`, which is all in the pool. Returns whether it is clean.
    pub(super) fn take_extent(
        &mut self,
        stretch: &Stretch,
        extent: Extent,
        lifetime: Lifetime,
    ) -> bool {
        let (mut at, mut clean) = (extent.start, true);
        while at < extent.end {
            let block = stretch.block_of(at);
            let piece = if self.kind(block).is_free() {
                let head = self.head_of_run(stretch, block);
                let piece = Extent::new(at, extent.end).clip(self.run_at(stretch, head));
                clean &= self.take_from_run(stretch, head, piece, lifetime);
                piece
            } else {
                let piece = Extent::new(at, extent.end).clip(at.block());
                clean &= self.take_hole(block, within_block(piece));
                piece
            };
            at = piece.end;
        }
        clean
    }

    /// Frees the run at `frame` if it has the state `short`, and lies in one block of the stretch.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn give_short(
        &mut self,
        stretch: &Stretch,
        frame: Frame,
        frames: u64,
        short: State,
    ) -> bool {
        let (block, state) = (stretch.block_of(frame), stretch.state(frame));
        let is_held = frame + frames <= frame.block().end.min(stretch.extent.end)
            && self.kind(block).is(Kind::BROKEN)
            && state.load(Ordering::Relaxed) == short.0;
        if is_held {
            state.store(State::NONE.0, Ordering::Relaxed);
            self.give_hole(stretch, block, Hole::at(frame.offset(), frames as u32));
        }
        is_held
    }

    /// Returns taken frames, whose record is erased, to the pool.
    pub(super) fn give_extent(&mut self, stretch: &Stretch, extent: Extent) {
        let mut at = extent.start;
        while at < extent.end {
            let block = stretch.block_of(at);
            if self.kind(block).is(Kind::BROKEN) {
                let end = extent.end.min(at.block().end);
                self.give_hole(stretch, block, within_block(Extent::new(at, end)));
                at = end;
            } else {
                // A block that is held whole is freed whole: a split breaks it first.
                let most = ((extent.end - at) / BLOCK) as u32;
                let mut blocks = 1;
                while blocks < most && !self.kind(block.plus(blocks)).is(Kind::BROKEN) {
                    blocks += 1;
                }
                self.zone.free.add(u64::from(blocks) * BLOCK);
                self.give_blocks(stretch, block, blocks);
                at = at + u64::from(blocks) * BLOCK;
            }
        }
    }

    /// Puts the absent frames of `extent` into the pool, and counts them.
    pub(super) fn bring_online(&mut self, stretch: &Stretch, extent: Extent) -> u64 {
        let before = self.zone.free.get();
        let mut at = extent.start;
        while at < extent.end {
            let block = stretch.block_of(at);
            let most = if at.offset() == 0 { ((extent.end - at) / BLOCK) as u32 } else { 0 };
            let whole =
                (0..most).take_while(|&i| self.kind(block.plus(i)).is(Kind::ABSENT)).count();
            if whole > 0 {
                self.zone.free.add(whole as u64 * BLOCK);
                self.give_blocks(stretch, block, whole as u32);
                at = at + whole as u64 * BLOCK;
                continue;
            }
            if self.kind(block).is(Kind::ABSENT) {
                self.make_ready(stretch, at, State::ABSENT);
                self.break_block(stretch, at, Lifetime::Unmovable, Hole::default(), false);
            }
            let end = extent.end.min(at.block().end);
            while at < end {
                let absent = Extent::new(at, end).frames();
                let absent = absent.take_while(|&frame| stretch.peek(frame) == State::ABSENT);
                let found = Extent::at(at, absent.count() as u64);
                for frame in found.frames() {
                    stretch.state(frame).store(State::NONE.0, Ordering::Relaxed);
                }
                self.give_extent(stretch, found);
                at = found.end.max(at + 1);
            }
        }
        let added = self.zone.free.get() - before;
        self.zone.total.add(added);
        added
    }

    /// The run that starts at `frame`, if one does.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn holding(&mut self, stretch: &Stretch, frame: Frame) -> Option<Holding> {
        let index = stretch.block_of(frame);
        let kind = self.kind(index);
        let block = &mut self.blocks[index.get()];
        if kind.is(Kind::BROKEN) {
            let state = State(stretch.state(frame).load(Ordering::Relaxed));
            if let Some(frames) = state.short_frames() {
                return Some(Holding::sole(State::RUN, frames));
            } else if state.has_word() {
                let word = stretch.word(frame).load(Ordering::Relaxed);
                return Some(Holding::from_word(state, word, block.length));
            }
            return (state != State::NONE).then_some(Holding::sole(state, 1));
        }
        (kind.is_head() && frame.offset() == 0).then(|| Holding {
            state: State(block.state),
            holders: *block.holders(),
            frames: block.length,
        })
    }

    /// Records who holds the taken frames from `frame` on.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn record(&mut self, stretch: &Stretch, frame: Frame, holding: Holding) {
        let index = stretch.block_of(frame);
        let kind = self.kind(index);
        if kind.is(Kind::BROKEN) {
            if let Some(short) = State::short(holding.frames)
                && (holding.state, holding.holders) == (State::RUN, 1)
                && self.blocks[index.get()].lifetime == Lifetime::Unmovable as u8
            {
                return stretch.state(frame).store(short.0, Ordering::Relaxed);
            } else if holding.state.has_word() {
                stretch.word(frame).store(holding.word(), Ordering::Relaxed);
            }
            if holding.frames >= BLOCK {
                self.blocks[index.get()].length = holding.frames;
            }
            stretch.state(frame).store(holding.state.0, Ordering::Relaxed);
        } else {
            self.set_kind(index, Kind::head(kind.lifetime()));
            let block = &mut self.blocks[index.get()];
            (block.state, block.length) = (holding.state.0, holding.frames);
            *block.holders() = holding.holders;
        }
    }

    #[inline(always)]
    pub(super) fn erase(&mut self, stretch: &Stretch, frame: Frame) {
        let index = stretch.block_of(frame);
        match self.kind(index) {
            kind if kind.is_head() => self.set_kind(index, Kind::body(kind.lifetime())),
            _ => stretch.state(frame).store(State::NONE.0, Ordering::Relaxed),
        }
    }

    /// Makes it possible for a run to start at `frame`, which is held.
    pub(super) fn cut_at(&mut self, stretch: &Stretch, frame: Frame) {
        let kind = stretch.kind(frame);
        if frame.offset() != 0 && !kind.is(Kind::BROKEN) {
            let first = frame.block().start;
            let holding = self.holding(stretch, first);
            self.break_block(stretch, first, kind.lifetime(), Hole::default(), false);
            if let Some(holding) = holding {
                self.record(stretch, first, holding);
            }
        }
    }
}
