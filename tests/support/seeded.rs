//! Property tests are seeded and quick, unless `FUZZ_TIMES` multiplies their cases, or `PROPTEST_CASES`
//! or `PROPTEST_RNG_SEED` says otherwise.

use proptest::test_runner::{Config, RngSeed, contextualize_config};

pub fn config(cases: u32) -> Config {
    let times = std::env::var("FUZZ_TIMES").map_or(1, |times| times.parse().expect("a number"));
    contextualize_config(Config {
        cases: if cfg!(miri) { 1 } else { cases * times },
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    })
}
