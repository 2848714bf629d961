//! The firmware heap: start-up, banks and hooks.

use std::alloc::GlobalAlloc;
use std::ptr::NonNull;
use std::sync::{Mutex, mpsc};
use std::thread;
use std::time::Duration;

use framewright::ResizeError;
use framewright::arena::{Bank, Buffer, Heap, InitError, OutOfMemory, Stats};
use framewright::{Capabilities, Misuse, MisuseKind};

use super::ram::{Dice, KIB, Ram, bytes, is_painted, offset, paint};

pub fn take(from: &impl GlobalAlloc, size: usize) -> Option<NonNull<u8>> {
    // SAFETY: no test asks for zero bytes.
    NonNull::new(unsafe { from.alloc(bytes(size)) })
}

/// Frees a block that the test does not use again, or makes a free that is refused.
pub fn give(to: &impl GlobalAlloc, block: NonNull<u8>, size: usize) {
    // SAFETY: see above.
    unsafe { to.dealloc(block.as_ptr(), bytes(size)) };
}

pub fn bank(size: usize) -> Bank {
    Ram::new(size).leak().into()
}

pub fn used_by_bank(heap: &Heap) -> Vec<u64> {
    heap.banks().map(|bank| bank.stats.used.get()).collect()
}

#[test]
fn a_heap_that_is_not_started_refuses_everything_and_has_figures() {
    let heap = Heap::new();
    assert_eq!(heap.stats(), Stats::default());
    assert_eq!(take(&heap, 1), None);
    heap.on_misuse(|misuse| assert_eq!(misuse.kind, MisuseKind::Foreign));
    give(&heap, NonNull::dangling(), 1);
    assert_eq!(heap.add(bank(KIB)), Err(InitError::NotStarted));
    assert!(matches!(heap.init(bank(64)), Err(InitError::TooSmall { .. })));
    assert_eq!((heap.stats().failures, heap.stats().misuses), (1, 1));
    heap.init(bank(KIB)).unwrap();
    assert!(take(&heap, 800).is_some());
}

#[test]
fn a_second_start_is_refused_and_live_blocks_survive_it() {
    let ram = Ram::new(KIB);
    // SAFETY: only the first start is accepted, and `ram` outlives the heap.
    let raw = || unsafe { Bank::from_raw(ram.start().as_ptr(), KIB) };
    let heap = Heap::new();
    heap.init(raw()).unwrap();
    let block = take(&heap, 100).unwrap();
    paint(block, 100, 1);
    assert_eq!(heap.init(raw()), Err(InitError::AlreadyStarted));
    assert_eq!(heap.add(raw()), Err(InitError::InUse));
    assert!(is_painted(block, 100, 1));
    give(&heap, block, 100);
    assert_eq!((heap.stats().used.get(), heap.stats().misuses), (0, 0));
}

#[test]
fn a_static_buffer_goes_to_one_heap_only() {
    static FIRST: Buffer<1024> = Buffer::new();
    static SECOND: Buffer<1024> = Buffer::new();
    let (heap, other) = (Heap::new(), Heap::new());
    heap.init(&FIRST).unwrap();
    assert_eq!(other.init(&FIRST), Err(InitError::InUse));
    assert_eq!(heap.init(&SECOND), Err(InitError::AlreadyStarted));
    other.init(&SECOND).unwrap();
    assert_eq!(heap.add(&SECOND), Err(InitError::InUse));
    assert!(take(&heap, 800).is_some() && take(&other, 800).is_some());
}

#[test]
fn a_buffer_fills_its_region_and_starts_whatever_an_earlier_boot_left_in_it() {
    static EARLIER: Buffer<4096> = Buffer::new();
    assert_eq!(size_of_val(&EARLIER), 4096);
    let earlier = Heap::new();
    earlier.init(&EARLIER).unwrap();
    paint(take(&earlier, 3000).unwrap(), 3000, 1);

    for copied in [true, false] {
        let ram = NonNull::from(Ram::new(4096).leak()).cast::<Buffer<4096>>();
        // SAFETY: the memory lives for ever, any bytes are a buffer, and `earlier` is idle.
        let uncleared: &'static Buffer<4096> = unsafe {
            ram.copy_from_nonoverlapping(NonNull::from(&EARLIER), copied.into());
            ram.as_ref()
        };
        let heap = Heap::new();
        heap.init(uncleared).unwrap();
        let stats = heap.stats();
        assert_eq!((stats.used.get(), (stats.free + stats.overhead).get()), (0, 4096));
        paint(take(&heap, stats.free.get() as usize).unwrap(), stats.free.get() as usize, 2);
        assert_eq!(
            [uncleared, &EARLIER].map(|it| Heap::new().init(it)),
            [Err(InitError::InUse); 2]
        );
    }
}

