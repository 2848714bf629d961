//! The blocks of one zone while its lock is held: their kinds, and the first writing of their metadata.

use super::block::{BLOCK, Kind};
use super::key::ZoneKey;
use super::link::{Link, Moved};
use super::owned::Owned;
use super::record::{BlockRef, Record, Role};
use super::store::{Room, Store};
use super::table::{SECTION, Section, Table};
use super::usage::Lifetime;
use crate::base::carver::Carver;
use crate::base::extent::{Extent, Frame};

/// A zone's room for metadata.
pub(crate) struct Stores {
    sections: Store<Section>,
    records: Store<Record>,
    /// The stand-in for its sections that have never been used.
    unused: Link<Section>,
}

impl Stores {
    pub(crate) const fn new() -> Self {
        Self { sections: Store::EMPTY, records: Store::EMPTY, unused: Link::none() }
    }

    /// Carves more room.
    ///
    /// # Safety
    ///
    /// A real carver's memory is the stores' for good.
    pub(crate) unsafe fn carve(&mut self, carver: &mut Carver, room: Room) {
        // SAFETY: each store gets a part of that memory of its own.
        unsafe {
            self.records.carve(carver, room.records);
            self.sections.carve(carver, room.sections);
        }
    }

    /// # Safety
    ///
    /// `moved` is right, and the stores have not been relocated yet.
    pub(crate) unsafe fn relocate(&mut self, moved: Moved<'_>) {
        // SAFETY: each is relocated once.
        unsafe {
            self.sections.relocate(moved);
            self.records.relocate(moved);
            self.unused.relocate(moved);
        }
    }
}

pub(crate) struct Blocks<'z> {
    pub(crate) table: &'z Table,
    pub(crate) key: ZoneKey,
    pub(crate) stores: &'z mut Stores,
}

