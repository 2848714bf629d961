//! The firmware heap: a chain of ranges, each used inside a critical section.
//!
//! The chain runs through the ranges' control blocks, in order of rank. It only ever gains links,
//! so it is read without a lock.
//!
//! Whatever enters a critical section is generic or `#[inline]`, so it is compiled only into programs
//! that call it. A kernel has no `critical-section` implementation, and UEFI's linker demands the
//! symbols that even dead code names.

use core::alloc::{GlobalAlloc, Layout};
use core::cell::Cell;
use core::ptr::{self, NonNull};
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicPtr, AtomicUsize};
use core::{fmt, iter};

use critical_section::Mutex;

use super::control::{Control, GRANULE, Geometry, Range};
use super::range::{Keeper, count};
use super::{Bank, BankStats, InitError, OutOfMemory, Stats, words};
use crate::unwind::without_unwinding;
use crate::{Bytes, Capabilities, Corruption, Misuse, MisuseKind, ResizeError};

/// The global allocator of a board, locked by `critical-section`.
///
/// Interrupt handlers may call every method. Allocating, freeing and resizing in place take
/// constant time for each bank, with the exceptions that [`Arena`](super::Arena) names. Zeroing,
/// copying and the hooks run outside the critical section.
///
/// A bad free or resize is refused and counted, and changes nothing. Before [`init`](Self::init)
/// every request fails.
pub struct Heap {
    first: AtomicPtr<Control>,
    /// In granules, over all banks. Changed only in a critical section.
    used: AtomicUsize,
    peak: AtomicUsize,
    events: Mutex<Events>,
}

struct Events {
    started: Cell<bool>,
    failures: Cell<u32>,
    misuses: Cell<u32>,
    on_misuse: Cell<Option<fn(Misuse)>>,
    on_out_of_memory: Cell<Option<fn(OutOfMemory)>>,
}

impl Keeper for Heap {
    #[inline(always)]
    fn exclusive<R>(&self, step: impl FnOnce() -> R) -> R {
        critical_section::with(|_| step())
    }

    #[inline]
    fn resized(&self, old: usize, new: usize) {
        let used = self.used.load(Relaxed) - old + new;
        self.used.store(used, Relaxed);
        if new > old && used > self.peak.load(Relaxed) {
            self.peak.store(used, Relaxed);
        }
    }

    #[cold]
    #[inline]
    fn report(&self, misuse: Misuse) {
        let hook = self.with_events(|events| {
            count(&events.misuses);
            events.on_misuse.get()
        });
        call_hook(hook, misuse);
    }
}

#[inline]
fn call_hook<T>(hook: Option<fn(T)>, event: T) {
    if let Some(hook) = hook {
        without_unwinding(move || hook(event));
    }
}

impl Heap {
    /// A heap without memory. Takes constant time, in any context.
    #[must_use]
    pub const fn new() -> Self {
        Self {
            first: AtomicPtr::new(ptr::null_mut()),
            used: AtomicUsize::new(0),
            peak: AtomicUsize::new(0),
            events: Mutex::new(Events {
                started: Cell::new(false),
                failures: Cell::new(0),
                misuses: Cell::new(0),
                on_misuse: Cell::new(None),
                on_out_of_memory: Cell::new(None),
            }),
        }
    }

    /// Starts the heap on its first bank. Clears 1/32 of the bank, outside the critical section.
    ///
    /// # Errors
    ///
    /// The heap was started before, the bank is under 128 bytes or over 4 GiB, or its buffer belongs
    /// to another heap. Nothing has changed.
    pub fn init(&self, bank: impl Into<Bank>) -> Result<(), InitError> {
        let range = self.accept(&bank.into(), true)?;
        self.insert(range);
        Ok(())
    }

    /// Adds a further bank, at any time after [`init`](Self::init) and at the same cost. No block
    /// ever spans two banks, even if they touch.
    ///
    /// # Errors
    ///
    /// The heap is not started, the bank is under 128 bytes or over 4 GiB, or its memory is in use
    /// by a heap. Nothing has changed.
    pub fn add(&self, bank: impl Into<Bank>) -> Result<(), InitError> {
        let bank = bank.into();
        let (start, end) = (bank.start.addr(), bank.start.addr().saturating_add(bank.size));
        if self.ranges().any(|range| range.start() < end && start < range.end()) {
            return Err(InitError::InUse);
        }
        let range = self.accept(&bank, false)?;
        self.insert(range);
        Ok(())
    }

    #[inline]
    fn accept(&self, bank: &Bank, starting: bool) -> Result<Range, InitError> {
        let geometry = Geometry::plan(bank.start.addr(), bank.size)?;
        self.with_events(|events| {
            if events.started.get() == starting {
                return Err(if starting {
                    InitError::AlreadyStarted
                } else {
                    InitError::NotStarted
                });
            }
            if let Some(taken) = bank.taken {
                if taken.load(Relaxed) {
                    return Err(InitError::InUse);
                }
                taken.store(true, Relaxed);
            }
            events.started.set(true);
            Ok(())
        })?;
        // SAFETY: a `Bank` is the right to its memory, now that `taken` has been claimed.
        Ok(unsafe { Range::format(bank.start, geometry, bank.capabilities, bank.rank) })
    }

