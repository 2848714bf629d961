//! Chooses what to evacuate: the emptiest blocks, to win huge pages back, or one range that a request needs.
#![forbid(unsafe_code)]

use super::evacuate::{Evacuator, Mover};
use crate::FrameCount;
use crate::base::extent::{Extent, Frame};
use crate::frames::alloc::{Allocator, Context, Search, Walk, Zone, Zones};
use crate::frames::meta::{BLOCK, FreeMap, Kind, Lifetime, Section};
use crate::frames::zone::{Allocated, Pool};
use crate::platform::Platform;

/// Each pass empties the blocks that hold more frames than one of these, and at most the next.
const PASSES: [u64; 14] = [0, 4, 8, 16, 32, 64, 96, 128, 192, 256, 320, 384, 448, BLOCK];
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

/// The split blocks, each with its first frame.
fn split_blocks<P: Platform>(
    zones: &Zones<P>,
    within: Extent,
) -> impl Iterator<Item = (&Section, Frame)> {
    let blocks = zones.pieces(within, BLOCK).map(|(section, piece)| (section, piece.start));
    blocks.filter(|(section, frame)| section.kind(*frame) == Kind::SPLIT)
}

/// Whether the block around `frame` is split, and would be whole without its movable frames.
fn can_be_emptied(pool: &mut Pool<'_>, section: &Section, frame: Frame) -> bool {
    section.kind(frame) == Kind::SPLIT && pool.movable_map(section, frame) == FreeMap::FULL
}

/// How many blocks `compact` would win in a zone, if no move were declined.
pub(crate) fn emptiable_blocks<P: Platform>(zones: &Zones<P>, zone: &Zone<P>) -> u64 {
    let own = split_blocks(zones, zone.extent()).filter(|(section, _)| section.key() == zone.key());
    let count = own
        .filter(|&(section, frame)| zone.with_pool(|pool| can_be_emptied(pool, section, frame)))
        .count();
    (count as u64).min(zone.with_pool(|pool| pool.free_in_split()) / BLOCK)
}

/// Empties the emptiest blocks of each zone into its fullest. The caches have been drained.
pub(crate) fn compact<P: Platform>(
    allocator: &Allocator<P>,
    goal: CompactGoal,
    mover: Mover<'_>,
) -> Compacted {
    let zones = allocator.zones();
    let mut evacuator = Evacuator::new(allocator, mover, false, goal.budget.get());
    let mut is_reached = zones.whole_blocks() >= goal.huge_pages;
    // Requests that fell back on another lifetime's blocks have mixed them. Put the blocks that cannot be
    // emptied among the unmovable ones, which are filled first.
    for (section, frame) in split_blocks(zones, Extent::ALL).take_while(|_| !is_reached) {
        zones.with_pool(section, |pool| {
            let is_listed_movable =
                pool.split_block(section, frame).is_some_and(|it| it.lifetime == Lifetime::Movable);
            match (is_listed_movable, can_be_emptied(pool, section, frame)) {
                (true, false) => pool.set_lifetime(section, frame, Lifetime::Unmovable),
                (false, true) => pool.set_lifetime(section, frame, Lifetime::Movable),
                _ => {}
            }
        });
    }
    for limits in PASSES.windows(2) {
        let mut blocks = split_blocks(zones, Extent::ALL);
        while !is_reached && let Some((section, frame)) = blocks.next() {
            let (zone, most) = (zones.zone_of(section), limits[1].min(evacuator.budget));
            let worthwhile = zone.with_pool(|pool| {
                let held = BLOCK - u64::from(pool.free_map(section, frame).count());
                // The other split blocks must have room for all of it.
                (limits[0] + 1..=most).contains(&held)
                    && pool.free_in_split() >= BLOCK
                    && can_be_emptied(pool, section, frame)
            });
            let isolation = worthwhile.then(|| evacuator.isolate(frame.block()));
            if worthwhile && evacuator.evacuate(zone, frame.block()) {
                drop(isolation);
                if !section.kind(frame).is_free() {
                    // Some of its frames were freed meanwhile, into a cache.
                    allocator.caches().drain();
                }
                is_reached = zones.whole_blocks() >= goal.huge_pages;
            }
        }
    }
    let [moved, declined] = [evacuator.moved, evacuator.declined].map(FrameCount::new);
    Compacted { moved, declined, huge_free: zones.whole_blocks() }
}

/// Serves a request by evacuating one range that suits it. The caches have been drained.
pub(crate) fn compact_for<P: Platform>(
    allocator: &Allocator<P>,
    context: &Context,
    mover: Mover<'_>,
) -> Option<Allocated> {
    let (zones, frames) = (allocator.zones(), context.wanted.frames);
    let mut evacuator = Evacuator::new(allocator, mover, true, u64::MAX);
    let usable = zones.zones().filter(|zone| context.admits(zone.key()));
    let is_near = |zone: &&Zone<P>| zone.key().node() == context.node;
    for zone in usable.clone().filter(is_near).chain(usable.filter(|zone| !is_near(zone))) {
        let (mut left, mut places) = (
            zone.extent().clip(Extent::new(Frame(0), context.wanted.ceiling)),
            [(0, Frame(0)); CANDIDATES],
        );
        // What moves out of the range needs room elsewhere in the zone.
        while !left.is_empty() && zone.counts().spare(false) >= frames {
            let count = find_places(zones, zone, context, &mut left, &mut places);
            while let Some(cheapest) =
                places[..count].iter_mut().filter(|it| it.0 != u64::MAX).min()
            {
                let (_, start) = core::mem::replace(cheapest, (u64::MAX, Frame(0)));
                let range = Extent::at(start, frames);
                let _isolation = evacuator.isolate(range);
                // The second time catches frames that were allocated or cached during the first.
                let clean = (0..2).map_while(|_| {
                    let alloc = || zones.alloc_exact(range, context.lifetime, false);
                    evacuator
                        .evacuate(zone, range)
                        .then(|| alloc().or_else(|_| allocator.caches().while_drained(alloc)))
                });
                if let Some(clean) = clean.into_iter().find_map(Result::ok) {
                    context.holder.inspect(|&holder| zones.record(range, holder));
                    allocator.note_allocated(frames);
                    return Some(Allocated { start, clean });
                }
            }
        }
    }
    // The moves may have opened a place that crosses into another zone.
    (evacuator.moved > 0).then(|| allocator.alloc_in_zones(context, Search::Everywhere))?
}

/// Finds the next few places in `left` that hold only free and movable frames, and that do not overlap. Each
/// comes with the number of frames to move.
fn find_places<P: Platform>(
    zones: &Zones<P>,
    zone: &Zone<P>,
    context: &Context,
    left: &mut Extent,
    places: &mut [(u64, Frame); CANDIDATES],
) -> usize {
    let (mut count, own) = (0, |key| key == zone.key());
    let walk = Walk::new(zones, *left).only(&own);
    let is_full =
        walk.viewing(|pool, section, at| pool.movable_map(section, at)).until(&mut |_, clear| {
            while count < CANDIDATES
                && let Some(start) = context.wanted.first_in(clear.clip(*left))
            {
                let range = Extent::at(start, context.wanted.frames);
                let held = zones.pieces(range, BLOCK).map(|(section, piece)| {
                    let free = zones.free_map(section, piece.start);
                    piece.frames().filter(|frame| !free.has(frame.offset())).count() as u64
                });
                (places[count], left.start, count) = ((held.sum(), start), range.end, count + 1);
            }
            count == CANDIDATES
        });
    if !is_full {
        *left = Extent::EMPTY;
    }
    count
}
