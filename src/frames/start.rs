//! Start-up, and the ways in which memory arrives later.

use core::ptr;

use super::build::{Caches, Census};
use super::config::{Bands, Config, mappable};
use super::cpu_cache::Sizing;
use super::descriptor::{Holding, Lifetime, State};
use super::site::SiteSearch;
use super::survey::Survey;
use super::table::{Segment, Stretch, ZoneKey};
use super::{Frames, InitError};
use crate::extent::{Extent, Frame};
use crate::map::{self, Awaits, Region, RegionKind, Spans};
use crate::platform::{Local, Platform};
use crate::sync::Ordering;
use crate::{Bytes, FrameCount, PhysAddr, PhysRange};

/// What later additions of memory need. Its lock also keeps them apart.
#[derive(Clone, Copy)]
pub(super) struct Growth {
    bands: Bands,
    /// The caller's memory for metadata, and how much of it is in use.
    pub(super) supplied: *mut [u8],
    used: usize,
}

// SAFETY: the supplied memory belongs to the allocator, not to a thread.
unsafe impl Send for Growth {}

impl Growth {
    pub(super) const fn new() -> Self {
        Self {
            bands: Bands::NONE,
            supplied: ptr::slice_from_raw_parts_mut(ptr::null_mut(), 0),
            used: 0,
        }
    }

    fn take_supplied(&mut self, bytes: u64) -> Option<*mut u8> {
        let bytes =
            usize::try_from(bytes).ok().filter(|&it| it <= self.supplied.len() - self.used)?;
        self.used += bytes;
        Some(self.supplied.cast::<u8>().wrapping_add(self.used - bytes))
    }
}

impl<P: Platform> Frames<P> {
    /// Starts the allocator on a raw memory map, which it sorts in place and does not keep.
    ///
    /// The metadata, a little over 5 bytes a frame, is carved from the mapped RAM where it spoils the
    /// fewest huge pages; in several pieces if no range is large enough. `regions` may itself lie in
    /// usable RAM. If a frame has the address of the null pointer, it is never handed out.
    ///
    /// Takes O(n log n) for n regions, a pass over them for each zone, and a byte written for each
    /// 512 frames. Not for an interrupt handler.
    ///
    /// # Errors
    ///
    /// See [`InitError`]. The allocator is left as it was.
    ///
    /// # Safety
    ///
    /// - What the map leaves usable is RAM that nothing else uses while this allocator, or anything
    ///   from it, lives. Exclude the kernel, its stack and its page tables.
    /// - Below the mapped ceiling, that RAM can be read and written through the direct map.
    /// - Supplied metadata memory is valid for as long, is not in the usable RAM, and is not used by
    ///   anything else.
    pub unsafe fn init(&self, regions: &mut [Region], config: Config) -> Result<(), InitError> {
        self.growth.with::<P, _>(|growth| {
            if self.is_started() {
                return Err(InitError::AlreadyStarted);
            }
            // Nobody can see a start that fails half-way.
            let draft = Frames::<Local<P>>::new();
            // SAFETY: the caller's promise; the draft's tables pass to `self` alone.
            unsafe {
                *growth = draft.start(regions, &config)?;
                self.control.with::<P, _>(|control| control.distances = config.distances);
                self.take_tables(&draft);
            }
            Ok(())
        })
    }

    /// How much memory [`Config::metadata`] must be given for this map, at any alignment.
    ///
    /// Sorts `regions`, and passes over them for each zone. It may be called anywhere.
    #[must_use]
    pub fn metadata_needed(regions: &mut [Region], config: &Config) -> Bytes {
        map::sort(regions);
        let bands = config.to_bands(Self::GRAIN).unwrap_or(Bands::NONE);
        Self::bytes_for(regions, &bands, Self::caches_for(regions, config))
    }

    fn bytes_for(sorted: &[Region], bands: &Bands, caches: Caches) -> Bytes {
        let spans = Spans::new(sorted, Self::GRAIN);
        let survey = Survey { spans, window: Extent::ALL, bands, existing: &|_| None };
        Bytes::new(Census::of(&survey, caches).bytes())
    }

