//! A block's record: its descriptors, its count of free frames, and its place on the lists.
//!
//! A **free** stores to one descriptor and counts itself down in `left`, with no lock. Only the free that uses
//! `left` up has the block filed again. Everything else here is for whoever *guards* the block: the holder of its
//! home's lock. While a CPU has claimed the block, that CPU alone starts anything in the frames that it swept.
//!
//! The count follows the descriptors and never leads them, so a block that counts 512 is wholly free.

use core::ptr::{self, NonNull};

use super::block::BLOCK;
use super::descriptor::{Descriptor, Holder, Owner};
use super::free_map::FreeMap;
use super::key::ZoneKey;
use super::link::{Link, Moved, relocate};
use super::owned::Owned;
use super::usage::Lifetime;
use crate::base::extent::{Extent, Frame};
use crate::base::hint::step;
use crate::platform::Platform;
use crate::sync::sweep::high_bits;
use crate::sync::{
    Atomic, AtomicPtr, AtomicU8, AtomicU32, AtomicUsize, Ordering, Smp, compare_and_swap,
};

pub(crate) type BlockRef = &'static Record;
/// A `Holder` for each frame of a block.
pub(crate) type SideTable = [AtomicU32; BLOCK];

/// A value that a lock guards. It is atomic so that it can be peeked at, and lie beside those that frees change.
#[repr(transparent)]
pub(crate) struct Field(AtomicU32);

impl Field {
    pub(crate) const fn new(value: u32) -> Self {
        Self(AtomicU32::new(value))
    }

    #[inline]
    pub(crate) fn get(&self) -> u32 {
        self.0.load(Ordering::Relaxed)
    }

    #[inline]
    pub(crate) fn set(&self, value: u32) {
        self.0.store(value, Ordering::Relaxed);
    }

    #[inline]
    pub(crate) fn add(&self, change: i32) {
        self.set(self.get().wrapping_add_signed(change));
    }
}

/// Whose lock guards a block, and whose lists it is filed on: its zone's pool, or a CPU's share of the zone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct HomeId(u32);

impl HomeId {
    pub(crate) const POOL: Self = Self(0);

    pub(crate) const fn of_cache(index: usize) -> Self {
        Self(index as u32 + 1)
    }

    /// The index of its CPU's cache. That of the pool is out of range.
    pub(crate) const fn cache(self) -> usize {
        (self.0 as usize).wrapping_sub(1)
    }
}

/// What a block's home does with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// It is not split, so its kind says the rest.
    Whole,
    /// It is in the bin for its count.
    Filed,
    /// A CPU allocates from it.
    Claimed,
    /// Compaction is emptying it, so it is in no bin and does not coalesce.
    Isolated,
}

/// What starts at a frame.
#[derive(Clone, Copy)]
pub(crate) struct Head {
    pub(crate) descriptor: Descriptor,
    pub(crate) frames: usize,
    /// If the descriptor is wide, this says only that the run is the kernel's.
    pub(crate) holder: Holder,
}

