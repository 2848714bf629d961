//! Moves the movable frames out of one range, through the kernel's callback.
//!
//! ```text
//! source       Movable → Moving ─┬ moved: free        declined: Movable
//! destination  free → Moving ────┬ moved: Movable     declined: free
//! either                         └ freed meanwhile → Kept: free either way
//! ```
//!
//! Each step is a compare-and-swap, and the first one succeeds only if the frame has one holder. So a move can race with
//! a share on another CPU, and one of them wins. A free is no compare-and-swap, and one that has already checked the
//! source can still erase `Moving`. The kernel has then given the page up, so its callback declines. Until that has
//! returned the frame is not handed out again: nothing is shelved, the block is isolated, and no sweep shows the frame.

use core::cell::Cell;

use crate::PhysAddr;
use crate::base::extent::{Extent, Frame};
use crate::base::unwind::Finally;
use crate::frames::alloc::{Allocator, Held, Zone, Zones, poison};
use crate::frames::meta::{BLOCK, BlockRef, FreeMap, Holder, Kind, Lifetime, Owned, Owner};
use crate::frames::zone::{Constraints, Context, Found, Pool, Split};
use crate::platform::Platform;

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

pub(super) type Mover<'a> = &'a mut dyn FnMut(PhysAddr, PhysAddr) -> Move;

const MOVING: Holder = Holder::of(Owner::Moving);

/// The frame at `start`, in a `block` of the pool, and its holder; if compaction may move it.
fn movable_at(_locked: &Pool<'_>, block: BlockRef, start: Frame) -> Option<(Held, Holder)> {
    let held = Held { block, start, head: block.head(start.offset())? };
    // SAFETY: a pool is reached only under its zone's lock.
    let holder = unsafe { held.holder() };
    (holder.owner() == Owner::Movable && holder.references() == 1).then_some((held, holder))
}

/// As `Pool::free_map`, with the frames that compaction may move counted as free.
pub(super) fn movable_map(pool: &Pool<'_>, frame: Frame) -> FreeMap {
    let mut map = pool.free_map(frame);
    if let Some(block) = pool.own_block(frame) {
        let movable = frame.block().frames().filter(|&it| movable_at(pool, block, it).is_some());
        movable.for_each(|it| map.set(it.offset()));
    }
    map
}

pub(super) struct Evacuator<'a, P> {
    pub(super) allocator: &'a Allocator<P>,
    mover: Mover<'a>,
    /// Whether a wholly free block may be split to take the frames.
    may_split: bool,
    /// How many more times the callback may be called.
    pub(super) budget: usize,
    pub(super) moved: usize,
    pub(super) declined: usize,
}

impl<'a, P: Platform> Evacuator<'a, P> {
    /// The caller uses it only inside `without_shelves`.
    pub(super) fn new(allocator: &'a Allocator<P>, mover: Mover<'a>, may_split: bool) -> Self {
        Self { allocator, mover, may_split, budget: usize::MAX, moved: 0, declined: 0 }
    }

    /// Moves every movable frame out of `range`, which lies in `zone`, and then runs `then`. Meanwhile new allocations
    /// go there only if there is no room elsewhere.
    ///
    /// It stops at a frame whose move is declined, or has no destination or budget; or at a block that a CPU has
    /// claimed or another compaction is emptying. The error is the last frame that is known to be in the way.
    pub(super) fn evacuate<R>(
        &mut self,
        zone: &Zone<P>,
        range: Extent,
        then: impl FnOnce() -> R,
    ) -> Result<R, Frame> {
        let (zones, isolated) = (self.allocator.zones(), Cell::new(Extent::at(range.start, 0)));
        let readmit = |it: Extent| zones.with_pool(zone, |pool| pool.readmit(it.start));
        let _readmit = Finally(|| isolated.get().by_block().for_each(readmit));
        for piece in range.by_block() {
            let isolate = || zones.with_block(zone, piece.start, |pool| pool.isolate(piece.start));
            if !isolate() {
                self.allocator.empty_caches();
                isolate().then_some(()).ok_or(piece.end - 1)?;
            }
            isolated.set(Extent::new(range.start, piece.end));
        }
        let mut searched_to = Frame(0);
        // From the top, so that the caller's next try passes over all that is in the way of this one.
        for index in (0..range.blocks()).rev() {
            let piece = range.clip((range.start.block().start + index * BLOCK).block());
            let block = zones.record_of(piece.start);
            let may_move = |it: &Frame| {
                block.head(it.offset()).is_some_and(|it| {
                    it.descriptor.is_wide() || it.holder.owner() == Owner::Movable
                })
            };
            for from in piece.frames().rev().filter(may_move) {
                let to = (self.budget > 0)
                    .then(|| self.destination(zone, from, range, &mut searched_to));
                self.move_frame(zone, from, to.flatten().ok_or(range.end - 1)?)?;
            }
        }
        Ok(then())
    }

