//! The blocks of one zone and the lists that they are on, while the zone's lock is held.
//!
//! A [`BlockRef`] is a plain pointer, so following a list costs no check. That is sound because its lifetime
//! `'z` is a *brand*: each hold of a lock has a `'z` of its own, which no other lifetime converts to. So a
//! `BlockRef` cannot outlive the hold, or be used with another zone.

use core::marker::PhantomData;
use core::ptr::{self, NonNull};

use super::block::{BLOCK, Block, FreeMap, Kind};
use super::descriptor::{Descriptor, Record};
use super::section::{BlockRecord, HAS_DESCRIPTORS, HAS_RECORD, Head, Section};
use crate::base::extent::Frame;
use crate::base::hint::step;
use crate::sync::{AtomicU8, AtomicUsize, Links, List, Nodes, Ordering};

/// How many lists a zone has. The layer above says what each one is for.
pub(crate) const LISTS: usize = 4 * 32 + 3;

/// The first block of each list.
pub(super) struct Lists(pub(super) [List<NonNull<BlockRecord>>; LISTS]);

// SAFETY: the records belong to no thread.
unsafe impl Send for Lists {}

type Brand<'z> = PhantomData<fn(&'z ()) -> &'z ()>;

/// A block whose record is written, in the zone that is locked during `'z`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct BlockRef<'z>(NonNull<BlockRecord>, Brand<'z>);

impl<'z> BlockRef<'z> {
    /// The block's first frame, which for the first block of a section may lie before the section.
    #[inline(always)]
    pub(crate) fn start(self) -> Frame {
        // SAFETY: the record is written, and this field never changes.
        unsafe { (*self.0.as_ptr()).start }
    }

    #[inline(always)]
    pub(crate) fn section(self) -> &'z Section {
        // SAFETY: as in `start`, and a section lives as long as its zone.
        unsafe { &*(*self.0.as_ptr()).section }
    }
}

/// Lets the lists reach their members' links.
struct Linked(());

impl Nodes<NonNull<BlockRecord>> for Linked {
    #[inline(always)]
    fn links(&mut self, member: NonNull<BlockRecord>) -> &mut Links<NonNull<BlockRecord>> {
        // SAFETY: a `Linked` is made only in methods of `Blocks`, for members of the zone that is locked.
        unsafe { &mut (*member.as_ptr()).links }
    }
}

pub(crate) struct Blocks<'z> {
    lists: &'z mut Lists,
    brand: Brand<'z>,
}

impl<'z> Blocks<'z> {
    /// # Safety
    ///
    /// These are a zone's lists, that zone's lock is held, and no other `Blocks` has the lifetime `'z`.
    #[inline(always)]
    pub(super) unsafe fn new(lists: &'z mut Lists) -> Self {
        Self { lists, brand: PhantomData }
    }

