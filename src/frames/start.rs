//! The calls that give the allocator memory: its start, additions, and the hand-over from a single owner.
//!
//! They take turns through a flag, and not under a lock, so that interrupts stay open while they work.

use core::ptr;

use super::alloc::{Allocator, Zones};
use super::boot::{Bands, Builder, Config, Settings, Survey, bring_online, mappable};
use super::{Frames, InitError};
use crate::base::extent::Extent;
use crate::base::unwind::Finally;
use crate::map::{self, Awaits, Region, RegionKind, Spans};
use crate::platform::{Cpus, Local, Platform};
use crate::sync::Ordering::Relaxed;
use crate::{Bytes, FrameCount, PhysAddr};

impl<P: Platform> Frames<P> {
    /// Starts the allocator on a raw memory map, which it sorts in place and does not keep.
    ///
    /// The metadata, about 1.4 bytes a frame and 18 KiB a CPU, is carved from the mapped RAM where it spoils the
    /// fewest huge pages; in several pieces if no range is large enough. `regions` may itself lie in
    /// usable RAM. If a frame has the address of the null pointer, it is never handed out.
    ///
    /// Takes O(n log n) for n regions, a pass over them for each zone, and a pointer written for each
    /// 32,768 frames from the lowest to the highest. Not for an interrupt handler.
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
        self.in_turn(|settings| {
            if self.zones_ref().is_started() {
                return Err(InitError::AlreadyStarted);
            }
            self.check_own_place(regions, &config)?;
            // The tables are built aside, so that nobody sees a start that fails half-way.
            let built = &Allocator::new();
            // SAFETY: the usable RAM is unused and mapped, `built` is new, and the map has just been sorted. This
            // call has the turn, so the new tables pass to an allocator that nothing else is starting.
            unsafe {
                Self::build(built, settings, regions, &config)
                    .inspect_err(|_| *settings = Settings::NONE)?;
                self.last_cpu.store(config.cpus - 1, Relaxed);
                self.allocator.take_over(built);
            }
            Ok(())
        })
    }

    /// Sorts the map, and refuses it if the allocator itself is in mapped RAM that it calls usable.
    fn check_own_place(&self, map: &mut [Region], config: &Config) -> Result<(), InitError> {
        let own = ptr::from_ref(&self.allocator).addr();
        let address = PhysAddr::from_usize(own.wrapping_sub(config.origin.addr()));
        let frame = Self::SHIFT.floor(address);
        map::sort(map);
        let is_usable = Spans::new(map, Self::SHIFT)
            .any(|it| it.awaits.is_empty() && it.extent(Self::SHIFT).contains(frame));
        if is_usable && frame < config.ceiling(Self::SHIFT) {
            return Err(InitError::AllocatorInUsableRam { address });
        }
        Ok(())
    }

    /// # Safety
    ///
    /// As for `init`. The allocator is new, and the map is sorted.
    unsafe fn build(
        allocator: &Allocator<P>,
        settings: &mut Settings,
        regions: &[Region],
        config: &Config,
    ) -> Result<(), InitError> {
        let zones = allocator.zones();
        settings.bands = config.to_bands(Self::SHIFT).ok_or(InitError::TooManyBands)?;
        if !config.origin.addr().is_multiple_of(P::FRAME_SIZE) {
            return Err(InitError::MisalignedDirectMap);
        }
        let survey = Survey::of::<P>(regions);
        survey.checked()?;
        if survey.usable == 0 {
            return Err(InitError::NoMemory);
        }
        let mut builder = Builder::first(allocator, settings, survey.frames, config.cpus);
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
            zones.raise_ceiling(config.ceiling(Self::SHIFT));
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

    /// How much memory [`Config::metadata`] must be given for this map, at any alignment.
    ///
    /// Sorts `regions`, and passes over them for each zone. It may be called anywhere.
    #[must_use]
    pub fn metadata_needed(regions: &mut [Region], config: &Config) -> Bytes {
        map::sort(regions);
        let bands = config.to_bands(Self::SHIFT).unwrap_or(Bands::NONE);
        let (allocator, settings) =
            (&Allocator::<P>::new(), &mut Settings { bands, ..Settings::NONE });
        let builder =
            Builder::first(allocator, settings, Survey::of::<P>(regions).frames, config.cpus);
        Bytes::new(builder.measure_all(regions).unwrap_or(u64::MAX))
    }

    /// Adds hot-plugged RAM, or RAM that the first map left out. Frames that the allocator already has
    /// are ignored. Returns how many it gained; if only a part of the map finds room for its metadata, that
    /// part is added.
    ///
    /// The metadata goes to the surplus of the supplied memory, else to free frames of the same node if they have
    /// plenty, else to the new RAM if that is mapped, else to any free frames. The RAM joins the zone that has its
    /// node, capabilities and band, and runs and huge pages may span it and RAM that it touches.
    ///
    /// Takes as long as [`init`](Self::init) on this map, and masks interrupts for at most 512 blocks at a
    /// time. It waits for any other `add` or `reclaim`, so it is not for an interrupt handler.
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
        self.in_turn(|settings| {
            let (allocator, zones) = (&self.allocator, self.zones_ref());
            let (total, bytes) = (zones.total(), settings.bytes);
            zones.is_started().then_some(()).ok_or(InitError::NotStarted)?;
            let mut builder =
                Builder { allocator, singletons: None, settings, copy_table: Zones::copy_table };
            // SAFETY: the new RAM is unused and the map lies outside it. This call has the turn, so nothing else builds.
            let mut add = || unsafe { builder.add(regions) };
            // With no mapped RAM yet, caches hold frames that requests will soon take for mapped ones.
            let is_unmapped = P::CPU_CACHES && zones.ceiling() <= zones.extent().start;
            match if is_unmapped { allocator.while_drained(add) } else { add() } {
                Err(error) if settings.bytes == bytes => Err(error),
                _ => Ok(FrameCount::from_usize(zones.total().saturating_sub(total))),
            }
        })
    }

    /// Makes the memory of one reclaimable kind usable, and returns how many frames that gave. Any
    /// other kind, or a second call, gives none.
    ///
    /// Takes time in the amount reclaimed. Interrupts and waiting are as for [`add`](Self::add).
    ///
    /// # Safety
    ///
    /// Nothing uses that memory any more. A loader's holds the page tables and the stack that it left
    /// running. Below the mapped ceiling it is in the direct map, which not every loader ensures.
    pub unsafe fn reclaim(&self, kind: RegionKind) -> FrameCount {
        let (zones, done) = (self.zones_ref(), Awaits::of(kind).unwrap_or(Awaits::empty()));
        self.in_turn(|_| {
            let total = zones.total();
            for (mut left, key) in zones.wake_dormant(done) {
                while let Some(absent) = zones.first_hole(left) {
                    bring_online(zones, key, absent, Extent::EMPTY);
                    left.start = absent.end;
                }
            }
            FrameCount::from_usize(zones.total() - total)
        })
    }

    /// Says that the direct map now reaches up to `ceiling`. It never lowers it.
    ///
    /// Takes as long as [`drain`](Self::drain). An interrupt handler may call it.
    ///
    /// # Safety
    ///
    /// All the allocator's RAM below `ceiling` can be read and written through the direct map.
    pub unsafe fn raise_ceiling(&self, ceiling: impl Into<PhysAddr>) {
        if self.zones_ref().is_started() {
            let ceiling = mappable(Self::SHIFT, ceiling.into());
            // SAFETY: the caller has mapped that RAM.
            let raise = || unsafe { self.zones_ref().raise_ceiling(ceiling) };
            // If nothing was mapped, they may have unmapped frames for requests that now expect mapped ones.
            self.allocator.while_drained(raise);
        }
    }

    /// Follows the direct map to a new address. It reads nothing through the old one, which may be
    /// gone already. Supplied metadata is expected where it was.
    ///
    /// Takes time in the number of CPUs, and of blocks that have been used. Not for an interrupt handler.
    ///
    /// # Safety
    ///
    /// `direct_map` is a multiple of the frame size, and maps the same RAM as the old one did, none
    /// of it at the null pointer. No pointer from before is used again.
    pub unsafe fn rebase(&mut self, direct_map: *mut u8) {
        let old = self.zones_ref().origin().addr();
        let supplied = self.growth.get_mut().0.supplied.memory;
        let moved = |pointer: *mut u8| {
            let is_supplied = pointer.addr().wrapping_sub(supplied.addr()) < supplied.len();
            let physical = pointer.addr().wrapping_sub(old);
            if is_supplied { pointer } else { direct_map.wrapping_add(physical) }
        };
        // SAFETY: metadata lies either in the supplied memory, which stays, or in the direct map.
        unsafe { self.allocator.relocate(direct_map, &moved) };
    }

    /// Promotes single-owner frames to this, the shared form. Whatever was allocated from them and
    /// turned into a plain address is now this allocator's. Their hooks, reserves and other settings
    /// replace those of `self`.
    ///
    /// Takes constant time. Not for an interrupt handler.
    ///
    /// # Errors
    ///
    /// Gives them back if they have not been started, if `self` has, or if the two have more than eight
    /// reclaimers together.
    #[allow(clippy::result_large_err)] // Before start-up there is no heap to box them in.
    pub fn adopt(&self, early: Frames<Local<P>>) -> Result<(), Frames<Local<P>>> {
        // SAFETY: if it is adopted, `early` is dropped without another use.
        if unsafe { self.take_over(&early) } { Ok(()) } else { Err(early) }
    }

    /// As `adopt`, by reference: a debug build copies a value at each level, and this one is large.
    ///
    /// # Safety
    ///
    /// If this returns `true`, `early` is not used again.
    pub(crate) unsafe fn take_over(&self, early: &Frames<Local<P>>) -> bool {
        self.in_turn(|settings| {
            let adopts = !self.zones_ref().is_started()
                && early.zones_ref().is_started()
                && self.pressure.inherit(&early.pressure).is_ok();
            if adopts {
                *settings = early.growth.with(|(settings, _)| *settings);
                self.last_cpu.store(early.last_cpu.load(Relaxed), Relaxed);
                // SAFETY: only `early` has started, and this call has the turn. `early` is not used afterwards, so its
                // tables have one owner.
                unsafe { self.allocator.take_over(&early.allocator) };
                if early.has_purposes() {
                    self.note_purpose();
                }
            }
            adopts
        })
    }

    /// Runs `work` when no other call here is at work.
    #[inline]
    fn in_turn<R>(&self, work: impl FnOnce(&mut Settings) -> R) -> R {
        while self.growth.with(|(_, is_busy)| core::mem::replace(is_busy, true)) {
            if P::may_block() { P::Cpus::yield_now() } else { core::hint::spin_loop() }
        }
        let _done = Finally(|| self.growth.with(|(_, is_busy)| *is_busy = false));
        let mut settings = self.growth.with(|(settings, _)| *settings);
        let result = work(&mut settings);
        self.growth.with(|growth| growth.0 = settings);
        result
    }
}
