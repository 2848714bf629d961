//! Frees many short runs to their pools, locking each zone once.
#![forbid(unsafe_code)]

use core::mem::take;

use super::zones::Zones;
use crate::base::extent::{Extent, Frame};
use crate::frames::meta::Section;
use crate::frames::zone::Pool;
use crate::platform::Platform;

/// Runs of one length that have no record any more. Each lies within one block.
pub(super) struct Batch<'a, T, F> {
    pub(super) runs: &'a mut [T],
    pub(super) start_of: F,
    pub(super) frames: u64,
}

impl<T: Copy, F: Fn(&T) -> Frame> Batch<'_, T, F> {
    /// `mixed` says that the runs are likely to come from several zones, in no order.
    #[inline(always)]
    pub(super) fn free<P: Platform>(mut self, zones: &Zones<P>, mut mixed: bool) {
        while let Some(section) =
            self.runs.last().and_then(|it| zones.section_at((self.start_of)(it)))
        {
            let zone = zones.zone_of(section);
            // One pass usually leaves the runs of just one more zone.
            let outside = if take(&mut mixed) { self.set_aside(zone.extent()) } else { 0 };
            let others = zone.with_pool(
                #[inline(always)]
                |pool| self.free_in_zone(zones, pool, section, outside),
            );
            self.runs = &mut take(&mut self.runs)[..others];
        }
    }

    /// Moves the runs that are outside `extent` to the front, and counts them. It does not branch on which they
    /// are, since the CPU could not predict that.
    #[inline(always)]
    fn set_aside(&mut self, extent: Extent) -> usize {
        let (runs, mut outside) = (&mut *self.runs, 0);
        for index in 0..runs.len() {
            let (run, place) = (runs[index], outside.min(index));
            (runs[index], runs[place]) = (runs[place], run);
            outside +=
                usize::from((self.start_of)(&run).0.wrapping_sub(extent.start.0) >= extent.len());
        }
        outside
    }

    /// Frees the runs that are in the zone of `section`, which the first `outside` are not. Moves the others to
    /// the front, and counts them.
    #[inline(always)]
    fn free_in_zone<'z, P: Platform>(
        &mut self,
        zones: &'z Zones<P>,
        pool: &mut Pool<'_>,
        mut section: &'z Section,
        outside: usize,
    ) -> usize {
        let (key, mut next, mut others) = (section.key(), outside, outside);
        while let Some(first) = self.runs.get(next).map(&self.start_of) {
            if !section.contains(first) {
                match zones.section_at(first).filter(|it| it.key() == key) {
                    Some(alike) => section = alike,
                    None => {
                        (self.runs[others], next, others) = (self.runs[next], next + 1, others + 1)
                    }
                }
            } else if self.frames == 1 {
                next += pool.free_singles(section, &self.runs[next..], &self.start_of);
            } else {
                pool.free_short(section, Extent::at(first, self.frames));
                next += 1;
            }
        }
        others
    }
}
