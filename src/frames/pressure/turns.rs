//! Who is inside each of the kernel's callbacks that may sleep, and waiting for them to leave.
//!
//! Turn 0 is for purging and restoring, and the others are for the reclaimers. A task that has a turn waits
//! only for later ones, so no two tasks can wait for each other. A turn that ends goes to a task that was waiting
//! for it, so one that keeps coming back cannot starve the others.
#![forbid(unsafe_code)]

use super::reclaim::Retry;
use crate::base::unwind::Finally;
use crate::platform::{Cpus, Platform};
use crate::sync::Lock;
use crate::{CpuId, TaskId};

pub(super) const TURNS: usize = 9;
/// How often a caller looks whether a turn is over, if the kernel does not name its tasks. Such a caller
/// cannot be sure that it is not waiting for itself.
const PATIENCE: u32 = 1 << 20;

#[derive(Clone, Copy)]
struct Caller {
    task: Option<TaskId>,
    cpu: CpuId,
}

impl Caller {
    fn running<P: Platform>() -> Self {
        Self { task: P::Cpus::task(), cpu: P::Cpus::id() }
    }

    fn may_be<P: Platform>(self, other: Self) -> bool {
        match (self.task, other.task) {
            (Some(task), Some(other)) => task == other,
            _ => self.cpu == other.cpu || !P::SMP,
        }
    }
}

pub(crate) struct Turns<P>(Lock<Holders, P>);

/// Each caller counts only if its turn's bit is set in `taken`. This way a new value is all zeroes.
struct Holders {
    taken: u16,
    /// How many tasks wait for each turn.
    waiting: [u32; TURNS],
    callers: [Caller; TURNS],
}

/// Ends when it is dropped.
pub(super) struct Turn<'a, P: Platform> {
    turns: &'a Turns<P>,
    index: usize,
}

/// What came of asking for a turn.
pub(super) enum Waited<'a, P: Platform> {
    Turn(#[allow(dead_code, reason = "it is held to be dropped")] Turn<'a, P>),
    /// What another task freed meanwhile was enough.
    Served,
    /// Another has the turn, and the caller must not wait for it.
    InVain,
}

impl<P: Platform> Turns<P> {
    pub(super) const fn new() -> Self {
        Self(Lock::new(Holders {
            taken: 0,
            waiting: [0; TURNS],
            callers: [Caller { task: None, cpu: CpuId::new(0) }; TURNS],
        }))
    }

    /// Takes a turn if it is free; and unless the caller `has_waited`, only if nobody else is waiting for it.
    fn take_now(&self, index: usize, me: Caller, has_waited: bool) -> Option<Turn<'_, P>> {
        self.0.with(|holders| {
            if holders.taken & 1 << index != 0 || (!has_waited && holders.waiting[index] > 0) {
                return None;
            }
            (holders.taken, holders.callers[index]) = (holders.taken | 1 << index, me);
            Some(Turn { turns: self, index })
        })
    }

    pub(super) fn try_take(&self, index: usize) -> Option<Turn<'_, P>> {
        self.take_now(index, Caller::running::<P>(), false)
    }

    /// Waits for a turn, and meanwhile tries the request again.
    pub(super) fn take(&self, index: usize, retry: Retry<'_>) -> Waited<'_, P> {
        let me = Caller::running::<P>();
        if let Some(turn) = self.take_now(index, me, false) {
            return Waited::Turn(turn);
        }
        let count = |change| {
            self.0.with(|it| it.waiting[index] = it.waiting[index].wrapping_add_signed(change))
        };
        count(1);
        let _done = Finally(|| count(-1));
        for looks in (0..=u32::MAX).cycle() {
            let could_deadlock = self.0.with(|holders| {
                (index..TURNS)
                    .any(|it| holders.taken & 1 << it != 0 && me.may_be::<P>(holders.callers[it]))
            });
            if could_deadlock || (me.task.is_none() && looks == PATIENCE) {
                break;
            }
            P::Cpus::yield_now();
            let turn = self.take_now(index, me, true);
            // Each try drains the caches, so a task that only spins makes few.
            if (turn.is_some() || looks < 64 || looks % 1024 == 0) && retry() {
                return Waited::Served;
            } else if let Some(turn) = turn {
                return Waited::Turn(turn);
            }
        }
        self.take_now(index, me, true).map_or(Waited::InVain, Waited::Turn)
    }
}

impl<P: Platform> Drop for Turn<'_, P> {
    fn drop(&mut self) {
        self.turns.0.with(|holders| holders.taken &= !(1 << self.index));
    }
}
