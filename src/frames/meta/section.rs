//! A section: neighbouring frames of one zone, with at most small holes, and the arrays that describe
//! them. The large holes between sections cost no metadata.
//!
//! Every access to those arrays is in this file. [`Section`] gives what may be read without a lock, and
//! [`Blocks`] the rest.

use core::ptr::NonNull;
use core::slice;

use super::block::{BLOCK, Block, BlockId, FreeMap, Kind};
use super::descriptor::{Descriptor, Form, Record, State};
use super::key::ZoneKey;
use super::link::{Link, Moved};
use crate::base::carver::Carver;
use crate::base::extent::{Extent, Frame};
use crate::sync::{AtomicU8, AtomicUsize, Links, Nodes, Ordering};

/// A flag in a kind's byte: the block's `Head`, `Block` and `FreeMap` have been written.
const HAS_BLOCK: u8 = 1 << 6;
/// A flag in a kind's byte: the descriptors of the block's frames have been written.
const HAS_DESCRIPTORS: u8 = 1 << 7;

/// The levels of the skip list that sections are on.
pub(super) const LEVELS: usize = if cfg!(target_pointer_width = "64") { 8 } else { 4 };

/// The part of a block's record that is read without a lock.
pub(super) struct Head {
    /// Stands in for the first frame's descriptor while the block is wholly held, so that a huge page
    /// needs no descriptors.
    descriptor: Descriptor,
    /// The length of a run that starts in this block and is not within it. There is at most one.
    length: AtomicUsize,
}

/// Its arrays are valid for as long as it is, with an entry for each frame or block of its extent.
#[repr(C)]
pub(crate) struct Section {
    start: Frame,
    frames: u64,
    kinds: *mut AtomicU8,
    descriptors: *mut Descriptor,
    key: ZoneKey,
    /// Its place in its zone's table.
    number: usize,
    block_count: usize,
    heads: *mut Head,
    blocks: *mut Block,
    maps: *mut FreeMap,
    pub(super) next: [Link<Self>; LEVELS],
}

// SAFETY: the arrays belong to no thread. Through `&self` only their atomics are reached.
unsafe impl Sync for Section {}

/// A run that somebody holds.
#[derive(Clone, Copy)]
pub(crate) struct Held<'a> {
    pub(crate) descriptor: &'a Descriptor,
    pub(crate) record: Record,
    pub(crate) frames: u64,
}

impl Section {
    /// Carves a section and its arrays. With a `number`, it also writes them, with every block absent.
    ///
    /// # Safety
    ///
    /// With a `number`, the carver's memory is real, and is the section's for good.
    pub(super) unsafe fn carve(
        carver: &mut Carver,
        extent: Extent,
        key: ZoneKey,
        number: Option<usize>,
    ) -> NonNull<Self> {
        // Skipping these puts the descriptors of aligned frames on whole cache lines. CPUs take aligned
        // batches, so they then share no line.
        let skipped = extent.start.0 % (Carver::ALIGN / size_of::<Descriptor>()) as u64;
        let (section, count) = (carver.packed::<Self>(1).cast(), extent.blocks());
        let kinds = carver.packed::<AtomicU8>(count).cast::<AtomicU8>().as_ptr();
        let heads = carver.packed::<Head>(count).cast().as_ptr();
        let blocks = carver.packed::<Block>(count).cast().as_ptr();
        let maps = carver.packed::<FreeMap>(count).cast().as_ptr();
        let descriptors = carver.table::<Descriptor>(skipped + extent.len()).cast::<Descriptor>();
        if let Some(number) = number {
            // SAFETY: the caller's promise.
            unsafe {
                kinds.write_bytes(Kind::ABSENT.0, count as usize);
                section.write(Self {
                    start: extent.start,
                    frames: extent.len(),
                    kinds,
                    descriptors: descriptors.add(skipped as usize).as_ptr(),
                    key,
                    number,
                    block_count: count as usize,
                    heads,
                    blocks,
                    maps,
                    next: [const { Link::none() }; LEVELS],
                });
            }
        }
        section
    }

    /// # Safety
    ///
    /// `moved` is right, and the section has not been relocated yet.
    pub(super) unsafe fn relocate(&mut self, moved: Moved<'_>) {
        self.kinds = moved(self.kinds.cast()).cast();
        self.descriptors = moved(self.descriptors.cast()).cast();
        self.heads = moved(self.heads.cast()).cast();
        self.blocks = moved(self.blocks.cast()).cast();
        self.maps = moved(self.maps.cast()).cast();
        // SAFETY: the caller's promise.
        self.next.iter().for_each(|link| _ = unsafe { link.relocate(moved) });
    }

    #[inline(always)]
    pub(crate) fn extent(&self) -> Extent {
        Extent::at(self.start, self.frames)
    }

    #[inline(always)]
    pub(crate) fn contains(&self, frame: Frame) -> bool {
        frame.0.wrapping_sub(self.start.0) < self.frames
    }

    /// The key of its zone.
    #[inline(always)]
    pub(crate) fn key(&self) -> ZoneKey {
        self.key
    }

