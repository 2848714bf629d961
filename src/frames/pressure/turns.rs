//! Who is inside each of the kernel's callbacks that may sleep, and waiting for them to leave.
//!
//! Turn 0 is for purging and restoring, and the others are for the reclaimers. A task that has a turn waits
//! only for later ones, so no two tasks can wait for each other.
#![forbid(unsafe_code)]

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

pub(super) struct Turns<P>(Lock<Holders, P>);

/// Each caller counts only if its turn's bit is set in `taken`. This way a new value is all zeroes.
struct Holders {
    taken: u16,
    callers: [Caller; TURNS],
}

/// Ends when it is dropped.
pub(super) struct Turn<'a, P: Platform> {
    turns: &'a Turns<P>,
    index: usize,
    /// Another task had the turn first, and may have freed memory.
    pub(super) waited: bool,
}

impl<P: Platform> Turns<P> {
    pub(super) const fn new() -> Self {
        Self(Lock::new(Holders {
            taken: 0,
            callers: [Caller { task: None, cpu: CpuId::new(0) }; TURNS],
        }))
    }

    /// Takes a turn. `None` if another has it and the caller is not to `wait`, or must not.
    pub(super) fn take(&self, index: usize, wait: bool) -> Option<Turn<'_, P>> {
        let (me, mut looks) = (Caller::running::<P>(), 0u32);
        loop {
            let is_mine = self.0.with(|holders| {
                if holders.taken & 1 << index == 0 {
                    (holders.taken, holders.callers[index]) = (holders.taken | 1 << index, me);
                    return Some(true);
                }
                let could_deadlock = (index..TURNS)
                    .any(|it| holders.taken & 1 << it != 0 && me.may_be::<P>(holders.callers[it]));
                (wait && !could_deadlock).then_some(false)
            })?;
            if is_mine {
                return Some(Turn { turns: self, index, waited: looks > 0 });
            }
            looks = looks.saturating_add(1);
            (me.task.is_some() || looks < PATIENCE).then(P::Cpus::yield_now)?;
        }
    }
}

impl<P: Platform> Drop for Turn<'_, P> {
    fn drop(&mut self) {
        self.turns.0.with(|holders| holders.taken &= !(1 << self.index));
    }
}
