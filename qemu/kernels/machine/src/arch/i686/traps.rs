//! The descriptor tables, and what happens on an interrupt or an exception.

use core::arch::{asm, naked_asm};

use spin::Once;

use crate::arch::pc::{self, CALL, IPI, PAGE_FAULT, SPURIOUS, TIMER};
use crate::fault;

/// Code and data over all addresses for rings 0 and 3, and places for two tasks.
static SEGMENTS: [u64; 7] = {
    const CODE: u64 = 0x00cf_9b00_0000_ffff;
    const DATA: u64 = 0x00cf_9300_0000_ffff;
    [0, CODE, DATA, CODE | 3 << 45, DATA | 3 << 45, 0, 0]
};
pub(super) const KERNEL_CODE: usize = 8;
pub(super) const KERNEL_DATA: usize = 2 * 8;
pub(super) const USER_CODE: usize = 3 * 8 + 3;
pub(super) const USER_DATA: usize = 4 * 8 + 3;
const FIRST_TASK: usize = 5 * 8;
pub(super) const SECOND_TASK: usize = 6 * 8;

/// A task state segment.
#[derive(Default)]
#[repr(C)]
pub(super) struct Task {
    pub(super) _link: usize,
    pub(super) ring_0_stack: usize,
    pub(super) ring_0_segment: usize,
    pub(super) _other_rings: [usize; 4],
    pub(super) root: usize,
    pub(super) pc: usize,
    pub(super) flags: usize,
    pub(super) _eax_to_ebx: [usize; 4],
    pub(super) stack: usize,
    pub(super) _ebp_to_edi: [usize; 3],
    /// ES, CS, SS and DS.
    pub(super) segments: [usize; 4],
    pub(super) _rest: [usize; 4],
}

/// Runs `work` as the first of two tasks, and then loads the kernel's own tables again. Interrupts are masked.
pub(super) fn with_tasks<R>(work: impl FnOnce(*mut Task, *mut Task) -> R) -> R {
    let mut tasks = [(); 2].map(|()| Task { ring_0_segment: KERNEL_DATA, ..Task::default() });
    let (mut segments, tasks) = (SEGMENTS, tasks.each_mut().map(core::ptr::from_mut));
    for (segment, task) in segments[FIRST_TASK / 8..].iter_mut().zip(tasks) {
        let (base, limit) = (task.expose_provenance() as u64, size_of::<Task>() as u64 - 1);
        *segment = limit | (base & 0xff_ffff) << 16 | 0x89 << 40 | base >> 24 << 56;
    }
    // SAFETY: the table has the kernel's segments, and stays until it is replaced below.
    unsafe {
        asm!("lgdt [{}]", "ltr {:x}", in(reg) &TablePointer::to(&segments), in(reg) FIRST_TASK)
    };
    let result = work(tasks[0], tasks[1]);
    load_descriptor_tables();
    core::hint::black_box(&mut segments);
    result
}

#[repr(C, packed)]
pub(super) struct TablePointer(u16, *const u64);

impl TablePointer {
    pub(super) fn to(table: &[u64]) -> Self {
        Self(size_of_val(table) as u16 - 1, table.as_ptr())
    }
}

/// What the entry code leaves on the stack.
#[repr(C)]
struct Trap {
    _edx_and_ecx: [usize; 2],
    eax: usize,
    ebx: usize,
    vector: usize,
    error_code: usize,
    pc: usize,
    code_segment: usize,
    flags: usize,
}

extern "C" fn dispatch(trap: &mut Trap) {
    match trap.vector as u8 {
        // Resumes `user::enter` with interrupts masked, the cause in `eax` and the thread's instruction in `ebx`.
        PAGE_FAULT | CALL if trap.code_segment != KERNEL_CODE => {
            (trap.eax, trap.ebx) = (trap.error_code << 8 | trap.vector & 0xff, trap.pc);
            (trap.pc, trap.code_segment, trap.flags) =
                ((super::user::resume as *const ()).addr(), KERNEL_CODE, 2);
        }
        PAGE_FAULT => trap.pc = fault::resume_after(trap.pc, pc::fault_address()),
        vector => pc::interrupt(vector, trap.error_code, trap.pc),
    }
}

#[unsafe(naked)]
unsafe extern "C" fn entry<const VECTOR: u8, const HAS_ERROR_CODE: u8>() {
    naked_asm!(
        ".if {has_error_code} == 0",
        "push 0",
        ".endif",
        "push {vector}",
        "push ebx", "push eax", "push ecx", "push edx",
        "cld",
        "push esp",
        "call {dispatch}",
        "add esp, 4",
        "pop edx", "pop ecx", "pop eax", "pop ebx",
        "add esp, 8",
        "iretd",
        has_error_code = const HAS_ERROR_CODE,
        vector = const VECTOR,
        dispatch = sym dispatch,
    )
}

fn gates() -> [u64; 256] {
    let entries: [(u8, unsafe extern "C" fn()); _] = [
        (6, entry::<6, 0>),
        (8, entry::<8, 1>),
        (13, entry::<13, 1>),
        (PAGE_FAULT, entry::<PAGE_FAULT, 1>),
        (TIMER, entry::<TIMER, 0>),
        (IPI, entry::<IPI, 0>),
        (CALL, entry::<CALL, 0>),
        (SPURIOUS, entry::<SPURIOUS, 0>),
    ];
    let mut gates = [0; 256];
    for (vector, entry) in entries {
        let (address, ring) = (entry as usize as u64, if vector == CALL { 3 } else { 0 });
        let kind = 0x8e << 40 | ring << 45 | (KERNEL_CODE as u64) << 16;
        gates[usize::from(vector)] = address & 0xffff | kind | address >> 16 << 48;
    }
    gates
}

/// Loads both tables on this CPU.
pub(crate) fn load_descriptor_tables() {
    static GATES: Once<[u64; 256]> = Once::new();
    // SAFETY: both tables stay. Ring 0 may use the data segment of ring 3, so no trap has to change it.
    unsafe {
        asm!(
            "lgdt ({})", "lidt ({})",
            "ljmp ${code}, $2f", "2:",
            "mov {stack:e}, %ss", "mov {data:e}, %ds", "mov {data:e}, %es",
            in(reg) &TablePointer::to(&SEGMENTS), in(reg) &TablePointer::to(GATES.call_once(gates)),
            code = const KERNEL_CODE, stack = in(reg) KERNEL_DATA, data = in(reg) USER_DATA,
            options(att_syntax),
        );
    }
}
