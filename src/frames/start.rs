//! The calls that give the allocator memory.

use super::boot::{Config, Growth, mappable};
use super::{Frames, InitError};
use crate::map::{Awaits, Region, RegionKind};
use crate::platform::{Local, Platform};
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
        // SAFETY: the RAM is as the caller says, and this is the growth's own allocator.
        unsafe { self.growth.init(&self.allocator, regions, &config) }
    }

    /// How much memory [`Config::metadata`] must be given for this map, at any alignment.
    ///
    /// Sorts `regions`, and passes over them for each zone. It may be called anywhere.
    #[must_use]
    pub fn metadata_needed(regions: &mut [Region], config: &Config) -> Bytes {
        Growth::<P>::metadata_needed(regions, config)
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
        // SAFETY: the RAM is unused, the map lies elsewhere, and `growth` belongs to this allocator.
        unsafe { self.growth.add(&self.allocator, regions) }.map(FrameCount::from_usize)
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
        let done = Awaits::of(kind).unwrap_or(Awaits::empty());
        // SAFETY: nothing uses that memory now, and `growth` belongs to these zones.
        FrameCount::from_usize(unsafe { self.growth.reclaim(self.zones_ref(), done) })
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
        // SAFETY: the new map has the same RAM, and `&mut` keeps every other call out.
        unsafe { self.growth.rebase(&mut self.allocator, direct_map) };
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
        let inherit = || self.pressure.inherit(&early.pressure).is_ok();
        // SAFETY: after a success `early` is not used, so its tables have one owner.
        let adopted = unsafe {
            self.growth.adopt(&self.allocator, (&early.growth, &early.allocator), inherit)
        };
        if adopted && early.has_purposes() {
            self.note_purpose();
        }
        adopted
    }
}
