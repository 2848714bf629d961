//! A kernel to start from: it boots, starts framewright, and uses frames, a cache and the heap.

#![no_std]
#![no_main]

extern crate alloc;

mod pvh;
mod qemu;

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::arch::global_asm;
use core::error::Error;
use core::panic::PanicInfo;

use framewright::platform::X86_64;
use framewright::{Cache, Config, GIB, MIB, Memory, PhysRange};

#[global_allocator]
static MEMORY: Memory<X86_64> = Memory::new();
static TASKS: Cache<Task, X86_64> = Cache::new("task", MEMORY.frames());

struct Task {
    id: u32,
}

global_asm!(include_str!("boot.s"), main = sym main, options(att_syntax));

unsafe extern "C" {
    static __kernel_start: u8;
    static __kernel_end: u8;
}

extern "sysv64" fn main(info: &pvh::StartInfo) -> ! {
    let [start, end] = [&raw const __kernel_start, &raw const __kernel_end];
    let kernel = PhysRange::new(start.addr() as u64, end.addr() as u64);
    // `Vec` works before `init`, from a small boot heap.
    // SAFETY: `boot.s` passes the loader's information, which nothing has overwritten yet.
    let mut regions: Vec<_> = unsafe { pvh::regions(info, kernel) }.collect();

    // SAFETY: the map is the machine's own, and `boot.s` identity-maps the first 4 GiB.
    unsafe { MEMORY.init(&mut regions, Config::at_offset(0).mapped_below(4 * GIB)) }.unwrap();
    MEMORY.frames().on_misuse(|misuse| panic!("{misuse}"));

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

    println!("\n{}", MEMORY.report());
    Ok(())
}

#[panic_handler]
fn panic(info: &PanicInfo) -> ! {
    println!("{info}");
    qemu::exit(false)
}
