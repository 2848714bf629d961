//! A kernel to start from: it boots, starts framewright, moves to a guarded stack, uses frames,
//! a cache and the heap on two CPUs, and runs a process.

#![no_std]
#![no_main]

extern crate alloc;

mod pvh;
mod qemu;
mod smp;
mod traps;
mod user;

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::arch::{asm, global_asm};
use core::error::Error;
use core::panic::PanicInfo;
use core::sync::atomic::{AtomicU64, Ordering};

use framewright::platform::Native;
use framewright::vm::{KernelSpace, Processes};
use framewright::{Cache, Config, GIB, KIB, MIB, Memory, PhysRange, TIB};
use x86_64::VirtAddr;

/// With one CPU, `Memory`, `Cache<Task>` and the others need no such parameter.
type Machine = Native<smp::Smp>;

#[global_allocator]
static MEMORY: Memory<Machine> = Memory::new();
static SPACE: KernelSpace<Machine> = KernelSpace::new(MEMORY.frames());
static PROCESSES: Processes<Machine> = Processes::new(&SPACE);
static TASKS: Cache<Task, Machine> = Cache::new("task", MEMORY.frames());

struct Task {
    id: u32,
}

global_asm!(include_str!("boot.s"), main = sym main, options(att_syntax));

unsafe extern "C" {
    static __kernel_start: u8;
    static __kernel_end: u8;
}

extern "sysv64" fn main(info: &pvh::StartInfo) -> ! {
    qemu::exit_if_reset();
    let [start, end] = [&raw const __kernel_start, &raw const __kernel_end];
    let kernel = PhysRange::new(start.addr() as u64, end.addr() as u64);
    // `Vec` works before `init`, from a small boot heap.
    // SAFETY: `boot.s` passes the loader's information, which nothing has overwritten yet.
    let mut regions: Vec<_> = unsafe { pvh::regions(info, kernel) }.collect();

    let config = Config::at_offset(0).mapped_below(4 * GIB).cpus(smp::CPUS);
    // SAFETY: the map is the machine's own, and `boot.s` identity-maps the first 4 GiB.
    unsafe { MEMORY.init(&mut regions, config) }.unwrap();

    // SAFETY: nothing else changes the running tables, and only the first 4 GiB are mapped.
    unsafe {
        SPACE.init_running(0xffff_c000_0000_0000, 512 * GIB).unwrap();
        // The identity map takes the first top-level entry, so programs get the rest of the lower half.
        PROCESSES.init(1 << 39, 127 * TIB).unwrap();
    }
    // A large block that no run of frames can serve is now mapped from scattered ones.
    MEMORY.fall_back_to(&SPACE);

    let handlers = SPACE.stack(32 * KIB, "handlers", 0).unwrap();
    let stack = SPACE.stack(128 * KIB, "main", 0).unwrap();
    // SAFETY: neither stack is ever dropped, since nothing returns here.
    unsafe {
        traps::init(VirtAddr::from_ptr(handlers.top().as_ptr()));
        let top = stack.top().as_ptr();
        asm!("mov rsp, {}", "call {}", in(reg) top, sym on_guarded_stack, options(noreturn))
    }
}

extern "sysv64" fn on_guarded_stack() -> ! {
    run().unwrap();
    qemu::exit(true)
}

fn run() -> Result<(), Box<dyn Error>> {
    let frame = MEMORY.frames().alloc()?;
    let huge = MEMORY.frames().request_page(2 * MIB).zeroed().alloc()?;
    println!("a frame at {}, and a 2 MiB page at {}", frame.start(), huge.start());

    let task = TASKS.alloc(Task { id: 1 })?;
    let squares: Vec<u64> = (1..=100_000).map(|n| n * n).collect();
    println!("task {} adds 100,000 squares: {}", task.id, squares.iter().sum::<u64>());

    smp::start()?;
    let own = churn()?;
    while SECOND.load(Ordering::Acquire) == 0 {
        core::hint::spin_loop();
    }
    println!("two CPUs add {own} and {}", SECOND.load(Ordering::Acquire));

    user::run()?;

    println!("\n{}", MEMORY.report());
    Ok(())
}

static SECOND: AtomicU64 = AtomicU64::new(0);

fn run_second() {
    SECOND.store(churn().unwrap(), Ordering::Release);
}

/// Both CPUs run this at once. A block's addresses are reused only when each has flushed its TLB.
fn churn() -> Result<u64, Box<dyn Error>> {
    (0..300).try_fold(0, |sum, id| {
        let (task, mut block) = (TASKS.alloc(Task { id })?, SPACE.vmalloc(64 * KIB)?);
        block[0] += 1;
        Ok(sum + u64::from(task.id) + u64::from(block[0]))
    })
}

#[panic_handler]
fn panic(info: &PanicInfo) -> ! {
    println!("{info}");
    qemu::exit(false)
}
