//! The heap's figures, tier by tier.
#![forbid(unsafe_code)]

use core::fmt;

use crate::Bytes;

/// The memory that one tier of the heap holds. Its method takes constant time, in any context.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "defmt-1", derive(defmt::Format))]
#[non_exhaustive]
pub struct TierStats {
    /// In live blocks, by their usable sizes.
    pub used: Bytes,
    /// Held by the tier, and in no live block.
    pub free: Bytes,
    /// In headers, bitmaps and tails too short to use.
    pub overhead: Bytes,
}

impl TierStats {
    /// The sum of the three.
    #[must_use]
    pub fn total(&self) -> Bytes {
        self.used + self.free + self.overhead
    }
}

/// The heap's figures. `Display` gives a table, in bytes. Its methods take constant time, in any
/// context.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "defmt-1", derive(defmt::Format))]
#[non_exhaustive]
pub struct HeapStats {
    /// Small blocks, in the slabs of the size classes.
    pub slabs: TierStats,
    /// Medium blocks, in spans of frames.
    pub spans: TierStats,
    /// Large blocks, each a run of frames.
    pub runs: TierStats,
    /// The boot heap, which lies inside the `Memory` and not in frames.
    pub boot: TierStats,
    /// The heap's own tables, and the records that it shares with the typed caches.
    pub state: Bytes,
    /// The most free memory that the heap keeps at hand: in all CPUs' caches, and in empty slabs, spans
    /// and runs. It is given back before a request fails.
    pub cache_capacity: Bytes,
    /// Requests that failed since start-up.
    pub failures: u64,
    /// The sizes that the live blocks were asked for with. The tiers also count red zones and the quarantine.
    #[cfg(feature = "debug")]
    pub(crate) asked: Bytes,
}

impl HeapStats {
    /// In live blocks, those of the boot heap included.
    #[must_use]
    pub fn used(&self) -> Bytes {
        #[cfg(feature = "debug")]
        return self.asked + self.boot.used;
        #[cfg(not(feature = "debug"))]
        return self.slabs.used + self.spans.used + self.runs.used + self.boot.used;
    }

    /// All that the heap has taken from the frames: three tiers and its state.
    #[must_use]
    pub fn held(&self) -> Bytes {
        self.slabs.total() + self.spans.total() + self.runs.total() + self.state
    }
}

impl fmt::Display for TierStats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} used, {} free, {} overhead", self.used, self.free, self.overhead)
    }
}

impl fmt::Display for HeapStats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "heap bytes          used         free     overhead        total")?;
        let state = TierStats { overhead: self.state, ..TierStats::default() };
        let names = ["slabs", "spans", "runs", "state", "boot"];
        for (name, tier) in names.iter().zip([self.slabs, self.spans, self.runs, state, self.boot])
        {
            write!(f, "{name:<11}")?;
            for figure in [tier.used, tier.free, tier.overhead, tier.total()] {
                write!(f, " {:>12}", figure.get())?;
            }
            writeln!(f)?;
        }
        write!(f, "failed requests: {}", self.failures)
    }
}
