//! The smallest program that starts a heap and makes every `GlobalAlloc` call on it.

use core::alloc::Layout;
use core::hint::black_box;

use crate::Subject;

/// The compiler knows none of the arguments, so it can leave out no part of the heap.
///
/// # Safety
///
/// Called once, in a program that does not otherwise use the RAM after its statics.
pub unsafe fn exercise(heap: &impl Subject) -> ! {
    let layout = || black_box(Layout::new::<u64>());
    // SAFETY: nothing else uses the RAM after the statics, and a block is used only if it was granted.
    unsafe {
        black_box(heap.start(black_box(cortex_m_rt::heap_start().cast()), black_box(4096)));
        black_box(heap.alloc_zeroed(layout()));
        let block = black_box(heap.alloc(layout()));
        if !block.is_null() {
            let block = black_box(heap.realloc(block, layout(), black_box(8)));
            if !block.is_null() {
                heap.dealloc(block, layout());
            }
        }
    }
    loop {
        cortex_m::asm::wfi();
    }
}

/// Defines that program for one [`Subject`], or a program without a heap from the body of its `main`.
#[macro_export]
macro_rules! footprint {
    (main $body:block) => {
        $crate::footprint!(@program $crate::Nothing, {
            let () = $body;
            loop {
                cortex_m::asm::wfi();
            }
        });
    };
    ($subject:ty) => {
        $crate::footprint!(@program $subject, {
            // SAFETY: this is the whole program.
            unsafe { $crate::footprint::exercise(&HEAP) }
        });
    };
    (@program $subject:ty, $body:block) => {
        #[global_allocator]
        static HEAP: $subject = <$subject as $crate::Subject>::EMPTY;

        #[cortex_m_rt::entry]
        fn main() -> ! {
            $body
        }

        // Never inlined, so that its symbol shows whether anything can panic.
        #[panic_handler]
        #[inline(never)]
        fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
            cortex_m::asm::udf()
        }
    };
}
