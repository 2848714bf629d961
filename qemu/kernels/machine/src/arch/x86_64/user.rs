//! Ring 3.

use core::arch::{asm, naked_asm};

use x86_64::instructions::tables::load_tss;
use x86_64::structures::gdt::{Descriptor, GlobalDescriptorTable};
use x86_64::structures::tss::TaskStateSegment;

use super::traps;
use crate::arch::pc;
use crate::user::{Thread, Trap};

#[unsafe(naked)]
pub(crate) unsafe extern "sysv64" fn add() {
    naked_asm!("2: add [rdi], rcx", "add rdi, rdx", "cmp rdi, rsi", "jb 2b", "int {}", const pc::CALL)
}

#[unsafe(naked)]
pub(crate) unsafe extern "sysv64" fn sum() {
    naked_asm!("2: add rcx, [rdi]", "add rdi, rdx", "cmp rdi, rsi", "jb 2b", "int {}", const pc::CALL)
}

/// A trap comes back to the address in `rax`, on the stack in `r11`, as `traps::leave_user_mode` says.
///
/// # Safety
///
/// As for `Thread::run`, with interrupts masked.
pub(crate) unsafe fn run(thread: &mut Thread) -> Trap {
    const INTERRUPTS_ON: u64 = 0x202;
    let (mut segment, mut gdt) = (TaskStateSegment::new(), GlobalDescriptorTable::<8>::new());
    let (tss, cause): (_, u64);
    // SAFETY: both tables stay until the kernel's own are loaded again, and a routine traps only in the ways that come back.
    unsafe {
        tss = &raw mut segment;
        gdt.append(Descriptor::kernel_code_segment());
        let [code, data] = [Descriptor::user_code_segment(), Descriptor::user_data_segment()]
            .map(|it| gdt.append(it).0);
        let task = gdt.append(Descriptor::tss_segment_unchecked(tss));
        gdt.load_unsafe();
        load_tss(task);
        asm!(
            "mov [r10], rsp", "mov r11, rsp",
            "push {data}", "push 0", "push {flags}", "push {code}", "push r9",
            "lea rax, [rip + 2f]", "iretq", "2:",
            data = in(reg) u64::from(data), code = in(reg) u64::from(code), flags = const INTERRUPTS_ON,
            inout("r10") &raw mut (*tss).privilege_stack_table => cause, inout("r9") thread.pc,
            inout("rdi") thread.address, in("rsi") thread.end, in("rdx") thread.step, inout("rcx") thread.value,
            out("rax") _, out("r11") _,
        );
    }
    traps::init();
    pc::trap(cause as usize)
}
