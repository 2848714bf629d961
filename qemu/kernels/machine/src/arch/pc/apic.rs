//! The local APIC: the timer, interrupts between CPUs, and starting the other CPUs.

use core::ptr;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use framewright::platform::Platform;

use crate::{Machine, arch, cpu, paging};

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
    Register::Spurious.write(ENABLE | u32::from(super::SPURIOUS));
    Register::TimerCount.write(0);
    Register::TimerDivider.write(DIVIDE_BY_1);
    Register::Timer.write(super::TIMER.into());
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
        Register::Command.write(super::IPI.into());
    });
}

/// The code that is copied to the start page. Two words follow it there: the top-level table, and where to go on.
pub(crate) const TRAMPOLINE_SIZE: usize = 128;

/// The CPUs start together, and take their indices in the order of their arrival.
pub(crate) static NEXT_INDEX: AtomicU32 = AtomicU32::new(1);

/// Where each goes once it has a stack.
pub(crate) extern "C" fn start() -> ! {
    // SAFETY: these are the tables that the first CPU runs on.
    unsafe { arch::activate(paging::root()) };
    arch::load_descriptor_tables();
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
    struct Page([u8; TRAMPOLINE_SIZE], u64, unsafe extern "C" fn() -> !);

    let page = paging::to_virt::<Page>(START_PAGE.into());
    // SAFETY: the kernel owns the start page.
    unsafe { page.write_volatile(Page(trampoline, paging::root(), arch::take_a_stack)) };
    Register::Command.write(INIT_ALL_OTHERS);
    // A CPU ignores the start-up message until it has seen the other one, and again once it runs.
    while (NEXT_INDEX.load(Relaxed) as usize) < cpu::count() {
        Register::Command.write(START_ALL_OTHERS | (START_PAGE >> 12) as u32);
        (0..1000).for_each(|_| core::hint::spin_loop());
    }
}
