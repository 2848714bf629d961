//! Making areas: reserving addresses, and mapping new or borrowed memory there.

use core::iter;
use core::ops::Range;

use super::{Flushing, Space};
use crate::paging::{Flush, Plan, Stale};
use crate::platform::Platform;
use crate::vm::areas::{Alignment, Area, Owner, table_reaches};
use crate::vm::tables::{page, virt};
use crate::vm::{Access, PageMapper, VmError};
use crate::{AllocError, Bytes, PhysRange, Purpose};

impl<P: Platform, T: PageMapper, F: Flush + Clone> Space<P, T, F> {
    /// Fills every top-level entry over the range, by mapping a page under each and unmapping it.
    /// The last page is tried too, which shows that the tables can express the whole range. Then starts
    /// the cache of stacks.
    ///
    /// # Safety
    ///
    /// The range is unused, and no area has been reserved.
    pub(in crate::vm) unsafe fn prepare(&self) -> Result<(), VmError> {
        drop(self.areas.new_record()?);
        let top = self.levels.iter().next().and_then(|top| usize::try_from(top.get()).ok());
        let next = |address: &usize| (address | (top? - 1)).checked_add(1);
        let firsts = iter::successors(Some(self.range.start), next);
        let last = self.range.end - P::FRAME_SIZE;
        let frame = self.frames.request(1).zeroed().alloc()?;
        let probes = [last].into_iter().chain(firsts.take_while(|&address| address < last));
        probes.into_iter().try_for_each(|address| {
            let (page, mut mapped) = (page(address, frame.range()), address..address + 1);
            // SAFETY: nothing uses the range or the frame, which outlives the flush. All tables in
            // the range are empty, and the queue has room for the few that one page needs.
            let result = unsafe {
                let result = self.tables.map(page, Access::ReadOnly, || ());
                if result.is_ok() {
                    let _ = self.tables.unmap_some(&mut mapped, usize::MAX);
                }
                let is_ours = matches!(result, Ok(()) | Err(VmError::Alloc(_)));
                for reach in table_reaches(self.levels).filter(|_| is_ours) {
                    let first = address & !(reach - 1);
                    if self.range.start < first && address | (reach - 1) < last {
                        let _ = self.tables.unlink(first, reach);
                    }
                }
                result
            };
            self.tables.flush(drop);
            result
        })?;
        // SAFETY: nothing else knows of the space yet.
        Ok(unsafe { self.stacks.start(self.frames) }?)
    }

    /// Trims if no frame is at hand, so that the next request neither reclaims nor calls the hook
    /// for frames that only wait for a flush. Where the shrinker may flush, it sees to that.
    #[inline(never)]
    pub(super) fn make_room(&self, flushing: Flushing) {
        if flushing == Flushing::Allowed && !self.tables.may_flush() && self.lacks_frames() {
            self.trim();
        }
    }

    #[inline(never)]
    fn lacks_frames(&self) -> bool {
        matches!(self.frames.request(1).at_hand().alloc(), Err(AllocError::NotAtHand))
    }

    /// Tries `attempt` again if there was something to give back.
    pub(super) fn or_trimmed<R>(
        &self,
        flushing: Flushing,
        mut attempt: impl FnMut() -> Result<R, VmError>,
    ) -> Result<R, VmError> {
        attempt().or_else(|error| match flushing == Flushing::Allowed && self.trim() {
            true => attempt(),
            false => Err(error),
        })
    }

    /// Reserves `size` bytes that meet `needed`, where the largest pages fit if there is room there.
    /// Then `fill` maps them and names their owner. If it fails, the area is taken down.
    ///
    /// # Safety
    ///
    /// `fill` leaves the record true of the area, also if it fails.
    pub(super) unsafe fn build(
        &self,
        size: usize,
        needed: Alignment,
        flushing: Flushing,
        fill: impl FnOnce(&mut Area) -> Result<(), VmError>,
    ) -> Result<Area, VmError> {
        let better = self.page_sizes.up_to(Bytes::of(size)).iter().map(|it| it.get() as usize);
        let better = better.filter(|&align| align > needed.align);
        let choices = better.map(|align| Alignment { align, ..needed }).chain([needed]);
        self.make_room(flushing);
        let mut area = self.or_trimmed(flushing, || self.areas.reserve(size, choices.clone()))?;
        if let Err(error) = fill(&mut area) {
            // SAFETY: nobody has seen the area.
            unsafe { self.roll_back(area, flushing) };
            return Err(error);
        }
        self.announce();
        // SAFETY: the area was reserved above, and the caller vouches for the record.
        unsafe { self.areas.store(&area) };
        Ok(area)
    }

    /// Makes new pages visible to CPUs that may remember their absence. The flush is a full one, since
    /// on RISC-V that of a page does not cover a new table above it.
    pub(super) fn announce(&self) {
        if self.caches_absent_pages {
            self.tables.flush_only(Stale::Everything);
        }
    }

    /// Whether new pages can be mapped from here, by a caller that may hold any lock.
    pub(in crate::vm) fn may_map(&self, flushing: Flushing) -> bool {
        (flushing == Flushing::Allowed || !self.caches_absent_pages)
            && !self.tables.is_locked_here()
    }