/// Where zones meet inside a block, each has a record of its own, in which the other's frames are absent.
#[repr(C, align(8))]
#[cfg_attr(target_pointer_width = "64", repr(align(64)))]
pub(crate) struct Record {
    descriptors: [[AtomicU8; 64]; 8],
    /// How many more frames may be freed before the block must be filed again. It is signed.
    left: AtomicU32,
    pub(crate) key: ZoneKey,
    lifetime: AtomicU8,
    role: AtomicU8,
    /// Not zero if a run may start in it, so that a sweep must read lengths.
    has_runs: AtomicU8,
    /// A bit for each row that has RAM.
    rows: AtomicU8,
    home: AtomicU32,
    /// The count of free frames is this less `left`.
    base: Field,
    /// The free frames that its home knows of.
    counted: Field,
    /// The bin that it is linked in, or 0.
    pub(crate) bin: Field,
    /// Not zero if those `counted` frames hold only zeroes.
    pub(crate) clean: Field,
    /// Its zone's count of splits when it was last filed.
    pub(crate) stamp: Field,
    /// The block's first frame.
    pub(crate) start: Frame,
    pub(crate) next: Link<Self>,
    pub(crate) previous: Link<Self>,
    /// At the ends of a free run, its length in blocks. In a split block of the pool, a bound on its longest
    /// free extent.
    pub(crate) length: Field,
    /// Its frames that are RAM.
    present: Field,
    /// One more than the offset of the frame that is being moved out, which no sweep shows as free; or 0.
    pub(crate) leaving: Field,
    /// The `Holder` and the length of the run whose descriptor is `LONG`. There is at most one: see `may_join`.
    long_holder: AtomicU32,
    long_frames: AtomicUsize,
    /// How many wide descriptors it has. While there is one, it has a side table.
    pub(crate) wide: Field,
    side: AtomicPtr<SideTable>,
    pub(super) sibling: Link<Self>,
    /// Who allocated each frame, and when or who freed it. A board has no room for them.
    #[cfg(feature = "debug")]
    pub(crate) origins: [AtomicU32; if crate::base::hint::MAY_BE_BOARD { 0 } else { BLOCK }],
}

#[cfg(not(feature = "debug"))]
const _: () = assert!(size_of::<Record>() <= 640);

/// Descriptors.
impl Record {
    /// Writes a record in which all frames are free, or all absent.
    ///
    /// # Safety
    ///
    /// `place` is valid for a record, and is its own for good.
    pub(super) unsafe fn write(
        place: NonNull<Self>,
        start: Frame,
        key: ZoneKey,
        is_ram: bool,
    ) -> BlockRef {
        // SAFETY: the place is the caller's, and zeroes are valid in every field.
        unsafe {
            place.write_bytes(0, 1);
            ((*place.as_ptr()).start, (*place.as_ptr()).key) = (start, key);
            if is_ram {
                (*place.as_ptr()).rows = AtomicU8::new(u8::MAX);
                (*place.as_ptr()).present = Field::new(BLOCK as u32);
            } else {
                let absent = Descriptor::of(Holder::of(Owner::Absent), false);
                (&raw mut (*place.as_ptr()).descriptors).write_bytes(absent.0, 1);
            }
            place.as_ref()
        }
    }

    #[inline]
    pub(crate) fn byte(&self, offset: u32) -> &AtomicU8 {
        &self.descriptors.as_flattened()[offset as usize % BLOCK]
    }

    /// The first of the 64 descriptors of a row, through which all may be reached.
    #[inline]
    pub(crate) fn row(&self, row: u32) -> *const AtomicU8 {
        self.descriptors[row as usize % 8].as_ptr()
    }

    /// An acquire, as in `Arc`: whoever finds itself the only holder sees what the others wrote to the frame.
    #[inline]
    pub(crate) fn descriptor(&self, offset: u32) -> Descriptor {
        Descriptor(self.byte(offset).load(Ordering::Acquire))
    }

    /// Changes the descriptor of a frame that the caller has allocated.
    #[inline]
    pub(crate) fn set(&self, offset: u32, descriptor: Descriptor) {
        self.byte(offset).store(descriptor.0, Ordering::Relaxed);
    }

    /// Changes who holds a run, with the orderings of `Arc`, unless another CPU has just done so.
    #[inline]
    pub(crate) fn replace<P: Platform>(&self, at: u32, old: Descriptor, new: Descriptor) -> bool {
        compare_and_swap::<P, _>(self.byte(at), old.0, new.0, Ordering::AcqRel).is_ok()
    }

    pub(crate) fn is_absent(&self, offset: u32) -> bool {
        self.descriptor(offset) == Descriptor::of(Holder::of(Owner::Absent), false)
    }

