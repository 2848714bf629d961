//! The memory of the per-CPU caches: which lists a CPU has, how long they are, and where they lie.

use core::ptr::NonNull;

use crate::base::carver::{Blank, Carver};
use crate::frames::meta::{Descriptor, Lifetime};
use crate::platform::Platform;
use crate::sync::{Magazine, PerCpu};
use crate::{NodeId, PhysAddr};

/// The longest run that is cached: 128 KiB with 4 KiB frames, which covers stacks, packets and buffers.
const LONGEST: usize = 32;
/// Single frames have a list for each lifetime. Then comes the list for single frames that the CPU should not
/// be given, because they are remote or scarce; they wait there only to go back to their pools in batches.
pub(super) const OUTGOING: usize = 3;
/// The other lists are for unmovable runs, one for each length.
const LISTS: usize = OUTGOING + LONGEST;

/// The most entries that a refill or a flush moves.
pub(super) const BATCH: usize = 128;

/// The list for runs of that length and lifetime, if there is one.
#[inline(always)]
pub(super) const fn list_for(frames: u64, lifetime: Lifetime) -> Option<usize> {
    match (frames, lifetime) {
        (1, _) => Some(lifetime as usize),
        (2.., Lifetime::Unmovable) if frames <= LONGEST as u64 => {
            Some(frames as usize + OUTGOING - 1)
        }
        _ => None,
    }
}

/// The length of the runs on a list.
#[inline(always)]
pub(super) const fn length_of(list: usize) -> u64 {
    list.saturating_sub(OUTGOING) as u64 + 1
}

/// A cached frame or run.
#[derive(Clone, Copy)]
pub(super) struct Entry {
    /// Its address, plus one if it holds only zeroes.
    bits: u64,
    /// Saves the allocation a lookup.
    descriptor: NonNull<Descriptor>,
}

// SAFETY: a descriptor is an atomic, and belongs to no thread.
unsafe impl Send for Entry {}

impl Entry {
    /// # Safety
    ///
    /// The descriptor lives for as long as the entry is used.
    #[inline(always)]
    pub(super) unsafe fn new(start: PhysAddr, clean: bool, descriptor: &Descriptor) -> Self {
        Self { bits: start.get() | u64::from(clean), descriptor: descriptor.into() }
    }

    #[inline(always)]
    pub(super) fn descriptor(&self) -> &Descriptor {
        // SAFETY: promised to `new`.
        unsafe { self.descriptor.as_ref() }
    }

    #[inline(always)]
    pub(super) fn start(self) -> PhysAddr {
        PhysAddr::new(self.bits & !1)
    }

    #[inline(always)]
    pub(super) fn is_clean(self) -> bool {
        self.bits & 1 != 0
    }
}

pub(super) const NO_ZONE: u32 = u32::MAX;

/// One CPU's free frames.
#[repr(C)]
pub(super) struct CpuCache {
    /// The home node of the CPU that filled it.
    pub(super) node: NodeId,
    /// While it is closed, every free takes the slow path.
    pub(super) is_open: bool,
    /// The rank of the zone whose frames it keeps for reuse, or `NO_ZONE`.
    pub(super) zone: u32,
    pub(super) lists: [Magazine<Entry>; LISTS],
}

impl Blank for CpuCache {
    const BLANK: Self = Self {
        node: NodeId::new(0),
        is_open: false,
        zone: NO_ZONE,
        lists: [Magazine::NONE; LISTS],
    };
}

/// How many CPUs have a cache, and each one's share of memory, in frames.
#[derive(Clone, Copy, Default)]
pub(crate) struct CacheSize {
    pub(crate) cpus: usize,
    pub(crate) share: u64,
}