    #[inline(always)]
    fn block_index(&self, frame: Frame) -> usize {
        (frame.0 / BLOCK).wrapping_sub(self.start.0 / BLOCK) as usize
    }

    #[inline(always)]
    pub(crate) fn block_of(&self, frame: Frame) -> BlockId {
        debug_assert!(self.block_index(frame) < self.block_count);
        BlockId::new(self.number, self.block_index(frame))
    }

    #[inline(always)]
    fn kinds(&self) -> &[AtomicU8] {
        // SAFETY: `carve` wrote them.
        unsafe { slice::from_raw_parts(self.kinds, self.block_count) }
    }

    /// A block's kind with its flags.
    #[inline(always)]
    fn flagged_kind(&self, index: usize) -> u8 {
        // Pairs with the releases in `Blocks`, which follow the writes that the flags vouch for.
        self.kinds().get(index).map_or(Kind::ABSENT.0, |kind| kind.load(Ordering::Acquire))
    }

    /// The kind of the block around `frame`. Without the zone's lock it may be out of date at once.
    #[inline(always)]
    pub(crate) fn kind(&self, frame: Frame) -> Kind {
        Kind(self.flagged_kind(self.block_index(frame)) & Kind::BITS)
    }

    /// The descriptor of `frame`, if that is in the section and has one yet.
    #[inline(always)]
    pub(crate) fn descriptor(&self, frame: Frame) -> Option<&Descriptor> {
        if !self.contains(frame) {
            return None;
        }
        // SAFETY: the frame is in the section, so its block has a kind. The load is as in `flagged_kind`,
        // and the flag says that the descriptor is written.
        unsafe {
            let kind = (*self.kinds.add(self.block_index(frame))).load(Ordering::Acquire);
            if kind & HAS_DESCRIPTORS == 0 {
                return None;
            }
            let descriptor = self.descriptors.add((frame - self.start) as usize);
            Some(NonNull::new_unchecked(descriptor).as_ref())
        }
    }

    /// The descriptors of `frames`, as far as they lie in the section and in their first block. There
    /// are none if that block has none yet.
    #[inline]
    pub(crate) fn descriptors(&self, frames: Extent) -> &[Descriptor] {
        let frames = frames.clip(frames.start.block()).clip(self.extent());
        if self.descriptor(frames.start).is_none() || frames.is_empty() {
            return &[];
        }
        let first = (frames.start - self.start) as usize;
        // SAFETY: the descriptors of a block are written together.
        unsafe { slice::from_raw_parts(self.descriptors.add(first), frames.len() as usize) }
    }

    /// What the descriptor of `frame` holds, or would hold if it were written.
    #[inline(always)]
    pub(crate) fn record(&self, frame: Frame) -> Record {
        self.descriptor(frame).map_or(Record::NONE, Descriptor::get)
    }

    #[inline(always)]
    fn head(&self, frame: Frame) -> Option<&Head> {
        let index = self.block_index(frame);
        // SAFETY: a block outside the section has no flag, and the flag says that the head is written.
        (self.flagged_kind(index) & HAS_BLOCK != 0).then(|| unsafe { &*self.heads.add(index) })
    }

    /// Where the record of a run that starts at `frame` is kept, if one can start there.
    #[inline]
    fn first_descriptor(&self, frame: Frame) -> Option<&Descriptor> {
        if frame.offset() == 0 && self.kind(frame).held_as().is_some() {
            self.head(frame).map(|head| &head.descriptor)
        } else {
            self.descriptor(frame)
        }
    }

    /// The run that starts at `frame`, if one does. Takes no lock.
    #[inline]
    pub(crate) fn held_at(&self, frame: Frame) -> Option<Held<'_>> {
        let descriptor = self.first_descriptor(frame)?;
        let record = descriptor.get();
        let frames = match record.form() {
            _ if record.state() == State::None => return None,
            Form::Single => 1,
            Form::InNext => self.record(frame + 1).as_length(),
            Form::InHead => self.head(frame)?.length.load(Ordering::Relaxed) as u64,
        };
        Some(Held { descriptor, record, frames })
    }
}

/// The blocks of one zone, for as long as its lock is held. An id that names no block of the zone has
/// the kind `ABSENT`, and makes the other methods panic.
pub(crate) struct Blocks<'a> {
    sections: &'a [&'a Section],
}

