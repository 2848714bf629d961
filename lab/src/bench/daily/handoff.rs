//! `handoff`: one CPU allocates packets and another frees them, as a driver and a socket do.

use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering};
use std::thread;

use anyhow::Result;
use fastrand::Rng;

use super::{HEAP_SIZE, SEED, STEPS, packet_size, quickest, sizes};
use crate::bench::contest::{Contest, Workload};
use crate::bench::heap::workloads::Packed;
use crate::bench::heap::{self, Heap};
use crate::bench::timing::{Lane, Outcome, Stop, on_threads, time};
use crate::ram::Ram;

/// Packets passed on at once, so that the ring itself costs little.
const BURST: usize = 16;
const SPINS_BEFORE_YIELDING: u32 = 10_000;

/// How many bursts one side has finished, on a cache line of its own.
#[derive(Default)]
#[repr(align(128))]
struct Finished(AtomicUsize);

struct Ring {
    bursts: Vec<[AtomicPtr<u8>; BURST]>,
    produced: Finished,
    consumed: Finished,
    /// Set by a side that stops early, so that the other does not wait for it.
    abandoned: AtomicBool,
}

impl Ring {
    fn new(packets: usize) -> Self {
        let bursts = (0..packets / BURST).map(|_| Default::default()).collect();
        let (produced, consumed, abandoned) = Default::default();
        Self { bursts, produced, consumed, abandoned }
    }

    /// Waits until the other side has finished `bursts`. False if it never will.
    fn wait(&self, other: &Finished, bursts: usize) -> bool {
        let mut spins = 0;
        // Pairs with the other side's store, after which it no longer touches those bursts.
        while other.0.load(Ordering::Acquire) < bursts {
            if self.abandoned.load(Ordering::Relaxed) {
                return false;
            }
            if spins < SPINS_BEFORE_YIELDING {
                spins += 1;
                std::hint::spin_loop();
            } else {
                thread::yield_now();
            }
        }
        true
    }

    fn produce(&self, heap: &mut dyn Heap, number: usize, sizes: &[u16]) -> Option<()> {
        if !self.wait(&self.consumed, (number + 1).saturating_sub(self.bursts.len())) {
            return Some(());
        }
        for (slot, &size) in self.bursts[number % self.bursts.len()].iter().zip(sizes) {
            let packet = heap.alloc(Packed::words(size).layout())?;
            // SAFETY: the block has at least a byte.
            unsafe { packet.write_volatile(1) };
            slot.store(packet.as_ptr(), Ordering::Relaxed);
        }
        self.produced.0.store(number + 1, Ordering::Release);
        Some(())
    }

    /// # Safety
    ///
    /// Burst `number` is produced from the same heap with the same `sizes`, and consumed once.
    unsafe fn consume(&self, heap: &mut dyn Heap, number: usize, sizes: &[u16]) -> Option<()> {
        if !self.wait(&self.produced, number + 1) {
            return Some(());
        }
        for (slot, &size) in self.bursts[number % self.bursts.len()].iter().zip(sizes) {
            let packet = NonNull::new(slot.load(Ordering::Relaxed))?;
            // SAFETY: the block is this thread's now, and the producer has written the first byte.
            unsafe {
                packet.read_volatile();
                heap.free(packet, Packed::words(size).layout());
            }
        }
        self.consumed.0.store(number + 1, Ordering::Release);
        Some(())
    }

    /// The time for one packet. The first thread produces and the second consumes.
    fn play(&self, heap: &mut dyn Heap, sizes: &[u16], lane: Lane<'_>) -> Outcome {
        lane.ready(());
        let figure = time(sizes.len(), || {
            lane.deadline.each(0..sizes.len() / BURST, |number| {
                let sizes = &sizes[number * BURST..][..BURST];
                if lane.index == 0 {
                    self.produce(heap, number, sizes)
                } else {
                    // SAFETY: both threads go through the same bursts once, on handles of one heap.
                    unsafe { self.consume(heap, number, sizes) }
                }
            })
        });
        figure.inspect_err(|_: &Stop| self.abandoned.store(true, Ordering::Relaxed))
    }
}

pub fn run(contest: &mut Contest<'_>) -> Result<()> {
    let entrants = quickest(heap::entrants(true));
    for (suffix, packets) in sizes([512, 64, 4096]) {
        let prepare = || {
            let mut rng = Rng::with_seed(SEED);
            Ok((
                Ram::touched(HEAP_SIZE)?,
                Vec::from_iter((0..STEPS).map(|_| packet_size(&mut rng))),
            ))
        };
        let workload = Workload::timed(&format!("handoff{suffix}-2t"), 2.0);
        contest.run(workload, &entrants, prepare, |start, (ram, sizes), deadline| {
            // SAFETY: the last heap on this range is gone, and this one goes before the range does.
            let mut handles = unsafe { start(ram.range(), 2) }?;
            let ring = Ring::new(packets);
            let figure =
                on_threads(&mut handles, deadline, &|it, lane| ring.play(it, sizes, lane))?;
            handles[0].check().map(|()| figure)
        })?;
    }
    Ok(())
}
