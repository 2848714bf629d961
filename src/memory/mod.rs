//! [`Memory`]: the frames and the heap as one value, and the interfaces that programs call it by.
//!
//! `blocks` chooses between the boot heap and the heap, and reports misuse. `GlobalAlloc`,
//! `allocator-api2` and the calls for C are thin layers over it.

#[cfg(any(
    core_allocator,
    feature = "allocator-api2-0_2",
    feature = "allocator-api2-0_3",
    feature = "allocator-api2-0_4"
))]
mod allocator;
mod blocks;
mod c_calls;
#[cfg(feature = "debug")]
mod checked;
mod fallback;
mod global_alloc;
#[cfg(all(test, loom))]
mod models;
mod report;

use core::fmt;
use core::ptr::{self, NonNull};

use fallback::Fallback;
#[cfg(target_has_atomic = "8")]
pub(crate) use fallback::{Look, Scattered};
pub use report::Report;

use crate::Bytes;
use crate::Corruption;
use crate::frames::{Config, Frames, InitError};
use crate::heap::{BootHeap, HeapPlacement, HeapStats, KernelHeap};
use crate::map::Region;
use crate::platform::{Local, Native, Platform};
use crate::slab::{RawCache, SlabStats};
use crate::sync::{AtomicPtr, Ordering};

/// A kernel's whole memory manager: the [`Frames`], and a heap that grows from them and gives them
/// back.
///
/// ```
/// use core::alloc::{GlobalAlloc, Layout};
/// use framewright::platform::Hosted;
/// use framewright::{Config, MIB, Memory, PhysRange, map::Region};
///
/// static MEMORY: Memory<Hosted> = Memory::new(); // A kernel adds `#[global_allocator]`.
///
/// # let ram = unsafe { std::alloc::alloc(Layout::from_size_align(8 << 20, 4096)?) };
/// // SAFETY: `ram` is 8 MiB that nothing else uses.
/// unsafe { MEMORY.init(&mut [Region::usable(PhysRange::at(0, 8 * MIB))], Config::new(ram)) }?;
///
/// let frame = MEMORY.frames().alloc()?;
/// let block = unsafe { MEMORY.alloc(Layout::new::<[u8; 100]>()) };
/// assert!(!block.is_null());
/// assert!((100..=104).contains(&MEMORY.stats().used().get()));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// Until [`init`](Self::init), requests are served from a *boot heap* of `BOOT` bytes inside this
/// value. Those blocks stay valid afterwards, and can be freed or grown.
///
/// # Time and context
///
/// An interrupt handler may allocate, resize and free. Blocks below 32 KiB take bounded
/// time whatever the heap's size, plus a frame request when the heap has to
/// grow. Larger blocks are a frame request. A call on the boot heap takes time in `BOOT`.
///
/// # Resizing
///
/// A shrink never fails, through any interface, unless it also asks for a stricter alignment.
/// The block moves if that frees much and a smaller place is at hand. A block that grows by steps is
/// put where it can go on growing without moving.
///
/// # Misuse
///
/// A double, foreign, interior or wrong-size free or resize is refused, changes nothing, and is
/// counted and passed to the hook of [`Frames::on_misuse`]. With no hook, a call that cannot return
/// the error stops the program: it panics with the kind and the address, and does not unwind. Nor
/// does a panic in the hook unwind out of `GlobalAlloc`.
///
/// # One owner
///
/// `Memory<Local<P>>` takes no lock, and cannot be shared:
///
/// ```compile_fail,E0277
/// # use framewright::{Memory, platform::{Hosted, Local}};
/// static MEMORY: Memory<Local<Hosted>> = Memory::new();
/// ```
///
/// A `Memory` may be moved, which leaves the blocks of its boot heap behind. All others stay valid.
/// A caller of `GlobalAlloc` frees the blocks that it got from the boot heap first.
#[repr(C)]
pub struct Memory<P: Platform = Native, const BOOT: usize = 32768> {
    /// Null until the heap is built.
    heap: AtomicPtr<()>,
    frames: Frames<P>,
    pub(crate) fallback: Fallback,
    #[cfg(feature = "debug")]
    pub(crate) guards: checked::Guards<P>,
    boot: BootHeap<P, BOOT>,
}

