//! Physical memory: frames, runs of them and huge pages.
//!
//! | part | job |
//! |---|---|
//! | `meta` | all raw metadata, behind a safe face |
//! | `zone` | the free memory of one zone: a plain data structure |
//! | `alloc` | the locks, the search, the CPUs' shelves and claims, checked frees and reference counts |
//! | `pressure` | reclaim, reserves, compaction, purging, idle zeroing |
//! | `boot` | plans and carves the metadata of a map, and brings its RAM online |
//! | the files here | the public face, and in `source` the one for slabs and heaps; the slow path and the shrinkers, which both use |
//!
//! Each part imports only from those above it.

mod alloc;
mod annex;
mod batch;
mod boot;
mod claim;
#[cfg(all(test, not(loom)))]
mod damage_tests;
mod error;
mod free;
mod maintain;
mod meta;
mod pressure;
mod request;
mod run;
mod share;
mod shrinker;
mod slow_path;
mod source;
mod start;
mod stats;
mod zone;

use core::{fmt, ptr};

pub use self::alloc::HoldError;
use self::alloc::{Allocator, Zones};
pub(crate) use self::annex::Annex;
pub use self::boot::Config;
use self::boot::Settings;
pub use self::error::{AllocError, ClaimError, InitError};
use self::meta::Owned;
pub use self::meta::{Lifetime, Purpose};
use self::pressure::Pressure;
#[cfg(feature = "stress")]
pub use self::pressure::Stress;
pub use self::pressure::{CompactGoal, Compacted, Move, Purge, ReclaimerError};
pub use self::request::Request;
pub use self::run::{Dma, Run};
pub use self::share::SharedRun;
use self::shrinker::Registry;
pub(crate) use self::shrinker::{ShrinkRequest, Shrinker, ShrinkerKind};
pub(crate) use self::source::{Effort, PageSource};
pub use self::stats::{BlockStats, Fragmentation, FrameStats, ZoneStats};
use crate::PhysAddr;
use crate::base::extent::{Extent, FrameShift};
use crate::platform::{Native, Platform};
use crate::sync::{AtomicU8, AtomicUsize, Lock, Ordering};

/// The frame allocator: a firmware memory map in, frames and runs of frames out.
///
/// On a kernel's platform it is the shared form, made for a `static`. On
/// [`Local`](crate::platform::Local) it is the single-owner form, with the same calls and no lock.
/// It never reads or writes the frames it manages, except to zero them on request, for the
/// `poison` feature, and to count very many holders in frames that it takes for that.
///
/// ```
/// use framewright::platform::Hosted;
/// use framewright::{Config, Frames, KIB, MIB, PhysRange, map::Region};
///
/// static FRAMES: Frames<Hosted> = Frames::new();
///
/// # let layout = std::alloc::Layout::from_size_align(16 << 20, 4096)?;
/// # let direct_map = unsafe { std::alloc::alloc(layout) };
/// let mut map = [Region::usable(PhysRange::at(0, 16 * MIB))];
/// // SAFETY: that RAM is unused, and is mapped at `direct_map`.
/// unsafe { FRAMES.init(&mut map, Config::new(direct_map)) }?;
///
/// let frame = FRAMES.alloc()?; // freed on drop
/// let ring = FRAMES.request(24).align(64 * KIB).below(8 * MIB).zeroed().alloc()?;
/// let huge = FRAMES.request_page(2 * MIB).alloc()?;
/// assert_eq!(huge.start().get() % (2 << 20), 0);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// The single-owner form cannot be shared:
///
/// ```compile_fail,E0277
/// # use framewright::{Frames, platform::{Hosted, Local}};
/// static FRAMES: Frames<Local<Hosted>> = Frames::new();
/// ```
pub struct Frames<P: Platform = Native> {
    allocator: Allocator<P>,
    pressure: Pressure<P>,
    shrinkers: Lock<Registry<P>, P>,
    /// What is needed to add RAM, and whether some call is working with a copy of it.
    growth: Lock<(Settings, bool), P>,
    /// One less than the CPUs that have a cache of their own, or would if memory allowed.
    last_cpu: AtomicUsize,
    /// Not zero once any request has named a purpose.
    has_purposes: AtomicU8,
    /// Not zero once `zero_idle` has been called.
    zeroes_when_idle: AtomicU8,
    annex: Annex,
}

impl<P: Platform> Frames<P> {
    const SHIFT: FrameShift = Zones::<P>::SHIFT;

    /// An allocator with no memory, until [`init`](Self::init). All its bytes are zero, so a
    /// `static` takes no room in the image. Takes constant time, in any context.
    #[must_use]
    pub const fn new() -> Self {
        Self {
            allocator: Allocator::new(),
            pressure: Pressure::new(),
            shrinkers: Lock::new(Registry::EMPTY),
            growth: Lock::new((Settings::NONE, false)),
            last_cpu: AtomicUsize::new(0),
            has_purposes: AtomicU8::new(0),
            zeroes_when_idle: AtomicU8::new(0),
            annex: Annex::new(),
        }
    }

    /// Where `address` is in the direct map; `None` above the mapped ceiling, or before the start.
    ///
    /// Takes constant time. An interrupt handler may call it.
    #[must_use]
    pub fn to_virt(&self, address: PhysAddr) -> Option<ptr::NonNull<u8>> {
        let zones = self.zones_ref();
        let is_mapped = zones.is_started() && Self::SHIFT.floor(address) < zones.ceiling();
        ptr::NonNull::new(zones.origin().wrapping_add(address.get() as usize)).filter(|_| is_mapped)
    }

    #[inline]
    fn zones_ref(&self) -> &Zones<P> {
        self.allocator.zones()
    }

    /// Tells a model that only the first few descriptors of the block at `start` will change.
    #[cfg(all(test, loom))]
    pub(crate) fn model_only_the_start_of(&self, start: PhysAddr) {
        let first = self.zones_ref().record_of(Self::SHIFT.floor(start)).row(0).addr();
        crate::sync::modelled::constant(first + 8..first + 512);
    }

    #[inline]
    fn has_purposes(&self) -> bool {
        self.has_purposes.load(Ordering::Relaxed) != 0
    }

    #[inline]
    fn note_purpose(&self) {
        if !self.has_purposes() {
            self.has_purposes.store(1, Ordering::Relaxed);
        }
    }

    #[inline]
    fn hand_out_as_it_is(&self, run: Owned) -> PhysAddr {
        // SAFETY: nothing is to be zeroed.
        Self::SHIFT.address(unsafe { self.hand_out(run, false) }.start)
    }

    /// Readies a run that has just been allocated, and gives its frames to their holder.
    ///
    /// # Safety
    ///
    /// If it is to be `zeroed`, it is mapped.
    #[inline]
    unsafe fn hand_out(&self, run: Owned, zeroed: bool) -> Extent {
        self.allocator.check_poison(&run);
        let (needs_zeroing, frames) = (zeroed && !run.clean, run.hand_out());
        if needs_zeroing {
            let bytes = self.zones_ref().pointer_to(frames.start);
            // SAFETY: they are mapped, and their holder does not know of them yet.
            unsafe { bytes.write_bytes(0, frames.len() * P::FRAME_SIZE) };
        }
        frames
    }
}

impl<P: Platform> Default for Frames<P> {
    fn default() -> Self {
        Self::new()
    }
}

impl<P: Platform> fmt::Debug for Frames<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Frames").field(&self.stats()).finish()
    }
}
