//! One address space: its tables, its areas, and the changes to whole ranges of them.
//!
//! Every entry under the processes' addresses is changed under the gate. A fault holds it briefly, twice; the calls here
//! hold it long. Only a long hold frees a table, or changes an area.
//!
//! An entry has its area's rights, but may lack that to write: only a fault grants it.

use core::ops::Range;
use core::ptr;
use core::sync::atomic::Ordering::{Acquire, Relaxed};
use core::sync::atomic::{AtomicBool, AtomicUsize};

use super::all::{Held, Setup};
use super::areas::{Area, Areas};
use super::counted::Counted;
use super::{Limits, ProcessStats, Processes};
use crate::paging::{Mmu, Rights, Stale};
use crate::vm::VmError;
use crate::vm::gate::{Gate, LongHold};
use crate::vm::ranges::editor::{Editor, Prune, Tally};
use crate::vm::tables::table_request;
use crate::vm::tree::Node;
use crate::vm::walker::{Span, Walker};
use crate::{Bytes, FrameCount, PhysAddr, PhysRange, Purpose, Run};

/// With PAE a process has up to three of the four top-level entries.
const DIRECTORIES: usize = if cfg!(target_pointer_width = "32") { 3 } else { 0 };

pub(super) struct State<P: Mmu> {
    pub(super) areas: Areas<P>,
    pub(super) limits: Limits,
    /// While this is the same, so are the areas, and no table has been freed.
    pub(super) version: u64,
}

pub(super) struct Record<P: Mmu> {
    pub(super) owner: &'static Processes<P>,
    pub(super) setup: &'static Setup<P>,
    pub(super) root: Run<'static, P>,
    /// Where a CPU reads the top level only as it loads it, that never changes: these hang from it from the start.
    _directories: [Option<Run<'static, P>>; DIRECTORIES],
    /// The CPUs that have it loaded.
    pub(super) active: AtomicUsize,
    pub(super) has_ended: AtomicBool,
    pub(super) tally: Tally,
    pub(super) gate: Gate<State<P>>,
}

type Find<'a, P> = &'a dyn Fn(&Areas<P>) -> Result<Range<usize>, VmError>;

pub(super) fn span(range: &Range<usize>) -> Span {
    Span { first: range.start as u64, last: range.end as u64 - 1 }
}

/// `size` rounded up to pages, of which there must be some.
pub(super) fn whole_pages<P: Mmu>(size: Bytes) -> Result<Bytes, VmError> {
    let whole = size.get().checked_next_multiple_of(P::FRAME_SIZE as u64);
    whole.filter(|&it| it > 0).map(Bytes::new).ok_or(VmError::BadSize)
}

impl<P: Mmu> Record<P> {
    /// The caller ends it with [`destroy`](Self::destroy).
    pub(super) fn create(owner: &'static Processes<P>, limits: Limits) -> Result<Held<P>, VmError> {
        let setup = owner.setup()?;
        let table = setup.frames.request(1).purpose(Purpose::PAGE_TABLES).alloc()?;
        let (format, kernel) = (setup.format(), setup.kernel.walker());
        let [first, last] =
            [setup.user.start, setup.user.end - 1].map(|it| format.index(it as u64, format.top));
        let (mut directories, tally) = ([const { None }; DIRECTORIES], Tally::default());
        // SAFETY: the frames are new and in the direct map, and the kernel's top-level entries do not change.
        unsafe {
            let top = kernel.table_at(table.start(), format.top);
            top.copy_but(kernel.root, first..last + 1);
            let indices = (first..=last).filter(|_| format.caches_top());
            for (place, index) in directories.iter_mut().zip(indices) {
                let directory: &Run<P> = place.insert(table_request(setup.frames).alloc()?);
                let link = format.link(directory.start(), format.top, 0);
                top.slot(index as u64 * format.size(format.top)).set(link);
                tally.tables.add(1);
            }
        }
        let state =
            State { areas: Areas::new(setup.user.clone(), &owner.areas), limits, version: 0 };

        tally.tables.add(1);
        let record = Self {
            owner,
            setup,
            root: table,
            _directories: directories,
            active: 0.into(),
            has_ended: false.into(),
            tally,
            gate: Gate::new(state),
        };
        let record = Counted::new(&owner.records, record)?;
        let listing = owner.listings.alloc(Node::new(record.clone()))?;
        setup.all.with(|all| all.insert(listing, record.key()..record.key() + 1));
        Ok(record)
    }

