//! One block and its state byte.

use core::ptr::NonNull;

use crate::MisuseKind;
use crate::base::poison;
use crate::frames::PageSource;
use crate::platform::Platform;
use crate::sync::{AtomicU8, Ordering};

/// What a state byte says. Every value without a name here means that the heap's user holds the block, and
/// is the class that it was asked for as.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct State(pub(crate) u8);

impl State {
    /// No held block starts here, and no sweep may take it: it is in a bin, is being freed, or is inside a
    /// chunk.
    pub(crate) const IDLE: Self = Self(0);
    /// Held, and an object of the slab's owner.
    pub(super) const OBJECT: Self = Self(126);
    /// Under the header, or past the last slot.
    pub(crate) const RESERVED: Self = Self(127);
    /// The only state with the top bit, which is what a sweep reads.
    pub(super) const FREE: Self = Self(128);

    /// Whether a free is that of a live block, given that it names the block's first byte or another.
    pub(crate) fn check(self, is_first_byte: bool) -> Result<(), MisuseKind> {
        match self {
            Self::IDLE | Self::FREE => Err(MisuseKind::Double),
            Self::RESERVED => Err(MisuseKind::Foreign),
            _ => is_first_byte.then_some(()).ok_or(MisuseKind::Interior),
        }
    }
}

/// A block that is held, or that its slab does not count as free. Either keeps the slab alive. Only the
/// block's holder writes the state, so no read-modify-write is needed.
#[derive(Clone, Copy)]
pub(crate) struct Slot {
    pub(crate) block: NonNull<u8>,
    state: NonNull<AtomicU8>,
}

// SAFETY: a slot is plain memory and an atomic, neither of which is tied to a CPU.
unsafe impl Send for Slot {}

impl Slot {
    /// # Safety
    /// `state` is the state byte of `block`, and its slab stays for as long as the slot is used.
    #[inline]
    pub(crate) unsafe fn new(block: NonNull<u8>, state: NonNull<AtomicU8>) -> Self {
        Self { block, state }
    }

    #[inline]
    pub(crate) fn address(self) -> usize {
        self.block.addr().get()
    }

    #[inline]
    pub(crate) fn get(self) -> State {
        // SAFETY: the slab outlives the slot.
        State(unsafe { self.state.as_ref() }.load(Ordering::Relaxed))
    }

    /// The store pairs with the loads of a sweep, so a block's next holder sees all that the last one wrote.
    #[inline]
    pub(crate) fn set(self, state: State) -> Self {
        // SAFETY: the slab outlives the slot.
        unsafe { self.state.as_ref() }.store(state.0, Ordering::Release);
        self
    }
}

/// With the `poison` feature, reports a write to freed memory. Call it with no lock held.
///
/// # Safety
/// The bytes were filled with the pattern, and are the caller's.
#[inline]
pub(crate) unsafe fn check_poison<P: Platform>(
    pages: PageSource<'_, P>,
    start: NonNull<u8>,
    len: usize,
) {
    // SAFETY: nothing else writes the bytes, and they are initialised.
    if let Some(address) = unsafe { poison::first_damage(start, len) } {
        pages.report(MisuseKind::WriteAfterFree.at(address as u64));
    }
}
