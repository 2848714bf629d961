//! One zone's free memory while its lock is held: any range in or out.
//!
//! A frame is in the pool if its block is wholly free, or if its bit in the block's free map is set.
//! Allocating frames and recording their holder are separate steps, since caches and slabs record none.

use super::audit::{Finding, check};
use super::constraints::Constraints;
use super::free_map::Offsets;
use super::free_runs::FreeRuns;
use super::split::{Singles, SplitBlocks};
use crate::base::extent::{Extent, Frame};
use crate::frames::meta::{
    BLOCK, Blank, Block, BlockId, Blocks, Counts, FreeMap, GIANT, Kind, Lifetime, Record, Section,
    State,
};
use crate::sync::List;

/// The `bin` of a held block that is on a reserve's list.
const LISTED_IN_RESERVE: u8 = u8::MAX;

/// What a zone keeps under its lock, beside the records of its blocks.
pub(crate) struct FreeLists {
    runs: FreeRuns,
    split: SplitBlocks,
    /// The first block of each page in a huge-page reserve, for each of the three page sizes.
    reserves: [List<BlockId>; 3],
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
        reserves: [List::EMPTY; 3],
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

pub(crate) struct Pool<'a> {
    blocks: Blocks<'a>,
    lists: &'a mut FreeLists,
    counts: &'a Counts,
}

/// Allocating.
impl<'a> Pool<'a> {
    #[inline(always)]
    pub(crate) fn new(blocks: Blocks<'a>, lists: &'a mut FreeLists, counts: &'a Counts) -> Self {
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
        debug_assert!((1..=GIANT).contains(&wanted.frames));
        let others = Lifetime::ALL.into_iter().filter(|&other| other != lifetime);
        let (id, found) = self
            .alloc_in_split(wanted, lifetime)
            .or_else(|| self.alloc_in_runs(wanted, lifetime))
            .or_else(|| others.into_iter().find_map(|other| self.alloc_in_split(wanted, other)))?;
        holder.inspect(|&holder| self.blocks.record(id, found.start, holder, wanted.frames));
        Some(found)
    }

    /// The part of `alloc` that looks at the split blocks of one lifetime. It records nothing.
    #[inline]
    pub(crate) fn alloc_in_split(
        &mut self,
        wanted: &Constraints,
        lifetime: Lifetime,
    ) -> Option<(BlockId, Allocated)> {
        (wanted.frames < BLOCK).then_some(())?;
        let (id, start) = self.lists.split.find(&mut self.blocks, wanted, lifetime)?;
        self.counts.free.sub(wanted.frames);
        let clean = self.lists.split.alloc(
            &mut self.blocks,
            id,
            Offsets::at(start.offset(), wanted.frames as u32),
        );
        Some((id, Allocated { start, clean }))
    }

