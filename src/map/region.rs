//! One entry of a memory map, and the type numbers of the boot protocols.

use core::fmt;

use crate::{Capabilities, NodeId, PhysRange};

/// What the firmware says about a range. Where regions overlap, the least usable kind wins.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt-1", derive(defmt::Format))]
#[non_exhaustive]
pub enum RegionKind {
    /// Free RAM.
    Usable,
    /// Never used. Unknown type numbers become this.
    #[default]
    Reserved,
    /// ACPI tables: usable after [`Frames::reclaim`](crate::Frames::reclaim).
    AcpiReclaimable,
    /// Kept by ACPI across sleep; never used.
    AcpiNvs,
    /// The loader's or boot services' memory: usable after
    /// [`Frames::reclaim`](crate::Frames::reclaim).
    BootloaderReclaimable,
    /// Faulty RAM; never used.
    Bad,
}

impl RegionKind {
    /// From the type of an E820 entry, as the BIOS, PVH and ACPI give it.
    #[must_use]
    pub const fn from_e820(number: u32) -> Self {
        match number {
            1 => Self::Usable,
            3 => Self::AcpiReclaimable,
            4 => Self::AcpiNvs,
            5 => Self::Bad,
            _ => Self::Reserved,
        }
    }

    /// From the type of a Multiboot2 memory map entry. The loader lists the kernel, its modules and
    /// the boot information as usable: exclude them.
    #[must_use]
    pub const fn from_multiboot2(number: u32) -> Self {
        Self::from_e820(number)
    }

    /// From a UEFI memory type, in a map taken at the exit from boot services.
    ///
    /// Boot services' code and data become [`BootloaderReclaimable`](Self::BootloaderReclaimable):
    /// they hold the stack and page tables that the firmware left running. The loader's code and
    /// data hold the running image and stay [`Reserved`](Self::Reserved).
    #[must_use]
    pub const fn from_uefi(number: u32) -> Self {
        match number {
            3 | 4 => Self::BootloaderReclaimable,
            7 => Self::Usable,
            8 => Self::Bad,
            9 => Self::AcpiReclaimable,
            10 => Self::AcpiNvs,
            _ => Self::Reserved,
        }
    }

    /// From the type of a Limine memory map entry.
    #[must_use]
    pub const fn from_limine(number: u64) -> Self {
        match number {
            0 => Self::Usable,
            2 => Self::AcpiReclaimable,
            3 => Self::AcpiNvs,
            4 => Self::Bad,
            5 => Self::BootloaderReclaimable,
            _ => Self::Reserved,
        }
    }
}

impl fmt::Display for RegionKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Usable => "usable",
            Self::Reserved => "reserved",
            Self::AcpiReclaimable => "acpi-reclaimable",
            Self::AcpiNvs => "acpi-nvs",
            Self::BootloaderReclaimable => "bootloader-reclaimable",
            Self::Bad => "bad",
        })
    }
}

/// One raw entry of a memory map. The default is empty, so it can pad an array.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt-1", derive(defmt::Format))]
pub struct Region {
    range: PhysRange,
    kind: RegionKind,
    node: NodeId,
    capabilities: Capabilities,
}

impl Region {
    /// A region on node 0 that devices can reach.
    #[must_use]
    pub const fn new(range: PhysRange, kind: RegionKind) -> Self {
        Self { range, kind, node: NodeId::new(0), capabilities: Capabilities::DMA }
    }

    /// Free RAM.
    #[must_use]
    pub const fn usable(range: PhysRange) -> Self {
        Self::new(range, RegionKind::Usable)
    }

    /// An exclusion: never handed out or written, whatever other regions say.
    #[must_use]
    pub const fn reserved(range: PhysRange) -> Self {
        Self::new(range, RegionKind::Reserved)
    }

    /// Puts the region on a NUMA node. Where RAM regions overlap, the one that starts lower decides.
    #[must_use]
    pub const fn on_node(self, node: NodeId) -> Self {
        Self { node, ..self }
    }

    /// Replaces the capabilities, which are [`DMA`](Capabilities::DMA) at first.
    #[must_use]
    pub const fn with_capabilities(self, capabilities: Capabilities) -> Self {
        Self { capabilities, ..self }
    }

    /// The addresses.
    #[must_use]
    pub const fn range(self) -> PhysRange {
        self.range
    }

    /// What the firmware said.
    #[must_use]
    pub const fn kind(self) -> RegionKind {
        self.kind
    }

    /// The NUMA node.
    #[must_use]
    pub const fn node(self) -> NodeId {
        self.node
    }

    /// What the memory can do.
    #[must_use]
    pub const fn capabilities(self) -> Capabilities {
        self.capabilities
    }
}

impl fmt::Display for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.range, self.kind)
    }
}
