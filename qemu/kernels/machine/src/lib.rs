//! What a kernel needs from one of QEMU's machines, in the same form on every architecture.
//!
//! A kernel names its main function with [`entry!`]. That runs on CPU 0 with interrupts masked and
//! physical addresses as virtual ones: the MMU is off, or on x86-64 identity-mapped. If it returns,
//! the machine reports success to the runner; a panic or a stray fault reports failure.

#![no_std]

pub mod arch;
mod boot;
#[cfg(target_os = "none")]
pub mod checkpoint;
pub mod console;
pub mod cpu;
#[cfg(any(target_arch = "aarch64", target_arch = "riscv64"))]
pub mod device_tree;
pub mod fault;
pub mod paging;
pub mod timer;
pub mod user;

use core::panic::PanicInfo;

pub use boot::{Boot, kernel_image};

/// The framewright platform of this machine.
pub type Machine = arch::Platform<cpu::Current>;

/// Names the kernel's main function, a `fn(Boot)`.
#[macro_export]
macro_rules! entry {
    ($main:path) => {
        #[unsafe(no_mangle)]
        fn kernel_main(boot: $crate::Boot) {
            $main(boot)
        }
    };
}

#[panic_handler]
fn panic(info: &PanicInfo) -> ! {
    arch::mask_interrupts();
    println!("CPU {} {info}", cpu::index());
    arch::exit(false)
}
