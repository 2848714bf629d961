//! The wrapper that keeps a profile in step with a heap.
//!
//! A block leaves the profile before the heap may reuse its address, and enters after the heap has
//! given it out, so no lock is held across a call on the heap.

use core::alloc::{GlobalAlloc, Layout};
use core::fmt;

use super::profile::{Ledger, Profile};
use crate::arena::{CCalls, Heap};
use crate::platform::Platform;

/// A heap whose live blocks are kept in a [`Profile`]. A block stays with the site that allocated
/// it, whoever resizes or frees it.
///
/// An allocation adds O(`SITES`) under the profile's lock. Finding a block takes constant time in a
/// table with room, and O(`BLOCKS`) in a full one. An interrupt handler may use it if it may use the
/// heap.
///
/// ```
/// use framewright::observe::{Profile, Profiler};
/// use framewright::platform::Hosted;
/// use std::alloc::System;
///
/// static PROFILE: Profile<Hosted, 16, 256> = Profile::new();
/// #[global_allocator]
/// static HEAP: Profiler<System> = Profiler::new(System, &PROFILE);
///
/// fn main() {
///     let before = PROFILE.snapshot();
///     let packet = PROFILE.charge("network", || vec![0_u8; 1500]);
///     let growth = PROFILE.snapshot().since(&before);
///     assert_eq!(growth.sites()[0].site, "network".into());
///     assert_eq!(growth.sites()[0].bytes, 1500);
///     println!("{growth}");
/// #   std::hint::black_box(packet);
/// }
/// ```
pub struct Profiler<A> {
    inner: A,
    profile: &'static dyn Ledger,
}

impl<A> Profiler<A> {
    /// Follows the blocks of `inner` in `profile`. Takes constant time, in any context.
    #[must_use]
    pub const fn new<P: Platform + Sync, const SITES: usize, const BLOCKS: usize>(
        inner: A,
        profile: &'static Profile<P, SITES, BLOCKS>,
    ) -> Self {
        Self { inner, profile }
    }

    /// The wrapped heap, to start it or to read its figures. Blocks taken from it directly are not
    /// followed. Takes constant time, in any context.
    #[must_use]
    pub const fn inner(&self) -> &A {
        &self.inner
    }

    fn allocated(&self, block: *mut u8, layout: Layout) -> *mut u8 {
        if !block.is_null() {
            self.profile.enter(block.addr(), layout.size(), None);
        }
        block
    }
}

// SAFETY: every call goes to the wrapped heap unchanged, and the locator cannot unwind through one.
unsafe impl<A: GlobalAlloc> GlobalAlloc for Profiler<A> {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the layout is not empty, as this trait asks.
        self.allocated(unsafe { self.inner.alloc(layout) }, layout)
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the layout is not empty, as this trait asks.
        self.allocated(unsafe { self.inner.alloc_zeroed(layout) }, layout)
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        self.profile.remove(block.addr());
        // SAFETY: every block of this allocator is the inner one's, with the same layout.
        unsafe { self.inner.dealloc(block, layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        let charge = self.profile.remove(block.addr());
        // SAFETY: every block of this allocator is the inner one's, with the same layout.
        let resized = unsafe { self.inner.realloc(block, layout, size) };
        if !resized.is_null() {
            // Sampled afresh, or a block that began small could grow for ever unseen.
            self.profile.enter(resized.addr(), size, charge.map(|charge| charge.site));
        } else if let Some(charge) = charge {
            self.profile.restore(block.addr(), charge);
        }
        resized
    }
}

// SAFETY: every call goes to the wrapped heap unchanged.
unsafe impl<A: CCalls> CCalls for Profiler<A> {
    fn heap(&self) -> &Heap {
        self.inner.heap()
    }
}

impl<A: fmt::Debug> fmt::Debug for Profiler<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Profiler").field("inner", &self.inner).finish_non_exhaustive()
    }
}
