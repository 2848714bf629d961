//! Planted bugs on a micro:bit's own 16 KiB, and what the `debug` feature costs there. The lines for the runner are as in
//! the kernel with planted bugs. It ends with a damaged heap, and writes its RAM to the file that its argument names.

#![no_std]
#![no_main]

extern crate alloc;

use alloc::alloc::{Layout, alloc, dealloc, realloc};
use alloc::boxed::Box;
use core::hint::black_box;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use defmt::{println, unwrap};
use defmt_semihosting as _;
use fastrand::Rng;
use framewright::TaskId;
use framewright::arena::{Buffer, Heap};
use framewright::debug::Inspect;
use measure::{clock, masking};
use semihosting::io::Write;

#[global_allocator]
static HEAP: Heap = Heap::new();
static REPORTS: AtomicU32 = AtomicU32::new(0);

/// A frame of a board has 256 bytes.
const SIZES: [usize; 6] = [1, 7, 8, 100, 256, 3 * 256 + 1];

/// The value, and the line that made it.
macro_rules! at {
    ($value:expr) => {
        (black_box($value), line!())
    };
}

fn expect(kind: &str, size: usize, offset: isize, [allocated, freed, found]: [u32; 3]) {
    println!(
        "planted {=str}|{}|{}|{=str}|{}|{}|{}",
        kind, size, offset, "debug.rs", allocated, freed, found
    );
    defmt::assert_eq!(REPORTS.load(Relaxed), 1);
    REPORTS.store(0, Relaxed);
}

fn bytes(size: usize) -> Layout {
    unwrap!(Layout::array::<u8>(size).ok())
}

#[inline(never)]
fn other_calls(size: usize) {
    // SAFETY: each block is freed once.
    (0..500).for_each(|_| unsafe { dealloc(black_box(alloc(bytes(size))), bytes(size)) });
}

#[inline(never)]
fn plant(size: usize) {
    // SAFETY: the planted bugs, which hit red zones, a header's sum, and a block in quarantine.
    unsafe {
        for (kind, offset, len) in
            [("overflow", size as isize, 1), ("underflow", -1, 1), ("underflow", -4, 4)]
        {
            let (block, allocated) = at!(alloc(bytes(size)));
            black_box(block.wrapping_offset(offset)).write_bytes(0, len);
            let (_, found) = at!(dealloc(black_box(block), bytes(size)));
            expect(kind, size, offset, [allocated, 0, found]);
        }
        let (block, allocated) = at!(alloc(bytes(size)));
        let (_, freed) = at!(dealloc(black_box(block), bytes(size)));
        other_calls(size.min(100));
        let (_, again) = at!(dealloc(black_box(block), bytes(size)));
        expect("double free", size, 0, [allocated, freed, again]);
        block.add(size - 1).write_volatile(0);
        let (_, found) = at!(HEAP.check_blocks().is_err());
        expect("write after free", size, size as isize - 1, [allocated, freed, found]);
    }
}

/// Random calls on a heap that is often full, with no report.
#[inline(never)]
fn churn() {
    let (mut random, mut slots) =
        (Rng::with_seed(1), [(core::ptr::null_mut::<u8>(), bytes(1)); 24]);
    for step in 0..3000 {
        let ((block, layout), size) = (&mut slots[random.usize(..24)], random.usize(1..900));
        // SAFETY: a slot holds a live block with its layout, or null.
        unsafe {
            if block.is_null() {
                *layout = unwrap!(bytes(size).align_to(1 << random.u8(..9)).ok());
                *block = alloc(*layout);
            } else if step % 4 == 0 && step < 2000 {
                let moved = realloc(*block, *layout, size);
                if !moved.is_null() {
                    (*block, *layout) =
                        (moved, Layout::from_size_align_unchecked(size, layout.align()));
                }
            } else {
                dealloc(core::mem::take(block), *layout);
            }
        }
        if step % 100 == 0 {
            defmt::assert!(
                HEAP.check_blocks().is_ok() && HEAP.leaks().bytes().get() == HEAP.used() as u64
            );
        }
    }
    // SAFETY: those that are not null are live.
    slots
        .iter()
        .filter(|it| !it.0.is_null())
        .for_each(|&(block, layout)| unsafe { dealloc(block, layout) });
}

