//! TLB shootdowns by inter-processor interrupts.

use core::hint::spin_loop;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::SeqCst;

use framewright::paging::{Flush, Shootdown, Stale};
use framewright::platform::Platform;
use framewright::vm::Backing;
use framewright::{KIB, MIB};
use machine::paging::{SCRATCH, page_size};
use machine::{Machine, arch, cpu};

use super::{DATA, Watched, map, map_with, page_at, page_sizes, read, unmap_with, write};
use crate::FRAMES;
use crate::scenario::{Scenario, scenarios};

pub const SCENARIOS: &[Scenario] = scenarios![
    smp_shootdown_reaches_every_cpu,
    smp_shootdown_holds_the_frame_until_the_slowest_cpu_has_flushed,
    smp_shootdowns_from_all_cpus_at_once_do_not_deadlock,
];

static SHOOTDOWN: Shootdown<Machine> = Shootdown::new();
/// A bit for each CPU that has taken the interrupt.
static INTERRUPTED: AtomicUsize = AtomicUsize::new(0);

fn start() {
    arch::on_ipi(|| {
        INTERRUPTED.fetch_or(1 << cpu::index(), SeqCst);
        SHOOTDOWN.serve();
    });
    // SAFETY: QEMU's APIC ids count from 0, and the frames were started with all CPUs.
    unsafe { SHOOTDOWN.init(FRAMES) }.unwrap();
    cpu::on_all(|_| {});
}

fn smp_shootdown_reaches_every_cpu() {
    start();
    // While this page keeps the tables in use, a small range is flushed page by page.
    let anchor = SCRATCH + MIB.get();
    map(anchor, 4 * KIB).unwrap();
    let ranges =
        [(SCRATCH, 4 * KIB), (SCRATCH, 400 * KIB), (SCRATCH + page_size(1).get(), page_size(1))];
    for attributes in [DATA, DATA.global()] {
        for (start, size) in ranges {
            map_with(start, size, Backing::new(attributes, page_sizes())).unwrap();
            let frame = page_at(start).unwrap().start();
            assert!(write(start, size.get()));
            cpu::on_all(|_| assert_eq!(read(start), Some(size.get())));

            // The others do hold stale translations, so nothing but the flush makes them fault.
            INTERRUPTED.store(0, SeqCst);
            let check = || {
                assert_eq!(FRAMES.holders(frame), Ok(1));
                cpu::on_all(|me| {
                    assert!(me == 0 || size == 400 * KIB || read(start) == Some(size.get()))
                });
            };
            unmap_with(Watched(Some(check), &SHOOTDOWN), start, size);
            assert_eq!(INTERRUPTED.load(SeqCst), (1 << cpu::count()) - 2);
            assert!(FRAMES.holders(frame).is_err());
            cpu::on_all(|me| assert_eq!(read(start), None, "CPU {me} kept a translation"));
        }
    }
    unmap_with(&SHOOTDOWN, anchor, 4 * KIB);
}

fn smp_shootdown_holds_the_frame_until_the_slowest_cpu_has_flushed() {
    static MASKED: AtomicUsize = AtomicUsize::new(0);

    start();
    map(SCRATCH, 4 * KIB).unwrap();
    let frame = page_at(SCRATCH).unwrap().start();
    let slowest = cpu::count() - 1;
    cpu::on_all(|me| {
        if me == slowest {
            Machine::masked(|| {
                assert!(read(SCRATCH).is_some());
                MASKED.store(1, SeqCst);
                while INTERRUPTED.load(SeqCst) != (1 << slowest) - 2 {
                    spin_loop();
                }
                // Every other CPU has flushed, and CPU 0 gets time to go wrong.
                (0..200_000).for_each(|_| assert_eq!(FRAMES.holders(frame), Ok(1)));
            });
        } else if me == 0 {
            while MASKED.load(SeqCst) == 0 {
                spin_loop();
            }
            unmap_with(&SHOOTDOWN, SCRATCH, 4 * KIB);
            assert!(INTERRUPTED.load(SeqCst) >> slowest == 1);
            assert!(FRAMES.holders(frame).is_err());
        }
    });
    cpu::on_all(|_| assert_eq!(read(SCRATCH), None));
}

fn smp_shootdowns_from_all_cpus_at_once_do_not_deadlock() {
    const EACH: usize = 10;
    static READY: AtomicUsize = AtomicUsize::new(0);
    static FINISHED: AtomicUsize = AtomicUsize::new(0);

    start();
    cpu::on_all(|_| {
        Machine::masked(|| {
            READY.fetch_add(1, SeqCst);
            while READY.load(SeqCst) < cpu::count() {
                spin_loop();
            }
            (0..EACH).for_each(|_| (&SHOOTDOWN).flush(Stale::AddressSpace));
            FINISHED.fetch_add(1, SeqCst);
            while FINISHED.load(SeqCst) < cpu::count() {
                SHOOTDOWN.serve();
            }
            assert_eq!(INTERRUPTED.load(SeqCst) >> cpu::index() & 1, 0);
        });
    });
}
