//! Checks every record of the frames against every other.
#![forbid(unsafe_code)]

use super::Frames;
use super::broken::bin_of_bound;
use super::descriptor::{BLOCK, BlockIndex, Holding, Kind, Lifetime, State};
use super::free_list::bin_of_run;
use super::pool::Pool;
use super::table::Stretch;
use crate::Corruption;
use crate::extent::{Extent, Frame};
use crate::platform::Platform;

type Finding = Result<(), (&'static str, Frame)>;

fn check(holds: bool, otherwise: &'static str, near: Frame) -> Finding {
    if holds { Ok(()) } else { Err((otherwise, near)) }
}

/// What a pass over all frames in address order has seen so far.
#[derive(Default)]
struct Ledger {
    /// The end of the last held run.
    held_to: Frame,
    /// Frames of RAM that are not withheld.
    total: u64,
    reserved: u64,
    /// The count and a checksum of the frames that are neither in a pool nor held, so must be cached.
    loose: (u64, u64),
}

fn tally((count, sum): (u64, u64), frame: Frame) -> (u64, u64) {
    (count + 1, sum.wrapping_add(frame.0.wrapping_mul(frame.0 | 1)))
}

impl<P: Platform> Frames<P> {
    /// Checks that every frame is in exactly one place (a pool, a cache, or one allocation), and that
    /// the lists, free maps and counts all agree.
    ///
    /// No other call on this allocator may be under way, or a frame in transit is reported as lost.
    /// Takes time in the size of memory, with interrupts masked for long stretches: it is for tests and
    /// for hunting a stray write, not for an interrupt handler.
    ///
    /// # Errors
    ///
    /// The first contradiction found.
    pub fn validate(&self) -> Result<(), Corruption> {
        self.audit().map_err(|(what, near)| Corruption::new(what, Self::GRAIN.address(near).get()))
    }

    fn audit(&self) -> Finding {
        for zone in self.zone_list() {
            zone.lock::<P, _>(|pool| pool.audit_lists())?;
        }
        let mut ledger = Ledger::default();
        for (stretch, part) in self.parts(Extent::ALL) {
            stretch.zone().lock::<P, _>(|pool| {
                part.by_block().try_for_each(|it| ledger.enter(pool, stretch, it))
            })?;
        }
        let mut cached = (0, 0);
        for slot in self.cache_slots() {
            slot.with_own::<P, _>(|cache| {
                for (frames, stack) in cache.all_stacks() {
                    let starts =
                        stack.entries().iter().map(|entry| Self::GRAIN.floor(entry.address()));
                    cached = starts
                        .flat_map(|start| Extent::at(start, frames).frames())
                        .fold(cached, tally);
                }
            });
        }
        let stats = self.stats();
        check(
            cached == ledger.loose,
            "a frame is lost, or cached while it is elsewhere",
            Frame(0),
        )?;
        check(
            stats.huge_reserve.get() == ledger.reserved,
            "the huge reserve is miscounted",
            Frame(0),
        )?;
        check(stats.total.get() == ledger.total, "the total is miscounted", Frame(0))
    }
}

impl Ledger {
    fn enter(&mut self, pool: &mut Pool<'_, '_>, stretch: &Stretch, piece: Extent) -> Finding {
        let (at, kind) = (piece.start, stretch.kind(piece.start));
        let is_tagged = |frame| stretch.tag(frame).is_some();
        if kind.is(Kind::BROKEN) {
            let free = pool.free_map(stretch, at);
            return piece.frames().try_for_each(|frame| {
                let holding = pool.holding(stretch, frame);
                let (is_free, is_covered) = (free.has(frame.offset()), frame < self.held_to);
                let places = [is_free, is_covered, is_tagged(frame), holding.is_some()];
                let places = places.into_iter().filter(|&place| place).count();
                if places == 0 {
                    self.loose = tally(self.loose, frame);
                }
                check(places <= 1, "a frame is in two places", frame)?;
                self.total = self.total.wrapping_add(1);
                holding.map_or(Ok(()), |holding| self.hold(frame, holding))
            });
        }
        if kind.has(Kind::READY) {
            let blank =
                |frame| stretch.peek(frame) == State::NONE && (kind.is_body() || !is_tagged(frame));
            check(piece.frames().all(blank), "a whole block has a frame's record", at)?;
        }
        if !kind.is(Kind::ABSENT) {
            check(piece.len() == BLOCK, "a clipped block is used as a whole one", at)?;
            self.total = self.total.wrapping_add(BLOCK);
        }
        if kind.is_body() {
            let accounted =
                self.held_to >= piece.end || (self.held_to <= at && piece.frames().all(is_tagged));
            return check(accounted, "a held block belongs to no run", at);
        }
        check(self.held_to <= at, "a run reaches into a block that is not its own", at)?;
        pool.holding(stretch, at).map_or(Ok(()), |holding| self.hold(at, holding))
    }

    fn hold(&mut self, start: Frame, holding: Holding) -> Finding {
        let sane = holding.holders > 0 && (1..Frame::END.0).contains(&holding.frames);
        check(sane && holding.state.0 <= State::WITHHELD.0, "a run's record is damaged", start)?;
        self.held_to = start + holding.frames;
        match holding.state {
            State::ABSENT | State::WITHHELD => self.total = self.total.wrapping_sub(holding.frames),
            State::RESERVE => self.reserved += holding.frames,
            _ => {}
        }
        Ok(())
    }
}

impl Pool<'_, '_> {
    /// The lists hold exactly the free runs and the broken blocks, and the counts are theirs.
    fn audit_lists(&self) -> Finding {
        let near = self.zone.extent.start;
        let (mut runs, mut whole, mut broken, mut free, mut purged) = (0, 0, 0, 0, 0);
        for stretch in self.zone.own_stretches() {
            let mut run = 0;
            for at in stretch.extent.by_block().map(|piece| piece.start) {
                let index = stretch.block_of(at);
                let kind = self.kind(index);
                run = if kind.is_free() { run + 1 } else { 0 };
                if run > 0 && !self.is_free_in(stretch, index.plus(1)) {
                    let (head, tail) =
                        (&self.blocks[index.plus(1).minus(run).get()], &self.blocks[index.get()]);
                    let tags = (head.length, tail.length, head.bin, head.stretch);
                    let expected = (run.into(), run.into(), bin_of_run(run), stretch.index);
                    check(tags == expected, "a free run's tags are wrong", at)?;
                    (runs, whole) = (runs + 1, whole + run);
                } else if kind.is(Kind::BROKEN) {
                    self.audit_broken(stretch, at)?;
                    let own = self.blocks[index.get()].free;
                    (broken, free) = (broken + usize::from(own > 0), free + u64::from(own));
                }
                purged += u64::from(kind.is(Kind::PURGED)) * BLOCK;
            }
        }
        let counts = (self.lists.whole_blocks, self.zone.free.get(), self.zone.purged.get());
        check(
            counts == (whole, free + u64::from(whole) * BLOCK, purged),
            "a zone's counts are wrong",
            near,
        )?;

        let is_head = |index: BlockIndex| {
            let stretch = self.zone.stretches.get(self.blocks[index.get()].stretch as usize);
            stretch.is_some_and(|it| {
                self.is_free_in(it, index) && !self.is_free_in(it, index.minus(1))
            })
        };
        check(
            self.lists.whole.count(self.blocks, is_head) == Some(runs),
            "the free list is damaged",
            near,
        )?;
        let filed = Lifetime::ALL.into_iter().map(|lifetime| {
            self.lists.broken[lifetime as usize].count(self.blocks, |index| {
                self.kind(index).is(Kind::BROKEN)
                    && self.blocks[index.get()].lifetime == lifetime as u8
            })
        });
        check(
            filed.sum::<Option<usize>>() == Some(broken),
            "a list of broken blocks is damaged",
            near,
        )
    }

    fn audit_broken(&self, stretch: &Stretch, at: Frame) -> Finding {
        let index = stretch.block_of(at);
        let (block, map) = (&self.blocks[index.get()], &self.maps[index.get()]);
        let counted = map.count() == block.free.into() && u64::from(block.free) < BLOCK;
        check(counted, "a block's free count is not that of its map", at)?;
        let (start, length) = (u32::from(block.hole_start), u32::from(block.hole_length));
        let known = length == 0 || (start < 512 && map.next_taken(start) >= start + length);
        let bounded = map.holes().all(|hole| {
            hole.len() <= block.others.into() || (hole.start, hole.len()) == (start, length)
        });
        check(known && bounded, "a block's holes are misjudged", at)?;
        let filed =
            block.bin == bin_of_bound(block.bound()) && (block.bin == 0) == (block.free == 0);
        check(filed && block.stretch == stretch.index, "a broken block is misfiled", at)
    }
}
