//! Each CPU's free slots of one cache, and the two fast paths, which touch nothing else.

use core::ptr::NonNull;

use super::class::Divisor;
use super::header::Slab;
use super::slot::{FREE, HELD};
use super::{Class, FrameUse, Slot, SlotSpec, UseKind};
use crate::CpuId;
use crate::base::carver::Blank;
use crate::base::hint::prefetch;
use crate::base::poison;
use crate::frames::PageSource;
use crate::platform::{Cpus, Platform};
use crate::sync::{AtomicPtr, Magazine, Ordering, Padded, PerCpu};

/// One CPU's part of one cache. Its slots and its claim all come from one depot, so memory never
/// drifts between nodes.
#[cfg_attr(target_pointer_width = "64", repr(align(64)))]
pub(crate) struct CpuSlots {
    pub(super) magazine: Magazine<Slot>,
    pub(super) claim: Option<Slab>,
    /// Requests served since they were last added to the depot's count.
    pub(super) requests: u64,
    /// The kind and the node of that depot, as the tags of its slabs have them.
    pub(super) depot: FrameUse,
    /// The size of a slot.
    divisor: Divisor,
}

impl Blank for CpuSlots {
    /// Has no room, and accepts no slot.
    const BLANK: Self = Self {
        magazine: Magazine::NONE,
        claim: None,
        requests: 0,
        depot: FrameUse::new(UseKind::Tables, 63),
        divisor: Divisor::new(8),
    };
}

impl CpuSlots {
    /// # Safety
    /// As for [`Magazine::new`]. The result is used only for a cache of that spec.
    pub(crate) unsafe fn new(spec: &SlotSpec, slots: NonNull<[Slot]>) -> Self {
        Self {
            // SAFETY: the caller's promise.
            magazine: unsafe { Magazine::new(slots) },
            // No depot until the CPU's node is known.
            depot: spec.depot_tag(63),
            divisor: Divisor::new(spec.size),
            ..Self::BLANK
        }
    }

    #[inline(always)]
    pub(super) fn pop(&mut self) -> Option<Slot> {
        self.magazine.pop().inspect(|_| self.requests += 1)
    }
}

/// Where the [`CpuSlots`] of one cache are.
pub(crate) struct CpuTable<'a, P: Platform> {
    pub(super) pages: PageSource<'a, P>,
    storage: CpuStorage<'a, P>,
}

