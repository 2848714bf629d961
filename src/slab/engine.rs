//! The slab engine: what a size class and a typed cache do when the CPU's magazine cannot serve a call.
//!
//! A lock is held for at most one magazine's slots at a time.

use core::mem::MaybeUninit;
use core::ptr::NonNull;

use super::depot::Evicted;
use super::header::Slab;
use super::shape::{SlabShape, header_size};
use super::{Budget, CpuSlots, CpuTable, Depot, DepotLock, FrameUse, NodeSet, SlotSpec};
use super::{PeakCounter, SlabStats, Slot, UseKind, check_poison};
use crate::base::poison;
use crate::frames::{Effort, PageSource, ShrinkRequest};
use crate::platform::{Cpus, Platform};
use crate::sync::Magazine;
use crate::{Corruption, CpuId, MisuseKind};

/// One cache, borrowed from the heap or the `RawCache` that stores its parts.
pub(crate) struct SlabCache<'a, P: Platform> {
    pages: PageSource<'a, P>,
    spec: SlotSpec,
    cpus: CpuTable<'a, P>,
    /// One for each node. If there are more nodes, the last serves the rest.
    depots: &'a [DepotLock<P>],
    nodes: NodeSet,
    budget: Budget,
    /// Counts the bytes that are out of the depots. An object of no size counts as one.
    counter: &'a PeakCounter,
}

impl<'a, P: Platform> SlabCache<'a, P> {
    /// # Safety
    /// `cpus` and `depots` are only ever used together, with these frames and this spec.
    #[inline]
    pub(crate) unsafe fn new(
        spec: SlotSpec,
        cpus: CpuTable<'a, P>,
        depots: &'a [DepotLock<P>],
        nodes: NodeSet,
        budget: Budget,
        counter: &'a PeakCounter,
    ) -> Self {
        debug_assert!(!depots.is_empty() && spec.size.is_multiple_of(spec.align));
        Self { pages: cpus.pages, spec, cpus, depots, nodes, budget, counter }
    }

    #[inline]
    fn home(&self) -> usize {
        self.nodes.home::<P>().min(self.depots.len() - 1)
    }

    fn node_at(&self, address: usize) -> usize {
        self.nodes.at(self.pages, address).min(self.depots.len() - 1)
    }

    #[inline]
    pub(super) fn with_depot<R>(&self, node: usize, work: impl FnOnce(&mut Depot) -> R) -> R {
        self.depots[node].with(|depot| {
            let (before, result) = (depot.taken, work(depot));
            let size = self.spec.size.max(1);
            self.counter.update::<P>(before * size, depot.taken * size);
            result
        })
    }

    /// A held slot from this node, from a new slab, or from another node. With no `effort`, makes no
    /// new slab.
    pub(crate) fn alloc(&self, effort: Option<Effort>) -> Option<Slot> {
        let home = self.home();
        let mut others = (0..self.depots.len()).filter(|&node| node != home);
        // SAFETY: no slab is added. The slot is then ours, and a freed run was filled with the pattern.
        unsafe {
            let slot = (self.alloc_on(home, None))
                .or_else(|| self.grow(home, effort?))
                .or_else(|| others.find_map(|node| self.alloc_on(node, None)))?;
            if self.spec.kind != UseKind::Run {
                slot.mark_held(self.pages, self.spec.size);
            } else {
                self.check_run(slot.block(), 0);
                self.pages.retag(slot.block(), self.spec.run_tag(UseKind::HeldRun).tag());
            }
            Some(slot)
        }
    }

    /// Takes a slot of one node, through this CPU's magazine if that is its node.
    ///
    /// # Safety
    /// `new`, which is added to the depot first, is newly formatted and tagged for it.
    unsafe fn alloc_on(&self, node: usize, mut new: Option<Slab>) -> Option<Slot> {
        let (mut evicted, mut slot) = (Evicted::NONE, None);
        // SAFETY: the caller's promise, and the entry and the evicted slabs are this cache's.
        unsafe {
            let refill = |cpu: &mut CpuSlots| {
                self.refill(cpu, node, new.take(), &mut evicted);
                slot = cpu.pop();
            };
            if node != self.home() || self.cpus.with(P::Cpus::id(), refill).is_none() {
                self.with_depot(node, |depot| {
                    new.inspect(|&slab| depot.add(slab, &mut evicted));
                    let mut room = [MaybeUninit::<Slot>::uninit()];
                    let mut one = Magazine::new(NonNull::slice_from_raw_parts(
                        NonNull::from(&mut room).cast(),
                        1,
                    ));
                    depot.alloc(self.pages, (&mut None, 0), 1, &mut one);
                    slot = one.pop();
                    depot.requests += u64::from(slot.is_some());
                });
            }
            self.release(evicted);
        }
        slot
    }

