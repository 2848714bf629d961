//! A value of the kernel's own type for each frame, in a radix tree that is indexed by frame number.
//!
//! ```text
//! roots[0] ── leaf 0
//! roots[1] ── directory ── leaves 1 to 511
//! roots[2] ── directory ── directories ── leaves 512 and up ...
//! ```
//!
//! A leaf and a directory are one frame each. Each number of levels has its own root, so low
//! addresses take few steps and the tree never has to grow taller. A link is written once, and stays
//! until the whole table is dropped; that is why a reader needs no lock.

use core::fmt;
use core::marker::PhantomData;
use core::ptr::{self, NonNull};
use core::sync::atomic::{AtomicPtr, AtomicUsize, Ordering};

use crate::platform::{Native, Platform};
use crate::sync::Lock;
use crate::{AllocError, Bytes, Frames, PhysAddr, PhysRange, Request};

/// To a directory, which is a frame full of links, or to a leaf; or null.
type Link = AtomicPtr<u8>;

struct Linked<T> {
    frames: u64,
    /// Makes an entry, once all RAM is to have them.
    default: Option<fn() -> T>,
}

/// The entry of a frame, in a table whose entries are that many values each.
#[derive(Clone, Copy)]
struct Place {
    address: PhysAddr,
    each: usize,
}

/// Enough for 58 bits of frame number, in the smallest directories.
const ROOTS: usize = 21;

/// One `T` for each frame of RAM, like Linux's `struct page`: a reverse mapping, an age, an owner.
///
/// An entry starts as `T::default()`, never moves, and is only ever lent as `&T`. So what changes in
/// it is an atomic or has a lock, and any CPU or handler may reach any entry at any time. The
/// allocator never looks at an entry: it keeps its value when its frame is freed.
///
/// Entries are made a frameful at a time, so holes in RAM cost nothing. `T` is from one byte up to one
/// frame in size.
///
/// ```
/// use core::sync::atomic::{AtomicU64, Ordering::Relaxed};
/// use framewright::platform::Hosted;
/// use framewright::{Config, FrameData, Frames, MIB, PhysRange, map::Region};
///
/// #[derive(Default)]
/// struct Page {
///     mapped_at: AtomicU64,
/// }
///
/// static FRAMES: Frames<Hosted> = Frames::new();
/// static PAGES: FrameData<Page, Hosted> = FrameData::new(&FRAMES);
///
/// # let ram = unsafe { std::alloc::alloc(std::alloc::Layout::from_size_align(8 << 20, 4096)?) };
/// // SAFETY: `ram` is 8 MiB that nothing else uses.
/// unsafe { FRAMES.init(&mut [Region::usable(PhysRange::at(0, 8 * MIB))], Config::new(ram)) }?;
/// PAGES.cover_ram()?;
///
/// let frame = FRAMES.alloc()?;
/// PAGES.get(frame.start()).unwrap().mapped_at.store(0x40_0000, Relaxed);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// A type that cannot be shared keeps the table from being shared:
///
/// ```compile_fail,E0277
/// # use framewright::{FrameData, Frames, platform::Hosted};
/// # static FRAMES: Frames<Hosted> = Frames::new();
/// static PAGES: FrameData<core::cell::Cell<u64>, Hosted> = FrameData::new(&FRAMES);
/// ```
pub struct FrameData<'a, T, P: Platform = Native> {
    frames: &'a Frames<P>,
    roots: [Link; ROOTS],
    /// Held to write a link.
    linked: Lock<Linked<T>, P>,
    /// Invariant, since entries are made through a shared reference.
    entries: PhantomData<*mut T>,
}

// SAFETY: the table owns its entries, and shares the frames.
unsafe impl<T: Send, P: Platform + Sync> Send for FrameData<'_, T, P> {}
// SAFETY: any CPU may make entries, which another drops, and all may borrow them.
unsafe impl<T: Send + Sync, P: Platform + Sync> Sync for FrameData<'_, T, P> {}

impl<'a, T, P: Platform> FrameData<'a, T, P> {
    const ENTRIES: usize = {
        let fits = size_of::<T>() > 0 && size_of::<T>() <= P::FRAME_SIZE;
        assert!(fits, "an entry must be from one byte up to one frame in size");
        P::FRAME_SIZE / size_of::<T>()
    };
    const LINKS: usize = P::FRAME_SIZE / size_of::<Link>();
    const LINK_BITS: u32 = Self::LINKS.ilog2();

    /// A table with no entries, which holds no memory. Takes constant time, in any context.
    #[must_use]
    pub const fn new(frames: &'a Frames<P>) -> Self {
        let roots = [const { Link::new(ptr::null_mut()) }; ROOTS];
        Self {
            frames,
            roots,
            linked: Lock::new(Linked { frames: 0, default: None }),
            entries: PhantomData,
        }
    }

