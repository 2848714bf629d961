//! Allocating, freeing and resizing in one range, as a series of short exclusive steps.
//!
//! Each step takes bounded time. Filling, checking and reporting happen between the steps, so
//! never under a lock (invariant 7).
//!
//! The `unsafe fn`s here need a keeper that gives exclusive use of the range. Those that take an
//! address also need that, if a live block begins there, it is the caller's.

use core::alloc::Layout;
use core::cell::Cell;
use core::ops::ControlFlow::{self, Break, Continue};
use core::ptr::NonNull;

use super::chunks::{Chunks, Extent, granules_for};
use super::control::{GRANULE, Range};
use super::poison;
use crate::{Misuse, MisuseKind, ResizeError};

/// The bytes that a block for `layout` really has, in an [`Arena`](super::Arena), a
/// [`Heap`](super::Heap) or a shared pool: its size rounded up to 8, and at least 8.
///
/// Takes constant time; an interrupt handler may call it.
#[must_use]
pub const fn usable_size_for(layout: Layout) -> usize {
    granules_for::<GRANULE>(layout.size()) * GRANULE
}

/// What a range needs from the allocator that it belongs to.
pub(super) trait Keeper {
    /// Runs `step` with exclusive use of the range.
    fn exclusive<R>(&self, step: impl FnOnce() -> R) -> R;

    /// Called inside a step, when a block goes from `old` to `new` granules.
    #[inline(always)]
    fn resized(&self, _old: usize, _new: usize) {}

    /// Called outside any step.
    fn report(&self, misuse: Misuse);
}

pub(super) fn count(events: &Cell<u32>) {
    events.set(events.get().saturating_add(1));
}

impl Range {
    #[inline(always)]
    pub(super) unsafe fn allocate(
        self,
        keeper: &impl Keeper,
        layout: Layout,
    ) -> Option<NonNull<[u8]>> {
        let (len, align) = (granules_for::<GRANULE>(layout.size()), layout.align());
        // SAFETY: the keeper excludes others during each step, and what is taken is the caller's.
        unsafe {
            let start = loop {
                let step = keeper.exclusive(|| {
                    match self.take_parked(len, align).or_else(|| self.take_listed(len, align)) {
                        Some(start) => {
                            self.account(keeper, 0, len);
                            Break(Some(start))
                        }
                        None => self.make_room(),
                    }
                });
                if let Break(start) = step {
                    break start?;
                }
            };
            let chunk = Extent::new(start, start + len);
            self.check_poison(keeper, chunk);
            Some(self.block(chunk))
        }
    }

    /// Merges one parked chunk so that the search can be tried again, or gives up.
    #[cold]
    unsafe fn make_room(self) -> ControlFlow<Option<usize>> {
        // SAFETY: called inside a step.
        unsafe {
            let Some(parked) = self.any_parked() else {
                count(&self.control().failures);
                return Break(None);
            };
            self.unpark(parked);
        }
        Continue(())
    }

    #[inline(always)]
    pub(super) unsafe fn free(
        self,
        keeper: &impl Keeper,
        address: usize,
        size: usize,
    ) -> Result<(), Misuse> {
        // SAFETY: the keeper excludes others during each step; the block is checked before use.
        unsafe {
            self.poison_tail(keeper, address, size, 0);
            let freed = keeper.exclusive(|| {
                let used = self.find(address, Some(size))?;
                self.account(keeper, used.len(), 0);
                self.give(used);
                Ok(())
            });
            self.check_poison(keeper, Extent::new(1, 1));
            freed.map_err(|kind| self.refuse(keeper, kind, address))
        }
    }

    #[inline]
    pub(super) unsafe fn resize_in_place(
        self,
        keeper: &impl Keeper,
        address: usize,
        size: usize,
        new_size: usize,
    ) -> Result<NonNull<[u8]>, ResizeError> {
        let len = granules_for::<GRANULE>(new_size);
        // SAFETY: the keeper excludes others during each step; the block is checked before use.
        unsafe {
            self.poison_tail(keeper, address, size, len);
            let outcome = loop {
                let step = keeper.exclusive(|| match self.find(address, Some(size)) {
                    Ok(used) => self.resize_step(keeper, used, len).map_break(Ok),
                    Err(kind) => Break(Err(kind)),
                });
                if let Break(outcome) = step {
                    break outcome;
                }
            };
            let old = outcome.map_err(|kind| self.refuse(keeper, kind, address))?;
            let old = old.ok_or(ResizeError::NoRoom)?;
            let end = old.start + len;
            self.check_poison(keeper, Extent::new(old.end.min(end), end));
            Ok(self.block(Extent::new(old.start, end)))
        }
    }

