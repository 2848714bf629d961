//! The one address lookup: from a frame to its block's record, in two steps and with no lock.
//!
//! The table spans from the lowest section of RAM to the highest, so a hole costs one pointer for each 64 blocks.
//! It is replaced by one of twice the length when RAM is added beyond it.
//!
//! Sections that are all alike share a *stand-in*, which is never changed: there is one for holes, and one for each
//! zone's memory that has never been used. A section gets a copy of its own before its first change.

use core::ptr::{self, NonNull};

use super::block::{BLOCK, Kind};
use super::key::ZoneKey;
use super::link::{Link, Moved, relocate};
use super::record::{BlockRef, Record};
use crate::base::carver::Carver;
use crate::base::extent::{Extent, Frame};
use crate::base::hint::step;
use crate::sync::{AtomicPtr, AtomicU8, Ordering};

const BLOCKS: usize = 64;
/// Frames in a section: 128 MiB with 4 KiB frames.
pub(crate) const SECTION: usize = BLOCKS * BLOCK;

pub(super) struct Section {
    /// The block's record. Or, with the lowest bit set, the key of a whole block that has none yet; that of a hole is
    /// `ZoneKey::NONE`.
    entries: [AtomicPtr<Record>; BLOCKS],
    /// Each is guarded by the lock of its block's zone.
    kinds: [AtomicU8; BLOCKS],
    pub(super) is_stand_in: bool,
}

impl Section {
    /// Writes a section whose blocks are all free in one zone, or all absent.
    ///
    /// # Safety
    ///
    /// `place` is valid for a section, and is its own for good.
    pub(super) unsafe fn write(
        place: NonNull<Self>,
        key: ZoneKey,
        is_stand_in: bool,
    ) -> &'static Self {
        let kind = if key == ZoneKey::NONE { Kind::ABSENT } else { Kind::FREE };
        // SAFETY: the place is the caller's, and zeroes are valid in every field.
        let section = unsafe {
            place.write_bytes(0, 1);
            (*place.as_ptr()).is_stand_in = is_stand_in;
            (&raw mut (*place.as_ptr()).kinds).write_bytes(kind.0, 1);
            place.as_ref()
        };
        section.entries.iter().for_each(|it| it.store(Self::entry_for(key), Ordering::Relaxed));
        section
    }

    fn entry_for(key: ZoneKey) -> *mut Record {
        ptr::without_provenance_mut((key.0 << 1 | 1) as usize)
    }

    #[inline(always)]
    fn place(frame: Frame) -> usize {
        (frame.0 / BLOCK) % BLOCKS
    }

    /// The first record of the block around `frame`, or else its key.
    #[inline(always)]
    pub(super) fn entry(&self, frame: Frame) -> Result<BlockRef, ZoneKey> {
        // Pairs with the release in `set_entry`, before which the record was written.
        let entry = self.entries[Self::place(frame)].load(Ordering::Acquire);
        if entry.addr() & 1 == 0 {
            // SAFETY: an entry with the lowest bit clear was a reference in `set_entry`.
            Ok(unsafe { NonNull::new_unchecked(entry).as_ref() })
        } else {
            Err(ZoneKey(entry.addr() as u32 >> 1))
        }
    }

    pub(super) fn set_entry(&self, frame: Frame, entry: Result<BlockRef, ZoneKey>) {
        let entry = entry.map_or_else(Self::entry_for, |it| ptr::from_ref(it).cast_mut());
        self.entries[Self::place(frame)].store(entry, Ordering::Release);
    }

    #[inline]
    pub(super) fn kind(&self, frame: Frame) -> Kind {
        // Pairs with the release in `set_kind`: whoever finds a block split finds its record.
        Kind(self.kinds[Self::place(frame)].load(Ordering::Acquire))
    }

    #[inline]
    pub(super) fn set_kind(&self, frame: Frame, kind: Kind) {
        self.kinds[Self::place(frame)].store(kind.0, Ordering::Release);
    }
}

/// A link for each section follows it.
#[repr(C)]
struct Header {
    first: usize,
    len: usize,
    /// The table that replaces it. Whoever changes an entry here changes it there too.
    successor: Table,
}

pub(crate) struct Table(AtomicPtr<Header>);

impl Table {
    pub(crate) const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    #[inline]
    fn view(&self) -> Option<(&Header, *const Link<Section>)> {
        // Pairs with the release in `grow`, before which the table was written.
        let header = NonNull::new(self.0.load(Ordering::Acquire))?;
        // SAFETY: `grow` wrote a header there, with its links right after it.
        Some(unsafe { (header.as_ref(), header.add(1).cast().as_ptr()) })
    }

    #[inline]
    fn link(&self, frame: Frame) -> Option<&Link<Section>> {
        let (header, links) = self.view()?;
        let index = (frame.0 / SECTION).wrapping_sub(header.first);
        // SAFETY: there are that many links.
        (index < header.len).then(|| unsafe { &*links.add(index) })
    }

