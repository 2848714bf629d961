//! Whole blocks that stay free are given up to the kernel, and asked for again before use.
//!
//! A free block's age is the code of its kind. A purged block is on no list.

use super::Frames;
use super::descriptor::{BLOCK, Kind, Lifetime};
use super::pool::Pool;
use super::table::{Stretch, Zone};
use crate::PhysRange;
use crate::extent::{Extent, Frame};
use crate::platform::Platform;

/// The most blocks that one hold of a lock looks at, and one callback gets.
const STRIDE: u64 = 512;
/// The oldest age that a block must reach. Longer waits age blocks more slowly.
const RIPE: u32 = 32;

/// What to do with idle memory: inflate a balloon, or power a bank down. See [`Frames::set_purge`].
#[derive(Clone, Copy, Debug)]
pub struct Purge {
    ticks: u32,
    purge: fn(PhysRange),
    restore: fn(PhysRange),
}

impl Purge {
    /// Blocks of 512 frames that have stayed free for `ticks` ticks are passed to `purge`, which runs
    /// in the context of [`Frames::tick`]. Before any is used again it is passed to `restore`, which
    /// runs where a reclaimer could. Neither runs under a lock, and neither may unwind.
    /// Making one takes constant time, in any context.
    #[must_use]
    pub const fn new(ticks: u32, purge: fn(PhysRange), restore: fn(PhysRange)) -> Self {
        Self { ticks, purge, restore }
    }
}

impl<P: Platform> Frames<P> {
    /// Turns purging on. Each [`tick`](Self::tick) then purges a quarter of the blocks that have been
    /// idle long enough, the oldest first. Purged memory is used last, and only by requests that may
    /// wait.
    ///
    /// Takes constant time. An interrupt handler may call it.
    ///
    /// # Safety
    ///
    /// When `restore` returns, its range is ordinary RAM again, also if an earlier `purge` took it.
    pub unsafe fn set_purge(&self, purge: Purge) {
        self.change_control(|control| control.purge = Some(purge));
    }

    pub(super) fn purge_idle_blocks(&self) {
        let (purge, now) = self.control.with::<P, _>(|control| {
            control.ticks = control.ticks.wrapping_add(1);
            (control.purge, control.ticks)
        });
        let Some(Purge { ticks, purge, .. }) = purge else { return };
        let period = ticks.div_ceil(RIPE).max(1);
        // A block may have been freed just before its first birthday.
        let ripe = ticks.div_ceil(period) as u8 + 1;
        let (mut ages, mut candidates) = (0u64, 0u64);
        for (stretch, piece) in self.strides(Extent::ALL) {
            stretch.zone().lock::<P, _>(|pool| {
                for block in piece.by_block().map(|it| stretch.block_of(it.start)) {
                    let mut kind = pool.kind(block);
                    if kind.code() < Kind::OLDEST && now.is_multiple_of(period) {
                        kind.0 += 1;
                        pool.set_kind(block, kind);
                    }
                    if kind.is_free() && kind.code() >= ripe {
                        (ages, candidates) = (ages | 1 << kind.code(), candidates + 1);
                    }
                }
            });
        }
        let mut quota = candidates.div_ceil(4) * BLOCK;
        for age in (ripe..=Kind::OLDEST).rev().filter(|age| ages >> age & 1 != 0) {
            for (stretch, mut piece) in self.strides(Extent::ALL) {
                while quota > 0 {
                    let Some(idle) = stretch.zone().lock::<P, _>(|pool| {
                        let most = quota.min(pool.zone.spare(false) / BLOCK * BLOCK);
                        let idle = blocks_like(stretch, piece, most, |kind| kind.code() == age)?;
                        pool.take_extent(stretch, idle, Lifetime::Unmovable);
                        pool.zone.purged.add(idle.len());
                        Some(idle)
                    }) else {
                        break;
                    };
                    purge(Self::GRAIN.range(idle));
                    stretch.zone().lock::<P, _>(|pool| mark(pool, stretch, idle, Kind::PURGED));
                    (piece.start, quota) = (idle.end, quota - idle.len());
                }
            }
        }
    }

    /// Restores about `frames` purged frames in `within`, or all there are. False if there was none.
    pub(super) fn restore(
        &self,
        within: Extent,
        admits: &dyn Fn(&Zone) -> bool,
        frames: u64,
    ) -> bool {
        let Some(Purge { restore, .. }) = self.control.with::<P, _>(|it| it.purge) else {
            return false;
        };
        let mut done = 0;
        for zone in self.zone_list().filter(|zone| admits(zone) && zone.purged.get() > 0) {
            let strides = self.strides(within.clip(zone.extent));
            for (stretch, piece) in strides.filter(|(it, _)| core::ptr::eq(it.zone(), zone)) {
                while done < frames {
                    let Some(purged) = zone.lock::<P, _>(|pool| {
                        let purged =
                            blocks_like(stretch, piece, frames - done, |it| it.is(Kind::PURGED))?;
                        mark(pool, stretch, purged, Kind::body(Lifetime::Unmovable));
                        Some(purged)
                    }) else {
                        break;
                    };
                    restore(Self::GRAIN.range(purged));
                    zone.lock::<P, _>(|pool| {
                        zone.purged.sub(purged.len());
                        pool.give_extent(stretch, purged);
                    });
                    done += purged.len();
                }
                if done >= frames {
                    return true;
                }
            }
        }
        done > 0
    }

    /// The managed parts of `within`, in pieces that are short enough to hold a lock for.
    fn strides(&self, within: Extent) -> impl Iterator<Item = (&Stretch, Extent)> {
        self.parts(within).flat_map(|(stretch, part)| {
            let strides = part.start.0 / (STRIDE * BLOCK)..part.end.0.div_ceil(STRIDE * BLOCK);
            strides.map(move |i| {
                (stretch, Extent::at(Frame(i * STRIDE * BLOCK), STRIDE * BLOCK).clip(part))
            })
        })
    }
}

/// The first neighbouring blocks that `piece` touches whose kind is `wanted`, up to the one that
/// brings them to `frames`.
fn blocks_like(
    stretch: &Stretch,
    piece: Extent,
    frames: u64,
    wanted: impl Fn(Kind) -> bool,
) -> Option<Extent> {
    let is_wanted = |block: &Extent| wanted(stretch.kind(block.start));
    let blocks = piece.by_block().map(|it| it.start.block()).skip_while(|it| !is_wanted(it));
    let blocks = blocks.take_while(is_wanted).take(frames.div_ceil(BLOCK).min(STRIDE) as usize);
    blocks.reduce(|all, next| Extent::new(all.start, next.end))
}

fn mark(pool: &mut Pool<'_, '_>, stretch: &Stretch, blocks: Extent, kind: Kind) {
    blocks.by_block().for_each(|block| pool.set_kind(stretch.block_of(block.start), kind));
}
