//! Compaction: the emptiest blocks of a zone are moved into its fullest, until they are whole again.
//!
//! ```text
//! source       MOVABLE → LEAVING ──────────────┬ moved: free          declined: MOVABLE
//!                           └ freed → LEAVING_FREED: free either way
//! destination  free → ARRIVING ────────────────┬ moved: MOVABLE       declined: free
//!                           └ freed → ARRIVING_FREED: free either way
//! ```
//!
//! Only the step out of `MOVABLE` can race with a free into a CPU's cache, so it is a
//! compare-and-swap. All the others happen under the zone's lock.

use core::cell::Cell;
use core::ops::ControlFlow;

use super::Frames;
use super::descriptor::{BLOCK, BlockIndex, Holding, Kind, Lifetime, State};
use super::pool::{Pool, Taken};
use super::pressure::Finally;
use super::search::{Found, Want};
use super::shape::Shape;
use super::table::{Stretch, Zone};
use crate::extent::{Extent, Frame};
use crate::platform::Platform;
use crate::sync;
use crate::{FrameCount, PhysAddr};

/// Each pass empties the blocks that hold more frames than one of these, and at most the next.
const PASSES: [u64; 14] = [0, 4, 8, 16, 32, 64, 96, 128, 192, 256, 320, 384, 448, BLOCK];

/// The answer of a compaction callback.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt-1", derive(defmt::Format))]
#[non_exhaustive]
pub enum Move {
    /// The contents are copied, every mapping points to the new frame, and the TLBs are flushed. The
    /// kernel now holds the new frame, and the old one is freed.
    Moved,
    /// Nothing has changed. The new frame is freed.
    Declined,
}

/// When [`Frames::compact`] may stop. Making one takes constant time, in any context.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct CompactGoal {
    huge_pages: u64,
    budget: FrameCount,
}

impl CompactGoal {
    /// When nothing more can be gained.
    pub const fn all() -> Self {
        Self::huge_pages(u64::MAX)
    }

    /// When that many blocks of 512 frames are free, or nothing more can be gained.
    pub const fn huge_pages(free: u64) -> Self {
        Self { huge_pages: free, budget: FrameCount::new(u64::MAX) }
    }

    /// And before the callback would be called more often than this. A block is begun only if what is
    /// left of the budget can empty it.
    pub fn budget(self, moves: impl Into<FrameCount>) -> Self {
        Self { budget: moves.into(), ..self }
    }
}

/// What [`Frames::compact`] did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "defmt-1", derive(defmt::Format))]
#[non_exhaustive]
pub struct Compacted {
    /// Frames that were moved.
    pub moved: FrameCount,
    /// Moves that the callback declined. Each makes compaction give up on a block.
    pub declined: FrameCount,
    /// Blocks of 512 frames that are free now.
    pub huge_free: u64,
}

struct Compactor<'a> {
    mover: &'a mut dyn FnMut(PhysAddr, PhysAddr) -> Move,
    budget: FrameCount,
    tally: Compacted,
}

impl<P: Platform> Frames<P> {
    /// Wins huge pages back by moving frames, the cheapest blocks first.
    ///
    /// `mover(from, to)` moves one frame, or declines. Only single [`Movable`](Lifetime::Movable) frames
    /// from [`alloc_raw`](super::Request::alloc_raw) or `alloc_batch` are offered, while they are not
    /// shared; they stay in their zone.
    ///
    /// No lock is held during the callback. Meanwhile either frame may be freed, on any CPU: that free
    /// succeeds, and takes effect when the callback returns. Sharing either fails with
    /// [`HoldError::Moving`](super::HoldError::Moving).
    ///
    /// Drains the caches. Beside the callbacks it takes time in the number of frames in partly used
    /// blocks, holding a lock for one block at a time. Not for an interrupt handler.
    ///
    /// # Safety
    ///
    /// `mover` answers [`Move::Moved`] only for a frame that it knows to be the kernel's, and after which
    /// nothing uses that frame. It must decline any other, such as one that is not mapped yet, or no
    /// longer. So safe code cannot compact:
    ///
    /// ```compile_fail,E0133
    /// # use framewright::{CompactGoal, Frames, Move, platform::Hosted};
    /// Frames::<Hosted>::new().compact(CompactGoal::all(), |_, _| Move::Moved);
    /// ```
    pub unsafe fn compact(
        &self,
        goal: CompactGoal,
        mut mover: impl FnMut(PhysAddr, PhysAddr) -> Move,
    ) -> Compacted {
        let mut compactor =
            Compactor { mover: &mut mover, budget: goal.budget, tally: Compacted::default() };
        let reached = &mut || (self.whole_blocks() >= goal.huge_pages).then_some(());
        self.run_passes(&mut compactor, Extent::ALL, &|_| true, reached);
        Compacted { huge_free: self.whole_blocks(), ..compactor.tally }
    }

