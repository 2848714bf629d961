//! One zone's free memory while its lock is held: any range in or out.
//!
//! A frame is in the pool if its block is wholly free, or if its bit in the block's free map is set.
//! Allocating frames and recording their holder are separate steps, since caches and slabs record none.

mod upkeep;

use super::audit::{Finding, check};
use super::constraints::Constraints;
use super::free_map::Offsets;
use super::free_runs::FreeRuns;
use super::split::{Singles, SplitBlocks};
use crate::base::carver::Blank;
use crate::base::extent::{Extent, Frame};
use crate::frames::meta::{
    BLOCK, Block, BlockRef, Blocks, Counts, FreeMap, GIANT, Kind, Lifetime, Record, Section, State,
};

/// What a zone keeps under its lock, beside the records of its blocks.
pub(crate) struct FreeLists {
    runs: FreeRuns,
    split: SplitBlocks,
    /// Goes up with every free, so that a failed search can tell whether it may have missed one.
    frees: u32,
    /// Covers every block that may need zeroing, and that idle zeroing has not been told of yet.
    dirtied: Extent,
    /// Where idle zeroing has still to look, among split blocks and among whole ones.
    to_zero: [Extent; 2],
    /// The mapped ceiling when it last looked.
    zeroing_ceiling: Frame,
}

impl Blank for FreeLists {
    const BLANK: Self = Self {
        runs: FreeRuns::EMPTY,
        split: SplitBlocks::EMPTY,
        frees: 0,
        dirtied: Extent::EMPTY,
        to_zero: [Extent::EMPTY; 2],
        zeroing_ceiling: Frame::END,
    };
}

/// Frames that have left the pool.
#[derive(Clone, Copy)]
pub(crate) struct Allocated {
    pub(crate) start: Frame,
    /// They are known to hold only zeroes.
    pub(crate) clean: bool,
}

pub(crate) struct Pool<'z> {
    blocks: Blocks<'z>,
    lists: &'z mut FreeLists,
    counts: &'z Counts,
}

/// Allocating.
impl<'z> Pool<'z> {
    #[inline(always)]
    pub(crate) fn new(blocks: Blocks<'z>, lists: &'z mut FreeLists, counts: &'z Counts) -> Self {
        Self { blocks, lists, counts }
    }

    /// The quick search, for up to 512 blocks: a split block of the same lifetime, a whole one, and then
    /// a split block of any lifetime. It finds no run that crosses the edge of a split block, and looks
    /// at only a few candidates. `holder` is recorded, unless it is `None`.
    pub(crate) fn alloc(
        &mut self,
        wanted: &Constraints,
        lifetime: Lifetime,
        holder: Option<Record>,
    ) -> Option<Allocated> {
        self.alloc_inline(wanted, lifetime, holder)
    }

    /// As `alloc`, for a caller whose constraints are mostly constants.
    #[inline(always)]
    pub(crate) fn alloc_inline(
        &mut self,
        wanted: &Constraints,
        lifetime: Lifetime,
        holder: Option<Record>,
    ) -> Option<Allocated> {
        debug_assert!((1..=GIANT).contains(&wanted.frames));
        let (section, found) = match self.alloc_in_split(wanted, lifetime) {
            Some(found) => found,
            // A copy, so that the optimiser can keep the original in registers.
            None => self.alloc_elsewhere(&{ *wanted }, lifetime)?,
        };
        if let Some(holder) = holder {
            self.blocks.record(section, found.start, holder, wanted.frames);
        }
        Some(found)
    }

    /// The part of `alloc` that looks at the split blocks of one lifetime. It records nothing.
    #[cfg_attr(all(target_pointer_width = "64", not(debug_assertions)), inline(always))]
    pub(crate) fn alloc_in_split(
        &mut self,
        wanted: &Constraints,
        lifetime: Lifetime,
    ) -> Option<(&'z Section, Allocated)> {
        (wanted.frames < BLOCK).then_some(())?;
        let (id, start) = self.lists.split.find(&mut self.blocks, wanted, lifetime)?;
        self.counts.free.sub(wanted.frames);
        let range = Offsets::at(start.offset(), wanted.frames as u32);
        Some((
            id.section(),
            Allocated { start, clean: self.lists.split.alloc(&mut self.blocks, id, range) },
        ))
    }