    #[inline]
    fn insert(&self, range: Range) {
        self.exclusive(|| {
            let mut link = &self.first;
            // SAFETY: the chain holds control blocks that outlive the heap.
            while let Some(next) = unsafe { link.load(Relaxed).as_ref() }
                && next.rank <= range.control().rank
            {
                link = &next.next.0;
            }
            range.control().next.0.store(link.load(Relaxed), Relaxed);
            // Publishes the formatted range to the `Acquire` in `ranges`.
            link.store(range.base().as_ptr(), Release);
        });
    }

    #[inline]
    fn ranges(&self) -> impl Iterator<Item = Range> {
        let mut link = &self.first;
        iter::from_fn(move || {
            // Pairs with the `Release` in `insert`.
            let control = NonNull::new(link.load(Acquire))?;
            // SAFETY: the chain holds formatted ranges that outlive the heap.
            unsafe {
                link = &control.as_ref().next.0;
                Some(Range::at(control))
            }
        })
    }

    #[inline]
    fn range_of(&self, address: usize) -> Result<Range, Misuse> {
        let holds = |range: &Range| (range.base().addr().get()..range.end()).contains(&address);
        self.ranges().find(holds).ok_or(MisuseKind::Foreign.at(address as u64))
    }

    #[inline(always)]
    fn with_events<R>(&self, work: impl FnOnce(&Events) -> R) -> R {
        critical_section::with(|section| work(self.events.borrow(section)))
    }

    /// An allocator that uses only the banks with all of `capabilities`, also when a block has to
    /// move. Takes constant time.
    #[must_use]
    pub const fn demanding(&self, capabilities: Capabilities) -> Demand<'_> {
        Demand { heap: self, capabilities }
    }

    /// Resizes a block without moving it. Shrinking always works.
    ///
    /// # Errors
    ///
    /// Too little is free right after the block, or no live block of that size begins there.
    ///
    /// # Safety
    ///
    /// If a live block begins at `block`, it is the caller's, who after a success uses only the
    /// returned pointer.
    #[inline]
    pub unsafe fn resize_in_place(
        &self,
        block: NonNull<u8>,
        layout: Layout,
        new_size: usize,
    ) -> Result<NonNull<[u8]>, ResizeError> {
        // SAFETY: the caller's promise.
        unsafe { self.resize_at(block.addr().get(), layout.size(), new_size) }
    }

    #[inline]
    unsafe fn resize_at(
        &self,
        address: usize,
        size: usize,
        new_size: usize,
    ) -> Result<NonNull<[u8]>, ResizeError> {
        let range = self.range_of(address).inspect_err(|&foreign| self.report(foreign))?;
        // SAFETY: the heap keeps its own ranges; the rest is the caller's promise.
        unsafe { range.resize_in_place(self, address, size, new_size) }
    }

    /// # Safety
    ///
    /// If a live block begins at `address`, it is the caller's and is not used again.
    #[inline]
    pub(super) unsafe fn free(&self, address: usize, size: usize) {
        match self.range_of(address) {
            // SAFETY: the heap keeps its own ranges. A refusal has been reported already.
            Ok(range) => drop(unsafe { range.free(self, address, size) }),
            Err(foreign) => self.report(foreign),
        }
    }

    /// The usable length of a live block, in constant time for each bank.
    ///
    /// # Errors
    ///
    /// No live block begins at `block`. This is not counted as a misuse.
    #[inline]
    pub fn usable_size(&self, block: NonNull<u8>) -> Result<usize, Misuse> {
        let address = block.addr().get();
        // SAFETY: the heap keeps its own ranges.
        unsafe { self.range_of(address)?.usable_size(self, address) }
    }

    /// Sets a function that hears of each misuse, in the context of the call that found it. It may
    /// use the heap. If it panics, the program aborts. Takes constant time.
    #[inline]
    pub fn on_misuse(&self, hook: fn(Misuse)) {
        self.with_events(|events| events.on_misuse.set(Some(hook)));
    }

    /// Sets a function that hears of each request that no bank served, in the context of that
    /// request. It must not allocate, since a failure would call it again. If it panics, the program
    /// aborts. Takes constant time.
    #[inline]
    pub fn on_out_of_memory(&self, hook: fn(OutOfMemory)) {
        self.with_events(|events| events.on_out_of_memory.set(Some(hook)));
    }

    /// The figures of all banks together, in the time of [`Arena::stats`](super::Arena::stats) for
    /// each. All zero before [`init`](Self::init), but for the counts.
    #[must_use]
    #[inline]
    pub fn stats(&self) -> Stats {
        self.with_events(|events| {
            let mut total = Stats {
                peak: Bytes::of(self.peak.load(Relaxed) * GRANULE),
                failures: events.failures.get(),
                misuses: events.misuses.get(),
                ..Stats::default()
            };
            for range in self.ranges() {
                // SAFETY: this is inside a critical section.
                let bank = unsafe { range.stats() };
                total.used = total.used + bank.used;
                total.free = total.free + bank.free;
                total.overhead = total.overhead + bank.overhead;
                total.largest_free = total.largest_free.max(bank.largest_free);
            }
            total
        })
    }

    /// The banks in order of preference, each in the time of [`stats`](Self::stats).
    #[inline]
    pub fn banks(&self) -> impl Iterator<Item = BankStats> {
        self.ranges().map(|range| BankStats {
            start: range.start(),
            capabilities: range.control().capabilities,
            // SAFETY: this is inside a critical section.
            stats: self.exclusive(|| unsafe { range.stats() }),
        })
    }

    /// Checks every bank as [`Arena::validate`](super::Arena::validate) does. Holds the critical
    /// section for a time in proportion to the bank, so it is for tests and debugging.
    ///
    /// # Errors
    ///
    /// The first contradiction found.
    #[inline]
    pub fn validate(&self) -> Result<(), Corruption> {
        // SAFETY: this is inside a critical section.
        self.ranges().try_for_each(|range| self.exclusive(|| unsafe { range.validate() }))
    }
}

