//! Running on another stack, and surviving its overflow. In ring 0 only a switch of tasks gives a handler a stack of its own.

use core::arch::{asm, naked_asm};

use super::traps::{self, KERNEL_CODE, KERNEL_DATA, SECOND_TASK, TablePointer, Task, USER_DATA};
use crate::arch::pc::PAGE_FAULT;

/// # Safety
///
/// As for `fault::run_on_stack`, with interrupts masked.
pub(crate) unsafe fn run_on_stack(top: *mut u8, work: &fn()) -> u64 {
    const TASK_GATE: u64 = 0x85 << 40;
    let mut gates = [0; PAGE_FAULT as usize + 1];
    gates[usize::from(PAGE_FAULT)] = TASK_GATE | (SECOND_TASK as u64) << 16;
    // SAFETY: the tables stay until the kernel's own are loaded again. The handler goes on where `switch` began.
    traps::with_tasks(|_, handler| unsafe {
        let root: usize;
        asm!("mov {}, cr3", "lidt [{}]", out(reg) root, in(reg) &TablePointer::to(&gates));
        let (pc, segments) =
            ((on_fault as *const ()).addr(), [USER_DATA, KERNEL_CODE, KERNEL_DATA, USER_DATA]);
        handler.write(Task { root, pc, flags: 2, segments, ..Task::default() });
        switch(top, work, &raw mut (*handler).stack) as u64
    })
}

extern "C" fn call(work: &fn()) -> usize {
    work();
    0
}

#[unsafe(naked)]
unsafe extern "C" fn switch(top: *mut u8, work: &fn(), handler_stack: *mut usize) -> usize {
    naked_asm!(
        "push ebx", "push esi", "push edi", "push ebp",
        "mov ebx, esp", "mov eax, [ebx + 28]", "mov [eax], ebx",
        "mov esp, [ebx + 20]", "push dword ptr [ebx + 24]", "call {call}",
        "mov esp, ebx", "jmp {switch_back}",
        call = sym call,
        switch_back = sym switch_back,
    )
}

/// Drops the error code, and the two flags that a switch of tasks sets.
#[unsafe(naked)]
unsafe extern "C" fn on_fault() {
    naked_asm!("mov dword ptr [esp], 2", "popfd", "clts", "mov eax, cr2", "jmp {}", sym switch_back)
}

/// Returns from `switch`, with `eax`.
#[unsafe(naked)]
unsafe extern "C" fn switch_back() {
    naked_asm!("pop ebp", "pop edi", "pop esi", "pop ebx", "ret")
}
