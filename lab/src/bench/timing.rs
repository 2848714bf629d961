//! Timed loops that give up on a slow allocator, on one thread or on several at once.
#![forbid(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};
use std::{hint, thread};

use crate::cpu;

/// How long a peer may take over one run, set-up included.
const PATIENCE: Duration = Duration::from_secs(2);
/// Steps between two looks at the clock.
const STRIDE: usize = 4096;

/// Why a run has no figure.
#[derive(Debug, PartialEq, Eq)]
pub enum Stop {
    Late,
    OutOfMemory,
    /// The figure would be meaningless: a free was refused, or an invariant does not hold.
    Broken(String),
}

impl Stop {
    #[cold]
    pub fn broken(why: impl ToString) -> Self {
        Self::Broken(why.to_string())
    }
}

pub type Outcome = Result<f64, Stop>;

/// Every allocator has one, or the optimiser would give those without their own copy of each loop.
#[derive(Clone, Copy)]
pub struct Deadline(Instant);

impl Deadline {
    pub fn start(limited: bool) -> Self {
        Self(Instant::now() + if limited { PATIENCE } else { 1000 * PATIENCE })
    }

    pub fn check(self) -> Result<(), Stop> {
        if Instant::now() > self.0 { Err(Stop::Late) } else { Ok(()) }
    }

    /// Calls `step` on each item; `None` from it means that memory ran out.
    #[inline(always)]
    pub fn each<T>(
        self,
        items: impl Strides<T>,
        mut step: impl FnMut(T) -> Option<()>,
    ) -> Result<(), Stop> {
        for stride in items.strides() {
            for item in stride {
                if step(item).is_none() {
                    return Err(Stop::OutOfMemory);
                }
            }
            self.check()?;
        }
        Ok(())
    }
}

/// Items that can be cut into strides, so that a timed loop keeps only one counter.
pub trait Strides<T> {
    fn strides(self) -> impl Iterator<Item: IntoIterator<Item = T>>;
}

impl<'a, T> Strides<&'a T> for &'a [T] {
    fn strides(self) -> impl Iterator<Item: IntoIterator<Item = &'a T>> {
        self.chunks(STRIDE)
    }
}

impl<'a, T> Strides<&'a mut T> for &'a mut [T] {
    fn strides(self) -> impl Iterator<Item: IntoIterator<Item = &'a mut T>> {
        self.chunks_mut(STRIDE)
    }
}

impl Strides<usize> for Range<usize> {
    fn strides(self) -> impl Iterator<Item: IntoIterator<Item = usize>> {
        let end = self.end;
        self.step_by(STRIDE).map(move |start| start..end.min(start.saturating_add(STRIDE)))
    }
}

/// Nanoseconds that `work` takes for each of its `operations`.
#[inline(always)]
pub fn time(operations: usize, work: impl FnOnce() -> Result<(), Stop>) -> Outcome {
    let start = Instant::now();
    work()?;
    Ok(start.elapsed().as_secs_f64() * 1e9 / operations as f64)
}

/// One of the threads of a run.
#[derive(Clone, Copy)]
pub struct Lane<'a> {
    pub index: usize,
    pub deadline: Deadline,
    preparing: &'a AtomicUsize,
}

impl Lane<'_> {
    /// Waits for the other threads, whether or not the set-up went well. It spins, since a thread
    /// that had to be woken would leave the other one uncontended for a while.
    pub fn ready<T>(self, prepared: T) -> T {
        self.preparing.fetch_sub(1, Ordering::AcqRel);
        while self.preparing.load(Ordering::Acquire) > 0 {
            hint::spin_loop();
        }
        prepared
    }
}

/// Runs `work` on one thread for each handle, each as a CPU of its own. Gives the mean figure.
pub fn on_threads<A: Send + ?Sized>(
    handles: &mut [Box<A>],
    deadline: Deadline,
    work: &(dyn Fn(&mut A, Lane<'_>) -> Outcome + Sync),
) -> Outcome {
    let threads = handles.len();
    let preparing = &AtomicUsize::new(threads);
    let play = move |index: usize, handle: &mut A| {
        cpu::run_on(index as u32);
        // Hidden, so that every allocator is reached through the same indirect call.
        work(hint::black_box(handle), Lane { index, deadline, preparing })
    };
    let (first, others) = handles.split_first_mut().expect("a run has a thread");
    thread::scope(|scope| {
        let others: Vec<_> =
            (1..).zip(others).map(|(i, handle)| scope.spawn(move || play(i, handle))).collect();
        let mut sum = play(0, first)?;
        for other in others {
            sum += other.join().map_err(|_| Stop::broken("a thread panicked"))??;
        }
        Ok(sum / threads as f64)
    })
}
