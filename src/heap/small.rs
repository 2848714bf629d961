//! The small tier: the tables of the size classes, each of which is a [`SlabCache`].

use core::ptr::NonNull;

use crate::base::carver::Carver;
use crate::frames::PageSource;
use crate::platform::Platform;
use crate::slab::{Budget, Class, CpuSlots, CpuTable, Depot, DepotLock, NodeSet, SlotSpec};
use crate::slab::{PeakCounter, SlabCache, Slot, UseKind};
use crate::sync::{CpuSlot, PerCpu};

pub(super) struct Small<P> {
    cpus: PerCpu<[CpuSlots; Class::COUNT], P>,
    /// A row for each class, with a depot for each node.
    depots: NonNull<[DepotLock<P>]>,
    nodes: NodeSet,
    budget: Budget,
}

fn spec(class: Class) -> SlotSpec {
    SlotSpec {
        size: class.size(),
        align: class.align(),
        kind: UseKind::Class(class),
        owner: 0,
        serial: 0,
    }
}

fn one_of_each() -> usize {
    Class::all().map(Class::size).sum()
}

/// The slots in a magazine.
fn capacity(budget: Budget) -> usize {
    (budget.per_cpu() / one_of_each()).clamp(4, Budget::MOST_SLOTS)
}

impl<P: Platform> Small<P> {
    /// # Safety
    /// As for `MediumTables::new`.
    pub(super) unsafe fn new(
        budget: Budget,
        nodes: NodeSet,
        carver: &mut Carver,
        write: bool,
    ) -> Self {
        let depots = carver.table::<DepotLock<P>>((Class::COUNT * nodes.len()) as u64);
        let count = if P::CPU_CACHES { budget.cpus } else { 0 };
        let table = carver.table::<CpuSlot<[CpuSlots; Class::COUNT], P>>(count as u64);
        let (small, capacity) =
            (Self { cpus: PerCpu::new(), depots, nodes, budget }, capacity(budget));
        let slots = carver.table::<Slot>((count * Class::COUNT * capacity) as u64).cast::<Slot>();
        if write {
            // SAFETY: each table is new, and each magazine gets a part of the slots of its own.
            unsafe {
                (0..depots.len()).for_each(|it| depots.cast().add(it).write(Depot::locked::<P>()));
                if count != 0 {
                    small.cpus.install(table);
                }
                for (index, cpu) in small.cpus.slots().iter().enumerate() {
                    for class in Class::all() {
                        let first = slots.add((index * Class::COUNT + class.index()) * capacity);
                        let own = NonNull::slice_from_raw_parts(first, capacity);
                        cpu.with_own(|it| it[class.index()] = CpuSlots::new(&spec(class), own));
                    }
                }
            }
        }
        small
    }

    /// All that the fast paths need of a class.
    #[inline(always)]
    pub(super) fn cpus<'a>(&'a self, pages: PageSource<'a, P>, class: Class) -> CpuTable<'a, P> {
        CpuTable::of_class(pages, &self.cpus, class)
    }

    /// # Safety
    /// `pages` is always the same source.
    #[inline]
    pub(super) unsafe fn class<'a>(
        &'a self,
        pages: PageSource<'a, P>,
        class: Class,
        counter: &'a PeakCounter,
    ) -> SlabCache<'a, P> {
        let (nodes, cpus) = (self.depots.len() / Class::COUNT, self.cpus(pages, class));
        // SAFETY: the depots were written by `new`, and this row is the class's alone.
        unsafe {
            let depots = &self.depots.as_ref()[class.index() * nodes..][..nodes];
            SlabCache::new(spec(class), cpus, depots, self.nodes, self.budget, counter)
        }
    }

    /// The most that all magazines and claimed slabs can hold.
    pub(super) fn cache_capacity(&self) -> usize {
        let claims = Class::COUNT
            * self.budget.claim_limit().min(self.budget.slab_limit().max(P::FRAME_SIZE));
        self.cpus.slots().len() * (capacity(self.budget) * one_of_each() + claims)
    }
}
