//! More RAM than a 32-bit kernel has addresses for.

use alloc::vec;
use alloc::vec::Vec;
use core::iter;

use framewright::paging::{Attributes, Rights};
use framewright::vm::{Backing, Place, RangeMapper, Source};
use framewright::{Bytes, GIB, KIB, MIB, PhysAddr, PhysRange};
use machine::paging::{self, CEILING, DIRECT_MAP, SCRATCH, page_size};
use machine::user::{Routine, Thread};
use machine::{arch, cpu, fault};

use super::SPACE;
use super::processes::{DATA, PROCESSES, Program, thread};
use crate::FRAMES;
use crate::pattern::FRAME;
use crate::scenario::{Scenario, with_space};

pub const SCENARIOS: &[Scenario] = with_space![
    vmalloc_and_stacks_take_high_frames_and_the_heap_low_ones,
    process_pages_are_zeroed_and_copied_in_high_frames,
    process_top_level_entries_never_change_under_pae,
];

/// The least scarce RAM that the tables reach, on a machine with 6 GiB.
#[track_caller]
fn assert_high(frame: PhysAddr) {
    let (start, end) =
        if arch::has_pae() { ((4 * GIB).into(), 8 * GIB) } else { (CEILING, 4 * GIB) };
    assert!(
        start <= frame && frame < end.into(),
        "{frame} is not in {}",
        PhysRange::new(start, end)
    );
}

fn pages(start: u64, size: Bytes) -> impl Iterator<Item = u64> {
    (start..start + size.get()).step_by(FRAME as usize)
}

fn vmalloc_and_stacks_take_high_frames_and_the_heap_low_ones() {
    assert!(FRAMES.stats().total.get() * FRAME > (6 * GIB - 16 * MIB).get());
    let frame_at = |address| arch::running_page(address).unwrap().0.start();
    // The second block gets the frames that the first one dirtied.
    let blocks = [(); 2].map(|()| {
        let mut block = SPACE.vmalloc(5 * MIB).unwrap();
        assert!(block.iter().all(|&byte| byte == 0));
        block.fill(0xff);
        let frames: Vec<_> = pages(block.as_ptr().addr() as u64, 5 * MIB).map(frame_at).collect();
        frames.iter().copied().for_each(assert_high);
        drop(block);
        SPACE.flush();
        frames
    });
    assert!(blocks[1].iter().any(|frame| blocks[0].contains(frame)));

    let stack = SPACE.stack(16 * KIB, "high", 1).unwrap();
    pages(stack.bottom().addr().get() as u64, 16 * KIB).map(frame_at).for_each(assert_high);
    // SAFETY: nothing runs on the stack, and the work holds nothing.
    let overflow = unsafe {
        fault::run_on_stack(stack.top().as_ptr(), || _ = core::hint::black_box([1_u8; 5000]))
    };
    assert_eq!(overflow, None);

    let (tables, huge) = (super::arch::tables(), page_size(1));
    let backing = Backing::new(Attributes::new(Rights::READ_WRITE), tables.format().page_sizes())
        .uninitialized();
    // SAFETY: no process runs, so those addresses are the scenario's.
    unsafe {
        let mut mapper = RangeMapper::new(tables, FRAMES, &SPACE);
        let counts = mapper.map(SCRATCH, huge + 8 * KIB, backing).unwrap();
        let expected = if arch::has_pae() { (0, 1, 2) } else { (1, 0, 2) };
        assert_eq!((counts.pages_4m, counts.pages_2m, counts.pages_4k), expected);
        assert_eq!(arch::running_page(SCRATCH).unwrap().0.size(), huge);
        pages(SCRATCH, huge + 8 * KIB).map(frame_at).for_each(assert_high);
        mapper.unmap(SCRATCH, huge + 8 * KIB).unwrap();
    }

    for size in [100, 10_000, 4 << 20] {
        let block = vec![1_u8; size];
        assert!((DIRECT_MAP..DIRECT_MAP + CEILING.get()).contains(&(block.as_ptr().addr() as u64)));
    }
}

