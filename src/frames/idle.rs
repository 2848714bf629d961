//! Work for a timer and for an idle CPU.

use super::Frames;
use super::control::Alerts;
use super::descriptor::{BLOCK, Kind, Lifetime};
use super::hoard::Errand;
use super::table::Stretch;
use crate::FrameCount;
use crate::extent::{Extent, Frame};
use crate::platform::Platform;

impl<P: Platform> Frames<P> {
    /// Lets time pass; about once a second suits most kernels. Half of the cached frames, objects and
    /// empty slabs that went unused since the last tick drain away, a short
    /// [huge-page reserve](Self::set_huge_reserve) is topped up, and idle blocks are
    /// [purged](Self::set_purge).
    ///
    /// Takes time in the number of CPUs and caches; with purging on, also in the number of 512-frame
    /// blocks. An interrupt handler may call it.
    pub fn tick(&self) {
        self.send(Errand::Tick);
        self.decay_caches();
        if self.alerts().contains(Alerts::RESERVE_SHORT) {
            self.fill_reserves();
        }
        self.purge_idle_blocks();
    }

    /// Zeroes up to `most` free frames, so that zeroed requests can skip the work. Returns how many it
    /// zeroed: 0 once there is nothing left to do.
    ///
    /// It works on the free frames of one 512-frame block at a time, so give it at least that many,
    /// and it starts with those that will be used first. No lock is held while it writes; requests
    /// cannot have those frames meanwhile. Beside the writing it takes time in the number of blocks.
    /// It is meant for an idle task, not for an interrupt handler.
    pub fn zero_idle(&self, most: impl Into<FrameCount>) -> FrameCount {
        let (most, mut done) = (most.into().get(), 0);
        let mapped = Extent::new(Frame(0), self.ceiling());
        for zone in self.zone_list() {
            for whole in [false, true] {
                for stretch in zone.own_stretches() {
                    let part = stretch.extent.clip(mapped);
                    for piece in part.blocks_downward() {
                        let kind = stretch.kind(piece.start);
                        let dirty = if whole {
                            kind.is_free() && !kind.has(Kind::CLEAN)
                        } else {
                            kind.is(Kind::BROKEN)
                        };
                        if most - done < if whole { BLOCK } else { 1 } {
                            break;
                        } else if dirty && piece == piece.start.block().clip(stretch.extent) {
                            done += self.zero_block(stretch, piece.start, most - done);
                        }
                    }
                }
            }
        }
        FrameCount::new(done)
    }

    /// Borrows the free frames of a mapped block, if there are at most `most` and they need it.
    fn zero_block(&self, stretch: &Stretch, frame: Frame, most: u64) -> u64 {
        let (zone, index, base) = (stretch.zone(), stretch.block_of(frame), frame.block().start);
        let extents = |map: super::free_map::FreeMap| {
            map.holes().map(move |hole| Extent::at(base + hole.start.into(), hole.len().into()))
        };
        let borrowed = zone.lock::<P, _>(|pool| {
            let (kind, map) = (pool.kind(index), pool.free_map(stretch, frame));
            let clean = if kind.is_free() {
                kind.has(Kind::CLEAN)
            } else {
                pool.blocks[index.get()].clean != 0
            };
            if clean || !(1..=most.min(zone.spare(false))).contains(&map.count().into()) {
                return None;
            }
            extents(map).for_each(|free| _ = pool.take_extent(stretch, free, Lifetime::Unmovable));
            Some((kind, map))
        });
        let Some((kind, map)) = borrowed else { return 0 };
        // SAFETY: the frames are mapped, and out of the pool.
        extents(map).for_each(|free| unsafe { self.zero(free) });
        zone.lock::<P, _>(|pool| {
            let others_were_freed = pool.free_map(stretch, frame).count() > 0;
            extents(map).for_each(|free| pool.give_extent(stretch, free));
            if kind.is_free() {
                // It keeps its age.
                pool.set_kind(index, Kind(kind.code() | Kind::CLEAN));
            } else if !others_were_freed {
                pool.blocks[index.get()].clean = 1;
            }
        });
        map.count().into()
    }
}
