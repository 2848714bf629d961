//! Checks what the x86 recipes keep from the allocator, beyond what the loader's map does.

#![no_std]
#![no_main]

#[cfg(target_arch = "x86_64")]
mod x86;

use framewright::Memory;
use machine::{Boot, Machine};

#[global_allocator]
static MEMORY: Memory<Machine> = Memory::new();

machine::entry!(main);

fn main(boot: Boot) {
    match boot.command_line.split(' ').next() {
        #[cfg(target_arch = "x86_64")]
        Some("loader_recipe_keeps_the_first_mib_but_the_start_page") => x86::low_memory(boot),
        #[cfg(target_arch = "x86_64")]
        Some("loader_symbols_survive_all_ram_being_overwritten") => x86::symbols(boot),
        #[cfg(target_arch = "x86_64")]
        Some("loader_recipe_for_bootloader_0_9_converts_every_type") => x86::bootloader_0_9(),
        name => panic!("no scenario is called {name:?}"),
    }
}
