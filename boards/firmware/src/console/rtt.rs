//! Logs go to a ring in RAM, which a debug probe reads. The board also runs without a probe.

use defmt_rtt as _;

pub fn finish() -> ! {
    crate::cpu::halt()
}

pub fn fail() -> ! {
    crate::cpu::halt()
}
