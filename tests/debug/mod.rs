//! The `debug` feature. The guests check its sites, which need frame pointers.

use std::alloc::GlobalAlloc;
use std::cell::Cell;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering};

use framewright::arena::{Bank, Heap};
use framewright::debug::{Inspect, Since};
use framewright::platform::{Cpus, Hosted};
use framewright::{CpuId, MisuseKind, Object, RawCache, TaskId};

use crate::heap::machine::*;

thread_local!(static TASK: Cell<usize> = const { Cell::new(1) });

struct Tasks;

impl Cpus for Tasks {
    fn id() -> CpuId {
        CpuId::new(TASK.get())
    }

    fn task() -> Option<TaskId> {
        Some(TaskId::new(TASK.get()))
    }
}

trait Checked: GlobalAlloc + Inspect + Sync {}
impl<T: GlobalAlloc + Inspect + Sync> Checked for T {}

fn board(size: usize, shape: fn(Bank) -> Bank) -> &'static Heap {
    let heap = Box::leak(Box::new(Heap::new()));
    heap.on_misuse(record);
    heap.name_tasks(Tasks::task);
    // SAFETY: the RAM is fresh, and never freed.
    heap.init(shape(unsafe { Bank::from_raw(ram(size, 0), size) })).unwrap();
    heap
}

fn both(size: usize) -> [&'static dyn Checked; 2] {
    [started::<Hosted<Tasks>>(size), board(size, |bank| bank)]
}

/// The kind, the block's size and the offset of each report since the last call.
fn heard() -> Vec<(MisuseKind, Option<(u64, i64)>)> {
    let about = |it: &framewright::Misuse| {
        it.block.zip(it.offset()).map(|(block, offset)| (block.size.get(), offset))
    };
    REPORTS.take().iter().map(|it| (it.kind, about(it))).collect()
}

/// A stray write. The library has exposed the heap's RAM.
unsafe fn scribble(block: *mut u8, offset: isize, len: usize) {
    // SAFETY: the caller's bytes are in that RAM.
    unsafe {
        std::ptr::with_exposed_provenance_mut::<u8>(block.addr())
            .offset(offset)
            .write_bytes(0x41, len)
    };
}

#[test]
fn each_byte_of_both_red_zones_is_named_at_every_size_and_alignment() {
    for heap in both(16 * MIB) {
        for (size, align) in [1, 7, 8, 9, 1000, 1025, 4096, 20_001]
            .into_iter()
            .flat_map(|it| [1, 16, 128, 8192].map(|to| (it, to)))
        {
            for offset in (-4..0).chain(size as isize..size as isize + 16) {
                // SAFETY: the write hits a red zone, and the block is freed once.
                unsafe {
                    let block = heap.alloc(layout(size, align));
                    assert!(block.addr().is_multiple_of(align));
                    scribble(block, offset, 1);
                    heap.dealloc(block, layout(size, align));
                }
                let kind = if offset < 0 { MisuseKind::Underflow } else { MisuseKind::Overflow };
                assert_eq!(
                    heard(),
                    [(kind, Some((size as u64, offset as i64)))],
                    "aligned to {align}"
                );
            }
        }
        assert_eq!((heap.check_blocks(), heap.leaks().groups()), (Ok(()), &[][..]));
    }
}

#[test]
fn an_overflow_through_the_next_header_is_blamed_on_its_source() {
    for heap in both(MIB) {
        // SAFETY: the write ends in the second block's header, so that block is refused.
        unsafe {
            let mut pair = [(); 2].map(|()| heap.alloc(layout(48, 8)));
            pair.sort();
            scribble(pair[0], 48, pair[1].addr() - pair[0].addr() - 48 - 4);
            heap.dealloc(pair[1], layout(48, 8));
            assert_eq!(heard(), [(MisuseKind::Overflow, Some((48, 48)))]);
            assert!(heap.walk(Since::Start, &mut |_| {}).is_err());
            assert!(heap.leaks().to_string().contains("overwritten header"));
        }
    }
}

