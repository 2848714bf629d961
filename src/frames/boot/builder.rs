//! Writes the metadata for a map, and brings its RAM online.

use super::config::Bands;
use super::placement::Placement;
use super::plan::Plan;
use crate::base::carver::Carver;
use crate::base::extent::{Extent, Frame};
use crate::frames::alloc::{CacheSize, CacheTables, Zones};
use crate::frames::error::InitError;
use crate::frames::meta::{Lifetime, Section, ZoneKey};
use crate::map::{Region, Spans};
use crate::platform::Platform;
use crate::{Bytes, PhysAddr, PhysRange};

/// The caller's memory for metadata, and how much of it is in use.
#[derive(Clone, Copy)]
pub(super) struct Supplied {
    pub(super) memory: *mut [u8],
    pub(super) used: usize,
}

// SAFETY: the memory belongs to the allocator, not to a thread.
unsafe impl Send for Supplied {}

impl Supplied {
    fn take(&mut self, bytes: u64) -> Option<*mut u8> {
        let bytes =
            usize::try_from(bytes).ok().filter(|&it| it <= self.memory.len() - self.used)?;
        self.used += bytes;
        Some(self.memory.cast::<u8>().wrapping_add(self.used - bytes))
    }
}

/// What has to be known to add RAM.
#[derive(Clone, Copy)]
pub(super) struct Settings {
    pub(super) bands: Bands,
    pub(super) supplied: Supplied,
    /// The size of all the metadata so far.
    pub(super) bytes: u64,
}

pub(super) struct Builder<'a, P> {
    pub(super) zones: &'a Zones<P>,
    pub(super) tables: &'a CacheTables<P>,
    /// The caches that have yet to be carved.
    pub(super) caches: CacheSize,
    pub(super) settings: &'a mut Settings,
    /// Empties the CPUs' caches, before metadata is put in frames that are online already.
    pub(super) drain: &'a dyn Fn(),
}

