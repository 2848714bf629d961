//! How much free memory the heap and the typed caches may keep at hand. Each limit is a share of RAM,
//! so that a small machine with many CPUs keeps little.
#![forbid(unsafe_code)]

use super::Class;
use crate::frames::PageSource;
use crate::platform::Platform;

#[derive(Clone, Copy)]
pub(crate) struct Budget {
    /// In bytes.
    pub(crate) ram: usize,
    /// The CPUs that have caches of their own: a power of two.
    pub(crate) cpus: usize,
}

impl Budget {
    /// The most slots in a magazine. Not a power of two, or the tops of all magazines would fall in
    /// the same sets of the processor's cache.
    pub(crate) const MOST_SLOTS: usize = 68;

    pub(crate) fn of<P: Platform>(pages: PageSource<'_, P>) -> Self {
        let frames = usize::try_from(pages.total()).unwrap_or(usize::MAX);
        Self { ram: frames.saturating_mul(P::FRAME_SIZE), cpus: pages.cpu_slots() }
    }

    /// One CPU's part of a sixteenth of RAM, in bytes.
    pub(crate) fn per_cpu(self) -> usize {
        (self.ram / 16) >> self.cpus.trailing_zeros()
    }

    /// The most free bytes in a slab that a CPU may claim for itself.
    pub(crate) fn claim_limit(self) -> usize {
        if self.cpus == 1 { 0 } else { self.per_cpu() / Class::COUNT }
    }

    /// Slabs grow to about this many bytes. They stay smaller if that lets CPUs claim them.
    pub(crate) fn slab_limit(self) -> usize {
        match self.claim_limit() {
            limit @ 4096..16_384 => limit,
            _ => 16_384,
        }
    }

    /// The bytes of the next slab for a depot that has `held`. Long slabs have fewer headers to miss in the
    /// processor's cache, but on a small machine the unused ends of 40 classes' slabs add up.
    pub(super) fn next_slab(self, held: usize) -> usize {
        (if self.ram >= 48 << 20 { held } else { held / 8 }).min(self.slab_limit())
    }

    /// The most bytes that a depot keeps in empty slabs, unless it has only one.
    pub(super) fn empty_limit(self) -> usize {
        (self.ram / 1024).min(1 << 20)
    }
}