impl<P: Platform, const BOOT: usize> Memory<P, BOOT> {
    /// A memory manager that has only its boot heap. As a `static` it takes no room in the image.
    ///
    /// Takes constant time, in any context.
    #[must_use]
    pub const fn new() -> Self {
        Self {
            heap: AtomicPtr::new(ptr::null_mut()),
            frames: Frames::new(),
            fallback: Fallback::new(),
            #[cfg(feature = "debug")]
            guards: checked::Guards::new(),
            boot: BootHeap::new(),
        }
    }

    /// Starts the frames on a firmware map, and the heap on the frames.
    ///
    /// Takes the time of [`Frames::init`], plus a little for each CPU and node. Not for an interrupt
    /// handler.
    ///
    /// # Errors
    ///
    /// Those of [`Frames::init`]. Also [`InitError::MetadataDoesNotFit`] if the frames started but have
    /// no mapped run for the heap's tables, about 12 KiB at the least. Then the frames stay usable,
    /// and the boot heap goes on serving requests.
    ///
    /// # Safety
    ///
    /// As for [`Frames::init`], except that `regions` must not lie in the usable RAM: the heap's tables
    /// may go anywhere. The boot heap can hold a copy.
    pub unsafe fn init(&self, regions: &mut [Region], config: Config) -> Result<(), InitError> {
        // SAFETY: the usable RAM is unused and mapped, and the map lies outside it.
        unsafe { self.frames.init(regions, config) }?;
        // SAFETY: they have just started.
        unsafe { self.place_heap() }
    }

    /// Not inlined, so that its locals are not on the stack while the frames start.
    ///
    /// # Safety
    /// The caller has just started the frames.
    #[inline(never)]
    unsafe fn place_heap(&self) -> Result<(), InitError> {
        let placement = HeapPlacement::alloc::<P, P>(self.frames.pages()).map_err(|needed| {
            let largest = self.frames.fragmentation().largest_run;
            // Typed caches will work, and a free of a boot block looks in their table.
            crate::slab::Supply::of(self.frames.pages()).admit(self.boot.ends());
            InitError::MetadataDoesNotFit {
                needed,
                available: largest.get() * Bytes::from_usize(P::FRAME_SIZE),
            }
        })?;
        // SAFETY: just taken from these frames.
        unsafe { self.start_heap(placement) };
        Ok(())
    }

    /// Takes over single-owner frames, as [`Frames::adopt`] does, and starts the heap on them.
    ///
    /// Time and context are as for [`Memory::init`].
    ///
    /// # Errors
    ///
    /// Gives the frames back if they have not been started, if they have no mapped run for the heap's
    /// tables, or if this `Memory` has been started already.
    #[allow(clippy::result_large_err)] // Before start-up there is no heap to box them in.
    pub fn adopt(&self, frames: Frames<Local<P>>) -> Result<(), Frames<Local<P>>> {
        // SAFETY: if they are adopted, `frames` are dropped without another use.
        if unsafe { self.take_over(&frames) } { Ok(()) } else { Err(frames) }
    }

    /// # Safety
    /// As for `Frames::take_over`.
    unsafe fn take_over(&self, frames: &Frames<Local<P>>) -> bool {
        let Ok(placement) = HeapPlacement::alloc::<P, _>(frames.pages()) else { return false };
        // SAFETY: `frames` are not used once adopted. The placement goes to the frames that adopted its own, or back.
        unsafe {
            let adopted = self.frames.take_over(frames);
            if adopted {
                self.start_heap(placement)
            } else {
                placement.free(frames.pages())
            }
            adopted
        }
    }

