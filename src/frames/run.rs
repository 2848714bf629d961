//! Owners of runs, and the cutting and joining of runs.

use core::fmt;
use core::mem::ManuallyDrop;
use core::ptr::{self, NonNull};

use super::alloc::{Allocator, Held};
use super::meta::{Client, Holder, Owned, Owner};
use super::{Frames, HoldError};
use crate::base::extent::Extent;
use crate::platform::{Native, Platform};
use crate::{Bytes, FrameCount, PhysAddr, PhysRange};

/// The only owner of one or more contiguous frames, which it frees on drop.
///
/// Holding one proves that no other allocation overlaps them. It does not prove that they are mapped,
/// or that no page table still refers to them. Its methods take bounded time, and an interrupt handler
/// may call them.
///
/// It cannot be copied, or outlive its allocator:
///
/// ```compile_fail,E0505
/// # use framewright::{Frames, platform::Hosted};
/// let frames = Frames::<Hosted>::new();
/// let run = frames.alloc();
/// drop(frames);
/// drop(run);
/// ```
#[must_use = "a run is freed when it is dropped"]
pub struct Run<'a, P: Platform = Native> {
    pub(super) owner: &'a Frames<P>,
    start: PhysAddr,
    frames: FrameCount,
}

impl<'a, P: Platform> Run<'a, P> {
    /// The run is held, cannot move, and this reference to it has no other owner.
    #[inline]
    pub(super) fn new(owner: &'a Frames<P>, start: PhysAddr, frames: FrameCount) -> Self {
        Self { owner, start, frames }
    }

    #[cfg(target_has_atomic = "8")]
    pub(crate) fn is_from(&self, frames: &Frames<P>) -> bool {
        ptr::eq(self.owner, frames)
    }

    /// The address of its first frame.
    #[inline]
    #[must_use]
    pub fn start(&self) -> PhysAddr {
        self.start
    }

    /// Its length.
    #[inline]
    #[must_use]
    pub fn frames(&self) -> FrameCount {
        self.frames
    }

    /// Its addresses.
    #[inline]
    #[must_use]
    pub fn range(&self) -> PhysRange {
        PhysRange::at(self.start, self.frames.get() * Bytes::of(P::FRAME_SIZE))
    }

    /// Its bytes in the direct map; `None` if it reaches above the mapped ceiling.
    #[must_use]
    pub fn as_ptr(&self) -> Option<NonNull<[u8]>> {
        let range = self.range();
        let mapped = Frames::<P>::SHIFT.floor(range.end()) <= self.owner.zones_ref().ceiling();
        let start = self.owner.to_virt(self.start).filter(|_| mapped)?;
        Some(NonNull::slice_from_raw_parts(start, range.size().get() as usize))
    }

    /// Keeps the run allocated and returns its address, for a page table, [`Frames::free`] or
    /// [`Frames::run_from_raw`].
    #[inline]
    #[must_use = "the run leaks without its address"]
    pub fn into_raw(self) -> PhysAddr {
        ManuallyDrop::new(self).start
    }

    /// Cuts the run into its first `at` frames and the rest.
    ///
    /// # Errors
    ///
    /// Gives the run back if either part would be empty.
    pub fn split(self, at: impl Into<FrameCount>) -> Result<(Self, Self), Self> {
        let (allocator, frames, at) = (self.owner, self.frames, at.into());
        // SAFETY: this is the only owner, and it becomes the two parts.
        let Ok(second) = (unsafe { allocator.split(self.start, frames, at) }) else {
            return Err(self);
        };
        Ok((Self::new(allocator, self.into_raw(), at), Self::new(allocator, second, frames - at)))
    }

    /// Joins the run and one that touches it, on either side.
    ///
    /// # Errors
    ///
    /// Gives both back if they do not touch, are from different allocators, or meet as [`Frames::claim`] does not allow.
    pub fn merge(self, other: Self) -> Result<Self, (Self, Self)> {
        let (allocator, frames) = (self.owner, self.frames + other.frames);
        let (low, high) = if self.start < other.start { (&self, &other) } else { (&other, &self) };
        let touches = ptr::eq(allocator, other.owner)
            && low.range().end() == high.start
            && allocator.zones_ref().may_join(Frames::<P>::SHIFT.floor(high.start));
        // SAFETY: each is the only owner of its run, and the two become one.
        let find = |run: &Self| unsafe { allocator.find_alone(run.start, run.frames) }.ok();
        let Some(((first, holder), (second, _))) =
            touches.then(|| find(low).zip(find(high))).flatten()
        else {
            return Err((self, other));
        };
        // SAFETY: both owners are consumed.
        let whole = unsafe { Owned::new(Extent::at(first.start, frames.to_usize()), false) };
        allocator.zones_ref().label(&whole, holder, second.start);
        let start = self.into_raw().min(other.into_raw());
        Ok(Self::new(allocator, start, frames))
    }
}

impl<P: Platform> Drop for Run<'_, P> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the reference was this owner's.
        let _ = unsafe { self.owner.give_up(self.start, self.frames.get(), true) };
    }
}

impl<P: Platform> fmt::Debug for Run<'_, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Run").field(&self.range()).finish()
    }
}

