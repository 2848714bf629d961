//! All the zones: the way to each one's pool, the order of nodes, and work on ranges that may span them.
//!
//! A long range is worked on 512 blocks at a time, with interrupts open in between.
#![forbid(unsafe_code)]

use core::iter;
use core::ops::Deref;

use crate::NodeId;
use crate::base::extent::{Extent, Frame};
use crate::frames::meta::{self, Counts, FreeMap, GIANT, Lifetime, Metadata, Record, Section};
use crate::frames::zone::{FreeLists, Pool};
use crate::platform::Platform;
use crate::sync::Lock;

pub(crate) type Zone<P> = meta::Zone<FreeLists, P>;
pub(crate) type Distances = fn(NodeId, NodeId) -> u8;

impl<P: Platform> Zone<P> {
    /// Runs `work` on the zone's pool, under its lock.
    #[inline(always)]
    pub(crate) fn with_pool<R>(&self, work: impl FnOnce(&mut Pool<'_>) -> R) -> R {
        self.lock(
            #[inline(always)]
            |blocks, lists, counts| work(&mut Pool::new(blocks, lists, counts)),
        )
    }
}

#[repr(C)]
pub(crate) struct Zones<P> {
    metadata: Metadata<FreeLists, P>,
    distances: Lock<Option<Distances>, P>,
}

impl<P> Deref for Zones<P> {
    type Target = Metadata<FreeLists, P>;

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        &self.metadata
    }
}

impl<P: Platform> Zones<P> {
    pub(crate) const SHIFT: crate::base::extent::FrameShift = Metadata::<FreeLists, P>::SHIFT;

    pub(crate) const fn new() -> Self {
        Self { metadata: Metadata::new(), distances: Lock::new(None) }
    }

    pub(super) fn metadata_mut(&mut self) -> &mut Metadata<FreeLists, P> {
        &mut self.metadata
    }

    pub(crate) fn distances(&self) -> Option<Distances> {
        self.distances.with(|it| *it)
    }

    pub(crate) fn set_distances(&self, distances: Option<Distances>) {
        self.distances.with(|it| *it = distances);
    }

    #[cfg_attr(target_pointer_width = "64", inline)]
    #[cfg_attr(not(target_pointer_width = "64"), inline(never))]
    pub(crate) fn zone_of(&self, section: &Section) -> &Zone<P> {
        self.zone(section.key()).unwrap_or_else(|| unreachable!("every section is in a zone"))
    }

    /// The most preferred zone of a node that has so many frames to spare.
    #[inline(always)]
    pub(super) fn best_zone(&self, node: NodeId, frames: u64) -> Option<&Zone<P>> {
        self.zones().find(|it| it.key().node() == node && it.counts().spare(false) >= frames)
    }

    /// Runs `work` on the pool that `section` belongs to.
    #[inline(always)]
    pub(crate) fn with_pool<R>(
        &self,
        section: &Section,
        work: impl FnOnce(&mut Pool<'_>) -> R,
    ) -> R {
        self.zone_of(section).with_pool(work)
    }

    /// One of the zones' counts, added up. It takes no lock.
    #[cfg_attr(target_pointer_width = "64", inline)]
    #[cfg_attr(not(target_pointer_width = "64"), inline(never))]
    pub(crate) fn sum(&self, count: impl Fn(&Counts) -> u64) -> u64 {
        self.zones().map(|zone| count(zone.counts())).sum()
    }

    pub(crate) fn total(&self) -> u64 {
        self.sum(|it| it.total.get())
    }

    pub(crate) fn whole_blocks(&self) -> u64 {
        self.zones().map(|zone| zone.with_pool(|pool| pool.whole_blocks())).sum()
    }

    /// The nodes that have memory, in ascending order.
    pub(crate) fn nodes(&self) -> impl Iterator<Item = NodeId> {
        let above =
            |last| self.zones().map(|it| it.key().node()).filter(|&it| Some(it) > last).min();
        iter::successors(above(None), move |&last| above(Some(last)))
    }

    /// Of the nodes that have memory, the next further from `home` than `node`. `home` itself comes first.
    pub(super) fn node_after(&self, home: NodeId, node: NodeId) -> Option<NodeId> {
        let others = self.zones().map(|zone| zone.key().node()).filter(|&other| other != home);
        let distances = others.clone().next().and_then(|_| self.distances());
        let rank = |to: NodeId| {
            u32::from(distances.map_or(0, |it| it(home, to))) << 16 | u32::from(to.get())
        };
        let least = if node == home { 0 } else { rank(node) + 1 };
        others.map(rank).filter(|&it| it >= least).min().map(|it| NodeId::new(it as u16))
    }

    /// `node`, or the nearest one if it has no memory.
    #[inline]
    pub(super) fn home_of(&self, node: NodeId) -> Option<NodeId> {
        let has_memory = self.zones().any(|zone| zone.key().node() == node);
        if has_memory { Some(node) } else { self.node_after(node, node) }
    }

    /// Allocates all of `extent`, which lies in sections, or nothing. Returns whether it is clean, or else
    /// the first frame that was not to be had.
    pub(crate) fn alloc_exact(
        &self,
        extent: Extent,
        lifetime: Lifetime,
        critical: bool,
    ) -> Result<bool, Frame> {
        let mut clean = true;
        for (section, step) in self.steps(extent) {
            let zone = self.zone_of(section);
            let outcome = zone.with_pool(|pool| match pool.first_used(section, step) {
                Some(busy) => Err(busy),
                None if zone.counts().spare(critical) < step.len() => Err(step.start),
                None => Ok(pool.alloc_exact(section, step, lifetime)),
            });
            clean &= outcome.inspect_err(|_| self.free(Extent::new(extent.start, step.start)))?;
        }
        Ok(clean)
    }

    /// Frees allocated frames that have no record any more.
    #[inline(never)]
    pub(crate) fn free(&self, extent: Extent) {
        if P::CPU_CACHES
            && let Some(section) = self.likely_section(extent.start)
            && section.contains(extent.start)
            && (extent.start + 1..=section.extent().end.min(extent.start + GIANT))
                .contains(&extent.end)
        {
            return self.with_pool(section, |pool| pool.free(section, extent));
        }
        for (section, step) in self.steps(extent) {
            self.with_pool(section, |pool| pool.free(section, step));
        }
    }

    /// Records that `holder` has the allocated `run`, in place of any record that its first frame had.
    pub(crate) fn record(&self, run: Extent, holder: Record) {
        if let Some(section) = self.section_at(run.start) {
            self.with_pool(section, |pool| pool.record(section, run.start, holder, run.len()));
        }
    }

    /// Makes it possible for one held run to end at `frame`, and another to start there.
    pub(crate) fn cut_at(&self, frame: Frame) {
        if let Some(section) = self.section_at(frame).filter(|_| frame.offset() != 0) {
            self.with_pool(section, |pool| pool.split_held(section, frame));
        }
    }

    /// A copy of the free map of the block around `frame`.
    pub(crate) fn free_map(&self, section: &Section, frame: Frame) -> FreeMap {
        self.with_pool(section, |pool| pool.free_map(section, frame))
    }
}
