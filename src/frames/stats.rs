//! Figures about the frames. Reading them allocates nothing and changes nothing.
#![forbid(unsafe_code)]

use core::fmt;
use core::ops::ControlFlow;

use super::Frames;
use super::descriptor::{BLOCK, Kind, Lifetime, State};
use super::table::Stretch;
use crate::extent::Extent;
use crate::platform::Platform;
use crate::{Bytes, Capabilities, FrameCount, NodeId, PhysRange};

/// The totals. `total = free + used + huge_reserve`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "defmt-1", derive(defmt::Format))]
#[non_exhaustive]
pub struct FrameStats {
    /// Frames that can be handed out at all: the usable ones, less the metadata's.
    pub total: FrameCount,
    /// Those that nobody holds, including the cached, the purged and the emergency reserve.
    pub free: FrameCount,
    /// Those that the kernel, a heap or a typed cache holds.
    pub used: FrameCount,
    /// Those set aside as huge pages.
    pub huge_reserve: FrameCount,
    /// The free frames that are in per-CPU caches.
    pub cached: FrameCount,
    /// The most that the per-CPU caches can hold.
    pub cache_capacity: FrameCount,
    /// The free frames that have been purged.
    pub purged: FrameCount,
    /// The size of the metadata.
    pub metadata: Bytes,
    /// Bad frees that were refused, here and in the layers above.
    pub misuses: u64,
}

impl fmt::Display for FrameStats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { total, free, used, huge_reserve, cached, purged, metadata, misuses, .. } = self;
        write!(f, "{total} frames: {used} used, {free} free ({cached} cached, {purged} purged), ")?;
        write!(f, "{huge_reserve} in huge reserves; {metadata} of metadata; {misuses} misuses")
    }
}

/// One zone: memory of one node, one set of capabilities and one address band.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt-1", derive(defmt::Format))]
#[non_exhaustive]
pub struct ZoneStats {
    /// From its lowest frame to its highest, with any holes.
    pub range: PhysRange,
    /// Its node.
    pub node: NodeId,
    /// What its memory can do.
    pub capabilities: Capabilities,
    /// Frames that can be handed out at all.
    pub total: FrameCount,
    /// Those that are free or purged, and not in a CPU's cache.
    pub free: FrameCount,
}

/// One block: 512 frames, aligned to that, or the part of them that lies in one zone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt-1", derive(defmt::Format))]
#[non_exhaustive]
pub struct BlockStats {
    /// Its addresses.
    pub range: PhysRange,
    /// The frames of RAM in it, the metadata's included.
    pub frames: FrameCount,
    /// Those that are free or purged, and not in a CPU's cache.
    pub free: FrameCount,
    /// What it is used for; `None` if it is wholly free.
    pub lifetime: Option<Lifetime>,
}

/// How broken up free memory is. A huge page here is a block: 2 MiB with 4 KiB frames.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "defmt-1", derive(defmt::Format))]
#[non_exhaustive]
pub struct Fragmentation {
    /// The longest run that a request could get.
    pub largest_run: FrameCount,
    /// Huge pages that are free now. One that lies across the limit between two zones is not counted,
    /// though a request gets it as a last resort.
    pub huge_free: u64,
    /// Huge pages that would be free after a compaction in which no move is declined.
    pub huge_after_compaction: u64,
    blocks: [[u64; 4]; 3],
}

impl Fragmentation {
    /// How many blocks of a lifetime are up to a quarter, a half, three quarters and wholly full.
    /// Takes constant time, in any context.
    #[must_use]
    pub fn blocks(&self, lifetime: Lifetime) -> [u64; 4] {
        self.blocks[lifetime as usize]
    }
}

impl fmt::Display for Fragmentation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { largest_run, huge_free, huge_after_compaction: later, .. } = self;
        writeln!(
            f,
            "{huge_free} huge pages free, {later} after compaction; largest run {largest_run} frames"
        )?;
        write!(f, "blocks in use, up to      25%      50%      75%     100%")?;
        for (name, [a, b, c, d]) in ["unmovable", "reclaimable", "movable"].iter().zip(self.blocks)
        {
            write!(f, "\n{name:<20} {a:>8} {b:>8} {c:>8} {d:>8}")?;
        }
        Ok(())
    }
}

