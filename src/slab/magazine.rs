//! One CPU's stack of free slots of one class.

use core::ptr::NonNull;
use core::slice;

use super::Slot;
use super::depot::{Depot, Surplus};
use super::header::Slab;
use crate::frames::Frames;
use crate::platform::Platform;

/// All of its slots, and its claim, come from one depot: that of its class on its CPU's shelf.
pub(super) struct Magazine {
    /// The first `len` are initialised, the oldest first.
    slots: NonNull<Slot>,
    len: u32,
    capacity: u32,
    pub(super) requests: u64,
    claim: Option<Slab>,
}

// SAFETY: a magazine owns its table and the slots in it, and none of them is tied to a CPU.
unsafe impl Send for Magazine {}

impl Magazine {
    /// Has no room, and only holds the place of one from [`Magazine::new`].
    pub(super) const NONE: Self =
        Self { slots: NonNull::dangling(), len: 0, capacity: 0, requests: 0, claim: None };

    /// # Safety
    /// `slots` has room for `capacity` entries, at least two, and is the magazine's own.
    pub(super) unsafe fn new(slots: NonNull<Slot>, capacity: usize) -> Self {
        Self { slots, len: 0, capacity: capacity as u32, requests: 0, claim: None }
    }

    pub(super) fn slots(&self) -> &[Slot] {
        // SAFETY: that many are initialised.
        unsafe { slice::from_raw_parts(self.slots.as_ptr(), self.len as usize) }
    }

    pub(super) fn holds_memory(&self) -> bool {
        self.len != 0 || self.claim.is_some()
    }

    /// Half, so that a full or an empty magazine is as far as can be from its next visit to the depot.
    pub(super) fn batch(&self) -> usize {
        self.capacity as usize / 2
    }

    #[inline(always)]
    pub(super) fn pop(&mut self) -> Option<Slot> {
        self.len = self.len.checked_sub(1)?;
        self.requests = self.requests.wrapping_add(1);
        // SAFETY: the entry was below the length.
        Some(unsafe { self.slots.add(self.len as usize).read() })
    }

    /// `false` if there is no room.
    ///
    /// # Safety
    /// `slot` is from this magazine's depot, and nobody else has it.
    #[inline(always)]
    pub(super) unsafe fn push(&mut self, slot: Slot) -> bool {
        let len = self.len;
        if len == self.capacity {
            return false;
        }
        self.len = len + 1;
        // SAFETY: the entry is below the capacity.
        unsafe { self.slots.add(len as usize).write(slot) };
        true
    }

    /// Takes a batch, if the magazine is empty.
    ///
    /// # Safety
    /// `depot` is this magazine's.
    pub(super) unsafe fn refill(&mut self, depot: &mut Depot) {
        if self.len != 0 {
            return;
        }
        let (table, batch, mut len) = (self.slots, self.batch(), 0);
        // SAFETY: the claim is that depot's, and a batch fits in the empty table.
        unsafe {
            depot.take_batch(&mut self.claim, batch, |slot| {
                table.add(len).write(slot);
                len += 1;
            });
            // The fullest slab's slots go out first, in rising order.
            slice::from_raw_parts_mut(table.as_ptr(), len).reverse();
        }
        self.len = len as u32;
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
        let count = count.min(self.len as usize);
        // SAFETY: the slots and the claim are that depot's, and the copy stays below the length.
        unsafe {
            for &slot in &self.slots()[..count] {
                depot.put(frames, slot, surplus);
            }
            self.len -= count as u32;
            self.slots.add(count).copy_to(self.slots, self.len as usize);
            if self.len == 0 {
                depot.unclaim(&mut self.claim, surplus);
            }
        }
    }
}