    fn move_frame(&mut self, zone: &Zone<P>, from: Frame, to: Owned) -> Result<(), Frame> {
        let (allocator, zones) = (self.allocator, self.allocator.zones());
        let marked = zones.with_pool(zone, |pool| {
            let (held, holder) = movable_at(pool, pool.own_block(from)?, from)?;
            // SAFETY: the zone's lock has been held since it was found.
            (unsafe { held.replace::<P>(holder, MOVING) } == Some(true)).then_some(())?;
            held.block.leaving.set(from.offset() + 1);
            Some((held.block, holder))
        });
        let Some((block, holder)) = marked else {
            // It was freed or shared just now.
            zones.free(to);
            return Ok(());
        };
        allocator.check_poison(&to);
        let (to, answer) = (to.hand_out().start, Cell::new(Move::Declined));
        #[cfg(feature = "debug")]
        zones.copy_origin(from, to);
        let finish = Finally(|| {
            let is_moved = answer.get() == Move::Moved;
            Self::finish(allocator, to, is_moved.then_some(holder));
            Self::finish(allocator, from, (!is_moved).then_some(holder));
            zones.with_pool(zone, |pool| pool.show_leaving(block));
        });
        self.budget -= 1;
        answer.set((self.mover)(Zones::<P>::SHIFT.address(from), Zones::<P>::SHIFT.address(to)));
        drop(finish);
        let is_moved = answer.get() == Move::Moved;
        *if is_moved { &mut self.moved } else { &mut self.declined } += 1;
        is_moved.then_some(()).ok_or(from)
    }

    /// Gives one of the two frames to its `holder`. If it has none, or has been freed meanwhile, this frees it.
    fn finish(allocator: &Allocator<P>, frame: Frame, holder: Option<Holder>) {
        let (zones, kept) = (allocator.zones(), Holder::of(Owner::Kept));
        while let Some(held) = zones.held_at(frame) {
            // SAFETY: while it is marked as moving or kept it is this compaction's, and only that narrows it.
            let old = unsafe { held.holder() };
            let new = holder.filter(|_| old == MOVING);
            // SAFETY: it is still this compaction's, so a wide descriptor keeps its side table.
            if unsafe { held.replace::<P>(old, new.unwrap_or(kept)) } == Some(true) {
                if new.is_none() {
                    allocator.narrow(held, kept);
                    // SAFETY: the move is over, and nobody holds the frame or can be given it yet.
                    let run = unsafe { Owned::new(held.extent(), false) };
                    poison::fill(zones, &run);
                    zones.free_in(held.block, run);
                }
                return;
            }
        }
    }

    /// Allocates a frame of `zone` outside `range`. A frame that is in the direct map stays in it.
    #[inline(never)]
    fn destination(
        &self,
        zone: &Zone<P>,
        from: Frame,
        range: Extent,
        searched_to: &mut Frame,
    ) -> Option<Owned> {
        let zones = self.allocator.zones();
        let ceiling = if from < zones.ceiling() { zones.ceiling() } else { Frame::END };
        let (wanted, mut frame) = (Constraints { ceiling, ..Constraints::anywhere(1) }, None);
        let context = Context::placed(MOVING, Lifetime::Movable, true);
        let take = &mut |home: &Split<'_>, found: &Found| {
            frame = home.cut(found, 1, &context);
            frame.is_some()
        };
        let mut quick = zones.quick(zone, &wanted, take);
        // Without `may_split`, blocks that can never be emptied are filled first.
        let _ = match self.may_split {
            true => quick.run(Lifetime::Movable, 1),
            false => Lifetime::ALL.into_iter().any(|it| quick.in_split(it, 1)),
        };
        if frame.is_some() || !(self.may_split || ceiling < zone.extent().end) {
            return frame;
        }
        // The quick search misses frames below a ceiling, and those beside the range in its own blocks. This
        // search goes on where it stopped, so it passes over the zone only once.
        let outside = [
            Extent::new(*searched_to, range.start),
            Extent::new(range.end.max(*searched_to), Frame::END),
        ];
        let within = zone.extent().below(ceiling);
        outside.into_iter().flat_map(|it| zones.pieces_of(zone, it.clip(within))).find_map(
            |piece| {
                let kind = zones.table.kind(piece.start);
                *searched_to = piece.start;
                (kind == Kind::SPLIT || (self.may_split && kind.is_free())).then_some(())?;
                let map = zones.with_block(zone, piece.start, |pool| pool.free_map(piece.start));
                let mut free = piece.frames().filter(|it| map.has(it.offset()));
                free.find_map(|it| zones.alloc_exact(Extent::at(it, 1), &context).ok())
            },
        )
    }
}
