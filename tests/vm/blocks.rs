//! `vmalloc`, and growing and shrinking.

use std::cell::{Cell, RefCell};

use framewright::vm::VmError;
use framewright::{Bytes, FrameCount, GIB, KIB, MIB, MisuseKind, PhysAddr, Run};

use super::machine::{Machine, PAGE, Smp, is_stamped, stamp};
use crate::host::REPORTS;

fn frames_of(machine: &Machine, block: &[u8]) -> Vec<PhysAddr> {
    block.chunks(PAGE).map(|page| machine.space.translate(page.as_ptr() as u64).unwrap()).collect()
}

#[test]
fn a_third_of_ram_is_served_while_every_second_frame_is_held() {
    let machine = Machine::new(24 * MIB);
    let held = machine.hold_every_second_frame();
    let mut block = machine.space.vmalloc(8 * MIB).unwrap();
    assert_eq!(machine.page_counts(), (2048, 0));
    stamp(&mut block, 1);
    assert!(is_stamped(&block, 8 << 20, 1));
    drop((block, held));
    machine.assert_clean();
}

#[test]
fn huge_pages_are_used_while_they_are_at_hand() {
    let machine = Machine::new(32 * MIB);
    let block = machine.space.vmalloc(6 * MIB + 5 * KIB).unwrap();
    assert_eq!((machine.page_counts(), block.len()), ((2, 3), (6 << 20) + 5120));
    drop(block);

    let huge = [(); 2].map(|()| machine.frames.request_page(2 * MIB).alloc().unwrap());
    let held = machine.hold_every_second_frame();
    drop(huge);
    machine.frames.on_out_of_memory(|error| panic!("a huge page was not optional: {error}"));
    let block = machine.space.vmalloc(8 * MIB).unwrap();
    assert_eq!(machine.page_counts(), (1024, 2));
    drop((block, held));
    machine.assert_clean();
}

#[test]
fn a_huge_page_goes_where_small_ones_were() {
    let machine = Machine::new(32 * MIB);
    let small: Vec<_> = (0..40).map(|_| machine.space.vmalloc(250 * KIB).unwrap()).collect();
    let last = small[39].as_ptr();
    drop(small);
    let block = machine.space.vmalloc(8 * MIB).unwrap();
    assert!(block.as_ptr() < last && machine.page_counts() == (0, 4));
    drop(block);
    machine.assert_clean();
}

#[test]
fn new_bytes_are_zero_whatever_was_there() {
    let machine = Machine::new(4 * MIB);
    machine.space.vmalloc(3 * MIB).unwrap().fill(0xff);
    let mut block = machine.space.vmalloc(MIB).unwrap();
    assert!(block[..] == *vec![0; 1 << 20]);
    block.fill(0xff);
    block.resize(100).unwrap();
    block.resize(MIB).unwrap();
    assert!(block[..100] == [0xff; 100] && block[100..] == *vec![0; (1 << 20) - 100]);
}

#[test]
fn the_rest_of_a_blocks_last_page_is_zero_too() {
    let machine = Machine::new(4 * MIB);
    machine.space.vmalloc(3 * MIB).unwrap().fill(0xff);
    let mut block = machine.space.vmalloc(100).unwrap();
    for size in [100, 5000] {
        block.resize(size).unwrap();
        let whole = block.len().next_multiple_of(PAGE);
        // SAFETY: a block is mapped in whole pages.
        assert!(unsafe { std::slice::from_raw_parts(block.as_ptr(), whole) } == vec![0; whole]);
    }
}

#[test]
fn a_block_that_shrank_by_a_page_grows_back_in_place() {
    for is_fragmented in [false, true] {
        let machine = Machine::unstarted(32 * MIB).start(16 * MIB);
        let _held = is_fragmented.then(|| machine.hold_every_second_frame());
        let mut block = machine.space.vmalloc(10 * MIB).unwrap();
        let start = block.as_ptr();
        if is_fragmented {
            // The page's address is still waiting for this CPU when the block wants it back.
            machine.mmu.mask(1);
            machine.mmu.state().unmask_on_yield = 1 << 1;
        }
        block.resize(10 * MIB - 4 * KIB).unwrap();
        block.resize(10 * MIB).unwrap();
        assert_eq!(block.as_ptr(), start);
    }
}

