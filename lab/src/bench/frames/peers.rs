//! Other frame allocators, each through the quickest calls that it has.

use bitmap_allocator::{BitAlloc, BitAlloc1M};
use free_list::{PAGE_SIZE, PageLayout, PageRange};

use super::{FRAMES, Frame, Frames, Shape};

/// With just enough orders for the range.
pub struct Buddy(buddy_system_allocator::FrameAllocator<21>);

impl Default for Buddy {
    fn default() -> Self {
        let mut buddy = buddy_system_allocator::FrameAllocator::new();
        buddy.insert(0..FRAMES as usize);
        Self(buddy)
    }
}

// A buddy is aligned to its size, so the larger of length and alignment satisfies both.
impl Frames for Buddy {
    #[inline]
    fn alloc(&mut self) -> Option<Frame> {
        self.0.alloc(1).map(|frame| Frame(frame as u32))
    }

    #[inline]
    unsafe fn free(&mut self, frame: Frame) {
        self.0.dealloc(frame.0 as usize, 1);
    }

    #[inline]
    fn alloc_run(&mut self, shape: Shape) -> Option<Frame> {
        self.0.alloc(shape.frames.max(shape.align).into()).map(|frame| Frame(frame as u32))
    }

    #[inline]
    unsafe fn free_run(&mut self, start: Frame, shape: Shape) {
        self.0.dealloc(start.0 as usize, shape.frames.max(shape.align).into());
    }
}

/// The shallowest tree that covers the range.
pub struct Bitmap(BitAlloc1M);

impl Default for Bitmap {
    fn default() -> Self {
        let mut bitmap = BitAlloc1M::DEFAULT;
        bitmap.insert(0..FRAMES as usize);
        Self(bitmap)
    }
}

impl Frames for Bitmap {
    #[inline]
    fn alloc(&mut self) -> Option<Frame> {
        self.0.alloc().map(|frame| Frame(frame as u32))
    }

    #[inline]
    unsafe fn free(&mut self, frame: Frame) {
        self.0.dealloc(frame.0 as usize);
    }

    #[inline]
    fn alloc_run(&mut self, shape: Shape) -> Option<Frame> {
        if shape.frames == 1 && shape.align == 1 {
            return self.alloc();
        }
        let start =
            self.0.alloc_contiguous(None, shape.frames.into(), shape.align.ilog2() as usize);
        start.map(|frame| Frame(frame as u32))
    }

    #[inline]
    unsafe fn free_run(&mut self, start: Frame, shape: Shape) {
        let start = start.0 as usize;
        if shape.frames == 1 {
            self.0.dealloc(start);
        } else {
            self.0.insert(start..start + usize::from(shape.frames));
        }
    }
}

pub struct FreeList(free_list::FreeList<16>);

impl FreeList {
    #[inline]
    fn take(&mut self, frames: usize, align: usize) -> Option<Frame> {
        let layout = PageLayout::from_size_align(frames * PAGE_SIZE, align * PAGE_SIZE).ok()?;
        self.0.allocate(layout).ok().map(|range| Frame((range.start() / PAGE_SIZE) as u32))
    }

    #[inline]
    fn give(&mut self, start: Frame, frames: usize) {
        let range = PageRange::from_start_len(start.0 as usize * PAGE_SIZE, frames * PAGE_SIZE);
        // SAFETY: the list only does arithmetic on these addresses, and nothing uses them.
        unsafe { self.0.deallocate(range.expect("whole pages")) }.expect("the range was in use");
    }
}

impl Default for FreeList {
    fn default() -> Self {
        let mut list = Self(free_list::FreeList::new());
        list.give(Frame(0), FRAMES as usize);
        list
    }
}

impl Frames for FreeList {
    #[inline]
    fn alloc(&mut self) -> Option<Frame> {
        self.take(1, 1)
    }

    #[inline]
    unsafe fn free(&mut self, frame: Frame) {
        self.give(frame, 1);
    }

    #[inline]
    fn alloc_run(&mut self, shape: Shape) -> Option<Frame> {
        self.take(shape.frames.into(), shape.align.into())
    }

    #[inline]
    unsafe fn free_run(&mut self, start: Frame, shape: Shape) {
        self.give(start, shape.frames.into());
    }
}

/// The least that a frame allocator can do: no runs, no merging, no checks.
pub struct Stack(Vec<Frame>);

impl Stack {
    pub fn of(total: u32) -> Self {
        Self((0..total).rev().map(Frame).collect())
    }
}

impl Default for Stack {
    fn default() -> Self {
        Self::of(FRAMES)
    }
}

impl Frames for Stack {
    #[inline]
    fn alloc(&mut self) -> Option<Frame> {
        self.0.pop()
    }

    #[inline]
    unsafe fn free(&mut self, frame: Frame) {
        self.0.push(frame);
    }

    fn alloc_run(&mut self, _: Shape) -> Option<Frame> {
        None
    }

    unsafe fn free_run(&mut self, _: Frame, _: Shape) {}
}
