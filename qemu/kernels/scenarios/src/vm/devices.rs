//! The registers of real devices.

use framewright::{GIB, KIB, PhysRange};

use super::arch::REGISTER;
use super::{SPACE, fail_each_allocation, read};
use crate::scenario::{Scenario, with_space};

pub const SCENARIOS: &[Scenario] = with_space![
    mmio_reads_a_device_register,
    mmio_gives_every_frame_back_whichever_allocation_fails,
];

fn mmio_reads_a_device_register() {
    let (register, expected) = REGISTER;
    // The register alone, and at the end of a range that starts in the page before.
    for before in [0, 4100] {
        // SAFETY: there is no RAM there.
        let mapping = unsafe { SPACE.map_device(PhysRange::new(register - before, register + 4)) };
        let mapping = mapping.unwrap();
        assert_eq!(mapping.as_ptr().len() as u64, before + 4);
        // SAFETY: inside the mapping, and reading this register changes nothing.
        let pointer = unsafe { mapping.as_ptr().byte_add(before as usize).cast::<u32>() };
        // SAFETY: as above.
        assert_eq!(unsafe { pointer.read_volatile() }, expected);

        let address = pointer.addr().get() as u64;
        // On RISC-V the machine decides what is cached, not the page tables.
        #[cfg(not(target_arch = "riscv64"))]
        {
            let ram = SPACE.vmalloc(1).unwrap();
            assert!(super::arch::is_uncached(address));
            assert!(!super::arch::is_uncached(ram.as_ptr().addr() as u64));
        }
        drop(mapping);
        assert_eq!(read(address & !7), None);
    }
}

fn mmio_gives_every_frame_back_whichever_allocation_fails() {
    // Never touched. Each end needs a table of small pages and one of 2 MiB pages.
    let window = PhysRange::at(64 * GIB - 8 * KIB, 2 * GIB + 16 * KIB);
    // SAFETY: there is no RAM there.
    let failures = fail_each_allocation(|| unsafe { SPACE.map_device(window) });
    assert!(failures >= 4, "only {failures} allocations");
}
