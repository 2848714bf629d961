//! Allocating, freeing and resizing in one range, as a series of short exclusive steps.
//!
//! Each step takes bounded time, whatever the size of the range. Copying, filling, checking and
//! reporting happen between the steps, so never under a lock (invariant 7).
//!
//! The `unsafe fn`s here need a keeper that gives exclusive use of the range. Those that take a place
//! need it to be among the granules, and that, if a live block begins there, it is the caller's.

use core::alloc::Layout;
use core::cell::Cell;
use core::ptr::NonNull;

use super::blocks::{Cursor, Growth, Probe, Stuck};
use super::control::{Range, round_up};
use super::place::{Extent, GRANULE, Place};
use super::words;
use crate::base::poison;
use crate::{Misuse, MisuseKind, ResizeError};

/// The words of marks that one step reads, when it looks for the block around an address.
const WORDS_A_STEP: usize = 16;

/// The bytes that a block for `layout` really has, in an [`Arena`](super::Arena), a
/// [`Heap`](super::Heap) or a shared pool: its size rounded up to 8, and at least 8. A bank
/// [with a cache line](super::Bank::with_cache_line) rounds up further. With the `debug` feature it is the
/// size itself, since that is where the red zone of a heap's block begins.
///
/// Takes constant time; an interrupt handler may call it.
#[must_use]
pub const fn usable_size_for(layout: Layout) -> usize {
    if cfg!(feature = "debug") { layout.size() } else { round_up(layout.size(), GRANULE - 1) }
}

/// What a range needs from the allocator that it belongs to.
pub(super) trait Keeper {
    /// Runs `step` with exclusive use of the range.
    fn exclusive<R>(&self, step: impl FnOnce() -> R) -> R;

    /// The bytes that a block of `size` takes in `range`.
    fn round(&self, range: Range, size: usize) -> usize;

    /// Called inside a step, when the bytes in use in `range` have changed, by a wrapping amount.
    #[inline(always)]
    fn charge(&self, _range: Range, _change: usize) {}

    /// As [`Range::repair`]. A keeper whose next `report` stops the program may do nothing.
    ///
    /// # Safety
    ///
    /// Called inside a step.
    unsafe fn repair(&self, range: Range, suspect: Place) -> Place;

    /// Tells the hook of a misuse that the call cannot return, or stops the program if there is none.
    /// Called outside any step.
    fn report(&self, kind: MisuseKind, address: usize);

    /// Moves the contents of a block that has grown down. Called outside any step.
    ///
    /// # Safety
    ///
    /// The caller's block begins at `to`, and covers `from`.
    #[inline(always)]
    unsafe fn move_down(&self, range: Range, from: Extent, to: Place) {
        // SAFETY: both lie in that block, and are made of granules.
        unsafe { words::copy(range.pointer(from.start), range.pointer(to), from.size()) }
    }
}

/// Why [`Range::resize_block`] left a block as it was. A misuse has been counted in the range.
pub(super) enum Unchanged {
    NoRoom,
    Misuse(MisuseKind),
}

impl Unchanged {
    #[inline(always)]
    pub(super) fn into_error(self, refuse: impl FnOnce(MisuseKind) -> Misuse) -> ResizeError {
        match self {
            Self::NoRoom => ResizeError::NoRoom,
            Self::Misuse(kind) => refuse(kind).into(),
        }
    }
}

