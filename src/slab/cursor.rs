//! Where one CPU allocates one size: a bitmap of up to 64 free slots of a slab that it has claimed.
//!
//! Those slots still read as free, so a second free of one is refused. Nobody else sweeps a claimed slab.

use core::ptr::NonNull;

use super::{Slab, Slot, State};
use crate::base::carver::Blank;
use crate::base::hint::prefetch;
use crate::sync::AtomicU8;

/// Bit `i` stands for the slot `i` places after `block`, whose state is `i` bytes after `state`.
#[repr(C)]
#[cfg_attr(target_pointer_width = "64", repr(align(64)))]
pub(crate) struct Cursor {
    bits: u64,
    block: NonNull<u8>,
    state: NonNull<AtomicU8>,
    size: usize,
    slab: Option<Slab>,
    /// All the slots that were ever in `bits`, less those that were given up.
    swept: u64,
    /// The low bits of `requests` at the last tick.
    seen: u32,
    /// The index of the slot of bit 0.
    first: u16,
    /// Whether the slab is kept after one pass. That of another node is not.
    is_home: bool,
    warmth: u8,
}

// SAFETY: the pointers lead into a slab that the cursor has claimed.
unsafe impl Send for Cursor {}

impl Blank for Cursor {
    const BLANK: Self = Self {
        bits: 0,
        block: NonNull::dangling(),
        state: NonNull::dangling(),
        size: 0,
        slab: None,
        swept: 0,
        seen: 0,
        first: 0,
        is_home: false,
        warmth: 0,
    };
}

impl Cursor {
    /// The fast path: takes the lowest slot in the bitmap, and gives it that state.
    #[inline]
    pub(crate) fn take(&mut self, held: State) -> Option<Slot> {
        if self.bits == 0 {
            return None;
        }
        let index = self.bits.trailing_zeros() as usize;
        self.bits &= self.bits - 1;
        // A lock waits for earlier stores, so the line that the next holder will write is fetched ahead.
        let next = (self.bits | 1 << 63).trailing_zeros() as usize;
        prefetch(self.block.addr().get().wrapping_add(next.wrapping_mul(self.size)));
        // SAFETY: each bit is a slot of the claimed slab.
        let slot = unsafe { Slot::new(self.block.add(index * self.size), self.state.add(index)) };
        Some(slot.set(held))
    }

    /// As [`take`](Self::take), and sweeps on in the claimed slab if the bitmap is empty. It stays on the same
    /// slots if many have come back, since they are in the processor's cache.
    #[inline]
    pub(crate) fn sweep_and_take(&mut self, held: State) -> Option<Slot> {
        if self.bits == 0 {
            let (slab, first) = (self.slab?, usize::from(self.first));
            let again = if self.is_home { slab.sweep(first) } else { 0 };
            if again.count_ones() >= 24 {
                self.load(again);
            } else if !self.advance(slab, first + 64) {
                let is_worth_it = self.is_home && 4 * slab.count_free() >= slab.slots.into();
                (is_worth_it && self.advance(slab, 0)).then_some(())?;
            }
        }
        self.take(held)
    }

    /// Starts on a slab that the caller has just claimed, whose slots have `size` bytes. The cursor is clear.
    pub(super) fn start(&mut self, slab: Slab, size: usize, is_home: bool) {
        (self.slab, self.size, self.is_home) = (Some(slab), size, is_home);
        self.advance(slab, 0);
    }

    /// Moves to the next free slots, from `first` on.
    fn advance(&mut self, slab: Slab, mut first: usize) -> bool {
        while first < slab.states.into() {
            let bits = slab.sweep(first);
            if bits != 0 {
                // SAFETY: a slot from `first` on is free, so that place is in the slab.
                (self.block, self.state) =
                    unsafe { (slab.start.add(first * self.size), slab.state(first)) };
                self.first = first as u16;
                self.load(bits);
                return true;
            }
            first += 64;
        }
        false
    }

    #[inline]
    fn load(&mut self, bits: u64) {
        self.bits = bits;
        self.swept += u64::from(bits.count_ones());
    }

    /// Gives up the claim, which the caller must end in the slab's depot.
    pub(super) fn clear(&mut self) -> Option<Slab> {
        (self.swept, self.bits) = (self.requests(), 0);
        self.slab.take()
    }

    pub(crate) fn has_slab(&self) -> bool {
        self.slab.is_some()
    }

    /// The slots that this cursor has handed out.
    pub(crate) fn requests(&self) -> u64 {
        self.swept - u64::from(self.bits.count_ones())
    }

    /// Whether this has been called `busy` times before.
    pub(super) fn warm_up(&mut self, busy: u8) -> bool {
        let is_busy = self.warmth == busy;
        self.warmth += u8::from(!is_busy);
        is_busy
    }

    /// Lets a tick pass. Returns whether there was no request since the last.
    pub(super) fn tick(&mut self) -> bool {
        let requests = self.requests() as u32;
        core::mem::replace(&mut self.seen, requests) == requests
    }

    /// For `validate`: whether every slot in the bitmap is free.
    pub(crate) fn is_sound(&self) -> bool {
        self.bits == 0 || self.slab.is_some_and(|it| self.bits & !it.sweep(self.first.into()) == 0)
    }
}
