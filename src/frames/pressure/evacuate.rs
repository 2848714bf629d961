//! Moves the movable frames out of one range, through the kernel's callback.
//!
//! ```text
//! source       Movable → Leaving ─────────────┬ moved: free          declined: Movable
//!                           └ freed → LeavingFreed: free either way
//! destination  free → Arriving ───────────────┬ moved: Movable       declined: free
//!                           └ freed → ArrivingFreed: free either way
//! ```
//!
//! Each step is a compare-and-swap on the frame's descriptor, and the first one succeeds only if the frame
//! has one holder. So a move can race with a free or a share on another CPU, and one of them wins.

use core::cell::Cell;

use crate::PhysAddr;
use crate::base::extent::{Extent, Frame};
use crate::base::unwind::Finally;
use crate::frames::alloc::{Allocator, Zone, Zones, poison};
use crate::frames::meta::{BLOCK, Kind, Lifetime, Record, State};
use crate::frames::zone::Constraints;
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

pub(super) struct Evacuator<'a, P> {
    allocator: &'a Allocator<P>,
    mover: Mover<'a>,
    /// Whether a wholly free block may be split to take the frames.
    may_split: bool,
    /// How many more times the callback may be called.
    pub(super) budget: u64,
    pub(super) moved: u64,
    pub(super) declined: u64,
}

impl<'a, P: Platform> Evacuator<'a, P> {
    pub(super) fn new(
        allocator: &'a Allocator<P>,
        mover: Mover<'a>,
        may_split: bool,
        budget: u64,
    ) -> Self {
        Self { allocator, mover, may_split, budget, moved: 0, declined: 0 }
    }

    /// Keeps new allocations out of the blocks that `range` touches, for as long as the result lives. They
    /// still go there if there is no room elsewhere.
    pub(super) fn isolate(&self, range: Extent) -> impl Drop + use<'a, P> {
        let zones = self.allocator.zones();
        let set = move |isolated| {
            for (section, piece) in zones.pieces(range, BLOCK) {
                zones.with_pool(section, |pool| pool.isolate(section, piece.start, isolated));
            }
        };
        set(true);
        Finally(move || set(false))
    }

    /// Moves every movable frame out of `range`, which is isolated and lies in `zone`. It stops and returns
    /// `false` if a move is declined, or has no destination or budget.
    pub(super) fn evacuate(&mut self, zone: &Zone<P>, range: Extent) -> bool {
        let (zones, mut searched_to) = (self.allocator.zones(), Frame(0));
        for (section, piece) in zones.pieces(range, BLOCK) {
            for (from, descriptor) in piece.frames().zip(section.descriptors(piece)) {
                let record = descriptor.get();
                if !record.is(Record::single(State::Movable)) {
                    continue;
                }
                let destination = (self.budget > 0)
                    .then(|| self.destination(zone, from, range, &mut searched_to));
                let Some(to) = destination.flatten() else { return false };
                if descriptor.replace::<P>(record, record.with_state(State::Leaving)).is_err() {
                    // It was freed or shared just now.
                    zones.free(Extent::at(to, 1));
                    continue;
                }
                zones.record(Extent::at(to, 1), record.with_state(State::Arriving));
                if self.call_mover(from, to) == Move::Declined {
                    self.declined += 1;
                    return false;
                }
                self.moved += 1;
            }
        }
        true
    }

    fn call_mover(&mut self, from: Frame, to: Frame) -> Move {
        let (zones, answer) = (self.allocator.zones(), Cell::new(Move::Declined));
        let _finish = Finally(|| {
            let kept = if answer.get() == Move::Moved { State::Arriving } else { State::Leaving };
            [from, to].into_iter().for_each(|frame| Self::finish(zones, frame, kept));
        });
        self.budget -= 1;
        // SAFETY: the destination has just been allocated, and only the mover will learn of it.
        unsafe { self.allocator.check_poison(Extent::at(to, 1)) };
        answer.set((self.mover)(Zones::<P>::SHIFT.address(from), Zones::<P>::SHIFT.address(to)));
        answer.get()
    }

    /// Makes a frame movable again if its state is still `kept`, and otherwise frees it.
    fn finish(zones: &Zones<P>, frame: Frame, kept: State) {
        let Some(descriptor) = zones.section_at(frame).and_then(|it| it.descriptor(frame)) else {
            return;
        };
        let mut old = descriptor.get();
        let next = |old: Record| {
            if old.state() == kept { old.with_state(State::Movable) } else { Record::NONE }
        };
        while let Err(found) = descriptor.replace::<P>(old, next(old)) {
            old = found;
        }
        if old.state() != kept {
            // SAFETY: the move is over, and nobody holds the frame or can be given it yet.
            unsafe { poison::fill(zones, Extent::at(frame, 1)) };
            zones.free(Extent::at(frame, 1));
        }
    }

    /// Allocates a frame of `zone` outside `range`. A frame that is in the direct map stays in it.
    fn destination(
        &self,
        zone: &Zone<P>,
        from: Frame,
        range: Extent,
        searched_to: &mut Frame,
    ) -> Option<Frame> {
        let zones = self.allocator.zones();
        let ceiling = if from < zones.ceiling() { zones.ceiling() } else { Frame::END };
        let wanted = Constraints { ceiling, ..Constraints::anywhere(1) };
        let quickly = zone.with_pool(|pool| {
            if self.may_split {
                return pool.alloc(&wanted, Lifetime::Movable, None);
            }
            // Blocks that can never be emptied are filled first.
            Lifetime::ALL
                .into_iter()
                .find_map(|it| pool.alloc_in_split(&wanted, it))
                .map(|(_, found)| found)
        });
        if quickly.is_some() || !(self.may_split || ceiling < zone.extent().end) {
            return quickly.map(|found| found.start);
        }
        // The quick search misses frames below a ceiling, and those beside the range in its own blocks. This
        // search goes on where it stopped, so it passes over the zone only once.
        let outside = [
            Extent::new(*searched_to, range.start),
            Extent::new(range.end.max(*searched_to), Frame::END),
        ];
        let mut pieces = outside.into_iter().flat_map(|it| {
            zones.pieces(it.clip(zone.extent()).clip(Extent::new(Frame(0), ceiling)), BLOCK)
        });
        pieces.find_map(|(section, piece)| {
            *searched_to = piece.start;
            let kind = section.kind(piece.start);
            (section.key() == zone.key()
                && (kind == Kind::SPLIT || (self.may_split && kind.is_free())))
            .then_some(())?;
            zone.with_pool(|pool| {
                let map = pool.free_map(section, piece.start);
                let frame = piece.frames().find(|frame| map.has(frame.offset()))?;
                pool.alloc_exact(section, Extent::at(frame, 1), Lifetime::Movable);
                Some(frame)
            })
        })
    }
}
