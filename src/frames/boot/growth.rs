//! The calls that give an allocator memory: its start, additions, and the hand-over from a single owner.
//!
//! They take turns through a flag, and not under a lock, so that interrupts stay open while they work.

use core::ptr;

use super::builder::{Builder, Settings, Supplied, bring_online};
use super::config::{Bands, Config};
use super::plan::Survey;
use crate::base::extent::{Extent, Frame};
use crate::base::unwind::Finally;
use crate::frames::alloc::{Allocator, CacheSize, Singletons, Zones};
use crate::frames::error::InitError;
use crate::map::{self, Awaits, Region, Spans};
use crate::platform::{Cpus, Platform};
use crate::sync::{AtomicUsize, Lock, Ordering};
use crate::{Bytes, PhysAddr};

const NO_SETTINGS: Settings = Settings {
    bands: Bands::NONE,
    supplied: Supplied { memory: ptr::slice_from_raw_parts_mut(ptr::null_mut(), 0), used: 0 },
    bytes: 0,
    first_end: Frame(0),
};

pub(crate) struct Growth<P> {
    /// The settings, and whether some call is working with a copy of them.
    state: Lock<(Settings, bool), P>,
    /// One less than the CPUs that have a cache of their own, or would if memory allowed.
    last_cpu: AtomicUsize,
}

impl<P: Platform> Growth<P> {
    pub(crate) const fn new() -> Self {
        Self { state: Lock::new((NO_SETTINGS, false)), last_cpu: AtomicUsize::new(0) }
    }

    pub(crate) fn cpus(&self) -> usize {
        self.last_cpu.load(Ordering::Relaxed) + 1
    }

    pub(crate) fn metadata_bytes(&self) -> u64 {
        self.state.with(|(settings, _)| settings.bytes)
    }

    /// Runs `work` when no other call here is at work.
    #[inline(always)]
    fn in_turn<R>(&self, work: impl FnOnce(&mut Settings) -> R) -> R {
        while self.state.with(|(_, is_busy)| core::mem::replace(is_busy, true)) {
            if P::may_block() { P::Cpus::yield_now() } else { core::hint::spin_loop() }
        }
        let _done = Finally(|| self.state.with(|(_, is_busy)| *is_busy = false));
        let mut settings = self.state.with(|(settings, _)| *settings);
        let result = work(&mut settings);
        self.state.with(|state| state.0 = settings);
        result
    }

