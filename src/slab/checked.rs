//! A typed cache as an engine of the `debug` feature. The library's own caches, and those of objects with no size, go unchecked.

use core::ops::Range;

use super::{Cache, RawCache};
use crate::debug::{Block, Engine, Inspect, Layer, Ledger, Reach, Since};
use crate::frames::Frames;
use crate::platform::{Cpus, Platform};
use crate::sync::Lock;
use crate::{Misuse, MisuseKind, TaskId};

impl<P: Platform> RawCache<P> {
    #[inline]
    pub(super) fn checked(&self) -> Option<Layer<&Self>> {
        self.is_checked().then_some(Layer(self))
    }
}

impl<P: Platform> Reach for &RawCache<P> {
    fn stack_end(&self, address: usize) -> Option<usize> {
        self.frames.pages().reach().stack_end(address)
    }

    fn is_mapped(&self, address: usize) -> bool {
        self.frames.pages().reach().is_mapped(address)
    }
}

// SAFETY: a checked cache hands out every object through its layer, and `find` knows each slot.
unsafe impl<P: Platform> Engine for &RawCache<P> {
    type Platform = P;

    fn ledger(&self) -> &Lock<Ledger, P> {
        &self.ledger
    }

    fn name(&self) -> &'static str {
        self.name
    }

    fn task(&self) -> Option<TaskId> {
        P::Cpus::task()
    }

    fn limit(&self) -> usize {
        (self.ram() / 64).min(16 << 20)
    }

    unsafe fn block_at(&self, address: usize) -> Result<Range<usize>, MisuseKind> {
        // SAFETY: a live object there is the caller's, so its slab stays.
        unsafe { self.find(address) }.map(|_| address..address + self.slot_size())
    }

    fn holds(&self, address: usize) -> bool {
        self.frames.pages().holds(address)
    }

    unsafe fn release(&self, whole: Range<usize>) {
        // SAFETY: the slot is live, and nothing uses it.
        _ = unsafe { self.free_slot(whole.start) };
    }

    fn tell(&self, misuse: Misuse, must: bool) {
        self.frames.pages().tell(misuse, must);
    }
}

impl<P: Platform> Inspect for RawCache<P> {
    fn mark(&self) {
        Layer(self).mark();
    }

    fn walk(&self, since: Since, visit: &mut dyn FnMut(Block)) -> Result<(), Misuse> {
        Layer(self).walk(since, visit)
    }

    fn check_blocks(&self) -> Result<(), Misuse> {
        Layer(self).check_blocks()
    }
}

impl<T, P: Platform> Inspect for Cache<T, P> {
    fn mark(&self) {
        self.raw.mark();
    }

    fn walk(&self, since: Since, visit: &mut dyn FnMut(Block)) -> Result<(), Misuse> {
        self.raw.walk(since, visit)
    }

    fn check_blocks(&self) -> Result<(), Misuse> {
        self.raw.check_blocks()
    }
}

/// A free frame is checked when it is allocated again, and not by `check_blocks`. On a board, runs have no origins.
impl<P: Platform> Inspect for Frames<P> {
    fn mark(&self) {
        self.pages().mark_runs();
        RawCache::map_all(self.pages(), RawCache::mark).for_each(drop);
    }

    fn walk(&self, since: Since, visit: &mut dyn FnMut(Block)) -> Result<(), Misuse> {
        self.pages().walk_runs(since, visit);
        RawCache::map_all(self.pages(), |cache| cache.walk(since, visit)).fold(Ok(()), Result::and)
    }

    fn check_blocks(&self) -> Result<(), Misuse> {
        RawCache::map_all(self.pages(), RawCache::check_blocks).try_for_each(|it| it)
    }
}
