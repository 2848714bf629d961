//! The parts of this folder put together: a request goes to the CPU's cache and then to the zones, and a
//! free is checked and goes the same way.

use super::Context;
use super::cache::CacheSize;
use super::caches::Caches;
use super::holders::Checked;
use super::level::Level;
use super::poison;
use super::search::Search;
use super::side_tables::Stock;
use super::zones::Zones;
use crate::base::carver::Carver;
use crate::base::extent::{Extent, Frame};
use crate::frames::meta::{
    BLOCK, BlockRef, Client, Descriptor, Holder, Lifetime, Moved, Owned, Role,
};
use crate::frames::zone::Constraints;
use crate::platform::{Cpus, Platform};
use crate::sync::{Lock, Padded};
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

/// What is written while the allocator runs, kept away from what every call reads.
struct Changing<P> {
    level: Level<P>,
    misuses: Lock<Misuses, P>,
    stock: Lock<Stock, P>,
    /// How often `Inspect::mark` has been called.
    #[cfg(feature = "debug")]
    marks: crate::sync::AtomicU32,
}

#[repr(C)]
pub(crate) struct Allocator<P> {
    caches: Caches<P>,
    changing: Padded<Changing<P>>,
}

impl<P: Platform> Allocator<P> {
    pub(crate) const fn new() -> Self {
        let (misuses, stock) =
            (Lock::new(Misuses { count: 0, hook: None }), Lock::new(Stock::EMPTY));
        Self {
            caches: Caches::new(),
            changing: Padded(Changing {
                level: Level::new(),
                misuses,
                stock,
                #[cfg(feature = "debug")]
                marks: crate::sync::AtomicU32::new(0),
            }),
        }
    }

    #[inline(always)]
    pub(crate) fn zones(&self) -> &Zones<P> {
        self.caches.zones()
    }

    #[inline(always)]
    pub(crate) fn caches(&self) -> &Caches<P> {
        &self.caches
    }

    pub(crate) fn level(&self) -> &Level<P> {
        &self.changing.level
    }

    pub(super) fn stock(&self) -> &Lock<Stock, P> {
        &self.changing.stock
    }

    #[cfg(feature = "debug")]
    pub(super) fn marks(&self) -> &crate::sync::AtomicU32 {
        &self.changing.marks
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
        let Context { wanted, lifetime, capabilities, node, only_that_node, .. } = context;
        let (zones, mut has_claimed) = (self.zones(), false);
        let reach = |ceiling: Frame| ceiling.min(zones.extent().end);
        let is_near = *node == P::Cpus::node() && !only_that_node && capabilities.is_empty();
        (is_near && reach(wanted.ceiling) == reach(zones.default_ceiling(*lifetime)))
            .then_some(())?;
        self.level().look(zones);
        let run = self.caches.alloc(context, &mut has_claimed)?;
        if has_claimed {
            self.note_allocated();
        }
        Some(run)
    }

    #[inline(never)]
    pub(crate) fn alloc_in_zones(&self, context: &Context, search: Search) -> Option<Owned> {
        self.level().look(self.zones());
        search.run(self.zones(), context).inspect(|_| self.note_allocated())
    }

    /// The fast path for one whole block that may lie wherever its lifetime's usually do.
    #[cfg_attr(all(target_pointer_width = "64", not(debug_assertions)), inline(always))]
    pub(crate) fn alloc_block(&self, lifetime: Lifetime, holder: Holder) -> Option<Owned> {
        let (zones, node) = (self.zones(), P::Cpus::node());
        let ceiling = zones.default_ceiling(lifetime);
        let zone = zones.near(node, ceiling).find(|it| it.counts().spare(false) >= BLOCK);
        let zone = zone.filter(|it| it.extent().end <= ceiling)?;
        self.level().look(zones);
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
        self.level().look(self.zones());
        self.zones().alloc_exact(extent, context).inspect(|_| self.note_allocated())
    }

    /// Follows whatever takes frames off a zone's count for a request.
    #[inline(never)]
    pub(crate) fn note_allocated(&self) {
        self.level().note_allocated(self.zones());
    }

    /// Reports a write to frames that were free until now, if poison shows one.
    #[inline(always)]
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
        if Caches::<P>::HAS_FAST_PATHS
            && let Some(block) = self.zones().table.first_record(frame)
            && let descriptor = block.descriptor(frame.offset())
            && descriptor.is_sole(client, frames > 1)
            && block.frames_at(frame.offset(), descriptor) == frames
        {
            // SAFETY: that was its only reference.
            self.caches.free(block, unsafe { Owned::new(Extent::at(frame, frames), false) });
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
        // SAFETY: the caller's reference is given up.
        if let Some((held, run)) = unsafe { self.release(start, frames, client) }? {
            if client == Client::Kernel {
                poison::fill(self.zones(), &run);
            }
            if P::CPU_CACHES && frames == BLOCK && held.block.role() == Role::Whole {
                let (zones, block) = (self.zones(), held.block);
                zones.with_pool(zones.zone_of(block.key), |pool| pool.free_block(block, run))
            } else if held.head.descriptor == Descriptor::LONG {
                self.zones().free(run)
            } else {
                self.caches.free(held.block, run)
            }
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
                |block, frame| self.caches.free(block, frame),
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
        let block = self.zones().table.first_record(frame).filter(|_| Caches::<P>::HAS_FAST_PATHS);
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

    /// As `free` for each of the kernel's single frames, with one count for all that share a block. `refuse` hears of
    /// each bad free.
    ///
    /// # Safety
    ///
    /// As for `free`, for each frame.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) unsafe fn free_frames(
        &self,
        starts: impl Iterator<Item = PhysAddr>,
        refuse: &mut dyn FnMut(Misuse),
    ) {
        const PLACES: usize = 256;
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
        let hook = self.changing.misuses.with(|misuses| {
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
        self.changing.misuses.with(|misuses| misuses.hook = Some(hook));
    }

    pub(crate) fn misuses(&self) -> u64 {
        self.changing.misuses.with(|misuses| misuses.count)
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
        // SAFETY: the memory is as the caller says.
        unsafe { self.caches.carve(carver, sizes.caches, sizes.cpus) };
        let stock = Stock::carve(carver, sizes.frames);
        if carver.is_real() {
            self.stock().with(|it| *it = stock);
        }
    }

    /// Starts with the memory, hooks and counts of `early`, and keeps the hooks that it does not have.
    ///
    /// # Safety
    ///
    /// This has not started, and nothing else is starting it. `early` has started, and is never used again.
    pub(crate) unsafe fn take_over<Q: Platform>(&self, early: &Allocator<Q>) {
        let (Misuses { count, hook }, stock) =
            (early.changing.misuses.with(|it| *it), early.stock().with(|it| *it));
        self.changing
            .misuses
            .with(|it| *it = Misuses { count: it.count + count, hook: hook.or(it.hook) });
        self.stock().with(|it| *it = stock);
        self.level().inherit(early.level());
        // SAFETY: the caches are in the states that the caller names.
        unsafe { self.caches.take_over(&early.caches) };
    }

    /// # Safety
    ///
    /// `origin` is the new direct map, and `moved` gives the new address of every piece of metadata.
    pub(crate) unsafe fn relocate(&mut self, origin: *mut u8, moved: Moved<'_>) {
        self.stock().with(|it| it.relocate(moved));
        // SAFETY: both are as the caller says.
        unsafe { self.caches.relocate(origin, moved) };
    }
}
