//! The parts of this folder put together: a request goes to the CPU's cache and then to the zones, and a
//! free is checked and goes the same way.

use core::ptr::{self, NonNull};

use super::Context;
use super::cache::CacheSize;
use super::caches::Cpu;
use super::holders::Checked;
use super::level::Level;
use super::poison;
use super::search::Search;
use super::side_tables::Stock;
use super::zones::Zones;
use crate::base::carver::Carver;
use crate::base::extent::{Extent, Frame};
use crate::frames::meta::{
    BLOCK, BlockRef, Client, Descriptor, Head, Holder, Lifetime, Moved, Owned, Owner, Role,
};
use crate::frames::zone::Constraints;
use crate::platform::{Cpus, Platform};
use crate::sync::{AtomicPtr, AtomicU32, AtomicUsize, Lock, Ordering, Padded, PerCpu};
use crate::{Misuse, MisuseKind, PhysAddr};

/// The sizes of the tables that there is only one of.
#[derive(Clone, Copy)]
pub(crate) struct Singletons {
    pub(crate) caches: CacheSize,
    pub(crate) cpus: usize,
    /// How many frames the stock of side tables is for.
    pub(crate) frames: usize,
}

#[derive(Clone, Copy)]
struct Misuses {
    count: u64,
    hook: Option<fn(Misuse)>,
}

#[repr(C)]
pub(crate) struct Allocator<P> {
    pub(super) cache_count: AtomicUsize,
    pub(super) first_cache: AtomicPtr<Padded<Cpu<P>>>,
    pub(super) cache_share: AtomicU32,
    pub(super) zones: Zones<P>,
    /// A lock for each CPU that lasts as long as the frames, for the layers above.
    pub(crate) spare_locks: PerCpu<(), P>,
    /// How many compactions are running. It is held to open a cache, and to count a searcher. Its padding also keeps
    /// the fields below, which are written while the allocator runs, away from those that every call reads.
    pub(super) gate: Padded<Lock<usize, P>>,
    pub(crate) level: Level<P>,
    misuses: Lock<Misuses, P>,
    pub(super) stock: Lock<Stock, P>,
    /// How often `Inspect::mark` has been called.
    #[cfg(feature = "debug")]
    pub(super) marks: AtomicU32,
}

impl<P: Platform> Allocator<P> {
    pub(crate) const fn new() -> Self {
        Self {
            cache_count: AtomicUsize::new(0),
            first_cache: AtomicPtr::new(ptr::null_mut()),
            cache_share: AtomicU32::new(0),
            zones: Zones::new(),
            spare_locks: PerCpu::new(),
            gate: Padded(Lock::new(0)),
            level: Level::new(),
            misuses: Lock::new(Misuses { count: 0, hook: None }),
            stock: Lock::new(Stock::EMPTY),
            #[cfg(feature = "debug")]
            marks: AtomicU32::new(0),
        }
    }

    #[inline]
    pub(crate) fn zones(&self) -> &Zones<P> {
        &self.zones
    }
}

/// Allocating.
impl<P: Platform> Allocator<P> {
    /// Serves a request from this CPU's cache if that suits it, and otherwise from the zones.
    #[inline]
    pub(crate) fn alloc(&self, context: &Context, search: Search) -> Option<Owned> {
        let is_short = P::CPU_CACHES && (context.wanted.frames | context.wanted.align) < BLOCK;
        let cached = if is_short { self.alloc_in_cache(context) } else { None };
        cached.or_else(|| self.alloc_in_zones(context, search))
    }

    #[inline(never)]
    fn alloc_in_cache(&self, context: &Context) -> Option<Owned> {
        let Context { wanted, lifetime, node, .. } = context;
        let (zones, mut has_claimed) = (self.zones(), false);
        let reach = |ceiling: Frame| ceiling.min(zones.extent().end);
        (*node == P::Cpus::node()
            && reach(wanted.ceiling) == reach(zones.default_ceiling(*lifetime)))
        .then_some(())?;
        self.look_at_level();
        let run = self.alloc_cached(context, &mut has_claimed)?;
        if has_claimed {
            self.note_allocated();
        }
        Some(run)
    }

