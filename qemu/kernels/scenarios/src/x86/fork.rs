//! Address spaces that share their frames until one of them writes.

use alloc::vec::Vec;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use framewright::paging::x86_64_0_15::{Ownership, page_sizes};
use framewright::paging::{Plan, Scope};
use framewright::{Bytes, KIB, MIB, PhysRange, Run, Stress};
use machine::arch::{self, PageFault};
use machine::paging::{self, SCRATCH, to_virt};
use machine::{Machine, println};
use x86_64::registers::control::{Cr3, Cr3Flags};
use x86_64::structures::idt::PageFaultErrorCode;
use x86_64::structures::paging::{PageTable, PhysFrame};

use super::{DATA, READ_ONLY, edit, local_batch, map, page_at, read, unmap, walk, write};
use crate::FRAMES;
use crate::harness::{free_frames, leaves_no_trace};
use crate::pattern::FRAME;
use crate::scenario::{Scenario, scenarios};

pub const SCENARIOS: &[Scenario] = scenarios![
    fork_copies_on_write_through_page_faults,
    fork_leaks_nothing_whichever_allocation_fails,
];

/// A process has one 2 MiB page, and then three of 4 KiB.
const SIZE: Bytes = Bytes::new(2 * MIB.get() + 12 * KIB.get());
const HUGE: u64 = SCRATCH;
const SMALL: u64 = SCRATCH + 2 * MIB.get();
const PAGES: [u64; 4] = [HUGE, SMALL, SMALL + FRAME, SMALL + 2 * FRAME];

static FAULTS: AtomicU32 = AtomicU32::new(0);

/// An address space with the kernel's mappings. `None` from any function here is a lack of memory.
struct Process {
    root: Run<'static, Machine>,
}

fn switch_to(root: u64) {
    let root = PhysFrame::containing_address(x86_64::PhysAddr::new(root));
    // SAFETY: every address space has the kernel's mappings.
    unsafe { Cr3::write(root, Cr3Flags::empty()) };
}

impl Process {
    fn empty() -> Option<Self> {
        let root = FRAMES.alloc().ok()?;
        let kernel = to_virt::<PageTable>(paging::root().into());
        // SAFETY: the frame is new, and both are in the direct map.
        unsafe { to_virt::<PageTable>(root.start()).copy_from_nonoverlapping(kernel, 1) };
        Some(Self { root })
    }

    /// Each page starts with its own address.
    fn new() -> Option<Self> {
        let process = Self::empty()?;
        process.run(|| map(SCRATCH, SIZE)).ok()?;
        assert!(process.run(|| PAGES.iter().all(|&page| write(page, page))));
        Some(process)
    }

    fn run<R>(&self, work: impl FnOnce() -> R) -> R {
        switch_to(self.root.start().get());
        let result = work();
        switch_to(paging::root());
        result
    }

    fn memory(&self) -> [PhysRange; 4] {
        self.run(|| PAGES.map(|page| page_at(page).unwrap()))
    }

    fn fork(&self) -> Option<Self> {
        let child = Self::empty()?;
        let mut plans = Vec::new();
        plans.try_reserve(PAGES.len()).ok()?;
        let pages = PAGES.into_iter().zip(self.memory());
        plans.extend(pages.map(|(virt, phys)| Plan::new(virt, phys, page_sizes()).unwrap()));

        // SAFETY: the range is the process's own, and the fault handler gives write access back.
        let protect = |regions: &mut super::Editor<_>| unsafe {
            regions.protect(SCRATCH, SIZE, READ_ONLY, Ownership::Owned)
        };
        self.run(|| edit(&mut local_batch(), protect)).unwrap();
        for plan in &plans {
            // SAFETY: the parent holds the memory, and the child's entry becomes one more holder.
            unsafe {
                let add = |regions: &mut super::Editor<_>| regions.map_plan(plan, READ_ONLY);
                child.run(|| edit(&mut local_batch(), add)).ok()?;
                FRAMES.share(plan.phys().start()).unwrap();
            }
        }
        Some(child)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.run(|| unmap(SCRATCH, SIZE));
    }
}

