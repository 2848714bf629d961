//! framewright for C: one [`Memory`] behind the functions of `include/framewright.h`.
//!
//! The header is generated from this source, so the comments on exported items are written for C
//! programmers. The rules that hold for every call, the contract on pointers among them, are at the top
//! of the header (see `cbindgen.toml`).

#![no_std]
#![allow(non_camel_case_types, reason = "exported types have the names that C sees")]

// In the order of the header.
mod status;

mod start;

mod hooks;

mod frames;

mod frame_data;

mod heap;

mod cache;

mod vm;

mod types;

mod object;

mod process;

mod pressure;

mod report;

mod failure;

mod debug;

#[cfg(target_arch = "aarch64")]
mod copy;

use core::panic::PanicInfo;

use framewright::Memory;
use framewright::platform::Native;

type Machine = Native<hooks::Current>;

static MEMORY: Memory<Machine> = Memory::new();

/// A bad free with no hook and no status leads here, and damaged metadata might. The kernel's fault handler takes over.
#[panic_handler]
fn panic(info: &PanicInfo) -> ! {
    hooks::print(format_args!("framewright: {}\n", info.message()));
    // SAFETY: an undefined instruction, which only traps.
    unsafe {
        #[cfg(target_arch = "aarch64")]
        core::arch::asm!("udf #0", options(noreturn));
        #[cfg(target_arch = "riscv64")]
        core::arch::asm!("unimp", options(noreturn));
        #[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
        core::arch::asm!("ud2", options(noreturn));
    }
}