    #[inline(never)]
    pub(crate) fn alloc_in_zones(&self, context: &Context, search: Search) -> Option<Owned> {
        self.look_at_level();
        self.zones.search(context, search).inspect(|_| self.note_allocated())
    }

    /// The fast path for one whole block that may lie wherever its lifetime's usually do.
    #[cfg_attr(target_pointer_width = "64", inline)]
    pub(crate) fn alloc_block(&self, lifetime: Lifetime, holder: Holder) -> Option<Owned> {
        let (zones, node) = (self.zones(), P::Cpus::node());
        let ceiling = zones.default_ceiling(lifetime);
        let zone = zones.near(node, ceiling).find(|it| it.counts().spare(false) >= BLOCK);
        let zone = zone.filter(|it| it.extent().end <= ceiling)?;
        self.look_at_level();
        let wanted = Constraints { align: BLOCK, ceiling, ..Constraints::anywhere(BLOCK) };
        let context = Context { lifetime, ..Context::new(wanted, holder, node) };
        let run = zones.with_pool(
            zone,
            #[inline(always)]
            |pool| pool.alloc_long(&context),
        );
        run.inspect(|_| self.note_allocated())
    }

    /// Allocates exactly `extent`, or gives the first frame of it that was not to be had. It drains no cache.
    pub(crate) fn alloc_exact(&self, extent: Extent, context: &Context) -> Result<Owned, Frame> {
        self.look_at_level();
        self.zones().alloc_exact(extent, context).inspect(|_| self.note_allocated())
    }

    /// Reports a write to frames that were free until now, if poison shows one.
    #[inline]
    pub(crate) fn check_poison(&self, run: &Owned) {
        if let Some(address) = poison::check(self.zones(), run) {
            let misuse = MisuseKind::WriteAfterFree.at(address.get());
            #[cfg(feature = "debug")]
            let misuse = self.zones().explain(misuse);
            self.report(misuse);
        }
        #[cfg(feature = "debug")]
        self.zones().exempt(run.extent());
    }
}

