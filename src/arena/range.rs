//! Allocating, freeing and resizing in one range, as a series of short exclusive steps.
//!
//! Each step takes bounded time, whatever the size of the range. Copying, filling, checking and
//! reporting happen between the steps, so never under a lock (invariant 7).
//!
//! The `unsafe fn`s here need a keeper that gives exclusive use of the range. Those that take a place
//! need it to be among the granules, and that, if a live block begins there, it is the caller's.

use core::alloc::Layout;
use core::cell::Cell;
use core::ops::ControlFlow::{Break, Continue};
use core::ptr::NonNull;

use super::blocks::Growth;
use super::control::{Range, round_up};
use super::place::{Extent, GRANULE, Place};
use super::words;
use crate::base::poison;
use crate::{MisuseKind, ResizeError};

/// The words of marks that one step reads, when it looks for the block around an address.
const WORDS_A_STEP: usize = 16;

/// The bytes that a block for `layout` really has, in an [`Arena`](super::Arena), a
/// [`Heap`](super::Heap) or a shared pool: its size rounded up to 8, and at least 8. A bank
/// [with a cache line](super::Bank::with_cache_line) rounds up further.
///
/// Takes constant time; an interrupt handler may call it.
#[must_use]
pub const fn usable_size_for(layout: Layout) -> usize {
    round_up(layout.size(), GRANULE - 1)
}

/// What a range needs from the allocator that it belongs to.
pub(super) trait Keeper {
    /// Runs `step` with exclusive use of the range.
    fn exclusive<R>(&self, step: impl FnOnce() -> R) -> R;

    /// The bytes that a block of `size` takes in `range`.
    fn round(&self, range: Range, size: usize) -> usize;

    /// Called inside a step, when `size` bytes have been taken.
    #[inline(always)]
    fn charge(&self, _size: usize) {}

    /// Called inside a step, when `size` bytes have been given back.
    #[inline(always)]
    fn uncharge(&self, _size: usize) {}

    /// Called outside any step.
    fn report(&self, kind: MisuseKind, address: usize);
}

/// Why [`Range::resize_block`] left a block as it was. A misuse has been reported.
pub(super) enum Unchanged {
    NoRoom,
    Misuse(MisuseKind),
}

