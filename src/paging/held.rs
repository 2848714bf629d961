//! A bounded queue of runs that wait for a TLB flush. It never writes to them.

use crate::frames::Frames;
use crate::platform::Platform;
use crate::{Bytes, FrameCount, PhysAddr};

const CAPACITY: usize = 64;

/// `runs` allocations of `frames` frames each, one after the other.
#[derive(Clone, Copy)]
pub(crate) struct Adjacent {
    start: PhysAddr,
    frames: FrameCount,
    runs: u64,
}

impl Adjacent {
    fn run<P: Platform>(&self, index: u64) -> PhysAddr {
        self.start + index * (self.frames.get() * Bytes::of(P::FRAME_SIZE))
    }

    /// A bad free is counted and reported by the allocator.
    ///
    /// # Safety
    ///
    /// As for [`Frames::free`], of each run.
    pub(crate) unsafe fn free<P: Platform>(self, frames: &Frames<P>) {
        for index in 0..self.runs {
            // SAFETY: the caller's promise.
            let _ = unsafe { frames.free(self.run::<P>(index), self.frames) };
        }
    }
}

/// A place in a [`HeldRuns`]: how many entries had ever been added. It may wrap.
#[derive(Clone, Copy)]
pub(crate) struct Mark(usize);

pub(crate) struct HeldRuns {
    /// A ring, which the three counts index.
    entries: [Adjacent; CAPACITY],
    added: usize,
    removed: usize,
    /// The latest mark. No run joins an entry before it, since a flush may be under way for that.
    marked: usize,
}

impl HeldRuns {
    pub(crate) const EMPTY: Self = {
        let none = Adjacent { start: PhysAddr::new(0), frames: FrameCount::new(0), runs: 0 };
        Self { entries: [none; CAPACITY], added: 0, removed: 0, marked: 0 }
    };

    const fn len(&self) -> usize {
        self.added.wrapping_sub(self.removed)
    }

    pub(crate) const fn is_full(&self) -> bool {
        self.len() == CAPACITY
    }

    /// Adds a run, unless it needs an entry of its own and there is none.
    #[must_use]
    pub(crate) fn push<P: Platform>(&mut self, start: PhysAddr, frames: FrameCount) -> bool {
        let last = &mut self.entries[self.added.wrapping_sub(1) % CAPACITY];
        if self.added != self.marked && last.frames == frames && last.run::<P>(last.runs) == start {
            last.runs += 1;
        } else if self.is_full() {
            return false;
        } else {
            self.entries[self.added % CAPACITY] = Adjacent { start, frames, runs: 1 };
            self.added = self.added.wrapping_add(1);
        }
        true
    }

    /// Marks the runs that a flush which starts now will cover.
    pub(crate) fn mark(&mut self) -> Mark {
        self.marked = self.added;
        Mark(self.marked)
    }

    /// Takes the oldest entry, if it was added before `mark`.
    pub(crate) fn pop_before(&mut self, mark: Mark) -> Option<Adjacent> {
        (1..=self.len()).contains(&mark.0.wrapping_sub(self.removed)).then(|| {
            let oldest = self.entries[self.removed % CAPACITY];
            self.removed = self.removed.wrapping_add(1);
            oldest
        })
    }

    /// Linear in the entries.
    pub(crate) fn frames(&self) -> FrameCount {
        let entries =
            (0..self.len()).map(|age| self.entries[self.removed.wrapping_add(age) % CAPACITY]);
        entries.fold(FrameCount::new(0), |sum, entry| sum + entry.runs * entry.frames)
    }
}
