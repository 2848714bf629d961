//! The Multiboot entry point, and the way of the other CPUs from real mode to their stacks. Paging is off in both.

use core::arch::{global_asm, naked_asm};
use core::ffi::CStr;
use core::ptr;

use recipes::multiboot::{self, Information};

use crate::arch::pc::{self, apic};
use crate::boot::{Boot, linked_image};
use crate::cpu::{STACK_SIZE, STACKS};

global_asm!(
    ".pushsection .text.boot, \"ax\"",
    ".balign 4",
    // The header: the magic number, a wish for aligned modules and the memory map, and the checksum.
    "    .long 0x1badb002, 3, -0x1badb002 - 3",
    ".global _start",
    "_start:",
    "    cld",
    "    mov ${stacks} + {stack_size}, %esp",
    "    xor %ebp, %ebp",
    "    push %ebx",
    "    push %eax",
    "    call {start}",
    ".popsection",
    // Copied to the start page.
    ".global trampoline",
    ".code16",
    "trampoline:",
    "    cli",
    "    xor %ax, %ax",
    "    mov %ax, %ds",
    "    lgdtl {page} + 4f - trampoline",
    "    mov $0x11, %eax",
    "    mov %eax, %cr0",
    "    ljmpl $8, ${page} + 2f - trampoline",
    ".code32",
    "2:  mov $16, %eax",
    "    mov %eax, %ds",
    "    mov %eax, %es",
    "    mov %eax, %ss",
    "    jmp *{page} + {arguments} + 8",
    "3:  .quad 0, 0x00cf9b000000ffff, 0x00cf93000000ffff",
    "4:  .word 23",
    "    .long {page} + 3b - trampoline",
    ".org trampoline + {arguments}",
    stacks = sym STACKS,
    stack_size = const STACK_SIZE,
    start = sym start,
    page = const apic::START_PAGE,
    arguments = const apic::TRAMPOLINE_SIZE,
    options(att_syntax),
);

/// # Safety
///
/// Only the entry code calls this.
unsafe extern "C" fn start(magic: u32, information: &Information) -> ! {
    pc::init();
    assert_eq!(magic, multiboot::MAGIC);
    let kernel = linked_image();
    // SAFETY: the information is the loader's, QEMU always passes a command line, and this is the only `Boot`.
    unsafe {
        let text = CStr::from_ptr(ptr::with_exposed_provenance(information.command_line as usize));
        let (_file, text) =
            text.to_str().expect("the command line is text").split_once(' ').unwrap_or_default();
        Boot::new("Multiboot", kernel, multiboot::regions(information, kernel), text).run()
    }
}

#[unsafe(naked)]
pub(crate) unsafe extern "C" fn take_a_stack() -> ! {
    naked_asm!(
        "mov eax, 1",
        "lock xadd [{next_index}], eax",
        "inc eax",
        "imul eax, eax, {stack_size}",
        "lea esp, [eax + {stacks}]",
        "call {start}",
        next_index = sym apic::NEXT_INDEX,
        stack_size = const STACK_SIZE,
        stacks = sym STACKS,
        start = sym apic::start,
    )
}