    /// Gives a CPU a batch from this node, if its magazine is empty.
    pub(super) fn prime(&self, cpu: CpuId) {
        let mut evicted = Evicted::NONE;
        // SAFETY: the entry and the evicted slabs are this cache's.
        unsafe {
            self.cpus.with(cpu, |cpu| self.refill(cpu, self.home(), None, &mut evicted));
            self.release(evicted);
        }
    }

    /// Takes a batch from a node's depot, if the magazine is empty.
    ///
    /// # Safety
    /// `cpu` is an entry of this cache, and `new` is as for [`alloc_on`](Self::alloc_on).
    unsafe fn refill(
        &self,
        cpu: &mut CpuSlots,
        node: usize,
        new: Option<Slab>,
        evicted: &mut Evicted,
    ) {
        // SAFETY: the caller's promise.
        unsafe { self.move_to(cpu, node, evicted) };
        let CpuSlots { magazine, claim, .. } = cpu;
        if !magazine.is_empty() && new.is_none() {
            return;
        }
        // SAFETY: the caller's promise, and the claim is this depot's.
        self.with_depot(node, |depot| unsafe {
            new.inspect(|&slab| depot.add(slab, evicted));
            if magazine.is_empty() {
                // While another request is about to fail, this CPU sets nothing aside for itself.
                let share = (magazine.batch(), self.budget.claim_limit());
                let (count, limit) = if self.pages.is_short() { (1, 0) } else { share };
                depot.alloc(self.pages, (claim, limit), count, magazine);
                // The fullest slab's slots go out first, in rising order.
                magazine.entries_mut().reverse();
            }
        });
    }

    /// Makes a slab, and takes a slot. The usual length is taken only if it is at hand; `effort` is for
    /// the shortest.
    #[cold]
    fn grow(&self, home: usize, effort: Effort) -> Option<Slot> {
        let (held, seed) = self.with_depot(home, |depot| (depot.frames, depot.slabs));
        // A cache of a few objects has short slabs. As it grows they get longer, and waste less.
        let frames = (self.budget.next_slab(held * P::FRAME_SIZE) / P::FRAME_SIZE).clamp(1, 4);
        let spec = &self.spec;
        let find = |frames, share| SlabShape::find(spec, P::FRAME_SIZE, frames, share);
        let shortest = find(1, 0)?;
        let tight = find(frames, (4 + held / 2).min(32));
        let usual = tight.filter(|it| it.frames <= 8).or_else(|| find(frames, 8));
        let usual = usual.filter(|usual| usual.frames != shortest.frames);
        for (shape, effort) in [(usual, Effort::AtHand), (Some(shortest), effort)] {
            let Some(shape) = shape else { continue };
            let header = shape.place_header(seed).0;
            let tag = |node, frame| match spec.kind {
                UseKind::Run => spec.run_tag(UseKind::Run).tag(),
                kind => FrameUse::slab(kind, node, header, frame).tag(),
            };
            let (count, align) = (shape.frames, spec.align);
            let start = self.pages.alloc_tagged(count, align, None, effort, &|it| tag(home, it));
            let Some(start) = start else { continue };
            let node = self.node_at(start.addr().get());
            // SAFETY: the frames were just taken for this shape.
            return unsafe {
                for frame in 0..if node == home { 0 } else { count } {
                    self.pages.retag(start.add(frame * P::FRAME_SIZE), tag(node, frame));
                }
                self.alloc_on(node, Some(Slab::format(start, spec, &shape, seed)))
            };
        }
        None
    }

    /// Counts a request that failed.
    pub(crate) fn count_failure(&self) {
        self.with_depot(0, |depot| {
            depot.requests += 1;
            depot.failures += 1;
        });
    }

    /// The held slot of this cache that starts at `address`, whose frame has `tag`, and its node.
    ///
    /// # Safety
    /// No other CPU frees a slab at `address` meanwhile. None can if the block is live.
    #[inline]
    pub(super) unsafe fn find(
        &self,
        tag: FrameUse,
        address: usize,
    ) -> Result<(Slot, usize), MisuseKind> {
        let is = |kind| self.spec.kind == UseKind::Run && tag == self.spec.run_tag(kind);
        // SAFETY: the tag says what the frame is, and the caller promises that it stays so.
        unsafe {
            if tag.kind() == UseKind::Typed
                && Slab::at::<P>(self.pages.pointer(address), tag).header().owner == self.spec.owner
            {
                Ok((Self::find_slot(self.pages, tag, address)?, tag.node()))
            } else if is(UseKind::HeldRun) && address.is_multiple_of(P::FRAME_SIZE) {
                let block = NonNull::new_unchecked(self.pages.pointer(address));
                Ok((Slot::new(block, block.cast()), self.node_at(address)))
            } else if is(UseKind::HeldRun) || is(UseKind::Run) {
                Err(MisuseKind::Interior)
            } else {
                Err(if is(UseKind::FreedRun) { MisuseKind::Double } else { MisuseKind::Foreign })
            }
        }
    }

