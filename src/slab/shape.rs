//! How many frames a slab takes, and where its header lies.
//!
//! Slots are counted from the slab's first byte, so each is aligned without padding. The header
//! goes in the tail if it fits there, and otherwise covers a few *phantom* slots. Its place differs
//! from slab to slab; at one offset, all headers would compete for the same sets of the CPU's cache.
//!
//! ```text
//! | slot | slot | header, states, free map | slot | slot | slot | tail |
//!               '--------- phantom --------'
//! ```
#![forbid(unsafe_code)]

use core::ops::Range;

use super::Label;
use super::header::Header;
use crate::sync::AtomicU8;

const LINE: usize = 64;

#[derive(Clone, Copy)]
pub(super) struct Shape {
    /// Bytes in a slot: a multiple of the word size.
    pub(super) size: usize,
    pub(super) frames: usize,
    /// Slots that fit, phantoms included.
    pub(super) positions: usize,
    phantoms: usize,
    bytes: usize,
}

/// From the header's start to its free map. The tail has a state byte too, so that every address in
/// the slab has one.
pub(super) const fn map_offset(positions: usize) -> usize {
    let states = (positions + 1) * size_of::<AtomicU8>();
    size_of::<Header>() + states.next_multiple_of(size_of::<usize>())
}

const fn header_size(positions: usize) -> usize {
    map_offset(positions) + positions.div_ceil(usize::BITS as usize) * size_of::<usize>()
}

impl Shape {
    fn new(size: usize, frames: usize, frame_size: usize) -> Option<Self> {
        let bytes = frames * frame_size;
        let positions = bytes / size;
        let header = header_size(positions);
        let in_tail = bytes <= Label::HEADER_REACH && header <= bytes - positions * size;
        let phantoms = if in_tail { 0 } else { header.div_ceil(size) };
        (positions > phantoms).then_some(Self { size, frames, positions, phantoms, bytes })
    }

    fn from(size: usize, frames: usize, frame_size: usize) -> impl Iterator<Item = Self> {
        (frames..=Label::MOST_SLAB_FRAMES).filter_map(move |n| Self::new(size, n, frame_size))
    }

    /// The fewest frames that hold a slot, for when memory is short.
    pub(super) fn smallest(size: usize, frame_size: usize) -> Option<Self> {
        Self::from(size, 1, frame_size).next()
    }

    /// The next slab for a depot that has `held` frames. Slabs double up to about 16 KiB, so that
    /// a cache of a few objects stays small.
    pub(super) fn preferred(size: usize, held: usize, frame_size: usize) -> Option<Self> {
        let frames = held.min(16 * 1024 / frame_size).clamp(1, 4);
        let share = if held == 0 { 4 } else { 8 };
        Self::from(size, frames, frame_size).find(|shape| shape.waste() * share <= shape.bytes)
    }

    pub(super) fn slots(self) -> usize {
        self.positions - self.phantoms
    }

    /// Bytes that are neither a slot nor a slot's state.
    fn waste(self) -> usize {
        let states = header_size(self.positions) - size_of::<Header>();
        self.bytes - self.slots() * self.size - states
    }

    /// The header's offset and the phantom slots under it, for the `serial`-th slab of a depot.
    pub(super) fn place_header(self, serial: u32) -> (usize, Range<usize>) {
        if self.bytes > Label::HEADER_REACH {
            return (0, 0..self.phantoms);
        }
        let seed = serial.wrapping_add((self.size as u32) << 5).wrapping_mul(0x9e37_79b1);
        let pick = |seed: u32, choices: usize| ((seed >> 16) as usize * choices) >> 16;
        let (first, room) = match self.phantoms {
            0 => (self.positions, self.bytes - self.positions * self.size),
            phantoms => (pick(seed, self.slots() + 1), phantoms * self.size),
        };
        let slack = room - header_size(self.positions);
        let offset = first * self.size + pick(seed << 8, slack / LINE + 1) * LINE;
        (offset, first..first + self.phantoms)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slabs_double_up_to_16_kib_or_one_frame() {
        let frames = |held, frame_size| Shape::preferred(64, held, frame_size).unwrap().frames;
        assert_eq!([0, 1, 2, 4, 100].map(|held| frames(held, 4096)), [1, 1, 2, 4, 4]);
        assert_eq!([8192, 16384, 65536].map(|frame_size| frames(100, frame_size)), [2, 1, 1]);
    }

    #[test]
    fn the_header_lies_on_phantoms_or_in_the_tail_for_every_size_and_frame() {
        for frame_size in [64, 256, 4096, 16384, 65536] {
            let step = if cfg!(miri) { frame_size } else { 8.max(frame_size / 64 + 8) & !7 };
            for size in (8..8 * frame_size).step_by(step) {
                let smallest = Shape::smallest(size, frame_size).unwrap();
                let grown = [0, 1, 4].map(|held| Shape::preferred(size, held, frame_size));
                for (serial, shape) in grown.into_iter().flatten().chain([smallest]).enumerate() {
                    let (offset, phantoms) = shape.place_header(serial as u32);
                    let end = if phantoms.is_empty() { shape.bytes } else { phantoms.end * size };
                    assert!(phantoms.start * size <= offset && offset < Label::HEADER_REACH);
                    assert!(offset + header_size(shape.positions) <= end && end <= shape.bytes);
                    assert!(shape.positions < usize::from(u16::MAX));
                }
            }
        }
    }
}
