//! The heap's own state. It lies in frames taken at start-up, so its size follows the machine's and
//! its address stays the same when a single-owner `Memory` is moved.

use core::ptr::NonNull;

use super::large::Large;
use super::medium::Medium;
use super::{HeapStats, TierStats};
use crate::Corruption;
use crate::frames::{Effort, Errand, Frames, Hoard, HoardKind};
use crate::platform::Platform;
use crate::slab::{Carver, Class, Label, Nodes, Sizing, SlabStats, Small, Use};
use crate::sync::Lock;
use crate::{Bytes, NodeId};

#[repr(C)]
pub(crate) struct Heap<P: Platform> {
    /// First, so that a pointer to it is a pointer to the heap.
    hoard: Hoard<P>,
    pub(super) small: Small<P>,
    pub(super) medium: Medium<P>,
    pub(super) large: Large<P>,
    pub(super) failures: Lock<u64>,
    state: Bytes,
}

/// Frames set aside for a heap's state.
pub(crate) struct Site {
    start: NonNull<u8>,
    frames: usize,
    sizing: Sizing,
}

impl Site {
    /// Takes at most a sixty-fourth of memory, unless the smallest state is more than that. On
    /// failure, gives that smallest size.
    pub(crate) fn take<P: Platform, Q: Platform>(frames: &Frames<Q>) -> Result<Self, Bytes> {
        let (cpus, nodes) = (frames.cpu_slots(), Nodes::count_in(frames));
        let tag = |_| Label::new(Use::State, 0).tag(0);
        let take = |budget| {
            let sizing = Sizing::within(budget, cpus, nodes);
            let count = Heap::<P>::room(sizing).div_ceil(P::FRAME_SIZE);
            match frames.take_tagged(count, Carver::ALIGN, None, Effort::ForGood, tag) {
                Some(start) => Ok(Self { start, frames: count, sizing }),
                None => Err(Bytes::of(count * P::FRAME_SIZE)),
            }
        };
        let budget = ram(frames) / 64;
        take(budget).or_else(|_| take(budget / 16)).or_else(|_| take(0))
    }

    /// # Safety
    /// The site was taken from `frames`.
    pub(crate) unsafe fn give_back<Q: Platform>(self, frames: &Frames<Q>) {
        // SAFETY: the caller's promise, and no heap was built here.
        unsafe { frames.give_tagged(self.start, self.frames) };
    }
}

fn ram<P: Platform>(frames: &Frames<P>) -> usize {
    let total = usize::try_from(frames.stats().total.get()).unwrap_or(usize::MAX);
    total.saturating_mul(P::FRAME_SIZE)
}

impl<P: Platform> Heap<P> {
    fn room(sizing: Sizing) -> usize {
        Carver::room::<Self>(1)
            + Carver::room::<NodeId>(sizing.nodes)
            + sizing.room()
            + Medium::<P>::room(sizing.nodes)
            + Large::<P>::room(sizing.cpus)
    }

    /// # Safety
    /// `site` was taken for this platform from `frames`, or from the frames that they adopted. The
    /// heap is only ever used with them.
    pub(crate) unsafe fn build(site: Site, frames: &Frames<P>) -> NonNull<Self> {
        let size = site.frames * P::FRAME_SIZE;
        // SAFETY: the site is aligned, is never given back now, and lasts as long as the frames.
        let carver = &mut unsafe { Carver::new(site.start, size) };
        let heap = carver.uninit::<Self>(1);
        let nodes = Nodes::new(frames, site.sizing.nodes, carver);
        let value = Self {
            hoard: Hoard::new(HoardKind::Heap, Self::visit),
            small: Small::new(site.sizing, nodes, carver),
            medium: Medium::new(nodes, ram(frames), carver),
            large: Large::new(site.sizing.cpus, carver),
            failures: Lock::new(0),
            state: Bytes::of(size),
        };
        // SAFETY: that room was carved for it, and it never moves from there.
        unsafe {
            heap.write(value);
            frames.enlist(heap.cast());
        }
        heap
    }

    /// # Safety
    /// `hoard` is the pointer that `build` enlisted with `frames`.
    unsafe fn visit(hoard: NonNull<Hoard<P>>, frames: &Frames<P>, errand: Errand) {
        // SAFETY: the caller's promise.
        unsafe { hoard.cast::<Self>().as_ref() }.run(frames, errand);
    }

    fn run(&self, frames: &Frames<P>, errand: Errand) {
        self.small.run(frames, errand);
        self.medium.run(frames, errand);
        self.large.run(frames, errand);
    }

    pub(crate) fn classes(&self) -> impl Iterator<Item = SlabStats> {
        Class::all().map(|class| self.small.stats(class))
    }

    pub(crate) fn stats(&self) -> HeapStats {
        let mut slabs = TierStats::default();
        for class in self.classes() {
            let held = class.frames.get() * Bytes::of(P::FRAME_SIZE);
            slabs.used = slabs.used + class.used * class.size;
            slabs.free = slabs.free + (class.slots - class.used) * class.size;
            slabs.overhead = slabs.overhead + (held - class.slots * class.size);
        }
        HeapStats {
            slabs,
            spans: self.medium.stats(),
            runs: self.large.stats(),
            boot: TierStats::default(),
            state: self.state,
            cache_capacity: self.small.cache_capacity(),
            failures: self.failures.with::<P, _>(|failures| *failures),
        }
    }

    pub(crate) fn validate(&self, frames: &Frames<P>) -> Result<(), Corruption> {
        self.small.validate(frames)?;
        self.medium.validate()
    }
}
