//! How many frames a slab takes, and where its header lies.
//!
//! Slots are counted from the slab's first byte, so each is aligned without padding. The header
//! goes in the tail if it fits there, and otherwise covers a few *reserved* slots. Its place differs
//! from slab to slab; at one offset, all headers would compete for the same sets of the CPU's cache.
//!
//! ```text
//! | slot | slot | header, states, free map | slot | slot | slot | tail |
//!               '-------- reserved --------'
//! ```
//!
//! An object that nearly fills whole frames would lose a frame to a header. It gets a *run*: a slab
//! of one slot, whose header lies in that slot and exists only while the run enters or leaves a depot.
#![forbid(unsafe_code)]

use core::ops::Range;

use super::{FrameUse, UseKind};
use crate::sync::AtomicU8;

const LINE: usize = 64;
/// The size of a `SlabHeader`.
pub(super) const FIXED_HEADER: usize = 4 * size_of::<usize>() + 16;

/// From the header's start to its free map. The tail has a state byte too, so that every address in
/// the slab has one.
pub(super) const fn map_offset(positions: usize) -> usize {
    FIXED_HEADER + ((positions + 1) * size_of::<AtomicU8>()).next_multiple_of(size_of::<usize>())
}

pub(super) const fn header_size(positions: usize) -> usize {
    map_offset(positions) + positions.div_ceil(usize::BITS as usize) * size_of::<usize>()
}

/// What all slabs of one cache have in common.
#[derive(Clone, Copy)]
pub(crate) struct SlotSpec {
    /// Bytes in a slot: a multiple of `align` and of the word size.
    pub(crate) size: usize,
    pub(crate) align: usize,
    /// `Class`, `Typed` or `Run`.
    pub(crate) kind: UseKind,
    /// The address of the typed cache; 0 for a size class.
    pub(crate) owner: usize,
    /// The number of the typed cache, which is short enough for a tag.
    pub(crate) serial: usize,
}

impl SlotSpec {
    /// What the tags of all slabs on `node` have in common. A cache of runs has no slabs. It gets the tag of
    /// typed ones, none of which has it as its owner.
    pub(super) fn depot_tag(&self, node: usize) -> FrameUse {
        FrameUse::new(if self.kind == UseKind::Run { UseKind::Typed } else { self.kind }, node)
    }

    /// The tag of a run's frame.
    pub(super) fn run_tag(&self, kind: UseKind) -> FrameUse {
        FrameUse::new(kind, self.serial)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct SlabShape {
    pub(super) frames: usize,
    /// Slots that fit, reserved ones included.
    pub(super) positions: usize,
    reserved: usize,
    size: usize,
    bytes: usize,
    is_run: bool,
}

impl SlabShape {
    /// The shortest slab of at least `frames` that has a slot, and loses at most a `share`-th of its
    /// bytes to its header and its tail. With a `share` of 0 it may lose any number.
    pub(super) fn find(
        spec: &SlotSpec,
        frame_size: usize,
        frames: usize,
        share: usize,
    ) -> Option<Self> {
        let (size, is_run) = (spec.size, spec.kind == UseKind::Run);
        if is_run {
            let frames = size.div_ceil(frame_size);
            let run = Self { frames, positions: 1, reserved: 0, size, bytes: size, is_run };
            return u32::try_from(frames).is_ok().then_some(run);
        }
        (frames..FrameUse::MOST_SLAB_FRAMES + 1).find_map(|frames| {
            let bytes = frames * frame_size;
            let (positions, tail) = (bytes / size, bytes % size);
            let header = header_size(positions);
            let in_tail = bytes <= FrameUse::HEADER_REACH && header <= tail;
            let reserved = if in_tail { 0 } else { header.div_ceil(size) };
            // Every slab has state bytes and a free map, so they do not count as lost.
            let lost = (tail + reserved * size + FIXED_HEADER).saturating_sub(header);
            let shape = Self { frames, positions, reserved, size, bytes, is_run };
            (positions > reserved && lost * share <= bytes).then_some(shape)
        })
    }

    /// The header's offset and the reserved slots under it. `seed` varies them from slab to slab.
    pub(super) fn place_header(&self, seed: usize) -> (usize, Range<usize>) {
        if self.is_run || self.bytes > FrameUse::HEADER_REACH {
            return (0, 0..self.reserved);
        }
        let seed = ((seed + (self.size << 5)) as u32).wrapping_mul(0x9e37_79b1);
        let pick = |seed: u32, choices: usize| ((seed >> 16) as usize * choices) >> 16;
        let (first, room) = match self.reserved {
            0 => (self.positions, self.bytes - self.positions * self.size),
            reserved => (pick(seed, self.positions - reserved + 1), reserved * self.size),
        };
        let slack = room - header_size(self.positions);
        let offset = first * self.size + pick(seed << 8, slack / LINE + 1) * LINE;
        (offset, first..first + self.reserved)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_header_lies_on_reserved_slots_or_in_the_tail_for_every_size_and_frame() {
        for frame_size in [64, 256, 4096, 16384, 65536] {
            let step = if cfg!(miri) { frame_size } else { 8.max(frame_size / 64 + 8) & !7 };
            for size in (8..8 * frame_size).step_by(step) {
                let spec = SlotSpec { size, align: 8, kind: UseKind::Typed, owner: 0, serial: 0 };
                let find = |frames, share| SlabShape::find(&spec, frame_size, frames, share);
                let larger = [find(1, 4), find((16_384 / frame_size).clamp(1, 4), 8)];
                for (seed, shape) in larger.into_iter().flatten().chain(find(1, 0)).enumerate() {
                    let (offset, reserved) = shape.place_header(seed);
                    let end = if reserved.is_empty() { shape.bytes } else { reserved.end * size };
                    assert!(reserved.start * size <= offset && offset < FrameUse::HEADER_REACH);
                    assert!(offset + header_size(shape.positions) <= end && end <= shape.bytes);
                    assert!(shape.positions < usize::from(u16::MAX));
                }
                assert!(find(1, 0).is_some());
            }
        }
    }
}
