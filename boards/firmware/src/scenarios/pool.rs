//! A fixed pool that the main loop and a timer handler share, with no heap started.

use core::cell::RefCell;
use core::pin::pin;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;
use core::task::{Context, Poll, RawWaker, RawWakerVTable, Waker};

use critical_section::Mutex;
use defmt::{info, unwrap};
use framewright::arena::{FixedPool, Pooled};

use super::interrupts::on_tick;
use crate::cpu::timer;
use crate::ram::Ram;

const ROUNDS: u32 = 20_000;

type Message = Pooled<'static, [u32; 3], 3>;

static POOL: FixedPool<[u32; 3], 3> = FixedPool::new();
/// The handler's message, which outlives it, so that each tick changes the pool under the main loop.
static HELD: Mutex<RefCell<Option<Message>>> = Mutex::new(RefCell::new(None));
/// Only the handler writes these.
static TICKS: AtomicU32 = AtomicU32::new(0);
static WAKES: AtomicU32 = AtomicU32::new(0);

/// Frees the message of the last tick, or allocates one if the pool has room.
fn tick() {
    let ticks = TICKS.load(Relaxed);
    match critical_section::with(|section| HELD.take(section)) {
        Some(message) => defmt::assert!(message.iter().all(|&word| word == !(ticks - 1))),
        None => {
            let message = POOL.alloc([!ticks; 3]).ok();
            critical_section::with(|section| HELD.replace(section, message));
        }
    }
    TICKS.store(ticks + 1, Relaxed);
}

fn counting_waker() -> Waker {
    static CALLS: RawWakerVTable =
        RawWakerVTable::new(|data| RawWaker::new(data, &CALLS), wake, wake, drop);
    fn wake(_: *const ()) {
        WAKES.store(WAKES.load(Relaxed) + 1, Relaxed);
    }
    // SAFETY: the functions use no data.
    unsafe { Waker::new(core::ptr::null(), &CALLS) }
}

/// Polls again only after a wake, so a lost one hangs. Says whether it had to wait.
fn block_on(future: impl Future<Output = Message>) -> (Message, bool) {
    let (mut future, waker, mut waited) = (pin!(future), counting_waker(), false);
    loop {
        let wakes = WAKES.load(Relaxed);
        if let Poll::Ready(message) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return (message, waited);
        }
        waited = true;
        while WAKES.load(Relaxed) == wakes {}
    }
}

fn raw_frees() {
    let raw = Pooled::into_raw(unwrap!(POOL.alloc([7; 3]).ok()));
    let mut on_the_stack = [0; 3];
    // SAFETY: the third free is the right one, and the pool refuses the others.
    let outcomes = unsafe {
        [raw.byte_add(4), (&mut on_the_stack).into(), raw, raw].map(|it| POOL.free_raw(it))
    };
    info!("raw frees: {}", outcomes.map(|outcome| outcome.map_err(|misuse| misuse.kind)));
}

pub fn shared_with_a_handler(_: Ram<'_>) {
    raw_frees();
    on_tick(tick);
    timer::unmask();
    timer::start(|| (0..17).for_each(|word| drop(core::hint::black_box(POOL.alloc([word; 3])))));
    let mut waits = 0u32;
    for round in 0..ROUNDS {
        // The third has to wait whenever the handler holds a slot.
        let messages = [0, 1, 2].map(|index| block_on(POOL.alloc_async([round + index; 3])));
        for (expected, (message, waited)) in (round..).zip(messages) {
            defmt::assert!(message.iter().all(|&word| word == expected));
            waits += u32::from(waited);
        }
    }
    timer::stop();
    drop(critical_section::with(|section| HELD.take(section)));
    defmt::assert!(timer::is_unmasked());
    info!("{=u32} rounds, ticks {=u32}, waits {=u32}", ROUNDS, TICKS.load(Relaxed), waits);
    info!("{=usize} slots used and {=usize} free", POOL.used(), POOL.free());
}
