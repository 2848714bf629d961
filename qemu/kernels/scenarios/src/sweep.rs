//! The sweepable pool, as a language runtime in a kernel uses it.

use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use framewright::MIB;
use framewright::sweep::{Handle, Pool};
use machine::Machine;

use crate::FRAMES;
use crate::harness::free_frames;
use crate::scenario::{Scenario, scenarios};

pub const SCENARIOS: &[Scenario] =
    scenarios![sweep_collects_cycles_from_conservative_roots, sweep_spares_what_is_born_meanwhile];

static FINALIZED: AtomicUsize = AtomicUsize::new(0);

struct Cell {
    value: usize,
    next: Option<Handle<Cell>>,
}

impl Drop for Cell {
    fn drop(&mut self) {
        FINALIZED.fetch_add(1, Relaxed);
    }
}

type Cells = Pool<'static, Cell, Machine>;

/// Two cells that refer to each other.
fn cycle(pool: &mut Cells, value: usize) -> Handle<Cell> {
    let first = pool.alloc(Cell { value, next: None }).unwrap();
    let second = pool.alloc(Cell { value, next: Some(first) }).unwrap();
    pool.get_mut(first).unwrap().next = Some(second);
    first
}

fn mark_from(pool: &mut Cells, words: &[usize]) {
    for &word in words {
        let mut next = pool.find(word);
        while let Some(cell) = next.filter(|&cell| pool.mark(cell)) {
            next = pool.get(cell).unwrap().next;
        }
    }
}

fn sweep_collects_cycles_from_conservative_roots() {
    const CYCLES: usize = 200_000;
    let free = free_frames();
    let mut pool = Cells::new(FRAMES);
    pool.set_threshold(MIB);
    let root = cycle(&mut pool, 7);
    // An interior pointer, among words that point at nothing, at unmapped memory and at the kernel.
    let stack = [
        0,
        root.addr() + 8,
        usize::MAX,
        1 << (usize::BITS / 4 * 3 - 2),
        (&raw const FINALIZED).addr(),
    ];
    for value in 0..CYCLES {
        cycle(&mut pool, value);
        if pool.wants_collection() {
            assert!(pool.stats().held < 2 * MIB);
            mark_from(&mut pool, &stack);
            pool.sweep();
            assert!(pool.iter().map(|(_, cell)| cell.value).eq([7, 7]));
        }
    }
    assert!(FINALIZED.load(Relaxed) > CYCLES, "the threshold asked for no collection");
    pool.sweep();
    assert!(pool.get(root).is_none() && pool.find(root.addr()).is_none());
    assert_eq!((FINALIZED.load(Relaxed), free_frames()), (2 * CYCLES + 2, free));
}

fn sweep_spares_what_is_born_meanwhile() {
    let mut pool = Cells::new(FRAMES);
    (0..10_000).for_each(|_| _ = cycle(&mut pool, 0));
    pool.start_sweep();
    assert!(!pool.sweep_some(1) && (1..20_000).contains(&FINALIZED.load(Relaxed)));
    let young = [1, 2, 3].map(|value| (value, cycle(&mut pool, value)));
    while !pool.sweep_some(1) {}
    assert_eq!((FINALIZED.load(Relaxed), pool.iter().count()), (20_000, 6));
    assert!(young.iter().all(|&(value, cell)| pool.get(cell).unwrap().value == value));
}
