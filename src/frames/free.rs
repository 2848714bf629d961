//! Checked frees (invariant 5).

use super::Frames;
use super::alloc::Checked;
use super::meta::Client;
use crate::base::hint::cold_path;
use crate::platform::Platform;
use crate::{FrameCount, Misuse, PhysAddr};

impl<P: Platform> Frames<P> {
    /// Frees the run of `frames` at `start`, or gives up one reference to it if it is shared.
    ///
    /// Takes bounded time, plus a byte written for each 512 frames. While a
    /// [huge-page reserve](Self::set_huge_reserve) is short, a free of a run also tops that up. An interrupt handler may call it.
    ///
    /// # Errors
    ///
    /// If no such run is held: a double, foreign, interior or wrong-size free. Nothing changes, and the
    /// misuse is also counted and passed to the [hook](Self::on_misuse).
    ///
    /// # Safety
    ///
    /// If a run does start there, the caller holds it as a plain address and has finished with it. No
    /// TLB and no device can still reach it through that reference.
    #[inline(always)]
    pub unsafe fn free(
        &self,
        start: PhysAddr,
        frames: impl Into<FrameCount>,
    ) -> Result<(), Misuse> {
        // SAFETY: the caller gives its reference up.
        unsafe { self.give_up(start, frames.into().get(), false) }
            .map_err(|kind| kind.at(start.get()))
    }

    /// As `free`. If the caller `must_stop` for want of a way to return a refusal, only a hook lets it go on.
    ///
    /// # Safety
    ///
    /// As for `free`.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) unsafe fn give_up(
        &self,
        start: PhysAddr,
        frames: u64,
        must_stop: bool,
    ) -> Checked<()> {
        // SAFETY: the caller's reference is given up once: the fast path says if it has not done so.
        unsafe {
            if frames == 1 {
                if self.allocator.free_frame(start) {
                    return Ok(());
                }
                cold_path();
            }
            self.give_up_any(start, FrameCount::new(frames).to_usize(), must_stop)
        }
    }

    /// # Safety
    ///
    /// As for `free`.
    #[inline(never)]
    unsafe fn give_up_any(&self, start: PhysAddr, frames: usize, must_stop: bool) -> Checked<()> {
        // SAFETY: the caller gives its reference up.
        let outcome = unsafe { self.allocator.free(start, frames, Client::Kernel) };
        let misuse = |kind: crate::MisuseKind| match kind.at(start.get()) {
            #[cfg(feature = "debug")]
            misuse if kind == crate::MisuseKind::Double => self.zones_ref().explain(misuse),
            misuse => misuse,
        };
        match outcome.map_err(misuse) {
            Ok(()) => self.pressure.reserves.top_up(&self.allocator),
            Err(misuse) if must_stop => self.allocator.report(misuse),
            Err(misuse) => _ = self.allocator.note(misuse),
        }
        outcome
    }
}
