//! The root of the metadata: the zones, the sections, and where the direct map is.

use core::iter;
use core::marker::PhantomData;
use core::ptr::{self, NonNull};

use super::block::GIANT;
use super::index::SectionIndex;
use super::key::ZoneKey;
use super::link::{Link, Moved};
use super::section::Section;
use super::zone::Zone;
use crate::PhysAddr;
use crate::base::carver::{Blank, Carver};
use crate::base::extent::{Extent, Frame, FrameShift};
use crate::map::Awaits;
use crate::platform::Platform;
use crate::sync::{AtomicPtr, AtomicU8, AtomicUsize, Ordering, compare_and_swap};

/// RAM that has descriptors, but is not usable until the kernel reclaims it.
struct Dormant {
    next: Link<Self>,
    extent: Extent,
    /// The bits of `Awaits`.
    awaits: AtomicU8,
}

/// `L` is the free lists of each zone, which the layer above defines.
#[repr(C)]
pub(crate) struct Metadata<L, P> {
    /// Where physical address 0 is, or would be, in the direct map.
    origin: AtomicPtr<u8>,
    /// The first frame that is not in the direct map.
    ceiling: AtomicUsize,
    /// In order of preference. It is set last, so it tells whether the allocator has started.
    zones: Link<Zone<L, P>>,
    index: SectionIndex,
    dormant: Link<Dormant>,
    /// Makes this `Sync` only if the zones' locks exclude other threads.
    platform: PhantomData<P>,
}

impl<L: Blank, P: Platform> Metadata<L, P> {
    pub(crate) const SHIFT: FrameShift = {
        let size = P::FRAME_SIZE;
        assert!(size.is_power_of_two() && size >= 64 && size <= 65536, "unsupported FRAME_SIZE");
        FrameShift::of(size as u64)
    };

    pub(crate) const fn new() -> Self {
        Self {
            origin: AtomicPtr::new(ptr::null_mut()),
            ceiling: AtomicUsize::new(0),
            zones: Link::none(),
            index: SectionIndex::new(),
            dormant: Link::none(),
            platform: PhantomData,
        }
    }

    pub(crate) fn is_started(&self) -> bool {
        self.zones.get().is_some()
    }

    /// It is written before any link is set, so whoever has found a frame sees it.
    #[inline(always)]
    pub(crate) fn origin(&self) -> *mut u8 {
        self.origin.load(Ordering::Relaxed)
    }

    #[inline(always)]
    pub(crate) fn ceiling(&self) -> Frame {
        // Pairs with the release in `raise_ceiling`, which follows the kernel's new page-table entries.
        Frame(self.ceiling.load(Ordering::Acquire) as u64)
    }

    /// A pointer that is meaningful below the ceiling.
    #[inline(always)]
    pub(crate) fn pointer_to(&self, frame: Frame) -> *mut u8 {
        self.origin().wrapping_add(Self::SHIFT.address(frame).get() as usize)
    }

    #[inline(always)]
    pub(crate) fn to_physical(&self, address: usize) -> PhysAddr {
        PhysAddr::new(address.wrapping_sub(self.origin().addr()) as u64)
    }

    /// The most preferred first.
    #[inline(always)]
    pub(crate) fn zones(&self) -> impl Iterator<Item = &Zone<L, P>> + Clone {
        self.zones.chain(|zone| &zone.next)
    }

    #[cfg_attr(target_pointer_width = "64", inline)]
    #[cfg_attr(not(target_pointer_width = "64"), inline(never))]
    pub(crate) fn zone(&self, key: ZoneKey) -> Option<&Zone<L, P>> {
        self.zones().find(|zone| zone.key() == key)
    }

    /// The section that `frame` is most likely to be in, in constant time. The caller checks.
    #[inline(always)]
    pub(crate) fn likely_section(&self, frame: Frame) -> Option<&Section> {
        self.index.likely(frame)
    }