#[test]
fn only_the_first_bank_serves_dma_without_saying_so() {
    let (low, high) = Ram::new(8 * KIB).leak().split_at_mut(4 * KIB);
    // SAFETY: both are parts of one allocation.
    let joined = unsafe { Bank::from(low).with_capabilities(Capabilities::DMA).join(high.into()) };
    let heap = Heap::new();
    heap.init(bank(KIB)).unwrap();
    heap.add(bank(8 * KIB).with_rank(0)).unwrap();
    heap.add(joined.unwrap()).unwrap();
    let dma = heap.demanding(Capabilities::DMA);
    assert!(take(&dma, 2000).is_none() && take(&dma, 800).is_some());
    assert_eq!(used_by_bank(&heap), [0, 800, 0]);
}

#[test]
fn a_free_is_credited_to_its_own_bank_when_banks_touch() {
    for count in [2, 4] {
        let heap = Heap::new();
        let mut banks = Ram::new(count * 4 * KIB).leak().chunks_mut(4 * KIB);
        heap.init(banks.next().unwrap()).unwrap();
        banks.for_each(|bank| heap.add(bank).unwrap());
        let whole = heap.stats().largest_free.get();
        let blocks: Vec<_> = std::iter::from_fn(|| take(&heap, whole as usize)).collect();
        let mut expected = vec![whole; count];
        assert_eq!(used_by_bank(&heap), expected);
        for index in (1..count).chain([0]) {
            give(&heap, blocks[index], whole as usize);
            expected[index] = 0;
            assert_eq!(used_by_bank(&heap), expected);
        }
        let stats = heap.stats();
        assert_eq!((stats.free + stats.overhead).get() as usize, count * 4 * KIB);
        heap.validate().unwrap();
    }
}

#[test]
fn banks_are_tried_by_rank_and_then_in_the_order_added() {
    let heap = Heap::new();
    heap.init(bank(KIB)).unwrap();
    heap.add(bank(4 * KIB).with_rank(200)).unwrap();
    heap.add(bank(KIB).with_capabilities(Capabilities::EXTERNAL)).unwrap();
    heap.add(bank(KIB).with_rank(0).with_capabilities(Capabilities::FAST)).unwrap();
    let order: Vec<_> = heap.banks().map(|bank| bank.capabilities).collect();
    let (dma, none) = (Capabilities::DMA, Capabilities::empty());
    assert_eq!(order, [Capabilities::FAST, dma, Capabilities::EXTERNAL, none]);
    for size in [720, 640, 560, 480, 8] {
        take(&heap, size).unwrap();
    }
    assert_eq!((used_by_bank(&heap), heap.stats().failures), (vec![728, 640, 560, 480], 0));
}

#[test]
fn dma_requests_fail_while_a_bank_without_dma_is_still_unused() {
    let heap = Heap::new();
    heap.init(bank(128 * KIB).with_capabilities(Capabilities::FAST)).unwrap();
    heap.add(bank(32 * KIB).with_capabilities(Capabilities::DMA)).unwrap();
    let dma = heap.demanding(Capabilities::DMA);
    let blocks: Vec<_> = std::iter::from_fn(|| take(&dma, 1000)).collect();
    assert_eq!(used_by_bank(&heap), [0, 31_000]);
    // SAFETY: the block is live.
    assert!(unsafe { dma.realloc(blocks[0].as_ptr(), bytes(1000), 2000) }.is_null());
    assert_eq!(take(&heap.demanding(Capabilities::DMA | Capabilities::FAST), 8), None);
    give(&heap, blocks[0], 1000);
    assert_eq!(used_by_bank(&heap), [0, 30_000]);
}

#[test]
fn the_peak_is_that_of_all_banks_at_one_time() {
    let heap = Heap::new();
    heap.init(bank(KIB)).unwrap();
    heap.add(bank(4 * KIB)).unwrap();
    for size in [800, 2000] {
        give(&heap, take(&heap, size).unwrap(), size);
    }
    assert_eq!(heap.stats().peak.get(), 2000);
}

#[test]
fn a_block_resizes_in_place_or_moves_to_another_bank() {
    let heap = Heap::new();
    heap.init(bank(KIB)).unwrap();
    heap.add(bank(4 * KIB)).unwrap();
    // SAFETY: the block is live, and only each result is used afterwards.
    unsafe {
        let block = NonNull::new(heap.alloc_zeroed(bytes(20))).unwrap();
        assert_eq!(block.cast::<[u8; 20]>().read(), [0; 20]);
        paint(block, 20, 4);
        assert_eq!(heap.resize_in_place(block, bytes(20), 500).unwrap().cast(), block);
        assert_eq!(heap.resize_in_place(block, bytes(500), 2000), Err(ResizeError::NoRoom));
        assert_eq!(heap.usable_size(block), Ok(504));
        let moved = NonNull::new(heap.realloc(block.as_ptr(), bytes(500), 2000)).unwrap();
        assert!(is_painted(moved, 20, 4));
    }
    assert_eq!(used_by_bank(&heap), [0, 2000]);
}

