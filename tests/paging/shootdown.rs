//! Shootdowns between threads, each of which plays a CPU.

use std::cell::{Cell, RefCell};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::{Barrier, Mutex};
use std::thread::{self, yield_now};
use std::time::Duration;

use framewright::paging::{Batch, Flush, Machine, Scope, Shootdown, Stale, VirtAddr};
use framewright::platform::Hosted;
use framewright::{CpuId, MIB, PhysAddr};

use crate::ram::Ram;

thread_local! {
    static CPU: Cell<usize> = const { Cell::new(0) };
    /// What this CPU has flushed, and whom it has interrupted.
    static FLUSHED: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
    static INTERRUPTED: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) };
    /// The one translation that this CPU caches.
    static TLB: Cell<Option<u64>> = const { Cell::new(None) };
}

/// Threads have no interrupts, so a member polls `serve`, as a CPU that has them masked must.
struct Threads;

// SAFETY: each thread of a test takes an id of its own, and joins before it fills `TLB`.
unsafe impl Machine for Threads {
    type Platform = Hosted;

    fn cpu() -> CpuId {
        CpuId::new(CPU.get())
    }

    fn interrupt(cpu: CpuId) {
        INTERRUPTED.with_borrow_mut(|log| log.push(cpu.get()));
    }

    fn flush_local(stale: Stale<'_>) {
        TLB.set(None);
        FLUSHED.with_borrow_mut(|log| log.push(format!("{stale:?}")));
    }
}

fn join_as<const CPUS: usize>(shootdown: &Shootdown<Threads, CPUS>, cpu: usize) {
    CPU.set(cpu);
    shootdown.join().unwrap();
    assert_eq!(FLUSHED.take(), ["Everything"]);
}

fn serve_until(shootdown: &Shootdown<Threads>, done: impl Fn() -> bool) {
    while !done() {
        shootdown.serve();
        yield_now();
    }
}

/// Runs `work` on CPU 0 while the CPUs in `others` serve, and returns what each of them flushed.
fn with_members(others: &[usize], work: impl FnOnce(&Shootdown<Threads>)) -> Vec<Vec<String>> {
    let (shootdown, done) = (&Shootdown::new(), &AtomicBool::new(false));
    let joined = &Barrier::new(others.len() + 1);
    thread::scope(|scope| {
        let member = |&cpu: &usize| {
            scope.spawn(move || {
                join_as(shootdown, cpu);
                joined.wait();
                serve_until(shootdown, || done.load(SeqCst));
                FLUSHED.take()
            })
        };
        let members: Vec<_> = others.iter().map(member).collect();
        join_as(shootdown, 0);
        joined.wait();
        work(shootdown);
        done.store(true, SeqCst);
        members.into_iter().map(|member| member.join().unwrap()).collect()
    })
}

#[test]
fn every_member_performs_each_kind_of_flush_whatever_its_id() {
    let many = [VirtAddr::new(0x1000); 33];
    let flushed = with_members(&[7, usize::MAX], |mut shootdown| {
        shootdown.flush(Stale::Pages(&many[..2]));
        shootdown.flush(Stale::AddressSpace);
        shootdown.flush(Stale::Everything);
        shootdown.flush(Stale::Pages(&many));
    });
    let expected = ["Pages([0x1000, 0x1000])", "AddressSpace", "Everything", "Everything"];
    assert_eq!(flushed, [expected; 2]);
    assert_eq!(FLUSHED.take()[..3], expected[..3]);
    assert_eq!(INTERRUPTED.take().len(), 8);
}

#[test]
fn only_the_cpus_that_may_cache_a_translation_are_interrupted() {
    let flushed = with_members(&[1, 2], |shootdown| {
        // SAFETY: no CPU caches anything here.
        unsafe { shootdown.among(|cpu| cpu.get() == 2) }.flush(Stale::AddressSpace);
    });
    assert_eq!(flushed, [vec![], vec!["AddressSpace"]]);
    assert_eq!((FLUSHED.take().len(), INTERRUPTED.take()), (1, vec![2]));
}

#[test]
fn a_frame_is_not_freed_while_one_cpu_has_yet_to_flush() {
    let ram: Ram = Ram::new(4 * MIB);
    let frame = ram.alloc().unwrap().into_raw();
    let (shootdown, joined) = (Shootdown::<Threads>::new(), Barrier::new(2));
    let holders = Mutex::new(None);
    thread::scope(|scope| {
        scope.spawn(|| {
            join_as(&shootdown, 1);
            joined.wait();
            thread::sleep(Duration::from_millis(50));
            *holders.lock().unwrap() = Some(ram.holders(frame));
            serve_until(&shootdown, || FLUSHED.with_borrow(|log| !log.is_empty()));
        });
        joined.wait();
        // SAFETY: the frame is not used again.
        unsafe { Batch::new(&ram, &shootdown).free(0, Scope::AddressSpace, frame, 1) };
        assert_eq!(*holders.lock().unwrap(), Some(Ok(1)));
    });
    assert!(ram.holders(frame).is_err());
}

#[test]
fn cpus_that_shoot_at_once_finish_and_never_reach_a_freed_frame() {
    const CPUS: usize = 3;
    let rounds = if cfg!(miri) { 3 } else { 60 };
    let ram: Ram = Ram::new(4 * MIB);
    let start = ram.free_frames();
    let entry = AtomicU64::new(ram.alloc().unwrap().into_raw().get());
    let (shootdown, joined) = (Shootdown::<Threads>::new(), Barrier::new(CPUS));
    let (finished, lost) = (AtomicUsize::new(0), AtomicUsize::new(0));
    let access = || {
        let frame = TLB.get().unwrap_or_else(|| entry.load(SeqCst));
        TLB.set(Some(frame));
        yield_now();
        lost.fetch_add(ram.holders(PhysAddr::new(frame)).is_err().into(), SeqCst);
    };
    let run = |cpu| {
        join_as(&shootdown, cpu);
        joined.wait();
        for _ in 0..rounds {
            access();
            let old = entry.swap(ram.alloc().unwrap().into_raw().get(), SeqCst);
            let mut batch = Batch::new(&ram, &shootdown);
            // SAFETY: the swap took the frame out of the entry that held it.
            unsafe { batch.free(0, Scope::AddressSpace, PhysAddr::new(old), 1) };
        }
        finished.fetch_add(1, SeqCst);
        serve_until(&shootdown, || {
            access();
            finished.load(SeqCst) == CPUS
        });
        FLUSHED.take().len()
    };
    let flushes = thread::scope(|scope| {
        [0, 1, 2].map(|cpu| scope.spawn(move || run(cpu))).map(|cpu| cpu.join().unwrap())
    });
    assert_eq!((flushes, lost.into_inner()), ([CPUS * rounds; CPUS], 0));
    ram.assert_back_to(start - 1);
}

#[test]
fn a_cpu_that_left_is_not_waited_for_and_frees_its_seat() {
    let mut shootdown = &Shootdown::<Threads, 2>::new();
    join_as(shootdown, 10);
    join_as(shootdown, 10);
    join_as(shootdown, 20);
    CPU.set(30);
    assert!(shootdown.join().unwrap_err().to_string().contains("room for 2 CPUs"));
    for cpu in [10, 20] {
        CPU.set(cpu);
        // SAFETY: the CPU caches nothing.
        unsafe { shootdown.leave() };
    }
    join_as(shootdown, 30);
    shootdown.flush(Stale::AddressSpace);
    assert_eq!((FLUSHED.take(), INTERRUPTED.take()), (vec!["AddressSpace".into()], vec![]));
}
