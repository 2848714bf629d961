//! The entry points of the first hart and of the others.

use core::arch::global_asm;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicPtr};

use super::traps;
use crate::cpu::{self, STACK_SIZE, STACKS};
use crate::{device_tree, paging};

/// The stack of the next hart to start; null once that hart has it.
static NEXT_STACK: AtomicPtr<u8> = AtomicPtr::new(core::ptr::null_mut());
static BOOTED: AtomicBool = AtomicBool::new(false);

// Every hart enters here, and none relies on the argument of `hart_start`: an older OpenSBI can
// wake a hart before it has stored the new address and argument.
global_asm!(
    ".section .text.boot, \"ax\"",
    ".global _start",
    "_start:",
    "    fence",
    "    lb t0, {booted}",
    "    bnez t0, 2f",
    "    la sp, {stacks} + {stack_size}",
    "    tail {first}",
    "2:  ld sp, {next_stack}",
    "    tail {other}",
    ".text",
    booted = sym BOOTED,
    stacks = sym STACKS,
    stack_size = const STACK_SIZE,
    next_stack = sym NEXT_STACK,
    first = sym start_first,
    other = sym start_other,
);

extern "C" fn start_first(hart: usize, tree: u64) -> ! {
    BOOTED.store(true, Relaxed);
    traps::init();
    // SAFETY: the only call, with what OpenSBI passed.
    unsafe { device_tree::start(tree, hart) }
}

extern "C" fn start_other() -> ! {
    NEXT_STACK.store(core::ptr::null_mut(), Release);
    // SAFETY: this hart has used only the image so far, which the tables identity-map.
    unsafe { super::activate(paging::root()) };
    traps::init();
    cpu::serve()
}

pub(crate) fn start_other_cpus() {
    let entry = crate::kernel_image().start().get() as usize;
    for index in 1..cpu::count() {
        NEXT_STACK.store(cpu::stack(index).end, Release);
        let hart = cpu::CPUS[index].hardware_id.load(Relaxed);
        sbi_rt::hart_start(hart, entry, 0).expect("OpenSBI starts the hart");
        while !NEXT_STACK.load(Acquire).is_null() {
            core::hint::spin_loop();
        }
    }
}
