//! What the firmware needs from a Cortex-M core.

use cortex_m_rt::{ExceptionFrame, exception};

#[exception]
unsafe fn HardFault(frame: &ExceptionFrame) -> ! {
    defmt::error!("hard fault at {=u32:#x}", frame.pc());
    crate::console::fail()
}

#[cfg(not(feature = "emulated"))]
pub fn halt() -> ! {
    // Not `wfi`: a sleeping STM32 hides its RAM, and so the log, from the probe.
    loop {
        cortex_m::asm::nop();
    }
}

/// SysTick. The real nRF51 has none, but only emulated boards use a timer.
#[cfg(feature = "emulated")]
pub mod timer {
    use cortex_m::peripheral::syst::SystClkSource;
    use cortex_m::peripheral::{SCB, SYST};
    use cortex_m_rt::exception;

    fn systick() -> SYST {
        // SAFETY: nothing outside this module uses SysTick.
        unsafe { cortex_m::Peripherals::steal() }.SYST
    }

    /// Interrupts as often as `pace` could run, whatever the board's clock.
    pub fn start(pace: impl FnOnce()) {
        const MOST: u32 = 0xff_ffff;
        let mut systick = systick();
        systick.set_clock_source(SystClkSource::Core);
        systick.set_reload(MOST);
        systick.clear_current();
        systick.enable_counter();
        pace();
        systick.set_reload(MOST - SYST::get_current());
        systick.clear_current();
        systick.enable_interrupt();
    }

    pub fn stop() {
        systick().disable_counter();
        SCB::clear_pendst();
    }

    pub fn unmask() {
        // SAFETY: no scenario calls this inside a critical section.
        unsafe { cortex_m::interrupt::enable() }
    }

    pub fn is_unmasked() -> bool {
        cortex_m::register::primask::read().is_active()
    }

    #[exception]
    fn SysTick() {
        crate::scenarios::tick();
    }
}
