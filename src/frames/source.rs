//! The page source: the face that slabs and heaps get their frames through. Addresses here are virtual,
//! and every frame is mapped and unmovable.
//!
//! A *recorded* run is like a kernel's, with the heap as its holder.

use core::ptr::NonNull;

use super::Frames;
use super::alloc::{Context, Search, Zones};
use super::boot::Placement;
use super::meta::{Client, Holder, Label, Lifetime, Owned, Owner};
use super::pressure::Retry;
use super::zone::Constraints;
use crate::base::extent::{Extent, Frame};
use crate::platform::{Cpus, Platform};
use crate::sync::{Ordering, PerCpu};
use crate::{Misuse, MisuseKind, NodeId, PhysRange};

const HEAP: Holder = Holder::of(Owner::Heap);

/// How hard to try for frames. Only `Full` drains, reclaims or calls the out-of-memory hook.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Effort {
    /// Only what can be found in bounded time.
    AtHand,
    /// Any place in the pools.
    Search,
    /// For tables that are never freed. They go where metadata would, and not into the middle of a free range.
    Permanent,
    /// All that a kernel's own request would try.
    Full,
}

pub(crate) struct PageSource<'a, P: Platform>(pub(super) &'a Frames<P>);

impl<P: Platform> Clone for PageSource<'_, P> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<P: Platform> Copy for PageSource<'_, P> {}

impl<P: Platform> Frames<P> {
    #[inline]
    pub(crate) fn pages(&self) -> PageSource<'_, P> {
        PageSource(self)
    }
}

/// What there is to know.
impl<'a, P: Platform> PageSource<'a, P> {
    #[inline]
    fn zones(self) -> &'a Zones<P> {
        self.0.zones_ref()
    }

    #[inline]
    fn frame_at(self, address: usize) -> Frame {
        Zones::<P>::SHIFT.floor(self.zones().to_physical(address))
    }

    pub(crate) fn is_started(self) -> bool {
        self.zones().is_started()
    }

    /// How many CPUs are to have caches of their own; a power of two.
    pub(crate) fn cpu_slots(self) -> usize {
        self.cpus().next_power_of_two()
    }

    /// The number that was given to `Config::cpus`.
    pub(crate) fn cpus(self) -> usize {
        self.0.last_cpu.load(Ordering::Relaxed) + 1
    }

    /// A lock for each CPU that lasts as long as the frames. There are none if CPUs have no caches.
    #[inline]
    pub(crate) fn cpu_locks(self) -> &'a PerCpu<(), P> {
        &self.0.allocator.spare_locks
    }

    /// Whether some request has drained the caches and is searching. Nothing should be cached meanwhile.
    #[inline]
    pub(crate) fn is_short(self) -> bool {
        self.zones().are_searched()
    }

    pub(crate) fn total(self) -> u64 {
        self.zones().total() as u64
    }

    /// All RAM in pieces, with that which waits to be reclaimed.
    pub(crate) fn ram(self) -> impl Iterator<Item = PhysRange> {
        let online = self.zones().pieces(Extent::ALL, Frame::END.0).map(|(_, piece)| piece);
        online.chain(self.zones().dormant()).map(|it| Zones::<P>::SHIFT.range(it))
    }

    /// The nodes that have memory, in ascending order.
    pub(crate) fn nodes(self) -> impl Iterator<Item = NodeId> {
        self.zones().nodes()
    }

    pub(crate) fn node_of(self, address: usize) -> NodeId {
        self.zones().table.key_at(self.frame_at(address)).0.node()
    }

    /// Where physical address 0 is, or would be.
    #[inline]
    pub(crate) fn direct_map(self) -> *mut u8 {
        self.zones().origin()
    }

    /// A pointer that may reach any mapped frame.
    #[inline]
    pub(crate) fn pointer(self, address: usize) -> *mut u8 {
        self.zones().origin().with_addr(address)
    }

    /// Counts a misuse, and calls the hook. With no hook, it stops the program.
    pub(crate) fn report(self, misuse: Misuse) {
        self.0.allocator.report(misuse);
    }

    /// Counts a misuse that the caller returns as an error, and calls the hook if there is one.
    pub(crate) fn note(self, misuse: Misuse) {
        self.0.allocator.note(misuse);
    }

    /// Applies the stress mode to one request, and says whether that is to fail.
    #[inline]
    pub(crate) fn stress_refuses(self) -> bool {
        self.0.stress_refuses(true)
    }

    /// The start of the [`Annex`](super::Annex).
    #[inline]
    pub(crate) fn annex(self) -> NonNull<u8> {
        self.0.annex.start()
    }
}

