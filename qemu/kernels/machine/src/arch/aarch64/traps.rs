//! The vector table, the interrupt controller and the virtual timer.

use core::arch::{asm, global_asm};
use core::ptr;

use crate::{fault, timer};

pub(super) const DISTRIBUTOR: u64 = 0x0800_0000;
pub(super) const CPU_INTERFACE: u64 = 0x0801_0000;
const TIMER: u32 = 27;

// All 16 vectors save the scratch registers and pass their own number to `dispatch`.
global_asm!(
    ".balign 2048",
    ".global vectors",
    "vectors:",
    ".irp vector, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15",
    ".balign 128",
    "    stp x0, x1, [sp, #-160]!",
    "    mov x0, #\\vector",
    "    b 2f",
    ".endr",
    "2:",
    ".irp n, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18",
    "    str x\\n, [sp, #8 * \\n]",
    ".endr",
    "    str x30, [sp, #152]",
    "    mrs x1, elr_el1",
    "    bl {dispatch}",
    "    msr elr_el1, x0",
    "    ldr x30, [sp, #152]",
    ".irp n, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18",
    "    ldr x\\n, [sp, #8 * \\n]",
    ".endr",
    "    ldp x0, x1, [sp], #160",
    "    eret",
    dispatch = sym dispatch,
);

fn register(address: u64) -> *mut u32 {
    ptr::with_exposed_provenance_mut(address as usize)
}

/// Returns where to resume.
extern "C" fn dispatch(vector: u64, pc: usize) -> usize {
    const SYNCHRONOUS: u64 = 4;
    const IRQ: u64 = 5;
    const DATA_ABORT: u64 = 0x25;

    if vector == IRQ {
        // SAFETY: acknowledges the interrupt at the identity-mapped controller.
        let interrupt = unsafe { register(CPU_INTERFACE + 0x0c).read_volatile() };
        if interrupt == TIMER {
            timer::interrupt();
            // SAFETY: ends the same interrupt.
            unsafe { register(CPU_INTERFACE + 0x10).write_volatile(interrupt) };
        }
        return pc;
    }
    let (syndrome, address): (u64, u64);
    // SAFETY: reads system registers.
    unsafe { asm!("mrs {}, esr_el1", "mrs {}, far_el1", out(reg) syndrome, out(reg) address) };
    assert!(
        vector == SYNCHRONOUS && syndrome >> 26 == DATA_ABORT,
        "exception {vector}, syndrome {syndrome:#x}, at {pc:#x}"
    );
    fault::resume_after(pc, address)
}

/// Installs the vectors on this CPU, and lets its timer through the controller.
pub(super) fn init() {
    // SAFETY: the table is the one above. The writes enable the distributor, the timer's interrupt,
    // every priority and this CPU's interface.
    unsafe {
        asm!("adrp {0}, vectors", "add {0}, {0}, :lo12:vectors", "msr vbar_el1, {0}", "isb", out(reg) _);
        register(DISTRIBUTOR).write_volatile(1);
        register(DISTRIBUTOR + 0x100).write_volatile(1 << TIMER);
        register(CPU_INTERFACE + 4).write_volatile(0xff);
        register(CPU_INTERFACE).write_volatile(1);
    }
}

pub(crate) fn arm_timer(nanoseconds: Option<u32>) {
    // SAFETY: only programs this CPU's timer.
    unsafe {
        let hertz: u64;
        asm!("mrs {}, cntfrq_el0", out(reg) hertz);
        let ticks = u64::from(nanoseconds.unwrap_or(0)) * hertz / 1_000_000_000;
        let enable = u64::from(nanoseconds.is_some());
        asm!("msr cntv_tval_el0, {}", "msr cntv_ctl_el0, {}", "isb", in(reg) ticks, in(reg) enable);
    }
}