    #[inline(never)]
    fn alloc_elsewhere(
        &mut self,
        wanted: &Constraints,
        lifetime: Lifetime,
    ) -> Option<(&'z Section, Allocated)> {
        let Ok((first, start)) = self.lists.runs.find(&mut self.blocks, wanted) else {
            let mut others = Lifetime::ALL.into_iter().filter(|&other| other != lifetime);
            return others.find_map(|other| self.alloc_in_split(wanted, other));
        };
        let clean = self.cut_from_run(first, Extent::at(start, wanted.frames), lifetime);
        Some((first.section(), Allocated { start, clean }))
    }

    /// Where `alloc` would put a run among the wholly free blocks, whatever its length.
    pub(crate) fn find_in_runs(&mut self, wanted: &Constraints) -> Option<Frame> {
        self.lists.runs.find(&mut self.blocks, wanted).ok().map(|(_, start)| start)
    }

    /// After `alloc` has failed: whether a walk might still find a place within one section.
    pub(crate) fn may_have_missed(&mut self, wanted: &Constraints) -> bool {
        let Some(in_block) = self.lists.split.bound() else { return true };
        let longest = match (wanted.is_whole_blocks(), wanted.stays_in_a_block()) {
            (true, _) => 0,
            (_, true) => in_block,
            _ => in_block + self.lists.runs.bound() + in_block,
        };
        longest >= wanted.frames || self.lists.runs.find(&mut self.blocks, wanted) != Err(false)
    }

    /// Allocates `extent`, which lies in the run at `first`. Blocks that it covers only in part are split.
    /// Returns whether it is clean.
    #[inline]
    fn cut_from_run(&mut self, first: BlockRef<'z>, extent: Extent, lifetime: Lifetime) -> bool {
        let (section, mut clean) = (first.section(), true);
        self.lists.runs.remove(&mut self.blocks, first, extent);
        self.counts.free.sub(extent.end - extent.start);
        for piece in extent.by_block() {
            clean &= section.kind(piece.start).is_clean();
            if piece.end - piece.start == BLOCK {
                self.blocks.change_kind(section, piece.start, |_| Kind::held(lifetime));
            } else {
                let id = self.split(section, piece.start, lifetime, true);
                self.lists.split.alloc(&mut self.blocks, id, Offsets::of(piece));
            }
        }
        clean
    }

