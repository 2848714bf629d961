//! Cuts the heap's own tables out of the frames that it takes at start-up.

use core::ptr::NonNull;
use core::slice;

/// Every table starts on a cache line of its own, so that two CPUs' tables share none.
const ALIGN: usize = if cfg!(target_pointer_width = "64") { 128 } else { 16 };

/// The unused rest of a range that lasts as long as the heap.
pub(crate) struct Carver {
    next: NonNull<u8>,
    left: usize,
}

impl Carver {
    pub(crate) const ALIGN: usize = ALIGN;

    /// # Safety
    /// The range is aligned to [`Carver::ALIGN`] and is the carver's own. Whatever is cut from it is
    /// not used after the range is gone, whatever its lifetime says.
    pub(crate) unsafe fn new(start: NonNull<u8>, size: usize) -> Self {
        Self { next: start, left: size }
    }

    /// Bytes that a table of `count` entries takes.
    pub(crate) const fn room<T>(count: usize) -> usize {
        (count * size_of::<T>()).next_multiple_of(ALIGN)
    }

    pub(crate) fn uninit<T>(&mut self, count: usize) -> NonNull<T> {
        const { assert!(align_of::<T>() <= ALIGN) };
        let (table, room) = (self.next, Self::room::<T>(count));
        assert!(room <= self.left, "the heap's tables outgrew the room worked out for them");
        // SAFETY: just checked to be inside the range.
        self.next = unsafe { table.add(room) };
        self.left -= room;
        table.cast()
    }

    pub(crate) fn table<T>(
        &mut self,
        count: usize,
        mut entry: impl FnMut(&mut Self) -> T,
    ) -> &'static [T] {
        let table = self.uninit::<T>(count);
        for index in 0..count {
            let entry = entry(self);
            // SAFETY: the table has room for `count` entries.
            unsafe { table.add(index).write(entry) };
        }
        // SAFETY: every entry is written, and the range is never handed out again.
        unsafe { slice::from_raw_parts(table.as_ptr(), count) }
    }
}
