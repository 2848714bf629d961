//! Framewright's kernel heap, with default settings and through `GlobalAlloc`. Its frame
//! descriptors come out of the range.

use std::alloc::{GlobalAlloc, Layout};
use std::ptr::NonNull;
use std::sync::Arc;

use framewright::platform::Platform;
use framewright::{Config, Memory, PhysRange, map::Region};

use super::{Heap, less};
use crate::bench::frames;
use crate::bench::timing::Stop;
use crate::cpu::{Shared, Single};

macro_rules! forms {
    ($($form:ty),*) => {$(
        impl Heap for $form {
            fn alloc(&mut self, layout: Layout) -> Option<NonNull<u8>> {
                // SAFETY: no workload asks for zero bytes.
                NonNull::new(unsafe { <Memory<_> as GlobalAlloc>::alloc(self, layout) })
            }

            unsafe fn free(&mut self, block: NonNull<u8>, layout: Layout) {
                // SAFETY: the block is from this heap, has that layout, and is not used again.
                unsafe { self.dealloc(block.as_ptr(), layout) }
            }

            unsafe fn resize(
                &mut self,
                block: NonNull<u8>,
                old: Layout,
                new: Layout,
            ) -> Option<NonNull<u8>> {
                // SAFETY: the block is the caller's, who uses only the result if there is one.
                NonNull::new(unsafe { self.realloc(block.as_ptr(), old, new.size()) })
            }

            fn check(&mut self) -> Result<(), Stop> {
                check(self)
            }
        }
    )*};
}
forms!(Memory<Single>, Arc<Memory<Shared>>);

/// Fails if an invariant does not hold, or if a free was refused.
pub fn check<P: Platform>(memory: &Memory<P>) -> Result<(), Stop> {
    memory.validate().map_err(Stop::broken)?;
    frames::ours::no_misuse(memory.frames())
}

/// # Safety
///
/// As for any [`Start`](super::Start).
pub unsafe fn init<P: Platform>(
    memory: &Memory<P>,
    range: NonNull<[u8]>,
    cpus: usize,
) -> Result<(), Stop> {
    let range = less::<Memory<P>>(range);
    let regions = &mut [Region::usable(PhysRange::at(0, range.len() as u64))];
    let config = Config::new(range.as_ptr().cast()).cpus(cpus);
    // SAFETY: the range is this heap's alone, and outlasts it.
    unsafe { memory.init(regions, config) }.map_err(Stop::broken)
}

/// # Safety
///
/// As for any [`Start`](super::Start).
pub unsafe fn single(range: NonNull<[u8]>, _: usize) -> Result<Vec<Box<dyn Heap>>, Stop> {
    let memory = Box::new(Memory::<Single>::new());
    // SAFETY: the range is this heap's alone, and outlasts it.
    unsafe { init(&memory, range, 1) }?;
    Ok(vec![memory])
}

/// # Safety
///
/// As for any [`Start`](super::Start).
pub unsafe fn shared(range: NonNull<[u8]>, threads: usize) -> Result<Vec<Box<dyn Heap>>, Stop> {
    let memory = Arc::new(Memory::<Shared>::new());
    // SAFETY: the range is this heap's alone, and outlasts it.
    unsafe { init(&memory, range, threads) }?;
    Ok((0..threads).map(|_| Box::new(Arc::clone(&memory)) as _).collect())
}

/// The thread-safe form through the calls for C.
struct ForC(Memory<Shared>);

impl Heap for ForC {
    fn alloc(&mut self, layout: Layout) -> Option<NonNull<u8>> {
        let (size, align) = (layout.size(), layout.align());
        let block =
            if align <= 16 { self.0.c_malloc(size) } else { self.0.c_aligned_alloc(align, size) };
        NonNull::new(block.cast())
    }

    unsafe fn free(&mut self, block: NonNull<u8>, _: Layout) {
        // SAFETY: the block is live in this heap, and is not used again.
        unsafe { self.0.c_free(block.as_ptr().cast()) }
    }

    unsafe fn resize(&mut self, block: NonNull<u8>, _: Layout, new: Layout) -> Option<NonNull<u8>> {
        // SAFETY: the block is live in this heap, and is used only through the result.
        NonNull::new(unsafe { self.0.c_realloc(block.as_ptr().cast(), new.size()) }.cast())
    }

    fn check(&mut self) -> Result<(), Stop> {
        check(&self.0)
    }
}

/// # Safety
///
/// As for any [`Start`](super::Start). There is one thread.
pub unsafe fn for_c(range: NonNull<[u8]>, _: usize) -> Result<Vec<Box<dyn Heap>>, Stop> {
    let heap = Box::new(ForC(Memory::new()));
    // SAFETY: the range is this heap's alone.
    unsafe { init(&heap.0, range, 1) }?;
    Ok(vec![heap])
}
