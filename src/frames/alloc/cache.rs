//! What one CPU keeps: *shelves* of what it freed last, and *claims* on the blocks that it allocates from.

use core::mem::take;

use crate::base::extent::{Extent, FrameShift};
use crate::base::hint::cold_path;
use crate::frames::meta::{
    BLOCK, BlockRef, Descriptor, FreeMap, Holder, Label, Lifetime, Link, Moved, Owned, Owner,
    Record, ZoneKey,
};
use crate::frames::zone::{Claimed, Constraints};
use crate::sync::{AtomicU8, Ordering};
use crate::{NodeId, PhysAddr};

/// The longest run that is shelved: 256 KiB with 4 KiB frames, which covers stacks, packets and buffers.
pub(super) const LONGEST: usize = 64;
/// Single frames have a shelf for each lifetime. The others are for unmovable runs, one for each length.
pub(super) const SHELVES: usize = LONGEST + 2;
pub(super) const DEPTH: usize = 16;

#[inline]
pub(super) fn shelf_for(frames: usize, lifetime: Lifetime) -> Option<usize> {
    let is_shelved = frames <= LONGEST && lifetime == Lifetime::Unmovable;
    if frames > 1 { is_shelved.then_some(frames + 1) } else { Some(lifetime as usize) }
}

/// What a run takes of a cache's `run_room`.
#[inline]
pub(super) const fn room_for(frames: usize) -> u32 {
    if frames > 1 { frames as u32 } else { 0 }
}

/// The length of the runs on a shelf.
#[inline]
pub(super) const fn length_on(shelf: usize) -> usize {
    if shelf < 3 { 1 } else { shelf - 1 }
}

/// How many caches there are, a power of two or none, and each one's share of memory in frames.
#[derive(Clone, Copy, Default)]
pub(crate) struct CacheSize {
    pub(crate) caches: usize,
    pub(crate) share: u32,
}

impl CacheSize {
    /// The most frames that a claim holds.
    #[inline]
    pub(super) fn batch(self) -> u32 {
        (self.share / 128).clamp(8, BLOCK as u32)
    }

    /// In little memory runs share the claims of single frames.
    #[inline]
    pub(super) fn run_claims(self) -> u32 {
        if self.batch() >= 256 { 3 } else { 0 }
    }

    /// The most frames on one cache's shelves of runs.
    pub(super) fn run_room(self) -> u32 {
        (self.share / 48).min((3..SHELVES).map(|it| length_on(it) as u32 * DEPTH as u32).sum())
    }
}

/// A stack that is never refilled. What is on it is marked as `Kept`, so a second free of it is seen.
#[repr(C)]
pub(super) struct Shelf {
    depth: usize,
    /// Each comes with its descriptor, which saves the allocation a lookup.
    runs: [(PhysAddr, *const AtomicU8); DEPTH],
}

impl Shelf {
    #[inline]
    pub(super) fn runs(&self) -> &[(PhysAddr, *const AtomicU8)] {
        &self.runs[..self.depth.min(DEPTH)]
    }

    /// Keeps a run of a block that its cache `takes`.
    #[inline(always)]
    pub(super) fn push(&mut self, block: BlockRef, run: Owned, shift: FrameShift) {
        let Extent { start, end } = run.hand_out();
        self.runs[self.depth] = (shift.address(start), block.byte(start.offset()));
        self.depth += 1;
        block.set(start.offset(), Descriptor::of(Holder::of(Owner::Kept), end - start > 1));
    }

    /// Hands out the newest with that descriptor. A run's length is still recorded.
    #[inline]
    pub(super) fn pop(&mut self, descriptor: Descriptor) -> Option<PhysAddr> {
        let top = self.depth.checked_sub(1)?;
        self.depth = top;
        // SAFETY: the depth is at most `DEPTH`. The pointer was a descriptor's, and `rebase` empties the shelves.
        unsafe {
            let (start, byte) = *self.runs.get_unchecked(top);
            (*byte).store(descriptor.0, Ordering::Relaxed);
            Some(start)
        }
    }

    /// Takes the newest off, to be freed. It has that many `frames`.
    pub(super) fn unload(&mut self, frames: usize, shift: FrameShift) -> Option<Owned> {
        let start = shift.floor(self.runs().last()?.0);
        self.depth -= 1;
        // SAFETY: `push` consumed its owner, and it has now left the shelf.
        Some(unsafe { Owned::new(Extent::at(start, frames), false) })
    }
}

/// Free frames of one block, which only this CPU may hand out. Their descriptors still say that they are free, so
/// giving them up is cheap.
#[repr(C)]
pub(super) struct Claim {
    /// Those of the row that single frames are taken from. They are not in `map`.
    word: u64,
    /// That row's first descriptor and first address, and its number.
    descriptors: *const AtomicU8,
    base: u64,
    row: u32,
    clean: bool,
    block: Link<Record>,
    map: FreeMap,
}

