//! Low memory, reserves, compaction, and what the caches hold.

use core::ffi::c_void;

use framewright::{Bytes, CompactGoal, CpuId, Move, PhysAddr};

use crate::failure::allocate;
use crate::frames::fw_request;
use crate::start::started;
use crate::status::*;
use crate::{MEMORY, hooks};

/// Has the low_memory hook called each time free memory falls below `frames`; 0 turns that off.
///
/// Handler: yes.
#[unsafe(no_mangle)]
pub extern "C" fn fw_set_watermark(frames: u64) {
    MEMORY.frames().set_watermark(frames, hooks::low_memory);
}

/// Keeps that many frames for requests with FW_CRITICAL, and gives the number kept, which is less
/// only if there is less memory.
///
/// Handler: yes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_set_emergency_reserve(frames: u64, kept: *mut u64) -> fw_status {
    let reserve = || started().map(|()| MEMORY.frames().set_emergency_reserve(frames).get());
    // SAFETY: the header's rule on pointers.
    unsafe { answer(kept, reserve) }
}

/// Sets aside that many pages of `size` bytes, or changes their number, and gives the number kept. Only a
/// request for exactly one such page gets them, when no other is free. A short reserve is topped up by frees
/// and by fw_tick. The size is a power of two from 2 MiB, and one of the first three that are ever reserved.
///
/// Handler: yes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_set_huge_reserve(size: u64, pages: u64, kept: *mut u64) -> fw_status {
    // SAFETY: the header's rule on pointers.
    unsafe { answer(kept, || Ok(MEMORY.frames().set_huge_reserve(Bytes::new(size), pages)?)) }
}

/// Moves one frame for compaction: it copies `from` to `to`, makes all that used the one use the other, flushes
/// the TLBs and returns true. The library then frees `from`. It returns false for a frame that it does not know or
/// cannot move now, as for a process's. No lock is held, and either frame may be freed meanwhile.
///
/// It is offered single FW_MOVABLE frames that have one reference, and no rule on their place.
pub type fw_mover = Option<extern "C" fn(from: u64, to: u64, context: *mut c_void) -> bool>;

fn callback(mover: fw_mover, context: *mut c_void) -> Result<impl Fn(PhysAddr, PhysAddr) -> Move> {
    let mover = mover.ok_or(FW_BAD_ARGUMENT)?;
    Ok(move |from: PhysAddr, to: PhysAddr| match mover(from.get(), to.get(), context) {
        true => Move::Moved,
        false => Move::Declined,
    })
}

/// Moves the kernel's own frames until that many 2 MiB pages are free or nothing more can be gained, and gives
/// the number that are free. It takes time in the frames of the partly used ones.
///
/// Handler: no.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_compact(
    huge_pages: u64,
    mover: fw_mover,
    context: *mut c_void,
    free_huge_pages: *mut u64,
) -> fw_status {
    // SAFETY: the header's rule on pointers, and the mover does what its type says.
    unsafe {
        answer(free_huge_pages, || {
            let (goal, mover) = (CompactGoal::huge_pages(huge_pages), callback(mover, context)?);
            started().map(|()| MEMORY.frames().compact(goal, mover).huge_free)
        })
    }
}

/// As fw_run_alloc, but before it fails it has `mover` empty one range that suits the request. The caller holds
/// no lock that `mover` takes. Not with FW_FRAME_BY_FRAME.
///
/// Handler: no.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_run_alloc_compacting(
    request: *const fw_request,
    mover: fw_mover,
    context: *mut c_void,
    address: *mut u64,
) -> fw_status {
    // SAFETY: the header's rule on pointers, and the mover does what its type says.
    unsafe {
        allocate(address, || {
            let (request, mover) = (argument(request)?.whole()?, callback(mover, context)?);
            Ok(request.compacting(&mover).alloc_raw()?.get())
        })
    }
}

/// Gives back cached frames, and half of what the heap has not used since the last tick. Call it every second or so.
///
/// Handler: yes.
#[unsafe(no_mangle)]
pub extern "C" fn fw_tick() {
    MEMORY.frames().tick();
}

/// Returns all that is cached to the free frames. A request does this itself before it fails.
///
/// Handler: yes.
#[unsafe(no_mangle)]
pub extern "C" fn fw_drain() {
    MEMORY.frames().drain();
}

/// Empties the caches of one CPU, from any CPU: for one that goes offline.
///
/// Handler: yes.
#[unsafe(no_mangle)]
pub extern "C" fn fw_drain_cpu(cpu: u32) {
    MEMORY.frames().drain_cpu(CpuId::new(cpu as usize));
}