pub(super) fn count(events: &Cell<u32>) {
    if let Some(more) = events.get().checked_add(1) {
        events.set(more);
    }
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
                        keeper.charge(self, size);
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

    /// Tries one chunk in each step: the first of each bin that may do, and then all of them. Counts a failure.
    #[inline(never)]
    unsafe fn search(self, keeper: &impl Keeper, size: usize, align: usize) -> Option<Place> {
        let own = self.geometry().bin(size.min(self.extent().size()));
        let (mut cursor, mut thorough) = (Cursor::at(own), false);
        // SAFETY: the keeper excludes others during each step, and what is taken is the caller's.
        unsafe {
            loop {
                let probe = keeper.exclusive(
                    #[inline(always)]
                    || {
                        let probe = self.probe(&mut cursor, thorough, size, align);
                        match probe {
                            Probe::Taken(_) => keeper.charge(self, size),
                            Probe::Exhausted if thorough => count(&self.control().failures),
                            _ => {}
                        }
                        probe
                    },
                );
                match probe {
                    Probe::Taken(start) => {
                        self.check_poison(keeper, Extent::at(start, size));
                        return Some(start);
                    }
                    Probe::Passed => continue,
                    Probe::Exhausted if thorough => return None,
                    Probe::Exhausted => thorough = true,
                    Probe::Damaged(suspect) => self.recover(keeper, suspect),
                }
                cursor = Cursor::at(own);
            }
        }
    }

    /// A refusal is counted in the range, and left to the caller to report.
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
            while !keeper.exclusive(
                #[inline(always)]
                || {
                    let freed = self.give(start, block.size());
                    if freed {
                        keeper.charge(self, block.size().wrapping_neg());
                    }
                    freed
                },
            ) {
                self.refuse_or_recover(keeper, block)?;
            }
        }
        Ok(())
    }

    /// Resizes the block of `size` at `start` out of its free neighbours, and moves its contents down
    /// if need be.
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    #[cfg_attr(not(target_pointer_width = "64"), inline(never))]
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
            let new = loop {
                let step = keeper.exclusive(
                    #[inline(always)]
                    || {
                        (self.block_at(start) == Some(old)).then(|| {
                            let resized = self.resize(old, size, growth);
                            resized.inspect(|_| keeper.charge(self, size.wrapping_sub(old.size())))
                        })
                    },
                );
                match step {
                    Some(Ok(new)) => break Extent::at(new, size),
                    Some(Err(Stuck::NoRoom)) => return Err(Unchanged::NoRoom),
                    _ => self.refuse_or_recover(keeper, old).map_err(Unchanged::Misuse)?,
                }
            };
            self.check_poison(keeper, Extent::new(new.start, start));
            self.check_poison(keeper, Extent::new(old.end.min(new.end), new.end));
            if new.start != start {
                keeper.move_down(self, old, new.start);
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
        // SAFETY: `keeper` keeps this range, and each step has it exclusively.
        unsafe {
            let block = keeper.exclusive(|| self.block_at(start));
            block.map(Extent::size).ok_or_else(|| self.diagnose(keeper, start))
        }
    }

    /// Why no block begins at `place`. Looks back for the nearest block, a few words in each step.
    /// Other blocks may come and go meanwhile, but not one that holds `place` all the while.
    #[inline(never)]
    unsafe fn diagnose(self, keeper: &impl Keeper, place: Place) -> MisuseKind {
        let mut near = place;
        loop {
            let step = keeper.exclusive(|| {
                for _ in 0..WORDS_A_STEP {
                    // SAFETY: this is inside a step, and `near` is among the granules.
                    match unsafe { self.marks().start_near(near) } {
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

    /// After a step on `block` failed: names and counts the misuse. If the block is live, a free chunk
    /// beside it was at fault, and the step can now be tried again.
    #[cold]
    #[inline(never)]
    unsafe fn refuse_or_recover(
        self,
        keeper: &impl Keeper,
        block: Extent,
    ) -> Result<(), MisuseKind> {
        // SAFETY: the block's start is among the granules.
        unsafe {
            match self.usable_size(keeper, block.start) {
                Ok(size) if size == block.size() => {
                    self.recover(keeper, block.start);
                    Ok(())
                }
                found => {
                    self.count_misuse(keeper);
                    Err(found.err().unwrap_or(MisuseKind::WrongSize))
                }
            }
        }
    }

    /// Reports the damage that a step met at `suspect`. If this returns, the lists are whole again.
    #[cold]
    #[inline(never)]
    unsafe fn recover(self, keeper: &impl Keeper, suspect: Place) {
        let damaged = keeper.exclusive(|| {
            count(&self.control().misuses);
            // SAFETY: this is inside a step.
            unsafe { keeper.repair(self, suspect) }
        });
        keeper.report(MisuseKind::WriteAfterFree, self.address(damaged));
    }

    #[inline(always)]
    pub(super) fn count_misuse(self, keeper: &impl Keeper) {
        keeper.exclusive(|| count(&self.control().misuses));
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

    /// Reports a write to the bytes just `taken`.
    #[inline(always)]
    unsafe fn check_poison(self, keeper: &impl Keeper, taken: Extent) {
        // SAFETY: the bytes were free, and so filled, until they became the caller's.
        let damage = unsafe { poison::first_damage(self.pointer(taken.start), taken.size()) };
        if let Some(address) = damage {
            self.count_misuse(keeper);
            keeper.report(MisuseKind::WriteAfterFree, address);
        }
    }
}
