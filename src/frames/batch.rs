//! Many frames in one call: a batch of frees, and runs whose frames are each an allocation of their own.

use super::meta::{BLOCK, Client, Holder, Owned, Owner};
use super::{AllocError, Frames, HoldError, Request};
use crate::base::extent::Extent;
use crate::platform::Platform;
use crate::{Bytes, FrameCount, Misuse, PhysAddr};

impl<P: Platform> Request<'_, '_, P> {
    /// Allocates the run with each of its frames as an allocation of its own, and returns the address of the
    /// first. They are then freed or shared one by one, or freed together by [`Frames::free_each`].
    /// Compaction does not move them.
    ///
    /// Beside the search it takes time in the number of frames, holding a lock for 512 at a time.
    ///
    /// # Errors
    ///
    /// As for [`alloc`](Self::alloc).
    pub fn alloc_each(self) -> Result<PhysAddr, AllocError> {
        let (holder, run) = (self.holder(false), self.alloc()?);
        let (frames, count, start) = (run.owner, run.frames(), run.into_raw());
        let run = Extent::at(Frames::<P>::SHIFT.floor(start), count.to_usize());
        // SAFETY: its only owner has just given it up.
        unsafe { frames.mark_each(run, holder) };
        Ok(start)
    }
}

impl<P: Platform> Frames<P> {
    /// Makes each frame of a run an allocation of its own, as [`Request::alloc_each`] would have: for a huge page of which
    /// a part is to be freed or shared.
    ///
    /// Takes time in the number of frames, holding a lock for 512 at a time. An interrupt handler may call it.
    ///
    /// # Errors
    ///
    /// If no such run is held, or it has other holders.
    ///
    /// # Safety
    ///
    /// The caller holds the run as a plain address, and holds its frames afterwards.
    pub unsafe fn split_each(
        &self,
        start: PhysAddr,
        frames: impl Into<FrameCount>,
    ) -> Result<(), HoldError> {
        // SAFETY: the caller holds the run as a plain address, so no owner will free it as one run afterwards.
        unsafe { self.scatter(start, frames.into(), false) }
    }

    /// As `split_each`. If the frames `may_move`, compaction offers them from now on.
    ///
    /// # Safety
    ///
    /// As for `split_each`.
    pub(crate) unsafe fn scatter(
        &self,
        start: PhysAddr,
        frames: FrameCount,
        may_move: bool,
    ) -> Result<(), HoldError> {
        // SAFETY: the caller holds the run.
        let (held, holder) = unsafe { self.find_alone(start, frames) }?;
        let holder = if may_move { holder.with_owner(Owner::Movable) } else { holder };
        if frames.get() > 1 {
            // SAFETY: `find_alone` has shown that it is one run, and that nobody else holds it.
            unsafe { self.mark_each(held.extent(), holder) };
        }
        Ok(())
    }

    /// Whether the kernel holds one run of that many frames at `start`.
    #[cfg(target_has_atomic = "8")]
    pub(crate) fn is_one_run(&self, start: PhysAddr, frames: u64) -> bool {
        let held = self.zones_ref().held_at(Self::SHIFT.exact(start));
        held.is_some_and(|it| it.head.frames as u64 == frames)
    }

    /// # Safety
    ///
    /// `run` is one run, and the caller is its only holder.
    unsafe fn mark_each(&self, run: Extent, holder: Holder) {
        // SAFETY: nobody else uses it, and the caller keeps its frames.
        let (zones, run) = (self.zones_ref(), unsafe { Owned::new(run, false) });
        zones.pieces(run.extent(), BLOCK).for_each(|(_, it)| zones.scatter(&run, it.start, holder));
    }

    /// Frees the run of `frames` at each of `starts`, as [`free`](Self::free) would: for the pages of a process
    /// that exits. Single frames of one block are counted together, and go past this CPU's cache.
    ///
    /// Takes time in the number of runs, with interrupts open in between. An interrupt handler may call it.
    ///
    /// # Errors
    ///
    /// The first bad free. Each one is refused and reported by itself, and all the other runs are freed.
    ///
    /// # Safety
    ///
    /// As for `free`, for each run.
    pub unsafe fn free_batch(
        &self,
        starts: &[PhysAddr],
        frames: impl Into<FrameCount>,
    ) -> Result<(), Misuse> {
        // SAFETY: each start is that of a run which the caller holds, and gives up.
        unsafe { self.free_all::<256>(starts.iter().copied(), frames.into()) }
    }

    /// Frees `frames` neighbouring frames that are each an allocation of their own, such as those of
    /// [`Request::alloc_each`]. A shared one loses one reference.
    ///
    /// Time and context are as for [`free_batch`](Self::free_batch).
    ///
    /// # Errors
    ///
    /// The first frame that is not held as a single one. It is reported, and nothing changes.
    ///
    /// # Safety
    ///
    /// As for [`free`](Self::free), for each frame.
    pub unsafe fn free_each(
        &self,
        start: PhysAddr,
        frames: impl Into<FrameCount>,
    ) -> Result<(), Misuse> {
        let count = frames.into().get();
        let starts = (0..count).map(|index| start + index * Bytes::of(P::FRAME_SIZE));
        for at in starts.clone() {
            let held = self.zones_ref().find(at, Some(1), Client::Kernel);
            held.map_err(|kind| kind.at(at.get()))
                .inspect_err(|&it| _ = self.allocator.note(it))?;
        }
        // SAFETY: each frame is held by itself, and the caller gives it up.
        unsafe { self.free_all::<1>(starts, FrameCount::from_usize(1)) }
    }

    /// It suits frames that lie in up to so many blocks at a time.
    ///
    /// # Safety
    ///
    /// As for `free`, for each run.
    #[inline]
    unsafe fn free_all<const BLOCKS: usize>(
        &self,
        starts: impl Iterator<Item = PhysAddr>,
        frames: FrameCount,
    ) -> Result<(), Misuse> {
        /// Fewer frames than this are not worth a table of blocks.
        const FEW: usize = 32;
        let mut outcome = Ok(());
        if frames.get() == 1 && starts.size_hint().0 >= FEW {
            let refuse = &mut |misuse| {
                self.allocator.note(misuse);
                outcome = outcome.and(Err(misuse));
            };
            // SAFETY: the caller gives a reference to each up.
            unsafe { self.allocator.free_frames::<BLOCKS>(starts, refuse) };
            self.pressure.reserves.top_up(&self.allocator);
        } else {
            // SAFETY: the caller holds each of the runs as a plain address, and has finished with it.
            starts.for_each(|start| outcome = outcome.and(unsafe { self.free(start, frames) }));
        }
        outcome
    }
}
