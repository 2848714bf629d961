//! The firmware heap: a chain of ranges, each used inside a critical section.
//!
//! The chain runs through the ranges' control blocks, in order of rank. It only ever gains links,
//! so it is read without a lock.
//!
//! Whatever enters a critical section is generic or `#[inline]`, so it is compiled only into programs
//! that call it. A kernel has no `critical-section` implementation, and UEFI's linker demands the
//! symbols that even dead code names.

mod calls;
#[cfg(feature = "debug")]
mod checked;

use core::cell::Cell;
use core::ptr::{self, NonNull};
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use core::{fmt, iter};

use critical_section::{CriticalSection, Mutex};

use super::bits::COUNTS_ZEROS;
use super::buffer::Claim;
use super::control::{Control, Geometry, Range};
use super::hole::Hole;
use super::place::Place;
use super::range::{Keeper, count};
use super::{Bank, BankStats, Holes, InitError, OutOfMemory, PlainFree, Stats};
use crate::base::poison;
use crate::base::unwind::without_unwinding;
use crate::{Bytes, Corruption, Misuse, MisuseKind};

/// The global allocator of a board, locked by `critical-section`.
///
/// Interrupt handlers may call every method. Allocating, freeing and resizing in place take
/// constant time for each bank, with the exceptions that [`Arena`](super::Arena) names. No
/// critical section grows with the heap or its banks, but that of [`validate`](Self::validate) and of a
/// [repair](Self::on_misuse). Zeroing,
/// copying and the hooks run outside it.
///
/// A bad free or resize changes nothing, and stops the program with its kind and address, unless the call
/// returns the error or there is a [hook](Self::on_misuse). So does a write to free memory that is found. Before [`init`](Self::init)
/// every request fails.
pub struct Heap {
    first: AtomicPtr<Control>,
    /// The only bank, if there is just one and it is an ordinary one. Most calls on such a heap go
    /// straight to it. Used only in a critical section.
    sole: AtomicPtr<Control>,
    /// Of all banks, and of those that serve plain requests. They mean nothing while there is a `sole`
    /// bank, whose own figures stand in for both.
    all: Tally,
    plain: Tally,
    /// That of the `sole` bank. Every step but those of the fast paths closes it first.
    hole: Mutex<Hole>,
    /// `run_start`, if the heap starts itself. Other programs then do not link it.
    starter: Option<fn(&Self)>,
    /// Until the start has returned. Another core then waits for the critical section, and so sees all the banks.
    awaits_start: AtomicBool,
    events: Mutex<Events>,
    #[cfg(feature = "debug")]
    checks: checked::Checks,
}

/// Bytes in use, and their peak. Used only in a critical section.
struct Tally {
    used: AtomicUsize,
    peak: AtomicUsize,
}

impl Tally {
    const fn new() -> Self {
        Self { used: AtomicUsize::new(0), peak: AtomicUsize::new(0) }
    }

    #[inline]
    fn add(&self, change: usize) {
        let used = self.used.load(Relaxed).wrapping_add(change);
        self.used.store(used, Relaxed);
        if used > self.peak.load(Relaxed) {
            self.peak.store(used, Relaxed);
        }
    }

    #[inline]
    fn set(&self, (used, peak): (usize, usize)) {
        self.used.store(used, Relaxed);
        self.peak.store(peak, Relaxed);
    }
}

/// Poison and the `debug` feature must see every call.
const HAS_FAST_PATHS: bool = !poison::ENABLED && !cfg!(feature = "debug");
/// It needs a bit scan to pay, and more flash than the smallest cores have to spare.
const HAS_HOLE: bool = HAS_FAST_PATHS && COUNTS_ZEROS;

type Repair = unsafe fn(Range, Place) -> Place;

struct Events {
    started: Cell<bool>,
    /// Taken by the first call that needs a bank.
    start: Cell<Option<fn(&Heap)>>,
    failures: Cell<u32>,
    misuses: Cell<u32>,
    on_misuse: Cell<Option<fn(Misuse)>>,
    /// Set with that hook. Firmware that stops at a misuse links none of it.
    repair: Cell<Option<Repair>>,
    on_out_of_memory: Cell<Option<fn(OutOfMemory)>>,
}

impl Keeper for Heap {
    #[inline]
    fn exclusive<R>(&self, step: impl FnOnce() -> R) -> R {
        critical_section::with(|section| {
            if HAS_HOLE
                && self.hole.borrow(section).is_open()
                && let Some(range) = self.sole()
            {
                // SAFETY: the hole is that bank's, and this is a critical section.
                unsafe { self.hole.borrow(section).close(range) };
            }
            step()
        })
    }

