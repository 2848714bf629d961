//! Other heaps, each through the quickest calls that it has.

use std::alloc::{GlobalAlloc, Layout};
use std::cell::Cell;
use std::ptr::{self, NonNull};

use talc::base::binning::Binning;
use talc::source::Manual;

use super::{Heap, Peer, Start, peer, relocate};
use crate::bench::contest::Entrant;

/// Every peer, in each setting that is its best somewhere on a large heap.
pub fn all(shared: bool) -> Vec<Entrant<Start>> {
    vec![
        peer::<Talc<talc::DefaultBinning>>("talc", shared),
        peer::<Rlsf<23, 8>>("rlsf", shared),
        peer::<Rlsf<23, 32>>("rlsf", shared),
        peer::<LinkedList>("linked_list_allocator", shared),
        peer::<Buddy<28>>("buddy_system_allocator", shared),
        peer::<Dlmalloc>("dlmalloc", shared),
    ]
}

/// Settings with smaller tables, which pay off in a range of up to 1 MiB.
pub fn compact(range: u64) -> Vec<Entrant<Start>> {
    let mut entrants = vec![
        peer::<Talc<talc::wasm::WasmBinning>>("talc", false),
        peer::<Rlsf<16, 16>>("rlsf", false),
        peer::<Buddy<21>>("buddy_system_allocator", false),
    ];
    if range <= 64 << 10 {
        entrants.extend([peer::<Rlsf<11, 4>>("rlsf", false), peer::<Rlsf<11, 8>>("rlsf", false)]);
    }
    entrants
}

struct Talc<B: Binning>(talc::base::Talc<Manual, B>);

impl<B: Binning + 'static> Peer for Talc<B> {
    unsafe fn on(range: NonNull<[u8]>) -> Self {
        let mut talc = talc::base::Talc::new(Manual);
        // SAFETY: the range is this heap's alone, and outlasts it. A range that is too small leaves the heap empty.
        unsafe { talc.claim(range.as_ptr().cast(), range.len()) };
        Self(talc)
    }
}

impl<B: Binning> Heap for Talc<B> {
    #[inline]
    fn alloc(&mut self, layout: Layout) -> Option<NonNull<u8>> {
        // SAFETY: no workload asks for zero bytes.
        unsafe { self.0.allocate(layout) }
    }

    #[inline]
    unsafe fn free(&mut self, block: NonNull<u8>, layout: Layout) {
        // SAFETY: the block is from this heap, has that layout, and is not used again.
        unsafe { self.0.deallocate(block.as_ptr(), layout) }
    }

    #[inline]
    unsafe fn resize(
        &mut self,
        block: NonNull<u8>,
        old: Layout,
        new: Layout,
    ) -> Option<NonNull<u8>> {
        // SAFETY: the block is the caller's, who uses only the result if there is one.
        unsafe {
            let stayed = self.0.try_realloc_in_place(block.as_ptr(), old, new.size());
            if stayed { Some(block) } else { relocate(self, block, old, new) }
        }
    }
}

