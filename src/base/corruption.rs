//! What `validate` finds, in every layer.
#![forbid(unsafe_code)]

use core::fmt;

/// A contradiction in an allocator's own records: a stray write, or a misuse that cannot be seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt-1", derive(defmt::Format))]
pub struct Corruption {
    what: &'static str,
    /// Where it shows: physical for frames, a pointer's for heaps and caches.
    pub address: u64,
}

impl Corruption {
    pub(crate) const fn new(what: &'static str, address: u64) -> Self {
        Self { what, address }
    }
}

/// For `validate`, which tells the hook the rest.
#[cfg(feature = "debug")]
impl From<super::misuse::Misuse> for Corruption {
    fn from(misuse: super::misuse::Misuse) -> Self {
        Self::new("a stray write, which `check_blocks` would have named", misuse.address)
    }
}

impl fmt::Display for Corruption {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "corrupt allocator: {} (near {:#x})", self.what, self.address)
    }
}

impl core::error::Error for Corruption {}