/// Freeing.
impl<P: Platform> Allocator<P> {
    /// Checks a free and gives up one reference, and frees the run if that was the last. It reports nothing.
    ///
    /// # Safety
    ///
    /// If `client` holds such a run, the caller has a reference to it, and has finished with it.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) unsafe fn free(
        &self,
        start: PhysAddr,
        frames: usize,
        client: Client,
    ) -> Checked<()> {
        let frame = Zones::<P>::SHIFT.exact(start);
        if Self::HAS_FAST_PATHS
            && let Some(block) = self.zones().table.first_record(frame)
            && let descriptor = block.descriptor(frame.offset())
            && descriptor.is_sole(client, frames > 1)
            && block.frames_at(frame.offset(), descriptor) == frames
        {
            // SAFETY: that was its only reference.
            self.free_to_cache(block, unsafe { Owned::new(Extent::at(frame, frames), false) });
            return Ok(());
        }
        // SAFETY: the caller's reference is given up.
        unsafe { self.free_any(start, frames, client) }
    }

    /// # Safety
    ///
    /// As for `free`.
    #[inline(never)]
    unsafe fn free_any(&self, start: PhysAddr, frames: usize, client: Client) -> Checked<()> {
        let held = self.zones.find(start, Some(frames), client)?;
        let (block, Head { descriptor, holder, .. }) = (held.block, held.head);
        // Nobody else changes the descriptor of a run that has one holder, and that never moves.
        let may_move = matches!(holder.owner(), Owner::Movable | Owner::Moving);
        let may_change = descriptor.is_wide() || holder.references() > 1 || may_move;
        // SAFETY: only the kernel's runs change, and the caller gives its reference to this one up.
        if may_change && !unsafe { self.release_shared(start, frames) }? {
            return Ok(());
        }
        // SAFETY: that was its last reference.
        let run = unsafe { Owned::new(held.extent(), false) };
        if client == Client::Kernel {
            poison::fill(&self.zones, &run);
        }
        if P::CPU_CACHES && frames == BLOCK && block.role() == Role::Whole {
            self.zones.with_pool(self.zones.zone_of(block.key), |pool| pool.free_block(block, run));
        } else if descriptor == Descriptor::LONG {
            self.zones.free(run);
        } else {
            self.free_to_cache(block, run);
        }
        Ok(())
    }

    /// The fast path of `free`, for one of the kernel's frames. `false` means that nothing happened.
    ///
    /// # Safety
    ///
    /// As for `free`.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) unsafe fn free_frame(&self, start: PhysAddr) -> bool {
        // SAFETY: the caller's reference is given up.
        unsafe {
            self.release_frame(
                start,
                #[inline(always)]
                |block, frame| self.free_to_cache(block, frame),
            )
        }
    }

    /// Gives up a reference to one of the kernel's frames whose descriptor says it all, and passes the frame to `free`
    /// if that was the last. `false` means that nothing happened.
    ///
    /// # Safety
    ///
    /// As for `free`.
    #[cfg_attr(not(debug_assertions), inline(always))]
    unsafe fn release_frame(&self, start: PhysAddr, free: impl FnOnce(BlockRef, Owned)) -> bool {
        let frame = Zones::<P>::SHIFT.exact(start);
        let block = self.zones().table.first_record(frame).filter(|_| Self::HAS_FAST_PATHS);
        let Some(block) = block else { return false };
        let old = block.descriptor(frame.offset());
        if old.is_plain_frame() {
            // SAFETY: that was its only reference. Compaction may be marking it as moving at this very moment, but then
            // finds that mark gone, and keeps the frame from being handed out until it has.
            free(block, unsafe { Owned::new(Extent::at(frame, 1), false) });
            return true;
        }
        old.counted(-1).is_some_and(|new| block.replace::<P>(frame.offset(), old, new))
    }

    /// As `free` for each of the kernel's single frames, with one count for all that share a block. It keeps so many blocks'
    /// counts on the stack. `refuse` hears of each bad free.
    ///
    /// # Safety
    ///
    /// As for `free`, for each frame.
    #[inline]
    pub(crate) unsafe fn free_frames<const PLACES: usize>(
        &self,
        starts: impl Iterator<Item = PhysAddr>,
        refuse: &mut dyn FnMut(Misuse),
    ) {
        let (zones, mut blocks, mut owed) =
            (self.zones(), [None::<BlockRef>; PLACES], [0u16; PLACES]);
        let pay = |block: Option<BlockRef>, owed: &mut u16| {
            if let Some(block) = block.filter(|_| *owed != 0) {
                zones.count_freed(block, core::mem::take(owed).into());
            }
        };
        for start in starts {
            let erase = |block: BlockRef, frame: Owned| {
                // Zones end at round numbers, so their busiest blocks would otherwise share places.
                let number = frame.extent().start.0 / BLOCK;
                let place = (number + number / PLACES * 37) % PLACES;
                block.erase(frame);
                let other = blocks[place].replace(block);
                // Whether a place is empty is as good as random, so that and the test for a clash make one rare branch.
                if (other.is_none_or(|it| !it.is(block))) & (owed[place] != 0) {
                    pay(other, &mut owed[place]);
                }
                owed[place] += 1;
            };
            // SAFETY: the caller's reference is given up by one of the two.
            if let Some(Err(kind)) = unsafe {
                (!self.release_frame(start, erase)).then(|| self.free_any(start, 1, Client::Kernel))
            } {
                // First, since the hook may never return.
                blocks.iter().zip(&mut owed).for_each(|(block, owed)| pay(*block, owed));
                refuse(kind.at(start.get()));
            }
        }
        blocks.iter().zip(&mut owed).for_each(|(block, owed)| pay(*block, owed));
    }
}

