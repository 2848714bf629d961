//! The kernel's reclaimers: functions that give memory back when a request would otherwise fail.
#![forbid(unsafe_code)]

use core::fmt;

use super::turns::{TURNS, Turns, Waited};
use crate::FrameCount;
use crate::platform::Platform;
use crate::sync::Lock;

/// Each round asks the reclaimers for twice as much as the last.
const ROUNDS: u32 = 32;

/// Why a reclaimer was not added.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt-1", derive(defmt::Format))]
#[non_exhaustive]
pub enum ReclaimerError {
    /// There are eight already.
    TooMany,
    /// It may block, and the platform has no [`Cpus::may_block`](crate::platform::Cpus::may_block).
    CouldNeverRun,
}

impl fmt::Display for ReclaimerError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::TooMany => "there are eight reclaimers already: let one of them call the others",
            Self::CouldNeverRun => {
                "this reclaimer could never run: implement `Cpus::may_block`, or use \
                 `add_nonblocking_reclaimer`"
            }
        })
    }
}

impl core::error::Error for ReclaimerError {}

/// A place in the list, which is empty if it has no `call`. This way an empty list is all zeroes.
#[derive(Clone, Copy)]
pub(crate) struct Reclaimer {
    pub(crate) call: Option<fn(FrameCount) -> FrameCount>,
    pub(crate) may_block: bool,
}

/// Tries the request again, and says whether it is served.
pub(crate) type Retry<'a> = &'a mut dyn FnMut() -> bool;

type Rounds<P> = fn(&Reclaimers<P>, Option<&Turns<P>>, usize, Retry<'_>) -> bool;

struct Installed<P> {
    calls: [Reclaimer; TURNS - 1],
    rounds: Option<Rounds<P>>,
}

pub(crate) struct Reclaimers<P>(Lock<Installed<P>, P>);

/// How a round went.
#[derive(PartialEq)]
pub(crate) enum Round {
    Served,
    Progress,
    NoProgress,
    NobodyCalled,
}

impl<P: Platform> Reclaimers<P> {
    pub(super) const fn new() -> Self {
        let calls = [Reclaimer { call: None, may_block: false }; TURNS - 1];
        Self(Lock::new(Installed { calls, rounds: None }))
    }

    /// Adds them all, or none.
    pub(crate) fn add(&self, new: &[Reclaimer]) -> Result<(), ReclaimerError> {
        self.0.with(|installed| {
            let mut calls = installed.calls;
            for &reclaimer in new.iter().filter(|it| it.call.is_some()) {
                let place = calls.iter_mut().find(|it| it.call.is_none());
                *place.ok_or(ReclaimerError::TooMany)? = reclaimer;
            }
            *installed = Installed { calls, rounds: Some(Self::rounds) };
            Ok(())
        })
    }

    pub(super) fn calls(&self) -> [Reclaimer; TURNS - 1] {
        self.0.with(|installed| installed.calls)
    }

    /// Calls the reclaimers for a request of `frames`, until `retry` succeeds or they make no progress. With no
    /// `turns`, the caller may not wait, and only those run that never block.
    pub(crate) fn reclaim(
        &self,
        turns: Option<&Turns<P>>,
        frames: usize,
        retry: Retry<'_>,
    ) -> bool {
        self.0
            .with(|installed| installed.rounds)
            .is_some_and(|rounds| rounds(self, turns, frames, retry))
    }

    fn rounds(&self, turns: Option<&Turns<P>>, frames: usize, retry: Retry<'_>) -> bool {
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
    pub(crate) fn round(&self, turns: Option<&Turns<P>>, wanted: usize, retry: Retry<'_>) -> Round {
        let (mut left, mut round) = (wanted, Round::NobodyCalled);
        // One at a time, since a copy of the list would lie on the stack under each of them.
        for index in 0..TURNS - 1 {
            let Reclaimer { call, may_block } = self.0.with(|it| it.calls[index]);
            let Some(call) = call else { break };
            let _turn = match turns {
                _ if left == 0 => break,
                _ if !may_block => None,
                None => continue,
                Some(turns) => match turns.take(1 + index, retry) {
                    Waited::Served => return Round::Served,
                    Waited::InVain => continue,
                    turn => Some(turn),
                },
            };
            left = left.saturating_sub(call(FrameCount::from_usize(left)).to_usize());
            round = if left < wanted { Round::Progress } else { Round::NoProgress };
        }
        round
    }
}
