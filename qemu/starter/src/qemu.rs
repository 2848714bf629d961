//! The serial port and the ways out of QEMU.

use core::fmt;

use uart_16550::Uart16550;
use x86_64::instructions::hlt;
use x86_64::instructions::port::Port;

pub struct Serial;

impl fmt::Write for Serial {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        // SAFETY: COM1, which nothing else uses.
        let mut port = unsafe { Uart16550::new_port(0x3f8) }.map_err(|_| fmt::Error)?;
        port.send_bytes_exact(text.as_bytes());
        Ok(())
    }
}

#[macro_export]
macro_rules! println {
    ($($argument:tt)*) => {{
        use core::fmt::Write as _;
        let _ = writeln!($crate::qemu::Serial, $($argument)*);
    }};
}

/// Fails if this is not the machine's first start. A triple fault resets it, and QEMU's `-no-reboot`
/// would turn that into status 0.
pub fn exit_if_reset() {
    /// A byte of the CMOS that the firmware leaves alone. It outlasts a reset, but not QEMU.
    const STARTED: u8 = 0x50;
    let (mut index, mut data) = (Port::<u8>::new(0x70), Port::<u8>::new(0x71));
    // SAFETY: reads that byte, and sets it.
    let has_started = unsafe {
        index.write(STARTED);
        let earlier = data.read();
        data.write(1);
        earlier != 0
    };
    if has_started {
        println!("the machine was reset, as by a triple fault");
        exit(false);
    }
}

/// Ends QEMU with status 0, by switching the machine off, or with status 3.
pub fn exit(success: bool) -> ! {
    let (port, value) = if success { (0x604, 0x2000_u16) } else { (0xf4, 1) };
    // SAFETY: the ACPI control register, or the `isa-debug-exit` device of `.cargo/config.toml`.
    unsafe { Port::new(port).write(value) };
    loop {
        hlt();
    }
}