    /// Ends with `used` if it was resized. Goes on if a parked chunk was in the way.
    #[inline]
    unsafe fn resize_step(
        self,
        keeper: &impl Keeper,
        used: Extent,
        len: usize,
    ) -> ControlFlow<Option<Extent>> {
        // SAFETY: called inside a step. A listed chunk is never in the way, so a free one that is
        // must be parked.
        unsafe {
            let Err(obstacle) = self.move_end(used, used.start + len) else {
                self.account(keeper, used.len(), len);
                return Break(Some(used));
            };
            if !self.edges().is_free(obstacle) {
                return Break(None);
            }
            self.unpark(obstacle);
        }
        Continue(())
    }

    /// Only asks: a bad address is neither counted nor reported.
    pub(super) unsafe fn usable_size(
        self,
        keeper: &impl Keeper,
        address: usize,
    ) -> Result<usize, Misuse> {
        // SAFETY: the keeper excludes others during the step.
        let used = keeper.exclusive(|| unsafe { self.find(address, None) });
        used.map(|used| used.len() * GRANULE).map_err(|kind| kind.at(address as u64))
    }

    /// The live block at any `address`, if it has the granules that `size` takes.
    #[inline(always)]
    unsafe fn find(self, address: usize, size: Option<usize>) -> Result<Extent, MisuseKind> {
        let offset = address.wrapping_sub(self.address(0));
        let (edges, start) = (self.edges(), offset / GRANULE);
        if start.wrapping_sub(1) >= self.granules() {
            return Err(MisuseKind::Foreign);
        }
        // SAFETY: called inside a step, and the granule is in range.
        unsafe {
            if !offset.is_multiple_of(GRANULE) || !edges.is_used(start) {
                return Err(edges.diagnose(start));
            }
            let used = edges.chunk_at(start);
            match size {
                Some(size) if granules_for::<GRANULE>(size) != used.len() => {
                    Err(MisuseKind::WrongSize)
                }
                _ => Ok(used),
            }
        }
    }

    #[inline(always)]
    unsafe fn account(self, keeper: &impl Keeper, old: usize, new: usize) {
        let control = self.control();
        let used = control.used.get() - old as u32 + new as u32;
        control.used.set(used);
        if new > old && used > control.peak.get() {
            control.peak.set(used);
        }
        keeper.resized(old, new);
    }

    #[inline(always)]
    unsafe fn block(self, chunk: Extent) -> NonNull<[u8]> {
        // SAFETY: the chunk is in the range.
        NonNull::slice_from_raw_parts(unsafe { self.pointer(chunk.start) }, chunk.len() * GRANULE)
    }

    #[cold]
    unsafe fn refuse(self, keeper: &impl Keeper, kind: MisuseKind, address: usize) -> Misuse {
        keeper.exclusive(|| count(&self.control().misuses));
        let misuse = kind.at(address as u64);
        keeper.report(misuse);
        misuse
    }

    /// Fills a block from granule `kept` on, if it is about to pass the checks of a free.
    #[inline(always)]
    unsafe fn poison_tail(self, keeper: &impl Keeper, address: usize, size: usize, kept: usize) {
        // SAFETY: the block is live and the caller's, who is giving up that part of it.
        unsafe {
            if poison::ENABLED
                && let Ok(used) = keeper.exclusive(|| self.find(address, Some(size)))
                && kept < used.len()
            {
                poison::fill(self.pointer(used.start + kept), (used.len() - kept) * GRANULE);
            }
        }
    }

    /// Reports a write to any links that the last step used, or else to the granules just `taken`.
    #[inline(always)]
    unsafe fn check_poison(self, keeper: &impl Keeper, taken: Extent) {
        if !poison::ENABLED {
            return;
        }
        // SAFETY: the granules were free, and so filled, until they became the caller's.
        unsafe {
            let damage = match keeper.exclusive(|| self.control().damage.take()) {
                0 => poison::first_damage(self.pointer(taken.start), taken.len() * GRANULE),
                links => Some(self.base().addr().get() + links as usize),
            };
            if let Some(address) = damage {
                self.refuse(keeper, MisuseKind::WriteAfterFree, address);
            }
        }
    }
}
