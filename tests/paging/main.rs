//! Mapping plans, deferred frees, shootdowns and x86-64 regions, on the host.

mod batch;
mod plans;
mod ram;
mod shootdown;
#[cfg(all(feature = "x86_64-0_15", target_pointer_width = "64"))]
mod x86;

use proptest::test_runner::{Config, RngSeed};

/// The same cases on every run, and only a few under Miri.
fn seeded(cases: u32) -> Config {
    Config {
        cases: if cfg!(miri) { 2 } else { cases },
        rng_seed: RngSeed::Fixed(0x7061_6765),
        failure_persistence: None,
        ..Config::default()
    }
}