    /// The lowest section that ends after `frame`.
    #[cfg_attr(target_pointer_width = "64", inline)]
    #[cfg_attr(not(target_pointer_width = "64"), inline(never))]
    pub(crate) fn section_from(&self, frame: Frame) -> Option<&Section> {
        // While the allocator starts, the index is there a moment before the zones.
        self.is_started().then(|| self.index.from(frame))?
    }

    /// The highest section that starts below `frame`.
    pub(crate) fn section_below(&self, frame: Frame) -> Option<&Section> {
        self.index.below(frame)
    }

    #[cfg_attr(target_pointer_width = "64", inline)]
    #[cfg_attr(not(target_pointer_width = "64"), inline(never))]
    pub(crate) fn section_at(&self, frame: Frame) -> Option<&Section> {
        self.section_from(frame).filter(|section| section.contains(frame))
    }

    /// Each part of `extent` that lies in a section, in ascending order.
    #[inline]
    pub(crate) fn parts(&self, extent: Extent) -> impl Iterator<Item = (&Section, Extent)> + Clone {
        self.pieces(extent, Frame::END.0)
    }

    /// As `parts`, in pieces that are short enough to work on under one hold of a lock.
    #[inline]
    pub(crate) fn steps(&self, extent: Extent) -> impl Iterator<Item = (&Section, Extent)> + Clone {
        self.pieces(extent, GIANT)
    }

    /// As `parts`, cut at each multiple of `size`, a power of two.
    #[inline]
    pub(crate) fn pieces(
        &self,
        mut left: Extent,
        size: u64,
    ) -> impl Iterator<Item = (&Section, Extent)> + Clone {
        iter::from_fn(move || self.next_piece(&mut left, size))
    }

    #[cfg_attr(target_pointer_width = "64", inline)]
    #[cfg_attr(not(target_pointer_width = "64"), inline(never))]
    fn next_piece(&self, left: &mut Extent, size: u64) -> Option<(&Section, Extent)> {
        let section = (!left.is_empty()).then(|| self.section_from(left.start))??;
        let mut piece = left.clip(section.extent());
        piece.end = piece.end.min(Frame((piece.start.0 | (size - 1)) + 1));
        left.start = piece.end;
        (!piece.is_empty()).then_some((section, piece))
    }

    /// The frames at which two sections touch, in ascending order. With `mid_block`, those at a block
    /// boundary may be left out.
    pub(crate) fn seams(&self, mid_block: bool) -> impl Iterator<Item = Frame> {
        self.index.seams(mid_block)
    }

    /// Notes that one kind of memory has been reclaimed, and gives the ranges that wait for no other.
    pub(crate) fn wake_dormant(&self, done: Awaits) -> impl Iterator<Item = Extent> {
        self.dormant.chain(|it| &it.next).filter_map(move |dormant| {
            let awaits = dormant.awaits.load(Ordering::Relaxed);
            dormant.awaits.store(awaits & !done.bits(), Ordering::Relaxed);
            (awaits != 0 && awaits & !done.bits() == 0).then_some(dormant.extent)
        })
    }
}

/// Building. A `carve_` function only measures unless it is told to `write`.
impl<L: Blank, P: Platform> Metadata<L, P> {
    /// # Safety
    ///
    /// There are no zones yet. RAM that is added is mapped at `origin`, as far as the ceiling says.
    pub(crate) unsafe fn set_origin(&self, origin: *mut u8) {
        self.origin.store(origin, Ordering::Relaxed);
    }

    /// # Safety
    ///
    /// All the RAM below `ceiling` is in the direct map.
    pub(crate) unsafe fn raise_ceiling(&self, ceiling: Frame) {
        let (mut old, new) = (self.ceiling().0 as usize, ceiling.0 as usize);
        while old < new
            && let Err(found) = compare_and_swap::<P, _>(&self.ceiling, old, new, Ordering::Release)
        {
            old = found;
        }
    }

