//! The large tier: plain runs of frames, whose lengths the frames' own descriptors keep.
//!
//! With `poison`, freed runs wait in a short quarantine, and are checked as they leave it.

use core::ptr::NonNull;

use crate::MisuseKind;
use crate::base::poison;
use crate::frames::{PageSource, ShrinkRequest};
use crate::platform::Platform;
use crate::slab::check_poison;
use crate::sync::Lock;

const QUARANTINE: usize = if poison::ENABLED { 16 } else { 0 };

/// The addresses and the frames of the runs in quarantine, the newest first.
pub(super) struct Large<P>(Lock<[Option<(usize, usize)>; QUARANTINE], P>);

impl<P: Platform> Large<P> {
    pub(super) const fn new() -> Self {
        Self(Lock::new([None; QUARANTINE]))
    }

    /// The frames of the live run at `address`.
    #[inline]
    pub(super) fn find(
        &self,
        pages: PageSource<'_, P>,
        address: usize,
    ) -> Result<usize, MisuseKind> {
        let holds = |&(start, frames): &(usize, usize)| {
            address.wrapping_sub(start) / P::FRAME_SIZE < frames
        };
        if poison::ENABLED && self.0.with(|runs| runs.iter().flatten().any(holds)) {
            return Err(MisuseKind::Double);
        }
        pages.run_len(address)
    }

    /// # Safety
    /// A live run of that many frames starts at `address`, and the user has finished with it.
    #[inline]
    pub(super) unsafe fn free(&self, pages: PageSource<'_, P>, address: usize, frames: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            poison::fill(NonNull::new_unchecked(pages.pointer(address)), frames * P::FRAME_SIZE);
            self.rotate(pages, Some((address, frames)));
        }
    }

    /// Moves the quarantine on by one place, and frees the run that falls out of it.
    ///
    /// # Safety
    /// `run` is a live run that is filled with the pattern, and that nothing uses.
    #[inline]
    unsafe fn rotate(&self, pages: PageSource<'_, P>, mut run: Option<(usize, usize)>) {
        if poison::ENABLED {
            self.0.with(|runs| runs.iter_mut().for_each(|place| core::mem::swap(place, &mut run)));
        }
        let Some((address, frames)) = run else { return };
        // SAFETY: the run was filled on its way in, and is now ours alone.
        unsafe {
            check_poison(
                pages,
                NonNull::new_unchecked(pages.pointer(address)),
                frames * P::FRAME_SIZE,
            );
            if let Err(kind) = pages.free_run(address, frames) {
                pages.report(kind.at(address as u64));
            }
        }
    }

    /// # Safety
    /// The runs in quarantine are from `pages`.
    pub(super) unsafe fn shrink(&self, pages: PageSource<'_, P>, request: ShrinkRequest) {
        let places = match request {
            ShrinkRequest::Drain => QUARANTINE,
            ShrinkRequest::Tick => QUARANTINE / 4,
            ShrinkRequest::DrainCpu(_) => 0,
        };
        // SAFETY: no run goes in.
        (0..places).for_each(|_| unsafe { self.rotate(pages, None) });
    }

    /// The bytes in quarantine.
    pub(super) fn waiting(&self) -> usize {
        self.0.with(|runs| runs.iter().flatten().map(|run| run.1 * P::FRAME_SIZE).sum())
    }
}
