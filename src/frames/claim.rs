//! Claims of a fixed range.
#![forbid(unsafe_code)]

use super::descriptor::{Holding, Kind, Lifetime, State};
use super::{ClaimError, Frames, Run};
use crate::extent::{Extent, Frame};
use crate::platform::Platform;
use crate::{FrameCount, PhysRange};

impl<P: Platform> Frames<P> {
    /// Allocates every frame that `range` touches, such as the page where other CPUs start. Having no
    /// alternative, it may take frames that count toward the emergency reserve.
    ///
    /// Takes time in the blocks of the range, and drains the caches if that is what it takes. An
    /// interrupt handler may call it.
    ///
    /// # Errors
    ///
    /// If part of the range is not managed, or else if part of it is in use. Nothing changes.
    pub fn claim(&self, range: PhysRange) -> Result<Run<'_, P>, ClaimError> {
        let (extent, address) = (Self::GRAIN.outward(range), |frame| Self::GRAIN.address(frame));
        let unmanaged =
            if range.size().get() == 0 { Some(extent.start) } else { self.first_unmanaged(extent) };
        if let Some(frame) = unmanaged {
            return Err(ClaimError::NotManaged { address: address(frame) });
        }
        let take = || self.take_exact(extent, Lifetime::Unmovable, true);
        let taken = take().or_else(|_| {
            if P::may_block() {
                self.restore(extent, &|_| true, u64::MAX);
            }
            self.with_caches_drained(take)
        });
        taken.map_err(|busy| ClaimError::Busy { address: address(busy) })?;
        self.record(extent.start, Holding::sole(State::RUN, extent.len()));
        let run = Run::new(self, address(extent.start), FrameCount::new(extent.len()));
        self.note_taken(extent.len());
        Ok(run)
    }

    fn first_unmanaged(&self, extent: Extent) -> Option<Frame> {
        let mut expected = extent.start;
        for (stretch, part) in self.parts(extent) {
            if part.start != expected {
                break;
            }
            let absent = part.by_block().find_map(|piece| match stretch.kind(piece.start) {
                kind if kind.is(Kind::ABSENT) => Some(piece.start),
                kind if kind.is(Kind::BROKEN) => {
                    piece.frames().find(|&it| stretch.peek(it) == State::ABSENT)
                }
                _ => None,
            });
            if absent.is_some() {
                return absent;
            }
            expected = part.end;
        }
        (expected < extent.end).then_some(expected)
    }
}
