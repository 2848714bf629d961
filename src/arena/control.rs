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
use core::ptr::{self, NonNull};
use core::sync::atomic::AtomicPtr;

use super::bins::{Occupancy, bin_of};
use super::chunks::Chunks;
use super::edges::{Edges, Extent};
use super::{InitError, poison};
use crate::{Bytes, Capabilities};

pub(super) const GRANULE: usize = 8;

/// The largest range, which 32-bit offsets can span.
const MAX_SIZE: u64 = 1 << 32;
/// The smallest range. It has room for one granule wherever it starts.
const MIN_SIZE: usize = 128;

/// Chunks of up to this many granules are parked, in a range that has shelves.
const SHELVES: usize = 64;
/// The most chunks that are parked on one shelf.
pub(super) const SHELF_DEPTH: u32 = 16;
/// Full shelves are an eighth of a range of this size. A smaller one merges every chunk at once.
const SHELVED_SIZE: usize = 2 << 20;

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
    /// Bytes of the range before the control block, and after the last granule.
    pub(super) lead: u16,
    pub(super) trail: u16,
}

impl Geometry {
    /// Lays out `size` bytes at `address`.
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
            lead: lead as u16,
            trail: (size - lead - end) as u16,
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
    /// In granules.
    pub(super) used: Cell<u32>,
    pub(super) peak: Cell<u32>,
    pub(super) failures: Cell<u32>,
    pub(super) misuses: Cell<u32>,
    /// The offset of links that were found overwritten and are not yet reported, or 0.
    pub(super) damage: Cell<u32>,
    /// These three are the range's place in a `Heap`.
    pub(super) capabilities: Capabilities,
    pub(super) rank: u8,
    pub(super) next: NextBank,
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
    pub(super) unsafe fn format(
        start: *mut u8,
        geometry: Geometry,
        capabilities: Capabilities,
        rank: u8,
    ) -> Self {
        let control = Control {
            geometry,
            used: Cell::new(0),
            peak: Cell::new(0),
            failures: Cell::new(0),
            misuses: Cell::new(0),
            damage: Cell::new(0),
            capabilities,
            rank,
            next: NextBank(AtomicPtr::new(ptr::null_mut())),
        };
        // SAFETY: the caller's promise; the plan aligned the control block and left room for it.
        unsafe {
            let range = Self(NonNull::new_unchecked(start.add(geometry.lead.into()).cast()));
            range.0.write(control);
            range.clear();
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
    pub(super) unsafe fn reset(self) {
        let Control { used, peak, failures, misuses, damage, .. } = self.control();
        for figure in [used, peak, failures, misuses, damage] {
            figure.set(0);
        }
        // SAFETY: the caller's promise.
        unsafe { self.clear() }
    }

    unsafe fn clear(self) {
        let all = Extent::new(1, self.granules() + 1);
        // SAFETY: the caller has exclusive use, and the whole range is one chunk.
        unsafe {
            self.edges().reset(self.granules());
            self.clear_lists();
            poison::fill(self.pointer(1), all.len() * GRANULE);
            self.file(all);
        }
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
        &self.control().geometry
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