    /// The length of what starts at `offset` with that descriptor.
    #[inline]
    pub(crate) fn frames_at(&self, offset: u32, descriptor: Descriptor) -> usize {
        let after = |distance| usize::from(self.byte(offset + distance).load(Ordering::Relaxed));
        if descriptor.is_short_run() {
            match after(1) {
                0 => after(2) << 7 | after(3),
                short => short,
            }
        } else if descriptor == Descriptor::LONG {
            self.long_frames.load(Ordering::Relaxed)
        } else {
            1
        }
    }

    #[cfg_attr(target_pointer_width = "64", inline)]
    pub(crate) fn head(&self, offset: u32) -> Option<Head> {
        let descriptor = Some(self.descriptor(offset)).filter(|it| it.starts_something())?;
        let holder = match descriptor.holder() {
            Some(holder) => holder,
            None if descriptor.is_wide() => Holder::of(Owner::Fixed),
            None => Holder(self.long_holder.load(Ordering::Acquire)),
        };
        Some(Head { descriptor, frames: self.frames_at(offset, descriptor), holder })
    }

    /// All that starts in the block, with its first frame.
    pub(crate) fn heads(&self) -> impl Iterator<Item = (Frame, Head)> {
        (0..BLOCK as u32).filter_map(|it| Some((self.start + it as usize, self.head(it)?)))
    }

    /// Records the run of `frames` at `offset`, in at most four bytes. One that is not `within` the record, or
    /// is a whole block, is a long one.
    #[cfg_attr(target_pointer_width = "64", inline)]
    pub(crate) fn mark(&self, offset: u32, frames: usize, holder: Holder, within: bool) {
        let set = |distance, byte: usize| {
            self.byte(offset + distance).store(byte as u8, Ordering::Relaxed)
        };
        let mut descriptor = Descriptor::of(holder, frames > 1);
        if !within {
            self.long_holder.store(holder.0, Ordering::Relaxed);
            self.long_frames.store(frames, Ordering::Relaxed);
            descriptor = Descriptor::LONG;
        } else if frames >= 128 {
            (1..).zip([0, frames >> 7, frames % 128]).for_each(|(at, byte)| set(at, byte));
        } else if frames > 1 {
            set(1, frames);
        }
        if frames > 1 {
            self.has_runs.store(1, Ordering::Relaxed);
        }
        set(0, descriptor.0.into());
    }

    /// The free frames. Others may be freeing meanwhile, which can only make the answer too small.
    #[inline(never)]
    pub(crate) fn sweep(&self) -> FreeMap {
        let (rows, mut map) = (self.rows.load(Ordering::Relaxed), FreeMap::EMPTY);
        for row in (0..8).filter(|row| rows >> row & 1 != 0) {
            step();
            map.0[row] = !high_bits(&self.descriptors[row]);
        }
        if self.has_runs.load(Ordering::Relaxed) != 0 {
            // The inside of a run looks free, so a run can start only just before a frame that does.
            for free in { map }.extents(Frame(0)).filter(|it| it.start.0 > 0) {
                let offset = free.start.offset() - 1;
                let frames = self.frames_at(offset, self.descriptor(offset));
                map.clear(offset, frames.clamp(1, BLOCK - offset as usize) as u32);
            }
        }
        if let Some(offset) = self.leaving.get().checked_sub(1) {
            map.clear(offset, 1);
        }
        map
    }

    /// Marks `frames`, which the guard has found free, and takes them off the count. See [`mark`](Self::mark).
    #[inline]
    pub(crate) fn take(&self, frames: Extent, holder: Holder, clean: bool) -> Owned {
        self.mark(frames.start.offset(), frames.len(), holder, true);
        self.adjust(-(frames.len() as i32));
        // SAFETY: only the guard starts anything in the block, and they were free.
        unsafe { Owned::new(frames, clean) }
    }

    /// If so, no descriptor says otherwise, even to a reader that holds no lock.
    #[inline]
    pub(super) fn is_all_present(&self) -> bool {
        self.present.0.load(Ordering::Acquire) as usize == BLOCK
    }

