//! What happens on an exception: a report, from a stack of the handler's own, and then the exit.

use alloc::boxed::Box;
use core::arch::naked_asm;

use x86_64::VirtAddr;
use x86_64::instructions::tables::load_tss;
use x86_64::registers::control::Cr2;
use x86_64::structures::gdt::{Descriptor, GlobalDescriptorTable};
use x86_64::structures::idt::InterruptDescriptorTable;
use x86_64::structures::tss::TaskStateSegment;

use crate::SPACE;

const INVALID_OPCODE: u8 = 6;
const DOUBLE_FAULT: u8 = 8;
const PROTECTION_FAULT: u8 = 13;
const PAGE_FAULT: u8 = 14;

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
    let selector = gdt.append(Descriptor::tss_segment(tss));
    gdt.load();

    let idt = Box::leak(Box::new(InterruptDescriptorTable::new()));
    let at = |entry: extern "sysv64" fn() -> !| VirtAddr::from_ptr(entry as *const ());
    // SAFETY: the selector is the new segment's, and no handler returns.
    unsafe {
        load_tss(selector);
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
        // The CPU pushes no error code for this one.
        ".if {vector} == {invalid_opcode}",
        "push 0",
        ".endif",
        "mov edi, {vector}",
        "pop rsi",
        "pop rdx",
        "call {report}",
        vector = const VECTOR,
        invalid_opcode = const INVALID_OPCODE,
        report = sym report,
    )
}

extern "sysv64" fn report(vector: u8, code: u64, instruction: u64) -> ! {
    let address = Cr2::read_raw();
    match (vector, SPACE.guard_at(address)) {
        (PAGE_FAULT, Some(guard)) => panic!("{guard}"),
        (PAGE_FAULT, None) => {
            panic!("page fault, code {code:#x}, on {address:#x} at {instruction:#x}")
        }
        _ => panic!("exception {vector}, code {code:#x}, at {instruction:#x}"),
    }
}
