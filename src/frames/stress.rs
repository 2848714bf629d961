//! Ways to make the rare paths of a kernel's own code common, in its tests.
#![forbid(unsafe_code)]

use super::Frames;
use super::control::Alerts;
use crate::FrameCount;
use crate::platform::Platform;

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

impl<P: Platform> Frames<P> {
    /// Sets the stress mode, and returns the one it replaces; that of a `FailNth` which has struck is
    /// `Off`. A failure that is injected calls no hook.
    ///
    /// Takes constant time. An interrupt handler may call it.
    pub fn set_stress(&self, stress: Stress) -> Stress {
        self.change_control(|control| core::mem::replace(&mut control.stress, stress))
    }

    /// Called once for each request.
    #[inline]
    pub(crate) fn stress_refuses(&self) -> bool {
        self.stress_refuses_if(true)
    }

    #[inline]
    pub(super) fn stress_refuses_if(&self, may_wait: bool) -> bool {
        self.alerts().contains(Alerts::STRESS) && self.apply_stress(may_wait)
    }

    #[cold]
    fn apply_stress(&self, may_wait: bool) -> bool {
        let mode = self.change_control(|control| {
            let mode = control.stress;
            match &mut control.stress {
                Stress::FailNth(0 | 1) => control.stress = Stress::Off,
                Stress::FailNth(left) => *left -= 1,
                Stress::FailShare { seed, .. } => *seed = seed.wrapping_add(0x9e37_79b9_7f4a_7c15),
                Stress::Off | Stress::ReclaimAlways => {}
            }
            mode
        });
        match mode {
            Stress::Off => false,
            Stress::FailNth(left) => left == 1,
            Stress::FailShare { per_million, seed } => {
                scramble(seed) % 1_000_000 < per_million.into()
            }
            Stress::ReclaimAlways => {
                if may_wait && P::may_block() {
                    self.run_reclaimers(FrameCount::new(u64::MAX));
                }
                self.drain();
                false
            }
        }
    }
}

/// The finaliser of SplitMix64.
fn scramble(mut bits: u64) -> u64 {
    bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}
