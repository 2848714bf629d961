//! The medium tier: an arena for each CPU on each node, over spans that come and go with demand.
//!
//! A CPU takes chunks from its own arena, and frees its own chunks there. Those of other arenas go home
//! through a [mailbox](super::mailbox).

use core::ptr::NonNull;

use super::TierStats;
use super::chunk_class::{CHUNK_CLASSES, class_of};
use super::free_lists::{BINS, ChunkLists, ListNode, SHORTEST, bin_of};
use super::mailbox::{Homebound, INBOX, Inbox, OUTBOX, Outbox};
use super::span::{CACHED, GRANULE, LARGEST_SPAN, Span, SpanChunk};
use super::span_arena::{EvictedSpans, SpanArena};
use crate::base::carver::Carver;
use crate::base::poison;
use crate::frames::{Effort, PageSource, ShrinkRequest};
use crate::platform::{Cpus, Platform};
use crate::slab::{Budget, FrameUse, NodeSet, PeakCounter, UseKind, check_poison};
use crate::sync::{Lock, Magazine, Padded};
use crate::{Bytes, Corruption};

/// The most chunks in a magazine.
const DEPTH: usize = 16;

struct Shard<P> {
    arena: Padded<Lock<SpanArena, P>>,
    outbox: Outbox<P>,
    inbox: Padded<Inbox<P>>,
}

/// What a medium request asks for: granules, their alignment in bytes, and the granules of the free
/// chunk that it would like to be cut from, so that it can grow.
#[derive(Clone, Copy)]
pub(super) struct ChunkRequest {
    pub(super) len: usize,
    pub(super) align: usize,
    pub(super) room: usize,
}

pub(super) struct MediumTables<P> {
    /// A row for each node, with a shard for each CPU.
    shards: NonNull<[Shard<P>]>,
    /// The length of a row: a power of two.
    cpus: usize,
    nodes: NodeSet,
    budget: Budget,
    /// The most bytes in a mailbox, and the most by which an arena's count may exceed its use.
    slack: usize,
    /// Counts the bytes that are in use or cached in all three tiers.
    pub(super) counter: PeakCounter,
}

/// The tier's tables, with the frames that its spans come from.
pub(super) struct Medium<'a, P: Platform> {
    tables: &'a MediumTables<P>,
    pages: PageSource<'a, P>,
}

impl<P: Platform> MediumTables<P> {
    /// # Safety
    /// Unless `carver` only measures, which `write` says, its memory is from the frames and lasts as long
    /// as the result. A result that was only measured is not used.
    pub(super) unsafe fn new(
        budget: Budget,
        nodes: NodeSet,
        carver: &mut Carver,
        write: bool,
    ) -> Self {
        let cpus = budget.cpus.min(FrameUse::MOST_ARENAS / nodes.len().next_power_of_two());
        let shards = carver.table::<Shard<P>>((cpus * nodes.len()) as u64);
        let slack = (budget.per_cpu() / 8).min(1 << 20);
        let medium = Self { shards, cpus, nodes, budget, slack, counter: PeakCounter::new() };
        let lengths = if medium.depth() == 0 { 0 } else { CHUNK_CLASSES };
        for index in 0..shards.len() {
            let heads = carver.table::<ListNode>(BINS as u64);
            let outbox = carver.table(if shards.len() == 1 { 0 } else { OUTBOX as u64 });
            let inbox =
                carver.table(if shards.len() == 1 || lengths == 0 { 0 } else { INBOX as u64 });
            let mut magazines = carver.table::<Magazine<SpanChunk>>(lengths as u64);
            // SAFETY: each table is new, and is written before it is used.
            unsafe {
                for length in 0..lengths {
                    let entries = carver.table::<SpanChunk>(medium.depth() as u64);
                    if write {
                        magazines.cast::<Magazine<_>>().add(length).write(Magazine::new(entries));
                    }
                }
                if write {
                    let lists = ChunkLists::new(heads.cast());
                    let arena = SpanArena::new(
                        lists,
                        magazines.as_mut(),
                        medium.cache_limit(),
                        medium.spare_limit(),
                    );
                    let outbox = Outbox::new(Magazine::new(outbox));
                    let inbox = Padded(Inbox::new(Magazine::new(inbox)));
                    shards.cast().add(index).write(Shard::<P> {
                        arena: Padded(Lock::new(arena)),
                        outbox,
                        inbox,
                    });
                }
            }
        }
        medium
    }

