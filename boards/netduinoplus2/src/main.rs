#![no_std]
#![no_main]

use framewright::Capabilities;
use framewright::arena::Bank;

unsafe extern "C" {
    static mut _ccm_start: u8;
    static mut _ccm_end: u8;
}

#[cortex_m_rt::entry]
fn main() -> ! {
    let (start, end) = (&raw mut _ccm_start, &raw mut _ccm_end);
    // SAFETY: `memory.x` puts nothing in the core-coupled RAM, whose clock runs from reset.
    let ccm = unsafe { Bank::from_raw(start, end.addr() - start.addr()) };
    // Used first, which leaves the SRAM to the requests that need DMA.
    firmware::run("Netduino Plus 2", [ccm.with_capabilities(Capabilities::FAST).with_rank(0)])
}
