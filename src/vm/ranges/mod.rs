//! The range mapper: its public face here, and in `editor` the part that processes and the kernel's space use too.

mod backing;
pub(super) mod editor;

use core::fmt;

pub use self::backing::{Backing, PageCounts};
use self::editor::{Editor, Prune, Tally, free_page};
use super::tables::Spares;
use super::walker::Span;
use super::{PageTables, VmError};
use crate::paging::{Attributes, Flush, Format, MemoryType, Plan, Stale, VirtAddr};
use crate::platform::Platform;
use crate::{Bytes, Frames, PhysAddr};

/// Maps, protects, splits and unmaps ranges at addresses of the caller's choice, such as a kernel's image and its direct
/// map. For a program's memory use a [`Process`](super::Process), which is safe.
///
/// Make one while holding whatever lock guards those addresses. Each call has reached every CPU when it returns, takes
/// time linear in the pages and tables that it touches, and may be made in an interrupt handler if the flush may. One that
/// fails changes nothing.
///
/// An empty page table is freed unless it is not the allocator's, has several holders, or hangs
/// from the upper half of the top-level table, which kernels copy into every address space. Pin any
/// other table that two address spaces use with [`Frames::share`].
pub struct RangeMapper<'a, P: Platform, F: Flush> {
    tables: PageTables,
    frames: &'a Frames<P>,
    tlbs: F,
}

impl<'a, P: Platform, F: Flush> RangeMapper<'a, P, F> {
    /// Works on `tables`, with memory from `frames`, which must be of 4 KiB. Takes constant time.
    ///
    /// # Safety
    ///
    /// - `tlbs` reaches every CPU that uses the tables, and nothing else changes the top-level entries over a range,
    ///   or the tables under them, during a call on it.
    /// - Each table that the allocator knows has a holder for each entry that leads to it.
    /// - No entry has one of the [bits for software](Format) set, unless a `RangeMapper` made it.
    pub const unsafe fn new(tables: PageTables, frames: &'a Frames<P>, tlbs: F) -> Self {
        const { assert!(P::FRAME_SIZE == 4096, "these page tables need a platform with 4 KiB frames") };
        Self { tables, frames, tlbs }
    }

    /// Runs `work` on the range, unless it is empty.
    fn edit(
        &mut self,
        (start, size): (VirtAddr, Bytes),
        work: impl FnOnce(&mut Editor<'_, P>, Span) -> Result<(), VmError>,
    ) -> Result<PageCounts, VmError> {
        let (walker, tally) = (self.tables.walker(), &Tally::default());
        let flush = &mut |stale: Stale<'_>| self.tlbs.flush(stale);
        let mut editor = Editor { walker, frames: self.frames, flush, tally, is_process: false };
        if let Some(span) = Span::checked(walker.format(), start, size)? {
            work(&mut editor, span)?;
        }
        let [pages_4k, huge, pages_1g, ..] = tally.pages.each_ref().map(|it| it.get());
        let (pages_4m, pages_2m) =
            if walker.format().has_short_entries() { (huge, 0) } else { (0, huge) };
        Ok(PageCounts { pages_1g, pages_4m, pages_2m, pages_4k })
    }

    /// Backs `size` bytes at `start` with new memory, in the largest pages that are available. Unmapping frees it.
    ///
    /// # Errors
    ///
    /// [`VmError::Alloc`], [`VmError::Occupied`], or [`VmError::BadRange`] for a bad range or page size.
    /// [`VmError::IsRam`] unless the memory type is the direct map's.
    ///
    /// # Safety
    ///
    /// The new mapping and its rights break no assumption of other code.
    pub unsafe fn map(
        &mut self,
        start: impl Into<VirtAddr>,
        size: impl Into<Bytes>,
        backing: Backing,
    ) -> Result<PageCounts, VmError> {
        let (range, possible) = ((start.into(), size.into()), self.tables.format().page_sizes());
        let Backing { attributes, mut sizes, or_smaller, .. } = backing;
        let is_aligned = (range.0.get() | range.1.get()).is_multiple_of(sizes.base().get());
        if !is_aligned || !sizes.iter().all(|size| possible.contains(size)) {
            return Err(VmError::BadRange);
        } else if attributes.memory_type != MemoryType::WriteBack {
            return Err(VmError::IsRam);
        }
        let mut next_page = |editor: &mut Editor<'_, P>, left: Span| loop {
            let size = Bytes::new(sizes.largest_at(left.first, left.last - left.first + 1));
            // SAFETY: the span is vacant.
            let level = unsafe { make_way(editor, left.first, size) };
            let end = editor.walker.format().physical_end();
            match level.and_then(|level| Ok((backing.take(editor.frames, size, end)?, level))) {
                // A size that failed is not asked for again.
                Err(_) if or_smaller && size > sizes.base() => {
                    sizes = sizes.up_to(size - Bytes::new(1))
                }
                found => return found,
            }
        };
        // SAFETY: each page is new memory, and the caller vouches for the mapping.
        self.edit(range, |editor, span| unsafe {
            fill(editor, span, attributes, true, &mut next_page)
        })
    }

