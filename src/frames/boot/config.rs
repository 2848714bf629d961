//! What start-up needs to know beside the memory map.
#![forbid(unsafe_code)]

use core::{hint, ptr};

use crate::base::extent::{Frame, FrameShift};
use crate::frames::alloc::Distances;
use crate::{NodeId, PhysAddr};

/// Settings for [`Frames::init`](crate::Frames::init). Only the direct map has no default.
///
/// Its methods take constant time, and may be called anywhere.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Config {
    pub(crate) origin: *mut u8,
    mapped_below: PhysAddr,
    /// Padded with zeroes; `None` if there were too many.
    limits: Option<[PhysAddr; Self::MOST_BANDS]>,
    pub(crate) cpus: usize,
    pub(crate) metadata: Option<*mut [u8]>,
    pub(crate) distances: Option<Distances>,
}

impl Config {
    const MOST_BANDS: usize = 8;
    const MOST_CPUS: usize = 4096;

    /// Physical address `a` is mapped at `direct_map.wrapping_add(a)`. Every pointer that the
    /// allocator hands out derives from this one.
    pub fn new(direct_map: *mut u8) -> Self {
        let config = Self {
            origin: direct_map,
            mapped_below: PhysAddr::new(u64::MAX),
            limits: None,
            cpus: 1,
            metadata: None,
            distances: None,
        };
        config.bands(&[PhysAddr::new(1 << 20), PhysAddr::new(1 << 32)])
    }

    /// The direct map as loaders give it, a plain number; 0 if memory is identity-mapped.
    pub fn at_offset(offset: usize) -> Self {
        // The optimiser must not learn that an offset is zero: it would take all that derives from
        // it for a null pointer.
        Self::new(ptr::with_exposed_provenance_mut(hint::black_box(offset)))
    }

    /// Only RAM below `ceiling` is in the direct map so far. Until [`raise_ceiling`](crate::Frames::raise_ceiling),
    /// nothing higher is touched, and only requests that are movable or say [`anywhere`](crate::Request::anywhere) get
    /// it. If no RAM at all is mapped, every request does. By default all RAM is mapped; on a 32-bit
    /// target, the first 4 GiB.
    pub fn mapped_below(self, ceiling: impl Into<PhysAddr>) -> Self {
        Self { mapped_below: ceiling.into(), ..self }
    }

    /// Up to 8 addresses at which zones end, in place of 1 MiB and 4 GiB. The mapped ceiling is always
    /// one more. Lower zones are used last, and a request with a ceiling is fastest at a limit.
    pub fn bands(self, limits: &[PhysAddr]) -> Self {
        let mut padded = [PhysAddr::new(0); Self::MOST_BANDS];
        let fits = padded.get_mut(..limits.len()).map(|room| room.copy_from_slice(limits));
        Self { limits: fits.map(|()| padded), ..self }
    }

    /// How many CPUs there are: 1 by default, and at most 4,096. Each gets a cache, which any others share.
    /// A TLB flush by interrupts reaches only those that are counted here.
    pub fn cpus(self, cpus: usize) -> Self {
        Self { cpus: cpus.clamp(1, Self::MOST_CPUS), ..self }
    }

    /// Keeps the metadata in `memory`, instead of carving it from the map.
    /// [`metadata_needed`](crate::Frames::metadata_needed) gives the size; any surplus serves RAM
    /// that is added later.
    pub fn metadata(self, memory: *mut [u8]) -> Self {
        Self { metadata: Some(memory), ..self }
    }

    /// The distance from one node to another, as in ACPI's SLIT. A request that its node cannot
    /// serve tries the nearest first; by default, the lowest id. It may be called in any context, and
    /// must not allocate.
    pub fn distances(self, distance: fn(NodeId, NodeId) -> u8) -> Self {
        Self { distances: Some(distance), ..self }
    }

    pub(crate) fn ceiling(&self, shift: FrameShift) -> Frame {
        mappable(shift, self.mapped_below)
    }

    pub(crate) fn to_bands(self, shift: FrameShift) -> Option<Bands> {
        let mut bands = Bands::NONE;
        for (band, limit) in bands.0.iter_mut().zip(self.limits?) {
            *band = shift.floor(limit);
        }
        bands.0[Self::MOST_BANDS] = self.ceiling(shift);
        Some(bands)
    }
}

/// The mapped ceiling as a frame, held to what a pointer can reach.
pub(crate) fn mappable(shift: FrameShift, ceiling: PhysAddr) -> Frame {
    shift.floor(ceiling).min(shift.floor(PhysAddr::new(usize::MAX as u64)) + 1)
}

/// The limits between address bands, in any order.
#[derive(Clone, Copy)]
pub(crate) struct Bands([Frame; Config::MOST_BANDS + 1]);

impl Bands {
    pub(crate) const NONE: Self = Self([Frame(0); Config::MOST_BANDS + 1]);

    /// How many limits lie above `frame`, and the first of them.
    pub(super) fn above(&self, frame: Frame) -> (u8, Frame) {
        let above = self.0.iter().filter(|&&limit| limit > frame);
        above.fold((0, Frame::END), |(count, first), &limit| (count + 1, first.min(limit)))
    }
}
