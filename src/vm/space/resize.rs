//! Growing and shrinking a block by changing its pages. No byte is copied.

use super::Space;
use crate::paging::{Patience, Plan, Stale, Tlb};
use crate::vm::areas::{Alignment, Area};
use crate::vm::runs::{Runs, Supply};
use crate::vm::tables::{Spares, page, virt};
use crate::vm::{Access, VmError};
use crate::{Bytes, PhysRange};

impl<P: Tlb> Space<P> {
    /// One attempt, which returns the block's address. It gets other addresses only if there is an
    /// alignment to `move_to`. New bytes hold whatever their frames last did. On failure the block is
    /// unchanged; a shrink does not fail.
    ///
    /// # Safety
    ///
    /// `area` is the record of a block that the caller owns, and that nothing uses during the call. If it
    /// is to grow, the running CPU holds no page-table lock.
    pub(in crate::vm) unsafe fn resize(
        &self,
        area: &Area,
        size: usize,
        move_to: Option<usize>,
        patience: Patience,
    ) -> Result<usize, VmError> {
        let (start, whole, mut area) = (area.mapped.start, self.whole_frames(size)?, area.clone());
        // SAFETY: the caller has the area, and its record gets the runs back with the changed copy.
        unsafe {
            let mut runs = self.areas.take_runs(&area);
            let mut result = Ok(());
            if whole > area.mapped.len() {
                result = self.grow(&mut area, &mut runs, whole, move_to, patience);
            } else if !self.is_locked_here() {
                // What it cannot give up stays the block's.
                let _ = self.shrink_to(&mut area, &mut runs, start + whole, patience);
            }
            if result.is_ok() {
                area.given.end = area.given.start + size;
            }
            self.areas.store(&area, runs);
            self.settle();
            result.map(|()| area.given.start)
        }
    }

    /// # Safety
    ///
    /// As for [`resize`](Self::resize), and `runs` are the area's.
    unsafe fn grow(
        &self,
        area: &mut Area,
        runs: &mut Runs,
        whole: usize,
        move_to: Option<usize>,
        patience: Patience,
    ) -> Result<(), VmError> {
        let (old_end, end) = (area.used.end, area.mapped.start.saturating_add(whole));
        self.check_free(whole - area.mapped.len())?;
        if self.areas.has_room(area, end) {
            // Taken first, since undoing needs it.
            let record = self.areas.new_record()?;
            let mut more = self.take(old_end..end)?;
            // SAFETY: the caller has the area, and nobody has seen the new pages.
            unsafe {
                if !self.areas.extend(area, end) {
                    self.supply.free(more);
                } else if let Err(error) =
                    self.append_all(area, &mut more).and_then(|()| self.announce(patience))
                {
                    let tail = self.areas.split(area, old_end, record);
                    self.areas.store(&tail, more);
                    self.discard(&tail);
                    return Err(error);
                } else {
                    runs.append(more);
                    return Ok(());
                }
            }
        }
        let no_room = VmError::NoAddresses { asked: Bytes::of(whole), largest: Bytes::new(0) };
        // SAFETY: the area and its runs are as they came, and nothing uses the block meanwhile.
        unsafe { self.grow_elsewhere(area, runs, whole, move_to.ok_or(no_room)?, patience) }
    }

    /// Maps the block's frames at new addresses, with more after them, and discards the old ones. Their
    /// flush begins before the block can be freed, and so ends no later than that of its frames.
    ///
    /// # Safety
    ///
    /// As for [`grow`](Self::grow).
    #[inline(never)]
    unsafe fn grow_elsewhere(
        &self,
        old: &mut Area,
        runs: &mut Runs,
        whole: usize,
        mut align: usize,
        patience: Patience,
    ) -> Result<(), VmError> {
        runs.each_page::<P>(|memory| {
            align = align.max(memory.size().get() as usize);
            Ok(())
        })?;
        let needed = Alignment { align, phase: old.mapped.start & (align - 1) };
        // SAFETY: each old page gets a place with its alignment. Until the move is sure, the new area
        // holds only the new runs. Then all pass to it, and the owner uses only its addresses.
        unsafe {
            let new = self.build((P::FRAME_SIZE, whole), needed, patience, |new, more| {
                *more = self.take(new.mapped.start + old.mapped.len()..new.used.end)?;
                self.append_all(new, runs)?;
                self.append_all(new, more)?;
                new.owner = old.owner;
                Ok(())
            })?;
            runs.append(self.areas.take_runs(&new));
            self.discard(&core::mem::replace(old, new));
        }
        Ok(())
    }

    /// Gives up the pages from `end` on. A huge page that holds `end` is split, if the caller can wait.
    ///
    /// # Safety
    ///
    /// As for [`grow`](Self::grow).
    #[inline(never)]
    unsafe fn shrink_to(
        &self,
        area: &mut Area,
        runs: &mut Runs,
        end: usize,
        patience: Patience,
    ) -> Result<(), VmError> {
        while end < area.mapped.end {
            let memory = self.tables.translate(end).ok_or(VmError::BadRange)?;
            let size = memory.size().get() as usize;
            let cut = end.next_multiple_of(size);
            if cut < area.mapped.end {
                let spares = || Ok((self.areas.new_record()?, self.supply.spare_piece()?));
                let (record, piece) = self.insist(1, false, spares)?;
                // SAFETY: the owner has finished with these pages, and their runs go with them.
                unsafe {
                    let tail = self.areas.split(area, cut, record);
                    self.areas.store(&tail, Supply::split_off(runs, tail.mapped.len(), piece));
                    self.discard(&tail);
                }
            } else if patience == Patience::Bounded && self.tlbs.interrupts() {
                break;
            } else {
                // SAFETY: the page is the block's last.
                self.insist(1, false, || unsafe { self.split_page(cut - size, memory, runs) })?;
            }
        }
        Ok(())
    }

    /// Replaces the huge page at `start` by pages of the next size, each with a run of its own.
    ///
    /// # Safety
    ///
    /// The page holds `memory`, the last of `runs`, and nothing uses it during the call.
    unsafe fn split_page(
        &self,
        start: usize,
        memory: PhysRange,
        runs: &mut Runs,
    ) -> Result<(), VmError> {
        let sizes = self.page_sizes.up_to(memory.size() - Bytes::new(1));
        let plan = Plan::new(virt(start), memory, sizes).map_err(|_| VmError::BadRange)?;
        let piece = self.supply.spare_piece()?;
        let mut spare = Spares::new(self.frames());
        spare.add_at_hand()?;
        // Unmapped and flushed first: no TLB may hold pages of both sizes for one address.
        // SAFETY: nothing uses the page.
        self.tables.with_mapper(|mapper| unsafe { mapper.unmap(page(start, memory)) });
        self.flush_now(Stale::Pages(&[virt(start)]), Patience::Spinning);
        for part in plan.pages() {
            // SAFETY: the same memory goes back to the same addresses.
            let mapped = self
                .tables
                .with_mapper(|it| unsafe { it.map(part, Access::ReadWrite, &mut spare.tables) });
            // Going on would leave the owner with a hole in its block.
            assert!(mapped.is_ok(), "the page mapper refused a page with a spare table at hand");
        }
        self.supply.split_last(runs, sizes.iter().next().unwrap_or_default(), piece);
        self.announce(Patience::Spinning)
    }
}
