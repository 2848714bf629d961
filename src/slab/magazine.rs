//! One CPU's stack of free slots of one class.

use core::ptr::NonNull;
use core::slice;

use super::depot::{Depot, Surplus};
use super::header::Slab;
use super::slot::Gauge;
use super::{Class, Slot};
use crate::frames::Frames;
use crate::platform::Platform;

/// All of its slots, and its claim, come from one depot: that of its class on its CPU's shelf.
pub(super) struct Magazine {
    /// Entries from `bottom` to `top` are initialised, the oldest first. There is room up to `limit`.
    top: NonNull<Slot>,
    bottom: NonNull<Slot>,
    limit: NonNull<Slot>,
    pub(super) gauge: Gauge,
    pub(super) requests: u64,
    claim: Option<Slab>,
}

// SAFETY: a magazine owns its table and the slots in it, and none of them is tied to a CPU.
unsafe impl Send for Magazine {}

impl Magazine {
    /// Has no room, and only holds the place of one from [`Magazine::new`].
    pub(super) const NONE: Self = {
        let none = NonNull::dangling();
        Self {
            top: none,
            bottom: none,
            limit: none,
            gauge: Gauge::of(Class::FIRST),
            requests: 0,
            claim: None,
        }
    };

    /// # Safety
    /// `slots` has room for `capacity` entries, at least two, and is the magazine's own.
    pub(super) unsafe fn new(class: Class, slots: NonNull<Slot>, capacity: usize) -> Self {
        // SAFETY: the caller's promise.
        let limit = unsafe { slots.add(capacity) };
        Self { top: slots, bottom: slots, limit, gauge: Gauge::of(class), ..Self::NONE }
    }

    pub(super) fn slots(&self) -> &[Slot] {
        // SAFETY: the invariant of the type.
        unsafe {
            slice::from_raw_parts(self.bottom.as_ptr(), self.top.offset_from_unsigned(self.bottom))
        }
    }

    pub(super) fn holds_memory(&self) -> bool {
        self.top != self.bottom || self.claim.is_some()
    }

    /// Half, so that a full or an empty magazine is as far as can be from its next visit to the depot.
    pub(super) fn batch(&self) -> usize {
        (self.limit.addr().get() - self.bottom.addr().get()) / size_of::<Slot>() / 2
    }

    #[inline(always)]
    pub(super) fn pop(&mut self) -> Option<Slot> {
        if self.top == self.bottom {
            return None;
        }
        self.requests = self.requests.wrapping_add(1);
        // SAFETY: the magazine is not empty.
        unsafe {
            self.top = self.top.sub(1);
            Some(self.top.read())
        }
    }

    /// `false` if there is no room.
    ///
    /// # Safety
    /// `slot` is from this magazine's depot, and nobody else has it.
    #[inline(always)]
    pub(super) unsafe fn push(&mut self, slot: Slot) -> bool {
        let top = self.top;
        if top == self.limit {
            return false;
        }
        // SAFETY: there is room.
        unsafe {
            top.write(slot);
            self.top = top.add(1);
        }
        true
    }

    /// Takes a batch, if the magazine is empty.
    ///
    /// # Safety
    /// `depot` is this magazine's.
    pub(super) unsafe fn refill(&mut self, depot: &mut Depot) {
        if self.top != self.bottom {
            return;
        }
        let (table, batch, mut len) = (self.bottom, self.batch(), 0);
        // SAFETY: the claim is that depot's, and a batch fits in the empty table.
        unsafe {
            depot.take_batch(&mut self.claim, batch, |slot| {
                table.add(len).write(slot);
                len += 1;
            });
            // The fullest slab's slots go out first, in rising order.
            slice::from_raw_parts_mut(table.as_ptr(), len).reverse();
            self.top = table.add(len);
        }
    }

    /// Returns the oldest `count` slots, and with the last of them the claim.
    ///
    /// # Safety
    /// `depot` is this magazine's.
    pub(super) unsafe fn flush<P: Platform>(
        &mut self,
        count: usize,
        depot: &mut Depot,
        frames: &Frames<P>,
        surplus: &mut Surplus,
    ) {
        let count = count.min(self.slots().len());
        // SAFETY: the slots and the claim are that depot's, and the copy stays below the length.
        unsafe {
            for &slot in &self.slots()[..count] {
                depot.put(frames, slot, surplus);
            }
            self.top = self.top.sub(count);
            self.bottom.add(count).copy_to(self.bottom, self.slots().len());
            if self.top == self.bottom {
                depot.unclaim(&mut self.claim, surplus);
            }
        }
    }
}
