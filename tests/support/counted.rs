//! A platform that counts its locks, and takes a pending interrupt whenever the allocator unmasks them.

use std::cell::{Cell, RefCell};

use framewright::platform::Platform;

use crate::host::TestCpus;

/// What a thread has done on the platform [`Counted`].
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Counts {
    pub shared_locks: usize,
    /// Stretches with interrupts masked.
    pub stretches: usize,
    /// The most locks taken within one of those.
    pub most_locks_in_a_stretch: usize,
}

thread_local! {
    static COUNTS: Cell<Counts> = Cell::default();
    /// How deeply interrupts are masked, and the locks taken since they were open.
    static STRETCH: Cell<(usize, usize)> = const { Cell::new((0, 0)) };
    /// Taken out while it runs, as a handler does not interrupt itself.
    pub static HANDLER: RefCell<Option<Box<dyn FnMut()>>> = const { RefCell::new(None) };
}

pub fn count(work: impl FnOnce()) -> Counts {
    COUNTS.take();
    work();
    COUNTS.take()
}

/// Runs `work`, and `handler` once: after the masked stretch of that number, or else at the end. Returns
/// whether `work` was interrupted.
pub fn interrupt_once(
    moment: usize,
    handler: impl FnOnce() + 'static,
    work: impl FnOnce(),
) -> bool {
    let pending = std::rc::Rc::new(RefCell::new(Some(handler)));
    let (theirs, mut stretches) = (pending.clone(), 0..);
    HANDLER.set(Some(Box::new(move || {
        if stretches.next() == Some(moment) {
            theirs.take().unwrap()();
        }
    })));
    work();
    HANDLER.take();
    pending.take().map(|handler| handler()).is_none()
}

pub struct Counted;

// SAFETY: `SMP` is set, so the spin locks exclude other threads.
unsafe impl Platform for Counted {
    type Cpus = TestCpus;

    fn masked<R>(work: impl FnOnce() -> R) -> R {
        let (depth, locks) = STRETCH.get();
        let (locks, mut counts) = (if depth == 0 { 1 } else { locks + 1 }, COUNTS.get());
        counts.stretches += usize::from(depth == 0);
        counts.most_locks_in_a_stretch = counts.most_locks_in_a_stretch.max(locks);
        COUNTS.set(counts);
        STRETCH.set((depth + 1, locks));
        let result = work();
        STRETCH.set((depth, STRETCH.get().1));
        if depth == 0
            && let Some(mut handler) = HANDLER.take()
        {
            handler();
            HANDLER.set(Some(handler));
        }
        result
    }

    fn may_block() -> bool {
        STRETCH.get().0 == 0
    }

    fn note_shared_lock() {
        COUNTS.set(Counts { shared_locks: COUNTS.get().shared_locks + 1, ..COUNTS.get() });
    }
}