#[inline(never)]
fn leak() {
    let _before = black_box(Box::new([0_u8; 500]));
    HEAP.mark();
    let mut lines = [0; 2];
    for _ in 0..black_box(10) {
        lines[1] = at!(Box::leak(Box::new(0_u64))).1;
        lines[0] = at!(Box::leak(Box::new([0_u8; 96]))).1;
    }
    println!("{}", HEAP.leaks());
    println!(
        "leaked debug.rs|960 bytes in 10 blocks|{}|80 bytes in 10 blocks|{}",
        lines[0], lines[1]
    );
}

/// The most that a block takes beyond its size in granules.
fn cost() -> usize {
    let cost = |size: usize| {
        let before = HEAP.free();
        // SAFETY: the block is freed once.
        unsafe {
            let block = black_box(alloc(bytes(size)));
            let taken = before - HEAP.free();
            dealloc(block, bytes(size));
            taken - size.next_multiple_of(8)
        }
    };
    (1..300).map(cost).max().unwrap_or(0)
}

#[inline(never)]
fn crash() {
    // SAFETY: the planted bugs, which hit a red zone and a block in quarantine.
    unsafe {
        let (name, named) = at!(alloc(bytes(13)));
        let (stale, allocated) = at!(alloc(bytes(40)));
        let (_, freed) = at!(dealloc(black_box(stale), bytes(40)));
        name.add(13).write_volatile(0);
        stale.add(5).write_volatile(0);
        println!("dumped overflow|13|13|debug.rs|{}|0|0", named);
        println!("dumped write after free|40|5|debug.rs|{}|{}|0", allocated, freed);
    }
    let mut line = [0_u8; 128];
    let arguments = unwrap!(semihosting::experimental::env::args::<127>().ok());
    let path = unwrap!(unwrap!((&arguments).next()).ok());
    line[..path.len()].copy_from_slice(path.as_bytes());
    let mut file = unwrap!(
        semihosting::fs::File::create(unwrap!(core::ffi::CStr::from_bytes_until_nul(&line).ok()))
            .ok()
    );
    // SAFETY: all of the RAM can be read, and only the emulator looks at it.
    let ram = unsafe { core::slice::from_raw_parts(0x2000_0000 as *const u8, 16 << 10) };
    unwrap!(file.write_all(ram).ok());
}

#[cortex_m_rt::entry]
fn main() -> ! {
    static RAM: Buffer<8192> = Buffer::new();
    defmt::assert!(clock::start(), "the clock does not count instructions");
    unwrap!(HEAP.init(&RAM));
    HEAP.name_tasks(|| Some(TaskId::new(7)));
    HEAP.on_misuse(|_| REPORTS.store(REPORTS.load(Relaxed) + 1, Relaxed));
    // The logger masks interrupts for a whole report, so these calls are timed with none.
    let ((), longest) = masking::longest_in(|| {
        churn();
        // SAFETY: the heap refuses the free.
        unsafe { HEAP.c_free(HEAP.c_malloc(100).byte_add(96)) };
    });
    defmt::assert_eq!(REPORTS.load(Relaxed), 1);
    REPORTS.store(0, Relaxed);
    println!("masked {}, cost {}", longest, cost());

    HEAP.on_misuse(|misuse| {
        framewright::arena::log_misuse(misuse);
        REPORTS.store(REPORTS.load(Relaxed) + 1, Relaxed);
    });
    for size in black_box(&SIZES[..]) {
        plant(*size);
    }
    leak();
    crash();
    semihosting::process::exit(0)
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    semihosting::process::exit(1)
}