impl Default for Heap {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Heap {
    #[inline]
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Heap").field(&self.stats()).finish()
    }
}

/// A [`Heap`] restricted to the banks that have some capabilities, from [`Heap::demanding`].
///
/// It is a `GlobalAlloc`, and with the `allocator-api2-0_2` feature an `Allocator`. Its blocks may
/// be freed through the heap or any other handle on it.
#[derive(Clone, Copy, Debug)]
pub struct Demand<'a> {
    pub(super) heap: &'a Heap,
    capabilities: Capabilities,
}

impl Demand<'_> {
    #[inline]
    pub(super) fn take(self, layout: Layout) -> Option<NonNull<[u8]>> {
        for range in self.heap.ranges() {
            if range.control().capabilities.contains(self.capabilities)
                // SAFETY: the heap keeps its own ranges.
                && let Some(block) = unsafe { range.allocate(self.heap, layout) }
            {
                return Some(block);
            }
        }
        let hook = self.heap.with_events(|events| {
            count(&events.failures);
            events.on_out_of_memory.get()
        });
        call_hook(hook, OutOfMemory::new(layout, self.capabilities));
        None
    }

    /// Resizes in place if that works and the block is aligned for `new`; else moves it.
    ///
    /// # Safety
    ///
    /// As for [`Heap::resize_in_place`].
    #[inline]
    pub(super) unsafe fn reshape(
        self,
        block: *mut u8,
        size: usize,
        new: Layout,
    ) -> Option<NonNull<[u8]>> {
        let aligned = block.addr() & (new.align() - 1) == 0;
        // SAFETY: the caller's promise. The first resize proves the block live before it is read;
        // for one that has to move anyway, it does nothing else.
        unsafe {
            match self.heap.resize_at(block.addr(), size, if aligned { new.size() } else { size }) {
                Ok(resized) if aligned => return Some(resized),
                Err(ResizeError::Misuse(_)) => return None,
                _ => {}
            }
            let moved = self.take(new)?;
            words::copy(block, moved.as_ptr().cast(), size.min(new.size()));
            self.heap.free(block.addr(), size);
            Some(moved)
        }
    }
}

#[inline(always)]
fn or_null(block: Option<NonNull<[u8]>>) -> *mut u8 {
    block.map_or(ptr::null_mut(), |block| block.as_ptr().cast())
}

// SAFETY: blocks fit their layouts and do not overlap, and nothing here unwinds.
unsafe impl GlobalAlloc for Demand<'_> {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        or_null(self.take(layout))
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the block was just allocated, and is made of granules.
        or_null(
            self.take(layout).inspect(|block| unsafe { words::zero(block.cast(), block.len()) }),
        )
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the trait's contract.
        unsafe { self.heap.free(block.addr(), layout.size()) }
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        let new = Layout::from_size_align(new_size, layout.align()).ok();
        // SAFETY: the trait's contract.
        or_null(new.and_then(|new| unsafe { self.reshape(block, layout.size(), new) }))
    }
}

// SAFETY: every call goes to a `Demand` for nothing.
unsafe impl GlobalAlloc for Heap {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        or_null(self.demanding(Capabilities::empty()).take(layout))
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the trait's contract.
        unsafe { self.demanding(Capabilities::empty()).alloc_zeroed(layout) }
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the trait's contract.
        unsafe { self.free(block.addr(), layout.size()) }
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        // SAFETY: the trait's contract.
        unsafe { self.demanding(Capabilities::empty()).realloc(block, layout, new_size) }
    }
}
