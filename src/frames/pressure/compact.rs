//! Chooses what to evacuate: the emptiest blocks, to win huge pages back, or one range that a request needs.
#![forbid(unsafe_code)]

use core::num::NonZeroUsize;

use super::evacuate::{Evacuator, Mover, movable_map};
use crate::FrameCount;
use crate::base::extent::{Extent, Frame};
use crate::frames::alloc::{Allocator, Context, Search, Walk, Zone, Zones};
use crate::frames::meta::Lifetime::{Movable, Unmovable};
use crate::frames::meta::{BLOCK, FreeMap, Kind, Owned};
use crate::frames::zone::Pool;
use crate::platform::Platform;

/// Each pass empties the blocks that hold more frames than one of these, and at most the next.
const PASSES: [usize; 14] = [0, 4, 8, 16, 32, 64, 96, 128, 192, 256, 320, 384, 448, BLOCK];
/// How many places for a request are compared, before the one with the fewest frames to move is taken.
const CANDIDATES: usize = 16;

/// When [`Frames::compact`](crate::Frames::compact) may stop. Making one takes constant time, in any context.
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

/// What [`Frames::compact`](crate::Frames::compact) did.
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

/// The split blocks that are all RAM, each with its zone and its first frame.
fn split_blocks<P: Platform>(
    zones: &Zones<P>,
    within: Extent,
) -> impl Iterator<Item = (&'static Zone<P>, Frame)> {
    let blocks = zones.pieces(within, BLOCK).filter(|(_, piece)| piece.len() == BLOCK);
    blocks
        .map(|(zone, piece)| (zone, piece.start))
        .filter(|&(_, frame)| zones.table.kind(frame) == Kind::SPLIT)
}

/// Whether the block around `frame` is split, and would be whole without its movable frames.
fn can_be_emptied(pool: &Pool<'_>, frame: Frame) -> bool {
    pool.own_block(frame).is_some() && movable_map(pool, frame) == FreeMap::FULL
}

/// How many blocks `compact` would win in a zone, if no move were declined.
pub(crate) fn emptiable_blocks<P: Platform>(zones: &Zones<P>, zone: &Zone<P>) -> usize {
    let own = split_blocks(zones, zone.extent()).filter(|(it, _)| it.key() == zone.key());
    let count = own
        .filter(|&(_, frame)| zones.with_block(zone, frame, |pool| can_be_emptied(pool, frame)))
        .count();
    count.min(zone.free_in_split() / BLOCK)
}

/// Empties the emptiest blocks of each zone into its fullest.
pub(crate) fn compact<P: Platform>(
    allocator: &Allocator<P>,
    goal: CompactGoal,
    mover: Mover<'_>,
) -> Compacted {
    let (zones, mut evacuator) = (allocator.zones(), Evacuator::new(allocator, mover, false));
    evacuator.budget = goal.budget.to_usize();
    allocator.without_shelves(|| {
        let mut is_reached = zones.whole_blocks() as u64 >= goal.huge_pages;
        // Requests that fell back on another lifetime's blocks have mixed them. Put the blocks that cannot be
        // emptied among the unmovable ones, which are filled first.
        for (zone, frame) in split_blocks(zones, Extent::ALL).take_while(|_| !is_reached) {
            zones.with_block(zone, frame, |pool| match pool.own_block(frame) {
                Some(it) if can_be_emptied(pool, frame) => pool.set_lifetime(it, Movable),
                Some(it) if it.lifetime() == Movable => pool.set_lifetime(it, Unmovable),
                _ => {}
            });
        }
        for limits in PASSES.windows(2) {
            let mut blocks = split_blocks(zones, Extent::ALL);
            while !is_reached && let Some((zone, frame)) = blocks.next() {
                let held = (BLOCK as i32 - zones.record_of(frame).free_frames()) as usize;
                // The other split blocks must have room for all of it.
                let is_worthwhile = (limits[0] + 1..=limits[1].min(evacuator.budget))
                    .contains(&held)
                    && zones.with_block(zone, frame, |pool| can_be_emptied(pool, frame))
                    && zone.free_in_split() >= BLOCK;
                if is_worthwhile && evacuator.evacuate(zone, frame.block(), || ()).is_ok() {
                    is_reached = zones.whole_blocks() as u64 >= goal.huge_pages;
                }
            }
        }
    });
    let [moved, declined] = [evacuator.moved, evacuator.declined].map(FrameCount::from_usize);
    Compacted { moved, declined, huge_free: zones.whole_blocks() as u64 }
}

