//! Lays out one segment of metadata, and writes the little of it that start-up must.
//!
//! ```text
//! | segment zones stretches dormant caches kinds | blocks | maps | words | states |
//!   written here                                   written as blocks come into use
//! ```

use super::cpu_cache::{CacheSlot, CpuCache, Sizing};
use super::descriptor::{Block, BlockIndex, Kind};
use super::free_map::FreeMap;
use super::stack::{Entry, Stack};
use super::survey::Survey;
use super::table::{Array, Count, Dormant, Link, Lists, Segment, Stretch, Zone, ZoneKey};
use crate::extent::{Extent, Frame};
use crate::sync::{AtomicU8, AtomicU32, Lock, Padded};

const ALIGN: usize = if align_of::<Zone>() > 64 { align_of::<Zone>() } else { 64 };

/// Where there are cache lines, the states of 64 aligned frames share one with no others. That is
/// what a CPU's cache takes at a time.
const LINE: u64 = if cfg!(target_pointer_width = "64") { 64 } else { 1 };

/// The per-CPU caches of a segment.
#[derive(Clone, Copy, Default)]
pub(super) struct Caches {
    pub(super) count: usize,
    pub(super) sizing: Sizing,
}

impl Caches {
    pub(super) fn bytes(self) -> u64 {
        let tables =
            self.sizing.entries() * size_of::<Entry>() + self.sizing.shelves * size_of::<Stack>();
        (self.count * (size_of::<CacheSlot>() + tables)) as u64
    }
}

/// How many of each thing a segment has.
#[derive(Clone, Copy)]
pub(super) struct Census {
    zones: u64,
    stretches: u64,
    dormant: u64,
    blocks: u64,
    descriptors: u64,
    caches: Caches,
}

fn lines_of(extent: Extent) -> u64 {
    extent.end.0.next_multiple_of(LINE) - extent.start.0 / LINE * LINE
}

/// The arrays of a segment. Each pointer moves up as its array is shared out.
struct Arrays {
    segment: *mut Segment,
    zones: *mut Zone,
    stretches: *mut Stretch,
    dormant: *mut Dormant,
    caches: *mut CacheSlot,
    shelves: *mut Stack,
    entries: *mut Entry,
    kinds: *mut AtomicU8,
    blocks: *mut Block,
    maps: *mut FreeMap,
    words: *mut AtomicU32,
    states: *mut AtomicU8,
}

struct Cursor(*mut u8, u64);

impl Cursor {
    fn array<T>(&mut self, count: u64) -> *mut T {
        let start = self.1.next_multiple_of(LINE.max(align_of::<T>() as u64));
        self.1 = start + count * size_of::<T>() as u64;
        self.0.wrapping_add(start as usize).cast()
    }
}

impl Census {
    pub(super) fn of(survey: &Survey<'_>, caches: Caches) -> Self {
        let zones = survey.zones().count() as u64;
        let dormant = survey.spans().filter(|span| !span.awaits.is_empty()).count() as u64;
        // Each zone has a scratch block.
        let mut census =
            Self { zones, stretches: 0, dormant, blocks: zones, descriptors: 0, caches };
        for stretch in survey.stretches() {
            census.stretches += 1;
            census.blocks += stretch.extent.blocks();
            census.descriptors += lines_of(stretch.extent);
        }
        census
    }

    pub(super) fn is_empty(&self) -> bool {
        self.stretches + self.dormant == 0
    }

    /// Whether a block index can reach every block.
    pub(super) fn is_within_limits(&self) -> bool {
        self.descriptors <= 1 << 40 && self.blocks < u32::MAX.into()
    }

    /// Enough at any alignment.
    pub(super) fn bytes(&self) -> u64 {
        let mut cursor = Cursor(core::ptr::null_mut(), 0);
        self.arrays(&mut cursor);
        cursor.1 + ALIGN as u64
    }

    fn arrays(&self, cursor: &mut Cursor) -> Arrays {
        Arrays {
            segment: cursor.array(1),
            zones: cursor.array(self.zones),
            stretches: cursor.array(self.stretches),
            dormant: cursor.array(self.dormant),
            caches: cursor.array(self.caches.count as u64),
            shelves: cursor.array((self.caches.count * self.caches.sizing.shelves) as u64),
            entries: cursor.array((self.caches.count * self.caches.sizing.entries()) as u64),
            kinds: cursor.array(self.blocks),
            blocks: cursor.array(self.blocks),
            maps: cursor.array(self.blocks),
            words: cursor.array(self.descriptors),
            states: cursor.array(self.descriptors),
        }
    }

