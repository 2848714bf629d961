//! A timer interrupt on CPU 0, at uneven intervals so that it lands on ever new instructions.

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use framewright::platform::Platform;
use spin::mutex::SpinMutex;

use crate::{Machine, arch, cpu};

/// How often the timer fires.
#[derive(Clone, Copy)]
pub enum Pace {
    /// A few times a millisecond.
    Calm,
    /// About once a microsecond. Only for a machine that counts time in instructions: by the host's
    /// clock, the next interrupt would be due before the last had returned.
    Rapid,
}

type Timer = (Pace, fn());

static HANDLER: SpinMutex<Option<Timer>> = SpinMutex::new(None);
static TICKS: AtomicU32 = AtomicU32::new(0);

/// Calls `handler` from the timer interrupt until [`stop`].
pub fn start(pace: Pace, handler: fn()) {
    Machine::masked(|| {
        *HANDLER.lock() = Some((pace, handler));
        arm(pace);
    });
}

pub fn stop() {
    Machine::masked(|| *HANDLER.lock() = None);
}

fn arm(pace: Pace) {
    let tick = TICKS.fetch_add(1, Relaxed);
    let least = match pace {
        Pace::Calm => 300_000,
        Pace::Rapid => 300,
    };
    arch::arm_timer(Some(least + tick.wrapping_mul(7_919) % 1_201));
}

pub(crate) fn interrupt() {
    let handler = *HANDLER.lock();
    match handler {
        // The next interval starts after the handler, so the interrupted code always gets on.
        Some((pace, handler)) => {
            cpu::as_handler(handler);
            arm(pace);
        }
        None => arch::arm_timer(None),
    }
}
