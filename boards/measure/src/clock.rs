//! Counts instructions on the emulated micro:bit, or for a Cortex-M4 on an MPS2 board.
//!
//! Under `-icount shift=10` an instruction takes 1,024 ns, which is 16 ticks of SysTick or more, so the
//! count is exact.

use cortex_m::peripheral::SYST;
use cortex_m::peripheral::syst::SystClkSource;

const MEGAHERTZ: u32 = if cfg!(target_has_atomic = "8") { 25 } else { 16 };
const TICK_MASK: u32 = 0xff_ffff;

/// Starts SysTick, and returns whether it counts instructions.
#[must_use]
pub fn start() -> bool {
    #[inline(never)]
    fn nops<const N: usize>() -> u32 {
        // SAFETY: does nothing.
        timed(|| unsafe { core::arch::asm!(".rept {}", "nop", ".endr", const N) }).1
    }
    let Some(cortex_m::Peripherals { SYST: mut systick, .. }) = cortex_m::Peripherals::take()
    else {
        return false;
    };
    systick.set_clock_source(SystClkSource::Core);
    systick.set_reload(TICK_MASK);
    systick.clear_current();
    systick.enable_counter();
    nops::<300>() - nops::<100>() == 200
}

#[inline(always)]
pub fn now() -> u32 {
    SYST::get_current()
}

/// The instructions between two readings of [`now`], up to half a million.
#[inline(always)]
pub fn between(before: u32, after: u32) -> u32 {
    ((before.wrapping_sub(after) & TICK_MASK) * 125 + 64 * MEGAHERTZ) / (128 * MEGAHERTZ)
}

#[inline(always)]
pub fn timed<R>(work: impl FnOnce() -> R) -> (R, u32) {
    let before = now();
    let result = work();
    (result, between(before, now()))
}
