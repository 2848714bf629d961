//! What sets one zone apart from another.
#![forbid(unsafe_code)]

use crate::{Capabilities, NodeId};

/// A node, a set of capabilities and an address band. Keys sort in the order in which zones are tried.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[repr(C, align(4))]
pub(crate) struct ZoneKey {
    /// Scarce memory is used last. The high byte ranks the capabilities: external memory is the scarcest,
    /// then DMA, then fast memory. The low byte counts the bands above this one, since some devices can
    /// reach only low addresses.
    scarcity: u16,
    node: NodeId,
    capabilities: u8,
}

impl ZoneKey {
    pub(crate) fn new(node: NodeId, capabilities: Capabilities, bands_above: u8) -> Self {
        let rank = [Capabilities::EXTERNAL, Capabilities::DMA, Capabilities::FAST]
            .into_iter()
            .fold(0, |bits, scarce| bits << 1 | u16::from(capabilities.contains(scarce)));
        Self {
            scarcity: rank << 8 | u16::from(bands_above),
            node,
            capabilities: capabilities.bits(),
        }
    }

    #[inline(always)]
    pub(crate) const fn node(self) -> NodeId {
        self.node
    }

    #[inline(always)]
    pub(crate) const fn capabilities(self) -> Capabilities {
        Capabilities::from_bits_retain(self.capabilities)
    }

    pub(crate) const fn scarcity(self) -> u16 {
        self.scarcity
    }

    /// The node and the scarcity as one number, which is quick to compare.
    #[inline(always)]
    pub(crate) const fn rank(self) -> u32 {
        (self.node.get() as u32) << 16 | self.scarcity as u32
    }

    /// Whether the two differ in nothing but their band, so that one run may span both.
    pub(crate) fn is_alike(self, other: Self) -> bool {
        (self.node, self.capabilities) == (other.node, other.capabilities)
    }
}