    fn split(
        &mut self,
        section: &Section,
        frame: Frame,
        lifetime: Lifetime,
        all_free: bool,
    ) -> BlockRef<'z> {
        if !section.kind(frame).is_clean() {
            self.note_dirty(frame.block());
        }
        let id = self.blocks.at(section, frame);
        self.lists.split.split(&mut self.blocks, id, lifetime, all_free);
        id
    }

    /// Splits the block around `frame`, in the run at `first`. Its frames stay free.
    #[inline(never)]
    fn split_free(&mut self, first: BlockRef<'z>, frame: Frame, lifetime: Lifetime) {
        self.lists.runs.remove(&mut self.blocks, first, frame.block());
        self.split(first.section(), frame, lifetime, true);
    }

    /// Allocates exactly `extent`, which is all in the pool. Returns whether it is clean.
    pub(crate) fn alloc_exact(
        &mut self,
        section: &Section,
        mut left: Extent,
        lifetime: Lifetime,
    ) -> bool {
        debug_assert!(left.len() <= GIANT && self.first_used(section, left).is_none());
        let mut clean = true;
        while !left.is_empty() {
            let mut piece = left.clip(left.start.block());
            if section.kind(left.start).is_free() {
                let first = FreeRuns::first_of_run(&mut self.blocks, section, left.start);
                piece = left.clip(FreeRuns::extent(&mut self.blocks, first));
                clean &= self.cut_from_run(first, piece, lifetime);
            } else {
                let id = self.blocks.at(section, left.start);
                self.counts.free.sub(piece.len());
                clean &= self.lists.split.alloc(&mut self.blocks, id, Offsets::of(piece));
            }
            left.start = piece.end;
        }
        clean
    }

    /// Passes up to `most` single frames to `receive`, a block at a time, and returns how many.
    #[inline(always)]
    pub(crate) fn alloc_singles(
        &mut self,
        mut lifetime: Lifetime,
        mut most: u32,
        mut receive: impl FnMut(Singles<'_>),
    ) -> u32 {
        let has_singles =
            |pool: &Self, lifetime| pool.lists.split.fullest(&pool.blocks, lifetime, 1).is_some();
        if most > 0 && !has_singles(self, lifetime) {
            let block = Constraints { align: BLOCK, ..Constraints::anywhere(BLOCK) };
            if let Ok((first, start)) = self.lists.runs.find(&mut self.blocks, &block) {
                self.split_free(first, start, lifetime);
            } else if let Some(other) = Lifetime::ALL.into_iter().find(|&it| has_singles(self, it))
            {
                // Take few from another lifetime, since each may pin a block that could otherwise empty.
                (lifetime, most) = (other, most.div_ceil(4));
            }
        }
        let mut count = 0;
        while count < most
            && let Some(id) = self.lists.split.fullest(&self.blocks, lifetime, 1)
        {
            count +=
                self.lists.split.alloc_singles(&mut self.blocks, id, most - count, &mut receive);
        }
        self.counts.free.sub(count.into());
        count
    }

    /// Records that `holder` has the allocated run of `frames` at `start`.
    pub(crate) fn record(&mut self, section: &Section, start: Frame, holder: Record, frames: u64) {
        self.blocks.record(section, start, holder, frames);
    }

    /// Keeps allocated frames for good, and stops counting them.
    pub(crate) fn withhold(&mut self, section: &Section, frames: Extent) {
        self.record(section, frames.start, Record::single(State::Withheld), frames.len());
        self.counts.total.sub(frames.len());
    }

    /// Gives the block around an allocated frame descriptors, so that it can be tagged.
    pub(crate) fn write_descriptors(&mut self, section: &Section, frame: Frame) {
        self.blocks.write_descriptors(section, frame, Record::NONE);
    }

    /// Splits the block around an allocated frame if it is wholly held, so that its parts can be held and
    /// freed apart.
    pub(crate) fn split_held(&mut self, section: &Section, frame: Frame) {
        if let Some(lifetime) = section.kind(frame).held_as() {
            let run = section.held_at(frame.block().start);
            run.inspect(|run| run.descriptor.set(Record::NONE));
            self.split(section, frame, lifetime, false);
            run.inspect(|run| self.record(section, frame.block().start, run.record, run.frames));
        }
    }
}

/// Freeing.
impl<'z> Pool<'z> {
    /// Frees allocated frames that have no record any more.
    pub(crate) fn free(&mut self, section: &Section, mut left: Extent) {
        debug_assert!(left.len() <= GIANT && left.clip(section.extent()).len() == left.len());
        self.count_free(left.len());
        while !left.is_empty() {
            let mut piece = Extent::new(left.start, left.end.min(left.start.block().end));
            if section.kind(piece.start) == Kind::SPLIT {
                self.free_piece(section, piece);
            } else {
                debug_assert!(
                    piece.len() == BLOCK,
                    "a wholly held block is split before a part is freed"
                );
                while piece.end < left.end && section.kind(piece.end) != Kind::SPLIT {
                    piece.end = piece.end + BLOCK;
                }
                self.insert_run(section, piece);
            }
            left.start = piece.end;
        }
    }

    /// As `free`, for frames of one split block.
    #[inline(always)]
    pub(crate) fn free_short(&mut self, section: &Section, run: Extent) {
        self.count_free(run.end - run.start);
        self.free_piece(section, run);
    }

    #[inline(always)]
    fn free_piece(&mut self, section: &Section, piece: Extent) {
        debug_assert!(
            section.kind(piece.start) == Kind::SPLIT && piece.end <= piece.start.block().end
        );
        let id = self.blocks.at(section, piece.start);
        if self.lists.split.free(&mut self.blocks, id, Offsets::of(piece)) {
            self.after_free(id);
        }
    }

