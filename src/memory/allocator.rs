//! `allocator-api2`, for `Box::new_in`, `Vec::new_in` and `hashbrown` on stable Rust.

use core::alloc::Layout;
use core::ptr::{self, NonNull};

use allocator_api2::alloc::{AllocError, Allocator};

use super::Memory;
use crate::platform::Platform;
use crate::unwind::without_unwinding;

fn empty(layout: Layout) -> Option<NonNull<[u8]>> {
    let dangling = NonNull::new(ptr::without_provenance_mut(layout.align()))?;
    Some(NonNull::slice_from_raw_parts(dangling, 0))
}

impl<P: Platform, const BOOT: usize> Memory<P, BOOT> {
    #[inline]
    fn take_or_empty(&self, layout: Layout, zeroed: bool) -> Result<NonNull<[u8]>, AllocError> {
        if layout.size() == 0 { empty(layout) } else { self.take_safely(layout, zeroed) }
            .ok_or(AllocError)
    }

    /// A collection that saw a panic after its block had changed would go on using the old one.
    ///
    /// # Safety
    /// As for `retake`.
    unsafe fn retake_or_abort(
        &self,
        block: NonNull<u8>,
        old: Layout,
        new: Layout,
    ) -> Result<NonNull<[u8]>, AllocError> {
        // SAFETY: the caller's promise.
        without_unwinding(|| unsafe { self.retake(block.as_ptr(), Some(old), new) })
            .ok_or(AllocError)
    }
}

/// Blocks come with their real usable length.
///
/// It is the reference that allocates, so a `Memory` cannot move or be dropped under its blocks:
///
/// ```compile_fail,E0505
/// # use framewright::{Memory, platform::Hosted};
/// let memory = Memory::<Hosted>::new();
/// let boxed = allocator_api2::boxed::Box::new_in(1, &memory);
/// drop(memory);
/// assert_eq!(*boxed, 1);
/// ```
// SAFETY: blocks stay valid while the `Memory` is borrowed, and every copy of the reference is the
// same allocator. Any size from the one requested to the usable one is accepted.
unsafe impl<P: Platform, const BOOT: usize> Allocator for &Memory<P, BOOT> {
    #[inline]
    fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        self.take_or_empty(layout, false)
    }

    #[inline]
    fn allocate_zeroed(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        self.take_or_empty(layout, true)
    }

    #[inline]
    unsafe fn deallocate(&self, block: NonNull<u8>, layout: Layout) {
        if layout.size() != 0 {
            // SAFETY: the trait's contract. A shrink to nothing ends here too, and must not unwind.
            without_unwinding(|| unsafe { self.give(block.addr().get(), layout) });
        }
    }

    unsafe fn grow(
        &self,
        block: NonNull<u8>,
        old: Layout,
        new: Layout,
    ) -> Result<NonNull<[u8]>, AllocError> {
        if old.size() == 0 {
            return self.allocate(new);
        }
        // SAFETY: the trait's contract, by which `new` is no smaller than `old`.
        unsafe { self.retake_or_abort(block, old, new) }
    }

    unsafe fn grow_zeroed(
        &self,
        block: NonNull<u8>,
        old: Layout,
        new: Layout,
    ) -> Result<NonNull<[u8]>, AllocError> {
        // SAFETY: the trait's contract; the bytes zeroed are those of the grown block past the old.
        unsafe {
            let grown = self.grow(block, old, new)?;
            grown.cast::<u8>().add(old.size()).write_bytes(0, grown.len() - old.size());
            Ok(grown)
        }
    }

    unsafe fn shrink(
        &self,
        block: NonNull<u8>,
        old: Layout,
        new: Layout,
    ) -> Result<NonNull<[u8]>, AllocError> {
        // SAFETY: the trait's contract, by which `old` is empty only if `new` is.
        unsafe {
            if new.size() == 0 {
                self.deallocate(block, old);
                return self.allocate(new);
            }
            self.retake_or_abort(block, old, new)
        }
    }
}
