//! Who holds a run: the check of a free, reference counts, and the diagnosis of a bad free (invariant 5).
//!
//! Each change is one compare-and-swap on the run's descriptor, so none takes a lock.
#![forbid(unsafe_code)]

use core::fmt;

use super::zones::Zones;
use crate::base::extent::{Extent, Frame};
use crate::frames::meta::{Client, Descriptor, Held, Kind, Record, State};
use crate::platform::Platform;
use crate::{Misuse, MisuseKind, PhysAddr};

/// Why a run could not be shared, split or given an owner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt-1", derive(defmt::Format))]
#[non_exhaustive]
pub enum HoldError {
    /// No such run is held. This is also counted and passed to the misuse hook.
    Misuse(Misuse),
    /// Compaction is moving the frame. Try again when its callback has returned.
    Moving,
    /// The run has other holders.
    Shared,
    /// The run has 4,194,303 holders, which is the most.
    TooManyHolders,
    /// The split would leave one part empty.
    EmptyPart,
}

impl fmt::Display for HoldError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Misuse(misuse) => return misuse.fmt(f),
            Self::Moving => "the frame is being moved: try again",
            Self::Shared => "the run has other holders",
            Self::TooManyHolders => "the run has as many holders as can be counted",
            Self::EmptyPart => "a split must leave a frame on each side",
        })
    }
}

impl core::error::Error for HoldError {}

pub(crate) struct Holders<'a, P>(pub(super) &'a Zones<P>);

impl<'a, P: Platform> Holders<'a, P> {
    /// The descriptor of the frame that starts at `start`, if it can be found in constant time.
    #[inline(always)]
    pub(crate) fn likely_descriptor(&self, start: PhysAddr) -> Option<&'a Descriptor> {
        let frame = Zones::<P>::SHIFT.exact(start);
        self.0.likely_section(frame)?.descriptor(frame)
    }

    /// The run that `client` holds at `start`, which has the length `frames` if that is given. Otherwise,
    /// what a free of it would be.
    #[inline]
    pub(crate) fn find(
        &self,
        start: PhysAddr,
        frames: Option<u64>,
        client: Client,
    ) -> Result<Held<'a>, MisuseKind> {
        let frame = Zones::<P>::SHIFT.exact(start);
        let Some(held) = self.0.section_at(frame).and_then(|section| section.held_at(frame)) else {
            return Err(self.diagnose(Zones::<P>::SHIFT.floor(start), client));
        };
        held.record.state().admits(client)?;
        if frames.is_some_and(|frames| frames != held.frames) {
            Err(MisuseKind::WrongSize)
        } else {
            Ok(held)
        }
    }

    /// Gives up one reference. Returns the run's last record if that was the last reference, and the caller
    /// must now free the frames.
    #[inline]
    pub(super) fn release(held: Held<'_>, client: Client) -> Result<Option<Record>, MisuseKind> {
        let mut old = held.record;
        loop {
            let new = match old.state() {
                _ if old.holders() > 1 => old.with_a_holder_less(),
                // Compaction frees these when its callback has returned.
                State::Leaving => old.with_state(State::LeavingFreed),
                State::Arriving => old.with_state(State::ArrivingFreed),
                _ => Record::NONE,
            };
            match held.descriptor.replace::<P>(old, new) {
                Ok(()) => return Ok((new == Record::NONE).then_some(old)),
                Err(found) => old = found.state().admits(client).map(|()| found)?,
            }
        }
    }

    /// As `release`, for one of the kernel's frames that is quick to find and is not being moved. Says whether
    /// that was the last reference. `None` means that nothing happened.
    #[inline(always)]
    pub(super) fn release_single(&self, start: PhysAddr) -> Option<bool> {
        let descriptor = self.likely_descriptor(start)?;
        let record = Some(descriptor.get()).filter(|it| it.is_kernel_single())?;
        if record.holders() > 1 {
            descriptor.replace::<P>(record, record.with_a_holder_less()).ok()?;
        } else if record.is(Record::single(State::Movable)) {
            descriptor.replace::<P>(record, Record::NONE).ok()?;
        } else {
            descriptor.set(Record::NONE);
        }
        Some(record.holders() == 1)
    }

    /// Changes the record of a run that the kernel holds, unless compaction is moving it.
    pub(crate) fn change(
        &self,
        start: PhysAddr,
        frames: Option<u64>,
        change: impl Fn(Record) -> Result<Record, HoldError>,
    ) -> Result<(), HoldError> {
        let misuse = |kind: MisuseKind| HoldError::Misuse(kind.at(start.get()));
        let Held { descriptor, record: mut old, .. } =
            self.find(start, frames, Client::Kernel).map_err(misuse)?;
        loop {
            if matches!(old.state(), State::Leaving | State::Arriving) {
                return Err(HoldError::Moving);
            }
            let Err(found) = descriptor.replace::<P>(old, change(old)?) else { return Ok(()) };
            old = found.state().admits(Client::Kernel).map(|()| found).map_err(misuse)?;
        }
    }

    /// Says what is wrong with freeing an address in `frame`, at which no run starts. It looks back for a
    /// run that covers the frame, one block at a time.
    #[cold]
    fn diagnose(&self, frame: Frame, client: Client) -> MisuseKind {
        let own = self.0.section_at(frame);
        if own.is_none_or(|it| it.kind(frame) == Kind::ABSENT || it.record(frame).tag().is_some()) {
            return MisuseKind::Foreign;
        }
        let mut last = frame;
        while let Some(section) = self.0.section_at(last) {
            let (kind, first) =
                (section.kind(last), last.block().start.max(section.extent().start));
            let (free, starts) = match kind {
                Kind::SPLIT => (Some(self.0.free_map(section, last)), Extent::new(first, last + 1)),
                _ if kind.held_as().is_some() => (None, Extent::at(first, 1)),
                _ => break,
            };
            for start in starts.frames().rev() {
                let held = section.held_at(start);
                if let Some(held) = held.filter(|held| frame - start < held.frames) {
                    return held
                        .record
                        .state()
                        .admits(client)
                        .err()
                        .unwrap_or(MisuseKind::Interior);
                } else if held.is_some()
                    || section.record(start).tag().is_some()
                    || free.is_some_and(|it| it.has(start.offset()))
                {
                    return MisuseKind::Double;
                }
            }
            last = Frame(first.0.wrapping_sub(1));
        }
        // No run covers it, so it is in a pool or in a cache.
        MisuseKind::Double
    }
}
