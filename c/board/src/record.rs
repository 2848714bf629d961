//! The heap, which `--record` wraps in a recorder from its first call on.

use core::alloc::Layout;

use framewright::arena::{Demand, Heap};

pub(crate) use self::chosen::CALLS;

#[cfg(not(feature = "record"))]
mod chosen {
    pub(crate) static CALLS: super::Heap = super::Heap::starting_with(crate::machine::start);
}

#[cfg(feature = "record")]
mod chosen {
    use framewright::observe::{RecordBuffer, Recorder};

    use super::Heap;

    const ROOM: usize = match usize::from_str_radix(env!("FRAMEWRIGHT_RECORDS"), 10) {
        Ok(room) => room,
        Err(_) => panic!("--record takes a number"),
    };

    pub(super) static RECORDS: RecordBuffer<ROOM> = RecordBuffer::new();
    pub(crate) static CALLS: Recorder<Heap> =
        Recorder::new(Heap::starting_with(crate::machine::start), |it| RECORDS.push(it));
}

/// # Safety
///
/// The layout is not empty.
pub(crate) unsafe fn alloc_from(banks: &Demand<'_>, layout: Layout) -> *mut u8 {
    // SAFETY: the layout is not empty, which is all that either call needs.
    unsafe {
        #[cfg(feature = "record")]
        return CALLS.alloc_from(banks, layout);
        #[cfg(not(feature = "record"))]
        core::alloc::GlobalAlloc::alloc(banks, layout)
    }
}

/// The longest line has 74 bytes.
#[unsafe(no_mangle)]
#[cfg_attr(not(feature = "record"), allow(unused_variables))]
unsafe extern "C" fn fw_board_next_record(line: *mut u8) -> bool {
    #[cfg(feature = "record")]
    if let Some(record) = chosen::RECORDS.pop() {
        struct Text(*mut u8);

        impl core::fmt::Write for Text {
            fn write_str(&mut self, text: &str) -> core::fmt::Result {
                // SAFETY: the caller's line has room for all of a record.
                unsafe { self.0.copy_from_nonoverlapping(text.as_ptr(), text.len()) };
                self.0 = self.0.wrapping_add(text.len());
                Ok(())
            }
        }
        return core::fmt::write(&mut Text(line), format_args!("{record}\0")).is_ok();
    }
    false
}

#[unsafe(no_mangle)]
extern "C" fn fw_board_lost_records() -> u32 {
    #[cfg(feature = "record")]
    return chosen::RECORDS.lost();
    #[cfg(not(feature = "record"))]
    0
}
