//! Processes whose threads run in user mode.

use alloc::vec::Vec;
use core::hint::spin_loop;
use core::iter;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::SeqCst;

use framewright::paging::Rights;
use framewright::vm::{Fault, Limits, Place, Process, Processes, Source, VmError};
use framewright::{AllocError, Bytes, CompactGoal, KIB, MIB};
use machine::paging::{SCRATCH, levels, page_size};
use machine::user::{Routine, Thread, Trap};
use machine::{Machine, cpu, println};

use super::{SPACE, START, fail_each_allocation};
use crate::FRAMES;
use crate::harness::free_frames;
use crate::pattern::FRAME;
use crate::scenario::{Scenario, with_space};

pub const SCENARIOS: &[Scenario] = with_space![
    process_forks_and_exits_for_many_times_the_ram,
    process_does_not_see_what_another_writes_unless_they_share,
    process_is_refused_what_its_areas_do_not_allow,
    process_thread_on_another_cpu_faults_after_an_unmap,
    process_huge_page_is_split_under_a_running_thread,
    process_keeps_running_while_its_pages_are_compacted,
    process_gives_every_frame_back_whichever_allocation_fails,
    process_gets_no_byte_of_an_earlier_owner,
];

pub static PROCESSES: Processes<Machine> = Processes::new(&SPACE);

const TEXT: u64 = SCRATCH;
pub(super) const DATA: u64 = SCRATCH + (1 << 30);

pub(super) struct Program(pub(super) Process<Machine>);

impl Program {
    /// With both routines, and that much anonymous memory at `DATA`.
    pub(super) fn load(size: Bytes) -> Result<Self, VmError> {
        let process = PROCESSES.create()?;
        for (start, size) in [(TEXT, KIB), (DATA, size)] {
            process.map(Place::At(start.into()), size, Rights::READ_WRITE, Source::Anonymous)?;
        }
        for routine in [Routine::Add, Routine::Sum] {
            process.copy_to(entry(routine), routine.code()).map_err(as_shortage)?;
        }
        process.protect(TEXT, KIB, Rights::READ_EXECUTE)?;
        Ok(Self(process))
    }

    pub(super) fn fork(&self) -> Result<Self, VmError> {
        self.0.fork().map(Self)
    }

    pub(super) fn run(&self, mut thread: Thread) -> Result<u64, Fault> {
        self.0.activate();
        // SAFETY: only the routines can be executed.
        while let Trap::PageFault(address, access) = unsafe { thread.run() } {
            self.0.fault(address, access)?;
        }
        Ok(thread.value)
    }

    /// Adds `value` to the first word of each page.
    pub(super) fn add(&self, address: u64, size: Bytes, value: u64) -> Result<(), Fault> {
        self.run(thread(Routine::Add, address, size, value)).map(drop)
    }

    pub(super) fn sum(&self, address: u64, size: Bytes) -> Result<u64, Fault> {
        self.run(thread(Routine::Sum, address, size, 0))
    }

    /// As the kernel reads it.
    fn word(&self, address: u64) -> u64 {
        let mut bytes = [0; 8];
        self.0.copy_from(address, &mut bytes).unwrap();
        u64::from_ne_bytes(bytes)
    }
}

fn entry(routine: Routine) -> u64 {
    TEXT + routine as u64 * Routine::SIZE as u64
}

pub(super) fn thread(routine: Routine, address: u64, size: Bytes, value: u64) -> Thread {
    Thread {
        pc: entry(routine),
        address,
        end: address + size.get(),
        step: FRAME,
        value,
        scratch: 0,
    }
}

fn as_shortage(fault: Fault) -> VmError {
    assert_eq!(fault, Fault::OutOfMemory);
    VmError::Alloc(AllocError::NotAtHand)
}

/// Runs `first` on CPU 0 and `second` on CPU 1, which then leaves its process.
fn on_two_cpus(first: impl Fn() + Sync, second: impl Fn() + Sync) {
    cpu::on_all(|me| {
        if me == 0 {
            first()
        } else {
            second()
        }
        PROCESSES.deactivate();
    });
}

