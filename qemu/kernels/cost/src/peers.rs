//! talc and `buddy_system_allocator` as a kernel must use them if its handlers allocate: behind a
//! spin lock that is taken with interrupts masked, in the same way as framewright masks them.

use core::alloc::{GlobalAlloc, Layout};
use core::ptr::{self, NonNull};

use buddy_system_allocator::{FrameAllocator, Heap};
use framewright::platform::Platform;
use spin::mutex::SpinMutex;
use talc::DefaultBinning;
use talc::source::Manual;

use crate::Kernel;
use crate::patterns::Calls;

type Talc = talc::base::Talc<Manual, DefaultBinning>;

/// Each heap's RAM, and as many frames for the frame allocator.
pub const SIZE: usize = 16 << 20;
/// Just enough for `SIZE`, in bytes and in frames.
const HEAP_ORDERS: usize = 25;
const FRAME_ORDERS: usize = 13;

static TALC: SpinMutex<Talc> = SpinMutex::new(Talc::new(Manual));
static BUDDY: SpinMutex<Heap<HEAP_ORDERS>> = SpinMutex::new(Heap::new());
static BUDDY_FRAMES: SpinMutex<FrameAllocator<FRAME_ORDERS>> =
    SpinMutex::new(FrameAllocator::new());

/// For the trees of `BUDDY_FRAMES`, which has masked interrupts already.
#[global_allocator]
static TREES: Unmasked = Unmasked(SpinMutex::new(Talc::new(Manual)));

struct Unmasked(SpinMutex<Talc>);

// SAFETY: passes each call on to talc.
unsafe impl GlobalAlloc for Unmasked {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the layout is not empty.
        unsafe { self.0.lock().allocate(layout) }.map_or(ptr::null_mut(), NonNull::as_ptr)
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the block is from this heap, has that layout, and is not used again.
        unsafe { self.0.lock().deallocate(block, layout) }
    }
}

/// # Safety
///
/// Each call of `ram` gives `SIZE` bytes that nothing else will use.
pub unsafe fn start(ram: impl Fn() -> *mut u8) {
    // SAFETY: the range is this heap's alone, and outlasts it.
    unsafe {
        TALC.lock().claim(ram(), SIZE).unwrap();
        TREES.0.lock().claim(ram(), SIZE).unwrap();
        // The range ends in one free block of each size, so that a lone block is not split off and
        // merged back at every call.
        BUDDY.lock().init(ram().expose_provenance(), SIZE - 8);
    }
    BUDDY_FRAMES.lock().insert(0..SIZE / 4096 - 1);
}

#[inline(always)]
pub fn locked<T, R>(lock: &SpinMutex<T>, work: impl FnOnce(&mut T) -> R) -> R {
    Kernel::masked(|| work(&mut lock.lock()))
}

/// What a heap is asked for.
pub trait Block {
    /// Its size is not zero.
    fn layout() -> Layout;
}

pub fn talc<B: Block>() -> Calls<NonNull<u8>> {
    Calls {
        // SAFETY: the size is not zero.
        alloc: || locked(&TALC, |talc| unsafe { talc.allocate(B::layout()) }).unwrap(),
        // SAFETY: the promise of whoever calls `free`.
        free: |block| locked(&TALC, |talc| unsafe { talc.deallocate(block.as_ptr(), B::layout()) }),
    }
}

pub fn buddy<B: Block>() -> Calls<NonNull<u8>> {
    Calls {
        alloc: || locked(&BUDDY, |buddy| buddy.alloc(B::layout())).unwrap(),
        // SAFETY: the promise of whoever calls `free`.
        free: |block| locked(&BUDDY, |buddy| unsafe { buddy.dealloc(block, B::layout()) }),
    }
}

pub fn buddy_frames() -> Calls<usize> {
    Calls {
        alloc: || locked(&BUDDY_FRAMES, |buddy| buddy.alloc(1)).unwrap(),
        free: |frame| locked(&BUDDY_FRAMES, |buddy| buddy.dealloc(frame, 1)),
    }
}
