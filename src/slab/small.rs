//! The heap's small tier: each CPU's magazines over each node's depots.
//!
//! A CPU's magazines hold slots of its own node only. Any other slot goes straight to or from its
//! depot, so memory never drifts between nodes.

use core::alloc::Layout;
use core::marker::PhantomData;
use core::ptr::NonNull;
use core::{iter, slice};

use super::depot::{Depot, Surplus};
use super::header::{Recipe, Slab, Want};
use super::magazine::Magazine;
use super::{Carver, Class, Label, Nodes, SlabStats, Slot, Use};
use crate::Corruption;
use crate::arena::poison;
use crate::frames::{Effort, Errand, Frames, TagWindow};
use crate::hint::prefetch;
use crate::platform::{Cpus, Platform};
use crate::sync::{Lock, Padded};
use crate::{Bytes, CpuId};

/// Not a power of two, or the tops of all magazines would fall in the same sets of the CPU's cache.
const MOST_SLOTS: usize = 68;

struct CpuCache {
    /// The shelf that the magazines draw on; [`Label::SHELVES`] before the CPU's node is known.
    home: usize,
    /// On the stretch that it last drew on, whose slabs are all of the home shelf.
    window: TagWindow,
    magazines: [Magazine; Class::COUNT],
    /// The low bits of each magazine's requests at the last tick.
    seen: [u32; Class::COUNT],
}

struct Shelf {
    depot: Depot,
    /// Requests that no magazine counted.
    requests: u64,
    failures: u64,
}

/// How large the tier's tables are.
#[derive(Clone, Copy)]
pub(crate) struct Sizing {
    /// A power of two.
    pub(crate) cpus: usize,
    pub(crate) nodes: usize,
    capacity: usize,
}

impl Sizing {
    /// The largest tables that fit in `budget` bytes, or else the smallest there are.
    pub(crate) fn within(budget: usize, cpus: usize, nodes: usize) -> Self {
        let mut sizing = Self { cpus, nodes, capacity: MOST_SLOTS };
        while sizing.room() > budget && (sizing.capacity > 4 || sizing.cpus > 1) {
            match sizing.capacity {
                ..=4 => sizing.cpus /= 2,
                _ => sizing.capacity -= 8,
            }
        }
        sizing
    }

    pub(crate) fn room(self) -> usize {
        Carver::room::<Padded<Lock<CpuCache>>>(self.cpus)
            + Carver::room::<Slot>(self.capacity * Class::COUNT) * self.cpus
            + Carver::room::<Padded<Lock<Shelf>>>(self.nodes * Class::COUNT)
    }
}

pub(crate) struct Small<P> {
    cpus: &'static [Padded<Lock<CpuCache>>],
    cpu_mask: usize,
    shelves: &'static [Padded<Lock<Shelf>>],
    nodes: Nodes,
    capacity: usize,
    platform: PhantomData<P>,
}

impl<P: Platform> Small<P> {
    pub(crate) fn new(sizing: Sizing, nodes: Nodes, carver: &mut Carver) -> Self {
        let (cpus, capacity) = (CpuCache::table(sizing, nodes, carver), sizing.capacity);
        let shelves = carver.table(nodes.count() * Class::COUNT, |_| {
            let depot = Depot::new(capacity.div_ceil(16) as u8);
            Padded(Lock::new(Shelf { depot, requests: 0, failures: 0 }))
        });
        Self { cpus, cpu_mask: cpus.len() - 1, shelves, nodes, capacity, platform: PhantomData }
    }

    #[inline(always)]
    fn cpu(&self, id: CpuId) -> &Lock<CpuCache> {
        // SAFETY: a slot is at most the mask, which is below the length.
        unsafe { self.cpus.get_unchecked(id.slot(self.cpu_mask)) }
    }

    #[inline(always)]
    fn with_cpu<R>(&self, work: impl FnOnce(&mut CpuCache) -> R) -> R {
        self.cpu(P::Cpus::id()).with_own::<P, R>(work)
    }

    fn with_shelf<R>(&self, shelf: usize, class: Class, work: impl FnOnce(&mut Shelf) -> R) -> R {
        self.shelves[shelf * Class::COUNT + class.index()].with::<P, R>(work)
    }

