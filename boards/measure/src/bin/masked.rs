//! Finds the longest critical section of each kind of call, on heaps of 16 KiB to 8 MiB.
//!
//! It runs on an emulated micro:bit with 16 MiB of RAM.

#![no_std]
#![no_main]

use core::alloc::{GlobalAlloc, Layout};
use core::ptr::{self, NonNull};

use defmt::unwrap;
use defmt_semihosting as _;
use fastrand::Rng;
use framewright::arena::{Bank, Heap};
use measure::{Nothing, clock, masking};

#[global_allocator]
static UNUSED: Nothing = Nothing;

/// Above the 16 KiB that the program is linked for.
const RANGE: *mut u8 = ptr::with_exposed_provenance_mut(0x2001_0000);
const SIZES: [usize; 4] = [16 << 10, 128 << 10, 1 << 20, 8 << 20];

#[derive(Clone, Copy)]
enum Call {
    Start,
    Alloc,
    Aligned,
    Free,
    Realloc,
    Refused,
    Figures,
    Validate,
}

const NAMES: [&str; 8] =
    ["start", "alloc", "aligned", "free", "realloc", "refused", "figures", "validate"];

/// The longest stretch so far of each kind of call.
struct Worst([u32; NAMES.len()]);

impl Worst {
    fn of<R>(&mut self, call: Call, work: impl FnOnce() -> R) -> R {
        let (result, longest) = masking::longest_in(work);
        self.0[call as usize] = self.0[call as usize].max(longest);
        result
    }
}

fn layout(size: usize, align: usize) -> Layout {
    unwrap!(Layout::from_size_align(size, align).ok())
}

/// Sizes of every magnitude, so that chunks lie in bins all over the table.
fn any_size(random: &mut Rng, range: usize) -> usize {
    let magnitude = random.u32(3..range.ilog2() - 2);
    random.usize(1..=1 << magnitude)
}

fn read_figures(heap: &Heap, worst: &mut Worst) {
    worst.of(Call::Figures, || (heap.stats(), heap.used(), heap.free(), heap.banks().last()));
    worst.of(Call::Figures, || heap.reset_peak());
}

/// Mistakes at the far end of one long free chunk, and of one long block.
fn misuse(heap: &Heap, worst: &mut Worst) {
    heap.on_misuse(|_| {});
    let all = layout(heap.stats().largest_free.get() as usize, 8);
    // SAFETY: the block is live until its one right free; the heap refuses the others.
    unsafe {
        let block = worst.of(Call::Alloc, || heap.alloc(all));
        let last = block.add(all.size() - 8);
        let refuse = |worst: &mut Worst| {
            worst.of(Call::Refused, || heap.dealloc(last, layout(8, 8)));
            worst.of(Call::Refused, || heap.dealloc(block, layout(8, 8)));
            worst.of(Call::Refused, || heap.realloc(last, layout(8, 8), 16));
            worst.of(Call::Refused, || heap.c_free(last.cast()));
            worst.of(Call::Refused, || heap.usable_size(NonNull::new_unchecked(last)).is_ok());
            read_figures(heap, worst);
        };
        refuse(worst);
        defmt::assert!(worst.of(Call::Alloc, || heap.alloc(layout(8, 8))).is_null());
        worst.of(Call::Free, || heap.c_free(block.cast()));
        refuse(worst);
    }
    defmt::assert_eq!((heap.used(), heap.stats().misuses), (0, 8));
}

/// Random calls on a heap that is often full. No block of over 4 KiB grows, to spare the copies.
fn churn(heap: &Heap, range: usize, worst: &mut Worst) {
    let mut slots = [(ptr::null_mut::<u8>(), Layout::new::<u8>()); 200];
    let mut random = Rng::with_seed(range as u64);
    for step in 0..20_000 {
        let (block, old) = &mut slots[random.usize(..200)];
        let size = any_size(&mut random, range);
        // SAFETY: a slot holds a live block with its layout, or null.
        unsafe {
            if block.is_null() {
                let (call, align) = match random.u8(..4) {
                    0 => (Call::Aligned, 16 << random.u8(..=8)),
                    _ => (Call::Alloc, 4),
                };
                *old = layout(size, align);
                *block = worst.of(call, || heap.alloc(*old));
            } else if random.bool() && size.min(old.size()) <= 4096 {
                let new = worst.of(Call::Realloc, || heap.realloc(*block, *old, size));
                if !new.is_null() {
                    (*block, *old) = (new, layout(size, old.align()));
                }
            } else {
                worst.of(Call::Free, || heap.dealloc(*block, *old));
                *block = ptr::null_mut();
            }
        }
        if step % 64 == 0 {
            read_figures(heap, worst);
        }
    }
}

/// Neither adding a bank nor reading the figures may pass all banks at once.
fn many_banks(worst: &mut Worst) {
    // SAFETY: the runner provides this RAM, and the last heap on it is gone.
    let bank = |index: usize| unsafe { Bank::from_raw(RANGE.add(index * 256), 256) };
    let heap = Heap::new();
    unwrap!(heap.init(bank(0)));
    (1..300).for_each(|index| unwrap!(worst.of(Call::Start, || heap.add(bank(index)))));
    read_figures(&heap, worst);
}

#[cortex_m_rt::entry]
fn main() -> ! {
    defmt::assert!(clock::start(), "the clock does not count instructions");
    for size in SIZES {
        let (heap, mut worst) = (Heap::new(), Worst([0; NAMES.len()]));
        many_banks(&mut worst);
        // SAFETY: the runner provides this RAM, and the last heap on it is gone.
        unwrap!(worst.of(Call::Start, || heap.init(unsafe { Bank::from_raw(RANGE, size) })));
        misuse(&heap, &mut worst);
        churn(&heap, size, &mut worst);
        defmt::assert_eq!(heap.stats().misuses, 8);
        unwrap!(worst.of(Call::Validate, || heap.validate()));
        for (name, longest) in NAMES.iter().zip(worst.0) {
            defmt::println!("{=str} {=usize} {=u32}", name, size, longest);
        }
    }
    semihosting::process::exit(0)
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    semihosting::process::exit(1)
}
