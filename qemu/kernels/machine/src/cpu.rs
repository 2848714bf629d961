//! The CPUs: who is running, and running work on all of them.
//!
//! CPU 0 is the one that booted. Each CPU has one stack in a single array, which its handlers share,
//! so the stack pointer tells which CPU is running.

use core::hint::spin_loop;
use core::ops::Range;
use core::ptr;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicPtr, AtomicU16, AtomicUsize};

use framewright::platform::Cpus;
use framewright::{CpuId, NodeId};

use crate::arch;

pub const MAX_CPUS: usize = 8;
pub(crate) const STACK_SIZE: usize = 128 << 10;

#[repr(C, align(4096))]
pub(crate) struct Stacks([[u8; STACK_SIZE]; MAX_CPUS]);

#[cfg_attr(target_os = "none", unsafe(link_section = ".bss.live"))]
pub(crate) static mut STACKS: Stacks = Stacks([[0; STACK_SIZE]; MAX_CPUS]);

type Work<'a> = &'a (dyn Fn(usize) + Sync);

pub(crate) struct State {
    /// The APIC id, the MPIDR affinity or the hart id.
    pub(crate) hardware_id: AtomicUsize,
    pub(crate) node: AtomicU16,
    in_handler: AtomicBool,
    work: AtomicPtr<Work<'static>>,
}

#[cfg_attr(target_os = "none", unsafe(link_section = ".bss.live"))]
pub(crate) static CPUS: [State; MAX_CPUS] = [const {
    State {
        hardware_id: AtomicUsize::new(0),
        node: AtomicU16::new(0),
        in_handler: AtomicBool::new(false),
        work: AtomicPtr::new(ptr::null_mut()),
    }
}; MAX_CPUS];
static COUNT: AtomicUsize = AtomicUsize::new(1);
static ONLINE: AtomicUsize = AtomicUsize::new(1);
static NEVER_BLOCKS: AtomicBool = AtomicBool::new(false);
static ID_STRIDE: AtomicUsize = AtomicUsize::new(1);

/// What framewright is told about the running CPU.
pub struct Current;

impl Cpus for Current {
    #[inline]
    fn id() -> CpuId {
        id_of(index())
    }

    #[inline]
    fn node() -> NodeId {
        NodeId::new(CPUS[index()].node.load(Relaxed))
    }

    /// A CPU has its hardware id from its start on, and no flush is made while the others start.
    #[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
    fn interrupter() -> Option<fn(CpuId) -> bool> {
        Some(|cpu| (0..count()).find(|&index| id_of(index) == cpu).map(arch::send_ipi).is_some())
    }

    fn may_block() -> bool {
        !CPUS[index()].in_handler.load(Relaxed) && !NEVER_BLOCKS.load(Relaxed)
    }
}

/// From now on this is a kernel that does not implement `may_block`.
pub fn never_block() {
    NEVER_BLOCKS.store(true, Relaxed);
}

/// The running CPU, from 0 to `count() - 1`.
#[inline]
pub fn index() -> usize {
    let local = 0u8;
    (&raw const local).addr().wrapping_sub((&raw const STACKS).addr()) / STACK_SIZE
}

pub fn count() -> usize {
    COUNT.load(Relaxed)
}

pub(crate) fn set_count(count: usize) {
    assert!(count <= MAX_CPUS, "this kernel runs on at most {MAX_CPUS} CPUs");
    COUNT.store(count, Relaxed);
}

/// The id under which framewright knows CPU `index`.
#[inline]
pub fn id_of(index: usize) -> CpuId {
    CpuId::new(CPUS[index].hardware_id.load(Relaxed) * ID_STRIDE.load(Relaxed))
}

/// Multiplies every CPU's id by `stride`, as on a machine with many sockets or clusters.
pub fn spread_ids(stride: usize) {
    ID_STRIDE.store(stride, Relaxed);
}

/// The stack of CPU `index`.
pub fn stack(index: usize) -> Range<*mut u8> {
    let bottom = (&raw mut STACKS).cast::<u8>().wrapping_add(index * STACK_SIZE);
    bottom..bottom.wrapping_add(STACK_SIZE)
}

/// Runs an interrupt or fault handler.
pub(crate) fn as_handler<R>(handler: impl FnOnce() -> R) -> R {
    let flag = &CPUS[index()].in_handler;
    let outer = flag.load(Relaxed);
    flag.store(true, Relaxed);
    let result = handler();
    flag.store(outer, Relaxed);
    result
}

/// Where every CPU but the first waits for work, with interrupts unmasked.
pub(crate) fn serve() -> ! {
    let index = index();
    arch::unmask_interrupts();
    // Release: `on_all` sees this CPU's hardware id.
    ONLINE.fetch_add(1, Release);
    loop {
        // Acquire: pairs with the store in `on_all`.
        let work = CPUS[index].work.load(Acquire);
        // SAFETY: `on_all` keeps the work alive until the slot is cleared.
        if let Some(work) = unsafe { work.as_ref() } {
            work(index);
            // Release: `on_all` sees what the work did.
            CPUS[index].work.store(ptr::null_mut(), Release);
        }
        spin_loop();
    }
}

/// Runs `work(index)` on every CPU at once, and waits for all. The first call starts the other CPUs,
/// for which paging must be on.
pub fn on_all(work: impl Fn(usize) + Sync) {
    assert_eq!(index(), 0, "only CPU 0 hands out work");
    if ONLINE.load(Relaxed) < count() {
        arch::start_other_cpus();
        while ONLINE.load(Acquire) < count() {
            spin_loop();
        }
    }
    let work: Work = &work;
    let others = &CPUS[1..count()];
    for cpu in others {
        cpu.work.store((&raw const work).cast_mut().cast(), Release);
    }
    work(0);
    while others.iter().any(|cpu| !cpu.work.load(Acquire).is_null()) {
        spin_loop();
    }
}
