//! A long run of mixed operations on two threads, with every block's contents checked, and
//! `validate` along the way.
//!
//! ```text
//! cargo run --release --example soak [OPERATIONS]
//! ```

use std::alloc::{GlobalAlloc, Layout};
use std::cell::Cell;
use std::error::Error;
use std::ptr::NonNull;
use std::sync::Mutex;
use std::{env, mem, thread};

use fastrand::Rng;
use framewright::platform::{Cpus, Hosted};
use framewright::{
    Cache, CompactGoal, Config, CpuId, Lifetime, MIB, Memory, Move, Object, PhysAddr, PhysRange,
    SharedRun, map::Region,
};

const RAM: usize = 48 << 20;
const ROUND: u64 = 1_000_000;
const SLOTS: usize = 6000;

thread_local!(static CPU: Cell<usize> = const { Cell::new(0) });

struct Threads;

impl Cpus for Threads {
    fn id() -> CpuId {
        CpuId::new(CPU.get())
    }
}

type Machine = Hosted<Threads>;

static MEMORY: Memory<Machine> = Memory::new();
static OBJECTS: Cache<[u64; 12], Machine> = Cache::new("object", MEMORY.frames());
/// Movable frames, as a page table would hold them. Each has its own address written in it.
static PAGES: Mutex<Vec<PhysAddr>> = Mutex::new(Vec::new());

enum Memo {
    Block(Layout),
    Run(SharedRun<'static, Machine>),
    Object(Object<[u64; 12], Machine>),
}

/// Live memory of any kind, with a stamp in its first and last byte.
struct Held {
    bytes: NonNull<[u8]>,
    stamp: u8,
    memo: Memo,
}

// SAFETY: it owns its memory, or shares it and only reads.
unsafe impl Send for Held {}

impl Held {
    fn new(rng: &mut Rng) -> Option<Self> {
        let size = 1 + rng.usize(..) % (1 << rng.usize(3..=[9, 9, 12, 18][rng.clone().usize(..4)]));
        let (bytes, memo) = match rng.u8(..10) {
            0 | 1 => {
                let request = MEMORY.frames().request(size.div_ceil(4096) as u64);
                let run = request.lifetime(Lifetime::Reclaimable).alloc().ok()?.into_shared();
                (run.as_ptr()?, Memo::Run(run))
            }
            2 => {
                let mut object = OBJECTS.alloc([0; 12]).ok()?;
                let start = NonNull::from(&mut *object).cast();
                (NonNull::slice_from_raw_parts(start, 96), Memo::Object(object))
            }
            _ => {
                let layout =
                    Layout::from_size_align(size, 1 << rng.u8(..40).saturating_sub(32)).ok()?;
                // SAFETY: the layout is not empty.
                let start = NonNull::new(unsafe { MEMORY.alloc(layout) })?;
                (NonNull::slice_from_raw_parts(start, size), Memo::Block(layout))
            }
        };
        let held = Self { bytes, stamp: rng.u8(..), memo };
        held.write_stamp();
        Some(held)
    }

    fn ends(&self) -> [*mut u8; 2] {
        [0, self.bytes.len() - 1]
            .map(|offset| self.bytes.cast::<u8>().as_ptr().wrapping_add(offset))
    }

    fn write_stamp(&self) {
        // SAFETY: the memory is this value's alone.
        self.ends().into_iter().for_each(|end| unsafe { end.write(self.stamp) });
    }

    fn check(&self) {
        // SAFETY: the memory is live, and nobody writes it.
        assert_eq!(self.ends().map(|end| unsafe { end.read() }), [self.stamp; 2]);
    }

