//! Where the memory went.

use crate::status::*;
use crate::{MEMORY, hooks};

/// The allocator's figures. They are exact while no other CPU is using it.
#[repr(C)]
pub struct fw_stats {
    /// Frames that can be handed out at all: the usable ones, less the allocator's records.
    pub total_frames: u64,
    /// Those that nobody holds.
    pub free_frames: u64,
    /// The most that have been in use at once, counting those in the CPUs' caches.
    pub peak_frames: u64,
    /// The free frames that are in the CPUs' caches.
    pub cached_frames: u64,
    /// The size of the records of the frames.
    pub metadata_bytes: u64,
    /// In live blocks of the heap, by their usable sizes.
    pub heap_used_bytes: u64,
    /// In the frames that the heap holds.
    pub heap_held_bytes: u64,
    /// Requests to the heap that failed.
    pub heap_failures: u64,
    /// Frees of any kind that were refused.
    pub bad_frees: u64,
}

/// Gives the allocator's figures.
///
/// Handler: yes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_get_stats(stats: *mut fw_stats) -> fw_status {
    let gather = || {
        let (frames, heap) = (MEMORY.frames().stats(), MEMORY.stats());
        Ok(fw_stats {
            total_frames: frames.total.get(),
            free_frames: frames.free.get(),
            peak_frames: MEMORY.frames().peak().get(),
            cached_frames: frames.cached.get(),
            metadata_bytes: frames.metadata.get(),
            heap_used_bytes: heap.used().get(),
            heap_held_bytes: heap.held().get(),
            heap_failures: heap.failures,
            bad_frees: frames.misuses,
        })
    };
    // SAFETY: the header's rule on pointers.
    unsafe { answer(stats, gather) }
}

/// Prints tables of the zones, the heap and the caches. FW_BAD_ARGUMENT if there is no print hook.
///
/// Handler: yes, if it may call the print hook.
#[unsafe(no_mangle)]
pub extern "C" fn fw_report() -> fw_status {
    require(hooks::print(format_args!("{}\n", MEMORY.report()))).into()
}

/// Checks every record against every other, to hunt a stray write. On FW_CORRUPT the print hook is
/// told what is wrong. It takes time in the size of memory, and no other CPU may allocate meanwhile.
///
/// Handler: no.
#[must_use]
#[unsafe(no_mangle)]
pub extern "C" fn fw_validate() -> fw_status {
    let Err(corruption) = MEMORY.validate() else { return FW_OK };
    hooks::print(format_args!("fw_validate: {corruption}\n"));
    FW_CORRUPT
}
