//! The guest tests. The command line is a scenario's name, then the machine's RAM in bytes.

#![no_std]
#![no_main]

extern crate alloc;

mod caches;
#[cfg(not(target_arch = "x86_64"))]
mod edited_tree;
mod frame_data;
mod frames;
mod harness;
mod heap;
mod interrupts;
mod loaders;
mod misuse;
#[cfg(not(target_arch = "x86_64"))]
mod numa;
mod pattern;
mod plans;
mod pressure;
mod runner;
mod scenario;
mod smp;
mod start_up;
mod sweep;
#[cfg(not(target_arch = "x86_64"))]
mod virtio;
mod vm;
#[cfg(target_arch = "x86_64")]
mod x86;

use framewright::{Frames, Memory};
use machine::{Boot, Machine, println};
use scenario::{Body, Scenario};

#[global_allocator]
static MEMORY: Memory<Machine> = Memory::new();
static FRAMES: &Frames<Machine> = MEMORY.frames();

const SCENARIOS: &[&[Scenario]] = &[
    caches::SCENARIOS,
    #[cfg(not(target_arch = "x86_64"))]
    edited_tree::SCENARIOS,
    frame_data::SCENARIOS,
    frame_data::EARLY_SCENARIOS,
    frames::SCENARIOS,
    heap::SCENARIOS,
    interrupts::SCENARIOS,
    loaders::SCENARIOS,
    misuse::SCENARIOS,
    #[cfg(not(target_arch = "x86_64"))]
    numa::SCENARIOS,
    plans::SCENARIOS,
    pressure::SCENARIOS,
    runner::SCENARIOS,
    smp::SCENARIOS,
    start_up::SCENARIOS,
    sweep::SCENARIOS,
    #[cfg(not(target_arch = "x86_64"))]
    virtio::SCENARIOS,
    vm::blocks::SCENARIOS,
    vm::devices::SCENARIOS,
    vm::stacks::SCENARIOS,
    #[cfg(not(target_arch = "x86_64"))]
    vm::three_levels::SCENARIOS,
    #[cfg(target_arch = "x86_64")]
    x86::compaction::SCENARIOS,
    #[cfg(target_arch = "x86_64")]
    x86::fork::SCENARIOS,
    #[cfg(target_arch = "x86_64")]
    x86::mapper::SCENARIOS,
    #[cfg(target_arch = "x86_64")]
    x86::regions::SCENARIOS,
    #[cfg(target_arch = "x86_64")]
    x86::shootdown::SCENARIOS,
];

machine::entry!(main);

fn main(boot: Boot) {
    let mut all = SCENARIOS.iter().copied().flatten();
    let (name, _) = boot.command_line.split_once(' ').expect("a scenario and the size of RAM");
    if name == "runner_knows_every_scenario" {
        return all.for_each(|scenario| println!("scenario {}", scenario.name));
    }
    match all.find(|scenario| scenario.name == name).expect("a scenario has that name").body {
        Body::Early(body) => body(boot),
        Body::Started(body) => {
            harness::start(boot.regions);
            harness::leaves_no_trace(body);
        }
        Body::WithSpace(body) => {
            harness::start(boot.regions);
            vm::start();
            harness::leaves_no_trace(body);
        }
    }
}