enum CpuStorage<'a, P> {
    /// In the heap's table, where one lock guards all classes of a CPU.
    Class(&'a PerCpu<[CpuSlots; Class::COUNT], P>, Class),
    /// In frames that a typed cache takes and gives back, so the locks cannot be there too. Each entry is
    /// guarded by the lock of the same index in `PageSource::cpu_locks`. With it, the cache's address.
    Typed(&'a AtomicPtr<Padded<CpuSlots>>, usize),
}

impl<'a, P: Platform> CpuTable<'a, P> {
    #[inline(always)]
    pub(crate) fn of_class(
        pages: PageSource<'a, P>,
        table: &'a PerCpu<[CpuSlots; Class::COUNT], P>,
        class: Class,
    ) -> Self {
        Self { pages, storage: CpuStorage::Class(table, class) }
    }

    /// # Safety
    /// `first` is null, or leads to an entry for each of the CPU locks of `pages`, and was stored with
    /// `Release`. The entries stay until it has been replaced and each lock has been taken after that.
    #[inline(always)]
    pub(super) unsafe fn of_typed(
        pages: PageSource<'a, P>,
        first: &'a AtomicPtr<Padded<CpuSlots>>,
        owner: usize,
    ) -> Self {
        Self { pages, storage: CpuStorage::Typed(first, owner) }
    }

    /// Every CPU that has an entry.
    pub(super) fn cpus(&self) -> impl Iterator<Item = CpuId> + use<P> {
        let count = match self.storage {
            _ if !P::CPU_CACHES => 0,
            CpuStorage::Class(table, _) => table.slots().len(),
            CpuStorage::Typed(first, _) if first.load(Ordering::Relaxed).is_null() => 0,
            CpuStorage::Typed(..) => self.pages.cpu_locks().slots().len(),
        };
        (0..count).map(CpuId::new)
    }

    /// Runs `work` on a CPU's entry, under its lock. `None` if the cache has no magazines.
    #[inline(always)]
    pub(super) fn with<R>(&self, cpu: CpuId, work: impl FnOnce(&mut CpuSlots) -> R) -> Option<R> {
        match self.storage {
            _ if !P::CPU_CACHES => None,
            CpuStorage::Class(table, class) => Some(table.of(cpu)?.with_own(
                #[inline(always)]
                // SAFETY: a class's index is below the count.
                |classes| work(unsafe { classes.get_unchecked_mut(class.index()) }),
            )),
            CpuStorage::Typed(first, _) => {
                let (index, lock) = self.pages.cpu_locks().place_of(cpu)?;
                lock.with_own(
                    #[inline(always)]
                    |()| {
                        let first = NonNull::new(first.load(Ordering::Acquire))?;
                        // SAFETY: promised to `of_typed`, and the entry's lock is held.
                        Some(work(unsafe { &mut first.add(index).as_mut().0 }))
                    },
                )
            }
        }
    }

    /// A slot from this CPU's magazine, if it has one.
    ///
    /// # Safety
    /// The cache has slabs, not runs, and its slots are `size` bytes long.
    #[inline(always)]
    pub(crate) unsafe fn alloc(&self, size: usize) -> Option<Slot> {
        let slot = self.with(
            P::Cpus::id(),
            #[inline(always)]
            |cpu| cpu.pop(),
        )??;
        // SAFETY: the slot has left the magazine.
        unsafe { slot.mark_held(self.pages, size) };
        Some(slot)
    }

    /// Frees the block at `address` if it is a held slot that this CPU's magazine can take. Otherwise
    /// changes nothing and returns `false`. This makes every check of `SlabCache::find`, without a
    /// division and without the reason.
    ///
    /// # Safety
    /// The user has finished with the block, and no other CPU frees a slab at `address` meanwhile. None can if
    /// the block is live.
    #[inline(always)]
    pub(crate) unsafe fn free(&self, address: usize) -> bool {
        // Poison must be written with no lock held.
        if poison::ENABLED || !P::CPU_CACHES {
            return false;
        }
        prefetch(address);
        let Some(tag) = FrameUse::likely_at(self.pages, address) else { return false };
        let freed = self.with(
            P::Cpus::id(),
            #[inline(always)]
            |cpu| {
                (tag.depot() == cpu.depot).then_some(())?;
                let index = cpu.divisor.divide_exactly(tag.offset_in_slab::<P>(address))?;
                // SAFETY: the tag is a slab's, and each offset in a slab of this cache has a state byte.
                let slot = unsafe {
                    let block = self.pages.pointer(address);
                    let slab = Slab::at::<P>(block, tag);
                    if let CpuStorage::Typed(_, owner) = self.storage {
                        (owner == slab.header().owner).then_some(())?;
                    }
                    Slot::new(NonNull::new_unchecked(block), slab.state(index))
                };
                (slot.get() == HELD && cpu.magazine.push(slot)).then(|| slot.set(FREE))
            },
        );
        freed.flatten().is_some()
    }

    /// As [`free`](Self::free), for a slot that has been checked.
    ///
    /// # Safety
    /// It is a held slot of this cache on that node, and the user has finished with it.
    #[inline(always)]
    pub(crate) unsafe fn free_found(&self, slot: Slot, node: usize) -> bool {
        let push = |cpu: &mut CpuSlots| {
            (cpu.depot.node() == node && cpu.magazine.push(slot)).then(|| slot.set(FREE))
        };
        !poison::ENABLED && self.with(P::Cpus::id(), push).flatten().is_some()
    }
}
