//! Running on another stack, and surviving its overflow.

use core::arch::naked_asm;

extern "C" fn call(work: &fn()) -> u64 {
    work();
    0
}

/// Meanwhile the vectors are a table that uses no stack, and `TPIDR_EL1` holds the caller's.
///
/// # Safety
///
/// As for `fault::run_on_stack`, with interrupts masked.
#[unsafe(naked)]
pub(crate) unsafe extern "C" fn run_on_stack(top: *mut u8, work: &fn()) -> u64 {
    naked_asm!(
        "    sub sp, sp, #112",
        ".irp n, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30",
        "    str x\\n, [sp, #8 * (\\n - 19)]",
        ".endr",
        "    mrs x2, vbar_el1",
        "    mrs x3, daif",
        "    stp x2, x3, [sp, #96]",
        "    mov x2, sp",
        "    msr tpidr_el1, x2",
        "    adr x2, 3f",
        "    msr vbar_el1, x2",
        "    isb",
        "    mov sp, x0",
        "    mov x0, x1",
        "    bl {call}",
        "2:  mrs x2, tpidr_el1",
        "    mov sp, x2",
        "    ldp x2, x3, [sp, #96]",
        "    msr vbar_el1, x2",
        "    msr daif, x3",
        "    isb",
        ".irp n, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30",
        "    ldr x\\n, [sp, #8 * (\\n - 19)]",
        ".endr",
        "    add sp, sp, #112",
        "    ret",
        ".balign 2048",
        // The fifth vector takes synchronous exceptions from this level.
        "3:  .skip 4 * 128",
        "    mrs x0, far_el1",
        "    b 2b",
        call = sym call,
    )
}
