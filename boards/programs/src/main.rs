//! Replays a program's heap calls on each heap. It prints the mean instructions of a call, and with the argument `fit`
//! also the smallest heap that serves them.
//!
//! The runner puts the calls in RAM, above the 16 KiB that this is linked for.

#![no_std]
#![no_main]

mod heaps;

use core::alloc::{GlobalAlloc, Layout};
use core::hint::black_box;
use core::ptr;

use heaps::{FreeRtos, Newlib, ThroughC};
use measure::clock::{self, timed};
use measure::{Framewright, Nothing, Subject, Talc, Tlsf, TwoBanks};
use semihosting::println;

// talc links `alloc`, which this program does not use.
#[global_allocator]
static UNUSED: Nothing = Nothing;

/// Allocates the block `id`, or resizes it if `align` is 0, or frees it if `size` is 0 too.
#[derive(Clone, Copy)]
#[repr(C)]
struct Call {
    id: u16,
    align: u16,
    size: u32,
}

/// Their number, and 8 bytes on the calls.
const CALLS: *const u32 = ptr::with_exposed_provenance(0x2010_0000);
const BLOCKS: *mut (*mut u8, Layout) = ptr::with_exposed_provenance_mut(0x2020_0000);
const RANGE: *mut u8 = ptr::with_exposed_provenance_mut(0x2001_0000);
/// The heap in which instructions are counted.
const AMPLE: usize = 96 << 10;

/// Makes one call, and returns the block and the instructions.
///
/// # Safety
///
/// Unless it allocates, `block` is live with that layout.
#[inline(never)]
unsafe fn make(
    heap: &dyn GlobalAlloc,
    call: Call,
    (block, layout): (*mut u8, Layout),
) -> (*mut u8, u32) {
    // SAFETY: the block is as the call needs it, and no size is 0.
    unsafe {
        match call {
            Call { align: 1.., .. } => timed(|| heap.alloc(layout)),
            Call { size: 1.., .. } => timed(|| heap.realloc(block, layout, call.size as usize)),
            _ => timed(|| (heap.dealloc(block, layout), block).1),
        }
    }
}

/// The mean instructions of a call, less those of calling an empty heap. `None` if one fails.
#[inline(never)]
fn replay(heap: &dyn GlobalAlloc) -> Option<u32> {
    // SAFETY: the runner provides this RAM, and calls that make sense.
    unsafe {
        let (calls, mut sum) =
            (core::slice::from_raw_parts(CALLS.add(2).cast::<Call>(), CALLS.read() as usize), 0);
        let idle = make(
            black_box(&Nothing),
            Call { id: 0, align: 0, size: 0 },
            (RANGE, Layout::new::<u8>()),
        )
        .1;
        for &call in calls {
            let (slot, size) = (BLOCKS.add(call.id.into()), call.size as usize);
            let old = match call.align {
                0 => slot.read(),
                align => (RANGE, Layout::from_size_align_unchecked(size, align.into())),
            };
            let (block, instructions) = make(heap, call, old);
            slot.write((
                ptr::NonNull::new(block)?.as_ptr(),
                Layout::from_size_align_unchecked(size, old.1.align()),
            ));
            sum += instructions - idle;
        }
        Some((sum + calls.len() as u32 / 2) / calls.len() as u32)
    }
}

/// `size` includes the heap's own value, where some keep their tables.
fn on_heap<S: Subject>(size: usize) -> Option<u32> {
    let (heap, range) = (S::EMPTY, size.checked_sub(size_of::<S>()).filter(|&it| it >= 512)?);
    // SAFETY: the runner provides this RAM, and the last heap on it is gone.
    unsafe { heap.start(RANGE, range) }.then(|| replay(&heap))?
}

/// A size that serves while 8 bytes less do not, by bisection.
fn smallest(serves: fn(usize) -> Option<u32>) -> usize {
    let (mut low, mut high) = (0, AMPLE);
    while high - low > 8 {
        let middle = (low + high) / 16 * 8;
        *if serves(middle).is_some() { &mut high } else { &mut low } = middle;
    }
    high
}

#[cortex_m_rt::exception]
unsafe fn HardFault(frame: &cortex_m_rt::ExceptionFrame) -> ! {
    panic!("a fault at {:#x}", frame.pc())
}

#[cortex_m_rt::entry]
fn main() -> ! {
    assert!(clock::start(), "the clock does not count instructions");
    let arguments = semihosting::experimental::env::args::<16>().expect("there is an argument");
    let fits = matches!((&arguments).next(), Some(Ok("fit")));
    for (name, run) in [
        ("framewright", on_heap::<Framewright> as fn(usize) -> Option<u32>),
        ("c", on_heap::<ThroughC>),
        ("banks", on_heap::<TwoBanks>),
        ("heap_4", on_heap::<FreeRtos>),
        ("newlib", on_heap::<Newlib>),
        ("tlsf", on_heap::<Tlsf>),
        ("talc", on_heap::<Talc>),
    ] {
        println!(
            "{name} {} {}",
            run(AMPLE).expect("the heap is ample"),
            if fits { smallest(run) } else { 0 }
        );
    }
    semihosting::process::exit(0)
}
