//! How a range is laid out, and the control block at its start.
//!
//! ```text
//! | control | bin occupancy | marks       | list heads  | granules ...
//!   64 B      1 bit a bin     1/32 of all   4 B a bin
//! ```
//!
//! Everything is found by 32-bit places. So the layout is the same on 32 and 64 bits, and wherever the
//! range is mapped.

use core::cell::{Cell, UnsafeCell};
use core::hint::select_unpredictable;
use core::mem::{MaybeUninit, offset_of};
use core::ptr::{self, NonNull};
use core::sync::atomic::AtomicPtr;

use super::bank::Role;
use super::bins::{Bin, Occupancy};
use super::bits::COUNTS_ZEROS;
use super::marks::Marks;
use super::place::{ABSOLUTE, BRANCHLESS, Extent, GRANULE, Place};
use super::{InitError, words};
use crate::Bytes;
use crate::base::poison;

/// The largest range, which 32-bit places can span.
pub(super) const MAX_SIZE: u64 = 1 << 32;
/// The smallest range. It has room for one granule wherever it starts.
pub(super) const MIN_SIZE: usize = 128;

/// Where the parts of a range lie. Never changes.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub(super) struct Geometry {
    /// The place of the first granule, and the bytes in all of them.
    first: u32,
    capacity: u32,
    heads: u32,
    /// The place that the marks for `Place(0)` would have, which may be before the range.
    marks: i32,
    /// Bytes of the range that are not granules.
    overhead: u32,
    /// One less than the step that sizes are rounded up to: a granule, or a cache line.
    step_mask: u16,
    bins: u16,
    precision: u8,
    /// Each size up to this has a bin of its own, among the first 32.
    exact: u8,
    /// Bytes of the range before the control block.
    lead: u16,
}

impl Geometry {
    /// Lays out `size` bytes at `address`, for blocks that start and end at multiples of `step`. That
    /// is a power of two, from a granule to 64 KiB.
    #[inline(always)]
    pub(super) fn plan(address: usize, size: usize, step: usize) -> Result<Self, InitError> {
        // The last byte of the address space is left out, so that every block has an end.
        let reach = size.min(!address);
        // One step for a block, one to align it, and one for the larger tables.
        let least = MIN_SIZE + 3 * (step - GRANULE);
        if reach < least {
            let (needed, available) = (Bytes::of(least), Bytes::of(reach));
            return Err(InitError::TooSmall { needed, available });
        }
        if size as u64 > MAX_SIZE {
            return Err(InitError::TooLarge { limit: Bytes::new(MAX_SIZE) });
        }
        let lead = address.wrapping_neg() % GRANULE;
        // A little more than there will be. It is what the first layout took, so that the tables are
        // never larger than they were there, and a stored pool can be upgraded in place.
        let most = (reach - lead) / GRANULE - 7;
        // Finer bins fit better, but in a small range their heads cost more than that saves.
        let precision = match most {
            ..64 => 0,
            64..1024 => 2,
            1024..16384 => 3,
            _ => 5,
        };
        let bins = Bin::of(most, precision).next().0;
        let marks = size_of::<Control>() + Occupancy::size_for(bins);
        let heads = marks + Marks::size_for(most);
        let tables = heads + (bins + 1) * size_of::<u32>();
        let first = tables + ((address + lead + tables).wrapping_neg() & (step - 1));
        let capacity = (reach - lead - first) & !(step - 1);
        let origin = Place(if ABSOLUTE { address + lead } else { 0 });
        Ok(Self {
            first: (origin + first).0 as u32,
            capacity: capacity as u32,
            heads: (origin + heads).0 as u32,
            marks: (origin + marks - Marks::offset_of(origin + first)).0 as i32,
            step_mask: (step - 1) as u16,
            overhead: (size - capacity) as u32,
            exact: (((2 * GRANULE) << precision) - 1) as u8,
            bins: bins as u16,
            precision: precision as u8,
            lead: lead as u16,
        })
    }

    #[inline(always)]
    fn precision(&self) -> usize {
        let precision = self.precision;
        // SAFETY: a geometry is planned, or was compared with a plan. This spares the mask of a shift.
        unsafe { core::hint::assert_unchecked(precision < 6) };
        precision.into()
    }

    /// The granules.
    #[inline(always)]
    pub(super) fn extent(&self) -> Extent {
        Extent::at(Place(self.first as usize), self.capacity as usize)
    }

