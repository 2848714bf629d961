//! The trap vector and the timer.

use core::arch::{asm, global_asm};

use crate::{fault, timer};

// Saves the integer scratch registers. These kernels use no floating point.
global_asm!(
    ".balign 4",
    ".global trap_vector",
    "trap_vector:",
    "    addi sp, sp, -256",
    ".irp n, 1, 5, 6, 7, 10, 11, 12, 13, 14, 15, 16, 17, 28, 29, 30, 31",
    "    sd x\\n, 8 * \\n(sp)",
    ".endr",
    "    csrr a0, scause",
    "    csrr a1, sepc",
    "    csrr a2, stval",
    "    call {dispatch}",
    "    csrw sepc, a0",
    ".irp n, 1, 5, 6, 7, 10, 11, 12, 13, 14, 15, 16, 17, 28, 29, 30, 31",
    "    ld x\\n, 8 * \\n(sp)",
    ".endr",
    "    addi sp, sp, 256",
    "    sret",
    dispatch = sym dispatch,
);

/// Returns where to resume.
extern "C" fn dispatch(cause: u64, pc: usize, address: u64) -> usize {
    const TIMER: u64 = 1 << 63 | 5;
    const LOAD_PAGE_FAULT: u64 = 13;
    const STORE_PAGE_FAULT: u64 = 15;
    match cause {
        TIMER => {
            timer::interrupt();
            pc
        }
        LOAD_PAGE_FAULT | STORE_PAGE_FAULT => fault::resume_after(pc, address),
        _ => panic!("trap {cause:#x}, value {address:#x}, at {pc:#x}"),
    }
}

/// Installs the vector on this hart, and enables its timer interrupt.
pub(super) fn init() {
    arm_timer(None);
    // SAFETY: the vector is the one above.
    unsafe {
        asm!("la {0}, trap_vector", "csrw stvec, {0}", "csrw sie, {1}", out(reg) _, in(reg) 1 << 5);
    }
}

pub(crate) fn arm_timer(nanoseconds: Option<u32>) {
    const NANOSECONDS_A_TICK: u32 = 100;
    let now: u64;
    // SAFETY: reads the clock.
    unsafe { asm!("rdtime {}", out(reg) now, options(nomem, nostack)) };
    let deadline = nanoseconds.map_or(u64::MAX, |wait| now + u64::from(wait / NANOSECONDS_A_TICK));
    sbi_rt::set_timer(deadline).expect("OpenSBI has a timer");
}
