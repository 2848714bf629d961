//! Shootdowns between threads, each of which plays a CPU.

use std::cell::{Cell, RefCell};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::thread::{self, yield_now};
use std::time::Duration;

use framewright::map::Region;
use framewright::paging::{Batch, Flush, Scope, Shootdown, Stale, Tlb, VirtAddr};
use framewright::platform::{Cpus, Platform};
use framewright::{Config, CpuId, Frames, MIB, PhysAddr, PhysRange};

thread_local! {
    static CPU: Cell<usize> = const { Cell::new(0) };
    static HARDWARE_ID: Cell<u32> = const { Cell::new(0) };
    /// What this CPU has flushed, and whom it has interrupted.
    static FLUSHED: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
    static INTERRUPTED: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) };
    /// The one translation that this CPU caches.
    static TLB: Cell<Option<u64>> = const { Cell::new(None) };
}

/// Threads have no interrupts, so a CPU polls `serve`, as one that has them masked must.
struct Threads;

impl Cpus for Threads {
    fn id() -> CpuId {
        CpuId::new(CPU.get())
    }

    fn interrupter() -> Option<fn(CpuId) -> bool> {
        Some(|cpu| {
            INTERRUPTED.with_borrow_mut(|log| log.push(cpu.get()));
            yield_now();
            true
        })
    }
}

// SAFETY: `SMP` is set, and there are no handlers.
unsafe impl Platform for Threads {
    type Cpus = Self;

    fn masked<R>(work: impl FnOnce() -> R) -> R {
        work()
    }
}

// SAFETY: it empties the thread's TLB.
unsafe impl Tlb for Threads {
    fn flush_here(stale: Stale<'_>) {
        TLB.set(None);
        FLUSHED.with_borrow_mut(|log| log.push(format!("{stale:?}")));
    }

    fn hardware_id() -> Option<u32> {
        Some(HARDWARE_ID.get())
    }
}

fn with_cpus<R>(cpus: usize, work: impl FnOnce(&Frames<Threads>, &Shootdown<Threads>) -> R) -> R {
    let mut ram = memmap2::MmapMut::map_anon(4 << 20).unwrap();
    let (frames, shootdown) = (Frames::new(), Shootdown::new());
    let map = &mut [Region::usable(PhysRange::at(0, 4 * MIB))];
    // SAFETY: the mapping is the allocator's alone, and each thread of a test takes an id of its own.
    unsafe {
        frames.init(map, Config::new(ram.as_mut_ptr()).cpus(cpus)).unwrap();
        shootdown.init(&frames).unwrap();
    }
    work(&frames, &shootdown)
}

fn serve_until(shootdown: &Shootdown<Threads>, done: impl Fn() -> bool) {
    while !done() {
        shootdown.serve();
        yield_now();
    }
}

/// Runs `work` on CPU 0 while CPUs 1 and 2 serve, and returns what each of those flushed.
fn with_two_others(work: impl FnOnce(&Shootdown<Threads>)) -> [Vec<String>; 2] {
    let done = &AtomicBool::new(false);
    with_cpus(3, |_, shootdown| {
        thread::scope(|scope| {
            let others = [1, 2].map(|cpu| {
                scope.spawn(move || {
                    CPU.set(cpu);
                    serve_until(shootdown, || done.load(SeqCst));
                    FLUSHED.take()
                })
            });
            work(shootdown);
            done.store(true, SeqCst);
            others.map(|other| other.join().unwrap())
        })
    })
}

#[test]
fn every_cpu_performs_each_kind_of_flush() {
    let many = [VirtAddr::new(0x1000); 33];
    let flushed = with_two_others(|mut shootdown| {
        shootdown.flush(Stale::Pages(&many[..2]));
        shootdown.flush(Stale::AddressSpace);
        shootdown.flush(Stale::Everything);
        shootdown.flush(Stale::Pages(&many));
    });
    let expected = ["Pages([0x1000, 0x1000])", "AddressSpace", "Everything", "Everything"];
    assert_eq!(flushed, [expected; 2]);
    assert_eq!(FLUSHED.take()[..3], expected[..3]);
    assert!(INTERRUPTED.take().iter().all(|cpu| [1, 2].contains(cpu)));
}