    /// The entry of the frame that holds `address`; `None` if it has not been made.
    ///
    /// Takes constant time and no lock, in any context: with entries of 8 bytes, three loads for an
    /// address below 512 GiB. The first call for RAM that was [added](Frames::add) after
    /// [`cover_ram`](Self::cover_ram) makes its entry, if there is a mapped frame to be had without reclaiming.
    /// So a call for RAM that has no entry takes a lock, and is for where a request may be made: not an NMI, or a hook.
    #[inline]
    #[must_use]
    pub fn get(&self, address: impl Into<PhysAddr>) -> Option<&T> {
        // SAFETY: an entry is initialised, and stays as long as `self`.
        self.find(Place { address: address.into(), each: 1 }).map(|it| unsafe { it.as_ref() })
    }

    #[inline]
    fn find(&self, place: Place) -> Option<NonNull<T>> {
        self.walk(place, |_, _| Err(())).ok().or_else(|| self.cover_added(place))
    }

    #[cold]
    fn cover_added(&self, place: Place) -> Option<NonNull<T>> {
        self.frames.manages(PhysRange::at(place.address, 1)).then_some(())?;
        let default = self.linked.with(|it| it.default)?;
        self.insert(place, self.frames.request(1).no_wait().critical(), default).ok()
    }

    fn insert(
        &self,
        place: Place,
        request: Request<'_, '_, P>,
        default: fn() -> T,
    ) -> Result<NonNull<T>, AllocError> {
        self.walk(place, |link, levels| self.fill(link, levels, request, default))
    }

    #[cold]
    fn fill(
        &self,
        link: &Link,
        levels: u32,
        request: Request<'_, '_, P>,
        default: fn() -> T,
    ) -> Result<NonNull<u8>, AllocError> {
        let run = request.zeroed().alloc()?;
        let frame = run.as_ptr().ok_or(AllocError::BadRequest)?.cast::<u8>();
        for index in 0..if levels == 0 { Self::ENTRIES } else { 0 } {
            // SAFETY: inside the frame, which is aligned to at least the size of a `T`.
            unsafe { frame.cast::<T>().add(index).write(default()) };
        }
        // From here on `free` gives it back.
        core::mem::forget(run);
        let earlier = self.linked.with(|linked| {
            let earlier = NonNull::new(link.load(Ordering::Relaxed));
            if earlier.is_none() {
                link.store(frame.as_ptr(), Ordering::Release);
                linked.frames += 1;
            }
            earlier
        });
        if earlier.is_some() {
            // SAFETY: another CPU came first, so this frame was never linked.
            unsafe { self.free(frame, levels) };
        }
        Ok(earlier.unwrap_or(frame))
    }

    /// The memory that the table has taken. Takes constant time. An interrupt handler may call it.
    #[must_use]
    pub fn size(&self) -> Bytes {
        self.linked.with(|linked| linked.frames) * Bytes::of(P::FRAME_SIZE)
    }

    /// Follows the links to an entry. `missing` fills a null link, which has that many levels of
    /// directories below it, and returns where it now leads.
    #[inline]
    fn walk<E>(
        &self,
        Place { address, each }: Place,
        missing: impl Fn(&Link, u32) -> Result<NonNull<u8>, E>,
    ) -> Result<NonNull<T>, E> {
        let (frame, in_a_leaf) =
            (address.get() / P::FRAME_SIZE as u64, (Self::ENTRIES / each) as u64);
        let (leaf, index) = (frame / in_a_leaf, (frame % in_a_leaf) as usize * each);
        let mut levels = (u64::BITS - leaf.leading_zeros()).div_ceil(Self::LINK_BITS);
        let mut link = &self.roots[levels as usize];
        loop {
            // Acquire: pairs with the release in `fill`, which follows the writing of the frame.
            let below = NonNull::new(link.load(Ordering::Acquire));
            let below = below.map_or_else(|| missing(link, levels), Ok)?;
            if levels == 0 {
                // SAFETY: a leaf is full of values.
                return Ok(unsafe { below.cast::<T>().add(index) });
            }
            levels -= 1;
            let digit = (leaf >> (levels * Self::LINK_BITS)) as usize % Self::LINKS;
            // SAFETY: a directory is full of links, and stays as long as `self`.
            link = unsafe { below.cast::<Link>().add(digit).as_ref() };
        }
    }

    /// Drops the entries under `frame`, and frees it and the frames below it.
    ///
    /// # Safety
    ///
    /// `frame` is a leaf, or a directory with `levels - 1` more below it, that nothing else reaches.
    unsafe fn free(&self, frame: NonNull<u8>, levels: u32) {
        // SAFETY: nothing else reaches the frame or those below it, and `fill` wrote every entry or link in them. It
        // took each as one frame of this allocator, whose direct map cannot move while it is borrowed.
        unsafe {
            if levels == 0 {
                NonNull::slice_from_raw_parts(frame.cast::<T>(), Self::ENTRIES).drop_in_place();
            } else {
                let links = NonNull::slice_from_raw_parts(frame.cast::<Link>(), Self::LINKS);
                for link in links.as_ref() {
                    if let Some(below) = NonNull::new(link.load(Ordering::Relaxed)) {
                        self.free(below, levels - 1);
                    }
                }
            }
            let address = frame.addr().get().wrapping_sub(self.frames.pages().direct_map().addr());
            let _ = self.frames.free(PhysAddr::from_usize(address), 1);
        }
    }
}