impl Claim {
    /// Hands out its lowest frame, with that descriptor.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn take_frame(
        &mut self,
        descriptor: Descriptor,
        shift: FrameShift,
    ) -> Option<PhysAddr> {
        if self.word == 0 {
            cold_path();
            while self.map.0[self.row as usize % 8] == 0 {
                (self.row < 7).then(|| self.row += 1)?;
            }
            let block = self.block.get()?;
            self.word = take(&mut self.map.0[self.row as usize % 8]);
            self.descriptors = block.row(self.row);
            self.base = shift.address(block.start + self.row as usize * 64).get();
        }
        let bit = self.word.trailing_zeros();
        self.word &= self.word - 1;
        // SAFETY: the word was not empty, so the pointer leads to the 64 descriptors of its row.
        unsafe { (*self.descriptors.add(bit as usize)).store(descriptor.0, Ordering::Relaxed) };
        Some(PhysAddr::new(self.base + (u64::from(bit) << shift.bits())))
    }

    /// Hands out the first run that suits.
    #[inline(never)]
    pub(super) fn take_run(&mut self, wanted: &Constraints, holder: Holder) -> Option<Owned> {
        let block = self.block.get()?;
        self.map.0[self.row as usize % 8] |= take(&mut self.word);
        let start = wanted.first_among(&self.map, block.start)?;
        Some(self.take_at(block, Extent::at(start, wanted.frames), holder))
    }

    #[inline]
    fn take_at(&mut self, block: BlockRef, run: Extent, holder: Holder) -> Owned {
        self.map.clear(run.start.offset(), (run.end - run.start) as u32);
        block.mark(run.start.offset(), run.end - run.start, holder, true);
        // SAFETY: they were this claim's, and are no longer.
        unsafe { Owned::new(run, self.clean) }
    }

    /// Begins with a run that `claimed` is known to have. The last claim has ended.
    #[inline]
    pub(super) fn begin(
        &mut self,
        Claimed { block, map, clean }: Claimed,
        run: Extent,
        holder: Holder,
    ) -> Owned {
        self.block.set(Some(block));
        (self.map, self.clean, self.row) = (map, clean, 0);
        self.take_at(block, run, holder)
    }

    #[inline]
    pub(super) fn zone(&self) -> Option<ZoneKey> {
        Some(self.block.get()?.key)
    }

    /// Its block, and the frames that it has not handed out.
    pub(super) fn unused(&self) -> Option<(BlockRef, FreeMap)> {
        let mut map = self.map;
        map.0[self.row as usize % 8] |= self.word;
        Some((self.block.get()?, map))
    }

    /// Forgets its block. Returns that, and how many of its frames it did not hand out.
    pub(super) fn end(&mut self) -> Option<(BlockRef, u32)> {
        let (block, map) = self.unused()?;
        self.block.set(None);
        (self.word, self.row, self.map) = (0, 7, FreeMap::EMPTY);
        Some((block, if map == FreeMap::EMPTY { 0 } else { map.count() }))
    }

    /// # Safety
    ///
    /// `moved` is right, the claim has not been relocated yet, and it is ended before any other use.
    pub(super) unsafe fn relocate(&self, moved: Moved<'_>) {
        // SAFETY: the link is the claim's own.
        unsafe { self.block.relocate(moved) };
    }
}

/// All zeroes are a valid one, which is empty.
#[repr(C)]
pub(super) struct Cache {
    /// The node of the CPU that filled it, and the nearest one that has memory.
    pub(super) node: NodeId,
    pub(super) source: NodeId,
    /// While it is closed, nothing is claimed or shelved.
    pub(super) is_open: bool,
    /// Not while compaction runs.
    pub(super) may_shelve: bool,
    /// How many more frames its shelves of runs may hold.
    pub(super) run_room: u32,
    /// Where in `claims` those for runs begin.
    pub(super) run_claims: u32,
    /// For each lifetime, the zone whose frames are shelved: the one that it would otherwise allocate from.
    pub(super) zones: [ZoneKey; 3],
    /// For single frames of each lifetime, and then for runs.
    pub(super) claims: [Claim; 6],
    pub(super) shelves: [Shelf; SHELVES],
}

impl Cache {
    #[inline]
    pub(super) fn takes(&self, shelf: usize, lifetime: Lifetime, block: BlockRef) -> bool {
        self.shelves[shelf].depth < DEPTH && self.zones[lifetime as usize] == block.key
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn take_frame(
        &mut self,
        lifetime: Lifetime,
        holder: Holder,
        shift: FrameShift,
    ) -> Option<PhysAddr> {
        let (index, descriptor) = (lifetime as usize, Descriptor::of(holder, false));
        self.shelves[index].pop(descriptor).or_else(
            #[inline(always)]
            || self.claims[index].take_frame(descriptor, shift),
        )
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn take_run(
        &mut self,
        wanted: Constraints,
        lifetime: Lifetime,
        Label(holder, descriptor): Label,
        shift: FrameShift,
    ) -> Option<Owned> {
        if let Some(shelf) = shelf_for(wanted.frames, lifetime)
            && let Some(&(start, _)) = self.shelves[shelf].runs().last()
            && let run = Extent::at(shift.floor(start), wanted.frames)
            && wanted.allow(run.start)
        {
            self.shelves[shelf].pop(descriptor);
            self.run_room += room_for(wanted.frames);
            // SAFETY: it has left the shelf, which had it to itself.
            return Some(unsafe { Owned::new(run, false) });
        }
        self.claim_for(wanted.frames, lifetime).take_run(&{ wanted }, holder)
    }

    #[inline]
    pub(super) fn claim_for(&mut self, frames: usize, lifetime: Lifetime) -> &mut Claim {
        &mut self.claims
            [lifetime as usize + if frames > 1 { self.run_claims.min(3) as usize } else { 0 }]
    }
}

// SAFETY: its pointers lead to atomics in the metadata, which belong to no thread.
unsafe impl Send for Cache {}
