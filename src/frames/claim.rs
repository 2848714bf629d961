//! Claims of a fixed range.

use super::alloc::Context;
use super::meta::{BLOCK, Holder, Lifetime, Owner};
use super::zone::Constraints;
use super::{ClaimError, Frames, Run};
use crate::base::extent::Frame;
use crate::platform::Platform;
use crate::{FrameCount, PhysAddr, PhysRange};

impl<P: Platform> Frames<P> {
    /// Allocates every frame that `range` touches, such as the page where other CPUs start. Having no
    /// alternative, it may take frames that count toward the emergency reserve.
    ///
    /// Takes time in the blocks of the range, and drains the caches if that is what it takes. An
    /// interrupt handler may call it.
    ///
    /// # Errors
    ///
    /// If part of the range is not managed, if its node or capabilities change inside a 512-frame block, or else if part of it is in use. Nothing changes.
    pub fn claim(&self, range: PhysRange) -> Result<Run<'_, P>, ClaimError> {
        let (zones, run) = (self.zones_ref(), Self::SHIFT.outward(range));
        // A range above the last frame that can be numbered has no frames either.
        let unmanaged = if range.size().get() == 0 || run.is_empty() {
            Some(PhysAddr::new(range.start().get() & !(P::FRAME_SIZE as u64 - 1)))
        } else {
            zones.first_hole(run).map(|it| Self::SHIFT.address(it.start))
        };
        if let Some(address) = unmanaged {
            return Err(ClaimError::NotManaged { address });
        }
        let mut seams = zones.pieces(run, Frame::END.0).skip(1).map(|(_, piece)| piece.start);
        if let Some(seam) = seams.find(|&it| !zones.may_join(it)) {
            return Err(ClaimError::TwoKinds { address: Self::SHIFT.address(seam) });
        }
        let placed = Context::placed(Holder::of(Owner::Fixed), Lifetime::Unmovable, true);
        let context = Context { wanted: Constraints::anywhere(run.len()), ..placed };
        let alloc = || self.allocator.alloc_exact(run, &context);
        let outcome = alloc().or_else(|_| {
            self.restore_within(run, &context, &mut || false);
            self.with_all_drained(alloc)
        });
        let taken =
            outcome.map_err(|busy| ClaimError::Busy { address: Self::SHIFT.address(busy) })?;
        let start = self.hand_out_as_it_is(taken);
        #[cfg(feature = "debug")]
        self.allocator.note_holder(start, run.len());
        Ok(Run::new(self, start, FrameCount::from_usize(run.len())))
    }

    /// Whether any part of `range` is RAM that this allocator hands out, free or not.
    ///
    /// Takes time in the 512-frame blocks of the range. An interrupt handler may call it.
    #[must_use]
    pub fn manages(&self, range: PhysRange) -> bool {
        range.size().get() != 0
            && self.zones_ref().pieces(Self::SHIFT.outward(range), BLOCK).next().is_some()
    }
}
