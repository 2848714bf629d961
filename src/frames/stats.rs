//! Figures about the frames. Reading them allocates and frees nothing.
#![forbid(unsafe_code)]

use core::fmt;

use super::Frames;
use super::alloc::{Walk, validate};
use super::meta::{BLOCK, Kind, Lifetime, Purpose, Role};
use super::pressure::emptiable_blocks;
use crate::base::extent::Extent;
use crate::platform::Platform;
use crate::{Bytes, Capabilities, Corruption, FrameCount, NodeId, PhysRange};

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
    /// The most that the per-CPU caches can hold, with the frees that CPUs have yet to count.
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
    /// Takes time in the number of zones and CPUs, and of the blocks in which frames have been freed since the last
    /// call or [`tick`](Self::tick). An interrupt handler may call it.
    #[must_use]
    pub fn stats(&self) -> FrameStats {
        let (allocator, zones) = (&self.allocator, self.zones_ref());
        zones.settle_all();
        let total = FrameCount::from_usize(zones.total());
        let in_pools = FrameCount::from_usize(zones.sum(|it| it.free()));
        let purged = FrameCount::from_usize(zones.sum(|it| it.purged.get()));
        let huge_reserve = FrameCount::from_usize(zones.sum(|it| it.reserved.get()));
        let cached = FrameCount::from_usize(allocator.cached());
        let free = (in_pools + purged + cached).min(total - huge_reserve);
        FrameStats {
            total,
            free,
            used: total - free - huge_reserve,
            huge_reserve,
            cached,
            cache_capacity: FrameCount::from_usize(allocator.cache_capacity()),
            purged,
            metadata: Bytes::new(self.growth.with(|(settings, _)| settings.bytes)),
            misuses: allocator.misuses(),
        }
    }

    /// The most frames that have been in use at once, since the start or [`reset_peak`](Self::reset_peak).
    ///
    /// It is measured when frames leave a zone, so it costs the fast path nothing, and frames in per-CPU
    /// caches count as used. It is therefore never too low, and is too high by at most
    /// [`cache_capacity`](FrameStats::cache_capacity) and the one block that `zero_idle` may be writing.
    /// Takes constant time. An interrupt handler may call it.
    #[must_use]
    pub fn peak(&self) -> FrameCount {
        FrameCount::from_usize(self.allocator.level.peak.get())
    }

    /// Starts the [`peak`](Self::peak) again from what is in use now. Time and context are as for
    /// [`stats`](Self::stats).
    pub fn reset_peak(&self) {
        self.allocator.reset_peak();
    }

    /// How many frames are held for each [purpose](super::Request::purpose) that has any.
    ///
    /// Nothing is counted as frames come and go. This reads the descriptors instead, so it takes
    /// time in the number of frames in partly used blocks; or none if no request has named a purpose. It is
    /// exact while no other CPU is allocating or freeing. Not for an interrupt handler.
    pub fn purposes(&self) -> impl Iterator<Item = (Purpose, FrameCount)> + Clone + use<P> {
        let (zones, mut counts) = (self.zones_ref(), [0; Purpose::CODES]);
        for held in self.has_purposes().then(|| zones.all_held()).into_iter().flatten() {
            if let Some(holder) = zones.holder_of(held) {
                counts[usize::from(holder.purpose())] += held.head.frames;
            }
        }
        Purpose::all()
            .map(move |it| (it, FrameCount::from_usize(counts[it.code()])))
            .filter(|(_, count)| count.get() > 0)
    }

    /// The zones, in the order in which a request tries those of a node. Add up a node's zones for its
    /// figures.
    ///
    /// Time and context are as for [`stats`](Self::stats).
    pub fn zones(&self) -> impl Iterator<Item = ZoneStats> {
        self.zones_ref().settle_all();
        self.zones_ref().zones().map(|zone| ZoneStats {
            range: Self::SHIFT.range(zone.extent()),
            node: zone.key().node(),
            capabilities: zone.key().capabilities(),
            total: FrameCount::from_usize(zone.counts().total.get()),
            free: FrameCount::from_usize(zone.counts().free() + zone.counts().purged.get()),
        })
    }

    /// Every block that has RAM in it, in ascending order.
    ///
    /// Takes bounded time for each, and holds no lock in between. An interrupt handler may call it.
    pub fn blocks(&self) -> impl Iterator<Item = BlockStats> {
        let zones = self.zones_ref();
        zones.pieces(Extent::ALL, BLOCK).filter_map(move |(zone, piece)| {
            // A block with holes, or with another zone inside it, comes in several pieces. The first stands for all.
            let mut own = zones.pieces_of(zone, piece.start.block()).peekable();
            (own.peek()?.start == piece.start).then_some(())?;
            let (range, frames) =
                own.fold((piece, 0), |(all, sum), it| (all.hull(it), sum + it.len()));
            let kind = zones.table.kind(piece.start);
            let (free, lifetime) = match zones.table.record(piece.start) {
                Some(block) if kind == Kind::SPLIT => {
                    let is_claimed = block.role() == Role::Claimed;
                    let free = if is_claimed { block.counted() } else { block.free_frames() };
                    let free = (free.max(0) as usize).min(frames);
                    (free, (free < frames).then(|| block.lifetime()))
                }
                _ => (if kind.held_as().is_some() { 0 } else { frames }, kind.held_as()),
            };
            let [frames, free] = [frames, free].map(FrameCount::from_usize);
            Some(BlockStats { range: Self::SHIFT.range(range), frames, free, lifetime })
        })
    }

    /// How broken up free memory is. Purged frames, and blocks that CPUs are allocating from, count as used: [`drain`](Self::drain)
    /// first for exact figures.
    ///
    /// Takes time in the number of blocks, and of frames in partly used ones, holding a lock for one
    /// block at a time. Not for an interrupt handler.
    #[must_use]
    pub fn fragmentation(&self) -> Fragmentation {
        let (zones, mut blocks) = (self.zones_ref(), [[0; 4]; 3]);
        zones.settle_all();
        for BlockStats { frames, free, lifetime, .. } in self.blocks() {
            if let Some(lifetime) = lifetime {
                blocks[lifetime as usize]
                    [(((frames - free).get() * 4 - 1) / frames.get()) as usize] += 1;
            }
        }
        let largest_run = FrameCount::from_usize(Walk::new(zones, Extent::ALL).longest());
        let huge_free = zones.whole_blocks() as u64;
        let huge_after_compaction = huge_free
            + zones.zones().map(|zone| emptiable_blocks(zones, zone)).sum::<usize>() as u64;
        Fragmentation { largest_run, huge_free, huge_after_compaction, blocks }
    }

    /// Checks that every frame is in exactly one place (a pool, a cache, or one allocation), and that
    /// the lists, descriptors and counts all agree.
    ///
    /// No other call on this allocator may be under way, or a frame in transit is reported as lost.
    /// Takes time in the size of memory, with interrupts masked for long stretches: it is for tests and
    /// for hunting a stray write, not for an interrupt handler.
    ///
    /// # Errors
    ///
    /// The first contradiction found.
    pub fn validate(&self) -> Result<(), Corruption> {
        validate(&self.allocator)
            .map_err(|(what, near)| Corruption::new(what, Self::SHIFT.address(near).get()))
    }
}
