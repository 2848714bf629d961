//! A started address space: the life of an area, from its reservation to its release.
//!
//! ```text
//! build    reserve ── take frames ── map ── give to an owner
//! resize   extend and map, move, or split and retire the tail
//! retire   (backlog) ── unmap ── unlink tables ── begin a flush ... free the frames and addresses
//! ```
//!
//! A request is an *attempt*, which takes only what is at hand and leaves nothing behind if it fails.
//! `with_retired` and `under_pressure` repeat it as memory comes back.
//!
//! An attempt reaches deep into the slabs and the frames, and a kernel's stack may have only 4 KiB. So the
//! steps with large locals, here and in the modules that this one calls, are not inlined.

mod build;
mod resize;
mod retire;

use core::ops::Range;
use core::sync::atomic::AtomicUsize;

use super::areas::{Areas, Owner, Records};
use super::runs::{NOT_AT_HAND, Supply};
use super::stack::StackCache;
use super::tables::{Tables, frames_in};
use super::{PageMapper, VmError};
use crate::base::unwind::without_unwinding;
use crate::frames::ShrinkRequest;
use crate::paging::{PageSizes, Patience, Shootdown, Tlb};
use crate::{Bytes, FrameCount, Frames};

/// A [`Space`] without its platform, so that its owners need no type parameter.
pub(super) trait AnySpace: Sync {
    /// # Safety
    ///
    /// As for [`Space::free`].
    unsafe fn free_owned(&self, pointer: usize);

    /// Returns the block's new address. New bytes are zero, to the end of their page.
    ///
    /// # Safety
    ///
    /// As for [`Space::resize`].
    unsafe fn resize_owned(&self, pointer: usize, size: usize) -> Result<usize, VmError>;
}

pub(super) struct Space<P: Tlb> {
    pub(super) range: Range<usize>,
    levels: PageSizes,
    page_sizes: PageSizes,
    pub(super) supply: Supply<P>,
    pub(super) areas: Areas<P>,
    pub(super) tables: Tables<P>,
    tlbs: &'static Shootdown<P>,
    stacks: StackCache<P>,
    /// One more than `Areas::releases` was when a bounded wait last ran out. Only a hint.
    stalled_at: AtomicUsize,
}

impl<P: Tlb> Space<P> {
    /// `range` is at least four whole pages.
    pub(super) fn new(
        range: Range<usize>,
        supply: Supply<P>,
        records: &'static Records<P>,
        mapper: &'static mut impl PageMapper,
        tlbs: &'static Shootdown<P>,
    ) -> Self {
        let levels = mapper.levels();
        let below_top = levels.iter().nth(1).unwrap_or_default();
        Self {
            levels,
            page_sizes: levels.up_to(mapper.largest_page().min(below_top)),
            // The last page guards the highest mapping. The first is kept back so that its tables
            // stay, and a nearly empty space does not make and free them for each mapping.
            areas: Areas::new(range.start + P::FRAME_SIZE..range.end - P::FRAME_SIZE, records),
            tables: Tables::new(supply.frames, mapper),
            supply,
            tlbs,
            stacks: StackCache::new(),
            stalled_at: AtomicUsize::new(0),
            range,
        }
    }