    /// A slot from this CPU's magazine, if it has one.
    #[inline(always)]
    pub(crate) fn alloc_cached(&self, frames: &Frames<P>, class: Class) -> Option<NonNull<u8>> {
        let slot = self.with_cpu(|cpu| cpu.magazine(class).pop())?;
        Some(slot.hand_out(frames, class.size()))
    }

    /// A slot from this node's depot, from a new slab, or from another node's depot.
    pub(crate) fn alloc(
        &self,
        frames: &Frames<P>,
        class: Class,
        effort: Effort,
    ) -> Option<NonNull<u8>> {
        let home = self.nodes.home::<P>();
        let slot = self.refill(frames, class, home, None).map(Some).unwrap_or_else(|want| {
            let node = self.nodes.preference(home);
            let (size, align) = (class.size(), class.align());
            let recipe = Recipe { purpose: Use::Class(class), owner: 0, size, align, node };
            let shelf_of = |address| self.nodes.shelf_at(frames, address);
            match Slab::obtain(frames, recipe, want, effort, shelf_of) {
                Some((slab, shelf)) if shelf == home => {
                    self.refill(frames, class, home, Some(slab)).ok()
                }
                Some((slab, shelf)) => self.take_direct(frames, class, shelf, Some(slab)),
                None => (self.nodes.starting_at(home))
                    .find_map(|shelf| self.take_direct(frames, class, shelf, None)),
            }
        })?;
        Some(slot.hand_out(frames, class.size()))
    }

    fn refill(
        &self,
        frames: &Frames<P>,
        class: Class,
        home: usize,
        fresh: Option<Slab>,
    ) -> Result<Slot, Want> {
        let mut surplus = Surplus::default();
        let slot = self.with_cpu(|cpu| {
            self.move_home(frames, cpu, home, &mut surplus);
            let magazine = cpu.magazine(class);
            let slot = self.with_shelf(home, class, |Shelf { depot, .. }| {
                // SAFETY: the slab was made for this depot, which is the magazine's.
                unsafe {
                    if let Some(slab) = fresh {
                        depot.stock(slab, &mut surplus);
                    }
                    magazine.refill(depot);
                }
                magazine.pop().ok_or_else(|| depot.want(home))
            })?;
            cpu.watch(frames, slot);
            Ok(slot)
        });
        surplus.release(frames);
        slot
    }

    fn take_direct(
        &self,
        frames: &Frames<P>,
        class: Class,
        shelf: usize,
        fresh: Option<Slab>,
    ) -> Option<Slot> {
        let mut surplus = Surplus::default();
        let slot = self.with_shelf(shelf, class, |shelf| {
            if let Some(slab) = fresh {
                // SAFETY: the slab was made for this depot.
                unsafe { shelf.depot.stock(slab, &mut surplus) };
            }
            shelf.depot.take_one().inspect(|_| shelf.requests += 1)
        });
        surplus.release(frames);
        slot
    }

    /// Counts a request that no slab served.
    pub(crate) fn note_failure(&self, class: Class) {
        self.with_shelf(0, class, |shelf| {
            shelf.requests += 1;
            shelf.failures += 1;
        });
    }

    /// Frees the block at `address` if it is a held slot of the class of `layout`, and this CPU's
    /// magazine can take it. Otherwise changes nothing and returns `false`.
    ///
    /// # Safety
    /// The user has finished with the block.
    #[inline(always)]
    pub(crate) unsafe fn try_free(&self, address: usize, layout: Layout) -> bool {
        // Poison is written outside the lock.
        let Some(class) = Class::of(layout).filter(|_| !poison::ENABLED) else { return false };
        prefetch(address);
        self.with_cpu(
            #[inline(always)]
            |cpu| {
                // SAFETY: the block is live, or else the caller has broken its own contract. The window is
                // on the home node, so the slot's depot is the magazine's. A class's index is below the count.
                unsafe {
                    let magazine = cpu.magazines.get_unchecked_mut(class.index());
                    let Some(slot) = Slot::find_fast::<P>(&cpu.window, address, &magazine.gauge)
                    else {
                        return false;
                    };
                    if !magazine.push(slot) {
                        return false;
                    }
                    slot.mark_free();
                    true
                }
            },
        )
    }

