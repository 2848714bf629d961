//! Frees many short runs to their pools, locking each zone once.
#![forbid(unsafe_code)]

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
    pub(super) fn free<P: Platform>(mut self, zones: &Zones<P>, mixed: bool) {
        while let Some(section) =
            self.runs.first().and_then(|it| zones.section_at((self.start_of)(it)))
        {
            let zone = zones.zone_of(section);
            if mixed {
                self.bring_forward(zone.extent());
            }
            let others = zone.with_pool(|pool| self.free_in_zone(zones, pool, section));
            self.runs = &mut core::mem::take(&mut self.runs)[..others];
        }
    }

    /// Puts the runs in `extent` before the others. It does not branch on which they are, so the loop that
    /// frees them has only one branch to mispredict.
    #[inline(always)]
    fn bring_forward(&mut self, extent: Extent) {
        let mut inside = 0;
        for index in 0..self.runs.len() {
            let is_inside =
                (self.start_of)(&self.runs[index]).0.wrapping_sub(extent.start.0) < extent.len();
            self.runs.swap(inside, index);
            inside += usize::from(is_inside);
        }
    }

    /// Frees the runs that are in the zone of `section`. Moves the others to the front, and counts them.
    #[inline(always)]
    fn free_in_zone<'z, P: Platform>(
        &mut self,
        zones: &'z Zones<P>,
        pool: &mut Pool<'_>,
        mut section: &'z Section,
    ) -> usize {
        let (key, mut next, mut others) = (section.key(), 0, 0);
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