    /// There are no caches on a board. CPUs share them if each would have under four blocks.
    fn first_builder<'a>(
        allocator: &'a Allocator<P>,
        settings: &'a mut Settings,
        sorted: &[Region],
        config: &Config,
    ) -> Builder<'a, P> {
        let frames = Survey::of::<P>(sorted).frames;
        let (cpus, most) =
            (config.cpus.next_power_of_two(), 1 << (frames / 2048).clamp(1, 4096).ilog2());
        let caches = if P::CPU_CACHES && frames >= 1024 { cpus.min(most) } else { 0 };
        let share = (frames >> cpus.min(most).ilog2()).min(u32::MAX as usize) as u32;
        let singletons = Some(Singletons { caches: CacheSize { caches, share }, cpus, frames });
        Builder { allocator, singletons, settings, copy_table: |_| () }
    }

    pub(crate) fn metadata_needed(regions: &mut [Region], config: &Config) -> Bytes {
        map::sort(regions);
        let bands = config.to_bands(Zones::<P>::SHIFT).unwrap_or(Bands::NONE);
        let (allocator, settings) = (&Allocator::new(), &mut Settings { bands, ..NO_SETTINGS });
        let builder = Self::first_builder(allocator, settings, regions, config);
        Bytes::new(builder.measure_all(regions).unwrap_or(u64::MAX))
    }

    /// # Safety
    ///
    /// As for `Frames::init`. `allocator` is the one that this belongs to.
    pub(crate) unsafe fn init(
        &self,
        allocator: &Allocator<P>,
        regions: &mut [Region],
        config: &Config,
    ) -> Result<(), InitError> {
        self.in_turn(|settings| {
            if allocator.zones().is_started() {
                return Err(InitError::AlreadyStarted);
            }
            Self::check_own_place(allocator, regions, config)?;
            // The tables are built aside, so that nobody sees a start that fails half-way.
            let built = &Allocator::new();
            // SAFETY: the caller's promise, and the new tables pass to the allocator alone.
            unsafe {
                Self::build(built, settings, regions, config)
                    .inspect_err(|_| *settings = NO_SETTINGS)?;
                self.last_cpu.store(config.cpus - 1, Ordering::Relaxed);
                allocator.take_over(built);
            }
            Ok(())
        })
    }

    /// Sorts the map, and refuses it if the allocator itself is in mapped RAM that it calls usable.
    fn check_own_place(
        own: &Allocator<P>,
        map: &mut [Region],
        config: &Config,
    ) -> Result<(), InitError> {
        let shift = Zones::<P>::SHIFT;
        let address =
            PhysAddr::from_usize(ptr::from_ref(own).addr().wrapping_sub(config.origin.addr()));
        let frame = shift.floor(address);
        map::sort(map);
        let is_usable = Spans::new(map, shift)
            .any(|it| it.awaits.is_empty() && it.extent(shift).contains(frame));
        if is_usable && frame < config.ceiling(shift) {
            return Err(InitError::AllocatorInUsableRam { address });
        }
        Ok(())
    }

    /// # Safety
    ///
    /// As for `Frames::init`. The allocator is new, and the map is sorted.
    unsafe fn build(
        allocator: &Allocator<P>,
        settings: &mut Settings,
        regions: &mut [Region],
        config: &Config,
    ) -> Result<(), InitError> {
        let (zones, shift) = (allocator.zones(), Zones::<P>::SHIFT);
        settings.bands = config.to_bands(shift).ok_or(InitError::TooManyBands)?;
        if !config.origin.addr().is_multiple_of(P::FRAME_SIZE) {
            return Err(InitError::MisalignedDirectMap);
        }
        let survey = Survey::of::<P>(regions);
        survey.checked()?;
        if survey.usable == 0 {
            return Err(InitError::NoMemory);
        }
        let mut builder = Self::first_builder(allocator, settings, regions, config);
        if let Some(memory) = config.metadata {
            let (needed, available) =
                (Bytes::new(builder.measure_all(regions)?), Bytes::of(memory.len()));
            if available < needed {
                return Err(InitError::MetadataDoesNotFit { needed, available });
            }
            builder.settings.supplied.memory = memory;
        }
        // SAFETY: the RAM is unused and mapped at that origin, and nothing else can see these zones yet.
        unsafe {
            zones.configure(config.origin, config.distances);
            zones.raise_ceiling(config.ceiling(shift));
            builder.add(regions)?;
        }
        settings.first_end = zones.extent().end;
        match (zones.total(), config.metadata) {
            (0, Some(_)) => Err(InitError::NoMemory),
            // It has taken every frame, and one must be left.
            (0, None) => {
                let needed = survey.usable as u64 * Bytes::of(P::FRAME_SIZE);
                let available = needed - Bytes::of(P::FRAME_SIZE);
                Err(InitError::MetadataDoesNotFit { needed, available })
            }
            _ => Ok(()),
        }
    }

    /// Returns how many frames were gained.
    ///
    /// # Safety
    ///
    /// As for `Frames::add`. `allocator` is the one that this belongs to.
    pub(crate) unsafe fn add(
        &self,
        allocator: &Allocator<P>,
        regions: &mut [Region],
    ) -> Result<usize, InitError> {
        map::sort(regions);
        self.in_turn(|settings| {
            let zones = allocator.zones();
            let (total, bytes) = (zones.total(), settings.bytes);
            zones.is_started().then_some(()).ok_or(InitError::NotStarted)?;
            let mut builder =
                Builder { allocator, singletons: None, settings, copy_table: Zones::copy_table };
            // SAFETY: the contracts are the same, and this is its turn.
            let mut add = || unsafe { builder.add(regions) };
            // With no mapped RAM yet, caches hold frames that requests will soon take for mapped ones.
            let is_unmapped = P::CPU_CACHES && zones.ceiling() <= zones.extent().start;
            match if is_unmapped { allocator.while_drained(add) } else { add() } {
                Err(error) if settings.bytes == bytes => Err(error),
                _ => Ok(zones.total().saturating_sub(total)),
            }
        })
    }

    /// Brings online the memory that waited only for `done`, and returns how many frames that is.
    ///
    /// # Safety
    ///
    /// As for `Frames::reclaim`.
    pub(crate) unsafe fn reclaim(&self, zones: &Zones<P>, done: Awaits) -> usize {
        self.in_turn(|_| {
            let total = zones.total();
            for (mut left, key) in zones.wake_dormant(done) {
                while let Some(absent) = zones.first_hole(left) {
                    bring_online(zones, key, absent, Extent::EMPTY);
                    left.start = absent.end;
                }
            }
            zones.total() - total
        })
    }

    /// # Safety
    ///
    /// As for `Frames::rebase`. `allocator` is the one that this belongs to.
    pub(crate) unsafe fn rebase(&mut self, allocator: &mut Allocator<P>, origin: *mut u8) {
        let (old, supplied) =
            (allocator.zones().origin().addr(), self.state.get_mut().0.supplied.memory);
        let moved = |pointer: *mut u8| {
            let is_supplied = pointer.addr().wrapping_sub(supplied.addr()) < supplied.len();
            let physical = pointer.addr().wrapping_sub(old);
            if is_supplied { pointer } else { origin.wrapping_add(physical) }
        };
        // SAFETY: metadata lies either in the supplied memory, which stays, or in the direct map.
        unsafe { allocator.relocate(origin, &moved) };
    }

    /// Gives `allocator` the tables of `early`, if it has not started and `inherit` agrees.
    ///
    /// # Safety
    ///
    /// Each allocator is the one that its `Growth` belongs to. If this succeeds, `early` is not used again.
    pub(crate) unsafe fn adopt<Q: Platform>(
        &self,
        allocator: &Allocator<P>,
        early: (&Growth<Q>, &Allocator<Q>),
        inherit: impl FnOnce() -> bool,
    ) -> bool {
        self.in_turn(|settings| {
            let adopts =
                !allocator.zones().is_started() && early.1.zones().is_started() && inherit();
            if adopts {
                *settings = early.0.state.with(|state| state.0);
                self.last_cpu.store(early.0.cpus() - 1, Ordering::Relaxed);
                // SAFETY: the caller's promise, and this call has the turn.
                unsafe { allocator.take_over(early.1) };
            }
            adopts
        })
    }
}
