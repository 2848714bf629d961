//! The order in which free memory is tried: nodes by distance, a node's zones from the least scarce, and
//! in each zone the quick search before a walk.
#![forbid(unsafe_code)]

use super::context::Context;
use super::walk::Walk;
use super::zones::{Zone, Zones};
use crate::NodeId;
use crate::base::extent::{Extent, Frame};
use crate::frames::meta::{GIANT, ZoneKey};
use crate::frames::zone::Allocated;
use crate::platform::Platform;

/// How far a search goes. Each one includes those before it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Search {
    /// Only the quick search of each zone, which takes bounded time.
    Quick,
    /// Any place within one zone.
    Zones,
    /// Also runs that cross from one section into the next, and so perhaps into a scarcer zone.
    Everywhere,
}

impl Search {
    /// Allocates and records a run, if the search finds a place for it.
    #[inline]
    pub(crate) fn run<P: Platform>(self, zones: &Zones<P>, context: &Context) -> Option<Allocated> {
        let (searcher, mut node) = (Searcher { zones, context, search: self }, context.node);
        loop {
            if let Some(found) = searcher.in_node(node) {
                return Some(found);
            }
            node = zones.node_after(context.node, node).filter(|_| !context.only_that_node)?;
        }
    }

    /// The quick search of each zone, from the least scarce, whatever its node.
    pub(crate) fn quick_on_any_node<P: Platform>(
        zones: &Zones<P>,
        context: &Context,
    ) -> Option<Allocated> {
        let searcher = Searcher { zones, context, search: Self::Quick };
        zones
            .zones()
            .filter(|zone| context.admits(zone.key()))
            .find_map(|zone| searcher.quickly(zone))
    }
}

struct Searcher<'a, P> {
    zones: &'a Zones<P>,
    context: &'a Context,
    search: Search,
}

impl<P: Platform> Searcher<'_, P> {
    #[inline(always)]
    fn in_node(&self, node: NodeId) -> Option<Allocated> {
        let (context, mut spare) = (self.context, 0);
        let admits = |key: ZoneKey| key.node() == node && context.admits(key);
        for zone in self.zones.zones().filter(|zone| admits(zone.key())) {
            let in_zone = zone.counts().spare(context.critical);
            if in_zone >= context.wanted.frames
                && let Some(found) = self.quickly(zone).or_else(|| self.thoroughly(zone))
            {
                return Some(found);
            }
            spare += in_zone;
        }
        (self.search == Search::Everywhere && spare >= context.wanted.frames)
            .then(|| self.across_seams(&admits))?
    }

    #[inline(always)]
    fn quickly(&self, zone: &Zone<P>) -> Option<Allocated> {
        let Context { wanted, lifetime, holder, critical, .. } = self.context;
        if wanted.ceiling != Frame::END && zone.extent().start >= wanted.ceiling {
            None
        } else if wanted.frames > GIANT {
            self.alloc_at(zone.with_pool(|pool| pool.find_in_runs(wanted))?).ok()
        } else {
            zone.with_pool(|pool| {
                (zone.counts().spare(*critical) >= wanted.frames)
                    .then(|| pool.alloc(wanted, *lifetime, *holder))?
            })
        }
    }

    #[inline(never)]
    fn thoroughly(&self, zone: &Zone<P>) -> Option<Allocated> {
        let wanted = &self.context.wanted;
        let worthwhile = self.search > Search::Quick
            && zone.extent().start < wanted.ceiling
            && zone.with_pool(|pool| pool.may_have_missed(wanted));
        worthwhile.then(|| self.first_fit(zone.extent(), &|key| key == zone.key()))?
    }

    /// Walks the frames around each place where two sections touch.
    #[inline(never)]
    fn across_seams(&self, admits: &dyn Fn(ZoneKey) -> bool) -> Option<Allocated> {
        let wanted = &self.context.wanted;
        let mid_block_only = wanted.stays_in_a_block()
            || (wanted.is_whole_blocks() && self.zones.whole_blocks() == 0);
        // Any run that fits in one of these windows crosses its seam.
        let reach = wanted.frames - 1;
        let around = |seam: Frame| Extent::new(Frame(seam.0.saturating_sub(reach)), seam + reach);
        let windows = self.zones.seams(mid_block_only).take_while(|_| reach > 0).map(around);
        // Windows that overlap are walked as one, so that no frame is looked at twice.
        let mut pending = Extent::EMPTY;
        for window in windows.filter(|&window| wanted.first_in(window).is_some()) {
            if window.start > pending.end
                && let Some(found) = self.first_fit(core::mem::take(&mut pending), admits)
            {
                return Some(found);
            }
            pending = pending.hull(window);
        }
        self.first_fit(pending, admits)
    }

    fn first_fit(&self, within: Extent, admits: &dyn Fn(ZoneKey) -> bool) -> Option<Allocated> {
        let wanted = &self.context.wanted;
        let (mut from, mut found) = (within.start, None);
        let walk = Walk::new(self.zones, within.clip(Extent::new(Frame(0), wanted.ceiling)));
        walk.only(admits).viewing(|pool, it, at| pool.measured_map(it, at)).until(
            &mut |_, free| {
                while found.is_none()
                    && let Some(start) =
                        wanted.first_in(Extent::new(from.max(free.start), free.end))
                {
                    // If this fails, another CPU was quicker, or the frames belong to the emergency reserve.
                    found = self.alloc_at(start).map_err(|busy| from = busy + 1).ok();
                }
                found.is_some()
            },
        );
        found
    }

    fn alloc_at(&self, start: Frame) -> Result<Allocated, Frame> {
        let run = Extent::at(start, self.context.wanted.frames);
        let clean = self.zones.alloc_exact(run, self.context.lifetime, self.context.critical)?;
        self.context.holder.inspect(|&holder| self.zones.record(run, holder));
        Ok(Allocated { start, clean })
    }
}