#[test]
fn a_page_cache_gives_way_to_a_block_and_the_hook_hears_only_of_a_failure() {
    thread_local! {
        static PAGE_CACHE: RefCell<Vec<Run<'static, Smp>>> = const { RefCell::new(Vec::new()) };
        static FAILURES: Cell<u32> = const { Cell::new(0) };
    }
    let machine = Machine::new(8 * MIB);
    PAGE_CACHE.set(std::iter::from_fn(|| machine.frames.alloc().ok()).collect());
    let evict = |wanted: FrameCount| {
        let evicted = (0..wanted.get()).map_while(|_| PAGE_CACHE.with_borrow_mut(Vec::pop));
        FrameCount::new(evicted.count() as u64)
    };
    machine.frames.add_reclaimer(evict).unwrap();
    machine.frames.on_out_of_memory(|_| FAILURES.set(FAILURES.get() + 1));
    let mut block = machine.space.vmalloc(3 * MIB).unwrap();
    block.resize(5 * MIB).unwrap();
    assert_eq!(FAILURES.get(), 0);
    assert!(machine.space.vmalloc(4 * MIB).is_err());
    assert_eq!(FAILURES.get(), 1);
}

#[test]
fn a_block_grows_in_place_or_takes_its_frames_along() {
    let machine = Machine::new(32 * MIB);
    let mut block = machine.space.vmalloc(40 * KIB).unwrap();
    let start = block.as_ptr();
    block.resize(5 * MIB).unwrap();
    assert_eq!((block.as_ptr(), machine.page_counts().1), (start, 1));
    stamp(&mut block, 2);

    let (frames, neighbour) = (frames_of(&machine, &block), machine.space.vmalloc(1).unwrap());
    block.resize(9 * MIB).unwrap();
    assert!(block.as_ptr() != start && is_stamped(&block, 5 << 20, 2));
    assert_eq!(frames_of(&machine, &block)[..frames.len()], frames);
    assert_eq!(machine.space.translate(start as u64), None);
    drop((block, neighbour));
    machine.assert_clean();
}

#[test]
fn a_shrink_gives_back_part_of_a_huge_page() {
    let machine = Machine::new(32 * MIB);
    let mut block = machine.space.vmalloc(6 * MIB).unwrap();
    stamp(&mut block, 3);
    let (frames, free) = (frames_of(&machine, &block), machine.free_frames());
    block.resize(2 * MIB + 9 * KIB).unwrap();
    assert_eq!(machine.page_counts(), (3, 1));
    assert!(is_stamped(&block, 6 << 20, 3) && frames.starts_with(&frames_of(&machine, &block)));
    // One frame became the table of the three small pages.
    assert_eq!(machine.free_frames(), free + 1024 - 3 - 1);
    drop(block);
    machine.assert_clean();
}

#[test]
fn a_shrink_succeeds_with_no_frame_free() {
    let machine = Machine::new(8 * MIB);
    let mut block = machine.space.vmalloc(4 * MIB).unwrap();
    stamp(&mut block, 4);
    let rest: Vec<_> = std::iter::from_fn(|| machine.frames.alloc().ok()).collect();
    block.resize(MIB).unwrap();
    assert!(block.len() == 1 << 20 && is_stamped(&block, 4 << 20, 4));
    // One of the frames that it gave up became the table of its small pages.
    assert_eq!(machine.free_frames(), 768 - 1);
    drop((block, rest));
    machine.assert_clean();
}

