//! Chooses where to carve metadata: where it spoils the fewest huge pages, and then the highest.
#![forbid(unsafe_code)]

use core::cmp::Reverse;
use core::ops::ControlFlow;

use super::table::ZoneKey;
use super::{Frames, Lifetime};
use crate::extent::{Extent, Frame, Grain};
use crate::platform::Platform;
use crate::{GIB, MIB};

/// In the first MiB, 1 GiB and 2 MiB pages spoiled, scarce capabilities, and the address.
type Cost = (bool, u64, u64, u8, Reverse<Frame>);

pub(super) struct SiteSearch {
    grain: Grain,
    frames: u64,
    /// Frames that must not be written.
    spared: [Extent; 3],
    best: Option<Cost>,
    /// The longest range that was offered.
    pub(super) longest: u64,
}

impl SiteSearch {
    pub(super) fn new(grain: Grain, frames: u64, spared: [Extent; 3]) -> Self {
        Self { grain, frames, spared, best: None, longest: 0 }
    }

    /// Considers the edges of what is mapped of `free`, and those of the spared frames in it.
    pub(super) fn offer(&mut self, free: Extent, key: ZoneKey, ceiling: Frame) {
        let room = free.clip(Extent::new(Frame(0), ceiling));
        for start in self.spared.map(|spared| spared.end).into_iter().chain([room.start]) {
            let later = self.spared.iter().filter(|it| !it.is_empty() && it.end > start);
            let end = later.fold(room.end, |end, spared| end.min(spared.start));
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
        let spoiled = |bytes: u64| {
            let page = bytes >> self.grain.shift();
            let first = (start.0 / page).max(free.start.0.div_ceil(page));
            (start.0 + self.frames).div_ceil(page).min(free.end.0 / page).saturating_sub(first)
        };
        let low = self.grain.address(start) < MIB.into();
        let cost = (low, spoiled(GIB.get()), spoiled(2 * MIB.get()), key.scarcity, Reverse(start));
        self.best = Some(self.best.map_or(cost, |best| best.min(cost)));
    }

    pub(super) fn best(&self) -> Option<Extent> {
        self.best.map(|(.., Reverse(start))| Extent::at(start, self.frames))
    }
}

impl<P: Platform> Frames<P> {
    /// Offers every free range to `search`, and takes the best site.
    pub(super) fn take_site(&self, search: &mut SiteSearch) -> Option<Extent> {
        self.drain_caches();
        let _ = self.walk_free(Extent::ALL, &|_| true, &mut |zone, free| {
            search.offer(free, zone.key, self.ceiling());
            ControlFlow::<()>::Continue(())
        });
        search.best().filter(|&site| self.take_exact(site, Lifetime::Unmovable, false).is_ok())
    }
}