    /// Where the first word of the marks lies.
    #[cfg(target_has_atomic = "32")]
    pub(super) fn marks_place(&self) -> Place {
        Place(self.marks as usize) + Marks::offset_of(self.extent().start)
    }

    pub(super) fn overhead(&self) -> usize {
        self.overhead as usize
    }

    /// The bytes that a block of `size` takes. An empty one takes a step, so that it has an address.
    #[inline(always)]
    pub(super) fn round(&self, size: usize) -> usize {
        round_up(size, self.step_mask.into())
    }

    /// The bin for a chunk of `size`, which is no more than the range has.
    #[inline(always)]
    pub(super) fn bin(&self, size: usize) -> Bin {
        let quick = if BRANCHLESS {
            Bin::look_up(size / GRANULE, self.precision())
        } else {
            self.exact_bin(size).filter(|_| !COUNTS_ZEROS)
        };
        quick.unwrap_or_else(
            #[inline(always)]
            || Bin::of(size / GRANULE, self.precision()),
        )
    }

    /// The bin for any `size`, if all its chunks have just that size.
    #[inline(always)]
    pub(super) fn exact_bin(&self, size: usize) -> Option<Bin> {
        (size <= self.exact.into()).then_some(Bin(size / GRANULE))
    }

    /// A quick test that a chunk keeps its bin when its size goes from `old` to `new`. It misses some that do.
    #[inline(always)]
    pub(super) fn stays_in_bin(&self, old: usize, new: usize) -> bool {
        // A bin is wider than this, so the sizes differ only in bits that it ignores.
        old ^ new <= old >> self.precision() >> 1
    }

    /// The bin after the last. It has a head too, which is always empty.
    #[inline(always)]
    pub(super) fn end_bin(&self) -> Bin {
        Bin(self.bins as usize)
    }

    /// The link that holds the first chunk of `bin`.
    #[inline(always)]
    pub(super) fn head(&self, bin: Bin) -> Place {
        Place(self.heads as usize + bin.0 * size_of::<u32>())
    }

    /// The bin that a `link` is the head of, unless it lies in a chunk.
    #[inline(always)]
    pub(super) fn bin_headed_by(&self, link: Place) -> Option<Bin> {
        let (is_head, bin) =
            (link < self.extent().start, || Bin((link - self.head(Bin(0))) / size_of::<u32>()));
        if BRANCHLESS {
            select_unpredictable(is_head, Some(bin()), None)
        } else {
            is_head.then(bin)
        }
    }
}

/// Rounds `size` up to a multiple of `step_mask + 1` that is not 0, unless that overflows.
#[inline(always)]
pub(super) const fn round_up(size: usize, step_mask: usize) -> usize {
    (size.saturating_sub(1) | step_mask).wrapping_add(1)
}

/// Takes 8 bytes on every target.
#[repr(C, align(8))]
pub(super) struct NextBank(pub(super) AtomicPtr<Control>);

/// The cells belong to whoever has exclusive use of the range.
#[repr(C)]
pub(super) struct Control {
    pub(super) geometry: Geometry,
    /// These two are the range's place in a `Heap`. A shared pool keeps half of its journal in `next`.
    pub(super) role: Role,
    pub(super) next: NextBank,
    /// In bytes. A reset zeroes these two and the next two.
    pub(super) used: Cell<u32>,
    pub(super) peak: Cell<u32>,
    pub(super) failures: Cell<u32>,
    pub(super) misuses: Cell<u32>,
    /// For whoever provided the range: the chain of taken buffers, or the other half of that journal.
    /// Formatting leaves it alone.
    pub(super) provider: UnsafeCell<MaybeUninit<u64>>,
}

const _: () = assert!(size_of::<Control>() == 64 && align_of::<Control>() == GRANULE);

/// A handle on a formatted range, which its holder keeps alive.
///
/// It proves nothing about exclusion: the safe methods read only what never changes.
#[derive(Clone, Copy)]
pub(super) struct Range(NonNull<Control>);

impl Range {
    /// Writes an empty heap to the range at `start`.
    ///
    /// # Safety
    ///
    /// `geometry` was planned for this range, which is the caller's to use from now on.
    #[inline(always)]
    pub(super) unsafe fn format(start: *mut u8, geometry: Geometry, role: Role) -> Self {
        // SAFETY: the plan keeps the control block and every table inside the range, which nothing else uses.
        unsafe {
            let range = Self::describe(start, geometry, role);
            range.reset();
            range
        }
    }

