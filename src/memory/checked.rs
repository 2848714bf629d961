//! The kernel's heap under the `debug` feature: the three tiers, and blocks that lie against an unmapped page.
//!
//! The boot heap's blocks go unchecked. They move with a `Memory`, so no list could hold them.

use core::alloc::Layout;
use core::ops::Range;
use core::ptr::NonNull;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use super::Memory;
use crate::base::hint::MAY_BE_BOARD;
use crate::debug::{Block, Calls, Engine, Inspect, Layer, Ledger, Reach, Since, Stamp};
use crate::heap::KernelHeap;
use crate::platform::{Cpus, Platform};
use crate::sync::Lock;
use crate::{Misuse, MisuseKind, TaskId};

/// How many unmapped blocks are remembered.
const GRAVES: usize = if MAY_BE_BOARD { 0 } else { 1024 };

/// All its bytes are zero at first.
pub(crate) struct Guards<P> {
    /// One block in this many is guarded, or none if it is 0.
    pub(crate) one_in: AtomicU32,
    draws: AtomicU32,
    /// A ring, and how many it has ever taken.
    graves: Lock<([Option<Block>; GRAVES], usize), P>,
}

impl<P> Guards<P> {
    pub(super) const fn new() -> Self {
        Self {
            one_in: AtomicU32::new(0),
            draws: AtomicU32::new(0),
            graves: Lock::new(([None; GRAVES], 0)),
        }
    }

    /// Steps by the golden ratio, since every Nth block could fall in step with a loop. CPUs that race draw alike.
    #[inline(always)]
    fn is_drawn(&self) -> bool {
        let one_in = self.one_in.load(Relaxed);
        one_in != 0 && {
            let draw = self.draws.load(Relaxed).wrapping_add(0x9e37_79b9);
            self.draws.store(draw, Relaxed);
            draw <= u32::MAX / one_in
        }
    }
}

pub(super) struct Checked<'a, P: Platform, const BOOT: usize> {
    memory: &'a Memory<P, BOOT>,
    heap: KernelHeap<'a, P>,
}

/// How far `address` is from the bytes of `block`.
fn distance(block: &Block, address: usize) -> u64 {
    let (address, end) = (address as u64, block.address + block.size.get());
    block.address.saturating_sub(address) + (address + 1).saturating_sub(end)
}

impl<P: Platform, const BOOT: usize> Memory<P, BOOT> {
    /// `None` before the start.
    #[inline(always)]
    pub(super) fn checked(&self) -> Option<Layer<Checked<'_, P, BOOT>>> {
        self.heap().map(|heap| Layer(Checked { memory: self, heap }))
    }

    /// `None` also if the address is the boot heap's.
    #[inline(always)]
    pub(super) fn checked_at(&self, address: usize) -> Option<Layer<Checked<'_, P, BOOT>>> {
        self.checked().filter(|_| !self.boot.holds(address))
    }

    /// Names the block that a page fault at `address` ran past, or that was freed there. `instruction` is the address of the
    /// one that faulted. `None` if no guarded block is within a page of it.
    ///
    /// Takes a walk of the live blocks. A fault handler may call it, unless the fault was inside the allocator.
    #[must_use]
    pub fn explain_fault(&self, address: usize, instruction: usize) -> Option<Misuse> {
        let layer = self.checked().filter(|it| it.0.is_mapped_apart(address))?;
        // A guard page lies between two blocks, and the one before it is the nearer if it ends there.
        let mut nearest = layer.0.graves().min_by_key(|it| distance(it, address));
        _ = layer.walk(Since::Start, &mut |block| {
            nearest =
                [Some(block), nearest].into_iter().flatten().min_by_key(|it| distance(it, address));
        });
        let block = nearest.filter(|it| distance(it, address) <= 2 * P::FRAME_SIZE as u64)?;
        let kind = match block.freed {
            Some(_) => MisuseKind::UseAfterFree,
            None if (address as u64) < block.address => MisuseKind::Underflow,
            None => MisuseKind::Overflow,
        };
        let found = Stamp::new(&Calls::at(instruction), P::Cpus::task(), true).origin();
        Some(Misuse { block: Some(block), found: Some(found), ..kind.at(address as u64) })
    }
}

