//! The second CPU: its start, its number, and the interrupt that makes a CPU flush its TLB.
//!
//! QEMU numbers the APICs 0 and 1, and a CPU starts at once. On hardware, read the numbers from ACPI's MADT, and
//! wait 10 ms after the INIT.

use alloc::boxed::Box;
use core::arch::global_asm;
use core::arch::x86_64::_rdtsc;
use core::error::Error;
use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicBool, AtomicPtr};

use framewright::platform::Cpus;
use framewright::{CpuId, KIB, PhysRange};
use x86_64::VirtAddr;
use x86_64::instructions::port::Port;
use x86_64::instructions::{hlt, interrupts};
use x86_64::registers::control::Cr3;
use x86_64::registers::model_specific::KernelGsBase;

use crate::{MEMORY, SPACE, traps};

pub const CPUS: usize = 2;

/// A CPU starts in real mode, so at a page in the first MiB.
const START_PAGE: u64 = 0x8000;
/// Where that page has the root of the page tables, after the code.
const ROOT: usize = 128;

// The local APIC's registers, and two of its commands.
const END_OF_INTERRUPT: usize = 0xb0;
const ENABLE: usize = 0xf0;
const COMMAND: usize = 0x300;
const DESTINATION: usize = 0x310;
const INIT: u32 = 0x500;
const START_UP: u32 = 0x600;

static APIC: AtomicPtr<u32> = AtomicPtr::new(core::ptr::null_mut());
static STACK: AtomicPtr<u8> = AtomicPtr::new(core::ptr::null_mut());
static IS_STARTING: AtomicBool = AtomicBool::new(false);
static IS_ONLINE: AtomicBool = AtomicBool::new(false);

global_asm!(include_str!("smp.s"), root = const ROOT, stack = sym STACK, main = sym main, options(att_syntax));

unsafe extern "C" {
    safe static TRAMPOLINE: [u8; ROOT];
}

/// All that framewright needs to know of the CPUs.
pub struct Smp;

impl Cpus for Smp {
    /// The register is 0 after a reset, and this kernel never runs `swapgs`.
    fn id() -> CpuId {
        CpuId::new(KernelGsBase::read().as_u64() as usize)
    }

    fn interrupter() -> Option<fn(CpuId) -> bool> {
        Some(|cpu| {
            // Until then one CPU runs, and the other has an empty TLB.
            let is_running = IS_STARTING.load(SeqCst);
            if is_running {
                send(cpu, traps::FLUSH.into());
            }
            is_running
        })
    }
}

pub fn on_flush_interrupt() {
    SPACE.serve();
    write_apic(END_OF_INTERRUPT, 0);
}

fn write_apic(register: usize, value: u32) {
    // SAFETY: `start` maps the APIC before any interrupt is sent or taken.
    unsafe { APIC.load(SeqCst).byte_add(register).write_volatile(value) }
}

fn send(cpu: CpuId, command: u32) {
    interrupts::without_interrupts(|| {
        write_apic(DESTINATION, (cpu.get() as u32) << 24);
        write_apic(COMMAND, 0x4000 | command);
    });
}

fn take_interrupts() {
    write_apic(ENABLE, 0x1ff);
    // One that was sent before now is lost.
    SPACE.serve();
    interrupts::enable();
}

/// Starts the second CPU, which runs `crate::run_second`.
pub fn start() -> Result<(), Box<dyn Error>> {
    let _page = MEMORY.frames().claim(PhysRange::at(START_PAGE, 4 * KIB))?;
    // SAFETY: these are the old interrupt controllers' masks, the local APIC, and the page that was just claimed.
    unsafe {
        Port::new(0x21).write(0xff_u8);
        Port::new(0xa1).write(0xff_u8);
        let apic = Box::leak(Box::new(SPACE.map_device(PhysRange::at(0xfee0_0000, 4 * KIB))?));
        APIC.store(apic.as_ptr().cast().as_ptr(), SeqCst);
        let page = START_PAGE as *mut [u8; ROOT];
        page.write(TRAMPOLINE);
        page.add(1).cast::<u32>().write(Cr3::read().0.start_address().as_u64() as u32);
    }
    STACK.store(Box::leak(Box::new(SPACE.stack(128 * KIB, "main", 1)?)).top().as_ptr(), SeqCst);
    take_interrupts();
    IS_STARTING.store(true, SeqCst);
    send(CpuId::new(1), INIT);
    send(CpuId::new(1), START_UP | (START_PAGE >> 12) as u32);

    // SAFETY: every x86-64 has the time stamp counter.
    let cycles = || unsafe { _rdtsc() };
    let deadline = cycles() + 30_000_000_000;
    while !IS_ONLINE.load(SeqCst) {
        if cycles() > deadline {
            return Err("the second CPU did not start: QEMU needs `-smp 2`".into());
        }
        core::hint::spin_loop();
    }
    Ok(())
}

extern "sysv64" fn main() -> ! {
    KernelGsBase::write(VirtAddr::new(1));
    let handlers = SPACE.stack(32 * KIB, "handlers", 1).unwrap();
    // SAFETY: the stack is never dropped, since nothing returns here.
    unsafe { traps::init(VirtAddr::from_ptr(handlers.top().as_ptr())) };
    take_interrupts();
    IS_ONLINE.store(true, SeqCst);
    crate::run_second();
    loop {
        hlt();
    }
}
