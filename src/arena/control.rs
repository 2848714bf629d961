//! How a range is laid out, and the control block at its start.
//!
//! ```text
//! | control | edge bitmap | bin occupancy | list heads | shelves | granules ...
//!   56 B      1/32 of all   these two scale with it      from 2 MiB
//! ```
//!
//! Everything is found by 32-bit offsets from the control block. So the layout is the same on 32
//! and 64 bits, and wherever the range is mapped.

use core::cell::Cell;
use core::mem::offset_of;
use core::ptr::NonNull;
use core::sync::atomic::AtomicPtr;

use super::bins::{Occupancy, bin_of};
use super::chunks::{Chunks, Extent};
use super::edges::Edges;
use super::{InitError, poison, words};
use crate::{Bytes, Capabilities};

pub(super) const GRANULE: usize = 8;

/// The largest range, which 32-bit offsets can span.
const MAX_SIZE: u64 = 1 << 32;
/// The smallest range. It has room for one granule wherever it starts.
const MIN_SIZE: usize = 128;

/// Chunks of up to this many granules are parked, in a range that has shelves.
const SHELVES: usize = 64;
/// A smaller range merges every chunk at once.
const SHELVED_SIZE: usize = 2 << 20;
/// A shelf holds a chunk for each so many bytes of the range. Full shelves are then at most an eighth of it.
const SIZE_PER_PARKED: usize = 128 << 10;
const MOST_PARKED: usize = 64;

/// The parked chunks of one length.
#[repr(C)]
pub(super) struct Shelf {
    pub(super) top: Cell<u32>,
    pub(super) depth: Cell<u32>,
}

/// Where the parts of a range lie. Never changes.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub(super) struct Geometry {
    pub(super) granules: u32,
    /// The offset of granule 0, which is a guard and has no memory.
    pub(super) origin: u32,
    pub(super) occupancy: u32,
    pub(super) heads: u32,
    pub(super) bins: u16,
    pub(super) precision: u8,
    pub(super) shelves: u8,
    /// The most chunks on one shelf.
    pub(super) shelf_depth: u16,
    /// Bytes of the range before the control block, and after the last granule.
    pub(super) lead: u8,
    pub(super) trail: u8,
}

impl Geometry {
    /// Lays out `size` bytes at `address`.
    #[inline(always)]
    pub(super) fn plan(address: usize, size: usize) -> Result<Self, InitError> {
        // The last byte of the address space is left out, so that every block has an end.
        let reach = size.min(!address);
        if reach < MIN_SIZE {
            let (needed, available) = (Bytes::of(MIN_SIZE), Bytes::of(reach));
            return Err(InitError::TooSmall { needed, available });
        }
        if size as u64 > MAX_SIZE {
            return Err(InitError::TooLarge { limit: Bytes::new(MAX_SIZE) });
        }
        let lead = address.wrapping_neg() % GRANULE;
        let end = (reach - lead) / GRANULE * GRANULE;
        let most = (end - size_of::<Control>()) / GRANULE;
        // Finer bins fit better, but in a small range their heads cost more than that saves.
        let precision = match most {
            ..64 => 0,
            64..1024 => 2,
            1024..16384 => 3,
            _ => 5,
        };
        let bins = bin_of(most, precision) + 1;
        let shelves = if size >= SHELVED_SIZE && !poison::ENABLED { SHELVES } else { 0 };
        let occupancy = size_of::<Control>() + Edges::size_for(most);
        let heads = occupancy + Occupancy::words_for(bins) * 4;
        let first = (heads + bins * 4).next_multiple_of(GRANULE) + shelves * size_of::<Shelf>();
        Ok(Self {
            granules: ((end - first) / GRANULE) as u32,
            origin: (first - GRANULE) as u32,
            occupancy: occupancy as u32,
            heads: heads as u32,
            bins: bins as u16,
            precision: precision as u8,
            shelves: shelves as u8,
            shelf_depth: (size / SIZE_PER_PARKED).min(MOST_PARKED) as u16,
            lead: lead as u8,
            trail: (size - lead - end) as u8,
        })
    }