    /// # Safety
    /// `slot` is a held slot of that class and shelf, and the user has finished with it.
    #[inline(always)]
    pub(crate) unsafe fn free(&self, frames: &Frames<P>, slot: Slot, class: Class, shelf: usize) {
        // SAFETY: the caller's promise; on the home shelf, the slot's depot is the magazine's.
        unsafe {
            slot.retire(class.size());
            if !self.with_cpu(|cpu| cpu.home == shelf && cpu.magazine(class).push(slot)) {
                self.overflow(frames, slot, class, shelf);
            }
        }
    }

    /// # Safety
    /// `slot` is a retired slot of that class and shelf.
    #[cold]
    #[inline(never)]
    unsafe fn overflow(&self, frames: &Frames<P>, slot: Slot, class: Class, shelf: usize) {
        let (home, mut surplus) = (self.nodes.home::<P>(), Surplus::default());
        if shelf == home {
            self.with_cpu(|cpu| {
                self.move_home(frames, cpu, home, &mut surplus);
                cpu.watch(frames, slot);
                let magazine = cpu.magazine(class);
                // SAFETY: the slot's depot is the magazine's, and a flush leaves room.
                while !unsafe { magazine.push(slot) } {
                    self.flush(frames, magazine, class, home, magazine.batch(), &mut surplus);
                }
            });
        } else {
            // SAFETY: that is the slot's depot.
            let put = |shelf: &mut Shelf| unsafe { shelf.depot.put(frames, slot, &mut surplus) };
            self.with_shelf(shelf, class, put);
        }
        surplus.release(frames);
    }

    /// `magazine` is that of `class`, in a cache whose home is `home`.
    fn flush(
        &self,
        frames: &Frames<P>,
        magazine: &mut Magazine,
        class: Class,
        home: usize,
        count: usize,
        surplus: &mut Surplus,
    ) {
        if magazine.holds_memory() {
            self.with_shelf(home, class, |shelf| {
                // SAFETY: that is the magazine's depot.
                unsafe { magazine.flush(count, &mut shelf.depot, frames, surplus) };
            });
        }
    }

    #[inline]
    fn move_home(
        &self,
        frames: &Frames<P>,
        cpu: &mut CpuCache,
        home: usize,
        surplus: &mut Surplus,
    ) {
        if cpu.home != home {
            for (class, magazine) in iter::zip(Class::all(), &mut cpu.magazines) {
                self.flush(frames, magazine, class, cpu.home, usize::MAX, surplus);
            }
            (cpu.home, cpu.window) = (home, TagWindow::CLOSED);
        }
    }

    pub(crate) fn run(&self, frames: &Frames<P>, errand: Errand) {
        if let Errand::DrainCpu(id) = errand {
            return self.shrink(frames, self.cpu(id), false);
        }
        let gradually = matches!(errand, Errand::Tick);
        for cpu in self.cpus {
            self.shrink(frames, cpu, gradually);
        }
        for shelf in self.shelves {
            let mut surplus = Surplus::default();
            let shed = if gradually { Depot::decay } else { Depot::drain };
            shelf.with::<P, _>(|shelf| shed(&mut shelf.depot, &mut surplus));
            surplus.release(frames);
        }
    }

    /// Empties a CPU's magazines, or halves those that served nothing since the last tick. The lock
    /// is taken for one class at a time, to keep interrupts masked only briefly.
    fn shrink(&self, frames: &Frames<P>, cpu: &Lock<CpuCache>, gradually: bool) {
        for class in Class::all() {
            let mut surplus = Surplus::default();
            cpu.with_own::<P, _>(|cpu| {
                let magazine = &mut cpu.magazines[class.index()];
                let mut count = magazine.slots().len();
                if gradually {
                    let requests = magazine.requests as u32;
                    if core::mem::replace(&mut cpu.seen[class.index()], requests) != requests {
                        return;
                    }
                    count = count.div_ceil(2);
                }
                self.flush(frames, magazine, class, cpu.home, count, &mut surplus);
            });
            surplus.release(frames);
        }
    }