/// Allocating and freeing. A length is at least 1, and an alignment is in bytes of the virtual address.
impl<P: Platform> PageSource<'_, P> {
    #[inline]
    fn context(self, frames: usize, align: usize) -> Context {
        debug_assert!(frames > 0 && align.is_power_of_two());
        let align = (align >> Zones::<P>::SHIFT.bits()).max(1);
        let (phase, ceiling) = (self.frame_at(0).0 & (align - 1), self.zones().ceiling());
        let wanted = Constraints::anywhere(frames.min(Frame::END.0));
        Context::new(Constraints { align, phase, ceiling, ..wanted }, HEAP, P::Cpus::node())
    }

    #[inline(never)]
    fn alloc(self, frames: usize, align: usize, effort: Effort) -> Option<Owned> {
        let (allocator, context) = (&self.0.allocator, &self.context(frames, align));
        let search = match effort {
            Effort::Permanent if align <= P::FRAME_SIZE => return self.alloc_permanent(frames),
            Effort::AtHand => Search::Quick,
            Effort::Full => Search::Zones,
            Effort::Search | Effort::Permanent => Search::Everywhere,
        };
        let found = allocator.alloc(context, search);
        if found.is_none() && effort == Effort::Full { self.alloc_slowly(context) } else { found }
    }

    /// Not inlined, like the next, so that its locals are not on the stack of every slab's request.
    #[inline(never)]
    fn alloc_permanent(self, frames: usize) -> Option<Owned> {
        let allocator = &self.0.allocator;
        let mut placement = Placement::new(self.zones(), frames, [Extent::EMPTY; 3]);
        placement.alloc_in(allocator, HEAP).inspect(|_| allocator.note_allocated())
    }

    #[cold]
    #[inline(never)]
    fn alloc_slowly(self, context: &Context) -> Option<Owned> {
        let mut found = None;
        let attempt = &mut || {
            found = self.0.allocator.alloc_in_zones(context, Search::Everywhere);
            found.is_some()
        };
        self.0.make_room(context, true, true, attempt);
        found
    }

    /// Drains, restores and reclaims, and runs `attempt` after each step until it succeeds. That is a request
    /// which `frames` more frames would serve. Unless it `may_reclaim`, this only drains, and calls no hook.
    #[cold]
    pub(crate) fn slow_path(self, frames: usize, may_reclaim: bool, attempt: Retry<'_>) -> bool {
        let context = self.context(frames.max(1), 1);
        self.0.make_room(&context, may_reclaim, may_reclaim, attempt)
    }

    /// Allocates a recorded run. A short one comes from this CPU's cache if it can.
    #[inline]
    pub(crate) fn alloc_run(
        self,
        frames: usize,
        align: usize,
        zeroed: bool,
        effort: Effort,
    ) -> Option<NonNull<u8>> {
        // Unless nothing is mapped, a cache has only mapped frames for unmovable runs.
        let is_mapped = self.zones().default_ceiling(Lifetime::Unmovable) != Frame::END;
        let is_plain = align <= P::FRAME_SIZE && effort != Effort::Permanent && is_mapped;
        let short = || self.0.allocator.alloc_run(frames, 1, Label::of_run(HEAP));
        let run = is_plain.then(short).flatten().or_else(|| self.alloc(frames, align, effort));
        // SAFETY: both stay below the mapped ceiling.
        NonNull::new(self.zones().pointer_to(unsafe { self.0.hand_out(run?, zeroed) }.start))
    }

    /// The frames of the recorded run at `address`, or what a free of that address would be.
    #[inline]
    pub(crate) fn run_len(self, address: usize) -> Result<usize, MisuseKind> {
        let held = self.zones().find(self.zones().to_physical(address), None, Client::Heap);
        held.map(|held| held.head.frames)
    }

    /// # Safety
    ///
    /// If a recorded run starts there, it is the caller's, and nothing uses it any more.
    #[inline]
    pub(crate) unsafe fn free_run(self, address: usize, frames: usize) -> Result<(), MisuseKind> {
        let (allocator, start) = (&self.0.allocator, self.zones().to_physical(address));
        // SAFETY: such a run has no other holder than the caller.
        unsafe { allocator.free(start, frames, Client::Heap) }?;
        self.0.pressure.reserves.top_up(allocator);
        Ok(())
    }

    /// Shrinks a recorded run, or grows it if the frames after it are free.
    ///
    /// # Safety
    ///
    /// The caller has a recorded run of `old` frames there, and uses none past the first `new`.
    pub(crate) unsafe fn resize_run(self, address: usize, old: usize, new: usize) -> bool {
        debug_assert!(new > 0 && self.run_len(address) == Ok(old));
        let (allocator, zones, start) = (&self.0.allocator, self.zones(), self.frame_at(address));
        let (old, new) = (Extent::at(start, old), Extent::at(start, new.min(Frame::END.0)));
        // SAFETY: it is the caller's, who keeps only what lies within `new`.
        let mut run = unsafe { Owned::new(old, false) };
        if new.end < old.end {
            zones.cut(&mut run, new.end, HEAP).hand_out();
            zones.free(run);
            return true;
        }
        let (more, key_at) = (Extent::new(old.end, new.end), |it| zones.table.key_at(it).0);
        if more.is_empty()
            || new.end > zones.ceiling()
            || [old.end, new.end - 1].map(key_at) != [key_at(old.end - 1); 2]
        {
            return more.is_empty();
        }
        let alloc = || allocator.alloc_exact(more, &self.context(1, 1));
        let grown = alloc().or_else(|busy| {
            // The frame in the way may be free, but in this CPU's cache.
            let is_held =
                zones.held_at(busy).is_some_and(|it| it.head.holder.owner() != Owner::Kept);
            (!is_held).then(|| allocator.drain_cpu(P::Cpus::id())).ok_or(busy)?;
            alloc()
        });
        let Ok(more) = grown else { return false };
        allocator.check_poison(&more);
        run.append(more);
        zones.label(&run, HEAP, old.end);
        true
    }
}