fn process_pages_are_zeroed_and_copied_in_high_frames() {
    // The direct map has room for tables and records, but not for these pages.
    let mut low = Vec::with_capacity(1024);
    low.extend(iter::from_fn(|| FRAMES.request(256).alloc().ok()));
    low.pop();

    let (private, size) = (page_size(1) + MIB, page_size(1) + 2 * MIB);
    let load = || {
        let (program, object) =
            (Program::load(private).unwrap(), PROCESSES.anonymous(MIB).unwrap());
        let (place, source) =
            (Place::At((DATA + private.get()).into()), Source::Shared(&object, Bytes::new(0)));
        program.0.map(place, MIB, Rights::READ_WRITE, source).unwrap();
        program
    };
    let frames = |program: &Program| -> Vec<_> {
        let frames = pages(DATA, size).map(|it| program.0.page_at(it).unwrap().phys);
        frames.inspect(|&it| assert_high(it)).collect()
    };
    let each_word = |routine, value| Thread { step: 4, ..thread(routine, DATA, size, value) };
    let earlier = load();
    earlier.run(each_word(Routine::Add, 1)).unwrap();
    let dirty = frames(&earlier);
    drop(earlier);

    let parent = load();
    assert_eq!((parent.run(each_word(Routine::Sum, 0)), parent.0.stats().huge_pages), (Ok(0), 1));
    let (own, huge_frames) = (frames(&parent), (page_size(1).get() / FRAME) as usize);
    for part in [&own[..huge_frames], &own[huge_frames..][..256], &own[huge_frames + 256..]] {
        assert!(part.iter().any(|frame| dirty.contains(frame)), "no dirty frame was used again");
    }

    // Both CPUs copy at once, each through its own windows, and across the end of the huge page.
    parent.add(DATA, private, 5).unwrap();
    PROCESSES.deactivate();
    cpu::on_all(|me| {
        let (at, count) = (DATA + page_size(1).get() - 3000, private.get() / FRAME);
        for round in 1..=4 {
            let (child, mark) = (parent.fork().unwrap(), (16 * me + round) as u8);
            child.add(DATA, private, mark.into()).unwrap();
            assert_eq!(child.sum(DATA, private), Ok(count * (5 + u64::from(mark))));
            let mut bytes = [0; 6000];
            child.0.copy_to(at, &[mark; 6000]).unwrap();
            child.0.copy_from(at, &mut bytes).unwrap();
            assert!(
                bytes == [mark; 6000]
                    && child.sum(at + 3000, KIB) == Ok(0x0101_0101 * u64::from(mark))
            );
            pages(DATA, private).for_each(|it| assert_high(child.0.page_at(it).unwrap().phys));
        }
        assert_eq!(parent.sum(DATA, private), Ok(5 * count));
        PROCESSES.deactivate();
    });
}

/// A real CPU reads those entries only as it loads them, and refuses reserved bits there. QEMU does neither.
fn process_top_level_entries_never_change_under_pae() {
    const ACCESSED: u64 = 1 << 5;
    let process = PROCESSES.create().unwrap();
    // SAFETY: the root has four entries, which are only read.
    let entries = || unsafe { paging::to_virt::<[u64; 4]>(process.root()).read_volatile() };
    let first = entries();
    assert!(first[1..3].iter().all(|entry| entry & 0xfff == 1 && entry >> 32 == 0), "{first:x?}");
    for address in [SCRATCH, DATA] {
        process.map(Place::At(address.into()), KIB, Rights::READ_WRITE, Source::Anonymous).unwrap();
        process.copy_to(address, &[1]).unwrap();
        process.unmap(address, KIB).unwrap();
    }
    assert_eq!((entries(), process.stats().page_tables.get()), (first, 3));

    let backing = Backing::new(
        Attributes::new(Rights::READ_WRITE).user(),
        super::arch::tables().format().page_sizes(),
    );
    // SAFETY: no process runs, so those addresses are the scenario's.
    unsafe {
        let mut mapper = RangeMapper::new(super::arch::tables(), FRAMES, &SPACE);
        mapper.map(SCRATCH, 4 * KIB, backing).unwrap();
        let entry = paging::to_virt::<[u64; 4]>(paging::root().into()).read_volatile()[1];
        assert_eq!(entry & 0xfff & !ACCESSED, 1);
        mapper.unmap(SCRATCH, 4 * KIB).unwrap();
    }
}
