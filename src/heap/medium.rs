//! Chunks and runs: what happens when a CPU's bin is empty or full, or a block has no bin.
//!
//! Locks are taken in the order CPU, shelf, depot. No lock is held while frames are taken or freed.

use core::ptr::NonNull;

use super::KernelHeap;
use super::class::{Class, GRANULE, RUN, SPAN, UNCLASSED};
use super::cpu_cache::{BINS, CpuCache, DEPTH};
use super::medium_lists::{Cut, MediumLists, bytes_of};
use super::span::{self, MOST_GRANULES, RECORD, block_at};
use crate::base::poison;
use crate::frames::Effort;
use crate::platform::Platform;
use crate::slab::{
    Depots, Ring, Shape, Slab, Slot, State, Supply, Tally, check_poison, grain, whole_grains,
};
use crate::sync::decayed;

/// Blocks on their way from a CPU's bins to their depots.
struct Batch {
    blocks: [Option<(Slab, Slot, Class)>; DEPTH],
    len: usize,
}

impl Batch {
    const NONE: Self = Self { blocks: [None; DEPTH], len: 0 };
}

pub(super) struct Medium<'a, P: Platform> {
    pub(super) heap: KernelHeap<'a, P>,
    pub(super) depots: Depots<'a, MediumLists, P>,
}

