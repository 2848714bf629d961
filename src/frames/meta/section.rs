//! A section: neighbouring frames of one zone, with at most small holes, and the arrays that describe
//! them. The large holes between sections cost no metadata.
//!
//! Everything here may be used without a lock.

use core::ptr::NonNull;
use core::slice;

use super::block::{BLOCK, Block, FreeMap, Kind};
use super::descriptor::{Descriptor, Form, Record, State};
use super::key::ZoneKey;
use super::link::{Link, Moved};
use crate::base::carver::Carver;
use crate::base::extent::{Extent, Frame};
use crate::base::hint::step;
use crate::sync::{AtomicU8, AtomicUsize, Links, Ordering};

/// A flag in a kind's byte: the block's `BlockRecord` has been written.
pub(super) const HAS_RECORD: u8 = 1 << 6;
/// A flag in a kind's byte: the descriptors of the block's frames have been written.
pub(super) const HAS_DESCRIPTORS: u8 = 1 << 7;

/// The levels of the skip list that sections are on.
pub(super) const LEVELS: usize = if cfg!(target_pointer_width = "64") { 8 } else { 4 };

/// All that is known of a block beside its kind. No reference to a whole record is ever made, since its
/// `head` is shared while the zone's lock guards the other fields.
#[repr(C)]
pub(super) struct BlockRecord {
    /// Each link is to a written record of the same zone.
    pub(super) links: Links<NonNull<Self>>,
    pub(super) block: Block,
    pub(super) start: Frame,
    pub(super) section: *const Section,
    pub(super) head: Head,
    pub(super) map: FreeMap,
}

const _: () = assert!(size_of::<BlockRecord>() <= 128);

/// The part of a block's record that is read without a lock.
pub(super) struct Head {
    /// Stands in for the first frame's descriptor while the block is wholly held, so that a huge page
    /// needs no descriptors.
    pub(super) descriptor: Descriptor,
    /// The length of a run that starts in this block and is not within it. There is at most one.
    pub(super) length: AtomicUsize,
}

/// Its arrays are valid for as long as it is, with an entry for each frame or block of its extent.
#[repr(C)]
pub(crate) struct Section {
    start: Frame,
    frames: u64,
    /// Where the kind of block 0 would lie, so that the lookup of a descriptor need not subtract `first_block`.
    kinds: *mut AtomicU8,
    pub(super) descriptors: *mut Descriptor,
    key: ZoneKey,
    /// Its first frame's number, divided by 512.
    first_block: u64,
    block_count: u64,
    pub(super) records: *mut BlockRecord,
    /// Tells its zone from any other, in any allocator: the address of that zone's lists.
    pub(super) owner: *mut u8,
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
    /// Carves a section and its arrays. With an `owner`, it also writes them, with every block absent.
    ///
    /// # Safety
    ///
    /// With an `owner`, the carver's memory is real, and is the section's for as long as that zone lives.
    pub(super) unsafe fn carve(
        carver: &mut Carver,
        extent: Extent,
        key: ZoneKey,
        owner: Option<*mut u8>,
    ) -> NonNull<Self> {
        // Skipping these puts the descriptors of aligned frames on whole cache lines. CPUs take aligned
        // batches, so they then share no line.
        let skipped = extent.start.0 % (Carver::ALIGN / size_of::<Descriptor>()) as u64;
        let (section, block_count) = (carver.packed::<Self>(1).cast(), extent.blocks());
        let kinds = carver.packed::<AtomicU8>(block_count).cast::<AtomicU8>().as_ptr();
        let records = carver.table::<BlockRecord>(block_count).cast().as_ptr();
        let descriptors = carver.table::<Descriptor>(skipped + extent.len()).cast::<Descriptor>();
        if let Some(owner) = owner {
            let (start, frames, next) =
                (extent.start, extent.len(), [const { Link::none() }; LEVELS]);
            // SAFETY: the caller's promise.
            unsafe {
                kinds.write_bytes(Kind::ABSENT.0, block_count as usize);
                let (descriptors, first_block) =
                    (descriptors.add(skipped as usize).as_ptr(), start.0 / BLOCK);
                section.write(Self {
                    start,
                    frames,
                    first_block,
                    kinds: kinds.wrapping_sub(first_block as usize),
                    descriptors,
                    key,
                    block_count,
                    records,
                    owner,
                    next,
                });
            }
        }
        section
    }

