//! Backing, mapping and unmapping ranges.

use framewright::paging::{MemoryType, PageSizes, Plan};
use framewright::platform::Hosted;
use framewright::vm::{Backing, VmError};
use framewright::{AllocError, Run};
use framewright::{Bytes, GIB, KIB, MIB, PhysAddr, PhysRange, TIB};
use x86_64::VirtAddr;
use x86_64::structures::paging::{Mapper, Page, PageTableFlags as Flags, Size4KiB, Translate};

use super::{BASE, HIDDEN, LARGEST, READ, READ_WRITE, Space, WRITABLE};
use crate::ram::Ram;

/// Takes frames until only `left` are free.
pub fn leave_free(ram: &Ram, left: u64) -> Vec<Run<'_, Hosted>> {
    (left..ram.free_frames()).map(|_| ram.alloc().unwrap()).collect()
}

fn is_out_of_memory<T>(outcome: &Result<T, VmError>) -> bool {
    matches!(outcome, Err(VmError::Alloc(AllocError::OutOfMemory { .. })))
}

#[test]
#[cfg_attr(miri, ignore = "needs gigabytes of RAM")]
fn a_range_takes_the_largest_pages_and_gives_everything_back() {
    let ram = Ram::new(3 * GIB);
    let mut space = Space::new(&ram);
    let (start, size) = (ram.free_frames(), GIB + 6 * MIB + 12 * KIB);
    assert_eq!(space.map(BASE, size, LARGEST), Ok([1, 3, 3]));
    assert_eq!(start - ram.free_frames(), size.get() / 4096 + 3);
    for (offset, page) in [(GIB - KIB, GIB), (GIB + 5 * MIB, 2 * MIB), (size - KIB, 4 * KIB)] {
        assert_eq!(space.page(BASE + offset.get()).unwrap().1, page);
    }
    assert_eq!(space.page(BASE + size.get()), None);
    assert!(space.flushes.is_empty());
    assert_eq!(space.unmap(BASE, size), Ok(()));
    assert_eq!(space.flushes.len(), 2);
    assert!(space.is_empty());
    ram.assert_back_to(start);

    let without_1g = Backing::new(READ_WRITE, PageSizes::X86_64.up_to(2 * MIB));
    assert_eq!(space.map(BASE - 8192, size, without_1g), Ok([0, 515, 3]));
}

#[test]
fn a_page_with_the_kernels_own_flags_is_not_freed() {
    let ram = Ram::new(MIB);
    let (mut space, frame) = (Space::new(&ram), ram.alloc().unwrap());
    let start = ram.free_frames();
    space
        .map_plan(&Plan::new(BASE, frame.range(), PageSizes::X86_64).unwrap(), READ_WRITE)
        .unwrap();
    space.raw_entry(BASE, 1).set_flags(WRITABLE | Flags::BIT_9 | Flags::BIT_10 | Flags::BIT_11);
    assert_eq!(space.unmap(BASE, 4 * KIB), Ok(()));
    assert_eq!(ram.free_frames(), start);
}

#[test]
fn smaller_pages_are_used_only_if_the_caller_allows() {
    let ram = Ram::new(16 * MIB);
    let mut space = Space::new(&ram);
    let mut pins = leave_free(&ram, 0);
    // One frame stays taken in each 2 MiB block but two.
    let spared = (GIB + 6 * MIB).get()..(GIB + 10 * MIB).get();
    pins.retain(|pin| {
        pin.start().get() % (2 << 20) == 1 << 20 && !spared.contains(&pin.start().get())
    });
    let start = ram.free_frames();
    assert!(is_out_of_memory(&space.map(BASE, 8 * MIB, LARGEST)));
    assert!(space.is_empty());
    ram.assert_back_to(start);
    assert_eq!(space.map(BASE, 8 * MIB, LARGEST.or_smaller()), Ok([0, 2, 1024]));
    assert_eq!(space.unmap(BASE, 8 * MIB), Ok(()));
    ram.assert_back_to(start);
}

#[test]
fn running_out_at_any_step_leaves_no_frame_table_or_mapping() {
    // Four pages astride a top-level boundary need six tables.
    for base in [BASE, 0xffff_9000_0000_0000] {
        let ram: Ram = Ram::new(MIB);
        let mut space = Space::new(&ram);
        for left in 0..10 {
            let _taken = leave_free(&ram, left);
            assert!(is_out_of_memory(&space.map(base - 8192, 16 * KIB, LARGEST.or_smaller())));
            assert!(space.is_empty());
            ram.assert_back_to(left);
        }
        let plan = Plan::new(base - 8192, PhysRange::at(0, 16 * KIB), PageSizes::X86_64).unwrap();
        for left in 0..6 {
            let _taken = leave_free(&ram, left);
            assert!(is_out_of_memory(&space.map_plan(&plan, READ_WRITE)));
            assert!(space.is_empty());
            ram.assert_back_to(left);
        }
        let _taken = leave_free(&ram, 10);
        assert_eq!(space.map(base - 8192, 16 * KIB, LARGEST), Ok([0, 0, 4]));
    }
}

