//! Scenarios on the kernel's address space, through each architecture's ready-made page tables.

#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
#[cfg_attr(target_arch = "x86", path = "i686.rs")]
#[cfg_attr(target_arch = "riscv64", path = "riscv64.rs")]
#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
mod arch;
pub mod blocks;
pub mod cpus;
pub mod devices;
#[cfg(target_arch = "x86")]
pub mod high_frames;
#[cfg(target_arch = "riscv64")]
pub mod old_firmware;
pub mod processes;
pub mod stacks;
#[cfg(any(target_arch = "aarch64", target_arch = "riscv64"))]
pub mod three_levels;
pub mod types;

use alloc::vec::Vec;
use core::iter;

use framewright::vm::{KernelSpace, VmError};
use framewright::{Bytes, Run, Stress};
use machine::{Machine, fault, paging};

use crate::FRAMES;
use crate::harness::free_frames;

const IS_I686: bool = cfg!(target_arch = "x86");
/// The space has two top-level entries, or on i686 the addresses between the direct map and the APIC.
const START: u64 = if IS_I686 { 0xf000_0000 } else { 0xffff_c000_0000_0000 };
const SIZE: Bytes = Bytes::new(if IS_I686 { 224 << 20 } else { 1 << 40 });
const USER_SIZE: Bytes = Bytes::new(if IS_I686 { 2 << 30 } else { 1 << 40 });

pub static SPACE: KernelSpace<Machine> = KernelSpace::new(FRAMES);

pub fn start() {
    #[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
    machine::arch::on_ipi(|| SPACE.serve());
    // SAFETY: nothing else uses these addresses, and after `publish` every CPU sees them.
    unsafe { SPACE.init(START, SIZE, arch::tables()) }.unwrap();
    #[cfg(target_arch = "riscv64")]
    arch::publish();
    // SAFETY: a scenario that makes a process has nothing of its own at these addresses, and changes no top-level entry.
    unsafe { processes::PROCESSES.init(paging::SCRATCH, USER_SIZE) }.unwrap();
}

/// The levels on which a mapping may need a new table. The one below the top level is there from the start.
fn missing_levels() -> u64 {
    u64::from(paging::levels()) - 2
}

fn read(address: u64) -> Option<u64> {
    assert!(address >= START && address.is_multiple_of(8));
    // SAFETY: the scenarios pass only addresses of RAM, or ones that should fault.
    unsafe { fault::try_read(address) }
}

/// Takes all RAM, and gives back the frames with even numbers.
fn hold_every_second_frame() -> Vec<Run<'static, Machine>> {
    let mut held = Vec::with_capacity(FRAMES.stats().total.get() as usize);
    held.extend(iter::from_fn(|| FRAMES.alloc().ok()));
    held.retain(|run| run.start().get() / 4096 % 2 == 1);
    assert!(FRAMES.request(2).alloc().is_err());
    held
}

/// Runs `operation` with its first allocation failing, then its second, until it has none left to
/// fail. After each failure every frame is back. Returns how many runs failed.
fn fail_each_allocation<R>(mut operation: impl FnMut() -> Result<R, VmError>) -> u64 {
    let mut failures = 0;
    for nth in 1.. {
        let (free, mappings) = (free_frames(), SPACE.stats().mappings);
        FRAMES.set_stress(Stress::FailNth(nth));
        let outcome = operation();
        let has_struck = FRAMES.set_stress(Stress::Off) == Stress::Off;
        if let Err(error) = outcome {
            assert!(has_struck && matches!(error, VmError::Alloc(_)), "{error}");
            assert_eq!(SPACE.stats().mappings, mappings, "allocation {nth} left a mapping");
            assert_eq!(free_frames(), free, "allocation {nth} lost frames");
            failures += 1;
        } else if !has_struck {
            break;
        }
    }
    failures
}
