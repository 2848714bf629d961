//! Making areas: reserving addresses, and mapping new or borrowed memory there.

use core::iter;
use core::ops::Range;

use super::Space;
use crate::paging::{Patience, Plan, Scope, Stale, StaleSet, Tlb};
use crate::vm::areas::{Alignment, Area, Owner, Record, table_reaches};
use crate::vm::block::pointer;
use crate::vm::runs::{NOT_AT_HAND, Runs};
use crate::vm::tables::{Unlinked, frames_in, page, virt};
use crate::vm::{Access, VmError};
use crate::{Bytes, PhysRange, Purpose};

/// Compilers emit no stack probes for RISC-V, nor for C on AArch64, so a large stack frame steps over
/// a single page. It costs only addresses.
const STACK_GUARD: usize = 64 << 10;

impl<P: Tlb> Space<P> {
    /// Fills every top-level entry over the range, and starts the caches.
    ///
    /// # Safety
    ///
    /// The range is unused, and no area has been reserved.
    pub(in crate::vm) unsafe fn prepare(&self) -> Result<(), VmError> {
        // A cache joins the shrinkers at its first request, and these two are to come before the space.
        self.insist(1, true, || self.areas.new_record().and(self.supply.spare_piece()).map(drop))?;
        // SAFETY: the range is unused, and nothing else knows of the space yet.
        unsafe {
            self.fill_top_level()?;
            Ok(self.stacks.start(self.frames())?)
        }
    }

    /// Maps a page under each top-level entry and unmaps it. The last page is tried too, which shows that the tables can
    /// express the whole range.
    ///
    /// # Safety
    ///
    /// As for `prepare`.
    #[inline(never)]
    unsafe fn fill_top_level(&self) -> Result<(), VmError> {
        let top = self.levels.iter().next().and_then(|top| usize::try_from(top.get()).ok());
        let next = |address: &usize| (address | (top? - 1)).checked_add(1);
        let firsts = iter::successors(Some(self.range.start), next);
        let last = self.range.end - P::FRAME_SIZE;
        let frame = self.frames().request(1).zeroed().alloc()?;
        for address in [last].into_iter().chain(firsts.take_while(|&address| address < last)) {
            let page = page(address, frame.range());
            // SAFETY: nothing uses the range or the frame, which outlives the flush. All tables in
            // the range are empty.
            unsafe {
                let result = self.insist(1, true, || self.tables.map(page, Access::ReadOnly));
                if matches!(result, Ok(()) | Err(VmError::Alloc(_))) {
                    self.take_back(address, result.is_ok());
                }
                result?;
            }
        }
        Ok(())
    }

    /// Unmaps the page of `fill_top_level`, and frees the tables below the top level that were made for it. Not inlined,
    /// so that its large local is not on the stack while tables are allocated.
    ///
    /// # Safety
    ///
    /// Nothing uses the range, and its tables hold no other page.
    #[inline(never)]
    unsafe fn take_back(&self, address: usize, is_mapped: bool) {
        let (mut stale, mut unlinked) = (StaleSet::EMPTY, Unlinked::default());
        let last = self.range.end - P::FRAME_SIZE;
        // SAFETY: the caller vouches for the range, and the tables are freed after the flush.
        unsafe {
            if is_mapped {
                self.tables.unmap(address..address + P::FRAME_SIZE, &mut stale);
                // With PAE, only a full flush shows a CPU a new top-level entry.
                stale.add_all(Scope::Global);
            }
            for reach in table_reaches(self.levels) {
                let first = address & !(reach - 1);
                if self.range.start < first && address | (reach - 1) < last {
                    self.tables.unlink(first, reach, &mut stale, &mut unlinked);
                }
            }
            stale.get().map(|stale| self.flush_now(stale, Patience::Spinning));
            unlinked.free(self.frames());
        }
    }

    /// Reserves `guard` bytes and then `size` that meet `needed`, where the largest pages fit if there is
    /// room there. Then `fill` maps them, lists their runs and names their owner. If it fails, the area
    /// is taken down.
    ///
    /// # Safety
    ///
    /// `fill` leaves the record true of the area, also if it fails.
    pub(super) unsafe fn build(
        &self,
        (guard, size): (usize, usize),
        needed: Alignment,
        patience: Patience,
        fill: impl FnOnce(&mut Area, &mut Runs) -> Result<(), VmError>,
    ) -> Result<Area, VmError> {
        self.supply.pass_stress()?;
        let record = self.areas.new_record()?;
        let (mut area, mut runs) = (self.reserve(record, (guard, size), needed)?, Runs::default());
        let filled = fill(&mut area, &mut runs);
        // SAFETY: the area was reserved above, and `fill` kept its record true.
        unsafe { self.finish(&area, runs, &filled, patience) }?;
        Ok(area)
    }

