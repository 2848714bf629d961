//! `allocator-api2` for the firmware heap. Blocks report their usable length; empty ones take no
//! memory.

use core::alloc::Layout;
use core::ptr::NonNull;

use allocator_api2::alloc::{AllocError, Allocator};

use super::{Demand, Heap};
use crate::Capabilities;

type Block = Result<NonNull<[u8]>, AllocError>;

impl Demand<'_> {
    #[inline]
    fn take_any(self, layout: Layout) -> Block {
        if layout.size() != 0 {
            return self.take(layout).ok_or(AllocError);
        }
        let dangling = NonNull::new(core::ptr::without_provenance_mut(layout.align()));
        dangling.map(|start| NonNull::slice_from_raw_parts(start, 0)).ok_or(AllocError)
    }

    #[inline]
    unsafe fn free_any(self, block: NonNull<u8>, layout: Layout) {
        if layout.size() != 0 {
            // SAFETY: the caller owns the block, as `Allocator` demands.
            unsafe { self.heap.free(block.addr().get(), layout.size()) }
        }
    }

    #[inline]
    unsafe fn reshape_any(self, block: NonNull<u8>, old: Layout, new: Layout) -> Block {
        // SAFETY: the caller owns the block, as `Allocator` demands.
        unsafe {
            if old.size() != 0 && new.size() != 0 {
                return self.reshape(block.as_ptr(), old.size(), new).ok_or(AllocError);
            }
            self.take_any(new).inspect(|_| self.free_any(block, old))
        }
    }
}

macro_rules! allocator {
    ($type:ty, |$this:ident| $demand:expr) => {
        // SAFETY: blocks lie in banks, which outlive the heap and do not move with it, and any copy
        // of a handle reaches the same heap.
        unsafe impl Allocator for $type {
            #[inline]
            fn allocate(&$this, layout: Layout) -> Block {
                $demand.take_any(layout)
            }

            #[inline]
            unsafe fn deallocate(&$this, block: NonNull<u8>, layout: Layout) {
                // SAFETY: the trait's contract.
                unsafe { $demand.free_any(block, layout) }
            }

            #[inline]
            unsafe fn grow(&$this, block: NonNull<u8>, old: Layout, new: Layout) -> Block {
                // SAFETY: the trait's contract.
                unsafe { $demand.reshape_any(block, old, new) }
            }

            #[inline]
            unsafe fn grow_zeroed(&$this, block: NonNull<u8>, old: Layout, new: Layout) -> Block {
                // SAFETY: the trait's contract, under which the block does not get shorter.
                unsafe {
                    let grown = $demand.reshape_any(block, old, new)?;
                    grown.cast::<u8>().add(old.size()).write_bytes(0, grown.len() - old.size());
                    Ok(grown)
                }
            }

            #[inline]
            unsafe fn shrink(&$this, block: NonNull<u8>, old: Layout, new: Layout) -> Block {
                // SAFETY: the trait's contract.
                unsafe { $demand.reshape_any(block, old, new) }
            }
        }
    };
}

allocator!(Demand<'_>, |self| self);
allocator!(Heap, |self| self.demanding(Capabilities::empty()));
