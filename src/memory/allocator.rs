//! `allocator-api2`, for `Box::new_in`, `Vec::new_in` and `hashbrown` on stable Rust.

use core::alloc::{GlobalAlloc, Layout};
use core::ptr::NonNull;

use super::Memory;
use crate::allocator_api::{Blocks, impl_allocator};
use crate::heap::KernelHeap;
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
// same allocator.
unsafe impl<P: Platform, const BOOT: usize> Blocks for &Memory<P, BOOT> {
    #[inline]
    fn alloc_block(&self, layout: Layout, zeroed: bool) -> Option<NonNull<[u8]>> {
        self.alloc_for_safe_code(layout, zeroed)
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
        let (block, is_plain) =
            (block.as_ptr(), !cfg!(feature = "debug") && old.align() == new.align());
        // SAFETY: the block is from this allocator, fits `old`, and is used only through the result. With the same
        // alignment it is aligned for `new`.
        unsafe {
            if !is_plain {
                return self.realloc_any(block, Some(old), new);
            }
            KernelHeap::resize_slot(self.frames.pages(), block.addr(), Some(old), new)
                .map_or_else(|slab| self.move_or_realloc(block, slab, Some(old), new), Some)
        }
    }
}

impl_allocator!([P: Platform, const BOOT: usize] &Memory<P, BOOT>);
