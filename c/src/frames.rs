//! Frames, runs and huge pages, which C holds by their physical addresses.

use framewright::{Lifetime, NodeId, PhysAddr, PhysRange, Request};

use crate::failure::allocate;
use crate::start::{FW_FRAME_SIZE, started};
use crate::status::*;
use crate::{MEMORY, Machine};

/// A flag for frames: they are filled with zeroes, and lie in the direct map.
pub const FW_ZEROED: u32 = 1;
/// They lie in the direct map even with FW_MOVABLE. That matters only while `mapped_below` leaves some RAM out.
pub const FW_MAPPED: u32 = 2;
/// No reclaim hook is called.
pub const FW_NO_WAIT: u32 = 4;
/// If all else fails, they come from the reserve of fw_set_emergency_reserve.
pub const FW_CRITICAL: u32 = 8;
/// They are a process's pages. Keeping those apart from the kernel's saves huge pages.
pub const FW_MOVABLE: u32 = 16;
/// They are a cache's, which can give them back. Not with FW_MOVABLE.
pub const FW_RECLAIMABLE: u32 = 32;
/// For fw_run_alloc: they lie on the request's `node`, or the request fails.
pub const FW_ON_NODE: u32 = 64;
/// For fw_run_alloc: each frame is an allocation of its own, to be shared or freed by itself.
pub const FW_FRAME_BY_FRAME: u32 = 128;
/// They may lie above `mapped_below`, as with FW_MOVABLE: the kernel maps them itself.
pub const FW_ANYWHERE: u32 = 256;

const FOR_RUNS: u32 = FW_ON_NODE | FW_FRAME_BY_FRAME;

/// A request for contiguous frames.
#[repr(C)]
pub struct fw_request {
    /// Exactly this many; it is not rounded up to a power of two.
    pub frames: u64,
    /// The address is a multiple of this power of two, in bytes; 0 for any frame.
    pub align: u64,
    /// The run ends at or below this address, such as a device's DMA limit; 0 for no limit.
    pub below: u64,
    /// The run crosses no multiple of this power of two; 0 for no such rule.
    pub boundary: u64,
    pub flags: u32,
    /// Read only with FW_ON_NODE.
    pub node: u16,
}

type Demand = Request<'static, 'static, Machine>;

#[inline]
fn with_flags(mut request: Demand, flags: u32) -> Result<Demand> {
    const LIFETIMES: u32 = FW_MOVABLE | FW_RECLAIMABLE;
    const KNOWN: u32 = FW_ZEROED | FW_MAPPED | FW_NO_WAIT | FW_CRITICAL | FW_ANYWHERE | LIFETIMES;
    require(flags & !KNOWN == 0 && flags & LIFETIMES != LIFETIMES)?;
    let mut apply = |flag, change: fn(Demand) -> Demand| {
        if flags & flag != 0 {
            request = change(request);
        }
    };
    apply(FW_ANYWHERE, Request::anywhere);
    apply(FW_ZEROED, Request::zeroed);
    apply(FW_MAPPED, Request::mapped);
    apply(FW_NO_WAIT, Request::no_wait);
    apply(FW_CRITICAL, Request::critical);
    apply(FW_MOVABLE, |request| request.lifetime(Lifetime::Movable));
    apply(FW_RECLAIMABLE, |request| request.lifetime(Lifetime::Reclaimable));
    Ok(request)
}

impl fw_request {
    fn of(frames: u64, align: u64, flags: u32) -> Result<Self> {
        require(flags & FOR_RUNS == 0)?;
        Ok(Self { frames, align, below: 0, boundary: 0, flags, node: 0 })
    }

    /// For a run that stays one.
    pub(crate) fn whole(&self) -> Result<Demand> {
        require(self.flags & FW_FRAME_BY_FRAME == 0)?;
        self.demand()
    }

    #[inline]
    fn demand(&self) -> Result<Demand> {
        let mut request = with_flags(MEMORY.frames().request(self.frames), self.flags & !FOR_RUNS)?;
        if self.align != 0 {
            request = request.align(self.align);
        }
        if self.below != 0 {
            request = request.below(self.below);
        }
        if self.boundary != 0 {
            request = request.boundary(self.boundary);
        }
        if self.flags & FW_ON_NODE != 0 {
            request = request.on_node(NodeId::new(self.node));
        }
        Ok(request)
    }

    #[inline(never)]
    fn serve(&self) -> Result<u64> {
        let (request, is_whole) = (self.demand()?, self.flags & FW_FRAME_BY_FRAME == 0);
        Ok(if is_whole { request.alloc_raw() } else { request.alloc_each() }?.get())
    }
}

/// The frames in a page of `size` bytes.
fn page_frames(size: u64) -> Result<u64> {
    require(size.is_power_of_two() && size >= FW_FRAME_SIZE as u64)?;
    Ok(size / FW_FRAME_SIZE as u64)
}

