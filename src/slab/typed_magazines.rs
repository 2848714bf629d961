//! The magazines of a typed cache. The cache is a small static, and the number of CPUs is known only at run
//! time, so they lie in frames. It takes those once it is in steady use, and gives them back when it is
//! drained or idle (invariant 2).

use core::ptr::{self, NonNull};

use super::{Budget, CpuSlots, CpuTable, FrameUse, Slot, SlotSpec, UseKind};
use crate::CpuId;
use crate::base::carver::Carver;
use crate::frames::{Effort, PageSource};
use crate::platform::{Cpus, Platform};
use crate::sync::Ordering::{Acquire, Relaxed, Release};
use crate::sync::{AtomicPtr, AtomicUsize, Lock, Padded};

/// A cache that only one CPU uses takes magazines after this many requests.
const WARM_UP: usize = 32;

/// Each `unsafe fn` here must always be given the same frames, and the same cache.
pub(super) struct TypedMagazines<P> {
    /// Null, or an entry for each CPU lock of the frames.
    first: AtomicPtr<Padded<CpuSlots>>,
    /// The frames that start at `first`. Whoever changes that holds this lock.
    frames: Lock<usize, P>,
    /// Requests since there last were magazines, and the CPU that made the latest. Only hints.
    requests: AtomicUsize,
    last_cpu: AtomicUsize,
}

impl<P: Platform> TypedMagazines<P> {
    pub(super) const fn new() -> Self {
        let (requests, last_cpu) = (AtomicUsize::new(0), AtomicUsize::new(0));
        Self { first: AtomicPtr::new(ptr::null_mut()), frames: Lock::new(0), requests, last_cpu }
    }

    pub(super) fn frames(&self) -> usize {
        self.frames.with(|frames| *frames)
    }

    #[inline(always)]
    pub(super) unsafe fn table<'a>(
        &'a self,
        pages: PageSource<'a, P>,
        owner: usize,
    ) -> CpuTable<'a, P> {
        // SAFETY: `warm_up` and `withdraw` keep the rules for the pointer.
        unsafe { CpuTable::of_typed(pages, &self.first, owner) }
    }

    /// Counts a request, and takes magazines if the cache is busy or a second CPU has come to it. If it
    /// takes them, returns the CPU that made the request before.
    pub(super) unsafe fn warm_up(
        &self,
        pages: PageSource<'_, P>,
        spec: &SlotSpec,
    ) -> Option<CpuId> {
        (P::CPU_CACHES && self.first.load(Relaxed).is_null()).then_some(())?;
        let (requests, last_cpu) = (self.requests.load(Relaxed), self.last_cpu.load(Relaxed));
        let (cpu, cpus) = (P::Cpus::id().get(), pages.cpu_locks().slots().len());
        let is_due = requests >= WARM_UP || (requests != 0 && cpu != last_cpu);
        self.requests.store(if is_due { 0 } else { requests + 1 }, Relaxed);
        self.last_cpu.store(cpu, Relaxed);
        let capacity = (Budget::of(pages).per_cpu() / 4 / spec.size).min(Budget::MOST_SLOTS);
        (is_due && capacity >= 2 && cpus != 0 && !pages.is_short()).then_some(())?;

        let carve = |carver: &mut Carver, write: bool| {
            let entries = carver.table::<Padded<CpuSlots>>(cpus as u64).cast();
            for index in 0..cpus {
                let slots = carver.table::<Slot>(capacity as u64);
                // SAFETY: the frames are ours, and as long as was measured.
                write.then(|| unsafe {
                    entries.add(index).write(Padded(CpuSlots::new(spec, slots)))
                });
            }
            (carver.used() as usize).div_ceil(P::FRAME_SIZE)
        };
        let (frames, tag) =
            (carve(&mut Carver::measuring(), false), FrameUse::new(UseKind::Tables, 0));
        let start =
            pages.alloc_tagged(frames, Carver::ALIGN, None, Effort::AtHand, &|_| tag.tag())?;
        carve(&mut Carver::new(start.as_ptr()), true);
        let published = self.frames.with(|held| {
            (*held == 0).then(|| {
                *held = frames;
                self.first.store(start.cast().as_ptr(), Release);
            })
        });
        if published.is_none() {
            // SAFETY: another CPU was quicker, so nothing has seen these frames.
            unsafe { pages.free_tagged(start, frames) };
        }
        published.map(|()| CpuId::new(last_cpu))
    }

    /// Gives back the magazines' frames. `drain` must empty every entry of the table that it is given.
    pub(super) unsafe fn withdraw(
        &self,
        pages: PageSource<'_, P>,
        owner: usize,
        drain: impl FnOnce(CpuTable<'_, P>),
    ) {
        let (first, frames) = self.frames.with(|frames| {
            let first = self.first.load(Acquire);
            self.first.store(ptr::null_mut(), Relaxed);
            (first, core::mem::take(frames))
        });
        let Some(start) = NonNull::new(first) else { return };
        // SAFETY: draining takes each CPU's lock. After that no CPU is using the entries, and none can
        // find them.
        unsafe {
            drain(CpuTable::of_typed(pages, &AtomicPtr::new(first), owner));
            pages.free_tagged(start.cast(), frames);
        }
    }
}