impl<T: Default, P: Platform> FrameData<'_, T, P> {
    /// Gives all RAM its entries, also that which is [reclaimed](Frames::reclaim) or [added](Frames::add) later.
    ///
    /// Takes time in the size of memory, with interrupts unmasked.
    ///
    /// # Errors
    ///
    /// If there is no mapped frame left. The entries made so far stay.
    pub fn cover_ram(&self) -> Result<(), AllocError> {
        self.cover(1)
    }

    fn cover(&self, each: usize) -> Result<(), AllocError> {
        let leaf = (Self::ENTRIES / each) as u64 * P::FRAME_SIZE as u64;
        if !self.frames.pages().is_started() {
            return Err(AllocError::NotStarted);
        }
        self.linked.with(|it| it.default = Some(T::default));
        self.frames.pages().ram().try_for_each(|range| {
            let leaves = range.start().get() / leaf..range.end().get().div_ceil(leaf);
            let mut places = leaves.map(|it| Place { address: PhysAddr::new(it * leaf), each });
            places.try_for_each(|it| self.insert(it, self.frames.request(1), T::default).map(drop))
        })
    }

    /// As [`get`](Self::get), but makes the entry and its neighbours if they are missing. That takes
    /// a few requests for a frame, and no lock is held while `T::default` runs.
    ///
    /// # Errors
    ///
    /// If there is no mapped frame left.
    pub fn get_or_insert(&self, address: impl Into<PhysAddr>) -> Result<&T, AllocError> {
        let place = Place { address: address.into(), each: 1 };
        let entry = self.insert(place, self.frames.request(1), T::default)?;
        // SAFETY: an entry is initialised, and stays as long as `self`.
        Ok(unsafe { entry.as_ref() })
    }
}

impl<T, P: Platform> Drop for FrameData<'_, T, P> {
    fn drop(&mut self) {
        for (levels, root) in (0..).zip(&self.roots) {
            if let Some(frame) = NonNull::new(root.load(Ordering::Relaxed)) {
                // SAFETY: nothing borrows the table any more.
                unsafe { self.free(frame, levels) };
            }
        }
    }
}

impl<T, P: Platform> fmt::Debug for FrameData<'_, T, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FrameData").field("size", &self.size()).finish_non_exhaustive()
    }
}

/// As [`FrameData`], for entries whose size is known only at run time, as those of C code are.
///
/// An entry starts as zeroes. It is aligned to the largest power of two that divides its size, and at least to 8.
pub struct RawFrameData<'a, P: Platform = Native> {
    words: FrameData<'a, u64, P>,
    /// The words of an entry; zero until it has a size. It is written once, under the table's lock.
    each: AtomicUsize,
}

impl<'a, P: Platform> RawFrameData<'a, P> {
    /// A table with no entries, which holds no memory. Takes constant time, in any context.
    #[must_use]
    pub const fn new(frames: &'a Frames<P>) -> Self {
        Self { words: FrameData::new(frames), each: AtomicUsize::new(0) }
    }

    /// As [`FrameData::cover_ram`], with entries of `size` bytes, rounded up to 8.
    ///
    /// # Errors
    ///
    /// Also [`AllocError::BadRequest`] unless the size is from one byte up to one frame, and is that of any earlier call.
    pub fn cover_ram(&self, size: usize) -> Result<(), AllocError> {
        let each = size.div_ceil(size_of::<u64>());
        let is_taken = (1..=P::FRAME_SIZE).contains(&size)
            && self.words.linked.with(|_| {
                let is_free = [0, each].contains(&self.each.load(Ordering::Relaxed));
                is_free.then(|| self.each.store(each, Ordering::Relaxed)).is_some()
            });
        if is_taken { self.words.cover(each) } else { Err(AllocError::BadRequest) }
    }

    /// As [`FrameData::get`]. The entry stays as long as the table, and the caller orders the accesses to it.
    #[must_use]
    pub fn get(&self, address: impl Into<PhysAddr>) -> Option<NonNull<u8>> {
        let each = Some(self.each.load(Ordering::Relaxed)).filter(|&it| it > 0)?;
        self.words.find(Place { address: address.into(), each }).map(NonNull::cast)
    }
}

impl<P: Platform> fmt::Debug for RawFrameData<'_, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RawFrameData").field(&self.words).finish()
    }
}
