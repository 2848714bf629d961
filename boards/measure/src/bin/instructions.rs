//! Counts the instructions of each allocation and free, with 10, 100 and 1,000 live and free blocks.
//!
//! Runs on an emulated micro:bit with 128 KiB of RAM, under `-icount shift=10`. An instruction then
//! takes 1,024 ns, which is 16.384 ticks of SysTick, so the count is exact.

#![no_std]
#![no_main]

use core::alloc::{GlobalAlloc, Layout};
use core::hint::black_box;
use core::ptr;

use cortex_m::peripheral::SYST;
use cortex_m::peripheral::syst::SystClkSource;
use defmt::unwrap;
use defmt_semihosting as _;
use fastrand::Rng;
use measure::{Framewright, Llff, Nothing, Subject, Talc, Tlsf};

// talc links `alloc`, which this program does not use.
#[global_allocator]
static UNUSED: Nothing = Nothing;

const MOST_BLOCKS: usize = 1000;
const TICK_MASK: u32 = 0xff_ffff;

type Slot = (*mut u8, u8);

// Both lie above the 16 KiB that the program is linked for.
const TABLE: *mut [Slot; 2 * MOST_BLOCKS] = ptr::with_exposed_provenance_mut(0x2000_4000);
const RANGE: *mut u8 = ptr::with_exposed_provenance_mut(0x2000_8000);
const RANGE_SIZE: usize = 96 * 1024;

#[inline(always)]
fn timed<R>(work: impl FnOnce() -> R) -> (R, u32) {
    let before = SYST::get_current();
    let result = work();
    let ticks = before.wrapping_sub(SYST::get_current()) & TICK_MASK;
    (result, (ticks * 125 + 1024) / 2048)
}

#[inline(never)]
fn timed_alloc(heap: &dyn GlobalAlloc, layout: Layout) -> (*mut u8, u32) {
    // SAFETY: no size here is 0.
    timed(|| unsafe { heap.alloc(layout) })
}

#[inline(never)]
unsafe fn timed_free(heap: &dyn GlobalAlloc, block: *mut u8, layout: Layout) -> u32 {
    // SAFETY: the caller's block.
    timed(|| unsafe { heap.dealloc(block, layout) }).1
}

fn layout(size: usize) -> Layout {
    unwrap!(Layout::from_size_align(size, 4).ok())
}

#[derive(Default)]
struct Tally {
    /// What the same call costs on a heap that does nothing.
    idle: u32,
    calls: u32,
    sum: u32,
    worst: u32,
}

impl Tally {
    fn add(&mut self, instructions: u32) {
        let instructions = instructions - self.idle;
        self.calls += 1;
        self.sum += instructions;
        self.worst = self.worst.max(instructions);
    }

    fn mean(&self) -> u32 {
        (self.sum + self.calls / 2) / self.calls
    }
}

struct Meter<'a> {
    heap: &'a dyn GlobalAlloc,
    allocs: Tally,
    frees: Tally,
}

impl<'a> Meter<'a> {
    fn new(heap: &'a dyn GlobalAlloc) -> Self {
        let (nothing, tally) =
            (black_box(&Nothing as _), |idle| Tally { idle, ..Tally::default() });
        let (block, alloc) = timed_alloc(nothing, layout(1));
        // SAFETY: that heap ignores frees.
        let free = unsafe { timed_free(nothing, block, layout(1)) };
        Self { heap, allocs: tally(alloc), frees: tally(free) }
    }

    fn alloc(&mut self, size: u8) -> Slot {
        let (block, instructions) = timed_alloc(self.heap, layout(size.into()));
        defmt::assert!(!block.is_null());
        self.allocs.add(instructions);
        (block, size)
    }

    /// # Safety
    ///
    /// The slot is from `alloc`, and is freed once.
    unsafe fn free(&mut self, (block, size): Slot) {
        // SAFETY: the caller's promise.
        self.frees.add(unsafe { timed_free(self.heap, block, layout(size.into())) });
    }

    /// Leaves a hole beside each of the live blocks, probes that heap, then empties it.
    fn round(&mut self, slots: &mut [Slot], random: &mut Rng) {
        slots.fill_with(|| self.alloc(random.u8(4..=48)));
        // SAFETY: the odd slots are freed, then the even ones, and each probe at once.
        unsafe {
            let live = slots.len() / 2;
            for index in 0..live {
                self.free(slots[2 * index + 1]);
                slots[index] = slots[2 * index];
            }
            for _ in 0..live {
                let most = if random.u8(..8) == 0 { 255 } else { 48 };
                let probe = self.alloc(random.u8(4..=most));
                self.free(probe);
            }
            random.shuffle(&mut slots[..live]);
            slots[..live].iter().for_each(|&slot| self.free(slot));
        }
    }
}

#[inline(never)]
fn measure<S: Subject>(name: &str) {
    for blocks in [10, 100, MOST_BLOCKS] {
        let heap = S::EMPTY;
        // SAFETY: the runner provides this RAM, and the last heap on it is gone.
        let slots = unsafe {
            defmt::assert!(heap.start(RANGE, RANGE_SIZE));
            TABLE.write_bytes(0, 1);
            &mut (&mut *TABLE)[..2 * blocks]
        };
        let (mut meter, mut random) = (Meter::new(&heap), Rng::with_seed(1));
        // The same number of calls at each size, so that each has the same chance of a rare path.
        for _ in 0..2 * MOST_BLOCKS / blocks {
            meter.round(slots, &mut random);
        }
        let Meter { allocs, frees, .. } = meter;
        let counts = (allocs.mean(), allocs.worst, frees.mean(), frees.worst);
        defmt::println!("{} {} {} {} {} {}", name, blocks, counts.0, counts.1, counts.2, counts.3);
    }
}

#[cortex_m_rt::entry]
fn main() -> ! {
    let mut systick = unwrap!(cortex_m::Peripherals::take()).SYST;
    systick.set_clock_source(SystClkSource::Core);
    systick.set_reload(TICK_MASK);
    systick.clear_current();
    systick.enable_counter();

    #[inline(never)]
    fn nops<const N: usize>() -> u32 {
        // SAFETY: does nothing.
        timed(|| unsafe { core::arch::asm!(".rept {}", "nop", ".endr", const N) }).1
    }
    defmt::assert_eq!(nops::<300>() - nops::<100>(), 200, "the clock does not count instructions");

    measure::<Framewright>("framewright");
    measure::<Llff>("llff");
    measure::<Tlsf>("tlsf");
    measure::<Talc>("talc");
    semihosting::process::exit(0)
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    semihosting::process::exit(1)
}