#[test]
fn only_the_cpus_that_may_cache_a_translation_are_interrupted() {
    let flushed = with_two_others(|shootdown| {
        shootdown.flush_among(Stale::AddressSpace, |cpu| cpu.get() == 2);
    });
    assert_eq!(flushed, [vec![], vec!["AddressSpace"]]);
    assert!(FLUSHED.take().len() == 1 && !INTERRUPTED.take().contains(&1));
}

#[test]
fn a_frame_is_not_freed_while_one_cpu_has_yet_to_flush() {
    with_cpus(2, |frames, shootdown| {
        let (frame, holders) = (frames.alloc().unwrap().into_raw(), Mutex::new(None));
        thread::scope(|scope| {
            scope.spawn(|| {
                CPU.set(1);
                thread::sleep(Duration::from_millis(50));
                *holders.lock().unwrap() = Some(frames.holders(frame));
                serve_until(shootdown, || FLUSHED.with_borrow(|log| !log.is_empty()));
            });
            // SAFETY: the frame is not used again.
            unsafe { Batch::new(frames, shootdown).free(0, Scope::AddressSpace, frame, 1) };
            assert_eq!(*holders.lock().unwrap(), Some(Ok(1)));
        });
        assert!(frames.holders(frame).is_err());
    });
}

#[test]
fn cpus_that_shoot_at_once_finish_and_never_reach_a_freed_frame() {
    const CPUS: usize = 3;
    with_cpus(CPUS, |frames, shootdown| {
        let entry = AtomicU64::new(frames.alloc().unwrap().into_raw().get());
        let (finished, lost) = (AtomicUsize::new(0), AtomicUsize::new(0));
        let access = || {
            let frame = TLB.get().unwrap_or_else(|| entry.load(SeqCst));
            TLB.set(Some(frame));
            yield_now();
            lost.fetch_add(frames.holders(PhysAddr::new(frame)).is_err().into(), SeqCst);
        };
        let run = |cpu| {
            CPU.set(cpu);
            for _ in 0..if cfg!(miri) { 3 } else { 60 } {
                access();
                let old = entry.swap(frames.alloc().unwrap().into_raw().get(), SeqCst);
                let mut batch = Batch::new(frames, shootdown);
                // SAFETY: the swap took the frame out of the entry that held it.
                unsafe { batch.free(0, Scope::AddressSpace, PhysAddr::new(old), 1) };
            }
            finished.fetch_add(1, SeqCst);
            serve_until(shootdown, || {
                access();
                finished.load(SeqCst) == CPUS
            });
        };
        thread::scope(|scope| (0..CPUS).for_each(|cpu| _ = scope.spawn(move || run(cpu))));
        assert_eq!((lost.into_inner(), frames.stats().used.get()), (0, 1));
    });
}

#[test]
fn a_flush_reaches_the_chosen_few_of_130_cpus() {
    let cpus = [63, 64, 129];
    with_cpus(130, |_, shootdown| {
        thread::scope(|scope| {
            scope.spawn(|| {
                for cpu in cpus {
                    CPU.set(cpu);
                    serve_until(shootdown, || !FLUSHED.take().is_empty());
                }
            });
            shootdown.flush_among(Stale::Everything, |cpu| cpus.contains(&cpu.get()));
        });
    });
    assert!(INTERRUPTED.take().iter().all(|cpu| cpus.contains(cpu)));
}

#[test]
fn a_cpu_that_was_not_counted_is_stopped_at_its_first_flush() {
    // The last has the first CPU's id, as in a kernel that has no `impl Cpus`.
    for (cpus, id, hardware_id) in [(1, 1, 0), (2, 2, 0), (1, 0, 1)] {
        CPU.set(0);
        let flush = || {
            with_cpus(cpus, |_, mut shootdown| {
                CPU.set(id);
                HARDWARE_ID.set(hardware_id);
                shootdown.flush(Stale::Everything);
            });
        };
        let message = std::panic::catch_unwind(flush).unwrap_err().downcast::<&str>().unwrap();
        assert!(message.contains("count it in `Config::cpus`"), "{message}");
    }
}