    pub(crate) fn stats(&self, class: Class) -> SlabStats {
        let mut stats = SlabStats::new(None, class.size());
        for shelf in 0..self.nodes.count() {
            self.with_shelf(shelf, class, |shelf| {
                shelf.depot.count(&mut stats);
                stats.requests += shelf.requests;
                stats.failures += shelf.failures;
            });
        }
        for cpu in self.cpus {
            cpu.with_own::<P, _>(|cpu| {
                stats.cached += cpu.magazine(class).slots().len() as u64;
                stats.requests += cpu.magazine(class).requests;
            });
        }
        // Other CPUs may have moved slots between the two readings.
        stats.cached = stats.cached.min(stats.used);
        stats.used -= stats.cached;
        stats
    }

    /// The most that all magazines together can hold.
    pub(crate) fn cache_capacity(&self) -> Bytes {
        (self.cpus.len() * self.capacity) as u64 * Bytes::of(Class::all().map(Class::size).sum())
    }

    pub(crate) fn validate(&self, frames: &Frames<P>) -> Result<(), Corruption> {
        for class in Class::all() {
            for shelf in 0..self.nodes.count() {
                self.with_shelf(shelf, class, |it| it.depot.validate(frames, shelf, true))?;
            }
            for cpu in self.cpus {
                cpu.with_own::<P, _>(|cpu| self.validate_magazine(frames, cpu, class))?;
            }
        }
        Ok(())
    }

    fn validate_magazine(
        &self,
        frames: &Frames<P>,
        cpu: &mut CpuCache,
        class: Class,
    ) -> Result<(), Corruption> {
        let home = cpu.home;
        for &slot in cpu.magazine(class).slots() {
            let address = slot.block.addr().get();
            let sound = Label::at(frames, address)
                .is_some_and(|l| l.is(class) && l.shelf() == home)
                && self.with_shelf(home, class, |shelf| shelf.depot.is_cached(frames, slot));
            if !sound {
                return Err(Corruption::new("a cached slot is also held or free", address as u64));
            }
        }
        Ok(())
    }
}

impl CpuCache {
    /// Moves the window to a slot of the home shelf. Once a batch is seldom enough to pay for that.
    #[inline]
    fn watch<P: Platform>(&mut self, frames: &Frames<P>, slot: Slot) {
        if !self.window.contains::<P>(slot.block.addr().get()) {
            self.window = frames.tag_window(slot.block.addr().get());
        }
    }

    /// Builds each cache where it stays. A debug build copies a value at every level that it passes
    /// through, which for one this large would take most of a 16 KiB boot stack.
    fn table(sizing: Sizing, nodes: Nodes, carver: &mut Carver) -> &'static [Padded<Lock<Self>>] {
        const BLANK: CpuCache = CpuCache {
            window: TagWindow::CLOSED,
            home: 0,
            magazines: [Magazine::NONE; Class::COUNT],
            seen: [0; Class::COUNT],
        };

        let Sizing { cpus, capacity, .. } = sizing;
        let table = carver.uninit::<Padded<Lock<Self>>>(cpus);
        for index in 0..cpus {
            // SAFETY: the table has room for `cpus` entries, and nothing else refers to it yet.
            let cpu = unsafe {
                table.add(index).write(const { Padded(Lock::new(BLANK)) });
                table.add(index).as_mut().0.get_mut()
            };
            cpu.home = if nodes.count() == 1 { 0 } else { Label::SHELVES };
            let slots = carver.uninit::<Slot>(capacity * Class::COUNT);
            for (class, magazine) in iter::zip(Class::all(), &mut cpu.magazines) {
                // SAFETY: each magazine gets its own part of that table.
                *magazine =
                    unsafe { Magazine::new(class, slots.add(class.index() * capacity), capacity) };
            }
        }
        // SAFETY: every entry is written, and the carver never hands the range out again.
        unsafe { slice::from_raw_parts(table.as_ptr(), cpus) }
    }

    #[inline(always)]
    fn magazine(&mut self, class: Class) -> &mut Magazine {
        // SAFETY: a class's index is below the count.
        unsafe { self.magazines.get_unchecked_mut(class.index()) }
    }
}
