//! The size of a machine, and how it is shared out among depots. Each limit is a share of RAM, so that a
//! small machine with many CPUs keeps little.
#![forbid(unsafe_code)]

use crate::NodeId;
use crate::frames::PageSource;
use crate::platform::{Cpus, Platform};

#[derive(Clone, Copy)]
pub(crate) struct Budget {
    /// In bytes.
    pub(crate) ram: usize,
    /// A power of two.
    pub(crate) cpus: usize,
    /// A bit for each node that has memory, by its id modulo the bits in a word. Never 0.
    pub(crate) nodes: usize,
}

impl Budget {
    pub(crate) fn of<P: Platform>(pages: PageSource<'_, P>) -> Self {
        let frames = usize::try_from(pages.total()).unwrap_or(usize::MAX);
        let nodes = || pages.nodes().fold(0, |bits, node| bits | bit(node)).max(1);
        let (cpus, nodes) = if P::CPU_CACHES { (pages.cpu_slots(), nodes()) } else { (1, 1) };
        Self { ram: frames.saturating_mul(P::FRAME_SIZE), cpus, nodes }
    }

    /// The bytes of a slab that a busy CPU claims: 256 slots, unless that is over a `part`-th of its RAM.
    #[inline]
    pub(crate) fn roomy(self, size: usize, part: usize) -> usize {
        size.saturating_mul(256).min((self.ram / part) >> self.cpus.trailing_zeros())
    }

    /// A depot for about each `share` bytes, up to one for each CPU on each node, and up to `most`.
    #[inline]
    pub(crate) fn groups(self, share: usize, most: usize) -> Groups {
        let nodes = (self.nodes.count_ones() as usize).min(most);
        let each = (self.ram.div_ceil(share).min(most) / nodes).min(self.cpus).max(1);
        let shift = each.ilog2();
        Groups {
            nodes: self.nodes,
            shift,
            len: nodes << shift,
            is_private: 1 << shift == self.cpus,
        }
    }
}

fn bit(node: NodeId) -> usize {
    1usize.wrapping_shl(node.get().into())
}

/// Numbers the depots of one cache: a row for each node, and in it a depot for each group of CPUs. If there
/// are more nodes than rows, the last depot serves the rest.
#[derive(Clone, Copy)]
pub(crate) struct Groups {
    pub(super) nodes: usize,
    /// A row has two to the power of this many depots.
    pub(super) shift: u32,
    pub(crate) len: usize,
    /// Whether every CPU has a depot to itself.
    pub(crate) is_private: bool,
}

impl Groups {
    pub(super) const ONE: Self = Self { nodes: 1, shift: 0, len: 1, is_private: false };

    #[inline]
    pub(crate) fn has_one_node(self) -> bool {
        self.nodes & (self.nodes - 1) == 0
    }

    /// The running CPU's depot.
    #[inline]
    pub(crate) fn home<P: Platform>(self) -> usize {
        let group = P::Cpus::id().get();
        if self.has_one_node() { self.column(group) } else { self.on(P::Cpus::node(), group) }
    }

    /// The depot of the same group as `home`, on the node of the frame around `address`.
    pub(crate) fn at<P: Platform>(
        self,
        pages: PageSource<'_, P>,
        address: usize,
        home: usize,
    ) -> usize {
        if !P::CPU_CACHES || self.has_one_node() {
            home
        } else {
            self.on(pages.node_of(address), home)
        }
    }

    /// A node without memory counts as the first.
    fn on(self, node: NodeId, group: usize) -> usize {
        let below = if self.nodes & bit(node) == 0 { 0 } else { self.nodes & (bit(node) - 1) };
        ((below.count_ones() as usize) << self.shift | self.column(group)).min(self.len - 1)
    }

    #[inline]
    fn column(self, group: usize) -> usize {
        group & ((1 << self.shift) - 1)
    }

    #[inline]
    pub(crate) fn are_on_one_node(self, one: usize, other: usize) -> bool {
        (one ^ other) >> self.shift == 0
    }
}