#[test]
fn a_page_in_the_way_is_named_and_left_as_it_was() {
    let ram = Ram::new(16 * MIB);
    let mut space = Space::new(&ram);
    let taken = BASE + (2 << 20);
    space.map(taken, 2 * MIB, Backing::new(HIDDEN, PageSizes::X86_64)).unwrap();
    let (page, free) = (space.page(taken), ram.free_frames());
    assert_eq!(space.map(BASE, 6 * MIB, LARGEST), Err(VmError::Occupied(taken.into())));
    let inside = taken + 4096;
    assert_eq!(space.map(inside, 4 * KIB, LARGEST), Err(VmError::Occupied(inside.into())));
    assert_eq!((space.page(taken), space.page(BASE)), (page, None));
    ram.assert_back_to(free);
}

#[test]
fn an_empty_table_makes_way_for_a_huge_page_unless_it_is_pinned() {
    let ram = Ram::new(16 * MIB);
    let mut space = Space::new(&ram);
    let plan = Plan::new(BASE, PhysRange::at(0, 4 * KIB), PageSizes::X86_64).unwrap();
    space.map_plan(&plan, READ_WRITE).unwrap();
    let page = Page::<Size4KiB>::containing_address(VirtAddr::new(BASE));
    space.tables.unmap(page).unwrap().1.ignore();
    let (table, _) = space.entry(BASE, 2);
    // SAFETY: the table is held, and the extra holder is given up below.
    unsafe { ram.share(table) }.unwrap();
    assert_eq!(space.map(BASE, 2 * MIB, LARGEST), Err(VmError::Occupied(BASE.into())));
    // SAFETY: the holder from above.
    unsafe { ram.free(table, 1) }.unwrap();
    assert_eq!(space.map(BASE, 2 * MIB, LARGEST), Ok([0, 1, 0]));
    assert_eq!(space.flushes, ["Everything"]);
}

#[test]
fn the_upper_half_keeps_its_top_level_entries_and_flushes_global_pages() {
    let ram: Ram = Ram::new(MIB);
    let mut space = Space::new(&ram);
    let (start, last) = (ram.free_frames(), 0u64.wrapping_sub(4096));
    let global = Backing::new(READ_WRITE.global(), PageSizes::X86_64);
    assert_eq!(space.map(last, 4 * KIB, global), Ok([0, 0, 1]));
    assert_eq!(space.unmap(0xffff_8000_0000_0000, 128 * TIB), Ok(()));
    assert_eq!(space.flushes, ["Pages([0xfffffffffffff000])", "Everything"]);
    assert!(!space.is_empty());
    ram.assert_back_to(start - 1);
    assert!(is_out_of_memory(&space.map(last - (2 << 20), 2 * MIB, global)));
    ram.assert_back_to(start - 1);
}

#[test]
fn a_plan_maps_memory_that_unmapping_does_not_free() {
    let ram: Ram = Ram::new(MIB);
    let mut space = Space::new(&ram);
    let (start, size) = (ram.free_frames(), GIB + 2 * MIB + 4 * KIB);
    let plan = Plan::new(BASE, PhysRange::at(GIB, size), PageSizes::X86_64).unwrap();
    assert_eq!(space.map_plan(&plan, READ_WRITE.memory_type(MemoryType::Device)), Ok([1, 1, 1]));
    let last = (
        PhysAddr::from(2 * GIB + 2 * MIB),
        4 * KIB,
        WRITABLE | Flags::NO_CACHE | Flags::WRITE_THROUGH,
    );
    assert_eq!(space.page(BASE + size.get() - 4096), Some(last));
    assert_eq!(space.unmap(BASE, size), Ok(()));
    ram.assert_back_to(start);
}

#[test]
fn a_few_pages_are_flushed_by_name() {
    let ram: Ram = Ram::new(MIB);
    let mut space = Space::new(&ram);
    space.map(BASE, 8 * KIB, LARGEST).unwrap();
    space.unmap(BASE, 4 * KIB).unwrap();
    space.map(BASE, 4 * KIB, LARGEST).unwrap();
    space.protect(BASE + 4096, 4 * KIB, READ).unwrap();
    assert_eq!(space.flushes, ["Pages([0x100000000000])", "Pages([0x100000001000])"]);
}