impl<P: Platform> Builder<'_, P> {
    /// The size of the metadata for a sorted map, in one piece at any alignment.
    pub(super) fn measure_all(&self, sorted: &[Region]) -> Result<u64, InitError> {
        let spans = Spans::new(sorted, Zones::<P>::SHIFT);
        self.measure(&Plan {
            spans,
            part: Extent::ALL,
            bands: &self.settings.bands,
            existing: &|_| None,
        })
    }

    fn measure(&self, plan: &Plan<'_>) -> Result<u64, InitError> {
        let mut carver = Carver::measuring();
        // SAFETY: nothing is written.
        let fits = unsafe { self.carve(plan, &mut carver, false) };
        let bytes = if carver.used() == 0 { 0 } else { carver.used() + Carver::ALIGN as u64 };
        fits.then_some(bytes).ok_or(InitError::TooMuchMemory)
    }

    /// Measures or writes the tables for a plan. `false` if it has more than they can describe.
    ///
    /// # Safety
    ///
    /// With `write`: the carver has the memory that measuring asked for, for good, and nothing else is
    /// building.
    #[inline(never)]
    unsafe fn carve(&self, plan: &Plan<'_>, carver: &mut Carver, write: bool) -> bool {
        let mut frames = 0;
        // SAFETY: the caller's promise. A plan's sections overlap no others, and are not too long.
        unsafe {
            self.tables.carve(carver, self.caches, write);
            let mut done = None;
            while let Some(key) = plan.key_above(done) {
                self.zones.carve_zone(carver, key, write);
                done = Some(key);
            }
            for span in plan.spans().filter(|span| !span.awaits.is_empty()) {
                self.zones.carve_dormant(carver, span.extent, span.awaits, write);
            }
            plan.for_each_section(&mut |extent, key| {
                self.zones.carve_section(carver, extent, key, write);
                frames += extent.len();
            });
        }
        frames <= 1 << 40
    }

    /// Adds a sorted map. Its metadata goes in one piece, or in several if that fits nowhere.
    ///
    /// # Safety
    ///
    /// As for `Frames::init`, and nothing else is building.
    pub(super) unsafe fn add(&mut self, sorted: &[Region]) -> Result<(), InitError> {
        let (zones, bands, shift) = (self.zones, self.settings.bands, Zones::<P>::SHIFT);
        let existing = |frame| zones.section_from(frame).map(Section::extent);
        let mut plan = Plan {
            spans: Spans::new(sorted, shift),
            part: Extent::ALL,
            bands: &bands,
            existing: &existing,
        };
        let mut first_refusal = None;
        loop {
            let bytes = self.measure(&plan)?;
            let frames = bytes.div_ceil(shift.bytes());
            let mut placement = Placement::new(shift, frames, self.avoided(sorted));
            if let Some((memory, withheld)) = self.find_memory(&plan, bytes, &mut placement) {
                let aligned = memory.wrapping_add(memory.addr().wrapping_neg() % Carver::ALIGN);
                // SAFETY: the memory is large enough, and is set aside for good: if it lies in the new RAM,
                // those frames are withheld as they come online.
                unsafe { self.carve(&plan, &mut Carver::new(aligned), true) };
                (self.caches, self.settings.bytes) =
                    (CacheSize::default(), self.settings.bytes + bytes);
                self.bring_plan_online(&plan, withheld);
                if !plan.advance(placement.longest >= 2 * frames) {
                    return Ok(());
                }
            } else {
                // The figures of the first attempt are those of the whole map.
                let (needed, available) =
                    (Bytes::new(bytes), placement.longest * Bytes::of(P::FRAME_SIZE));
                let error = *first_refusal
                    .get_or_insert(InitError::MetadataDoesNotFit { needed, available });
                self.caches = self.caches.shallow();
                if !plan.halve() {
                    // The caches are the one table that the allocator can do without.
                    (core::mem::take(&mut self.caches).cpus > 0).then_some(()).ok_or(error)?;
                }
            }
        }
    }

    /// The frames that may hold the map itself, in the direct map or identity-mapped, and the null pointer's.
    fn avoided(&self, regions: &[Region]) -> [Extent; 3] {
        let (address, size) = (regions.as_ptr().addr(), Bytes::of(size_of_val(regions)));
        let at = |start| Zones::<P>::SHIFT.outward(PhysRange::at(start, size));
        [
            at(self.zones.to_physical(address)),
            at(PhysAddr::new(address as u64)),
            null_frame(self.zones),
        ]
    }

    /// Memory for metadata: supplied, else in the new RAM, else in free frames. If it is in the new RAM, its
    /// frames come with it, to be withheld.
    #[inline(never)]
    fn find_memory(
        &mut self,
        plan: &Plan<'_>,
        bytes: u64,
        placement: &mut Placement,
    ) -> Option<(*mut u8, Extent)> {
        let zones = self.zones;
        if let Some(memory) = self.settings.supplied.take(bytes) {
            return Some((memory, Extent::EMPTY));
        }
        for span in plan.new_spans().filter(|span| span.awaits.is_empty()) {
            placement.offer(
                span.extent,
                ZoneKey::new(span.node, span.capabilities, 0),
                zones.ceiling(),
            );
        }
        if let Some(place) = placement.best() {
            return Some((zones.pointer_to(place.start), place));
        }
        (self.drain)();
        let place = placement.alloc_in(zones)?;
        for (section, part) in zones.parts(place) {
            zones.with_pool(section, |pool| pool.withhold(section, part));
        }
        Some((zones.pointer_to(place.start), Extent::EMPTY))
    }

    /// Brings the plan's RAM online, in its own sections and in the small holes of older ones.
    #[inline(never)]
    fn bring_plan_online(&self, plan: &Plan<'_>, withheld: Extent) {
        for span in plan.spans().filter(|span| span.awaits.is_empty()) {
            let key = ZoneKey::new(span.node, span.capabilities, 0);
            for (section, part) in
                self.zones.parts(span.extent).filter(|(it, _)| it.key().is_alike(key))
            {
                bring_online(self.zones, section, part, withheld);
            }
        }
    }
}

fn null_frame<P: Platform>(zones: &Zones<P>) -> Extent {
    Extent::at(Zones::<P>::SHIFT.floor(zones.to_physical(0)), 1)
}

/// Makes the absent frames of `left` usable, a few at a time. Those in `metadata` and the one at the null
/// pointer are withheld before the lock is let go, so no request ever sees them free.
pub(super) fn bring_online<P: Platform>(
    zones: &Zones<P>,
    section: &Section,
    mut left: Extent,
    metadata: Extent,
) {
    let withheld = [metadata, null_frame(zones)];
    while !left.is_empty() {
        let edges = withheld.iter().map(|it| if it.start > left.start { it.start } else { it.end });
        let end: Frame = edges.filter(|&edge| edge > left.start).fold(left.end, Ord::min);
        left.start = zones.with_pool(section, |pool| {
            let online = pool.bring_online(section, Extent::new(left.start, end));
            if !online.is_empty() && withheld.iter().any(|it| it.contains(online.start)) {
                pool.alloc_exact(section, online, Lifetime::Unmovable);
                pool.withhold(section, online);
            }
            online.end
        });
    }
}
