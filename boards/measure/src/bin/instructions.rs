//! Counts the instructions of each allocation and free: for three kinds of work, with 10, 100 and 1,000
//! live and free blocks, and in a fixed pool.
//!
//! Runs on an emulated micro:bit with 128 KiB of RAM or more.

#![no_std]
#![no_main]

use core::alloc::{GlobalAlloc, Layout};
use core::hint::black_box;
use core::ptr;

use defmt::unwrap;
use defmt_semihosting as _;
use fastrand::Rng;
use framewright::arena::{FixedPool, Pooled};
use measure::clock::{self, timed};
use measure::{Framewright, Llff, Nothing, Subject, Talc, Tlsf, TwoBanks};

// talc links `alloc`, which this program does not use.
#[global_allocator]
static UNUSED: Nothing = Nothing;

const MOST_BLOCKS: usize = 1000;

type Slot = (*mut u8, u16);

// Both lie above the 16 KiB that the program is linked for.
const TABLE: *mut [Slot; 2 * MOST_BLOCKS] = ptr::with_exposed_provenance_mut(0x2000_4000);
const RANGE: *mut u8 = ptr::with_exposed_provenance_mut(0x2000_8000);
const RANGE_SIZE: usize = 96 * 1024;

/// A kind of work: how large its blocks are, and how many are live in a heap of what size.
struct Work {
    name: &'static str,
    size: fn(&mut Rng) -> u16,
    live: usize,
    heap: usize,
}

const WORKS: [Work; 3] = [
    Work { name: "nodes", size: |random| 4 * random.u16(2..=12), live: 250, heap: 16 << 10 },
    Work { name: "strings", size: string_size, live: 120, heap: 16 << 10 },
    Work { name: "packets", size: |random| random.u16(40..=1500), live: 40, heap: 64 << 10 },
];

/// Mostly words, and now and then a line.
fn string_size(random: &mut Rng) -> u16 {
    let most = if random.u8(..4) == 0 { 256 } else { 40 };
    random.u16(1..=most)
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

    fn alloc(&mut self, size: u16) -> Slot {
        let (block, instructions) = timed_alloc(self.heap, layout(size.into()));
        defmt::assert!(!block.is_null());
        self.allocs.add(instructions);
        (block, size)
    }

    /// # Safety
    ///
    /// The slot is from `alloc`, and is freed once.
    unsafe fn free(&mut self, (block, size): Slot) {
        // SAFETY: the slot holds a live block of this heap with that size, which is freed once.
        self.frees.add(unsafe { timed_free(self.heap, block, layout(size.into())) });
    }

    /// Leaves a hole beside each of the live blocks, probes that heap, then empties it.
    fn round(&mut self, slots: &mut [Slot], random: &mut Rng) {
        slots.fill_with(|| self.alloc(random.u16(4..=48)));
        // SAFETY: the odd slots are freed, then the even ones, and each probe at once.
        unsafe {
            let live = slots.len() / 2;
            for index in 0..live {
                self.free(slots[2 * index + 1]);
                slots[index] = slots[2 * index];
            }
            for _ in 0..live {
                let most = if random.u8(..8) == 0 { 255 } else { 48 };
                let probe = self.alloc(random.u16(4..=most));
                self.free(probe);
            }
            random.shuffle(&mut slots[..live]);
            slots[..live].iter().for_each(|&slot| self.free(slot));
        }
    }

    /// Fills the slots, replaces blocks at random, and empties the slots in random order.
    fn churn(&mut self, slots: &mut [Slot], size: fn(&mut Rng) -> u16, random: &mut Rng) {
        slots.fill_with(|| self.alloc(size(random)));
        // SAFETY: each block is freed once: when it is replaced, or at the end.
        unsafe {
            for _ in 0..6000 {
                let slot = &mut slots[random.usize(..slots.len())];
                self.free(*slot);
                *slot = self.alloc(size(random));
            }
            random.shuffle(slots);
            slots.iter().for_each(|&slot| self.free(slot));
        }
    }

    fn figures(&self) -> [u32; 4] {
        [self.allocs.mean(), self.allocs.worst, self.frees.mean(), self.frees.worst]
    }
}

/// Runs `work` on a new heap of `size`, with `slots` for its blocks.
fn on_heap<S: Subject>(
    size: usize,
    slots: usize,
    work: &dyn Fn(&mut Meter<'_>, &mut [Slot], &mut Rng),
) -> [u32; 4] {
    let heap = S::EMPTY;
    // SAFETY: the runner provides this RAM, and the last heap on it is gone.
    let slots = unsafe {
        defmt::assert!(heap.start(RANGE, size));
        TABLE.write_bytes(0, 1);
        &mut (&mut *TABLE)[..slots]
    };
    let mut meter = Meter::new(&heap);
    work(&mut meter, slots, &mut Rng::with_seed(1));
    meter.figures()
}

#[inline(never)]
fn measure<S: Subject>(name: &str) {
    for work in &WORKS {
        let figures = on_heap::<S>(work.heap, work.live, &|meter, slots, random| {
            meter.churn(slots, work.size, random);
        });
        defmt::println!("{} {} {}", name, work.name, figures);
    }
    for blocks in [10, 100, MOST_BLOCKS] {
        // The same number of calls at each size, so that each has the same chance of a rare path.
        let figures = on_heap::<S>(RANGE_SIZE, 2 * blocks, &|meter, slots, random| {
            (0..2 * MOST_BLOCKS / blocks).for_each(|_| meter.round(slots, random));
        });
        defmt::println!("{} {} {}", name, blocks, figures);
    }
}

/// The dearest allocation and free, calls included, while a pool is filled and emptied.
fn measure_pool() {
    type Owner = Pooled<'static, [u32; 3], 16>;
    static POOL: FixedPool<[u32; 3], 16> = FixedPool::new();

    #[inline(never)]
    fn alloc(value: u32) -> Option<Owner> {
        POOL.alloc([value; 3]).ok()
    }
    #[inline(never)]
    fn free(owner: Owner) {
        drop(owner);
    }

    let (mut allocs, mut frees) = (Tally::default(), Tally::default());
    for _ in 0..2 {
        let mut owners: [Option<Owner>; 16] = core::array::from_fn(|index| {
            let (owner, instructions) = timed(|| alloc(index as u32));
            allocs.add(instructions);
            owner
        });
        Rng::with_seed(1).shuffle(&mut owners);
        for owner in owners.map(|owner| unwrap!(owner)) {
            frees.add(timed(|| free(owner)).1);
        }
    }
    defmt::println!("pool owners {}", [allocs.mean(), allocs.worst, frees.mean(), frees.worst]);
}

#[cortex_m_rt::entry]
fn main() -> ! {
    defmt::assert!(clock::start(), "the clock does not count instructions");
    measure::<Framewright>("framewright");
    measure::<TwoBanks>("banks");
    measure::<Llff>("llff");
    measure::<Tlsf>("tlsf");
    measure::<Talc>("talc");
    measure_pool();
    semihosting::process::exit(0)
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    semihosting::process::exit(1)
}
