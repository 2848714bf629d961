//! Physical memory: frames, runs of them and huge pages.
//!
//! ```text
//! request ─ singles ── cpu_cache ─┐              start, survey, site, build: start-up
//!    │   └─ shelves ──┘           │              descriptor, table: the metadata
//! pressure ─ search ─ walk ───── pool ─ broken ─ free_map
//!    │                            │  └─ free_list
//! compact, purge, reserve ────────┘              lend, hoard: for slabs and heaps
//! ```
//!
//! Locks are taken in the order growth, CPU cache, zone; the control lock is a leaf. No two zones'
//! locks are held together, and no callback runs under any lock.

#![allow(dead_code, unused_imports)]

mod bins;
mod broken;
mod build;
mod claim;
mod compact;
mod config;
mod control;
mod cpu_cache;
#[cfg(all(test, not(loom)))]
mod damage_tests;
mod descriptor;
mod error;
mod free_list;
mod free_map;
mod hoard;
mod idle;
mod lend;
mod pool;
mod pressure;
mod promote;
mod purge;
mod release;
mod request;
mod reserve;
mod run;
mod search;
mod shape;
mod share;
mod shelves;
mod singles;
mod site;
mod source;
mod stack;
mod start;
mod stats;
#[cfg(feature = "stress")]
mod stress;
mod survey;
mod table;
mod validate;
mod walk;

use core::marker::PhantomData;
use core::{fmt, iter, ptr};

pub use self::compact::{CompactGoal, Compacted, Move};
pub use self::config::Config;
use self::control::Control;
use self::cpu_cache::CacheSlot;
pub use self::descriptor::Lifetime;
pub(crate) use self::descriptor::{Tag, TagPattern};
pub use self::error::{AllocError, ClaimError, HoldError, InitError, TooManyReclaimers};
pub(crate) use self::hoard::{Errand, Hoard, HoardKind};
pub(crate) use self::lend::{Effort, TagWindow};
pub use self::purge::Purge;
pub use self::request::Request;
pub use self::run::{Dma, Run};
pub use self::share::SharedRun;
#[allow(unused_imports)]
pub(crate) use self::source::{PageSource, ShrinkRequest, Shrinker, ShrinkerKind};
use self::start::Growth;
pub use self::stats::{BlockStats, Fragmentation, FrameStats, ZoneStats};
#[cfg(feature = "stress")]
pub use self::stress::Stress;
use self::table::{Link, Segment, Stretch, Zone};
use crate::PhysAddr;
use crate::extent::{Extent, Frame, Grain};
use crate::platform::Platform;
use crate::sync::{AtomicPtr, AtomicU8, AtomicUsize, Lock, Ordering, Padded};

/// The frame allocator: a firmware memory map in, frames and runs of frames out.
///
/// On a kernel's platform it is the shared form, made for a `static`. On
/// [`Local`](crate::platform::Local) it is the single-owner form, with the same calls and no lock.
/// It never reads or writes the frames it manages, except to zero them on request.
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
pub struct Frames<P: Platform> {
    /// Where physical address 0 is, or would be, in the direct map.
    origin: AtomicPtr<u8>,
    /// The first frame that is not in the direct map.
    ceiling: AtomicUsize,
    /// `cache_mask + 1` of them, or none where memory is too small to hoard.
    caches: Link<CacheSlot>,
    cache_mask: AtomicUsize,
    segments: Link<Segment>,
    /// In order of preference. Set last, so it tells whether the allocator has started.
    zones: Link<Zone>,
    /// The stretch to try first for an address.
    likely: Link<Stretch>,
    hoards: Link<Hoard<P>>,
    /// Copies of what hot paths need from `control`, written under its lock.
    watermark: AtomicUsize,
    alerts: AtomicU8,
    growth: Lock<Growth>,
    control: Padded<Lock<Control>>,
    platform: PhantomData<P>,
}

impl<P: Platform> Frames<P> {
    const GRAIN: Grain = {
        let size = P::FRAME_SIZE;
        assert!(size.is_power_of_two() && size >= 64 && size <= 65536, "unsupported FRAME_SIZE");
        Grain::of(size as u64)
    };

    /// An allocator with no memory, until [`init`](Self::init). All its bytes are zero, so a
    /// `static` takes no room in the image. Takes constant time, in any context.
    #[must_use]
    pub const fn new() -> Self {
        Self {
            origin: AtomicPtr::new(ptr::null_mut()),
            ceiling: AtomicUsize::new(0),
            caches: Link::none(),
            cache_mask: AtomicUsize::new(0),
            segments: Link::none(),
            zones: Link::none(),
            likely: Link::none(),
            hoards: Link::none(),
            watermark: AtomicUsize::new(0),
            alerts: AtomicU8::new(0),
            growth: Lock::new(Growth::new()),
            control: Padded(Lock::new(Control::new())),
            platform: PhantomData,
        }
    }

    /// Where `address` is in the direct map; `None` above the mapped ceiling, or before the start.
    ///
    /// Takes constant time. An interrupt handler may call it.
    #[must_use]
    pub fn to_virt(&self, address: PhysAddr) -> Option<ptr::NonNull<u8>> {
        let mapped = self.is_started() && Self::GRAIN.floor(address) < self.ceiling();
        ptr::NonNull::new(self.in_direct_map(address)).filter(|_| mapped)
    }

    pub(crate) fn is_started(&self) -> bool {
        self.zones.get().is_some()
    }

    /// Written before any link is set, so whoever has found a frame sees it.
    #[inline(always)]
    fn origin(&self) -> *mut u8 {
        self.origin.load(Ordering::Relaxed)
    }

    #[inline(always)]
    fn ceiling(&self) -> Frame {
        // Pairs with the release in `raise_ceiling`, which follows the new page-table entries.
        Frame(self.ceiling.load(Ordering::Acquire) as u64)
    }

    /// Meaningful below the ceiling.
    #[inline(always)]
    fn in_direct_map(&self, address: PhysAddr) -> *mut u8 {
        self.origin().wrapping_add(address.get() as usize)
    }

    #[inline(always)]
    fn to_physical(&self, address: usize) -> PhysAddr {
        PhysAddr::new(address.wrapping_sub(self.origin().addr()) as u64)
    }

    #[inline(always)]
    fn zone_list(&self) -> impl Iterator<Item = &Zone> + Clone {
        iter::successors(self.zones.get(), |zone| zone.next.get())
    }

    #[inline]
    fn segment_list(&self) -> impl Iterator<Item = &Segment> {
        iter::successors(self.segments.get(), |segment| segment.next.get())
    }

    /// The lowest stretch that ends after `frame`.
    #[inline(always)]
    fn stretch_from(&self, frame: Frame) -> Option<&Stretch> {
        self.segments.get()?.stretch_from(frame)
    }

    #[inline(always)]
    fn stretch_at(&self, frame: Frame) -> Option<&Stretch> {
        let holds = |stretch: &&Stretch| stretch.extent.contains(frame);
        self.likely.get().filter(holds).or_else(|| self.stretch_from(frame).filter(holds))
    }

    /// Each part of `extent` that lies in a stretch, in ascending order.
    fn parts(&self, extent: Extent) -> impl Iterator<Item = (&Stretch, Extent)> {
        Segment::parts(self.segments.get(), extent)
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
