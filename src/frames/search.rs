//! The order in which free memory is tried: node by distance, zone by preference, quick then complete.
#![forbid(unsafe_code)]

use core::iter;
use core::ops::ControlFlow;

use super::Frames;
use super::descriptor::{Holding, Lifetime, State};
use super::shape::Shape;
use super::table::Zone;
use crate::extent::{Extent, Frame};
use crate::platform::Platform;
use crate::{Capabilities, NodeId};

/// A request, checked and in frames.
#[derive(Clone, Copy)]
pub(super) struct Want {
    pub(super) shape: Shape,
    pub(super) lifetime: Lifetime,
    /// What to record for the run; `NONE` for one that gets tags instead.
    pub(super) state: State,
    pub(super) capabilities: Capabilities,
    pub(super) node: NodeId,
    pub(super) only_that_node: bool,
    /// It may take the emergency reserve, now.
    pub(super) critical: bool,
    /// It may span zones that differ only in their band, now.
    pub(super) spanning: bool,
}

impl Want {
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn anywhere(shape: Shape, state: State) -> Self {
        let (lifetime, capabilities, node) =
            (Lifetime::Unmovable, Capabilities::empty(), NodeId::new(0));
        Self {
            shape,
            lifetime,
            state,
            capabilities,
            node,
            only_that_node: false,
            critical: false,
            spanning: false,
        }
    }

    #[inline(always)]
    pub(super) fn admits(&self, zone: &Zone) -> bool {
        zone.key.capabilities().contains(self.capabilities)
            && zone.extent.start < self.shape.ceiling
            && (!self.only_that_node || zone.key.node == self.node)
    }

    #[inline(always)]
    pub(super) fn holding(&self) -> Holding {
        Holding::sole(self.state, self.shape.frames)
    }
}

/// A run that has been taken and recorded.
#[derive(Clone, Copy)]
pub(super) struct Found {
    pub(super) start: Frame,
    pub(super) clean: bool,
}

impl<P: Platform> Frames<P> {
    /// Serves a request from the pools as they are, if any range there satisfies it.
    #[inline(always)]
    pub(super) fn search(&self, want: &Want) -> Option<Found> {
        let first = self.zones.get().filter(|zone| zone.key.node == want.node && want.admits(zone));
        let found = first.and_then(
            #[inline(always)]
            |zone| Self::take_quickly(zone, want),
        );
        let found = found.or_else(|| self.search_all_nodes(want))?;
        self.note_taken(want.shape.frames);
        Some(found)
    }

    #[inline(never)]
    fn take_quickly(zone: &Zone, want: &Want) -> Option<Found> {
        zone.lock::<P, _>(
            #[inline(always)]
            |pool| {
                if zone.spare(want.critical) < want.shape.frames {
                    return None;
                }
                let taken = pool.take(&want.shape, want.lifetime)?;
                if want.state != State::NONE {
                    pool.record(taken.stretch, taken.start, want.holding());
                }
                Some(Found { start: taken.start, clean: taken.clean })
            },
        )
    }

    #[inline(never)]
    fn search_all_nodes(&self, want: &Want) -> Option<Found> {
        self.search_node(want, want.node)
            .or_else(|| self.other_nodes(want.node).find_map(|node| self.search_node(want, node)))
    }

    fn search_node(&self, want: &Want, node: NodeId) -> Option<Found> {
        let admits = |zone: &Zone| zone.key.node == node && want.admits(zone);
        let (mut spare, mut zones) = (0, 0);
        for zone in self.zone_list().filter(|zone| admits(zone)) {
            (spare, zones) = (spare + zone.spare(want.critical), zones + 1);
            if zone.spare(want.critical) < want.shape.frames {
                continue;
            }
            let found = Self::take_quickly(zone, want).or_else(|| {
                // For whole blocks the quick search is complete.
                let within =
                    if want.shape.is_whole_blocks() { Extent::default() } else { zone.extent };
                self.take_anywhere(want, within, &|other| core::ptr::eq(other, zone))
            });
            if found.is_some() {
                return found;
            }
        }
        let may_span =
            want.spanning && zones > 1 && want.shape.frames > 1 && spare >= want.shape.frames;
        if may_span { self.take_anywhere(want, Extent::ALL, &admits) } else { None }
    }

    /// First fit, by a walk of all free ranges.
    #[inline(never)]
    fn take_anywhere(
        &self,
        want: &Want,
        within: Extent,
        admits: &dyn Fn(&Zone) -> bool,
    ) -> Option<Found> {
        let within = within.clip(Extent::new(Frame(0), want.shape.ceiling));
        let mut resume = within.start;
        let walk = self.walk_free(within, admits, &mut |_, free| {
            while let Some(start) =
                want.shape.first_in(Extent::new(resume.max(free.start), free.end))
            {
                match self.take_exact(
                    Extent::at(start, want.shape.frames),
                    want.lifetime,
                    want.critical,
                ) {
                    Ok(clean) => return ControlFlow::Break(Found { start, clean }),
                    // Another CPU was quicker, or the frame belongs to the emergency reserve.
                    Err(busy) => resume = busy + 1,
                }
            }
            ControlFlow::Continue(())
        });
        let found = walk.break_value()?;
        if want.state != State::NONE {
            self.record(found.start, want.holding());
        }
        Some(found)
    }

    pub(super) fn record(&self, start: Frame, holding: Holding) {
        if let Some(stretch) = self.stretch_at(start) {
            stretch.zone().lock::<P, _>(|pool| pool.record(stretch, start, holding));
        }
    }

    /// The nodes that have memory, in ascending order.
    pub(crate) fn nodes(&self) -> impl Iterator<Item = NodeId> {
        let above =
            |last| self.zone_list().map(|it| it.key.node).filter(|&it| Some(it) > last).min();
        iter::successors(above(None), move |&last| above(Some(last)))
    }

    /// The nodes that have memory, except `from`, the nearest first.
    fn other_nodes(&self, from: NodeId) -> impl Iterator<Item = NodeId> {
        let others =
            move || self.zone_list().map(|zone| zone.key.node).filter(move |&it| it != from);
        let distances = others().next().and_then(|_| self.control.with::<P, _>(|it| it.distances));
        let rank = move |to| (distances.map_or(0, |distance| distance(from, to)), to);
        let beyond = move |last| others().map(rank).filter(|&it| Some(it) > last).min();
        iter::successors(beyond(None), move |&last| beyond(Some(last))).map(|(_, node)| node)
    }

    /// `node`, or the nearest one if it has no memory.
    #[inline]
    pub(super) fn home_of(&self, node: NodeId) -> Option<NodeId> {
        let has_memory = self.zone_list().any(|zone| zone.key.node == node);
        if has_memory { Some(node) } else { self.nearest_to(node) }
    }

    #[cold]
    fn nearest_to(&self, node: NodeId) -> Option<NodeId> {
        self.other_nodes(node).next()
    }
}
