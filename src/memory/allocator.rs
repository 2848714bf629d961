//! `allocator-api2`, for `Box::new_in`, `Vec::new_in` and `hashbrown` on stable Rust.

use core::alloc::{GlobalAlloc, Layout};
use core::ptr::NonNull;

use super::Memory;
use crate::allocator_api::{Blocks, impl_allocator};
use crate::base::unwind::without_unwinding;
use crate::platform::Platform;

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
// same allocator. A collection that saw a panic after its block had changed would go on using the old
// one, and `Allocator` forbids unwinding, so a panic in the kernel's code aborts.
unsafe impl<P: Platform, const BOOT: usize> Blocks for &Memory<P, BOOT> {
    #[inline]
    fn alloc_block(&self, layout: Layout, zeroed: bool) -> Option<NonNull<[u8]>> {
        without_unwinding(|| self.alloc_for_safe_code(layout, zeroed))
    }

    #[inline]
    unsafe fn free_block(&self, block: NonNull<u8>, layout: Layout) {
        // SAFETY: the block is from this allocator, fits the layout, and is given up.
        unsafe { self.dealloc(block.as_ptr(), layout) };
    }

    unsafe fn realloc_block(
        &self,
        block: NonNull<u8>,
        old: Layout,
        new: Layout,
    ) -> Option<NonNull<[u8]>> {
        // SAFETY: the block is from this allocator, fits `old`, and is used only through the result.
        without_unwinding(|| unsafe { self.realloc_any(block.as_ptr(), Some(old), new) })
    }
}

impl_allocator!([P: Platform, const BOOT: usize] &Memory<P, BOOT>);
