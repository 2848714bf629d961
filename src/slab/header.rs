//! The record of a slab, with a state byte for each place in it. The heap's spans and runs have one too.
//!
//! ```text
//! | header | state bytes | a span's free map |
//! ```
//!
//! Nothing is kept in free blocks, so a write after free cannot damage a record.

use core::cell::Cell;
use core::ops::Deref;
use core::ptr::NonNull;

use super::{Shape, Slot, State};
use crate::MisuseKind;
use crate::sync::Ordering::{Acquire, Relaxed};
use crate::sync::sweep::{count_high_bits, high_bits};
use crate::sync::{AtomicU8, AtomicU32};

/// The bytes before the state bytes.
pub(crate) const HEADER: usize = size_of::<Header>();

/// Whose a slab is: the address of a typed cache, or a number that is too small to be one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Owner(pub(crate) usize);

/// The holder of the depot's lock writes the cells and `due`. Only frees write `freed`.
#[repr(C, align(8))]
pub(crate) struct Header {
    pub(crate) start: NonNull<u8>,
    /// A word's range over the size of a slot, rounded up. It is 0 in a span or a run, where no address
    /// passes for a slot.
    reciprocal: usize,
    pub(crate) owner: Owner,
    /// Counts frees. The one that reaches `due` files the slab again.
    freed: AtomicU32,
    due: AtomicU32,
    pub(super) next: Cell<Slab>,
    pub(super) previous: Cell<Slab>,
    pub(crate) frames: Cell<u32>,
    /// How many state bytes follow.
    pub(crate) states: u16,
    /// Places that can be handed out.
    pub(crate) slots: u16,
    /// The free slots when it was last filed. In a span, the granules of the longest gap.
    pub(crate) free: Cell<u16>,
    pub(crate) depot: u8,
    pub(crate) list: Cell<u8>,
}

/// Points to a header. It is used only while a held block, a claim or the depot's lock keeps the slab
/// alive, or by the one who is making or releasing the slab.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub(crate) struct Slab(pub(super) NonNull<Header>);

// SAFETY: the cells are guarded by a lock, and the rest is constant or atomic.
unsafe impl Send for Slab {}

impl Deref for Slab {
    type Target = Header;

    #[inline]
    fn deref(&self) -> &Header {
        // SAFETY: the slab is alive, and all that changes in its header is in cells.
        unsafe { self.0.as_ref() }
    }
}

impl Slab {
    /// Writes the record of a slab that is wholly free.
    ///
    /// # Safety
    /// `place` is aligned, has room for the shape's record, and is the caller's.
    pub(super) unsafe fn format(
        place: NonNull<u8>,
        start: NonNull<u8>,
        shape: &Shape,
        owner: Owner,
        depot: usize,
    ) -> Self {
        let (slab, slots) = (Self(place.cast()), (shape.places - shape.reserved.len()) as u16);
        let header = Header {
            start,
            reciprocal: shape.slot_size.map_or(0, |size| usize::MAX / size + 1),
            owner,
            freed: AtomicU32::new(0),
            due: AtomicU32::new(0),
            next: Cell::new(slab),
            previous: Cell::new(slab),
            frames: Cell::new(shape.frames as u32),
            states: shape.states as u16,
            slots,
            free: Cell::new(slots),
            depot: depot as u8,
            list: Cell::new(0),
        };
        let free = if shape.slot_size.is_some() { State::FREE } else { State::IDLE };
        // SAFETY: the record has that many state bytes, and the places and the reserved ones are among them.
        unsafe {
            slab.0.write(header);
            let states = place.add(HEADER);
            states.write_bytes(State::RESERVED.0, shape.states);
            states.write_bytes(free.0, shape.places);
            states.add(shape.reserved.start).write_bytes(State::RESERVED.0, shape.reserved.len());
        }
        slab
    }

    pub(crate) fn address(self) -> usize {
        self.0.addr().get()
    }

    /// # Safety
    /// `index` is at most the number of state bytes.
    #[inline]
    pub(crate) unsafe fn state(self, index: usize) -> NonNull<AtomicU8> {
        debug_assert!(index <= self.states.into());
        // SAFETY: the state bytes follow the header.
        unsafe { self.0.add(1).cast::<AtomicU8>().add(index) }
    }

    /// The slot around an address in the slab's frames, and whether the address is its first byte. One
    /// multiplication gives both the quotient and whether there is a remainder.
    #[inline]
    pub(crate) fn slot_around(self, address: usize) -> (Slot, bool) {
        let offset = address.wrapping_sub(self.start.addr().get());
        let product = offset as u128 * self.reciprocal as u128;
        // SAFETY: every offset in the frames has a state byte, and the address is not 0. The block comes from
        // the address, so its users need not wait for the header.
        let slot = unsafe {
            let block = NonNull::new_unchecked(self.start.as_ptr().with_addr(address));
            Slot::new(block, self.state((product >> usize::BITS) as usize))
        };
        (slot, (product as usize) < self.reciprocal)
    }

    /// The held slot that starts at an address in the slab's frames, or what is wrong with that address.
    pub(crate) fn find(self, address: usize) -> Result<Slot, MisuseKind> {
        let (slot, is_first_byte) = self.slot_around(address);
        slot.get().check(is_first_byte).map(|()| slot)
    }

    /// Frees a held slot without a lock, unless the slab is due to be filed. Then it changes nothing.
    ///
    /// # Safety
    /// The slot is this slab's, and its holder has finished with it.
    #[inline]
    pub(crate) unsafe fn try_free(self, slot: Slot) -> bool {
        let freed = self.freed.load(Relaxed).wrapping_add(1);
        if freed.wrapping_sub(self.due.load(Relaxed)) as i32 >= 0 {
            return false;
        }
        // The count comes first: once the slot is free, another CPU may give the slab back.
        self.freed.store(freed, Relaxed);
        slot.set(State::FREE);
        true
    }

    /// Counts the free slots, and makes the slab due when it has `goal(count)` of them.
    pub(super) fn recount(self, goal: impl FnOnce(usize) -> usize) -> usize {
        // Read first, so that a free during the count makes the slab due early and not late.
        let (freed, free) = (self.freed.load(Relaxed), self.count_free());
        self.due.store(freed.wrapping_add((goal(free) - free) as u32), Relaxed);
        free
    }

    /// Lets frees pass without a lock for as long as the count can tell.
    pub(super) fn postpone(self) {
        self.due.store(self.freed.load(Relaxed).wrapping_add(1 << 30), Relaxed);
    }

    /// A bit for each free slot among the 64 from `first`, which is a multiple of 64 and has a state byte.
    #[inline]
    pub(super) fn sweep(self, first: usize) -> u64 {
        let left = usize::from(self.states) - first;
        // SAFETY: only bytes among the `left` are read.
        unsafe {
            if cfg!(target_pointer_width = "64") && left >= 64 {
                return high_bits(self.state(first).cast().as_ref());
            }
            let bit = |index| u64::from(self.state(first + index).as_ref().load(Acquire) >> 7);
            (0..left.min(64)).rfold(0, |bits, index| bits << 1 | bit(index))
        }
    }

    pub(super) fn count_free(self) -> usize {
        let windows = 0..usize::from(self.states).div_ceil(64);
        let count = |first| {
            if cfg!(target_pointer_width = "64") && first + 64 <= self.states.into() {
                // SAFETY: those 64 bytes are among the state bytes.
                return count_high_bits(unsafe { self.state(first).cast().as_ref() });
            }
            self.sweep(first).count_ones() as usize
        };
        windows.map(|window| count(window * 64)).sum()
    }
}
