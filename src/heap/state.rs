//! The heap's own state. It lies in frames taken at start-up, so its size follows the machine's and
//! its address stays the same when a single-owner `Memory` is moved.

use core::ptr::NonNull;

use super::large::Large;
use super::medium::{Medium, MediumTables};
use super::small::Small;
use super::{HeapStats, TierStats};
use crate::base::carver::Carver;
use crate::frames::{Effort, PageSource, ShrinkRequest, Shrinker, ShrinkerKind};
use crate::platform::Platform;
use crate::slab::{
    Budget, Class, CpuTable, FrameUse, NodeSet, PeakCounter, SlabCache, SlabStats, UseKind,
};
use crate::sync::Lock;
use crate::{Bytes, Corruption};

/// CPUs share their caches if each would have less RAM than this.
const RAM_PER_CPU: usize = 512 << 10;

#[repr(C)]
struct HeapState<P: Platform> {
    /// First, so that a pointer to it is a pointer to the state.
    shrinker: Shrinker<P>,
    small: Small<P>,
    medium: MediumTables<P>,
    large: Large<P>,
    failures: Lock<u64, P>,
    size: Bytes,
}

/// A heap, with the frames that it was built on.
pub(crate) struct KernelHeap<'a, P: Platform> {
    state: &'a HeapState<P>,
    pub(super) pages: PageSource<'a, P>,
}

impl<P: Platform> Clone for KernelHeap<'_, P> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<P: Platform> Copy for KernelHeap<'_, P> {}

/// Frames set aside for a heap's state.
pub(crate) struct HeapPlacement {
    start: NonNull<u8>,
    frames: usize,
    budget: Budget,
    nodes: NodeSet,
}

impl HeapPlacement {
    /// Takes frames for a heap on platform `P`: about a fiftieth of RAM at most, unless the smallest
    /// state is more than that. On failure, gives that smallest size.
    pub(crate) fn alloc<P: Platform, Q: Platform>(pages: PageSource<'_, Q>) -> Result<Self, Bytes> {
        let (Budget { mut ram, cpus }, nodes) = (Budget::of(pages), NodeSet::of(pages));
        loop {
            let cpus = cpus.min(1 << (ram / RAM_PER_CPU / nodes.len()).max(1).ilog2());
            let (budget, carver) = (Budget { ram, cpus }, &mut Carver::measuring());
            // SAFETY: the result is not used.
            unsafe { Self::carve::<P>(budget, nodes, carver, None) };
            let frames = (carver.used() as usize).div_ceil(P::FRAME_SIZE);
            let tag = |_| FrameUse::new(UseKind::Tables, 0).tag();
            match pages.alloc_tagged(frames, Carver::ALIGN, None, Effort::Permanent, &tag) {
                Some(start) => return Ok(Self { start, frames, budget, nodes }),
                None if ram < RAM_PER_CPU => return Err(Bytes::from_usize(frames * P::FRAME_SIZE)),
                // No run is that long, so plan for a smaller machine.
                None => ram /= 4,
            }
        }
    }

    /// Lays out the state. Given the `size` of real memory behind the carver, also writes it.
    ///
    /// # Safety
    /// As for `MediumTables::new`.
    unsafe fn carve<P: Platform>(
        budget: Budget,
        nodes: NodeSet,
        carver: &mut Carver,
        size: Option<Bytes>,
    ) -> NonNull<HeapState<P>> {
        let state = carver.table::<HeapState<P>>(1).cast();
        // SAFETY: the caller's promise.
        unsafe {
            let small = Small::new(budget, nodes, carver, size.is_some());
            let medium = MediumTables::new(budget, nodes, carver, size.is_some());
            if let Some(size) = size {
                let shrinker = Shrinker::new(ShrinkerKind::Heap, KernelHeap::on_shrink);
                let (large, failures) = (Large::new(), Lock::new(0));
                state.write(HeapState { shrinker, small, medium, large, failures, size });
            }
        }
        state
    }

