//! The relay on the emulated micro:bit.

#![no_std]
#![no_main]

use defmt_semihosting as _;

#[embassy_executor::main]
async fn main(spawner: embassy_executor::Spawner) {
    let systick = defmt::unwrap!(cortex_m::Peripherals::take()).SYST;
    embassy_relay::start(spawner, systick, 16_000_000);
    embassy_relay::relay(100).await;
    semihosting::process::exit(0)
}

#[cortex_m_rt::exception]
fn SysTick() {
    embassy_relay::tick();
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    semihosting::process::exit(1)
}