/// Serves a request by evacuating one range that suits it.
pub(crate) fn compact_for<P: Platform>(
    allocator: &Allocator<P>,
    context: &Context,
    mover: Mover<'_>,
) -> Option<Owned> {
    let (zones, mut evacuator) = (allocator.zones(), Evacuator::new(allocator, mover, true));
    let mut usable = zones.usable_near_first(context);
    let run = allocator
        .without_shelves(|| usable.find_map(|zone| compact_in(zone, context, &mut evacuator)));
    // The moves may have opened a place that crosses into another zone.
    run.or_else(|| {
        (evacuator.moved > 0).then(|| allocator.alloc_in_zones(context, Search::Everywhere))?
    })
}

fn compact_in<P: Platform>(
    zone: &Zone<P>,
    context: &Context,
    evacuator: &mut Evacuator<'_, P>,
) -> Option<Owned> {
    let allocator = evacuator.allocator;
    let (zones, frames) = (allocator.zones(), context.wanted.frames);
    let mut left = zone.extent().below(context.wanted.ceiling);
    // What moves out of the range needs room elsewhere in the zone.
    while !left.is_empty() && zone.counts().spare(false) >= frames {
        let (mut places, reach) = ([None; CANDIDATES], left.end);
        find_places(zones, zone, context, &mut left, &mut places);
        // Each is its cost, its start, and the first start that is another candidate's to try.
        while let Some(cheapest) = places.iter_mut().filter(|it| it.is_some()).min() {
            let (_, start, next) = cheapest.take()?;
            let range = Extent::at(start, frames);
            let alloc = || allocator.alloc_exact(range, context);
            // The second time catches frames that were allocated during the first.
            let outcome = evacuator
                .evacuate(zone, range, alloc)
                .and_then(|it| it.or_else(|_| evacuator.evacuate(zone, range, alloc)?));
            let obstacle = match outcome {
                Ok(run) => return Some(run),
                Err(obstacle) => obstacle,
            };
            // A place just past the frame that would not move may still do.
            let mut past = Extent::new(obstacle + 1, reach.min(next + (frames - 1)));
            find_places(zones, zone, context, &mut past, core::slice::from_mut(cheapest));
            *cheapest = cheapest.map(|(cost, start, _)| (cost, start, next));
        }
    }
    None
}

/// Fills `places` with the next in `left` that hold only free and movable frames, and that do not overlap. Each comes
/// with its cost, which is one more than the frames to move, and with its end. Not inlined, so that the walk has left
/// the stack when frames are moved.
#[inline(never)]
fn find_places<P: Platform>(
    zones: &Zones<P>,
    zone: &Zone<P>,
    context: &Context,
    left: &mut Extent,
    places: &mut [Option<(NonZeroUsize, Frame, Frame)>],
) {
    let (mut places, own) = (places.iter_mut(), |key| key == zone.key());
    let is_full = Walk::new(zones, *left).only(&own).viewing(movable_map).until(&mut |_, clear| {
        while let Some(start) = context.wanted.first_in(clear.clip(*left))
            && let Some(place) = places.next()
        {
            let range = Extent::at(start, context.wanted.frames);
            let held = range.by_block().map(|piece| {
                let free = zones.with_pool(zone, |pool| pool.free_map(piece.start));
                piece.frames().filter(|frame| !free.has(frame.offset())).count()
            });
            let cost = NonZeroUsize::MIN.saturating_add(held.sum());
            (*place, left.start) = (Some((cost, start, range.end)), range.end);
        }
        places.len() == 0
    });
    if !is_full {
        *left = Extent::EMPTY;
    }
}