    /// The most bytes in one arena's magazines.
    fn cache_limit(&self) -> usize {
        if P::CPU_CACHES { (self.budget.per_cpu() / 2).min(8 << 20) } else { 0 }
    }

    fn depth(&self) -> usize {
        (self.cache_limit() / (128 << 10)).min(DEPTH)
    }

    /// Spans double up to this many bytes. One live chunk pins a span, so it is a small share of RAM.
    fn span_limit(&self) -> usize {
        let largest = LARGEST_SPAN.min(FrameUse::MOST_SPAN_FRAMES * P::FRAME_SIZE);
        1 << (self.budget.ram / 64).clamp(4 * P::FRAME_SIZE, largest).ilog2()
    }

    fn spare_limit(&self) -> usize {
        self.span_limit().min(1 << (self.budget.per_cpu() / 2).max(1).ilog2())
    }

    /// The most that magazines, mailboxes and spare spans can hold.
    pub(super) fn cache_capacity(&self) -> usize {
        self.shards.len() * (self.cache_limit() + 3 * self.slack + self.spare_limit())
    }

    #[inline]
    fn shards(&self) -> &[Shard<P>] {
        // SAFETY: promised to `new`.
        unsafe { self.shards.as_ref() }
    }

    /// The index of the running CPU's arena.
    #[inline]
    fn own(&self) -> usize {
        self.nodes.home::<P>() * self.cpus + P::Cpus::id().slot(self.cpus - 1)
    }

    /// The lock of an arena. For this CPU's own, others take it only to send chunks home, borrow or drain.
    #[inline(always)]
    fn arena(&self, index: usize) -> &Lock<SpanArena, P> {
        &self.shards()[index].arena
    }

    /// Ends any work on an arena's lists. Brings the peak counter up to date, and gives the spans to free.
    #[inline(always)]
    fn settle(&self, arena: &mut SpanArena) -> EvictedSpans {
        // The count runs a little ahead of the use, so that most calls leave it alone.
        let used = arena.taken().wrapping_add(arena.run_bytes);
        if arena.counted.wrapping_sub(used) > self.slack {
            self.recount(arena, used.wrapping_add((used / 16).min(self.slack / 2)));
        }
        core::mem::replace(&mut arena.evicted, EvictedSpans::NONE)
    }

    #[cold]
    fn recount(&self, arena: &mut SpanArena, bytes: usize) {
        self.counter.update::<P>(core::mem::replace(&mut arena.counted, bytes), bytes);
    }
}

impl<'a, P: Platform> Medium<'a, P> {
    /// # Safety
    /// The tables are only ever used with these frames.
    #[inline(always)]
    pub(super) unsafe fn new(tables: &'a MediumTables<P>, pages: PageSource<'a, P>) -> Self {
        Self { tables, pages }
    }

    /// Runs `work` under an arena's lock, then frees the spans that it evicted.
    #[inline]
    fn with<R>(&self, index: usize, work: impl FnOnce(&mut SpanArena) -> R) -> R {
        if index != self.tables.own() {
            P::note_shared_lock();
        }
        let (result, evicted) =
            self.tables.arena(index).with_own(|it| (work(it), self.tables.settle(it)));
        // SAFETY: they left one of this tier's arenas.
        unsafe { self.release(evicted) };
        result
    }

    /// # Safety
    /// The spans are this tier's.
    #[inline(always)]
    unsafe fn release(&self, mut evicted: EvictedSpans) {
        while let Some(span) = evicted.pop() {
            // SAFETY: this is a run that `grow` took, and nothing uses it.
            unsafe { self.pages.free_tagged(span.start(), span.size() / P::FRAME_SIZE) };
        }
    }

    /// Counts bytes that large blocks have gained and lost.
    #[inline]
    pub(super) fn count_run(&self, gained: usize, lost: usize) {
        let change = gained.wrapping_sub(lost);
        self.with(self.tables.own(), |arena| {
            arena.run_bytes = arena.run_bytes.wrapping_add(change)
        });
    }

