//! The parts of this folder put together: a request goes to the CPU's cache and then to the zones, and a
//! free is checked and goes the same way.

use super::cache_tables::CacheTables;
use super::context::Context;
use super::cpu_cache::CpuCaches;
use super::holders::Holders;
use super::level::Level;
use super::search::Search;
use super::zones::Zones;
use crate::base::extent::Extent;
use crate::base::unwind::Finally;
use crate::frames::meta::Client;
use crate::frames::zone::Allocated;
use crate::platform::{Cpus, Platform};
use crate::sync::{AtomicUsize, Lock, Ordering, Padded};
use crate::{Misuse, MisuseKind, PhysAddr};

#[derive(Clone, Copy)]
struct Misuses {
    count: u64,
    hook: Option<fn(Misuse)>,
}

/// What is written while the allocator runs, kept away from what every call reads.
struct Changing<P> {
    level: Level<P>,
    misuses: Lock<Misuses, P>,
    /// Guards changes to `searchers`.
    drains: Lock<(), P>,
    searchers: AtomicUsize,
}

#[repr(C)]
pub(crate) struct Allocator<P> {
    tables: CacheTables<P>,
    zones: Zones<P>,
    changing: Padded<Changing<P>>,
}

impl<P: Platform> Allocator<P> {
    pub(crate) const fn new() -> Self {
        let changing = Changing {
            level: Level::new(),
            misuses: Lock::new(Misuses { count: 0, hook: None }),
            drains: Lock::new(()),
            searchers: AtomicUsize::new(0),
        };
        Self { tables: CacheTables::new(), zones: Zones::new(), changing: Padded(changing) }
    }

    #[inline(always)]
    pub(crate) fn zones(&self) -> &Zones<P> {
        &self.zones
    }

    pub(crate) fn cache_tables(&self) -> &CacheTables<P> {
        &self.tables
    }

    #[inline(always)]
    pub(crate) fn caches(&self) -> CpuCaches<'_, P> {
        // SAFETY: both are this allocator's, and change hands only together.
        unsafe { CpuCaches::new(&self.zones, &self.tables, &self.changing.searchers) }
    }

    #[inline(always)]
    pub(crate) fn holders(&self) -> Holders<'_, P> {
        Holders(&self.zones)
    }

    pub(crate) fn level(&self) -> &Level<P> {
        &self.changing.level
    }

    /// Serves a request from this CPU's cache if that suits it, and otherwise from the zones.
    pub(crate) fn alloc(&self, context: &Context, search: Search) -> Option<Allocated> {
        let is_local = context.capabilities.is_empty()
            && !context.only_that_node
            && context.node == P::Cpus::node();
        let holder =
            context.holder.filter(|_| is_local && context.wanted.align <= context.wanted.frames);
        if let Some((found, taken)) = holder
            .and_then(|it| self.caches().refill_and_alloc(&context.wanted, context.lifetime, it))
        {
            if taken > 0 {
                self.note_allocated(taken);
            }
            if found.is_some() {
                return found;
            }
        }
        self.alloc_in_zones(context, search)
    }

    #[inline(never)]
    pub(crate) fn alloc_in_zones(&self, context: &Context, search: Search) -> Option<Allocated> {
        search.run(&self.zones, context).inspect(|_| self.note_allocated(context.wanted.frames))
    }

    /// Follows whatever takes frames from a pool for a request.
    #[inline]
    pub(crate) fn note_allocated(&self, frames: u64) {
        self.level().note_allocated(&self.zones, frames);
    }

    /// Checks a free and gives up one reference, and frees the run if that was the last. It reports nothing.
    #[inline]
    pub(crate) fn free(
        &self,
        start: PhysAddr,
        frames: u64,
        client: Client,
    ) -> Result<(), MisuseKind> {
        let held = self.holders().find(start, Some(frames), client)?;
        if let Some(last) = Holders::<P>::release(held, client)? {
            self.caches()
                .free(Extent::at(Zones::<P>::SHIFT.floor(start), frames), last.state().lifetime());
        }
        Ok(())
    }

    /// Runs `work` while every free frame is in a pool.
    pub(crate) fn with_caches_drained<R>(&self, work: impl FnOnce() -> R) -> R {
        // Whoever locks a cache after the drain has, sees the count and leaves that cache empty.
        self.count_searchers(1);
        let _done = Finally(|| self.count_searchers(-1));
        self.caches().drain();
        work()
    }

    fn count_searchers(&self, change: isize) {
        let Changing { drains, searchers, .. } = &*self.changing;
        drains.with(|()| {
            searchers.store(
                searchers.load(Ordering::Relaxed).wrapping_add_signed(change),
                Ordering::Relaxed,
            )
        });
    }

    /// Whether some request has drained the caches, and is searching.
    #[inline]
    pub(crate) fn is_short(&self) -> bool {
        self.changing.searchers.load(Ordering::Relaxed) != 0
    }

    /// Counts a misuse, and calls the hook.
    #[cold]
    pub(crate) fn report(&self, misuse: Misuse) {
        let hook = self.changing.misuses.with(|misuses| {
            misuses.count += 1;
            misuses.hook
        });
        hook.inspect(|hook| hook(misuse));
    }

    pub(crate) fn on_misuse(&self, hook: fn(Misuse)) {
        self.changing.misuses.with(|misuses| misuses.hook = Some(hook));
    }

    pub(crate) fn misuses(&self) -> u64 {
        self.changing.misuses.with(|misuses| misuses.count)
    }

    /// Takes the hooks and counts of `early`, and keeps the hooks that it does not have.
    pub(crate) fn inherit<Q: Platform>(&self, early: &Allocator<Q>) {
        let Misuses { count, hook } = early.changing.misuses.with(|it| *it);
        self.changing
            .misuses
            .with(|it| *it = Misuses { count: it.count + count, hook: hook.or(it.hook) });
        self.level().inherit(early.level());
    }

    /// Starts with these zones and caches.
    ///
    /// # Safety
    ///
    /// This has not started, and nothing else is starting it. The caches are those of the zones, and
    /// neither is ever used again.
    pub(crate) unsafe fn take_over<Q: Platform>(&self, zones: &Zones<Q>, tables: &CacheTables<Q>) {
        self.zones.set_distances(zones.distances());
        // SAFETY: the caller's promise.
        unsafe {
            self.zones.take_over(zones);
            self.tables.take_over(tables, None);
        }
    }

    /// # Safety
    ///
    /// `origin` is the new direct map, and `moved` gives the new address of every piece of metadata.
    pub(crate) unsafe fn relocate(&mut self, origin: *mut u8, moved: &dyn Fn(*mut u8) -> *mut u8) {
        // SAFETY: the caller's promise, and the caches are drained at once.
        unsafe {
            self.zones.metadata_mut().relocate(origin, moved);
            self.tables.take_over(&self.tables, Some(moved));
        }
        self.caches().drain();
    }
}
