//! One slab: its header, followed by a state byte for each slot and then the free map.

use core::cell::{Cell, UnsafeCell};
use core::ptr::NonNull;

use super::shape::{FIXED_HEADER, SlabShape, map_offset};
use super::slot::{FREE, RESERVED};
use super::{FrameUse, Slot, SlotSpec};
use crate::platform::Platform;
use crate::sync::{AtomicU8, Links, Magazine, Nodes};

const WORD: usize = usize::BITS as usize;

/// The cells and the free map belong to whoever holds the depot's lock, or to the only holder of a
/// slab that is in no depot. The other fields never change.
#[repr(C)]
pub(super) struct SlabHeader {
    links: UnsafeCell<Links<Slab>>,
    pub(super) start: NonNull<u8>,
    /// The address of the typed cache; 0 for a size class.
    pub(super) owner: usize,
    pub(super) size: u32,
    pub(super) frames: u32,
    pub(super) positions: u16,
    pub(super) slots: u16,
    pub(super) free: Cell<u16>,
    /// Which of its depot's lists the slab is on.
    pub(super) list: Cell<u8>,
}
const _: () = assert!(size_of::<SlabHeader>() == FIXED_HEADER);

/// A formatted slab. Whoever frees its frames, or hands out a run, promises that no copy is used again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Slab(NonNull<SlabHeader>);

// SAFETY: a slab is plain memory from the frames, and the rule on `SlabHeader` holds on any CPU.
unsafe impl Send for Slab {}

/// Lets a list reach the links of slabs.
pub(super) struct SlabLinks(());

impl SlabLinks {
    /// # Safety
    /// It is used only on slabs whose cells are the caller's.
    pub(super) const unsafe fn new() -> Self {
        Self(())
    }
}

impl Nodes<Slab> for SlabLinks {
    #[inline]
    fn links(&mut self, slab: Slab) -> &mut Links<Slab> {
        // SAFETY: promised to `new`.
        unsafe { &mut *slab.header().links.get() }
    }
}

impl Slab {
    /// Writes an empty slab.
    ///
    /// # Safety
    /// `start` is the caller's own run of `shape.frames` frames, and `shape` is for `spec`.
    pub(super) unsafe fn format(
        start: NonNull<u8>,
        spec: &SlotSpec,
        shape: &SlabShape,
        seed: usize,
    ) -> Self {
        let ((offset, reserved), positions) = (shape.place_header(seed), shape.positions);
        let slots = (positions - reserved.len()) as u16;
        // SAFETY: the shape keeps the header, the states and the map inside the run, word-aligned.
        unsafe {
            let slab = Self(start.add(offset).cast());
            slab.0.write(SlabHeader {
                links: UnsafeCell::new(Links::NONE),
                start,
                owner: spec.owner,
                size: spec.size as u32,
                frames: shape.frames as u32,
                positions: positions as u16,
                slots,
                free: Cell::new(slots),
                list: Cell::new(0),
            });
            for index in 0..positions {
                slab.state(index).write(AtomicU8::new(FREE));
            }
            for word in 0..positions.div_ceil(WORD) {
                slab.word(word).write(usize::MAX >> ((word + 1) * WORD).saturating_sub(positions));
            }
            slab.state(positions).write(AtomicU8::new(RESERVED));
            for index in reserved {
                slab.state(index).write(AtomicU8::new(RESERVED));
                *slab.word(index / WORD).as_ptr() ^= 1 << (index % WORD);
            }
            slab
        }
    }

    /// # Safety
    /// `tag` is that of the slab frame around `inside`, which may reach all of the slab.
    #[inline(always)]
    pub(super) unsafe fn at<P: Platform>(inside: *mut u8, tag: FrameUse) -> Self {
        let header =
            inside.wrapping_sub(tag.offset_in_slab::<P>(inside.addr())).wrapping_add(tag.header());
        // SAFETY: the header is inside a tagged run, and none of those holds address 0.
        Self(unsafe { NonNull::new_unchecked(header.cast()) })
    }

    #[inline]
    pub(super) fn header(&self) -> &SlabHeader {
        // SAFETY: the slab is formatted, and what changes in its header is in cells.
        unsafe { self.0.as_ref() }
    }