    /// The fast path: a chunk from this CPU's magazine for `len` granules, unless there is mail to see to first.
    #[inline(always)]
    pub(super) fn alloc_cached(&self, len: usize) -> Option<NonNull<[u8]>> {
        let (class, shard) = (class_of(len), &self.tables.shards()[self.tables.own()]);
        (!shard.inbox.has_mail()).then_some(())?;
        let chunk = shard.arena.with_own(
            #[inline(always)]
            |arena| arena.alloc_cached(class),
        );
        // SAFETY: the chunk has just become ours.
        unsafe { self.hand_out(chunk) }
    }

    /// The fast path: puts a chunk of this CPU's arena in its magazine. `false` means that nothing happened.
    ///
    /// # Safety
    /// As for [`free`](Self::free), and `class` is that of the chunk's length, which is rounded.
    #[inline(always)]
    pub(super) unsafe fn free_cached(
        &self,
        (chunk, index): (SpanChunk, usize),
        class: usize,
    ) -> bool {
        // Poison must be written with no lock held.
        !poison::ENABLED
            && index == self.tables.own()
            && self.tables.arena(index).with_own(
                #[inline(always)]
                // SAFETY: the caller's promise.
                |arena| unsafe { arena.free_cached(chunk, class) },
            )
    }

    /// A chunk from this CPU's arena, or from a new span if its frames are at hand.
    #[inline(always)]
    pub(super) fn alloc(&self, request: ChunkRequest) -> Option<NonNull<[u8]>> {
        let (own, ChunkRequest { len, align, room }) = (self.tables.own(), request);
        let class = if align <= GRANULE && room == len { class_of(len) } else { CHUNK_CLASSES };
        self.receive(own);
        let chunk = self.tables.arena(own).with_own(
            #[inline(always)]
            |arena| {
                // An allocation evicts no span.
                arena
                    .alloc_cached(class)
                    .or_else(|| (arena.lists.alloc(len, align, room), self.tables.settle(arena)).0)
            },
        );
        // SAFETY: the chunk has just become ours.
        unsafe {
            self.hand_out(chunk.or_else(|| self.grow(own, ChunkRequest { len, align, room })))
        }
    }

    /// Gives the block of a chunk that has just become held, after checking its poison.
    ///
    /// # Safety
    /// The chunk is the caller's.
    #[inline]
    unsafe fn hand_out(&self, chunk: Option<SpanChunk>) -> Option<NonNull<[u8]>> {
        // SAFETY: a chunk that is not held has the pattern, and this one is now ours.
        chunk
            .map(SpanChunk::block)
            .inspect(|it| unsafe { check_poison(self.pages, it.cast(), it.len()) })
    }

    /// A chunk from any arena, this CPU's first. With `search`, looks at every chunk that could serve,
    /// one for each lock; otherwise only at the first of each bin.
    #[cold]
    pub(super) fn alloc_anywhere(
        &self,
        ChunkRequest { len, align, .. }: ChunkRequest,
        search: bool,
    ) -> Option<NonNull<[u8]>> {
        let chunk = (self.tables.own()..self.tables.shards.len())
            .chain(0..self.tables.own())
            .find_map(|index| {
                let alloc = |arena: &mut SpanArena| arena.lists.alloc(len, align, len);
                let (found, free) = self.with(index, |arena| (alloc(arena), arena.lists.free));
                let mut bins = (bin_of(len)..=bin_of(len + align / GRANULE)).filter(|_| search);
                found.or_else(|| {
                    bins.find_map(|bin| {
                        let mut first = None;
                        // No bin had more chunks than that, so this ends even if `first` is taken meanwhile.
                        for _ in 0..free / SHORTEST {
                            match self.with(index, |it| (it.lists.rotate(bin), alloc(it))) {
                                (_, found @ Some(_)) => return found,
                                (moved, None) if moved.is_none() || moved == first => break,
                                (moved, None) => first = first.or(moved),
                            }
                        }
                        None
                    })
                })
            });
        // SAFETY: the chunk has just become ours.
        unsafe { self.hand_out(chunk) }
    }

