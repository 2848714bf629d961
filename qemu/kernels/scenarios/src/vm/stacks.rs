//! Guarded stacks, really run on.

use core::hint::black_box;
use core::mem::MaybeUninit;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use framewright::KIB;
use machine::{cpu, fault, println};

use super::{SPACE, fail_each_allocation, missing_levels, read};
use crate::FRAMES;
use crate::scenario::{Scenario, with_space};

pub const SCENARIOS: &[Scenario] = with_space![
    stack_overflow_faults_and_is_named,
    stack_frame_of_48_kib_does_not_step_over_the_guard,
    stack_comes_from_the_cache_of_its_cpu,
    stack_gives_every_frame_back_whichever_allocation_fails,
];

static DEPTH: AtomicUsize = AtomicUsize::new(0);

#[inline(never)]
fn recurse(left: usize) {
    let locals = black_box([0_u8; 200]);
    DEPTH.fetch_add(1, Relaxed);
    if left > 0 {
        recurse(left - 1);
    }
    black_box(&locals);
}

fn stack_overflow_faults_and_is_named() {
    let below = SPACE.stack(16 * KIB, "neighbour", 1).unwrap();
    let stack = SPACE.stack(16 * KIB, "worker", 2).unwrap();
    assert_eq!(stack.bottom().addr().get() - below.top().addr().get(), 64 << 10);
    // SAFETY: the neighbour's last word, which an overflow would reach first.
    let canary = unsafe { below.top().cast::<u64>().sub(1) };
    // SAFETY: nothing runs on either stack, and the recursion holds nothing that must be dropped.
    let address = unsafe {
        canary.write_volatile(0xcafe);
        assert_eq!(fault::run_on_stack(stack.top().as_ptr(), || recurse(9)), None);
        assert_eq!(DEPTH.swap(0, Relaxed), 10);
        fault::run_on_stack(stack.top().as_ptr(), || recurse(usize::MAX))
    };
    let guard = SPACE.guard_at(address.expect("the overflow faults")).expect("it hit a guard");
    println!("{guard}, after {} calls", DEPTH.load(Relaxed));
    assert_eq!((guard.name, guard.id, guard.size), ("worker", 2, 16 * KIB));
    assert!((30..82).contains(&DEPTH.load(Relaxed)));
    assert_eq!(read(canary.addr().get() as u64), Some(0xcafe));
}

fn stack_frame_of_48_kib_does_not_step_over_the_guard() {
    #[inline(never)]
    fn write_the_far_end() {
        let mut frame = MaybeUninit::<[u8; 48 << 10]>::uninit();
        // SAFETY: the first byte of a local.
        unsafe { black_box(frame.as_mut_ptr()).cast::<u8>().write_volatile(1) };
    }

    let _below = SPACE.stack(128 * KIB, "neighbour", 1).unwrap();
    let stack = SPACE.stack(16 * KIB, "worker", 2).unwrap();
    // SAFETY: nothing runs on the stack, and the function holds nothing that must be dropped.
    let address = unsafe { fault::run_on_stack(stack.top().as_ptr(), write_the_far_end) };
    assert_eq!(SPACE.guard_at(address.expect("the overflow faults")).unwrap().id, 2);
}

fn stack_comes_from_the_cache_of_its_cpu() {
    let bottoms = [const { AtomicUsize::new(0) }; cpu::MAX_CPUS];
    let bottom = |id| SPACE.stack(32 * KIB, "task", id).unwrap().bottom().addr().get();
    cpu::on_all(|index| bottoms[index].store(bottom(0), Relaxed));
    let before = SPACE.stats();
    assert!(cpu::count() > 1 && before.mappings == cpu::count() as u64);
    cpu::on_all(|index| assert!((1..1000).all(|id| bottom(id) == bottoms[index].load(Relaxed))));
    assert_eq!(SPACE.stats(), before);

    FRAMES.drain();
    SPACE.flush();
    cpu::on_all(|index| assert_eq!(read(bottoms[index].load(Relaxed) as u64), None));
}

fn stack_gives_every_frame_back_whichever_allocation_fails() {
    // Its record, its pages, and a table on each level that may lack one.
    assert_eq!(
        fail_each_allocation(|| SPACE.stack(64 * KIB, "task", 0)),
        1 + 16 + missing_levels()
    );
}