    /// Writes a segment in which every block is absent. Returns it, and its caches or null.
    ///
    /// # Safety
    ///
    /// This is the census of `survey`. `memory` is valid for `bytes()`, for as long as the result is
    /// used, and nothing else uses it.
    pub(super) unsafe fn build<'a>(
        &self,
        survey: &Survey<'_>,
        memory: *mut u8,
    ) -> (&'a Segment, *const CacheSlot) {
        let aligned = memory.wrapping_add(memory.addr().wrapping_neg() % ALIGN);
        let mut arrays = self.arrays(&mut Cursor(aligned, 0));
        // SAFETY: each array is aligned, lies in `memory`, and has the length that the same survey
        // gave the census. Every value that a later reader relies on is written here.
        unsafe {
            arrays.kinds.write_bytes(Kind::ABSENT.0, self.blocks as usize);
            for (index, key) in survey.zones().enumerate() {
                arrays.write_zone(survey, key, index, self.stretches as usize);
            }
            for (index, span) in survey.spans().filter(|span| !span.awaits.is_empty()).enumerate() {
                let awaits = AtomicU8::new(span.awaits.bits());
                arrays.dormant.add(index).write(Dormant { extent: span.extent, awaits });
            }
            for index in 0..self.caches.count {
                let sizing = self.caches.sizing;
                let entries = arrays.entries.add(index * sizing.entries());
                let cache =
                    CpuCache::new(entries, arrays.shelves.add(index * sizing.shelves), sizing);
                arrays.caches.add(index).write(Padded(Lock::new(cache)));
            }
            arrays.segment.write(Segment {
                next: Link::none(),
                zones: Array::new(arrays.zones, self.zones as usize),
                stretches: Array::new(arrays.stretches, self.stretches as usize),
                dormant: Array::new(arrays.dormant, self.dormant as usize),
                bytes: self.bytes(),
            });
            (
                &*arrays.segment,
                if self.caches.count == 0 { core::ptr::null() } else { arrays.caches },
            )
        }
    }
}

impl Arrays {
    /// Writes one zone and its stretches, and moves past their blocks and descriptors.
    ///
    /// # Safety
    ///
    /// The arrays have room for all of `survey`, and `key` is that of its zone number `index`.
    #[allow(clippy::modulo_one, reason = "1 only on 32-bit targets")]
    unsafe fn write_zone(
        &mut self,
        survey: &Survey<'_>,
        key: ZoneKey,
        index: usize,
        stretches: usize,
    ) {
        let (mut blocks, mut extent) = (1, Extent::new(Frame::END, Frame(0)));
        // SAFETY: the caller's promise.
        unsafe {
            let zone = self.zones.add(index);
            for (index, planned) in survey.stretches().enumerate() {
                if planned.key != key {
                    continue;
                }
                let own = planned.extent;
                let (skip, frames) = ((own.start.0 % LINE) as usize, own.len() as usize);
                self.stretches.add(index).write(Stretch {
                    extent: own,
                    index: index as u32,
                    first_block: BlockIndex(blocks as u32),
                    zone: Array::new(zone, 1),
                    kinds: Array::new(self.kinds.add(blocks), own.blocks() as usize),
                    states: Array::new(self.states.add(skip), frames),
                    words: Array::new(self.words.add(skip), frames),
                });
                self.states = self.states.add(lines_of(own) as usize);
                self.words = self.words.add(lines_of(own) as usize);
                blocks += own.blocks() as usize;
                extent = Extent::new(extent.start.min(own.start), own.end);
            }
            zone.write(Zone {
                next: Link::none(),
                key,
                extent,
                stretches: Array::new(self.stretches, stretches),
                kinds: Array::new(self.kinds, blocks),
                maps: Array::new(self.maps, blocks),
                blocks: Array::new(self.blocks, blocks),
                total: Count::zero(),
                floor: Count::zero(),
                purged: Count::zero(),
                free: Count::zero(),
                // A constant, or a debug build has five copies of it on the boot stack.
                lists: const { Padded(Lock::new(Lists::EMPTY)) },
            });
            self.kinds = self.kinds.add(blocks);
            self.blocks = self.blocks.add(blocks);
            self.maps = self.maps.add(blocks);
        }
    }
}