    /// # Safety
    /// `placement` is from this `Memory`'s frames, which the caller has just started.
    unsafe fn start_heap(&self, placement: HeapPlacement) {
        // SAFETY: the placement is from these frames, and `self` only ever passes the heap its own frames.
        let heap = unsafe { placement.build(self.frames.pages(), self.boot.ends()) };
        // Pairs with the load in `heap`.
        self.heap.store(heap.as_ptr(), Ordering::Release);
    }

    #[inline]
    fn heap(&self) -> Option<KernelHeap<'_, P>> {
        // Pairs with the store in `start_heap`.
        let state = NonNull::new(self.heap.load(Ordering::Acquire))?;
        // SAFETY: a heap is published only when it has been built on these frames.
        Some(unsafe { KernelHeap::at(state, self.frames.pages()) })
    }

    /// The frames under the heap: for pages, for typed caches, and for the hooks, draining and decay
    /// that all layers share. Start them through [`Memory::init`], or there will be no heap.
    ///
    /// Takes constant time, in any context.
    #[must_use]
    pub const fn frames(&self) -> &Frames<P> {
        &self.frames
    }

    /// The heap's figures. They are exact while no other CPU is using it.
    ///
    /// Takes time in the number of slabs and of CPUs, in short steps, and allocates nothing. An interrupt handler may
    /// call it.
    #[must_use]
    pub fn stats(&self) -> HeapStats {
        let heap = self.heap().map(KernelHeap::stats).unwrap_or_default();
        HeapStats { boot: self.boot.stats().0, ..heap }
    }

    /// The most that [`HeapStats::used`] has been, since the start or [`reset_peak`](Self::reset_peak).
    ///
    /// Memory is counted as it enters a CPU's cache, so that the fast paths write nothing shared. So this
    /// is never below the true peak. It is above it by at most [`HeapStats::cache_capacity`], plus
    /// half of the slots in its slabs and the boot heap's own peak. Takes constant time. An interrupt handler may call it.
    #[must_use]
    pub fn peak(&self) -> Bytes {
        Bytes::from_usize(self.heap().map_or(0, |it| it.counter().peak.get())) + self.boot.stats().1
    }

    /// Starts [`peak`](Self::peak) again from the present use.
    ///
    /// Takes constant time. An interrupt handler may call it.
    pub fn reset_peak(&self) {
        self.boot.reset_peak();
        self.heap().inspect(|heap| heap.counter().reset());
    }

    /// The figures of each size class, the smallest first; none before start-up.
    ///
    /// Time and context are as for [`Memory::stats`].
    pub fn classes(&self) -> impl Iterator<Item = SlabStats> {
        self.heap().into_iter().flat_map(KernelHeap::classes)
    }

    /// Tables of the zones, the heap's tiers, the size classes and the typed caches, for printing.
    ///
    /// The figures are read as it is printed, with no lock held while the output is written. Time and
    /// context are as for [`Memory::stats`], and once a request has named a purpose, as for
    /// [`Frames::purposes`].
    pub fn report(&self) -> Report<'_, P, BOOT> {
        Report::new(self)
    }

    /// Checks the records of the frames, the heap and the typed caches against each other.
    ///
    /// Takes time in the size of memory, with interrupts masked for long stretches: it is for tests
    /// and for hunting a stray write, not for an interrupt handler.
    ///
    /// # Errors
    ///
    /// The first contradiction found.
    pub fn validate(&self) -> Result<(), Corruption> {
        #[cfg(feature = "debug")]
        crate::debug::Inspect::check_blocks(self).map_err(Corruption::from)?;
        self.frames.validate()?;
        RawCache::map_all(self.frames.pages(), RawCache::validate).try_for_each(|it| it)?;
        self.heap().map_or(Ok(()), KernelHeap::validate)
    }
}

impl<P: Platform, const BOOT: usize> Default for Memory<P, BOOT> {
    fn default() -> Self {
        Self::new()
    }
}

impl<P: Platform, const BOOT: usize> fmt::Debug for Memory<P, BOOT> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Memory").field("frames", &self.frames).field("heap", &self.stats()).finish()
    }
}