impl CacheSize {
    /// How many entries a list has room for. Single frames take up to a twenty-fourth of the share, and so do
    /// runs. With enough memory, the pages of a process that exits can stay for the next one.
    fn depth(self, list: usize) -> u64 {
        let most = if list == OUTGOING { BATCH as u64 } else { 4096 };
        let least = (self.share / 4).clamp(4, 16);
        match length_of(list) {
            1 => 1 << (self.share / (32 * 3)).clamp(least, most).ilog2(),
            // The nine lengths that kernels ask for most get three quarters of the runs' part.
            length @ (..=8 | 16 | 32) => (self.share / (24 * 12 * length)).min(16) & !1,
            length => (self.share / (24 * 88 * length)).min(16) & !1,
        }
    }

    /// Caches that take little room, for when the metadata has to be carved in small pieces.
    pub(crate) fn shallow(self) -> Self {
        Self { share: self.share.min(32 * 3 * BATCH as u64), ..self }
    }

    pub(crate) fn bytes<P: Platform>(self) -> u64 {
        let mut carver = Carver::measuring();
        // SAFETY: nothing is written.
        unsafe { CacheTables::<P>::new().carve(&mut carver, self, false) };
        carver.used()
    }
}

pub(crate) struct CacheTables<P> {
    pub(super) caches: PerCpu<CpuCache, P>,
    /// Locks that last as long as the frames, for the magazines of typed caches.
    locks: PerCpu<(), P>,
}

impl<P: Platform> CacheTables<P> {
    pub(crate) const fn new() -> Self {
        Self { caches: PerCpu::new(), locks: PerCpu::new() }
    }

    pub(crate) fn spare_locks(&self) -> &PerCpu<(), P> {
        &self.locks
    }

    /// Carves empty caches, and with `write` starts to use them.
    ///
    /// # Safety
    ///
    /// With `write`: there are no caches yet, and the carver's memory is real and is theirs for good.
    pub(crate) unsafe fn carve(&self, carver: &mut Carver, size: CacheSize, write: bool) {
        if !P::CPU_CACHES || size.cpus == 0 {
            return;
        }
        let (cpus, entries) = (size.cpus as u64, (0..LISTS).map(|it| size.depth(it)).sum::<u64>());
        let (caches, locks) = (carver.table(cpus), carver.table(cpus));
        let mut next = carver.table::<Entry>(cpus * entries).cast::<Entry>();
        if write {
            // SAFETY: the caller's promise. Each magazine gets a part of the entries of its own.
            unsafe {
                self.locks.install(locks);
                self.caches.install(caches);
                for slot in self.caches.slots() {
                    slot.with_own(|cache| {
                        for (index, list) in cache.lists.iter_mut().enumerate() {
                            let depth = size.depth(index) as usize;
                            *list = Magazine::new(NonNull::slice_from_raw_parts(next, depth));
                            next = next.add(depth);
                        }
                    });
                }
            }
        }
    }

    /// Starts to use the caches of `other`, at the addresses that `moved` gives.
    ///
    /// # Safety
    ///
    /// Nothing else uses either, and `other` is `self` or is never used again. If anything has moved, the
    /// caches are drained before any other use, since their entries point to the old descriptors.
    pub(super) unsafe fn take_over<Q: Platform>(
        &self,
        other: &CacheTables<Q>,
        moved: Option<&dyn Fn(*mut u8) -> *mut u8>,
    ) {
        let (true, Some(caches), Some(locks)) =
            (P::CPU_CACHES, other.caches.table(), other.locks.table())
        else {
            return;
        };
        // SAFETY: the caller's promise. Slots have the same layout on every platform.
        unsafe {
            let new = |old: NonNull<u8>| {
                moved.map_or(old, |moved| NonNull::new_unchecked(moved(old.as_ptr())))
            };
            self.caches
                .attach(NonNull::slice_from_raw_parts(new(caches.cast()).cast(), caches.len()));
            self.locks.attach(NonNull::slice_from_raw_parts(new(locks.cast()).cast(), locks.len()));
            for slot in self.caches.slots().iter().filter(|_| moved.is_some()) {
                slot.with_own(|cache| {
                    let lists = cache.lists.iter_mut().filter(|list| list.capacity() > 0);
                    lists.for_each(|list| list.relocate(|old| new(old.cast()).cast()));
                });
            }
        }
    }
}