impl Blocks<'_> {
    /// The kind of the block around any frame at all; `ABSENT` if the zone has none of it.
    #[cfg_attr(target_pointer_width = "64", inline)]
    #[cfg_attr(not(target_pointer_width = "64"), inline(never))]
    pub(crate) fn kind(&self, frame: Frame) -> Kind {
        let Some(section) = self.table.section(frame) else { return Kind::ABSENT };
        match section.entry(frame) {
            Err(key) if key == self.key => section.kind(frame),
            Ok(record) if record.key == self.key => section.kind(frame),
            Ok(_) if self.record(frame).is_some() => Kind::SPLIT,
            _ => Kind::ABSENT,
        }
    }

    /// The zone's record of the block around `frame`, if it has been written.
    #[cfg_attr(target_pointer_width = "64", inline)]
    #[cfg_attr(not(target_pointer_width = "64"), inline(never))]
    pub(crate) fn record(&self, frame: Frame) -> Option<BlockRef> {
        self.table.records(frame).find(|it| it.key == self.key)
    }

    /// The record of a block of the zone. It is written first, if it never was.
    #[cfg_attr(target_pointer_width = "64", inline)]
    pub(crate) fn at(&mut self, frame: Frame) -> BlockRef {
        let first = self.table.first_record(frame).filter(|it| it.key == self.key);
        first.unwrap_or_else(|| self.write_record(frame, true))
    }

    /// The record of the block around any frame at all, if it is at the end of one of the zone's free runs.
    #[cfg_attr(target_pointer_width = "64", inline)]
    pub(crate) fn free_end(&self, frame: Frame) -> Option<BlockRef> {
        let section = self.table.section(frame).filter(|it| it.kind(frame).is_free())?;
        section.entry(frame).ok().filter(|it| it.key == self.key)
    }

    /// Writes the zone's record of a block, unless it has one.
    #[cold]
    fn write_record(&mut self, frame: Frame, is_ram: bool) -> BlockRef {
        if let Some(record) = self.record(frame) {
            return record;
        }
        let (section, place) = (self.own_section(frame), self.stores.records.take());
        // SAFETY: the store has given the place up.
        let record = unsafe { Record::write(place, frame.block().start, self.key, is_ram) };
        // Fast paths look only at the first record, so that is the preferred zone's.
        match section.entry(frame) {
            Ok(first) if first.key < self.key => {
                record.sibling.set(first.sibling.get());
                first.sibling.set(Some(record));
            }
            first => {
                record.sibling.set(first.ok());
                section.set_entry(frame, Ok(record));
            }
        }
        record
    }

    /// The section around `frame`, for changing.
    #[cfg_attr(target_pointer_width = "64", inline)]
    #[cfg_attr(not(target_pointer_width = "64"), inline(never))]
    fn own_section(&mut self, frame: Frame) -> &'static Section {
        let section =
            self.table.section(frame).unwrap_or_else(|| unreachable!("the table spans all RAM"));
        if section.is_stand_in { self.copy_section(frame, section) } else { section }
    }

    #[cold]
    fn copy_section(&mut self, frame: Frame, stand_in: &Section) -> &'static Section {
        let key = stand_in.entry(frame).err().unwrap_or(ZoneKey::NONE);
        // SAFETY: the store has given the place up.
        let section = unsafe { Section::write(self.stores.sections.take(), key, false) };
        self.table.set_section(frame, section);
        section
    }

    /// Changes the kinds of the zone's blocks that `extent` touches. No list is changed.
    #[cfg_attr(target_pointer_width = "64", inline)]
    pub(crate) fn change_kinds(&mut self, extent: Extent, mut change: impl FnMut(Kind) -> Kind) {
        let (mut frame, mut section) = (extent.start, None);
        while frame < extent.end {
            let own = section.unwrap_or_else(|| self.own_section(frame));
            own.set_kind(frame, change(own.kind(frame)));
            frame = frame.block().end;
            section = Some(own).filter(|_| !frame.0.is_multiple_of(SECTION));
        }
    }

    /// Marks whole blocks as `kind`, and gives them to the caller. They were free, and have left the free list.
    #[cfg_attr(target_pointer_width = "64", inline)]
    pub(crate) fn take_whole(&mut self, blocks: Extent, kind: Kind) -> Owned {
        let mut clean = true;
        self.change_kinds(blocks, |old| {
            assert!(old.is_free());
            clean &= old.is_clean();
            kind
        });
        // SAFETY: they were free, and now are not.
        unsafe { Owned::new(blocks, clean) }
    }

    /// Makes the first of the absent frames `left` the zone's: whole sections, whole blocks, or part of a block.
    /// Whole ones are of the kind `FREE`, and on no list yet. A part is the caller's.
    pub(crate) fn revive(&mut self, left: Extent) -> (Extent, Option<Owned>) {
        let count =
            |size: usize| if left.start.0.is_multiple_of(size) { left.len() / size } else { 0 };
        let is_hole = self.table.section(left.start).is_some_and(|it| it.is_stand_in);
        if count(SECTION) > 0 && is_hole {
            let whole = Extent::at(left.start, count(SECTION).min(512) * SECTION);
            // SAFETY: the store has given the place up.
            let write = || unsafe { Section::write(self.stores.sections.take(), self.key, true) };
            let unused = self.stores.unused.get().unwrap_or_else(write);
            self.stores.unused.set(Some(unused));
            for frame in (whole.start.0..whole.end.0).step_by(SECTION) {
                self.table.set_section(Frame(frame), unused);
            }
            (whole, None)
        } else if count(BLOCK) > 0 {
            let in_section = (SECTION - left.start.0 % SECTION).min(count(BLOCK) * BLOCK);
            let (whole, section) =
                (Extent::at(left.start, in_section), self.own_section(left.start));
            for Extent { start, .. } in whole.by_block() {
                section.set_entry(start, Err(self.key));
                section.set_kind(start, Kind::FREE);
            }
            (whole, None)
        } else {
            let part = left.clip(left.start.block());
            let record = self.write_record(part.start, false);
            if record.role() == Role::Whole {
                record.split(0, Lifetime::Unmovable, false);
                record.set_role(Role::Filed);
            }
            self.change_kinds(part, |_| Kind::SPLIT);
            (part, Some(record.revive(part)))
        }
    }
}