#[test]
fn no_stray_byte_in_a_header_goes_unseen_or_is_followed() {
    let header = 6 * size_of::<usize>() as isize + 4;
    for offset in 0..header {
        for (heap, is_freed) in both(MIB).into_iter().zip([offset % 2 == 0, offset % 2 == 1]) {
            // SAFETY: the write hits a header, and each block is freed once.
            unsafe {
                let blocks = [(); 3].map(|()| heap.alloc(layout(40, 8)));
                let byte = std::ptr::with_exposed_provenance_mut::<u8>(
                    blocks[1].addr() - size_of::<[usize; 8]>(),
                )
                .offset(offset);
                if is_freed {
                    heap.dealloc(blocks[1], layout(40, 8));
                }
                *byte ^= 0x10;
                assert!(heap.check_blocks().is_err() && heard().len() == 1, "{offset}");
                heap.dealloc(blocks[0], layout(40, 8));
                heap.dealloc(blocks[2], layout(40, 8));
                assert_eq!(heard(), []);
            }
        }
    }
}

#[test]
fn a_write_or_a_free_after_a_thousand_frees_is_seen_with_both_tasks() {
    for heap in both(16 * MIB) {
        // SAFETY: the block stays in quarantine.
        unsafe {
            TASK.set(1);
            let block = heap.alloc(layout(100, 8));
            TASK.set(2);
            heap.dealloc(block, layout(100, 8));
            let churn = |frees| {
                (0..frees).for_each(|_| heap.dealloc(heap.alloc(layout(100, 8)), layout(100, 8)))
            };
            churn(1000);
            heap.dealloc(block, layout(100, 8));
            let about = REPORTS.with_borrow(|it| it[0].block.unwrap());
            assert_eq!(
                [about.allocated, about.freed.unwrap()].map(|it| it.task().unwrap().get()),
                [1, 2]
            );
            assert_eq!(heard(), [(MisuseKind::Double, Some((100, 0)))]);

            scribble(block, 99, 1);
            assert!(heap.alloc(layout(16 * MIB - 4096, 8)).is_null());
            heap.alloc(layout(15 * MIB + MIB / 2, 8));
            assert_eq!(heard(), [(MisuseKind::WriteAfterFree, Some((100, 99)))]);
        }
    }
}

#[test]
fn the_quarantine_is_bounded_and_gives_way_before_a_request_fails() {
    let (memory, heap) = (smp(8 * MIB), board(MIB, |bank| bank));
    let counts = |heap: &dyn Checked| {
        let fill = || {
            // SAFETY: the layout is not empty, and each block is freed once.
            unsafe {
                let all: Vec<_> =
                    std::iter::from_fn(|| NonNull::new(heap.alloc(layout(3000, 8)))).collect();
                all.iter().for_each(|block| heap.dealloc(block.as_ptr(), layout(3000, 8)));
                all.len()
            }
        };
        [fill(), fill()]
    };
    for [first, again] in [counts(memory), counts(heap)] {
        assert!(first > 300 && again == first, "{first}, then {again}");
    }
    let held = (
        memory.stats().spans.used.get() as usize,
        heap.banks().next().unwrap().stats.used.get() as usize,
    );
    assert!(held.0 > 0 && held.0 < 8 * MIB / 14 && held.1 > 0 && held.1 <= MIB / 4, "{held:?}");
    assert_eq!((heap.used(), heap.plain_free().now), (0, heap.plain_free().capacity));
    assert_all_returned(memory);
}

#[test]
fn bad_frees_are_refused_by_kind() {
    for heap in both(MIB) {
        // SAFETY: all but the last free are refused.
        unsafe {
            let block = heap.alloc(layout(512, 8));
            block.write_bytes(0, 512);
            for offset in [1, 8, 64, 256] {
                heap.dealloc(block.add(offset), layout(8, 8));
                assert_eq!(heard(), [(MisuseKind::Interior, Some((512, offset as i64)))]);
            }
            heap.dealloc(block.wrapping_sub(size_of::<[usize; 8]>()), layout(512, 8));
            heap.dealloc([0_u64; 32].as_mut_ptr().add(16).cast(), layout(8, 8));
            heap.dealloc(block, layout(511, 8));
            let kinds: Vec<_> = heard().into_iter().map(|it| it.0).collect();
            assert_eq!(kinds, [MisuseKind::Interior, MisuseKind::Foreign, MisuseKind::WrongSize]);
            heap.dealloc(block, layout(512, 8));
            assert_eq!(heard(), []);
        }
    }
}

