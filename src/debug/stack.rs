//! A short walk of frame pointers that cannot fault.
//!
//! Code that was built without frame pointers leaves anything at all in that register. So a record is read only if it lies
//! above the last one, and all the memory up to it is known to be there. A stack has no gaps, so the walk ends at its guard page.

use core::ptr;

use crate::base::hint::MAY_BE_BOARD;
use crate::base::origin::DEPTH;

const WORD: usize = size_of::<usize>();
/// The smallest page of any MMU, and what the size of a board's RAM is a multiple of.
const GRAIN: usize = if MAY_BE_BOARD { 1024 } else { 4096 };
const LONGEST_FRAME: usize = 64 << 10;
/// A record is the caller's frame pointer and then the return address. On RISC-V the pointer is to its end.
const BELOW: usize =
    if cfg!(any(target_arch = "riscv32", target_arch = "riscv64")) { 2 * WORD } else { 0 };

/// What an allocator knows about the memory above the stack pointer.
pub(crate) trait Reach {
    /// Where the RAM that holds this address of the running stack ends, or the stack itself.
    fn stack_end(&self, address: usize) -> Option<usize>;

    /// Whether the page of this address can be read.
    fn is_mapped(&self, _address: usize) -> bool {
        false
    }
}

/// As `Site::calls`.
pub(crate) struct Calls(pub(crate) [usize; DEPTH]);

impl Calls {
    /// Only the instruction at `address`.
    pub(crate) fn at(address: usize) -> Self {
        Self(core::array::from_fn(|index| if index == 0 { address } else { 0 }))
    }

    /// The calls that led to the function that this is inlined into.
    #[inline(always)]
    pub(crate) fn here(reach: &impl Reach) -> Self {
        let (frame, stack) = pointers();
        Self::follow(frame, stack, reach)
    }

    /// The calls in the chain of records that begins at `frame`. `floor` is in the running stack.
    #[inline(always)]
    fn follow(mut frame: usize, mut floor: usize, reach: &impl Reach) -> Self {
        let mut calls = [0; DEPTH];
        let end = reach.stack_end(floor).or_else(|| main_stack_end(floor));
        let mut last_readable = end.map_or(floor | (GRAIN - 1), |end| end.wrapping_sub(1));
        for call in &mut calls {
            let record = frame.wrapping_sub(BELOW);
            if record.wrapping_sub(floor) > LONGEST_FRAME || !record.is_multiple_of(WORD) {
                break;
            }
            let Some(last) = record.checked_add(2 * WORD - 1).filter(|_| record >= floor) else {
                break;
            };
            while last > last_readable {
                if end.is_some() || !reach.is_mapped(last_readable + 1) {
                    return Self(calls);
                }
                last_readable += GRAIN;
            }
            // SAFETY: both words are aligned and readable. They may be any of the program's, hence the volatile read.
            let [caller, back] =
                unsafe { ptr::with_exposed_provenance::<[usize; 2]>(record).read_volatile() };
            // A return address on Cortex-M is odd.
            if back < 2 || cfg!(target_arch = "arm") && back.is_multiple_of(2) {
                break;
            }
            (*call, frame, floor) = (Self::before(back), caller, last.saturating_add(1));
        }
        Self(calls)
    }

    /// An address inside the call instruction that has this return address.
    #[inline(always)]
    pub(crate) const fn before(return_address: usize) -> usize {
        return_address.wrapping_sub(if cfg!(target_arch = "arm") { 3 } else { 1 })
    }
}

/// The frame pointer and the stack pointer. On an unknown architecture, a pair that ends the walk.
#[inline(always)]
fn pointers() -> (usize, usize) {
    macro_rules! read {
        ($($arch:literal: $move:literal $frame:literal $stack:literal),*) => {
            $(#[cfg(all(target_arch = $arch, not(miri)))] {
                let (frame, stack);
                // SAFETY: copies two registers. Without `nostack`, it follows the function's prologue.
                unsafe {
                    core::arch::asm!(
                        concat!($move, " {}, ", $frame), concat!($move, " {}, ", $stack),
                        out(reg) frame, out(reg) stack, options(nomem, preserves_flags),
                    )
                };
                (frame, stack)
            })*
            #[cfg(any(miri, not(any($(target_arch = $arch),*))))]
            (0, usize::MAX / 2)
        };
    }
    read! {
        "x86_64": "mov" "rbp" "rsp", "x86": "mov" "ebp" "esp", "aarch64": "mov" "x29" "sp",
        "arm": "mov" "r7" "sp", "riscv32": "mv" "s0" "sp", "riscv64": "mv" "s0" "sp"
    }
}

/// The top of a board's main stack, if the linker script has one of the usual names for it and `address` is not far below.
#[inline]
fn main_stack_end(address: usize) -> Option<usize> {
    #[cfg(all(target_os = "none", any(target_arch = "arm", target_arch = "riscv32")))]
    let tops = {
        crate::weak_addresses!(framewright_stack_tops: usize = _stack_start, _estack, __StackTop, __stack);
        framewright_stack_tops
    };
    #[cfg(not(all(target_os = "none", any(target_arch = "arm", target_arch = "riscv32"))))]
    let tops: [usize; 0] = [];
    tops.into_iter().find(|&top| address < top && top - address <= LONGEST_FRAME)
}

#[cfg(test)]
mod tests {
    use super::{Calls, GRAIN, Reach, WORD};

    /// Every page is mapped but this one.
    struct Guard(usize);

    impl Reach for Guard {
        fn stack_end(&self, _: usize) -> Option<usize> {
            None
        }

        fn is_mapped(&self, address: usize) -> bool {
            address / GRAIN != self.0 / GRAIN
        }
    }

    #[test]
    fn a_frame_pointer_is_followed_over_mapped_pages_but_not_over_a_guard_page() {
        let words = [0x1235_usize; 4 * GRAIN / WORD];
        let stack = words.as_ptr().expose_provenance().next_multiple_of(GRAIN);
        let first_call = |guard| Calls::follow(stack + 2 * GRAIN + 64, stack, &Guard(guard)).0[0];
        assert_eq!(first_call(0), Calls::before(0x1235));
        assert_eq!(first_call(stack + GRAIN), 0);
    }
}
