//! The heap, which `--record` wraps in a recorder from its first call on.

use framewright::arena::Heap;
#[cfg(feature = "record")]
use framewright::observe::{RecordBuffer, Recorder};

use crate::machine;

#[cfg(feature = "record")]
const ROOM: usize = match usize::from_str_radix(env!("FRAMEWRIGHT_RECORDS"), 10) {
    Ok(room) => room,
    Err(_) => panic!("--record takes a number"),
};

#[cfg(feature = "record")]
static RECORDS: RecordBuffer<ROOM> = RecordBuffer::new();

#[cfg(feature = "record")]
pub(crate) static CALLS: Recorder<Heap> =
    Recorder::new(Heap::starting_with(machine::start), |it| RECORDS.push(it));
#[cfg(not(feature = "record"))]
pub(crate) static CALLS: Heap = Heap::starting_with(machine::start);

/// The longest line has 74 bytes.
#[unsafe(no_mangle)]
#[cfg_attr(not(feature = "record"), allow(unused_variables))]
unsafe extern "C" fn fw_board_next_record(line: *mut u8) -> bool {
    #[cfg(feature = "record")]
    if let Some(record) = RECORDS.pop() {
        let mut end = line;
        // SAFETY: the caller's line has room for all of a record.
        let append = |piece: &str| unsafe {
            end.copy_from_nonoverlapping(piece.as_ptr(), piece.len());
            end = end.add(piece.len());
        };
        framewright::arena::c_exports::write_to(append, format_args!("{record}\0"));
        return true;
    }
    false
}

#[unsafe(no_mangle)]
extern "C" fn fw_board_lost_records() -> u32 {
    #[cfg(feature = "record")]
    return RECORDS.lost();
    #[cfg(not(feature = "record"))]
    0
}
