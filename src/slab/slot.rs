//! One slot and its state byte, which says whether the user holds it.
//!
//! Only the slot's holder writes the byte, so plain loads and stores are enough: whatever passed the
//! slot from one CPU to another (a lock here, or the user's own hand-over) also orders them.

use core::ptr::NonNull;

use super::Class;
use crate::MisuseKind;
use crate::base::poison;
use crate::frames::PageSource;
use crate::platform::Platform;
use crate::sync::{AtomicU8, Ordering};

pub(super) const FREE: u8 = 0;
/// Free, and filled with the poison pattern.
const POISONED: u8 = 1;
/// Under the header, or the tail.
pub(super) const RESERVED: u8 = 2;
/// Each state above this one means: held for a request of the smaller class `state - HELD - 1`.
pub(super) const HELD: u8 = 3;

/// A slot that is out of its slab's free map, which keeps the slab alive.
#[derive(Clone, Copy)]
pub(crate) struct Slot {
    block: NonNull<u8>,
    state: NonNull<AtomicU8>,
}

// SAFETY: a slot is plain memory and an atomic, neither of which is tied to a CPU.
unsafe impl Send for Slot {}

impl Slot {
    /// # Safety
    /// `state` is the state byte of `block`, and stays valid for as long as the slot is used. For a
    /// run, which has none, the slot is used only for its block.
    #[inline]
    pub(super) unsafe fn new(block: NonNull<u8>, state: NonNull<AtomicU8>) -> Self {
        Self { block, state }
    }

    #[inline]
    pub(crate) fn block(self) -> NonNull<u8> {
        self.block
    }

    #[inline]
    pub(crate) fn address(self) -> usize {
        self.block.addr().get()
    }

    #[inline]
    pub(super) fn state(self) -> NonNull<AtomicU8> {
        self.state
    }

    #[inline]
    pub(super) fn get(self) -> u8 {
        // SAFETY: promised to `new`.
        unsafe { self.state.as_ref() }.load(Ordering::Relaxed)
    }

    #[inline]
    pub(super) fn set(self, state: u8) {
        // SAFETY: promised to `new`.
        unsafe { self.state.as_ref() }.store(state, Ordering::Relaxed);
    }

    #[inline]
    pub(super) fn is_held(self) -> bool {
        self.get() >= HELD
    }

    /// Whether a free of this slot's first byte, or of another, is that of a live block.
    #[inline]
    pub(super) fn check(self, is_first_byte: bool) -> Result<Self, MisuseKind> {
        match self.get() {
            HELD.. if is_first_byte => Ok(self),
            HELD.. => Err(MisuseKind::Interior),
            RESERVED => Err(MisuseKind::Foreign),
            _ => Err(MisuseKind::Double),
        }
    }

    /// The class that this held slot of class `own` was asked for as.
    #[inline]
    pub(crate) fn held_as(self, own: Class) -> Class {
        Class::at(usize::from(self.get().wrapping_sub(HELD + 1))).unwrap_or(own)
    }

    /// Lets this held slot of class `own` be freed with any size from class `asked` up to its own.
    #[inline]
    pub(crate) fn hold_as(self, asked: Class, own: Class) {
        debug_assert!(self.is_held() && asked <= own);
        self.set(if asked == own { HELD } else { HELD + 1 + asked.index() as u8 });
    }

    /// Gives the slot to the user. Call it with no lock held.
    ///
    /// # Safety
    /// The slot is the caller's, and `size` bytes long.
    #[inline]
    pub(super) unsafe fn mark_held<P: Platform>(
        self,
        pages: PageSource<'_, P>,
        size: usize,
    ) -> NonNull<u8> {
        if poison::ENABLED && self.get() == POISONED {
            // SAFETY: `mark_freed` filled these bytes.
            unsafe { check_poison(pages, self.block, size) };
        }
        self.set(HELD);
        self.block
    }

    /// Takes the slot back from the user. Call it with no lock held.
    ///
    /// # Safety
    /// The user has finished with the block, which is `size` bytes long.
    #[inline]
    pub(super) unsafe fn mark_freed(self, size: usize) {
        self.set(if poison::ENABLED { POISONED } else { FREE });
        // SAFETY: the caller's promise.
        unsafe { poison::fill(self.block, size) };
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
    // SAFETY: the caller's promise.
    if let Some(address) = unsafe { poison::first_damage(start, len) } {
        pages.report(MisuseKind::WriteAfterFree.at(address as u64));
    }
}
