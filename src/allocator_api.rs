//! The `Allocator` trait of `core` and of each version of `allocator-api2`, written once for every heap.
//!
//! A heap implements [`Blocks`] and invokes [`impl_allocator!`]. Empty blocks never reach the heap, and a
//! panic in the user's code never unwinds out of a call, which the trait forbids.

use core::alloc::Layout;
use core::ptr::{self, NonNull};

use crate::base::unwind::without_unwinding;

/// What a heap does with blocks that are not empty.
///
/// # Safety
///
/// Blocks fit their layouts, come with their usable length, and stay valid when the value is moved or
/// copied. Any size from the one requested to the usable one is accepted.
pub(crate) unsafe trait Blocks {
    fn alloc_block(&self, layout: Layout, zeroed: bool) -> Option<NonNull<[u8]>>;

    /// # Safety
    ///
    /// `block` is the caller's, and is not used again.
    unsafe fn free_block(&self, block: NonNull<u8>, layout: Layout);

    /// # Safety
    ///
    /// `block` is the caller's, and after a success is used only through the result.
    unsafe fn realloc_block(
        &self,
        block: NonNull<u8>,
        old: Layout,
        new: Layout,
    ) -> Option<NonNull<[u8]>>;
}

#[inline]
pub(crate) fn alloc(heap: &impl Blocks, layout: Layout, zeroed: bool) -> Option<NonNull<[u8]>> {
    if layout.size() != 0 {
        return without_unwinding(|| heap.alloc_block(layout, zeroed));
    }
    let dangling = NonNull::new(ptr::without_provenance_mut(layout.align()))?;
    Some(NonNull::slice_from_raw_parts(dangling, 0))
}

/// # Safety
///
/// As for [`Blocks::free_block`].
#[inline]
pub(crate) unsafe fn free(heap: &impl Blocks, block: NonNull<u8>, layout: Layout) {
    if layout.size() != 0 {
        // SAFETY: the block is not empty, so it came from this heap, and it is given up.
        without_unwinding(|| unsafe { heap.free_block(block, layout) });
    }
}

/// # Safety
///
/// As for [`Blocks::realloc_block`].
#[inline]
pub(crate) unsafe fn realloc(
    heap: &impl Blocks,
    block: NonNull<u8>,
    old: Layout,
    new: Layout,
) -> Option<NonNull<[u8]>> {
    // SAFETY: an old block that is not empty came from this heap, and is given up only after a success.
    // If either block is empty there is nothing to copy.
    unsafe {
        if old.size() != 0 && new.size() != 0 {
            return without_unwinding(|| heap.realloc_block(block, old, new));
        }
        alloc(heap, new, false).inspect(|_| free(heap, block, old))
    }
}

/// Implements every enabled version of `Allocator` for a type that implements [`Blocks`]. Its generic
/// parameters go in the brackets.
macro_rules! impl_allocator {
    ([$($generics:tt)*] $heap:ty) => {
        #[cfg(core_allocator)]
        $crate::allocator_api::impl_allocator!(core, [$($generics)*] $heap);
        // With its own `nightly` feature, this version's trait is that of `core`.
        #[cfg(all(feature = "allocator-api2-0_2", not(all(core_allocator, framewright_nightly))))]
        $crate::allocator_api::impl_allocator!(allocator_api2, [$($generics)*] $heap);
        #[cfg(feature = "allocator-api2-0_3")]
        $crate::allocator_api::impl_allocator!(allocator_api2_0_3, [$($generics)*] $heap);
        #[cfg(feature = "allocator-api2-0_4")]
        $crate::allocator_api::impl_allocator!(allocator_api2_0_4, [$($generics)*] $heap);
    };
    ($api:ident, [$($generics:tt)*] $heap:ty) => {
        const _: () = {
            use core::alloc::Layout;
            use core::ptr::NonNull;

            use $api::alloc::{AllocError, Allocator};
            use $crate::allocator_api::{alloc, free, realloc};

            type Block = Result<NonNull<[u8]>, AllocError>;

            /// Blocks come with their usable length, and empty ones take no memory.
            // SAFETY: `Blocks` promises what this trait asks.
            unsafe impl<$($generics)*> Allocator for $heap {
                #[inline]
                fn allocate(&self, layout: Layout) -> Block {
                    alloc(self, layout, false).ok_or(AllocError)
                }

                #[inline]
                fn allocate_zeroed(&self, layout: Layout) -> Block {
                    alloc(self, layout, true).ok_or(AllocError)
                }

                #[inline]
                unsafe fn deallocate(&self, block: NonNull<u8>, layout: Layout) {
                    // SAFETY: `Allocator` takes back only a live block of its own, which is not used again.
                    unsafe { free(self, block, layout) }
                }

                #[inline]
                unsafe fn grow(&self, block: NonNull<u8>, old: Layout, new: Layout) -> Block {
                    // SAFETY: `Allocator` resizes only a live block of its own, whose old pointer a success ends.
                    unsafe { realloc(self, block, old, new) }.ok_or(AllocError)
                }

                #[inline]
                unsafe fn grow_zeroed(&self, block: NonNull<u8>, old: Layout, new: Layout) -> Block {
                    // SAFETY: the block is a live one of this heap's, and `grow_zeroed` never makes it shorter.
                    unsafe {
                        let grown = realloc(self, block, old, new).ok_or(AllocError)?;
                        grown.cast::<u8>().add(old.size()).write_bytes(0, grown.len() - old.size());
                        Ok(grown)
                    }
                }

                #[inline]
                unsafe fn shrink(&self, block: NonNull<u8>, old: Layout, new: Layout) -> Block {
                    // SAFETY: `Allocator` resizes only a live block of its own, whose old pointer a success ends.
                    unsafe { realloc(self, block, old, new) }.ok_or(AllocError)
                }
            }
        };
    };
}
pub(crate) use impl_allocator;
