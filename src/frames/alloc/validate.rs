//! Checks that every frame is in exactly one place: free in its block, on a shelf, or in one allocation.
#![forbid(unsafe_code)]

use super::allocator::Allocator;
use super::zone::Zone;
use super::zones::Zones;
use crate::base::extent::{Extent, Frame};
use crate::frames::meta::{BLOCK, BlockRef, Descriptor, FreeMap, Head, HomeId, Kind, Owner, Role};
use crate::frames::zone::{Finding, check};
use crate::platform::Platform;

/// The number of some frames, and a checksum of which they are.
#[derive(Default, PartialEq)]
struct Tally(usize, usize);

impl Tally {
    fn add(&mut self, first: Frame, frames: usize) {
        *self = Self(
            self.0.wrapping_add(frames),
            self.1.wrapping_add(first.0.wrapping_mul(first.0 | 1) ^ frames),
        );
    }
}

/// What a pass over all RAM in address order has seen so far.
#[derive(Default)]
struct Ledger {
    /// The end of the last run.
    held_to: Frame,
    /// Frames of RAM that are not withheld.
    total: usize,
    reserved: usize,
    /// The runs that say they are on a shelf.
    shelved: Tally,
    /// The free frames that their blocks do not count, by block. Claims must have them.
    claimed: Tally,
}

pub(crate) fn validate<P: Platform>(allocator: &Allocator<P>) -> Finding {
    let (zones, mut ledger) = (allocator.zones(), Ledger::default());
    for zone in zones.zones() {
        let homes = zone.homes().chain([(HomeId::POOL, zone.home(HomeId::POOL))]);
        zones.with_pool(zone, |pool| {
            pool.audit(blocks_of(zones, zone), homes, zone.extent().start)
        })?;
    }
    for (_, piece) in zones.pieces(Extent::ALL, BLOCK) {
        ledger.total = ledger.total.wrapping_add(piece.len());
        match (zones.table.kind(piece.start), zones.table.record(piece.start)) {
            (Kind::SPLIT, Some(block)) => ledger.enter_split(block, piece)?,
            (kind, block) => ledger.enter_whole(kind, block, piece)?,
        }
    }
    let (mut shelved, mut claimed, mut are_free) = (Tally::default(), Tally::default(), true);
    allocator.for_each_cached(&mut |run| shelved.add(run.start, run.len()), &mut |block, map| {
        claimed.add(block.start, map.count() as usize);
        are_free &= block.sweep().0.into_iter().zip(map.0).all(|(free, own)| own & !free == 0);
    });
    let is_cached = shelved == ledger.shelved && claimed == ledger.claimed && are_free;
    check(is_cached, "a frame is lost, or cached while it is elsewhere", Frame(0))?;
    let reserved = zones.sum(|it| it.reserved.get());
    check(reserved == ledger.reserved, "the huge reserve is miscounted", Frame(0))?;
    check(zones.total() == ledger.total, "the total is miscounted", Frame(0))
}

/// The first frame of each block that has RAM of the zone.
fn blocks_of<P: Platform>(zones: &Zones<P>, zone: &Zone<P>) -> impl Iterator<Item = Frame> + Clone {
    let mut last = None;
    let starts = zones.pieces_of(zone, zone.extent()).map(|piece| piece.start.block().start);
    starts.filter(move |&it| last.replace(it) != Some(it))
}

impl Ledger {
    fn enter_split(&mut self, block: BlockRef, piece: Extent) -> Finding {
        let (free, mut next) = (block.sweep(), piece.start);
        for frame in piece.frames() {
            let head = block.head(frame.offset());
            check(head.is_none() || frame >= next, "a frame is in two places", frame)?;
            if let Some(head) = head {
                next = frame + head.frames.min(BLOCK);
                self.hold(frame, head, piece)?;
            }
            let is_held = frame < self.held_to;
            let agrees = is_held == (frame < next) && is_held != free.has(frame.offset());
            check(agrees, "a run's record is damaged", frame)?;
        }
        // A block with holes comes in several pieces, and is counted with the first.
        if Extent::new(block.start, piece.start).frames().all(|it| block.is_absent(it.offset())) {
            let uncounted = (free.count() as isize) - (block.free_frames() as isize);
            let wide = block.heads().filter(|(_, it)| it.descriptor.is_wide()).count();
            let is_counted = wide == block.wide.get() as usize;
            check(is_counted, "a block's side table is miscounted", block.start)?;
            if block.role() == Role::Claimed {
                self.claimed.add(block.start, uncounted as usize);
            } else {
                let is_exact = uncounted == 0 && free != FreeMap::FULL;
                check(is_exact, "a block's free count is wrong", block.start)?;
            }
        }
        Ok(())
    }

    fn enter_whole(&mut self, kind: Kind, block: Option<BlockRef>, piece: Extent) -> Finding {
        let (at, is_held) = (piece.start, kind.held_as().is_some());
        let is_whole = piece.len() == BLOCK && kind != Kind::ABSENT && kind != Kind::SPLIT;
        check(is_whole, "a block's kind is damaged", at)?;
        let mut heads = block.into_iter().flat_map(|it| it.heads()).peekable();
        let first = heads.next_if(|(start, head)| {
            is_held && *start == at && head.descriptor == Descriptor::LONG
        });
        check(heads.next().is_none(), "a whole block has a frame's descriptor", at)?;
        first.map_or(Ok(()), |(_, head)| self.hold(at, head, piece))?;
        if is_held {
            check(self.held_to >= piece.end, "a held block belongs to no run", at)
        } else {
            check(self.held_to <= at, "a run reaches into a block that is not its own", at)
        }
    }

    fn hold(&mut self, start: Frame, head: Head, piece: Extent) -> Finding {
        let (owner, is_long) = (head.holder.owner(), head.descriptor == Descriptor::LONG);
        let most = if is_long { Frame::END.0 } else { piece.end - start };
        check((1..=most).contains(&head.frames), "a run's record is damaged", start)?;
        if owner == Owner::Continued {
            let is_the_rest =
                start == piece.start && start + head.frames == self.held_to.min(piece.end);
            return check(is_the_rest, "a held block belongs to no run", start);
        }
        check(self.held_to <= start, "a run reaches into a block that is not its own", start)?;
        self.held_to = start + head.frames;
        match owner {
            Owner::Withheld => self.total = self.total.wrapping_sub(head.frames),
            Owner::Kept if is_long => self.reserved += head.frames,
            Owner::Kept => self.shelved.add(start, head.frames),
            _ => {}
        }
        Ok(())
    }
}
