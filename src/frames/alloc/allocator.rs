//! The parts of this folder put together: a request goes to the CPU's cache and then to the zones, and a
//! free is checked and goes the same way.

use super::batch::Batch;
use super::cache_tables::list_for;
use super::context::Context;
use super::cpu_cache::CpuCaches;
use super::holders::Holders;
use super::level::Level;
use super::poison;
use super::search::Search;
use super::zones::Zones;
use crate::base::extent::{Extent, Frame};
use crate::frames::meta::{Client, GIANT, Lifetime, Record, State};
use crate::frames::zone::{Allocated, Constraints};
use crate::platform::{Cpus, Platform};
use crate::sync::{Lock, Padded};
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
}

#[repr(C)]
pub(crate) struct Allocator<P> {
    caches: CpuCaches<P>,
    changing: Padded<Changing<P>>,
}

impl<P: Platform> Allocator<P> {
    pub(crate) const fn new() -> Self {
        let changing =
            Changing { level: Level::new(), misuses: Lock::new(Misuses { count: 0, hook: None }) };
        Self { caches: CpuCaches::new(), changing: Padded(changing) }
    }

    #[inline(always)]
    pub(crate) fn zones(&self) -> &Zones<P> {
        self.caches.zones()
    }

    #[inline(always)]
    pub(crate) fn caches(&self) -> &CpuCaches<P> {
        &self.caches
    }