    /// Writes the part of the control block that never changes.
    ///
    /// # Safety
    ///
    /// As for [`format`](Self::format). The caller writes the rest before any other use.
    #[inline(always)]
    pub(super) unsafe fn describe(start: *mut u8, geometry: Geometry, role: Role) -> Self {
        if ABSOLUTE {
            start.expose_provenance();
        }
        // SAFETY: nothing else uses the range, and the plan aligned the control block and left room for it.
        unsafe {
            let control = start.add(geometry.lead.into()).cast::<Control>();
            (&raw mut (*control).geometry).write(geometry);
            (&raw mut (*control).role).write(role);
            (&raw mut (*control).next).write(NextBank(AtomicPtr::default()));
            Self(NonNull::new_unchecked(control))
        }
    }

    /// # Safety
    ///
    /// `control` is the start of a formatted range, and may be used to reach all of it.
    #[inline(always)]
    pub(super) const unsafe fn at(control: NonNull<Control>) -> Self {
        Self(control)
    }

    /// Frees everything and zeroes the figures.
    ///
    /// # Safety
    ///
    /// The caller has exclusive use of the range.
    #[inline(always)]
    pub(super) unsafe fn reset(self) {
        let all = self.extent();
        // SAFETY: nothing else uses the range, and the tables lie between the control block and the granules.
        unsafe {
            words::zero(self.0.byte_add(offset_of!(Control, used)).cast(), size_of::<[u32; 4]>());
            let tables = self.0.add(1).cast();
            words::zero(tables, self.address(all.start) - tables.addr().get());
            self.marks().set_guards(all);
            if poison::ENABLED {
                poison::fill(self.pointer(all.start), all.size());
                self.clear_lists();
            } else {
                self.occupancy().toggle(self.geometry().end_bin());
            }
            self.link_spare(all);
        }
    }

    #[inline(always)]
    pub(super) fn marks(self) -> Marks {
        Marks::at(self.locate(Place(self.geometry().marks as usize)))
    }

    #[inline(always)]
    pub(super) fn occupancy(self) -> Occupancy {
        // SAFETY: the words follow the control block.
        Occupancy::at(unsafe { self.0.add(1).cast() })
    }

    #[inline(always)]
    pub(super) const fn base(self) -> NonNull<Control> {
        self.0
    }

    #[inline(always)]
    pub(super) fn control(&self) -> &Control {
        // SAFETY: the range is formatted and alive, and what changes in it is in cells.
        unsafe { self.0.as_ref() }
    }

    #[inline(always)]
    pub(super) fn geometry(&self) -> &Geometry {
        // SAFETY: the range is alive, and its geometry was written first and never changes.
        unsafe { &(*self.0.as_ptr()).geometry }
    }

    /// The granules.
    #[inline(always)]
    pub(super) fn extent(self) -> Extent {
        self.geometry().extent()
    }

    /// Whether it serves plain requests, in steps of a granule.
    #[inline(always)]
    pub(super) fn is_ordinary(self) -> bool {
        self.control().role.is_open() && self.geometry().round(1) == GRANULE
    }

    /// The address where the range that the user gave begins.
    pub(super) fn start(self) -> usize {
        self.0.addr().get() - usize::from(self.geometry().lead)
    }

    #[inline(always)]
    pub(super) fn address(self, place: Place) -> usize {
        self.locate(place).addr()
    }

    /// The place of any `address`, if that is among the granules.
    #[inline(always)]
    pub(super) fn place_of(self, address: usize) -> Option<Place> {
        let place = Place(address.wrapping_sub(self.address(Place(0))));
        self.extent().contains(place).then_some(place)
    }

    #[inline(always)]
    fn locate(self, place: Place) -> *mut u8 {
        if ABSOLUTE {
            ptr::with_exposed_provenance_mut(place.0)
        } else {
            self.0.as_ptr().cast::<u8>().wrapping_add(place.0)
        }
    }

    /// # Safety
    ///
    /// `place` is in the range, or is its end.
    #[inline(always)]
    pub(super) unsafe fn pointer(self, place: Place) -> NonNull<u8> {
        debug_assert!(place <= self.extent().end);
        // SAFETY: the place is in the range or at its end, and a range neither holds null nor wraps.
        unsafe { NonNull::new_unchecked(self.locate(place)) }
    }
}
