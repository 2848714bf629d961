//! Ring 3.

use core::arch::naked_asm;

use super::traps::{self, USER_CODE, USER_DATA};
use crate::arch::pc::{self, CALL};
use crate::user::{Thread, Trap};

#[unsafe(naked)]
pub(crate) unsafe extern "C" fn add() {
    naked_asm!("2: add [edi], ecx", "add edi, edx", "cmp edi, esi", "jb 2b", "int {}", const CALL)
}

#[unsafe(naked)]
pub(crate) unsafe extern "C" fn sum() {
    naked_asm!("2: add ecx, [edi]", "add edi, edx", "cmp edi, esi", "jb 2b", "int {}", const CALL)
}

#[repr(C)]
struct Registers {
    pc: usize,
    edi: usize,
    esi: usize,
    edx: usize,
    ecx: usize,
}

/// Returns the cause of the trap, through [`resume`], and updates `pc`, `edi` and `ecx`.
#[unsafe(naked)]
unsafe extern "C" fn enter(registers: &mut Registers, kernel_stack: *mut usize) -> usize {
    naked_asm!(
        "push ebx", "push esi", "push edi", "push ebp",
        "mov eax, [esp + 24]", "mov [eax], esp",
        "mov eax, [esp + 20]",
        "push {data}", "push 0", "push {interrupts_on}", "push {code}", "push dword ptr [eax]",
        "mov edi, [eax + 4]", "mov esi, [eax + 8]", "mov edx, [eax + 12]", "mov ecx, [eax + 16]",
        "iretd",
        code = const USER_CODE, data = const USER_DATA, interrupts_on = const 0x202,
    )
}

/// The trap's return has left the thread's stack pointer and its segment on the stack.
#[unsafe(naked)]
pub(super) unsafe extern "C" fn resume() {
    naked_asm!(
        "add esp, 8",
        "mov edx, [esp + 20]",
        "mov [edx], ebx",
        "mov [edx + 4], edi",
        "mov [edx + 16], ecx",
        "pop ebp",
        "pop edi",
        "pop esi",
        "pop ebx",
        "ret",
    )
}

/// # Safety
///
/// As for `Thread::run`, with interrupts masked.
pub(crate) unsafe fn run(thread: &mut Thread) -> Trap {
    let [pc, edi, esi, edx, ecx] =
        [thread.pc, thread.address, thread.end, thread.step, thread.value]
            .map(|it| usize::try_from(it).unwrap());
    let mut registers = Registers { pc, edi, esi, edx, ecx };
    // SAFETY: a routine traps only in the ways that come back.
    let cause =
        traps::with_tasks(|own, _| unsafe { enter(&mut registers, &raw mut (*own).ring_0_stack) });
    [thread.pc, thread.address, thread.value] =
        [registers.pc, registers.edi, registers.ecx].map(|it| it as u64);
    pc::trap(cause)
}
