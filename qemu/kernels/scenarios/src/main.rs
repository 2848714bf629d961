//! The guest tests. The command line is the names of one or more scenarios, then the machine's RAM in bytes.

#![no_std]
#![no_main]

extern crate alloc;

mod caches;
#[cfg(any(target_arch = "aarch64", target_arch = "riscv64"))]
mod edited_tree;
mod frame_data;
mod frames;
mod harness;
mod heap;
mod interrupts;
mod loaders;
mod misuse;
#[cfg(any(target_arch = "aarch64", target_arch = "riscv64"))]
mod numa;
mod pattern;
#[cfg(target_pointer_width = "64")]
mod plans;
mod pressure;
mod runner;
mod scenario;
mod smp;
mod start_up;
mod sweep;
#[cfg(any(target_arch = "aarch64", target_arch = "riscv64"))]
mod virtio;
mod vm;
#[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
mod x86;

use framewright::{Frames, Memory};
use machine::{Boot, Machine, println};
use scenario::{Body, Scenario};

#[global_allocator]
static MEMORY: Memory<Machine> = Memory::new();
static FRAMES: &Frames<Machine> = MEMORY.frames();

const SCENARIOS: &[&[Scenario]] = &[
    caches::SCENARIOS,
    #[cfg(any(target_arch = "aarch64", target_arch = "riscv64"))]
    edited_tree::SCENARIOS,
    frame_data::SCENARIOS,
    frame_data::EARLY_SCENARIOS,
    frames::SCENARIOS,
    heap::SCENARIOS,
    interrupts::SCENARIOS,
    loaders::SCENARIOS,
    misuse::SCENARIOS,
    #[cfg(any(target_arch = "aarch64", target_arch = "riscv64"))]
    numa::SCENARIOS,
    #[cfg(target_pointer_width = "64")]
    plans::SCENARIOS,
    pressure::SCENARIOS,
    runner::SCENARIOS,
    runner::EARLY_SCENARIOS,
    smp::SCENARIOS,
    start_up::SCENARIOS,
    sweep::SCENARIOS,
    #[cfg(any(target_arch = "aarch64", target_arch = "riscv64"))]
    virtio::SCENARIOS,
    vm::blocks::SCENARIOS,
    vm::cpus::SCENARIOS,
    vm::devices::SCENARIOS,
    #[cfg(target_arch = "x86")]
    vm::high_frames::SCENARIOS,
    #[cfg(target_arch = "riscv64")]
    vm::old_firmware::SCENARIOS,
    vm::processes::SCENARIOS,
    vm::stacks::SCENARIOS,
    #[cfg(any(target_arch = "aarch64", target_arch = "riscv64"))]
    vm::three_levels::SCENARIOS,
    vm::types::SCENARIOS,
    #[cfg(target_arch = "x86_64")]
    x86::compaction::SCENARIOS,
    #[cfg(target_arch = "x86_64")]
    x86::mapper::SCENARIOS,
    #[cfg(target_arch = "x86_64")]
    x86::ranges::SCENARIOS,
    #[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
    x86::shootdown::SCENARIOS,
];

machine::entry!(main);

fn main(boot: Boot) {
    let (names, _) = boot.command_line.rsplit_once(' ').expect("scenarios and the size of RAM");
    match names {
        "runner_knows_every_scenario" => all().for_each(|it| println!("scenario {}", it.name)),
        #[cfg(target_os = "none")]
        _ if names.contains(' ') => run_in_turn(names, boot),
        name => match find(name) {
            Body::Early(body) => body(boot),
            body => {
                harness::start(boot.regions);
                run_started(body);
            }
        },
    }
}

fn all() -> impl Iterator<Item = &'static Scenario> {
    SCENARIOS.iter().copied().flatten()
}

fn find(name: &str) -> &'static Body {
    &all().find(|scenario| scenario.name == name).expect("a scenario has that name").body
}

fn run_started(body: &Body) {
    match *body {
        Body::Started(body) => harness::leaves_no_trace(body),
        Body::WithSpace(body) => {
            vm::start();
            harness::leaves_no_trace(body);
        }
        Body::Early(_) => unreachable!("it starts the allocator itself"),
    }
}

/// Each scenario finds every static as it was before the allocator first started. An early one needs
/// the machine as the loader left it, so it is passed over, and the runner boots again for it.
#[cfg(target_os = "none")]
fn run_in_turn(names: &str, boot: Boot) {
    harness::map_ram(boot.regions);
    let checkpoint = machine::checkpoint::Checkpoint::save();
    for name in names.split(' ').filter(|name| !matches!(find(name), Body::Early(_))) {
        println!("kernel: next is {name}");
        harness::start_mapped(boot.regions);
        run_started(find(name));
        // SAFETY: the scenario has returned, so only statics still refer to what it made.
        unsafe { checkpoint.restore() };
    }
}
