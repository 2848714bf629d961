//! `loom` models of the races in the heap and the typed caches. Each runs the product's own code in every
//! interleaving of a few preemptions, and then again with a fault planted, which it must notice.

use core::alloc::Layout;
use core::cell::Cell;
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::boxed::Box;
use std::panic::catch_unwind;

use loom::cell::UnsafeCell;

use crate::map::Region;
use crate::platform::{Cpus, Hosted};
use crate::sync::modelled::{Weakened, concurrently};
use crate::{Bytes, Config, CpuId, MIB, Memory, PhysRange, RawCache};

loom::thread_local!(static CPU: Cell<usize> = Cell::new(0));

struct LoomCpus;

impl Cpus for LoomCpus {
    fn id() -> CpuId {
        CpuId::new(CPU.with(Cell::get))
    }
}

type LoomMemory = Memory<Hosted<LoomCpus>, 0>;

/// Stands for the bytes of one block, so that `loom` reports writes to them that nothing orders.
struct Payload(usize, UnsafeCell<()>);

impl Payload {
    /// Returns whether `block` is the one that this stands for.
    fn write(&self, block: *mut u8) -> bool {
        (block.addr() == self.0).then(|| self.1.with_mut(|_| ())).is_some()
    }
}

/// Runs `first` on CPU 0 and `second` on CPU 1.
fn race(weakened: Weakened, first: impl FnOnce(), second: &dyn Fn()) {
    struct Handed(*const dyn Fn());
    // SAFETY: `loom`'s threads take turns on one real thread.
    unsafe impl Send for Handed {}
    // SAFETY: the thread is joined before the borrow ends.
    let second = Handed(unsafe { core::mem::transmute::<&dyn Fn(), &'static dyn Fn()>(second) });
    concurrently(weakened, || {
        let other = loom::thread::Builder::new().stack_size(1 << 18).spawn(move || {
            CPU.with(|cpu| cpu.set(1));
            // SAFETY: as above.
            unsafe { (*{ second }.0)() };
        });
        first();
        other.unwrap().join().unwrap();
    });
}

/// `model` frees all that it allocates, and returns whether the second use of its payload happened.
fn check(size: Bytes, model: fn(&'static LoomMemory, Weakened) -> bool, faults: &[Weakened]) {
    let reused: &AtomicBool = Box::leak(Box::default());
    let run = move |weakened| {
        let mut ram = memmap2::MmapMut::map_anon((2 * MIB + size).get() as usize).unwrap();
        let memory = Box::into_raw(Box::new(LoomMemory::new()));
        // SAFETY: the mapping is the allocator's alone, and the model keeps no reference to either.
        unsafe {
            let map = &mut [Region::usable(PhysRange::at(2 << 20, size))];
            (*memory).init(map, Config::new(ram.as_mut_ptr()).cpus(2)).unwrap();
            let used = (*memory).frames().stats().used;
            reused.fetch_or(model(&*memory, weakened), Relaxed);
            let memory = Box::from_raw(memory);
            memory.validate().unwrap();
            memory.frames().drain();
            assert_eq!((memory.frames().stats().used, memory.frames().stats().misuses), (used, 0));
        }
    };
    let explore = move |weakened| {
        let mut builder = loom::model::Builder::new();
        builder.max_branches = 100_000;
        builder.preemption_bound.get_or_insert(3);
        // The main thread's stack is too small for a start.
        let big = || loom::thread::Builder::new().stack_size(1 << 18);
        builder.check(move || big().spawn(move || run(weakened)).unwrap().join().unwrap());
    };
    explore(Weakened::Nothing);
    assert!(reused.load(Relaxed), "no interleaving reused the block");
    for (index, &fault) in faults.iter().enumerate() {
        let outcome = std::thread::spawn(move || catch_unwind(|| explore(fault)).is_ok()).join();
        assert!(!outcome.unwrap_or(false), "planted fault {index} went unnoticed");
    }
}

#[test]
fn a_chunk_sent_home_by_another_cpu_while_its_owner_allocates() {
    // SAFETY: each block is freed once.
    let model = |memory: &LoomMemory, weakened| unsafe {
        // More than an outbox may keep, so it goes home at once.
        let size = 9000;
        // `GlobalAlloc` would abort at a planted fault, so these are the calls for C.
        let [given, kept] = [(); 2].map(|()| memory.c_malloc(size).cast::<u8>());
        let (payload, reused) = (Payload(given.addr(), UnsafeCell::new(())), Cell::new(false));
        let allocate = || {
            let block = memory.c_malloc(size).cast::<u8>();
            reused.set(payload.write(block));
            memory.c_free(block.cast());
        };
        race(weakened, allocate, &|| {
            payload.write(given);
            memory.c_free(given.cast());
        });
        memory.c_free(kept.cast());
        reused.get()
    };
    check(2 * MIB, model, &[Weakened::OwnLocks, Weakened::LockOrdering]);
}

#[test]
fn a_batch_posted_to_an_inbox_while_its_owner_empties_it() {
    // SAFETY: each block is freed once.
    let model = |memory: &LoomMemory, weakened| unsafe {
        // One full outbox is in the inbox already, and `given` fills the next. It alone has its size.
        let others = [(); 63].map(|()| memory.c_malloc(1100));
        let size = 1200;
        let given = memory.c_malloc(size).cast::<u8>();
        CPU.with(|cpu| cpu.set(1));
        others.into_iter().for_each(|block| memory.c_free(block));
        CPU.with(|cpu| cpu.set(0));
        let (payload, block) = (Payload(given.addr(), UnsafeCell::new(())), Cell::new(given));
        let allocate = || {
            block.set(memory.c_malloc(size).cast());
            payload.write(block.get());
        };
        race(weakened, allocate, &|| {
            payload.write(given);
            memory.c_free(given.cast());
        });
        memory.c_free(block.get().cast());
        block.get() == given
    };
    check(64 * MIB, model, &[Weakened::SharedLocks, Weakened::LockOrdering]);
}

#[test]
fn a_typed_caches_magazines_withdrawn_while_another_cpu_frees_into_them() {
    // SAFETY: each object is freed once, and the cache is freed only after it has been destroyed.
    let model = |memory: &'static LoomMemory, weakened| unsafe {
        let cache = RawCache::new("model", memory.frames(), Layout::new::<[u8; 64]>());
        let storage = Box::into_raw(Box::new(cache));
        let cache = &*storage;
        let given = cache.alloc().unwrap();
        // The second CPU to come gives the cache its magazines.
        CPU.with(|cpu| cpu.set(1));
        let kept = cache.alloc().unwrap();
        CPU.with(|cpu| cpu.set(0));
        assert!(cache.stats().cached > 0);
        let (payload, reused) =
            (Payload(given.addr().get(), UnsafeCell::new(())), Cell::new(false));
        let drain_and_allocate = || {
            cache.shrink(crate::frames::ShrinkRequest::Drain);
            let object = cache.alloc().unwrap();
            reused.set(payload.write(object.as_ptr()));
            cache.free(object).unwrap();
        };
        race(weakened, drain_and_allocate, &|| {
            payload.write(given.as_ptr());
            cache.free(given).unwrap();
        });
        cache.free(kept).unwrap();
        cache.destroy().unwrap();
        drop(Box::from_raw(storage));
        reused.get()
    };
    check(2 * MIB, model, &[Weakened::OwnLocks, Weakened::LockOrdering]);
}