    /// The kind of the block around `frame`, for changing. Panics if that is not a block of this zone.
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    #[cfg_attr(not(target_pointer_width = "64"), inline(never))]
    fn kind_cell<'s>(&self, section: &'s Section, frame: Frame) -> &'s AtomicU8 {
        match section.kind_cell(section.block_index(frame)) {
            Some(cell) if ptr::addr_eq(section.owner, &raw const *self.lists) => cell,
            _ => not_in_this_zone(),
        }
    }

    /// The block around `frame`. Its record is written first, if it never was.
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    #[cfg_attr(not(target_pointer_width = "64"), inline(never))]
    pub(crate) fn at(&mut self, section: &Section, frame: Frame) -> BlockRef<'z> {
        let record = section.records.wrapping_add(section.block_index(frame) as usize);
        if self.kind_cell(section, frame).load(Ordering::Relaxed) & HAS_RECORD == 0 {
            self.write_record(section, frame);
        }
        // SAFETY: the block is in the section, so the pointer is in the array.
        BlockRef(unsafe { NonNull::new_unchecked(record) }, PhantomData)
    }

    /// Gives a lookup for a loop over frames of one section, which checks the section only once. It finds the
    /// block around a frame, if the frame is in the section and the block has a record.
    #[inline(always)]
    pub(crate) fn finder<'s>(
        &self,
        section: &'s Section,
    ) -> impl Fn(Frame) -> Option<BlockRef<'z>> + use<'s, 'z> {
        let extent = section.extent();
        let (kinds, first) = (section.kinds(), extent.start.0 / BLOCK);
        let records = section.records;
        // Panics if the section is of another zone.
        self.kind_cell(section, extent.start);
        move |frame| {
            let index = (frame.0 / BLOCK).wrapping_sub(first) as usize;
            (frame.0.wrapping_sub(extent.start.0) < extent.end.0 - extent.start.0).then_some(())?;
            // SAFETY: the frame is in the section, so its block has a place in both arrays.
            unsafe {
                (kinds.get_unchecked(index).load(Ordering::Relaxed) & HAS_RECORD != 0)
                    .then(|| BlockRef(NonNull::new_unchecked(records.add(index)), PhantomData))
            }
        }
    }

    /// The `length` of the block around `frame`, or 0 if it has no record. Unlike `at`, this writes nothing.
    #[cfg_attr(target_pointer_width = "64", inline)]
    #[cfg_attr(not(target_pointer_width = "64"), inline(never))]
    pub(crate) fn length(&mut self, section: &Section, frame: Frame) -> u32 {
        if section.flagged_kind(section.block_index(frame)) & HAS_RECORD == 0 {
            return 0;
        }
        let block = self.at(section, frame);
        self.get(block).length
    }

    #[cold]
    fn write_record(&mut self, section: &Section, frame: Frame) {
        let kind = self.kind_cell(section, frame);
        if kind.load(Ordering::Relaxed) & HAS_RECORD == 0 {
            let head =
                Head { descriptor: Descriptor::new(Record::NONE), length: AtomicUsize::new(0) };
            let (start, links, block, map) =
                (frame.block().start, Links::NONE, Block::BLANK, FreeMap::EMPTY);
            let record = BlockRecord { links, block, start, section, head, map };
            // SAFETY: the block is in the section, and nothing reads its record until the flag is set.
            unsafe { section.records.add(section.block_index(frame) as usize).write(record) };
            kind.store(kind.load(Ordering::Relaxed) | HAS_RECORD, Ordering::Release);
        }
    }

    #[inline(always)]
    pub(crate) fn get(&mut self, block: BlockRef<'z>) -> &mut Block {
        self.with_map(block).0
    }

    #[inline(always)]
    pub(crate) fn with_map(&mut self, block: BlockRef<'z>) -> (&mut Block, &mut FreeMap) {
        step();
        // SAFETY: the record is written, and `&mut self` is the only way to these fields.
        unsafe { (&mut (*block.0.as_ptr()).block, &mut (*block.0.as_ptr()).map) }
    }

    /// Changes the kind of the block around `frame`.
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    #[cfg_attr(not(target_pointer_width = "64"), inline(never))]
    pub(crate) fn change_kind(
        &mut self,
        section: &Section,
        frame: Frame,
        change: impl FnOnce(Kind) -> Kind,
    ) {
        let cell = self.kind_cell(section, frame);
        let old = cell.load(Ordering::Relaxed);
        // A release, since a reader may learn of the flags from this very store.
        cell.store(
            old & !Kind::BITS | change(Kind(old & Kind::BITS)).0 & Kind::BITS,
            Ordering::Release,
        );
    }

    /// Gives the frames of the block around `frame` descriptors that hold `record`, unless they have some.
    pub(crate) fn write_descriptors(&mut self, section: &Section, frame: Frame, record: Record) {
        let kind = self.kind_cell(section, frame);
        if kind.load(Ordering::Relaxed) & HAS_DESCRIPTORS == 0 {
            let (frames, descriptors) = (frame.block().clip(section.extent()), section.descriptors);
            let first = (frames.start - section.extent().start) as usize;
            for index in first..first + frames.len() as usize {
                // SAFETY: the frame is in the section, and nothing reads this until the flag is set.
                unsafe { descriptors.add(index).write(Descriptor::new(record)) };
            }
            kind.store(kind.load(Ordering::Relaxed) | HAS_DESCRIPTORS, Ordering::Release);
        }
    }

    /// Records that `holder` has the allocated run of `frames` at `start`, which is in a split block or is
    /// the first frame of a wholly held one.
    #[cfg_attr(all(target_pointer_width = "64", not(debug_assertions)), inline(always))]
    #[cfg_attr(not(target_pointer_width = "64"), inline(never))]
    pub(crate) fn record(&mut self, section: &Section, start: Frame, holder: Record, frames: u64) {
        if frames < BLOCK
            && u64::from(start.offset()) + frames <= BLOCK
            && section.contains(start + (frames - 1))
            && let Some(first) = section.descriptor(start)
        {
            if frames == 1 {
                return first.set(holder.for_one_frame());
            }
            section.descriptor(start + 1).inspect(|next| next.set(Record::length(frames)));
            return first.set(holder.for_short_run());
        }
        let block = self.at(section, start);
        // SAFETY: the record is written, and its head is only ever shared.
        let head = unsafe { &(*block.0.as_ptr()).head };
        head.length.store(frames as usize, Ordering::Relaxed);
        debug_assert!(section.kind(start) == Kind::SPLIT || start.offset() == 0);
        let first = section.descriptor(start).filter(|_| section.kind(start) == Kind::SPLIT);
        first.unwrap_or(&head.descriptor).set(holder.for_long_run());
    }

    #[inline(always)]
    pub(crate) fn first(&self, list: usize) -> Option<BlockRef<'z>> {
        self.lists.0[list].first().map(|record| BlockRef(record, PhantomData))
    }

    #[inline(always)]
    pub(crate) fn next(&mut self, block: BlockRef<'z>) -> Option<BlockRef<'z>> {
        Linked(()).links(block.0).next.map(|record| BlockRef(record, PhantomData))
    }

    /// `block` is on no list.
    #[inline(always)]
    pub(crate) fn push(&mut self, list: usize, block: BlockRef<'z>) {
        self.lists.0[list].push(&mut Linked(()), block.0);
    }

    /// `block` is on that list.
    #[inline(always)]
    pub(crate) fn remove(&mut self, list: usize, block: BlockRef<'z>) {
        self.lists.0[list].remove(&mut Linked(()), block.0);
    }

    /// Whether every pointer in the records of the zone's `sections` is safe to follow, even after a stray
    /// write. The links are, if by a checksum they lead to exactly the blocks that say they are on a list.
    pub(crate) fn pointers_are_sound<'s>(
        &mut self,
        sections: impl Iterator<Item = &'s Section>,
    ) -> bool {
        let hash = |it: Option<NonNull<BlockRecord>>| {
            it.map_or(0, |it| it.addr().get().wrapping_mul(it.addr().get() >> 4 | 1))
        };
        let mut balance =
            self.lists.0.iter().fold(0usize, |sum, list| sum.wrapping_add(hash(list.first())));
        for section in sections {
            for start in section.extent().by_block().map(|piece| piece.start.block().start) {
                if section.flagged_kind(section.block_index(start)) & HAS_RECORD != 0 {
                    let block = self.at(section, start);
                    // SAFETY: the record is written.
                    let recorded = unsafe { (*block.0.as_ptr()).section };
                    if block.start() != start || !ptr::eq(recorded, section) {
                        return false;
                    } else if self.get(block).bin != 0 {
                        let next = self.next(block).map(|it| it.0);
                        balance =
                            balance.wrapping_add(hash(next)).wrapping_sub(hash(Some(block.0)));
                    }
                }
            }
        }
        balance == 0
    }

    /// Counts a list's blocks. `None` if a link is wrong, or a block does not `belong`.
    pub(crate) fn count_checked(
        &mut self,
        list: usize,
        mut belongs: impl FnMut(BlockRef<'z>, Block) -> bool,
    ) -> Option<usize> {
        let list = self.lists.0[list];
        list.count_checked(&mut Linked(()), |_, record| {
            let block = BlockRef(record, PhantomData);
            belongs(block, *self.get(block))
        })
    }
}

#[cold]
#[inline(never)]
fn not_in_this_zone() -> ! {
    panic!("the block is not in this zone")
}
