//! A platform that times each stretch for which a kernel would have interrupts masked.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use framewright::platform::{BootCpu, Platform};

thread_local! {
    /// Whether a stretch that began now would be recorded: false inside one, since calls nest.
    static WATCHING: Cell<bool> = const { Cell::new(false) };
    static RECORDED: RefCell<Vec<Duration>> = const { RefCell::new(Vec::new()) };
}

pub struct Watched;

// SAFETY: `SMP` is set, so the spin lock excludes other threads; there are no interrupts.
unsafe impl Platform for Watched {
    type Cpus = BootCpu;

    #[inline(always)]
    fn masked<R>(work: impl FnOnce() -> R) -> R {
        let start = WATCHING.get().then(begin);
        let result = work();
        if let Some(start) = start {
            end(start);
        }
        result
    }
}

#[inline(never)]
fn begin() -> Instant {
    WATCHING.set(false);
    Instant::now()
}

#[inline(never)]
fn end(start: Instant) {
    let length = start.elapsed();
    RECORDED.with_borrow_mut(|recorded| recorded.push(length));
    WATCHING.set(true);
}

/// The length of each masked stretch in `work`, in order.
pub fn record(work: impl FnOnce()) -> Vec<Duration> {
    WATCHING.set(true);
    work();
    WATCHING.set(false);
    RECORDED.take()
}

/// Each stretch of some work, with the shortest length that it had in any run of that work.
#[derive(Default)]
pub struct Stretches(Option<Vec<Duration>>);

impl Stretches {
    pub fn keep_shorter(&mut self, run: Vec<Duration>) -> Result<()> {
        let best = self.0.get_or_insert_with(|| run.clone());
        let (before, now) = (best.len(), run.len());
        ensure!(before == now, "the same calls masked interrupts {before} times, then {now}");
        best.iter_mut().zip(run).for_each(|(best, length)| *best = length.min(*best));
        Ok(())
    }

    /// In nanoseconds; 0 if interrupts were never masked, and `None` if the work was never run.
    pub fn longest(&self) -> Option<f64> {
        Some(self.0.as_ref()?.iter().max().map_or(0.0, |length| length.as_nanos() as f64))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nested_masking_is_one_stretch_and_unwatched_work_is_none() {
        const PAUSE: Duration = Duration::from_millis(1);
        Watched::masked(|| ());
        let stretches = record(|| {
            Watched::masked(|| {
                Watched::masked(|| ());
                std::thread::sleep(PAUSE);
            });
            Watched::masked(|| ());
        });
        assert_eq!(stretches.len(), 2);
        assert!(stretches[0] >= PAUSE);
    }

    #[test]
    fn noise_in_some_runs_is_dropped_and_a_cost_in_all_of_them_stays() {
        let mut stretches = Stretches::default();
        for run in [[9000, 700, 40], [50, 650, 8000]] {
            stretches.keep_shorter(run.map(Duration::from_nanos).into()).unwrap();
        }
        assert_eq!(stretches.longest(), Some(650.0));
        assert!(stretches.keep_shorter(vec![Duration::ZERO]).is_err());
    }
}
