//! One slab of a pool: its slots, and the bits that say which are live and which are marked.
//!
//! ```text
//! | header | live, marked | live, marked | ... | padding | slot 0 | slot 1 | ... |
//! ```
//!
//! A slab is a power of two long and aligned to its length, so masking any address gives the only
//! slab that could hold it. A slot holds a `T` exactly while its live bit is set.

use core::cell::Cell;
use core::marker::PhantomData;
use core::ptr::NonNull;

use crate::platform::Platform;

const GROUP: usize = u32::BITS as usize;

/// The state of 32 slots.
#[derive(Default)]
struct Bits {
    live: Cell<u32>,
    marked: Cell<u32>,
}

pub(super) struct PoolHeader {
    /// The next slab on the same list of the pool.
    pub(super) next: Cell<Option<NonNull<PoolHeader>>>,
    /// The next slab in the same bucket of the directory.
    pub(super) chain: Cell<Option<NonNull<PoolHeader>>>,
    live: Cell<u16>,
    /// No earlier group has a free slot.
    cursor: Cell<u16>,
    /// Differs from the pool's while the slab waits to be swept.
    pub(super) phase: Cell<bool>,
}

/// A slab that is in use. Its pool is the only user, and drops each copy before freeing it.
pub(super) struct PoolSlab<T, P>(NonNull<PoolHeader>, PhantomData<fn() -> (T, P)>);

impl<T, P> Clone for PoolSlab<T, P> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T, P> Copy for PoolSlab<T, P> {}

const fn bookkeeping(slots: usize) -> usize {
    size_of::<PoolHeader>() + slots.div_ceil(GROUP) * size_of::<Bits>()
}

/// Slots end where the slab does, and their size is a multiple of their alignment.
const fn slots_in(bytes: usize, slot: usize) -> usize {
    let (mut fits, mut too_many) = (0, bytes / slot + 1);
    while fits + 1 < too_many {
        let slots = (fits + too_many) / 2;
        if bookkeeping(slots) + slots * slot <= bytes {
            fits = slots;
        } else {
            too_many = slots;
        }
    }
    fits
}

impl<T, P: Platform> PoolSlab<T, P> {
    /// Objects of no size still need an address each.
    pub(super) const SLOT: usize =
        if size_of::<T>() == 0 { align_of::<T>() } else { size_of::<T>() };

    /// The smallest length that loses at most an eighth to the header and padding.
    pub(super) const BYTES: usize = {
        let mut bytes = P::FRAME_SIZE;
        loop {
            let slots = slots_in(bytes, Self::SLOT);
            let useful = slots * Self::SLOT + bookkeeping(slots) - size_of::<PoolHeader>();
            if bytes - useful <= bytes / 8 {
                assert!(slots <= u16::MAX as usize, "a slab counts its objects in 16 bits");
                break bytes;
            }
            bytes *= 2;
        }
    };

    pub(super) const SLOTS: usize = slots_in(Self::BYTES, Self::SLOT);
    pub(super) const FRAMES: usize = Self::BYTES / P::FRAME_SIZE;
    const GROUPS: usize = Self::SLOTS.div_ceil(GROUP);
    const FIRST: usize = Self::BYTES - Self::SLOTS * Self::SLOT;

    /// Makes an empty slab.
    ///
    /// # Safety
    ///
    /// `memory` is `BYTES` long, aligned to that, and the slab's alone while any copy is used.
    pub(super) unsafe fn create(memory: NonNull<u8>, phase: bool) -> Self {
        let header = memory.cast::<PoolHeader>();
        // SAFETY: the header and the groups fit before the first slot, and are aligned.
        unsafe {
            header.write(PoolHeader {
                next: Cell::new(None),
                chain: Cell::new(None),
                live: Cell::new(0),
                cursor: Cell::new(0),
                phase: Cell::new(phase),
            });
            header.add(1).cast::<Bits>().write_bytes(0, Self::GROUPS);
        }
        Self(header, PhantomData)
    }

    /// # Safety
    ///
    /// `header` came from [`raw`](Self::raw) on a slab of this type that is still in use.
    pub(super) unsafe fn from_raw(header: NonNull<PoolHeader>) -> Self {
        Self(header, PhantomData)
    }

    pub(super) fn raw(self) -> NonNull<PoolHeader> {
        self.0
    }

    pub(super) fn header(&self) -> &PoolHeader {
        // SAFETY: `create` wrote it, and it changes only through its cells.
        unsafe { self.0.as_ref() }
    }

    fn groups(&self) -> &[Bits] {
        // SAFETY: as for the header, which they follow.
        unsafe { NonNull::slice_from_raw_parts(self.0.add(1).cast(), Self::GROUPS).as_ref() }
    }

    pub(super) fn len(self) -> usize {
        self.header().live.get().into()
    }

    pub(super) fn is_full(self) -> bool {
        self.len() == Self::SLOTS
    }

