//! The `frames` group: 2^20 frames of 4 KiB, from address 0.

pub(super) mod ours;
pub(super) mod peers;
pub(super) mod workloads;

use std::sync::Arc;

use anyhow::Result;
use framewright::{Lifetime, PhysAddr};

use super::contest::{Contest, Entrant, Workload};
use super::report::{OURS, Target, Unit};
use super::timing::{Lane, Outcome, Stop, on_threads};
use crate::input::events::Trace;

pub const FRAME_SIZE: u64 = 4096;
pub const FRAMES: u32 = 1 << 20;
const PAIRS: usize = 1_000_000;
const HELD: u32 = 500_000;

/// A frame number.
#[derive(Clone, Copy, Default)]
pub struct Frame(u32);

impl Frame {
    #[inline(always)]
    pub fn at(address: PhysAddr) -> Self {
        Self((address.get() / FRAME_SIZE) as u32)
    }

    #[inline(always)]
    pub fn address(self) -> PhysAddr {
        PhysAddr::new(u64::from(self.0) * FRAME_SIZE)
    }
}

/// A request for a run. Both figures are frames.
#[derive(Clone, Copy)]
pub struct Shape {
    frames: u16,
    align: u16,
    lifetime: Lifetime,
}

/// The calls behind which every frame allocator is timed.
pub trait Frames: Send {
    fn alloc(&mut self) -> Option<Frame>;

    /// # Safety
    ///
    /// `frame` came from `alloc` and is freed once.
    unsafe fn free(&mut self, frame: Frame);

    fn alloc_run(&mut self, shape: Shape) -> Option<Frame>;

    /// # Safety
    ///
    /// `start` came from `alloc_run` with this `shape` and is freed once.
    unsafe fn free_run(&mut self, start: Frame, shape: Shape);

    /// Looks the allocator over after a run.
    fn check(&mut self) -> Result<(), Stop> {
        Ok(())
    }
}

/// Starts a fresh allocator, and gives a handle to it for each of so many threads.
type Start = fn(usize) -> Result<Vec<Box<dyn Frames>>, Stop>;

/// A peer's thread-safe form: the spin lock that its own crate or its users put around it.
struct Locked<A>(Arc<spin::mutex::SpinMutex<A>>);

impl<A: Frames> Frames for Locked<A> {
    fn alloc(&mut self) -> Option<Frame> {
        self.0.lock().alloc()
    }

    unsafe fn free(&mut self, frame: Frame) {
        // SAFETY: the caller holds the frames, and gives them up.
        unsafe { self.0.lock().free(frame) }
    }

    fn alloc_run(&mut self, shape: Shape) -> Option<Frame> {
        self.0.lock().alloc_run(shape)
    }

    unsafe fn free_run(&mut self, start: Frame, shape: Shape) {
        // SAFETY: the caller holds the frames, and gives them up.
        unsafe { self.0.lock().free_run(start, shape) }
    }
}

fn peer<A: Frames + Default + 'static>(name: &'static str, shared: bool) -> Entrant<Start> {
    let single: Start = |_| Ok(vec![Box::new(A::default())]);
    let locked: Start = |threads| {
        let allocator = Arc::new(A::default().into());
        Ok((0..threads).map(|_| Box::new(Locked::<A>(Arc::clone(&allocator))) as _).collect())
    };
    Entrant { name, start: if shared { locked } else { single } }
}

/// The allocators of one form. The last is a bare stack, which has no runs.
fn entrants(shared: bool) -> Vec<Entrant<Start>> {
    vec![
        Entrant { name: OURS, start: if shared { ours::shared } else { ours::single } },
        peer::<peers::Buddy>("buddy_system_allocator", shared),
        peer::<peers::Bitmap>("bitmap-allocator", shared),
        peer::<peers::FreeList>("free-list", shared),
        peer::<peers::Stack>("ref:stack", shared),
    ]
}

fn enter<Requests: Sync>(
    contest: &mut Contest<'_>,
    workload: Workload,
    (entrants, threads): (&[Entrant<Start>], usize),
    generate: impl FnOnce() -> Result<Requests>,
    play: fn(&mut dyn Frames, &Requests, Lane<'_>) -> Outcome,
) -> Result<()> {
    contest.run(workload, entrants, generate, |start, requests, deadline| {
        let mut handles = start(threads)?;
        let figure = on_threads(&mut handles, deadline, &|a, lane| play(a, requests, lane))?;
        handles[0].check().map(|()| figure)
    })
}

/// A workload on one thread and on two, which share its size between them, and in the single-owner forms.
fn enter_each<Requests: Sync>(
    contest: &mut Contest<'_>,
    (name, ratio, has_runs): (&str, Option<f64>, bool),
    generate: impl Fn(u32) -> Result<Requests>,
    play: fn(&mut dyn Frames, &Requests, Lane<'_>) -> Outcome,
) -> Result<()> {
    let forms = [("", true, 1, ratio), ("-2t", true, 2, Some(5.0)), ("-single", false, 1, None)];
    forms.into_iter().try_for_each(|(suffix, shared, threads, ratio)| {
        let target = ratio.map_or(Target::None, Target::Ratio);
        let workload = Workload::new(format!("{name}{suffix}"), Unit::Nanoseconds, target);
        let entrants = entrants(shared);
        let field = (&entrants[..entrants.len() - usize::from(has_runs)], threads as usize);
        enter(contest, workload, field, || generate(threads), play)
    })
}

pub fn run(contest: &mut Contest<'_>) -> Result<()> {
    use workloads::{Batches, Huge, Mixed, Pages, Random, Survival, bulk, pair};
    enter_each(contest, ("pair", Some(2.0), false), |it| Ok(PAIRS / it as usize), pair)?;
    enter_each(contest, ("bulk", Some(1.7), false), |it| Ok(HELD / it), bulk)?;
    enter_each(
        contest,
        ("random", Some(1.5), false),
        |it| Ok(Random::new(HELD, it)),
        Random::play,
    )?;
    enter_each(contest, ("batch", None, false), |it| Ok(Batches::new(HELD / it)), Batches::play)?;
    enter_each(
        contest,
        ("batch-64k", None, false),
        |it| Ok(Batches::large(HELD / it)),
        Batches::play,
    )?;
    enter_each(contest, ("mixed", Some(2.0), true), |it| Ok(Mixed::new(FRAMES / it)), Mixed::play)?;
    enter_each(contest, ("huge", Some(2.0), true), |it| Ok(Huge::new(1024 / it)), Huge::play)?;
    let linux = |_| Pages::new(&Trace::bundled("linux-pages")?);
    enter_each(contest, ("linux-pages", Some(1.7), true), linux, Pages::play)?;
    let survival = Workload::new("survival", Unit::Pages, Target::AtLeast(1110.0));
    let entrants = entrants(true);
    let field = (&entrants[..entrants.len() - 1], 1);
    enter(contest, survival, field, || Ok(Survival::new(FRAMES)), Survival::play)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_entrant_has_all_the_frames_and_takes_them_back() {
        for Entrant { name, start } in entrants(false).into_iter().chain(entrants(true)) {
            let frames = &mut start(1).unwrap()[0];
            let mut seen = vec![false; FRAMES as usize];
            while let Some(Frame(number)) = frames.alloc() {
                assert!(!std::mem::replace(&mut seen[number as usize], true), "{name}");
            }
            assert!(!seen.contains(&false), "{name}");
            // SAFETY: every frame is held.
            unsafe { frames.free(Frame(77)) };
            assert_eq!(frames.alloc().map(|frame| frame.0), Some(77), "{name}");
        }
    }
}
