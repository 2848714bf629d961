//! Checked frees (invariant 5).

use super::Frames;
use super::meta::{BLOCK, Client, State};
use crate::base::hint::cold_path;
use crate::base::poison;
use crate::platform::Platform;
use crate::{FrameCount, Misuse, MisuseKind, PhysAddr};

impl<P: Platform> Frames<P> {
    /// Frees the run of `frames` at `start`, or gives up one reference to it if it is shared.
    ///
    /// Takes bounded time, plus a byte written for each 512 frames. While a
    /// [huge-page reserve](Self::set_huge_reserve) is short, a free that no CPU's cache takes also tops
    /// that up. An interrupt handler may call it.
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
        let frames = frames.into().get();
        if frames == 1 {
            if self.allocator.caches().free_single(start, State::Unmovable) {
                return Ok(());
            }
            cold_path();
        }
        // SAFETY: the caller's promise.
        unsafe { self.free_any(start, frames) }.map_err(|kind| kind.at(start.get()))
    }

    /// # Safety
    ///
    /// As for `free`.
    #[inline(never)]
    unsafe fn free_any(&self, start: PhysAddr, frames: u64) -> Result<(), MisuseKind> {
        let is_freed = match frames {
            _ if !P::CPU_CACHES || poison::ENABLED => false,
            1 => false,
            ..BLOCK => self.allocator.caches().free_short(start, frames, State::Unmovable),
            _ => self.allocator.free_long(start, frames),
        };
        if !is_freed {
            // SAFETY: the caller's promise.
            let outcome = unsafe { self.allocator.free(start, frames, Client::Kernel) };
            outcome.inspect_err(|kind| self.allocator.report(kind.at(start.get())))?;
        }
        self.pressure.reserves.top_up(&self.allocator);
        Ok(())
    }
}