/// Zeroed memory that a device can reach, with both its addresses. Made by
/// [`Request::alloc_dma`](super::Request::alloc_dma), and freed on drop: stop the device first.
///
/// Where devices do not snoop the CPU's caches, cleaning and invalidating them is the driver's job.
/// Its methods take constant time, and an interrupt handler may call them.
#[must_use = "the memory is freed when this is dropped"]
pub struct Dma<'a, P: Platform = Native>(pub(super) Run<'a, P>);

impl<'a, P: Platform> Dma<'a, P> {
    /// The address to give the device.
    #[must_use]
    pub fn start(&self) -> PhysAddr {
        self.0.start
    }

    /// The same bytes, for the CPU.
    #[must_use]
    pub fn as_ptr(&self) -> NonNull<[u8]> {
        // SAFETY: the run was below the mapped ceiling, which never falls, and no frame at the null
        // pointer is handed out.
        unsafe { self.0.as_ptr().unwrap_unchecked() }
    }

    /// Its frames.
    pub fn into_run(self) -> Run<'a, P> {
        self.0
    }
}

impl<P: Platform> fmt::Debug for Dma<'_, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Dma").field(&self.0.range()).finish()
    }
}

impl<P: Platform> Frames<P> {
    /// Gives an owner back to a run that is held as a plain address. A movable frame stops being so.
    ///
    /// Takes bounded time. An interrupt handler may call it.
    ///
    /// # Errors
    ///
    /// If no such run is held, it has other holders, or compaction is moving it.
    ///
    /// # Safety
    ///
    /// The caller holds the run as a plain address, and from now on only through the result.
    pub unsafe fn run_from_raw(
        &self,
        start: PhysAddr,
        frames: impl Into<FrameCount>,
    ) -> Result<Run<'_, P>, HoldError> {
        let frames = frames.into();
        // SAFETY: the caller holds the run.
        unsafe { self.pin(start, frames, true) }.map(|()| Run::new(self, start, frames))
    }

    /// Cuts the run of `frames` at `start` into its first `at` frames and the rest, which are then
    /// freed apart. Returns the address of the rest.
    ///
    /// Takes bounded time. An interrupt handler may call it.
    ///
    /// # Errors
    ///
    /// If no such run is held, it has other holders, or either part would be empty.
    ///
    /// # Safety
    ///
    /// The caller holds the run as a plain address.
    pub unsafe fn split(
        &self,
        start: PhysAddr,
        frames: impl Into<FrameCount>,
        at: impl Into<FrameCount>,
    ) -> Result<PhysAddr, HoldError> {
        let (frames, at) = (frames.into(), at.into().to_usize());
        // SAFETY: the caller holds the run.
        let (held, holder) = unsafe { self.find_alone(start, frames) }?;
        (1..frames.to_usize()).contains(&at).then_some(()).ok_or(HoldError::EmptyPart)?;
        // SAFETY: the caller is its only holder, and keeps both parts.
        let mut run = unsafe { Owned::new(held.extent(), false) };
        self.zones_ref().cut(&mut run, held.start + at, holder).hand_out();
        Ok(Self::SHIFT.address(held.start + at))
    }

    /// Checks a run that is to be marked anew, and so must have one holder and no entry in a side table.
    ///
    /// # Safety
    ///
    /// If a run does start there, the caller has a reference to it.
    pub(super) unsafe fn find_alone(
        &self,
        start: PhysAddr,
        frames: FrameCount,
    ) -> Result<(Held, Holder), HoldError> {
        let held = self.zones_ref().find(start, Some(frames.to_usize()), Client::Kernel);
        let held = held.map_err(|kind| self.refuse(HoldError::Misuse(kind.at(start.get()))))?;
        // SAFETY: the caller holds the run.
        let holder = Some(unsafe { held.holder() })
            .filter(|it| it.references() == 1)
            .ok_or(HoldError::Shared)?;
        if holder.owner() == Owner::Fixed {
            self.allocator.narrow(held, holder);
        }
        Ok((held, holder))
    }

    /// Checks a run that is to get an owner, and keeps compaction off it.
    ///
    /// # Safety
    ///
    /// If a run does start there, the caller has a reference to it.
    pub(super) unsafe fn pin(
        &self,
        start: PhysAddr,
        frames: FrameCount,
        alone: bool,
    ) -> Result<(), HoldError> {
        let pin = |old: Holder| {
            if alone && old.references() > 1 {
                Err(HoldError::Shared)
            } else {
                Ok(old.with_owner(Owner::Fixed))
            }
        };
        // SAFETY: the caller has that reference.
        unsafe { self.change_holder(start, Some(frames.to_usize()), &pin) }
    }

    /// Changes the holder of a run of the kernel's, unless compaction is moving it.
    ///
    /// # Safety
    ///
    /// As for `pin`.
    pub(super) unsafe fn change_holder(
        &self,
        start: PhysAddr,
        frames: Option<usize>,
        change: &dyn Fn(Holder) -> Result<Holder, HoldError>,
    ) -> Result<(), HoldError> {
        let change = |old: Holder| {
            if old.owner() == Owner::Moving { Err(HoldError::Moving) } else { change(old) }
        };
        // SAFETY: the caller has a reference.
        unsafe { self.allocator.change(start, frames, &change, Allocator::widen) }
            .map(drop)
            .map_err(|it| self.refuse(it))
    }

    /// Counts an error if it is a misuse.
    #[cold]
    fn refuse(&self, error: HoldError) -> HoldError {
        if let HoldError::Misuse(misuse) = error {
            self.allocator.note(misuse);
        }
        error
    }
}