    /// Frees single frames from the start of `frames`, for as long as they are in `section`, as the first is.
    /// Returns how many.
    ///
    /// Whether a frame's block must change bins is as good as random, and a mispredicted branch costs more
    /// than the rest of the work. So the first loop only notes those blocks, and the second moves them.
    #[inline(never)]
    pub(crate) fn free_singles<T>(
        &mut self,
        section: &Section,
        frames: &[T],
        frame_of: impl Fn(&T) -> Frame,
    ) -> usize {
        let (mut noted, mut notes, mut done) = ([None; 32], 0, 0);
        let (extent, block_of) = (section.extent(), self.blocks.finder(section));
        while notes < noted.len()
            && let Some(first) = frames.get(done).map(&frame_of)
            && let Some(id) = block_of(first)
        {
            // Frames that share a word of a free map go back together.
            let (mut bits, from) = (1 << (first.0 % 64), done);
            done += 1;
            if frames.get(done).is_some_and(|next| frame_of(next).0 ^ first.0 < 64) {
                let word = Extent::at(Frame(first.0 & !63), 64).clip(extent);
                let places =
                    frames[done..].iter().map(|it| frame_of(it).0.wrapping_sub(word.start.0));
                let places = places.take_while(|&place| place < word.end - word.start);
                let (more, count) =
                    places.fold((0u64, 0), |(bits, count), it| (bits | 1 << (it % 64), count + 1));
                (bits, done) = (bits | more << (word.start.0 % 64), done + count);
            }
            noted[notes] = Some(id);
            notes += usize::from(SplitBlocks::free_singles(
                self.blocks.with_map(id),
                first.offset() / 64,
                bits,
                (done - from) as u16,
            ));
        }
        for &id in noted[..notes].iter().flatten() {
            // A block may be noted twice, and have coalesced the first time.
            if section.kind(id.start()) == Kind::SPLIT
                && self.lists.split.after_singles(&mut self.blocks, id)
            {
                self.after_free(id);
            }
        }
        // The first frame was allocated, so its block has a record, and the caller's loop makes progress.
        assert!(done > 0);
        self.count_free(done as u64);
        done
    }

    #[inline(always)]
    fn count_free(&mut self, frames: u64) {
        self.counts.free.add(frames);
        self.lists.frees = self.lists.frees.wrapping_add(1);
    }

    /// A split block is no longer clean, and coalesces if all its frames are free.
    #[inline(never)]
    fn after_free(&mut self, id: BlockRef<'z>) {
        let block = self.blocks.get(id);
        block.clean = false;
        if u64::from(block.free) == BLOCK && !block.isolated {
            self.lists.split.unlink(&mut self.blocks, id);
            self.insert_run(id.section(), id.start().block());
        } else {
            self.note_dirty(id.start().block());
        }
    }

    #[inline(never)]
    fn insert_run(&mut self, section: &Section, frames: Extent) {
        self.lists.runs.insert(&mut self.blocks, section, frames);
        self.note_dirty(frames);
    }

    /// Makes absent frames at the start of `extent` free: up to 512 whole blocks, or some frames of one.
    /// Returns those frames. If there are none, its `end` says where to try next.
    pub(crate) fn bring_online(&mut self, section: &Section, extent: Extent) -> Extent {
        let at = extent.start;
        let most = if at.offset() == 0 { extent.len().min(GIANT) / BLOCK } else { 0 };
        let whole =
            (0..most).take_while(|index| section.kind(at + index * BLOCK) == Kind::ABSENT).count();
        let mut found = Extent::at(at, whole as u64 * BLOCK);
        if whole == 0 {
            if section.kind(at) == Kind::ABSENT {
                self.blocks.write_descriptors(section, at, Record::single(State::Absent));
                self.split(section, at, Lifetime::Unmovable, false);
            }
            let descriptors = section.descriptors(extent);
            let present =
                descriptors.iter().take_while(|it| it.get().state() != State::Absent).count();
            let absent =
                descriptors[present..].iter().take_while(|it| it.get().state() == State::Absent);
            found = match absent.inspect(|it| it.set(Record::NONE)).count() as u64 {
                0 => return Extent::at(extent.end.min(at.block().end), 0),
                count => Extent::at(at + present as u64, count),
            };
        }
        self.counts.total.add(found.len());
        self.free(section, found);
        found
    }
}