#[test]
fn a_refusal_leaves_nothing_behind_and_flushes_nothing() {
    let machine = Machine::new(8 * MIB);
    let mut block = machine.space.vmalloc(3 * MIB).unwrap();
    stamp(&mut block, 5);
    let _other = machine.frames.request(300).alloc().unwrap();
    let (free, pages) = (machine.free_frames(), machine.page_counts());
    assert!(matches!(machine.space.vmalloc(6 * MIB), Err(VmError::Alloc(_))));
    assert!(matches!(block.resize(7 * MIB), Err(VmError::Alloc(_))));
    assert_eq!(machine.space.stats().flushes, 0);
    assert_eq!((machine.free_frames(), machine.page_counts()), (free, pages));
    assert!(block.len() == 3 << 20 && is_stamped(&block, 3 << 20, 5));
}

#[test]
fn absurd_sizes_and_ranges_are_refused() {
    let machine = Machine::unstarted(8 * MIB);
    assert_eq!(machine.space.vmalloc(1).unwrap_err(), VmError::NotStarted);
    let (base, mmu) = (machine.base, machine.mmu);
    // SAFETY: each of these is refused before anything is mapped.
    let init = |start: u64, size: Bytes| unsafe { machine.space.init(start, size, mmu) };
    for (start, size) in [(base + 1, MIB), (base, MIB + KIB), (base, 12 * KIB), (!0 << 30, GIB)] {
        assert_eq!(init(start, size), Err(VmError::BadRange));
    }

    let machine = machine.start(64 * KIB);
    // SAFETY: a second start is refused.
    assert_eq!(unsafe { machine.space.init(base, MIB, mmu) }, Err(VmError::AlreadyStarted));
    for size in [0, 9 << 20, u64::MAX / 2, u64::MAX] {
        assert_eq!(machine.space.vmalloc(size).unwrap_err(), VmError::BadSize);
    }
    assert_eq!(
        machine.space.vmalloc(56 * KIB).unwrap_err().to_string(),
        "out of addresses: asked for 60 KiB, and the longest free range is 56 KiB"
    );
    (0..2).for_each(|_| drop(machine.space.vmalloc(52 * KIB).unwrap()));
    machine.assert_clean();
}

#[test]
fn bad_frees_are_refused_and_reported() {
    let machine = Machine::new(8 * MIB);
    let block = machine.space.vmalloc(10_000).unwrap().into_raw();
    let stack = machine.space.stack(8 * KIB, "task", 0).unwrap().into_raw();
    // SAFETY: only addresses that the test holds are accepted, each once.
    unsafe {
        let free = |pointer| machine.space.free(pointer).map_err(|misuse| misuse.kind);
        assert_eq!(free(block.add(PAGE)), Err(MisuseKind::Interior));
        assert_eq!(free(std::ptr::NonNull::dangling()), Err(MisuseKind::Foreign));
        assert_eq!(machine.space.block_from_raw(stack).unwrap_err().kind, MisuseKind::Foreign);
        let owner = machine.space.block_from_raw(block).unwrap();
        assert_eq!((owner.len(), owner.into_raw()), (10_000, block));
        for pointer in [block, stack] {
            assert_eq!([free(pointer), free(pointer)], [Ok(()), Err(MisuseKind::Double)]);
        }
        machine.assert_clean();
        assert_eq!(free(block), Err(MisuseKind::Double));
    }
    assert_eq!((REPORTS.take().len(), machine.frames.stats().misuses), (6, 6));
}

#[test]
fn a_panic_in_a_resize_aborts() {
    use std::os::unix::process::ExitStatusExt;
    use std::{env, process::Command};

    if env::var_os("PANIC_IN_RESIZE").is_some() {
        let machine = Machine::new(4 * MIB);
        let mut block = machine.space.vmalloc(1).unwrap();
        let _held = machine.hold_every_second_frame();
        machine.frames.on_out_of_memory(|error| panic!("{error}"));
        let _ = block.resize(3 * MIB);
        return;
    }
    let mut child = Command::new(env::current_exe().unwrap());
    child.arg("a_panic_in_a_resize_aborts").env("PANIC_IN_RESIZE", "1");
    assert_eq!(child.output().unwrap().status.signal(), Some(libc::SIGABRT));
}
