//! A timer interrupt on CPU 0, at uneven intervals so that it lands on ever new instructions.

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use framewright::platform::Platform;
use spin::mutex::SpinMutex;

use crate::{Machine, arch, cpu};

static HANDLER: SpinMutex<Option<fn()>> = SpinMutex::new(None);
static TICKS: AtomicU32 = AtomicU32::new(0);

/// Calls `handler` from the timer interrupt until [`stop`].
pub fn start(handler: fn()) {
    Machine::masked(|| {
        *HANDLER.lock() = Some(handler);
        arm();
    });
}

pub fn stop() {
    Machine::masked(|| *HANDLER.lock() = None);
}

fn arm() {
    let tick = TICKS.fetch_add(1, Relaxed);
    arch::arm_timer(Some(300 + tick.wrapping_mul(7_919) % 1_201));
}

pub(crate) fn interrupt() {
    let handler = *HANDLER.lock();
    match handler {
        // The next interval starts after the handler, so the interrupted code always gets on.
        Some(handler) => {
            cpu::as_handler(handler);
            arm();
        }
        None => arch::arm_timer(None),
    }
}
