//! A bounded stack of free things that one CPU keeps at hand, and the rule by which idle ones decay.
//!
//! ```text
//! bottom          idle           top            limit
//!   | not touched   | used since  |    room      |
//!   | since a tick  | that tick   |              |
//! ```

use core::ptr::NonNull;
use core::slice;

use crate::base::hint::cold_path;

/// The one decay rule: of the things that went unused for a whole tick, this many are given back.
pub(crate) const fn decayed(idle: usize) -> usize {
    idle.div_ceil(2)
}

/// Entries from `bottom` to `top` are written, the oldest first, and `bottom <= idle <= top <= limit`.
pub(crate) struct Magazine<T> {
    top: NonNull<T>,
    /// The lowest that `top` has been since the last tick. `pop` compares with this in place of `bottom`,
    /// so keeping it costs the usual pop nothing.
    idle: NonNull<T>,
    limit: NonNull<T>,
    bottom: NonNull<T>,
}

// SAFETY: a magazine owns its table.
unsafe impl<T: Send> Send for Magazine<T> {}

impl<T: Copy> Magazine<T> {
    /// Has no room: it is both empty and full.
    pub(crate) const NONE: Self = {
        let none = NonNull::dangling();
        Self { top: none, idle: none, limit: none, bottom: none }
    };

    /// # Safety
    ///
    /// `table` is valid, and is the magazine's own for as long as that is used.
    pub(crate) unsafe fn new(table: NonNull<[T]>) -> Self {
        const { assert!(size_of::<T>() > 0) };
        let bottom = table.cast::<T>();
        // SAFETY: the end of the table is within its allocation.
        Self { top: bottom, idle: bottom, limit: unsafe { bottom.add(table.len()) }, bottom }
    }

    /// The oldest first.
    #[inline]
    pub(crate) fn entries(&self) -> &[T] {
        // SAFETY: those from `bottom` to `top` are written, and the table is the magazine's own.
        unsafe { slice::from_raw_parts(self.bottom.as_ptr(), self.len()) }
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.height(self.top)
    }

    #[inline]
    pub(crate) fn capacity(&self) -> usize {
        self.height(self.limit)
    }

    /// How many entries move in one refill or flush: half, so that the next one is as far off as can be.
    #[inline]
    pub(crate) fn batch(&self) -> usize {
        self.capacity().div_ceil(2)
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.top == self.bottom
    }

    #[inline]
    pub(crate) fn is_full(&self) -> bool {
        self.top == self.limit
    }

    /// Takes the newest entry.
    #[inline]
    pub(crate) fn pop(&mut self) -> Option<T> {
        // SAFETY: both pointers move down only while they are above `bottom`, onto a written entry.
        unsafe {
            if self.top == self.idle {
                cold_path();
                if self.is_empty() {
                    return None;
                }
                self.idle = self.idle.sub(1);
            }
            self.top = self.top.sub(1);
            Some(self.top.read())
        }
    }

    /// Adds an entry. `false` if there is no room.
    #[inline]
    #[must_use]
    pub(crate) fn push(&mut self, entry: T) -> bool {
        let top = self.top;
        if top == self.limit {
            return false;
        }
        // SAFETY: there is room.
        unsafe {
            top.write(entry);
            self.top = top.add(1);
        }
        true
    }

    /// Forgets the oldest `count` entries, or all if there are fewer. The caller has given them back.
    #[inline]
    pub(crate) fn remove_oldest(&mut self, count: usize) {
        let (count, len) = (count.min(self.len()), self.len());
        let idle = self.height(self.idle).saturating_sub(count);
        // SAFETY: there are at least `count` entries, so all of these places are among them.
        unsafe {
            self.bottom.add(count).copy_to(self.bottom, len - count);
            (self.top, self.idle) = (self.top.sub(count), self.bottom.add(idle));
        }
    }

    /// Lets a tick pass. Returns how many of the oldest entries should be given back.
    pub(crate) fn tick(&mut self) -> usize {
        let idle = self.height(self.idle);
        self.idle = self.top;
        decayed(idle)
    }

    #[inline]
    fn height(&self, place: NonNull<T>) -> usize {
        (place.addr().get() - self.bottom.addr().get()) / size_of::<T>()
    }
}
