//! Chooses where to carve metadata: where it spoils the fewest huge pages, and then the highest.
#![forbid(unsafe_code)]

use core::cmp::Reverse;

use crate::base::extent::{Extent, Frame, FrameShift};
use crate::frames::alloc::{Allocator, Context, Walk, Zones};
use crate::frames::meta::{Holder, Lifetime, Owned, ZoneKey};
use crate::platform::Platform;
use crate::{GIB, MIB};

/// What is bad about a place, the worst first: it is in the first MiB; how much of 1 GiB pages and of 2 MiB
/// pages it spoils; how scarce its capabilities are; how low it lies.
type Cost = (bool, usize, usize, u8, Reverse<Frame>);

pub(crate) struct Placement {
    shift: FrameShift,
    frames: usize,
    /// Frames that must not be written.
    avoided: [Extent; 3],
    ceiling: Frame,
    /// The last range that was offered, which may yet go on.
    pending: (Extent, ZoneKey),
    best: Option<Cost>,
    /// The longest range that was offered.
    pub(super) longest: usize,
}

impl Placement {
    pub(crate) fn new<P: Platform>(zones: &Zones<P>, frames: usize, avoided: [Extent; 3]) -> Self {
        let (ceiling, pending) = (zones.ceiling(), (Extent::EMPTY, ZoneKey::NONE));
        Self { shift: Zones::<P>::SHIFT, frames, avoided, ceiling, pending, best: None, longest: 0 }
    }

    /// Takes free ranges in ascending order, and joins those that touch or overlap.
    pub(super) fn offer(&mut self, free: Extent, key: ZoneKey) {
        let (last, last_key) = self.pending;
        let goes_on = free.start <= last.end && key.is_alike(last_key);
        self.pending = (if goes_on { last.hull(free) } else { free }, key);
        if !goes_on {
            self.consider(last, last_key);
        }
    }

    /// Considers both ends of each mapped part of `free` that lies between the avoided frames.
    fn consider(&mut self, free: Extent, key: ZoneKey) {
        let room = free.below(self.ceiling);
        for start in self.avoided.map(|avoided| avoided.end).into_iter().chain([room.start]) {
            let later = self.avoided.iter().filter(|it| !it.is_empty() && it.end > start);
            let end = later.fold(room.end, |end, avoided| end.min(avoided.start));
            let part = Extent::new(start, end);
            if room.contains(start) {
                self.longest = self.longest.max(part.len());
                if part.len() >= self.frames {
                    self.weigh(part.start, free, key);
                    self.weigh(part.end - self.frames, free, key);
                }
            }
        }
    }

    fn weigh(&mut self, start: Frame, free: Extent, key: ZoneKey) {
        // The pages of a size that the place touches, among those that lie wholly in `free`.
        let spoiled = |bytes: u64| {
            let page = (bytes >> self.shift.bits()) as usize;
            let floor = |it: Frame| Frame(it.0 & !(page - 1));
            let whole = Extent::new(floor(free.start + (page - 1)), floor(free.end));
            Extent::new(floor(start), floor(start + self.frames + (page - 1))).clip(whole).len()
        };
        let low = self.shift.address(start) < MIB.into();
        let cost =
            (low, spoiled(GIB.get()), spoiled(2 * MIB.get()), key.scarcity(), Reverse(start));
        self.best = Some(self.best.map_or(cost, |best| best.min(cost)));
    }

    pub(super) fn best(&mut self) -> Option<Extent> {
        self.offer(Extent::EMPTY, ZoneKey::NONE);
        self.best.map(|(.., Reverse(start))| Extent::at(start, self.frames))
    }

    /// Drains the caches, offers every free extent of the zones, and allocates the best place.
    pub(crate) fn alloc_in<P: Platform>(
        &mut self,
        allocator: &Allocator<P>,
        holder: Holder,
    ) -> Option<Owned> {
        let (zones, frames) = (allocator.zones(), self.frames);
        allocator.drain();
        let has_spare = |key| zones.zone(key).is_some_and(|it| it.counts().spare(false) >= frames);
        let context = Context::placed(holder, Lifetime::Unmovable, false);
        // Another CPU may take the place between the walk and the allocation.
        for _ in 0..8 {
            self.best = None;
            Walk::new(zones, Extent::ALL).only(&has_spare).until(&mut |key, free| {
                self.offer(free, key);
                false
            });
            if let Ok(run) = zones.alloc_exact(self.best()?, &context) {
                return Some(run);
            }
        }
        None
    }
}
