//! Named caches of one type of object.

use core::alloc::Layout;
use core::fmt;
use core::marker::PhantomData;
use core::ptr::NonNull;

use super::raw_cache::RawCache;
use super::{Object, SlabStats, Vacant};
use crate::frames::Frames;
use crate::platform::{Native, Platform};
use crate::{Misuse, Refused};

/// A named cache of objects of type `T`, of any size and alignment. It needs frames, and no heap.
///
/// Once it is in steady use, each busy CPU claims a slab of its own, so that most allocations take no
/// shared lock, and most frees none at all. On a 64-bit target it keeps objects on their NUMA node. For a size that is known only
/// at run time, use a [`RawCache`].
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
pub struct Cache<T, P: Platform = Native> {
    pub(super) raw: RawCache<P>,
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

    /// For a few records that come and go, and must pin no more frames than at first: each slab is as short as
    /// can be, and no CPU claims one.
    #[cfg(target_has_atomic = "8")]
    pub(crate) const fn frugal(mut self) -> Self {
        self.raw.be_frugal();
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

    /// As [`alloc`](Self::alloc), but nothing is drained or reclaimed, and no hook runs.
    #[cfg(target_has_atomic = "8")]
    pub(crate) fn alloc_at_hand(&'static self, value: T) -> Option<Object<T, P>> {
        let block = self.raw.alloc_with(crate::frames::Effort::AtHand)?;
        // SAFETY: the block is fresh from this cache, whose slots fit a `T`.
        Some(unsafe { Vacant::new(block.cast(), &self.raw) }.write(value))
    }

    /// Takes a slot with nothing in it, to build an object that is too large for the stack.
    ///
    /// Time and context are as for [`Cache::alloc`].
    ///
    /// # Errors
    /// If memory has run out or the frames have not been started.
    #[inline]
    pub fn reserve(&'static self) -> Result<Vacant<T, P>, Refused<()>> {
        let block = self.raw.alloc()?;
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
        // SAFETY: the object is live, so its slab stays.
        unsafe { self.raw.check(pointer.addr().get()) }?;
        // SAFETY: the slot is this cache's, and the caller passes on the `T` in it.
        Ok(unsafe { Vacant::new(pointer, &self.raw).assume_init() })
    }

    /// This cache's figures. They are exact while no other CPU is using it.
    ///
    /// Takes time in the number of its slabs and of CPUs, in short steps. An interrupt handler may call it.
    #[must_use]
    pub fn stats(&self) -> SlabStats {
        self.raw.stats()
    }

    /// The most objects that were live at once, since the start or [`reset_peak`](Self::reset_peak).
    ///
    /// A slab's objects are counted as a CPU claims it, and its frees up to half a slab at a time. So this is
    /// never below the true peak, and is above it by at most a slab for each CPU and half of the other slots.
    /// Takes constant time. An interrupt handler may call it.
    #[must_use]
    pub fn peak(&self) -> u64 {
        self.raw.peak()
    }

    /// Starts [`peak`](Self::peak) again from the present use.
    ///
    /// Takes constant time. An interrupt handler may call it.
    pub fn reset_peak(&self) {
        self.raw.reset_peak();
    }
}

impl<T, P: Platform> fmt::Debug for Cache<T, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Cache").field(&self.stats()).finish()
    }
}
