//! Numbers the NUMA nodes from 0, as the *shelves* that the heap keeps its memory on.
#![forbid(unsafe_code)]

use super::{Carver, Label};
use crate::NodeId;
use crate::frames::Frames;
use crate::platform::{Cpus, Platform};

/// The nodes that had memory at start-up. Any other node counts as the first of them.
#[derive(Clone, Copy)]
pub(crate) struct Nodes(&'static [NodeId]);

impl Nodes {
    pub(crate) fn count_in<P: Platform>(frames: &Frames<P>) -> usize {
        frames.nodes().count().clamp(1, Label::SHELVES)
    }

    pub(crate) fn new<P: Platform>(frames: &Frames<P>, count: usize, carver: &mut Carver) -> Self {
        let mut nodes = frames.nodes();
        Self(carver.table(count, |_| nodes.next().unwrap_or_default()))
    }

    pub(crate) fn count(self) -> usize {
        self.0.len()
    }

    /// The running CPU's shelf.
    #[inline]
    pub(crate) fn home<P: Platform>(self) -> usize {
        if self.count() == 1 { 0 } else { self.shelf(P::Cpus::node()) }
    }

    pub(crate) fn shelf_at<P: Platform>(self, frames: &Frames<P>, address: usize) -> usize {
        if self.count() == 1 { 0 } else { self.shelf(frames.node_of(address)) }
    }

    /// The node to prefer when a shelf needs frames.
    pub(crate) fn preference(self, shelf: usize) -> Option<NodeId> {
        self.0.get(shelf).copied().filter(|_| self.count() > 1)
    }

    /// Every shelf, `first` first.
    pub(crate) fn starting_at(self, first: usize) -> impl Iterator<Item = usize> {
        (first..self.count()).chain(0..first)
    }

    fn shelf(self, node: NodeId) -> usize {
        self.0.iter().position(|&known| known == node).unwrap_or(0)
    }
}