fn process_forks_and_exits_for_many_times_the_ram() {
    let (size, ram) = (page_size(1) + 256 * KIB, FRAMES.stats().total.get());
    let (parent, pages) = (Program::load(size).unwrap(), size.get() / FRAME);
    parent.add(DATA, size, 1).unwrap();
    let free = free_frames();
    for round in 1..=(6 * ram).div_ceil(pages) {
        let child = parent.fork().unwrap();
        child.add(DATA, size, round).unwrap();
        assert_eq!(
            (child.sum(DATA, size), child.0.stats().shared.get()),
            (Ok(pages * (1 + round)), 1)
        );
    }
    assert_eq!((parent.sum(DATA, size), free_frames()), (Ok(pages), free));
}

fn process_does_not_see_what_another_writes_unless_they_share() {
    let (parent, object) = (Program::load(8 * KIB).unwrap(), PROCESSES.anonymous(KIB).unwrap());
    let shared = DATA + 2 * FRAME;
    parent
        .0
        .map(
            Place::At(shared.into()),
            KIB,
            Rights::READ_WRITE,
            Source::Shared(&object, Bytes::new(0)),
        )
        .unwrap();
    // The parent's TLB lets it write when it forks.
    parent.add(DATA, 12 * KIB, 1).unwrap();
    let child = parent.fork().unwrap();
    parent.add(DATA, 12 * KIB, 10).unwrap();
    child.add(DATA + FRAME, 8 * KIB, 100).unwrap();
    let words = |it: &Program| [DATA, DATA + FRAME, shared].map(|at| it.sum(at, KIB).unwrap());
    assert_eq!((words(&parent), words(&child)), ([11, 11, 111], [1, 101, 111]));
}

fn process_is_refused_what_its_areas_do_not_allow() {
    let program = Program::load(8 * KIB).unwrap();
    let block = SPACE.vmalloc(KIB).unwrap();
    program.add(DATA, 8 * KIB, 1).unwrap();
    for kernels in [(&raw const PROCESSES).addr() as u64, block.as_ptr().addr() as u64, START] {
        assert_eq!(program.sum(kernels, KIB), Err(Fault::Unmapped));
    }
    assert_eq!(program.add(TEXT, KIB, 1), Err(Fault::Forbidden));
    // With two levels, whatever can be read can be executed.
    if levels() > 2 {
        assert_eq!(program.run(Thread { pc: DATA, ..Thread::default() }), Err(Fault::Forbidden));
    }
    program.0.protect(DATA, KIB, Rights::READ).unwrap();
    program.0.protect(DATA + FRAME, KIB, Rights::empty()).unwrap();
    assert_eq!((program.add(DATA, KIB, 1), program.sum(DATA, KIB)), (Err(Fault::Forbidden), Ok(1)));
    assert_eq!(program.sum(DATA + FRAME, KIB), Err(Fault::Forbidden));
    program.0.protect(DATA, 8 * KIB, Rights::READ_WRITE).unwrap();
    assert_eq!(program.add(DATA, 12 * KIB, 1).and(program.sum(DATA, KIB)), Err(Fault::Unmapped));
    assert_eq!(program.sum(DATA, 8 * KIB), Ok(4));
}

fn process_thread_on_another_cpu_faults_after_an_unmap() {
    // The second page keeps the tables, so that the flush is of one page.
    for size in [4 * KIB, 8 * KIB] {
        let program = Program::load(8 * KIB).unwrap();
        program.add(DATA, 8 * KIB, 0).unwrap();
        let for_ever = Thread { step: 0, ..thread(Routine::Add, DATA, KIB, 1) };
        let unmap = || {
            while program.word(DATA) < 1000 {
                spin_loop();
            }
            program.0.unmap(DATA, size).unwrap();
        };
        on_two_cpus(unmap, || assert_eq!(program.run(for_ever), Err(Fault::Unmapped)));
    }
}

/// CPU 1 counts in the pages that `counter` passes over, while CPU 0 does its `work`. Returns the count.
fn while_counting(program: &Program, counter: Thread, work: impl Fn() + Sync) -> u64 {
    let (is_over, rounds) = (AtomicBool::new(false), spin::Once::new());
    let first = || {
        while program.word(counter.address) == 0 {
            spin_loop();
        }
        work();
        is_over.store(true, SeqCst);
    };
    let count = || {
        iter::from_fn(|| (!is_over.load(SeqCst)).then(|| program.run(counter).unwrap())).count()
            as u64
    };
    on_two_cpus(first, || _ = rounds.call_once(count));
    *rounds.wait()
}

