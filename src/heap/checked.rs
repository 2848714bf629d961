//! The three tiers as an engine of the `debug` feature.

use core::ops::Range;

use super::KernelHeap;
use crate::debug::{Engine, Ledger, Reach};
use crate::platform::{Cpus, Platform};
use crate::sync::Lock;
use crate::{Misuse, MisuseKind, TaskId};

impl<P: Platform> Reach for KernelHeap<'_, P> {
    #[inline(always)]
    fn stack_end(&self, address: usize) -> Option<usize> {
        self.pages.reach().stack_end(address)
    }

    fn is_mapped(&self, address: usize) -> bool {
        self.pages.reach().is_mapped(address)
    }
}

// SAFETY: `Memory` hands out every block through a layer on this ledger, and `find` knows each tier.
unsafe impl<P: Platform> Engine for KernelHeap<'_, P> {
    type Platform = P;

    #[inline(always)]
    fn ledger(&self) -> &Lock<Ledger, P> {
        &self.state.ledger
    }

    #[inline(always)]
    fn task(&self) -> Option<TaskId> {
        P::Cpus::task()
    }

    #[inline(always)]
    fn limit(&self) -> usize {
        (self.state.budget.ram / 16).min(64 << 20)
    }

    #[inline(always)]
    unsafe fn block_at(&self, address: usize) -> Result<Range<usize>, MisuseKind> {
        // SAFETY: a live block there is the caller's, so its slab stays.
        unsafe { self.find(address, None) }.map(|block| address..address + block.usable_size::<P>())
    }

    fn holds(&self, address: usize) -> bool {
        self.pages.holds(address)
    }

    #[inline(always)]
    unsafe fn release(&self, Range { start, .. }: Range<usize>) {
        // SAFETY: nothing uses the block, and a fast path that fails has changed nothing.
        unsafe {
            if !Self::free_small(self.pages, start, None) && !self.free_binned(start, None) {
                _ = self.free(start, None);
            }
        }
    }

    fn tell(&self, misuse: Misuse, must: bool) {
        self.pages.tell(misuse, must);
    }
}
