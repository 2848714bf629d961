//! TLB shootdowns by inter-processor interrupts.

use core::hint::spin_loop;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::SeqCst;

use framewright::paging::x86_64_0_15::{Backing, LocalTlb, page_sizes};
use framewright::paging::{self, Batch, Flush, Shootdown, Stale};
use framewright::platform::Platform;
use framewright::{CpuId, KIB, MIB};
use machine::paging::SCRATCH;
use machine::{Machine, arch, cpu};
use x86_64::structures::paging::PageTableFlags;

use super::{DATA, map, map_with, page_at, read, unmap_into, write};
use crate::FRAMES;
use crate::scenario::{Scenario, scenarios};

pub const SCENARIOS: &[Scenario] = scenarios![
    smp_shootdown_reaches_every_cpu,
    smp_shootdown_holds_the_frame_until_the_slowest_cpu_has_flushed,
    smp_shootdowns_from_all_cpus_at_once_do_not_deadlock,
];

pub struct Apic;

pub static SHOOTDOWN: Shootdown<Apic> = Shootdown::new();
static INTERRUPTS: AtomicUsize = AtomicUsize::new(0);
static FLUSHES: AtomicUsize = AtomicUsize::new(0);

// SAFETY: a CPU's index is exact, `LocalTlb` flushes what it is told, and `join_all` comes first.
unsafe impl paging::Machine for Apic {
    type Platform = Machine;

    fn cpu() -> CpuId {
        CpuId::new(cpu::index())
    }

    fn interrupt(cpu: CpuId) {
        arch::send_ipi(cpu.get());
    }

    fn flush_local(stale: Stale<'_>) {
        // SAFETY: this is ring 0, and serves a shootdown.
        unsafe { LocalTlb::new() }.flush(stale);
        FLUSHES.fetch_add(1, SeqCst);
    }
}

pub fn join_all() {
    arch::on_ipi(|| {
        INTERRUPTS.fetch_add(1, SeqCst);
        SHOOTDOWN.serve();
    });
    cpu::on_all(|_| SHOOTDOWN.join().unwrap());
    FLUSHES.store(0, SeqCst);
}

fn smp_shootdown_reaches_every_cpu() {
    join_all();
    // While this page keeps the tables in use, a small range is flushed page by page.
    let anchor = SCRATCH + MIB.get();
    map(anchor, 4 * KIB).unwrap();
    let mut batch = Batch::new(FRAMES, &SHOOTDOWN);
    let ranges = [(SCRATCH, 4 * KIB), (SCRATCH, 400 * KIB), (SCRATCH + (2 << 20), 2 * MIB)];
    for flags in [DATA, DATA | PageTableFlags::GLOBAL] {
        for (start, size) in ranges {
            map_with(start, size, Backing::new(flags, page_sizes())).unwrap();
            let frame = page_at(start).unwrap().start();
            assert!(write(start, size.get()));
            cpu::on_all(|_| assert_eq!(read(start), Some(size.get())));

            // The others do hold stale translations, so nothing but the flush makes them fault.
            let interrupts = INTERRUPTS.load(SeqCst);
            unmap_into(&mut batch, start, size);
            if size != 400 * KIB {
                assert_eq!((page_at(start), FRAMES.holders(frame)), (None, Ok(1)));
                cpu::on_all(|me| assert!(me == 0 || read(start) == Some(size.get())));
            }
            batch.flush();
            assert!(INTERRUPTS.load(SeqCst) >= interrupts + cpu::count() - 1);
            assert!(FRAMES.holders(frame).is_err());
            cpu::on_all(|me| assert_eq!(read(start), None, "CPU {me} kept a translation"));
        }
    }
    unmap_into(&mut batch, anchor, 4 * KIB);
}

fn smp_shootdown_holds_the_frame_until_the_slowest_cpu_has_flushed() {
    static MASKED: AtomicUsize = AtomicUsize::new(0);

    join_all();
    map(SCRATCH, 4 * KIB).unwrap();
    let frame = page_at(SCRATCH).unwrap().start();
    let slowest = cpu::count() - 1;
    cpu::on_all(|me| {
        if me == slowest {
            Machine::masked(|| {
                assert!(read(SCRATCH).is_some());
                MASKED.store(1, SeqCst);
                while FLUSHES.load(SeqCst) < slowest {
                    spin_loop();
                }
                // Every other CPU has flushed, and CPU 0 gets time to go wrong.
                (0..200_000).for_each(|_| assert_eq!(FRAMES.holders(frame), Ok(1)));
            });
        } else if me == 0 {
            while MASKED.load(SeqCst) == 0 {
                spin_loop();
            }
            unmap_into(&mut Batch::new(FRAMES, &SHOOTDOWN), SCRATCH, 4 * KIB);
            assert_eq!(FLUSHES.load(SeqCst), cpu::count());
            assert!(FRAMES.holders(frame).is_err());
        }
    });
    cpu::on_all(|_| assert_eq!(read(SCRATCH), None));
}

fn smp_shootdowns_from_all_cpus_at_once_do_not_deadlock() {
    const EACH: usize = 10;
    static READY: AtomicUsize = AtomicUsize::new(0);

    join_all();
    cpu::on_all(|_| {
        Machine::masked(|| {
            READY.fetch_add(1, SeqCst);
            while READY.load(SeqCst) < cpu::count() {
                spin_loop();
            }
            (0..EACH).for_each(|_| (&SHOOTDOWN).flush(Stale::AddressSpace));
        });
    });
    assert_eq!(FLUSHES.load(SeqCst), EACH * cpu::count() * cpu::count());
}
