//! Where memory and CPUs sit in a machine, and what memory can be used for.
//!
//! Everything here takes constant time and may be used in an interrupt handler.
#![forbid(unsafe_code)]

bitflags::bitflags! {
    /// What a bank of memory can do. A request names the ones it cannot do without.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct Capabilities: u8 {
        /// Devices can reach it.
        const DMA = 1;
        /// Faster than the rest, such as core-coupled RAM.
        const FAST = 1 << 1;
        /// Outside the chip, such as PSRAM.
        const EXTERNAL = 1 << 2;
    }
}

#[cfg(feature = "defmt-1")]
impl defmt::Format for Capabilities {
    fn format(&self, f: defmt::Formatter<'_>) {
        // Bit 0 is DMA, bit 1 FAST and bit 2 EXTERNAL.
        defmt::write!(f, "Capabilities({=u8:#05b})", self.bits());
    }
}

/// A NUMA node. A machine without NUMA is node 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "defmt-1", derive(defmt::Format))]
pub struct NodeId(u16);

impl NodeId {
    /// Wraps the firmware's number for the node.
    #[must_use]
    pub const fn new(id: u16) -> Self {
        Self(id)
    }

    /// The plain number.
    #[must_use]
    pub const fn get(self) -> u16 {
        self.0
    }
}

/// A CPU, by any number that the kernel likes. Ids may be sparse, and larger than the number of
/// caches; ids from 0 upward are sure to get a cache each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "defmt-1", derive(defmt::Format))]
pub struct CpuId(usize);

impl CpuId {
    /// Its place in a table of `mask + 1` entries, a power of two. A larger id folds in its higher
    /// bytes, where APIC ids and affinity levels tell clusters apart.
    #[inline]
    pub(crate) const fn slot(self, mask: usize) -> usize {
        let id = self.0;
        if id <= mask {
            return id;
        }
        super::hint::cold_path();
        (id ^ id >> 8 ^ id >> 16) & mask
    }

    /// Wraps the kernel's number for the CPU.
    #[must_use]
    pub const fn new(id: usize) -> Self {
        Self(id)
    }

    /// The plain number.
    #[must_use]
    pub const fn get(self) -> usize {
        self.0
    }
}

/// A task or thread, by any number that no other live one has, such as the address of its control
/// block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt-1", derive(defmt::Format))]
pub struct TaskId(usize);

impl TaskId {
    /// Wraps the kernel's number for the task.
    #[must_use]
    pub const fn new(id: usize) -> Self {
        Self(id)
    }

    /// The plain number.
    #[must_use]
    pub const fn get(self) -> usize {
        self.0
    }
}
