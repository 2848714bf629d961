//! The kernel's reclaimers: functions that give memory back when a request would otherwise fail.
#![forbid(unsafe_code)]

use core::fmt;

use super::turns::{TURNS, Turns};
use crate::FrameCount;
use crate::platform::Platform;
use crate::sync::Lock;

/// Each round asks the reclaimers for twice as much as the last.
const ROUNDS: u32 = 32;

/// A reclaimer was not added, because there are eight already.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt-1", derive(defmt::Format))]
#[non_exhaustive]
pub struct TooManyReclaimers;

impl fmt::Display for TooManyReclaimers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("there are eight reclaimers already: let one of them call the others")
    }
}

impl core::error::Error for TooManyReclaimers {}

type Reclaimer = fn(FrameCount) -> FrameCount;
/// Tries the request again, and says whether it is served.
pub(super) type Retry<'a> = &'a mut dyn FnMut() -> bool;

type Rounds<P> = fn(&Reclaimers<P>, &Turns<P>, u64, Retry<'_>) -> bool;

struct Installed<P> {
    calls: [Option<Reclaimer>; TURNS - 1],
    rounds: Option<Rounds<P>>,
}

pub(crate) struct Reclaimers<P>(Lock<Installed<P>, P>);

/// How a round went.
#[derive(PartialEq)]
pub(super) enum Round {
    Served,
    Progress,
    NoProgress,
    NobodyCalled,
}

impl<P: Platform> Reclaimers<P> {
    pub(super) const fn new() -> Self {
        Self(Lock::new(Installed { calls: [None; TURNS - 1], rounds: None }))
    }

    /// Adds them all, or none.
    pub(crate) fn add(&self, new: &[Option<Reclaimer>]) -> Result<(), TooManyReclaimers> {
        self.0.with(|installed| {
            let mut calls = installed.calls;
            for &reclaimer in new.iter().flatten() {
                *calls.iter_mut().find(|call| call.is_none()).ok_or(TooManyReclaimers)? =
                    Some(reclaimer);
            }
            *installed = Installed { calls, rounds: Some(Self::rounds) };
            Ok(())
        })
    }

    pub(super) fn calls(&self) -> [Option<Reclaimer>; TURNS - 1] {
        self.0.with(|installed| installed.calls)
    }

    /// Calls the reclaimers for a request of `frames`, until `retry` succeeds or they make no progress.
    pub(super) fn reclaim(&self, turns: &Turns<P>, frames: u64, retry: Retry<'_>) -> bool {
        self.0
            .with(|installed| installed.rounds)
            .is_some_and(|rounds| rounds(self, turns, frames, retry))
    }

    fn rounds(&self, turns: &Turns<P>, frames: u64, retry: Retry<'_>) -> bool {
        for doublings in 0..ROUNDS {
            let round = self.round(turns, frames.saturating_mul(1 << doublings), retry);
            if round == Round::Served || (round != Round::NobodyCalled && retry()) {
                return true;
            } else if round != Round::Progress {
                break;
            }
        }
        false
    }

    /// Calls one reclaimer after the other, until they have freed `wanted` frames.
    pub(super) fn round(&self, turns: &Turns<P>, wanted: u64, retry: Retry<'_>) -> Round {
        let (mut left, mut round) = (wanted, Round::NobodyCalled);
        for (index, reclaimer) in self.calls().into_iter().flatten().enumerate() {
            let Some(turn) = (left > 0).then(|| turns.take(1 + index, true)).flatten() else {
                continue;
            };
            // What the other task reclaimed may be enough for both.
            if turn.waited && retry() {
                return Round::Served;
            }
            left = left.saturating_sub(reclaimer(FrameCount::new(left)).get());
            round = if left < wanted { Round::Progress } else { Round::NoProgress };
        }
        round
    }
}