    #[inline(never)]
    fn reserve(
        &self,
        record: Record<P>,
        (guard, size): (usize, usize),
        needed: Alignment,
    ) -> Result<Area, VmError> {
        let better = self.page_sizes.up_to(Bytes::of(size)).iter().map(|it| it.get() as usize);
        let better = better.filter(|&align| align > needed.align);
        let choices = better.map(|align| Alignment { align, ..needed }).chain([needed]);
        self.areas.reserve(record, guard, size, choices)
    }

    /// Records a new area, and takes it down again unless it was `filled` and every CPU can see it.
    ///
    /// # Safety
    ///
    /// The caller has the area, and nobody has seen it. The copy and `runs` are true of it.
    #[inline(never)]
    unsafe fn finish(
        &self,
        area: &Area,
        runs: Runs,
        filled: &Result<(), VmError>,
        patience: Patience,
    ) -> Result<(), VmError> {
        let result = filled.and_then(|()| self.announce(patience));
        // SAFETY: the record is true, and nothing uses the pages of an area that nobody has seen.
        unsafe {
            self.areas.store(area, runs);
            if result.is_err() {
                self.discard(area);
            }
        }
        self.settle();
        result
    }

    /// Whether new pages are usable only once other CPUs have taken an interrupt.
    pub(in crate::vm) fn waits_to_map(&self) -> bool {
        P::caches_absent_pages() && self.tlbs.interrupts()
    }

    /// Makes new pages visible to CPUs that may remember their absence. The flush is a full one, since
    /// on RISC-V that of a page does not cover a new table above it.
    pub(super) fn announce(&self, patience: Patience) -> Result<(), VmError> {
        let is_visible = !P::caches_absent_pages() || self.flush_now(Stale::Everything, patience);
        if is_visible { Ok(()) } else { Err(NOT_AT_HAND) }
    }

    /// Refuses at once what taking frames would only find out at the end.
    pub(super) fn check_free(&self, size: usize) -> Result<(), VmError> {
        let is_free = self.supply.has_free(frames_in::<P>(Bytes::of(size)));
        if is_free { Ok(()) } else { Err(NOT_AT_HAND) }
    }

    /// Frames for pages that are to lie at `range`.
    pub(super) fn take(&self, range: Range<usize>) -> Result<Runs, VmError> {
        self.supply.take(range, self.page_sizes, self.levels, None)
    }

    /// Maps one page after those that `area` has.
    ///
    /// # Safety
    ///
    /// The caller has the area, and may use `memory` in this way. That is one page, aligned like its place.
    pub(super) unsafe fn append(
        &self,
        area: &mut Area,
        memory: PhysRange,
        access: Access,
    ) -> Result<(), VmError> {
        debug_assert!(memory.size() <= Bytes::of(area.used.end - area.mapped.end));
        // SAFETY: the addresses are the area's, and the caller vouches for the memory.
        unsafe { self.tables.map(page(area.mapped.end, memory), access) }?;
        area.mapped.end += memory.size().get() as usize;
        Ok(())
    }

    /// Maps `runs` over the rest of `area`.
    ///
    /// # Safety
    ///
    /// The caller has the area, and took the runs for those addresses.
    #[inline(never)]
    pub(super) unsafe fn append_all(
        &self,
        area: &mut Area,
        runs: &mut Runs,
    ) -> Result<(), VmError> {
        // SAFETY: each run is new, and `take` gave it the size and alignment of its place.
        runs.each_page::<P>(|memory| unsafe { self.append(area, memory, Access::ReadWrite) })
    }

