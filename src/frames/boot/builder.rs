//! Sets room aside for the metadata of a map, and brings its RAM online.

use core::ptr;

use super::config::Bands;
use super::placement::Placement;
use super::plan::{Plan, Survey};
use crate::base::carver::Carver;
use crate::base::extent::{Extent, Frame};
use crate::base::hint::MAY_BE_BOARD;
use crate::frames::alloc::{Allocator, CacheSize, Context, Search, Singletons, Zones};
use crate::frames::error::InitError;
use crate::frames::meta::{
    BLOCK, GIANT, Holder, Kind, Lifetime, Owned, Owner, Room, SECTION, ZoneKey,
};
use crate::frames::zone::{Constraints, Pool};
use crate::map::Region;
use crate::platform::Platform;
use crate::{Bytes, PhysAddr, PhysRange};

const WITHHELD: Holder = Holder::of(Owner::Withheld);

/// The caller's memory for metadata, and how much of it is in use.
#[derive(Clone, Copy)]
pub(crate) struct Supplied {
    pub(crate) memory: *mut [u8],
    used: usize,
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
pub(crate) struct Settings {
    pub(crate) bands: Bands,
    pub(crate) supplied: Supplied,
    /// The size of all the metadata so far.
    pub(crate) bytes: u64,
    /// The end of the RAM that the allocator started with, once it has.
    pub(crate) first_end: Frame,
}

impl Settings {
    pub(crate) const NONE: Self = Self {
        bands: Bands::NONE,
        supplied: Supplied { memory: ptr::slice_from_raw_parts_mut(ptr::null_mut(), 0), used: 0 },
        bytes: 0,
        first_end: Frame(0),
    };
}

pub(crate) struct Builder<'a, P> {
    pub(crate) allocator: &'a Allocator<P>,
    /// `None` once they have been carved.
    pub(crate) singletons: Option<Singletons>,
    pub(crate) settings: &'a mut Settings,
    /// A start has no table to copy, so a program that adds no RAM need not link that.
    pub(crate) copy_table: fn(&Zones<P>),
}

impl<'a, P: Platform> Builder<'a, P> {
    /// For the start, with so many frames. There are no caches on a board. CPUs share them if each would have under
    /// four blocks.
    pub(crate) fn first(
        allocator: &'a Allocator<P>,
        settings: &'a mut Settings,
        frames: usize,
        cpus: usize,
    ) -> Self {
        let (cpus, most) = (cpus.next_power_of_two(), 1 << (frames / 2048).clamp(1, 4096).ilog2());
        let caches = if P::CPU_CACHES && frames >= 1024 { cpus.min(most) } else { 0 };
        let share = (frames >> cpus.min(most).ilog2()).min(u32::MAX as usize) as u32;
        let singletons = Some(Singletons { caches: CacheSize { caches, share }, cpus, frames });
        Self { allocator, singletons, settings, copy_table: |_| () }
    }

    /// The size of the metadata for a sorted map, in one piece at any alignment.
    pub(crate) fn measure_all(&self, sorted: &[Region]) -> Result<u64, InitError> {
        let all = Survey::of::<P>(sorted).checked()?;
        let all_new = &|it: Extent| (!it.is_empty()).then_some(it);
        Ok(self.measure(&Plan::new(sorted, Zones::<P>::SHIFT, &self.settings.bands, all_new), all))
    }

    fn measure(&self, plan: &Plan<'_>, all: Extent) -> u64 {
        let mut carver = Carver::measuring();
        // SAFETY: nothing is written.
        unsafe { self.carve(plan, all, &mut carver) };
        if carver.used() == 0 { 0 } else { carver.used() + Carver::ALIGN as u64 }
    }

    /// Measures or writes the tables for a plan, which is part of a map that spans `all`.
    ///
    /// # Safety
    ///
    /// With a real carver: the carver has the memory that measuring asked for, for good, and nothing else is
    /// building.
    #[inline(never)]
    unsafe fn carve(&self, plan: &Plan<'_>, all: Extent, carver: &mut Carver) {
        let (zones, mut done) = (self.allocator.zones(), None);
        let caches = self.singletons.map_or(self.allocator.cache_size(), |it| it.caches);
        // A table of one section comes with that section.
        let spanned = zones.table.extent().hull(all);
        let has_sections = spanned.end.0.div_ceil(SECTION) - spanned.start.0 / SECTION > 1;
        // SAFETY: each call gets a part of that memory of its own.
        unsafe {
            self.singletons.inspect(|&it| self.allocator.carve(carver, it));
            while let Some((key, frames, room)) = plan.zone_after(done) {
                let room = Room { sections: if has_sections { room.sections } else { 0 }, ..room };
                zones.carve_zone(carver, (key, frames, room), caches);
                done = Some(key);
            }
            zones.table.grow(carver, all, || (self.copy_table)(zones));
            plan.for_each_piece(&mut |extent, key, awaits| {
                if !awaits.is_empty() {
                    zones.carve_dormant(carver, (extent, key, awaits));
                }
            });
        }
    }

