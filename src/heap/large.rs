//! The large tier: plain runs of frames, whose lengths the frames' own descriptors keep.
//!
//! The frames never read the memory they manage, so they could not find a write to a freed run. With
//! `poison`, freed runs therefore wait in a short quarantine, and are checked as they leave it.

use core::alloc::Layout;
use core::marker::PhantomData;
use core::ptr::NonNull;

use super::route::frames_for;
use super::{Resized, TierStats};
use crate::arena::poison;
use crate::frames::{Effort, Errand, Frames};
use crate::platform::{Cpus, Platform};
use crate::slab::Carver;
use crate::sync::{Lock, Padded};
use crate::{Bytes, MisuseKind};

const QUARANTINE: usize = if poison::ENABLED { 16 } else { 0 };

#[derive(Clone, Copy)]
struct Freed {
    address: usize,
    frames: usize,
}

pub(super) struct Large<P> {
    /// For each CPU, the frames it took less those it freed; only the sum has meaning.
    tallies: &'static [Padded<Lock<usize>>],
    /// The newest first.
    quarantine: Lock<[Option<Freed>; QUARANTINE]>,
    platform: PhantomData<P>,
}

impl<P: Platform> Large<P> {
    pub(super) fn room(cpus: usize) -> usize {
        Carver::room::<Padded<Lock<usize>>>(cpus)
    }

    /// `cpus` is a power of two.
    pub(super) fn new(cpus: usize, carver: &mut Carver) -> Self {
        Self {
            tallies: carver.table(cpus, |_| Padded(Lock::new(0))),
            quarantine: Lock::new([None; QUARANTINE]),
            platform: PhantomData,
        }
    }

    #[inline]
    fn tally(&self, gained: usize, lost: usize) {
        let slot = P::Cpus::id().slot(self.tallies.len() - 1);
        self.tallies[slot].with_own::<P, _>(|it| *it = it.wrapping_add(gained).wrapping_sub(lost));
    }

    #[inline]
    pub(super) fn alloc(
        &self,
        frames: &Frames<P>,
        layout: Layout,
        zeroed: bool,
        effort: Effort,
    ) -> Option<NonNull<[u8]>> {
        let count = frames_for::<P>(layout.size());
        let is_one_frame = count == 1 && layout.align() <= P::FRAME_SIZE && !zeroed;
        let cached = if is_one_frame { frames.take_cached_frame() } else { None };
        let start = cached.or_else(|| frames.take_plain(count, layout.align(), zeroed, effort))?;
        self.tally(count, 0);
        Some(NonNull::slice_from_raw_parts(start, count * P::FRAME_SIZE))
    }

    /// The length of the live run at `address`, which `size` must agree with.
    #[inline]
    pub(super) fn frames(
        &self,
        frames: &Frames<P>,
        address: usize,
        size: Option<usize>,
    ) -> Result<usize, MisuseKind> {
        let holds = |run: &Freed| address.wrapping_sub(run.address) / P::FRAME_SIZE < run.frames;
        if poison::ENABLED && self.quarantine.with::<P, _>(|runs| runs.iter().flatten().any(holds))
        {
            return Err(MisuseKind::Double);
        }
        let count = frames.plain_len(address)?;
        if size.is_some_and(|size| frames_for::<P>(size) != count) {
            return Err(MisuseKind::WrongSize);
        }
        Ok(count)
    }

    /// Frees a block of one frame into this CPU's cache. `false` means that nothing happened.
    ///
    /// # Safety
    /// The user has finished with the block.
    #[inline(always)]
    pub(super) unsafe fn free_cached(&self, frames: &Frames<P>, address: usize) -> bool {
        // SAFETY: the caller's promise.
        let freed = !poison::ENABLED && unsafe { frames.give_cached_frame(address) };
        if freed {
            self.tally(0, 1);
        }
        freed
    }

    /// # Safety
    /// The user has finished with the block.
    #[inline]
    pub(super) unsafe fn free(
        &self,
        frames: &Frames<P>,
        address: usize,
        size: Option<usize>,
    ) -> Result<(), MisuseKind> {
        let count = match size {
            Some(size) if !poison::ENABLED => frames_for::<P>(size),
            _ => self.frames(frames, address, size)?,
        };
        // SAFETY: the caller's promise; either the frames check the run, or it was checked above.
        unsafe {
            match NonNull::new(frames.pointer(address)).filter(|_| poison::ENABLED) {
                Some(start) => {
                    poison::fill(start, count * P::FRAME_SIZE);
                    self.rotate(frames, Some(Freed { address, frames: count }));
                }
                None => frames.give_plain(address, count)?,
            }
        }
        self.tally(0, count);
        Ok(())
    }

    /// Moves the quarantine on by one place, and frees the run that falls out of it.
    ///
    /// # Safety
    /// `newest` is a live run that is filled with the pattern, and that nothing uses.
    unsafe fn rotate(&self, frames: &Frames<P>, newest: Option<Freed>) {
        let shift = |runs: &mut [_; QUARANTINE]| {
            runs.iter_mut().fold(newest, |carried, place| core::mem::replace(place, carried))
        };
        let Some(Freed { address, frames: count }) = self.quarantine.with::<P, _>(shift) else {
            return;
        };
        // SAFETY: the run was filled on its way in, and is now ours alone.
        unsafe {
            let start = NonNull::new_unchecked(frames.pointer(address));
            if let Some(damage) = poison::first_damage(start, count * P::FRAME_SIZE) {
                frames.report(MisuseKind::WriteAfterFree.at(damage as u64));
            }
            if let Err(kind) = frames.give_plain(address, count) {
                frames.report(kind.at(address as u64));
            }
        }
    }

    /// # Safety
    /// The block is the caller's, who has finished with any bytes past `new_size`.
    pub(super) unsafe fn resize(
        &self,
        frames: &Frames<P>,
        address: usize,
        size: Option<usize>,
        new_size: usize,
    ) -> Result<Resized, MisuseKind> {
        let (old, new) = (self.frames(frames, address, size)?, frames_for::<P>(new_size));
        // SAFETY: the caller's promise, and the run was just checked to have that length.
        let resized = new == old || unsafe { frames.resize_plain(address, old, new) };
        if resized {
            self.tally(new, old);
        }
        Ok(Resized { old: old * P::FRAME_SIZE, new: resized.then(|| new * P::FRAME_SIZE) })
    }

    pub(super) fn run(&self, frames: &Frames<P>, errand: Errand) {
        let places = match errand {
            Errand::Drain => QUARANTINE,
            Errand::Tick => QUARANTINE / 4,
            Errand::DrainCpu(_) => 0,
        };
        for _ in 0..places {
            // SAFETY: no run goes in.
            unsafe { self.rotate(frames, None) };
        }
    }

    pub(super) fn stats(&self) -> TierStats {
        let tallies = self.tallies.iter().map(|tally| tally.with_own::<P, _>(|it| *it));
        // Below zero if a run was taken and freed on other CPUs between two of the readings.
        let used = (tallies.fold(0, usize::wrapping_add) as isize).max(0) as u64;
        let waiting = |runs: &mut [Option<Freed>; QUARANTINE]| {
            runs.iter().flatten().map(|run| run.frames as u64).sum::<u64>()
        };
        let (free, frame) = (self.quarantine.with::<P, _>(waiting), Bytes::of(P::FRAME_SIZE));
        TierStats { used: used * frame, free: free * frame, overhead: Bytes::new(0) }
    }
}
