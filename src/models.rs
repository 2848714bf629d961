//! `loom` models of the races that the design allows. Each runs the product's own code in every
//! interleaving of up to three preemptions, and then again with a fault planted, which it must notice.

use core::alloc::{GlobalAlloc, Layout};
use core::cell::Cell;
use std::panic::catch_unwind;
use std::rc::Rc;

use crate::platform::{Cpus, Hosted};
use crate::sync::modelled::{Weakened, concurrently};
use crate::{
    CompactGoal, Config, CpuId, Frames, HoldError, Lifetime, Memory, Move, PhysAddr, PhysRange,
    map::Region,
};

loom::thread_local!(static CPU: Cell<usize> = Cell::new(0));

struct Threads;

impl Cpus for Threads {
    fn id() -> CpuId {
        CpuId::new(CPU.with(Cell::get))
    }
}

type Smp = Hosted<Threads>;

struct Machine {
    memory: Memory<Smp, 0>,
    _ram: memmap2::MmapMut,
}

impl Machine {
    /// `frames` frames from 2 MiB on, with the metadata below them.
    fn new(frames: u64, with_heap: bool) -> Rc<Self> {
        let mut ram = memmap2::MmapMut::map_anon(8 << 20).unwrap();
        let metadata = core::ptr::slice_from_raw_parts_mut(ram.as_mut_ptr(), 1 << 20);
        let config = Config::new(metadata.cast()).cpus(2).metadata(metadata);
        let (memory, map) =
            (Memory::new(), &mut [Region::usable(PhysRange::at(2 << 20, frames << 12))]);
        // SAFETY: the mapping is the allocator's alone, and lives as long.
        unsafe {
            if with_heap { memory.init(map, config) } else { memory.frames().init(map, config) }
        }
        .unwrap();
        Rc::new(Self { memory, _ram: ram })
    }

    fn frames(&self) -> &Frames<Smp> {
        self.memory.frames()
    }

    fn free(&self, frame: PhysAddr) {
        // SAFETY: each model frees a reference once.
        unsafe { self.frames().free(frame, 1) }.unwrap();
    }

    /// Puts frames in a CPU's cache and opens its window, so that its next free takes the fast path.
    fn warm(&self, cpu: usize) {
        let earlier = CPU.with(|it| it.replace(cpu));
        drop(
            [(); 2].map(|()| self.frames().request(1).lifetime(Lifetime::Movable).alloc().unwrap()),
        );
        CPU.with(|it| it.set(earlier));
    }

    fn assert_used(&self, frames: u64) {
        self.memory.validate().unwrap();
        let stats = self.frames().stats();
        assert_eq!((stats.used.get(), stats.misuses), (frames, 0));
    }
}

fn on_cpu_1<R: Send + 'static>(
    machine: &Rc<Machine>,
    work: impl FnOnce(&Machine) -> R + 'static,
) -> loom::thread::JoinHandle<R> {
    let machine = Rc::clone(machine);
    let builder = loom::thread::Builder::new().stack_size(1 << 18);
    // The threads take turns on one real thread.
    struct Carried<T>(T);
    // SAFETY: as above.
    unsafe impl<T> Send for Carried<T> {}
    let job = Carried((machine, work));
    let run = move || {
        let Carried((machine, work)) = { job };
        CPU.with(|cpu| cpu.set(1));
        work(&machine)
    };
    builder.spawn(run).unwrap()
}

fn check(model: fn(Weakened), faults: &[Weakened]) {
    let explore = move |weakened| {
        let mut builder = loom::model::Builder::new();
        builder.max_branches = 100_000;
        builder.preemption_bound.get_or_insert(3);
        builder.check(move || {
            // The main thread's stack is too small for a start.
            let big = loom::thread::Builder::new().stack_size(1 << 18);
            big.spawn(move || model(weakened)).unwrap().join().unwrap();
        });
    };
    explore(Weakened::Nothing);
    for (index, &fault) in faults.iter().enumerate() {
        let outcome = std::thread::spawn(move || catch_unwind(|| explore(fault)).is_ok()).join();
        assert!(!outcome.unwrap_or(false), "planted fault {index} went unnoticed");
    }
}

#[test]
fn a_cache_against_a_drain() {
    let model = |weakened| {
        let machine = Machine::new(2, false);
        machine.warm(1);
        let (first, second) = concurrently(weakened, || {
            let other = on_cpu_1(&machine, |it| {
                it.frames().request(1).lifetime(Lifetime::Movable).alloc_raw()
            });
            // Both frames are in the other CPU's cache or in the pool, so this must get one.
            (machine.frames().request(1).alloc_raw().unwrap(), other.join().unwrap().unwrap())
        });
        assert_ne!(first, second);
        machine.assert_used(2);
    };
    check(model, &[Weakened::OwnLocks, Weakened::LockOrdering]);
}

#[test]
fn a_frame_freed_on_another_cpu() {
    let model = |weakened| {
        let machine = Machine::new(2, false);
        let [given, kept] = [(); 2].map(|()| machine.frames().alloc().unwrap().into_raw());
        concurrently(weakened, || {
            let other = on_cpu_1(&machine, move |it| it.free(given));
            machine.free(kept);
            machine.frames().drain();
            other.join().unwrap();
        });
        machine.assert_used(0);
        assert!(machine.frames().request(2).alloc().is_ok());
    };
    check(model, &[Weakened::OwnLocks, Weakened::LockOrdering]);
}