    /// The slot that `address`, which is inside the slab, falls in.
    pub(super) fn index_of(address: usize) -> Option<usize> {
        Some((address % Self::BYTES).checked_sub(Self::FIRST)? / Self::SLOT)
    }

    pub(super) fn slot(self, index: usize) -> NonNull<T> {
        assert!(index < Self::SLOTS);
        // SAFETY: the slot is inside the slab.
        unsafe { self.0.byte_add(Self::FIRST + index * Self::SLOT).cast() }
    }

    /// The objects of one group that count as alive. Before its sweep, only the marked ones do.
    fn alive(self, group: usize, phase: bool) -> u32 {
        let bits = &self.groups()[group];
        if self.header().phase.get() == phase { bits.live.get() } else { bits.marked.get() }
    }

    pub(super) fn is_alive(self, index: usize, phase: bool) -> bool {
        self.alive(index / GROUP, phase) >> (index % GROUP) & 1 != 0
    }

    pub(super) fn each_alive(self, phase: bool) -> impl Iterator<Item = usize> {
        (0..Self::GROUPS).flat_map(move |group| indices(group, self.alive(group, phase)))
    }

    /// Marks the slot if it is live, and says whether that changed anything.
    pub(super) fn mark(self, index: usize) -> bool {
        let bits = &self.groups()[index / GROUP];
        let new = 1 << (index % GROUP) & bits.live.get() & !bits.marked.get();
        bits.marked.set(bits.marked.get() | new);
        new != 0
    }

    pub(super) fn is_marked(self, index: usize) -> bool {
        self.groups()[index / GROUP].marked.get() >> (index % GROUP) & 1 != 0
    }

    /// Moves `value` into the first free slot. The slab must not be full.
    pub(super) fn insert(self, value: T) -> NonNull<T> {
        let (header, groups) = (self.header(), self.groups());
        let mut group = usize::from(header.cursor.get());
        while groups[group].live.get() == u32::MAX {
            group += 1;
        }
        let live = &groups[group].live;
        let bit = live.get().trailing_ones();
        let slot = self.slot(group * GROUP + bit as usize);
        // SAFETY: the slot is free, and aligned for a `T`.
        unsafe { slot.write(value) };
        live.set(live.get() | 1 << bit);
        header.cursor.set(group as u16);
        header.live.set(header.live.get() + 1);
        slot
    }

    /// Drops each unmarked object, taking one from `objects` for each. The marks stay, so that if a
    /// destructor panics the sweep can be repeated.
    ///
    /// # Safety
    ///
    /// No reference to an object of this slab exists.
    pub(super) unsafe fn finalize_unmarked(self, objects: &mut usize) {
        let header = self.header();
        header.cursor.set(0);
        for (group, bits) in self.groups().iter().enumerate() {
            let dead = bits.live.get() & !bits.marked.get();
            let mut forget = |slots: u32| {
                bits.live.set(bits.live.get() & !slots);
                header.live.set(header.live.get() - slots.count_ones() as u16);
                *objects -= slots.count_ones() as usize;
            };
            if !core::mem::needs_drop::<T>() {
                forget(dead);
                continue;
            }
            for index in indices(group, dead) {
                forget(1 << (index % GROUP));
                // SAFETY: the slot held a `T`, and with its bit clear nothing reaches it again.
                unsafe { self.slot(index).drop_in_place() };
            }
        }
    }

    pub(super) fn clear_marks(self) {
        self.groups().iter().for_each(|bits| bits.marked.set(0));
    }
}

fn indices(group: usize, mut bits: u32) -> impl Iterator<Item = usize> {
    core::iter::from_fn(move || {
        let bit = (bits != 0).then(|| bits.trailing_zeros())?;
        bits &= bits - 1;
        Some(group * GROUP + bit as usize)
    })
}

/// A stack of slabs, linked through their headers.
pub(super) struct SlabStack<T, P>(Option<PoolSlab<T, P>>);

impl<T, P: Platform> SlabStack<T, P> {
    pub(super) const EMPTY: Self = Self(None);

    pub(super) fn top(&self) -> Option<PoolSlab<T, P>> {
        self.0
    }

    /// `slab` must be on no other list.
    pub(super) fn push(&mut self, slab: PoolSlab<T, P>) {
        slab.header().next.set(self.0.replace(slab).map(PoolSlab::raw));
    }

    pub(super) fn pop(&mut self) {
        self.0 = self.0.and_then(Self::after);
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = PoolSlab<T, P>> {
        core::iter::successors(self.0, |&slab| Self::after(slab))
    }

    fn after(slab: PoolSlab<T, P>) -> Option<PoolSlab<T, P>> {
        // SAFETY: `push` made the link, and a slab leaves its list before it is freed.
        slab.header().next.get().map(|next| unsafe { PoolSlab::from_raw(next) })
    }
}
