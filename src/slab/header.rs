//! One slab: its header, followed by a state byte for each slot and then the free map.

use core::cell::Cell;
use core::ptr::NonNull;

use super::shape::{Shape, map_offset};
use super::slot::{FREE, PHANTOM};
use super::{Label, Slot, Use};
use crate::NodeId;
use crate::arena::poison;
use crate::frames::{Effort, Frames};
use crate::platform::Platform;
use crate::sync::AtomicU8;

const WORD: usize = usize::BITS as usize;

/// The cells and the free map belong to whoever holds the depot's lock, or to the only holder of a
/// slab that is in no depot. The other fields never change.
#[repr(C)]
pub(super) struct Header {
    pub(super) next: Cell<Option<Slab>>,
    pub(super) previous: Cell<Option<Slab>>,
    start: NonNull<u8>,
    /// The address of the typed cache; 0 for a size class.
    pub(super) owner: usize,
    size: u32,
    positions: u16,
    pub(super) slots: u16,
    pub(super) free: Cell<u16>,
    /// No word of the free map before this one has a bit set.
    first_word: Cell<u16>,
    pub(super) frames: u8,
    /// Which of its depot's lists the slab is on.
    pub(super) list: Cell<u8>,
    /// `2^16 / slots`, so that filing by fullness takes no division.
    pub(super) per_slot: u16,
}

/// A slab that has not been released.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Slab(NonNull<Header>);

// SAFETY: a slab is plain memory from the frames, and the rule on `Header` holds on any CPU.
unsafe impl Send for Slab {}

/// What a depot's slabs have in common.
#[derive(Clone, Copy)]
pub(super) struct Recipe {
    pub(super) purpose: Use,
    pub(super) owner: usize,
    pub(super) size: usize,
    pub(super) align: usize,
    pub(super) node: Option<NodeId>,
}

/// What a depot says about the slab it needs next.
#[derive(Clone, Copy)]
pub(super) struct Want {
    pub(super) shelf: usize,
    pub(super) held_frames: usize,
    pub(super) serial: u32,
}

impl Slab {
    /// Makes an empty slab, for the shelf that `shelf_of` names for its address. Only the smallest
    /// shape is worth a full effort. Call it with no lock held.
    pub(super) fn obtain<P: Platform>(
        frames: &Frames<P>,
        recipe: Recipe,
        want: Want,
        effort: Effort,
        shelf_of: impl FnOnce(usize) -> usize,
    ) -> Option<(Self, usize)> {
        let label = |shelf, shape: Shape| {
            Label::new(recipe.purpose, shelf).with_header(shape.place_header(want.serial).0)
        };
        let take = |shape: Option<Shape>, effort| {
            let (shape, label) = (shape?, label(want.shelf, shape?));
            let tag = |index| label.tag(index);
            Some((frames.take_tagged(shape.frames, recipe.align, recipe.node, effort, tag)?, shape))
        };
        let preferred = Shape::preferred(recipe.size, want.held_frames, P::FRAME_SIZE);
        let (start, shape) = take(preferred, Effort::Quick)
            .or_else(|| take(Shape::smallest(recipe.size, P::FRAME_SIZE), effort))?;
        let shelf = shelf_of(start.addr().get());
        if shelf != want.shelf {
            for index in 0..shape.frames {
                // SAFETY: the frame is one of those just taken.
                unsafe {
                    frames.retag(start.add(index * P::FRAME_SIZE), label(shelf, shape).tag(index));
                }
            }
        }
        // SAFETY: the frames were just taken for this shape.
        Some((unsafe { Self::format(start, shape, want.serial, recipe.owner) }, shelf))
    }

    /// # Safety
    /// `start` is the caller's own run of `shape.frames` frames.
    unsafe fn format(start: NonNull<u8>, shape: Shape, serial: u32, owner: usize) -> Self {
        let (offset, phantoms) = shape.place_header(serial);
        let slots = shape.slots() as u16;
        // SAFETY: the shape keeps the header, the states and the map inside the run, word-aligned.
        unsafe {
            let slab = Self(start.add(offset).cast());
            slab.0.write(Header {
                next: Cell::new(None),
                previous: Cell::new(None),
                start,
                owner,
                size: shape.size as u32,
                positions: shape.positions as u16,
                slots,
                free: Cell::new(slots),
                first_word: Cell::new(0),
                frames: shape.frames as u8,
                list: Cell::new(0),
                per_slot: u16::MAX / slots,
            });
            for index in 0..shape.positions {
                slab.state(index).write(AtomicU8::new(FREE));
            }
            for index in phantoms.clone().chain([shape.positions]) {
                slab.state(index).write(AtomicU8::new(PHANTOM));
            }
            for word in 0..shape.positions.div_ceil(WORD) {
                let below = |end: usize| match end.saturating_sub(word * WORD) {
                    bits @ ..WORD => (1 << bits) - 1,
                    _ => usize::MAX,
                };
                let covered = below(phantoms.end) & !below(phantoms.start);
                slab.word(word).write(below(shape.positions) & !covered);
            }
            slab
        }
    }

    /// Returns the frames. Call it with no lock held.
    ///
    /// # Safety
    /// The slab is empty, in no depot, and not used again.
    pub(super) unsafe fn release<P: Platform>(self, frames: &Frames<P>) {
        let header = self.header();
        if poison::ENABLED {
            for index in 0..usize::from(header.positions) {
                // SAFETY: the index is one of the slab's.
                unsafe { self.slot(index) }.check_poison(frames, self.slot_size());
            }
        }
        let (start, count) = (header.start, usize::from(header.frames));
        // SAFETY: this is the run that `obtain` took, and nobody uses it.
        unsafe { frames.give_tagged(start, count) };
    }

