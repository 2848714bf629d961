//! The frame workloads: requests generated beforehand, and the loops that play them.
//!
//! Every loop frees only what it holds, and only once; the `SAFETY` notes say where it is held.

use anyhow::{Result, bail};
use fastrand::Rng;
use framewright::Lifetime;

use super::{Frame, Frames, Shape};
use crate::bench::timing::{Deadline, Lane, Outcome, Stop, time};
use crate::input::events::{Action, Trace};

const SEED: u64 = 0x6672_616d_6573;
const HUGE_PAGE: Shape = Shape { frames: 512, align: 512, lifetime: Lifetime::Unmovable };

/// A table whose pages are already faulted in, as zeroed memory's would not be.
fn table(len: usize) -> Vec<Frame> {
    vec![Frame(u32::MAX); len]
}

#[inline(always)]
fn fill(frames: &mut dyn Frames, held: &mut [Frame], deadline: Deadline) -> Result<(), Stop> {
    deadline.each(held, |slot| frames.alloc().map(|frame| *slot = frame))
}

fn hold(frames: &mut dyn Frames, count: u32, deadline: Deadline) -> Result<Vec<Frame>, Stop> {
    let mut held = table(count as usize);
    fill(frames, &mut held, deadline).map(|()| held)
}

pub fn pair(frames: &mut dyn Frames, &pairs: &usize, lane: Lane<'_>) -> Outcome {
    lane.ready(());
    time(pairs, || {
        // SAFETY: just allocated.
        lane.deadline.each(0..pairs, |_| frames.alloc().map(|frame| unsafe { frames.free(frame) }))
    })
}

pub fn bulk(frames: &mut dyn Frames, &count: &u32, lane: Lane<'_>) -> Outcome {
    let mut held = lane.ready(table(count as usize));
    time(held.len(), || {
        fill(frames, &mut held, lane.deadline)?;
        lane.deadline.each(&held[..], |&frame| {
            // SAFETY: each entry is visited once.
            unsafe { frames.free(frame) };
            Some(())
        })
    })
}

pub struct Random {
    held: u32,
    /// For each thread, which of its frames to replace.
    picks: Vec<Vec<u32>>,
}

impl Random {
    pub fn new(held: u32, threads: u32) -> Self {
        let (mut rng, held) = (Rng::with_seed(SEED), held / threads);
        let picks = |_| (0..1_000_000 / threads).map(|_| rng.u32(..held)).collect();
        Self { held, picks: (0..threads).map(picks).collect() }
    }

    pub fn play(frames: &mut dyn Frames, this: &Self, lane: Lane<'_>) -> Outcome {
        let mut held = lane.ready(hold(frames, this.held, lane.deadline))?;
        let picks = &this.picks[lane.index][..];
        time(picks.len(), || {
            lane.deadline.each(picks, |&pick| {
                let slot = &mut held[pick as usize];
                // SAFETY: the entry is replaced at once, or the run ends.
                unsafe { frames.free(*slot) };
                frames.alloc().map(|frame| *slot = frame)
            })
        })
    }
}

/// Rounds in which some distinct held frames are all freed, and then all replaced.
pub struct Batches {
    held: u32,
    size: usize,
    picks: Vec<u32>,
}

impl Batches {
    pub fn new(held: u32) -> Self {
        Self::of(held, 4096, 128)
    }

    /// Bursts that are far larger than any cache.
    pub fn large(held: u32) -> Self {
        Self::of(held, 65_536, 8)
    }

    fn of(held: u32, size: usize, rounds: usize) -> Self {
        let mut rng = Rng::with_seed(SEED);
        let mut order: Vec<u32> = (0..held).collect();
        let mut picks = Vec::new();
        for _ in 0..rounds {
            (0..size).for_each(|i| order.swap(i, rng.usize(i..held as usize)));
            picks.extend(&order[..size]);
        }
        Self { held, size, picks }
    }

    fn churn(&self, frames: &mut dyn Frames, held: &mut [Frame], by: Deadline) -> Result<(), Stop> {
        for batch in self.picks.chunks(self.size) {
            by.each(batch, |&pick| {
                // SAFETY: a batch's picks are distinct, and all replaced before the next.
                unsafe { frames.free(held[pick as usize]) };
                Some(())
            })?;
            by.each(batch, |&pick| frames.alloc().map(|frame| held[pick as usize] = frame))?;
        }
        Ok(())
    }

    pub fn play(frames: &mut dyn Frames, this: &Self, lane: Lane<'_>) -> Outcome {
        let mut held = lane.ready(hold(frames, this.held, lane.deadline))?;
        time(this.picks.len(), || this.churn(frames, &mut held, lane.deadline))
    }
}

pub struct Mixed {
    first: Vec<u16>,
    /// Which run to free, and the length of the one that takes its place.
    steps: Vec<(u32, u16)>,
}