    #[cfg_attr(all(target_pointer_width = "64", not(debug_assertions)), inline(always))]
    #[cfg_attr(not(target_pointer_width = "64"), inline(never))]
    pub(super) fn section(&self, frame: Frame) -> Option<&'static Section> {
        // SAFETY: every link of a table is set before anybody sees it.
        Some(unsafe { self.link(frame)?.get().unwrap_unchecked() })
    }

    pub(super) fn set_section(&self, frame: Frame, section: &'static Section) {
        let mut table = self;
        while let Some((header, _)) = table.view() {
            table.link(frame).inspect(|link| link.set(Some(section)));
            table = &header.successor;
        }
    }

    /// The frames that the table spans.
    pub(crate) fn extent(&self) -> Extent {
        self.view().map_or(Extent::EMPTY, |(it, _)| {
            Extent::at(Frame(it.first * SECTION), it.len * SECTION)
        })
    }

    /// The first record of the block around any frame at all. Where zones meet, the frame may be absent in it.
    #[inline(always)]
    pub(crate) fn first_record(&self, frame: Frame) -> Option<BlockRef> {
        self.section(frame)?.entry(frame).ok()
    }

    /// Every record of the block around `frame`.
    pub(crate) fn records(&self, frame: Frame) -> impl Iterator<Item = BlockRef> + use<> {
        core::iter::successors(self.first_record(frame), |it| it.sibling.get())
    }

    /// The record in which `frame` is RAM, if there is one yet.
    #[cfg_attr(all(target_pointer_width = "64", not(debug_assertions)), inline(always))]
    pub(crate) fn record(&self, frame: Frame) -> Option<BlockRef> {
        self.records(frame).find(|it| !it.is_absent(frame.offset()))
    }

    /// The kind of the block around `frame`. Without its zone's lock it may be out of date at once.
    #[inline]
    pub(crate) fn kind(&self, frame: Frame) -> Kind {
        self.section(frame).map_or(Kind::ABSENT, |it| it.kind(frame))
    }

    /// The zone that has `frame`, or `ZoneKey::NONE`; and how far the frames after it are sure to be the same.
    pub(crate) fn key_at(&self, frame: Frame) -> (ZoneKey, Frame) {
        let Some(section) = self.section(frame) else {
            let first = self.extent().start;
            return (ZoneKey::NONE, if frame < first { first } else { Frame::END });
        };
        let end = frame.block().end;
        match section.entry(frame) {
            Err(key) if section.is_stand_in => (key, Frame((frame.0 / SECTION + 1) * SECTION)),
            Err(key) => (key, end),
            Ok(record) if record.is_all_present() => (record.key, end),
            Ok(_) => {
                step();
                let own = self.record(frame);
                let differs = |&it: &Frame| match own {
                    Some(record) => record.is_absent(it.offset()),
                    None => self.record(it).is_some(),
                };
                let key = own.map_or(ZoneKey::NONE, |it| it.key);
                (key, Extent::new(frame + 1, end).frames().find(differs).unwrap_or(end))
            }
        }
    }

    /// Makes the table span `wanted`, or only measures.
    ///
    /// # Safety
    ///
    /// A real carver's memory is the table's for good, and nothing else is adding RAM. Unless this is the first
    /// table, `copy` calls `copy_to_successor`.
    pub(crate) unsafe fn grow(&self, carver: &mut Carver, wanted: Extent, copy: impl FnOnce()) {
        let (old, all) = (self.extent(), self.extent().hull(wanted));
        if wanted.is_empty() || all == old {
            return;
        }
        let (mut first, mut end) = (all.start.0 / SECTION, all.end.0.div_ceil(SECTION));
        if all.start < old.start {
            first = first.saturating_sub(old.len() / SECTION);
        } else {
            end += old.len() / SECTION;
        }
        let (hole, header) =
            (carver.packed::<Section>(1).cast(), carver.packed::<Header>(1).cast());
        let links = carver.packed::<Link<Section>>((end - first) as u64).cast::<Link<Section>>();
        if !carver.is_real() {
            return;
        }
        // SAFETY: the carver has just set these places aside, in real memory.
        unsafe {
            // A table of one section has no other to share it with.
            let hole = Section::write(hole, ZoneKey::NONE, end - first > 1);
            header.write(Header { first, len: end - first, successor: Self::new() });
            for index in 0..(end - first) {
                links.add(index).write(Link::none());
                links.add(index).as_ref().set(Some(hole));
            }
        }
        self.view().inspect(|(old, _)| old.successor.0.store(header.as_ptr(), Ordering::Release));
        copy();
        self.0.store(header.as_ptr(), Ordering::Release);
    }

    /// Copies every entry to the table that is to replace this one. `in_zone` runs its second argument under the lock of
    /// the zone that has the key.
    pub(crate) fn copy_to_successor(&self, in_zone: impl Fn(ZoneKey, &dyn Fn())) {
        let old = self.extent();
        for frame in (old.start.0..old.end.0).step_by(SECTION).map(Frame) {
            let copy = || _ = self.section(frame).inspect(|it| self.set_section(frame, it));
            // Only its zone replaces a zone's stand-in, and only the caller replaces that of the holes.
            match self.section(frame).filter(|it| it.is_stand_in).map(|it| it.entry(frame)) {
                Some(Err(ZoneKey::NONE)) => {}
                Some(Err(key)) => in_zone(key, &copy),
                _ => copy(),
            }
        }
    }

    /// Starts to use the table of `other`.
    pub(crate) fn take_over(&self, other: &Self) {
        self.0.store(other.0.load(Ordering::Acquire), Ordering::Release);
    }

    /// # Safety
    ///
    /// `moved` is right, and nothing else uses the table, its sections or its records.
    pub(crate) unsafe fn relocate(&self, moved: Moved<'_>) {
        relocate(&self.0, moved);
        let all = self.extent();
        for frame in (all.start.0..all.end.0).step_by(SECTION).map(Frame) {
            // SAFETY: each link is relocated once, before it is followed. Only stand-ins are shared, and they have
            // no records.
            unsafe {
                let section = self.link(frame).and_then(|it| it.relocate(moved));
                let entries = section.into_iter().flat_map(|it| &it.entries);
                for entry in entries.filter(|it| it.load(Ordering::Relaxed).addr() & 1 == 0) {
                    relocate(entry, moved);
                    let mut next = entry.load(Ordering::Relaxed).as_ref();
                    while let Some(record) = next {
                        next = record.relocate(moved);
                    }
                }
            }
        }
    }
}