    /// Compacts until the request can be served.
    pub(super) fn compact_for(
        &self,
        want: &Want,
        mut mover: &dyn Fn(PhysAddr, PhysAddr) -> Move,
    ) -> Option<Found> {
        let budget = FrameCount::new(u64::MAX);
        let mut compactor = Compactor { mover: &mut mover, budget, tally: Compacted::default() };
        let within = Extent::new(Frame(0), want.shape.ceiling);
        self.run_passes(&mut compactor, within, &|zone| want.admits(zone), &mut || {
            self.search(want)
        })
    }

    /// Empties blocks until `reached` has a result.
    fn run_passes<R>(
        &self,
        compactor: &mut Compactor<'_>,
        within: Extent,
        admits: &dyn Fn(&Zone) -> bool,
        reached: &mut dyn FnMut() -> Option<R>,
    ) -> Option<R> {
        self.drain();
        if let Some(result) = reached() {
            return Some(result);
        }
        let broken = || {
            let parts = self.parts(within).filter(|(stretch, _)| admits(stretch.zone()));
            let blocks = parts
                .flat_map(|(stretch, part)| part.by_block().map(move |it| (stretch, it.start)));
            blocks.filter(|(stretch, frame)| stretch.kind(*frame).is(Kind::BROKEN))
        };
        for (stretch, frame) in broken() {
            stretch.zone().lock::<P, _>(|pool| pool.file_by_movability(stretch, frame));
        }
        for limits in PASSES.windows(2) {
            for (stretch, frame) in broken() {
                let most = limits[1].min(compactor.budget.get());
                let worthwhile = stretch.zone().lock::<P, _>(|pool| {
                    let held = BLOCK - u64::from(pool.free_map(stretch, frame).count());
                    // The other broken blocks must have room for all of it.
                    (limits[0] + 1..=most).contains(&held)
                        && pool.free_in_broken() >= BLOCK
                        && pool.can_be_emptied(stretch, frame)
                });
                if worthwhile && self.evacuate(compactor, stretch, frame.block()).is_continue() {
                    if !stretch.kind(frame).is_free() {
                        // Some of it was freed meanwhile, into a cache.
                        self.drain_caches();
                    }
                    if let Some(result) = reached() {
                        return Some(result);
                    }
                }
            }
        }
        None
    }

    fn evacuate(
        &self,
        compactor: &mut Compactor<'_>,
        stretch: &Stretch,
        block: Extent,
    ) -> ControlFlow<()> {
        for from in block.frames().filter(|&frame| stretch.peek(frame) == State::MOVABLE) {
            if compactor.budget.get() == 0 {
                return ControlFlow::Break(());
            }
            let Some(to) = self.begin_move(stretch, from)? else { continue };
            let answer = Cell::new(Move::Declined);
            let finish = Finally(|| Self::finish_move(stretch, from, to, answer.get()));
            answer.set((compactor.mover)(Self::GRAIN.address(from), Self::GRAIN.address(to.start)));
            drop(finish);
            compactor.budget = compactor.budget - FrameCount::new(1);
            let tally = &mut compactor.tally;
            if answer.get() == Move::Declined {
                tally.declined = tally.declined + FrameCount::new(1);
                return ControlFlow::Break(());
            }
            tally.moved = tally.moved + FrameCount::new(1);
        }
        ControlFlow::Continue(())
    }

