//! The three keepers of a range, behind the one face that the shadow model drives.

use std::alloc::{GlobalAlloc, Layout};
use std::cell::Cell;
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ptr::NonNull;

use framewright::arena::{Arena, Bank, Chunk, Heap, PoolGuard, Stats};
use framewright::{Corruption, Misuse, ResizeError};

use super::ram::{Ram, aligned};

/// Each method is [`Arena`]'s of that name, with its contract.
#[allow(clippy::missing_safety_doc)]
pub trait Subject {
    fn alloc(&mut self, layout: Layout) -> Option<NonNull<[u8]>>;
    unsafe fn free(&mut self, block: NonNull<u8>, layout: Layout) -> Result<(), Misuse>;
    unsafe fn resize(
        &mut self,
        block: NonNull<u8>,
        layout: Layout,
        size: usize,
        may_move: bool,
    ) -> Result<NonNull<[u8]>, ResizeError>;
    fn usable_size(&self, block: NonNull<u8>) -> Result<usize, Misuse>;
    fn stats(&self) -> Stats;
    fn validate(&self) -> Result<(), Corruption>;
    /// `None` if the keeper does not list them.
    fn chunks(&self) -> Option<Vec<Chunk>>;
    /// If so, the shadow cannot tell where a block will go.
    fn has_red_zones(&self) -> bool {
        false
    }
}

macro_rules! by_the_same_names {
    ($type:ident) => {
        impl Subject for $type<'_> {
            fn alloc(&mut self, layout: Layout) -> Option<NonNull<[u8]>> {
                $type::alloc(self, layout).ok()
            }

            unsafe fn free(&mut self, block: NonNull<u8>, layout: Layout) -> Result<(), Misuse> {
                // SAFETY: the test gives up any live block that begins there.
                unsafe { $type::free(self, block, layout) }
            }

            unsafe fn resize(
                &mut self,
                block: NonNull<u8>,
                layout: Layout,
                size: usize,
                may_move: bool,
            ) -> Result<NonNull<[u8]>, ResizeError> {
                let resize = if may_move { $type::resize } else { $type::resize_in_place };
                // SAFETY: a live block there is the test's, which after a success uses only the result.
                unsafe { resize(self, block, layout, size) }
            }

            fn usable_size(&self, block: NonNull<u8>) -> Result<usize, Misuse> {
                Arena::usable_size(self, block)
            }

            fn stats(&self) -> Stats {
                Arena::stats(self)
            }

            fn validate(&self) -> Result<(), Corruption> {
                Arena::validate(self)
            }

            fn chunks(&self) -> Option<Vec<Chunk>> {
                Some(Arena::chunks(self).collect())
            }
        }
    };
}

by_the_same_names!(Arena);
by_the_same_names!(PoolGuard);

thread_local! {
    static HEARD: Cell<Option<Misuse>> = const { Cell::new(None) };
}

/// A [`Heap`], used as a global allocator is.
pub struct Firmware<'a> {
    heap: Heap,
    _second_bank: Ram,
    memory: PhantomData<&'a mut [MaybeUninit<u8>]>,
}

impl<'a> Firmware<'a> {
    /// The second bank comes first in the chain, is closed, and lies beyond the reach of any stray free.
    pub fn new(memory: &'a mut [MaybeUninit<u8>], second_bank: bool) -> Self {
        let (heap, ram) = (Heap::new(), Ram::new(4096));
        heap.on_misuse(|misuse| HEARD.set(Some(misuse)));
        // SAFETY: both ranges are this value's for as long as it lives.
        let [first, second] = unsafe {
            let second = Bank::from_raw(ram.start().add(2048).as_ptr(), 128);
            [Bank::from_raw(memory.as_mut_ptr().cast(), memory.len()), second]
        };
        heap.init(first).unwrap();
        if second_bank {
            heap.add(second.on_demand_only().with_rank(0)).unwrap();
        }
        Self { heap, _second_bank: ram, memory: PhantomData }
    }

    fn whole(&self, block: *mut u8) -> Option<NonNull<[u8]>> {
        let block = NonNull::new(block)?;
        Some(NonNull::slice_from_raw_parts(block, self.heap.usable_size(block).unwrap()))
    }
}

/// `GlobalAlloc` takes no empty layout. One byte gets the same block.
fn nonempty(layout: Layout) -> Layout {
    aligned(layout.size().max(1), layout.align())
}

impl Subject for Firmware<'_> {
    fn alloc(&mut self, layout: Layout) -> Option<NonNull<[u8]>> {
        // SAFETY: the layout is not empty.
        self.whole(unsafe { self.heap.alloc(nonempty(layout)) })
    }

    unsafe fn free(&mut self, block: NonNull<u8>, layout: Layout) -> Result<(), Misuse> {
        // SAFETY: the test gives up any live block that begins there.
        unsafe { self.heap.dealloc(block.as_ptr(), nonempty(layout)) };
        HEARD.take().map_or(Ok(()), Err)
    }

    unsafe fn resize(
        &mut self,
        block: NonNull<u8>,
        layout: Layout,
        size: usize,
        may_move: bool,
    ) -> Result<NonNull<[u8]>, ResizeError> {
        if !may_move {
            // SAFETY: a live block there is the test's, which after a success uses only the result.
            return unsafe { self.heap.resize_in_place(block, nonempty(layout), size.max(1)) };
        }
        // SAFETY: a live block there is the test's, which after a success uses only the result.
        let moved = unsafe { self.heap.realloc(block.as_ptr(), nonempty(layout), size.max(1)) };
        assert_eq!(HEARD.take(), None);
        self.whole(moved).ok_or(ResizeError::NoRoom)
    }

    fn usable_size(&self, block: NonNull<u8>) -> Result<usize, Misuse> {
        self.heap.usable_size(block)
    }

    /// Those of the whole heap, less the second bank.
    fn stats(&self) -> Stats {
        let mut stats = self.heap.stats();
        if let [second, _] = self.heap.banks().collect::<Vec<_>>()[..] {
            stats.free = stats.free - second.stats.free;
            stats.overhead = stats.overhead - second.stats.overhead;
        }
        stats
    }

    fn validate(&self) -> Result<(), Corruption> {
        self.heap.validate()
    }

    fn chunks(&self) -> Option<Vec<Chunk>> {
        None
    }

    fn has_red_zones(&self) -> bool {
        cfg!(feature = "debug")
    }
}
