//! The descriptor tables, and what happens on an interrupt or an exception.

use core::arch::naked_asm;

use spin::Once;
use x86_64::instructions::segmentation::{CS, DS, ES, SS, Segment};
use x86_64::registers::segmentation::SegmentSelector;
use x86_64::structures::gdt::{Descriptor, GlobalDescriptorTable};
use x86_64::structures::idt::InterruptDescriptorTable;
use x86_64::{PrivilegeLevel, VirtAddr};

use crate::arch::pc::{self, CALL, IPI, PAGE_FAULT, SPURIOUS, TIMER};
use crate::fault;

static GDT: GlobalDescriptorTable = {
    let mut table = GlobalDescriptorTable::new();
    table.append(Descriptor::kernel_code_segment());
    table
};
static IDT: Once<InterruptDescriptorTable> = Once::new();

/// What the entry code leaves on the stack.
#[repr(C)]
struct Trap {
    r11: u64,
    r10: u64,
    r9: u64,
    _other_scratch_registers: [u64; 5],
    rax: u64,
    vector: u64,
    error_code: u64,
    pc: usize,
    code_segment: u64,
    flags: u64,
    stack: u64,
    stack_segment: u64,
}

/// Resumes `user::run`, with interrupts masked, the thread's instruction in `r9` and the cause in `r10`.
fn leave_user_mode(trap: &mut Trap) {
    (trap.r9, trap.r10) = (trap.pc as u64, trap.error_code << 8 | trap.vector & 0xff);
    (trap.pc, trap.code_segment, trap.flags) = (trap.rax as usize, 8, 2);
    (trap.stack, trap.stack_segment) = (trap.r11, 0);
}

extern "sysv64" fn dispatch(trap: &mut Trap) {
    match trap.vector as u8 {
        PAGE_FAULT | CALL if trap.code_segment & 3 == 3 => leave_user_mode(trap),
        PAGE_FAULT => trap.pc = fault::resume_after(trap.pc, pc::fault_address()),
        vector => pc::interrupt(vector, trap.error_code as usize, trap.pc),
    }
}

/// The CPU aligns the stack to 16 bytes, and 16 words are pushed from there to the call.
#[unsafe(naked)]
unsafe extern "sysv64" fn entry<const VECTOR: u8, const HAS_ERROR_CODE: u8>() {
    naked_asm!(
        ".if {has_error_code} == 0",
        "push 0",
        ".endif",
        "push {vector}",
        ".irp register, rax, rcx, rdx, rsi, rdi, r8, r9, r10, r11",
        "push \\register",
        ".endr",
        "cld",
        "mov rdi, rsp",
        "call {dispatch}",
        ".irp register, r11, r10, r9, r8, rdi, rsi, rdx, rcx, rax",
        "pop \\register",
        ".endr",
        "add rsp, 16",
        "iretq",
        has_error_code = const HAS_ERROR_CODE,
        vector = const VECTOR,
        dispatch = sym dispatch,
    )
}

fn interrupt_table() -> InterruptDescriptorTable {
    let at = |entry: unsafe extern "sysv64" fn()| VirtAddr::from_ptr(entry as *const ());
    let mut table = InterruptDescriptorTable::new();
    // SAFETY: each entry knows whether its vector pushes an error code.
    unsafe {
        table.invalid_opcode.set_handler_addr(at(entry::<6, 0>));
        table.double_fault.set_handler_addr(at(entry::<8, 1>));
        table.general_protection_fault.set_handler_addr(at(entry::<13, 1>));
        table.page_fault.set_handler_addr(at(entry::<PAGE_FAULT, 1>));
        table[TIMER].set_handler_addr(at(entry::<TIMER, 0>));
        table[IPI].set_handler_addr(at(entry::<IPI, 0>));
        table[CALL]
            .set_handler_addr(at(entry::<CALL, 0>))
            .set_privilege_level(PrivilegeLevel::Ring3);
        table[SPURIOUS].set_handler_addr(at(entry::<SPURIOUS, 0>));
    }
    table
}

/// Loads both tables on this CPU.
pub(crate) fn init() {
    GDT.load();
    // SAFETY: entry 1 is the code segment, and 64-bit mode needs no data segments.
    unsafe {
        CS::set_reg(SegmentSelector::new(1, PrivilegeLevel::Ring0));
        SS::set_reg(SegmentSelector::NULL);
        DS::set_reg(SegmentSelector::NULL);
        ES::set_reg(SegmentSelector::NULL);
    }
    IDT.call_once(interrupt_table).load();
}
