use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::{Cell, RefCell};
use std::sync::Mutex;
use std::{ptr, thread};

use framewright::observe::{Record, Recorder};

use super::{CPU, Held, Host, layout};

thread_local! {
    static LINES: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
}

fn keep(record: Record) {
    LINES.with_borrow_mut(|lines| lines.push(record.to_string()));
}

fn without_checks() -> Vec<String> {
    LINES.take().iter().map(|line| line.split(" *").next().unwrap().into()).collect()
}

/// Hands out addresses that nothing reads, and can run an interrupt in the middle of a call.
#[derive(Default)]
struct Scripted {
    next: Cell<usize>,
    interrupt: Cell<Option<fn()>>,
}

// SAFETY: these tests never touch a block.
unsafe impl GlobalAlloc for Scripted {
    unsafe fn alloc(&self, _: Layout) -> *mut u8 {
        ptr::without_provenance_mut(self.next.get())
    }

    unsafe fn dealloc(&self, _: *mut u8, _: Layout) {
        self.interrupt.take().inspect(|handler| handler());
    }

    unsafe fn alloc_zeroed(&self, _: Layout) -> *mut u8 {
        ptr::without_provenance_mut(self.next.get() + 0x1000)
    }

    unsafe fn realloc(&self, _: *mut u8, _: Layout, _: usize) -> *mut u8 {
        let new = ptr::without_provenance_mut(self.next.get());
        self.interrupt.take().inspect(|handler| handler());
        new
    }
}

thread_local! {
    static HEAP: Recorder<Scripted, Host> = Recorder::new(Scripted::default(), keep);
}

#[test]
fn every_call_is_one_line_of_format_version_one() {
    HEAP.with(|heap| {
        heap.inner().next.set(0x2000_0410);
        let mut held = Held::new(heap, 24);
        CPU.set(3);
        heap.inner().next.set(0x2000_0a00);
        assert!(held.resize(100));
        drop(held);
    });
    assert_eq!(
        LINES.take(),
        [
            "@fw1 0 0 a 20000410 24 8 *016ac5f8",
            "@fw1 1 3 r 20000410 20000a00 100 1 *7dd05c2e",
            "@fw1 2 3 f 20000a00 *bf7cbb04"
        ]
    );
}

#[test]
fn failures_have_address_zero_and_zeroed_blocks_come_from_the_heaps_own_call() {
    HEAP.with(|heap| {
        assert!(Held::try_new(heap, 500).is_none());
        // SAFETY: the size is not zero.
        let block = unsafe { heap.alloc_zeroed(layout(16)) };
        assert!(!Held { heap, block, size: 16 }.resize(600));
    });
    let expected = [
        "@fw1 0 0 a 0 500 8",
        "@fw1 1 0 a 1000 16 8",
        "@fw1 2 0 r 1000 0 600 2",
        "@fw1 3 0 f 1000",
    ];
    assert_eq!(without_checks(), expected);
}

#[test]
fn a_handler_that_reuses_an_address_during_a_call_can_be_told_apart() {
    fn take_0x100() {
        HEAP.with(|heap| {
            heap.inner().next.set(0x100);
            std::mem::forget(Held::new(heap, 8));
        });
    }
    HEAP.with(|heap| {
        heap.inner().next.set(0x100);
        let freed = Held::new(heap, 1);
        heap.inner().interrupt.set(Some(take_0x100));
        drop(freed);
        heap.inner().next.set(0x200);
        heap.inner().interrupt.set(Some(take_0x100));
        assert!(Held { heap, block: ptr::without_provenance_mut(0x100), size: 8 }.resize(64));
    });
    let expected = [
        "@fw1 0 0 a 100 1 8",
        "@fw1 1 0 f 100",
        "@fw1 2 0 a 100 8 8",
        "@fw1 3 0 a 100 8 8",
        "@fw1 4 0 r 100 200 64 3",
        "@fw1 5 0 f 200",
    ];
    assert_eq!(without_checks(), expected);
}

#[test]
fn two_cpus_share_one_sequence_with_no_gap_or_repeat() {
    static SEEN: Mutex<Vec<Record>> = Mutex::new(Vec::new());
    static SHARED: Recorder<System, Host> =
        Recorder::new(System, |record| SEEN.lock().unwrap().push(record));
    let rounds = if cfg!(miri) { 20 } else { 20_000 };
    thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| (0..rounds).for_each(|_| drop(Held::new(&SHARED, 8))));
        }
    });
    let sequence = |record: &Record| record.to_string().split(' ').nth(1).unwrap().parse().unwrap();
    let mut numbers: Vec<u32> = SEEN.lock().unwrap().iter().map(sequence).collect();
    numbers.sort_unstable();
    assert!(numbers.into_iter().eq(0..4 * rounds));
}

#[test]
fn the_calls_of_c_are_recorded_and_profiled_like_any_others() {
    use framewright::arena::{Buffer, CCalls, Heap};
    use framewright::observe::{Profile, Profiler};

    static RAM: Buffer<4096> = Buffer::new();
    static PROFILE: Profile<Host, 4, 16> = Profile::new();
    let heap = Recorder::<_, Host>::new(Profiler::new(Heap::new(), &PROFILE), keep);
    heap.heap().init(&RAM).unwrap();
    let (first, second) = PROFILE.charge("C", || (heap.c_malloc(100), heap.c_calloc(3, 10)));
    // SAFETY: both blocks are live, and neither is used again.
    let grown = unsafe {
        let grown = heap.c_realloc(first, 900);
        heap.c_free(second);
        grown
    };
    let [first, second, grown] = [first, second, grown].map(|block| block.addr());
    let expected = [
        format!("@fw1 0 0 a {first:x} 100 16"),
        format!("@fw1 1 0 a {second:x} 30 16"),
        format!("@fw1 2 0 r {first:x} {grown:x} 900 2"),
        format!("@fw1 3 0 f {second:x}"),
    ];
    assert_eq!(without_checks(), expected);
    assert_eq!(PROFILE.snapshot().sites()[0].bytes, 900);
}

#[test]
fn a_buffer_keeps_the_oldest_records_in_order_and_counts_the_rest() {
    use framewright::observe::RecordBuffer;

    static RECORDS: RecordBuffer<3, Host> = RecordBuffer::new();
    let heap = Recorder::<_, Host>::new(std::alloc::System, |record| RECORDS.push(record));
    let numbers = || {
        std::iter::from_fn(|| RECORDS.pop())
            .map(|it| it.to_string().split(' ').nth(1).unwrap().to_owned())
            .collect::<Vec<_>>()
    };
    // SAFETY: the layout is not empty, and the block is freed once.
    let pair = || unsafe { heap.dealloc(heap.alloc(layout(8)), layout(8)) };
    pair();
    assert_eq!(numbers(), ["0", "1"]);
    pair();
    pair();
    assert_eq!((numbers(), RECORDS.lost()), (["2", "3", "4"].map(String::from).to_vec(), 1));
}
