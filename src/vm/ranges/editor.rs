//! Changes to whole ranges of a tree of tables, a table at a time, each with the flushes that make it safe.
//!
//! ```text
//! cut      split the huge pages across the two ends; the only step that can fail
//! change   rewrite each page's entry, and flush
//! unmap    hide the pages, flush, free them; unlink the emptied tables, flush, free those
//! ```
//!
//! So a range of any size costs two flushes, and no memory to list its frames in.

use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use crate::base::hint::cold_path;
use crate::paging::{Format, Scope, Stale, StaleSet, VirtAddr};
use crate::platform::Platform;
use crate::vm::tables::{Spares, Unlinked};
use crate::vm::walker::{Slot, Span, Table, Walker, publish};
use crate::vm::{MapFailure, SpareTables, VmError};
use crate::{Bytes, Frames, PhysAddr};

/// A figure that one CPU at a time changes, and that any may read.
#[derive(Default)]
pub(in crate::vm) struct Count(AtomicUsize);

impl Count {
    #[inline]
    pub(in crate::vm) fn get(&self) -> u64 {
        self.0.load(Relaxed) as u64
    }

    #[inline]
    pub(in crate::vm) fn add(&self, change: isize) {
        self.0.store(self.0.load(Relaxed).wrapping_add_signed(change), Relaxed);
    }
}

/// What a tree holds, or has gained.
#[derive(Default)]
pub(in crate::vm) struct Tally {
    /// By level, without those that are foreign.
    pub(in crate::vm) pages: [Count; 5],
    pub(in crate::vm) tables: Count,
}

impl Tally {
    #[inline]
    pub(in crate::vm) fn count(&self, format: &Format, entry: u64, level: u32, change: isize) {
        if entry & format.foreign == 0 {
            self.pages[level as usize].add(change);
        }
    }
}

/// Which of the tables in a span go once its pages have.
#[derive(Clone, Copy)]
pub(in crate::vm) enum Prune<'a> {
    /// Those that are empty, but none that hangs from the top level at an address for which this is true.
    Empty(&'a dyn Fn(u64) -> bool),
    /// All, since there is no page outside the span.
    All,
}

/// Whoever has one may change any entry in the spans that it is given, and the links above them.
pub(in crate::vm) struct Editor<'a, P: Platform> {
    pub(in crate::vm) walker: Walker<'a>,
    pub(in crate::vm) frames: &'a Frames<P>,
    /// Returns once no CPU holds what it is given.
    pub(in crate::vm) flush: &'a mut dyn FnMut(Stale<'_>),
    pub(in crate::vm) tally: &'a Tally,
    /// No page is global, and compaction may move the parts of a huge one.
    pub(in crate::vm) is_process: bool,
}

/// Gives up one reference to each frame of a page, which may be one run or have been scattered.
///
/// # Safety
///
/// The caller holds them, and no TLB reaches them through that reference.
#[inline(never)]
pub(in crate::vm) unsafe fn free_page<P: Platform>(
    frames: &Frames<P>,
    start: PhysAddr,
    count: u64,
) {
    // SAFETY: each reference is the caller's. A refusal has been reported.
    unsafe {
        if count == 1 || frames.is_one_run(start, count) {
            let _ = frames.give_up(start, count, true);
        } else {
            let mut counts = frames.recounter();
            (0..count).for_each(|it| counts.free(start + it * Bytes::of(P::FRAME_SIZE)));
        }
    }
}

impl<'a, P: Platform> Editor<'a, P> {
    fn scope(&self) -> Scope {
        if self.is_process { Scope::AddressSpace } else { Scope::Global }
    }

    /// Flushes all pages, and the cached entries of the upper tables.
    pub(in crate::vm) fn flush_all(&mut self) {
        (self.flush)(if self.is_process { Stale::AddressSpace } else { Stale::Everything });
    }

    /// As [`Walker::enter`], and counts what it adds.
    ///
    /// # Safety
    ///
    /// The mapping breaks no assumption of other code. If the entry says so, it holds a reference to its frames.
    pub(in crate::vm) unsafe fn enter(
        &mut self,
        slot: Slot<'a>,
        (address, level): (u64, u32),
        page: u64,
        spare: &mut SpareTables,
    ) -> Result<(), MapFailure> {
        // SAFETY: the slot is the editor's, and the page may be mapped and holds its own reference.
        unsafe { self.walker.enter(slot, (address, level), page, spare) }?;
        self.tally.tables.add((slot.level - level) as isize);
        self.tally.count(self.walker.format(), page, level, 1);
        Ok(())
    }