impl<P: Platform> Frames<P> {
    /// The totals, which are exact while no other CPU is allocating or freeing.
    ///
    /// Takes time in the number of zones and CPUs. An interrupt handler may call it.
    #[must_use]
    pub fn stats(&self) -> FrameStats {
        let (misuses, reserved) =
            self.control.with::<P, _>(|it| (it.misuses, it.reserves.frames()));
        let sum = |of: fn(&super::Zone) -> u64| FrameCount::new(self.zone_list().map(of).sum());
        let (total, purged) = (sum(|zone| zone.total.get()), sum(|zone| zone.purged.get()));
        let (cached, huge_reserve) = (FrameCount::new(self.cached()), FrameCount::new(reserved));
        let free = (sum(|zone| zone.free.get()) + purged + cached).min(total - huge_reserve);
        let slots = self.cache_slots();
        let each = slots.first().map_or(0, |slot| slot.with_own::<P, _>(|it| it.sizing().frames()));
        FrameStats {
            total,
            free,
            used: total - free - huge_reserve,
            huge_reserve,
            cached,
            cache_capacity: FrameCount::new(slots.len() as u64 * each),
            purged,
            metadata: Bytes::new(self.segment_list().map(|segment| segment.bytes).sum()),
            misuses,
        }
    }

    /// The zones, in the order in which a request tries those of a node. Add up a node's zones for its
    /// figures.
    ///
    /// Takes constant time for each, and no lock. An interrupt handler may call it.
    pub fn zones(&self) -> impl Iterator<Item = ZoneStats> {
        self.zone_list().map(|zone| ZoneStats {
            range: Self::GRAIN.range(zone.extent),
            node: zone.key.node,
            capabilities: zone.key.capabilities(),
            total: FrameCount::new(zone.total.get()),
            free: FrameCount::new(zone.free.get() + zone.purged.get()),
        })
    }

    /// Every block that has RAM in it, in ascending order.
    ///
    /// Takes bounded time for each, and holds no lock in between. An interrupt handler may call it.
    pub fn blocks(&self) -> impl Iterator<Item = BlockStats> {
        let parts = self.parts(Extent::ALL);
        parts.flat_map(|(stretch, part)| {
            part.by_block().filter_map(|piece| Self::block_stats(stretch, piece))
        })
    }

    fn block_stats(stretch: &Stretch, piece: Extent) -> Option<BlockStats> {
        let (frames, free, lifetime) = stretch.zone().lock::<P, _>(|pool| {
            let index = stretch.block_of(piece.start);
            Some(match pool.kind(index) {
                kind if kind.is(Kind::ABSENT) => return None,
                kind if kind.is_free() || kind.is(Kind::PURGED) => (BLOCK, BLOCK, None),
                kind if kind.is(Kind::BROKEN) => {
                    let block = &pool.blocks[index.get()];
                    let frames =
                        piece.frames().filter(|&it| stretch.peek(it) != State::ABSENT).count()
                            as u64;
                    let in_use = u64::from(block.free) < frames;
                    (frames, block.free.into(), in_use.then(|| Lifetime::from_bits(block.lifetime)))
                }
                kind => (BLOCK, 0, Some(kind.lifetime())),
            })
        })?;
        let (frames, free) = (FrameCount::new(frames), FrameCount::new(free));
        Some(BlockStats { range: Self::GRAIN.range(piece), frames, free, lifetime })
    }

    /// How broken up free memory is. Cached and purged frames count as used: [`drain`](Self::drain)
    /// first for exact figures.
    ///
    /// Takes time in the number of blocks, and of frames in partly used ones, holding a lock for one
    /// block at a time. Not for an interrupt handler.
    #[must_use]
    pub fn fragmentation(&self) -> Fragmentation {
        let (largest_run, huge_free) = (self.largest_run(), self.whole_blocks());
        let mut figures = Fragmentation {
            largest_run,
            huge_free,
            huge_after_compaction: huge_free,
            blocks: [[0; 4]; 3],
        };
        for zone in self.zone_list() {
            let mut can_be_emptied = 0;
            for stretch in zone.own_stretches() {
                for piece in
                    stretch.extent.by_block().filter(|it| !stretch.kind(it.start).is_free())
                {
                    if let Some(BlockStats { frames, free, lifetime: Some(lifetime), .. }) =
                        Self::block_stats(stretch, piece)
                    {
                        let quarter = ((frames - free).get() * 4 - 1) / frames.get();
                        figures.blocks[lifetime as usize][quarter as usize] += 1;
                        can_be_emptied += u64::from(
                            zone.lock::<P, _>(|it| it.can_be_emptied(stretch, piece.start)),
                        );
                    }
                }
            }
            figures.huge_after_compaction +=
                can_be_emptied.min(zone.lock::<P, _>(|it| it.free_in_broken()) / BLOCK);
        }
        figures
    }

    pub(super) fn whole_blocks(&self) -> u64 {
        let whole = |zone: &super::Zone| zone.lock::<P, _>(|it| it.lists.whole_blocks);
        self.zone_list().map(whole).map(u64::from).sum()
    }

    pub(super) fn largest_run(&self) -> FrameCount {
        let mut longest = 0;
        let _ = self.walk_free(Extent::ALL, &|_| true, &mut |_, run| {
            longest = longest.max(run.len());
            ControlFlow::<()>::Continue(())
        });
        FrameCount::new(longest)
    }
}
