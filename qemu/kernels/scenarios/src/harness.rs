//! The usual start of the allocator, and the checks that follow a scenario.

use framewright::map::Region;
use framewright::{Config, FrameCount};
use machine::{Boot, arch, cpu, paging};

use crate::{FRAMES, MEMORY};

/// The RAM that the runner gave this machine, in bytes.
pub fn installed_ram(boot: &Boot) -> u64 {
    let ram = boot.command_line.rsplit(' ').next().and_then(|ram| ram.parse().ok());
    ram.expect("the command line ends with the size of RAM")
}

/// This machine's settings, with the direct map at `offset`.
pub fn config(offset: u64) -> Config {
    let config =
        Config::at_offset(offset as usize).mapped_below(paging::CEILING).cpus(cpu::count());
    #[cfg(any(target_arch = "aarch64", target_arch = "riscv64"))]
    let config = config.distances(machine::device_tree::distance);
    config
}

/// Turns paging on, with all RAM that fits in the direct map, and starts [`MEMORY`].
pub fn start(regions: &mut [Region]) {
    map_ram(regions);
    start_mapped(regions);
}

/// The first half of [`start`].
pub fn map_ram(regions: &[Region]) {
    // SAFETY: nothing outside the image is in use yet.
    unsafe { paging::enable() };
    paging::map_all_ram(regions);
}

/// The second half of [`start`].
pub fn start_mapped(regions: &mut [Region]) {
    // SAFETY: the map is the machine's own, and the direct map covers it.
    unsafe { MEMORY.init(regions, config(paging::DIRECT_MAP)) }.unwrap();
    finish_start();
}

/// What follows any start of [`MEMORY`]: a bad free becomes a failure, and interrupts are unmasked.
pub fn finish_start() {
    FRAMES.on_misuse(|misuse| panic!("{misuse}"));
    #[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
    {
        let page = framewright::PhysRange::at(arch::START_PAGE, 4096);
        let _ = FRAMES.claim(page).expect("the other CPUs' start page is free").into_raw();
    }
    arch::unmask_interrupts();
}

/// The free frames, once no cache holds any memory.
pub fn free_frames() -> FrameCount {
    FRAMES.drain();
    // The host may keep a CPU from its flush for longer than a drain waits.
    crate::vm::SPACE.flush();
    FRAMES.drain();
    FRAMES.stats().free
}

/// Runs `work`, which must give back every frame and keep every invariant.
pub fn leaves_no_trace(work: impl FnOnce()) {
    let before = free_frames();
    work();
    // Another CPU may still be freeing what waited for its flush.
    crate::vm::SPACE.flush();
    MEMORY.validate().unwrap();
    assert_eq!(free_frames(), before, "frames leaked:\n{}", MEMORY.report());
    MEMORY.validate().unwrap();
}
