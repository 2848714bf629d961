//! Checked frees, and the diagnosis of bad ones (invariant 5).

use super::Frames;
use super::control::Alerts;
use super::descriptor::{Client, Holding, Kind, State};
use super::pool::Pool;
use super::table::Stretch;
use crate::extent::{Extent, Frame};
use crate::hint::cold_path;
use crate::platform::Platform;
use crate::sync;
use crate::{FrameCount, Misuse, MisuseKind, PhysAddr};

impl<P: Platform> Frames<P> {
    /// Frees the run of `frames` at `start`, or gives up one reference to it if it is shared.
    ///
    /// Takes bounded time, plus a byte written for each 512 frames. While a
    /// [huge-page reserve](Self::set_huge_reserve) is short, a free that no CPU's cache takes also tops
    /// that up. An interrupt handler may call it.
    ///
    /// # Errors
    ///
    /// If no such run is held: a double, foreign, interior or wrong-size free. Nothing changes, and the
    /// misuse is also counted and passed to the [hook](Self::on_misuse).
    ///
    /// # Safety
    ///
    /// If a run does start there, the caller holds it as a plain address and has finished with it. No
    /// TLB and no device can still reach it through that reference.
    #[inline(always)]
    pub unsafe fn free(
        &self,
        start: PhysAddr,
        frames: impl Into<FrameCount>,
    ) -> Result<(), Misuse> {
        let frames = frames.into().get();
        if frames == 1 {
            if self.stash(start, Client::User) {
                return Ok(());
            }
            cold_path();
        }
        self.free_uncached(start, frames).map_err(|kind| kind.at(start.get()))
    }

    #[inline(never)]
    fn free_uncached(&self, start: PhysAddr, frames: u64) -> Result<(), MisuseKind> {
        match State::short(frames) {
            Some(short) if self.give_short(start, frames, short) => Ok(()),
            _ => self.free_any(start, frames),
        }
    }

    #[inline(never)]
    fn free_any(&self, start: PhysAddr, frames: u64) -> Result<(), MisuseKind> {
        self.release(start, frames, Client::User)
            .inspect_err(|kind| self.report(kind.at(start.get())))
    }

    /// A free that does not report.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn release(
        &self,
        start: PhysAddr,
        frames: u64,
        client: Client,
    ) -> Result<(), MisuseKind> {
        if frames == 1
            && let Some(stretch) = self.stretch_at(Self::GRAIN.floor(start))
            && self.flush_and_stash(stretch, start, client).is_some()
        {
            return Ok(());
        }
        let beyond = self.with_holding(
            start,
            Some(frames),
            client,
            #[inline(always)]
            |pool, stretch, frame, holding| {
                let run = Extent::at(frame, holding.frames);
                if holding.holders > 1 || holding.state.is_in_play() {
                    return Self::let_go(pool, stretch, frame, holding).map(|()| None);
                }
                pool.erase(stretch, frame);
                pool.give_extent(stretch, run.clip(stretch.extent));
                Some(
                    (run.end > stretch.extent.end)
                        .then_some(Extent::new(stretch.extent.end, run.end)),
                )
            },
        )?;
        if let Some(beyond) = beyond.ok_or(MisuseKind::Double)? {
            self.give_exact(beyond);
        }
        if self.alerts().contains(Alerts::RESERVE_SHORT) {
            self.fill_reserves();
        }
        Ok(())
    }

    /// Gives up one reference to a run that is shared or that compaction knows of. `None` if a free on
    /// another CPU came first.
    #[inline(never)]
    fn let_go(
        pool: &mut Pool<'_, '_>,
        stretch: &Stretch,
        frame: Frame,
        holding: Holding,
    ) -> Option<()> {
        let (state, holders) = match (holding.state, holding.holders) {
            (State::MOVABLE, _) => {
                sync::change::<P>(stretch.state(frame), State::MOVABLE.0, State::NONE.0).ok()?;
                pool.give_extent(stretch, Extent::at(frame, 1));
                return Some(());
            }
            (State::LEAVING, _) => (State::LEAVING_FREED, 1),
            (State::ARRIVING, _) => (State::ARRIVING_FREED, 1),
            (State::SHARED_MOVABLE, 2) => (State::MOVABLE, 1),
            (state, holders) => (state, holders - 1),
        };
        pool.record(stretch, frame, Holding { state, holders, ..holding });
        Some(())
    }

    /// Runs `work` under the zone's lock, if `client` holds a run at `start`, of `frames` if given.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn with_holding<R>(
        &self,
        start: PhysAddr,
        frames: Option<u64>,
        client: Client,
        work: impl FnOnce(&mut Pool<'_, '_>, &Stretch, Frame, Holding) -> R,
    ) -> Result<R, MisuseKind> {
        let frame = Self::GRAIN.floor(start);
        let stretch = self.stretch_at(frame).ok_or(MisuseKind::Foreign)?;
        let outcome = stretch.zone().lock::<P, _>(
            #[inline(always)]
            |pool| {
                let holding =
                    pool.holding(stretch, frame).filter(|_| Self::GRAIN.address(frame) == start)?;
                Some(match holding.state.admits(client) {
                    Err(kind) => Err(kind),
                    Ok(()) if frames.is_some_and(|frames| frames != holding.frames) => {
                        Err(MisuseKind::WrongSize)
                    }
                    Ok(()) => Ok(work(pool, stretch, frame, holding)),
                })
            },
        );
        outcome.unwrap_or_else(|| Err(self.diagnose(frame, client)))
    }

    /// Says what is wrong with freeing an address in `frame` at which no run starts. Looks back for a
    /// run that covers it, so it takes time in that run's blocks.
    #[cold]
    fn diagnose(&self, frame: Frame, client: Client) -> MisuseKind {
        let Some(own) = self.stretch_at(frame) else { return MisuseKind::Foreign };
        if own.kind(frame).is(Kind::ABSENT) || own.tag(frame).is_some() {
            return MisuseKind::Foreign;
        }
        let mut at = frame;
        while let Some(stretch) = self.stretch_at(at) {
            let first = at.block().start.max(stretch.extent.start);
            let (goes_on, run) = stretch.zone().lock::<P, _>(|pool| {
                let (kind, free) = (stretch.kind(at), pool.free_map(stretch, at));
                let last = if kind.is(Kind::BROKEN) { at } else { first };
                for start in Extent::new(first, last + 1).frames().rev() {
                    let holding = pool.holding(stretch, start);
                    if holding.is_some() || free.has(start.offset()) {
                        return (false, holding.map(|holding| (start, holding)));
                    }
                }
                (kind.is(Kind::BROKEN) || kind.is_body(), None)
            });
            match run {
                Some((start, holding)) if frame - start < holding.frames => {
                    return holding.state.admits(client).err().unwrap_or(MisuseKind::Interior);
                }
                _ if !goes_on || first == Frame(0) => break,
                _ => at = first - 1,
            }
        }
        // It is in the pool or in a cache.
        MisuseKind::Double
    }
}
