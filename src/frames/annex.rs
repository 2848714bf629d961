//! Room in the frames for what all slabs over them share. Typed caches need no heap, so there is nowhere
//! else for it. The frames never look inside.

use core::cell::UnsafeCell;
use core::ptr::NonNull;

/// All its bytes are zero at first.
#[cfg_attr(target_pointer_width = "64", repr(align(64)))]
pub(crate) struct Annex(UnsafeCell<[u64; if cfg!(target_pointer_width = "64") { 40 } else { 24 }]>);

// SAFETY: it gives out only a raw pointer, and the slabs keep nothing there but atomics and locks.
unsafe impl Sync for Annex {}

impl Annex {
    pub(super) const fn new() -> Self {
        // SAFETY: zero is an integer.
        Self(UnsafeCell::new(unsafe { core::mem::zeroed() }))
    }

    #[inline]
    pub(super) fn start(&self) -> NonNull<u8> {
        NonNull::from(&self.0).cast()
    }
}
