//! One slot and its state byte, which says whether the user holds it.
//!
//! Only the slot's holder writes the byte, so plain loads and stores are enough: whatever passed the
//! slot from one CPU to another (a lock here, or the user's own hand-over) also orders them.

use core::ptr::NonNull;

use super::header::Slab;
use super::{Class, Label};
use crate::MisuseKind;
use crate::arena::poison;
use crate::frames::{Frames, TagPattern, TagWindow};
use crate::platform::Platform;
use crate::sync::{AtomicU8, Ordering};

pub(super) const FREE: u8 = 0;
const HELD: u8 = 1;
/// Free, and filled with the poison pattern.
const POISONED: u8 = 2;
/// Under the header, or the tail.
pub(super) const PHANTOM: u8 = 3;

/// What tells the start of a slot of one class from any other address.
#[derive(Clone, Copy)]
pub(super) struct Gauge {
    pattern: TagPattern,
    reciprocal: u32,
}

impl Gauge {
    pub(super) const fn of(class: Class) -> Self {
        Self { pattern: Label::pattern(class), reciprocal: class.reciprocal() }
    }
}

/// A slot that is out of its slab's free map, which keeps the slab alive.
#[derive(Clone, Copy)]
pub(crate) struct Slot {
    pub(super) block: NonNull<u8>,
    pub(super) state: NonNull<AtomicU8>,
}

impl Slot {
    /// The held slot that starts at `address`, if it is in the window and of the gauge's class. This
    /// is every check of [`Slot::find`] without a division or a look at the header, and without the
    /// reason.
    ///
    /// # Safety
    /// The window is from a live `Frames<P>`. No other CPU may release the slab at `address` meanwhile;
    /// none can if the block is live.
    #[inline(always)]
    pub(super) unsafe fn find_fast<P: Platform>(
        window: &TagWindow,
        address: usize,
        gauge: &Gauge,
    ) -> Option<Self> {
        // SAFETY: the caller's promise.
        let (block, label) = unsafe { Label::in_window::<P>(window, address, &gauge.pattern) }?;
        let offset = label.offset_in_slab::<P>(address);
        let product = offset as u64 * u64::from(gauge.reciprocal);
        if product as u32 >= Class::LEAST_RECIPROCAL {
            return None;
        }
        // SAFETY: the label is a slab's, and every offset in a slab has a state byte.
        let slot = unsafe {
            let state = Slab::around(block, offset, label).state((product >> 32) as usize);
            Self { block: NonNull::new_unchecked(block), state }
        };
        slot.is_held().then_some(slot)
    }

    /// The held slot that starts at `address`.
    ///
    /// # Safety
    /// `label` is that of the slab frame at `address`, and no other CPU releases the slab meanwhile.
    #[inline]
    pub(crate) unsafe fn find<P: Platform>(
        frames: &Frames<P>,
        label: Label,
        address: usize,
    ) -> Result<Self, MisuseKind> {
        // SAFETY: the caller's promise; every offset in a slab has a state byte.
        let slot = unsafe {
            let slab = Slab::holding(frames, label, address);
            slab.slot(label.offset_in_slab::<P>(address) / slab.slot_size())
        };
        match slot.state().load(Ordering::Relaxed) {
            HELD if slot.block.addr().get() == address => Ok(slot),
            HELD => Err(MisuseKind::Interior),
            PHANTOM => Err(MisuseKind::Foreign),
            _ => Err(MisuseKind::Double),
        }
    }

    #[inline(always)]
    fn state(&self) -> &AtomicU8 {
        // SAFETY: the slab outlives the slot, and its state bytes were written when it was made.
        unsafe { self.state.as_ref() }
    }

    #[inline(always)]
    pub(super) fn is_held(self) -> bool {
        self.state().load(Ordering::Relaxed) == HELD
    }

    /// Gives the slot to the user. Call it with no lock held.
    #[inline(always)]
    pub(super) fn hand_out<P: Platform>(self, frames: &Frames<P>, size: usize) -> NonNull<u8> {
        self.check_poison(frames, size);
        self.state().store(HELD, Ordering::Relaxed);
        self.block
    }

    /// Takes the slot back from the user, without poison.
    #[inline(always)]
    pub(super) fn mark_free(self) {
        self.state().store(FREE, Ordering::Relaxed);
    }

    /// Takes the slot back from the user. Call it with no lock held.
    ///
    /// # Safety
    /// The user has finished with the block, which is `size` bytes long.
    #[inline(always)]
    pub(super) unsafe fn retire(self, size: usize) {
        self.state().store(if poison::ENABLED { POISONED } else { FREE }, Ordering::Relaxed);
        // SAFETY: the caller's promise.
        unsafe { poison::fill(self.block, size) };
    }

    /// Reports a write to a slot that nobody else can take meanwhile.
    #[inline(always)]
    pub(super) fn check_poison<P: Platform>(self, frames: &Frames<P>, size: usize) {
        if poison::ENABLED
            && self.state().load(Ordering::Relaxed) == POISONED
            // SAFETY: `retire` filled these bytes, and the slot is ours.
            && let Some(address) = unsafe { poison::first_damage(self.block, size) }
        {
            frames.report(MisuseKind::WriteAfterFree.at(address as u64));
        }
    }
}