impl Unchanged {
    #[inline(always)]
    pub(super) fn at(self, address: usize) -> ResizeError {
        match self {
            Self::NoRoom => ResizeError::NoRoom,
            Self::Misuse(kind) => kind.at(address as u64).into(),
        }
    }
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
        let size = keeper.round(self, layout.size());
        // SAFETY: the keeper excludes others during each step, and what is taken is the caller's.
        unsafe {
            if layout.align() <= GRANULE && !poison::ENABLED {
                let taken = keeper.exclusive(
                    #[inline(always)]
                    || {
                        let start = Some(self.take(size)).filter(|&start| start != Place::NONE)?;
                        keeper.charge(size);
                        Some(start)
                    },
                );
                if let Some(start) = taken {
                    return Some(self.block(start, size));
                }
            }
            let start = self.search(keeper, size, layout.align())?;
            Some(self.block(start, size))
        }
    }

    /// Tries one bin in each step, and counts a failure.
    #[inline(never)]
    unsafe fn search(self, keeper: &impl Keeper, size: usize, align: usize) -> Option<Place> {
        let mut from = self.geometry().bin(size.min(self.extent().size()));
        // SAFETY: the keeper excludes others during each step, and what is taken is the caller's.
        unsafe {
            loop {
                let step = keeper.exclusive(|| {
                    let step = self.try_bin(from, size, align);
                    match step {
                        Break(Some(_)) => keeper.charge(size),
                        Break(None) => count(&self.control().failures),
                        Continue(_) => {}
                    }
                    step
                });
                match step {
                    Continue(next) => from = next,
                    Break(start) => {
                        self.check_poison(keeper, start.map(|start| Extent::at(start, size)));
                        return start;
                    }
                }
            }
        }
    }

    #[inline(always)]
    pub(super) unsafe fn free(
        self,
        keeper: &impl Keeper,
        start: Place,
        size: usize,
    ) -> Result<(), MisuseKind> {
        let block = Extent::at(start, keeper.round(self, size));
        // SAFETY: the keeper excludes others during each step; the block is checked before use.
        unsafe {
            self.poison_tail(keeper, block, 0);
            let freed = keeper.exclusive(
                #[inline(always)]
                || {
                    let freed = self.give(start, block.size());
                    if freed {
                        keeper.uncharge(block.size());
                    }
                    freed
                },
            );
            if !freed {
                return Err(self.refuse(keeper, start));
            }
            self.check_poison(keeper, None);
        }
        Ok(())
    }

    /// Resizes the block of `size` at `start` out of its free neighbours, and moves its contents down
    /// if need be.
    #[inline(always)]
    pub(super) unsafe fn resize_block(
        self,
        keeper: &impl Keeper,
        start: Place,
        size: usize,
        new_size: usize,
        growth: Growth,
    ) -> Result<NonNull<[u8]>, Unchanged> {
        let old = Extent::at(start, keeper.round(self, size));
        // Only a size that no range can serve wraps to 0.
        let size = keeper.round(self, new_size).checked_sub(1).map_or(usize::MAX, |last| last + 1);
        // SAFETY: the keeper excludes others during each step; the block is checked before use.
        unsafe {
            self.poison_tail(keeper, old, size);
            let step = keeper.exclusive(|| {
                (self.block_at(start) == Some(old)).then(|| {
                    self.resize(old, size, growth).inspect(|_| {
                        keeper.uncharge(old.size());
                        keeper.charge(size);
                    })
                })
            });
            let Some(resized) = step else {
                return Err(Unchanged::Misuse(self.refuse(keeper, start)));
            };
            self.check_poison(keeper, resized.map(|new| Extent::new(new, start)));
            let new = Extent::at(resized.ok_or(Unchanged::NoRoom)?, size);
            self.check_poison(keeper, Some(Extent::new(old.end.min(new.end), new.end)));
            if new.start != start {
                words::copy(self.pointer(start), self.pointer(new.start), old.size());
            }
            Ok(self.block(new.start, size))
        }
    }

    /// Only asks: a bad place is neither counted nor reported.
    #[inline(always)]
    pub(super) unsafe fn usable_size(
        self,
        keeper: &impl Keeper,
        start: Place,
    ) -> Result<usize, MisuseKind> {
        // SAFETY: the caller's promise.
        unsafe {
            let block = keeper.exclusive(|| self.block_at(start));
            block.map(Extent::size).ok_or_else(|| self.diagnose(keeper, start))
        }
    }

    /// Why a free at `place` was refused. Looks back for the nearest block, a few words in each step.
    /// Other blocks may come and go meanwhile, but not one that holds `place` all the while.
    #[inline(never)]
    unsafe fn diagnose(self, keeper: &impl Keeper, place: Place) -> MisuseKind {
        let mut near = place;
        loop {
            let step = keeper.exclusive(|| {
                for _ in 0..WORDS_A_STEP {
                    // SAFETY: this is inside a step, and `near` is among the granules.
                    match unsafe { self.marks().start_near(near) } {
                        Ok(start) if start == place => return Some(MisuseKind::WrongSize),
                        // SAFETY: a block begins there.
                        Ok(start) if place < unsafe { self.marks().end_of(start) } => {
                            return Some(MisuseKind::Interior);
                        }
                        Err(earlier) if self.extent().contains(earlier) => near = earlier,
                        _ => return Some(MisuseKind::Double),
                    }
                }
                None
            });
            if let Some(kind) = step {
                return kind;
            }
        }
    }

    /// Names, counts and reports the bad free or resize at `place`.
    #[cold]
    #[inline(never)]
    pub(super) unsafe fn refuse(self, keeper: &impl Keeper, place: Place) -> MisuseKind {
        // SAFETY: the caller's promise.
        let kind = unsafe { self.diagnose(keeper, place) };
        // SAFETY: likewise.
        unsafe { self.report(keeper, kind, self.address(place)) };
        kind
    }

    #[inline(always)]
    pub(super) unsafe fn report(self, keeper: &impl Keeper, kind: MisuseKind, address: usize) {
        keeper.exclusive(|| count(&self.control().misuses));
        keeper.report(kind, address);
    }

    #[inline(always)]
    unsafe fn block(self, start: Place, size: usize) -> NonNull<[u8]> {
        // SAFETY: the block is in the range.
        NonNull::slice_from_raw_parts(unsafe { self.pointer(start) }, size)
    }

    /// Fills `block` after its first `kept` bytes, if it is about to pass the checks of a free.
    #[inline(always)]
    unsafe fn poison_tail(self, keeper: &impl Keeper, block: Extent, kept: usize) {
        // SAFETY: the block is live and the caller's, who is giving up that part of it.
        unsafe {
            if poison::ENABLED
                && kept < block.size()
                && keeper.exclusive(|| self.block_at(block.start)) == Some(block)
            {
                poison::fill(self.pointer(block.start + kept), block.size() - kept);
            }
        }
    }

    /// Reports a write to any chunk that the last step vetted, or else to the bytes just `taken`.
    #[inline(always)]
    unsafe fn check_poison(self, keeper: &impl Keeper, taken: Option<Extent>) {
        if !poison::ENABLED {
            return;
        }
        // SAFETY: the bytes were free, and so filled, until they became the caller's.
        unsafe {
            let damage = match keeper.exclusive(|| self.control().damage.take()) {
                0 => taken.and_then(|it| poison::first_damage(self.pointer(it.start), it.size())),
                chunk => Some(self.address(Place(chunk as usize))),
            };
            if let Some(address) = damage {
                self.report(keeper, MisuseKind::WriteAfterFree, address);
            }
        }
    }
}
