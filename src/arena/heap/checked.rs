//! The banks of a [`Heap`] as an engine of the `debug` feature.

use core::alloc::Layout;
use core::ops::Range;
use core::ptr::NonNull;

use super::{Heap, call_hook};
use crate::arena::demand::Selector;
use crate::arena::place::GRANULE;
use crate::arena::range::Keeper;
use crate::debug::{Block, Engine, FRONT, Inspect, Layer, Ledger, QUEUES, Reach, Since};
use crate::platform::SingleCore;
use crate::sync::Lock;
use crate::{Misuse, MisuseKind, TaskId};

type NameTask = fn() -> Option<TaskId>;

pub(super) struct Checks {
    ledger: Lock<Ledger, SingleCore>,
    /// The bytes in each queue of the quarantine: of all banks, and of the open ones.
    held: Lock<[(usize, usize); QUEUES], SingleCore>,
    task: Lock<Option<NameTask>, SingleCore>,
}

impl Checks {
    pub(super) const fn new() -> Self {
        Self {
            ledger: Lock::new(Ledger::EMPTY),
            held: Lock::new([(0, 0); QUEUES]),
            task: Lock::new(None),
        }
    }

    /// The bytes in live blocks, as they were asked for.
    #[inline]
    pub(super) fn used(&self) -> usize {
        self.ledger.with(|ledger| ledger.used())
    }

    /// The bytes in quarantine: of all banks, and of the open ones.
    #[inline]
    pub(super) fn held(&self) -> (usize, usize) {
        self.held.with(|queues| queues.iter().copied().fold((0, 0), add))
    }
}

fn add(one: (usize, usize), other: (usize, usize)) -> (usize, usize) {
    (one.0.wrapping_add(other.0), one.1.wrapping_add(other.1))
}

/// `K` is `Heap`. The parameter makes the layer generic, for the reason at the top of `heap`.
pub(in crate::arena) struct Banks<'a, K>(&'a Heap, &'a K);

impl Heap {
    #[inline(always)]
    fn layer(&self) -> Layer<Banks<'_, Self>> {
        Layer(Banks(self, self))
    }

    /// `None` before the start, when every call fails as it does without the feature.
    #[inline(always)]
    pub(in crate::arena) fn checked(&self) -> Option<Layer<Banks<'_, Self>>> {
        self.ranges().next().map(|_| self.layer())
    }

    /// Sets a function that names the running task, for the origins of blocks. It runs in the context of each call, and must
    /// not allocate. Takes constant time.
    #[inline]
    pub fn name_tasks(&self, running: fn() -> Option<TaskId>) {
        self.checks.task.with(|task| *task = Some(running));
    }

    /// Makes the call with this return address the origin of `block`, or of its free if that came last. It is for a wrapper
    /// in C, past which no chain of frame pointers leads on Cortex-M. Takes constant time for each bank.
    ///
    /// # Safety
    ///
    /// `block` is null, or the caller has just allocated or freed it.
    #[inline]
    pub unsafe fn blame(&self, block: *const u8, return_address: usize) {
        // SAFETY: the ledger's lock is a critical section, as the banks' is.
        unsafe { self.layer().blame(block.addr(), return_address) }
    }
}

impl<K: Keeper> Layer<Banks<'_, K>> {
    /// A block of a bank with a cache line keeps its lines to itself. If it is only to take what is `at_hand`, the quarantine
    /// stays, and a failure is not counted.
    #[inline]
    pub(in crate::arena) fn alloc_in(
        &self,
        banks: impl Selector,
        layout: Layout,
        at_hand: bool,
    ) -> Option<NonNull<[u8]>> {
        let heap = self.0.0;
        let lines = match self.0.longest_step(|range| banks.admits(&range.control().role)) {
            1 => Some(layout),
            step => layout.align_to(step).ok().map(|it| it.pad_to_align()),
        };
        let block = lines.and_then(|lines| {
            self.alloc(lines, false, |whole| {
                let mut shares =
                    [4, 2, 1].into_iter().take_while(|&share| !at_hand && self.give_way(share));
                heap.try_banks(banks, whole)
                    .or_else(|| shares.find_map(|_| heap.try_banks(banks, whole)))
                    .map(NonNull::cast)
            })
        });
        if block.is_none() && !at_hand {
            heap.fail(banks, layout);
        }
        block
    }

    /// The size of the live block at `address`. It reads only headers that the ledger leads to, so any address will do.
    #[inline]
    pub(in crate::arena) fn look_up(&self, address: usize) -> Result<usize, Misuse> {
        let mut size = None;
        self.walk(Since::Start, &mut |block| {
            size = size.or((block.address == address as u64).then_some(block.size.get() as usize));
        })?;
        size.ok_or_else(|| {
            // SAFETY: a bank reads only its marks.
            let around = unsafe { self.0.block_at(address.wrapping_sub(FRONT)) };
            around.err().unwrap_or(MisuseKind::Double).at(address as u64)
        })
    }

    /// # Safety
    ///
    /// As for `Heap::realloc_in`.
    #[inline]
    pub(in crate::arena) unsafe fn realloc_in(
        &self,
        banks: impl Selector,
        old: (usize, usize),
        new: Layout,
    ) -> Option<NonNull<[u8]>> {
        // Without the feature a block that shrinks stays in its bank, which DMA may rely on.
        let has_one_bank = self.0.0.ranges().nth(1).is_none();
        let take = |shrinks: bool| {
            (!shrinks || has_one_bank).then(|| self.alloc_in(banks, new, shrinks)).flatten()
        };
        // SAFETY: a live block there is the caller's, who after a success uses only the result.
        unsafe { self.realloc((old.0, Some(old.1)), new, take) }
            .map_err(|it| self.0.tell(it, true))
            .ok()?
    }
}

