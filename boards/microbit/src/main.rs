#![no_std]
#![no_main]

#[cortex_m_rt::entry]
fn main() -> ! {
    firmware::run("BBC micro:bit", [])
}
