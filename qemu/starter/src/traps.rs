//! What happens on an exception, an interrupt or a system call. An exception in the kernel is reported, and ends it.

use alloc::boxed::Box;
use core::arch::naked_asm;

use x86_64::instructions::segmentation::{SS, Segment};
use x86_64::instructions::tables::load_tss;
use x86_64::registers::control::Cr2;
use x86_64::structures::gdt::{Descriptor, GlobalDescriptorTable, SegmentSelector};
use x86_64::structures::idt::InterruptDescriptorTable;
use x86_64::structures::tss::TaskStateSegment;
use x86_64::{PrivilegeLevel, VirtAddr};

use crate::{SPACE, smp, user};

const INVALID_OPCODE: u8 = 6;
const DOUBLE_FAULT: u8 = 8;
const PROTECTION_FAULT: u8 = 13;
pub const PAGE_FAULT: u8 = 14;
pub const FLUSH: u8 = 0x40;
pub const CALL: u8 = 0x80;

/// What a trap leaves on the stack. The handler returns to whatever this then says.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Registers {
    pub others: [u64; 13],
    pub rdi: u64,
    pub rax: u64,
    pub vector: u64,
    pub error_code: u64,
    pub instruction: u64,
    pub code_segment: u64,
    pub flags: u64,
    pub stack: u64,
    pub stack_segment: u64,
}

impl Registers {
    /// For the start of a program, with interrupts open. The segments are those of `init`.
    pub fn user(instruction: u64, stack: u64) -> Self {
        Self {
            instruction,
            stack,
            code_segment: 0x13,
            stack_segment: 0x1b,
            flags: 0x202,
            ..Self::default()
        }
    }

    pub fn is_user(&self) -> bool {
        self.code_segment & 3 == 3
    }
}

/// Loads the descriptor tables. Handlers run on the stack that ends at `stack_top`, since after an
/// overflow the faulting one has no room for them.
///
/// # Safety
///
/// That stack is the handlers' for good.
pub unsafe fn init(stack_top: VirtAddr) {
    let tss = Box::leak(Box::new(TaskStateSegment::new()));
    tss.interrupt_stack_table[0] = stack_top;
    let gdt = Box::leak(Box::new(GlobalDescriptorTable::new()));
    // In the place that it has in `boot.s`, so CS stays valid.
    gdt.append(Descriptor::kernel_code_segment());
    gdt.append(Descriptor::user_code_segment());
    gdt.append(Descriptor::user_data_segment());
    let selector = gdt.append(Descriptor::tss_segment(tss));
    gdt.load();

    let idt = Box::leak(Box::new(InterruptDescriptorTable::new()));
    let at = |entry: extern "sysv64" fn() -> !| VirtAddr::from_ptr(entry as *const ());
    // SAFETY: the selector is the new segment's, and each entry knows whether its vector has an error code.
    unsafe {
        load_tss(selector);
        SS::set_reg(SegmentSelector::NULL);
        let call = idt[CALL].set_handler_addr(at(entry::<CALL>));
        call.set_privilege_level(PrivilegeLevel::Ring3).set_stack_index(0);
        idt[FLUSH].set_handler_addr(at(entry::<FLUSH>)).set_stack_index(0);
        idt.invalid_opcode.set_handler_addr(at(entry::<INVALID_OPCODE>)).set_stack_index(0);
        idt.double_fault.set_handler_addr(at(entry::<DOUBLE_FAULT>)).set_stack_index(0);
        let protection_fault = &mut idt.general_protection_fault;
        protection_fault.set_handler_addr(at(entry::<PROTECTION_FAULT>)).set_stack_index(0);
        idt.page_fault.set_handler_addr(at(entry::<PAGE_FAULT>)).set_stack_index(0);
    }
    idt.load();
}

#[unsafe(naked)]
extern "sysv64" fn entry<const VECTOR: u8>() -> ! {
    naked_asm!(
        // The CPU pushes an error code only for some vectors.
        ".if {vector} < 8 || {vector} > 14",
        "push 0",
        ".endif",
        "push {vector}",
        ".irp register, rax, rdi, rbx, rcx, rdx, rsi, rbp, r8, r9, r10, r11, r12, r13, r14, r15",
        "push \\register",
        ".endr",
        "cld",
        "mov rdi, rsp",
        "call {dispatch}",
        ".irp register, r15, r14, r13, r12, r11, r10, r9, r8, rbp, rsi, rdx, rcx, rbx, rdi, rax",
        "pop \\register",
        ".endr",
        "add rsp, 16",
        "iretq",
        vector = const VECTOR,
        dispatch = sym dispatch,
    )
}

extern "sysv64" fn dispatch(registers: &mut Registers) {
    let Registers { vector, error_code: code, instruction, .. } = *registers;
    if vector as u8 == FLUSH {
        return smp::on_flush_interrupt();
    } else if registers.is_user() || vector as u8 == CALL {
        return user::on_trap(registers);
    }
    let address = Cr2::read_raw();
    match (vector as u8, SPACE.guard_at(address)) {
        (PAGE_FAULT, Some(guard)) => panic!("{guard}"),
        (PAGE_FAULT, None) => {
            panic!("page fault, code {code:#x}, on {address:#x} at {instruction:#x}")
        }
        _ => panic!("exception {vector}, code {code:#x}, at {instruction:#x}"),
    }
}
