//! One way to make and start each heap.

use core::alloc::{GlobalAlloc, Layout};
use core::ptr;

pub use embedded_alloc::{LlffHeap as Llff, TlsfHeap as Tlsf};
use framewright::arena::Bank;
pub use framewright::arena::Heap as Framewright;
use talc::TalcCell;
use talc::source::Manual;

pub trait Subject: GlobalAlloc {
    const EMPTY: Self;

    /// Returns whether the heap took the range.
    ///
    /// # Safety
    ///
    /// Called once, with a range that is the heap's alone for as long as the heap is used.
    unsafe fn start(&self, start: *mut u8, size: usize) -> bool;
}

impl Subject for Framewright {
    const EMPTY: Self = Self::new();

    unsafe fn start(&self, start: *mut u8, size: usize) -> bool {
        // SAFETY: the range is this heap's alone, and the heap is started only once.
        self.init(unsafe { Bank::from_raw(start, size) }).is_ok()
    }
}

/// Framewright with a second bank, for which every call takes the general path.
pub struct TwoBanks(Framewright);

impl Subject for TwoBanks {
    const EMPTY: Self = Self(Framewright::new());

    unsafe fn start(&self, start: *mut u8, size: usize) -> bool {
        let first = size - 256;
        // SAFETY: the two banks are disjoint parts of a range that is this heap's alone.
        unsafe {
            self.0.start(start, first) && self.0.add(Bank::from_raw(start.add(first), 256)).is_ok()
        }
    }
}

// SAFETY: every call goes to the heap unchanged.
unsafe impl GlobalAlloc for TwoBanks {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: `GlobalAlloc` is never given an empty layout.
        unsafe { self.0.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: every block of this allocator is the inner one's, with the same layout.
        unsafe { self.0.dealloc(block, layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: every block of this allocator is the inner one's, with the same layout.
        unsafe { self.0.realloc(block, layout, size) }
    }
}

macro_rules! embedded_alloc {
    ($heap:ty) => {
        impl Subject for $heap {
            const EMPTY: Self = Self::empty();

            unsafe fn start(&self, start: *mut u8, size: usize) -> bool {
                // SAFETY: the range is this heap's alone, and the heap is started only once.
                unsafe { self.init(start.expose_provenance(), size) };
                true
            }
        }
    };
}
embedded_alloc!(Llff);
embedded_alloc!(Tlsf);

pub struct Talc(TalcCell<Manual>);

// SAFETY: the cell is only used inside a critical section.
unsafe impl Sync for Talc {}

impl Subject for Talc {
    const EMPTY: Self = Self(TalcCell::new(Manual));

    unsafe fn start(&self, start: *mut u8, size: usize) -> bool {
        // SAFETY: the range is this heap's alone, and the heap is started only once.
        critical_section::with(|_| unsafe { self.0.claim(start, size) }).is_some()
    }
}

// SAFETY: every call goes to talc unchanged.
unsafe impl GlobalAlloc for Talc {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: `GlobalAlloc` is never given an empty layout.
        critical_section::with(|_| unsafe { self.0.alloc(layout) })
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: every block of this allocator is the inner one's, with the same layout.
        critical_section::with(|_| unsafe { self.0.dealloc(block, layout) })
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: every block of this allocator is the inner one's, with the same layout.
        critical_section::with(|_| unsafe { self.0.realloc(block, layout, size) })
    }
}

/// Refuses everything. What a program costs with this is not charged to the heaps.
pub struct Nothing;

impl Subject for Nothing {
    const EMPTY: Self = Self;

    unsafe fn start(&self, _: *mut u8, _: usize) -> bool {
        true
    }
}

// SAFETY: it hands out no memory.
unsafe impl GlobalAlloc for Nothing {
    unsafe fn alloc(&self, _: Layout) -> *mut u8 {
        ptr::null_mut()
    }

    unsafe fn dealloc(&self, _: *mut u8, _: Layout) {}
}