    /// Builds the heap, and returns the pointer for [`KernelHeap::at`].
    ///
    /// # Safety
    /// This was taken for this platform from `pages`, or from the frames that they adopted.
    pub(crate) unsafe fn build<P: Platform>(self, pages: PageSource<'_, P>) -> NonNull<()> {
        let size = Bytes::from_usize(self.frames * P::FRAME_SIZE);
        // SAFETY: the frames are as long as was measured, and are never freed now.
        unsafe {
            let carver = &mut Carver::new(pages.pointer(self.start.addr().get()));
            let state = Self::carve::<P>(self.budget, self.nodes, carver, Some(size));
            pages.register(state.cast());
            state.cast()
        }
    }

    /// # Safety
    /// This was taken from `pages`.
    pub(crate) unsafe fn free<Q: Platform>(self, pages: PageSource<'_, Q>) {
        // SAFETY: the caller's promise, and no heap was built here.
        unsafe { pages.free_tagged(self.start, self.frames) };
    }
}

impl<'a, P: Platform> KernelHeap<'a, P> {
    /// # Safety
    /// `state` is from [`HeapPlacement::build`] on `pages`.
    #[inline(always)]
    pub(crate) unsafe fn at(state: NonNull<()>, pages: PageSource<'a, P>) -> Self {
        // SAFETY: the state lasts as long as the frames.
        Self { state: unsafe { state.cast().as_ref() }, pages }
    }

    #[inline(always)]
    pub(super) fn cpus(self, class: Class) -> CpuTable<'a, P> {
        self.state.small.cpus(self.pages, class)
    }

    #[inline(always)]
    pub(super) fn medium(self) -> Medium<'a, P> {
        // SAFETY: the heap is only ever used with these frames.
        unsafe { Medium::new(&self.state.medium, self.pages) }
    }

    #[inline(always)]
    pub(super) fn large(self) -> &'a Large<P> {
        &self.state.large
    }

    #[inline]
    pub(super) fn class(self, class: Class) -> SlabCache<'a, P> {
        // SAFETY: the heap is only ever used with these frames.
        unsafe { self.state.small.class(self.pages, class, self.counter()) }
    }

    /// # Safety
    /// `shrinker` is the pointer that `build` registered with `pages`.
    unsafe fn on_shrink(
        shrinker: NonNull<Shrinker<P>>,
        pages: PageSource<'_, P>,
        request: ShrinkRequest,
    ) {
        // SAFETY: the caller's promise.
        let heap = unsafe { KernelHeap::at(shrinker.cast(), pages) };
        Class::all().for_each(|class| _ = heap.class(class).shrink(request));
        heap.medium().shrink(request);
        // SAFETY: the runs are from these frames.
        unsafe { heap.large().shrink(pages, request) };
    }

    /// Counts a failed request.
    #[cold]
    pub(crate) fn count_failure(self, layout: core::alloc::Layout) {
        Class::of(layout).inspect(|&class| self.class(class).count_failure());
        self.state.failures.with(|failures| *failures += 1);
    }

    pub(crate) fn classes(self) -> impl Iterator<Item = SlabStats> {
        Class::all().map(move |class| self.class(class).stats(None))
    }

    pub(crate) fn stats(self) -> HeapStats {
        let mut slabs = TierStats::default();
        for class in self.classes() {
            let held = class.frames.get() * Bytes::from_usize(P::FRAME_SIZE);
            slabs.used = slabs.used + class.used * class.size;
            slabs.free = slabs.free + (class.slots - class.used) * class.size;
            slabs.overhead = slabs.overhead + (held - class.slots * class.size);
        }
        let ((spans, used), free) =
            (self.medium().stats(), Bytes::from_usize(self.large().waiting()));
        let capacity = self.state.small.cache_capacity() + self.state.medium.cache_capacity();
        HeapStats {
            slabs,
            spans,
            runs: TierStats { used, free, overhead: Bytes::new(0) },
            boot: TierStats::default(),
            state: self.state.size,
            cache_capacity: Bytes::from_usize(capacity),
            failures: self.state.failures.with(|failures| *failures),
        }
    }

    pub(crate) fn counter(self) -> &'a PeakCounter {
        &self.state.medium.counter
    }

    pub(crate) fn validate(self) -> Result<(), Corruption> {
        Class::all().try_for_each(|class| self.class(class).validate())?;
        self.medium().validate()
    }
}
