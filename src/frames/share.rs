//! Reference counts. They are kept in a run's descriptor or in a side table, and change without a lock.

use core::fmt;
use core::ptr::NonNull;

use super::meta::{Client, Holder};
use super::{Frames, HoldError, Run};
use crate::platform::{Native, Platform};
use crate::sync::{Ordering, compare_and_swap};
use crate::{FrameCount, Misuse, MisuseKind, PhysAddr, PhysRange};

/// One reference to a run, which is freed when the last is dropped. Made by [`Run::into_shared`].
///
/// Its methods take bounded time, but for a [share](Frames::share) that needs a side table. An interrupt handler may call them.
#[must_use = "the reference is given up when it is dropped"]
pub struct SharedRun<'a, P: Platform = Native>(Run<'a, P>);

impl<'a, P: Platform> SharedRun<'a, P> {
    /// Makes another reference.
    ///
    /// # Errors
    ///
    /// [`HoldError::TooManyHolders`] or [`HoldError::NoMemory`].
    pub fn share(&self) -> Result<Self, HoldError> {
        let Self(run) = self;
        // SAFETY: this reference keeps the run, and the new one gets an owner.
        unsafe { run.owner.share(run.start()) }?;
        Ok(Self(Run::new(run.owner, run.start(), run.frames())))
    }

    #[cfg(target_has_atomic = "8")]
    pub(crate) fn is_from(&self, frames: &Frames<P>) -> bool {
        self.0.is_from(frames)
    }

    /// Whether this is the only reference, so that copy-on-write need not copy.
    #[must_use]
    pub fn is_unique(&self) -> bool {
        self.0.owner.holders(self.start()) == Ok(1)
    }

    /// Turns the only reference into the run's owner.
    ///
    /// # Errors
    ///
    /// Gives the reference back if there are others.
    pub fn into_unique(self) -> Result<Run<'a, P>, Self> {
        if self.is_unique() { Ok(self.0) } else { Err(self) }
    }

    /// The address of the first frame.
    #[must_use]
    pub fn start(&self) -> PhysAddr {
        self.0.start()
    }

    /// The run's length.
    #[must_use]
    pub fn frames(&self) -> FrameCount {
        self.0.frames()
    }

    /// The run's addresses.
    #[must_use]
    pub fn range(&self) -> PhysRange {
        self.0.range()
    }

    /// As [`Run::as_ptr`].
    #[must_use]
    pub fn as_ptr(&self) -> Option<NonNull<[u8]>> {
        self.0.as_ptr()
    }

    /// Keeps the reference as a plain address, for a page table. [`Frames::free`] gives it up.
    #[must_use = "the run leaks without its address"]
    pub fn into_raw(self) -> PhysAddr {
        self.0.into_raw()
    }
}

impl<P: Platform> fmt::Debug for SharedRun<'_, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SharedRun").field(&self.range()).finish()
    }
}

impl<'a, P: Platform> Run<'a, P> {
    /// Makes this the first of any number of references to the run.
    pub fn into_shared(self) -> SharedRun<'a, P> {
        SharedRun(self)
    }
}

/// Shares and frees single frames, and looks a block up only when that is not the last one.
#[cfg(target_has_atomic = "8")]
pub(crate) struct Recounter<'a, P: Platform> {
    frames: &'a Frames<P>,
    /// A block's number and its record, which stays while any of its frames is held.
    last: Option<(usize, super::meta::BlockRef)>,
}