    /// Makes absent frames RAM, and gives them to the caller.
    pub(super) fn revive(&self, frames: Extent) -> Owned {
        for offset in frames.frames().map(Frame::offset) {
            assert!(self.is_absent(offset));
            self.rows
                .store(self.rows.load(Ordering::Relaxed) | 1 << (offset / 64), Ordering::Relaxed);
        }
        self.relabel(frames, frames.len(), Holder::of(Owner::Kept), true);
        // Pairs with the load in `is_all_present`.
        self.present.0.store(self.present.get() + frames.len() as u32, Ordering::Release);
        // SAFETY: nobody had them, and they are marked as one run.
        unsafe { Owned::new(frames, false) }
    }

    /// As `mark`, for held frames `part` in which anything may have started.
    pub(crate) fn relabel(&self, part: Extent, frames: usize, holder: Holder, within: bool) {
        part.frames().skip(1).for_each(|it| self.byte(it.offset()).store(0, Ordering::Relaxed));
        self.mark(part.start.offset(), frames, holder, within);
    }

    /// The first half of a free, of frames that are marked as one run. Returns their number, for the caller to count.
    #[inline]
    pub(crate) fn erase(&self, part: Owned) -> u32 {
        let Extent { start, end } = part.hand_out();
        // Pairs with the acquire of a sweep, so the next owner sees all that this one wrote.
        self.byte(start.offset()).store(Descriptor::FREE.0, Ordering::Release);
        (end - start) as u32
    }

    /// The second half of a free. Returns whether the block must be filed again.
    #[inline]
    pub(crate) fn count_freed(&self, frames: u32, smp: Smp) -> bool {
        // Pairs with the acquire in `free_frames`: a block that counts as whole is handed out with no sweep.
        self.left.add(frames.wrapping_neg(), Ordering::Release, smp) as i32 <= 0
    }
}

/// Holders that no byte has room for.
impl Record {
    /// The word that has the holder of what starts at `offset`, if `descriptor` does not.
    ///
    /// # Safety
    ///
    /// If the descriptor is wide, it stays so while the result is used: the caller holds that run, or the zone's
    /// lock.
    #[inline]
    pub(crate) unsafe fn word(
        &self,
        offset: u32,
        descriptor: Descriptor,
    ) -> Option<HolderWord<'_>> {
        if descriptor.is_wide() {
            // SAFETY: the table was set before the descriptor, and stays as long as that does.
            Some(HolderWord(unsafe { &(*self.side.load(Ordering::Relaxed))[offset as usize] }))
        } else {
            (descriptor == Descriptor::LONG).then_some(HolderWord(&self.long_holder))
        }
    }

    /// Gives the block a side table or takes it away, and returns the one that it had.
    ///
    /// # Safety
    ///
    /// The caller holds the zone's lock, and no descriptor is wide. A new table is written, and is the block's alone.
    pub(crate) unsafe fn replace_side(&self, table: *mut SideTable) -> *mut SideTable {
        let old = self.side.load(Ordering::Relaxed);
        self.side.store(table, Ordering::Relaxed);
        old
    }

    /// # Safety
    ///
    /// `moved` is right, the record has not been relocated yet, and nothing else uses it.
    pub(super) unsafe fn relocate(&self, moved: Moved<'_>) -> Option<BlockRef> {
        relocate(&self.side, moved);
        // SAFETY: each of these links is the record's own, and is relocated once.
        unsafe {
            self.next.relocate(moved);
            self.previous.relocate(moved);
            self.sibling.relocate(moved)
        }
    }
}

/// A `Holder` that several CPUs may change, with the orderings of `Arc`.
#[derive(Clone, Copy)]
pub(crate) struct HolderWord<'a>(&'a AtomicU32);

