//! A request after it has been checked and put in frames.

use super::constraints::Constraints;
use crate::frames::meta::{Holder, Lifetime, ZoneKey};
use crate::{Capabilities, NodeId};

#[derive(Clone, Copy)]
pub(crate) struct Context {
    pub(crate) wanted: Constraints,
    pub(crate) lifetime: Lifetime,
    pub(crate) holder: Holder,
    pub(crate) capabilities: Capabilities,
    /// The node to try first.
    pub(crate) node: NodeId,
    pub(crate) only_that_node: bool,
    /// It may take the emergency reserve.
    pub(crate) critical: bool,
}

impl Context {
    /// For unmovable frames of any zone.
    #[inline]
    pub(crate) fn new(wanted: Constraints, holder: Holder, node: NodeId) -> Self {
        let (lifetime, capabilities) = (Lifetime::Unmovable, Capabilities::empty());
        Self {
            wanted,
            lifetime,
            holder,
            capabilities,
            node,
            only_that_node: false,
            critical: false,
        }
    }

    /// For a run whose place has been chosen.
    pub(crate) fn placed(holder: Holder, lifetime: Lifetime, critical: bool) -> Self {
        Self { lifetime, critical, ..Self::new(Constraints::anywhere(1), holder, NodeId::new(0)) }
    }

    /// Whether the request may be served from a zone with that key.
    #[inline]
    pub(crate) fn admits(&self, key: ZoneKey) -> bool {
        key.capabilities().contains(self.capabilities)
            && (!self.only_that_node || key.node() == self.node)
    }
}