#[cfg(target_has_atomic = "8")]
impl<P: Platform> Recounter<'_, P> {
    /// Returns whether the descriptor had room for the change, and the frame still has a holder.
    #[inline]
    fn count(&mut self, start: PhysAddr, change: i8) -> bool {
        let frame = Frames::<P>::SHIFT.floor(start);
        let number = frame.0 / super::meta::BLOCK;
        let block = match self.last {
            Some((last, block)) if last == number => block,
            _ => {
                crate::base::hint::cold_path();
                let Some(block) = self.frames.zones_ref().table.first_record(frame) else {
                    return false;
                };
                self.last.insert((number, block)).1
            }
        };
        let old = block.descriptor(frame.offset());
        old.counted(change).is_some_and(|new| block.replace::<P>(frame.offset(), old, new))
    }

    /// # Safety
    ///
    /// As for [`Frames::share`], and the caller has held the frame since before this value was made.
    #[inline(always)]
    pub(crate) unsafe fn share(&mut self, start: PhysAddr) -> bool {
        #[cold]
        #[inline(never)]
        unsafe fn share<P: Platform>(frames: &Frames<P>, start: PhysAddr) -> bool {
            // SAFETY: the caller has a reference.
            unsafe { frames.share(start) }.is_ok()
        }
        // SAFETY: the caller's reference keeps the frame held, and `count` has added none.
        self.count(start, 1) || unsafe { share(self.frames, start) }
    }

    /// # Safety
    ///
    /// As for [`Frames::free`], and the caller has held the frame since before this value was made.
    #[inline(always)]
    pub(crate) unsafe fn free(&mut self, start: PhysAddr) {
        #[inline(never)]
        unsafe fn free<P: Platform>(frames: &Frames<P>, start: PhysAddr) {
            // SAFETY: the caller gives its reference up. A refusal has been reported.
            let _ = unsafe { frames.give_up(start, 1, true) };
        }
        if !self.count(start, -1) {
            // SAFETY: `count` changed nothing, so the caller's reference is given up only here.
            unsafe { free(self.frames, start) };
        }
    }
}

impl<P: Platform> Frames<P> {
    /// Adds a reference to the run at `start`, as `fork` does for each page-table entry. Each one is
    /// given up by [`free`](Self::free). A movable frame stays put while it is shared.
    ///
    /// Like `Arc::clone`, it is one atomic operation. It takes a lock only when the count moves to a side table: at the
    /// 17th holder, or at the second for most [purposes](super::Request::purpose). Such a table may cost a request for a frame. An
    /// interrupt handler may call it.
    ///
    /// # Errors
    ///
    /// If no run starts there, compaction is moving it, or the count would overflow or finds no room.
    ///
    /// # Safety
    ///
    /// The caller holds a reference to the run, as a plain address or a [`SharedRun`].
    #[inline]
    pub unsafe fn share(&self, start: PhysAddr) -> Result<(), HoldError> {
        let frame = Self::SHIFT.exact(start);
        if let Some(block) = self.zones_ref().table.first_record(frame)
            && let old = block.descriptor(frame.offset())
            && let Some(new) = old.counted(1)
            // It orders nothing, since the caller holds the run already.
            && compare_and_swap::<P, _>(block.byte(frame.offset()), old.0, new.0, Ordering::Relaxed).is_ok()
        {
            return Ok(());
        }
        let more = |old: Holder| match old.references() {
            Holder::MOST => Err(HoldError::TooManyHolders),
            references => Ok(old.with_references(references + 1)),
        };
        // SAFETY: the caller has a reference.
        unsafe { self.change_holder(start, None, &more) }
    }

    /// For the references to many frames, of which neighbours mostly lie in one block.
    #[cfg(target_has_atomic = "8")]
    #[inline]
    pub(crate) fn recounter(&self) -> Recounter<'_, P> {
        Recounter { frames: self, last: None }
    }

    /// How many references the run at `start` has. If the caller has one, 1 means that it is the only
    /// holder, and stays so until it shares the run.
    ///
    /// Takes bounded time. An interrupt handler may call it.
    ///
    /// # Errors
    ///
    /// What a free of that address would be. It is not counted as a misuse.
    pub fn holders(&self, start: PhysAddr) -> Result<u32, Misuse> {
        let holder = self.zones_ref().find(start, None, Client::Kernel).and_then(|held| {
            let holder = self.zones_ref().holder_of(held).ok_or(MisuseKind::Double)?;
            holder.owner().admits(Client::Kernel).map(|()| holder)
        });
        holder.map(Holder::references).map_err(|kind| kind.at(start.get()))
    }

    /// Gives an owner to one reference that is held as a plain address. A movable frame stops being so.
    ///
    /// Takes bounded time. An interrupt handler may call it.
    ///
    /// # Errors
    ///
    /// If no such run is held, compaction is moving it, or its count finds no room.
    ///
    /// # Safety
    ///
    /// The caller holds that reference, and from now on only through the result.
    pub unsafe fn shared_from_raw(
        &self,
        start: PhysAddr,
        frames: impl Into<FrameCount>,
    ) -> Result<SharedRun<'_, P>, HoldError> {
        let frames = frames.into();
        // SAFETY: the caller has that reference.
        unsafe { self.pin(start, frames, false) }.map(|()| SharedRun(Run::new(self, start, frames)))
    }
}