impl Mixed {
    pub fn new(total: u32) -> Self {
        let mut rng = Rng::with_seed(SEED);
        let (mut first, mut used) = (Vec::new(), 0);
        while used < total / 10 * 7 {
            let length = rng.u16(1..=64);
            first.push(length);
            used += u32::from(length);
        }
        let steps = (0..300_000).map(|_| (rng.u32(..first.len() as u32), rng.u16(1..=64)));
        Self { steps: steps.collect(), first }
    }

    pub fn play(frames: &mut dyn Frames, this: &Self, lane: Lane<'_>) -> Outcome {
        let shape = |frames| Shape { frames, align: 1, lifetime: Lifetime::Unmovable };
        let mut held = Vec::new();
        lane.ready(lane.deadline.each(&this.first[..], |&length| {
            frames.alloc_run(shape(length)).map(|start| held.push((start, length)))
        }))?;
        time(this.steps.len(), || {
            lane.deadline.each(&this.steps[..], |&(pick, length)| {
                let slot = &mut held[pick as usize];
                // SAFETY: the entry is replaced at once, or the run ends.
                unsafe { frames.free_run(slot.0, shape(slot.1)) };
                frames.alloc_run(shape(length)).map(|start| *slot = (start, length))
            })
        })
    }
}

/// One pass is too short to time, so there are several, each freeing in another order.
pub struct Huge(Vec<Vec<u32>>);

impl Huge {
    pub fn new(pages: u32) -> Self {
        let mut rng = Rng::with_seed(SEED);
        let mut orders = vec![(0..pages).collect::<Vec<_>>(); 32];
        orders.iter_mut().for_each(|order| rng.shuffle(order));
        Self(orders)
    }

    pub fn play(frames: &mut dyn Frames, Self(orders): &Self, lane: Lane<'_>) -> Outcome {
        let mut held = lane.ready(table(orders[0].len()));
        time(orders.len() * held.len(), || {
            orders.iter().try_for_each(|order| {
                let by = lane.deadline;
                by.each(&mut held[..], |slot| {
                    frames.alloc_run(HUGE_PAGE).map(|start| *slot = start)
                })?;
                by.each(&order[..], |&pick| {
                    // SAFETY: the order names each entry once.
                    unsafe { frames.free_run(held[pick as usize], HUGE_PAGE) };
                    Some(())
                })
            })
        })
    }
}

#[derive(Clone, Copy)]
struct PageStep {
    slot: u32,
    shape: Shape,
    free: bool,
}

/// A trace of page allocations, on one CPU.
pub struct Pages {
    steps: Vec<PageStep>,
    slots: usize,
}

impl Pages {
    pub fn new(trace: &Trace) -> Result<Self> {
        let mut shapes = vec![HUGE_PAGE; trace.slots];
        let mut steps = Vec::new();
        for event in &trace.events {
            let (slot, free) = match event.action {
                Action::Frames { slot, frames, align_frames, lifetime, .. } => {
                    let (frames, align) = (frames.try_into()?, align_frames.try_into()?);
                    shapes[slot.index()] = Shape { frames, align, lifetime };
                    (slot.index(), false)
                }
                Action::Free { slot } => (slot.index(), true),
                _ => bail!("line {}: not a page event", event.line),
            };
            steps.push(PageStep { slot: slot as u32, shape: shapes[slot], free });
        }
        Ok(Self { steps, slots: trace.slots })
    }

    pub fn play(frames: &mut dyn Frames, this: &Self, lane: Lane<'_>) -> Outcome {
        let mut held = lane.ready(table(this.slots));
        time(this.steps.iter().filter(|step| !step.free).count(), || {
            lane.deadline.each(&this.steps[..], |step| {
                let slot = &mut held[step.slot as usize];
                if step.free {
                    // SAFETY: a trace frees only what is live.
                    unsafe { frames.free_run(*slot, step.shape) };
                } else {
                    *slot = frames.alloc_run(step.shape)?;
                }
                Some(())
            })
        })
    }
}

pub struct Survival {
    /// Every frame of the first fill, shuffled; the first half stays.
    order: Vec<u32>,
    rounds: Batches,
}

impl Survival {
    pub fn new(total: u32) -> Self {
        let mut order: Vec<u32> = (0..(u64::from(total) * 9 / 10) as u32).collect();
        Rng::with_seed(!SEED).shuffle(&mut order);
        let kept = order.len() / 2;
        Self { order, rounds: Batches::of(kept as u32, kept / 10, 100) }
    }

    pub fn play(frames: &mut dyn Frames, this: &Self, lane: Lane<'_>) -> Outcome {
        let all = hold(frames, this.order.len() as u32, lane.deadline)?;
        let (kept, freed) = this.order.split_at(this.rounds.held as usize);
        lane.deadline.each(freed, |&pick| {
            // SAFETY: the order names each entry once.
            unsafe { frames.free(all[pick as usize]) };
            Some(())
        })?;
        let mut held: Vec<_> = kept.iter().map(|&pick| all[pick as usize]).collect();
        this.rounds.churn(frames, &mut held, lane.deadline)?;
        let mut pages = 0.0;
        while frames.alloc_run(HUGE_PAGE).is_some() {
            pages += 1.0;
            lane.deadline.check()?;
        }
        Ok(pages)
    }
}