    /// Bytes of the range that are not granules.
    pub(super) fn overhead(&self) -> usize {
        self.origin as usize + GRANULE + usize::from(self.lead) + usize::from(self.trail)
    }
}

/// Takes 8 bytes on every target.
#[repr(C, align(8))]
pub(super) struct NextBank(pub(super) AtomicPtr<Control>);

/// The cells belong to whoever has exclusive use of the range.
#[repr(C)]
pub(super) struct Control {
    pub(super) geometry: Geometry,
    /// The offset of links that were found overwritten and are not yet reported, or 0.
    pub(super) damage: Cell<u32>,
    /// These three are the range's place in a `Heap`.
    pub(super) capabilities: Capabilities,
    pub(super) rank: u8,
    pub(super) next: NextBank,
    /// In granules. A reset zeroes everything from here to the first granule.
    pub(super) used: Cell<u32>,
    pub(super) peak: Cell<u32>,
    pub(super) failures: Cell<u32>,
    pub(super) misuses: Cell<u32>,
}

const _: () = assert!(size_of::<Control>() == 56 && align_of::<Control>() == GRANULE);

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
    pub(super) unsafe fn format(
        start: *mut u8,
        geometry: Geometry,
        capabilities: Capabilities,
        rank: u8,
    ) -> Self {
        // SAFETY: the caller's promise; the plan aligned the control block and left room for it.
        // The figures are written by the reset, before anything refers to the block as a whole.
        unsafe {
            let control = start.add(geometry.lead.into()).cast::<Control>();
            (&raw mut (*control).geometry).write(geometry);
            (&raw mut (*control).damage).write(Cell::new(0));
            (&raw mut (*control).capabilities).write(capabilities);
            (&raw mut (*control).rank).write(rank);
            (&raw mut (*control).next).write(NextBank(AtomicPtr::default()));
            let range = Self(NonNull::new_unchecked(control));
            range.reset();
            range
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
    #[inline]
    pub(super) unsafe fn reset(self) {
        const FIGURES: usize = offset_of!(Control, used);
        // SAFETY: the caller's promise; afterwards the whole range is one chunk.
        unsafe {
            words::zero(self.part(FIGURES), self.offset(1) - FIGURES);
            self.edges().set_guards(self.granules());
            if poison::ENABLED {
                self.control().damage.set(0);
                self.clear_lists();
                poison::fill(self.pointer(1), self.granules() * GRANULE);
            }
            self.file(Extent::new(1, self.granules() + 1));
        }
    }

    #[inline(always)]
    pub(super) fn edges(self) -> Edges {
        // SAFETY: the bitmap follows the control block.
        unsafe { Edges::at(self.part(size_of::<Control>())) }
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

    #[inline(always)]
    pub(super) fn granules(self) -> usize {
        self.geometry().granules as usize
    }

    /// The address where the range that the user gave begins.
    pub(super) fn start(self) -> usize {
        self.0.addr().get() - usize::from(self.geometry().lead)
    }

    /// The address after the last granule.
    #[inline(always)]
    pub(super) fn end(self) -> usize {
        self.address(self.granules() + 1)
    }

    #[inline(always)]
    pub(super) fn offset(self, granule: usize) -> usize {
        self.geometry().origin as usize + granule * GRANULE
    }

    /// The inverse of [`offset`](Self::offset).
    #[inline(always)]
    pub(super) fn granule(self, offset: u32) -> usize {
        offset.wrapping_sub(self.geometry().origin) as usize / GRANULE
    }

    #[inline(always)]
    pub(super) fn address(self, granule: usize) -> usize {
        self.0.addr().get() + self.offset(granule)
    }

    /// # Safety
    ///
    /// `offset` is in the range.
    #[inline(always)]
    pub(super) unsafe fn part<T>(self, offset: usize) -> NonNull<T> {
        // SAFETY: the caller's promise.
        unsafe { self.0.byte_add(offset).cast() }
    }

    /// # Safety
    ///
    /// `granule` is in the range, or the one after the last.
    #[inline(always)]
    pub(super) unsafe fn pointer(self, granule: usize) -> NonNull<u8> {
        // SAFETY: the caller's promise.
        unsafe { self.part(self.offset(granule)) }
    }
}
