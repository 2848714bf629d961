//! The slow, complete view of free memory: every free range in address order, and taking any one.
//!
//! A lock is held for one block at a time, so what a walk finds may be gone when it is taken.
#![forbid(unsafe_code)]

use core::ops::ControlFlow;

use super::Frames;
use super::descriptor::{Kind, Lifetime};
use super::free_map::FreeMap;
use super::table::{Stretch, Zone};
use crate::extent::{Extent, Frame};
use crate::platform::Platform;

impl<P: Platform> Frames<P> {
    /// Shows `visit` the free ranges in `within` of the zones that `admits`. A range is shown again
    /// each time it is found to go on, also into a zone of the same kin.
    pub(super) fn walk_free<B>(
        &self,
        within: Extent,
        admits: &dyn Fn(&Zone) -> bool,
        visit: &mut dyn FnMut(&Zone, Extent) -> ControlFlow<B>,
    ) -> ControlFlow<B> {
        let (mut joined, mut last) = (Extent::default(), None::<&Zone>);
        for (stretch, part) in self.parts(within).filter(|(stretch, _)| admits(stretch.zone())) {
            let zone = stretch.zone();
            if !last.replace(zone).is_some_and(|last| last.key.is_kin(zone.key)) {
                joined = Extent::default();
            }
            Self::walk_stretch(stretch, part, &mut |free| {
                let goes_on = !joined.is_empty() && joined.end == free.start;
                joined = if goes_on { Extent::new(joined.start, free.end) } else { free };
                visit(zone, joined)
            })?;
        }
        ControlFlow::Continue(())
    }

    fn walk_stretch<B>(
        stretch: &Stretch,
        part: Extent,
        visit: &mut impl FnMut(Extent) -> ControlFlow<B>,
    ) -> ControlFlow<B> {
        let mut at = part.start.block().start;
        while at < part.end && stretch.zone().free.get() > 0 {
            let kind = stretch.kind(at);
            if !kind.is_free() && !kind.is(Kind::BROKEN) {
                at = at.block().end;
                continue;
            }
            let (run, map) = stretch.zone().lock::<P, _>(|pool| {
                let block = stretch.block_of(at);
                if pool.kind(block).is_free() {
                    (pool.run_at(stretch, pool.head_of_run(stretch, block)), FreeMap::EMPTY)
                } else {
                    (Extent::default(), pool.free_map(stretch, at))
                }
            });
            let holes =
                map.holes().map(|hole| Extent::at(at + hole.start.into(), hole.len().into()));
            for free in holes.chain([Extent::new(at, run.end)]).map(|free| free.clip(part)) {
                if !free.is_empty() {
                    visit(free)?;
                }
            }
            at = run.end.max(at.block().end);
        }
        ControlFlow::Continue(())
    }

    /// Takes all of `extent`, which lies in stretches, or nothing. Returns whether it is clean, or
    /// the first frame that was not to be had.
    pub(super) fn take_exact(
        &self,
        extent: Extent,
        lifetime: Lifetime,
        critical: bool,
    ) -> Result<bool, Frame> {
        let mut clean = true;
        for (stretch, part) in self.parts(extent) {
            let taken = stretch.zone().lock::<P, _>(|pool| match pool.first_taken(stretch, part) {
                Some(busy) => Err(busy),
                None if pool.zone.spare(critical) < part.len() => Err(part.start),
                None => Ok(pool.take_extent(stretch, part, lifetime)),
            });
            clean &=
                taken.inspect_err(|_| self.give_exact(Extent::new(extent.start, part.start)))?;
        }
        Ok(clean)
    }

    /// Returns taken frames, whose record is erased, to their pools.
    pub(super) fn give_exact(&self, extent: Extent) {
        for (stretch, part) in self.parts(extent) {
            stretch.zone().lock::<P, _>(|pool| pool.give_extent(stretch, part));
        }
    }
}