#[test]
fn an_object_freed_on_another_cpu() {
    let model = |weakened| {
        let (machine, layout) = (Machine::new(1024, true), Layout::new::<[u8; 64]>());
        let state = machine.frames().stats().used.get();
        // SAFETY: each block is freed once, with its layout.
        unsafe {
            let [given, kept] = [(); 2].map(|()| machine.memory.alloc(layout));
            concurrently(weakened, || {
                let other = on_cpu_1(&machine, move |it| {
                    it.memory.dealloc(given, layout);
                    it.frames().drain_cpu(CpuId::new(1));
                });
                machine.memory.dealloc(kept, layout);
                machine.frames().drain_cpu(CpuId::new(0));
                other.join().unwrap();
            });
        }
        machine.frames().drain();
        machine.assert_used(state);
    };
    check(model, &[Weakened::SharedLocks, Weakened::LockOrdering]);
}

#[test]
fn the_last_two_releases_of_a_shared_frame() {
    let model = |weakened| {
        let machine = Machine::new(64, false);
        let frame = machine.frames().request(1).lifetime(Lifetime::Movable).alloc_raw().unwrap();
        // SAFETY: the frame is held as a plain address.
        unsafe { machine.frames().share(frame) }.unwrap();
        (0..2).for_each(|cpu| machine.warm(cpu));
        concurrently(weakened, || {
            let other = on_cpu_1(&machine, move |it| it.free(frame));
            machine.free(frame);
            other.join().unwrap();
        });
        machine.assert_used(0);
    };
    check(model, &[Weakened::SharedLocks, Weakened::LockOrdering]);
}

/// A block with one pinned frame, and a block with one movable frame, which is returned.
fn ready_to_compact() -> (Rc<Machine>, PhysAddr) {
    let machine = Machine::new(1024, false);
    let _ = machine.frames().claim(PhysRange::at(2 << 20, 1)).unwrap().into_raw();
    let source = machine.frames().request(1).lifetime(Lifetime::Movable).alloc_raw().unwrap();
    (machine, source)
}

/// The kernel's page table, with its lock.
type Mapping = Rc<loom::sync::Mutex<Option<PhysAddr>>>;

/// Moves the frame that `mapping` names, and declines any other.
fn compact(machine: &Machine, mapping: &Mapping) -> u64 {
    let remap = |from, to| match &mut *mapping.lock().unwrap() {
        Some(mapped) if *mapped == from => {
            *mapped = to;
            Move::Moved
        }
        _ => Move::Declined,
    };
    // SAFETY: only the mapping has the frame.
    unsafe { machine.frames().compact(CompactGoal::all(), remap) }.moved.get()
}

/// Counts the executions in which each thing happened, so that a model can show that it got there.
fn seen(what: usize, happened: bool) -> u64 {
    std::thread_local!(static SEEN: [Cell<u64>; 4] = const { [const { Cell::new(0) }; 4] });
    SEEN.with(|seen| seen[what].replace(seen[what].get() + u64::from(happened)))
}

#[test]
fn compaction_against_a_free_of_its_source() {
    let model = |weakened| {
        let (machine, source) = ready_to_compact();
        concurrently(weakened, || {
            // The kernel has unmapped the frame, and so declines to move it.
            let other = on_cpu_1(&machine, move |it| it.free(source));
            // SAFETY: nothing is moved.
            let done =
                unsafe { machine.frames().compact(CompactGoal::all(), |_, _| Move::Declined) };
            seen(0, done.declined.get() > 0);
            other.join().unwrap();
        });
        machine.assert_used(1);
    };
    check(model, &[Weakened::CompareAndSwap, Weakened::SharedLocks]);
    assert!(seen(0, false) > 0);
}

#[test]
fn compaction_against_a_share_of_its_source() {
    let model = |weakened| {
        let (machine, source) = ready_to_compact();
        let (moved, shared, frame) = concurrently(weakened, || {
            let mapping = Mapping::new(Some(source).into());
            let in_fork = Rc::clone(&mapping);
            let other = on_cpu_1(&machine, move |it| {
                let mapped = in_fork.lock().unwrap();
                // SAFETY: the mapping holds the frame.
                unsafe { it.frames().share(mapped.unwrap()) }.map(|()| mapped.unwrap())
            });
            let moved = compact(&machine, &mapping);
            (moved, other.join().unwrap(), mapping.lock().unwrap().unwrap())
        });
        seen(1, shared == Err(HoldError::Moving));
        assert!(shared == Ok(frame) || shared == Err(HoldError::Moving), "a shared frame moved");
        assert_eq!(
            (moved == 1, machine.frames().holders(frame)),
            (frame != source, Ok(1 + u32::from(shared.is_ok())))
        );
        machine.assert_used(2);
    };
    check(model, &[Weakened::SharedLocks, Weakened::LockOrdering]);
    assert!(seen(1, false) > 0);
}

#[test]
fn compaction_against_a_free_of_its_destination() {
    let model = |weakened| {
        let (machine, source) = ready_to_compact();
        concurrently(weakened, || {
            let mapping = Mapping::new(Some(source).into());
            let in_unmap = Rc::clone(&mapping);
            let other = on_cpu_1(&machine, move |it| {
                let frame = in_unmap.lock().unwrap().take().unwrap();
                seen(2, frame != source);
                it.free(frame);
            });
            compact(&machine, &mapping);
            other.join().unwrap();
        });
        machine.assert_used(1);
    };
    check(model, &[Weakened::SharedLocks, Weakened::LockOrdering]);
    assert!(seen(2, false) > 0);
}