    /// Adds a sorted map. Its metadata goes in one piece, or in several if that fits nowhere.
    ///
    /// # Safety
    ///
    /// As for `Frames::init`, and nothing else is building.
    #[cfg_attr(target_pointer_width = "64", inline)]
    pub(crate) unsafe fn add(&mut self, sorted: &[Region]) -> Result<(), InitError> {
        let (zones, bands) = (self.allocator.zones(), self.settings.bands);
        let first_hole = &|extent| zones.first_hole(extent);
        let mut plan = Plan::new(sorted, Zones::<P>::SHIFT, &bands, first_hole);
        let mut survey = Survey::of::<P>(sorted);
        survey.frames += zones.total();
        let all = survey.checked()?;
        check_direct_map(zones, zones.extent().hull(all))?;
        loop {
            // SAFETY: the RAM is unused and mapped below the ceiling, and the metadata's frames are withheld as it comes online.
            let withheld = unsafe { self.make_tables(&mut plan, sorted, all) }?;
            // A zone that was all mapped may be so no longer, which a cache finds out when it next claims.
            self.allocator.empty_caches();
            plan.for_each_piece(&mut |piece, key, awaits| {
                if awaits.is_empty() {
                    bring_online(zones, key, piece, withheld);
                }
            });
            if !plan.advance() {
                zones.settle_all();
                return Ok(());
            }
        }
    }

    /// Writes the tables for as much of `plan` as there is room for, and returns their frames if those lie in the new RAM.
    /// Not inlined, so that its locals have left the stack when the RAM comes online.
    ///
    /// # Safety
    ///
    /// As for `add`, and the caller withholds those frames.
    #[cfg_attr(target_pointer_width = "64", inline(never))]
    unsafe fn make_tables(
        &mut self,
        plan: &mut Plan<'_>,
        sorted: &[Region],
        all: Extent,
    ) -> Result<Extent, InitError> {
        let mut first_refusal = None;
        loop {
            let bytes = self.measure(plan, all);
            let frames = Zones::<P>::SHIFT.ceil(PhysAddr::new(bytes)).0;
            let mut placement =
                Placement::new(self.allocator.zones(), frames, self.avoided(sorted));
            if let Some((memory, withheld)) = self.find_memory(plan, bytes, &mut placement) {
                let aligned = memory.wrapping_add(memory.addr().wrapping_neg() % Carver::ALIGN);
                // SAFETY: the memory is large enough, and is set aside for good.
                unsafe { self.carve(plan, all, &mut Carver::new(aligned)) };
                (self.singletons, self.settings.bytes) = (None, self.settings.bytes + bytes);
                return Ok(withheld);
            }
            // The figures of the first attempt are those of all that is left of the map.
            let (needed, available) =
                (Bytes::new(bytes), placement.longest as u64 * Bytes::of(P::FRAME_SIZE));
            let error =
                *first_refusal.get_or_insert(InitError::MetadataDoesNotFit { needed, available });
            let is_small = self.singletons_size() <= available.get() / 2;
            let is_smaller = (is_small && plan.halve()) || self.shrink_singletons();
            is_smaller.then_some(()).ok_or(error)?;
        }
    }

    fn singletons_size(&self) -> u64 {
        let mut carver = Carver::measuring();
        // SAFETY: nothing is written.
        self.singletons.inspect(|&it| unsafe { self.allocator.carve(&mut carver, it) });
        carver.used()
    }

    /// Halves the tables that the allocator can do without. `false` if there are none.
    fn shrink_singletons(&mut self) -> bool {
        let has_any = self.singletons_size() > 0;
        if let Some(it) = &mut self.singletons {
            (it.caches.caches, it.frames) = (it.caches.caches / 2, it.frames / 2);
        }
        has_any
    }

    /// The frames that may hold the map itself, in the direct map or identity-mapped, and the null pointer's.
    fn avoided(&self, regions: &[Region]) -> [Extent; 3] {
        let (zones, address, size) =
            (self.allocator.zones(), regions.as_ptr().addr(), Bytes::of(size_of_val(regions)));
        let at = |start| Zones::<P>::SHIFT.outward(PhysRange::at(start, size));
        [at(zones.to_physical(address)), at(PhysAddr::from_usize(address)), null_frame(zones)]
    }