    #[inline(always)]
    pub(crate) fn holders(&self) -> Holders<'_, P> {
        Holders(self.zones())
    }

    pub(crate) fn level(&self) -> &Level<P> {
        &self.changing.level
    }

    /// Serves a request from this CPU's cache if that suits it, and otherwise from the zones.
    #[cfg_attr(all(target_pointer_width = "64", not(debug_assertions)), inline(always))]
    pub(crate) fn alloc(&self, context: &Context, search: Search) -> Option<Allocated> {
        let Context { wanted, lifetime, holder, capabilities, node, only_that_node, .. } = context;
        if let Some(holder) = holder
            && capabilities.is_empty()
            && !only_that_node
            && *node == P::Cpus::node()
            && let Some(found) = self.alloc_in_cache(wanted, *lifetime, *holder)
        {
            return Some(found);
        }
        self.alloc_in_zones(context, search)
    }

    /// Serves a request from this CPU's cache, after a refill if need be.
    #[inline(always)]
    fn alloc_in_cache(
        &self,
        wanted: &Constraints,
        lifetime: Lifetime,
        holder: Record,
    ) -> Option<Allocated> {
        let list = list_for(wanted.frames, lifetime)
            .filter(|_| P::CPU_CACHES && wanted.align <= wanted.frames)?;
        let (found, taken) = self.caches.refill_and_alloc(list, wanted, lifetime, holder)?;
        if taken > 0 {
            self.note_allocated(taken);
        }
        found
    }

    /// The first places that `alloc` would try, for a run with no constraint but its alignment. The other
    /// constraints are constants here, so their checks fold away.
    #[inline(always)]
    pub(crate) fn alloc_plain(
        &self,
        frames: u64,
        align: u64,
        lifetime: Lifetime,
        holder: Record,
    ) -> Option<PhysAddr> {
        let wanted = || Constraints { align, ..Constraints::anywhere(frames) };
        if frames > 1
            && let Some((start, _)) =
                self.caches.alloc(frames, lifetime, holder, |it| it.0 & (align - 1) == 0)
        {
            return Some(start);
        }
        let found = self.alloc_in_cache(&wanted(), lifetime, holder).or_else(
            #[inline(always)]
            || {
                let zone =
                    self.zones().best_zone(P::Cpus::node(), frames).filter(|_| frames <= GIANT)?;
                let found = zone.with_pool(
                    #[inline(always)]
                    |pool| {
                        (zone.counts().spare(false) >= frames).then_some(())?;
                        pool.alloc_inline(&wanted(), lifetime, Some(holder))
                    },
                );
                found.inspect(|_| self.note_allocated(frames))
            },
        );
        found.map(|it| Zones::<P>::SHIFT.address(it.start))
    }

    #[inline(never)]
    pub(crate) fn alloc_in_zones(&self, context: &Context, search: Search) -> Option<Allocated> {
        search.run(self.zones(), context).inspect(|_| self.note_allocated(context.wanted.frames))
    }

    /// Follows whatever takes frames from a pool for a request.
    #[inline]
    pub(crate) fn note_allocated(&self, frames: u64) {
        self.level().note_allocated(self.zones(), frames);
    }

    /// Checks a free and gives up one reference, and frees the run if that was the last. It reports nothing.
    ///
    /// # Safety
    ///
    /// If `client` holds such a run, the caller has a reference to it, and has finished with it.
    #[inline(never)]
    pub(crate) unsafe fn free(
        &self,
        start: PhysAddr,
        frames: u64,
        client: Client,
    ) -> Result<(), MisuseKind> {
        let held = self.holders().find(start, Some(frames), client)?;
        if let Some(last) = Holders::<P>::release(held, client)? {
            let run = Extent::at(Zones::<P>::SHIFT.floor(start), frames);
            if client == Client::Kernel {
                // SAFETY: that was the last reference.
                unsafe { poison::fill(self.zones(), run) };
            }
            self.caches().free(run, last.state().lifetime());
        }
        Ok(())
    }

    /// The fast path of a free of a huge page or another long run, which has one holder and never moves.
    /// `false` means that nothing happened, and the caller must call `free`.
    #[inline(never)]
    pub(crate) fn free_long(&self, start: PhysAddr, frames: u64) -> bool {
        let frame = Zones::<P>::SHIFT.exact(start);
        if let Some(section) = self.zones().likely_section(frame).filter(|it| it.contains(frame))
            && let Some(held) = section.held_at(frame)
            && held.record.is(Record::single(State::Unmovable).for_long_run())
            && held.frames == frames
            && frames <= GIANT.min(section.extent().end - frame)
        {
            held.descriptor.set(Record::NONE);
            self.zones().with_pool(section, |pool| pool.free(section, Extent::at(frame, frames)));
            return true;
        }
        false
    }

    /// Gives up a reference to each of the kernel's single frames, and frees them to their pools in batches.
    /// Any that is not quick to find and plainly held goes to `otherwise`.
    #[inline(always)]
    pub(crate) fn free_singles(
        &self,
        mut starts: impl Iterator<Item = PhysAddr>,
        otherwise: &mut dyn FnMut(PhysAddr),
    ) {
        let mut frames = [Frame(0); 128];
        loop {
            let (mut count, mut other) = (0, None);
            while count < frames.len()
                && other.is_none()
                && let Some(start) = starts.next()
            {
                match self.holders().release_single(start) {
                    Some(was_last) => {
                        (frames[count], count) =
                            (Zones::<P>::SHIFT.floor(start), count + usize::from(was_last))
                    }
                    None => other = Some(start),
                }
            }
            Batch { runs: &mut frames[..count], start_of: |it: &Frame| *it, frames: 1 }
                .free(self.zones(), true);
            // Only now, since the misuse hook may never return.
            match other {
                Some(start) => otherwise(start),
                None if count < frames.len() => return,
                None => {}
            }
        }
    }

    /// Reports a write to frames that were free until now, if the `poison` feature finds one.
    ///
    /// # Safety
    ///
    /// The run has just been allocated, and has not been handed out.
    #[inline(always)]
    pub(crate) unsafe fn check_poison(&self, run: Extent) {
        // SAFETY: the caller's promise.
        if let Some(address) = unsafe { poison::check(self.zones(), run) } {
            self.report(MisuseKind::WriteAfterFree.at(address.get()));
        }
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

    /// # Safety
    ///
    /// `origin` is the new direct map, and `moved` gives the new address of every piece of metadata.
    pub(crate) unsafe fn relocate(&mut self, origin: *mut u8, moved: &dyn Fn(*mut u8) -> *mut u8) {
        // SAFETY: the caller's promise.
        unsafe { self.caches.relocate(origin, moved) };
    }
}
