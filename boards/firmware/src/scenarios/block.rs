//! Blocks that hold a pattern, so that an overlap or a bad copy shows.

use core::alloc::{GlobalAlloc, Layout};
use core::ptr::NonNull;

use defmt::unwrap;

pub fn layout(size: usize, align: usize) -> Layout {
    unwrap!(Layout::from_size_align(size, align).ok())
}

/// A live block, which is checked and freed when dropped.
pub struct Block<'a> {
    heap: &'a dyn GlobalAlloc,
    start: NonNull<u8>,
    layout: Layout,
    seed: u8,
}

impl<'a> Block<'a> {
    pub fn new(heap: &'a dyn GlobalAlloc, size: usize, align: usize, seed: u8) -> Option<Self> {
        let layout = layout(size, align);
        // SAFETY: no scenario asks for 0 bytes.
        let start = NonNull::new(unsafe { heap.alloc(layout) })?;
        let block = Self { heap, start, layout, seed };
        block.paint();
        Some(block)
    }

    pub fn as_ptr(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    pub fn address(&self) -> usize {
        self.start.addr().get()
    }

    /// Whether the heap agreed. Either way the contents are checked.
    pub fn resize(&mut self, size: usize) -> bool {
        // SAFETY: the block is live, with this layout.
        let resized = unsafe { self.heap.realloc(self.as_ptr(), self.layout, size) };
        let Some(start) = NonNull::new(resized) else {
            self.check(self.layout.size());
            return false;
        };
        self.start = start;
        self.check(self.layout.size().min(size));
        self.layout = layout(size, self.layout.align());
        self.paint();
        true
    }

    fn byte(&self, index: usize) -> u8 {
        self.seed.wrapping_add(index as u8) ^ (index >> 8) as u8
    }

    fn paint(&self) {
        defmt::assert_eq!(self.address() & (self.layout.align() - 1), 0, "a block is misaligned");
        for index in 0..self.layout.size() {
            // SAFETY: the byte is in the block.
            unsafe { self.start.add(index).write_volatile(self.byte(index)) };
        }
    }

    fn check(&self, len: usize) {
        for index in 0..len {
            // SAFETY: the byte is in the block, and was painted.
            let found = unsafe { self.start.add(index).read_volatile() };
            defmt::assert!(
                found == self.byte(index),
                "{=usize:#x} changed",
                self.address() + index
            );
        }
    }
}

impl Drop for Block<'_> {
    fn drop(&mut self) {
        self.check(self.layout.size());
        // SAFETY: the block is live, with this layout.
        unsafe { self.heap.dealloc(self.as_ptr(), self.layout) }
    }
}

/// All the blocks of one size that a heap has. They are linked through their first words, so they
/// need no table, and are freed when this is dropped.
pub struct Hoard<'a> {
    heap: &'a dyn GlobalAlloc,
    layout: Layout,
    last: *mut u8,
    pub count: usize,
    pub lowest: usize,
    /// The end of the highest block.
    pub highest: usize,
}

impl<'a> Hoard<'a> {
    /// `size` is at least a word.
    pub fn new(heap: &'a dyn GlobalAlloc, size: usize) -> Self {
        let (layout, last) = (layout(size, 4), core::ptr::null_mut());
        let mut hoard = Self { heap, layout, last, count: 0, lowest: usize::MAX, highest: 0 };
        // SAFETY: the size is not 0.
        while let Some(block) = NonNull::new(unsafe { heap.alloc(layout) }) {
            // SAFETY: the block is ours, and has room for the link.
            unsafe {
                block.write_bytes(0xb1, size);
                block.cast().write(hoard.last);
            }
            hoard.last = block.as_ptr();
            hoard.count += 1;
            hoard.lowest = hoard.lowest.min(block.addr().get());
            hoard.highest = hoard.highest.max(block.addr().get() + size);
        }
        hoard
    }
}

impl Drop for Hoard<'_> {
    fn drop(&mut self) {
        for _ in 0..self.count {
            let block = self.last;
            // SAFETY: the chain has `count` live blocks.
            unsafe {
                self.last = block.cast::<*mut u8>().read();
                self.heap.dealloc(block, self.layout);
            }
        }
        defmt::assert!(self.last.is_null(), "the chain of blocks was overwritten");
    }
}
