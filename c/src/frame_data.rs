//! A structure of the kernel's own for each frame.

use core::ffi::c_void;

use framewright::RawFrameData;

use crate::status::*;
use crate::{MEMORY, Machine};

static ENTRIES: RawFrameData<Machine> = RawFrameData::new(MEMORY.frames());

/// Gives each frame of RAM `size` bytes of the kernel's own, like Linux's `struct page`; also RAM that comes
/// later. They start as zeroes, are aligned as a structure of that size needs, and keep their value when
/// the frame is freed. The size is up to FW_FRAME_SIZE. After FW_NO_MEMORY, the call can be repeated with
/// the same size.
///
/// Handler: no.
#[must_use]
#[unsafe(no_mangle)]
pub extern "C" fn fw_frame_data_init(size: usize) -> fw_status {
    status(|| Ok(ENTRIES.cover_ram(size)?))
}

/// The bytes of the frame that holds a physical address, in constant time and with no lock. NULL before
/// fw_frame_data_init, and perhaps for what is not RAM. The first call for RAM that was added later takes a
/// frame, and gives NULL if there is none.
///
/// Handler: yes.
#[must_use]
#[unsafe(no_mangle)]
pub extern "C" fn fw_frame_data(address: u64) -> *mut c_void {
    ENTRIES.get(address).map_or(core::ptr::null_mut(), |entry| entry.as_ptr().cast())
}