/// Looking.
impl<'z> Pool<'z> {
    #[inline]
    fn split_at(&mut self, section: &Section, frame: Frame) -> Option<BlockRef<'z>> {
        (section.kind(frame) == Kind::SPLIT).then(|| self.blocks.at(section, frame))
    }

    /// The record of the block around `frame`, if it is split.
    pub(crate) fn split_block(&mut self, section: &Section, frame: Frame) -> Option<&mut Block> {
        self.split_at(section, frame).map(|id| self.blocks.get(id))
    }

    /// A copy of the free map of the block around `frame`, whatever its kind.
    pub(crate) fn free_map(&mut self, section: &Section, frame: Frame) -> FreeMap {
        match self.split_at(section, frame) {
            Some(id) => *self.blocks.with_map(id).1,
            None if section.kind(frame).is_free() => FreeMap::FULL,
            None => FreeMap::EMPTY,
        }
    }

    /// As `free_map`, and a split block's bound becomes exact.
    pub(crate) fn measured_map(&mut self, section: &Section, frame: Frame) -> FreeMap {
        self.split_at(section, frame).inspect(|&id| self.lists.split.tighten(&mut self.blocks, id));
        self.free_map(section, frame)
    }

    /// As `free_map`, with the frames that compaction may move counted as free.
    pub(crate) fn movable_map(&mut self, section: &Section, frame: Frame) -> FreeMap {
        let (mut map, frames) =
            (self.free_map(section, frame), frame.block().clip(section.extent()));
        for (offset, descriptor) in (frames.start.offset()..).zip(section.descriptors(frames)) {
            *map.word(offset / 64) |=
                u64::from(descriptor.get().is(Record::single(State::Movable))) << (offset % 64);
        }
        map
    }

    /// The run of wholly free blocks around `frame`, if there is one.
    pub(crate) fn free_run_at(&mut self, section: &Section, frame: Frame) -> Option<Extent> {
        let first = section
            .kind(frame)
            .is_free()
            .then(|| FreeRuns::first_of_run(&mut self.blocks, section, frame))?;
        Some(FreeRuns::extent(&mut self.blocks, first))
    }

    /// The first frame of `extent` that is not in the pool.
    pub(crate) fn first_used(&mut self, section: &Section, extent: Extent) -> Option<Frame> {
        extent.by_block().find_map(|piece| {
            let used = self.free_map(section, piece.start).next_used(piece.start.offset());
            Some(piece.start.block().start + used.into()).filter(|&frame| frame < piece.end)
        })
    }

    /// The blocks themselves, for tests that damage them.
    #[cfg(all(test, not(loom)))]
    pub(crate) fn blocks(&mut self) -> &mut Blocks<'z> {
        &mut self.blocks
    }

    /// How many blocks are wholly free.
    pub(crate) fn whole_blocks(&self) -> u64 {
        self.lists.runs.count()
    }

    /// How many free frames lie in split blocks.
    pub(crate) fn free_in_split(&self) -> u64 {
        self.counts.free.get() - self.whole_blocks() * BLOCK
    }

    /// Where a few of the longest free extents are likely to start.
    pub(crate) fn roomy_places(&self) -> [Option<Frame>; 4] {
        let [a, b, c] =
            Lifetime::ALL.map(|lifetime| self.lists.split.roomy_block(&self.blocks, lifetime));
        [self.lists.runs.long_run(&self.blocks), a, b, c].map(|id| id.map(BlockRef::start))
    }

    /// A number that changes whenever something is freed.
    pub(crate) fn frees(&self) -> u32 {
        self.lists.frees
    }

    /// Checks that the lists hold exactly the free runs and the split blocks of the zone's `sections`, and that
    /// the counts agree.
    pub(crate) fn audit<'s>(
        &mut self,
        sections: impl Iterator<Item = &'s Section> + Clone,
        near: Frame,
    ) -> Finding {
        check(
            self.blocks.pointers_are_sound(sections.clone()),
            "a list of blocks is damaged",
            near,
        )?;
        self.lists.runs.audit(&mut self.blocks, sections.clone(), near)?;
        let free = self.lists.split.audit(&mut self.blocks, sections.clone(), near)?
            + self.whole_blocks() * BLOCK;
        let kinds =
            sections.flat_map(|it| it.extent().by_block().map(|piece| it.kind(piece.start)));
        let purged = kinds.filter(|&kind| kind == Kind::PURGED).count() as u64 * BLOCK;
        check(
            (free, purged) == (self.counts.free.get(), self.counts.purged.get()),
            "a zone's counts are wrong",
            near,
        )
    }
}
