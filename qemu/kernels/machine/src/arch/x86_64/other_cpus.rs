//! The way of the other CPUs from real mode to their stacks.

use core::arch::{global_asm, naked_asm};

use crate::arch::pc::apic::{NEXT_INDEX, START_PAGE, TRAMPOLINE_SIZE, start};
use crate::cpu::{STACK_SIZE, STACKS};

// Copied to the start page. Goes from real mode straight to 64-bit mode, on the tables and to the
// address that follow it there.
global_asm!(
    ".global trampoline",
    ".code16",
    "trampoline:",
    "    cli",
    "    xor %ax, %ax",
    "    mov %ax, %ds",
    "    mov {page} + {arguments}, %eax",
    "    mov %eax, %cr3",
    "    mov $0x20, %eax",
    "    mov %eax, %cr4",
    "    mov $0xc0000080, %ecx",
    "    rdmsr",
    "    or $0x100, %eax",
    "    wrmsr",
    "    lgdtl {page} + 4f - trampoline",
    "    mov $0x80000011, %eax",
    "    mov %eax, %cr0",
    "    ljmpl $8, ${page} + 2f - trampoline",
    ".code64",
    "2:  jmp *{page} + {arguments} + 8",
    "3:  .quad 0, 0x00af9b000000ffff",
    "4:  .word 15",
    "    .long {page} + 3b - trampoline",
    ".org trampoline + {arguments}",
    page = const START_PAGE,
    arguments = const TRAMPOLINE_SIZE,
    options(att_syntax),
);

#[unsafe(naked)]
pub(crate) unsafe extern "C" fn take_a_stack() -> ! {
    naked_asm!(
        "mov eax, 1",
        "lock xadd [rip + {next_index}], eax",
        "inc eax",
        "imul eax, eax, {stack_size}",
        "lea rsp, [rip + {stacks}]",
        "add rsp, rax",
        "call {start}",
        next_index = sym NEXT_INDEX,
        stack_size = const STACK_SIZE,
        stacks = sym STACKS,
        start = sym start,
    )
}