    /// Resizes a block, or returns a second reference to a run.
    fn vary(&mut self, rng: &mut Rng) -> Option<Self> {
        self.check();
        match &mut self.memo {
            Memo::Block(layout) => {
                let size = rng.usize(1..(layout.size() * 2).min(1 << 19));
                // SAFETY: the block is live, with that layout; its first byte is kept.
                let start = unsafe {
                    let start =
                        NonNull::new(MEMORY.realloc(self.bytes.cast().as_ptr(), *layout, size))?;
                    assert_eq!(start.read(), self.stamp);
                    start
                };
                *layout = Layout::from_size_align(size, layout.align()).ok()?;
                self.bytes = NonNull::slice_from_raw_parts(start, size);
                self.write_stamp();
                None
            }
            Memo::Run(run) => Some(Self { memo: Memo::Run(run.share().ok()?), ..*self }),
            Memo::Object(object) => {
                assert_eq!(object[5], 0);
                None
            }
        }
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.check();
        if let Memo::Block(layout) = self.memo {
            // SAFETY: the block is live, with that layout.
            unsafe { MEMORY.dealloc(self.bytes.cast().as_ptr(), layout) };
        }
    }
}

fn word(frame: PhysAddr) -> NonNull<u64> {
    MEMORY.frames().to_virt(frame).expect("all RAM is mapped").cast()
}

/// # Safety
///
/// The frame is held, and no longer in `PAGES`.
unsafe fn free_page(frame: PhysAddr) {
    // SAFETY: the caller holds the frames, and gives them up.
    unsafe {
        assert_eq!(word(frame).read(), frame.get());
        MEMORY.frames().free(frame, 1).expect("the frame is held");
    }
}

fn map_or_unmap_a_page(rng: &mut Rng, target: usize) {
    let mut pages = PAGES.lock().unwrap();
    if pages.len() > target {
        let frame = pages.swap_remove(rng.usize(..target));
        drop(pages);
        // SAFETY: just removed.
        unsafe { free_page(frame) };
    } else if let Ok(frame) = MEMORY.frames().request(1).lifetime(Lifetime::Movable).alloc_raw() {
        // SAFETY: the frame is new.
        unsafe { word(frame).write(frame.get()) };
        pages.push(frame);
    }
}

fn move_page(from: PhysAddr, to: PhysAddr) -> Move {
    let mut pages = PAGES.lock().unwrap();
    let Some(page) = pages.iter_mut().find(|page| **page == from) else { return Move::Declined };
    // SAFETY: both frames are held, and the lock keeps the other thread off them.
    unsafe { word(to).write(word(from).read() ^ from.get() ^ to.get()) };
    *page = to;
    Move::Moved
}

fn churn(slots: &mut [Option<Held>], mut rng: Rng) {
    let pages = rng.usize(100..4000);
    for _ in 0..ROUND / 2 {
        let (slot, other) = (rng.usize(..SLOTS), rng.usize(..SLOTS));
        match (rng.u32(..100_000), &mut slots[slot]) {
            // SAFETY: `move_page` moves only frames that are in `PAGES`.
            (0, _) => _ = unsafe { MEMORY.frames().compact(CompactGoal::all(), move_page) },
            (1..10, _) => MEMORY.frames().tick(),
            (10..12, _) => MEMORY.frames().drain(),
            (12..15_000, _) => map_or_unmap_a_page(&mut rng, pages),
            (_, None) => slots[slot] = Held::new(&mut rng),
            (15_000..35_000, Some(held)) => {
                if let Some(reference) = held.vary(&mut rng) {
                    slots[other] = Some(reference);
                }
            }
            _ => slots[slot] = None,
        }
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let operations: u64 = env::args().nth(1).map_or(Ok(100_000_000), |count| count.parse())?;
    // SAFETY: the RAM is fresh, and never freed.
    unsafe {
        let ram =
            NonNull::new(std::alloc::alloc(Layout::from_size_align(RAM, 4096)?)).ok_or("no RAM")?;
        MEMORY.init(
            &mut [Region::usable(PhysRange::at(0, 48 * MIB))],
            Config::new(ram.as_ptr()).cpus(2),
        )?;
    }
    MEMORY.frames().on_misuse(|misuse| panic!("{misuse}"));
    let (free, largest) =
        (MEMORY.frames().stats().free, MEMORY.frames().fragmentation().largest_run);

    let mut slots = [(); 2].map(|()| Vec::from_iter((0..SLOTS).map(|_| None)));
    let rounds = operations.div_ceil(ROUND);
    for round in 0..rounds {
        thread::scope(|scope| {
            for (cpu, slots) in slots.iter_mut().enumerate() {
                scope.spawn(move || {
                    CPU.set(cpu);
                    churn(slots, Rng::with_seed(round * 2 + cpu as u64));
                });
            }
        });
        MEMORY.validate()?;
        // Half of what each thread holds passes to the other.
        let [first, second] = &mut slots;
        first[..SLOTS / 2].swap_with_slice(&mut second[..SLOTS / 2]);
        eprint!("\r{} million operations", round + 1);
    }

    drop(slots);
    // SAFETY: the frames leave `PAGES`.
    mem::take(&mut *PAGES.lock()?).into_iter().for_each(|frame| unsafe { free_page(frame) });
    drop(MEMORY.frames().request(largest).alloc()?);
    MEMORY.frames().drain();
    MEMORY.validate()?;
    assert_eq!(MEMORY.frames().stats().free, free, "frames leaked");
    println!(
        "\n{rounds} million operations, {} refused; all memory is back",
        MEMORY.stats().failures
    );
    Ok(())
}