    /// One attempt at `size` bytes for `owner`, which hold whatever their frames last did. `align` is a
    /// power of two.
    pub(in crate::vm) fn try_alloc(
        &self,
        owner: Owner,
        size: usize,
        align: usize,
        patience: Patience,
    ) -> Result<usize, VmError> {
        let whole = self.whole_frames(size)?;
        self.check_free(whole)?;
        let (guard, purpose) = match owner {
            Owner::Stack { .. } => (STACK_GUARD.max(P::FRAME_SIZE), Some(Purpose::STACKS)),
            _ => (P::FRAME_SIZE, None),
        };
        let needed = Alignment { align: align.max(P::FRAME_SIZE), phase: 0 };
        // Any page of code may be the last that is sealed.
        let sizes =
            self.page_sizes.up_to(Bytes::new(if owner == Owner::Code { 0 } else { u64::MAX }));
        // SAFETY: `build` lends the area that it has reserved, and the owner gets mapped bytes.
        let area = unsafe {
            self.build((guard, whole), needed, patience, |area, runs| {
                let pages = area.mapped.end..area.used.end;
                *runs = self.supply.take(pages, sizes, self.levels, purpose)?;
                self.append_all(area, runs)?;
                #[cfg(feature = "debug")]
                if owner == Owner::Heap {
                    runs.each_page::<P>(|page| (self.frames().pages().exempt(page), Ok(())).1)?;
                }
                (area.owner, area.given.end) = (owner, area.given.start + size);
                Ok(())
            })
        }?;
        Ok(area.given.start)
    }

    /// Zeroes from `start` to the end of the page that holds the byte before `end`.
    ///
    /// # Safety
    ///
    /// Those bytes are mapped, and are the caller's.
    pub(in crate::vm) unsafe fn zero_from(start: usize, end: usize) {
        // SAFETY: nothing else uses the bytes.
        unsafe { pointer(start).write_bytes(0, end.next_multiple_of(P::FRAME_SIZE) - start) };
    }

    pub(in crate::vm) fn alloc_stack(
        &self,
        size: usize,
        owner: Owner,
    ) -> Result<Range<usize>, VmError> {
        let size = self.whole_frames(size)?;
        if let Some(key) = self.stacks.pop(size) {
            // SAFETY: the cache has given the area up.
            return Ok(unsafe { self.areas.claim(key, owner) }.given);
        }
        let start =
            self.insist(size, true, || self.try_alloc(owner, size, 1, Patience::Spinning))?;
        Ok(start..start + size)
    }

    /// Maps `ranges` one after the other. The owner is given the bytes at the offsets `given`, or
    /// else all.
    ///
    /// # Safety
    ///
    /// The caller may use the memory in this way until the area is freed.
    pub(in crate::vm) unsafe fn map_borrowed(
        &self,
        ranges: impl Iterator<Item = PhysRange> + Clone,
        access: Access,
        given: Option<Range<usize>>,
    ) -> Result<Range<usize>, VmError> {
        // Two mappings of one frame that disagree on caching can lose writes.
        if access.is_device() && ranges.clone().any(|range| self.frames().manages(range)) {
            return Err(VmError::IsRam);
        }
        let (count, total) = ranges
            .clone()
            .fold((0, Bytes::new(0)), |(count, sum), it| (count + 1, sum + it.size()));
        let total = Self::whole_pages(usize::try_from(total.get()).unwrap_or(0))?;
        let given = given.unwrap_or(0..total);
        let phase = ranges.clone().next().map_or(0, |first| first.start().get() as usize);
        let needed = Alignment { align: P::FRAME_SIZE, phase: phase & !(P::FRAME_SIZE - 1) };
        let fill = |area: &mut Area, _: &mut Runs| {
            let body = area.mapped.start;
            (area.owner, area.given) = (Owner::Mapping, body + given.start..body + given.end);
            ranges.clone().try_for_each(|range| {
                let plan = Plan::new(virt(area.mapped.end), range, self.page_sizes).ok();
                // The ranges of a second pass need not be those of the first.
                let fits = range.size() <= Bytes::of(area.used.end - area.mapped.end);
                plan.filter(|_| fits).ok_or(VmError::BadRange)?.pages().try_for_each(|page| {
                    // SAFETY: the caller holds the memory, and the plan aligns each page.
                    unsafe { self.append(area, PhysRange::at(page.phys, page.size), access) }
                })
            })?;
            if area.mapped.end == area.used.end { Ok(()) } else { Err(VmError::BadRange) }
        };
        // About an entry for each range, and a table on each level at either end.
        let tables = count * size_of::<u64>() + 2 * self.levels.iter().count() * P::FRAME_SIZE;
        // SAFETY: `fill` keeps the record true, and the area holds no runs.
        let attempt =
            || unsafe { self.build((P::FRAME_SIZE, total), needed, Patience::Spinning, fill) };
        Ok(self.insist(tables, true, attempt)?.given)
    }
}