    #[inline]
    fn alloc_in_runs(
        &mut self,
        wanted: &Constraints,
        lifetime: Lifetime,
    ) -> Option<(BlockId, Allocated)> {
        let (first, start) = self.lists.runs.find(&mut self.blocks, wanted).ok()?;
        let id = self.blocks.section(first).block_of(start);
        let clean = self.cut_from_run(first, id, Extent::at(start, wanted.frames), lifetime);
        Some((id, Allocated { start, clean }))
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

    /// Allocates `extent`, which starts in block `id` of the run at `first`. Blocks that it covers only in
    /// part are split. Returns whether it is clean.
    fn cut_from_run(
        &mut self,
        first: BlockId,
        mut id: BlockId,
        extent: Extent,
        lifetime: Lifetime,
    ) -> bool {
        self.lists.runs.remove(&mut self.blocks, first, id, extent.blocks() as u32);
        self.counts.free.sub(extent.len());
        let mut clean = true;
        for piece in extent.by_block() {
            clean &= self.blocks.kind(id).is_clean();
            if piece.len() == BLOCK {
                self.blocks.set_kinds(id, 1, Kind::held(lifetime));
            } else {
                self.split(id, lifetime, true);
                self.lists.split.alloc(&mut self.blocks, id, Offsets::of(piece));
            }
            id = id.plus(1);
        }
        clean
    }

    fn split(&mut self, id: BlockId, lifetime: Lifetime, all_free: bool) {
        if !self.blocks.kind(id).is_clean() {
            self.note_dirty(self.blocks.start(id).block());
        }
        self.lists.split.split(&mut self.blocks, id, lifetime, all_free);
    }

    /// Splits a wholly free block, whose frames stay free.
    fn split_free(&mut self, id: BlockId, lifetime: Lifetime) {
        let first = FreeRuns::first_of_run(&mut self.blocks, id);
        self.lists.runs.remove(&mut self.blocks, first, id, 1);
        self.split(id, lifetime, true);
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
            let (id, mut piece) = (section.block_of(left.start), left.clip(left.start.block()));
            if self.blocks.kind(id).is_free() {
                let first = FreeRuns::first_of_run(&mut self.blocks, id);
                piece = left.clip(FreeRuns::extent(&mut self.blocks, first));
                clean &= self.cut_from_run(first, id, piece, lifetime);
            } else {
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
        if most > 0 && self.lists.split.fullest(lifetime).is_none() {
            let block = Constraints { align: BLOCK, ..Constraints::anywhere(BLOCK) };
            if let Ok((first, start)) = self.lists.runs.find(&mut self.blocks, &block) {
                self.split_free(self.blocks.section(first).block_of(start), lifetime);
            } else if let Some(other) =
                Lifetime::ALL.into_iter().find(|&it| self.lists.split.fullest(it).is_some())
            {
                // Take few from another lifetime, since each may pin a block that could otherwise empty.
                (lifetime, most) = (other, most.div_ceil(4));
            }
        }
        let mut count = 0;
        while count < most
            && let Some(id) = self.lists.split.fullest(lifetime)
        {
            count +=
                self.lists.split.alloc_singles(&mut self.blocks, id, most - count, &mut receive);
        }
        self.counts.free.sub(count.into());
        count
    }

    /// Records that `holder` has the allocated run of `frames` at `start`.
    pub(crate) fn record(&mut self, section: &Section, start: Frame, holder: Record, frames: u64) {
        self.blocks.record(section.block_of(start), start, holder, frames);
    }

    /// Keeps allocated frames for good, and stops counting them.
    pub(crate) fn withhold(&mut self, section: &Section, frames: Extent) {
        self.record(section, frames.start, Record::single(State::Withheld), frames.len());
        self.counts.total.sub(frames.len());
    }

    /// Gives the block around an allocated frame descriptors, so that it can be tagged.
    pub(crate) fn write_descriptors(&mut self, section: &Section, frame: Frame) {
        self.blocks.write_descriptors(section.block_of(frame), Record::NONE);
    }

    /// Splits the block around an allocated frame if it is wholly held, so that its parts can be held and
    /// freed apart.
    pub(crate) fn split_held(&mut self, section: &Section, frame: Frame) {
        let (id, base) = (section.block_of(frame), frame.block().start);
        if let Some(lifetime) = self.blocks.kind(id).held_as() {
            let run = section.held_at(base);
            run.inspect(|run| run.descriptor.set(Record::NONE));
            self.split(id, lifetime, false);
            run.inspect(|run| self.blocks.record(id, base, run.record, run.frames));
        }
    }
}

/// Freeing.
impl Pool<'_> {
    /// Frees allocated frames that have no record any more.
    pub(crate) fn free(&mut self, section: &Section, mut left: Extent) {
        debug_assert!(left.len() <= GIANT && left.clip(section.extent()).len() == left.len());
        self.count_free(left.len());
        while !left.is_empty() {
            let (id, mut piece) = (section.block_of(left.start), left.clip(left.start.block()));
            if self.blocks.kind(id) == Kind::SPLIT {
                if self.lists.split.free(&mut self.blocks, id, Offsets::of(piece)) {
                    self.after_free(id);
                }
            } else {
                debug_assert!(
                    piece.len() == BLOCK,
                    "a wholly held block is split before a part is freed"
                );
                let more = (1..(left.len() / BLOCK) as u32)
                    .take_while(|&i| self.blocks.kind(id.plus(i)) != Kind::SPLIT);
                piece = Extent::at(piece.start, (1 + more.count() as u64) * BLOCK);
                self.insert_run(id, piece);
            }
            left.start = piece.end;
        }
    }

    /// Frees the frames that `bits` marks among the 64 aligned ones around `frame`; `count` in all. The
    /// caller then calls `count_free`, once for many such calls.
    #[inline(always)]
    pub(crate) fn free_singles(&mut self, section: &Section, frame: Frame, bits: u64, count: u16) {
        let id = section.block_of(frame);
        if self.lists.split.free_singles(&mut self.blocks, id, frame.offset() / 64, bits, count) {
            self.after_free(id);
        }
    }

    #[inline(always)]
    pub(crate) fn count_free(&mut self, frames: u64) {
        self.counts.free.add(frames);
        self.lists.frees = self.lists.frees.wrapping_add(1);
    }

    /// A split block is no longer clean, and coalesces if all its frames are free.
    #[inline(never)]
    fn after_free(&mut self, id: BlockId) {
        let (frames, block) = (self.blocks.start(id).block(), self.blocks.block(id));
        block.clean = false;
        if u64::from(block.free) == BLOCK && !block.isolated {
            self.lists.split.unlink(&mut self.blocks, id);
            self.insert_run(id, frames);
        } else {
            self.note_dirty(frames);
        }
    }

    fn insert_run(&mut self, first: BlockId, frames: Extent) {
        self.lists.runs.insert(&mut self.blocks, first, (frames.len() / BLOCK) as u32);
        self.note_dirty(frames);
    }

    /// Makes absent frames at the start of `extent` free: up to 512 whole blocks, or some frames of one.
    /// Returns those frames. If there are none, its `end` says where to try next.
    pub(crate) fn bring_online(&mut self, section: &Section, extent: Extent) -> Extent {
        let (at, id) = (extent.start, section.block_of(extent.start));
        let most = if at.offset() == 0 { extent.len().min(GIANT) / BLOCK } else { 0 };
        let whole =
            (0..most as u32).take_while(|&i| self.blocks.kind(id.plus(i)) == Kind::ABSENT).count();
        let mut found = Extent::at(at, whole as u64 * BLOCK);
        if whole == 0 {
            if self.blocks.kind(id) == Kind::ABSENT {
                self.blocks.write_descriptors(id, Record::single(State::Absent));
                self.split(id, Lifetime::Unmovable, false);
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
impl Pool<'_> {
    /// A copy of the free map of the block around `frame`, whatever its kind.
    pub(crate) fn free_map(&mut self, section: &Section, frame: Frame) -> FreeMap {
        match section.kind(frame) {
            kind if kind.is_free() => FreeMap::FULL,
            Kind::SPLIT => *self.blocks.entry(section.block_of(frame)).1,
            _ => FreeMap::EMPTY,
        }
    }

    /// As `free_map`, and a split block's bound becomes exact.
    pub(crate) fn measured_map(&mut self, section: &Section, frame: Frame) -> FreeMap {
        if section.kind(frame) == Kind::SPLIT {
            self.lists.split.tighten(&mut self.blocks, section.block_of(frame));
        }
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
            .then(|| FreeRuns::first_of_run(&mut self.blocks, section.block_of(frame)))?;
        Some(FreeRuns::extent(&mut self.blocks, first))
    }

    /// The first frame of `extent` that is not in the pool.
    pub(crate) fn first_used(&mut self, section: &Section, extent: Extent) -> Option<Frame> {
        extent.by_block().find_map(|piece| {
            let used = self.free_map(section, piece.start).next_used(piece.start.offset());
            Some(piece.start.block().start + used.into()).filter(|&frame| frame < piece.end)
        })
    }

    /// The record of the block around `frame`, if it is split.
    pub(crate) fn split_block(&mut self, section: &Section, frame: Frame) -> Option<&mut Block> {
        (section.kind(frame) == Kind::SPLIT).then(|| self.blocks.block(section.block_of(frame)))
    }

    /// The record of any block, for tests that damage it.
    #[cfg(all(test, not(loom)))]
    pub(crate) fn any_block(&mut self, section: &Section, frame: Frame) -> &mut Block {
        self.blocks.block(section.block_of(frame))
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
        let [a, b, c] = Lifetime::ALL.map(|lifetime| self.lists.split.roomy_block(lifetime));
        [self.lists.runs.long_run(), a, b, c].map(|id| id.map(|id| self.blocks.start(id)))
    }

    /// A number that changes whenever something is freed.
    pub(crate) fn frees(&self) -> u32 {
        self.lists.frees
    }

    /// Checks that the lists hold exactly the free runs and the split blocks, and that the counts agree.
    pub(crate) fn audit(&mut self, near: Frame) -> Finding {
        self.lists.runs.audit(&mut self.blocks, near)?;
        let free = self.lists.split.audit(&mut self.blocks, near)? + self.whole_blocks() * BLOCK;
        let purged_in = |it: &&Section| {
            it.extent().by_block().filter(|piece| it.kind(piece.start) == Kind::PURGED).count()
                as u64
        };
        let purged = self.blocks.sections().iter().map(purged_in).sum::<u64>() * BLOCK;
        check(
            (free, purged) == (self.counts.free.get(), self.counts.purged.get()),
            "a zone's counts are wrong",
            near,
        )
    }
}

/// For compaction, purging, reserves and idle zeroing.
impl Pool<'_> {
    /// Changes the kinds of the blocks that `extent` touches. No list is changed.
    pub(crate) fn change_kinds(
        &mut self,
        section: &Section,
        extent: Extent,
        change: impl FnMut(Kind) -> Kind,
    ) {
        self.blocks.change_kinds(section.block_of(extent.start), extent.blocks() as u32, change);
    }

    /// Moves a split block to the bins of another lifetime.
    pub(crate) fn set_lifetime(&mut self, section: &Section, frame: Frame, lifetime: Lifetime) {
        if let Some(&mut Block { isolated, .. }) = self.split_block(section, frame) {
            self.lists.split.reclassify(
                &mut self.blocks,
                section.block_of(frame),
                lifetime,
                isolated,
            );
        }
    }

    /// Hides the free frames of the block around `frame` from the quick search, or shows them again.
    /// A walk finds them either way.
    pub(crate) fn isolate(&mut self, section: &Section, frame: Frame, isolated: bool) {
        let id = section.block_of(frame);
        if isolated && section.kind(frame).is_free() {
            self.split_free(id, Lifetime::Movable);
        }
        if let Some(&mut Block { lifetime, free, .. }) = self.split_block(section, frame) {
            self.lists.split.reclassify(&mut self.blocks, id, lifetime, isolated);
            if u64::from(free) == BLOCK {
                self.after_free(id);
            }
        }
    }

    /// Lists the page at `start`, which is recorded as reserved.
    pub(crate) fn add_to_reserve(
        &mut self,
        reserve: usize,
        section: &Section,
        start: Frame,
        frames: u64,
    ) {
        let id = section.block_of(start);
        self.lists.reserves[reserve].push(&mut self.blocks, id);
        self.blocks.block(id).bin = LISTED_IN_RESERVE;
        self.counts.reserved.add(frames);
    }

    /// Takes the reserved page at `start` off its list, and erases its record. `false` if it is not listed yet.
    pub(crate) fn take_from_reserve(
        &mut self,
        reserve: usize,
        section: &Section,
        start: Frame,
        frames: u64,
    ) -> bool {
        let id = section.block_of(start);
        let is_listed = core::mem::take(&mut self.blocks.block(id).bin) == LISTED_IN_RESERVE;
        if is_listed {
            self.lists.reserves[reserve].remove(&mut self.blocks, id);
            self.blocks.record(id, start, Record::NONE, frames);
            self.counts.reserved.sub(frames);
        }
        is_listed
    }

    pub(crate) fn first_reserved(&self, reserve: usize) -> Option<Frame> {
        self.lists.reserves[reserve].first().map(|id| self.blocks.start(id))
    }

    /// Tells idle zeroing to look at these frames again.
    #[inline]
    pub(crate) fn note_dirty(&mut self, frames: Extent) {
        self.lists.dirtied = self.lists.dirtied.hull(frames);
    }

    /// What is left of idle zeroing's pass over the split blocks and over the whole ones. When a pass is
    /// over, the next covers what has been dirtied meanwhile, or has come below the mapped `ceiling`.
    pub(crate) fn left_to_zero(&mut self, ceiling: Frame) -> &mut [Extent; 2] {
        let earlier = core::mem::replace(&mut self.lists.zeroing_ceiling, ceiling);
        if earlier < ceiling {
            self.note_dirty(Extent::new(earlier.block().start, ceiling));
        }
        if self.lists.to_zero.iter().all(|left| left.is_empty()) {
            self.lists.to_zero = [core::mem::take(&mut self.lists.dirtied); 2];
        }
        &mut self.lists.to_zero
    }

    /// Frees the frames of `map`, which were borrowed from the block at `base` and have been zeroed. That
    /// block had the given kind.
    pub(crate) fn free_zeroed(
        &mut self,
        section: &Section,
        base: Frame,
        kind: Kind,
        map: &FreeMap,
    ) {
        let (others_were_freed, dirtied) =
            (self.free_map(section, base) != FreeMap::EMPTY, self.lists.dirtied);
        map.extents(base).for_each(|free| self.free(section, free));
        if others_were_freed {
            return self.note_dirty(base.block());
        }
        self.lists.dirtied = dirtied;
        match self.split_block(section, base) {
            Some(block) => block.clean = true,
            // A whole block keeps its age.
            None => self.change_kinds(section, base.block(), |new| {
                if kind.is_free() { kind } else { new }.cleaned()
            }),
        }
    }
}
