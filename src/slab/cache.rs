//! Named caches of one type of object.

use core::alloc::Layout;
use core::fmt;
use core::marker::PhantomData;
use core::ptr::NonNull;

use super::raw_cache::RawCache;
use super::{Object, SlabStats, Vacant};
use crate::frames::Frames;
use crate::platform::Platform;
use crate::{Corruption, Misuse, Refused};

/// A named cache of objects of type `T`, of any size and alignment. It needs frames, and no heap.
///
/// On a 64-bit target it has eight shards, which keep CPUs apart and objects on their node. On a 32-bit
/// target it has one, to save RAM.
///
/// ```
/// use framewright::platform::Hosted;
/// use framewright::{Cache, Config, Frames, MIB, PhysRange, map::Region};
///
/// struct Task {
///     id: u32,
/// }
///
/// static FRAMES: Frames<Hosted> = Frames::new();
/// static TASKS: Cache<Task, Hosted> = Cache::new("task", &FRAMES);
///
/// # let ram = unsafe { std::alloc::alloc(std::alloc::Layout::from_size_align(1 << 20, 4096)?) };
/// // SAFETY: `ram` is a mebibyte that nothing else uses.
/// unsafe { FRAMES.init(&mut [Region::usable(PhysRange::at(0, MIB))], Config::new(ram)) }?;
///
/// let task = TASKS.alloc(Task { id: 7 })?;
/// assert_eq!((task.id, TASKS.stats().used), (7, 1));
/// drop(task);
/// assert_eq!(TASKS.stats().used, 0);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// The frames call back into a cache when memory is short, so it must stay where it is for good:
///
/// ```compile_fail,E0597
/// # use framewright::{Cache, Frames, platform::Hosted};
/// static FRAMES: Frames<Hosted> = Frames::new();
/// let cache = Cache::<u64, Hosted>::new("on the stack", &FRAMES);
/// let _ = cache.alloc(1);
/// ```
pub struct Cache<T, P: Platform> {
    raw: RawCache<P>,
    objects: PhantomData<fn(T) -> T>,
}

impl<T, P: Platform> Cache<T, P> {
    /// A cache that holds no memory yet. Its name appears in the statistics.
    ///
    /// Takes constant time, in any context.
    #[must_use]
    pub const fn new(name: &'static str, frames: &'static Frames<P>) -> Self {
        Self { raw: RawCache::new(name, frames, Layout::new::<T>()), objects: PhantomData }
    }

    /// Aligns and pads each object to 64 bytes, so that no two share a cache line.
    ///
    /// Takes constant time, in any context.
    #[must_use]
    pub const fn cache_aligned(mut self) -> Self {
        self.raw.align_to(64);
        self
    }

    /// Moves `value` into the cache.
    ///
    /// Takes constant time, plus a frame request when the cache has to grow. An interrupt handler may
    /// call it.
    ///
    /// # Errors
    /// Gives the value back if memory has run out or the frames have not been started.
    #[inline]
    pub fn alloc(&'static self, value: T) -> Result<Object<T, P>, Refused<T>> {
        match self.reserve() {
            Ok(vacant) => Ok(vacant.write(value)),
            Err(_) => Err(Refused(value)),
        }
    }

    /// Takes a slot with nothing in it, to build an object that is too large for the stack.
    ///
    /// Time and context are as for [`Cache::alloc`].
    ///
    /// # Errors
    /// If memory has run out or the frames have not been started.
    #[inline]
    pub fn reserve(&'static self) -> Result<Vacant<T, P>, Refused<()>> {
        let block = self.raw.alloc().ok_or(Refused(()))?;
        // SAFETY: the block is fresh from this cache, whose slots fit a `T`.
        Ok(unsafe { Vacant::new(block.cast(), &self.raw) })
    }

    /// Takes back an object from [`Object::into_raw`].
    ///
    /// Takes constant time. An interrupt handler may call it.
    ///
    /// # Errors
    /// If no live object of this cache starts there. The misuse is also counted and passed to the
    /// hook.
    ///
    /// # Safety
    /// The pointer came from [`Object::into_raw`], and nothing else owns or borrows the object.
    pub unsafe fn object_from_raw(
        &'static self,
        pointer: NonNull<T>,
    ) -> Result<Object<T, P>, Misuse> {
        let address = pointer.addr().get();
        // SAFETY: the object is live, so its slab stays.
        if let Err(kind) = unsafe { self.raw.find(address) } {
            let misuse = kind.at(address as u64);
            self.raw.frames.report(misuse);
            return Err(misuse);
        }
        // SAFETY: the slot is this cache's, and the caller passes on the `T` in it.
        Ok(unsafe { Vacant::new(pointer, &self.raw).assume_init() })
    }

    /// This cache's figures. Takes constant time. An interrupt handler may call it.
    #[must_use]
    pub fn stats(&self) -> SlabStats {
        self.raw.stats()
    }
}

impl<T, P: Platform> fmt::Debug for Cache<T, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Cache").field(&self.stats()).finish()
    }
}

impl<P: Platform> Frames<P> {
    /// The figures of every [`Cache`] that has been used with these frames.
    ///
    /// Each step takes constant time and allocates nothing. An interrupt handler may call it.
    pub fn caches(&self) -> impl Iterator<Item = SlabStats> {
        RawCache::all(self).map(RawCache::stats)
    }

    pub(crate) fn validate_caches(&self) -> Result<(), Corruption> {
        RawCache::all(self).try_for_each(RawCache::validate)
    }
}
