//! Ways to make the rare paths of a kernel's own code common, in its tests.
#![forbid(unsafe_code)]

use crate::platform::Platform;
use crate::sync::{AtomicU8, Lock, Ordering};

/// A stress mode. It applies to each request for frames, a heap block or a cached object.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "defmt-1", derive(defmt::Format))]
#[non_exhaustive]
pub enum Stress {
    /// Requests are served as usual.
    #[default]
    Off,
    /// Each request first drains the caches and, if it may wait, runs the reclaimers.
    ReclaimAlways,
    /// The request with this number fails, counting from 1. Then the mode is `Off`.
    FailNth(u64),
    /// A share of requests fails. One seed always picks the same ones.
    FailShare {
        /// How many in a million.
        per_million: u32,
        /// Any number.
        seed: u64,
    },
}

impl Stress {
    /// Whether the request that finds this mode is to fail.
    pub(crate) fn refuses(self) -> bool {
        match self {
            Self::FailNth(left) => left == 1,
            Self::FailShare { per_million, seed } => {
                scramble(seed) % 1_000_000 < per_million.into()
            }
            Self::Off | Self::ReclaimAlways => false,
        }
    }
}

pub(crate) struct Stressor<P> {
    mode: Lock<Stress, P>,
    /// Not zero unless the mode is `Off`. Fast paths read this without the lock.
    is_on: AtomicU8,
}

impl<P: Platform> Stressor<P> {
    pub(super) const fn new() -> Self {
        Self { mode: Lock::new(Stress::Off), is_on: AtomicU8::new(0) }
    }

    #[inline]
    pub(crate) fn is_on(&self) -> bool {
        self.is_on.load(Ordering::Relaxed) != 0
    }

    /// Replaces the mode by a function of it, and returns the old one.
    pub(crate) fn change(&self, change: impl FnOnce(Stress) -> Stress) -> Stress {
        self.mode.with(|mode| {
            let old = core::mem::replace(mode, change(*mode));
            self.is_on.store((*mode != Stress::Off).into(), Ordering::Relaxed);
            old
        })
    }

    /// Counts one request, and returns the mode that applies to it.
    pub(crate) fn next(&self) -> Stress {
        self.change(|mode| match mode {
            Stress::FailNth(0 | 1) => Stress::Off,
            Stress::FailNth(left) => Stress::FailNth(left - 1),
            Stress::FailShare { per_million, seed } => {
                Stress::FailShare { per_million, seed: seed.wrapping_add(0x9e37_79b9_7f4a_7c15) }
            }
            Stress::Off | Stress::ReclaimAlways => mode,
        })
    }
}

/// The finaliser of SplitMix64.
fn scramble(mut bits: u64) -> u64 {
    bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}
