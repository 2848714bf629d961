//! `allocator-api2` for the firmware heap.

use core::alloc::Layout;
use core::ptr::NonNull;

use super::{Demand, Heap, words};
use crate::Capabilities;
use crate::allocator_api::{Blocks, impl_allocator};

macro_rules! through_demand {
    ($heap:ty, |$this:ident| $demand:expr) => {
        // SAFETY: blocks lie in banks, which outlive the heap and do not move with it, and any copy
        // of a handle reaches the same heap.
        unsafe impl Blocks for $heap {
            #[inline]
            fn alloc_block(&$this, layout: Layout, zeroed: bool) -> Option<NonNull<[u8]>> {
                let block = $demand.take(layout)?;
                if zeroed {
                    // SAFETY: the block was just allocated, and is made of granules.
                    unsafe { words::zero(block.cast(), block.len()) };
                }
                Some(block)
            }

            #[inline]
            unsafe fn free_block(&$this, block: NonNull<u8>, layout: Layout) {
                // SAFETY: the caller's promise.
                unsafe { $demand.heap.free(block.addr().get(), layout.size()) }
            }

            #[inline]
            unsafe fn realloc_block(
                &$this,
                block: NonNull<u8>,
                old: Layout,
                new: Layout,
            ) -> Option<NonNull<[u8]>> {
                // SAFETY: the caller's promise.
                unsafe { $demand.reshape(block.as_ptr(), old.size(), new) }
            }
        }

        impl_allocator!([] $heap);
    };
}

through_demand!(Demand<'_>, |self| self);
through_demand!(Heap, |self| self.demanding(Capabilities::empty()));
