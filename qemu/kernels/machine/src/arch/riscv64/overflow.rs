//! Running on another stack, and surviving its overflow.

use core::arch::naked_asm;

extern "C" fn call(work: &fn()) -> u64 {
    work();
    0
}

/// Meanwhile the trap vector is one that uses no stack, and `sscratch` holds the caller's.
///
/// # Safety
///
/// As for `fault::run_on_stack`, with interrupts masked.
#[unsafe(naked)]
pub(crate) unsafe extern "C" fn run_on_stack(top: *mut u8, work: &fn()) -> u64 {
    naked_asm!(
        "    addi sp, sp, -256",
        ".irp n, 1, 8, 9, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27",
        "    sd x\\n, 8 * \\n(sp)",
        ".endr",
        "    lla t0, 2f",
        "    csrrw t0, stvec, t0",
        "    sd t0, (sp)",
        "    csrw sscratch, sp",
        "    mv sp, a0",
        "    mv a0, a1",
        "    call {call}",
        "    j 3f",
        ".balign 4",
        "2:  csrr a0, stval",
        "3:  csrr sp, sscratch",
        "    ld t0, (sp)",
        "    csrw stvec, t0",
        ".irp n, 1, 8, 9, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27",
        "    ld x\\n, 8 * \\n(sp)",
        ".endr",
        "    addi sp, sp, 256",
        "    ret",
        call = sym call,
    )
}