    #[inline]
    fn round(&self, range: Range, size: usize) -> usize {
        range.geometry().round(size)
    }

    #[cfg_attr(target_pointer_width = "64", inline(always))]
    #[cfg_attr(not(target_pointer_width = "64"), inline(never))]
    fn charge(&self, range: Range, change: usize) {
        self.all.add(change);
        if range.control().role.is_open() {
            self.plain.add(change);
        }
    }

    #[inline]
    unsafe fn repair(&self, range: Range, suspect: Place) -> Place {
        // SAFETY: a step is a critical section, and so has exclusive use of the range.
        unsafe {
            let repair = self.events.borrow(CriticalSection::new()).repair.get();
            // With poison, the repair is also wanted for the exact address that it finds.
            let repair = if poison::ENABLED { Some(Range::repair as Repair) } else { repair };
            repair.map_or(suspect, |repair| repair(range, suspect))
        }
    }

    #[cold]
    #[inline]
    fn report(&self, kind: MisuseKind, address: usize) {
        let misuse = kind.at(address as u64);
        call_hook(Some(self.note_misuse().unwrap_or_else(|| misuse.stop())), misuse);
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
        Self::with_start(None)
    }

    /// A heap that starts itself, so that it works before `main`. Its first request, or [`add`](Self::add), calls `start`, which
    /// calls [`init`](Self::init) and may add banks and hooks. Takes constant time, in any context.
    ///
    /// `start` runs in a critical section, so that no handler or other core finds the heap half made. That one clears 1/32 of
    /// each bank. If it panics, the program aborts.
    ///
    /// ```
    /// use framewright::arena::{Buffer, Heap};
    ///
    /// static RAM: Buffer<4096> = Buffer::new();
    /// static HEAP: Heap = Heap::starting_with(|heap| heap.init(&RAM).unwrap());
    /// assert!(!HEAP.c_malloc(100).is_null());
    /// ```
    #[must_use]
    #[inline]
    pub const fn starting_with(start: fn(&Self)) -> Self {
        let mut heap = Self::with_start(Some(start));
        heap.starter = Some(Self::run_start);
        heap
    }

    /// Makes a heap that [starts itself](Self::starting_with) do so now, unless it has started.
    #[inline]
    pub fn ensure_started(&self) {
        if let Some(starter) = self.starter {
            starter(self);
        }
    }

    /// Inline, so that it is compiled only where it is used: a UEFI link wants the critical section even of dead code.
    #[inline]
    fn run_start(&self) {
        if self.awaits_start.load(Acquire) {
            self.with_events(|events| {
                let Some(start) = events.start.take() else { return };
                if !events.started.get() {
                    without_unwinding(|| start(self));
                }
                self.awaits_start.store(false, Release);
            });
        }
    }

    const fn with_start(start: Option<fn(&Self)>) -> Self {
        Self {
            first: AtomicPtr::new(ptr::null_mut()),
            sole: AtomicPtr::new(ptr::null_mut()),
            all: Tally::new(),
            plain: Tally::new(),
            hole: Mutex::new(Hole::new()),
            starter: None,
            awaits_start: AtomicBool::new(start.is_some()),
            events: Mutex::new(Events {
                started: Cell::new(false),
                start: Cell::new(start),
                failures: Cell::new(0),
                misuses: Cell::new(0),
                on_misuse: Cell::new(None),
                repair: Cell::new(None),
                on_out_of_memory: Cell::new(None),
            }),
            #[cfg(feature = "debug")]
            checks: checked::Checks::new(),
        }
    }

    /// Starts the heap on its first bank. Clears 1/32 of the bank, outside the critical section.
    ///
    /// # Errors
    ///
    /// The heap was started before, the bank is under 128 bytes or over 4 GiB, or its buffer belongs
    /// to another heap. Nothing has changed.
    pub fn init(&self, bank: impl Into<Bank>) -> Result<(), InitError> {
        let range = self.accept(&bank.into().into_first(), true)?;
        // SAFETY: the heap has just accepted it.
        unsafe { self.insert(range) };
        Ok(())
    }

