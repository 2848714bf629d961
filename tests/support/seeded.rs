//! Property tests are seeded and quick, unless `PROPTEST_CASES` or `PROPTEST_RNG_SEED` says otherwise.

use proptest::test_runner::{Config, RngSeed, contextualize_config};

pub fn config(cases: u32) -> Config {
    contextualize_config(Config {
        cases: if cfg!(miri) { 1 } else { cases },
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    })
}