impl<P: Platform, const BOOT: usize> Layer<Checked<'_, P, BOOT>> {
    /// If it is only to take what is `at_hand`, a failure is no failure of the heap's.
    #[inline(always)]
    pub(super) fn alloc_block(
        &self,
        layout: Layout,
        zeroed: bool,
        at_hand: bool,
    ) -> Option<NonNull<[u8]>> {
        let memory = self.0.memory;
        let guarded =
            memory.guards.is_drawn().then(|| self.alloc_guarded(layout, zeroed)).flatten();
        guarded.or_else(|| {
            self.alloc(layout, zeroed, |whole| {
                let block = if at_hand {
                    memory.alloc_at_hand(whole, false)
                } else {
                    memory.alloc_unchecked(whole, false)
                };
                block.map(NonNull::cast)
            })
        })
    }

    /// Leaves the last quarter of RAM to blocks that do not take a page each.
    #[inline(never)]
    fn alloc_guarded(&self, layout: Layout, zeroed: bool) -> Option<NonNull<[u8]>> {
        let space = self.0.memory.fallback.get().filter(|space| space.can_map())?;
        self.alloc_at_end((layout, P::FRAME_SIZE), zeroed, |size| space.map_spare(size))
    }

    /// # Safety
    /// As for `Memory::realloc_any`.
    pub(super) unsafe fn realloc_block(
        &self,
        address: usize,
        old: Option<Layout>,
        new: Layout,
    ) -> Option<NonNull<[u8]>> {
        let (old, take) =
            ((address, old.map(|it| it.size())), |quietly| self.alloc_block(new, false, quietly));
        // SAFETY: the block is the caller's, who uses only the result if there is one.
        unsafe { self.realloc(old, new, take) }.map_err(|it| self.0.tell(it, true)).ok()?
    }
}

impl<P: Platform, const BOOT: usize> Checked<'_, P, BOOT> {
    /// The newest first.
    fn graves(&self) -> impl Iterator<Item = Block> {
        let graves = &self.memory.guards.graves;
        let buried = graves.with(|(_, buried)| *buried);
        (0..buried)
            .rev()
            .take(GRAVES)
            .filter_map(|index| graves.with(|(ring, _)| ring[index % ring.len()]))
    }
}

impl<P: Platform, const BOOT: usize> Reach for Checked<'_, P, BOOT> {
    #[inline(always)]
    fn stack_end(&self, address: usize) -> Option<usize> {
        self.heap.stack_end(address)
    }

    fn is_mapped(&self, address: usize) -> bool {
        self.heap.is_mapped(address)
    }
}

// SAFETY: it is the heap's engine and the fallback's, whose blocks all come through a layer on the heap's ledger.
unsafe impl<P: Platform, const BOOT: usize> Engine for Checked<'_, P, BOOT> {
    type Platform = P;

    #[inline(always)]
    fn ledger(&self) -> &Lock<Ledger, P> {
        self.heap.ledger()
    }

    #[inline(always)]
    fn task(&self) -> Option<TaskId> {
        self.heap.task()
    }

    #[inline(always)]
    fn limit(&self) -> usize {
        self.heap.limit()
    }

    /// A mapped block's header may lie anywhere in its first page.
    #[inline(always)]
    unsafe fn block_at(&self, address: usize) -> Result<Range<usize>, MisuseKind> {
        // SAFETY: a live block there is the caller's, so its slab stays.
        unsafe { self.heap.block_at(address) }.or_else(|kind| {
            let page = address & !(P::FRAME_SIZE - 1);
            self.memory
                .fallback
                .find::<P>(page, None)
                .ok_or(kind)?
                .map(|(_, size)| page..page + size)
        })
    }

    fn holds(&self, address: usize) -> bool {
        self.heap.holds(address) || self.is_mapped_apart(address)
    }

    #[inline(always)]
    unsafe fn release(&self, whole: Range<usize>) {
        // SAFETY: the block goes back to where it came from, and nothing uses it.
        unsafe {
            match self.memory.fallback.get().filter(|space| space.contains(whole.start)) {
                Some(space) => space.free(whole.start),
                None => self.heap.release(whole),
            }
        }
    }

    #[inline(always)]
    fn is_mapped_apart(&self, address: usize) -> bool {
        self.memory.fallback.get().is_some_and(|space| space.contains(address))
    }

    fn bury(&self, block: Block) {
        self.memory.guards.graves.with(|(ring, buried)| {
            if let Some(index) = buried.checked_rem(ring.len()) {
                (ring[index], *buried) = (Some(block), buried.wrapping_add(1));
            }
        });
    }

    fn buried_at(&self, address: usize) -> Option<Block> {
        self.is_mapped_apart(address)
            .then(|| self.graves().find(|it| it.address == address as u64))
            .flatten()
    }

    fn tell(&self, misuse: Misuse, must: bool) {
        self.heap.tell(misuse, must);
    }
}

/// Blocks from before [`init`](Memory::init) are left out.
impl<P: Platform, const BOOT: usize> Inspect for Memory<P, BOOT> {
    fn mark(&self) {
        self.checked().inspect(|layer| layer.mark());
        self.frames.mark();
    }

    fn walk(&self, since: Since, visit: &mut dyn FnMut(Block)) -> Result<(), Misuse> {
        self.checked()
            .map_or(Ok(()), |layer| layer.walk(since, visit))
            .and(self.frames.walk(since, visit))
    }

    fn check_blocks(&self) -> Result<(), Misuse> {
        self.checked().map_or(Ok(()), |layer| layer.check_blocks())?;
        self.frames.check_blocks()
    }
}
