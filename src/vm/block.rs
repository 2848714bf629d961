//! The owner of a block of scattered frames.

use core::mem::ManuallyDrop;
use core::ops::{Deref, DerefMut};
use core::ptr::{self, NonNull};
use core::{fmt, slice};

use super::VmError;
use super::space::AnySpace;
use crate::Bytes;

/// A pointer to an address of the space, none of which is zero.
pub(super) fn pointer(address: usize) -> NonNull<u8> {
    NonNull::new(ptr::with_exposed_provenance_mut(address)).unwrap_or(NonNull::dangling())
}

/// A size as the space counts it; one that does not fit is refused as too large.
pub(super) fn size_in_usize(size: impl Into<Bytes>) -> usize {
    usize::try_from(size.into().get()).unwrap_or(usize::MAX)
}

/// Bytes that are contiguous in the kernel's addresses but not in RAM, so not for DMA. Made by
/// [`KernelSpace::vmalloc`](super::KernelSpace::vmalloc), and unmapped on drop, in any context.
#[must_use = "the block is freed when it is dropped"]
pub struct Block {
    space: &'static dyn AnySpace,
    start: usize,
    size: usize,
}

impl Block {
    /// # Safety
    ///
    /// The caller owns such a block of `space`, whose bytes are initialised, and gives it up.
    pub(super) unsafe fn new(space: &'static dyn AnySpace, start: usize, size: usize) -> Self {
        Self { space, start, size }
    }

    /// Changes the block's length by mapping or unmapping pages, and copies nothing. New bytes are
    /// zero. It moves to other addresses only to grow, when those after it are taken.
    ///
    /// Takes time in the pages that change, or in all of them if it moves. A shrink never fails,
    /// but keeps pages that it finds no memory to split or record. One that ends inside a huge page
    /// [waits for a flush](super::KernelSpace#calls-that-wait).
    ///
    /// A panic in the kernel's mapper, flush, reclaimers or hooks does not unwind from here: it aborts.
    ///
    /// # Errors
    ///
    /// As for [`KernelSpace::vmalloc`](super::KernelSpace::vmalloc). The block is unchanged.
    pub fn resize(&mut self, size: impl Into<Bytes>) -> Result<(), VmError> {
        let size = size_in_usize(size);
        // SAFETY: this is the owner, and it is borrowed exclusively.
        self.start = unsafe { self.space.resize_owned(self.start, size) }?;
        self.size = size;
        Ok(())
    }

    /// Keeps the block and returns its address, for [`KernelSpace::free`](super::KernelSpace::free)
    /// or [`KernelSpace::block_from_raw`](super::KernelSpace::block_from_raw).
    #[must_use = "the block leaks without its address"]
    pub fn into_raw(self) -> NonNull<u8> {
        pointer(ManuallyDrop::new(self).start)
    }
}

impl Deref for Block {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are mapped, initialised and this block's alone.
        unsafe { slice::from_raw_parts(pointer(self.start).as_ptr(), self.size) }
    }
}

impl DerefMut for Block {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the bytes are mapped, initialised and this block's alone.
        unsafe { slice::from_raw_parts_mut(pointer(self.start).as_ptr(), self.size) }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: this is the owner.
        unsafe { self.space.free_owned(self.start) };
    }
}

impl fmt::Debug for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Block").field(&self.as_ptr_range()).finish()
    }
}