    /// # Safety
    ///
    /// `moved` is right, the section has not been relocated yet, and nothing else uses it.
    pub(super) unsafe fn relocate(this: NonNull<Self>, moved: Moved<'_>) {
        // SAFETY: the caller's promise. The flag says which records are written.
        unsafe {
            let section = &mut *this.as_ptr();
            let first = section.first_block as usize;
            section.kinds =
                moved(section.kinds.wrapping_add(first).cast()).wrapping_sub(first).cast();
            section.descriptors = moved(section.descriptors.cast()).cast();
            section.records = moved(section.records.cast()).cast();
            section.owner = moved(section.owner);
            section.next.iter().for_each(|link| _ = link.relocate(moved));
            for index in
                (0..section.block_count).filter(|&it| section.flagged_kind(it) & HAS_RECORD != 0)
            {
                let record = section.records.add(index as usize);
                (*record).section = this.as_ptr();
                for link in [&mut (*record).links.next, &mut (*record).links.previous] {
                    *link = link.and_then(|it| NonNull::new(moved(it.cast().as_ptr()).cast()));
                }
            }
        }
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

    /// The place of the block around `frame` in the arrays. It is out of range if the block is not here.
    #[inline(always)]
    pub(super) fn block_index(&self, frame: Frame) -> u64 {
        (frame.0 / BLOCK).wrapping_sub(self.first_block)
    }

    #[inline(always)]
    pub(super) fn kind_cell(&self, index: u64) -> Option<&AtomicU8> {
        step();
        self.kinds().get(usize::try_from(index).ok()?)
    }

    /// A byte for each of its blocks.
    #[inline(always)]
    pub(super) fn kinds(&self) -> &[AtomicU8] {
        // SAFETY: `carve` wrote that many.
        unsafe {
            let first = NonNull::new_unchecked(self.kinds.wrapping_add(self.first_block as usize));
            NonNull::slice_from_raw_parts(first, self.block_count as usize).as_ref()
        }
    }

    /// A block's kind with its flags.
    #[inline(always)]
    pub(super) fn flagged_kind(&self, index: u64) -> u8 {
        // Pairs with the releases in `Blocks`, which follow the writes that the flags vouch for.
        self.kind_cell(index).map_or(Kind::ABSENT.0, |kind| kind.load(Ordering::Acquire))
    }

    /// The kind of the block around `frame`; `ABSENT` if that is not in the section. Without the zone's lock
    /// it may be out of date at once.
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    #[cfg_attr(not(target_pointer_width = "64"), inline(never))]
    pub(crate) fn kind(&self, frame: Frame) -> Kind {
        Kind(self.flagged_kind(self.block_index(frame)) & Kind::BITS)
    }

    /// The descriptor of `frame`, if that is in the section and has one yet.
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    #[cfg_attr(not(target_pointer_width = "64"), inline(never))]
    pub(crate) fn descriptor(&self, frame: Frame) -> Option<&Descriptor> {
        let index = frame.0.wrapping_sub(self.start.0);
        if index >= self.frames {
            return None;
        }
        // SAFETY: the frame is in the section, so its block has a kind. The load is as in `flagged_kind`,
        // and the flag says that the descriptor is written.
        unsafe {
            let kind =
                (*self.kinds.wrapping_add((frame.0 / BLOCK) as usize)).load(Ordering::Acquire);
            (kind & HAS_DESCRIPTORS != 0)
                .then(|| NonNull::new_unchecked(self.descriptors).add(index as usize).as_ref())
        }
    }

    /// The descriptors of `frames`, as far as they lie in the section and in their first block. There
    /// are none if that block has none yet.
    #[cfg_attr(target_pointer_width = "64", inline)]
    #[cfg_attr(not(target_pointer_width = "64"), inline(never))]
    pub(crate) fn descriptors(&self, frames: Extent) -> &[Descriptor] {
        let frames = frames.clip(frames.start.block()).clip(self.extent());
        if self.descriptor(frames.start).is_none() {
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

    /// The run that starts at `frame`, if one does.
    #[cfg_attr(target_pointer_width = "64", inline)]
    #[cfg_attr(not(target_pointer_width = "64"), inline(never))]
    pub(crate) fn held_at(&self, frame: Frame) -> Option<Held<'_>> {
        let index = self.block_index(frame);
        let flagged = self.flagged_kind(index);
        // SAFETY: a block outside the section has no flag, and the flag says that the record is written.
        let head = (flagged & HAS_RECORD != 0)
            .then(|| unsafe { &(*self.records.add(index as usize)).head })?;
        let is_whole = frame.offset() == 0 && Kind(flagged & Kind::BITS).held_as().is_some();
        let descriptor = if is_whole { &head.descriptor } else { self.descriptor(frame)? };
        let record = descriptor.get();
        let frames = match record.form() {
            _ if record.state() == State::None => return None,
            Form::Single => 1,
            Form::InNext => self.record(frame + 1).as_length(),
            Form::InHead => head.length.load(Ordering::Relaxed) as u64,
        };
        Some(Held { descriptor, record, frames })
    }
}