    pub(super) fn address(self) -> usize {
        self.0.addr().get()
    }

    /// # Safety
    /// `index` is at most the number of positions.
    #[inline]
    pub(super) unsafe fn state(self, index: usize) -> NonNull<AtomicU8> {
        debug_assert!(index <= self.header().positions.into());
        // SAFETY: that many state bytes follow the header, and one more for the tail.
        unsafe { self.0.add(1).cast::<AtomicU8>().add(index) }
    }

    /// # Safety
    /// As for [`Slab::state`], and the slab outlives the result.
    #[inline]
    pub(super) unsafe fn slot(self, index: usize) -> Slot {
        let header = self.header();
        // SAFETY: the caller's promise keeps both pointers inside the slab or at its end.
        unsafe { Slot::new(header.start.add(index * header.size as usize), self.state(index)) }
    }

    /// # Safety
    /// The free map has a word at `index`.
    #[inline]
    unsafe fn word(self, index: usize) -> NonNull<usize> {
        let positions = self.header().positions.into();
        debug_assert!(index * WORD < positions);
        // SAFETY: the map lies at that offset.
        unsafe { self.0.byte_add(map_offset(positions)).cast::<usize>().add(index) }
    }

    /// Whether `slot` is one of this slab's.
    #[inline]
    pub(super) fn has(self, slot: Slot) -> bool {
        let index = slot.state().addr().get().wrapping_sub(self.address() + FIXED_HEADER);
        index < usize::from(self.header().positions) * size_of::<AtomicU8>()
    }

    /// The word of the free map that has `slot`, and its bit there.
    ///
    /// # Safety
    /// `slot` is one of this slab's. Using the word needs the depot's lock.
    #[inline]
    pub(super) unsafe fn bit(self, slot: Slot) -> (*mut usize, usize) {
        // SAFETY: both are state bytes of this slab.
        unsafe {
            let index = slot.state().offset_from_unsigned(self.state(0));
            (self.word(index / WORD).as_ptr(), 1 << (index % WORD))
        }
    }

    /// Puts a slot in the free map. Returns 1 for the caller to add to the count of free slots, or 0 if it
    /// was there already, which takes two frees that raced.
    ///
    /// # Safety
    /// The caller holds the depot's lock, and `slot` is one of this slab's.
    #[inline]
    pub(super) unsafe fn free(self, slot: Slot) -> u16 {
        // SAFETY: the caller's promise.
        unsafe {
            let (word, bit) = self.bit(slot);
            u16::from(word.replace(*word | bit) & bit == 0)
        }
    }

    /// Moves the lowest `count` free slots to a magazine that has room for them.
    ///
    /// # Safety
    /// The caller holds the depot's lock, and that many are free, which is not 0.
    #[inline]
    pub(super) unsafe fn alloc(self, count: usize, magazine: &mut Magazine<Slot>) {
        let header = self.header();
        debug_assert!((1..=header.free.get().into()).contains(&count));
        header.free.set(header.free.get() - count as u16);
        // SAFETY: free slots remain at or after the word that is read, and each set bit is a slot.
        unsafe {
            let (start, size, map) = (header.start, header.size as usize, self.word(0));
            let (mut word, mut bits) = (0, map.read());
            magazine.fill(count, |_| {
                while bits == 0 {
                    word += 1;
                    bits = map.add(word).read();
                }
                let index = word * WORD + bits.trailing_zeros() as usize;
                bits &= bits - 1;
                map.add(word).write(bits);
                Slot::new(start.add(index * size), self.state(index))
            });
        }
    }

    /// Whether the free map agrees with the count, and has no slot that the user holds.
    ///
    /// # Safety
    /// The caller holds the depot's lock.
    pub(super) unsafe fn is_consistent(self) -> bool {
        // SAFETY: each index is one of the slab's, and the lock is held.
        let free = (0..self.header().positions.into()).try_fold(0, |free, index| unsafe {
            let slot = self.slot(index);
            let (word, bit) = self.bit(slot);
            if *word & bit == 0 { Some(free) } else { (!slot.is_held()).then_some(free + 1) }
        });
        free == Some(self.header().free.get())
    }
}
