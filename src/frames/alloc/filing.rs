//! Moves split blocks between bins, and between a zone's pool and the CPUs' homes.
//!
//! ```text
//!            a free, or a claim                     the last free
//!   pool ───────────────────────▶ a CPU's home ─────────────────────▶ the free runs
//!        ◀───────────────────────
//!          settle: a tick, a drain, a search, exact figures
//! ```
#![forbid(unsafe_code)]

use super::zone::Zone;
use super::zones::Zones;
use crate::base::extent::Frame;
use crate::frames::meta::{BLOCK, BlockRef, HomeId, Owned, Role};
use crate::frames::zone::{Pool, Split};
use crate::platform::Platform;
use crate::sync::Smp;

/// How many blocks leave a home under one hold of its lock.
const STRIDE: usize = 8;

impl<P: Platform> Zones<P> {
    /// The whole of a free, for frames that are marked as one run in one split block.
    #[inline]
    pub(crate) fn free_in(&self, block: BlockRef, frames: Owned) {
        self.count_freed(block, block.erase(frames));
    }

    #[inline]
    pub(super) fn count_freed(&self, block: BlockRef, frames: u32) {
        if Smp::atomically::<P, _>(|smp| block.count_freed(frames, smp)) {
            self.refile(block);
        }
    }

    /// Files a block whose count has reached its trigger. By now anything may have become of it.
    #[cold]
    #[inline(never)]
    pub(super) fn refile(&self, block: BlockRef) {
        let (zone, id) = (self.zone_of(block.key), block.home());
        // The last free goes straight to the pool, which would get the block anyway.
        if block.free_frames() < BLOCK as i32
            && zone.with_home(id, |home| block.home() == id && !home.file(block)) == Some(true)
        {
            return;
        }
        self.with_guard(zone, block, &mut |pool, home| match home {
            Some(home) if home.file(block) => pool.receive(block, home),
            Some(_) => {}
            None if block.role() == Role::Whole => {}
            None => {
                let stays = block.role() != Role::Filed
                    || block.free_frames() == BLOCK as i32
                    || self.are_searched();
                if stays
                    || zone.with_home(zone.own_home(), |home| pool.release(block, home)).is_none()
                {
                    pool.file(block);
                }
            }
        });
    }

    /// Runs `work` under the zone's lock, and under that of the block's home if that is a CPU's.
    pub(crate) fn with_guard(
        &self,
        zone: &Zone<P>,
        block: BlockRef,
        work: &mut dyn FnMut(&mut Pool<'_>, Option<&Split<'_>>),
    ) {
        // This goes round again only if a CPU has just claimed the block from another's home.
        while !self.with_pool(zone, |pool| {
            let id = block.home();
            let in_home = zone.with_home(id, |home| {
                (block.home() == id).then(|| work(pool, Some(home))).is_some()
            });
            if in_home.is_none() {
                work(pool, None);
            }
            in_home != Some(false)
        }) {}
    }

    /// Runs `work` on the pool, after giving it the block around `frame` unless a CPU has claimed that.
    #[inline]
    pub(crate) fn with_block<R>(
        &self,
        zone: &Zone<P>,
        frame: Frame,
        work: impl FnOnce(&mut Pool<'_>) -> R,
    ) -> R {
        self.with_pool(zone, |pool| {
            if P::CPU_CACHES {
                Self::recall(zone, pool, frame);
            }
            work(pool)
        })
    }

    #[inline(never)]
    fn recall(zone: &Zone<P>, pool: &mut Pool<'_>, frame: Frame) {
        let Some((id, block)) = pool.blocks.record(frame).map(|it| (it.home(), it)) else { return };
        zone.with_home(id, |home| {
            if block.home() == id && block.role() == Role::Filed {
                pool.receive(block, home);
            }
        });
    }

    /// Brings every block that has a free frame back from the CPUs' homes, but for those that are claimed. Then the
    /// zone's count is exact. Returns whether there was anything to do.
    ///
    /// It takes time in the blocks in which frames have been freed since the last time, and peeks at each home.
    pub(crate) fn settle(&self, zone: &Zone<P>) -> bool {
        // Other CPUs may go on freeing, so it stops when it has moved as many blocks as there are.
        let (mut rounds, mut has_moved) =
            ((zone.extent().blocks().min(zone.counts().total.get()) / STRIDE) + 1, false);
        for (id, peeked) in zone.homes() {
            while !peeked.is_idle() && rounds > 0 {
                (rounds, has_moved) = (rounds - 1, true);
                self.with_pool(zone, |pool| {
                    zone.with_home(id, |home| Self::empty_some(pool, home))
                });
            }
            rounds += 1;
        }
        has_moved
    }

    fn empty_some(pool: &mut Pool<'_>, home: &Split<'_>) {
        home.flush();
        for block in core::iter::from_fn(|| home.home.any_block()).take(STRIDE) {
            pool.receive(block, home);
            // So that one block which has changed does not make every later search walk all the others.
            pool.measured_map(block.start);
        }
    }

    pub(crate) fn settle_all(&self) {
        self.zones().filter(|_| P::CPU_CACHES).for_each(|zone| _ = self.settle(zone));
    }

    /// Ends a CPU's claim, of which so many frames are `unused`.
    pub(super) fn unclaim(&self, block: BlockRef, by: HomeId, unused: u32) {
        let is_whole = self.zone_of(block.key).with_home(by, |home| {
            home.put_back(block, unused);
            block.set_role(Role::Filed);
            home.file(block)
        });
        if is_whole == Some(true) {
            self.refile(block);
        }
    }
}