fn process_huge_page_is_split_under_a_running_thread() {
    let huge = page_size(1);
    let program = Program::load(3 * huge).unwrap();
    let counter = Thread { step: huge.get(), ..thread(Routine::Add, DATA, 3 * huge, 1) };
    let pages = [0, 1, 2].map(|it| DATA + it * huge.get());
    program.add(DATA, 3 * huge, 0).unwrap();
    let before = pages.map(|it| program.0.page_at(it).unwrap());
    assert_eq!((before.map(|it| it.size), program.0.stats().huge_pages), ([huge; 3], 3));
    let rounds = while_counting(&program, counter, || {
        program.0.unmap(pages[0] + FRAME, 4 * KIB).unwrap();
        program.0.protect(pages[1] + FRAME, 4 * KIB, Rights::READ).unwrap();
        let child = program.fork().unwrap();
        program.add(pages[2] + FRAME, KIB, 7).unwrap();
        assert_eq!((child.sum(pages[2] + FRAME, KIB), child.0.stats().huge_pages), (Ok(0), 1));
    });
    assert_eq!((pages.map(|it| program.word(it)), program.0.stats().huge_pages), ([rounds; 3], 0));
    assert_eq!(program.0.page_at(pages[0] + 2 * FRAME).unwrap().phys, before[0].phys + 8 * KIB);
    assert_eq!(
        [0, 1].map(|it| program.add(pages[it] + FRAME, KIB, 1)),
        [Err(Fault::Unmapped), Err(Fault::Forbidden)]
    );
}

fn process_keeps_running_while_its_pages_are_compacted() {
    let (size, step) = (16 * MIB, 16 * FRAME);
    let (program, pages) =
        (Program::load(size).unwrap(), (DATA..DATA + size.get()).step_by(step as usize));
    program.0.set_limits(Limits::new().without_huge_pages());
    program.add(DATA, size, 0).unwrap();
    pages.clone().for_each(|it| program.0.unmap(it + FRAME, Bytes::new(step - FRAME)).unwrap());
    let before = FRAMES.fragmentation().huge_free;
    let rounds =
        while_counting(&program, Thread { step, ..thread(Routine::Add, DATA, size, 1) }, || {
            let done = PROCESSES.compact(CompactGoal::all());
            println!("{before} huge pages, then {done:?}");
            assert!(done.huge_free >= before + 6 && done.moved.get() >= 6 * 32);
        });
    assert!(pages.clone().all(|it| program.word(it) == rounds), "a write was lost");
}

fn process_gives_every_frame_back_whichever_allocation_fails() {
    let size = page_size(1) + 8 * KIB;
    let failures = fail_each_allocation(|| {
        let (parent, object) = (Program::load(size)?, PROCESSES.anonymous(KIB)?);
        let shared = parent
            .0
            .map(Place::Anywhere, KIB, Rights::READ_WRITE, Source::Shared(&object, Bytes::new(0)))?
            .get();
        let places = [DATA, DATA + page_size(1).get(), shared];
        places.iter().try_for_each(|&it| parent.add(it, KIB, 1)).map_err(as_shortage)?;
        let outcome = parent.fork().and_then(|child| {
            child.0.unmap(DATA + FRAME, KIB)?;
            child.0.protect(DATA + 3 * FRAME, KIB, Rights::READ)?;
            places[..2].iter().try_for_each(|&it| child.add(it, KIB, 1)).map_err(as_shortage)
        });
        assert_eq!(places.map(|it| parent.word(it)), [1; 3]);
        outcome
    });
    assert!(failures >= 25, "{failures}");
}

fn process_gets_no_byte_of_an_earlier_owner() {
    let mut all = Vec::with_capacity(FRAMES.stats().total.get() as usize);
    all.extend(iter::from_fn(|| FRAMES.alloc().ok()));
    // SAFETY: each frame is held.
    all.drain(..)
        .for_each(|it| unsafe { it.as_ptr().unwrap().cast::<[u64; 512]>().write([1; 512]) });
    let size = page_size(1) + MIB;
    let (program, object) = (Program::load(size).unwrap(), PROCESSES.anonymous(MIB).unwrap());
    let shared = Place::At((DATA + size.get()).into());
    program.0.map(shared, MIB, Rights::READ, Source::Shared(&object, Bytes::new(0))).unwrap();
    assert_eq!(program.run(Thread { step: 8, ..thread(Routine::Sum, DATA, size + MIB, 0) }), Ok(0));
    assert_eq!(program.0.stats().huge_pages, 1);
}
