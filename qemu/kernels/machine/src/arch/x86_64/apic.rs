//! The local APIC: the timer, interrupts between CPUs, and starting the other CPUs.

use core::arch::{global_asm, naked_asm};
use core::ptr;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use framewright::platform::Platform;

use super::traps;
use crate::cpu::{self, STACK_SIZE, STACKS};
use crate::{Machine, paging};

/// Where the other CPUs start, in real mode. A kernel that uses them must own this frame.
pub const START_PAGE: u64 = 0x8000;
pub(super) const BASE: u64 = 0xfee0_0000;

#[derive(Clone, Copy)]
enum Register {
    Id = 0x20,
    EndOfInterrupt = 0xb0,
    Spurious = 0xf0,
    Command = 0x300,
    Destination = 0x310,
    Timer = 0x320,
    TimerCount = 0x380,
    TimerDivider = 0x3e0,
}

impl Register {
    fn address(self) -> *mut u32 {
        ptr::with_exposed_provenance_mut(BASE as usize + self as usize)
    }

    fn read(self) -> u32 {
        // SAFETY: the APIC is always identity-mapped.
        unsafe { self.address().read_volatile() }
    }

    fn write(self, value: u32) {
        // SAFETY: the APIC is always identity-mapped, and only this module uses it.
        unsafe { self.address().write_volatile(value) }
    }
}

/// Enables this CPU's APIC.
pub(super) fn init() {
    const ENABLE: u32 = 1 << 8;
    const DIVIDE_BY_1: u32 = 0b1011;
    Register::Spurious.write(ENABLE | u32::from(traps::SPURIOUS));
    Register::TimerCount.write(0);
    Register::TimerDivider.write(DIVIDE_BY_1);
    Register::Timer.write(traps::TIMER.into());
    cpu::CPUS[cpu::index()].hardware_id.store(Register::Id.read() as usize >> 24, Relaxed);
}

pub(super) fn end_of_interrupt() {
    Register::EndOfInterrupt.write(0);
}

pub(crate) fn arm_timer(nanoseconds: Option<u32>) {
    // QEMU's APIC counts at 1 GHz.
    Register::TimerCount.write(nanoseconds.unwrap_or(0));
}

/// Makes CPU `index`, which has been started, run the [`on_ipi`](super::on_ipi) handler.
pub fn send_ipi(index: usize) {
    Machine::masked(|| {
        Register::Destination.write((cpu::CPUS[index].hardware_id.load(Relaxed) as u32) << 24);
        Register::Command.write(traps::IPI.into());
    });
}

// Copied to the start page. Goes from real mode straight to 64-bit mode, on the tables and to the
// address that follow it there.
global_asm!(
    ".global trampoline",
    ".code16",
    "trampoline:",
    "    cli",
    "    xor %ax, %ax",
    "    mov %ax, %ds",
    "    mov {page} + {arguments}, %eax",
    "    mov %eax, %cr3",
    "    mov $0x20, %eax",
    "    mov %eax, %cr4",
    "    mov $0xc0000080, %ecx",
    "    rdmsr",
    "    or $0x100, %eax",
    "    wrmsr",
    "    lgdtl {page} + 4f - trampoline",
    "    mov $0x80000011, %eax",
    "    mov %eax, %cr0",
    "    ljmpl $8, ${page} + 2f - trampoline",
    ".code64",
    "2:  jmp *{page} + {arguments} + 8",
    "3:  .quad 0, 0x00af9b000000ffff",
    "4:  .word 15",
    "    .long {page} + 3b - trampoline",
    ".org trampoline + {arguments}",
    page = const START_PAGE,
    arguments = const TRAMPOLINE_SIZE,
    options(att_syntax),
);

const TRAMPOLINE_SIZE: usize = 128;

/// The CPUs start together, and take their indices in the order of their arrival.
static NEXT_INDEX: AtomicU32 = AtomicU32::new(1);

#[unsafe(naked)]
unsafe extern "sysv64" fn take_a_stack() -> ! {
    naked_asm!(
        "mov eax, 1",
        "lock xadd [rip + {next_index}], eax",
        "inc eax",
        "imul eax, eax, {stack_size}",
        "lea rsp, [rip + {stacks}]",
        "add rsp, rax",
        "call {start}",
        next_index = sym NEXT_INDEX,
        stack_size = const STACK_SIZE,
        stacks = sym STACKS,
        start = sym start,
    )
}

extern "sysv64" fn start() -> ! {
    // SAFETY: these are the tables that this CPU already runs on.
    unsafe { super::activate(paging::root()) };
    traps::init();
    init();
    cpu::serve()
}

pub(crate) fn start_other_cpus() {
    const INIT_ALL_OTHERS: u32 = 0xc4500;
    const START_ALL_OTHERS: u32 = 0xc4600;
    unsafe extern "C" {
        safe static trampoline: [u8; TRAMPOLINE_SIZE];
    }
    #[repr(C)]
    struct Page([u8; TRAMPOLINE_SIZE], u64, unsafe extern "sysv64" fn() -> !);

    let page = paging::to_virt::<Page>(START_PAGE.into());
    // SAFETY: the kernel owns the start page.
    unsafe { page.write_volatile(Page(trampoline, paging::root(), take_a_stack)) };
    Register::Command.write(INIT_ALL_OTHERS);
    // A CPU ignores the start-up message until it has seen the other one, and again once it runs.
    while (NEXT_INDEX.load(Relaxed) as usize) < cpu::count() {
        Register::Command.write(START_ALL_OTHERS | (START_PAGE >> 12) as u32);
        (0..1000).for_each(|_| core::hint::spin_loop());
    }
}
