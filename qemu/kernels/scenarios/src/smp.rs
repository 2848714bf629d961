//! Several CPUs in one allocator.

use alloc::vec::Vec;
use core::iter;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use fastrand::Rng;
use framewright::{Cache, Object};
use machine::{Machine, cpu};
use spin::mutex::SpinMutex;

use crate::harness::free_frames;
use crate::pattern::{Block, Stamped};
use crate::scenario::{Scenario, scenarios};
use crate::{FRAMES, MEMORY};

pub const SCENARIOS: &[Scenario] = scenarios![
    smp_blocks_pass_between_cpus,
    smp_cpu_ids_may_be_sparse_and_large,
    smp_an_offline_cpu_is_drained,
    smp_no_request_fails_while_another_cpu_caches_frames,
    smp_the_last_holder_frees_a_shared_frame,
];

struct Message([u64; 12]);

impl Drop for Message {
    fn drop(&mut self) {
        assert_eq!(self.0, [self.0[0]; 12], "a message was overwritten");
    }
}

static MESSAGES: Cache<Message, Machine> = Cache::new("message", MEMORY.frames());

/// Each part checks its own pattern as it is dropped.
struct Parcel {
    sender: usize,
    _contents: (Block, Stamped, Object<Message, Machine>),
}

pub fn smp_blocks_pass_between_cpus() {
    const CROSSINGS: usize = 3_000;
    let boxes: Vec<SpinMutex<Option<Parcel>>> =
        iter::repeat_with(SpinMutex::default).take(512).collect();
    let received: Vec<_> = iter::repeat_with(AtomicUsize::default).take(cpu::count()).collect();
    cpu::on_all(|me| {
        let mut rng = Rng::with_seed(me as u64);
        // Nobody stops until every CPU has freed its share of the others' parcels.
        while received.iter().any(|count| count.load(Relaxed) < CROSSINGS) {
            let run = FRAMES.request(if rng.u8(..8) == 0 { rng.u64(2..9) } else { 1 }).alloc();
            let message = MESSAGES.alloc(Message([rng.u64(..); 12])).unwrap();
            let contents =
                (Block::random(&mut rng), Stamped::new(run.unwrap(), rng.u64(..)), message);
            let parcel = Parcel { sender: me, _contents: contents };
            let old = boxes[rng.usize(..boxes.len())].lock().replace(parcel);
            if old.is_some_and(|old| old.sender != me) {
                received[me].fetch_add(1, Relaxed);
            }
        }
    });
}

fn smp_cpu_ids_may_be_sparse_and_large() {
    // Two CPUs' ids then agree in all their low bits.
    cpu::spread_ids(1 << (usize::BITS / 8 * 5) | 2);
    smp_blocks_pass_between_cpus();
}

fn smp_an_offline_cpu_is_drained() {
    FRAMES.drain();
    cpu::on_all(|_| drop((FRAMES.alloc().unwrap(), Block::new(64, 8, 1).unwrap())));
    let cached_objects = || MEMORY.classes().map(|class| class.cached).sum::<u64>();
    for offline in (0..cpu::count()).rev() {
        let before = (FRAMES.stats().cached, cached_objects());
        FRAMES.drain_cpu(cpu::id_of(offline));
        assert!(FRAMES.stats().cached < before.0 && cached_objects() < before.1, "CPU {offline}");
    }
    assert_eq!((FRAMES.stats().cached.get(), cached_objects()), (0, 0));
}

fn smp_no_request_fails_while_another_cpu_caches_frames() {
    let mut taken = Vec::with_capacity(FRAMES.stats().total.get() as usize);
    let free = free_frames();
    cpu::on_all(|_| drop((FRAMES.alloc().unwrap(), Block::new(64, 8, 1), Block::new(9_000, 8, 1))));
    assert!(FRAMES.stats().cached.get() >= cpu::count() as u64);
    taken.extend(iter::from_fn(|| FRAMES.alloc().ok()));
    assert_eq!(taken.len() as u64, free.get());
}

fn smp_the_last_holder_frees_a_shared_frame() {
    let first: Vec<_> = (0..2_000).map(|_| FRAMES.alloc().unwrap().into_shared()).collect();
    let shares = || first.iter().map(|frame| frame.share().unwrap()).collect::<Vec<_>>();
    let holders: Vec<SpinMutex<_>> = (0..cpu::count()).map(|_| SpinMutex::new(shares())).collect();
    drop(first);
    cpu::on_all(|me| {
        for frame in holders[me].lock().drain(..) {
            (0..20).for_each(|_| drop(frame.share().unwrap()));
        }
    });
}