    /// Adds a further bank, at any time after [`init`](Self::init) and at the same cost. No block
    /// ever spans two banks, even if they touch, unless they were [joined](Bank::join) first.
    ///
    /// # Errors
    ///
    /// The heap is not started, the bank is under 128 bytes or over 4 GiB, or its memory is in use
    /// by a heap. Nothing has changed.
    pub fn add(&self, bank: impl Into<Bank>) -> Result<(), InitError> {
        let bank = bank.into();
        self.ensure_started();
        let (start, end) = (bank.start.addr(), bank.start.addr().saturating_add(bank.size));
        let overlaps = |it: Range| it.start() < end && start < it.address(it.extent().end);
        if self.ranges().any(overlaps) {
            return Err(InitError::InUse);
        }
        let range = self.accept(&bank, false)?;
        // SAFETY: the heap has just accepted it.
        unsafe { self.insert(range) };
        Ok(())
    }

    #[inline]
    fn accept(&self, bank: &Bank, starting: bool) -> Result<Range, InitError> {
        let geometry = Geometry::plan(bank.start.addr(), bank.size, bank.step)?;
        let claim = bank.is_buffer.then(|| Claim::prepare(bank.start));
        self.with_events(|events| {
            if events.started.get() == starting {
                return Err(if starting {
                    InitError::AlreadyStarted
                } else {
                    InitError::NotStarted
                });
            }
            // SAFETY: the plan has found room for a control block, and this is a critical section.
            if claim.is_some_and(|claim| !claim.is_some_and(|claim| unsafe { claim.settle() })) {
                return Err(InitError::InUse);
            }
            events.started.set(true);
            Ok(())
        })?;
        // SAFETY: a `Bank` is the right to its memory, now that a buffer has been claimed.
        Ok(unsafe { Range::format(bank.start, geometry, bank.role) })
    }

    /// Passes one bank in each critical section.
    ///
    /// # Safety
    ///
    /// The range is empty, on no chain, and the heap's from now on.
    #[inline]
    unsafe fn insert(&self, range: Range) {
        let (control, mut link) = (range.control(), &self.first);
        while let Some(earlier) = self.exclusive(|| {
            let next = link.load(Relaxed);
            // SAFETY: the chain holds control blocks that outlive the heap.
            let earlier =
                unsafe { next.as_ref() }.filter(|next| next.role.rank <= control.role.rank);
            if earlier.is_none() {
                if let Some(sole) = self.sole() {
                    self.all.set(sole.figures());
                    self.plain.set(sole.figures());
                }
                let alone = self.first.load(Relaxed).is_null() && range.is_ordinary();
                self.sole
                    .store(if alone { range.base().as_ptr() } else { ptr::null_mut() }, Relaxed);
                control.next.0.store(next, Relaxed);
                // Publishes the formatted range to the `Acquire` in `ranges`.
                link.store(range.base().as_ptr(), Release);
            }
            earlier
        }) {
            link = &earlier.next.0;
        }
    }

    /// Called in a critical section.
    #[inline]
    fn sole(&self) -> Option<Range> {
        // SAFETY: it is on the chain.
        NonNull::new(self.sole.load(Relaxed)).map(|control| unsafe { Range::at(control) })
    }