impl<K> Banks<'_, K> {
    /// The longest cache line of some banks, or 1.
    fn longest_step(&self, is_wanted: impl Fn(&crate::arena::control::Range) -> bool) -> usize {
        let steps = self.0.ranges().filter(is_wanted).map(|range| range.geometry().round(1));
        steps.filter(|&step| step > GRANULE).max().unwrap_or(1)
    }
}

impl<K> Reach for Banks<'_, K> {
    /// A task's stack may be a block of the heap.
    #[inline]
    fn stack_end(&self, address: usize) -> Option<usize> {
        self.0.find(address).map(|(range, _)| range.address(range.extent().end))
    }
}

// SAFETY: every call of the heap goes through this layer, and the marks know each block.
unsafe impl<K: Keeper> Engine for Banks<'_, K> {
    type Platform = SingleCore;

    fn ledger(&self) -> &Lock<Ledger, SingleCore> {
        &self.0.checks.ledger
    }

    fn task(&self) -> Option<TaskId> {
        crate::base::unwind::without_unwinding(self.0.checks.task.with(|task| *task)?)
    }

    fn limit(&self) -> usize {
        self.0.ranges().map(|range| range.extent().size() / 4).sum()
    }

    unsafe fn block_at(&self, address: usize) -> Result<Range<usize>, MisuseKind> {
        let (range, start) = self.0.find(address).ok_or(MisuseKind::Foreign)?;
        // SAFETY: the heap keeps its own ranges.
        unsafe { range.usable_size(self.1, start) }.map(|size| address..address + size)
    }

    unsafe fn starts_block(&self, address: usize) -> Option<Range<usize>> {
        let (range, start) = self.0.find(address)?;
        // SAFETY: this is inside a critical section.
        self.1
            .exclusive(|| unsafe { range.block_at(start) })
            .map(|block| address..address + block.size())
    }

    fn holds(&self, address: usize) -> bool {
        self.0.find(address).is_some()
    }

    unsafe fn release(&self, whole: Range<usize>) {
        // SAFETY: the block is live, and nothing uses it.
        unsafe { self.0.free_in_any(self.1, whole.start, whole.len()) }
    }

    fn count(&self, queue: usize, whole: &Range<usize>, enters: bool) {
        let is_open =
            self.0.find(whole.start).is_some_and(|(range, _)| range.control().role.is_open());
        // The queue may have been lost, and its count cleared, since a block left it.
        let step = if enters { usize::saturating_add } else { usize::saturating_sub };
        self.0.checks.held.with(|queues| {
            let (all, open) = queues[queue];
            queues[queue] =
                (step(all, whole.len()), step(open, if is_open { whole.len() } else { 0 }));
        });
    }

    fn lose(&self, queue: usize) {
        self.0.checks.held.with(|queues| queues[queue] = (0, 0));
    }

    fn step(&self) -> usize {
        self.longest_step(|_| true)
    }

    fn tell(&self, misuse: Misuse, must: bool) {
        call_hook(self.0.note_misuse().or_else(|| must.then(|| misuse.stop())), misuse);
    }
}

impl Inspect for Heap {
    #[inline]
    fn mark(&self) {
        self.layer().mark();
    }

    #[inline]
    fn walk(&self, since: Since, visit: &mut dyn FnMut(Block)) -> Result<(), Misuse> {
        self.layer().walk(since, visit)
    }

    #[inline]
    fn check_blocks(&self) -> Result<(), Misuse> {
        self.layer().check_blocks()
    }
}