impl HolderWord<'_> {
    pub(crate) fn get(self) -> Holder {
        Holder(self.0.load(Ordering::Acquire))
    }

    pub(crate) fn set(self, holder: Holder) {
        self.0.store(holder.0, Ordering::Relaxed);
    }

    pub(crate) fn replace(self, old: Holder, new: Holder, smp: Smp) -> bool {
        self.0.swap_if(old.0, new.0, Ordering::AcqRel, smp).is_ok()
    }
}

/// The count and the place.
impl Record {
    #[inline]
    pub(crate) fn counted(&self) -> i32 {
        self.counted.get() as i32
    }

    /// The count, with the frees that its home does not know of yet.
    #[inline]
    pub(crate) fn free_frames(&self) -> i32 {
        self.base.get().wrapping_sub(self.left.load(Ordering::Acquire)) as i32
    }

    /// Changes the count, for frames that the guard takes or puts back.
    #[inline]
    pub(crate) fn adjust(&self, frames: i32) {
        self.base.add(frames);
        self.counted.add(frames);
    }

    /// Takes note of the frees since the last time, and returns their frames.
    #[inline]
    pub(crate) fn recount(&self) -> u32 {
        let gained = self.free_frames() - self.counted();
        if gained != 0 {
            self.counted.add(gained);
            self.clean.set(0);
        }
        gained as u32
    }

    /// Has the free that brings the count to `trigger` file the block again. `false` if the count is there already.
    #[inline]
    pub(crate) fn arm(&self, trigger: i32, smp: Smp) -> bool {
        let change = (trigger as u32).wrapping_sub(self.base.get());
        self.base.set(trigger as u32);
        // Both this and a free change one word, so one of the two sees that the other has.
        let left = match change {
            0 => self.left.load(Ordering::Relaxed),
            _ => self.left.add(change, Ordering::Relaxed, smp),
        };
        left as i32 > 0
    }

    /// Makes a whole block a split one, in which all frames are free or none. No free of it is under way.
    pub(crate) fn split(&self, free: u32, lifetime: Lifetime, clean: bool) {
        self.left.store(1, Ordering::Relaxed);
        self.base.set(free + 1);
        self.counted.set(free);
        self.clean.set(clean.into());
        self.has_runs.store((self.descriptor(0) == Descriptor::LONG).into(), Ordering::Relaxed);
        self.set_lifetime(lifetime);
    }

    #[inline]
    pub(crate) fn lifetime(&self) -> Lifetime {
        // SAFETY: the byte starts as zero, and only `set_lifetime` writes it.
        unsafe { core::mem::transmute::<u8, Lifetime>(self.lifetime.load(Ordering::Relaxed)) }
    }

    #[inline]
    pub(crate) fn set_lifetime(&self, lifetime: Lifetime) {
        self.lifetime.store(lifetime as u8, Ordering::Relaxed);
    }

    #[cfg_attr(target_pointer_width = "64", inline)]
    #[cfg_attr(not(target_pointer_width = "64"), inline(never))]
    pub(crate) fn role(&self) -> Role {
        // Pairs with the release in `set_role`: whoever finds a block split sees its count.
        let roles = [Role::Whole, Role::Filed, Role::Claimed, Role::Isolated];
        roles[usize::from(self.role.load(Ordering::Acquire)) % 4]
    }

    #[inline]
    pub(crate) fn set_role(&self, role: Role) {
        self.role.store(role as u8, Ordering::Release);
    }

    /// It changes only under the lock of the home that it names, so whoever finds it unchanged there is the guard.
    #[inline]
    pub(crate) fn home(&self) -> HomeId {
        // Pairs with the release in `set_home`, which follows all that the last guard wrote.
        HomeId(self.home.load(Ordering::Acquire))
    }

    /// The last thing that a guard does to a block which it passes on.
    #[inline]
    pub(crate) fn set_home(&self, home: HomeId) {
        self.home.store(home.0, Ordering::Release);
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        ptr::eq(self, other)
    }
}
