//! A sensor relay on embassy, for any Cortex-M with SysTick.
//!
//! ```text
//! SysTick handler --Vec<u16>--> task `summarise` --Pooled<Packet>--> `relay`, a slow radio
//! ```
//!
//! The handler allocates and the task frees. The task grows a batch and formats a `String`, and waits
//! for a slot of a fixed pool when the radio falls behind.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use cortex_m::peripheral::SYST;
use cortex_m::peripheral::syst::SystClkSource;
use defmt::{info, unwrap};
use embassy_executor::Spawner;
use embassy_sync::blocking_mutex::raw::CriticalSectionRawMutex;
use embassy_sync::channel::Channel;
use embassy_sync::signal::Signal;
use framewright::arena::{self, Buffer, FixedPool, Heap, Pooled};

const BURSTS_A_PACKET: usize = 8;
const TICKS_A_PACKET: usize = 12;

#[global_allocator]
static HEAP: Heap = Heap::new();
static PACKETS: FixedPool<Packet, 2> = FixedPool::new();

static BURSTS: Channel<CriticalSectionRawMutex, Vec<u16>, 4> = Channel::new();
static OUTBOX: Channel<CriticalSectionRawMutex, Pooled<'static, Packet, 2>, 2> = Channel::new();
static TICK: Signal<CriticalSectionRawMutex, ()> = Signal::new();

/// Each has one writer, so neither needs compare-and-swap.
static TICKS: AtomicU32 = AtomicU32::new(0);
static WAITS: AtomicU32 = AtomicU32::new(0);

struct Packet {
    samples: Vec<u16>,
    summary: String,
}

/// Starts the heap, the task, and a tick every millisecond.
pub fn start(spawner: Spawner, mut systick: SYST, core_hertz: u32) {
    static RAM: Buffer<4096> = Buffer::new();
    unwrap!(HEAP.init(&RAM));
    HEAP.on_misuse(arena::log_misuse);
    HEAP.on_out_of_memory(arena::log_out_of_memory);
    spawner.spawn(unwrap!(summarise().ok()));

    systick.set_clock_source(SystClkSource::Core);
    systick.set_reload(core_hertz / 1000 - 1);
    systick.clear_current();
    systick.enable_interrupt();
    systick.enable_counter();
}

/// The board's SysTick handler calls this. A burst that finds the queue full is freed at once.
pub fn tick() {
    let ticks = TICKS.load(Relaxed);
    TICKS.store(ticks.wrapping_add(1), Relaxed);
    let burst = (0..1 + ticks as u16 % 13).map(|step| (ticks as u16).wrapping_add(step));
    drop(BURSTS.try_send(burst.collect()));
    TICK.signal(());
}

fn summary(samples: &[u16]) -> String {
    let sum: u32 = samples.iter().copied().map(u32::from).sum();
    format!("{} samples sum to {sum}", samples.len())
}

#[embassy_executor::task]
async fn summarise() -> ! {
    loop {
        let mut samples = Vec::new();
        for _ in 0..BURSTS_A_PACKET {
            let burst = BURSTS.receive().await;
            defmt::assert!(burst.windows(2).all(|pair| pair[1] == pair[0].wrapping_add(1)));
            samples.extend(burst);
        }
        WAITS.store(WAITS.load(Relaxed).wrapping_add((PACKETS.free() == 0).into()), Relaxed);
        let packet = PACKETS.alloc_async(Packet { summary: summary(&samples), samples }).await;
        OUTBOX.send(packet).await;
    }
}

/// Checks and sends so many packets, and logs the figures.
pub async fn relay(packets: u32) {
    for _ in 0..packets {
        let packet = OUTBOX.receive().await;
        for _ in 0..TICKS_A_PACKET {
            TICK.wait().await;
        }
        defmt::assert!(packet.summary == summary(&packet.samples));
    }
    unwrap!(HEAP.validate());
    let (ticks, waits) = (TICKS.load(Relaxed), WAITS.load(Relaxed));
    info!(
        "relayed {=u32} packets; handler allocations {=u32}, waits {=u32}",
        packets, ticks, waits
    );
    info!("{}", HEAP.stats());
}
