//! Walks over the pages of a span: finding, protecting and unmapping them.
//!
//! The last two expect that no page crosses an end of the span.

use core::sync::atomic::Ordering;

use x86_64::structures::paging::PageTableFlags;

use super::frame_traits::frames_in;
use super::tables::{ADDRESS, Content, HUGE, Span, Table, USER, WRITABLE, canonical, scope};
use super::{Ownership, PageCounts};
use crate::paging::{Batch, Flush, Scope};
use crate::platform::Platform;
use crate::{Bytes, PhysAddr};

/// The first address in `span` that is in use.
pub(super) fn first_used(table: Table<'_>, span: Span) -> Option<u64> {
    table.slots(span.clone()).find_map(|slot| match slot.content() {
        Content::Unused => None,
        Content::Table(below) => first_used(below, slot.clip(&span)),
        Content::Page | Content::Opaque => Some(slot.clip(&span).start),
    })
}

/// Whether a table on the way to the page of `size` bytes at `address` is linked without a right
/// that `flags` grants.
pub(super) fn lacks_rights(table: Table<'_>, address: u64, size: Bytes, flags: u64) -> bool {
    table.slots(address..address + 1).any(|slot| match slot.content() {
        Content::Table(below) if slot.size() > size => {
            flags & (WRITABLE | USER) & !slot.get() != 0
                || lacks_rights(below, address, size, flags)
        }
        _ => false,
    })
}

/// If the entry that covers `size` bytes at `start` leads to a table, clears it and returns the table.
///
/// # Safety
///
/// Nothing uses what the table maps.
#[cfg(target_arch = "x86_64")]
pub(crate) unsafe fn unlink_table(
    tables: &mut impl super::PageTables,
    start: crate::paging::VirtAddr,
    size: Bytes,
) -> Option<PhysAddr> {
    let slot =
        Table::root(tables).descend(super::tables::span(start, size).ok()?.start, size.get());
    let is_table = matches!(slot.content(), Content::Table(_));
    is_table.then(|| PhysAddr::new(slot.entry.swap(0, Ordering::Relaxed) & ADDRESS))
}

/// Top-level entries whose tables stay even when they are empty.
#[derive(Clone, Copy)]
pub(super) struct Kept([u64; 8]);

impl Kept {
    /// Kernels copy the upper half's top-level entries into every address space.
    pub(super) const UPPER_HALF: Self = Self([0, 0, 0, 0, !0, !0, !0, !0]);
    pub(super) const ALL: Self = Self([!0; 8]);

    /// The entries of `span` that are in use now.
    pub(super) fn existing(root: Table<'_>, span: Span) -> Self {
        let mut kept = [0; 8];
        for slot in root.slots(span).filter(|slot| slot.get() != 0) {
            let index = (slot.start >> 39) as usize;
            kept[index / 64] |= 1 << (index % 64);
        }
        Self(kept)
    }

    fn contains(&self, address: u64) -> bool {
        let index = (address >> 39) as usize;
        self.0[index / 64] >> (index % 64) & 1 != 0
    }
}

pub(super) struct Walk<'w, 'a, P: Platform, F: Flush> {
    batch: &'w mut Batch<'a, P, F>,
    pub(super) counts: PageCounts,
}

impl<'w, 'a, P: Platform, F: Flush> Walk<'w, 'a, P, F> {
    pub(super) fn new(batch: &'w mut Batch<'a, P, F>) -> Self {
        Self { batch, counts: PageCounts::default() }
    }

    /// Gives each page `flags`, keeping its address, its size and what the CPU has recorded.
    pub(super) fn protect(&mut self, table: Table<'_>, span: Span, flags: u64) {
        let kept = ADDRESS | HUGE | (PageTableFlags::ACCESSED | PageTableFlags::DIRTY).bits();
        for slot in table.slots(span.clone()) {
            match slot.content() {
                Content::Unused | Content::Opaque => {}
                Content::Page => {
                    // An entry of zero means unused, so a hidden page at frame 0 needs some bit.
                    let changed = |entry: u64| match entry & kept | flags {
                        0 => Some(PageTableFlags::ACCESSED.bits()),
                        entry => Some(entry),
                    };
                    let (Ok(old) | Err(old)) =
                        slot.entry.fetch_update(Ordering::Relaxed, Ordering::Relaxed, changed);
                    self.batch.invalidate(canonical(slot.start), scope(old));
                    self.counts.add(slot.size());
                }
                Content::Table(below) => {
                    let before = self.counts;
                    self.protect(below, slot.clip(&span), flags);
                    // A right counts only if every level grants it.
                    if self.counts != before {
                        slot.entry.fetch_or(flags & (WRITABLE | USER), Ordering::Relaxed);
                    }
                }
            }
        }
    }

    /// Unmaps each page, and unlinks each table left empty that the allocator can take back.
    ///
    /// # Safety
    ///
    /// As for `Regions::unmap`.
    pub(super) unsafe fn unmap(
        &mut self,
        table: Table<'_>,
        span: Span,
        ownership: Ownership,
        kept: Option<&Kept>,
    ) {
        for slot in table.slots(span.clone()) {
            match slot.content() {
                Content::Unused | Content::Opaque => {}
                Content::Page => {
                    let old = slot.entry.swap(0, Ordering::Relaxed);
                    let (page, frames) = (canonical(slot.start), frames_in::<P>(slot.size().get()));
                    match ownership {
                        // SAFETY: the entry is cleared, and the caller says that it held the run.
                        Ownership::Owned => unsafe {
                            self.batch.free(page, scope(old), slot.memory(old), frames);
                        },
                        Ownership::Borrowed => self.batch.invalidate(page, scope(old)),
                    }
                    self.counts.add(slot.size());
                }
                Content::Table(below) => {
                    // SAFETY: the same promise, for a part of the span.
                    unsafe { self.unmap(below, slot.clip(&span), ownership, None) };
                    let frame = PhysAddr::new(slot.get() & ADDRESS);
                    if !kept.is_some_and(|kept| kept.contains(slot.start))
                        && below.is_empty()
                        && self.batch.frames().holders(frame) == Ok(1)
                    {
                        slot.entry.store(0, Ordering::Relaxed);
                        // SAFETY: the table's only holder was the entry that is now cleared.
                        unsafe { self.batch.free_table(Scope::AddressSpace, frame, 1) };
                    }
                }
            }
        }
    }
}