#[test]
fn hooks_hear_of_misuse_and_exhaustion_outside_the_critical_section() {
    static HEAP: Heap = Heap::new();
    static MISUSES: Mutex<Vec<Misuse>> = Mutex::new(Vec::new());
    static REFUSALS: Mutex<Vec<OutOfMemory>> = Mutex::new(Vec::new());
    fn is_unlocked() -> bool {
        let (done, wait) = mpsc::channel();
        thread::spawn(move || done.send(HEAP.stats()));
        wait.recv_timeout(Duration::from_secs(60)).is_ok()
    }
    HEAP.init(bank(KIB)).unwrap();
    HEAP.on_misuse(|misuse| MISUSES.lock().unwrap().extend(is_unlocked().then_some(misuse)));
    HEAP.on_out_of_memory(|asked| REFUSALS.lock().unwrap().extend(is_unlocked().then_some(asked)));

    let [gone, live] = [64; 2].map(|size| take(&HEAP, size).unwrap());
    give(&HEAP, gone, 64);
    let cases = [
        (gone, 64, MisuseKind::Double),
        (offset(live, 8), 56, MisuseKind::Interior),
        (live, 32, MisuseKind::WrongSize),
        (offset(live, 4096), 64, MisuseKind::Foreign),
    ];
    for (pointer, size, kind) in cases {
        give(&HEAP, pointer, size);
        // SAFETY: the call is wrong, so it is refused.
        assert!(unsafe { HEAP.realloc(pointer.as_ptr(), bytes(size), 200) }.is_null());
        let heard: Vec<_> =
            MISUSES.lock().unwrap().drain(..).map(|it| (it.kind, it.address)).collect();
        assert_eq!(heard, [(kind, pointer.addr().get() as u64); 2]);
    }
    assert_eq!(take(&HEAP.demanding(Capabilities::DMA), 2048), None);
    let heard: Vec<_> = REFUSALS.lock().unwrap().iter().map(ToString::to_string).collect();
    assert_eq!(heard, ["no free block of 2 KiB aligned to 1 B in a bank with DMA"]);
    let stats = HEAP.stats();
    assert_eq!((stats.used.get(), stats.misuses, stats.failures), (64, 8, 1));
}

#[test]
fn threads_share_a_heap_while_banks_are_added() {
    let heap = Heap::new();
    heap.init(bank(2 * KIB)).unwrap();
    thread::scope(|scope| {
        for seed in 0..3 {
            let heap = &heap;
            scope.spawn(move || {
                let (mut dice, mut live) = (Dice::new(seed), Vec::new());
                for step in 0..if cfg!(miri) { 50 } else { 20_000 } {
                    if step == 25 {
                        heap.add(bank(2 * KIB).with_rank(seed)).unwrap();
                    }
                    let size = 1 + dice.below(300);
                    if let Some(block) = take(heap, size) {
                        paint(block, size, step);
                        live.push((block, size, step));
                    }
                    if live.len() > 10 {
                        let (block, size, step) = live.swap_remove(dice.below(10));
                        assert!(is_painted(block, size, step));
                        give(heap, block, size);
                    }
                }
                live.into_iter().for_each(|(block, size, _)| give(heap, block, size));
            });
        }
    });
    assert_eq!((used_by_bank(&heap), heap.stats().misuses), (vec![0; 4], 0));
    heap.validate().unwrap();
}

#[test]
#[cfg(not(miri))]
fn a_hook_that_panics_aborts() {
    let heap = Heap::new();
    heap.on_out_of_memory(|_| panic!("{}", crate::abort::PLANTED));
    crate::abort::assert_aborts(|| _ = take(&heap, 8));
}

#[test]
fn a_heap_that_starts_itself_shows_no_other_core_only_some_of_its_banks() {
    use framewright::arena::BankId;
    use std::sync::{Barrier, Mutex};

    static HALF_WAY: Barrier = Barrier::new(2);
    static STARTS: Mutex<u32> = Mutex::new(0);
    static HEAP: Heap = Heap::starting_with(|heap| {
        *STARTS.lock().unwrap() += 1;
        heap.init(bank(KIB)).unwrap();
        HALF_WAY.wait();
        (0..1000).for_each(|_| std::thread::yield_now());
        heap.add(bank(KIB).with_id(BankId::new(1))).unwrap();
    });
    std::thread::scope(|scope| {
        scope.spawn(|| HEAP.ensure_started());
        HALF_WAY.wait();
        // SAFETY: the layout is not empty.
        assert!(!unsafe { HEAP.demanding_bank(BankId::new(1)).alloc(bytes(8)) }.is_null());
    });
    assert_eq!(*STARTS.lock().unwrap(), 1);
}
