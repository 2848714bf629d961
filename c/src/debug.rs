//! The calls of the debug library. They exist in both, so that a kernel compiles unchanged.

use core::ffi::{c_char, c_void};

#[cfg(feature = "debug")]
use framewright::debug::{Inspect, Since};

use crate::status::*;
#[cfg(feature = "debug")]
use crate::{MEMORY, hooks, vm};

/// The value of `$work` in the debug library.
macro_rules! with_debug {
    ($($unused:ident),* => $work:expr) => {{
        #[cfg(feature = "debug")]
        let outcome: Result<()> = $work;
        #[cfg(not(feature = "debug"))]
        let outcome: Result<()> = {
            $(let _ = $unused;)*
            Err(FW_NOT_SUPPORTED)
        };
        outcome.into()
    }};
}

/// A live block of the heap, object of a cache, or run of frames.
#[repr(C)]
pub struct fw_block {
    /// Physical for frames, else virtual.
    pub address: u64,
    pub size: u64,
    /// "heap", "frames" or the cache's name, with no terminating zero.
    pub owner: *const c_char,
    pub owner_length: usize,
    /// What the `task_id` hook said, or 0.
    pub task: usize,
    /// An address inside each of the calls that allocated it, the innermost first, and then zeroes.
    pub calls: [usize; 8],
}

/// Checks the red zones of all live blocks and objects, and those in quarantine, in short steps. On
/// FW_CORRUPT the print hook has had the report, and another call finds the next damage.
///
/// This and the other fw_debug calls give FW_NOT_SUPPORTED unless the library was built with `--debug`.
/// That one also prints a report on each bad free.
///
/// Handler: yes, if it may call the print hook.
#[unsafe(no_mangle)]
pub extern "C" fn fw_debug_check() -> fw_status {
    with_debug!(=> MEMORY.check_blocks().map_err(|misuse| (fw_status::from(misuse), FW_CORRUPT).1))
}

/// Takes all that is live now out of fw_debug_leaks.
///
/// Handler: yes.
#[unsafe(no_mangle)]
pub extern "C" fn fw_debug_mark() -> fw_status {
    with_debug!(=> (MEMORY.mark(), Ok(())).1)
}

/// Prints the blocks, objects and frames that were allocated since the mark and are still live, by site or
/// by task, the largest group first. FW_BAD_ARGUMENT if there is no print hook.
///
/// Handler: yes, if it may call the print hook.
#[unsafe(no_mangle)]
pub extern "C" fn fw_debug_leaks(by_task: bool) -> fw_status {
    with_debug!(by_task => {
        let leaks = if by_task { MEMORY.leaks_by_task() } else { MEMORY.leaks() };
        require(hooks::print(format_args!("{leaks}\n")))
    })
}

/// Calls `visit` for all that is live, with no lock held. FW_CORRUPT if an overwritten header hides some.
///
/// Handler: yes.
#[unsafe(no_mangle)]
pub extern "C" fn fw_debug_walk(
    visit: Option<extern "C" fn(block: *const fw_block, context: *mut c_void)>,
    context: *mut c_void,
) -> fw_status {
    with_debug!(visit, context => visit.ok_or(FW_BAD_ARGUMENT).and_then(|visit| {
        let outcome = MEMORY.walk(Since::Start, &mut |it| {
            let mut calls = it.allocated.calls();
            let block = fw_block {
                address: it.address,
                size: it.size.get(),
                owner: it.owner.as_ptr().cast(),
                owner_length: it.owner.len(),
                task: it.allocated.task().map_or(0, |task| task.get()),
                calls: core::array::from_fn(|_| calls.next().unwrap_or(0)),
            };
            visit(&raw const block, context);
        });
        outcome.map_err(|_| FW_CORRUPT)
    }))
}

/// From now on about one block of the malloc family in `one_in` lies against an unmapped page, and is unmapped
/// when it is freed; 0 ends that. It needs fw_vm_init, and implies fw_vm_fall_back. No such block is fit for DMA.
///
/// Handler: yes.
#[unsafe(no_mangle)]
pub extern "C" fn fw_debug_guard(one_in: u32) -> fw_status {
    with_debug!(one_in => (MEMORY.guard_blocks(&vm::SPACE, one_in), Ok(())).1)
}

/// Prints the report on a page fault at `address`, by the instruction at `instruction`. FW_FOREIGN if no
/// guarded block is there.
///
/// Handler: yes, if it may call the print hook.
#[unsafe(no_mangle)]
pub extern "C" fn fw_debug_fault(address: usize, instruction: usize) -> fw_status {
    with_debug!(address, instruction => {
        let misuse = MEMORY.explain_fault(address, instruction).ok_or(FW_FOREIGN);
        misuse.map(|misuse| _ = hooks::print(format_args!("{misuse}\n")))
    })
}
