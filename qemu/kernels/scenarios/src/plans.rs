//! Huge pages mapped from a plan, into each architecture's own page tables.

use framewright::paging::{PageSizes, Plan};
use framewright::{GIB, KIB, MIB, PhysRange};
use machine::paging::{self, SCRATCH};
use machine::{arch, fault, println};

use crate::FRAMES;
use crate::pattern::FRAME;
use crate::scenario::{Scenario, scenarios};

pub const SCENARIOS: &[Scenario] = scenarios![huge_pages_are_mapped_from_a_plan];

#[cfg(target_arch = "x86_64")]
const SIZES: PageSizes = PageSizes::X86_64;
#[cfg(target_arch = "aarch64")]
const SIZES: PageSizes = PageSizes::AARCH64_4K;
#[cfg(target_arch = "riscv64")]
const SIZES: PageSizes = PageSizes::RISCV_SV48;

fn huge_pages_are_mapped_from_a_plan() {
    // The range starts 2 MiB + 8 KiB before a 1 GiB boundary and ends 4 MiB + 4 KiB after the next.
    let run = FRAMES.request((3 * GIB).get() / FRAME).align(GIB).alloc().unwrap();
    let offset = GIB - 2 * MIB - 8 * KIB;
    let range = PhysRange::at(run.start() + offset, GIB + 6 * MIB + 12 * KIB);
    let start = SCRATCH + offset.get();

    let plan = Plan::new(start, range, SIZES).unwrap();
    println!("{plan}");
    assert_eq!([GIB, 2 * MIB, 4 * KIB].map(|size| plan.count(size)), [1, 3, 3]);
    plan.pages().for_each(|page| paging::map(page.virt.get(), page.phys, page.size));
    arch::flush_tlb();

    for page in plan.pages() {
        assert_eq!(paging::lookup(page.virt.get()), Some(PhysRange::at(page.phys, page.size)));
        for virt in [0, page.size.get() / 2, page.size.get() - 8].map(|at| page.virt.get() + at) {
            let alias = paging::to_virt::<u64>((range.start().get() + (virt - start)).into());
            // SAFETY: both addresses lie in the run.
            unsafe {
                assert!(fault::try_write(virt, virt));
                assert_eq!(alias.read_volatile(), virt);
            }
        }
    }
    // SAFETY: only reads, and nothing but the run is mapped near here.
    let is_mapped = |virt| unsafe { fault::try_read(virt) }.is_some();
    assert!(!is_mapped(start - 8) && !is_mapped(start + range.size().get()));

    for page in plan.pages() {
        // SAFETY: the scenario is done with the page.
        unsafe { paging::unmap(page.virt.get()) };
    }
    arch::flush_tlb();
    assert!(!plan.pages().any(|page| is_mapped(page.virt.get())));
}