    /// Maps the pages of `plan`, whose memory stays the caller's.
    ///
    /// # Errors
    ///
    /// [`VmError::Alloc`] for a page table, [`VmError::Occupied`], or [`VmError::BadRange`] for a bad range or page size.
    ///
    /// # Safety
    ///
    /// The new mapping and its rights break no assumption of other code, such as by aliasing memory that is in use.
    /// Other mappings of that memory have the same type.
    pub unsafe fn map_plan(
        &mut self,
        plan: &Plan,
        attributes: Attributes,
    ) -> Result<PageCounts, VmError> {
        let mut pages = plan.pages();
        let mut next_page = |editor: &mut Editor<'_, P>, left: Span| {
            let page = pages.next().ok_or(VmError::BadRange)?;
            // SAFETY: the span is vacant.
            Ok((page.phys, unsafe { make_way(editor, left.first, page.size) }?))
        };
        // SAFETY: the plan aligns each page, and the caller vouches for the mapping.
        let fill = |editor: &mut Editor<'_, P>, span| unsafe {
            fill(editor, span, attributes, false, &mut next_page)
        };
        self.edit((plan.virt(), plan.phys().size()), fill)
    }

    /// Unmaps `size` bytes at `start`, passing over holes, and frees what [`map`](Self::map) took. A huge page that reaches
    /// outside the range is [split](Self::split) first.
    ///
    /// # Errors
    ///
    /// A bad range, or the failure of such a split.
    ///
    /// # Safety
    ///
    /// Nothing uses the range any more. The pages at its ends are as `split` needs them.
    pub unsafe fn unmap(
        &mut self,
        start: impl Into<VirtAddr>,
        size: impl Into<Bytes>,
    ) -> Result<(), VmError> {
        let format = self.tables.format();
        // SAFETY: the caller vouches for the pages, and the caller of `new` for the tables.
        let unmap = |editor: &mut Editor<'_, P>, span| unsafe {
            editor.cut(span)?;
            editor.unmap(span, Prune::Empty(&|at| format.is_in_upper_half(at)));
            Ok(())
        };
        self.edit((start.into(), size.into()), unmap).map(drop)
    }

    /// Gives the pages in `size` bytes at `start` new attributes, passing over holes. A huge page that reaches outside the
    /// range is [split](Self::split) first. A page that can be written counts as dirty.
    ///
    /// With no right a page keeps its address in its entry, so that is no defence against speculative reads (L1TF).
    ///
    /// # Errors
    ///
    /// A bad range, or the failure of such a split.
    ///
    /// # Safety
    ///
    /// The rights break no assumption of other code, and the memory type is the one that the pages have. Those at the ends
    /// of the range are as `split` needs them.
    pub unsafe fn protect(
        &mut self,
        start: impl Into<VirtAddr>,
        size: impl Into<Bytes>,
        attributes: Attributes,
    ) -> Result<(), VmError> {
        let format = self.tables.format();
        let new = |old, level| {
            format.page(format.memory(old, level), level, attributes) | old & format.owned
        };
        // SAFETY: each page keeps its memory, and the caller vouches for the rest.
        let protect = |editor: &mut Editor<'_, P>, span| unsafe {
            editor.cut(span)?;
            editor.widen(span, new(0, 0));
            editor.change(span, &new);
            Ok(())
        };
        self.edit((start.into(), size.into()), protect).map(drop)
    }

    /// Makes the 4 KiB at `page` a page of its own, and leaves the rest of the huge page around it in the largest pages
    /// possible, with the same memory and attributes.
    ///
    /// # Errors
    ///
    /// [`VmError::Alloc`] for a new table, [`VmError::NotMapped`], [`VmError::Shared`] or a bad range.
    ///
    /// # Safety
    ///
    /// On AArch64 without level 2 of `FEAT_BBM` the huge page is unmapped for a moment, so nothing uses it during the call.
    pub unsafe fn split(&mut self, page: impl Into<VirtAddr>) -> Result<(), VmError> {
        let page = page.into();
        let split = |editor: &mut Editor<'_, P>, span| {
            editor.walker.first_page(span).ok_or(VmError::NotMapped(page))?;
            // SAFETY: where a split hides the page, nothing uses that during the call.
            unsafe { editor.cut(span) }
        };
        self.edit((page, Bytes::of(P::FRAME_SIZE)), split).map(drop)
    }
}