    /// Maps new memory over the rest of `area`, and returns the largest page that it used.
    ///
    /// # Safety
    ///
    /// The caller has the area.
    pub(super) unsafe fn back(
        &self,
        area: &mut Area,
        purpose: Option<Purpose>,
        flushing: Flushing,
    ) -> Result<usize, VmError> {
        let (mut sizes, mut largest) = (self.page_sizes, P::FRAME_SIZE);
        while area.mapped.end < area.used.end {
            let address = area.mapped.end;
            let room = area.used.end - address;
            let size = Bytes::new(sizes.largest_at(address as u64, room as u64));
            let request = self.frames.request_page(size);
            let request = purpose.map_or(request, |purpose| request.purpose(purpose));
            let run = if size == sizes.base() {
                self.make_room(flushing);
                self.or_trimmed(flushing, || Ok(request.alloc()?))?
            } else if let Ok(run) = request.at_hand().alloc() {
                run
            } else {
                sizes = sizes.up_to(Bytes::new(size.get() - 1));
                continue;
            };
            // SAFETY: the run is new.
            unsafe { self.append(area, run.range(), Access::ReadWrite, flushing) }?;
            // The page holds the run from now on.
            let _ = run.into_raw();
            largest = largest.max(size.get() as usize);
        }
        Ok(largest)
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
        flushing: Flushing,
    ) -> Result<(), VmError> {
        debug_assert!(memory.size() <= Bytes::of(area.used.end - area.mapped.end));
        let page = page(area.mapped.end, memory);
        // SAFETY: the addresses are the area's, and the caller vouches for the memory.
        self.or_trimmed(flushing, || unsafe {
            self.tables.map(page, access, || self.make_room(flushing))
        })?;
        area.mapped.end += memory.size().get() as usize;
        Ok(())
    }

    /// A block of `size` bytes that hold whatever their frames last did. `align` is a power of two.
    pub(in crate::vm) fn alloc_block(
        &self,
        size: usize,
        align: usize,
        flushing: Flushing,
    ) -> Result<usize, VmError> {
        let needed = Alignment { align: align.max(P::FRAME_SIZE), phase: 0 };
        // SAFETY: `build` lends the area that it has reserved, and the owner gets mapped bytes.
        let area = unsafe {
            self.build(self.whole_frames(size)?, needed, flushing, |area| {
                area.owner = Owner::Block { largest_page: self.back(area, None, flushing)? };
                area.given.end += size;
                Ok(())
            })
        }?;
        Ok(area.given.start)
    }

    pub(in crate::vm) fn alloc_stack(
        &self,
        size: usize,
        owner: Owner,
    ) -> Result<Range<usize>, VmError> {
        let size = self.whole_frames(size)?;
        // SAFETY: the cache gives the area up.
        let claim = |key| unsafe { self.areas.claim(key, owner) };
        if let Some(area) = self.stacks.pop(size).and_then(claim) {
            return Ok(area.given);
        }
        let needed = Alignment { align: P::FRAME_SIZE, phase: 0 };
        // SAFETY: `build` lends the area that it has reserved, and the owner gets mapped bytes.
        let area = unsafe {
            self.build(size, needed, Flushing::Allowed, |area| {
                self.back(area, Some(Purpose::STACKS), Flushing::Allowed)?;
                (area.owner, area.given) = (owner, area.mapped.clone());
                Ok(())
            })
        }?;
        Ok(area.given)
    }

    /// Maps `ranges` one after the other. The owner is given the bytes at the offsets `given`, or
    /// else all.
    ///
    /// # Safety
    ///
    /// The caller may use the memory in this way until the area is freed.
    pub(in crate::vm) unsafe fn map_borrowed(
        &self,
        mut ranges: impl Iterator<Item = PhysRange> + Clone,
        access: Access,
        given: Option<Range<usize>>,
    ) -> Result<Range<usize>, VmError> {
        let total = ranges.clone().fold(Bytes::new(0), |sum, range| sum + range.size());
        let total = Self::whole_pages(usize::try_from(total.get()).unwrap_or(0))?;
        let phase = ranges.clone().next().map_or(0, |first| first.start().get() as usize);
        let needed = Alignment { align: P::FRAME_SIZE, phase: phase & !(P::FRAME_SIZE - 1) };
        let fill = |area: &mut Area| {
            area.owns_from = usize::MAX;
            ranges.try_for_each(|range| {
                let plan = Plan::new(virt(area.mapped.end), range, self.page_sizes).ok();
                // The ranges of a second pass need not be those of the first.
                let fits = range.size() <= Bytes::of(area.used.end - area.mapped.end);
                plan.filter(|_| fits).ok_or(VmError::BadRange)?.pages().try_for_each(|page| {
                    let memory = PhysRange::at(page.phys, page.size);
                    // SAFETY: the caller's promise, and the plan's alignment.
                    unsafe { self.append(area, memory, access, Flushing::Allowed) }
                })
            })?;
            if area.mapped.end != area.used.end {
                return Err(VmError::BadRange);
            }
            let (body, given) = (area.mapped.start, given.unwrap_or(0..total));
            (area.owner, area.given) = (Owner::Mapping, body + given.start..body + given.end);
            Ok(())
        };
        // SAFETY: `fill` keeps the record true, and the pages hold no frames.
        Ok(unsafe { self.build(total, needed, Flushing::Allowed, fill) }?.given)
    }
}
