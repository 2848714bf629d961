//! The wrapper that numbers every call on a heap and hands it to a sink.
//!
//! Only the numbering is locked (invariant 7). The numbers still follow each address's history: a
//! free is numbered before the heap may reuse the block, and an allocation after it has it.

use core::alloc::{GlobalAlloc, Layout};
use core::fmt;

use super::record::{Call, Record};
use crate::arena::{CCalls, Heap};
use crate::base::unwind::without_unwinding;
use crate::platform::{Cpus, Native, Platform};
use crate::sync::Lock;

/// A heap that reports each of its calls, so that `cargo lab replay` and `cargo lab fit` can run
/// the program's allocations again on the host. It keeps no table: its state is one counter.
///
/// Each call costs constant time beside the sink's. An interrupt handler may use it if it may use
/// both the heap and the sink.
///
/// ```
/// use framewright::arena::{Buffer, Heap};
/// use framewright::observe::{Record, Recorder};
/// use framewright::platform::SingleCore;
///
/// // Firmware adds `#[global_allocator]`.
/// static HEAP: Recorder<Heap, SingleCore> = Recorder::new(Heap::new(), send);
/// static RAM: Buffer<4096> = Buffer::new();
///
/// fn send(record: Record) {
///     critical_section::with(|_| println!("{record}")); // To the serial port.
/// }
///
/// HEAP.inner().init(&RAM)?;
/// # Ok::<(), framewright::arena::InitError>(())
/// ```
pub struct Recorder<A, P: Platform = Native> {
    inner: A,
    sink: fn(Record),
    next: Lock<u32, P>,
}

impl<A, P: Platform> Recorder<A, P> {
    /// Records every call on `inner`, from the first. Takes constant time, in any context.
    ///
    /// `sink` runs in the context of the call, with no lock held, and must not allocate, free or
    /// unwind. It has to keep each line whole if several contexts allocate; lines may arrive out of
    /// order.
    #[must_use]
    pub const fn new(inner: A, sink: fn(Record)) -> Self {
        Self { inner, sink, next: Lock::new(0) }
    }

    /// The wrapped heap, to start it or to read its figures. Blocks taken from it directly are not
    /// recorded. Takes constant time, in any context.
    #[must_use]
    pub const fn inner(&self) -> &A {
        &self.inner
    }

    /// Allocates from another handle on the wrapped heap, such as one that [demands](Heap::demanding) a bank, and records
    /// that. The block may then be freed through the recorder.
    ///
    /// # Safety
    ///
    /// As for [`GlobalAlloc::alloc`].
    pub unsafe fn alloc_from(&self, handle: &impl GlobalAlloc, layout: Layout) -> *mut u8 {
        // SAFETY: the layout is not empty, which is all that `alloc` needs.
        self.allocated(unsafe { handle.alloc(layout) }, layout)
    }

    fn record(&self, call: Call) {
        let sequence = self.next.with(|next| core::mem::replace(next, next.wrapping_add(1)));
        let record = Record { sequence, cpu: without_unwinding(P::Cpus::id).get() as u32, call };
        without_unwinding(|| (self.sink)(record));
    }

    fn allocated(&self, block: *mut u8, layout: Layout) -> *mut u8 {
        self.record(Call::Alloc {
            address: block.addr(),
            size: layout.size(),
            align: layout.align(),
        });
        block
    }
}

// SAFETY: every call goes to the wrapped heap unchanged, and the sink cannot unwind through one.
unsafe impl<A: GlobalAlloc, P: Platform> GlobalAlloc for Recorder<A, P> {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the layout is not empty, as this trait asks.
        unsafe { self.alloc_from(&self.inner, layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the layout is not empty, as this trait asks.
        self.allocated(unsafe { self.inner.alloc_zeroed(layout) }, layout)
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        self.record(Call::Free { address: block.addr() });
        // SAFETY: every block of this allocator is the inner one's, with the same layout.
        unsafe { self.inner.dealloc(block, layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        let began = self.next.with(|next| *next);
        // SAFETY: every block of this allocator is the inner one's, with the same layout.
        let resized = unsafe { self.inner.realloc(block, layout, size) };
        self.record(Call::Resize { old: block.addr(), new: resized.addr(), size, began });
        resized
    }
}

// SAFETY: every call goes to the wrapped heap unchanged.
unsafe impl<A: CCalls, P: Platform> CCalls for Recorder<A, P> {
    fn heap(&self) -> &Heap {
        self.inner.heap()
    }
}

impl<A: fmt::Debug, P: Platform> fmt::Debug for Recorder<A, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Recorder").field("inner", &self.inner).finish_non_exhaustive()
    }
}
