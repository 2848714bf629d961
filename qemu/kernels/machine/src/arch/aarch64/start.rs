//! The entry points of the first CPU and of the others.

use core::arch::{global_asm, naked_asm};
use core::sync::atomic::Ordering::Relaxed;

use super::{RAM_START, traps};
use crate::cpu::{self, STACK_SIZE, STACKS};
use crate::{device_tree, paging};

global_asm!(
    ".section .text.boot, \"ax\"",
    ".global _start",
    "_start:",
    "    ldr x0, ={stacks} + {stack_size}",
    "    mov sp, x0",
    "    b {start}",
    ".text",
    stacks = sym STACKS,
    stack_size = const STACK_SIZE,
    start = sym start_first,
);

extern "C" fn start_first() -> ! {
    traps::init();
    // SAFETY: the only call. For an ELF kernel QEMU starts CPU 0, with the tree at the start of RAM.
    unsafe { device_tree::start(RAM_START, 0) }
}

/// The caches go on before the first store, which the other CPUs' caches would otherwise hide.
#[unsafe(naked)]
unsafe extern "C" fn take_stack(top: *mut u8) -> ! {
    naked_asm!(
        "mov sp, x0",
        "adrp x0, {root}",
        "bl {turn_on}",
        "b {start}",
        root = sym paging::TABLES,
        turn_on = sym super::mmu::turn_on,
        start = sym start_other,
    )
}

extern "C" fn start_other() -> ! {
    traps::init();
    cpu::serve()
}

pub(crate) fn start_other_cpus() {
    for index in 1..cpu::count() {
        let id = cpu::CPUS[index].hardware_id.load(Relaxed) as u64;
        let entry = (take_stack as *const ()).addr() as u64;
        smccc::psci::cpu_on::<smccc::Hvc>(id, entry, cpu::stack(index).end.addr() as u64)
            .expect("PSCI starts the CPU");
    }
}
