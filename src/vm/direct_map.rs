//! Memory types for drivers, and the changes to the direct map that keep it from being an alias of another type.
//!
//! A huge page of the direct map is split around such memory, and is put together again when the memory is given back.

use core::mem::ManuallyDrop;
use core::ptr::{self, NonNull};
use core::{fmt, iter};

use super::ranges::editor::{Editor, Tally};
use super::walker::{Span, Walker, publish};
use super::{Access, KernelSpace, Mapping, PageTables, VmError};
use crate::paging::{Flush, Format, MemoryType, Mmu, Rights, Stale, VirtAddr};
use crate::platform::Native;
use crate::{Bytes, Dma, PhysAddr, PhysRange, Run};

/// What becomes of the direct map's view of some memory.
#[derive(Clone, Copy)]
pub(super) enum Alias {
    Type(MemoryType),
    Writable(bool),
}

pub(super) type Work<'a, P> = &'a mut dyn FnMut(&mut Editor<'_, P>, Span) -> Result<(), VmError>;

impl<P: Mmu> KernelSpace<P> {
    /// Runs `work` on each part of `span` that has a table under the top level. Those tables are the same in every address
    /// space, and stay, while the running top-level table may be that of a process.
    ///
    /// # Safety
    ///
    /// The span is the kernel's, and `work` changes only what nothing else does meanwhile.
    pub(super) unsafe fn edit_running(
        &self,
        mut span: Span,
        work: Work<'_, P>,
    ) -> Result<(), VmError> {
        loop {
            let mut tables = None;
            let (below, size) = P::masked(|| {
                // SAFETY: with interrupts masked the running root stays, and nothing else of it is kept.
                let running = unsafe { PageTables::running(self.frames, span.first) }?;
                let walker: Walker<'_> = tables.insert(running).walker();
                let slot = walker.root.slot(span.first);
                let is_used = walker.format().translates(span.first, span.first) && slot.get() != 0;
                match walker.below(slot).filter(|_| is_used) {
                    None if is_used => Err(VmError::InHugePage(Bytes::new(slot.size()))),
                    below => Ok((below.map(|it| walker.under(it)), slot.size())),
                }
            })?;
            let part = Span { last: span.last.min(span.first | (size - 1)), ..span };
            if let Some(walker) = below {
                // The same tables may be reached at other addresses too, such as those of the kernel's image.
                let flush = &mut |_: Stale<'_>| { self }.flush_all(Stale::Everything);
                let (frames, tally) = (self.frames, &Tally::default());
                work(&mut Editor { walker, frames, flush, tally, is_process: false }, part)?;
            }
            if part.last == span.last {
                return Ok(());
            }
            span.first = part.last + 1;
        }
    }

    pub(super) fn flush_all(mut self: &Self, stale: Stale<'_>) {
        Flush::flush(&mut self, stale);
    }

    /// Where the direct map would have `memory`, as far as it could reach. It does not wrap, so it ends where the addresses
    /// do, on either side of the RAM.
    fn alias_of(&self, memory: PhysRange) -> Option<Span> {
        let pages = self.frames.pages();
        let ram = pages.ram().next()?.start();
        let offset =
            pages.direct_map().addr().wrapping_add(ram.to_usize()) as i128 - i128::from(ram.get());
        let place = |it: PhysAddr| (i128::from(it.get()) + offset).clamp(0, usize::MAX as i128 + 1);
        let (first, end) = (place(memory.start()), place(memory.end().min(pages.mapped_end())));
        (first < end).then_some(Span { first: first as u64, last: (end - 1) as u64 })
    }

    /// Each page or hole that `span` touches, clipped to it. If a page is the direct map's, it comes with whether it can be
    /// written. The direct map may end anywhere, and those addresses may then be a process's. The caller has the gate.
    fn look_at(&self, span: Span) -> impl Iterator<Item = (Span, Option<bool>)> {
        let origin = self.frames.pages().direct_map().addr();
        let look = move |first: u64| {
            let found = P::masked(|| {
                // SAFETY: with interrupts masked the running root stays, and the gate keeps the direct map's tables.
                let tables = unsafe { PageTables::running(self.frames, first) }.ok()?;
                let (slot, format) = (tables.walker().descend(first, 0), &tables.format);
                let (entry, offset) = (slot.get(), first % slot.size());
                let is_alias = format.translates(first, first)
                    && entry == Format::shown(entry)
                    && !format.is_user(entry)
                    && format.memory(entry, slot.level).get() + offset
                        == (first as usize).wrapping_sub(origin) as u64;
                Some((first | (slot.size() - 1), is_alias.then(|| format.is_writable(entry))))
            });
            let (last, may_write) = found.unwrap_or((span.last, None));
            (Span { first, last: last.min(span.last) }, may_write)
        };
        iter::successors(Some(look(span.first)), move |(done, _)| {
            (done.last < span.last).then(|| look(done.last + 1))
        })
    }

    /// From the first of the direct map's pages in `span` to the last. It is linear, so between those it has only more, or holes.
    /// Not inlined, so that it has left the stack when those change.
    #[inline(never)]
    fn own_part(&self, span: Span) -> Option<Span> {
        let own = self.look_at(span).filter_map(|(part, page)| page.map(|_| part));
        own.reduce(|all, part| Span { last: part.last, ..all })
    }

    /// Empties every CPU's caches of the direct map's pages in `span`. The caller has the gate.
    #[inline(never)]
    fn flush_caches(&self, span: Span) {
        let (origin, mut is_done) = (self.frames.pages().direct_map(), true);
        for (Span { first, last }, _) in self.look_at(span).filter(|(_, page)| page.is_some()) {
            let bytes = ptr::slice_from_raw_parts(
                origin.with_addr(first as usize),
                (last - first) as usize + 1,
            );
            // SAFETY: the page is mapped, and only a format with memory types is given another type.
            is_done &= unsafe { P::flush_cache(bytes) };
        }
        if !is_done {
            self.flush_all(Stale::Caches);
        }
    }

    /// Whether the direct map does have all of `memory`, and can write it if `rights` can.
    pub(super) fn has_alias(&self, memory: PhysRange, rights: Rights) -> bool {
        let span = self.alias_of(memory).filter(|it| it.last - it.first == memory.size().get() - 1);
        let suits = |may_write| may_write || !rights.contains(Rights::WRITE);
        span.is_some_and(|span| {
            let _turn = self.direct_map.long(self);
            self.look_at(span).all(|(_, page)| page.is_some_and(suits))
        })
    }

    /// Changes the pages of the direct map that hold `memory`, and returns whether there were any. Undoing a change needs
    /// no memory. Pages that get a type other than write-back leave the caches.
    ///
    /// # Safety
    ///
    /// `memory` is whole pages, which nothing uses through the direct map during the call, or against the change after it.
    /// A type is changed only if the format has types.
    pub(super) unsafe fn change_alias(
        &self,
        memory: PhysRange,
        alias: Alias,
    ) -> Result<bool, VmError> {
        let Some(span) = self.alias_of(memory) else { return Ok(false) };
        let new = |format: &Format, entry: u64, level: u32| match alias {
            Alias::Type(memory_type) => format.with_type(entry, level, memory_type),
            Alias::Writable(may_write) => format.with_write(entry, may_write),
        };
        let _turn = self.direct_map.long(self);
        let Some(span) = self.own_part(span) else { return Ok(false) };
        // SAFETY: the gate is held. A page that others use is split only where it stays mapped throughout.
        unsafe {
            let cut = self.edit_running(span, &mut |editor, part| {
                let across =
                    [part.first, part.last.wrapping_add(1)].map(|end| editor.page_across(end));
                match across.iter().flatten().next() {
                    Some(page) if editor.walker.format().breaks_to_split => {
                        Err(VmError::InHugePage(Bytes::new(page.size())))
                    }
                    _ => editor.cut(part),
                }
            });
            self.edit_running(span, &mut |editor, part| {
                let format = editor.walker.format();
                if cut.is_ok() {
                    // No TLB may hold the page with two types at once.
                    if let Alias::Type(_) = alias {
                        editor.change(part, &|old, level| Format::hidden(new(format, old, level)));
                    }
                    editor.change(part, &|old, level| Format::shown(new(format, old, level)));
                }
                [part.first, part.last].into_iter().for_each(|end| merge(editor, end));
                Ok(())
            })?;
            cut?;
        }
        if matches!(alias, Alias::Type(it) if it != MemoryType::WriteBack) {
            self.flush_caches(span);
        }
        Ok(true)
    }

    /// Whether entries give the memory type. If not, the machine decides.
    fn has_types(&self) -> Result<bool, VmError> {
        let direct_map = VirtAddr::new(self.frames.pages().direct_map().addr() as u64);
        self.started()?;
        Ok(P::tables(direct_map).ok_or(VmError::NotSupported)?.1.has_types())
    }

    /// As [`map_device`](Self::map_device), but write-combining. If the direct map covers the framebuffer, its pages there
    /// get that type too, and keep it. It [waits](Self#calls-that-wait), and is not for an interrupt handler.
    ///
    /// On x86, stores are combined once each CPU has called its platform's `enable_write_combining`.
    ///
    /// # Errors
    ///
    /// As for `map_device` and [`uncached`](Self::uncached).
    ///
    /// # Safety
    ///
    /// Nothing else maps those pages, but for the direct map, and nothing uses them during the call. Where the direct map
    /// has a hole among them, its entries are zero.
    pub unsafe fn map_framebuffer(
        &'static self,
        pixels: PhysRange,
    ) -> Result<Mapping<'static>, VmError> {
        // SAFETY: the only other mapping gets the same type, before anything uses this one.
        unsafe {
            let (mapping, pages) = self.map_around(pixels, Access::WriteCombining)?;
            if self.has_types()? {
                self.change_alias(pages, Alias::Type(MemoryType::WriteCombining))?;
            }
            Ok(mapping)
        }
    }

    /// Makes `buffer` uncached, for a device that does not look in the caches. It stays where it is in the direct map, so it
    /// has no alias, and the caches hold nothing of it. It [waits](Self#calls-that-wait), as does the drop of the result;
    /// neither is for an interrupt handler.
    ///
    /// # Errors
    ///
    /// The buffer is then freed.
    ///
    /// - [`VmError::Alloc`] for a page table.
    /// - [`VmError::InHugePage`] if the direct map cannot be split around the buffer: ask for a whole page of that size.
    /// - [`VmError::NotSupported`] if the page tables do not give the memory type, or the buffer is from other frames.
    pub fn uncached(&'static self, buffer: Dma<'static, P>) -> Result<Uncached<P>, VmError> {
        let (run, uncached) = (buffer.into_run(), Alias::Type(MemoryType::Uncached));
        let is_possible = self.has_types()? && run.is_from(self.frames);
        // SAFETY: the run has one owner, and is mapped.
        if !(is_possible && unsafe { self.change_alias(run.range(), uncached) }?) {
            return Err(VmError::NotSupported);
        }
        Ok(Uncached { space: self, run: ManuallyDrop::new(run) })
    }

    /// Gives an owner back to a buffer from [`Uncached::into_run`].
    ///
    /// # Safety
    ///
    /// `run` is such a buffer of this space.
    pub unsafe fn uncached_from_run(&'static self, run: Run<'static, P>) -> Uncached<P> {
        Uncached { space: self, run: ManuallyDrop::new(run) }
    }
}

