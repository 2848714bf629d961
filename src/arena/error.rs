//! What can go wrong in an arena, with the figures needed to act on it.
#![forbid(unsafe_code)]

use core::alloc::Layout;
use core::fmt;

use crate::{Bytes, Capabilities, Corruption};

/// Why a range did not become a heap. The range was not written to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt-1", derive(defmt::Format))]
#[non_exhaustive]
pub enum InitError {
    /// The range cannot hold the control block and one block.
    #[non_exhaustive]
    TooSmall {
        /// The smallest range that works.
        needed: Bytes,
        /// The size of this one.
        available: Bytes,
    },
    /// The range is more than one arena can manage. A [`Heap`](super::Heap) takes it as several
    /// banks.
    #[non_exhaustive]
    TooLarge {
        /// The largest range that works.
        limit: Bytes,
    },
    /// The heap was started before.
    AlreadyStarted,
    /// A bank was added to a heap that has not been started.
    NotStarted,
    /// The buffer belongs to a heap already, or the range overlaps a bank of this one.
    InUse,
}

impl fmt::Display for InitError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::TooSmall { needed, available } => {
                write!(f, "a heap needs at least {needed}; the range has {available}")
            }
            Self::TooLarge { limit } => write!(f, "one range of a heap may have at most {limit}"),
            Self::AlreadyStarted => f.write_str("the heap is already started"),
            Self::NotStarted => f.write_str("the heap is not started: call `init` before `add`"),
            Self::InUse => f.write_str("the memory already belongs to a heap"),
        }
    }
}

impl core::error::Error for InitError {}

/// A request for which no free block was found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt-1", derive(defmt::Format))]
#[non_exhaustive]
pub struct OutOfMemory {
    /// The size that was asked for.
    pub size: Bytes,
    /// The alignment that was asked for.
    pub align: Bytes,
    /// What the request demanded of a bank.
    pub capabilities: Capabilities,
}

impl OutOfMemory {
    #[inline]
    pub(super) const fn new(layout: Layout, capabilities: Capabilities) -> Self {
        Self { size: Bytes::of(layout.size()), align: Bytes::of(layout.align()), capabilities }
    }
}

impl fmt::Display for OutOfMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "no free block of {} aligned to {}", self.size, self.align)?;
        if !self.capabilities.is_empty() {
            f.write_str(" in a bank with ")?;
            bitflags::parser::to_writer(&self.capabilities, f)?;
        }
        Ok(())
    }
}

impl core::error::Error for OutOfMemory {}

pub(super) const fn corrupt_at(address: usize) -> Corruption {
    Corruption::new("an arena's chunks and lists disagree", address as u64)
}

/// A hook for [`Heap::on_misuse`](super::Heap::on_misuse) that logs a `defmt` error line.
///
/// Its time, and whether an interrupt handler may call it, depend on the program's logger.
#[cfg(feature = "defmt-1")]
#[inline]
pub fn log_misuse(misuse: crate::Misuse) {
    #[cfg(feature = "debug")]
    defmt::error!("heap misuse: {}", defmt::Display2Format(&misuse));
    #[cfg(not(feature = "debug"))]
    defmt::error!("heap misuse: {} at {=u64:#x}", misuse.kind, misuse.address);
}

/// A hook for [`Heap::on_out_of_memory`](super::Heap::on_out_of_memory) that logs a `defmt` error
/// line.
///
/// Its time, and whether an interrupt handler may call it, depend on the program's logger.
#[cfg(feature = "defmt-1")]
#[inline]
pub fn log_out_of_memory(request: OutOfMemory) {
    let OutOfMemory { size, align, capabilities } = request;
    defmt::error!("heap out of memory: {} aligned to {}, {}", size, align, capabilities);
}
