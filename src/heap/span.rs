//! A span: frames cut into chunks of any number of granules.
//!
//! ```text
//! | header, a state byte for each granule, free map | chunk | gap | chunk | chunk | gap |
//! ```
//!
//! The state of a live chunk's first granule is its class. The free map has a bit for each granule of a gap,
//! so free neighbours are joined by being next to each other.

use super::class::{Class, GRANULE, SPAN};
use crate::MisuseKind;
use crate::base::hint::prefetch;
use crate::platform::Platform;
use crate::slab::{HEADER, Shape, Slab, Slot, State};

const WORDS: usize = 9;

/// The most bytes in a span. Were it a power of two, all records would compete for the same sets of the
/// processor's cache.
pub(super) const LONGEST_SPAN: usize = 68 << 10;

/// The most granules that a record takes, and the most that every span of full length has beside it.
pub(super) const RECORD: usize =
    (HEADER + LONGEST_SPAN / GRANULE + size_of::<FreeMap>()).div_ceil(GRANULE);
pub(super) const MOST_GRANULES: usize = (64 << 10) / GRANULE - RECORD;

pub(super) fn shape<P: Platform>(frames: usize) -> Shape {
    let places = frames * P::FRAME_SIZE / GRANULE;
    let states = places.next_multiple_of(8);
    let reserved = 0..(HEADER + states + size_of::<FreeMap>()).div_ceil(GRANULE);
    Shape { frames, slot_size: None, places, reserved, states, record: Some(0) }
}

/// The block that would start at `address` in a span or a run, if it has a state byte.
#[inline]
pub(super) fn block_at(slab: Slab, address: usize) -> Option<Slot> {
    // An offset that is not whole granules becomes huge.
    let index = address.wrapping_sub(slab.start.addr().get()).rotate_right(GRANULE.ilog2());
    let block = slab.start.with_addr(address.try_into().ok()?);
    // SAFETY: the state byte is that granule's.
    (index < slab.states.into()).then(|| unsafe { Slot::new(block, slab.state(index)) })
}

/// A span starts with its header, so a chunk's state can be fetched while that is still on its way. For a run
/// this fetches some line near its record, to no effect.
#[inline]
pub(super) fn prefetch_state(slab: Slab, address: usize) {
    let index = address.wrapping_sub(slab.address()) / GRANULE % (WORDS * 64).next_power_of_two();
    prefetch(slab.address().wrapping_add(HEADER + index));
}

/// The live block at an address in a span or a run, or what is wrong with that address.
#[inline]
pub(super) fn find(slab: Slab, address: usize) -> Result<Slot, MisuseKind> {
    let held = block_at(slab, address).filter(|slot| slot.get().check(true).is_ok());
    held.ok_or_else(|| diagnose(slab, address))
}

/// Looks back for the nearest block that is live.
#[cold]
fn diagnose(slab: Slab, address: usize) -> MisuseKind {
    let start = slab.start.addr().get();
    let last = if slab.owner == SPAN { (address - start) / GRANULE } else { 0 };
    let mut before = (0..=last).rev().filter_map(|index| block_at(slab, start + index * GRANULE));
    let Some(slot) = before.find(|slot| slot.get() != State::IDLE) else {
        return MisuseKind::Double;
    };
    let size = Class::held(slot.get()).map_or(GRANULE, Class::size);
    let is_inside = slab.owner != SPAN || address - slot.address() < size;
    slot.get().check(false).err().filter(|_| is_inside).unwrap_or(MisuseKind::Double)
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct FreeMap([u64; WORDS]);

impl FreeMap {
    pub(super) const FULL: Self = Self([0; WORDS]);

    /// # Safety
    /// `span` is a span, and the result is used only under its depot's lock and with no other like it.
    #[inline]
    pub(super) unsafe fn of<'a>(span: Slab) -> &'a mut Self {
        // SAFETY: `shape` leaves room for it after the state bytes, at a multiple of 8.
        unsafe { span.state(span.states.into()).cast().as_mut() }
    }

    /// Turns granules that are all free into taken ones, or the reverse. `len` is not 0.
    #[inline]
    pub(super) fn flip(&mut self, first: usize, len: usize) {
        let last = first + len - 1;
        self.0[first / 64] ^= !(!0 << (first % 64));
        self.0[first / 64..=last / 64].iter_mut().for_each(|word| *word = !*word);
        self.0[last / 64] ^= !1 << (last % 64);
    }

    /// How many granules from `first` on are free.
    #[inline]
    pub(super) fn free_from(&self, first: usize) -> usize {
        let (mut word, mut taken) = (first / 64, !self.0[first / 64] & !0 << (first % 64));
        // The map is longer than any span, so its last bit is never set.
        while taken == 0 {
            word += 1;
            taken = !self.0[word];
        }
        word * 64 + taken.trailing_zeros() as usize - first
    }

    /// How many granules just before `end` are free.
    #[inline]
    pub(super) fn free_before(&self, end: usize) -> usize {
        let (mut word, mut taken) = (end / 64, !self.0[end / 64] & !(!0 << (end % 64)));
        // The first granule is the record's.
        while taken == 0 {
            word -= 1;
            taken = !self.0[word];
        }
        end + taken.leading_zeros() as usize - (word + 1) * 64
    }

    /// Calls `visit` with the first granule and the length of each gap. A loop for each word would end where the
    /// processor cannot foresee, so there is one loop over all edges.
    #[inline]
    pub(super) fn each_gap(&self, mut visit: impl FnMut(usize, usize)) {
        let (mut words, mut len, mut carry) = ([(0, 0); WORDS + 1], 0, 0);
        for (index, &word) in self.0.iter().enumerate() {
            let edges = word ^ (word << 1 | carry);
            words[len] = (edges, index * 64);
            (len, carry) = (len + usize::from(edges != 0), word >> 63);
        }
        let (mut at, mut edges) = (0, words[0].0);
        while edges != 0 {
            let mut next = || {
                let edge = words[at].1 + edges.trailing_zeros() as usize;
                edges &= edges - 1;
                let is_done = edges == 0;
                edges |= words[at + 1].0 & u64::from(is_done).wrapping_neg();
                at += usize::from(is_done);
                edge
            };
            let (first, end) = (next(), next());
            visit(first, end - first);
        }
    }

    pub(super) fn longest_gap(&self) -> usize {
        let mut longest = 0;
        self.each_gap(|_, len| longest = longest.max(len));
        longest
    }
}