    /// Borrows from another arena of the node if that one is mostly free, and otherwise adds a span.
    /// Takes a shorter span if a long one is not at hand.
    #[cold]
    #[inline(never)]
    fn grow(&self, own: usize, request: ChunkRequest) -> Option<SpanChunk> {
        let (ChunkRequest { len, align, room }, limit) = (request, self.tables.span_limit());
        let alloc = |arena: &mut SpanArena| arena.lists.alloc(len, align, len);
        let (found, held, step) = self.with(own, |it| (alloc(it), it.held, it.lender));
        let lender = own ^ (step % self.tables.cpus);
        let is_rich = |it: &SpanArena| it.lists.free * GRANULE > it.capacity / 2 + 2 * limit;
        let found = found.or_else(|| self.with(lender, |it| is_rich(it).then(|| alloc(it))?));
        if found.is_some() {
            return found;
        }
        let least =
            Span::size_for(len.max(SHORTEST) + (align - 1) / GRANULE).div_ceil(P::FRAME_SIZE);
        // Spans double. The first has room for a few such chunks, if it can still be kept as the spare.
        let first =
            (4 * room.max(SHORTEST) * GRANULE).next_power_of_two().min(self.tables.spare_limit());
        let wanted = held.next_power_of_two().max(first).min(limit);
        let mut frames = (wanted / P::FRAME_SIZE).max(least);
        let start = loop {
            let tag = |frame| FrameUse::span(own, frame).tag();
            match self.pages.alloc_tagged(frames, GRANULE, None, Effort::AtHand, &tag) {
                Some(start) => break start,
                None if frames == least => return None,
                None => frames = (frames / 4).max(least),
            }
        };
        let index = self.tables.nodes.at(self.pages, start.addr().get()) * self.tables.cpus
            + own % self.tables.cpus;
        // SAFETY: the frames were just taken, and are enough for the request.
        unsafe {
            if index != own {
                // This node is full. The one that the frames came from may have room without them.
                if let found @ Some(_) = self.with(index, alloc) {
                    self.pages.free_tagged(start, frames);
                    return found;
                }
                for frame in 0..frames {
                    self.pages.retag(
                        start.add(frame * P::FRAME_SIZE),
                        FrameUse::span(index, frame).tag(),
                    );
                }
            }
            let span = Span::format(start, frames * P::FRAME_SIZE);
            self.with(index, |arena| {
                arena.lender = step % self.tables.cpus + 1;
                arena.add(span);
                // Chunks may have come free since the lock was last held, and one of those may serve.
                (alloc(arena), arena.evict_if_empty(Some(span))).0
            })
        }
    }

