//! The heaps that C calls, behind the face of the others. Only FreeRTOS's is told a block's size, to resize it.

use core::alloc::{GlobalAlloc, Layout};

use measure::{Framewright, Subject};

unsafe extern "C" {
    fn start_freertos(start: *mut u8, size: usize);
    fn pvPortMalloc(size: usize) -> *mut u8;
    fn vPortFree(block: *mut u8);
    fn start_newlib(start: *mut u8, size: usize);
    fn malloc(size: usize) -> *mut u8;
    fn realloc(block: *mut u8, size: usize) -> *mut u8;
    fn free(block: *mut u8);
}

macro_rules! heap {
    ($name:ident($state:ty = $empty:expr), |$this:ident, $block:ident, $size:ident| $start:expr, $alloc:expr, $free:expr $(, $resize:expr)?) => {
        pub struct $name(#[allow(dead_code, reason = "C keeps its own state")] $state);

        impl Subject for $name {
            const EMPTY: Self = Self($empty);

            unsafe fn start(&$this, $block: *mut u8, $size: usize) -> bool {
                // SAFETY: the range is the heap's alone.
                unsafe { $start }
            }
        }

        // SAFETY: no trace asks for more than C's alignment, and each call keeps C's contract.
        #[allow(unused_unsafe)]
        unsafe impl GlobalAlloc for $name {
            unsafe fn alloc(&$this, layout: Layout) -> *mut u8 {
                let $size = layout.size();
                // SAFETY: any size will do.
                unsafe { $alloc }
            }

            unsafe fn dealloc(&$this, $block: *mut u8, _: Layout) {
                // SAFETY: the block is live, and is not used again.
                unsafe { $free }
            }

            $(unsafe fn realloc(&$this, $block: *mut u8, _: Layout, $size: usize) -> *mut u8 {
                // SAFETY: the block is live, and is used only through the result.
                unsafe { $resize }
            })?
        }
    };
}

heap! {
    ThroughC(Framewright = Framewright::new()), |self, block, size| self.0.start(block, size),
    self.0.c_malloc(size).cast(), self.0.c_free(block.cast()), self.0.c_realloc(block.cast(), size).cast()
}
heap!(
    FreeRtos(() = ()),
    |self, block, size| (start_freertos(block, size), true).1,
    pvPortMalloc(size),
    vPortFree(block)
);
heap!(
    Newlib(() = ()),
    |self, block, size| (start_newlib(block, size), true).1,
    malloc(size),
    free(block),
    realloc(block, size)
);