/// Frees the empty tables that another mapper may have left where a page of `size` is to go. Returns its level.
///
/// # Safety
///
/// Those addresses lie in a span of the editor's that has no page.
unsafe fn make_way<P: Platform>(
    editor: &mut Editor<'_, P>,
    address: u64,
    size: Bytes,
) -> Result<u32, VmError> {
    let (walker, format) = (editor.walker, editor.walker.format());
    let level =
        format.level_of(size).filter(|&it| it <= format.largest).ok_or(VmError::BadRange)?;
    let is_blocked = || level > 0 && walker.descend(address, level).get() != 0;
    if is_blocked() {
        // SAFETY: there is no page to reach.
        unsafe { editor.discard(Span::at(address, size.get()), Prune::Empty(&|_| true)) };
    }
    if is_blocked() { Err(VmError::Occupied(VirtAddr::new(address))) } else { Ok(level) }
}

type NextPage<'a, P> =
    &'a mut dyn FnMut(&mut Editor<'_, P>, Span) -> Result<(PhysAddr, u32), VmError>;

/// Maps all of `span`, or none. `next_page` gives the memory and the level for the start of what is left.
///
/// # Safety
///
/// Each page fits there, and may be mapped in this way. If they are to be owned, each is a run that is given up.
unsafe fn fill<P: Platform>(
    editor: &mut Editor<'_, P>,
    span: Span,
    attributes: Attributes,
    is_owned: bool,
    next_page: NextPage<'_, P>,
) -> Result<(), VmError> {
    let (walker, format): (_, &Format) = (editor.walker, editor.walker.format());
    if let Some(used) = walker.first_page(span) {
        return Err(VmError::Occupied(VirtAddr::new(used)));
    }
    // A failure leaves the top level as it was.
    let mut was_linked = [0_u64; 16];
    let top = |address| format.index(address, format.top);
    for index in walker.root.used(span).map(|(_, _, part)| top(part.first)) {
        was_linked[index / 64] |= 1 << (index % 64);
    }
    let is_kept = |address| was_linked[top(address) / 64] >> (top(address) % 64) & 1 != 0;

    let (mut spare, owned) = (Spares::new(editor.frames), if is_owned { format.owned } else { 0 });
    let mut map_next = |editor: &mut Editor<'_, P>, address| {
        let (memory, level) = next_page(editor, Span { first: address, ..span })?;
        let (slot, size) = (editor.walker.descend(address, level), format.size(level));
        let page = format.page(memory, level, attributes) | owned;
        // SAFETY: the page fits the slot, and may be mapped so. One that is not entered was never mapped.
        unsafe {
            let error = match spare.fill((slot.level - level) as usize) {
                Err(error) => error.into(),
                Ok(()) if !format.reaches(memory + Bytes::new(size)) => VmError::BadRange,
                Ok(()) => match editor.enter(slot, (address, level), page, &mut spare.tables) {
                    Ok(()) => return Ok(address + (size - 1)),
                    Err(_) => VmError::BadRange,
                },
            };
            if is_owned {
                free_page(editor.frames, memory, format.frames(level));
            }
            Err(error)
        }
    };
    let mut done = map_next(editor, span.first);
    while let Ok(last) = done
        && last < span.last
    {
        done = map_next(editor, last + 1);
    }
    // SAFETY: all that the span holds is what this call put there, and nobody knows of it yet.
    unsafe {
        match done {
            Ok(_) => editor.widen(span, format.page(PhysAddr::new(0), 0, attributes)),
            Err(_) => editor.unmap(span, Prune::Empty(&is_kept)),
        }
    }
    if format.caches_absence || format.caches_top() {
        editor.flush_all();
    }
    done.map(drop)
}

impl<P: Platform, F: Flush> fmt::Debug for RangeMapper<'_, P, F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RangeMapper").field("root", &self.tables.root()).finish_non_exhaustive()
    }
}
