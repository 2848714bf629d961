//! The page tables under their lock, and what has been unmapped from them but not yet flushed.
//!
//! All CPUs unmap into one queue, the same that a `Batch` has. A CPU that flushes marks its end, and works
//! with no lock held. If another flush is still under way, it flushes everything; so when any flush
//! ends, all that was unmapped before it began has left every TLB.

use core::mem::{self, ManuallyDrop};
use core::ops::Range;

use super::lock::TrackedLock;
use super::{Access, MapFailure, PageMapper, SpareTables, VmError};
use crate::paging::{Flush, HeldRuns, Page, Scope, Stale, StaleSet, VirtAddr};
use crate::platform::{Cpus, Platform};
use crate::{Bytes, FrameCount, Frames, MIB, PhysAddr, PhysRange, Purpose};

/// The most areas that wait for one flush.
const MOST_AREAS: usize = 32;
/// Once this much has been unmapped, a flush is due.
const MOST_BYTES: Bytes = MIB;
/// The most pages that are unmapped in one hold of the lock.
const PAGES_A_TURN: usize = 64;

/// Nothing more can be unmapped until a flush.
pub(super) struct Full;

pub(super) fn virt(address: usize) -> VirtAddr {
    VirtAddr::new(address as u64)
}

pub(super) fn page(address: usize, memory: PhysRange) -> Page {
    Page { virt: virt(address), phys: memory.start(), size: memory.size() }
}

pub(super) fn frames_in<P: Platform>(size: Bytes) -> FrameCount {
    FrameCount::new(size.get() / P::FRAME_SIZE as u64)
}

/// What waits for a flush. It is too large for a small stack, so it lies in the static that has the space.
pub(super) struct Pending {
    stale: StaleSet,
    held: HeldRuns,
    /// The keys of the areas whose addresses can be released afterwards.
    areas: [usize; MOST_AREAS],
    area_count: usize,
    bytes: Bytes,
}

impl Pending {
    pub(super) const EMPTY: Self = Self {
        stale: StaleSet::EMPTY,
        held: HeldRuns::EMPTY,
        areas: [0; MOST_AREAS],
        area_count: 0,
        bytes: Bytes::new(0),
    };

    /// There is room for the run.
    ///
    /// # Safety
    ///
    /// The caller gives the run up, and has noted all that reached it as stale.
    unsafe fn hold<P: Platform>(&mut self, start: PhysAddr, frames: FrameCount) {
        let had_room = self.held.push::<P>(start, frames);
        debug_assert!(had_room);
    }
}

struct State<T> {
    /// Never dropped: some page tables free themselves, and these are live.
    mapper: ManuallyDrop<T>,
    pending: &'static mut Pending,
    flushes_under_way: usize,
    /// A bit for each CPU that has begun a flush since none was under way. CPUs may share one.
    flushers: usize,
    flushes: u64,
}

pub(super) struct Tables<P: Platform, T, F> {
    state: TrackedLock<State<T>, P>,
    frames: &'static Frames<P>,
    tlb: F,
}

impl<P: Platform, T: PageMapper, F: Flush + Clone> Tables<P, T, F> {
    pub(super) fn new(
        frames: &'static Frames<P>,
        pending: &'static mut Pending,
        mapper: ManuallyDrop<T>,
        tlb: F,
    ) -> Self {
        let state = State { mapper, pending, flushes_under_way: 0, flushers: 0, flushes: 0 };
        Self { state: TrackedLock::new(state), frames, tlb }
    }