    /// Hides the page in `slot`, until it is set again.
    ///
    /// # Safety
    ///
    /// The slot has the page at `address`, and an access meanwhile can be made to wait.
    pub(in crate::vm) unsafe fn hide(&mut self, slot: Slot<'a>, address: u64) {
        // SAFETY: the entry keeps its page.
        unsafe { slot.set(Format::hidden(slot.get())) };
        (self.flush)(Stale::Pages(&[VirtAddr::new(address & !(slot.size() - 1))]));
    }

    /// The huge page that `address` is inside of, and not at the start of.
    pub(in crate::vm) fn page_across(&self, address: u64) -> Option<Slot<'a>> {
        let slot = self.walker.descend(address, 0);
        (slot.get() != 0 && !address.is_multiple_of(slot.size())).then_some(slot)
    }

    /// Splits huge pages until none reaches across an end of `span`. Every address translates as before.
    ///
    /// # Safety
    ///
    /// As for [`split`](Self::split), of the pages at both ends.
    pub(in crate::vm) unsafe fn cut(&mut self, span: Span) -> Result<(), VmError> {
        let (format, mut spare) = (self.walker.format(), Spares::new(self.frames));
        let ends = [span.first, span.last.wrapping_add(1)];
        let mut tables = 0;
        for (index, end) in ends.into_iter().enumerate() {
            let Some(slot) = self.page_across(end) else { continue };
            let is_cut = |end: u64, level| !end.is_multiple_of(format.size(level));
            let is_shared = |level| (ends[0] ^ end) < format.size(level) && is_cut(ends[0], level);
            tables += (1..=slot.level)
                .filter(|&it| is_cut(end, it) && !(index > 0 && is_shared(it)))
                .count();
            let (is_owned, memory) =
                (slot.get() & format.owned != 0, format.memory(slot.get(), slot.level));
            let is_whole = is_owned && self.frames.is_one_run(memory, format.frames(slot.level));
            if is_whole && self.frames.holders(memory) != Ok(1) {
                return Err(VmError::Shared(VirtAddr::new(end & !(slot.size() - 1))));
            }
        }
        spare.fill(tables)?;
        for end in ends {
            while let Some(slot) = self.page_across(end) {
                let table = spare.tables.take().ok_or(VmError::BadRange)?;
                // SAFETY: the table is spare, the page has been found to have one holder if it is one run, and an access to it can wait.
                unsafe { self.split(slot, end, table) };
            }
        }
        Ok(())
    }

    /// Makes each frame of an owned page an allocation of its own, unless it is already.
    ///
    /// # Safety
    ///
    /// The entry is that of a page of `level` in the editor's span. If that is one run, it has no other holder.
    pub(in crate::vm) unsafe fn scatter(&self, entry: u64, level: u32) {
        let format = self.walker.format();
        let (start, count) = (format.memory(entry, level), format.frames(level));
        if entry & format.owned != 0 && self.frames.is_one_run(start, count) {
            // SAFETY: the entry is the only holder, and holds the parts afterwards.
            let scattered = unsafe { self.frames.scatter(start, count.into(), self.is_process) };
            debug_assert!(scattered.is_ok());
        }
    }

    /// Replaces the huge page at `address`, in `slot`, by pages of the next size.
    ///
    /// # Safety
    ///
    /// `table` is the caller's, who gives it up. The page is as [`scatter`](Self::scatter) needs it, and where the format
    /// breaks to split, as [`hide`](Self::hide) does.
    pub(in crate::vm) unsafe fn split(&mut self, slot: Slot<'a>, address: u64, table: PhysAddr) {
        let (format, whole, level) = (self.walker.format(), slot.get(), slot.level);
        // SAFETY: the parts map what the whole did, and hold its frames. The table is filled before it is linked.
        unsafe {
            self.scatter(whole, level);
            let parts = self.walker.table_at(table, level - 1).slots();
            (0..).zip(parts).for_each(|(index, part)| part.set(format.part(whole, level, index)));
            publish();
            if format.breaks_to_split {
                self.hide(slot, address);
            }
            slot.set(format.link(table, level, whole) | format.owned);
        }
        publish();
        // No TLB may hold the whole beside a part that has changed.
        self.flush_all();
        self.tally.tables.add(1);
        self.tally.count(format, whole, level, -1);
        self.tally.count(format, whole, level - 1, format.entries() as isize);
    }

    /// Replaces each page's entry by what `new` makes of it and its level.
    ///
    /// # Safety
    ///
    /// The span has been cut, each new entry holds the same memory, and its rights break no assumption of other code.
    #[inline(never)]
    pub(in crate::vm) unsafe fn change(&mut self, span: Span, new: &dyn Fn(u64, u32) -> u64) {
        let (mut stale, scope) = (StaleSet::EMPTY, self.scope());
        self.walker.each_page(span, &mut |slot, old, address| {
            let new = new(old, slot.level);
            if new != old {
                // SAFETY: the slot is the editor's, and the caller vouches for the entry.
                unsafe { slot.set(new) };
                stale.add_page(VirtAddr::new(address), scope);
            }
        });
        publish();
        stale.get().map(&mut *self.flush);
    }

    /// Lets the pages in `span` have the rights of `page`, in the links above them.
    ///
    /// # Safety
    ///
    /// Those rights break no assumption of other code.
    pub(in crate::vm) unsafe fn widen(&mut self, span: Span, page: u64) {
        /// Returns whether a link changed.
        unsafe fn widen(walker: Walker<'_>, span: Span, page: u64) -> bool {
            walker.root.used(span).fold(false, |has_changed, (slot, link, part)| {
                let Some(below) = walker.below(slot).map(|it| walker.under(it)) else {
                    return has_changed;
                };
                let wider = Some(walker.format().widened(link, slot.level, page));
                let wider = wider.filter(|&it| it != link && below.first_page(part).is_some());
                // SAFETY: the link leads where it did, and the caller vouches for the rights.
                unsafe {
                    wider.inspect(|&it| slot.set(it));
                    has_changed | wider.is_some() | (slot.level > 1 && widen(below, part, page))
                }
            })
        }
        // SAFETY: the links above the span are the editor's, and they gain only the rights that its pages may have.
        if unsafe { widen(self.walker, span, page) } {
            self.flush_all();
        }
    }

    /// # Safety
    ///
    /// The span has been cut, and nothing needs its pages. Each table there that the allocator knows has a holder for each
    /// link to it.
    pub(in crate::vm) unsafe fn unmap(&mut self, span: Span, prune: Prune<'_>) {
        // SAFETY: after the flush of `change`, no CPU reaches the pages.
        unsafe {
            self.change(span, &|entry, _| Format::hidden(entry));
            self.discard(span, prune);
        }
    }

    /// The second half of `unmap`.
    ///
    /// # Safety
    ///
    /// As for `unmap`, and no CPU reaches the pages.
    pub(in crate::vm) unsafe fn discard(&mut self, span: Span, prune: Prune<'_>) {
        let mut unlinked = Unlinked::default();
        // SAFETY: the tables are freed after the flush that follows their unlinking.
        unsafe {
            self.clear(self.walker.root, span, prune, &mut unlinked);
            if !unlinked.is_empty() {
                self.flush_all();
            }
            unlinked.free(self.frames);
        }
    }

    /// # Safety
    ///
    /// As for `discard`.
    unsafe fn clear(
        &self,
        table: Table<'a>,
        span: Span,
        prune: Prune<'_>,
        unlinked: &mut Unlinked,
    ) {
        let format = self.walker.format();
        if table.level == 0 {
            // SAFETY: nothing needs or reaches the pages.
            return unsafe { self.release_small(table, span) };
        }
        for (slot, entry, part) in table.used(span) {
            // SAFETY: nothing needs or reaches the pages. An owned entry holds a reference to its frames. A table goes only if it is empty, and this link is its only holder.
            unsafe {
                let Some(below) = self.walker.below(slot) else {
                    slot.set(0);
                    self.tally.count(format, entry, slot.level, -1);
                    if entry & format.owned != 0 {
                        let memory = format.memory(entry, slot.level);
                        free_page(self.frames, memory, format.frames(slot.level));
                    }
                    continue;
                };
                self.clear(below, part, prune, unlinked);
                let goes = match prune {
                    // A process has these for as long as its root.
                    _ if format.caches_top() && self.is_process && slot.level == format.top => {
                        false
                    }
                    Prune::Empty(is_kept) => {
                        !(slot.level == format.top && is_kept(part.first))
                            && below.slots().all(|it| it.get() == 0)
                            && self.frames.holders(format.memory(entry, 0)) == Ok(1)
                    }
                    Prune::All => true,
                };
                if goes {
                    slot.set(0);
                    unlinked.push(self.frames, format.memory(entry, 0));
                    self.tally.tables.add(-1);
                }
            }
        }
    }

    /// # Safety
    ///
    /// Nothing needs or reaches the pages of this lowest table that lie in `span`.
    #[inline(never)]
    unsafe fn release_small(&self, table: Table<'a>, span: Span) {
        let (format, mut counts, mut foreign) = (*self.walker.format(), self.frames.recounter(), 0);
        let pages = table.small_pages(span).fold(0, |pages, (slot, entry)| {
            // SAFETY: an owned entry holds a reference to its frame.
            unsafe {
                slot.set(0);
                if entry & format.owned != 0 {
                    counts.free(format.memory(entry, 0));
                } else {
                    cold_path();
                    foreign += isize::from(entry & format.foreign != 0);
                }
            }
            pages + 1
        });
        self.tally.pages[0].add(foreign - pages);
    }
}