    /// Gives back all but the record, the top-level table and PAE's directories, which go when the last CPU has left.
    pub(super) fn destroy(&self) {
        self.has_ended.store(true, Relaxed);
        self.setup.switch(None, |loaded| ptr::eq(loaded, self));
        drop(self.setup.all.with(|all| all.remove(self.key())));
        let mut state = self.change();
        if let Some(all) = state.areas.extent() {
            // SAFETY: no page lies across the ends of the areas or outside them, and the process has ended. Nobody can
            // activate it any more, so if no CPU has it loaded, none reaches its pages.
            self.edit(|editor| unsafe {
                match self.active.load(Acquire) {
                    0 => editor.discard(span(&all), Prune::All),
                    _ => editor.unmap(span(&all), Prune::All),
                }
            });
        }
        let none = state.areas.empty();
        let gone = core::mem::replace(&mut state.areas, none);
        drop((state, gone));
    }

    pub(super) fn key(&self) -> usize {
        ptr::from_ref(self).addr()
    }

    /// For the holder of the gate.
    #[inline]
    pub(super) fn walker(&self) -> Walker<'static> {
        let kernel = self.setup.kernel.walker();
        // SAFETY: the root is the record's, and has the kernel's format.
        kernel.under(unsafe { kernel.table_at(self.root.start(), kernel.root.level) })
    }

    /// For the holder of the gate.
    pub(super) fn edit<R>(&self, work: impl FnOnce(&mut Editor<'_, P>) -> R) -> R {
        let (walker, frames, tally) = (self.walker(), self.setup.frames, &self.tally);
        let flush = &mut |stale: Stale<'_>| self.setup.flush(self, stale);
        work(&mut Editor { walker, frames, flush, tally, is_process: true })
    }

    pub(super) fn change(&self) -> LongHold<'_, State<P>, P> {
        let mut state = self.gate.long(self.setup.space);
        state.version += 1;
        state
    }

    /// The frames of its pages, without its tables.
    #[inline]
    pub(super) fn resident(&self) -> u64 {
        self.tally.pages[0].get() + self.tally.pages[1].get() * self.setup.format().frames(1)
    }

    #[inline]
    pub(super) fn has_room(&self, limits: &Limits, frames: u64) -> bool {
        frames == 0
            || self.resident() + self.tally.tables.get() + frames
                <= limits.memory.get() / P::FRAME_SIZE as u64
    }

    /// Makes a page fit to be executed, before an entry allows that.
    #[inline(never)]
    pub(super) fn sync_code(&self, memory: PhysAddr, size: u64) {
        if !self.setup.sync_page(PhysRange::at(memory, size)) {
            self.setup.flush(self, Stale::Code);
        }
    }

    /// Puts `new`, or nothing, in the place of all that is in the range which `find` chooses. Returns that range's start.
    pub(super) fn replace(
        &self,
        find: Find<'_, P>,
        mut new: Option<Area<P>>,
    ) -> Result<usize, VmError> {
        let mut state = self.change();
        let (range, limit) = (find(&state.areas)?, state.limits.areas);
        if let Some(view) = new.as_mut().and_then(|it| it.view.as_mut()) {
            view.bias = view.bias.wrapping_sub(range.start as u64);
        }
        let prepared = state.areas.prepare_to_replace(range.clone(), new, limit)?;
        if state.areas.first_in(range.clone()).is_some() {
            let (span, prune) = (span(&range), Prune::Empty(&|_| false));
            // SAFETY: the gate is held, so an access to a hidden page waits. A huge page that is one run has one holder.
            self.edit(|editor| unsafe { editor.cut(span).map(|()| editor.unmap(span, prune)) })?;
        }
        let gone = state.areas.replace(range.clone(), prepared);
        drop((state, gone));
        Ok(range.start)
    }