impl<'a> Blocks<'a> {
    /// # Safety
    ///
    /// No other `Blocks` reaches these sections during `'a`.
    #[inline(always)]
    pub(super) unsafe fn new(sections: &'a [&'a Section]) -> Self {
        Self { sections }
    }

    pub(crate) fn sections(&self) -> &'a [&'a Section] {
        self.sections
    }

    #[inline(always)]
    pub(crate) fn section(&self, id: BlockId) -> &'a Section {
        self.sections[id.section()]
    }

    /// The block's first frame, which for the first block of a section may lie before the section.
    #[inline(always)]
    pub(crate) fn start(&self, id: BlockId) -> Frame {
        self.section(id).start.block().start + u64::from(id.index()) * BLOCK
    }

    #[inline(always)]
    fn flagged_kind(&self, id: BlockId) -> u8 {
        self.sections
            .get(id.section())
            .map_or(Kind::ABSENT.0, |it| it.flagged_kind(id.index() as usize))
    }

    #[inline(always)]
    pub(crate) fn kind(&self, id: BlockId) -> Kind {
        Kind(self.flagged_kind(id) & Kind::BITS)
    }

    /// Changes the kinds of `count` neighbouring blocks.
    #[inline(always)]
    pub(crate) fn change_kinds(
        &mut self,
        first: BlockId,
        count: u32,
        mut change: impl FnMut(Kind) -> Kind,
    ) {
        for kind in &self.section(first).kinds()[first.index() as usize..][..count as usize] {
            let old = kind.load(Ordering::Relaxed);
            let new = change(Kind(old & Kind::BITS)).0 & Kind::BITS;
            // A release, since a reader may learn of the flags from this very store.
            kind.store(old & !Kind::BITS | new, Ordering::Release);
        }
    }

    #[inline(always)]
    pub(crate) fn set_kinds(&mut self, first: BlockId, count: u32, kind: Kind) {
        self.change_kinds(first, count, |_| kind);
    }

    /// A block's record and its free map, which are written first if they never were.
    #[inline(always)]
    pub(crate) fn entry(&mut self, id: BlockId) -> (&mut Block, &mut FreeMap) {
        let (section, index) = (self.section(id), id.index() as usize);
        if section.kinds()[index].load(Ordering::Relaxed) & HAS_BLOCK == 0 {
            self.write_block(id);
        }
        // SAFETY: the index was checked against the kinds, both are written, and `&mut self` is the only
        // way to them.
        unsafe { (&mut *section.blocks.add(index), &mut *section.maps.add(index)) }
    }

    #[inline(always)]
    pub(crate) fn block(&mut self, id: BlockId) -> &mut Block {
        self.entry(id).0
    }

    /// A block's `length`, or 0 if it has no record yet. Unlike `block`, this writes nothing.
    #[inline]
    pub(crate) fn length(&mut self, id: BlockId) -> u32 {
        if self.flagged_kind(id) & HAS_BLOCK == 0 { 0 } else { self.block(id).length }
    }

    #[cold]
    fn write_block(&mut self, id: BlockId) {
        let (section, index) = (self.section(id), id.index() as usize);
        let kind = &section.kinds()[index];
        if kind.load(Ordering::Relaxed) & HAS_BLOCK == 0 {
            let head =
                Head { descriptor: Descriptor::new(Record::NONE), length: AtomicUsize::new(0) };
            // SAFETY: the index was checked, and nothing reads these until the flag is set.
            unsafe {
                section.heads.add(index).write(head);
                section.blocks.add(index).write(Block::BLANK);
                section.maps.add(index).write(FreeMap::EMPTY);
            }
            kind.store(kind.load(Ordering::Relaxed) | HAS_BLOCK, Ordering::Release);
        }
    }

    /// Gives a block's frames descriptors that hold `record`, unless they have some already.
    pub(crate) fn write_descriptors(&mut self, id: BlockId, record: Record) {
        let section = self.section(id);
        let kind = &section.kinds()[id.index() as usize];
        if kind.load(Ordering::Relaxed) & HAS_DESCRIPTORS == 0 {
            let frames = self.start(id).block().clip(section.extent());
            let first = (frames.start - section.start) as usize;
            for index in first..first + frames.len() as usize {
                // SAFETY: the frame is in the section, and nothing reads this until the flag is set.
                unsafe { section.descriptors.add(index).write(Descriptor::new(record)) };
            }
            kind.store(kind.load(Ordering::Relaxed) | HAS_DESCRIPTORS, Ordering::Release);
        }
    }

    /// Records that `holder` has a run of `frames` at `start`, in block `id`. The frames are allocated.
    #[inline]
    pub(crate) fn record(&mut self, id: BlockId, start: Frame, holder: Record, frames: u64) {
        let section = self.section(id);
        let is_short =
            start + frames <= start.block().end.min(section.extent().end) && frames < BLOCK;
        let form = match section.descriptor(start + 1).filter(|_| is_short) {
            _ if frames == 1 => Form::Single,
            Some(next) => {
                next.set(Record::length(frames));
                Form::InNext
            }
            None => {
                self.block(id);
                section
                    .head(start)
                    .inspect(|it| it.length.store(frames as usize, Ordering::Relaxed));
                Form::InHead
            }
        };
        let descriptor = section.first_descriptor(start);
        debug_assert!(descriptor.is_some(), "a run starts in a split block, or with a whole one");
        descriptor.inspect(|it| it.set(holder.with_form(form)));
    }
}

impl Nodes<BlockId> for Blocks<'_> {
    #[inline(always)]
    fn links(&mut self, member: BlockId) -> &mut Links<BlockId> {
        &mut self.block(member).links
    }
}
