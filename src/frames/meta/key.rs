//! What sets one zone apart from another.
#![forbid(unsafe_code)]

use crate::{Capabilities, NodeId};

/// A node, a set of capabilities and an address band, in 31 bits. Keys sort in the order in which zones are tried.
///
/// ```text
///  30     28 27        24 23    8 7            0
/// | scarcity | bands above | node | capabilities |
/// ```
///
/// Scarce memory is used last: external memory is the scarcest, then DMA, then fast memory. Low bands come after
/// high ones, since some devices can reach only low addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ZoneKey(pub(super) u32);

impl ZoneKey {
    pub(crate) const FIRST: Self = Self(0);
    /// No zone has it, since there are fewer than 15 bands.
    pub(crate) const NONE: Self = Self(u32::MAX >> 1);

    pub(crate) fn new(node: NodeId, capabilities: Capabilities, bands_above: u8) -> Self {
        let scarcity = [Capabilities::EXTERNAL, Capabilities::DMA, Capabilities::FAST]
            .into_iter()
            .fold(0, |bits, scarce| bits << 1 | u32::from(capabilities.contains(scarce)));
        let place = u32::from(node.get()) << 8 | u32::from(capabilities.bits());
        Self(scarcity << 28 | u32::from(bands_above) << 24 | place)
    }

    #[inline]
    pub(crate) const fn node(self) -> NodeId {
        NodeId::new((self.0 >> 8) as u16)
    }

    #[inline]
    pub(crate) const fn capabilities(self) -> Capabilities {
        Capabilities::from_bits_retain(self.0 as u8)
    }

    pub(crate) const fn scarcity(self) -> u8 {
        (self.0 >> 28) as u8
    }

    /// Whether the two differ in nothing but their band, so that one run may span both.
    pub(crate) fn is_alike(self, other: Self) -> bool {
        (self.0 ^ other.0) << 8 == 0
    }
}