/// Undoes the splits around `address`, as far as the parts are all ordinary memory again.
///
/// # Safety
///
/// The editor is the direct map's.
unsafe fn merge<P: Mmu>(editor: &mut Editor<'_, P>, address: u64) {
    let (walker, format) = (editor.walker, editor.walker.format());
    for level in 1..=format.largest.min(walker.root.level) {
        let slot = walker.descend(address, level);
        let (link, table) = (slot.get(), walker.below(slot));
        let Some(table) = table.filter(|_| link & format.owned != 0 && !format.breaks_to_split)
        else {
            continue;
        };
        let whole = format.with_write(format.whole(table.slot(0).get()), true);
        let whole = format.with_type(whole, level, MemoryType::WriteBack);
        if (0..)
            .zip(table.slots())
            .all(|(index, part)| part.get() == format.part(whole, level, index))
        {
            // SAFETY: the page maps what its parts did. The table came from `split`, and is freed after the flush.
            unsafe {
                slot.set(whole);
                publish();
                editor.flush_all();
                let _ = editor.frames.give_up(format.memory(link, 0), 1, true);
            }
        }
    }
}

/// RAM that the caches pass by, from [`KernelSpace::uncached`]. Dropping it makes it ordinary memory again, and frees it.
#[must_use = "the memory is freed when this is dropped"]
pub struct Uncached<P: Mmu = Native> {
    space: &'static KernelSpace<P>,
    run: ManuallyDrop<Run<'static, P>>,
}