struct Rlsf<const LEVELS: usize, const STEPS: usize>(rlsf::Tlsf<'static, u32, u32, LEVELS, STEPS>);

impl<const LEVELS: usize, const STEPS: usize> Peer for Rlsf<LEVELS, STEPS> {
    unsafe fn on(range: NonNull<[u8]>) -> Self {
        let mut tlsf = rlsf::Tlsf::new();
        // SAFETY: the range is this heap's alone, and outlasts it.
        unsafe { tlsf.insert_free_block_ptr(range) };
        Self(tlsf)
    }
}

impl<const LEVELS: usize, const STEPS: usize> Heap for Rlsf<LEVELS, STEPS> {
    #[inline]
    fn alloc(&mut self, layout: Layout) -> Option<NonNull<u8>> {
        self.0.allocate(layout)
    }

    #[inline]
    unsafe fn free(&mut self, block: NonNull<u8>, layout: Layout) {
        // SAFETY: the block is from this heap, has that layout, and is not used again.
        unsafe { self.0.deallocate(block, layout.align()) }
    }

    #[inline]
    unsafe fn resize(&mut self, block: NonNull<u8>, _: Layout, new: Layout) -> Option<NonNull<u8>> {
        // SAFETY: the block is the caller's, who uses only the result if there is one.
        unsafe { self.0.reallocate(block, new) }
    }
}

struct LinkedList(linked_list_allocator::Heap);

impl Peer for LinkedList {
    unsafe fn on(range: NonNull<[u8]>) -> Self {
        // SAFETY: the range is this heap's alone, and outlasts it.
        Self(unsafe { linked_list_allocator::Heap::new(range.as_ptr().cast(), range.len()) })
    }
}

impl Heap for LinkedList {
    #[inline]
    fn alloc(&mut self, layout: Layout) -> Option<NonNull<u8>> {
        self.0.allocate_first_fit(layout).ok()
    }

    #[inline]
    unsafe fn free(&mut self, block: NonNull<u8>, layout: Layout) {
        // SAFETY: the block is from this heap, has that layout, and is not used again.
        unsafe { self.0.deallocate(block, layout) }
    }
}

struct Buddy<const ORDERS: usize>(buddy_system_allocator::Heap<ORDERS>);

impl<const ORDERS: usize> Peer for Buddy<ORDERS> {
    unsafe fn on(range: NonNull<[u8]>) -> Self {
        let mut buddy = buddy_system_allocator::Heap::new();
        // A large range ends in one free block of each small size, so that a lone object is not
        // split off and merged back at every call.
        let len = if range.len() > 1 << 20 { (range.len() & !4095) - 8 } else { range.len() };
        // SAFETY: the range is this heap's alone, and outlasts it. This heap makes pointers from plain addresses.
        unsafe { buddy.init(range.as_ptr().expose_provenance(), len) };
        Self(buddy)
    }
}

impl<const ORDERS: usize> Heap for Buddy<ORDERS> {
    #[inline]
    fn alloc(&mut self, layout: Layout) -> Option<NonNull<u8>> {
        self.0.alloc(layout).ok()
    }

    #[inline]
    unsafe fn free(&mut self, block: NonNull<u8>, layout: Layout) {
        // SAFETY: the block is from this heap, has that layout, and is not used again.
        unsafe { self.0.dealloc(block, layout) }
    }
}

/// Gives dlmalloc the whole range the first time that it asks for memory.
struct WholeRange(Cell<Option<NonNull<[u8]>>>);

// SAFETY: the range belongs to the heap, not to a thread.
unsafe impl Send for WholeRange {}

// SAFETY: the range is handed out once, and never moved or taken back.
unsafe impl dlmalloc::Allocator for WholeRange {
    fn alloc(&self, size: usize) -> (*mut u8, usize, u32) {
        let range = self.0.take().filter(|range| range.len() >= size);
        range.map_or((ptr::null_mut(), 0, 0), |range| (range.as_ptr().cast(), range.len() & !15, 0))
    }

    fn remap(&self, _: *mut u8, _: usize, _: usize, _: bool) -> *mut u8 {
        ptr::null_mut()
    }

    fn free_part(&self, _: *mut u8, _: usize, _: usize) -> bool {
        false
    }

    fn free(&self, _: *mut u8, _: usize) -> bool {
        false
    }

    fn can_release_part(&self, _: u32) -> bool {
        false
    }

    fn allocates_zeros(&self) -> bool {
        false
    }

    fn page_size(&self) -> usize {
        4096
    }
}

struct Dlmalloc(dlmalloc::Dlmalloc<WholeRange>);

impl Peer for Dlmalloc {
    unsafe fn on(range: NonNull<[u8]>) -> Self {
        let mut heap = dlmalloc::Dlmalloc::new_with_allocator(WholeRange(Cell::new(Some(range))));
        // By default it asks for 64 KiB at least, and looks for memory to release now and then.
        heap.set_granularity(4096);
        heap.set_max_release_check_rate(usize::MAX);
        Self(heap)
    }
}

// The C-style calls skip a check of the size.
impl Heap for Dlmalloc {
    #[inline]
    fn alloc(&mut self, layout: Layout) -> Option<NonNull<u8>> {
        // SAFETY: the heap has not moved since its first call, as it stays in its box.
        NonNull::new(unsafe { self.0.malloc(layout.size(), layout.align()) })
    }

    #[inline]
    unsafe fn free(&mut self, block: NonNull<u8>, _: Layout) {
        // SAFETY: the block is from this heap, has that layout, and is not used again.
        unsafe { self.0.c_free(block.as_ptr()) }
    }

    #[inline]
    unsafe fn resize(
        &mut self,
        block: NonNull<u8>,
        old: Layout,
        new: Layout,
    ) -> Option<NonNull<u8>> {
        // SAFETY: the block is the caller's, who uses only the result if there is one.
        NonNull::new(unsafe { self.0.realloc(block.as_ptr(), old.size(), old.align(), new.size()) })
    }
}

/// A reference only: it needs an operating system and takes what memory it likes.
pub struct Mimalloc;

impl Heap for Mimalloc {
    #[inline]
    fn alloc(&mut self, layout: Layout) -> Option<NonNull<u8>> {
        // SAFETY: no workload asks for zero bytes.
        NonNull::new(unsafe { mimalloc::MiMalloc.alloc(layout) })
    }

    #[inline]
    unsafe fn free(&mut self, block: NonNull<u8>, layout: Layout) {
        // SAFETY: the block is from this heap, has that layout, and is not used again.
        unsafe { mimalloc::MiMalloc.dealloc(block.as_ptr(), layout) }
    }

    #[inline]
    unsafe fn resize(
        &mut self,
        block: NonNull<u8>,
        old: Layout,
        new: Layout,
    ) -> Option<NonNull<u8>> {
        // SAFETY: the block is the caller's, who uses only the result if there is one.
        NonNull::new(unsafe { mimalloc::MiMalloc.realloc(block.as_ptr(), old, new.size()) })
    }

    fn needs_emptying(&self) -> bool {
        true
    }
}