    /// Adds a zone with that key, unless there is one.
    ///
    /// # Safety
    ///
    /// With `write`: the carver's memory is real and is the metadata's for good, and nothing else is building.
    pub(crate) unsafe fn carve_zone(&self, carver: &mut Carver, key: ZoneKey, write: bool) {
        let zone = self.zone(key).is_none().then(|| carver.table::<Zone<L, P>>(1).cast());
        if let Some(zone) = zone.filter(|_| write) {
            let better = self.zones().take_while(|other| other.key() < key).last();
            let link = better.map_or(&self.zones, |better| &better.next);
            // SAFETY: the caller's promise. The zone's own link is set before one leads to it.
            unsafe {
                Zone::write(zone, key);
                zone.as_ref().next.set(link.raw());
                link.set(Some(zone));
            }
        }
    }

    /// Adds a section in which every block is absent.
    ///
    /// # Safety
    ///
    /// With `write`: as for `carve_zone`, which has made the zone. The extent is not empty, and overlaps no
    /// section.
    pub(crate) unsafe fn carve_section(
        &self,
        carver: &mut Carver,
        extent: Extent,
        key: ZoneKey,
        write: bool,
    ) {
        let zone = self.zone(key).filter(|_| write);
        debug_assert!(!extent.is_empty() && zone.is_some() == write);
        // SAFETY: the caller's promise.
        unsafe {
            let section = Section::carve(carver, extent, key, zone.map(Zone::identity));
            if let Some(zone) = zone {
                zone.add(section);
                self.index.insert(section);
            }
        }
    }

    /// # Safety
    ///
    /// With `write`: the carver's memory is real and is the metadata's for good, and nothing else is
    /// building.
    pub(crate) unsafe fn carve_dormant(
        &self,
        carver: &mut Carver,
        extent: Extent,
        awaits: Awaits,
        write: bool,
    ) {
        let dormant: NonNull<Dormant> = carver.packed::<Dormant>(1).cast();
        if write {
            // SAFETY: the caller's promise.
            unsafe {
                dormant.write(Dormant {
                    next: Link::none(),
                    extent,
                    awaits: AtomicU8::new(awaits.bits()),
                });
                dormant.as_ref().next.set(self.dormant.raw());
                self.dormant.set(Some(dormant));
            }
        }
    }

    /// Starts with the tables of `other`.
    ///
    /// # Safety
    ///
    /// This has not started, nothing else is building, and `other` is never used again.
    pub(crate) unsafe fn take_over<Q: Platform>(&self, other: &Metadata<L, Q>) {
        const { assert!(P::FRAME_SIZE == Q::FRAME_SIZE) };
        // SAFETY: the caller's promise. A zone has the same layout on every platform.
        unsafe {
            self.set_origin(other.origin());
            self.raise_ceiling(other.ceiling());
            self.index.copy_from(&other.index);
            self.dormant.set(other.dormant.raw());
            self.zones.set(other.zones.raw().map(NonNull::cast));
        }
    }

    /// Follows the direct map to `origin`, and reads nothing at the old addresses.
    ///
    /// # Safety
    ///
    /// `moved` gives the new address of every piece of metadata.
    pub(crate) unsafe fn relocate(&mut self, origin: *mut u8, moved: Moved<'_>) {
        self.origin.store(origin, Ordering::Relaxed);
        // SAFETY: the caller's promise, and `&mut self` excludes every other user. Each pointer is
        // relocated once, before it is followed, and none was made from a reference.
        unsafe {
            self.index.relocate(moved);
            let mut next = self.zones.relocate(moved);
            while let Some(mut zone) = next {
                zone.as_mut().relocate(moved);
                next = zone.as_ref().next.raw();
            }
            let mut link = &self.dormant;
            while let Some(dormant) = link.relocate(moved) {
                link = &dormant.as_ref().next;
            }
        }
    }
}
