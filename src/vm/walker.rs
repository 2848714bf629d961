//! The one walk over page tables, for any [`Format`]. It allocates nothing and flushes nothing.

use core::iter;
use core::ops::Range;

use super::{MapFailure, SpareTables, VmError};
use crate::paging::{Format, VirtAddr};
use crate::{Bytes, PhysAddr};

/// Whole pages. The end is included, since the very last page has no address after it.
#[derive(Clone, Copy)]
pub(super) struct Span {
    pub(super) first: u64,
    pub(super) last: u64,
}

impl Span {
    /// `size` is not zero, and does not reach past the last address.
    #[inline]
    pub(super) const fn at(first: u64, size: u64) -> Self {
        Self { first, last: first + (size - 1) }
    }

    /// `None` if `size` is zero.
    pub(super) fn checked(
        format: &Format,
        start: VirtAddr,
        size: Bytes,
    ) -> Result<Option<Self>, VmError> {
        let (first, size) = (start.get(), size.get());
        let last = first.checked_add(size.saturating_sub(1)).ok_or(VmError::BadRange)?;
        let is_valid =
            (first | size).is_multiple_of(format.size(0)) && format.translates(first, last);
        is_valid.then_some((size > 0).then_some(Self { first, last })).ok_or(VmError::BadRange)
    }
}

/// Makes earlier stores to tables and pages visible to every MMU, before any later one.
#[inline]
pub(super) fn publish() {
    // SAFETY: only barriers.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        core::arch::asm!("dsb ishst", "isb", options(nostack, preserves_flags));
    }
    core::sync::atomic::fence(core::sync::atomic::Ordering::Release);
}

/// How a table's physical address becomes a pointer.
#[derive(Clone, Copy)]
pub(super) enum Reach<'a> {
    /// Where physical address 0 is.
    DirectMap(*mut u8),
    #[allow(dead_code, reason = "only other crates' tables need it")]
    Through(&'a dyn Fn(PhysAddr) -> *mut u8),
}

/// A tree of tables. Having one is the right to read it.
#[derive(Clone, Copy)]
pub(super) struct Walker<'a> {
    pub(super) root: Table<'a>,
    reach: Reach<'a>,
}

#[derive(Clone, Copy)]
pub(super) struct Table<'a> {
    entries: *mut u8,
    pub(super) level: u32,
    format: &'a Format,
}

/// The place of one entry.
#[derive(Clone, Copy)]
pub(super) struct Slot<'a> {
    place: *mut u8,
    pub(super) level: u32,
    format: &'a Format,
}

impl Slot<'_> {
    #[inline]
    pub(super) fn get(self) -> u64 {
        // SAFETY: the slot lies in a table of a walker's tree.
        unsafe {
            if self.format.has_short_entries() {
                return self.place.cast::<u32>().read_volatile().into();
            }
            self.place.cast::<u64>().read_volatile()
        }
    }

    /// # Safety
    ///
    /// Nothing else uses the entry meanwhile, and whatever the new one maps or links may be reached in that way.
    #[inline]
    pub(super) unsafe fn set(self, entry: u64) {
        // SAFETY: the slot lies in a table of a walker's tree, and is the caller's.
        unsafe {
            if self.format.has_short_entries() {
                return self.place.cast::<u32>().write_volatile(entry as u32);
            }
            // No MMU may see half of an entry.
            #[cfg(all(target_pointer_width = "32", target_has_atomic = "64"))]
            core::sync::atomic::AtomicU64::from_ptr(self.place.cast())
                .store(entry, core::sync::atomic::Ordering::SeqCst);
            #[cfg(not(all(target_pointer_width = "32", target_has_atomic = "64")))]
            self.place.cast::<u64>().write_volatile(entry);
        }
    }

    /// The bytes that the entry covers.
    #[inline]
    pub(super) fn size(self) -> u64 {
        self.format.size(self.level)
    }
}

