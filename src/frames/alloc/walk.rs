//! The slow, complete view of free memory: every free extent, in address order.
//!
//! A lock is held for one block at a time, so what a walk finds may be gone by the time it is allocated.
#![forbid(unsafe_code)]

use super::zones::{Zone, Zones};
use crate::base::extent::{Extent, Frame};
use crate::frames::meta::{BLOCK, FreeMap, Kind, Section, ZoneKey};
use crate::frames::zone::Pool;
use crate::platform::Platform;

/// Says which frames of a split block count as free.
type View = fn(&mut Pool<'_>, &Section, Frame) -> FreeMap;

/// How many blocks the search for an error's longest run looks at, before it settles for an estimate.
const ESTIMATE_STEPS: u64 = 256;

pub(crate) struct Walk<'a, P> {
    zones: &'a Zones<P>,
    left: Extent,
    admits: &'a dyn Fn(ZoneKey) -> bool,
    view: View,
    /// How many more blocks or free runs it may look at.
    steps: u64,
}

impl<'a, P: Platform> Walk<'a, P> {
    /// A walk over the free frames in `within`.
    pub(crate) fn new(zones: &'a Zones<P>, within: Extent) -> Self {
        Self {
            zones,
            left: within,
            admits: &|_| true,
            view: |pool, it, at| pool.free_map(it, at),
            steps: u64::MAX,
        }
    }

    /// Leaves out the zones that `admits` does not.
    pub(crate) fn only(self, admits: &'a dyn Fn(ZoneKey) -> bool) -> Self {
        Self { admits, ..self }
    }

    pub(crate) fn viewing(self, view: View) -> Self {
        Self { view, ..self }
    }

    /// Shows `visit` each free extent until it returns `true`, and says whether it did. An extent is shown
    /// again, longer, each time it is found to go on; also into another zone, if that is alike.
    pub(crate) fn until(&mut self, visit: &mut dyn FnMut(ZoneKey, Extent) -> bool) -> bool {
        let (mut joined, mut last_key) = (Extent::EMPTY, None::<ZoneKey>);
        for (section, part) in self.zones.parts(self.left) {
            let (key, zone, mut at) =
                (section.key(), self.zones.zone_of(section), part.start.block().start);
            if !last_key.replace(key).is_some_and(|last| last.is_alike(key)) {
                joined = Extent::EMPTY;
            }
            let is_wanted = (self.admits)(key) && zone.counts().free.get() > 0;
            while at < part.end {
                let Some(steps) = self.steps.checked_sub(1) else { return false };
                let (kind, mut next) = (section.kind(at), at + BLOCK);
                self.steps = steps;
                if !is_wanted {
                    break;
                } else if kind.is_free() || kind == Kind::SPLIT {
                    let (map, mut from) = (self.look(zone, section, at, &mut next), 0);
                    while let Some(mut free) = map.next_extent(at, &mut from) {
                        // A run of whole blocks shows as one full map, and goes on to `next`.
                        if free.len() == BLOCK {
                            free.end = next;
                        }
                        free = free.clip(part);
                        if !free.is_empty() {
                            joined = Extent::new(
                                if joined.end == free.start && !joined.is_empty() {
                                    joined.start
                                } else {
                                    free.start
                                },
                                free.end,
                            );
                            if visit(key, joined) {
                                return true;
                            }
                        }
                    }
                }
                at = next;
            }
        }
        false
    }

    /// The free frames of the block at `base`. If it is in a run of whole ones, `next` moves to that run's end.
    #[inline(never)]
    fn look(&self, zone: &Zone<P>, section: &Section, base: Frame, next: &mut Frame) -> FreeMap {
        zone.with_pool(|pool| match pool.free_run_at(section, base) {
            Some(run) => {
                *next = run.end;
                FreeMap::FULL
            }
            None => (self.view)(pool, section, base),
        })
    }

    /// The frames of the longest free extent.
    pub(crate) fn longest(&mut self) -> u64 {
        let mut longest = 0;
        self.until(&mut |_, free| {
            longest = longest.max(free.len());
            false
        });
        longest
    }

    /// The longest free extent that can be found in bounded time. In a small memory it is the longest of
    /// all. In a large one, the bins say where else to look.
    pub(crate) fn longest_at_hand(zones: &'a Zones<P>) -> u64 {
        let mut walk = Self { steps: ESTIMATE_STEPS, ..Self::new(zones, Extent::ALL) };
        let mut longest = walk.longest();
        for zone in zones.zones().filter(|_| walk.steps == 0) {
            for place in zone.with_pool(|pool| pool.roomy_places()).into_iter().flatten() {
                let around = Extent::new(Frame(place.0.saturating_sub(BLOCK)), Frame::END);
                longest = longest.max(Self { steps: 8, ..Self::new(zones, around) }.longest());
            }
        }
        longest
    }
}