#[test]
fn bad_ranges_types_and_sizes_are_refused() {
    let ram: Ram = Ram::new(MIB);
    let mut space = Space::new(&ram);
    let start = ram.free_frames();
    for (address, size) in [
        (BASE + 1, 4 * KIB),
        (BASE, KIB),
        (1 << 47, 4 * KIB),
        ((1 << 47) - 4096, 8 * KIB),
        (0u64.wrapping_sub(4096), 8 * KIB),
        (BASE, Bytes::new(u64::MAX - 4095)),
    ] {
        assert_eq!(space.map(address, size, LARGEST), Err(VmError::BadRange));
        assert_eq!(space.unmap(address, size), Err(VmError::BadRange));
        assert_eq!(space.protect(address, size, READ_WRITE), Err(VmError::BadRange));
    }
    let uncached = Backing::new(READ_WRITE.memory_type(MemoryType::Uncached), PageSizes::X86_64);
    assert_eq!(space.map(BASE, 4 * KIB, uncached), Err(VmError::IsRam));
    let foreign = Backing::new(READ_WRITE, PageSizes::AARCH64_16K);
    assert_eq!(space.map(BASE, 16 * KIB, foreign), Err(VmError::BadRange));
    let only_huge = Backing::new(READ_WRITE, PageSizes::new(&[2 * MIB]).unwrap());
    assert_eq!(space.map(BASE, 4 * KIB, only_huge), Err(VmError::BadRange));
    let plan = |phys: u64, sizes| Plan::new(BASE, PhysRange::at(phys, 4 * MIB), sizes).unwrap();
    let beyond = plan((1 << 52) - 4096, PageSizes::X86_64);
    assert_eq!(space.map_plan(&beyond, READ_WRITE), Err(VmError::BadRange));
    let sv32 = plan(0, PageSizes::RISCV_SV32);
    assert_eq!(space.map_plan(&sv32, READ_WRITE), Err(VmError::BadRange));
    assert_eq!(space.map(BASE, Bytes::new(0), LARGEST), Ok([0; 3]));
    assert!(is_out_of_memory(&space.map(0, 128 * TIB, LARGEST.or_smaller())));
    assert!(space.is_empty());
    ram.assert_back_to(start);
}

#[test]
fn a_live_table_that_gains_a_right_is_flushed() {
    let ram = Ram::new(8 * MIB);
    let mut space = Space::new(&ram);
    let steps = [(READ, 0), (READ_WRITE, 0), (READ_WRITE.user(), 1), (READ.user(), 1), (READ, 1)];
    for (page, (attributes, flushes)) in (0..).zip(steps) {
        space
            .map(BASE + page * 4096, 4 * KIB, Backing::new(attributes, PageSizes::X86_64))
            .unwrap();
        assert_eq!(space.flushes, vec!["Everything"; flushes]);
    }
}

#[test]
fn an_optional_huge_page_comes_from_a_reserve_but_its_lack_is_no_failure() {
    let ram = Ram::new(16 * MIB);
    let mut space = Space::new(&ram);
    assert_eq!(ram.set_huge_reserve(2 * MIB, 1), Ok(1));
    let mut held: Vec<_> = std::iter::from_fn(|| ram.alloc().ok()).collect();
    held.retain(|run| run.start().get() & 4096 == 0);
    ram.on_out_of_memory(|error| panic!("{error}"));
    assert_eq!(space.map(BASE, 4 * MIB, LARGEST.or_smaller()), Ok([0, 1, 512]));
    assert!(ram.purposes().eq([(framewright::Purpose::PAGE_TABLES, 3.into())]));
}

#[test]
fn a_range_holds_nothing_of_its_frames_last_owners_unless_it_opts_out() {
    let user = Backing::new(READ_WRITE.user(), PageSizes::X86_64);
    for (backing, byte) in [(user, 0), (user.uninitialized(), 0xff)] {
        let ram: Ram = Ram::new(8 * MIB);
        let all: Vec<_> = std::iter::from_fn(|| ram.alloc().ok()).collect();
        // SAFETY: each frame is held.
        all.iter().for_each(|it| unsafe { it.as_ptr().unwrap().as_mut() }.fill(0xff));
        drop(all);
        let mut space = Space::new(&ram);
        space.map(BASE, 2 * MIB + 64 * KIB, backing).unwrap();
        for address in (BASE..BASE + (2 << 20) + (64 << 10)).step_by(4096) {
            let frame = space.tables.translate_addr(x86_64::VirtAddr::new(address)).unwrap();
            let page = ram.to_virt(frame.as_u64().into()).unwrap().cast::<[u8; 4096]>();
            // SAFETY: the range holds the frame.
            let page = unsafe { page.as_ref() };
            // The `poison` feature overwrites a frame when it is freed.
            assert!(*page == [byte; 4096] || cfg!(feature = "poison") && byte != 0);
        }
    }
}