    /// The held slot that starts at `address`.
    ///
    /// # Safety
    /// `tag` is that of the slab frame at `address`, and no other CPU frees the slab meanwhile.
    #[inline]
    pub(crate) unsafe fn find_slot(
        pages: PageSource<'_, P>,
        tag: FrameUse,
        address: usize,
    ) -> Result<Slot, MisuseKind> {
        // SAFETY: the caller's promise; every offset in a slab has a state byte.
        unsafe {
            // The block comes from the address, not from the header, so its users need not wait for these loads.
            let (block, offset) = (pages.pointer(address), tag.offset_in_slab::<P>(address) as u32);
            let slab = Slab::at::<P>(block, tag);
            let (index, inside) = (offset / slab.header().size, offset % slab.header().size);
            Slot::new(NonNull::new_unchecked(block), slab.state(index as usize)).check(inside == 0)
        }
    }

    /// # Safety
    /// `slot` is a held slot of this cache on that node, and the user has finished with it.
    pub(crate) unsafe fn free(&self, slot: Slot, node: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            if self.spec.kind != UseKind::Run {
                slot.mark_freed(self.spec.size);
            } else {
                self.pages.retag(slot.block(), self.spec.run_tag(UseKind::FreedRun).tag());
                poison::fill(slot.block(), self.spec.size);
            }
            let mut evicted = Evicted::NONE;
            let push = |cpu: &mut CpuSlots| {
                self.move_to(cpu, node, &mut evicted);
                if cpu.magazine.is_full() {
                    self.flush(cpu, cpu.magazine.batch(), &mut evicted);
                }
                cpu.magazine.push(slot)
            };
            if node != self.home() || self.cpus.with(P::Cpus::id(), push) != Some(true) {
                let limits = (&self.spec, self.budget.empty_limit());
                self.with_depot(node, |depot| {
                    depot.free(self.pages, limits, &[slot], &mut evicted)
                });
            }
            self.release(evicted);
        }
    }

    /// Makes a CPU's entry draw on that node's depot.
    ///
    /// # Safety
    /// `cpu` is an entry of this cache.
    #[inline]
    unsafe fn move_to(&self, cpu: &mut CpuSlots, node: usize, evicted: &mut Evicted) {
        if cpu.depot.node() != node {
            // SAFETY: the caller's promise.
            unsafe { self.flush(cpu, cpu.magazine.len(), evicted) };
            cpu.depot = self.spec.depot_tag(node);
        }
    }

    /// Returns the oldest `count` slots of a magazine to their depot, and with the last one the claim.
    ///
    /// # Safety
    /// `cpu` is an entry of this cache.
    unsafe fn flush(&self, cpu: &mut CpuSlots, count: usize, evicted: &mut Evicted) {
        if count == 0 && cpu.claim.is_none() && cpu.requests == 0 {
            return;
        }
        let limit = self.budget.empty_limit();
        // SAFETY: the slots and the claim are that depot's, and the entry forgets them.
        self.with_depot(cpu.depot.node(), |depot| unsafe {
            depot.free(self.pages, (&self.spec, limit), &cpu.magazine.entries()[..count], evicted);
            cpu.magazine.remove_oldest(count);
            if let Some(slab) = cpu.claim.take_if(|_| cpu.magazine.is_empty()) {
                depot.relink::<P>(slab, limit, evicted);
            }
            depot.requests += core::mem::take(&mut cpu.requests);
        });
    }

    /// Frees the frames of evicted slabs. Call it with no lock held.
    ///
    /// # Safety
    /// They are this cache's.
    #[inline]
    unsafe fn release(&self, mut evicted: Evicted) {
        while let Some(slab) = evicted.pop() {
            let (start, frames) = (slab.header().start, slab.header().frames as usize);
            // SAFETY: the slab is empty, and has left its depot. Marking a slot as held checks its poison.
            unsafe {
                if self.spec.kind == UseKind::Run {
                    self.check_run(start, header_size(1));
                } else if poison::ENABLED {
                    for index in 0..slab.header().positions.into() {
                        slab.slot(index).mark_held(self.pages, self.spec.size);
                    }
                }
                self.pages.free_tagged(start, frames);
            }
        }
    }

    /// Checks the poison of a run that was freed, but for its first `skip` bytes.
    ///
    /// # Safety
    /// The run is this cache's, and the caller's alone.
    unsafe fn check_run(&self, start: NonNull<u8>, skip: usize) {
        let tag = || FrameUse::at(self.pages, start.addr().get()).map(FrameUse::kind);
        if poison::ENABLED && tag() == Some(UseKind::FreedRun) {
            let len = self.spec.size.saturating_sub(skip);
            // SAFETY: `free` filled the object.
            unsafe { check_poison(self.pages, start.add(skip), len) };
        }
    }

    /// Gives back what the request asks for. Returns whether a CPU may still have a slot.
    pub(crate) fn shrink(&self, request: ShrinkRequest) -> bool {
        if let ShrinkRequest::DrainCpu(cpu) = request {
            self.shrink_cpu(cpu, false);
            return true;
        }
        let is_tick = matches!(request, ShrinkRequest::Tick);
        let kept = self.cpus.cpus().filter(|&cpu| self.shrink_cpu(cpu, is_tick)).count();
        for node in 0..self.depots.len() {
            for _ in 0..self.with_depot(node, |depot| depot.surplus(is_tick)) {
                let mut evicted = Evicted::NONE;
                // SAFETY: the spec is the depot's.
                unsafe {
                    self.with_depot(node, |it| {
                        it.evict_empty(self.pages, &self.spec, &mut evicted)
                    });
                    self.release(evicted);
                }
            }
        }
        kept != 0
    }

    /// Empties a CPU's magazine, or lets it decay if it has served no request since the last tick.
    /// Returns whether it keeps any slots.
    fn shrink_cpu(&self, cpu: CpuId, is_tick: bool) -> bool {
        let mut evicted = Evicted::NONE;
        // SAFETY: the entry and the evicted slabs are this cache's.
        unsafe {
            let keeps = self.cpus.with(cpu, |cpu| {
                let count = if is_tick { cpu.magazine.tick() } else { cpu.magazine.len() };
                self.flush(cpu, if is_tick && cpu.requests != 0 { 0 } else { count }, &mut evicted);
                !cpu.magazine.is_empty()
            });
            self.release(evicted);
            keeps == Some(true)
        }
    }

    pub(crate) fn stats(&self, name: Option<&'static str>) -> SlabStats {
        let mut stats = SlabStats::new(name, self.spec.size);
        self.depots.iter().for_each(|depot| depot.with(|depot| depot.count(&mut stats)));
        for cpu in self.cpus.cpus() {
            self.cpus.with(cpu, |cpu| {
                stats.cached += cpu.magazine.len() as u64;
                stats.requests += cpu.requests;
            });
        }
        // Other CPUs may have moved slots between the two readings.
        stats.cached = stats.cached.min(stats.used);
        stats.used -= stats.cached;
        stats
    }

    pub(crate) fn validate(&self) -> Result<(), Corruption> {
        let (kind, mut has_claims) = (self.spec.kind, false);
        for cpu in self.cpus.cpus() {
            has_claims = true;
            let unsound = self.cpus.with(cpu, |cpu| {
                let mut slots = cpu.magazine.entries().iter();
                // SAFETY: the slots are this cache's, and the magazine keeps their slabs alive.
                slots.find(|&&slot| !unsafe { self.is_cached(slot, cpu.depot) }).copied()
            });
            if let Some(address) = unsound.flatten().map(Slot::address) {
                return Err(Corruption::new("a cached slot is also held or free", address as u64));
            }
        }
        (0..self.depots.len()).try_for_each(|node| {
            let tag = (kind != UseKind::Run).then(|| FrameUse::new(kind, node));
            self.with_depot(node, |depot| depot.validate(self.pages, tag, has_claims))
        })
    }

    /// Whether a slot in a magazine is of that depot, and neither held nor in a free map.
    ///
    /// # Safety
    /// The slot is in one of this cache's magazines, whose lock is held.
    unsafe fn is_cached(&self, slot: Slot, depot: FrameUse) -> bool {
        let Some(tag) = FrameUse::at(self.pages, slot.address()) else { return false };
        if self.spec.kind == UseKind::Run {
            return tag.kind() != UseKind::HeldRun;
        }
        // SAFETY: the tag shows that the slot's slab is in the depot whose lock is held.
        let is_free = |_: &mut Depot| unsafe {
            let (word, bit) = Slab::at::<P>(slot.block().as_ptr(), tag).bit(slot);
            *word & bit != 0
        };
        tag.depot() == depot && !slot.is_held() && !self.with_depot(depot.node(), is_free)
    }
}
