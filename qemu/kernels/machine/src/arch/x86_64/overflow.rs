//! Running on another stack, and surviving its overflow.

use core::arch::naked_asm;

use spin::Once;
use x86_64::VirtAddr;
use x86_64::instructions::tables::load_tss;
use x86_64::structures::gdt::{Descriptor, GlobalDescriptorTable};
use x86_64::structures::idt::InterruptDescriptorTable;
use x86_64::structures::tss::TaskStateSegment;

use super::traps;

static mut CALLER_STACK: u64 = 0;
/// Takes only the words that the CPU pushes for the fault.
static mut FAULT_STACK: [u128; 8] = [0; 8];

/// # Safety
///
/// As for `fault::run_on_stack`, with interrupts masked.
pub(crate) unsafe fn run_on_stack(top: *mut u8, work: &fn()) -> u64 {
    static TSS: Once<TaskStateSegment> = Once::new();
    static GDT: Once<GlobalDescriptorTable> = Once::new();
    static IDT: Once<InterruptDescriptorTable> = Once::new();

    let idt = IDT.call_once(|| {
        let (mut tss, mut gdt) = (TaskStateSegment::new(), GlobalDescriptorTable::new());
        tss.interrupt_stack_table[0] = VirtAddr::from_ptr((&raw const FAULT_STACK).wrapping_add(1));
        gdt.append(Descriptor::kernel_code_segment());
        let selector = gdt.append(Descriptor::tss_segment(TSS.call_once(|| tss)));
        GDT.call_once(|| gdt).load();
        let mut idt = InterruptDescriptorTable::new();
        // SAFETY: the selector is that of the new segment, whose first stack is the handler's alone.
        unsafe {
            load_tss(selector);
            let handler = VirtAddr::from_ptr(on_fault as *const ());
            idt.page_fault.set_handler_addr(handler).set_stack_index(0);
        }
        idt
    });
    idt.load();
    // SAFETY: `top` ends a stack that nothing else uses.
    let address = unsafe { switch(top, work) };
    traps::init();
    address
}

extern "sysv64" fn call(work: &fn()) -> u64 {
    work();
    0
}

#[unsafe(naked)]
unsafe extern "sysv64" fn switch(top: *mut u8, work: &fn()) -> u64 {
    naked_asm!(
        ".irp register, rbx, rbp, r12, r13, r14, r15",
        "push \\register",
        ".endr",
        "mov [rip + {caller_stack}], rsp",
        "mov rsp, rdi",
        "mov rdi, rsi",
        "call {call}",
        "jmp {switch_back}",
        caller_stack = sym CALLER_STACK,
        call = sym call,
        switch_back = sym switch_back,
    )
}

#[unsafe(naked)]
unsafe extern "sysv64" fn on_fault() {
    naked_asm!("mov rax, cr2", "jmp {}", sym switch_back)
}

/// Returns from `switch`, with `rax`.
#[unsafe(naked)]
unsafe extern "sysv64" fn switch_back() {
    naked_asm!(
        "mov rsp, [rip + {caller_stack}]",
        ".irp register, r15, r14, r13, r12, rbp, rbx",
        "pop \\register",
        ".endr",
        "ret",
        caller_stack = sym CALLER_STACK,
    )
}
