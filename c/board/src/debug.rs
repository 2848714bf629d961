//! The calls of `--debug`. They exist without it too, so that a program compiles unchanged.
#![cfg_attr(not(feature = "debug"), allow(unused_variables))]

use core::ffi::c_void;

#[cfg(feature = "debug")]
use framewright::debug::{Inspect, Since};

#[cfg(feature = "debug")]
use crate::{heap, hooks};

#[unsafe(no_mangle)]
pub(crate) extern "C" fn fw_board_check() -> bool {
    #[cfg(feature = "debug")]
    if let Err(misuse) = heap().check_blocks() {
        // Otherwise the hook's call has printed it.
        if hooks::hooks().misuse.is_none() {
            hooks::print(format_args!("{misuse}\n"));
        }
        return false;
    }
    true
}

#[unsafe(no_mangle)]
extern "C" fn fw_board_mark() {
    #[cfg(feature = "debug")]
    heap().mark();
}

#[unsafe(no_mangle)]
extern "C" fn fw_board_leaks(by_task: bool) {
    #[cfg(feature = "debug")]
    {
        let leaks = if by_task { heap().leaks_by_task() } else { heap().leaks() };
        hooks::print(format_args!("{leaks}\n"));
    }
}

#[unsafe(no_mangle)]
extern "C" fn fw_board_walk(
    visit: Option<extern "C" fn(usize, usize, *const [usize; 8], *mut c_void)>,
    context: *mut c_void,
) {
    #[cfg(feature = "debug")]
    if let Some(visit) = visit {
        _ = heap().walk(Since::Start, &mut |it| {
            let mut calls = it.allocated.calls();
            let calls = core::array::from_fn(|_| calls.next().unwrap_or(0));
            visit(it.address as usize, it.size.get() as usize, &calls, context);
        });
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn fw_board_blame(block: *const u8, return_address: usize) {
    #[cfg(feature = "debug")]
    // SAFETY: the header allows only null, or a block that the wrapper has just allocated or freed.
    unsafe {
        heap().blame(block, return_address)
    };
}