/// Allocates one frame, and gives its physical address.
///
/// Handler: yes.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_frame_alloc(flags: u32, address: *mut u64) -> fw_status {
    let alloc = || {
        // These two requests are known here, so each is its fast path alone.
        let frame = MEMORY.frames().request(1);
        match flags {
            0 => Ok(frame.alloc_raw()?.get()),
            FW_MOVABLE => Ok(frame.lifetime(Lifetime::Movable).alloc_raw()?.get()),
            _ => fw_request::of(1, 0, flags)?.serve(),
        }
    };
    // SAFETY: the header's rule on pointers.
    unsafe { allocate(address, alloc) }
}

/// Frees one frame, or gives up one reference to it. No TLB or device may still reach it through that
/// reference. Like every free, a bad one changes nothing, and also goes to the bad_free hook.
///
/// Handler: yes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_frame_free(address: u64) -> fw_status {
    // SAFETY: if the frame is held, it is the caller's to give up; anything else is refused.
    status(|| Ok(unsafe { MEMORY.frames().free(PhysAddr::new(address), 1) }?))
}

/// Allocates a run of contiguous frames, and gives the physical address of the first. No cache is
/// cleaned or invalidated for a device.
///
/// Handler: yes.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_run_alloc(request: *const fw_request, address: *mut u64) -> fw_status {
    // SAFETY: the header's rule on pointers.
    unsafe {
        allocate(address, || match *argument(request)? {
            fw_request { frames, align, below: 0, boundary: 0, flags: 0, .. } => {
                Ok(MEMORY.frames().request(frames).align(align.max(1)).alloc_raw()?.get())
            }
            ref request => request.serve(),
        })
    }
}

/// Frees a whole run, or gives up one reference to it.
///
/// Handler: yes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_run_free(address: u64, frames: u64) -> fw_status {
    // SAFETY: if the run is held, it is the caller's to give up; anything else is refused.
    status(|| Ok(unsafe { MEMORY.frames().free(PhysAddr::new(address), frames) }?))
}

/// Makes each frame of a run or a huge page an allocation of its own, as with FW_FRAME_BY_FRAME.
/// FW_BUSY if it is shared.
///
/// Handler: yes.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_run_split_each(address: u64, frames: u64) -> fw_status {
    // SAFETY: the caller holds the run, and then its frames.
    status(|| Ok(unsafe { MEMORY.frames().split_each(PhysAddr::new(address), frames) }?))
}

/// Frees neighbouring frames that are each an allocation of their own, as with FW_FRAME_BY_FRAME.
/// If any of them is not, none is freed.
///
/// Handler: yes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_run_free_each(address: u64, frames: u64) -> fw_status {
    // SAFETY: if the frames are held, they are the caller's to give up; anything else is refused.
    status(|| Ok(unsafe { MEMORY.frames().free_each(PhysAddr::new(address), frames) }?))
}

/// Allocates a page of `size` bytes, such as 2 MiB or 1 GiB: a run that long and that aligned.
///
/// Handler: yes.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_huge_alloc(size: u64, flags: u32, address: *mut u64) -> fw_status {
    let alloc = || fw_request::of(page_frames(size)?, size, flags)?.serve();
    // SAFETY: the header's rule on pointers.
    unsafe { allocate(address, alloc) }
}

/// Frees a page of `size` bytes, or gives up one reference to it.
///
/// Handler: yes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_huge_free(address: u64, size: u64) -> fw_status {
    // SAFETY: a huge page is a run of that many frames.
    page_frames(size).map_or_else(|error| error, |frames| unsafe { fw_run_free(address, frames) })
}

/// Allocates the run at a fixed, aligned address, such as the page where x86's other CPUs start.
/// FW_BUSY if part of it is in use; FW_FOREIGN if part of it is not usable RAM.
///
/// Handler: yes.
#[must_use]
#[unsafe(no_mangle)]
pub extern "C" fn fw_claim(address: u64, frames: u64) -> fw_status {
    status(|| {
        let size = frames.checked_mul(FW_FRAME_SIZE as u64).ok_or(FW_BAD_ARGUMENT)?;
        require(address.is_multiple_of(FW_FRAME_SIZE as u64) && size != 0)?;
        require(address.checked_add(size).is_some())?;
        started()?;
        let _held = MEMORY.frames().claim(PhysRange::at(address, size))?.into_raw();
        Ok(())
    })
}

/// Adds a reference to a frame or a run that the caller holds, as fork does. Each reference is given
/// up by a free, and the last one frees the memory. FW_TOO_MANY at 4,194,303 references; FW_NO_MEMORY
/// if a count of over 16 needs a table, and no frame is free.
///
/// Handler: yes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_share(address: u64) -> fw_status {
    // SAFETY: the caller holds the run, so it cannot be freed meanwhile.
    status(|| Ok(unsafe { MEMORY.frames().share(PhysAddr::new(address)) }?))
}

/// Gives the number of references to a frame or a run. With 1, copy-on-write need not copy.
///
/// Handler: yes.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_holders(address: u64, count: *mut u32) -> fw_status {
    // SAFETY: the header's rule on pointers.
    unsafe { answer(count, || Ok(MEMORY.frames().holders(PhysAddr::new(address))?)) }
}
