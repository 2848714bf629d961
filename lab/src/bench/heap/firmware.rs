//! Framewright's firmware heap, in the form that has no lock.

use std::alloc::Layout;
use std::ptr::NonNull;

use framewright::arena::Arena;

use super::{Heap, less};
use crate::bench::timing::Stop;

impl Heap for Arena<'static> {
    fn alloc(&mut self, layout: Layout) -> Option<NonNull<u8>> {
        self.alloc(layout).ok().map(NonNull::cast)
    }

    unsafe fn free(&mut self, block: NonNull<u8>, layout: Layout) {
        // SAFETY: the block is from this heap, has that layout, and is not used again. A refusal is counted, and `check` looks at the count.
        let _ = unsafe { Arena::free(self, block, layout) };
    }

    unsafe fn resize(
        &mut self,
        block: NonNull<u8>,
        old: Layout,
        new: Layout,
    ) -> Option<NonNull<u8>> {
        // SAFETY: the block is the caller's, who uses only the result if there is one.
        unsafe { Arena::resize(self, block, old, new.size()) }.ok().map(NonNull::cast)
    }

    fn check(&mut self) -> Result<(), Stop> {
        self.validate().map_err(Stop::broken)?;
        if self.stats().misuses > 0 { Err(Stop::broken("a free was refused")) } else { Ok(()) }
    }
}

/// # Safety
///
/// As for any [`Start`](super::Start).
pub unsafe fn start(range: NonNull<[u8]>, _: usize) -> Result<Vec<Box<dyn Heap>>, Stop> {
    let range = less::<Arena<'_>>(range);
    // SAFETY: the range is this heap's alone, and outlasts it.
    let arena = unsafe { Arena::from_raw(range.as_ptr().cast(), range.len()) };
    Ok(vec![Box::new(arena.map_err(Stop::broken)?)])
}
