//! Numbers the NUMA nodes that have memory from 0, so that a table can have a row for each.
#![forbid(unsafe_code)]

use crate::NodeId;
use crate::frames::PageSource;
use crate::platform::{Cpus, Platform};

/// A bit for each node, by its id modulo the bits in a word. Any other node counts as the first.
#[derive(Clone, Copy)]
pub(crate) struct NodeSet(pub(super) usize);

impl NodeSet {
    /// Never empty. A board has one node.
    pub(crate) fn of<P: Platform>(pages: PageSource<'_, P>) -> Self {
        let bits = || pages.nodes().fold(0, |bits, node| bits | Self::bit(node));
        Self(if P::CPU_CACHES { bits().max(1) } else { 1 })
    }

    pub(crate) fn len(self) -> usize {
        self.0.count_ones() as usize
    }

    /// The index of the running CPU's node.
    #[inline]
    pub(crate) fn home<P: Platform>(self) -> usize {
        if self.is_single::<P>() { 0 } else { self.index(P::Cpus::node()) }
    }

    /// The index of the node that has the frame around `address`.
    pub(crate) fn at<P: Platform>(self, pages: PageSource<'_, P>, address: usize) -> usize {
        if self.is_single::<P>() { 0 } else { self.index(pages.node_of(address)) }
    }

    #[inline]
    fn is_single<P: Platform>(self) -> bool {
        !P::CPU_CACHES || self.0 & self.0.wrapping_sub(1) == 0
    }

    fn index(self, node: NodeId) -> usize {
        let bit = Self::bit(node);
        if self.0 & bit == 0 { 0 } else { Self(self.0 & (bit - 1)).len() }
    }

    fn bit(node: NodeId) -> usize {
        1usize.wrapping_shl(node.get().into())
    }
}
