//! `fork`: the child gets each area, and shares the pages of the private ones until either writes.
//!
//! It works a table at a time. The pages of a shared area are left for the child's faults to find.

use super::all::Held;
use super::record::{Record, span};
use crate::paging::{Mmu, Rights, Stale};
use crate::vm::VmError;
use crate::vm::tables::table_request;
use crate::vm::walker::{Slot, Span, Table, publish};
use crate::{AllocError, Bytes};

struct Fork<'a, P: Mmu> {
    parent: &'a Record<P>,
    child: &'a Record<P>,
    /// Of the area that is being copied.
    rights: Rights,
    /// A TLB may still let the parent write to a page that the child has too.
    is_stale: bool,
}

impl<P: Mmu> Record<P> {
    pub(super) fn fork(&self) -> Result<Held<P>, VmError> {
        let limits = self.gate.long(self.setup.space).limits;
        let child = Self::create(self.owner, limits)?;
        self.copy_into(&child).inspect_err(|_| child.destroy())?;
        Ok(child)
    }

    fn copy_into(&self, child: &Self) -> Result<(), VmError> {
        let (from, mut to) = (self.change(), child.change());
        let mut fork = Fork { parent: self, child, rights: Rights::empty(), is_stale: false };
        let outcome = from.areas.all_in(self.setup.user.clone()).try_for_each(|(range, area)| {
            let copy = to.areas.spare(area.clone())?;
            to.areas.insert(copy, range.clone());
            fork.rights = area.rights;
            if !area.is_shared() {
                // SAFETY: both gates are held, and the child has nothing in this area.
                unsafe { fork.table(self.walker().root, span(&range)) }?;
            }
            Ok(())
        });
        fork.flush();
        outcome
    }
}

/// The safety of each method: both gates are held, and the child has no page where it works.
impl<P: Mmu> Fork<'_, P> {
    fn flush(&mut self) {
        publish();
        if core::mem::take(&mut self.is_stale) {
            self.parent.setup.flush(self.parent, Stale::AddressSpace);
        }
    }

    unsafe fn table(&mut self, table: Table<'static>, span: Span) -> Result<(), AllocError> {
        // SAFETY: each works on a part of the span.
        unsafe {
            if table.level == 0 {
                return self.small_pages(table, span);
            }
            table.used(span).try_for_each(|(slot, entry, part)| {
                match self.parent.walker().below(slot) {
                    Some(below) => self.table(below, part),
                    None => self.huge_page(slot, entry, part),
                }
            })
        }
    }

    /// The child's table of that `level` over `address`, for pages like `entry`.
    unsafe fn child_table(
        &self,
        address: u64,
        level: u32,
        entry: u64,
    ) -> Result<Table<'static>, AllocError> {
        let walker = self.child.walker();
        let mut table = walker.root;
        while table.level > level {
            let slot = table.slot(address);
            table = match walker.below(slot) {
                Some(below) => below,
                None => {
                    let new = table_request(self.child.setup.frames).alloc_raw()?;
                    self.child.tally.tables.add(1);
                    // SAFETY: the slot is vacant and the table is empty. No CPU has loaded the child.
                    unsafe {
                        slot.set(walker.format().link(new, slot.level, entry));
                        walker.table_at(new, slot.level - 1)
                    }
                }
            };
        }
        Ok(table)
    }

    unsafe fn small_pages(&mut self, table: Table<'static>, span: Span) -> Result<(), AllocError> {
        let (format, frames) = (*self.parent.setup.format(), self.parent.setup.frames);
        let Some((_, first)) = table.small_pages(span).next() else { return Ok(()) };
        // SAFETY: neither may write to a page that both have, once the parent has flushed. Each owned entry has a reference.
        unsafe {
            let copies = self.child_table(span.first, 0, first)?;
            let (mut counts, mut owned, mut changed) = (frames.recounter(), 0, 0);
            let outcome = table.small_pages(span).try_for_each(|(slot, old)| {
                let mut entry = format.with_write(old, false);
                changed |= entry ^ old;
                slot.set(entry);
                if entry & format.owned != 0 {
                    if !counts.share(format.memory(entry, 0)) {
                        entry = self.copy(entry)?;
                    }
                    owned += 1;
                }
                copies.same_slot(table, slot).set(entry);
                Ok(())
            });
            self.is_stale |= changed != 0;
            self.child.tally.pages[0].add(owned);
            outcome
        }
    }

    /// An entry like `entry`, with a copy of its page. That is for one which compaction has chosen, or whose count has no room.
    #[cold]
    unsafe fn copy(&mut self, entry: u64) -> Result<u64, AllocError> {
        let (setup, format) = (self.parent.setup, self.parent.setup.format());
        let copy = setup.private_frame()?;
        self.is_stale = true;
        self.flush();
        // SAFETY: the parent's entry holds the one, the other is new, and owned pages are within reach.
        unsafe { setup.copy_frame(format.memory(entry, 0), copy) };
        if self.rights.contains(Rights::EXECUTE) {
            self.child.sync_code(copy, format.size(0));
        }
        Ok(format.with_memory(entry, copy))
    }

    /// It stays huge in both. Its frames are counted one by one from now on, so that either can split it.
    #[inline(never)]
    unsafe fn huge_page(
        &mut self,
        slot: Slot<'static>,
        old: u64,
        span: Span,
    ) -> Result<(), AllocError> {
        let (format, frames) = (self.parent.setup.format(), self.parent.setup.frames);
        let start = format.memory(old, slot.level);
        let frame = |index| start + index * Bytes::of(P::FRAME_SIZE);
        let count = if old & format.owned == 0 { 0 } else { format.frames(slot.level) };
        // SAFETY: as for small pages. A huge page that is one run has one holder, and an access to a hidden page waits.
        unsafe {
            let copies = self.child_table(span.first, slot.level, old)?;
            self.parent.edit(|editor| editor.scatter(old, slot.level));
            let mut counts = frames.recounter();
            if let Some(refused) = (0..count).find(|&it| !counts.share(frame(it))) {
                (0..refused).for_each(|it| counts.free(frame(it)));
                let table = table_request(frames).alloc_raw()?;
                self.parent.edit(|editor| editor.split(slot, span.first, table));
                return self.table(self.parent.walker().table_at(table, slot.level - 1), span);
            }
            let entry = format.with_write(old, false);
            self.is_stale |= entry != old;
            slot.set(entry);
            copies.slot(span.first).set(entry);
            self.child.tally.count(format, entry, slot.level, 1);
        }
        Ok(())
    }
}
