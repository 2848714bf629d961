//! The board's RAM, before a heap has it.
//!
//! ```text
//! | .data .bss .uninit | leftover ...          | stack |
//!                      ^ __sheap               ^ _stack_limit, from `memory.x`
//! ```

use core::cell::Cell;
use core::mem::MaybeUninit;

use critical_section::Mutex;
use framewright::arena::{self, Bank};

use crate::HEAP;

unsafe extern "C" {
    static mut __sheap: MaybeUninit<u8>;
    static mut _stack_limit: MaybeUninit<u8>;
}

pub struct Ram<'a> {
    pub leftover: &'static mut [MaybeUninit<u8>],
    pub banks: &'a mut dyn Iterator<Item = Bank>,
}

impl Ram<'_> {
    /// Gives all of it to the global allocator, which logs failures and bad frees.
    pub fn start_heap(self) {
        defmt::unwrap!(HEAP.init(self.leftover));
        self.banks.for_each(|bank| defmt::unwrap!(HEAP.add(bank)));
        HEAP.on_misuse(arena::log_misuse);
        HEAP.on_out_of_memory(arena::log_out_of_memory);
    }
}

/// The RAM between the statics and the stack: once, and only if the statics left any.
pub fn leftover() -> Option<&'static mut [MaybeUninit<u8>]> {
    static TAKEN: Mutex<Cell<bool>> = Mutex::new(Cell::new(false));

    let (start, end) = (&raw mut __sheap, &raw mut _stack_limit);
    let size = end.addr().checked_sub(start.addr())?;
    let taken = critical_section::with(|section| TAKEN.borrow(section).replace(true));
    // SAFETY: the linker put nothing there, and `TAKEN` hands it out once.
    (!taken).then(|| unsafe { core::slice::from_raw_parts_mut(start, size) })
}