    pub(super) fn with_mapper<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        self.state.with(|state| work(&mut state.mapper))
    }

    pub(super) fn may_be_locked_here(&self) -> bool {
        T::is_locked_here() || self.state.may_be_held_here()
    }

    pub(super) fn is_locked_here(&self) -> bool {
        T::is_locked_here() || self.state.is_held_here()
    }

    /// Whether a flush that the caller did not ask for is sure to end. One that needs other CPUs to
    /// take an interrupt is not, if they may be spinning on a lock that the caller holds.
    pub(super) fn may_flush(&self) -> bool {
        !self.tlb.needs_interrupts() || P::may_block()
    }

    pub(super) fn translate(&self, address: usize) -> Option<PhysRange> {
        self.with_mapper(|mapper| mapper.translate(virt(address)))
    }

    fn add_spare(&self, spare: &mut SpareTables) -> Result<(), VmError> {
        spare.push(self.frames.request(1).zeroed().purpose(Purpose::PAGE_TABLES).alloc_raw()?);
        Ok(())
    }

    /// Runs `work` with `count` spare tables to begin with, and frees those that it leaves.
    pub(super) fn with_spares<R>(
        &self,
        count: usize,
        work: impl FnOnce(&mut SpareTables) -> Result<R, VmError>,
    ) -> Result<R, VmError> {
        let mut spare = SpareTables::new();
        let result =
            (0..count).try_for_each(|_| self.add_spare(&mut spare)).and_then(|()| work(&mut spare));
        while let Some(table) = spare.take() {
            // SAFETY: the frame was never linked.
            let _ = unsafe { self.frames.free(table, 1) };
        }
        result
    }

    /// Calls `make_room` before each request for a table, with no lock held.
    ///
    /// # Safety
    ///
    /// The caller has reserved the page's addresses, and may use its memory in this way.
    pub(super) unsafe fn map(
        &self,
        page: Page,
        access: Access,
        make_room: impl Fn(),
    ) -> Result<(), VmError> {
        self.with_spares(0, |spare| {
            loop {
                // SAFETY: the caller's promise.
                match self.with_mapper(|mapper| unsafe { mapper.map(page, access, spare) }) {
                    Ok(()) => return Ok(()),
                    Err(MapFailure::NeedsTable) if !spare.is_full() => {
                        make_room();
                        self.add_spare(spare)?;
                    }
                    Err(MapFailure::NeedsTable) => return Err(VmError::NoTable),
                    Err(MapFailure::Occupied) => return Err(VmError::Occupied(page.virt)),
                    Err(MapFailure::BadAddress) => return Err(VmError::BadRange),
                }
            }
        })
    }

    /// Unmaps some pages from the start of `mapped`, and takes them off it. The frames of those from
    /// `owns_from` on are freed after the flush.
    ///
    /// # Safety
    ///
    /// Nothing uses the pages any more, and each from `owns_from` on holds one run of its own size.
    pub(super) unsafe fn unmap_some(
        &self,
        mapped: &mut Range<usize>,
        owns_from: usize,
    ) -> Result<(), Full> {
        self.state.with(|State { mapper, pending, .. }| {
            for _ in 0..PAGES_A_TURN {
                if mapped.start >= mapped.end {
                    break;
                }
                if pending.held.is_full() {
                    return Err(Full);
                }
                let address = mapped.start;
                let Some(memory) = mapper.translate(virt(address)) else {
                    mapped.start += P::FRAME_SIZE;
                    continue;
                };
                let page = page(address, memory);
                pending.stale.add_page(page.virt, Scope::Global);
                // SAFETY: the caller's promise.
                unsafe {
                    mapper.unmap(page);
                    if address >= owns_from {
                        pending.hold::<P>(page.phys, frames_in::<P>(page.size));
                    }
                }
                pending.bytes = pending.bytes + page.size;
                mapped.start += page.size.get() as usize;
            }
            Ok(())
        })
    }

    /// Unlinks the table that reaches `size` bytes from `start`, if there is one.
    ///
    /// # Safety
    ///
    /// As for [`PageMapper::unlink_table`], and nobody maps those addresses before the flush.
    pub(super) unsafe fn unlink(&self, start: usize, size: usize) -> Result<(), Full> {
        self.state.with(|State { mapper, pending, .. }| {
            if pending.held.is_full() {
                return Err(Full);
            }
            // SAFETY: the caller's promise.
            if let Some(table) = unsafe { mapper.unlink_table(virt(start), Bytes::of(size)) } {
                // Flushing a page need not reach the cached entries of the tables above it.
                pending.stale.add_all(Scope::Global);
                // The mapper may have taken the table from somewhere else.
                if self.frames.holders(table).is_ok() {
                    // SAFETY: its entry is cleared, and every table in the range is the space's.
                    unsafe { pending.hold::<P>(table, FrameCount::new(1)) };
                }
            }
            Ok(())
        })
    }

    /// Notes that the area with this key has been taken down, and can go after the flush.
    ///
    /// # Safety
    ///
    /// The caller has the area and gives it up on success. None of its pages is mapped.
    pub(super) unsafe fn release_later(&self, key: usize) -> Result<(), Full> {
        self.state.with(|State { pending, .. }| {
            *pending.areas.get_mut(pending.area_count).ok_or(Full)? = key;
            pending.area_count += 1;
            Ok(())
        })
    }

    /// Whether anything waits for a flush, and whether enough does to pay for one. Frames count until they
    /// are freed, since the CPU that is flushing for them may be held up.
    pub(super) fn pending(&self) -> (bool, bool) {
        self.state.with(|State { pending, flushes_under_way, flushers, .. }| {
            let (areas, bytes) = (pending.area_count, pending.bytes);
            // A flush that asks for memory comes back here, and must not nest without end.
            let may_be_nested = *flushes_under_way > 1 && *flushers & Self::own_bit() != 0;
            let waits =
                areas > 0 || bytes.get() > 0 || !may_be_nested && pending.held.frames().get() > 0;
            (waits, areas == MOST_AREAS || bytes >= MOST_BYTES)
        })
    }

    fn own_bit() -> usize {
        1 << (P::Cpus::id().get() % usize::BITS as usize)
    }

    /// Flushes, frees the frames that waited, and passes the key of each area that did to `release`.
    #[inline(never)]
    pub(super) fn flush(&self, release: impl FnMut(usize)) {
        let (mut stale, mut areas) = (StaleSet::EMPTY, [0; MOST_AREAS]);
        let (mark, area_count) = self.state.with(|state| {
            let pending = &mut *state.pending;
            if state.flushes_under_way > 0 {
                pending.stale.add_all(Scope::Global);
            } else {
                state.flushers = 0;
            }
            state.flushers |= Self::own_bit();
            state.flushes_under_way += 1;
            state.flushes += u64::from(pending.stale.get().is_some());
            (stale, areas, pending.bytes) = (pending.stale, pending.areas, Bytes::new(0));
            pending.stale.clear();
            (pending.held.mark(), mem::take(&mut pending.area_count))
        });
        if let Some(stale) = stale.get() {
            self.tlb.clone().flush(stale);
        }
        self.state.with(|state| state.flushes_under_way -= 1);
        while let Some(runs) = self.state.with(|state| state.pending.held.pop_before(mark)) {
            // SAFETY: the runs were given up before this flush began, so no TLB reaches them.
            unsafe { runs.free(self.frames) };
        }
        areas[..area_count].iter().copied().for_each(release);
    }

    /// Flushes `stale` alone, and frees nothing.
    pub(super) fn flush_only(&self, stale: Stale<'_>) {
        self.state.with(|state| state.flushes += 1);
        self.tlb.clone().flush(stale);
    }

    /// The frames that wait for a flush, and the flushes so far.
    pub(super) fn stats(&self) -> (FrameCount, u64) {
        self.state.with(|state| (state.pending.held.frames(), state.flushes))
    }
}