/// Reporting.
impl<P: Platform> Allocator<P> {
    /// Counts a misuse that the caller returns as an error, and calls the hook. Returns whether there is one.
    #[cold]
    pub(crate) fn note(&self, misuse: Misuse) -> bool {
        let hook = self.misuses.with(|misuses| {
            misuses.count += 1;
            misuses.hook
        });
        hook.inspect(|hook| hook(misuse)).is_some()
    }

    /// As `note`, for a misuse that the caller cannot return. With no hook, it stops the program.
    #[cold]
    pub(crate) fn report(&self, misuse: Misuse) {
        if !self.note(misuse) {
            misuse.stop();
        }
    }

    pub(crate) fn on_misuse(&self, hook: fn(Misuse)) {
        self.misuses.with(|misuses| misuses.hook = Some(hook));
    }

    pub(crate) fn misuses(&self) -> u64 {
        self.misuses.with(|misuses| misuses.count)
    }
}

/// Building.
impl<P: Platform> Allocator<P> {
    /// Carves what there is only one of.
    ///
    /// # Safety
    ///
    /// With a real carver: this is the first time, and its memory is the metadata's for good.
    pub(crate) unsafe fn carve(&self, carver: &mut Carver, sizes: Singletons) {
        // SAFETY: there are no caches before the first time, and the carver's memory stays theirs.
        unsafe { self.carve_caches(carver, sizes.caches, sizes.cpus) };
        let stock = Stock::carve(carver, sizes.frames);
        if carver.is_real() {
            self.stock.with(|it| *it = stock);
        }
    }

    /// Starts with the memory, hooks and counts of `early`, and keeps the hooks that it does not have.
    ///
    /// # Safety
    ///
    /// This has not started, and nothing else is starting it. `early` has started, and is never used again.
    pub(crate) unsafe fn take_over<Q: Platform>(&self, early: &Allocator<Q>) {
        let Misuses { count, hook } = early.misuses.with(|it| *it);
        self.misuses.with(|it| *it = Misuses { count: it.count + count, hook: hook.or(it.hook) });
        let stock = early.stock.with(|it| *it);
        self.stock.with(|it| *it = stock);
        self.level.inherit(&early.level);
        // SAFETY: the zones, locks and caches are nobody else's now, and have the same layout on every platform.
        unsafe {
            self.zones.take_over(&early.zones);
            if let Some(locks) = early.spare_locks.table() {
                self.spare_locks.attach(NonNull::slice_from_raw_parts(locks.cast(), locks.len()));
                let first = early.first_cache.load(Ordering::Relaxed);
                self.attach_caches(first.cast(), early.cache_size());
            }
        }
    }

    /// # Safety
    ///
    /// `origin` is the new direct map, and `moved` gives the new address of every piece of metadata.
    pub(crate) unsafe fn relocate(&mut self, origin: *mut u8, moved: Moved<'_>) {
        self.stock.with(|it| it.relocate(moved));
        // SAFETY: `&mut self` excludes every other user. Each pointer is relocated once, but for those to descriptors,
        // which the drain drops unread.
        unsafe {
            self.zones.relocate(origin, moved);
            if let Some(locks) = self.spare_locks.table() {
                let first = moved(self.first_cache.load(Ordering::Relaxed).cast());
                self.attach_caches(first.cast(), self.cache_size());
                let first = NonNull::new_unchecked(moved(locks.cast().as_ptr())).cast();
                self.spare_locks.attach(NonNull::slice_from_raw_parts(first, locks.len()));
            }
            for cache in self.caches_in_use() {
                cache.with_own(|cache| cache.claims.iter().for_each(|it| it.relocate(moved)));
            }
        }
        self.drain();
    }
}