    fn frames(&self) -> &'static Frames<P> {
        self.supply.frames
    }

    pub(super) fn contains(&self, address: usize) -> bool {
        self.range.contains(&address)
    }

    /// Whether the running CPU holds a page-table lock, and so must keep off the tables.
    pub(super) fn is_locked_here(&self) -> bool {
        self.tables.may_be_locked_here()
            && (self.tlbs.has_exact_ids() || self.tables.is_locked_here())
    }

    /// For a wait that the caller did not ask for.
    pub(super) fn patience() -> Patience {
        if P::may_block() { Patience::Yielding } else { Patience::Bounded }
    }

    /// `size` in whole pages, if a mapping can be that long.
    fn whole_pages(size: usize) -> Result<usize, VmError> {
        let whole = size.checked_next_multiple_of(P::FRAME_SIZE);
        whole.filter(|&it| (1..=isize::MAX as usize).contains(&it)).ok_or(VmError::BadSize)
    }

    /// As `whole_pages`, for new memory. Reclaiming all there is would not serve more than all RAM.
    #[inline(never)]
    fn whole_frames(&self, size: usize) -> Result<usize, VmError> {
        let whole = Self::whole_pages(size)?;
        let fits = frames_in::<P>(Bytes::of(whole)).get() <= self.frames().pages().total();
        if fits { Ok(whole) } else { Err(VmError::BadSize) }
    }

    /// While `attempt` lacks frames or addresses, gives up the cached stacks, waits for the areas that are
    /// on their way out, and tries again.
    pub(super) fn with_retired<R>(
        &self,
        attempt: &mut dyn FnMut() -> Result<R, VmError>,
    ) -> Result<R, VmError> {
        let releases = self.areas.releases();
        attempt().or_else(|error| self.retry(error, releases, attempt))
    }

    /// Other CPUs may take what comes back, hence the rounds.
    #[cold]
    #[inline(never)]
    fn retry<R>(
        &self,
        mut error: VmError,
        mut releases: usize,
        attempt: &mut dyn FnMut() -> Result<R, VmError>,
    ) -> Result<R, VmError> {
        const ROUNDS: u32 = 32;
        for _ in 0..ROUNDS {
            let (NOT_AT_HAND | VmError::NoAddresses { .. }) = error else { break };
            self.evict_stacks(ShrinkRequest::Drain);
            self.wait_for_retired(Self::patience());
            if core::mem::replace(&mut releases, self.areas.releases()) == releases {
                break;
            }
            match attempt() {
                Err(next) => error = next,
                served => return served,
            }
        }
        Err(error)
    }

    /// Runs the frames' slow path while `attempt` lacks frames, of which about `size` bytes would do, or until
    /// `instead` serves. Reclaimers run there, and at the end the out-of-memory hook if it `calls_hook`.
    ///
    /// Both the slow path and an attempt take much stack. So the one only frees frames, a few more in each
    /// round for tables and records, and returns before the other starts.
    #[inline(always)]
    pub(super) fn under_pressure<R>(
        &self,
        size: usize,
        calls_hook: bool,
        attempt: &mut dyn FnMut() -> Result<R, VmError>,
        instead: &dyn Fn() -> Option<R>,
    ) -> Result<R, VmError> {
        const ROUNDS: u32 = 16;
        let frames = size.div_ceil(P::FRAME_SIZE).max(1) as u64;
        for round in 0..ROUNDS {
            let (is_met, served) = self.free_more(frames, round, instead);
            match served.map_or_else(&mut *attempt, Ok) {
                Err(NOT_AT_HAND) if is_met => {}
                Err(NOT_AT_HAND) => break,
                result => return result,
            }
        }
        self.last_attempt(frames, calls_hook, attempt)
    }

    /// Returns whether the frames for this `round` are free now, and what `instead` served if they were not.
    #[inline(never)]
    fn free_more<R>(
        &self,
        frames: u64,
        round: u32,
        instead: &dyn Fn() -> Option<R>,
    ) -> (bool, Option<R>) {
        let wanted = if round == 0 { frames } else { self.supply.free_now() + (1 << round) / 2 };
        let mut served = None;
        let outcome = self.frames().pages().slow_path_anywhere(frames, false, &mut || {
            self.supply.has_free(FrameCount::new(wanted)) || {
                served = instead();
                served.is_some()
            }
        });
        (outcome.is_ok(), served)
    }

    /// Other CPUs may have taken what was freed. Only inside the slow path is a refusal final.
    #[inline(never)]
    fn last_attempt<R>(
        &self,
        frames: u64,
        calls_hook: bool,
        attempt: &mut dyn FnMut() -> Result<R, VmError>,
    ) -> Result<R, VmError> {
        let mut result = Err(NOT_AT_HAND);
        self.frames().pages().slow_path_anywhere(frames, calls_hook, &mut || {
            result = attempt();
            !matches!(result, Err(NOT_AT_HAND))
        })?;
        result
    }

    /// All that can be done for `attempt`.
    pub(super) fn insist<R>(
        &self,
        size: usize,
        calls_hook: bool,
        mut attempt: impl FnMut() -> Result<R, VmError>,
    ) -> Result<R, VmError> {
        match self.with_retired(&mut attempt) {
            Err(NOT_AT_HAND) => self.under_pressure(size, calls_hook, &mut attempt, &|| None),
            result => result,
        }
    }
}

impl<P: Tlb> AnySpace for Space<P> {
    unsafe fn free_owned(&self, pointer: usize) {
        // SAFETY: the owner is being dropped.
        if let Err(misuse) = unsafe { self.free(pointer, |owner| owner != Owner::Heap) } {
            self.frames().pages().report(misuse);
        }
    }

    unsafe fn resize_owned(&self, pointer: usize, size: usize) -> Result<usize, VmError> {
        let area =
            self.areas.owned_at(pointer, |it| it == Owner::Block).map_err(|_| VmError::BadRange)?;
        // Unwinding would leave the owner with the address and size of pages that have changed.
        let start = without_unwinding(|| {
            self.insist(size.saturating_sub(area.mapped.len()), true, || {
                // SAFETY: the owner is borrowed exclusively, and a failed attempt leaves the record true.
                unsafe { self.resize(&area, size, Some(1), Patience::Spinning) }
            })
        })?;
        if size > area.given.len() {
            // SAFETY: the block now has these pages.
            unsafe { Self::zero_from(start + area.given.len(), start + size) };
        }
        Ok(start)
    }
}