    /// Memory for metadata: supplied, else at hand, else in the new RAM, else in any free frames. If it is in the new
    /// RAM, its frames come with it, to be withheld.
    #[inline(never)]
    fn find_memory(
        &mut self,
        plan: &Plan<'_>,
        bytes: u64,
        placement: &mut Placement,
    ) -> Option<(*mut u8, Extent)> {
        let (zones, mut node) = (self.allocator.zones(), None);
        if let Some(memory) = self.settings.supplied.take(bytes) {
            return Some((memory, Extent::EMPTY));
        }
        plan.for_each_piece(&mut |piece, key, awaits| {
            node = Some(key.node());
            if awaits.is_empty() {
                placement.offer(piece, key);
            }
        });
        // More RAM may come to touch this, and metadata between the two would cut their runs short.
        let frames = Zones::<P>::SHIFT.ceil(PhysAddr::new(bytes)).0;
        let at_hand = node.filter(|_| self.settings.first_end > Frame(0)).and_then(|node| {
            let near = zones.near(node, zones.ceiling());
            (frames <= near.map(|it| it.counts().spare(false)).sum::<usize>() / 8).then_some(())?;
            let ceiling = zones.ceiling().min(self.settings.first_end);
            let wanted = Constraints { ceiling, ..Constraints::anywhere(frames) };
            let context = Context { only_that_node: true, ..Context::new(wanted, WITHHELD, node) };
            zones.search(&context, Search::Quick)
        });
        if let Some(place) = placement.best().filter(|_| at_hand.is_none()) {
            return Some((zones.pointer_to(place.start), place));
        }
        let place = at_hand.or_else(|| placement.alloc_in(self.allocator, WITHHELD))?.hand_out();
        for (zone, part) in zones.pieces(place, Frame::END.0) {
            zones.with_pool(zone, |_| zone.counts().total.sub(part.len()));
        }
        Some((zones.pointer_to(place.start), Extent::EMPTY))
    }
}

/// Refuses RAM whose mapped part would run past the end of the address space.
fn check_direct_map<P: Platform>(zones: &Zones<P>, ram: Extent) -> Result<(), InitError> {
    let mapped = ram.below(zones.ceiling());
    let room = (usize::MAX - zones.pointer_to(mapped.start).addr()) >> Zones::<P>::SHIFT.bits();
    if mapped.len() <= room + 1 { Ok(()) } else { Err(InitError::DirectMapWraps) }
}

/// A direct map that has begun below that frame never reaches it, as with 1 GiB in a 32-bit kernel that lies at 3 GiB.
fn null_frame<P: Platform>(zones: &Zones<P>) -> Extent {
    let (frame, ceiling) = (Zones::<P>::SHIFT.floor(zones.to_physical(0)), zones.ceiling());
    let has_begun = !zones.extent().is_empty() && zones.extent().start < ceiling;
    if !MAY_BE_BOARD && has_begun && ceiling <= frame {
        Extent::EMPTY
    } else {
        Extent::at(frame, 1)
    }
}

/// Makes the absent frames `left` usable in the zone that has room for them, a few at a time. Those in `metadata` and
/// the one at the null pointer are withheld before the lock is let go, so no request ever sees them free.
pub(crate) fn bring_online<P: Platform>(
    zones: &Zones<P>,
    key: ZoneKey,
    mut left: Extent,
    metadata: Extent,
) {
    while !left.is_empty() {
        if let Some(part) = next_step(zones, key, &mut left, metadata) {
            zones.free_in(zones.record_of(part.extent().start), part);
        }
    }
}

/// Takes one step off `left`. Not inlined, so that its locals have left the stack when a part of a block is freed.
#[cfg_attr(target_pointer_width = "64", inline(never))]
fn next_step<P: Platform>(
    zones: &Zones<P>,
    key: ZoneKey,
    left: &mut Extent,
    metadata: Extent,
) -> Option<Owned> {
    let (zone, withheld) = (zones.zone_of(key), [metadata, null_frame(zones)]);
    let edges = withheld.iter().map(|it| if it.start > left.start { it.start } else { it.end });
    let is_withheld = withheld.iter().any(|it| it.contains(left.start));
    let most = if is_withheld { left.end.min(left.start + GIANT) } else { left.end };
    let end = edges.filter(|&it| it > left.start).fold(most, Ord::min);
    let (step, mut part) = (Extent::new(left.start, end), None);
    let mut revive = |pool: &mut Pool<'_>| (left.start, part) = revive(pool, step, is_withheld);
    match zones.table.records(step.start).find(|it| it.key == key) {
        Some(block) => zones.with_guard(zone, block, &mut |pool, _| revive(pool)),
        None => zones.with_pool(zone, revive),
    }
    part
}

/// Brings the start of `step` online, and says how far. Part of a block is left for the caller to free.
fn revive(pool: &mut Pool<'_>, step: Extent, is_withheld: bool) -> (Frame, Option<Owned>) {
    let (online, part) = pool.blocks.revive(step);
    if !is_withheld {
        pool.split.counts.total.add(online.len());
        if part.is_none() {
            pool.list_free(online);
        }
        return (online.end, part);
    }
    let run = part
        .unwrap_or_else(|| pool.blocks.take_whole(online, Kind::held(Lifetime::Unmovable)))
        .hand_out();
    pool.blocks.at(run.start).mark(run.start.offset(), run.len(), WITHHELD, run.len() < BLOCK);
    (online.end, None)
}