    /// Adds hot-plugged RAM, or RAM that the first map left out. Frames that the allocator already has
    /// are ignored, and so are any that fill a hole of up to 64 frames in memory of another node or with
    /// other capabilities. Returns how many it gained; if only a part of the map finds room for its
    /// metadata, that part is added.
    ///
    /// The metadata goes to the surplus of the supplied memory, else to the new RAM if that is mapped,
    /// else to free frames. Takes as long as [`init`](Self::init) on this map, with interrupts
    /// masked. Not for an interrupt handler.
    ///
    /// # Errors
    ///
    /// [`InitError::NotStarted`], or those of `init` about metadata. Nothing is added.
    ///
    /// # Safety
    ///
    /// As for `init`, except that `regions` must not lie in the RAM that is added.
    pub unsafe fn add(&self, regions: &mut [Region]) -> Result<FrameCount, InitError> {
        map::sort(regions);
        self.growth.with::<P, _>(|growth| {
            if !self.is_started() {
                return Err(InitError::NotStarted);
            }
            let (total, segments) = (self.total(), self.segment_list().count());
            // SAFETY: the caller's promise.
            let outcome = unsafe { self.extend(growth, regions, Caches::default()) };
            match outcome {
                Err(error) if self.segment_list().count() == segments => Err(error),
                _ => Ok(FrameCount::new(self.total().saturating_sub(total))),
            }
        })
    }

    /// Makes the memory of one reclaimable kind usable, and returns how many frames that gave. Any
    /// other kind, or a second call, gives none.
    ///
    /// Takes time in the amount reclaimed, with interrupts masked. Not for an interrupt handler.
    ///
    /// # Safety
    ///
    /// Nothing uses that memory any more. A loader's holds the page tables and the stack that it left
    /// running. Below the mapped ceiling it is in the direct map, which not every loader ensures.
    pub unsafe fn reclaim(&self, kind: RegionKind) -> FrameCount {
        let done = Awaits::of(kind).unwrap_or(Awaits::empty()).bits();
        self.growth.with::<P, _>(|_| {
            let total = self.total();
            for dormant in self.segment_list().flat_map(|segment| segment.dormant.iter()) {
                let awaits = dormant.awaits.load(Ordering::Relaxed);
                dormant.awaits.store(awaits & !done, Ordering::Relaxed);
                if awaits != 0 && awaits & !done == 0 {
                    self.parts(dormant.extent)
                        .for_each(|(stretch, part)| self.online(stretch, part));
                }
            }
            FrameCount::new(self.total() - total)
        })
    }

    /// Says that the direct map now reaches up to `ceiling`. It never lowers it.
    ///
    /// Takes constant time. An interrupt handler may call it.
    ///
    /// # Safety
    ///
    /// All the allocator's RAM below `ceiling` can be read and written through the direct map.
    pub unsafe fn raise_ceiling(&self, ceiling: impl Into<PhysAddr>) {
        let ceiling = mappable(Self::GRAIN, ceiling.into());
        self.growth.with::<P, _>(|_| {
            // Pairs with the acquire in `ceiling`.
            self.ceiling.store(ceiling.max(self.ceiling()).0 as usize, Ordering::Release);
        });
    }

    pub(crate) fn total(&self) -> u64 {
        self.zone_list().map(|zone| zone.total.get()).sum()
    }

    /// There are none on a board, or if they would fill half of the longest range.
    fn caches_for(sorted: &[Region], config: &Config) -> Caches {
        let lengths = Spans::new(sorted, Self::GRAIN).map(|span| span.extent.len());
        let (frames, longest) = lengths.fold((0, 0), |(sum, most), it| (sum + it, it.max(most)));
        // Their tables must lie in one range, so a map of many small ones gets smaller caches.
        let share = frames.min(longest.saturating_mul(32)) / config.cpus as u64;
        let caches = Caches { count: config.cpus, sizing: Sizing::for_share(share) };
        let fits = caches.bytes() / Self::GRAIN.bytes() < longest / 2;
        let worthwhile = frames / config.cpus as u64 >= 2048 || P::FRAME_SIZE >= 4096;
        if fits && worthwhile { caches } else { Caches::default() }
    }

