//! Kernels that go wrong on purpose, to see that the runner notices.

use machine::{Boot, arch, println};

use crate::scenario::{Scenario, early};

pub const SCENARIOS: &[Scenario] = early![
    runner_fails_a_hang,
    #[cfg(target_arch = "x86_64")]
    runner_fails_a_triple_fault,
    runner_fails_a_silent_exit,
    runner_fails_a_panic,
];

fn runner_fails_a_hang(_: Boot) {
    println!("about to fail");
    loop {
        core::hint::spin_loop();
    }
}

#[cfg(target_arch = "x86_64")]
fn runner_fails_a_triple_fault(_: Boot) {
    use x86_64::VirtAddr;
    use x86_64::instructions::{interrupts, tables};

    println!("about to fail");
    // SAFETY: with an empty table the next exception resets the machine, and no more code runs.
    unsafe { tables::lidt(&tables::DescriptorTablePointer { limit: 0, base: VirtAddr::zero() }) };
    interrupts::int3();
}

fn runner_fails_a_silent_exit(_: Boot) {
    println!("about to fail");
    arch::exit(true);
}

fn runner_fails_a_panic(_: Boot) {
    panic!("about to fail");
}