impl<'a> Table<'a> {
    #[inline]
    pub(super) fn slot(self, address: u64) -> Slot<'a> {
        let Self { entries, level, format } = self;
        let place = entries.wrapping_add(format.index(address, level) * format.entry_size());
        Slot { place, level, format }
    }

    /// The slots in `span` that are not vacant, each with its entry and its part of the span. That lies within the table's reach.
    #[inline]
    pub(super) fn used(self, span: Span) -> impl Iterator<Item = (Slot<'a>, u64, Span)> {
        let (mut next, shift) = (self.slot(span.first), self.format.shift(self.level));
        let mut numbers = span.first >> shift..(span.last >> shift) + 1;
        iter::from_fn(move || {
            numbers.find_map(|number| {
                let (slot, entry) = (next, next.get());
                next.place = next.place.wrapping_add(self.format.entry_size());
                let Span { first, last } = Span::at(number << shift, 1 << shift);
                let part = Span { first: first.max(span.first), last: last.min(span.last) };
                (entry != 0).then_some((slot, entry, part))
            })
        })
    }

    /// As `used`, for a table of level 0.
    #[inline]
    pub(super) fn small_pages(self, span: Span) -> impl Iterator<Item = (Slot<'a>, u64)> {
        let count = (span.last - span.first) as usize / self.format.size(0) as usize + 1;
        let (first, step) = (self.slot(span.first), self.format.entry_size());
        let slots =
            (0..count).map(move |it| Slot { place: first.place.wrapping_add(it * step), ..first });
        slots.map(|slot| (slot, slot.get())).filter(|it| it.1 != 0)
    }

    /// The slot that lies here where `slot` does in `other`.
    #[inline]
    pub(super) fn same_slot(self, other: Self, slot: Slot<'a>) -> Slot<'a> {
        Slot { place: self.entries.wrapping_add(slot.place.addr() - other.entries.addr()), ..slot }
    }

    /// Takes the entries of the top-level table `other`, but leaves those at the indices `vacant` so.
    ///
    /// # Safety
    ///
    /// This is a whole frame that nothing else uses, and nothing changes `other` meanwhile.
    pub(super) unsafe fn copy_but(self, other: Self, vacant: Range<usize>) {
        let count = self.format.index(u64::MAX, self.level) + 1;
        let [start, end, size] =
            [vacant.start, vacant.end, count].map(|it| it * self.format.entry_size());
        // SAFETY: both tables have that size.
        unsafe {
            self.entries.copy_from_nonoverlapping(other.entries, start);
            self.entries.add(start).write_bytes(0, end - start);
            self.entries.add(end).copy_from_nonoverlapping(other.entries.add(end), size - end);
        }
    }

    /// For a table below the top level.
    pub(super) fn slots(self) -> impl Iterator<Item = Slot<'a>> {
        (0..self.format.entries()).map(move |index| self.slot(index * self.format.size(self.level)))
    }
}

impl<'a> Walker<'a> {
    /// # Safety
    ///
    /// For `'a`, `root` points to a top-level table of that `format`, and `reach` leads to every table below it.
    /// Whenever a part of the tree is read, nothing else is unlinking that part.
    #[inline]
    pub(super) unsafe fn new(format: &'a Format, root: *mut u8, reach: Reach<'a>) -> Self {
        Self { root: Table { entries: root, level: format.top, format }, reach }
    }

    #[inline]
    pub(super) fn format(&self) -> &'a Format {
        self.root.format
    }

    /// The tree that hangs from one of this one's tables.
    pub(super) fn under(self, root: Table<'a>) -> Self {
        Self { root, ..self }
    }

    /// # Safety
    ///
    /// The frame is a table of the tree, or is the caller's and is about to be one.
    #[inline]
    pub(super) unsafe fn table_at(&self, frame: PhysAddr, level: u32) -> Table<'a> {
        let entries = match self.reach {
            Reach::DirectMap(origin) => origin.wrapping_add(frame.get() as usize),
            Reach::Through(reach) => reach(frame),
        };
        Table { entries, level, format: self.format() }
    }

    /// The table that `slot` leads to, if it does.
    #[inline]
    pub(super) fn below(&self, slot: Slot<'a>) -> Option<Table<'a>> {
        let entry = (slot.level > 0).then(|| slot.get()).filter(|&it| self.format().is_link(it))?;
        // SAFETY: a link of the tree holds a table of the tree.
        Some(unsafe { self.table_at(self.format().memory(entry, 0), slot.level - 1) })
    }

    /// The slot for `address` at `level`, or the lowest that there is above it.
    #[inline]
    pub(super) fn descend(&self, address: u64, level: u32) -> Slot<'a> {
        let mut slot = self.root.slot(address);
        while slot.level > level
            && let Some(table) = self.below(slot)
        {
            slot = table.slot(address);
        }
        slot
    }

    /// Shows `visit` each page in `span`, with its entry and its first address there.
    pub(super) fn each_page(&self, span: Span, visit: &mut dyn FnMut(Slot<'a>, u64, u64)) {
        for (slot, entry, part) in self.root.used(span) {
            match self.below(slot) {
                Some(table) => self.under(table).each_page(part, visit),
                None => visit(slot, entry, part.first),
            }
        }
    }

    /// The first address in `span` that has a page.
    pub(super) fn first_page(&self, span: Span) -> Option<u64> {
        self.root.used(span).find_map(|(slot, _, part)| match self.below(slot) {
            Some(table) => self.under(table).first_page(part),
            None => Some(part.first),
        })
    }

    /// Enters `page` at `level`, under `slot`, which is from [`descend`](Self::descend). It links the tables that are
    /// missing, if `spare` has them all.
    ///
    /// # Safety
    ///
    /// As for [`Slot::set`], of `slot` and `page`.
    #[inline]
    pub(super) unsafe fn enter(
        &self,
        mut slot: Slot<'a>,
        (address, level): (u64, u32),
        page: u64,
        spare: &mut SpareTables,
    ) -> Result<(), MapFailure> {
        if slot.get() != 0 {
            return Err(MapFailure::Occupied);
        } else if spare.count() < (slot.level - level) as usize {
            return Err(MapFailure::NeedsTable);
        }
        // The new tables and the page have been zeroed.
        publish();
        // SAFETY: each slot is vacant, and a spare table is zeroed and nobody else's.
        unsafe {
            while slot.level > level
                && let Some(table) = spare.take()
            {
                slot.set(self.format().link(table, slot.level, page));
                slot = self.table_at(table, slot.level - 1).slot(address);
            }
            slot.set(page);
        }
        publish();
        Ok(())
    }
}
