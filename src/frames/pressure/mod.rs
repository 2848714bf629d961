//! What happens when memory is short, and the background work that keeps it from getting so.
//!
//! | part | job |
//! |---|---|
//! | `reclaim`, `turns` | the kernel's reclaimers, and waiting for one that is busy |
//! | `reserve` | huge pages that are set aside, and the emergency reserve |
//! | `compact`, `evacuate` | moving frames, to win huge pages or one range back |
//! | `purge`, `zeroing` | giving idle blocks to the kernel; zeroing them ahead of use |
//!
//! Reclaim, reserves and purging are optional. Each is reached through a function pointer that its setter
//! installs, so a program that never calls the setter links none of its code.

mod compact;
mod evacuate;
mod purge;
mod reclaim;
mod reserve;
#[cfg(feature = "stress")]
mod stress;
mod turns;
mod zeroing;

pub use self::compact::{CompactGoal, Compacted};
pub(crate) use self::compact::{compact, compact_for, emptiable_blocks};
pub use self::evacuate::Move;
pub use self::purge::Purge;
use self::purge::Purger;
pub use self::reclaim::ReclaimerError;
use self::reclaim::Reclaimers;
pub(crate) use self::reclaim::{Reclaimer, Retry};
use self::reserve::Reserves;
#[cfg(feature = "stress")]
pub use self::stress::Stress;
pub(crate) use self::turns::Turns;
pub(crate) use self::zeroing::zero_idle;
use crate::frames::error::AllocError;
use crate::platform::Platform;
use crate::sync::Lock;

/// The kernel's settings for when memory is short.
pub(crate) struct Pressure<P> {
    pub(crate) reclaimers: Reclaimers<P>,
    pub(crate) reserves: Reserves<P>,
    pub(crate) purger: Purger<P>,
    #[cfg(feature = "stress")]
    pub(crate) stress: stress::Stressor<P>,
    pub(crate) hook: Lock<Option<fn(AllocError)>, P>,
    pub(crate) turns: Turns<P>,
}

impl<P: Platform> Pressure<P> {
    pub(crate) const fn new() -> Self {
        Self {
            reclaimers: Reclaimers::new(),
            reserves: Reserves::new(),
            purger: Purger::new(),
            #[cfg(feature = "stress")]
            stress: stress::Stressor::new(),
            hook: Lock::new(None),
            turns: Turns::new(),
        }
    }

    pub(crate) fn on_out_of_memory(&self, hook: fn(AllocError)) {
        self.hook.with(|it| *it = Some(hook));
    }

    /// Takes the settings of `early`, and keeps those that it does not have. On failure nothing changes.
    pub(crate) fn inherit<Q: Platform>(&self, early: &Pressure<Q>) -> Result<(), ReclaimerError> {
        self.reclaimers.add(&early.reclaimers.calls())?;
        self.reserves.inherit(&early.reserves);
        self.purger.inherit(&early.purger);
        early.hook.with(|it| *it).inspect(|&hook| self.on_out_of_memory(hook));
        Ok(())
    }
}