/// What virtual memory needs of the frames.
#[cfg(target_has_atomic = "8")]
impl<P: Platform> PageSource<'_, P> {
    /// Of the frames in the direct map and of those above it: how many there are, and at least how many are
    /// free and not purged. Takes no lock.
    pub(crate) fn totals_and_free(self) -> [(u64, u64); 2] {
        self.zones().zones().fold([(0, 0); 2], |mut sums, zone| {
            let (total, free) =
                &mut sums[usize::from(zone.extent().start >= self.zones().ceiling())];
            (*total, *free) =
                (*total + zone.counts().total.get() as u64, *free + zone.counts().free() as u64);
            sums
        })
    }

    pub(crate) fn mapped_end(self) -> crate::PhysAddr {
        crate::PhysAddr::new((self.zones().ceiling().0 as u64).saturating_mul(P::FRAME_SIZE as u64))
    }

    /// The end of the highest RAM.
    #[inline]
    pub(crate) fn ram_end(self) -> crate::PhysAddr {
        Zones::<P>::SHIFT.range(self.zones().extent()).end()
    }

    /// Whether a zeroed request may find the work done.
    #[inline]
    pub(crate) fn has_zeroed_frames(self) -> bool {
        self.0.zeroes_when_idle.load(Ordering::Relaxed) != 0
    }

    #[inline]
    pub(crate) fn is_all_mapped(self) -> bool {
        self.zones().extent().end <= self.zones().ceiling()
    }

    /// The error of a request for that many frames which has failed.
    pub(crate) fn shortage(self, frames: crate::FrameCount) -> super::AllocError {
        self.0.shortage(frames.to_usize())
    }

    /// As [`slow_path`](Self::slow_path), for a request whose frames may lie above the direct map.
    #[cold]
    pub(crate) fn slow_path_anywhere(
        self,
        frames: u64,
        calls_hook: bool,
        attempt: Retry<'_>,
    ) -> Result<(), crate::AllocError> {
        let frames = Frame::at_most(frames).0;
        let context = Context::new(Constraints::anywhere(frames), HEAP, P::Cpus::node());
        let is_served = self.0.make_room(&context, true, calls_hook, attempt);
        if is_served { Ok(()) } else { Err(self.0.shortage(frames)) }
    }
}

/// What the `debug` feature needs of the frames.
#[cfg(feature = "debug")]
impl<'a, P: Platform> PageSource<'a, P> {
    pub(crate) fn reach(self) -> &'a impl crate::debug::Reach {
        self.zones()
    }

    pub(crate) fn holds(self, address: usize) -> bool {
        self.zones().table.record(self.frame_at(address)).is_some()
    }

    pub(crate) fn tell(self, misuse: Misuse, must: bool) {
        if must { self.report(misuse) } else { self.note(misuse) }
    }

    pub(crate) fn mark_runs(self) {
        self.0.allocator.mark();
    }

    pub(crate) fn walk_runs(
        self,
        since: crate::debug::Since,
        visit: &mut dyn FnMut(crate::debug::Block),
    ) {
        self.0.allocator.walk(since, visit);
    }

    /// Leaves frames that a heap's block lies in out of the walks of runs.
    #[cfg_attr(not(target_has_atomic = "8"), allow(dead_code))]
    pub(crate) fn exempt(self, frames: PhysRange) {
        self.zones().exempt(Zones::<P>::SHIFT.outward(frames));
    }
}
