//! A `critical-section` implementation that notes its longest stretch.

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use crate::clock;

static ENTERED: AtomicU32 = AtomicU32::new(0);
static LONGEST: AtomicU32 = AtomicU32::new(0);

struct Timed;
critical_section::set_impl!(Timed);

// SAFETY: there is one core, and it masks interrupts as `cortex-m` does.
unsafe impl critical_section::Impl for Timed {
    unsafe fn acquire() -> bool {
        let outermost = cortex_m::register::primask::read().is_active();
        cortex_m::interrupt::disable();
        if outermost {
            ENTERED.store(clock::now(), Relaxed);
        }
        outermost
    }

    unsafe fn release(outermost: bool) {
        if outermost {
            let stretch = clock::between(ENTERED.load(Relaxed), clock::now());
            LONGEST.store(LONGEST.load(Relaxed).max(stretch), Relaxed);
            // SAFETY: the last critical section has ended.
            unsafe { cortex_m::interrupt::enable() }
        }
    }
}

/// The result of `work`, and the most instructions in one of its critical sections.
pub fn longest_in<R>(work: impl FnOnce() -> R) -> (R, u32) {
    LONGEST.store(0, Relaxed);
    (core::hint::black_box(work()), LONGEST.load(Relaxed))
}
