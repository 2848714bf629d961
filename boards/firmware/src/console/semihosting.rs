//! Logs and the exit status go to the emulator. On a real board this would need a debugger.

use defmt_semihosting as _;

pub fn finish() -> ! {
    semihosting::process::exit(0)
}

pub fn fail() -> ! {
    semihosting::process::exit(1)
}
