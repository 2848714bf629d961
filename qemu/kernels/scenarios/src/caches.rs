//! Typed caches of kernel objects.

use alloc::vec::Vec;
use core::iter;
use core::marker::PhantomPinned;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use framewright::{Cache, Object};
use machine::Machine;

use crate::scenario::{Scenario, scenarios};
use crate::{FRAMES, MEMORY};

pub const SCENARIOS: &[Scenario] = scenarios![
    cache_drops_its_objects_and_gives_a_refused_one_back,
    cache_takes_any_size_and_alignment,
    cache_builds_an_object_larger_than_the_stack,
];

static DROPPED: AtomicU64 = AtomicU64::new(0);

struct Task {
    id: u64,
    registers: [u64; 80],
}

impl Drop for Task {
    fn drop(&mut self) {
        assert_eq!(self.registers, [self.id; 80]);
        DROPPED.fetch_add(1, Relaxed);
    }
}

fn cache_drops_its_objects_and_gives_a_refused_one_back() {
    static TASKS: Cache<Task, Machine> = Cache::new("task", MEMORY.frames());

    let mut tasks = Vec::with_capacity(120_000);
    let refused = loop {
        let id = tasks.len() as u64;
        match TASKS.alloc(Task { id, registers: [id; 80] }) {
            Ok(task) => tasks.push(task),
            Err(refused) => break refused.into_inner(),
        }
    };
    let count = tasks.len() as u64;
    assert!(count > 70_000 && refused.id == count && DROPPED.load(Relaxed) == 0, "{count} tasks");
    let listed = FRAMES.caches().find(|cache| cache.name == Some("task")).unwrap();
    assert_eq!((listed.used, listed.failures), (count, 1));
    tasks.clear();
    assert_eq!((DROPPED.load(Relaxed), TASKS.stats().used), (count, 0));
}

fn cache_takes_any_size_and_alignment() {
    #[repr(align(16384))]
    struct KernelStack([u8; 16384]);

    static UNITS: Cache<(), Machine> = Cache::new("unit", MEMORY.frames());
    static STACKS: Cache<KernelStack, Machine> = Cache::new("stack", MEMORY.frames());
    static COUNTERS: Cache<(u8, PhantomPinned), Machine> =
        Cache::new("counter", MEMORY.frames()).cache_aligned();

    let _units: Vec<_> = iter::repeat_with(|| UNITS.alloc(()).unwrap()).take(1_000).collect();
    let stacks: Vec<_> = (0..20).map(|n| STACKS.alloc(KernelStack([n; 16384])).unwrap()).collect();
    let pin = |n| Object::into_pin(COUNTERS.alloc((n, PhantomPinned)).unwrap());
    let counters: Vec<_> = (0..200).map(pin).collect();
    for (n, stack) in (0..).zip(&stacks) {
        let address = core::hint::black_box(stack.0.as_ptr().addr());
        assert!(address.is_multiple_of(16384) && stack.0.iter().all(|&byte| byte == n));
    }
    for (n, counter) in (0..).zip(&counters) {
        assert!((&raw const counter.0).addr().is_multiple_of(64) && counter.0 == n);
    }
}

fn cache_builds_an_object_larger_than_the_stack() {
    const WORDS: usize = 1 << 17;
    static TABLES: Cache<[u64; WORDS], Machine> = Cache::new("table", MEMORY.frames());

    let mut vacant = TABLES.reserve().unwrap();
    // SAFETY: every byte is written before the value is taken for initialised.
    let table = unsafe {
        vacant.as_mut_ptr().write_bytes(1, 1);
        vacant.assume_init()
    };
    assert!(table.iter().all(|&word| word == 0x0101_0101_0101_0101));
}
