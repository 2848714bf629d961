//! Simulated CPUs: a thread is whichever CPU it last said it was.

use std::cell::Cell;

use framewright::CpuId;
use framewright::platform::{Cpus, Hosted, Local, Platform, StackEnd};

/// The thread-safe form, with a cache for each simulated CPU.
pub type Shared = Hosted<Simulated>;
/// The single-owner form.
pub type Single = Local<Hosted>;

thread_local! {
    static RUNNING: Cell<u32> = const { Cell::new(0) };
    static STACK_END: Cell<Option<StackEnd>> = const { Cell::new(None) };
    static SHARED_LOCKS: Cell<u64> = const { Cell::new(0) };
}

/// Makes this thread CPU `id`.
#[inline]
pub fn run_on(id: u32) {
    RUNNING.set(id);
}

/// Lets the library's `debug` feature walk this thread's stack up to here, as it would a kernel's.
#[inline(always)]
pub fn note_stack() {
    let local = 0_u8;
    // SAFETY: a thread's stack can be read from its pointer up to any address that it has used.
    STACK_END.set(Some(unsafe { StackEnd::new((&raw const local).addr()) }));
}

pub struct Simulated;

impl Cpus for Simulated {
    #[inline]
    fn id() -> CpuId {
        CpuId::new(RUNNING.get() as usize)
    }

    #[inline]
    fn stack_end() -> Option<StackEnd> {
        STACK_END.get()
    }
}

/// [`Shared`], but it counts the locks that it takes. Nothing is timed on it.
pub struct Counted;

// SAFETY: `SMP` is set, so the spin lock excludes other threads; there are no interrupts.
unsafe impl Platform for Counted {
    type Cpus = Simulated;

    fn masked<R>(work: impl FnOnce() -> R) -> R {
        work()
    }

    fn note_shared_lock() {
        SHARED_LOCKS.set(SHARED_LOCKS.get() + 1);
    }
}

/// How often this thread has taken a lock that all CPUs of a [`Counted`] allocator share.
pub fn shared_locks() -> u64 {
    SHARED_LOCKS.get()
}
