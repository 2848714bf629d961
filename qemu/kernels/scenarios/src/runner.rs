//! Kernels that go wrong on purpose, to see that the runner notices.

use alloc::vec::Vec;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use framewright::KIB;
use machine::paging::{self, SCRATCH};
use machine::{Boot, arch, cpu, fault, println};

use crate::scenario::{Scenario, early, scenarios};
use crate::{FRAMES, MEMORY};

pub const SCENARIOS: &[Scenario] =
    scenarios![runner_fails_a_leak, runner_starts_each_scenario_afresh];

pub const EARLY_SCENARIOS: &[Scenario] = early![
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

fn runner_fails_a_leak() {
    let _ = FRAMES.alloc().unwrap().into_raw();
}

/// Leaves behind what the next run in the same boot must not find.
fn runner_starts_each_scenario_afresh() {
    static IN_BSS: AtomicU32 = AtomicU32::new(0);
    static IN_DATA: AtomicU32 = AtomicU32::new(7);
    assert_eq!([&IN_BSS, &IN_DATA].map(|it| it.fetch_add(1, Relaxed)), [0, 7]);

    assert_eq!(MEMORY.stats().failures, 0);
    let mut vector = Vec::<u8>::new();
    assert!(core::hint::black_box(&mut vector).try_reserve(1 << 30).is_err());
    core::hint::black_box(vector);
    assert_eq!(MEMORY.stats().failures, 1);

    // SAFETY: the address is aligned, and at most the kernel's first page is mapped there.
    let is_mapped = || unsafe { fault::try_read(SCRATCH) }.is_some();
    cpu::on_all(|_| assert!(!is_mapped()));
    paging::map(SCRATCH, machine::kernel_image().start(), 4 * KIB);
    cpu::on_all(|_| {
        arch::flush_tlb();
        assert!(is_mapped());
    });
}