impl<P: Platform> Medium<'_, P> {
    /// Runs `work` under a depot's lock, and moves what the depot may not keep to `spare`.
    #[inline]
    fn with<R>(
        &self,
        index: usize,
        spare: &mut Ring,
        work: impl FnOnce(&mut Tally, &mut MediumLists) -> R,
    ) -> R {
        self.depots.with(index, |tally, lists| {
            let result = work(tally, lists);
            while tally.kept > self.heap.state.keep
                && let Some(slab) = lists.evict::<P>(tally)
            {
                spare.push_back(slab);
            }
            result
        })
    }

    /// Frees spans and runs that have left their depot. Call it with no lock held.
    #[inline]
    pub(super) fn release(&self, mut spare: Ring) {
        while let Some(slab) = spare.pop() {
            let bytes = bytes_of::<P>(slab);
            let body = if slab.owner == SPAN { usize::from(slab.slots) * GRANULE } else { bytes };
            // SAFETY: no block in it is live, so all of it but a span's record holds the pattern.
            unsafe {
                check_poison(self.heap.pages, slab.start.add(bytes - body), body);
                Supply::of(self.heap.pages).release(slab, |_| self.heap.run_records());
            }
        }
    }

    /// Gives a block to the user, after checking its poison.
    fn hand_out(&self, slot: Slot, size: usize) -> NonNull<[u8]> {
        // SAFETY: a block that is not held has the pattern, and this one is ours now.
        unsafe { check_poison(self.heap.pages, slot.block, size) };
        NonNull::slice_from_raw_parts(slot.block, size)
    }

    /// A block from this CPU's bin, which is refilled from its depot's shelf.
    pub(super) fn alloc_binned(&self, class: Class, align: usize) -> Option<NonNull<[u8]>> {
        let slot = self.heap.with_own_cpu(|cpu| {
            if let Some(slot) = cpu.pop_aligned::<P>(class, align) {
                return Some(slot);
            }
            class.bin_aligns::<P>(align).then_some(())?;
            self.heap.with_shelf((self.depots.home, class), false, |shelf| {
                let batch = cpu.bin(class)?.capacity();
                let count = batch.min(shelf.bin(class)?.len()).min(cpu.room / class.bytes::<P>());
                (1..count)
                    .for_each(|_| _ = shelf.pop::<P>(class).map(|it| cpu.push::<P>(class, it)));
                shelf.pop::<P>(class)
            })
        })?;
        Some(self.hand_out(slot.set(class.state()), class.bytes::<P>()))
    }

    /// A chunk: from this CPU's depot, from one with room to spare, from a new span, or else from any span at
    /// all. With no `effort`, makes no new span. One that `will_grow` is put before a gap.
    pub(super) fn alloc_chunk(
        &self,
        class: Class,
        align: usize,
        will_grow: bool,
        effort: Option<Effort>,
    ) -> Option<NonNull<[u8]>> {
        let (len, home) = (class.size() / GRANULE, self.depots.home);
        let cut = Cut { len, align, gap: len + (align - 1) / GRANULE };
        (cut.gap <= MOST_GRANULES).then_some(())?;
        let roomy = Cut {
            gap: (4 * len)
                .clamp(cut.gap, MOST_GRANULES.min(self.heap.state.span / GRANULE / 2).max(cut.gap)),
            ..cut
        };
        let may_fill = !will_grow && !class.is_run::<P>() && cut.gap == len;
        let take = |index, new: Option<Slab>| {
            let mut spare = Ring::EMPTY;
            let mut cut = |cpu: Option<&mut CpuCache>| {
                self.with(index, &mut spare, |tally, lists| {
                    new.inspect(|&span| lists.add::<P>(tally, span));
                    if will_grow {
                        let found = lists.cut::<P>(tally, roomy, |_| false);
                        // Rather than be hemmed in it takes a new span, unless the old ones are mostly free.
                        if found.is_some() || (new.is_none() && !tally.is_rich()) {
                            return found;
                        }
                    }
                    match cpu {
                        Some(cpu) => {
                            self.fill(cpu, class, |offer| lists.cut::<P>(tally, cut, offer))
                        }
                        None => lists.cut::<P>(tally, cut, |_| false),
                    }
                })
            };
            let slot = if may_fill && self.depots.groups.are_on_one_node(index, home) {
                self.heap.with_open_cpu(cut)
            } else {
                cut(None)
            };
            self.release(spare);
            slot
        };
        let slot = take(home, None)
            .or_else(|| self.depots.lenders().find_map(|index| take(index, None)))
            .or_else(|| self.grow(cut.gap, effort?, &take))
            .or_else(|| self.depots.in_use().find_map(|index| take(index, None)))?;
        Some(self.hand_out(slot.set(class.state()), class.size()))
    }

    /// Cuts one chunk, and more for its bin: up to half of that, and a small share of what all bins may hold.
    #[inline]
    fn fill(
        &self,
        cpu: &mut CpuCache,
        class: Class,
        mut cut: impl FnMut(&mut dyn FnMut(Slot) -> bool) -> Option<Slot>,
    ) -> Option<Slot> {
        let bytes = (self.heap.state.binned / 128).min(cpu.room);
        let places = cpu.bin(class).map_or(0, |bin| bin.batch().saturating_sub(bin.len()));
        let mut left = places.min(bytes / class.size());
        loop {
            let slot =
                cut(&mut |slot| left != 0 && cpu.push::<P>(class, slot) && (left -= 1, true).1);
            match slot {
                Some(slot) if left != 0 && cpu.push::<P>(class, slot) => left -= 1,
                _ => return slot.or_else(|| cpu.pop::<P>(class)),
            }
        }
    }

    /// Makes a span with a gap of so many granules, and takes a chunk.
    #[cold]
    fn grow(
        &self,
        gap: usize,
        effort: Effort,
        take: &dyn Fn(usize, Option<Slab>) -> Option<Slot>,
    ) -> Option<Slot> {
        let least = whole_grains::<P>((gap + RECORD) * GRANULE);
        let shape = |refused: Option<usize>| {
            let bytes = refused.map_or(self.heap.state.span, |frames| frames / 2 * P::FRAME_SIZE);
            span::shape::<P>(whole_grains::<P>(bytes - bytes % grain::<P>()).max(least))
        };
        Supply::of(self.heap.pages).grow(
            &self.depots,
            (SPAN, GRANULE),
            (least, effort),
            shape,
            take,
        )
    }

    /// A run of a class that this CPU's depot has kept, if the newest has that alignment.
    pub(super) fn reuse_run(&self, class: Class, align: usize) -> Option<NonNull<[u8]>> {
        let slab = self.depots.with(self.depots.home, |tally, lists| {
            lists.newest(class.index()).filter(|it| it.start.addr().get() & (align - 1) == 0)?;
            lists.reuse::<P>(tally, class.index()).inspect(|_| tally.runs += class.bytes::<P>())
        })?;
        let slot = block_at(slab, slab.start.addr().get())?.set(class.state());
        Some(self.hand_out(slot, class.bytes::<P>()))
    }

    /// A new run, in state `held`.
    pub(super) fn alloc_run(
        &self,
        (frames, align): (usize, usize),
        held: State,
        zeroed: bool,
        effort: Effort,
    ) -> Option<NonNull<[u8]>> {
        let supply = Supply::of(self.heap.pages);
        u32::try_from(frames).ok()?;
        let start = supply.take_frames((frames, align), zeroed, effort)?;
        let index = self.depots.groups.at(self.heap.pages, start.addr().get(), self.depots.home);
        let (shape, records) = (Shape::run(frames), |_: &_| self.heap.run_records());
        // SAFETY: the frames were just taken for this shape.
        let slab = unsafe { supply.build(start, &shape, RUN, index, effort, records) }?;
        block_at(slab, start.addr().get())?.set(held);
        self.depots.with(index, |tally, _| tally.runs += frames * P::FRAME_SIZE);
        Some(NonNull::slice_from_raw_parts(start, frames * P::FRAME_SIZE))
    }

    /// Frees a chunk or a run that was in state `held`, through this CPU's bin if it has one.
    ///
    /// # Safety
    /// The block lies in `slab`, and is idle and the caller's alone.
    pub(super) unsafe fn free(&self, slab: Slab, slot: Slot, mut held: State) {
        let (mut spare, mut class) = (Ring::EMPTY, Class::held(held));
        let size = class.filter(|_| slab.owner == SPAN).map_or(bytes_of::<P>(slab), Class::size);
        // SAFETY: the block has that size.
        unsafe { poison::fill(slot.block, size) };
        // No bin takes a chunk that has grown to whole pages. Its head goes to the bin from which the next block
        // that outgrows its slots is served, and that finds a gap after it.
        if slab.owner == SPAN
            && self.heap.state.binned != 0
            && class.is_some_and(Class::is_run::<P>)
        {
            let head = 2 * Class::LARGEST_SMALL / GRANULE;
            self.depots.with(slab.depot.into(), |tally, lists| {
                lists.resize::<P>(tally, (slab, slot), size / GRANULE, head)
            });
            (held, class) = (Class::at_least(head).state(), Some(Class::at_least(head)));
        }
        let home = self.heap.home_among_nodes();
        let binned =
            class.filter(|&class| !class.is_small() && self.heap.may_bin(slab, class, home));
        let is_binned = binned.is_some_and(|class| {
            self.heap.with_open_cpu(|cpu| {
                cpu.is_some_and(|cpu| self.make_room_and_push(cpu, class, (slab, slot), &mut spare))
            })
        });
        let depot = slab.depot.into();
        if held == UNCLASSED && poison::ENABLED {
            // It stays until the depot is next used, at least, so that a late write to it is seen.
            self.with(depot, &mut spare, |_, _| ());
            self.depots.with(depot, |tally, lists| Self::put(tally, lists, slab, slot, held));
        } else if held == UNCLASSED {
            self.depots.with(depot, |tally, _| tally.runs -= size);
            spare.push_back(slab);
        } else if !is_binned {
            self.with(depot, &mut spare, |tally, lists| Self::put(tally, lists, slab, slot, held));
        }
        self.release(spare);
    }

    fn put(tally: &mut Tally, lists: &mut MediumLists, slab: Slab, slot: Slot, held: State) {
        match Class::held(held).filter(|_| slab.owner == SPAN) {
            Some(class) => lists.free::<P>(tally, slab, slot, class.size() / GRANULE),
            None => {
                tally.runs -= bytes_of::<P>(slab);
                lists.keep::<P>(tally, held.0.into(), slab);
            }
        }
    }

    /// A full bin gives up blocks. Once all bins together are at their limit, they take turns to do
    /// so until a quarter of that is free, and those no longer in use make room for the others. A depot
    /// keeps a run at less cost than a chunk, so a chunk first displaces runs, and only one in 256 of a CPU's own runs makes room.
    fn make_room_and_push(
        &self,
        cpu: &mut CpuCache,
        class: Class,
        (slab, slot): (Slab, Slot),
        spare: &mut Ring,
    ) -> bool {
        if cpu.push::<P>(class, slot) {
            return true;
        }
        let is_own = self.depots.groups.is_private && usize::from(slab.depot) == self.depots.home;
        if is_own && class.is_run::<P>() && cpu.room < class.bytes::<P>() {
            cpu.passed = cpu.passed.wrapping_add(1);
            if cpu.passed != 0 {
                return false;
            }
        }
        let mut batch = Batch::NONE;
        if cpu.bin(class).is_some_and(|bin| bin.is_full()) {
            self.overflow(cpu, class, slab, &mut batch);
        } else if cpu.room < class.bytes::<P>() && class.bytes::<P>() <= self.heap.state.binned / 4
        {
            let has_enough = |cpu: &CpuCache, batch: &Batch| {
                cpu.room >= self.heap.state.binned / 4 || batch.len == DEPTH
            };
            if !class.is_run::<P>() {
                for run in Class::all().rev().filter(|it| it.is_run::<P>()) {
                    if !has_enough(cpu, &batch) {
                        self.take_oldest(cpu, run, decayed, &mut batch);
                    }
                }
            }
            let turns = if cpu.room < class.bytes::<P>() { BINS } else { 0 };
            for _ in 0..turns {
                cpu.victim = (cpu.victim + 1) % BINS;
                let victim = Class::held(State((Class::SMALL_END + cpu.victim) as u8));
                self.take_oldest(cpu, victim.unwrap_or(class), decayed, &mut batch);
                if has_enough(cpu, &batch) {
                    break;
                }
            }
        }
        self.put_all(&mut batch, spare);
        cpu.push::<P>(class, slot)
    }

    /// Returns the oldest blocks of a bin to their depots. `share` says how many, of how many there are.
    pub(super) fn flush(
        &self,
        cpu: &mut CpuCache,
        class: Class,
        share: impl FnOnce(usize) -> usize,
        spare: &mut Ring,
    ) {
        let count = cpu.bin(class).map_or(0, |bin| share(bin.len()));
        for done in (0..count).step_by(DEPTH) {
            let mut batch = Batch::NONE;
            self.take_oldest(cpu, class, |_| count - done, &mut batch);
            self.put_all(&mut batch, spare);
        }
    }

    fn take_oldest(
        &self,
        cpu: &mut CpuCache,
        class: Class,
        share: impl FnOnce(usize) -> usize,
        batch: &mut Batch,
    ) {
        let Some(bin) = cpu.bin(class) else { return };
        let count = share(bin.len()).min(DEPTH - batch.len);
        if count == 0 {
            return;
        }
        for (place, &slot) in batch.blocks[batch.len..].iter_mut().zip(&bin.entries()[..count]) {
            // SAFETY: a block in a bin keeps its slab.
            let slab = unsafe { Supply::of(self.heap.pages).slab_at(slot.address()) };
            *place = slab.map(|slab| (slab, slot, class));
        }
        bin.remove_oldest(count);
        batch.len += count;
        cpu.room += if cpu.is_open { count * class.bytes::<P>() } else { 0 };
    }

    /// Makes room in a full bin for a block of `slab`. Blocks of the same depot go to its shelf, unless only this
    /// CPU allocates from that. If it is another CPU's, this one is unlikely to want them, and keeps none.
    fn overflow(&self, cpu: &mut CpuCache, class: Class, slab: Slab, batch: &mut Batch) {
        let is_foreign = usize::from(slab.depot) != self.depots.home;
        self.take_oldest(cpu, class, |all| if is_foreign { all } else { decayed(all) }, batch);
        if is_foreign || !self.depots.groups.is_private {
            self.heap.with_shelf((slab.depot.into(), class), true, |shelf| {
                for block in &mut batch.blocks[..batch.len] {
                    block.take_if(|it| it.0.depot == slab.depot && shelf.push::<P>(class, it.1));
                }
                Some(())
            });
        }
    }

    /// Takes each depot's lock once.
    fn put_all(&self, batch: &mut Batch, spare: &mut Ring) {
        let blocks = &mut batch.blocks[..batch.len];
        while let Some(depot) = blocks.iter().flatten().map(|it| it.0.depot).next() {
            self.with(depot.into(), spare, |tally, lists| {
                for (slab, slot, class) in
                    blocks.iter_mut().filter_map(|it| it.take_if(|it| it.0.depot == depot))
                {
                    Self::put(tally, lists, slab, slot, class.state());
                }
            });
        }
    }

    /// Gives a live chunk another class where it is, if it shrinks or the granules after it are free.
    ///
    /// # Safety
    /// The chunk lies in `span` and has class `old`. Its holder has finished with all past the size of `new`.
    #[inline]
    pub(super) unsafe fn resize_chunk(
        &self,
        span: Slab,
        chunk: Slot,
        old: Class,
        new: Class,
    ) -> bool {
        let (from, to) = (old.size(), new.size());
        // SAFETY: the bytes that a chunk loses are its own. Those that it gains were free, so have the pattern.
        unsafe {
            poison::fill(chunk.block.add(to.min(from)), from.saturating_sub(to));
            let is_resized = self.depots.with(span.depot.into(), |tally, lists| {
                let is_resized =
                    lists.resize::<P>(tally, (span, chunk), from / GRANULE, to / GRANULE);
                is_resized.then(|| chunk.set(new.state())).is_some()
            });
            if is_resized {
                check_poison(self.heap.pages, chunk.block.add(from), to.saturating_sub(from));
            }
            is_resized
        }
    }

    /// Gives back all empty spans and freed runs, or those that decay in a tick.
    pub(super) fn shrink(&self, is_tick: bool) {
        for index in self.depots.in_use() {
            let mut surplus = self.depots.with(index, |tally, lists| {
                let idle = core::mem::replace(&mut lists.idle, tally.kept);
                if is_tick { decayed(idle) } else { tally.kept }
            });
            while surplus != 0
                && let Some(slab) = self.depots.with(index, |tally, lists| lists.evict::<P>(tally))
            {
                surplus = surplus.saturating_sub(bytes_of::<P>(slab));
                self.release(Ring::of(slab));
            }
        }
    }
}
