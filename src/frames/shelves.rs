//! Short unmovable runs, such as kernel stacks: a CPU shelves a few of each length that it frees, and
//! its next request for that length takes one without the zone's lock.
#![forbid(unsafe_code)]

use super::Frames;
use super::control::Alerts;
use super::cpu_cache::{CpuCache, Unshelved};
use super::descriptor::{Lifetime, State};
use super::search::{Found, Want};
use super::stack::Stack;
use crate::PhysAddr;
use crate::extent::Extent;
use crate::platform::{Cpus, Platform};

impl<P: Platform> Frames<P> {
    /// An unmovable run with no constraint: from a shelf, or from an obvious place in the most
    /// preferred zone.
    #[inline]
    pub(super) fn take_short(&self, frames: u64) -> Option<PhysAddr> {
        let short = State::short(frames)?;
        match self.unshelve(frames, short, |_| true) {
            Some(start) => Some(start),
            None => self.cut_short(frames, short),
        }
    }

    #[inline(never)]
    fn cut_short(&self, frames: u64, short: State) -> Option<PhysAddr> {
        let node = P::Cpus::node();
        let zone = self.zones.get().filter(|zone| zone.key.node == node)?;
        let start = zone.lock::<P, _>(
            #[inline(always)]
            |pool| {
                if zone.spare(false) < frames {
                    None
                } else {
                    pool.take_short(frames as u16, short)
                }
            },
        )?;
        self.note_taken(frames);
        Some(Self::GRAIN.address(start))
    }

    /// Serves any request of this CPU's that the newest run on its shelf happens to satisfy.
    #[inline]
    pub(super) fn take_shelved(&self, want: &Want) -> Option<Found> {
        let frames = want.shape.frames;
        let easy = want.lifetime == Lifetime::Unmovable && want.capabilities.is_empty();
        let short = State::short(frames)
            .filter(|_| easy && !want.only_that_node && want.node == P::Cpus::node())?;
        let fits =
            |start| want.shape.first_in(Extent::at(Self::GRAIN.floor(start), frames)).is_some();
        Some(Found { start: Self::GRAIN.floor(self.unshelve(frames, short, fits)?), clean: false })
    }

    #[inline(always)]
    fn unshelve(
        &self,
        frames: u64,
        short: State,
        fits: impl FnOnce(PhysAddr) -> bool,
    ) -> Option<PhysAddr> {
        let node = P::Cpus::node();
        self.cache_of(P::Cpus::id())?.with_own::<P, _>(
            #[inline(always)]
            |cache| {
                let is_home = cache.node == node;
                let shelf = cache.shelf(frames).filter(|_| is_home)?;
                Some(shelf.pop(short, fits)?.address())
            },
        )
    }

    /// Frees a run that has the state `short` and is easy to find. `false` means that nothing happened.
    #[inline(always)]
    pub(super) fn give_short(&self, start: PhysAddr, frames: u64, short: State) -> bool {
        let shelved = self.cache_of(P::Cpus::id()).map(
            #[inline(always)]
            |slot| {
                slot.with_own::<P, _>(
                    #[inline(always)]
                    |cache| cache.shelve(Self::GRAIN, start, frames, short),
                )
            },
        );
        match shelved {
            Some(Ok(())) => true,
            outcome => self.merge_short(
                start,
                frames,
                short,
                outcome == Some(Err(Unshelved::OutsideWindow)),
            ),
        }
    }

    #[inline(never)]
    fn merge_short(
        &self,
        start: PhysAddr,
        frames: u64,
        short: State,
        outside_window: bool,
    ) -> bool {
        let frame = Self::GRAIN.floor(start);
        let Some(stretch) = self.stretch_at(frame) else { return false };
        if outside_window {
            self.with_window_on(stretch, Lifetime::Unmovable, |_| Some(()));
        }
        Self::GRAIN.address(frame) == start
            && !self.alerts().contains(Alerts::RESERVE_SHORT)
            && stretch.zone().lock::<P, _>(
                #[inline(always)]
                |pool| pool.give_short(stretch, frame, frames, short),
            )
    }

    /// Returns as many of the oldest runs of each shelf to their pools as `count` says.
    pub(super) fn clear_shelves(&self, cache: &mut CpuCache, count: impl Fn(&mut Stack) -> usize) {
        for (frames, shelf) in cache.shelves() {
            let count = count(shelf);
            for entry in &shelf.entries()[..count] {
                self.give_exact(Extent::at(Self::GRAIN.floor(entry.address()), frames));
            }
            shelf.discard(0..count);
        }
    }
}
