//! What the firmware needs from a 32-bit RISC-V core in machine mode.

use riscv::register::{mcause, mepc};

#[unsafe(export_name = "ExceptionHandler")]
extern "C" fn trap(_: &riscv_rt::TrapFrame) -> ! {
    defmt::error!("trap {=usize} at {=usize:#x}", mcause::read().code(), mepc::read());
    crate::console::fail()
}

#[cfg(not(feature = "emulated"))]
pub fn halt() -> ! {
    loop {
        riscv::asm::wfi();
    }
}

/// The CLINT's timer, which is at the same address on the FE310 and on `virt`.
#[cfg(feature = "emulated")]
pub mod timer {
    use core::sync::atomic::{AtomicU32, Ordering::Relaxed};

    use riscv::interrupt::Interrupt;
    use riscv::register::{mie, mstatus};

    const COMPARE: *mut u64 = 0x0200_4000 as *mut u64;
    const TIME: *const u64 = 0x0200_bff8 as *const u64;

    static PERIOD: AtomicU32 = AtomicU32::new(0);

    fn now() -> u64 {
        // SAFETY: a register of the CLINT.
        unsafe { TIME.read_volatile() }
    }

    fn arm() {
        // SAFETY: a register of the CLINT. A torn access costs one early or late tick.
        unsafe { COMPARE.write_volatile(now() + u64::from(PERIOD.load(Relaxed))) }
    }

    /// Interrupts as often as `pace` could run, whatever the board's clock.
    pub fn start(pace: impl FnOnce()) {
        let before = now();
        pace();
        PERIOD.store((now() - before).max(1) as u32, Relaxed);
        arm();
        // SAFETY: the handler is below.
        unsafe { mie::set_mtimer() }
    }

    pub fn stop() {
        // SAFETY: only masks the timer.
        unsafe { mie::clear_mtimer() }
    }

    pub fn unmask() {
        // SAFETY: no scenario calls this inside a critical section.
        unsafe { riscv::interrupt::enable() }
    }

    pub fn is_unmasked() -> bool {
        mstatus::read().mie()
    }

    #[riscv_rt::core_interrupt(Interrupt::MachineTimer)]
    fn tick() {
        crate::scenarios::tick();
        arm();
    }
}
