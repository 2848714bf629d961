//! Allocation in an interrupt handler, and with interrupts masked.

use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU32};

use fastrand::Rng;
use framewright::{Cache, Object};
use machine::{Machine, arch, println, timer};
use spin::mutex::SpinMutex;

use crate::heap::TIER_SIZES;
use crate::pattern::{Block, Stamped};
use crate::scenario::{Scenario, scenarios};
use crate::{FRAMES, MEMORY};

pub const SCENARIOS: &[Scenario] = scenarios![
    timer_handler_allocates_while_the_main_loop_does,
    timer_handler_allocates_in_a_million_interrupts,
    interrupts_are_left_as_they_were,
];

static TIMERS: Cache<[u64; 5], Machine> = Cache::new("timer", MEMORY.frames());

type Timer = Object<[u64; 5], Machine>;

/// One context's live allocations, of every kind.
struct Holdings {
    rng: Rng,
    blocks: [Option<Block>; 64],
    runs: [Option<Stamped>; 16],
    timers: [Option<(u64, Timer)>; 16],
}

impl Holdings {
    fn new(seed: u64) -> Self {
        Self {
            rng: Rng::with_seed(seed),
            blocks: [const { None }; 64],
            runs: [const { None }; 16],
            timers: [const { None }; 16],
        }
    }

    /// Makes one allocation and frees an older one. Blocks are mostly tiny, so that the time goes
    /// to the allocator, where the interrupts should land, and not to filling them.
    fn replace_one(&mut self) {
        let (seed, rng) = (self.rng.u64(..), &mut self.rng);
        match rng.u16(..1_000) {
            0 => self.blocks[rng.usize(..64)] = Some(Block::random(rng)),
            1..10 => self.blocks[rng.usize(..64)] = Block::new(rng.usize(2_000..6_000), 8, 1),
            10..200 => {
                let run = FRAMES.request(if rng.u8(..8) == 0 { 3 } else { 1 }).alloc().unwrap();
                self.runs[rng.usize(..16)] = Some(Stamped::new(run, seed));
            }
            200..400 => {
                let new = (seed, TIMERS.alloc([seed; 5]).unwrap());
                if let Some((seed, old)) = self.timers[rng.usize(..16)].replace(new) {
                    assert_eq!(*old, [seed; 5]);
                }
            }
            _ => {
                let block = Block::new(rng.usize(1..64), 8, seed as u8).unwrap();
                self.blocks[rng.usize(..64)] = Some(block);
            }
        }
    }
}

fn timer_handler_allocates_while_the_main_loop_does() {
    allocate_in_both(50_000);
}

fn timer_handler_allocates_in_a_million_interrupts() {
    allocate_in_both(1_000_000);
}

/// Goes on until the handler and the main loop have each made `goal` allocations.
fn allocate_in_both(goal: u32) {
    static HANDLERS: SpinMutex<Option<Holdings>> = SpinMutex::new(None);
    static IN_HANDLER: AtomicU32 = AtomicU32::new(0);

    *HANDLERS.lock() = Some(Holdings::new(6));
    timer::start(timer::Pace::Rapid, || {
        HANDLERS.lock().as_mut().unwrap().replace_one();
        assert!(!arch::interrupts_unmasked());
        IN_HANDLER.fetch_add(1, Relaxed);
    });
    let (mut holdings, mut in_main) = (Holdings::new(7), 0);
    while in_main < goal || IN_HANDLER.load(Relaxed) < goal {
        holdings.replace_one();
        in_main += 1;
    }
    timer::stop();
    println!("{in_main} allocations in the main loop, {} interrupts", IN_HANDLER.load(Relaxed));
    *HANDLERS.lock() = None;
}

fn interrupts_are_left_as_they_were() {
    static FIRED: AtomicBool = AtomicBool::new(false);

    let use_every_layer = |unmasked| {
        let check = || assert_eq!(arch::interrupts_unmasked(), unmasked);
        for size in TIER_SIZES {
            let mut block = Block::new(size, 8, 1).unwrap();
            check();
            assert!(block.resize(size * 2));
            drop((block, FRAMES.alloc().unwrap(), TIMERS.alloc([0; 5]).unwrap()));
            check();
        }
        assert!(Block::new(1 << 30, 8, 0).is_none());
        FRAMES.drain();
        check();
    };
    use_every_layer(true);

    // An interrupt is pending throughout, so even a moment with the mask lifted would show.
    arch::mask_interrupts();
    timer::start(timer::Pace::Rapid, || FIRED.store(true, Relaxed));
    (0..3).for_each(|_| use_every_layer(false));
    assert!(!FIRED.load(Relaxed));
    arch::unmask_interrupts();
    (0..100).for_each(|_| assert!(arch::interrupts_unmasked()));
    assert!(FIRED.load(Relaxed), "no interrupt was pending");
    timer::stop();
}
