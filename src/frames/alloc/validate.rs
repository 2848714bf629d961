//! Checks that every frame is in exactly one place: a pool, a cache, or one allocation.
#![forbid(unsafe_code)]

use super::allocator::Allocator;
use crate::base::extent::{Extent, Frame};
use crate::frames::meta::{BLOCK, FreeMap, Held, Kind, Section, State};
use crate::frames::zone::{Finding, check};
use crate::platform::Platform;

/// The number of some frames, and a checksum of which they are.
#[derive(Default, PartialEq)]
struct Tally(u64, u64);

impl Tally {
    fn add(&mut self, frame: Frame) {
        *self = Self(self.0 + 1, self.1.wrapping_add(frame.0.wrapping_mul(frame.0 | 1)));
    }
}

/// What a pass over all frames in address order has seen so far.
#[derive(Default)]
struct Ledger {
    /// The end of the last held run.
    held_to: Frame,
    /// Frames of RAM that are not withheld.
    total: u64,
    reserved: u64,
    /// The frames that are neither in a pool nor held, and so must be in a cache.
    elsewhere: Tally,
}

pub(crate) fn validate<P: Platform>(allocator: &Allocator<P>) -> Finding {
    let (zones, mut ledger, mut cached) = (allocator.zones(), Ledger::default(), Tally::default());
    for zone in zones.zones() {
        let sections = zones
            .parts(zone.extent())
            .map(|(section, _)| section)
            .filter(|it| it.key() == zone.key());
        zone.with_pool(|pool| pool.audit(sections, zone.extent().start))?;
    }
    for (section, piece) in zones.pieces(Extent::ALL, BLOCK) {
        match section.kind(piece.start) {
            Kind::SPLIT => {
                ledger.enter_split(section, piece, &zones.free_map(section, piece.start))?
            }
            kind => ledger.enter_whole(section, piece, kind)?,
        }
    }
    allocator.caches().for_each(|run| run.frames().for_each(|frame| cached.add(frame)));
    check(
        cached == ledger.elsewhere,
        "a frame is lost, or cached while it is elsewhere",
        Frame(0),
    )?;
    check(
        zones.sum(|it| it.reserved.get()) == ledger.reserved,
        "the huge reserve is miscounted",
        Frame(0),
    )?;
    check(zones.total() == ledger.total, "the total is miscounted", Frame(0))
}

impl Ledger {
    fn enter_split(&mut self, section: &Section, piece: Extent, free: &FreeMap) -> Finding {
        piece.frames().try_for_each(|frame| {
            let (held, is_tagged) = (section.held_at(frame), section.record(frame).tag().is_some());
            let places =
                [free.has(frame.offset()), frame < self.held_to, is_tagged, held.is_some()];
            match places.into_iter().filter(|&place| place).count() {
                0 => self.elsewhere.add(frame),
                count => check(count == 1, "a frame is in two places", frame)?,
            }
            self.total = self.total.wrapping_add(1);
            held.map_or(Ok(()), |held| self.hold(frame, held))
        })
    }

    fn enter_whole(&mut self, section: &Section, piece: Extent, kind: Kind) -> Finding {
        let (at, is_held, descriptors) =
            (piece.start, kind.held_as().is_some(), section.descriptors(piece));
        let tagged = descriptors.iter().filter(|it| it.get().tag().is_some()).count() as u64;
        let blank = descriptors.iter().all(|it| it.get().state() == State::None)
            && (is_held || tagged == 0);
        check(blank, "a whole block has a frame's record", at)?;
        if kind != Kind::ABSENT {
            check(piece.len() == BLOCK, "a clipped block is used as a whole one", at)?;
            self.total = self.total.wrapping_add(BLOCK);
        }
        let held = section.held_at(at);
        if is_held && held.is_none() {
            let accounted = self.held_to >= piece.end || (self.held_to <= at && tagged == BLOCK);
            return check(accounted, "a held block belongs to no run", at);
        }
        check(self.held_to <= at, "a run reaches into a block that is not its own", at)?;
        held.map_or(Ok(()), |held| self.hold(at, held))
    }

    fn hold(&mut self, start: Frame, held: Held<'_>) -> Finding {
        check((1..Frame::END.0).contains(&held.frames), "a run's record is damaged", start)?;
        self.held_to = start + held.frames;
        match held.record.state() {
            State::Absent | State::Withheld => self.total = self.total.wrapping_sub(held.frames),
            State::Reserve => self.reserved += held.frames,
            _ => {}
        }
        Ok(())
    }
}
