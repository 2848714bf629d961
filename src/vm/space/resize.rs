//! Growing and shrinking a block by changing its pages. No byte is copied.

use super::{Flushing, Space};
use crate::paging::{Flush, Plan, Stale};
use crate::platform::Platform;
use crate::vm::areas::{Alignment, Area, Owner};
use crate::vm::tables::{frames_in, page, virt};
use crate::vm::{Access, PageMapper, VmError};
use crate::{Bytes, PhysRange};

impl<P: Platform, T: PageMapper, F: Flush + Clone> Space<P, T, F> {
    /// Returns the block's address, which is still a multiple of `align`. New bytes hold whatever
    /// their frames last did. On failure the block is unchanged; a shrink does not fail.
    ///
    /// # Safety
    ///
    /// `area` is the record of a block that the caller owns, and that nothing uses during the call.
    pub(in crate::vm) unsafe fn resize(
        &self,
        mut area: Area,
        size: usize,
        align: usize,
        flushing: Flushing,
    ) -> Result<usize, VmError> {
        let Owner::Block { largest_page } = area.owner else { return Err(VmError::BadRange) };
        let (start, whole) = (area.mapped.start, self.whole_frames(size)?);
        if whole > area.mapped.len() {
            let end = start.saturating_add(whole);
            // SAFETY: the caller's promise.
            let Some(largest) = unsafe { self.grow_in_place(&mut area, end, flushing) }? else {
                let align = align.max(largest_page);
                // SAFETY: the caller's promise.
                return unsafe { self.grow_elsewhere(area, size, align, flushing) };
            };
            area.owner = Owner::Block { largest_page: largest.max(largest_page) };
        } else if whole < area.mapped.len() && !self.tables.is_locked_here() {
            // SAFETY: the caller's promise.
            unsafe { self.shrink(&mut area, start + whole, flushing) };
        }
        area.given.end = start + size;
        // SAFETY: the caller has the area, and the copy has followed each change.
        unsafe { self.areas.store(&area) };
        Ok(start)
    }

    /// Returns the largest new page; `None` if the addresses up to `end` are taken.
    ///
    /// # Safety
    ///
    /// As for [`resize`](Self::resize).
    unsafe fn grow_in_place(
        &self,
        area: &mut Area,
        end: usize,
        flushing: Flushing,
    ) -> Result<Option<usize>, VmError> {
        self.make_room(flushing);
        // Taken first, since undoing needs it.
        let record = self.or_trimmed(flushing, || self.areas.new_record())?;
        let old_end = area.used.end;
        // SAFETY: the caller has the area, and nobody has seen the pages that are rolled back.
        let largest = unsafe {
            if !self.areas.extend(area, end) {
                return Ok(None);
            }
            self.back(area, None, flushing).inspect_err(|_| {
                self.roll_back(self.areas.split(area, old_end, record), flushing);
            })?
        };
        self.announce();
        Ok(Some(largest))
    }

    /// Maps the block's frames at new addresses, with more after them, and retires the old ones.
    ///
    /// # Safety
    ///
    /// As for [`resize`](Self::resize), and no page of the block is larger than `align`.
    unsafe fn grow_elsewhere(
        &self,
        mut old: Area,
        size: usize,
        align: usize,
        flushing: Flushing,
    ) -> Result<usize, VmError> {
        let whole = Self::whole_pages(size)?;
        // The old pages must not wait in the backlog while the new ones free their frames.
        if flushing == Flushing::Forbidden {
            return Err(VmError::NoAddresses { asked: Bytes::of(whole), largest: Bytes::new(0) });
        }
        let needed = Alignment { align, phase: old.mapped.start & (align - 1) };
        let fill = |new: &mut Area| {
            new.owns_from = new.mapped.start + old.mapped.len();
            while new.mapped.len() < old.mapped.len() {
                let memory = self.tables.translate(old.mapped.start + new.mapped.len());
                let memory = memory.ok_or(VmError::BadRange)?;
                // SAFETY: the memory is the block's, and its new place has the old one's alignment.
                unsafe { self.append(new, memory, Access::ReadWrite, flushing) }?;
            }
            // SAFETY: `build` lends the area that it has reserved.
            let largest = unsafe { self.back(new, None, flushing) }?;
            new.owner = Owner::Block { largest_page: largest.max(align) };
            Ok(())
        };
        // SAFETY: `fill` keeps the record true.
        let mut new = unsafe { self.build(whole, needed, flushing, fill) }?;
        (new.owns_from, new.given.end) = (new.mapped.start, new.mapped.start + size);
        (old.owner, old.owns_from) = (Owner::Nobody, usize::MAX);
        // SAFETY: the frames pass to the new area, whose addresses the owner uses from now on.
        unsafe {
            self.areas.store(&new);
            self.areas.store(&old);
            self.retire(old, flushing);
        }
        Ok(new.given.start)
    }

    /// Gives up the pages from `end` on, as far as memory and the context allow.
    ///
    /// # Safety
    ///
    /// As for [`resize`](Self::resize).
    unsafe fn shrink(&self, area: &mut Area, mut end: usize, flushing: Flushing) {
        while let Some(memory) = self.tables.translate(end) {
            let size = memory.size().get() as usize;
            let start = end & !(size - 1);
            if start == end {
                break;
            }
            // SAFETY: the page is the block's.
            if flushing == Flushing::Forbidden || unsafe { self.split_page(start, memory) }.is_err()
            {
                end = start + size;
                break;
            }
        }
        self.make_room(flushing);
        if end < area.used.end
            && let Ok(record) = self.or_trimmed(flushing, || self.areas.new_record())
        {
            // SAFETY: the owner has finished with these pages.
            unsafe { self.retire(self.areas.split(area, end, record), flushing) };
        }
    }

    /// Replaces the huge page at `start` by pages of the next size, each with a run of its own.
    ///
    /// # Safety
    ///
    /// The page holds `memory` as one run, and nothing uses it during the call.
    unsafe fn split_page(&self, start: usize, memory: PhysRange) -> Result<(), VmError> {
        let sizes = self.page_sizes.up_to(memory.size() - Bytes::new(1));
        let plan = Plan::new(virt(start), memory, sizes).map_err(|_| VmError::BadRange)?;
        self.make_room(Flushing::Allowed);
        self.tables.with_spares(1, |spare| {
            // Unmapped and flushed first: no TLB may hold pages of both sizes for one address.
            // SAFETY: the caller's promise.
            self.tables.with_mapper(|mapper| unsafe { mapper.unmap(page(start, memory)) });
            self.tables.flush_only(Stale::Pages(&[virt(start)]));
            let mut left = frames_in::<P>(memory.size());
            for part in plan.pages() {
                let frames = frames_in::<P>(part.size);
                // SAFETY: the same memory goes back to the same addresses, and the page held the
                // rest of the run, which starts with this part.
                let (mapped, _) = unsafe {
                    let mapped =
                        self.tables.with_mapper(|it| it.map(part, Access::ReadWrite, spare));
                    (mapped, (left > frames).then(|| self.frames.split(part.phys, left, frames)))
                };
                // Going on would leave the owner with a hole in its block.
                assert!(
                    mapped.is_ok(),
                    "the page mapper refused a page with a spare table at hand"
                );
                left = left - frames;
            }
            Ok(())
        })?;
        self.announce();
        Ok(())
    }
}