    /// Marks the source and takes a destination. Continues with `None` if the source is no longer
    /// movable, and breaks if there is no destination.
    fn begin_move<'a>(
        &self,
        stretch: &'a Stretch,
        from: Frame,
    ) -> ControlFlow<(), Option<Taken<'a>>> {
        // A frame that is mapped stays so.
        let ceiling = if from < self.ceiling() { self.ceiling() } else { Frame::END };
        stretch.zone().lock::<P, _>(|pool| {
            if sync::change::<P>(stretch.state(from), State::MOVABLE.0, State::LEAVING.0).is_err() {
                return ControlFlow::Continue(None);
            }
            let shape = Shape { ceiling, ..Shape::anywhere(1) };
            let Some(to) = pool.take_outside(stretch.block_of(from), &shape) else {
                pool.record(stretch, from, Holding::sole(State::MOVABLE, 1));
                return ControlFlow::Break(());
            };
            pool.record(to.stretch, to.start, Holding::sole(State::ARRIVING, 1));
            ControlFlow::Continue(Some(to))
        })
    }

    fn finish_move(stretch: &Stretch, from: Frame, to: Taken<'_>, answer: Move) {
        stretch.zone().lock::<P, _>(|pool| {
            let kept = if answer == Move::Moved { State::ARRIVING } else { State::LEAVING };
            for (stretch, frame) in [(stretch, from), (to.stretch, to.start)] {
                if stretch.peek(frame) == kept {
                    pool.record(stretch, frame, Holding::sole(State::MOVABLE, 1));
                } else {
                    pool.erase(stretch, frame);
                    pool.give_extent(stretch, Extent::at(frame, 1));
                }
            }
        });
    }
}

impl<'a> Pool<'a, '_> {
    pub(super) fn free_in_broken(&self) -> u64 {
        self.zone.free.get() - u64::from(self.lists.whole_blocks) * BLOCK
    }

    /// Whether the block around `frame` is broken, and would be whole without its movable frames.
    pub(super) fn can_be_emptied(&self, stretch: &Stretch, frame: Frame) -> bool {
        let (block, free) = (frame.block(), self.free_map(stretch, frame));
        stretch.kind(frame).is(Kind::BROKEN)
            && block.clip(stretch.extent) == block
            && block.frames().all(|it| free.has(it.offset()) || stretch.peek(it) == State::MOVABLE)
    }

    /// Fallback mixes lifetimes. This files a broken block as movable exactly if it can be emptied.
    fn file_by_movability(&mut self, stretch: &Stretch, frame: Frame) {
        let index = stretch.block_of(frame);
        if self.kind(index).is(Kind::BROKEN) {
            let filed_movable =
                Lifetime::from_bits(self.blocks[index.get()].lifetime) == Lifetime::Movable;
            match (filed_movable, self.can_be_emptied(stretch, frame)) {
                (true, false) => self.set_lifetime(index, Lifetime::Unmovable),
                (false, true) => self.set_lifetime(index, Lifetime::Movable),
                _ => {}
            }
        }
    }

    /// One frame of another broken block: of one that can never be emptied, else of the fullest.
    fn take_outside(&mut self, source: BlockIndex, shape: &Shape) -> Option<Taken<'a>> {
        for lifetime in Lifetime::ALL {
            for bin in self.lists.broken[lifetime as usize].from(1) {
                let mut index = self.lists.broken[lifetime as usize].head(bin);
                while index != BlockIndex::NONE {
                    let next = self.blocks[index.get()].next;
                    if index != source
                        && let Some(taken) = self.take_in_block(index, shape)
                    {
                        return Some(taken);
                    }
                    index = next;
                }
            }
        }
        None
    }
}