    /// The bytes that are not free, and their peak. Blocks in quarantine count as free, but not for the peak.
    #[inline]
    fn figures(&self, tally: &Tally, _: CriticalSection<'_>) -> (usize, usize) {
        let (used, peak) = match self.sole() {
            Some(range) => range.figures(),
            None => (tally.used.load(Relaxed), tally.peak.load(Relaxed)),
        };
        #[cfg(feature = "debug")]
        let used = {
            let (all, plain) = self.checks.held();
            used.wrapping_sub(if ptr::eq(tally, &self.all) { all } else { plain }).min(peak)
        };
        (used, peak)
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

    /// Those that serve plain requests.
    #[inline]
    fn open_ranges(&self) -> impl Iterator<Item = Range> {
        self.ranges().filter(|range| range.control().role.is_open())
    }

    #[inline]
    fn with_events<R>(&self, work: impl FnOnce(&Events) -> R) -> R {
        critical_section::with(|section| work(self.events.borrow(section)))
    }

    /// Counts a misuse, and returns the hook for it.
    #[inline]
    fn note_misuse(&self) -> Option<fn(Misuse)> {
        self.with_events(|events| {
            count(&events.misuses);
            events.on_misuse.get()
        })
    }

    /// Sets a function that hears of each misuse, in the context of the call that found it, in place of
    /// stopping the program. It may use the heap. If it panics, the program aborts. Takes constant time.
    ///
    /// Before it hears of an overwritten size or link, the bank's lists are made again, in one critical
    /// section as long as that of [`validate`](Self::validate).
    #[inline]
    pub fn on_misuse(&self, hook: fn(Misuse)) {
        self.with_events(|events| {
            events.on_misuse.set(Some(hook));
            events.repair.set(Some(Range::repair));
        });
    }

    /// Sets a function that hears of each request that no bank served, in the context of that
    /// request. It must not allocate, since a failure would call it again. If it panics, the program
    /// aborts. Takes constant time.
    #[inline]
    pub fn on_out_of_memory(&self, hook: fn(OutOfMemory)) {
        self.with_events(|events| events.on_out_of_memory.set(Some(hook)));
    }

    /// The figures of all banks together, in constant time for each. `largest_free` is that of the banks
    /// which serve plain requests. All zero before [`init`](Self::init), but for the counts.
    #[must_use]
    #[inline]
    pub fn stats(&self) -> Stats {
        let ((taken, peak), failures, misuses) = critical_section::with(|section| {
            let events = self.events.borrow(section);
            (self.figures(&self.all, section), events.failures.get(), events.misuses.get())
        });
        // The chain is read after `taken`, so it has every bank that holds a part of that.
        let (mut capacity, mut overhead, mut largest) = (0, 0, 0);
        for range in self.ranges() {
            capacity += range.extent().size();
            overhead += range.geometry().overhead();
            if range.control().role.is_open() {
                // SAFETY: this is inside a critical section.
                largest = largest.max(self.exclusive(|| unsafe { range.largest_free() }));
            }
        }
        // Red zones, and blocks that were lost in quarantine, are overhead.
        let used = if cfg!(feature = "debug") { self.used().min(taken) } else { taken };
        let free = capacity - taken;
        Stats {
            used: Bytes::of(used),
            free: Bytes::of(free),
            overhead: Bytes::of(overhead + (taken - used)),
            peak: Bytes::of(peak),
            largest_free: Bytes::of(largest.min(free)),
            failures,
            misuses,
        }
    }

    /// The bytes in live blocks, as in [`stats`](Self::stats). Takes constant time.
    #[must_use]
    #[inline]
    pub fn used(&self) -> usize {
        #[cfg(feature = "debug")]
        return self.checks.used();
        #[cfg(not(feature = "debug"))]
        critical_section::with(|section| self.figures(&self.all, section).0)
    }

    /// The free bytes of all banks, as in [`stats`](Self::stats). Takes constant time for each bank.
    #[must_use]
    #[inline]
    pub fn free(&self) -> usize {
        let used = critical_section::with(|section| self.figures(&self.all, section).0);
        self.ranges().map(|range| range.extent().size()).sum::<usize>() - used
    }

    /// The free bytes of the banks that serve plain requests: now, and at their fullest since the start or
    /// the last [`reset_peak`](Self::reset_peak). Takes constant time for each bank.
    #[must_use]
    #[inline]
    pub fn plain_free(&self) -> PlainFree {
        let (used, peak) = critical_section::with(|section| self.figures(&self.plain, section));
        let capacity: usize = self.open_ranges().map(|range| range.extent().size()).sum();
        let [now, least, capacity] = [used, peak, 0].map(|taken| Bytes::of(capacity - taken));
        PlainFree { now, least, capacity }
    }

    /// The free chunks of the banks that serve plain requests. Takes a short critical section for each block
    /// and for each 256 free bytes, so the figures are exact only if the heap does not change meanwhile.
    #[must_use]
    #[inline]
    pub fn holes(&self) -> Holes {
        let mut holes = Holes::default();
        for range in self.open_ranges() {
            let note = |size| {
                let size = Bytes::of(size);
                holes.smallest = if holes.count == 0 { size } else { holes.smallest.min(size) };
                holes.largest = holes.largest.max(size);
                holes.count += 1;
            };
            // SAFETY: the heap keeps its own ranges.
            unsafe { range.each_hole(self, note) };
        }
        holes
    }

    /// Lowers the peak, and that of each bank, to what is in use now. Takes constant time for each bank.
    #[inline]
    pub fn reset_peak(&self) {
        for range in self.ranges() {
            self.exclusive(|| range.control().peak.set(range.control().used.get()));
        }
        for tally in [&self.all, &self.plain] {
            self.exclusive(|| tally.peak.store(tally.used.load(Relaxed), Relaxed));
        }
    }

    /// The banks in order of preference, each in the time of [`stats`](Self::stats).
    #[inline]
    pub fn banks(&self) -> impl Iterator<Item = BankStats> {
        self.ranges().map(|range| BankStats {
            start: range.start(),
            capabilities: range.control().role.capabilities,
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
        #[cfg(feature = "debug")]
        crate::debug::Inspect::check_blocks(self)?;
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
