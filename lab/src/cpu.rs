//! Simulated CPUs: a thread is whichever CPU it last said it was.
#![forbid(unsafe_code)]

use std::cell::Cell;

use framewright::CpuId;
use framewright::platform::{Cpus, Hosted, Local};

/// The thread-safe form, with a cache for each simulated CPU.
pub type Shared = Hosted<Simulated>;
/// The single-owner form.
pub type Single = Local<Hosted>;

thread_local! {
    static RUNNING: Cell<u32> = const { Cell::new(0) };
}

/// Makes this thread CPU `id`.
#[inline]
pub fn run_on(id: u32) {
    RUNNING.set(id);
}

pub struct Simulated;

impl Cpus for Simulated {
    #[inline]
    fn id() -> CpuId {
        CpuId::new(RUNNING.get() as usize)
    }
}
