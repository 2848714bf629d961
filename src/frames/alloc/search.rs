//! The order in which free memory is tried: nodes by distance, a node's zones from the least scarce, and
//! in each zone the quick search before a walk.
#![forbid(unsafe_code)]

use super::Context;
use super::walk::Walk;
use super::zone::Zone;
use super::zones::Zones;
use crate::NodeId;
use crate::base::extent::{Extent, Frame};
use crate::frames::meta::{BLOCK, GIANT, Owned, ZoneKey};
use crate::frames::zone::{Found, Split};
use crate::platform::Platform;

/// How far a search goes. Each one includes those before it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Search {
    /// Only the quick search of each zone, which takes bounded time.
    Quick,
    /// Any place within one zone.
    Zones,
    /// Also runs that cross from one zone into the next.
    Everywhere,
}

impl<P: Platform> Zones<P> {
    /// Allocates and records a run, if the search finds a place for it.
    #[inline]
    pub(crate) fn search(&self, context: &Context, search: Search) -> Option<Owned> {
        let mut node = context.node;
        loop {
            if let Some(found) = self.search_node(node, context, search) {
                return Some(found);
            }
            node = self.node_after(context.node, node).filter(|_| !context.only_that_node)?;
        }
    }

    #[inline]
    fn search_node(&self, node: NodeId, context: &Context, search: Search) -> Option<Owned> {
        let mut spare = 0;
        let admits = |key: ZoneKey| key.node() == node && context.admits(key);
        for zone in self.zones().filter(|zone| admits(zone.key())) {
            let in_zone = zone.spare(context.critical);
            let walk =
                || (search > Search::Quick).then(|| self.search_thoroughly(zone, context))?;
            if in_zone >= context.wanted.frames
                && let Some(found) = self.search_quickly(zone, context).or_else(walk)
            {
                return Some(found);
            }
            spare += in_zone;
        }
        (search == Search::Everywhere && spare >= context.wanted.frames)
            .then(|| self.search_seams(context, &admits))?
    }

    #[inline(never)]
    pub(crate) fn search_quickly(&self, zone: &Zone<P>, context: &Context) -> Option<Owned> {
        let wanted = &context.wanted;
        if zone.extent().start >= wanted.ceiling {
            None
        } else if wanted.frames < BLOCK {
            let mut run = None;
            let take = &mut |home: &Split<'_>, found: &Found| {
                run = home.cut(found, wanted.frames, context);
                run.is_some()
            };
            self.quick(zone, wanted, take).run(context.lifetime, wanted.frames as u32);
            run
        } else if wanted.frames <= GIANT {
            self.with_pool(zone, |pool| pool.alloc_long(context))
        } else {
            let start = self.with_pool(zone, |pool| pool.find_in_runs(wanted))?;
            self.alloc_exact(Extent::at(start, wanted.frames), context).ok()
        }
    }

    #[inline(never)]
    fn search_thoroughly(&self, zone: &Zone<P>, context: &Context) -> Option<Owned> {
        let wanted = &context.wanted;
        (zone.extent().start < wanted.ceiling).then_some(())?;
        if !wanted.is_whole_blocks()
            && self.settle(zone)
            && let Some(run) = self.search_quickly(zone, context)
        {
            return Some(run);
        }
        let frees =
            self.with_pool(zone, |pool| pool.may_have_missed(wanted).then(|| pool.frees()))?;
        let outcome = self.first_fit(zone.extent(), context, &|key| key == zone.key());
        if matches!(outcome, Err(false)) {
            self.with_pool(zone, |pool| pool.remember_refusal(wanted, frees));
        }
        outcome.ok()
    }

    /// Walks the frames around each place where two bands touch.
    #[inline(never)]
    fn search_seams(&self, context: &Context, admits: &dyn Fn(ZoneKey) -> bool) -> Option<Owned> {
        let (wanted, reach) = (&context.wanted, context.wanted.frames - 1);
        self.zones().filter(|zone| admits(zone.key())).find_map(|zone| {
            let seam = zone.extent().start;
            // Any run that fits in this window crosses the seam.
            let window = Extent::new(Frame(seam.0.saturating_sub(reach)), seam + reach);
            let below = self.table.key_at(Frame(seam.0.checked_sub(1)?)).0;
            (below != ZoneKey::NONE && below.is_alike(zone.key())).then_some(())?;
            wanted.first_in(window).and_then(|_| self.first_fit(window, context, admits).ok())
        })
    }

    /// On failure, says whether there was a place that could not be had.
    fn first_fit(
        &self,
        within: Extent,
        context: &Context,
        admits: &dyn Fn(ZoneKey) -> bool,
    ) -> Result<Owned, bool> {
        let wanted = &context.wanted;
        let (mut from, mut found) = (within.start, Err(false));
        let walk = Walk::new(self, within.below(wanted.ceiling));
        walk.only(admits).until(&mut |_, free| {
            while found.is_err()
                && let Some(start) = wanted.first_in(Extent::new(from.max(free.start), free.end))
            {
                // If this fails, another CPU was quicker, or the frames belong to the emergency reserve.
                let outcome = self.alloc_exact(Extent::at(start, wanted.frames), context);
                found = outcome.inspect_err(|&busy| from = busy + 1).or(Err(true));
            }
            found.is_ok()
        });
        found
    }
}