    /// # Safety
    ///
    /// As for `init`; `self` is new, and has no other user.
    unsafe fn start(&self, regions: &mut [Region], config: &Config) -> Result<Growth, InitError> {
        let bands = config.to_bands(Self::GRAIN).ok_or(InitError::TooManyBands)?;
        if !config.origin.addr().is_multiple_of(P::FRAME_SIZE) {
            return Err(InitError::MisalignedDirectMap);
        }
        map::sort(regions);
        let caches = Self::caches_for(regions, config);
        let needed = || Self::bytes_for(regions, &bands, caches);
        if !Spans::new(regions, Self::GRAIN).any(|span| span.awaits.is_empty()) {
            return Err(InitError::NoMemory);
        }
        let mut growth = Growth { bands, ..Growth::new() };
        if let Some(supplied) = config.metadata {
            let (needed, available) = (needed(), Bytes::of(supplied.len()));
            if available < needed {
                return Err(InitError::MetadataDoesNotFit { needed, available });
            }
            growth.supplied = supplied;
        }
        self.origin.store(config.origin, Ordering::Relaxed);
        self.ceiling.store(config.ceiling(Self::GRAIN).0 as usize, Ordering::Relaxed);
        self.cache_mask.store(config.cpus - 1, Ordering::Relaxed);
        // SAFETY: the caller's promise.
        unsafe { self.extend(&mut growth, regions, caches) }?;
        match (self.total(), config.metadata) {
            (0, Some(_)) => Err(InitError::NoMemory),
            (0, None) => {
                let needed = needed();
                let available = (needed.get() - 1) / Self::GRAIN.bytes() * Bytes::of(P::FRAME_SIZE);
                Err(InitError::MetadataDoesNotFit { needed, available })
            }
            _ => Ok(growth),
        }
    }

    /// Describes a sorted map by one segment, or by several if that does not fit anywhere.
    ///
    /// # Safety
    ///
    /// As for `init`.
    unsafe fn extend(
        &self,
        growth: &mut Growth,
        sorted: &[Region],
        mut caches: Caches,
    ) -> Result<(), InitError> {
        // The windows ascend, so what an earlier one added is never in the way.
        let older = self.segments.get();
        let existing = |frame| Some(older?.stretch_from(frame)?.extent);
        let (spans, bands) = (Spans::new(sorted, Self::GRAIN), &growth.bands.clone());
        let mut survey = Survey { spans, window: Extent::ALL, bands, existing: &existing };
        let (spared, mut refusal) = (self.spared(sorted), None);
        loop {
            let census = Census::of(&survey, caches);
            if !census.is_within_limits() {
                return Err(InitError::TooMuchMemory);
            }
            let frames = census.bytes().div_ceil(Self::GRAIN.bytes());
            let mut search = SiteSearch::new(Self::GRAIN, frames, spared);
            // SAFETY: the caller's promise.
            let more = match unsafe { self.add_segment(growth, &survey, &census, &mut search) } {
                Ok(()) => {
                    if let Some(older) = older {
                        self.fill_holes(older, &survey);
                    }
                    caches = Caches::default();
                    survey.advance(search.longest / frames)
                }
                Err(error) => {
                    // The figures of the first attempt are those of the whole map.
                    let error = *refusal.get_or_insert(error);
                    // The caches lie in the first piece, which may get very small.
                    caches.sizing = caches.sizing.shallow();
                    survey.halve().then_some(true).ok_or(error)?
                }
            };
            if !more {
                return Ok(());
            }
        }
    }

    /// The frames that may hold the map, in the direct map or identity-mapped, and the null pointer's.
    fn spared(&self, regions: &[Region]) -> [Extent; 3] {
        let (address, size) = (regions.as_ptr().addr(), Bytes::of(size_of_val(regions)));
        let at = |start| Self::GRAIN.outward(PhysRange::at(start, size));
        [at(self.to_physical(address)), at(PhysAddr::new(address as u64)), self.null_frame()]
    }

    fn null_frame(&self) -> Extent {
        Extent::at(Self::GRAIN.floor(self.to_physical(0)), 1)
    }

    /// # Safety
    ///
    /// As for `init`; `census` is that of `survey`.
    unsafe fn add_segment(
        &self,
        growth: &mut Growth,
        survey: &Survey<'_>,
        census: &Census,
        search: &mut SiteSearch,
    ) -> Result<(), InitError> {
        if !census.is_empty() {
            let (memory, site) = match growth.take_supplied(census.bytes()) {
                Some(memory) => (memory, Extent::default()),
                None => self.carve(survey, census.bytes(), search)?,
            };
            // SAFETY: the memory is large enough, and is set aside for good: a site in the new RAM is
            // withheld below, before anything can be allocated from there.
            let (segment, caches) = unsafe { census.build(survey, memory) };
            self.fill(segment, survey, site);
            // SAFETY: both are fully written, and last as long as the allocator.
            unsafe {
                self.publish(segment);
                if !caches.is_null() {
                    self.caches.set(caches);
                }
            }
        }
        Ok(())
    }