fn copy_on_write(fault: PageFault) -> bool {
    let denied = PageFaultErrorCode::PROTECTION_VIOLATION | PageFaultErrorCode::CAUSED_BY_WRITE;
    assert_eq!(fault.cause, denied, "{fault:?}");
    FAULTS.fetch_add(1, Relaxed);
    let (address, mut batch) = (fault.address.as_u64(), local_batch());
    let old = page_at(address).expect("the page is present");
    let size = old.size().get();
    let page = address / size * size;
    if FRAMES.holders(old.start()) != Ok(1) {
        let Ok(copy) = FRAMES.request_page(old.size()).alloc_raw() else { return false };
        // SAFETY: the copy is new, and the entry gives up its hold on the old page.
        unsafe {
            to_virt::<u8>(copy).copy_from_nonoverlapping(to_virt(old.start()), size as usize);
            walk(page, |entry, _| entry.set_addr(x86_64::PhysAddr::new(copy.get()), entry.flags()));
            batch.free(page, Scope::AddressSpace, old.start(), size / FRAME);
        }
    }
    // Not the entry's bit alone: the tables that were made for a read-only page forbid writes too.
    // SAFETY: this process is now the page's only holder.
    edit(&mut batch, |regions| unsafe { regions.protect(page, size, DATA, Ownership::Owned) })
        .is_ok()
}

fn fork_copies_on_write_through_page_faults() {
    arch::on_page_fault(copy_on_write);
    let parent = Process::new().unwrap();
    let original = parent.memory();
    let holders = || original.map(|page| FRAMES.holders(page.start()).unwrap());
    assert_eq!(original.map(PhysRange::size), [2 * MIB, 4 * KIB, 4 * KIB, 4 * KIB]);

    let [child, sibling] = [(); 2].map(|()| parent.fork().unwrap());
    assert_eq!((child.memory(), holders()), (original, [3; 4]));
    assert!(child.run(|| PAGES.iter().all(|&page| read(page) == Some(page))));
    assert_eq!(FAULTS.load(Relaxed), 0);

    let free = free_frames();
    assert!(child.run(|| write(HUGE + 8, 1) && write(SMALL + 8, 2) && write(SMALL + 16, 3)));
    assert_eq!((FAULTS.load(Relaxed), holders()), (2, [2, 2, 3, 3]));
    assert_eq!(free_frames().get(), free.get() - 513);
    let copied = child.run(|| [HUGE, HUGE + 8, SMALL, SMALL + 8].map(read));
    assert_eq!(copied, [HUGE, 1, SMALL, 2].map(Some));
    assert!(child.run(|| write(HUGE, 4) && write(SMALL, 5)));
    assert!(parent.run(|| PAGES.iter().all(|&page| read(page) == Some(page))));

    // The last holder writes in place.
    drop((parent, child));
    assert_eq!(holders(), [1; 4]);
    assert!(sibling.run(|| PAGES.iter().all(|&page| read(page) == Some(page) && write(page, 6))));
    assert_eq!((FAULTS.load(Relaxed), sibling.memory()), (6, original));
}

fn map_fork_write_and_unmap() -> Option<()> {
    let parent = Process::new()?;
    let child = parent.fork()?;
    let grandchild = child.fork()?;
    let written = [&child, &parent].map(|it| it.run(|| PAGES.iter().all(|&page| write(page, 0))));
    assert!(grandchild.run(|| PAGES.iter().all(|&page| read(page) == Some(page))));
    (written == [true; 2]).then_some(())
}

fn fork_leaks_nothing_whichever_allocation_fails() {
    arch::on_page_fault(copy_on_write);
    let mut allocations = 0;
    let mut struck = true;
    while struck {
        leaves_no_trace(|| {
            FRAMES.set_stress(Stress::FailNth(allocations + 1));
            let outcome = map_fork_write_and_unmap();
            struck = FRAMES.set_stress(Stress::Off) == Stress::Off;
            assert_eq!(outcome.is_none(), struck, "allocation {}", allocations + 1);
        });
        allocations += u64::from(struck);
    }
    println!("failed each of {allocations} allocations");
    // Three processes of four tables each, two lists, four pages and eight copies.
    assert!(allocations >= 26);
}
