//! The embassy relay on a Raspberry Pi Pico. The LED changes after every 40 packets, about twice a
//! second, and stops if a check fails. The log goes to RTT.

#![no_std]
#![no_main]

use defmt_rtt as _;
use embassy_rp::gpio::{Level, Output};

#[embassy_executor::main]
async fn main(spawner: embassy_executor::Spawner) {
    let chip = embassy_rp::init(Default::default());
    defmt::info!("framewright on the Raspberry Pi Pico");
    let mut led = Output::new(chip.PIN_25, Level::Low);
    let systick = defmt::unwrap!(cortex_m::Peripherals::take()).SYST;
    embassy_relay::start(spawner, systick, embassy_rp::clocks::clk_sys_freq());
    loop {
        embassy_relay::relay(40).await;
        led.toggle();
    }
}

#[cortex_m_rt::exception]
fn SysTick() {
    embassy_relay::tick();
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    cortex_m::asm::udf()
}
