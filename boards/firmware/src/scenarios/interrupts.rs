//! A timer handler allocates while the main loop does.

use alloc::boxed::Box;
use core::cell::{Cell, RefCell};
use core::hint::black_box;

use critical_section::Mutex;
use defmt::{info, unwrap};

use crate::HEAP;
use crate::cpu::timer;
use crate::ram::Ram;

const ROUNDS: u32 = 1_000_000;

/// The ticks so far, and blocks that hold the numbers of the last few. They outlive the handler, so
/// each tick changes the heap under the main loop.
struct Ticks {
    count: u32,
    blocks: [Option<Box<[u32; 3]>>; 4],
}

static TICKS: Mutex<RefCell<Ticks>> =
    Mutex::new(RefCell::new(Ticks { count: 0, blocks: [const { None }; 4] }));

static HANDLER: Mutex<Cell<fn()>> = Mutex::new(Cell::new(|| {}));

/// Chooses what the timer's handler does.
pub fn on_tick(handler: fn()) {
    critical_section::with(|section| HANDLER.borrow(section).set(handler));
}

pub fn tick() {
    critical_section::with(|section| HANDLER.borrow(section).get())();
}

fn replace_a_block() {
    critical_section::with(|section| {
        let ticks = &mut *TICKS.borrow_ref_mut(section);
        let count = ticks.count;
        if let Some(old) = ticks.blocks[count as usize % 4].replace(Box::new([count; 3])) {
            defmt::assert!(old.iter().all(|&word| word == count - 4));
        }
        ticks.count += 1;
    });
}

pub fn timer_handler_allocates(ram: Ram<'_>) {
    ram.start_heap();
    on_tick(replace_a_block);
    timer::unmask();
    timer::start(|| (0..7).for_each(|word| drop(black_box(Box::new(word)))));
    let mut held = Box::new([0; 2]);
    for round in 1..=ROUNDS {
        let old = core::mem::replace(&mut held, black_box(Box::new([round; 2])));
        defmt::assert!(old[0] == round - 1 && old[1] == round - 1);
    }
    drop(held);
    defmt::assert!(timer::is_unmasked());

    critical_section::with(|_| {
        drop(black_box(Box::new(1)));
        defmt::assert!(!timer::is_unmasked());
    });
    info!("a call with interrupts off left them off");
    timer::stop();

    let count = critical_section::with(|section| {
        let mut ticks = TICKS.borrow_ref_mut(section);
        ticks.blocks.fill(None);
        ticks.count
    });
    unwrap!(HEAP.validate());
    info!("{=u32} allocations in the main loop, and in the handler {=u32}", ROUNDS, count);
    info!("{}", HEAP.stats());
}
