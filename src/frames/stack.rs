//! A stack of cached frames or runs, whose depth follows the bursts that it sees.
//!
//! Frames that overflow and are soon asked for again should have stayed, so the refills that fetch them
//! back deepen the stack. An overflow makes it shallower twice as fast as frames arrive, so a wave of
//! frees that it cannot hold reaches the pool nearly whole, and blocks can still empty.

use core::ops::Range;
use core::slice;

use super::descriptor::State;
use super::table::Stretch;
use crate::PhysAddr;
use crate::extent::{Frame, Grain};
use crate::sync::{AtomicU8, Ordering};

/// The most frames that a refill takes: one word of a free map.
pub(super) const BATCH: usize = 64;

/// A cached frame, or the first of a shelved run.
#[derive(Clone, Copy)]
pub(super) struct Entry {
    /// Its address, with the flags below.
    bits: u64,
    state: *const AtomicU8,
}

impl Entry {
    /// It holds only zeroes.
    const CLEAN: u64 = 1;
    /// It was here at the last tick.
    const AGED: u64 = 2;

    #[inline(always)]
    pub(super) fn address(self) -> PhysAddr {
        PhysAddr::new(self.bits & !(Self::CLEAN | Self::AGED))
    }

    #[inline(always)]
    pub(super) fn is_clean(self) -> bool {
        self.bits & Self::CLEAN != 0
    }
}

/// Entries from `bottom` to `top` are written. It is full at `limit`, which moves within its `room`.
pub(super) struct Stack {
    top: *mut Entry,
    bottom: *mut Entry,
    limit: *mut Entry,
    room: u32,
    /// Entries that overflowed since the last tick, and that no refill has made up for.
    spilled: u32,
}

impl Stack {
    /// # Safety
    ///
    /// `bottom` has `room` for that many entries, an even number, and they are this stack's alone.
    pub(super) unsafe fn new(bottom: *mut Entry, room: usize) -> Self {
        let mut stack = Self { top: bottom, bottom, limit: bottom, room: room as u32, spilled: 0 };
        stack.set_depth(0);
        stack
    }

    /// # Safety
    ///
    /// `moved` gives a pointer to the same memory. The stack is emptied before any other use.
    pub(super) unsafe fn relocate(&mut self, moved: impl Fn(*mut u8) -> *mut u8) {
        for pointer in [&mut self.top, &mut self.bottom, &mut self.limit] {
            *pointer = moved(pointer.cast()).cast();
        }
    }

    /// The oldest first.
    #[inline(always)]
    pub(super) fn entries(&mut self) -> &mut [Entry] {
        // SAFETY: the invariant of the type.
        unsafe {
            slice::from_raw_parts_mut(self.bottom, self.top.offset_from_unsigned(self.bottom))
        }
    }

    #[inline(always)]
    pub(super) fn room(&self) -> usize {
        self.room as usize
    }

    /// Half the least depth, so that a full or an empty stack is far from its next visit to the pool.
    #[inline(always)]
    pub(super) fn batch(&self) -> usize {
        BATCH.min(self.room() / 2)
    }

    #[inline(always)]
    fn depth(&self) -> usize {
        (self.limit.addr() - self.bottom.addr()) / size_of::<Entry>()
    }

    /// As near to `depth` as its entries, two batches and its room allow.
    #[inline]
    fn set_depth(&mut self, depth: usize) {
        let least = self.entries().len().max(2 * self.batch());
        self.limit = self.bottom.wrapping_add(depth.max(least).min(self.room()));
    }

    #[inline]
    pub(super) fn shrink(&mut self, by: usize) {
        self.set_depth(self.depth().saturating_sub(by));
    }

    /// How many entries must leave a full stack. It should then shrink by a batch.
    #[inline]
    pub(super) fn note_overflow(&mut self) -> usize {
        let count = (self.depth() - self.batch()).min(2 * self.batch());
        self.spilled = (self.spilled + count as u32).min(self.room);
        count
    }

    #[inline]
    pub(super) fn note_refill(&mut self, count: u32) {
        let missed = count.min(self.spilled);
        self.spilled -= missed;
        self.set_depth(self.depth() + missed as usize);
    }

    /// Where `count` entries lie that can go: just under the newest batch, which is warm.
    #[inline]
    pub(super) fn surplus(&mut self, count: usize) -> Range<usize> {
        let end = self.entries().len().saturating_sub(self.batch()).max(count);
        end - count..end
    }

    /// Whether it holds too much to flush in one go.
    #[inline]
    pub(super) fn is_deep(&self) -> bool {
        self.top.addr() - self.bottom.addr() > 2 * BATCH * size_of::<Entry>()
    }

    #[inline(always)]
    pub(super) fn is_full(&self) -> bool {
        self.top == self.limit
    }

    /// Hands out the newest entry, if it `fits`.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn pop(
        &mut self,
        state: State,
        fits: impl FnOnce(PhysAddr) -> bool,
    ) -> Option<Entry> {
        if self.top == self.bottom {
            return None;
        }
        // SAFETY: the stack is not empty, and an entry's state lives as long as the allocator.
        unsafe {
            let top = self.top.sub(1);
            let entry = *top;
            if !fits(entry.address()) {
                return None;
            }
            self.top = top;
            (*entry.state).store(state.0, Ordering::Relaxed);
            Some(entry)
        }
    }

    /// Adds `count` frames of `stretch` that have left the pool, each at its `offset` from `base`.
    #[inline(always)]
    pub(super) fn fill(
        &mut self,
        grain: Grain,
        stretch: &Stretch,
        base: Frame,
        clean: bool,
        count: u32,
        mut offset: impl FnMut(u32) -> u32,
    ) {
        let top = self.top;
        assert!(count as usize * size_of::<Entry>() <= self.limit.addr() - top.addr());
        let bits = grain.address(base).get() | u64::from(clean);
        // The stretch may begin after `base`.
        let states = stretch
            .states
            .start()
            .wrapping_add(base.0.wrapping_sub(stretch.extent.start.0) as usize);
        // SAFETY: there is room.
        unsafe {
            for index in 0..count {
                let offset = offset(index);
                let (bits, state) = (
                    bits + (u64::from(offset) << grain.shift()),
                    states.wrapping_add(offset as usize),
                );
                top.add(index as usize).write(Entry { bits, state });
            }
            self.top = top.add(count as usize);
        }
    }

    /// Forgets some entries, and moves the newer ones down.
    #[inline]
    pub(super) fn discard(&mut self, gone: Range<usize>) {
        let kept = self.entries()[gone.end..].len() + gone.start;
        self.entries().copy_within(gone.end.., gone.start);
        self.top = self.bottom.wrapping_add(kept);
    }

    /// Counts the entries that were here at the last call, which are the oldest.
    pub(super) fn age(&mut self) -> usize {
        let aged = self.entries().partition_point(|entry| entry.bits & Entry::AGED != 0);
        self.entries()[aged..].iter_mut().for_each(|entry| entry.bits |= Entry::AGED);
        self.spilled = 0;
        aged
    }

    /// Takes back a held frame, if there is room and `release` gives it up.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn push(
        &mut self,
        address: PhysAddr,
        state: &AtomicU8,
        release: impl FnOnce() -> bool,
    ) -> bool {
        let top = self.top;
        if top == self.limit || !release() {
            return false;
        }
        // SAFETY: there is room.
        unsafe {
            top.write(Entry { bits: address.get(), state });
            self.top = top.add(1);
        }
        true
    }
}