#[test]
fn leaks_are_what_is_live_since_the_mark_and_large_groups_outlast_many_small_ones() {
    for heap in both(16 * MIB) {
        // SAFETY: no layout is empty, and two blocks are freed, once each.
        unsafe {
            let [_, last] = [(); 2].map(|()| heap.alloc(layout(5000, 8)));
            heap.mark();
            heap.dealloc(last, layout(5000, 8));
            for turn in 0..300 {
                for (task, size) in [(100 + turn, 10), (3, 40), (4, 50)] {
                    TASK.set(task);
                    heap.alloc(layout(size, 8));
                }
            }
            heap.dealloc(heap.alloc(layout(MIB / 4, 8)), layout(MIB / 4, 8));
        }
        let leaks = heap.leaks_by_task();
        let top = leaks
            .groups()
            .iter()
            .take(2)
            .map(|it| (it.origin.task().unwrap().get(), it.bytes.get(), it.blocks));
        assert_eq!(
            (top.collect::<Vec<_>>(), leaks.bytes().get()),
            (vec![(4, 15_000, 300), (3, 12_000, 300)], 30_000)
        );
        let mut live = 0;
        heap.walk(Since::Start, &mut |block| live += block.size.get()).unwrap();
        assert_eq!(live, 35_000);
    }
}

#[test]
fn typed_caches_and_frames_are_walked_and_checked_too() {
    let memory = smp(8 * MIB);
    let (inodes, _before) =
        (cache::<[u8; 45], _>(memory.frames()), memory.frames().alloc().unwrap());
    memory.mark();
    let (inode, run) = (
        Object::into_raw(inodes.alloc([0; 45]).unwrap()),
        memory.frames().request(3).alloc().unwrap(),
    );
    let mut seen = Vec::new();
    memory.walk(Since::Mark, &mut |it| seen.push((it.owner, it.address, it.size.get()))).unwrap();
    assert_eq!(
        seen,
        [("frames", run.start().get(), 3 * 4096), ("test", inode.addr().get() as u64, 45)]
    );

    // SAFETY: the write hits a red zone. The raw cache is destroyed once its object is freed.
    unsafe {
        scribble(inode.as_ptr().cast(), 45, 1);
        assert!(memory.validate().is_err());
        assert_eq!(heard(), [(MisuseKind::Overflow, Some((45, 45)))]);

        let raw = Box::leak(Box::new(RawCache::new("raw", memory.frames(), layout(100, 256))));
        let object = raw.alloc().unwrap();
        assert!(object.addr().get().is_multiple_of(256) && raw.destroy().is_err());
        raw.free(object).unwrap();
        assert_eq!((raw.free(object).unwrap_err().kind, heard().len()), (MisuseKind::Double, 1));
        assert_eq!((raw.destroy(), raw.stats().frames.get()), (Ok(()), 0));
    }
}

#[test]
fn a_block_of_a_padded_bank_keeps_its_cache_lines_to_itself() {
    let heap = board(64 * KIB, |bank| bank.with_cache_line(128));
    // SAFETY: the block has its whole line, and is freed once.
    unsafe {
        let block = heap.alloc(layout(10, 1));
        assert!(block.addr().is_multiple_of(128));
        scribble(block, 0, 128);
        heap.dealloc(block, layout(10, 1));
    }
    assert_eq!((heard(), heap.used()), (vec![], 0));
}

#[test]
fn walks_and_checks_raise_no_alarm_while_other_threads_churn() {
    for heap in both(4 * MIB) {
        let is_done = AtomicBool::new(false);
        std::thread::scope(|scope| {
            let inspect = || {
                while !is_done.load(Ordering::Relaxed) {
                    heap.mark();
                    assert_eq!(heap.check_blocks(), Ok(()));
                    heap.walk(Since::Start, &mut |block| assert!(block.size.get() <= 3000))
                        .unwrap();
                }
            };
            let churn = |seed: u64| {
                let (mut rng, mut live) = (fastrand::Rng::with_seed(seed), Vec::new());
                TASK.set(seed as usize);
                for _ in 0..rounds(20_000) {
                    let (size, index) = (rng.usize(1..=3000), rng.usize(..50));
                    // SAFETY: each block is live until its one free.
                    unsafe {
                        match live.get_mut(index) {
                            None => live.push((heap.alloc(layout(size, 8)), size)),
                            Some(it) if rng.bool() => {
                                *it = (heap.realloc(it.0, layout(it.1, 8), size), size)
                            }
                            Some(&mut (block, size)) => {
                                (heap.dealloc(block, layout(size, 8)), _ = live.swap_remove(index))
                                    .0
                            }
                        }
                    }
                }
                heard()
            };
            let _inspectors = [scope.spawn(inspect), scope.spawn(inspect)];
            let heard = [1, 2].map(|seed| scope.spawn(move || churn(seed))).map(|it| it.join());
            is_done.store(true, Ordering::Relaxed);
            assert_eq!(heard.map(Result::unwrap), [[], []]);
        });
    }
}

