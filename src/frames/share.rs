//! Reference counts, kept in a run's descriptor and changed under its zone's lock.

use core::fmt;
use core::ptr::NonNull;

use super::descriptor::{Client, Holding, Lifetime, State};
use super::pool::Pool;
use super::table::Stretch;
use super::{Frames, HoldError, Run};
use crate::extent::Frame;
use crate::platform::Platform;
use crate::sync;
use crate::{FrameCount, Misuse, MisuseKind, PhysAddr, PhysRange};

/// One reference to a run, which is freed when the last is dropped. Made by [`Run::into_shared`].
///
/// Its methods take bounded time, and an interrupt handler may call them.
#[must_use = "the reference is given up when it is dropped"]
pub struct SharedRun<'a, P: Platform>(pub(super) Run<'a, P>);

impl<'a, P: Platform> SharedRun<'a, P> {
    /// Makes another reference.
    ///
    /// # Errors
    ///
    /// [`HoldError::TooManyHolders`].
    pub fn share(&self) -> Result<Self, HoldError> {
        let Self(run) = self;
        // SAFETY: this reference keeps the run, and the new one gets an owner.
        unsafe { run.allocator.share(run.start()) }?;
        Ok(Self(Run::new(run.allocator, run.start(), run.frames())))
    }

    /// Whether this is the only reference, so that copy-on-write need not copy.
    #[must_use]
    pub fn is_unique(&self) -> bool {
        self.0.allocator.holders(self.start()) == Ok(1)
    }

    /// Turns the only reference into the run's owner.
    ///
    /// # Errors
    ///
    /// Gives the reference back if there are others.
    pub fn into_unique(self) -> Result<Run<'a, P>, Self> {
        if self.is_unique() { Ok(self.0) } else { Err(self) }
    }

    /// The address of the first frame.
    #[must_use]
    pub fn start(&self) -> PhysAddr {
        self.0.start()
    }

    /// The run's length.
    #[must_use]
    pub fn frames(&self) -> FrameCount {
        self.0.frames()
    }

    /// The run's addresses.
    #[must_use]
    pub fn range(&self) -> PhysRange {
        self.0.range()
    }

    /// As [`Run::as_ptr`].
    #[must_use]
    pub fn as_ptr(&self) -> Option<NonNull<[u8]>> {
        self.0.as_ptr()
    }

    /// Keeps the reference as a plain address, for a page table. [`Frames::free`] gives it up.
    #[must_use = "the run leaks without its address"]
    pub fn into_raw(self) -> PhysAddr {
        self.0.into_raw()
    }
}

impl<P: Platform> fmt::Debug for SharedRun<'_, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SharedRun").field(&self.range()).finish()
    }
}

impl<P: Platform> Frames<P> {
    /// Adds a reference to the run at `start`, as `fork` does for each page-table entry. Each one is
    /// given up by [`free`](Self::free). A movable frame stays put while it is shared.
    ///
    /// Takes bounded time. An interrupt handler may call it.
    ///
    /// # Errors
    ///
    /// If no run starts there, compaction is moving it, or the count would overflow.
    ///
    /// # Safety
    ///
    /// The caller holds a reference to the run, as a plain address or a [`SharedRun`].
    pub unsafe fn share(&self, start: PhysAddr) -> Result<(), HoldError> {
        self.change_holding(start, None, |holding| {
            let state = match holding.state {
                _ if holding.holders == Holding::MOST_HOLDERS => {
                    return Err(HoldError::TooManyHolders);
                }
                State::MOVABLE | State::SHARED_MOVABLE => State::SHARED_MOVABLE,
                _ => State::RUN,
            };
            Ok(Holding { state, holders: holding.holders + 1, ..holding })
        })
    }

    /// How many references the run at `start` has. If the caller has one, 1 means that it is the only
    /// holder, and stays so until it shares the run.
    ///
    /// Takes bounded time. An interrupt handler may call it.
    ///
    /// # Errors
    ///
    /// What a free of that address would be. It is not counted as a misuse.
    pub fn holders(&self, start: PhysAddr) -> Result<u32, Misuse> {
        let holders = self.with_holding(start, None, Client::User, |_, _, _, it| it.holders);
        holders.map_err(|kind| kind.at(start.get()))
    }

    /// Gives an owner to one reference that is held as a plain address. A movable frame stops being so.
    ///
    /// Takes bounded time. An interrupt handler may call it.
    ///
    /// # Errors
    ///
    /// If no such run is held, or compaction is moving it.
    ///
    /// # Safety
    ///
    /// The caller holds that reference, and from now on only through the result.
    pub unsafe fn shared_from_raw(
        &self,
        start: PhysAddr,
        frames: impl Into<FrameCount>,
    ) -> Result<SharedRun<'_, P>, HoldError> {
        let frames = frames.into();
        self.pin(start, frames, false).map(|()| SharedRun(Run::new(self, start, frames)))
    }

    /// Checks a run that is to get an owner, and keeps compaction off it.
    pub(super) fn pin(
        &self,
        start: PhysAddr,
        frames: FrameCount,
        alone: bool,
    ) -> Result<(), HoldError> {
        self.change_holding(start, Some(frames.get()), |holding| match holding.state {
            _ if alone && holding.holders > 1 => Err(HoldError::Shared),
            State::MOVABLE => Ok(Holding { state: State::pinned(Lifetime::Movable), ..holding }),
            State::SHARED_MOVABLE => Ok(Holding { state: State::RUN, ..holding }),
            _ => Ok(holding),
        })
    }

    fn change_holding(
        &self,
        start: PhysAddr,
        frames: Option<u64>,
        change: impl FnOnce(Holding) -> Result<Holding, HoldError>,
    ) -> Result<(), HoldError> {
        let work = |pool: &mut Pool<'_, '_>, stretch: &Stretch, frame: Frame, old: Holding| {
            if matches!(old.state, State::LEAVING | State::ARRIVING) {
                return Ok(Err(HoldError::Moving));
            }
            let new = match change(old) {
                Ok(new) => new,
                Err(error) => return Ok(Err(error)),
            };
            if old.state == State::MOVABLE {
                // A free into a CPU's cache does not take this lock.
                let changed = sync::change::<P>(stretch.state(frame), old.state.0, new.state.0);
                changed.map_err(|_| MisuseKind::Double)?;
            }
            pool.record(stretch, frame, new);
            Ok(Ok(()))
        };
        let outcome = self.with_holding(start, frames, Client::User, work).and_then(|it| it);
        outcome.map_err(|kind| self.refuse(kind, start))?
    }

    #[cold]
    pub(super) fn refuse(&self, kind: MisuseKind, start: PhysAddr) -> HoldError {
        self.report(kind.at(start.get()));
        HoldError::Misuse(kind.at(start.get()))
    }
}
