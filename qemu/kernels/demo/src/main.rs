//! Gives framewright the machine's own map, and shows what it makes of it.

#![no_std]
#![no_main]

extern crate alloc;

use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use alloc::sync::Arc;
use alloc::vec::Vec;
use alloc::{format, vec};

use framewright::{Bytes, Cache, Config, GIB, KIB, MIB, Memory, Request, Run, map};
use machine::{Boot, Machine, arch, cpu, paging, println};

#[global_allocator]
static MEMORY: Memory<Machine> = Memory::new();
static TASKS: Cache<Task, Machine> = Cache::new("task", MEMORY.frames());

struct Task {
    id: usize,
    _registers: [u64; 32],
}

machine::entry!(main);

fn main(boot: Boot) {
    start(boot);
    let frames = MEMORY.frames();
    frames.drain();
    let free = frames.stats().free;

    take_frames();
    use_the_heap();

    frames.drain();
    assert_eq!(frames.stats().free, free);
    MEMORY.validate().unwrap();
    println!("\nEverything is freed, and all {free} frames are back.");
}

fn start(boot: Boot) {
    println!("framewright on {}, with {} CPU(s)", arch::NAME, cpu::count());
    println!("\nThe map from {}, then what the kernel excludes", boot.loader);
    boot.regions.iter().for_each(|region| println!("  {region}"));
    println!("\nUsable, once sorted, merged and rounded");
    map::usable(boot.regions, 4 * KIB).for_each(|region| println!("  {region}"));

    // SAFETY: nothing outside the image is in use yet.
    unsafe { paging::enable() };
    paging::map_all_ram(boot.regions);
    let config = Config::at_offset(paging::DIRECT_MAP as usize)
        .mapped_below(paging::CEILING)
        .cpus(cpu::count());
    // SAFETY: the map is the machine's own, and the direct map covers it.
    unsafe { MEMORY.init(boot.regions, config) }.unwrap();
    println!("\n{}\n{}", MEMORY.frames().stats(), MEMORY.frames().fragmentation());

    // The other CPUs start in a frame at a fixed address, so that one is claimed for good.
    #[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
    if cpu::count() > 1 {
        let page = framewright::PhysRange::at(arch::START_PAGE, 4 * KIB);
        let _ = MEMORY.frames().claim(page).unwrap().into_raw();
    }
}

/// Makes a request, and proves that the memory is there.
fn show(name: &str, request: Request<'static, '_, Machine>) -> Option<Run<'static, Machine>> {
    let run = request.alloc().inspect_err(|error| println!("  {name:<28} {error}")).ok()?;
    let last = paging::to_virt::<u64>(run.start() + (run.range().size() - Bytes::new(8)));
    // SAFETY: the run is owned and mapped.
    unsafe {
        last.write_volatile(run.start().get());
        assert_eq!(last.read_volatile(), run.start().get());
    }
    println!("  {name:<28} {}", run.range());
    Some(run)
}

fn take_frames() {
    let frames = MEMORY.frames();
    println!("\nFrames");
    let _held = [
        show("one frame", frames.request(1)),
        show("exactly 5 frames", frames.request(5)),
        show("24 for DMA, below 4 GiB", frames.request(24).align(64 * KIB).below(4 * GIB).zeroed()),
        show("a 2 MiB page", frames.request_page(2 * MIB)),
        show("a 1 GiB page", frames.request_page(GIB)),
    ];
}

fn use_the_heap() {
    println!("\nHeap");
    let boxed = Box::new(42);
    println!("  {:<28} {boxed:p}", "Box of 4 bytes (slab)");
    let buffer = Arc::<[u8]>::from(vec![0; 9_000]);
    println!("  {:<28} {:p}", "Arc of 9,000 bytes (arena)", buffer.as_ptr());
    let squares: Vec<u64> = (0..100_000).map(|n| n * n).collect();
    println!("  {:<28} {:p}", "Vec of 800,000 bytes (run)", squares.as_ptr());

    let task = |id| TASKS.alloc(Task { id, _registers: [0; 32] }).unwrap();
    let tasks: BTreeMap<_, _> = (0..500).map(|id| (format!("task {id}"), task(id))).collect();
    println!("  {:<28} {:p}", "Task 7 of 500 (typed cache)", &raw const *tasks["task 7"]);

    cpu::on_all(|index| {
        let local: Vec<_> = (0..1_000).map(|_| task(index)).collect();
        assert!(local.iter().all(|task| task.id == index));
    });
    println!("  Each CPU has made and freed 1,000 more tasks.\n\n{}", MEMORY.report());
}