    /// Brings online what the survey has in the small holes of `older` and the segments before it.
    fn fill_holes(&self, older: &Segment, survey: &Survey<'_>) {
        for span in survey.spans().filter(|span| span.awaits.is_empty()) {
            let key = ZoneKey::new(span.node, span.capabilities, 0);
            for (stretch, part) in Segment::parts(Some(older), span.extent) {
                if stretch.zone().key.is_kin(key) {
                    self.online(stretch, part);
                }
            }
        }
    }

    /// Finds memory for metadata in the surveyed RAM, and returns it with its frames. Failing that it
    /// withholds free frames, and returns them with an empty extent.
    fn carve(
        &self,
        survey: &Survey<'_>,
        bytes: u64,
        search: &mut SiteSearch,
    ) -> Result<(*mut u8, Extent), InitError> {
        let memory = |site: Extent| self.in_direct_map(Self::GRAIN.address(site.start));
        for span in survey.new_spans().filter(|span| span.awaits.is_empty()) {
            search.offer(
                span.extent,
                ZoneKey::new(span.node, span.capabilities, 0),
                self.ceiling(),
            );
        }
        if let Some(site) = search.best() {
            return Ok((memory(site), site));
        }
        let Some(site) = self.take_site(search) else {
            let available = search.longest * Bytes::of(P::FRAME_SIZE);
            return Err(InitError::MetadataDoesNotFit { needed: Bytes::new(bytes), available });
        };
        for (stretch, part) in self.parts(site) {
            stretch.zone().lock::<P, _>(|pool| pool.withhold(stretch, part));
        }
        Ok((memory(site), Extent::default()))
    }

    /// Puts the usable frames of a new segment into its pools, all but its own site.
    fn fill(&self, segment: &Segment, survey: &Survey<'_>, site: Extent) {
        for span in survey.new_spans().filter(|span| span.awaits.is_empty()) {
            for stretch in segment.stretches_from(span.extent.start) {
                match span.extent.clip(stretch.extent) {
                    part if part.is_empty() => break,
                    part => self.online(stretch, part),
                }
            }
        }
        for stretch in segment.stretches.iter() {
            let part = site.clip(stretch.extent);
            if !part.is_empty() {
                stretch.zone().lock::<P, _>(|pool| {
                    pool.take_extent(stretch, part, Lifetime::Unmovable);
                    pool.withhold(stretch, part);
                });
            }
        }
    }

    fn online(&self, stretch: &Stretch, part: Extent) {
        let null = self.null_frame().clip(part);
        stretch.zone().lock::<P, _>(|pool| {
            pool.bring_online(stretch, part);
            if !null.is_empty() && pool.first_taken(stretch, null).is_none() {
                pool.take_extent(stretch, null, Lifetime::Unmovable);
                pool.withhold(stretch, null);
            }
        });
    }

    /// # Safety
    ///
    /// The segment lasts as long as the allocator, and the growth lock is held or not needed.
    unsafe fn publish(&self, segment: &Segment) {
        // SAFETY: the caller's promise. Each link of the new part is set before it can be reached.
        unsafe {
            segment.next.set(self.segments.raw());
            self.segments.set(segment);
            for zone in segment.zones.iter() {
                let earlier = self.zone_list().take_while(|other| other.key <= zone.key).last();
                let link = earlier.map_or(&self.zones, |earlier| &earlier.next);
                zone.next.set(link.raw());
                link.set(zone);
            }
            let stretches = segment.stretches.iter().chain(self.likely.get());
            let mapped = Extent::new(Frame(0), self.ceiling());
            if let Some(longest) = stretches.max_by_key(|it| it.extent.clip(mapped).len()) {
                self.likely.set(longest);
            }
        }
    }
}

impl super::pool::Pool<'_, '_> {
    /// Keeps taken frames for good, and stops counting them.
    fn withhold(&mut self, stretch: &Stretch, extent: Extent) {
        self.record(stretch, extent.start, Holding::sole(State::WITHHELD, extent.len()));
        self.zone.total.sub(extent.len());
    }
}