#[test]
fn a_check_that_finds_one_damage_in_quarantine_leaves_the_next_for_the_next() {
    for heap in both(16 * MIB) {
        // SAFETY: both blocks stay in quarantine.
        unsafe {
            let blocks = Vec::from_iter((0..2).map(|_| heap.alloc(layout(100, 8))));
            blocks.iter().for_each(|&block| heap.dealloc(block, layout(100, 8)));
            scribble(blocks[0], 5, 1);
            scribble(blocks[1], -(size_of::<[usize; 8]>() as isize), size_of::<[usize; 8]>());
        }
        assert_eq!(heap.check_blocks().unwrap_err().kind, MisuseKind::WriteAfterFree);
        assert_ne!(heap.check_blocks().unwrap_err().kind, MisuseKind::WriteAfterFree);
        assert_eq!(heard().len(), 2);
    }
}

#[test]
fn blocks_that_an_overwritten_header_strands_in_quarantine_are_not_counted_as_free() {
    // The loss is found by a check, or when the quarantine gives way.
    for is_checked in [true, false] {
        let heap = board(64 * KIB, |bank| bank);
        // SAFETY: all three blocks stay in quarantine, and the write hits the first one's header.
        unsafe {
            let blocks = Vec::from_iter((0..3).map(|_| heap.alloc(layout(1000, 8))));
            blocks.iter().for_each(|&block| heap.dealloc(block, layout(1000, 8)));
            assert_eq!(heap.plain_free().now, heap.plain_free().capacity);
            scribble(blocks[0], -(size_of::<[usize; 8]>() as isize), size_of::<usize>());
            assert!(!is_checked || heap.check_blocks().is_err());
            assert!(heap.alloc(layout(64 * KIB, 8)).is_null());
        }
        assert_eq!(heard().len(), 1);
        let (stats, bank) = (heap.stats(), heap.banks().next().unwrap().stats);
        assert!(bank.used.get() >= 3000);
        assert_eq!((stats.free, heap.plain_free().now), (bank.free, bank.free));
        assert_eq!((stats.used + stats.free + stats.overhead).get(), 64 * KIB as u64);
    }
}

#[test]
fn the_block_whose_free_finds_the_overwritten_header_is_not_counted_as_free_either() {
    let heap = board(64 * KIB, |bank| bank);
    // SAFETY: each block is freed once, and the write hits the header of the first, which is in quarantine.
    unsafe {
        let blocks = Vec::from_iter((0..30).map(|_| heap.alloc(layout(1000, 8))));
        for (index, &block) in blocks.iter().enumerate() {
            heap.dealloc(block, layout(1000, 8));
            if index == 0 {
                scribble(block, -(size_of::<[usize; 8]>() as isize), size_of::<usize>());
            }
        }
        assert!(heap.alloc(layout(64 * KIB, 8)).is_null());
    }
    assert_eq!(heard().len(), 1);
    assert_eq!(heap.stats().free, heap.banks().next().unwrap().stats.free);
}

#[test]
fn a_block_that_shrinks_stays_in_its_bank_and_any_address_may_be_measured() {
    let heap = board(64 * KIB, |bank| bank);
    // SAFETY: the RAM is fresh, and the block is used only by its latest address.
    unsafe {
        heap.add(Bank::from_raw(ram(64 * KIB, 0), 64 * KIB).with_rank(0)).unwrap();
        let block = heap.demanding(framewright::Capabilities::DMA).alloc(layout(512, 256));
        assert_eq!(heap.realloc(block, layout(512, 256), 300), block);
        let size_at = |offset| heap.usable_size(NonNull::new(block.add(offset)).unwrap());
        assert_eq!(size_at(0), Ok(300));
        assert_eq!(size_at(256).unwrap_err().kind, MisuseKind::Interior);
    }
}