    /// # Safety
    /// `label` is that of the slab frame at `address`.
    #[inline(always)]
    pub(super) unsafe fn holding<P: Platform>(
        frames: &Frames<P>,
        label: Label,
        address: usize,
    ) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self::around(frames.pointer(address), label.offset_in_slab::<P>(address), label) }
    }

    /// # Safety
    /// `label` is that of the slab frame at `inside`, which is at `offset` in the slab and may reach
    /// all of it.
    #[inline(always)]
    pub(super) unsafe fn around(inside: *mut u8, offset: usize, label: Label) -> Self {
        let header = inside.wrapping_sub(offset).wrapping_add(label.header());
        // SAFETY: the header is inside a tagged run, and none of those holds address 0.
        Self(unsafe { NonNull::new_unchecked(header.cast()) })
    }

    #[inline(always)]
    pub(super) fn header(&self) -> &Header {
        // SAFETY: the slab has not been released, and nothing borrows a header mutably.
        unsafe { self.0.as_ref() }
    }

    pub(super) fn header_address(self) -> usize {
        self.0.addr().get()
    }

    #[inline]
    pub(super) fn slot_size(self) -> usize {
        self.header().size as usize
    }

    /// # Safety
    /// `index` is at most the number of positions.
    #[inline(always)]
    pub(super) unsafe fn state(self, index: usize) -> NonNull<AtomicU8> {
        // SAFETY: that many state bytes follow the header, and one more for the tail.
        unsafe { self.0.add(1).cast::<AtomicU8>().add(index) }
    }

    /// # Safety
    /// As for [`Slab::state`].
    #[inline]
    pub(super) unsafe fn slot(self, index: usize) -> Slot {
        // SAFETY: the caller's promise keeps both pointers inside the slab or at its end.
        unsafe {
            let block = self.header().start.add(index * self.slot_size());
            Slot { block, state: self.state(index) }
        }
    }

    /// # Safety
    /// The free map has a word at `index`.
    #[inline]
    unsafe fn word(self, index: usize) -> NonNull<usize> {
        let offset = map_offset(usize::from(self.header().positions));
        // SAFETY: the map lies at that offset.
        unsafe { self.0.byte_add(offset).cast::<usize>().add(index) }
    }

    /// The word of the free map and the bit in it that stand for `slot`.
    ///
    /// # Safety
    /// `slot` is one of this slab's.
    #[inline]
    unsafe fn bit(self, slot: Slot) -> (usize, usize) {
        // SAFETY: both are state bytes of this slab.
        let index = unsafe { slot.state.offset_from_unsigned(self.state(0)) };
        (index / WORD, 1 << (index % WORD))
    }

    /// Takes the lowest `count` free slots.
    ///
    /// # Safety
    /// The caller holds the depot's lock, and that many are free.
    #[inline]
    pub(super) unsafe fn take(self, count: usize, mut each: impl FnMut(Slot)) {
        let header = self.header();
        let (start, size) = (header.start, self.slot_size());
        let (mut index, mut left) = (usize::from(header.first_word.get()), count);
        loop {
            // SAFETY: free slots remain at or after this word, and each set bit is a slot.
            unsafe {
                let word = self.word(index);
                let mut bits = word.read();
                while bits != 0 && left != 0 {
                    let at = index * WORD + bits.trailing_zeros() as usize;
                    each(Slot { block: start.add(at * size), state: self.state(at) });
                    bits &= bits - 1;
                    left -= 1;
                }
                word.write(bits);
            }
            if left == 0 {
                break;
            }
            index += 1;
        }
        header.first_word.set(index as u16);
        header.free.set(header.free.get() - count as u16);
    }

    /// Puts a slot in the free map. `false` if it was there, which takes two frees that raced.
    ///
    /// # Safety
    /// The caller holds the depot's lock, and `slot` is one of this slab's.
    #[inline]
    pub(super) unsafe fn put(self, slot: Slot) -> bool {
        let header = self.header();
        // SAFETY: the caller's promise.
        let (index, bit, word) = unsafe {
            let (index, bit) = self.bit(slot);
            (index, bit, self.word(index).as_mut())
        };
        if *word & bit != 0 {
            return false;
        }
        *word |= bit;
        header.first_word.set(header.first_word.get().min(index as u16));
        header.free.set(header.free.get() + 1);
        true
    }

    /// # Safety
    /// As for [`Slab::put`].
    pub(super) unsafe fn is_free(self, slot: Slot) -> bool {
        // SAFETY: the caller's promise.
        unsafe {
            let (index, bit) = self.bit(slot);
            self.word(index).read() & bit != 0
        }
    }

    /// Whether the free map agrees with the count, and has no slot that the user holds.
    ///
    /// # Safety
    /// The caller holds the depot's lock.
    pub(super) unsafe fn is_consistent(self) -> bool {
        let header = self.header();
        let first = usize::from(header.first_word.get()) * WORD;
        let mut free = 0;
        for index in 0..usize::from(header.positions) {
            // SAFETY: the index is one of the slab's, and the lock is held.
            let slot = unsafe { self.slot(index) };
            // SAFETY: as above.
            if unsafe { self.is_free(slot) } {
                if index < first || slot.is_held() {
                    return false;
                }
                free += 1;
            }
        }
        free == header.free.get()
    }
}