    /// # Safety
    /// It is a held chunk of that arena, and the user has finished with it.
    #[inline(always)]
    pub(super) unsafe fn free(&self, chunk: SpanChunk, index: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            poison::fill(chunk.block().cast(), chunk.bytes());
            if index == self.tables.own() {
                return self.with(index, |arena| arena.free(chunk));
            }
            chunk.set_state(CACHED);
            self.send(self.tables.own(), Some(Homebound { chunk, arena: index }));
        }
    }

    /// Adds a chunk to an outbox. Sends all its chunks home if it is then full, or if there is none to add.
    ///
    /// # Safety
    /// It is a cached chunk, and is in no magazine or mailbox.
    #[inline(never)]
    unsafe fn send(&self, from: usize, entry: Option<Homebound>) {
        let (shards, slack) = (self.tables.shards(), self.tables.slack);
        let mut evicted = EvictedSpans::NONE;
        shards[from].outbox.send(entry, slack, |batch| {
            let may_wait = entry.is_some() && self.tables.depth() != 0;
            if !(may_wait && shards[batch[0].arena].inbox.post(batch, slack)) {
                // SAFETY: the outbox forgets them.
                unsafe { self.free_batch(batch, &mut evicted) };
            }
        });
        // SAFETY: they left one of this tier's arenas.
        unsafe { self.release(evicted) };
    }

    /// Frees the chunks in an arena's inbox, if it seems to have any.
    #[inline(always)]
    fn receive(&self, index: usize) {
        if self.tables.shards()[index].inbox.has_mail() {
            self.empty_inbox(index);
        }
    }

    #[inline(never)]
    fn empty_inbox(&self, index: usize) {
        let mut evicted = EvictedSpans::NONE;
        // SAFETY: the chunks are that arena's, the inbox forgets them, and the spans have left the arena.
        unsafe {
            self.tables.shards()[index].inbox.empty(|batch| self.free_batch(batch, &mut evicted));
            self.release(evicted);
        }
    }

    /// Frees chunks under one lock, and adds the spans that this empties to `evicted`.
    ///
    /// # Safety
    /// They are cached chunks of one arena, and are not used again.
    unsafe fn free_batch(&self, batch: &[Homebound], evicted: &mut EvictedSpans) {
        let Some(&Homebound { arena: index, .. }) = batch.first() else { return };
        if index != self.tables.own() {
            P::note_shared_lock();
        }
        self.tables.arena(index).with_own(|arena| {
            core::mem::swap(&mut arena.evicted, evicted);
            // SAFETY: the caller's promise.
            batch.iter().for_each(|entry| unsafe { arena.free(entry.chunk) });
            *evicted = self.tables.settle(arena);
        });
    }

    /// Makes a chunk `len` granules long where it is. With `insist`, cached chunks count as free.
    ///
    /// # Safety
    /// It is a held chunk of that arena, whose holder has finished with all past `len`, which is not 0.
    #[inline]
    pub(super) unsafe fn resize(
        &self,
        (chunk, index): (SpanChunk, usize),
        len: usize,
        insist: bool,
    ) -> Option<SpanChunk> {
        // SAFETY: the caller's promise. The granules that the chunk gains were free, so have the pattern.
        unsafe {
            let lost = chunk.split(len).1;
            poison::fill(lost.block().cast(), lost.bytes());
            let resize = || self.with(index, |arena| arena.lists.resize(chunk, len));
            let resized = resize().or_else(|| {
                insist.then(|| self.flush(index..index + 1, false)).and_then(|()| resize())
            })?;
            self.hand_out(Some(resized.split(chunk.len()).1));
            Some(resized)
        }
    }

    /// Sends all mail home, and then empties or decays the magazines of some arenas.
    fn flush(&self, arenas: impl Iterator<Item = usize>, is_tick: bool) {
        // SAFETY: no chunk is added.
        (0..self.tables.shards.len()).for_each(|index| unsafe { self.send(index, None) });
        // Whoever posted a chunk from an outbox before that was locked just now has also set the hint.
        (0..self.tables.shards.len()).for_each(|index| self.receive(index));
        for index in arenas {
            let flush = |class| self.with(index, |it| (it.flush(class, is_tick), it.cached).1);
            (0..CHUNK_CLASSES).map(flush).find(|&cached| cached == 0);
        }
    }

    pub(super) fn shrink(&self, request: ShrinkRequest) {
        let is_tick = matches!(request, ShrinkRequest::Tick);
        let arenas = (0..self.tables.shards.len()).filter(|index| match request {
            ShrinkRequest::DrainCpu(cpu) => {
                index % self.tables.cpus == cpu.slot(self.tables.cpus - 1)
            }
            _ => true,
        });
        self.flush(arenas.clone(), is_tick);
        for index in arenas {
            self.with(index, |arena| {
                arena.drop_spare(is_tick);
                self.tables.recount(arena, arena.taken().wrapping_add(arena.run_bytes));
            });
        }
    }

    /// This tier's figures, and the bytes in large blocks.
    pub(super) fn stats(&self) -> (TierStats, Bytes) {
        let (mut held, mut capacity, mut used, mut runs) = (0, 0, 0isize, 0isize);
        for shard in self.tables.shards() {
            used -= (shard.outbox.bytes() + shard.inbox.bytes()) as isize;
            shard.arena.with(|arena| {
                used += (arena.taken() - arena.cached) as isize;
                runs = runs.wrapping_add(arena.run_bytes as isize);
                (held, capacity) = (held + arena.held, capacity + arena.capacity);
            });
        }
        // A sum is negative if a block moved between CPUs, between two of the readings.
        let [used, runs] = [used, runs].map(|bytes| bytes.max(0) as usize);
        let [used, free, overhead] =
            [used, capacity - used, held - capacity].map(Bytes::from_usize);
        (TierStats { used, free, overhead }, Bytes::from_usize(runs))
    }

    pub(super) fn validate(&self) -> Result<(), Corruption> {
        (0..self.tables.shards.len()).try_for_each(|index| {
            let is_ours = |tag: &FrameUse| tag.is(UseKind::Span) && tag.arena() == index;
            // SAFETY: only this arena's spans have such tags.
            self.with(index, |arena| unsafe {
                arena.validate(|address| {
                    let tag = FrameUse::at(self.pages, address).filter(is_ours)?;
                    Some(Span::at(self.pages.pointer(address - tag.offset_in_span::<P>(address))))
                })
            })
        })
    }
}