    pub(super) fn protect(&self, range: Range<usize>, rights: Rights) -> Result<(), VmError> {
        let (mut state, format) = (self.change(), self.setup.format());
        let limit = state.limits.areas;
        let prepared = state.areas.prepare_to_protect(range.clone(), rights, limit)?;
        // SAFETY: as in `replace`.
        self.edit(|editor| unsafe { editor.cut(span(&range)) })?;
        if rights.contains(Rights::EXECUTE) {
            self.sync_data(&state.areas, range.clone());
        }
        let kept = |old| if format.is_writable(old) { rights } else { rights - Rights::WRITE };
        let new = |old, _| format.with_rights(old, kept(old));
        // SAFETY: each page keeps its memory, and gains only what its object allows.
        self.edit(|editor| unsafe { editor.change(span(&range), &new) });
        state.areas.protect(range, rights, prepared);
        Ok(())
    }

    /// Makes the pages in `range` fit to be executed. A program may have written to any of them.
    fn sync_data(&self, areas: &Areas<P>, range: Range<usize>) {
        let (format, mut is_done) = (self.setup.format(), true);
        for (found, _) in areas.all_in(range.clone()).filter(|(_, area)| area.is_reachable()) {
            let part = found.start.max(range.start)..found.end.min(range.end);
            self.walker().each_page(span(&part), &mut |slot, entry, _| {
                let page = PhysRange::at(format.memory(entry, slot.level), slot.size());
                is_done &= self.setup.sync_page(page);
            });
        }
        if !is_done {
            self.setup.flush(self, Stale::Code);
        }
    }

    pub(super) fn stats(&self) -> ProcessStats {
        let (state, format) = (self.gate.long(self.setup.space), self.setup.format());
        let (mut mapped, mut shared) = (0, 0);
        for (range, area) in state.areas.all_in(self.setup.user.clone()) {
            mapped += range.len();
            self.walker().each_page(span(&range), &mut |slot, entry, _| {
                shared += match entry & format.owned {
                    0 => 0,
                    _ if area.is_shared() => format.frames(slot.level),
                    _ => self.shared_frames(entry, slot.level).count() as u64,
                };
            });
        }
        ProcessStats {
            areas: state.areas.count() as u64,
            mapped: Bytes::of(mapped),
            resident: FrameCount::new(self.resident()),
            shared: FrameCount::new(shared),
            huge_pages: self.tally.pages[1].get(),
            page_tables: FrameCount::new(self.tally.tables.get()),
        }
    }

    /// Those frames of an owned page that have other holders.
    pub(super) fn shared_frames(&self, entry: u64, level: u32) -> impl Iterator<Item = PhysAddr> {
        let (format, frames) = (self.setup.format(), self.setup.frames);
        let (start, count) = (format.memory(entry, level), format.frames(level));
        let count = if level > 0 && frames.is_one_run(start, count) { 0 } else { count };
        (0..count)
            .map(move |it| start + it * Bytes::of(P::FRAME_SIZE))
            .filter(|&it| frames.holders(it) != Ok(1))
    }

    /// `size` bytes at `start`, rounded up to pages, if they lie in the process's addresses.
    pub(super) fn pages(&self, start: u64, size: Bytes) -> Result<Range<usize>, VmError> {
        let (user, end) = (&self.setup.user, start.saturating_add(whole_pages::<P>(size)?.get()));
        let is_inside = user.start as u64 <= start && end <= user.end as u64;
        let is_valid = is_inside && start.is_multiple_of(P::FRAME_SIZE as u64);
        is_valid.then_some(start as usize..end as usize).ok_or(VmError::BadRange)
    }
}
