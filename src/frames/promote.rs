//! From a single owner with the MMU off to the shared form in the kernel's own address space.

use super::Frames;
use super::table::{Link, Segment};
use crate::platform::{Local, Platform};
use crate::sync::Ordering;

impl<P: Platform> Frames<P> {
    /// Follows the direct map to a new address. It reads nothing through the old one, which may be
    /// gone already. Supplied metadata is expected where it was.
    ///
    /// Takes time in the number of ranges and CPUs. Not for an interrupt handler.
    ///
    /// # Safety
    ///
    /// `direct_map` is a multiple of the frame size, and maps the same RAM as the old one did, none
    /// of it at the null pointer. No pointer from before is used again.
    pub unsafe fn rebase(&mut self, direct_map: *mut u8) {
        let (old, supplied) = (self.origin().addr(), self.growth.get_mut().supplied);
        let moved = |pointer: *mut u8| {
            let offset = pointer.addr().wrapping_sub(supplied.addr());
            if pointer.is_null() || offset <= supplied.len() {
                return pointer;
            }
            direct_map.wrapping_add(pointer.addr().wrapping_sub(old))
        };
        self.origin.store(direct_map, Ordering::Relaxed);
        // SAFETY: `moved` gives the same metadata at its new address, each pointer is moved once and
        // before it is followed, and `&mut self` excludes every other user.
        unsafe {
            self.segments.relocate(moved);
            self.zones.relocate(moved);
            self.likely.relocate(moved);
            self.caches.relocate(moved);
            let mut next = self.segments.raw();
            while let Some(segment) = next.as_mut() {
                segment.relocate(moved);
                next = segment.next.raw();
            }
            for slot in self.cache_slots() {
                slot.with_own::<P, _>(|cache| cache.relocate(moved));
            }
        }
        // Cached frames still point to their states at the old addresses.
        self.drain_caches();
    }

    /// Promotes single-owner frames to this, the shared form. Whatever was allocated from them and
    /// turned into a plain address is now this allocator's. Their hooks, reserves and other settings
    /// replace those of `self`.
    ///
    /// Takes constant time. Not for an interrupt handler.
    ///
    /// # Errors
    ///
    /// Gives them back if they have not been started, or if `self` has.
    #[allow(clippy::result_large_err)] // Before start-up there is no heap to box them in.
    pub fn adopt(&self, mut early: Frames<Local<P>>) -> Result<(), Frames<Local<P>>> {
        let adopted = self.growth.with::<P, _>(|growth| {
            if self.is_started() || !early.is_started() {
                return false;
            }
            *growth = *early.growth.get_mut();
            self.change_control(|control| control.inherit(early.control.0.get_mut()));
            // SAFETY: `early` is dropped without another use.
            unsafe { self.take_tables(&early) };
            true
        });
        if adopted { Ok(()) } else { Err(early) }
    }

    /// # Safety
    ///
    /// `self` has not started, its growth lock is held, and `other` is not used again.
    pub(super) unsafe fn take_tables(&self, other: &Frames<Local<P>>) {
        self.origin.store(other.origin(), Ordering::Relaxed);
        self.ceiling.store(other.ceiling().0 as usize, Ordering::Relaxed);
        self.cache_mask.store(other.cache_mask.load(Ordering::Relaxed), Ordering::Relaxed);
        // SAFETY: the metadata is fully written, and outlives whichever allocator has it.
        unsafe {
            self.segments.set(other.segments.raw());
            self.likely.set(other.likely.raw());
            self.caches.set(other.caches.raw());
            self.zones.set(other.zones.raw());
        }
    }
}

impl<T> Link<T> {
    /// # Safety
    ///
    /// `moved` gives a pointer to the same memory.
    unsafe fn relocate(&self, moved: impl Fn(*mut u8) -> *mut u8) {
        // SAFETY: the caller's promise.
        unsafe { self.set(moved(self.raw().cast()).cast()) };
    }
}

impl Segment {
    /// # Safety
    ///
    /// `moved` gives a pointer to the same memory, and nothing else uses the segment.
    unsafe fn relocate(&mut self, moved: impl Fn(*mut u8) -> *mut u8 + Copy) {
        // SAFETY: the caller's promise.
        unsafe {
            self.next.relocate(moved);
            self.dormant.relocate(moved);
            for zone in &mut *self.zones.relocate(moved) {
                zone.next.relocate(moved);
                zone.stretches.relocate(moved);
                zone.kinds.relocate(moved);
                zone.maps.relocate(moved);
                zone.blocks.relocate(moved);
            }
            for stretch in &mut *self.stretches.relocate(moved) {
                stretch.zone.relocate(moved);
                stretch.kinds.relocate(moved);
                stretch.states.relocate(moved);
                stretch.words.relocate(moved);
            }
        }
    }
}
