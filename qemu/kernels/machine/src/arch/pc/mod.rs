//! What QEMU's `pc` and `q35` have in 32-bit and in 64-bit mode alike.

pub(crate) mod apic;

use core::arch::asm;

use framewright::paging::Rights;
use framewright::platform::Platform;
use spin::mutex::SpinMutex;
use uart_16550::Uart16550;

pub use self::apic::{START_PAGE, send_ipi};
pub(crate) use self::apic::{arm_timer, start_other_cpus};
use crate::user::Trap;
use crate::{Machine, cpu, timer};

pub(crate) const RAM_START: u64 = 0;
pub(crate) const DEVICES: &[(u64, u64)] = &[(apic::BASE, 4096), (START_PAGE, 4096)];

pub(crate) const PAGE_FAULT: u8 = 14;
pub(crate) const TIMER: u8 = 32;
pub(crate) const IPI: u8 = 33;
pub(crate) const CALL: u8 = 0x80;
pub(crate) const SPURIOUS: u8 = 255;

static ON_IPI: SpinMutex<fn()> = SpinMutex::new(|| {});

/// # Safety
///
/// The write breaks no assumption of other code.
unsafe fn write_port(port: u16, value: u8) {
    // SAFETY: the caller has chosen a write that disturbs no memory.
    unsafe { asm!("out dx, al", in("dx") port, in("al") value, options(nostack)) };
}

/// Takes the first CPU over from the loader.
pub(crate) fn init() {
    let other_cpus: u8;
    // SAFETY: masks both legacy interrupt controllers, and reads QEMU's CPU count from the CMOS.
    unsafe {
        write_port(0x21, 0xff);
        write_port(0xa1, 0xff);
        write_port(0x70, 0x5f);
        asm!("in al, 0x71", out("al") other_cpus, options(nostack));
    }
    cpu::set_count(usize::from(other_cpus) + 1);
    super::load_descriptor_tables();
    apic::init();
}

pub fn mask_interrupts() {
    // SAFETY: only masks them.
    unsafe { asm!("cli", options(nostack)) };
}

pub fn unmask_interrupts() {
    // SAFETY: every vector that can arrive has a handler.
    unsafe { asm!("sti", options(nostack)) };
}

pub fn interrupts_unmasked() -> bool {
    let flags: u16;
    // SAFETY: reads the low half of the flags through the stack.
    unsafe { asm!("pushfw", "popw {:x}", out(reg) flags, options(att_syntax)) };
    flags >> 9 & 1 != 0
}

/// Sets what a CPU does on [`send_ipi`].
pub fn on_ipi(handler: fn()) {
    Machine::masked(|| *ON_IPI.lock() = handler);
}

/// Handles any vector but a page fault or a system call.
pub(crate) fn interrupt(vector: u8, error_code: usize, pc: usize) {
    match vector {
        TIMER => timer::interrupt(),
        IPI => {
            let handler = *ON_IPI.lock();
            cpu::as_handler(handler);
        }
        SPURIOUS => return,
        _ => panic!("exception {vector}, code {error_code:#x}, at {pc:#x}"),
    }
    apic::end_of_interrupt();
}

/// The address of the last page fault.
pub(crate) fn fault_address() -> u64 {
    let address: usize;
    // SAFETY: only reads CR2.
    unsafe { asm!("mov {}, cr2", out(reg) address, options(nostack)) };
    address as u64
}

/// What ended a thread. `cause` has the vector, and above that the error code.
pub(crate) fn trap(cause: usize) -> Trap {
    const IS_WRITE: usize = 1 << 1;
    const IS_FETCH: usize = 1 << 4;
    let access = match cause >> 8 {
        _ if cause as u8 == CALL => return Trap::Call,
        code if code & IS_FETCH != 0 => Rights::EXECUTE,
        code if code & IS_WRITE != 0 => Rights::WRITE,
        _ => Rights::READ,
    };
    Trap::PageFault(fault_address(), access)
}

/// Forgets this CPU's translations, except those of global pages.
pub fn flush_tlb() {
    // SAFETY: writes back the value that CR3 has.
    unsafe { asm!("mov {0}, cr3", "mov cr3, {0}", out(reg) _, options(nostack)) };
}

/// Also drops the translations that [`flush_tlb`] keeps.
pub fn flush_global_pages() {
    // SAFETY: the flag for global pages changes no translation, and is put back.
    unsafe {
        asm!("mov {0}, cr4", "xor {0}, 0x80", "mov cr4, {0}", "xor {0}, 0x80", "mov cr4, {0}", out(reg) _, options(nostack));
    }
}

pub(crate) fn write_serial(bytes: &[u8]) {
    // SAFETY: COM1. Two CPUs that write at once only mix their text.
    if let Ok(mut port) = unsafe { Uart16550::new_port(0x3f8) } {
        port.send_bytes_exact(bytes);
    }
}

/// Ends QEMU, with status 33 for success and 35 for failure.
pub fn exit(success: bool) -> ! {
    // SAFETY: the runner puts `isa-debug-exit` at this port.
    unsafe { write_port(0xf4, if success { 0x10 } else { 0x11 }) };
    loop {
        core::hint::spin_loop();
    }
}