impl<P: Mmu> Uncached<P> {
    /// The address to give to the device.
    #[must_use]
    pub fn start(&self) -> PhysAddr {
        self.run.start()
    }

    /// The bytes. Use volatile, aligned accesses.
    #[must_use]
    pub fn as_ptr(&self) -> NonNull<[u8]> {
        self.run.as_ptr().expect("a buffer for DMA is mapped")
    }

    /// Gives up the owner, and leaves the memory uncached.
    ///
    /// # Safety
    ///
    /// The run is not freed or mapped again, until [`KernelSpace::uncached_from_run`] has taken it back.
    pub unsafe fn into_run(self) -> Run<'static, P> {
        // SAFETY: `self` is never dropped, so the run is taken once.
        unsafe { ManuallyDrop::take(&mut ManuallyDrop::new(self).run) }
    }
}

impl<P: Mmu> Drop for Uncached<P> {
    fn drop(&mut self) {
        // SAFETY: this is the owner. The run is freed only if it is ordinary memory again.
        unsafe {
            if self.space.change_alias(self.run.range(), Alias::Type(MemoryType::WriteBack)).is_ok()
            {
                ManuallyDrop::drop(&mut self.run);
            }
        }
    }
}

impl<P: Mmu> fmt::Debug for Uncached<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Uncached").field(&self.run.range()).finish()
    }
}
