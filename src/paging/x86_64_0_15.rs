//! The allocator traits of version 0.15 of the `x86_64` crate.

use x86_64::structures::paging::{FrameAllocator, FrameDeallocator, PageSize, PhysFrame, Size4KiB};

use crate::frames::Frames;
use crate::paging::{Batch, Flush, Scope};
use crate::platform::Platform;
use crate::{Bytes, FrameCount, PhysAddr};

/// Page-table entries hold 52 bits of address.
const ADDRESS_LIMIT: u64 = 1 << 52;

/// The frames in a page of `size` bytes.
const fn frames_in<P: Platform>(size: u64) -> FrameCount {
    const { assert!(P::FRAME_SIZE == 4096, "x86-64 page tables need a platform with 4 KiB frames") };
    FrameCount::new(size / 4096)
}

/// Gives unmovable frames. A 4 KiB frame is zeroed and lies below the mapped ceiling, since it may
/// become a page table, which `Mapper` links before it clears it. Huge pages hold whatever they last
/// did. Time and contexts are those of any request. It never compacts, since the caller may hold the page-table lock
/// that a move needs. The platform's frames must be 4 KiB.
// SAFETY: each frame is a run that the allocator has just handed out and still counts as held.
unsafe impl<P: Platform, S: PageSize> FrameAllocator<S> for &Frames<P> {
    #[inline]
    fn allocate_frame(&mut self) -> Option<PhysFrame<S>> {
        let request = if S::SIZE == Size4KiB::SIZE {
            self.request(frames_in::<P>(S::SIZE)).zeroed()
        } else {
            self.request_page(Bytes::new(S::SIZE))
        };
        let start = request.alloc_raw().ok()?;
        if start.get() >= ADDRESS_LIMIT {
            // SAFETY: the run is new, and nothing else has seen it.
            let _ = unsafe { self.free(start, frames_in::<P>(S::SIZE)) };
            return None;
        }
        Some(PhysFrame::containing_address(x86_64::PhysAddr::new_truncate(start.get())))
    }
}

/// Frees at once, so the TLBs must have been flushed already. A bad free stops the program,
/// unless there is a misuse hook. Time and contexts are those of [`Frames::free`].
impl<P: Platform, S: PageSize> FrameDeallocator<S> for &Frames<P> {
    #[inline]
    unsafe fn deallocate_frame(&mut self, frame: PhysFrame<S>) {
        let start = PhysAddr::new(frame.start_address().as_u64());
        // SAFETY: the trait takes only a frame that is unused, so no table or TLB reaches it.
        let _ = unsafe { self.give_up(start, frames_in::<P>(S::SIZE).get(), true) };
    }
}

/// Takes the page tables that `CleanUp` unlinks, as [`Batch::free_table`] does. Pages go through
/// [`Batch::free`], which knows whether they were global.
impl<P: Platform, F: Flush> FrameDeallocator<Size4KiB> for Batch<'_, P, F> {
    unsafe fn deallocate_frame(&mut self, frame: PhysFrame) {
        let start = PhysAddr::new(frame.start_address().as_u64());
        // SAFETY: the trait takes only a table that has been unlinked. Cached table entries are never global.
        unsafe { self.free_table(Scope::AddressSpace, start, frames_in::<P>(Size4KiB::SIZE)) };
    }
}
